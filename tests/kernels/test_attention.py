import dataclasses
import itertools
import math
import random

import pytest
import torch
from support.examples.attention import DENSE, heads
from support.golden import golden_case
from support.kernels import BUILTINS, DEVICE, faults, inputs_of, kernel

from floorline import ops
from floorline.hardware.device import H100
from floorline.kernels.attention import op, plan, spec
from floorline.kernels.attention.plan import Plan, Problem
from floorline.kernels.case_types import case_of
from floorline.kernels.runtime.plan_choice import device_info
from floorline.kernels.runtime.planned_call import record_calls

ON_GPU = DEVICE.type == "cuda"
# Lengths are in tiles, so that the interpreter meets the same ragged edges, masks and splits with few tokens.
TILE = 128 if ON_GPU else 16
SMALL = Plan("portable", 16, 16, 1, 12)
WAYS = {
    "reference": lambda: ops.use("reference"),
    "portable": lambda: ops.use("triton") if ON_GPU else kernel(SMALL),
    **({"default": kernel} if ON_GPU else {}),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def by_formula(q, k, v, visible, scale=None, sink=None, softcap=None):
    """`visible` is [batch or 1, queries, keys]."""
    k, v = (t.double().nan_to_num().repeat_interleave(q.shape[2] // k.shape[2], 2) for t in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q.double(), k) * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~visible[:, None], -math.inf)
    if sink is not None:
        scores = torch.cat([scores, sink.double()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
        v = torch.cat([v, v.new_zeros(len(v), 1, *v.shape[2:])], 1)
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)


def dense_mask(queries, keys, causal, window=None):
    mask = torch.ones(1, queries, keys, dtype=torch.bool, device=DEVICE).tril(keys - queries if causal else keys)
    return mask.triu(keys - queries - window + 1) if window else mask


def image_mask(image_ids, queries, key_valid=None):
    position = torch.arange(len(image_ids), device=DEVICE)
    p = position[len(position) - queries :, None]
    visible = ((position <= p) | ((image_ids[p] >= 0) & (image_ids == image_ids[p])))[None]
    return visible if key_valid is None else visible & key_valid[:, None]


def assert_matches(got, wanted):
    assert not faults(DENSE, got[0], wanted[0])
    torch.testing.assert_close(got[1].double(), wanted[1], atol=2e-4, rtol=1e-4)


def length(rng, tiles=3):
    return rng.choice([1, TILE - 1, TILE, TILE + 1, rng.randint(2, tiles * TILE), rng.randint(TILE, tiles * TILE)])


@each_way
@pytest.mark.parametrize("case", range(6))
def test_golden_vectors(way, case):
    t, scalars = golden_case("block_causal", f"c{case}")
    cached = {name: t.get(name) for name in ("k_prefix", "v_prefix", "key_valid")}
    with kernel() if way is WAYS["portable"] and not ON_GPU else way():
        out = ops.block_causal_attention(t["q"], t["k"], t["v"], t["image_ids"], scale=scalars["scale"], **cached)
    got, wanted = (out, t["out"]) if "out" in t else (out.flatten(0, 2)[t["out.rows"].long()], t["out.values"])
    torch.testing.assert_close(got.float(), wanted, atol=0.01, rtol=0.01)
    assert not faults(DENSE, got, wanted)


@each_way
@pytest.mark.parametrize("causal", [False, True])
def test_any_lengths(way, causal):
    rng = random.Random(causal)
    for seed in range(40 if ON_GPU else 6):
        queries, keys, size = length(rng), length(rng, 6), rng.choice([64, 128])
        batch, kv_heads, group = (rng.randint(1, 5 if ON_GPU else 2) for _ in range(3))
        q, k, v = heads(seed, DEVICE, (batch, queries, kv_heads * group, size), *[(batch, keys, kv_heads, size)] * 2)
        q *= rng.choice([1, 4])
        with way():
            got = ops.attention(q, k, v, causal=causal, return_lse=True)
        assert_matches(got, by_formula(q, k, v, dense_mask(queries, keys, causal)))


OPTIONS = ("window", "sink", "softcap", "key_valid")


def with_options(rng, names, queries, keys, size=64, value_size=64, group=2, dtype=torch.bfloat16):
    """Return a causal call of two sequences with these options, and its result. What no query sees is NaN."""
    shapes = (2, queries, 2 * group, size), (2, keys, 2, size), (2, keys, 2, value_size), (2 * group,)
    q, k, v, sink = heads(rng.randrange(99), DEVICE, *shapes, dtype=dtype)
    key_valid = torch.ones(2, keys, dtype=torch.bool, device=DEVICE)
    key_valid[0, : rng.randint(0, keys)] = key_valid[1, rng.randrange(keys) :: rng.randint(1, 2 * TILE)] = False
    sink[0] = -math.inf
    every = {"window": length(rng), "sink": 3 * sink.float(), "softcap": rng.choice([2.0, 50]), "key_valid": key_valid}
    options = {name: every[name] for name in names}
    visible = dense_mask(queries, keys, True, options.get("window")).expand(2, -1, -1)
    visible = visible & key_valid[:, None] if "key_valid" in names else visible
    k[~visible.any(1)] = v[~visible.any(1)] = math.nan
    wanted = by_formula(q, k, v, visible, None, options.get("sink"), options.get("softcap"))
    return {"q": q, "k": k, "v": v, "causal": True, "return_lse": True, **options}, wanted


@each_way
@pytest.mark.parametrize("names", [*zip(OPTIONS), OPTIONS], ids="+".join)
def test_options_singly_and_together(way, names):
    rng = random.Random(len(names[0]))
    for _ in range(20 if ON_GPU else 2):
        call, wanted = with_options(rng, names, length(rng, 2), length(rng, 6 if ON_GPU else 4), group=1 + ON_GPU)
        with way():
            assert_matches(ops.attention(**call), wanted)


@each_way
def test_packed_sequences_take_every_option_and_flashinfers_lse(way):
    rng = random.Random(0)
    for _ in range(20 if ON_GPU else 1):
        queries, keys = length(rng, 2), length(rng, 4)
        call, (out, lse) = with_options(rng, OPTIONS, queries, keys, 192, 128, group=1)
        call |= {name: call[name].flatten(0, 1) for name in ("q", "k", "v", "key_valid")}
        cu_q, cu_k = (torch.arange(3, device=DEVICE) * count for count in (queries, keys))
        with way():
            got = ops.attention(**call, cu_seqlens=cu_q, cu_seqlens_k=cu_k, lse_base2=True, lse_by_token=True)
        assert_matches(got, (out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1) / math.log(2)))


@each_way
def test_split_keys_count_a_sink_once(way):
    call, wanted = with_options(random.Random(1), ("sink", "softcap"), 5, 12 * TILE, group=1)
    with way():
        (planned,) = record_calls(lambda: ops.attention(**call), dry=True)
        assert_matches(ops.attention(**call), wanted)
    assert planned.plan is None or plan.tiling(planned.problem, planned.plan).num_splits > 1


@pytest.mark.gpu
@pytest.mark.parametrize("size", range(64, 257, 8))
def test_every_head_size(size):
    rng = random.Random(size)
    call, wanted = with_options(rng, ("window",), 2 * TILE + 5, 5 * TILE + 3, size, size, group=rng.choice([1, 3, 4]))
    assert_matches(ops.attention(**call), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "keys", "size"), [(64, 128, 128), (128, 128, 128), (128, 80, 256), (192, 96, 72)])
@pytest.mark.parametrize("return_lse", [False, True])
def test_every_streaming_tile_and_schedule(rows, keys, size, return_lse):
    """Five CTAs take many tiles each, and 200 split them. Without an lse, PV sums the probs of the narrower heads."""
    if device_info(DEVICE).sm != (9, 0):
        pytest.skip("needs SM90")
    rng = random.Random(rows + size)
    for programs, dynamic in itertools.product((5, 200), (False, True)):
        call, wanted = with_options(rng, ("sink", "key_valid"), 2 * TILE + 9, 9 * TILE + 3, size, size)
        with kernel(Plan("streaming", rows, keys, 2, programs, pack=2, dynamic=dynamic)):
            got = ops.attention(**call | {"return_lse": return_lse})
        assert_matches(got if return_lse else (got, wanted[1]), wanted)


@pytest.mark.gpu
def test_more_packed_sequences_than_a_warp_reads_at_once():
    rng = random.Random(0)
    lengths = [rng.choice([0, 1, 9, 40, 300]) for _ in range(150)]
    q, k, v = heads(0, DEVICE, (sum(lengths), 8, 128), *[(sum(lengths), 2, 128)] * 2)
    options = {"causal": True, "return_lse": True, "cu_seqlens": torch.tensor([0, *lengths], device=DEVICE).cumsum(0)}
    with ops.use("reference"):
        out, lse = ops.attention(q, k, v, **options)
    assert_matches(ops.attention(q, k, v, **options), (out, lse.double()))


def test_every_head_size_has_a_streaming_plan_whose_stages_fit():
    for size, value_size, window in itertools.product(range(32, 257, 8), (0, 64, 256), (0, 128)):
        for tokens in (100, 9000):
            problem = Problem(tokens, tokens, 1, 24, size, "causal", False, True, value_size, 12, window)
            best, widths = plan.default(problem, H100), [2 * plan.stored_width(n) for n in (size, problem.v_size)]
            assert (best.kernel, best.pack, best.keys % 16) == ("streaming", 4, 0)
            assert best.rows * widths[0] + best.stages * best.keys * sum(widths) <= H100.shared_bytes - 2048


def test_a_long_chunk_after_a_long_prefix_takes_its_tiles_from_the_counter():
    chunks = [Problem(tokens, 40960, 1, 32, 128, "causal", False, True, group=4) for tokens in (2048, 8192)]
    assert [plan.default(chunk, H100).dynamic for chunk in chunks] == [False, True]


def test_a_window_sets_the_blocks_and_needs_no_counter():
    problem = Problem(8192, 8192, 1, 64, 64, "causal", False, True, group=8)
    assert plan.default(problem, H100).dynamic
    narrow = plan.default(dataclasses.replace(problem, window=128), H100)
    assert not narrow.dynamic
    assert 0 <= 2 * narrow.keys - (128 + narrow.rows // narrow.pack - 1) < 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 4, "causal": False}, "window: needs causal"),
        ({"window": 0}, "window: must be None or a whole number"),
        ({"softcap": 0.0}, "softcap: must be None or positive"),
        ({"sink": torch.zeros(3)}, r"sink: shape must be \[2\]"),
        ({"key_valid": torch.ones(4, dtype=torch.bool)}, r"key_valid: shape must be \[1, 4\]"),
    ],
)
def test_bad_options_are_named(options, message):
    q = torch.zeros(1, 4, 2, 64, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=message):
        ops.attention(q, q, q, **{"causal": True, **options})


def test_a_window_counts_its_own_pairs():
    for queries, keys, window in itertools.product((1, 5, 9), (1, 5, 9), (1, 3, 20)):
        assert spec.causal_pairs(queries, keys, window) == dense_mask(queries, keys, True, window).sum()


@each_way
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tiles", [1, 13])
def test_few_queries_split_their_keys(way, causal, tiles):
    """13 tiles are one past a wave of the interpreter's plan, and 133 of an H100's."""
    count, queries, keys = 133 if ON_GPU and tiles > 2 else tiles, TILE - 3, 9 * TILE + 5
    q, k, v = heads(0, DEVICE, (1, queries, count, 64), *[(1, keys, 1, 64)] * 2)
    with way():
        (call,) = record_calls(lambda: ops.attention(q, k, v, causal=causal), dry=True)
        got = ops.attention(q, k, v, causal=causal, return_lse=True)
    assert call.plan is None or tiles > 2 or plan.tiling(call.problem, call.plan).num_splits > 1
    assert_matches(got, by_formula(q, k, v, dense_mask(queries, keys, causal)))


@each_way
@pytest.mark.parametrize(("size", "scale"), [(1, None), (40, None), (256, None), (64, -0.3), (64, 0.0)])
def test_other_head_sizes_and_scales(way, size, scale):
    q, k, v = heads(0, DEVICE, *[(1, 21, 1, size)] * 3, dtype=torch.float16)
    with way():
        got = ops.attention(q, k, v, scale=scale, causal=True, return_lse=True)
    assert_matches(got, by_formula(q, k, v, dense_mask(21, 21, True), scale))


@each_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_that_keep_rising(way, dtype):
    """By less than the kernel's rescale threshold in one row, by more in the next, and far past fp16's range in all."""
    keys = 12 * TILE
    q, k, v = heads(0, DEVICE, (1, 3, 140 if ON_GPU else 1, 128), *[(1, keys, 1, 128)] * 2, dtype=dtype)
    k[..., 0] = torch.arange(keys, device=DEVICE)[:, None] / TILE
    q[..., 0] = torch.tensor([20, 80, 600], device=DEVICE)[:, None]
    with way():
        got = ops.attention(q, k, v, return_lse=True)
    assert_matches(got, by_formula(q, k, v, dense_mask(3, keys, False)))


@each_way
@pytest.mark.parametrize(("causal", "tiles"), [(False, 1), (True, 1), pytest.param(True, 13, marks=pytest.mark.gpu)])
def test_a_mean_of_fp16s_largest_value_is_finite(way, causal, tiles):
    """All probs but the first round up, by almost half a step, while their sum is that of the exact ones."""
    q, k, v = torch.zeros(3, 1, tiles * TILE, 1, 64, dtype=torch.float16, device=DEVICE)
    q[..., 0], k[:, 0, :, 0], v[:] = 1, 1, 65504
    with way():
        out, _ = ops.attention(q[:, :2], k, v, scale=-math.log(0.5 + 1.05 * 2**-12), causal=causal, return_lse=True)
    assert (out == 65504).all()


@each_way
def test_fp16_means_keep_their_sign_and_true_infinities(way):
    q, k, v = torch.zeros(3, 1, TILE, 1, 64, dtype=torch.float16, device=DEVICE)
    q[..., 0], k[:, 0, :, 0], v[..., :3] = 1, 1, torch.tensor([-65504, 65504, -3], device=DEVICE)
    wanted = v[:, :2].clone()
    v[:, 1, :, 3:6] = wanted[..., 3:6] = torch.tensor([math.inf, -math.inf, math.nan], device=DEVICE)
    with way():
        out, _ = ops.attention(q[:, :2], k, v, scale=-math.log(0.5 + 1.05 * 2**-12), return_lse=True)
    torch.testing.assert_close(out, wanted, rtol=1e-3, atol=0, equal_nan=True)


@each_way
def test_views_of_one_buffer_and_heads_first(way):
    (fused,) = heads(0, DEVICE, (2, 2 * TILE + 9, 3, 2, 128))
    q, k, v = fused.unbind(2)
    out = torch.empty_like(q.transpose(1, 2).contiguous()).transpose(1, 2)
    with way():
        got = ops.attention(q, k.transpose(1, 2).contiguous().transpose(1, 2), v, return_lse=True, out=out)
    assert_matches(got, by_formula(q, k, v, dense_mask(q.shape[1], q.shape[1], False)))


@each_way
def test_no_keys_give_zeros(way):
    q, k = heads(0, DEVICE, (1, 5, 1, 64), (1, 0, 1, 64))
    with way():
        out, lse = ops.attention(q, k, k, return_lse=True)
    assert not out.any()
    assert lse.isneginf().all()


@each_way
@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_see_nothing_of_padding_or_each_other(way, causal):
    rng = random.Random(causal)
    for seed in range(12 if ON_GPU else 2):
        lengths = [[rng.choice([0, length(rng), length(rng)]) for _ in range(5)] for _ in "qk"]
        rows, keys = ([*itertools.accumulate(each, initial=rng.choice([0, 3]))] for each in lengths)
        q, k, v = heads(seed, DEVICE, (rows[-1] + 7, 2, 128), *[(keys[-1] + 5, 1, 128)] * 2)
        for t, offsets in ((q, rows), (k, keys), (v, keys)):
            t[: offsets[0]] = t[offsets[-1] :] = t[offsets[2] : offsets[3]] = math.nan
        cu_q, cu_k = (torch.tensor(each, device=DEVICE) for each in (rows, keys))
        out, lse = torch.ones_like(q), torch.ones(2, len(q), device=DEVICE)
        with way():
            ops.attention(q, k, v, causal=causal, return_lse=True, cu_seqlens=cu_q, cu_seqlens_k=cu_k, out=(out, lse))
        for s in (0, 1, 3, 4):
            own, seen = slice(*rows[s : s + 2]), slice(*keys[s : s + 2])
            mask = dense_mask(lengths[0][s], lengths[1][s], causal)
            assert_matches(
                (out[None, own], lse[None, :, own]), by_formula(q[None, own], k[None, seen], v[None, seen], mask)
            )
        for padding in (slice(rows[0]), slice(rows[-1], None)):
            assert not out[padding].any()
            assert lse[:, padding].isneginf().all()


@each_way
def test_every_packed_row_is_written_whatever_the_offsets(way):
    """There may be no sequence, and offsets may fall. All values are 1, so a row gets ones or, with no key, zeros."""
    rng, tokens = random.Random(0), 5 * TILE
    q = torch.ones(tokens, 1, 128, dtype=torch.bfloat16, device=DEVICE)
    for count in (1, 2, 3, 4, 6):
        offsets = torch.tensor([rng.randint(-9, tokens + 9) for _ in range(count)], device=DEVICE)
        out, lse = torch.full_like(q, math.nan), torch.full((1, tokens), math.nan, device=DEVICE)
        with way():
            ops.attention(q, q, q, return_lse=True, cu_seqlens=offsets, out=(out, lse))
        assert not lse.isnan().any()
        assert (torch.minimum(out.abs(), (out - 1).abs()) < 1e-2).all()


@each_way
@pytest.mark.parametrize("padded", [False, True])
def test_any_text_images_and_padding(way, padded):
    rng = random.Random(padded)
    for seed in range(30 if ON_GPU else 4):
        ids = [rng.choice([-1, i, i]) for i in range(rng.randint(1, 5))]
        image_ids = torch.tensor([i for i in ids for _ in range(length(rng, 2))], device=DEVICE)
        total, count = len(image_ids), rng.choice([1, 40]) if ON_GPU else 1
        prefix = rng.choice([0, rng.randrange(total), rng.randrange(total)])
        q, k, v = heads(seed, DEVICE, (2, total - prefix, 2 * count, 128), *[(2, total, count, 128)] * 2)
        key_valid = torch.ones(2, total, dtype=torch.bool, device=DEVICE) if padded else None
        if padded:
            start = rng.choice([prefix, rng.randrange(total)])
            key_valid[0, : rng.randint(0, total)] = key_valid[1, start : start + length(rng)] = False
            k[~key_valid] = v[~key_valid] = math.nan
        cached = {"k_prefix": k[:, :prefix].clone(), "v_prefix": v[:, :prefix].clone(), "key_valid": key_valid}
        with way():
            got = ops.block_causal_attention(q, k[:, prefix:], v[:, prefix:], image_ids, **cached)
        visible = image_mask(image_ids, total - prefix, key_valid)
        assert not faults(DENSE, got, by_formula(q, k, v, visible)[0])
        assert not got[~visible.any(-1).expand(2, -1)].any()


@pytest.mark.gpu
@pytest.mark.parametrize("prefix", [0, 30])
def test_the_last_tiles_of_long_images_are_split(prefix):
    image_ids = torch.tensor([-1] * 150 + [0] * 3000 + [-1] * 7 + [1] * 3100, device=DEVICE)
    q, k, v = heads(0, DEVICE, (1, len(image_ids) - prefix, 11, 128), *[(1, len(image_ids), 11, 128)] * 2)
    cached = {"k_prefix": k[:, :prefix], "v_prefix": v[:, :prefix]}
    got = ops.block_causal_attention(q, k[:, prefix:], v[:, prefix:], image_ids, **cached)
    last_head = [each[:, :, -1:] for each in (q, k, v)]
    assert not faults(DENSE, got[:, :, -1:], by_formula(*last_head, image_mask(image_ids, q.shape[1]))[0])


def test_a_block_causal_call_splits_its_last_wave_or_else_half_a_wave():
    def split(queries, keys, heads):
        problem = Problem(queries, keys, 1, heads, 128, "images", False, True)
        work = plan.tiling(problem, plan.default(problem, H100))
        return work.tiles - work.whole_tiles, work.num_splits

    assert [split(6257, 6257, 11), split(6227, 6257, 11)] == [(66, 4), (11, 10)]
    assert split(1100, 1100, 32) == (0, 1)


def test_an_image_longer_than_a_block_of_the_table():
    image_ids = torch.tensor([-1] * 3 + [5] * 10_000 + [-1] * 2 + [0] * 1100, device=DEVICE)
    q = torch.zeros(1, len(image_ids), 1, 64, dtype=torch.bfloat16, device=DEVICE)
    with kernel():
        (call,) = record_calls(lambda: ops.block_causal_attention(q, q, q, image_ids), dry=True)
    table = torch.zeros(call.workspace_bytes, dtype=torch.uint8, device=DEVICE)
    call.launches()[0].through_triton([*call.tensors[:-1], table])()
    kv_limits = [1, 2, 3, *[10_003] * 10_000, 10_004, 10_005, *[11_105] * 1100]
    assert table.view(torch.int32)[1 : 1 + len(image_ids)].tolist() == kv_limits


def test_wild_offsets_stay_inside_the_tensors():
    buffers = [t.fill_(math.nan) for t in heads(0, DEVICE, *[(3, 40, 1, 64)] * 2)]
    q, out = (t[1].fill_(1) for t in buffers)
    with kernel():
        ops.attention(q, q, q, cu_seqlens=torch.tensor([2**40, -7, 30, 10, 2**31 - 1], device=DEVICE), out=out)
    assert not out.isnan().any()
    assert buffers[1][::2].isnan().all()


@pytest.mark.parametrize(
    ("tested", "keys"), [(Plan("resident", 64, 256, 2, 264), 252), (Plan("streaming", 128, 128, 2, 132), 700)]
)
def test_a_plan_is_self_tested_on_keys_that_suit_it(tested, keys):
    selftest = op._selftest(torch.device("cpu"))
    for scope in ({"plan": tested}, {"implementation": "reference"}):
        assert record_calls(selftest, dry=True, **scope)[0].problem.keys == keys


def test_the_check_rejects_plausible_mistakes():
    q, k, v = heads(0, DEVICE, (1, 8, 2, 64), *[(1, 4100, 2, 64)] * 2)
    right = by_formula(q, k, v, dense_mask(8, 4100, True))[0]
    assert not faults(DENSE, right.bfloat16(), right)
    assert faults(DENSE, by_formula(q, k[:, :4096], v[:, :4096], dense_mask(8, 4096, False))[0], right)
    assert faults(DENSE, by_formula(q, k, v, dense_mask(8, 4100, True).tril(4091))[0], right)
    large = torch.tensor([[0.0, 3.0]])
    assert case_of(spec.DENSE).check_outputs({}, {"out": large + torch.tensor([0.015, 0])}, {"out": large})["out"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": (1, 4, 3, 64), "v": (1, 4, 3, 64)}, "k: its 3 heads must divide q's 2"),
        ({"q": (1, 4, 2, 320)}, "q: head size must be 1 to 256"),
        ({"v": (1, 5, 2, 64)}, "v: shape must be"),
        ({"k": (1, 2**29, 2, 64), "v": (1, 2**29, 2, 64)}, "k: a call takes at most 268435456 tokens"),
        ({"cu_seqlens_k": (3,)}, "cu_seqlens_k: needs cu_seqlens"),
        ({"q": (4, 2, 64), "k": (5, 2, 64), "v": (5, 2, 64), "cu_seqlens": (3,)}, "cu_seqlens_k: is needed"),
        ({"q": (4, 2, 64), "k": (4, 2, 64), "v": (4, 2, 64), "cu_seqlens": (0,)}, "cu_seqlens: must hold at least one"),
        ({"image_ids": (4,), "k_prefix": (1, 2, 2, 64)}, "v_prefix: k_prefix and v_prefix must be given together"),
        ({"image_ids": (4,), "k_prefix": (1, 2, 2, 64), "v_prefix": (1, 2, 2, 64)}, r"image_ids: shape must be \[6\]"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    shapes = dict.fromkeys("qkv", (1, 4, 2, 64)) | changes
    dtypes = {name: torch.int32 if len(shape) == 1 else torch.bfloat16 for name, shape in shapes.items()}
    arguments = {name: torch.empty(shape, dtype=dtypes[name], device="meta") for name, shape in shapes.items()}
    with pytest.raises(ValueError, match=message):
        (ops.block_causal_attention if "image_ids" in changes else ops.attention)(**arguments)


def test_the_definitions_count_their_shapes_and_visible_pairs():
    assert [len(each.workloads) for each in spec.BUILTINS] == [30, 18, 4, 4]
    name, axes = "prefix_cached_block_causal_h32_d128_prefix0", {"batch_size": 1, "num_heads": 1, "head_dim": 1}
    for tokens in (100, 4173):
        image_ids = inputs_of(name, q_len=tokens, **axes)["image_ids"]
        assert BUILTINS[name].signature.flops(axes | {"q_len": tokens}) == 4 * int(image_mask(image_ids, tokens).sum())


def test_each_regime_has_its_plan_and_no_workspace_grows_with_the_keys():
    def chosen(queries, keys, size):
        problem = Problem(queries, keys, 1, 32, size, "none", False, True)
        return (best := plan.default(problem, H100)).kernel, plan.tiling(problem, best).num_splits

    assert [chosen(6144, 6144, 128), chosen(6144, 126, 64)] == [("streaming", 3), ("resident", 1)]
    assert chosen(126, 6144, 64) == ("split", 4)
    rng = random.Random(0)
    for _ in range(500):
        problem = Problem(rng.randint(1, 9999), rng.randint(1, 10**6), 1, rng.randint(1, 9), 128, "none", False, True)
        for each in (problem, dataclasses.replace(problem, mask="causal")):
            assert plan.workspace_bytes(each, plan.default(each, H100)) <= 16 + 2 * 132 * (128 * 130 + 4) * 4


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_a_last_wave_cut_into_thirds(causal):
    q, k, v = heads(0, DEVICE, (1, 200, 40, 128), *[(1, 6200, 2, 128)] * 2)
    (call,) = record_calls(lambda: ops.attention(q, k, v, causal=causal), dry=True)
    assert call.device.multiprocessors != 132 or plan.tiling(call.problem, call.plan).num_splits == 3
    got = ops.attention(q, k, v, causal=causal, return_lse=True)
    assert_matches(got, by_formula(q, k, v, dense_mask(200, 6200, causal)))


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys", "size"), [(1500, 4173, 128), (6144, 126, 64), (126, 6144, 64)])
@pytest.mark.parametrize("factor", [1, 4])
def test_the_error_is_at_most_twice_cudnns(queries, keys, size, factor):
    inputs = inputs_of(DENSE, batch_size=1, q_len=queries, kv_len=keys, head_dim=size)
    inputs["q"] *= factor
    case = case_of(spec.DENSE)
    wanted = case.reference(**inputs)
    ours, theirs = (got.float() - wanted for got in (case.ours(inputs)(), case.peers[0].prepare(inputs).call()))
    assert ours.norm() <= 2 * theirs.norm()
    assert ours.abs().max() <= 2 * theirs.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("way", [WAYS["portable"], kernel], ids=["portable", "default"])
@pytest.mark.parametrize("keys", [100, 300])
def test_tensors_past_2_to_the_31_elements(way, keys):
    q = torch.empty(1, 2**19 + 200, 64, 64, dtype=torch.bfloat16, device=DEVICE).normal_()
    k, v = heads(0, DEVICE, *[(1, keys, 64, 64)] * 2)
    with way():
        got = ops.attention(q, k, v)[:, -300:]
    assert not faults(DENSE, got, by_formula(q[:, -300:], k, v, dense_mask(300, keys, False))[0])
