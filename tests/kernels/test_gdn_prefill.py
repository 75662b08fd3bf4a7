import itertools
import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.examples.gdn_prefill import GDN_PREFILL, packed
from support.golden import golden_case
from support.kernels import BUILTINS, DEVICE, fenced, generator, kernel
from support.paths import shared

from floorline import ops
from floorline.definitions.match import match_kernel
from floorline.hardware.device import A100, H100
from floorline.kernels.gdn_prefill import plan, reference
from floorline.kernels.gdn_prefill.cases import fault
from floorline.kernels.runtime.plan_choice import device_info
from floorline.measure.compare import same_bits
from floorline.trace.models import Definition

ON_HOPPER = device_info(DEVICE).sm == (9, 0)
SIZE = 128 if ON_HOPPER else 32
PER_TOKEN = ("q", "k", "v", "a", "b")
PLANS = {"portable": plan.Plan("triton", 16 if DEVICE.type == "cuda" else 64, 32)}
if ON_HOPPER:
    PLANS |= {
        "16-rows": plan.Plan("hopper", 16, 16),
        "32-rows": plan.Plan("hopper", 16, 32),
        "128-rows": plan.Plan("hopper", 16, 128, longest_first=True),
    }
CUT = {
    "16-rows": plan.Plan("hopper", 16, 16, pieces=5, summary_rows=64),
    "64-rows": plan.Plan("hopper", 16, 64, pieces=5, summary_rows=64),
    "128-rows": plan.Plan("hopper", 16, 128, longest_first=True, pieces=16),
}
every_kernel = pytest.mark.parametrize("chosen", PLANS.values(), ids=PLANS)
every_implementation = pytest.mark.parametrize("chosen", ["reference", *PLANS.values()], ids=["reference", *PLANS])


def inputs(*lengths, seed=0, size=SIZE, heads=(1, 2)):
    return packed(lengths, seed, DEVICE, size, heads)


def run(arguments, chosen=None, **more):
    with ops.use(chosen) if chosen == "reference" else kernel(chosen):
        return ops.gdn_prefill(**arguments, **more)


def expected(arguments, **more):
    return run(arguments, "reference", **more)


def faults(got, wanted):
    return [found for pair in zip(got, wanted, strict=True) if (found := fault(*pair))]


@pytest.mark.parametrize("case", ["c0", "c1"])
@pytest.mark.parametrize("implementation", [run, expected])
def test_golden_vectors(case, implementation):
    tensors, scalars = golden_case("gdn_prefill", case)
    arguments = {name: tensors.get(name) for name in (*PER_TOKEN, "state", "A_log", "dt_bias", "cu_seqlens")}
    for name, got in zip(("output", "new_state"), implementation(arguments, scale=scalars["scale"]), strict=True):
        rows = got.reshape(-1, 128)[tensors[f"{name}.rows"].long()]
        assert fault(rows[:, None], tensors[f"{name}.values"][:, None]) is None


def test_the_published_definition_is_served_and_its_shapes_are_the_built_in_ones():
    definition = Definition.model_validate_json(shared(f"trace/definitions/gdn/{GDN_PREFILL}.json").read_text())
    assert match_kernel(definition, {}).signature_name == "gdn_prefill"
    lines = shared(f"trace/workloads/gdn/{GDN_PREFILL}.jsonl").read_text().splitlines()
    published = [json.loads(line)["workload"]["axes"] for line in lines]
    assert sorted(sorted(axes.items()) for axes in published) == sorted(
        sorted(axes.items()) for axes in BUILTINS[GDN_PREFILL].workloads
    )


@every_kernel
def test_lengths_around_a_chunk_and_its_blocks(chosen):
    arguments = inputs(1, 17, 0, 63, 64, 65, 129, *([16, 32, 33, 128, 517, 0] if ON_HOPPER else []))
    assert not faults(run(arguments, chosen), expected(arguments))


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes_and_dtypes(seed):
    rng = random.Random(seed)
    heads, size = rng.choice([(1, 1), (1, 3), (2, 2)]), [7, 40, 128, 256][seed]
    arguments = inputs(*(rng.randrange(90) for _ in range(2)), seed=seed, size=size, heads=heads)
    width = size if size == 128 else rng.randrange(1, size)
    arguments |= {"v": arguments["v"][..., :width].contiguous(), "state": arguments["state"][:, :, :width].contiguous()}
    if seed % 2 == 0:
        arguments |= {name: arguments[name].half() for name in ("q", "k", "v")}
        arguments |= {"a": arguments["a"].float(), "cu_seqlens": arguments["cu_seqlens"].int(), "state": None}
    assert not faults(run(arguments), expected(arguments))


