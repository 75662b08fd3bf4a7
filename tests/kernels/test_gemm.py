import dataclasses
import functools
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support.examples.gemm import GEMM
from support.kernels import DEVICE, faults, fenced, generator, inputs_of, kernel

from floorline import ops
from floorline.hardware.device import A100, H100
from floorline.kernels.gemm import plan, reference, tiling
from floorline.kernels.gemm.cost import Tile
from floorline.kernels.gemm.hopper.schedule import Schedule, schedule, work_at
from floorline.kernels.gemm.matrices import matrices
from floorline.kernels.runtime import interpreter
from floorline.kernels.runtime.plan_choice import device_info
from floorline.kernels.runtime.planned_call import record_calls
from floorline.measure.compare import same_bits

ON_HOPPER = device_info(DEVICE).sm == (9, 0)
TMA_TILES = [plan.plan_of(tile, H100) for tile in plan.triton_tiles("tma")]
POINTER_TILES = [plan.plan_of(tile, A100) for tile in plan.triton_tiles("pointers")]
needs_tma = pytest.mark.skipif(DEVICE.type == "cuda" and not ON_HOPPER, reason="needs SM90 or the interpreter")
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs an SM90 GPU")


def integers(rows, columns, dtype, seed):
    """Small enough that every sum is exact in fp32, so that the result must be right to the bit."""
    return torch.randint(-3, 4, (rows, columns), generator=generator(seed), device=DEVICE).to(dtype)


def check_exactly(chosen, m, n, k, dtype=torch.bfloat16, addends=False):
    (a, _), (b, _) = fenced(integers(m, k, dtype, 1)), fenced(integers(n, k, dtype, 2))
    out, intact = fenced(integers(m, n, dtype, 3) if addends else a.new_full((m, n), float("nan")))
    options = {"bias": fenced(integers(1, n, dtype, 4)[0])[0], "residual": out} if addends else {}
    wanted = a.double() @ b.double().T + sum(options.values())
    with kernel(chosen):
        ops.gemm(a, b, out=out, **options)
    assert torch.equal(out, wanted.to(dtype)), (chosen, m, n, k)
    assert intact()


def cluster(rows, columns, swapped=False, splits=1):
    """A plan with few programs, so that each takes several tiles and a last wave is cut."""
    chosen = plan.plan_of(Tile("cluster", rows, columns, swapped, splits), H100)
    return dataclasses.replace(chosen, programs=10)


def tile_id(tile):
    return f"{tile.rows}x{tile.columns}"


@needs_tma
@pytest.mark.parametrize("tile", TMA_TILES, ids=tile_id)
def test_tma_tiles_on_sizes_that_they_do_not_divide(tile):
    for m in (1, tile.rows - 1, tile.rows + 1, 2 * tile.rows):
        check_exactly(tile, m, tile.columns + 24, 2 * tile.depth + 8, torch.float16 if m % 2 else torch.bfloat16)


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("tile", POINTER_TILES, ids=tile_id)
def test_pointer_tiles_on_sizes_that_they_do_not_divide(tile, splits):
    for m in (1, tile.rows + 1):
        check_exactly(dataclasses.replace(tile, splits=splits), m, tile.columns + 5, 5 * tile.depth + 3)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("rows", "dtype", "addends"),
    [
        (128, torch.bfloat16, False),
        (64, torch.float16, True),
        (128, torch.float16, True),
        (256, torch.bfloat16, False),
        (256, torch.float16, True),
    ],
    ids=str,
)
def test_the_cluster_kernel_at_every_width(rows, dtype, addends):
    pick = random.Random(rows + addends).choice
    for columns in range(8, tiling.MAX_COLUMNS[rows] + 1, 8):
        for swapped in (False, True):
            sizes = pick([1, 65, 129, 700, 4200]), pick([8, 72, 840]), pick([8, 77, 328, 712])
            check_exactly(cluster(rows, columns, swapped), *sizes, dtype, addends)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(("splits", "addends"), [(2, False), (4, True), (8, False)])
def test_the_cluster_kernel_s_splits(splits, addends):
    for *tile, m, n in itertools.product((64, 128), (32, 72, 128), (False, True), (1, 130), (8, 200)):
        check_exactly(cluster(*tile, splits), m, n, 64 * splits + 200, addends=addends)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(("tokens", "warps"), [(8, 4), (16, 8), (16, 16)])
