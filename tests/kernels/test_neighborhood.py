import itertools
import math
import random

import pytest
import torch
from support.examples.neighborhood import SMALL
from support.golden import golden_case
from support.kernels import BUILTINS, DEVICE, faults, generator, kernel, scores_of_any_size

from floorline import ops
from floorline.hardware.device import A100, H100
from floorline.kernels.neighborhood import models, op, peers, plan, reference, spec
from floorline.kernels.runtime.plan_choice import device_info
from floorline.kernels.runtime.planned_call import record_calls

attend = ops.neighborhood_attention_3d
WINDOWS = [(3, 5, 5), (3, 7, 7), (11, 11, 11)]


def label(sizes):
    return "x".join(map(str, sizes))


def qkv(grid, batch=1, heads=1, size=64, dtype=torch.bfloat16, seed=0):
    return torch.randn(3, batch, *grid, heads, size, generator=generator(seed), device=DEVICE, dtype=dtype).unbind()


def sliding(length, window):
    at = torch.arange(length, device=DEVICE)
    start = (at - window // 2).clamp(0, length - window)[:, None]
    return (at >= start) & (at < start + window)


def shrinking(length, window):
    at = torch.arange(length, device=DEVICE)
    return (at - at[:, None]).abs() <= window // 2


def dense(q, k, v, window, scale=None, axis_mask=sliding):
    """By a mask over all pairs of tokens, sharing nothing with the reference."""
    t, y, x = map(axis_mask, q.shape[1:4], window)
    flat = (each.double().flatten(1, 3).transpose(1, 2) for each in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*flat, torch.kron(torch.kron(t, y), x), scale=scale)
    return out.transpose(1, 2).reshape(q.shape)


def exact(q, k, v, window, scale=None):
    return reference.attend(q=q, k=k, v=v, kt=window[0], ky=window[1], kx=window[2], scale=scale)


def plans_for(q, window):
    problem = plan.Problem(len(q), q.shape[1:4], *q.shape[4:], window, True)
    return plan.candidates(problem, device_info(DEVICE))


def check(q, k, v, window, scale=None, plans=None):
    wanted = exact(q, k, v, window, scale)
    for each in plans or plans_for(q, window):
        with kernel(each):
            got = attend(q, k, v, window, scale=scale, out=torch.full_like(q, math.nan))
        assert not faults(SMALL, got, wanted), each


@pytest.mark.parametrize("case", [f"c{i}" for i in range(6)])
@pytest.mark.parametrize("pin", [kernel, lambda: ops.use("reference")], ids=["kernel", "reference"])
def test_golden_vectors(case, pin):
    t, about = golden_case("neighborhood", case)
    with pin():
        got = attend(t["q"], t["k"], t["v"], about["kernel_size"], scale=about["scale"])
    got, wanted = (got, t["out"]) if "out" in t else (got.reshape(-1, 64)[t["out.rows"].long()], t["out.values"])
    assert not faults(SMALL, got, wanted)


@pytest.mark.parametrize("seed", range(12))
def test_the_reference_matches_a_dense_mask(seed):
    rng = random.Random(seed)
    window = tuple(rng.choice((1, 3, 5, 7)) for _ in range(3))
    q, k, v = qkv([size + rng.randrange(6) for size in window], batch=2, heads=2, size=8, seed=seed)
    torch.testing.assert_close(exact(q, k, v, window).double(), dense(q, k, v, window), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_any_window_grid_and_head_size(seed):
    rng = random.Random(seed)
    window = tuple(rng.choice((1, 3, 5, 9)) for _ in range(3))
    q, k, v = qkv([side + rng.randrange(9) for side in window], size=(5, 80, 128)[seed], dtype=torch.float16, seed=seed)
    check(q, k, v, window, rng.choice((None, 0.5, -0.2)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "window", [(1, 3, 7), (3, 3, 3), (3, 11, 1), (1, 5, 13), (7, 7, 7), (5, 9, 3), (5, 13, 13)], ids=label
)
def test_other_windows_in_the_gpus_own_choice(window):
    plans = None
    for more, scale in ((0, None), (13, -0.2), (22, 8.0)):
        q, k, v = qkv([size + more for size in window], heads=5)
        check(q, k, v, window, scale, plans := plans or plans_for(q, window)[:1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("window", "size", "dtype"),
    [
        ((3, 7, 7), 64, torch.float16),
        ((11, 11, 11), 64, torch.float16),
        ((3, 7, 7), 128, torch.bfloat16),
        ((3, 9, 9), 128, torch.bfloat16),  # two stages, and several groups of key blocks
        ((1, 5, 13), 128, torch.float16),
    ],
    ids=str,
)
def test_fp16_and_heads_of_128_at_any_size_of_score(window, size, dtype):
    plans = None  # one for all the grids, so that it is compiled once
    for more, scale in ((0, None), (7, -5.0), (13, 0.0)):
        q, k, v = qkv([side + more for side in window], batch=2, heads=5, size=size, dtype=dtype)
        check(q, k, v, window, scale, plans := plans or plans_for(q, window)[:1])


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [-16, -12, -8, -4, 4, 8, 12, 16, 20])
def test_fp16_scores_either_side_of_what_needs_no_maximum(offset):
    """The offset is in every third frame's queries alone, so that most samples of scores miss it."""
    q, k, v = qkv((7, 9, 9), dtype=torch.float16)
    q[..., 0], k[..., 0] = 0, 8
    q[:, 3::3, ..., 0] = offset
    check(q, k, v, (3, 7, 7), plans=plans_for(q, (3, 7, 7))[:1])


@pytest.mark.gpu
@pytest.mark.parametrize("window", WINDOWS, ids=label)
def test_a_nan_in_a_key_reaches_only_the_queries_that_see_it(window):
    q, k, v = qkv([side + 14 for side in window])
    k[0, 9, 8, 7] = math.nan
    assert torch.equal(attend(q, k, v, window).isnan(), exact(q, k, v, window).isnan())


@pytest.mark.parametrize("window", WINDOWS, ids=label)
def test_a_grid_equal_to_the_window_is_dense_attention(window):
    q, k, v = qkv(window)
    with kernel():
        got = attend(q, k, v, window)
    assert not faults(SMALL, got, dense(q, k, v, window, axis_mask=lambda n, _: torch.ones(n, n, device=DEVICE).bool()))


@pytest.mark.parametrize("window", WINDOWS, ids=label)
def test_every_corner_sees_a_whole_window(window):
    """With equal scores the result is the mean of the window, and the values here are coordinates."""
    grid = [size + 2 for size in window]
    q, k, v = qkv(grid)
    v[0, :, :, :, 0, :3] = torch.cartesian_prod(*map(torch.arange, grid)).view(*grid, 3)
    with kernel():
        got = attend(torch.zeros_like(q), k, v, window)
    for corner in itertools.product((0, -1), repeat=3):
        assert got[0][corner][0, :3].tolist() == [size // 2 - 2 * at for size, at in zip(window, corner, strict=True)]


def test_the_gpus_portable_tile():
    q, k, v = qkv((5, 9, 10))
    check(q, k, v, (3, 5, 5), plans=[plan.portable(plan.Problem(1, (5, 9, 10), 1, 64, (3, 5, 5), True), A100)])


@pytest.mark.parametrize(
    "window", [WINDOWS[0], *(pytest.param(w, marks=pytest.mark.gpu) for w in WINDOWS[1:])], ids=label
)
@pytest.mark.parametrize("kind", ["peaked", "huge", "far below zero", "one huge key", "huge values"])
def test_scores_and_values_of_any_size(window, kind):
    """All but the first are beyond the range of the Gluon kernel's first pass."""
    q, k, v = qkv([size + (9 if DEVICE.type == "cuda" else 1) for size in window])
    if kind == "far below zero":
        q[..., 0], k[..., 0] = 32, -32
    elif kind == "one huge key":
        k[0, 1, 2, 3] *= 1000
    elif kind == "huge values":
        q[..., 0], k[..., 0], v = 16, 16, v * 2.0**90
    else:
        q = q * (4 if kind == "peaked" else 64)
    check(q, k, v, window)


@pytest.mark.parametrize(
    "window", [WINDOWS[0], *(pytest.param(w, marks=pytest.mark.gpu) for w in WINDOWS[1:])], ids=label
)
@pytest.mark.parametrize("scale", [0.125, -1e20])
def test_equal_scores_of_any_size_share_their_weight(window, scale):
    grid = [size + 2 for size in window]
    flat = scores_of_any_size(math.prod(grid), math.prod(grid), 64, torch.bfloat16, abs(scale))
    check(*(t.view(1, *grid, 1, 64) for t in flat), window, scale)


def test_crops_and_views_of_a_packed_buffer():
    packed = torch.randn(1, 6, 9, 12, 3, 2, 64, generator=generator(), device=DEVICE, dtype=torch.bfloat16)
    check(*packed[:, 1:5, 2:, :10].unbind(4), (3, 5, 5))


@pytest.mark.gpu
@pytest.mark.parametrize("window", WINDOWS, ids=label)
@pytest.mark.parametrize("extra", [(0, 0, 0), (1, 30, 1), (2, 3, 30), (6, 9, 10), (14, 16, 23), (40, 1, 2)], ids=label)
def test_every_plan_on_ragged_grids(window, extra):
    check(*qkv([size + more for size, more in zip(window, extra, strict=True)], batch=2, heads=3), window)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("window", "grid", "heads"),
    [
        *((window, (33, 16, 24), 32) for window in WINDOWS),
        ((3, 5, 5), (80, 34, 60), 20),
        ((3, 7, 7), (80, 34, 60), 20),
        ((11, 11, 11), (120, 16, 24), 4),
        ((3, 11, 11), (3, 120, 160), 32),
    ],
)
def test_grids_that_fill_the_gpu_with_a_few_huge_keys(window, grid, heads):
    """On an H100 these have tails, one-shot CTAs, and more work tiles than flags. Only some are rerun."""
    q, k, v = qkv(grid, heads=heads)
    k[0, ::7, ::29, ::37, ::3] *= 1000
    check(q, k, v, window, plans=plans_for(q, window)[:1])


@pytest.mark.gpu
@pytest.mark.parametrize("window", [WINDOWS[0], WINDOWS[2]], ids=label)
def test_tensors_past_two_to_the_31_elements(window):
    """Two views of one tensor stand for the inputs, to save memory."""
    x = torch.randn(1, 67, 272, 480, 4, 64, generator=generator(), device=DEVICE, dtype=torch.bfloat16)
    q, k = x[:, 1:], x[:, :-1]
    assert q.numel() > 2**31
    at, wanted = reference.sample(q=q, k=k, v=q, kt=window[0], ky=window[1], kx=window[2])
    out = torch.empty_like(q)
    for implementation in {each.implementation for each in plans_for(q, window)}:
        with ops.use(implementation):
            attend(q, k, q, window, out=out.fill_(math.nan))
        assert not faults(SMALL, out[at], wanted)
        assert not out.amax().isnan()


def test_a_sample_is_part_of_the_whole_and_meets_every_corner():
    q, k, v = qkv((9, 10, 11), size=4)
    at, values = reference.sample(q=q, k=k, v=v, kt=3, ky=3, kx=3)
    torch.testing.assert_close(values, exact(q, k, v, (3, 3, 3))[at])
    met = torch.zeros(q.shape[:4], dtype=torch.bool, device=DEVICE).index_put_(at, torch.tensor(True, device=DEVICE))
    assert met[0, ::8, ::9, ::10].all()


def test_the_check_rejects_plausible_mistakes():
    q, k, v = qkv((12, 12, 12))
    wanted = exact(q, k, v, (11, 11, 11))
    assert not faults(SMALL, wanted.bfloat16(), wanted)
    assert faults(SMALL, dense(q, k, v, (11, 11, 11), axis_mask=shrinking).bfloat16(), wanted)
    lost = v.clone()
    lost[0, 0, 0, 0] = 0  # one key of 1331
    assert faults(SMALL, exact(q, k, lost, (11, 11, 11)).bfloat16(), wanted)


@pytest.mark.parametrize(("grid", "window"), [((5, 9, 12), (3, 5, 5)), ((6, 7, 17), (5, 7, 3))])
def test_the_flex_peers_mask_is_the_definition(grid, window):
    mask, queries, keys, back = peers._block_mask(grid, window, DEVICE)
    allowed = mask.mask_mod(
        0, 0, torch.arange(len(queries), device=DEVICE)[:, None], torch.arange(len(keys), device=DEVICE)
    )
    listed = torch.zeros_like(allowed).view(-1, peers.TILE, len(keys) // peers.TILE, peers.TILE)
    for tile, (count, blocks) in enumerate(zip(mask.kv_num_blocks[0, 0], mask.kv_indices[0, 0], strict=True)):
        listed[tile, :, blocks[:count]] = True
    seen = torch.zeros(len(back), len(back), device=DEVICE).index_add_(
        1, keys, (allowed & listed.view_as(allowed))[back].float()
    )
    t, y, x = map(sliding, grid, window)
    assert torch.equal(seen, torch.kron(torch.kron(t, y), x).float())


@pytest.mark.parametrize(
    ("window", "kind", "message"),
    [
        ((5, 5, 5), ValueError, r"window \(5, 5, 5\) exceeds q's grid \(4, 6, 7\): T is 4, under 5"),
        ((3, 7, 7), ValueError, "Y is 6, under 7"),
        ((3, 5, 9), ValueError, "X is 7, under 9"),
        ((3, 4, 5), ValueError, "must be odd"),
        ((3, -1, 5), ValueError, "must be odd and from 1"),
        ((3, 5), ValueError, "three integers"),
        (3, TypeError, "three integers"),
        ((3, 5.0, 5), TypeError, "three integers"),
        ((True, 5, 5), TypeError, "three integers"),
        ((3, "5", 5), TypeError, "three integers"),
    ],
)
def test_a_bad_window_is_named(window, kind, message):
    q, k, v = qkv((4, 6, 7))
    attend(q, k, v, (3, 5, 5)), attend(q, k, v, (1, 5, 5))  # remembered calls, whose options some of these equal
    with pytest.raises(kind, match=f"^kernel_size: .*{message}"):
        attend(q, k, v, window)


def test_other_bad_arguments_are_named():
    q, k, v = qkv((3, 5, 5))
    with pytest.raises(ValueError, match=r"^k: shape must be \[1, 3, 5, 5, 1, 64\]"):
        attend(q, k[:, :, :4], v, (1, 1, 1))
    with pytest.raises(ValueError, match=r"^scale: must be finite"):
        attend(q, k, v, (1, 1, 1), scale=math.nan)
    with pytest.raises(ValueError, match=r"^out: shares memory with q"):
        attend(q, k, v, (1, 1, 1), out=q)
    with pytest.raises(ValueError, match=r"^q: head size must be from 1 to 128, got 256"):
        attend(*qkv((1, 1, 1), size=256), (1, 1, 1))
    with pytest.raises(ValueError, match=r"^q: B x T x Y x X x H may not exceed"):
        attend(*[torch.empty(1, 2048, 1024, 1024, 1, 8, dtype=torch.bfloat16, device="meta")] * 3, (1, 1, 1))


def test_the_tile_follows_the_grid_and_the_kernel_the_window():
    def chosen(grid, window, size=64):
        found = plan.default(plan.Problem(1, grid, 8, size, window, True), H100)
        return found.kernel, found.rows, found.columns

    assert chosen((18, 32, 48), (3, 7, 7)) == ("mma", 16, 8)
    assert chosen((18, 17, 30), (3, 7, 7)) == ("mma", 4, 32)
    assert chosen((18, 32, 48), (3, 7, 7), 128) == ("mma", 8, 8)
    assert chosen((18, 32, 48), (3, 11, 11)) == chosen((18, 32, 48), (7, 7, 7)) == ("wgmma", 2, 12)
    assert chosen((18, 32, 48), (9, 5, 5)) == chosen((18, 32, 48), (11, 11, 11)) == ("wgmma", 2, 8)
    assert all(chosen((18, 32, 48), window)[0] == "portable" for window in ((13, 3, 3), (3, 3, 15), (5, 21, 13)))


@pytest.mark.parametrize(
    ("window", "size", "dtype"), [((3, 7, 7), 64, torch.float16), ((1, 5, 3), 128, torch.bfloat16)], ids=str
)
def test_the_self_test_compiles_the_calls_own_kernel_and_no_other(window, size, dtype):
    q = torch.empty(1, 18, 32, 48, 8, size, dtype=dtype, device="meta")
    (call,) = record_calls(lambda: attend(q, q, q, window), dry=True, implementation="reference")
    (tested,) = record_calls(op._selftest(torch.device("cpu")), dry=True, plan=plan.default(call.problem, H100))
    assert (tested.problem.window, tested.problem.size, tested.args.q.dtype) == (window, size, dtype)


@pytest.mark.parametrize(("ky", "kx"), [(1, 1), (5, 5), (7, 7), (3, 13), (9, 7)])
def test_the_key_blocks_hold_each_key_of_a_half_once(ky, kx):
    for half in (0, 1):
        blocks = [block for block in plan.key_blocks(ky, kx) if block.first_half <= half <= block.last_half]
        keys = [(b.row - 2 * half + i // b.width, b.column + i % b.width) for b in blocks for i in range(16)]
        assert len(set(keys)) == len(keys)
        assert set(keys) >= set(itertools.product(range(ky + 1), range(kx + 3)))


def test_the_model_sets_shapes_get_a_gluon_kernel_on_an_h100():
    for builtin in models.MODELS:
        for axes in builtin.workloads:
            assert plan.default(spec.NEIGHBORHOOD.problems(builtin.constants | axes)[0], H100).kernel == "mma"


def test_a_schedule_covers_every_tile_in_splits_that_fill_the_queue():
    for frames, tiles in itertools.product((3, 4, 9, 33, 200), (1, 28, 67, 96, 131, 132, 133, 1000)):
        problem = plan.Problem(1, (frames, 7, 7), tiles, 64, (3, 7, 7), True)
        schedule = plan.schedule(problem, plan.default(problem, H100))
        assert schedule.one_shot_ctas + schedule.waves * H100.multiprocessors + schedule.last_wave == tiles
        assert schedule.split_frames // schedule.num_splits >= 2
        spare, tail = H100.multiprocessors - schedule.num_splits * schedule.last_wave, frames - schedule.split_frames
        assert spare >= 0
        assert tail == 0 or (tail >= 2 and spare > 0)


def test_the_45_shapes_get_the_gluon_kernel_on_an_h100():
    shapes = [builtin.constants | axes for builtin in spec.BUILTINS for axes in builtin.workloads]
    assert len({tuple(each.values()) for each in shapes}) == 45
    assert {"B": 1, "T": 69, "Y": 68, "X": 120} in BUILTINS[SMALL].workloads
    for axes in shapes:
        aligned, unaligned = spec.NEIGHBORHOOD.problems(axes)
        assert plan.default(aligned, H100).implementation == "hopper"
        assert plan.default(unaligned, H100).implementation == plan.default(aligned, A100).implementation == "triton"
