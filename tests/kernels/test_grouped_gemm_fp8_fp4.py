"""The grouped GEMM: the golden vectors, empty and lopsided groups, and extreme scales."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from support.kernels import DEVICE, faults, fenced, inputs_of, kernel
from support.paths import shared

from floorline import ops
from floorline.hardware.device import A100, H100
from floorline.kernels.formats.experts import apply_scales
from floorline.kernels.formats.numbers import decode_e2m1
from floorline.kernels.grouped_gemm_fp8_fp4 import op, reference
from floorline.kernels.grouped_gemm_fp8_fp4 import plan as planner
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.skinny.config import configure
from floorline.kernels.grouped_gemm_fp8_fp4.spec import BUILTINS, GROUPED_GEMM, routed_rows, sizes
from floorline.kernels.runtime.plan_choice import device_info
from floorline.kernels.runtime.planned_call import record_calls

GROUPED = BUILTINS[0].name
N, K = (272, 1312) if DEVICE.type == "cuda" else (24, 128)  # on an H100, ragged tiles and steps, and unaligned scales
PLANS = planner.candidates(planner.Problem(1, 8, N, K, 32, True), device_info(DEVICE))
every_plan = pytest.mark.parametrize("plan", PLANS, ids=lambda plan: f"{plan.rows}x{plan.columns}")


def with_counts(counts, n=N, k=K, group=32, seed=0):
    """The experts that get no row have NaN scales."""
    inputs = inputs_of(GROUPED, seed, M=sum(counts), **sizes(len(counts), n, k, group))
    inputs["w_scale"][torch.tensor(counts) == 0] = 255
    return inputs | {"offsets": torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=DEVICE)}


def run(inputs, plan=None):
    with kernel(plan):
        return ops.grouped_gemm_fp8_fp4(**inputs)


def stale(rows, columns):
    return torch.full((rows, columns), 1234.0, dtype=torch.bfloat16, device=DEVICE)


def assert_close(got, wanted):
    """Tighter than the definition's tolerance, which leaves room for FP8 products."""
    error, rms = (got.double() - wanted).abs(), wanted.double().square().mean(1, keepdim=True).sqrt()
    assert (error <= 2**-7 * wanted.abs() + 2e-3 * rms).all()


def check(inputs, plan=None):
    assert_close(run(inputs, plan), reference.grouped_gemm_fp8_fp4(**inputs))


@pytest.mark.parametrize("case", range(4))
def test_golden_vectors(case):
    with safe_open(shared("golden/grouped_gemm.safetensors"), framework="pt") as stored:
        inputs = {each.name: stored.get_tensor(f"c{case}.{each.name}").to(DEVICE) for each in GROUPED_GEMM.inputs}
        wanted = stored.get_tensor(f"c{case}.out").to(DEVICE)
    inputs["a"] = inputs["a"].view(torch.float8_e4m3fn)
    assert_close(reference.grouped_gemm_fp8_fp4(**inputs), wanted)
    assert_close(run(inputs), wanted)


@every_plan
@pytest.mark.parametrize("counts", [[0, 0], [0, 170, 0], [0, 1, 0, 0, 64, 65, 0]], ids=["none", "one-owner", "ragged"])
def test_empty_experts_are_not_read(counts, plan):
    check(with_counts(counts), plan)


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes(seed):
    draw, group = random.Random(seed), 128 if seed % 2 else 32
    counts = [draw.choice([0, 1, draw.randint(2, 80)]) for _ in range(draw.randint(1, 4))]
    check(with_counts(counts, draw.randint(1, 300), group * draw.randint(1, 10), group, seed))


@pytest.mark.parametrize(("n", "k"), [(0, 32), (8, 0)])
def test_empty_dimensions(n, k):
    assert torch.equal(run(with_counts([2, 1], n, k)).cpu(), torch.zeros(3, n))