def test_the_streaming_kernel_on_sizes_that_it_does_not_divide(tokens, warps):
    for m, k in itertools.product((2, tokens + 3), (8, 2888)):
        check_exactly(plan.Plan("gemv", tokens, 16, 128 * warps, 1, warps), m, 37, k, addends=warps > 4)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "constant"), [(16, False), (16, True), (600, False)])
def test_overlapping_kernels_see_what_the_one_before_wrote(m, constant):
    """Each product lets the next start early. That reads its result, as tokens or, if it may, as weights."""
    x, w = integers(4096, 4096, torch.bfloat16, 1), torch.eye(4096, dtype=torch.bfloat16, device=DEVICE).roll(1, 0)
    tokens, weights, graph = torch.zeros_like(x[:m]), torch.zeros_like(x), torch.cuda.CUDAGraph()

    def chain():
        tokens.zero_(), weights.zero_()
        ops.gemm(ops.gemm(x[:m], w, constant_weights=constant), w, out=tokens, constant_weights=constant)
        return ops.gemm(tokens, w, constant_weights=constant), ops.gemm(w[:m], ops.gemm(x, w, out=weights))

    chain()
    with torch.cuda.graph(graph):
        rolled, transposed = chain()
    graph.replay()
    assert torch.equal(rolled, x[:m].roll(3, 1))
    assert torch.equal(transposed, x.roll(2, 1).T[:m])


@triton.jit
def _list_work(out, s):
    s = Schedule(*[tl.load(s + i) for i in range(len(Schedule._fields))])
    index = 0 * s.count
    while index < s.count:
        for i, value in enumerate(work_at(index, s)):
            tl.store(out + 4 * index + i, value)
        index += 1


@pytest.mark.skipif(DEVICE.type == "cuda", reason="needs the interpreter")
@pytest.mark.parametrize("seed", range(20))
def test_the_cluster_kernel_s_tiles_cover_each_output_once(seed):
    rng = random.Random(seed)
    rows, swapped = rng.choice([128, 256]), rng.random() < 0.5
    chosen = cluster(rows, rng.randrange(64, tiling.MAX_COLUMNS[rows] + 1, 8), swapped)
    assert_covers_once(plan.Problem(rng.randint(1, 7000), 8 * rng.randint(1, 100), 64, True), chosen)


@pytest.mark.parametrize(("m", "n", "programs"), [(256, 2048, 10), (300, 1208, 9), (16589, 1280, 96)])
def test_a_last_wave_that_is_over_half_full_is_cut_across_its_tiles(m, n, programs):
    problem, chosen = plan.Problem(m, n, 328, True), dataclasses.replace(cluster(128, 256), programs=programs)
    s = schedule(problem, chosen)
    assert s.part_columns < chosen.columns < s.late_columns
    assert math.ceil(s.count / programs) == math.ceil(math.ceil(m / 128) * math.ceil(n / 256) / programs)
    if ON_HOPPER:
        check_exactly(chosen, m, n, problem.k, addends=m % 2)
    elif DEVICE.type == "cpu":
        assert_covers_once(problem, chosen)


def assert_covers_once(problem, chosen):
    s = schedule(problem, chosen)
    work, covered = torch.empty(s.count, 4, dtype=torch.int32), torch.zeros(s.rows, s.columns, dtype=torch.int8)
    with interpreter.mended():
        _list_work[(1,)](work, torch.tensor(s, dtype=torch.int32))
    for row, first_new_row, column, width in work.tolist():
        assert 0 <= row <= first_new_row and width % 8 == 0 and width <= chosen.columns
        covered[first_new_row : row + chosen.rows, column : column + width] += 1
    assert (covered == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["triton", pytest.param("hopper", marks=needs_hopper)])
def test_an_output_past_2_to_the_31_elements(implementation):
    for k in (64, 63)[: 1 + (implementation == "triton")]:
        a, b = integers(2**19 + 77, k, torch.bfloat16, 1), integers(4104, k, torch.bfloat16, 2)
        with ops.use(implementation):
            got = ops.gemm(a, b)
        for rows in (slice(300), slice(-1500, None)):
            assert torch.equal(got[rows], (a[rows].double() @ b.double().T).to(a.dtype))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1)])