def test_the_reference_is_decode_repeated():
    arguments = inputs(5, 3)
    output, states = expected(arguments)
    for sequence, tokens in enumerate((range(5), range(5, 8))):
        state = arguments["state"][sequence, None]
        for token in tokens:
            step = arguments | {name: arguments[name][token, None, None] for name in PER_TOKEN} | {"state": state}
            with ops.use("reference"):
                result, state = ops.gdn_decode(**{name: t for name, t in step.items() if name != "cu_seqlens"})
            torch.testing.assert_close(result[0, 0], output[token])
        torch.testing.assert_close(state[0], states[sequence])


@every_implementation
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_norm_of_views_of_one_projection(chosen, dtype):
    arguments = inputs(70, 9)
    lengths = torch.empty(79, 2, 1, device=DEVICE).uniform_(-12, 12, generator=generator()).exp2()
    projection = torch.cat([torch.cat([arguments["q"], arguments["k"]], 1) * lengths, arguments["v"]], 1).to(dtype)
    arguments |= dict(zip("qkv", projection.split([1, 1, 2], 1), strict=True))
    unit = {n: arguments[n].float() / (arguments[n].float().square().sum(-1, True) + 1e-6).sqrt() for n in "qk"}
    assert not faults(run(arguments, chosen, qk_l2norm=True), reference.gdn_prefill(**arguments | unit))


@every_implementation
def test_a_saved_state_is_that_of_the_prefix(chosen):
    lengths, counts = (70, 20, 5, 0, 9, 9, 3), (64, 7, 5, 0, 10, -1, 1)
    arguments, slots = inputs(*lengths), torch.tensor([0, 1, 2, 3, 4, 5, -1], device=DEVICE)
    save_at = torch.tensor(counts, device=DEVICE)
    saved, intact = fenced(torch.full_like(arguments["state"], math.nan))
    got = run(arguments, chosen, state_indices=slots, save_at=save_at, saved_state=saved)
    assert not faults(got, expected(arguments, state_indices=slots))
    for i, first in enumerate(arguments["cu_seqlens"][:4]):
        prefix = {"cu_seqlens": torch.stack([first, first + counts[i]]), "state": arguments["state"][i : i + 1]}
        assert fault(saved[i : i + 1], expected(arguments | prefix)[1]) is None
    assert saved[4:].isnan().all() and intact()


@every_kernel
def test_prefill_then_decode_is_a_longer_prefill(chosen):
    arguments = inputs(71)
    output, state = run(arguments, chosen)
    prompt = {name: arguments[name][:70] for name in PER_TOKEN} | {"cu_seqlens": arguments["cu_seqlens"].clamp(max=70)}
    step = {name: arguments[name][None, 70:] for name in PER_TOKEN} | {"state": run(arguments | prompt, chosen)[1]}
    with kernel():
        last, after = ops.gdn_decode(**step, **{name: arguments[name] for name in ("A_log", "dt_bias", "scale")})
    assert not faults((last[0], after), (output[70:], state))


@every_kernel
@pytest.mark.parametrize("steps", ["strong", "one huge", "none"])
def test_extreme_decay(chosen, steps):
    arguments = inputs(100)
    if steps == "one huge":  # the slow decay after it must survive in the running sum
        arguments["a"][[3, 70]] = 1e30
    else:
        arguments["a"].fill_(90.0 if steps == "strong" else -1e4)
    assert not faults(run(arguments, chosen), expected(arguments))