@every_plan
def test_every_code_is_exact_in_every_place(plan):
    """Rows of the identity pick out the weights, and the weights of the identity pick out the activations."""
    inputs = with_counts([K])
    ones = torch.full_like(inputs["a_scale"], 127)
    identity = torch.eye(K, device=DEVICE)
    got = run(inputs | {"a": identity.to(torch.float8_e4m3fn), "a_scale": ones}, plan)
    assert torch.equal(got.float().T, apply_scales(decode_e2m1(inputs["w"][0]), inputs["w_scale"][0]))
    codes = torch.arange(K, device=DEVICE).add(torch.arange(K, device=DEVICE)[:, None] * 2).to(torch.uint8)
    inputs["a"] = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)
    inputs["w"], inputs["w_scale"] = ops.quantize_weights_fp4(identity[None])
    assert torch.equal(run(inputs, plan).float(), apply_scales(inputs["a"].float(), inputs["a_scale"]))


@every_plan
def test_scales_of_one_expert_may_span_2_to_the_100(plan):
    """Each group's activations undo its weights' scale, so that every group counts in the sum."""
    inputs = with_counts([3])
    shifts = torch.linspace(-50, 50, K // 32, device=DEVICE).int()
    inputs |= {"w_scale": (inputs["w_scale"] + shifts).byte(), "a_scale": (inputs["a_scale"] - shifts).byte()}
    check(inputs, plan)


@every_plan
def test_nan_spoils_only_its_own_row_or_column(plan):
    inputs = with_counts([3, 2])
    inputs["a"].view(torch.uint8)[0, 5], inputs["a_scale"][3, 1], inputs["w_scale"][0, 7, 2] = 0xFF, 255, 255
    wanted = torch.zeros(5, N, dtype=torch.bool)
    wanted[0] = wanted[3] = wanted[:3, 7] = True
    assert torch.equal(run(inputs, plan).isnan().cpu(), wanted)


@every_plan
@pytest.mark.parametrize("offsets", [[-(2**31), 4, 2**31 - 1, 2**31 - 1], [9, 2, -7, 40], [2, 3, 3, 6]])
def test_wild_offsets_stay_inside_the_buffers(offsets, plan):
    inputs = with_counts([3, 3, 3]) | {"offsets": torch.tensor(offsets, dtype=torch.int32, device=DEVICE)}
    out, intact = fenced(stale(9, N))
    inputs["a"], inputs["a_scale"] = (fenced(inputs[name])[0] for name in ("a", "a_scale"))
    assert_close(run(inputs | {"out": out}, plan), reference.grouped_gemm_fp8_fp4(**inputs))
    assert intact()


@pytest.mark.parametrize(
    "plan",
    [None, planner.Plan(16, 64, 128, 3), *PLANS],
    ids=lambda plan: f"{plan.rows}x{plan.columns}" if plan else "reference",
)
def test_rows_that_no_expert_owns_get_zeros(plan):
    """N exceeds K, since the Gluon kernel clears K columns at a time."""
    n, k = (1424, K) if DEVICE.type == "cuda" else (24, 32)
    inputs, draw = with_counts([30, 20, 20], n, k), random.Random(0)
    drawn = [sorted(draw.randint(0, 70) for _ in range(4)) for _ in range(20 if DEVICE.type == "cuda" else 1)]
    for offsets in ([0, 0, 0, 0], [0, 9, 9, 69], [1, 5, 64, 70], [0, 11, 0, 0], [50, 60, 3, 8], *drawn):
        owned = torch.zeros(70, 1, dtype=torch.bool, device=DEVICE)
        for start, end in itertools.pairwise(offsets):
            owned[start:end] = True
        given = inputs | {"offsets": torch.tensor(offsets, dtype=torch.int32, device=DEVICE)}
        given["a_scale"] = inputs["a_scale"].where(owned, 255)  # NaN
        out, intact = fenced(stale(70, n))
        with kernel(plan) if plan else ops.use("reference"):
            ops.grouped_gemm_fp8_fp4(**given, out=out)
        assert torch.equal(out.any(1, keepdim=True), owned), offsets
        assert_close(out, reference.grouped_gemm_fp8_fp4(**given))
        assert intact()


def test_overlapping_groups_leave_nothing_stale():
    """These have 11 tiles, and the kernel has 9 CTAs for each tile of columns."""
    inputs = with_counts([14, 14, 14, 14, 14], 24, 32)
    inputs |= {name: inputs[name][:1].repeat(5, 1, 1) for name in ("w", "w_scale")}
    wanted = reference.grouped_gemm_fp8_fp4(**inputs)
    inputs["offsets"] = torch.tensor([0, 33, 0, 33, 0, 66], dtype=torch.int32, device=DEVICE)
    got = run(inputs | {"out": stale(70, 24)}, planner.Plan(16, 64, 128, 3))
    assert_close(got[:48], wanted[:48])
    assert got[48:66].isnan().all()
    assert not got[66:].any()


def test_weights_past_4_gib():
    """The memory between the two experts is never touched, so on a CPU it is never provided."""
    inputs = with_counts([1, 2])
    dense = inputs["w"]
    spread = torch.empty_strided(dense.shape, (2**32 + 4096, K // 2, 1), dtype=torch.uint8, device=DEVICE).copy_(dense)
    assert_close(run(inputs | {"w": spread}), reference.grouped_gemm_fp8_fp4(**inputs))


def test_the_check_rejects_plausible_wrong_kernels():
    inputs = with_counts([3, 4], 24, 5120)
    w, wanted = inputs["w"], reference.grouped_gemm_fp8_fp4(**inputs)
    assert not faults(GROUPED, wanted.bfloat16(), wanted)
    for wrong in (
        {"w": w << 4 | w >> 4},
        {"w": torch.nn.functional.pad(w[..., :-16], (0, 16))},
        {"a_scale": inputs["a_scale"][:, ::4]},
        {"offsets": inputs["offsets"] + torch.tensor([0, 1, 0], device=DEVICE)},
    ):
        assert faults(GROUPED, reference.grouped_gemm_fp8_fp4(**inputs | wrong).bfloat16(), wanted)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("a", (3, 48), "K must be a multiple of 32"),
        ("a_scale", (3, 2), r"shape must be \[M, K / 32\] or \[M, K / 128\]"),
        ("w", (2, 8, 128), r"shape must be \[E, N, 64\]"),
        ("w_scale", (2, 8, 1), r"shape must be \[2, 8, 4\]"),
        ("offsets", (2,), r"shape must be \[3\]"),
    ],
)
def test_mismatched_shapes_are_named(name, shape, message):
    inputs = with_counts([1, 2], 8, 128)
    with pytest.raises(ValueError, match=f"^{name}: {message}"):
        ops.grouped_gemm_fp8_fp4(**inputs | {name: inputs[name].new_empty(shape)})


def test_too_many_experts_are_refused():
    with pytest.raises(ValueError, match=r"^w: there must be 1 to 4096 experts"):
        ops.grouped_gemm_fp8_fp4(**with_counts([0] * 4097, 1, 32))


def test_the_floor_counts_only_the_experts_that_get_a_row():
    assert sorted(routed_rows(6, 384))[-7:] == [0, 1, 1, 1, 1, 1, 1]
    work = GROUPED_GEMM.work({"M": 6, **BUILTINS[0].constants}, BUILTINS[0].dtypes)
    assert work.read_bytes == 6 * 4608 * 5120 * 17 // 32 + 6 * (5120 + 160) + 1540
    assert max(routed_rows(2304, 384, 1.0)) > 2 * max(routed_rows(2304, 384))


def test_the_gluon_kernel_gets_only_what_it_can_take():
    def implementation(device=H100, **changes):
        problem = {"length": 36, "experts": 384, "n": 4608, "k": 5120, "group": 32, "dense": True} | changes
        return planner.default(planner.Problem(**problem), device).implementation

    for changes in (
        {},
        {"length": 49152, "k": 2304, "group": 128},
        {"k": 2880},
        {"k": 32},
        {"n": 8},
        {"experts": 1024},
    ):
        assert implementation(**changes) == "hopper"
    for changes in ({"device": A100}, {"dense": False}, {"k": 0}, {"n": 0}, {"n": 260}, {"experts": 1025}):
        assert implementation(**changes) == "triton"


@pytest.mark.parametrize("rows", [32, 64, 80, 96, 128, 176])
def test_a_slow_compiler_gets_fewer_mainloops_and_always_the_tallest(rows):
    plan = planner.Plan(rows, 256, 128, 3, H100.multiprocessors)
    every, few = planner.heights(plan, compiles_slowly=False), planner.heights(plan, compiles_slowly=True)
    assert set(few) <= set(every) and len(few) <= 7 and max(few) == rows


def test_the_skinny_kernel_gets_short_calls_of_few_aligned_rows():
    def plan(**changes):
        problem = {"length": 128, "experts": 32, "n": 2880, "k": 2880, "group": 32, "dense": True} | changes
        return planner.default(planner.Problem(**problem), H100)

    down, up = {"experts": 384, "n": 5120, "k": 2304}, {"experts": 384, "n": 4608, "k": 5120}
    for changes in ({}, {"length": 1}, {"n": 5760}, down | {"k": 288, "length": 192}):
        assert plan(**changes).skinny and plan(**changes).programs == 2 * H100.multiprocessors
    for changes in (down, up):
        assert plan(**changes, length=6).skinny and plan(**changes, length=6).programs == H100.multiprocessors
        assert not plan(**changes, length=36).skinny
    for changes in ({"length": 129}, {"aligned": False}, {"n": 2888}, {"k": 2592}, {"experts": 384}):
        assert plan(**changes).programs and not plan(**changes).skinny


def test_a_skinny_kernels_warps_cover_k_and_its_stages_fit():
    for k in range(32, planner.MAX_SKINNY_K + 1, 32):
        plan = planner.candidates(planner.Problem(1, 8, 48, k, 32, True), H100)[0]
        config, ctas = configure(8, 48, k, 32, plan), plan.programs // H100.multiprocessors
        assert plan.skinny and config.splits * config.chunks * planner.CHUNK >= k
        assert 3 <= config.stages <= 8 and ctas * (config.smem_bytes + 1024) <= 228 * 1024
        assert config.full + 8 * config.stages <= config.smem_bytes // 128 * 128 - 128


@pytest.mark.gpu
@pytest.mark.parametrize("k", [32, 288, 384, 672, 2304, 2880, 3072, 5120, 7168])
def test_the_skinny_kernel_at_every_split_of_k(k):
    draw, group = random.Random(k), 32 if k % 128 else 128
    plan = planner.candidates(planner.Problem(1, 70, 1040, k, group, True), device_info(DEVICE))[0]
    check(with_counts([draw.randint(0, 18) for _ in range(70)], 1040, k, group), plan)


@pytest.mark.parametrize(("k", "tested"), [(288, 288), (8224, 1312)])
def test_the_self_test_shares_the_calls_k_unless_that_is_huge(k, tested):
    own = op._OP.selftest_form(SimpleNamespace(a=torch.empty(1, k, device="meta")))
    (call,) = record_calls(op._selftest(torch.device("cpu"), *own), dry=True, implementation="reference")
    assert call.problem.k == tested


@pytest.mark.gpu
@every_plan
def test_every_height_of_tile_with_more_tiles_than_sms(plan):
    check(with_counts([*range(0, 180, 4), *range(1, 180, 8), 333], 784), plan)


@pytest.mark.gpu
@every_plan
def test_no_stage_is_refilled_while_a_short_tile_reads_it(plan):
    inputs = with_counts([*range(1, 17)] * 8, 784)
    first = run(inputs, plan)
    assert all(torch.equal(run(inputs, plan), first) for _ in range(100))


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "n", "k"), [(1, 8, 32), (1000, 1096, 288), (33, 136, 2880)])
def test_short_and_ragged_depths_and_many_experts(experts, n, k):
    draw = random.Random(0)
    check(with_counts([draw.randint(0, 20) for _ in range(experts - 1)] + [1], n, k))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "skew"), [(6, 0), (2304, 1), (49152, 1)])
def test_full_size_weights(rows, skew):
    """4.5 GB, so the last experts lie past 2^32 bytes. Three of them are checked, and the bits of a second call."""
    counts = [*routed_rows(rows - 1, 383, skew), 1]
    inputs = with_counts(counts, 4608, 5120)
    got, ends = run(inputs), [*itertools.accumulate(counts)]
    for expert in (counts.index(max(counts)), max(e for e in range(383) if counts[e]), 383):
        own = slice(ends[expert] - counts[expert], ends[expert])
        a, w = apply_scales(inputs["a"][own].float(), inputs["a_scale"][own]), decode_e2m1(inputs["w"][expert])
        assert_close(got[own], a @ apply_scales(w, inputs["w_scale"][expert]).T)
    assert torch.equal(got, run(inputs))