def test_empty_and_tiny_products(m, n, k):
    a, b = (torch.ones(rows, k, dtype=torch.float16, device=DEVICE) for rows in (m, n))
    with kernel():
        got = ops.gemm(a, b, out=torch.full((m, n), 7.0, dtype=a.dtype, device=DEVICE))
    assert got.tolist() == [[k] * n] * m


def test_a_workspace_of_the_declared_size_is_enough_and_a_smaller_one_is_refused():
    inputs, split = inputs_of(GEMM, M=3, N=20, K=700), dataclasses.replace(POINTER_TILES[0], splits=2)
    workspace, intact = fenced(torch.full((2 * 3 * 20 * 4,), 255, dtype=torch.uint8, device=DEVICE), fill=7)
    with kernel(split):
        assert same_bits(ops.gemm(**inputs, workspace=workspace), ops.gemm(**inputs))
        assert intact()
        assert (workspace != 255).any()
        with pytest.raises(ValueError, match="workspace: this call needs 480 bytes, got 479"):
            ops.gemm(**inputs, workspace=workspace[:-1])


def test_the_output_may_not_overwrite_an_input():
    inputs = inputs_of(GEMM, M=8, N=8, K=8)
    with pytest.raises(ValueError, match="out: shares memory with A"):
        ops.gemm(**inputs, out=inputs["A"])


@pytest.mark.parametrize(
    ("m", "n", "k", "wanted"),
    [
        (1, 4096, 4096, {"kernel": "gemv", "rows": 8}),
        (16, 50257, 768, {"kernel": "gemv", "rows": 16}),
        (16, 4096, 4096, {"kernel": "gemv", "rows": 16}),
        (8, 4608, 3584, {"kernel": "gemv", "rows": 8}),
        (16, 5120, 3072, {"kernel": "tma", "rows": 16}),
        (16, 2048, 5376, {"kernel": "tma", "rows": 16}),
        (64, 4096, 4096, {"kernel": "tma", "rows": 32}),
        (512, 6144, 4096, {"kernel": "cluster", "rows": 128, "columns": 192}),
        (972, 4096, 4096, {"kernel": "cluster", "columns": 248, "swapped": True}),
        (3000, 8192, 8192, {"kernel": "cluster", "swapped": False}),
        (512, 256, 7168, {"kernel": "cluster", "splits": 4, "swapped": True}),
        (1024, 256, 7168, {"kernel": "cluster", "splits": 4, "swapped": True}),
        (512, 512, 8192, {"kernel": "cluster", "splits": 4, "swapped": False}),
        (4, 256, 16384, {"kernel": "cluster", "splits": 8}),
        (4096, 50257, 768, {"kernel": "tma"}),
        (4096, 4096, 4095, {"kernel": "pointers", "rows": 128}),
    ],
)
def test_each_regime_gets_its_kernel(m, n, k, wanted):
    a, b = (torch.empty(size, k, dtype=torch.float16, device="meta") for size in (m, n))
    chosen = plan.default(record_calls(lambda: ops.gemm(a, b))[0].problem, H100)
    assert {name: getattr(chosen, name) for name in wanted} == wanted


@pytest.mark.parametrize(("m", "n", "shared"), [(1536, 384, True), (768, 512, True), (1024, 256, False)])
def test_neighbours_share_the_tokens_of_a_narrow_product_unless_it_is_split(m, n, shared):
    problem = plan.Problem(m, n, 7168, True)
    assert (schedule(problem, plan.default(problem, H100)).height == 1) == shared


def test_plans_suit_their_device():
    rng = random.Random(0)
    for _ in range(500):
        m, n, k = (int(2 ** rng.uniform(-1, 16)) * rng.choice([1, 8, 8]) for _ in range(3))
        problem, device = plan.Problem(m, n, k, aligned=k > 0 and rng.random() < 0.7), rng.choice([H100, A100])
        assert plan.portable(problem, device).implementation == "triton"
        assert plan.candidates(problem, device)[0] == plan.default(problem, device)
        for each in plan.candidates(problem, device):
            assert each.kernel == "pointers" or (problem.aligned and device is H100)
            assert not plan.workspace_bytes(problem, each) or m <= plan.longest_with_workspace(problem, device)
            if each.kernel == "cluster":
                most = tiling.MAX_COLUMNS[each.rows] if each.splits == 1 else tiling.MAX_SPLIT_COLUMNS
                assert n % 8 == each.columns % 8 == 0 < each.columns <= most
                assert each.stages >= 4 and math.ceil(k / each.depth) >= each.splits


