import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from support.examples.gemm import GEMM
from support.kernels import DEVICE, faults, fenced, generator, inputs_of, kernel

from floorline import ops
from floorline.hardware.device import A100, H100
from floorline.kernels.gemm import plan, reference
from floorline.kernels.runtime.plan_choice import device_info
from floorline.kernels.runtime.planned_call import record_calls
from floorline.measure.compare import same_bits

ON_HOPPER = device_info(DEVICE).sm == (9, 0)
TMA_TILES = plan._tiles("tma", H100)
POINTER_TILES = plan._tiles("pointers", A100)
PERSISTENT = dataclasses.replace(plan.PERSISTENT, programs=5)  # few programs, so that each takes several tiles
needs_tma = pytest.mark.skipif(DEVICE.type == "cuda" and not ON_HOPPER, reason="needs SM90 or the interpreter")
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs an SM90 GPU")


def integers(rows, columns, dtype, seed):
    """Small enough that every sum is exact in fp32, so that the result must be right to the bit."""
    return torch.randint(-3, 4, (rows, columns), generator=generator(seed), device=DEVICE).to(dtype)


def check_exactly(chosen, m, n, k, dtype=torch.bfloat16):
    (a, _), (b, _) = fenced(integers(m, k, dtype, 1)), fenced(integers(n, k, dtype, 2))
    out, intact = fenced(torch.full((m, n), float("nan"), dtype=dtype, device=DEVICE))
    with kernel(chosen):
        ops.gemm(a, b, out=out)
    assert torch.equal(out, (a.double() @ b.double().T).to(dtype)), (m, n, k)
    assert intact()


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
@pytest.mark.parametrize("k", [8, 64, 328, 1024])
def test_the_gluon_kernel_on_sizes_that_it_does_not_divide(k):
    for m in (1, 64, 65, 128, 129, 193, 3000):
        check_exactly(PERSISTENT, m, 840, k)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("tile", TMA_TILES[::3], ids=tile_id)
def test_the_rows_after_the_last_whole_wave(tile):
    mixed = dataclasses.replace(tile, kernel="persistent+tma", programs=5)
    for m in (3, 129, 256, 261, 700):
        check_exactly(mixed, m, 840, 328)


@pytest.mark.gpu
@needs_hopper
def test_what_follows_waits_for_both_overlapped_kernels():
    """One program takes every whole tile, so the second kernel finishes long before the first."""
    a, b = integers(3 * 128 + 5, 8192, torch.bfloat16, 1), integers(256, 8192, torch.bfloat16, 2)
    mixed = dataclasses.replace(TMA_TILES[0], kernel="persistent+tma", programs=3)
    assert plan.persistent_rows(plan.Problem(len(a), 256, 8192, True), mixed) == 384
    graph, out = torch.cuda.CUDAGraph(), torch.empty(len(a), 256, dtype=a.dtype, device=DEVICE)
    with kernel(mixed):
        ops.gemm(a, b)
        with torch.cuda.graph(graph):
            seen = ops.gemm(a, b, out=out.zero_()).clone()
    graph.replay()
    assert torch.equal(seen, (a.double() @ b.double().T).to(a.dtype))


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
    ("m", "n", "k", "kind", "rows"),
    [
        (1, 4096, 4096, "gemv", 8),
        (256, 4096, 4096, "tma", 128),
        (2053, 4096, 4096, "persistent+tma", 16),
        (4096, 12288, 4096, "persistent", 128),
        (24, 256, 16384, "pointers", 16),
        (4096, 4096, 4095, "pointers", 128),
    ],
)
def test_each_regime_gets_its_kernel(m, n, k, kind, rows):
    a, b = (torch.empty(size, k, dtype=torch.float16, device="meta") for size in (m, n))
    chosen = plan.default(record_calls(lambda: ops.gemm(a, b))[0].problem, H100)
    assert (chosen.kernel, chosen.rows) == (kind, rows)


def test_plans_suit_their_device_and_cover_every_row():
    rng = random.Random(0)
    for _ in range(500):
        problem = plan.Problem(*(int(2 ** rng.uniform(0, 16)) for _ in range(3)), aligned=rng.random() < 0.7)
        device = rng.choice([H100, A100])
        assert plan.portable(problem, device).implementation == "triton"
        for each in plan.candidates(problem, device):
            assert each.kernel == "pointers" or (problem.aligned and device is H100)
            assert 0 <= plan.persistent_rows(problem, each) <= problem.length
            assert not plan.workspace_bytes(problem, each) or problem.length <= plan.longest_with_workspace(
                problem, device
            )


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
