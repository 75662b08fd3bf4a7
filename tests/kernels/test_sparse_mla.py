"""Sparse MLA prefill and mixed FP8/FP4 decode."""

import dataclasses
import functools
import math
import random

import pytest
import torch
from support.examples.sparse_mla import DECODE, PREFILL, decode, decode_v4, draws, prefill
from support.golden import golden_case
from support.kernels import BUILTINS, DEVICE, faults, inputs_of, kernel

from floorline import ops
from floorline.hardware.device import A100, H100
from floorline.kernels.formats.mla import codes_and_scales
from floorline.kernels.planning import at_every_length
from floorline.kernels.runtime.plan_choice import device_info
from floorline.kernels.runtime.planned_call import record_calls
from floorline.kernels.sparse_mla import plan

# "persistent" is "hopper" with the plan of a large batch, which small cases would not get.
IMPLEMENTATIONS = ["triton", *(["hopper", "persistent"] if device_info(DEVICE).sm == (9, 0) else [])]
each_kernel = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
# NumPy remarks on the infinities and NaN that the interpreter is given on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_op = pytest.mark.parametrize("build", [prefill, decode, decode_v4])


def op_of(arguments):
    return functools.partial(ops.sparse_mla_prefill if "kv" in arguments else ops.mixed_mla_decode, **arguments)


def run(arguments, implementation, **changes):
    """Call the op, with `changes` made to its plan."""
    if implementation == "persistent":
        implementation, changes = "hopper", {"heads": plan.TILE, "splits": 1, "persistent": True}
    elif changes:
        changes["persistent"] = False
    with ops.use(implementation):
        chosen = record_calls(op_of(arguments), dry=True)[0].plan
        with kernel(chosen and dataclasses.replace(chosen, **changes)) if changes else ops.use(implementation):
            return op_of(arguments)()


def wrong(arguments, got):
    return faults(PREFILL if "kv" in arguments else DECODE, got, run(arguments, "reference"))


def checked(arguments, implementation, **changes):
    got = run(arguments, implementation, **changes)
    assert not wrong(arguments, got)
    return got


def lists_of(arguments):
    return [value for name, value in arguments.items() if name.startswith("indices")]