def test_large_products_keep_most_of_the_gpu_busy():
    """No cliffs: the tiles' waves, the last one's parts included, hold little more than the product."""
    rng = random.Random(0)
    for _ in range(300):
        problem = plan.Problem(rng.randint(512, 9000), 8 * rng.randint(384, 4000), 4096, True)
        s = schedule(problem, chosen := plan.default(problem, H100))
        columns = math.ceil(s.whole / 132) * chosen.columns + (s.part_columns if s.count > s.whole else 0)
        assert problem.length * problem.n > 0.8 * 132 * chosen.rows * columns, (problem, chosen)


def test_the_check_rejects_plausible_wrong_kernels():
    inputs = inputs_of(GEMM, M=16, N=64, K=12288)
    a, b, right = inputs["A"], inputs["B"], reference.gemm(**inputs)
    summed_in_bf16 = torch.zeros_like(right, dtype=torch.bfloat16)
    for start in range(0, 12288, 64):
        summed_in_bf16 += reference.gemm(A=a[:, start : start + 64], B=b[:, start : start + 64]).bfloat16()
    assert not faults(GEMM, right.bfloat16(), right)
    assert faults(GEMM, reference.gemm(A=a[:, :-1], B=b[:, :-1]), right)
    assert faults(GEMM, summed_in_bf16, right)


@pytest.mark.parametrize(
    "chosen",
    [
        None,
        POINTER_TILES[0],
        dataclasses.replace(POINTER_TILES[0], splits=2),
        pytest.param(TMA_TILES[0], marks=needs_tma),
    ],
    ids=["reference", "pointers", "split", "tma"],
)
def test_a_bias_and_a_residual_in_place_under_leading_dimensions(chosen):
    a, b, bias, residual = (integers(*size, torch.bfloat16, 3) for size in ((21, 72), (40, 72), (1, 40), (21, 40)))
    a, residual = a.view(3, 7, 72), residual.view(3, 7, 40)
    wanted = F.linear(a.double(), b.double(), bias[0].double()) + residual
    with kernel(chosen) if chosen else ops.use("reference"):
        assert ops.gemm(a, b, bias=bias[0], residual=residual, out=residual) is residual
    assert torch.equal(residual, wanted.to(a.dtype))


@pytest.mark.parametrize("view", [lambda t: t[0, 0], lambda t: t[:, -1:], lambda t: t[:, :0], lambda t: t[None]])
def test_leading_dimensions_as_in_linear(view):
    a, b = view(integers(12, 24, torch.float16, 1).view(3, 4, 24)), integers(8, 24, torch.float16, 2)
    with kernel():
        assert torch.equal(ops.gemm(a, b), F.linear(a.double(), b.double()).half())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: ops.gemm(a[:, :2], b), "A: rows must be evenly spaced"),
        (lambda a, b: ops.gemm(a[0, 0, 0], b), r"A: shape must be \[K\]"),
        (lambda a, b: ops.gemm(a, b, bias=b[0, :4]), r"bias: shape must be \[8\]"),
        (lambda a, b: ops.gemm(a, b, residual=a[0]), r"residual: shape must be \[3, 4, 8\]"),
        (lambda a, b: ops.gemm(a[0, :2], b, residual=a[1, :2], out=a[1, 1:3]), "out: shares memory with residual"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call(integers(12, 8, torch.float16, 1).view(3, 4, 8), integers(8, 8, torch.float16, 2))


def test_a_residual_whose_rows_overlap_is_kept_from_tma():
    a, b, row = (integers(*size, torch.bfloat16, 1) for size in ((40, 64), (72, 64), (1, 72)))
    call = functools.partial(ops.gemm, a, b, residual=row.expand(40, 72))
    assert not record_calls(call, dry=True)[0].problem.aligned
    with kernel():
        assert torch.equal(call(), F.linear(a.double(), b.double(), row[0].double()).to(a.dtype))


def test_one_row_has_the_strides_of_several():
    """Triton compiles for each stride's divisibility, so another would miss what a warm-up compiled."""
    a, b = (torch.empty(rows, 328, dtype=torch.float16, device="meta") for rows in (2, 200))
    one, two = (matrices(record_calls(functools.partial(ops.gemm, rows, b))[0].args) for rows in (a[:1], a))
    assert (one.A.strides, one.C.strides) == (two.A.strides, two.C.strides) == ((328, 1), (200, 1))