@every_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("keys", "noise"), [(1, 0.0), (1, 0.02), (1, 0.3), (2, 0.0)])
def test_keys_that_are_alike_with_both_gates_open(chosen, dtype, keys, noise):
    """The updates cancel, so operands in bf16 cost up to 6%, and a power series for the inverse has terms of 1e17."""
    arguments = inputs(128, heads=(2, 4))
    k = F.normalize(arguments["k"][:keys].repeat(128 // keys, 1, 1) + noise * arguments["k"].float(), dim=-1)
    arguments["q"][:, 0] = k[:, 0]
    arguments |= {"q": arguments["q"].to(dtype), "k": k.to(dtype), "v": arguments["v"].to(dtype), "state": None}
    arguments["A_log"].zero_()
    arguments["dt_bias"].zero_()
    arguments["a"][:] = torch.tensor([-12.0, -20.0, -6.0, -12.0])
    arguments["b"][:] = torch.tensor([8.0, 3.0, 20.0, 1.0])
    assert not faults(run(arguments, chosen), expected(arguments))


@every_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("strength", [1.45, 1.75, 1.99])
def test_writes_that_overshoot_until_they_mirror_the_state(chosen, dtype, strength):
    """`strength` is beta |k|^2 of one repeated key. Near 2 no error fades, and the chunked form is off by over 10%."""
    arguments = inputs(*((300, 45) if DEVICE.type == "cuda" else (40,)), heads=(2, 2))
    arguments["k"][:, 0] = strength**0.5 * F.normalize(arguments["k"][0, 0].float(), dim=0)
    arguments |= {name: arguments[name].to(dtype) for name in "qkv"} | {"state": None}
    arguments["a"].fill_(-9.0)
    arguments["b"].fill_(9.0)
    arguments["b"][-10:] = 0.0  # so the two forms meet in one sequence
    assert not faults(run(arguments, chosen), expected(arguments))


def errors(got, wanted):
    return [float((x.double() - y).norm() / y.double().norm()) for x, y in zip(got, wanted, strict=True)]


@every_kernel
@pytest.mark.parametrize(("state", "v"), [(1.0, 1.0), (1e9, 1.0), (1e-12, 0.0), (0.0, 1e-6)])
def test_fp16_has_its_own_accuracy_at_any_size_of_state(chosen, state, v):
    """With operands in bf16 the errors are 0.2% to 0.3%."""
    arguments = inputs(100)
    arguments |= {"q": arguments["q"].half(), "k": arguments["k"].half(), "v": (v * arguments["v"]).half()}
    arguments |= {"state": state * arguments["state"], "scale": 1 / max(state, v), "A_log": arguments["A_log"] - 3}
    assert max(errors(run(arguments, chosen), reference.gdn_prefill(**arguments))) < 1e-3


@every_kernel
@pytest.mark.parametrize("large", ["a state entry", "the whole state", "v", "q"])
def test_fp16_inputs_overflow_only_where_the_result_does(chosen, large):
    arguments = inputs(70, 20)
    arguments |= {name: arguments[name].half() for name in "qkv"}
    if large == "a state entry":
        arguments["state"][0, 1, -1, 3] = 70000.0
    elif large == "the whole state":
        arguments["state"] *= 1e7
        arguments["scale"] = 1e-4
    elif large == "v":  # the state stays in range, and its difference from v does not
        arguments["k"][:] = arguments["k"][0].clone()
        arguments["v"] = 65504 * arguments["v"].sign()
    else:
        arguments |= {"q": 6e4 * arguments["k"].sign(), "v": arguments["v"] / 100, "state": arguments["state"] / 100}
        arguments["scale"] = 1.0
    wanted = expected(arguments)
    assert wanted[0].isfinite().all()
    assert not faults(run(arguments, chosen, inplace=True), wanted)


@every_kernel
def test_nan_stays_in_its_sequence_and_padding_affects_nothing(chosen):
    arguments = inputs(3, 70, 10, 5, 9)
    arguments |= {"cu_seqlens": arguments["cu_seqlens"][1:-1].clone(), "state": arguments["state"][1:-1]}
    clean = run(arguments, chosen)
    for name, rows in itertools.product(PER_TOKEN, (slice(3), slice(73, 83), slice(88, None))):
        arguments[name][rows] = math.nan
    output, state = run(arguments, chosen)
    assert all(same_bits(output[rows], clean[0][rows]) for rows in (slice(3, 73), slice(83, 88)))
    assert same_bits(state[::2], clean[1][::2])
    assert output[73:83].isnan().all()


@every_implementation
@pytest.mark.parametrize("bounds", [[3, 20, 90], [0, 9, 9], [40, 40, 40], [0, 30, 0], [100, 100], [5], [0]], ids=str)
def test_tokens_that_no_sequence_owns_get_zeros(chosen, bounds):
    arguments = inputs(100) | {"cu_seqlens": torch.tensor(bounds, device=DEVICE), "state": None}
    output, intact = fenced(torch.full_like(arguments["v"], math.nan))
    owned = slice(bounds[0], max(bounds))
    run(arguments, chosen, out=output)
    assert not output[: owned.start].any() and not output[owned.stop :].any() and intact()
    assert fault(output[owned], expected(arguments)[0][owned]) is None


def test_unowned_rows_wider_than_one_store():
    arguments = inputs(3, size=8, heads=(1, 3)) | {"cu_seqlens": torch.tensor([1, 2], device=DEVICE), "state": None}
    arguments["v"] = torch.randn(3, 3, 400, generator=generator(), device=DEVICE).bfloat16()
    output, _ = run(arguments, out=torch.full_like(arguments["v"], math.nan))
    assert not output[::2].any() and fault(output, expected(arguments)[0]) is None


@every_implementation
def test_an_empty_sequence_keeps_its_state(chosen):
    for lengths in ((0, 4, 0), (0, 0, 0)):
        arguments = inputs(*lengths)
        before = arguments["state"].clone()
        assert same_bits(run(arguments, chosen)[1][::2], before[::2])
        assert not run(arguments | {"state": None}, chosen)[1][::2].any()
        assert run(arguments, chosen, inplace=True)[1] is arguments["state"]
        assert same_bits(arguments["state"][::2], before[::2])
    assert [t.shape[0] for t in run(inputs(), chosen)] == [0, 0]


@every_kernel
@pytest.mark.parametrize("inplace", [False, True])
def test_a_pool_with_padding_and_an_empty_sequence(chosen, inplace):
    arguments, pool = inputs(70, 5, 0, 3, 66), inputs(*[0] * 6, seed=1)["state"]
    options = {"state_indices": torch.tensor([4, -1, 2, 0, 6], device=DEVICE), "inplace": inplace}
    arguments["v"][70:75] = math.nan
    got = run(arguments | {"state": pool.clone()}, chosen, **options)
    assert not faults(got, expected(arguments | {"state": pool.clone()}, **options))
    assert not got[0][70:75].any() and not got[0][78:].any()
    assert same_bits(got[1][2], pool[2])
    assert same_bits(got[1][1::2], pool[1::2]) if inplace else not got[1][[1, 4]].any()


@every_kernel
def test_wild_boundaries_stay_inside_the_buffers(chosen):
    arguments = inputs(30, 30, 30, 10)
    fences = [fenced(t) for t in expected(arguments)]
    out = tuple(view for view, _ in fences)
    clamped = arguments | {"cu_seqlens": torch.tensor([-7, 30, 60, 2**40, 2**41], device=DEVICE)}
    assert not faults(run(clamped, chosen, out=out), expected(clamped))
    run(arguments | {"cu_seqlens": torch.tensor([90, -5, 2**31, 3, 70], device=DEVICE)}, chosen, out=out)
    assert all(intact() for _, intact in fences)


@pytest.mark.gpu
def test_every_candidate_plan():
    arguments = inputs(70, 0, 900, size=128)
    for chosen in plan.candidates(plan.Problem(970, 3, 2, 128, 128, True), device_info(DEVICE)):
        assert not faults(run(arguments, chosen), expected(arguments)), chosen


@pytest.mark.gpu
@every_kernel
def test_many_sequences_and_a_long_one(chosen):
    rng = random.Random(0)
    arguments = inputs(*(rng.randrange(150) for _ in range(140)), 3000, size=128, heads=(2, 4))
    got = run(arguments, chosen)
    assert not faults(got, expected(arguments))
    assert all(same_bits(*pair) for _ in range(20) for pair in zip(run(arguments, chosen), got, strict=True))


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="only the hopper kernels cut sequences")
@pytest.mark.parametrize("chosen", CUT.values(), ids=CUT)
@pytest.mark.parametrize("seed", range(6))
def test_pieces_with_a_pool_a_saved_state_and_a_long_memory(chosen, seed):
    rng = random.Random(seed)
    lengths = [0, rng.randrange(200), rng.choice([0, 1, 256]), *rng.choice([(1800,), (900, 950), (1792, 0)])]
    rng.shuffle(lengths)
    arguments = inputs(*lengths, 40, seed=seed)
    arguments["cu_seqlens"][-1] -= 7
    arguments["dt_bias"] -= 12
    arguments["b"] -= 2 * (seed % 3)
    slots = torch.tensor(rng.sample(range(len(lengths) + 1), len(lengths) + 1), device=DEVICE)
    slots[lengths.index(max(lengths)) if seed == 5 else -1] = -1
    at_a_cut = plan.cutting(plan.Problem(sum(lengths) + 40, len(slots), 2, 128, 128, True), chosen).piece
    firsts = arguments["cu_seqlens"].tolist()
    save_at = [
        [0, n, 2 * at_a_cut - first, rng.randint(0, n)][min(seed, 3)] for n, first in zip(lengths, firsts, strict=False)
    ]
    options = {"state_indices": slots, "inplace": True, "save_at": torch.tensor([*save_at, -1], device=DEVICE)}

    def results(how):
        saved, pool = torch.ones_like(arguments["state"]), arguments["state"].clone()
        return *run(arguments | {"state": pool}, how, saved_state=saved, qk_l2norm=True, **options), saved

    assert not faults(results(chosen), results("reference"))


def in_float64(arguments):
    """The chunked form for one sequence, with no rounding to speak of."""
    group = arguments["v"].shape[1] // arguments["q"].shape[1]
    q, k = (arguments[name].double().repeat_interleave(group, 1).transpose(0, 1) for name in "qk")
    g = -arguments["A_log"].double().exp() * F.softplus(arguments["a"].double() + arguments["dt_bias"])
    tokens = (
        q,
        k,
        arguments["v"].double().transpose(0, 1),
        g.T[..., None],
        arguments["b"].double().sigmoid().T[..., None],
    )
    state, outputs = arguments["state"][0].double(), []
    for q, k, v, g, beta in zip(*(x.split(256, 1) for x in tokens), strict=True):
        G = g.cumsum(1)
        decay, residual = (G - G.mT).tril().exp().tril(), beta * (v - G.exp() * (k @ state.mT))
        u = torch.linalg.solve_triangular(beta * (k @ k.mT) * decay, residual, upper=False, unitriangular=True)
        outputs.append(arguments["scale"] * (G.exp() * (q @ state.mT) + (q @ k.mT * decay) @ u))
        state = G[:, -1:].exp() * state + ((G[:, -1:] - G).exp() * u).mT @ k
    return torch.cat(outputs, 1).transpose(0, 1), state[None]


def test_the_float64_model_is_the_reference():
    arguments = inputs(300, size=8)
    torch.testing.assert_close([x.float() for x in in_float64(arguments)], [*reference.gdn_prefill(**arguments)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("keys", ["random", "half zeros", 64, 4])
@pytest.mark.parametrize("heads", [(1, 2), (4, 8)], ids=str)
def test_32k_tokens_with_no_decay_match_float64(heads, keys, dtype):
    """From heads that write at full strength to ones that keep their first state to the end."""
    arguments = inputs(32768, size=128, heads=heads)
    arguments["a"].fill_(-1e4)
    arguments["b"] += torch.linspace(4, -9, heads[1], device=DEVICE).bfloat16()
    if keys == "half zeros":  # those columns of the state pass through every hand-over, and nothing corrects them
        arguments["k"][..., ::2] = 0
    elif keys != "random":  # in a subspace of that dimension, outside which any rounding of a key would add up
        basis = torch.linalg.qr(torch.randn(128, keys, generator=torch.Generator().manual_seed(0)))[0].to(DEVICE)
        arguments["k"] = F.normalize(arguments["k"].float() @ basis @ basis.T, dim=-1)
    arguments |= {name: arguments[name].to(dtype) for name in "qkv"}
    wanted = in_float64(arguments)
    assert not faults(run(arguments), wanted)
    if ON_HOPPER and dtype == torch.bfloat16:  # whole, with the step that short batches take
        assert not faults(run(arguments, PLANS["16-rows"]), wanted)


def test_the_check_rejects_a_state_that_is_dropped_between_chunks_and_a_lost_last_token():
    arguments = inputs(100)
    wanted = expected(arguments)
    restarted = {
        "cu_seqlens": torch.tensor([0, 64, 100], device=DEVICE),
        "state": arguments["state"].repeat(2, 1, 1, 1),
    }
    assert fault(expected(arguments | restarted)[0], wanted[0])
    assert fault(expected(arguments | {"cu_seqlens": arguments["cu_seqlens"].clamp(max=99)})[1], wanted[1])
    wanted[0][5, 0, 0], spoiled = 0.0, wanted[0].clone()
    spoiled[5, 0, 0] = math.nan
    assert fault(spoiled, wanted[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"cu_seqlens": t["cu_seqlens"][:0]}, "cu_seqlens: needs one entry more"),
        (lambda t: {"cu_seqlens": t["cu_seqlens"][:2]}, r"state: shape must be \[1, "),
        (lambda t: {"state": None, "inplace": True}, "state: is None"),
        (lambda t: {"q": t["q"].repeat(1, 1, 9)}, "q: needs at least one head of size 1 to 256"),
        (lambda t: {name: t[name].repeat(1, 3, 1) for name in "qk"}, "v: needs a multiple of q's 3 heads"),
        (lambda t: {name: t[name][:1].expand(2**30, *t[name].shape[1:]) for name in PER_TOKEN}, "q: .* at most"),
        (lambda t: {"scale": math.inf}, "scale: must be finite"),
        (lambda t: {"save_at": t["cu_seqlens"][1:]}, "save_at: goes with saved_state"),
        (lambda t: {"save_at": t["cu_seqlens"][1:], "saved_state": t["state"][:1].clone()}, "saved_state: shape must"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = inputs(2, 2)
    with pytest.raises(ValueError, match=f"^{message}"):
        ops.gdn_prefill(**arguments | change(arguments))


def test_short_batches_take_one_kernel_and_only_long_sequences_of_few_heads_are_cut():
    sizes = ((100, 1, 8), (4096, 1, 8), (8192, 50, 8), (8192, 8, 32), (65536, 30, 8))
    plans = [plan.default(plan.Problem(*each, 128, 128, True), H100) for each in sizes]
    assert [(each.rows, each.pieces > 1) for each in plans] == [(16, 0), (64, 1), (128, 0), (128, 0), (128, 1)]
    assert plan.default(plan.Problem(4096, 1, 8, 128, 128, True), A100).implementation == "triton"


@pytest.mark.parametrize(
    ("tokens", "sequences", "cut"), [(525, 1, 0), (700, 1, 1), (574, 2, 0), (983, 2, 1), (973, 3, 0)]
)
def test_a_batch_is_cut_only_if_its_longest_sequence_is_likely_to_gain(tokens, sequences, cut):
    assert (plan.default(plan.Problem(tokens, sequences, 8, 128, 128, True), H100).pieces > 1) == cut


def test_more_heads_are_cut_later():
    assert [plan.default(plan.Problem(700, 1, heads, 128, 128, True), H100).pieces > 1 for heads in (8, 16)] == [1, 0]


def test_fp16_has_no_narrow_step_and_so_is_cut_sooner():
    plans = [plan.default(plan.Problem(600, 1, 8, 128, 128, True, fp16), H100) for fp16 in (False, True)]
    assert [(each.rows, each.pieces > 1) for each in plans] == [(16, False), (64, True)]


@pytest.mark.parametrize("heads", [1, 4, 6, 8, 12, 16, 24, 32, 48, 300])
@pytest.mark.parametrize("sequences", [1, 3, 40])
def test_the_workspace_holds_every_cut_is_bounded_and_grows_with_the_tokens(heads, sequences):
    needs = []
    for tokens in (*range(0, 3000, 37), *(int(1.1**power) for power in range(85, 200))):
        problem = plan.Problem(tokens, sequences, heads, 128, 128, True)
        needs.append(plan.workspace_bytes(problem, plan.default(problem, H100)))
        for each in plan.candidates(problem, H100):
            cut = plan.cutting(problem, each)
            assert cut.cuts * heads * plan.SUMMARY_BYTES <= plan.workspace_bytes(problem, each) <= 33 * 2**20
            assert cut.longest_uncut >= cut.piece
    assert needs == sorted(needs)