@pytest.mark.parametrize("implementation", ["reference", *IMPLEMENTATIONS])
@pytest.mark.parametrize("case", range(3))
def test_golden_prefill(case, implementation):
    t, scalars = golden_case("sparse_mla", f"c{case}")
    wanted = [t.pop(name) for name in ("out", "lse", "max_logits")]
    got = run(t | {"sm_scale": scalars["sm_scale"], "return_lse": True, "return_max_logits": True}, implementation)
    torch.testing.assert_close(got[0], wanted[0], atol=4e-3, rtol=2 / 128)
    torch.testing.assert_close(got[1:], wanted[1:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("implementation", "splits"), [("reference", 0), *((i, s) for i in IMPLEMENTATIONS for s in (1, 3))]
)
@pytest.mark.parametrize("case", range(3))
def test_golden_decode(case, implementation, splits):
    t, scalars = golden_case("mixed_mla", f"c{case}")
    out, lse = t.pop("out"), t.pop("lse")
    for bits, token_bytes in ((8, 528), (4, 288)):
        del t[f"kv{bits}"], t[f"packed{bits}"]
        page_size = scalars[f"P{bits}"]
        t[f"cache{bits}"] = t[f"cache{bits}"][:, : page_size * token_bytes].unflatten(1, (page_size, token_bytes))
    options = {"sm_scale": scalars["sm_scale"], "layout": scalars["layout"], "return_lse": True}
    got = run(t | options, implementation, **({"splits": splits} if splits else {}))
    torch.testing.assert_close(got[0], out, atol=4e-3, rtol=2 / 128)
    torch.testing.assert_close(got[1], lse, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("implementation", ["reference", *IMPLEMENTATIONS])
@pytest.mark.parametrize("case", range(3))
def test_golden_decode_from_v4s_cache(case, implementation):
    """The golden prefills, with their tokens in V4's cache. FP8 moves a result by a few percent."""
    t, scalars = golden_case("sparse_mla", f"c{case}")
    kv = torch.cat([t["kv"], t["kv"][: len(t["kv"]) % 2]]).unflatten(0, (-1, 2))
    cache = ops.pack_mla_kv(kv, "v4", layout="split")
    indices = t["indices"].where(t["indices"] < len(t["kv"]), -1)
    shared = {"q": t["q"], "sink": t.get("sink"), "sm_scale": scalars["sm_scale"], "return_lse": True}
    lists = {"indices8": indices[:, :0], "indices4": indices, "length4": t.get("length")}
    got = run(shared | lists | {"cache8": cache, "cache4": cache, "layout": "split"}, implementation)
    values = ops.unpack_mla_kv(cache, layout="split").flatten(0, 1)
    assert not faults(
        DECODE, got, run(shared | {"kv": values, "indices": indices, "length": t.get("length")}, "reference")
    )
    assert (got[0] - t["out"]).float().norm() < 0.15 * t["out"].float().norm()


def test_the_reference_is_attention_with_one_more_key_for_the_sink():
    arguments = prefill(3, 0, DEVICE)
    out, lse, max_logits = run(arguments, "reference")
    for row, (q, listed, length) in enumerate(zip(*map(arguments.get, ("q", "indices", "length")), strict=True)):
        keys = arguments["kv"][[index for index in listed[:length].tolist() if 0 <= index < 24]].double()
        scores = q.double() @ keys.T / math.sqrt(512)
        wanted = torch.cat([scores, arguments["sink"][:, None]], 1).softmax(1)[:, :-1] @ keys
        assert not faults(PREFILL, (out[row], lse[row], max_logits[row]), (wanted, scores.logsumexp(1), scores.amax(1)))


@each_kernel
@pytest.mark.parametrize("seed", range(6))
def test_random_sizes_and_options(seed, implementation):
    rng = random.Random(seed)
    rows, heads = rng.randint(1, 3), (8, 128, 24, 72, 64, 1)[seed]
    widths = [rng.choice([1, 63, 64, 65, 129, 200]) for _ in range(2)]
    for arguments in (
        prefill(rows, seed, DEVICE, heads, widths[0]),
        decode(rows, seed, DEVICE, heads, widths, ("interleaved", "split")[seed % 2]),
        decode_v4(rows, seed, DEVICE, heads, widths),
    ):
        arguments["q"] *= rng.choice([1, 4])
        arguments["sm_scale"] = rng.choice([None, 0.03, -0.05])
        for name in ("sink", "length", "length4"):
            if name in arguments and rng.random() < 0.4:
                del arguments[name]
        checked(arguments, implementation, splits=1 if "kv" in arguments else rng.choice([1, 2, 5]))


@each_kernel
@pytest.mark.parametrize(("build", "splits"), [(prefill, 1), (decode, 1), (decode, 3), (decode_v4, 2)])
def test_empty_rows_and_infinite_sinks(build, splits, implementation):
    arguments = build(5, 0, DEVICE)
    for indices in lists_of(arguments):
        indices[0], indices[1], indices[2, ::2], indices[2, 1::2] = -1, 24, 2**31 - 1, -(2**31)
    for name in ("length", "length8", "length4") if build is not prefill else ("length",):
        arguments[name] = torch.tensor([99, 99, 99, -5, 2**31 - 1], dtype=torch.int32, device=DEVICE)
    if build is not prefill:
        del arguments["length"]
    arguments["sink"][:4] = torch.tensor([math.inf, -math.inf, 1e30, -1e30])
    out, lse, *max_logits = checked(arguments, implementation, splits=splits)
    assert (out[:4] == 0).all()
    assert (lse[:4] == math.inf).all()
    assert all((each[:4] == -math.inf).all() for each in max_logits)
    assert (out[4, [0, 2]] == 0).all()
    assert lse[4].isfinite().all()
    assert torch.equal(out[4, 1], run(arguments | {"sink": None}, implementation, splits=splits)[0][4, 1])


@each_kernel
@each_op
def test_unlisted_tokens_are_never_read(build, implementation):
    """Token 0 is where a kernel might send a skipped entry, and token 5 is listed only past the lengths."""
    arguments = build(2, 0, DEVICE)
    for indices in lists_of(arguments):
        indices[(indices == 0) | (indices == 5)] = -1
    lists_of(arguments)[-1][:, 30:] = 5
    arguments["length" if build is prefill else "length4"][:] = 30
    clean = checked(arguments, implementation)
    for name in {"kv", "cache8", "cache4"} & set(arguments):
        for part in [arguments[name][None]] if name == "kv" else codes_and_scales(arguments[name], arguments["layout"]):
            part[0, [0, 5]] = math.nan if name == "kv" else 255
    assert all(map(torch.equal, run(arguments, implementation), clean))


@each_kernel
@pytest.mark.parametrize(("bits", "splits"), [(8, 1), (4, 1), (8, 2)])
def test_every_code_and_scale_unpacks_exactly(bits, splits, implementation):
    """A row with one entry returns that token. FP8's scales span 2^-100 to 2^100, far outside a split's fp16."""
    rows, token_bytes = 8, 528 if bits == 8 else 288
    arguments = decode(rows, 0, DEVICE, widths=(1, 1)) | {"sink": None, "length4": None}
    cache = torch.zeros(1, rows, token_bytes, dtype=torch.uint8, device=DEVICE)
    codes, scales = codes_and_scales(cache, "interleaved")
    count = lambda t: torch.arange(t.numel(), device=DEVICE).view(t.shape)  # noqa: E731
    codes.copy_((count(codes) + count(codes) // 256) % 256)
    scales.copy_(count(scales) if bits == 4 else 27 + count(scales) // 16 * 28 + count(scales) % 4)
    for each in (codes,) if bits == 8 else (scales,):
        each[each & 0x7F == 0x7F] = 0
    arguments["q"].zero_()
    arguments[f"cache{bits}"], arguments[f"indices{bits}"][:, 0] = cache, torch.arange(rows)
    arguments[f"indices{12 - bits}"][:] = -1
    out, wanted = run(arguments, implementation, splits=splits)[0], ops.unpack_mla_kv(cache)[0]
    for row in range(rows):
        slack = 0 if splits == 1 else float(wanted[row].abs().max()) * 2**-24
        torch.testing.assert_close(out[row, 3], wanted[row], rtol=0, atol=slack)


@each_kernel
@pytest.mark.parametrize("page_size", [8, 1])  # pages of one token are not aligned
def test_every_v4_code_unpacks_exactly(page_size, implementation):
    arguments = decode_v4(8, 0, DEVICE, widths=(1, 1)) | {"sink": None, "length4": None}
    cache = torch.zeros(8 // page_size, page_size, 584, dtype=torch.uint8, device=DEVICE)
    codes, scales = codes_and_scales(cache, "split")
    count = lambda t: torch.arange(t.numel(), device=DEVICE).view(t.shape)  # noqa: E731
    codes.copy_((count(codes) + count(codes) // 256) % 256)
    codes[codes & 0x7F == 0x7F] = 0
    codes[..., 449::2] = codes[..., 449::2] & 0x9F | 0x20  # bf16 values that are neither huge nor subnormal
    scales.copy_(27 + 3 * count(scales))
    scales[..., 7] = 255  # padding
    arguments["q"].zero_()
    arguments["cache4"], arguments["indices4"][:, 0], arguments["indices8"][:] = cache, torch.arange(8), -1
    out = run(arguments, implementation if page_size > 1 else "triton", splits=1)[0]
    assert torch.equal(out[:, 3], ops.unpack_mla_kv(cache, layout="split").flatten(0, 1))


@each_kernel
@pytest.mark.parametrize(
    ("bits", "format", "channel"), [(8, "fp8", 300), (4, "fp4", 300), (8, "v4", 9), (4, "v4", 500)]
)
def test_a_listed_nan_spoils_only_its_row(bits, format, channel, implementation):
    arguments = (decode_v4 if format == "v4" else decode)(2, 0, DEVICE)
    kv, indices = ops.unpack_mla_kv(arguments[f"cache{bits}"], layout=arguments["layout"]), arguments[f"indices{bits}"]
    kv[0, 1, channel] = math.nan
    arguments[f"cache{bits}"] = ops.pack_mla_kv(kv, format, layout=arguments["layout"])
    indices[indices == 1] = 2
    indices[0, 0] = 1
    out = run(arguments, implementation, splits=2)[0]
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


@each_kernel
@pytest.mark.parametrize("emptied", ["kv", "indices", "cache8", "indices4"])
def test_an_empty_cache_or_list(emptied, implementation):
    arguments = (prefill if emptied in ("kv", "indices") else decode)(2, 0, DEVICE)
    arguments[emptied] = arguments[emptied][:, :0] if "indices" in emptied else arguments[emptied][:0]
    checked(arguments, implementation)


def test_the_result_holds_what_was_asked_for():
    arguments = prefill(2, 0, DEVICE)
    with kernel():
        out, lse, max_logits = ops.sparse_mla_prefill(**arguments)
        given = (torch.empty_like(out), torch.empty_like(lse))
        pair = ops.sparse_mla_prefill(**arguments | {"return_lse": False}, out=given)
        alone = ops.sparse_mla_prefill(**arguments | {"return_lse": False, "return_max_logits": False})
    assert pair[1] is given[1]
    assert all(map(torch.equal, (*pair, alone), (out, max_logits, out)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"layout": "planar"}, "layout: must be 'interleaved' or 'split'"),
        (lambda a: {"cache8": a["cache4"]}, r"cache8: shape must be \[pages, P, 528\]"),
        (lambda a: {"cache8": a["cache8"].new_zeros(1, 2, 584)}, "layout: .* 584 bytes a token is always split"),
        (lambda a: {"cache8": a["cache8"].new_zeros(1, 2, 584), "layout": "split"}, r"cache4: .* \[pages, P, 584\]"),
        (lambda a: {"cache4": a["cache4"][:, ::2]}, "cache4: last 2 dimensions must be contiguous"),
        (lambda a: {"cache4": a["cache4"][:1].expand(2**28, -1, -1)}, "cache4: int32 indices reach"),
        (lambda a: {"indices8": a["indices8"].long()}, "indices8: dtype must be int32"),
        (lambda a: {"q": a["q"][:, :0]}, "q: must have 1 to"),
        (lambda a: {"q": a["q"][:, :, :256]}, r"q: shape must be \[rows, H, 512\]"),
        (lambda a: {"sm_scale": math.nan}, "sm_scale: must be finite"),
    ],
)
def test_bad_arguments(change, message):
    arguments = decode(2, 0, DEVICE)
    with pytest.raises((TypeError, ValueError), match=message):
        ops.mixed_mla_decode(**arguments | change(arguments))


@pytest.mark.parametrize("fault", ["swapped nibbles", "last entry dropped", "sink once for each cache"])
def test_the_check_rejects_a_wrong_kernel(fault):
    arguments = inputs_of(DECODE, num_rows=1, num_pages8=3, num_pages4=9, page_size4=128) | {"return_lse": True}
    spoiled = dict(arguments)
    if fault == "swapped nibbles":
        codes, scales = codes_and_scales(arguments["cache4"], "interleaved")
        spoiled["cache4"] = torch.cat([codes << 4 | codes >> 4, scales], 2)
    elif fault == "last entry dropped":
        spoiled["indices4"] = arguments["indices4"][:, :-1]
    else:
        spoiled["sink"] = arguments["sink"] + math.log(2)
    assert wrong(arguments, run(spoiled, "reference"))


@pytest.mark.parametrize(
    ("definition", "axes"),
    [
        (DECODE, {"num_rows": 12, "num_pages8": 5, "num_pages4": 65, "page_size4": 128}),
        (PREFILL, {"num_rows": 128, "num_kv": 4351, "prefix_len": 8064, "ratio": 2}),
        (PREFILL, {"num_rows": 200, "num_kv": 300, "prefix_len": 0, "ratio": 2}),
        ("sparse_mla_prefill_h64_d512_k128", {"num_rows": 200, "num_kv": 327, "prefix_len": 8192}),
    ],
)
def test_the_floor_counts_what_the_inputs_list(definition, axes):
    builtin, inputs = BUILTINS[definition], inputs_of(definition, **axes, num_heads=1)
    work = builtin.signature.work({**builtin.constants, **axes, "num_heads": 1}, builtin.dtypes)
    read, entries = inputs["q"].nbytes, 0
    for cache, name in (("kv", "indices"), ("cache8", "indices8"), ("cache4", "indices4")):
        if cache in inputs:
            listed = inputs[name][inputs[name] >= 0]
            assert all(len(row[row >= 0].unique()) == (row >= 0).sum() for row in inputs[name])
            read += listed.nbytes + len(listed.unique()) * inputs[cache].flatten(0, -2)[0].nbytes
            entries += len(listed)
    assert work.flops == 4 * 512 * entries
    assert work.read_bytes == pytest.approx(read, rel=0.005)


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.short_name)
def test_only_small_decode_batches_split(device):
    def splits(rows, packed=True):
        return plan.default(plan.Problem(rows, 64, 640, packed, True), device).splits

    assert splits(1) >= 8
    assert splits(1, packed=False) == splits(2 * device.multiprocessors + 1) == 1


@pytest.mark.parametrize("heads", [8, 64, 72, 128])
def test_a_decodes_launches_cover_its_rows_once_with_plans_that_warmup_reaches(heads):
    problems = [plan.Problem(rows, heads, 640, True, True) for rows in range(1, 420)]
    sampled = [*at_every_length(plan, problems[0], H100)[:40], *plan.other_lengths(problems[0])]
    warmed = {plan.default(each, H100) for each in sampled}
    for problem in problems:
        parts = plan.decode_parts(problem, plan.default(problem, H100))
        assert [row for _, rows in parts for row in rows] == [*range(problem.length)]
        assert {each for each, _ in parts} <= warmed
    assert heads > 64 or len(plan.decode_parts(problems[132], plan.default(problems[132], H100))) == 2


def test_the_page_divisor_is_exact():
    rng = random.Random(0)
    for page_size in (1, 2, 3, 7, 256, 2**30 + 1, 2**31 - 1, *(rng.randrange(1, 2**20) for _ in range(50))):
        multiplier, shift = plan.page_divisor(page_size)
        assert -(2**31) <= multiplier < 0
        last = (2**31 - 1) // page_size * page_size
        for index in (0, page_size - 1, page_size, last - 1, last, 2**31 - 1):
            assert 2 * index * (multiplier + 2**32) >> 32 >> shift == index // page_size


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("heads", [16, 128])
def test_many_rows_of_every_length(heads, implementation):
    """Each persistent CTA meets rows of one step and of many, in both orders."""
    normal, integers = draws(1, DEVICE)
    for arguments, splits in (
        (prefill(700, 0, DEVICE, heads, 400), 1),
        *((decode(700, 0, DEVICE, heads, (130, 400)), splits) for splits in (1, 2)),
        (decode_v4(700, 0, DEVICE, heads, (130, 400)), 1),
    ):
        for name in ("length",) if "kv" in arguments else ("length8", "length4"):
            arguments[name] = integers(0, 400, 700) * (normal(700) > -0.5)
        checked(arguments, implementation, splits=splits)


@pytest.mark.gpu
@pytest.mark.skipif("hopper" not in IMPLEMENTATIONS, reason="needs SM90")
@pytest.mark.parametrize(
    ("build", "tile", "splits"),
    [(decode, tile, splits) for tile in plan.SPLITS for splits in plan.SPLITS[tile]]
    + [(decode_v4, 16, 2), (decode_v4, 32, 4), (decode_v4, 64, 1)],
)
def test_every_decode_plan(build, tile, splits):
    """Rows have no step, one and 17, and scores that keep rising, so that accumulators are rescaled."""
    arguments = build(3, 0, DEVICE, 72, (300, 750))
    arguments["q"] *= 8
    arguments["indices4"] = arguments["indices4"].sort().values
    lengths = torch.tensor([[0, 0, 290], [0, 9, 750]], dtype=torch.int32, device=DEVICE)
    arguments["length8"], arguments["length4"] = (each.clone() for each in lengths)
    checked(arguments, "hopper", heads=tile, splits=splits)


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("chosen", [0, 512])
def test_windows_that_neighbouring_rows_share(chosen, implementation):
    """Several rows to a CTA, in both directions of its waves. Some entries differ from the window's, or are invalid."""
    rows, (normal, integers) = 600, draws(1, DEVICE)
    window = torch.arange(rows, device=DEVICE)[:, None] + torch.arange(-127, 1, device=DEVICE)
    window = window.int().where(normal(rows, 128) < 2, integers(-rows, rows, rows, 128))
    lists = {"indices": torch.cat([integers(0, rows, rows, chosen), window], 1), "length": None}
    checked(prefill(rows, 0, DEVICE) | lists | {"kv": normal(rows, 512).bfloat16()}, implementation)


@pytest.mark.gpu
@each_kernel
@each_op
def test_tokens_past_4_gib(build, implementation):
    arguments = build(3, 0, DEVICE)
    wanted = run(arguments, implementation)
    for name, indices in zip(["kv"] if build is prefill else ["cache8", "cache4"], lists_of(arguments), strict=True):
        small = arguments[name]
        skipped = 2**32 // small[0].nbytes + 1
        arguments[name] = small.new_empty(skipped + len(small), *small.shape[1:])
        arguments[name][skipped:] = small
        indices += (indices >= 0) * skipped * (1 if name == "kv" else small.shape[1])
    assert all(map(torch.equal, run(arguments, implementation), wanted))
