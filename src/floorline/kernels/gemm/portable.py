# mypy: allow-untyped-defs
"""Two plain Triton GEMMs with one tile a program: through pointers, for any layout and split-K, and through TMA.

For one wave of small tiles the TMA kernel is faster than the Gluon one, because its steps are deeper.
"""

from typing import Any

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from floorline.kernels.gemm.matrices import Matrices, matrices
from floorline.kernels.gemm.plan import Args, Plan, Problem, row_blocks, tile_count
from floorline.kernels.parts.addressing import clamp_tile_start, grouped_tile
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.tensor_meta import TensorMeta

MERGE_BLOCK = 512


@triton.jit
def _add(acc, addends, row, column, mask, N: tl.constexpr):
    bias, residual, residual_stride = addends
    if bias is not None:
        acc += tl.load(bias + column, column < N, 0.0).to(tl.float32)
    if residual is not None:
        acc += tl.load(residual + row.to(tl.int64) * residual_stride + column, mask, 0.0).to(tl.float32)
    return acc


@triton.jit
def _store(C, c_stride, addends, acc, first_row, first_column, min_row, M, N: tl.constexpr, BLOCK_N: tl.constexpr):
    row = first_row + tl.arange(0, acc.shape[0])[:, None]
    column = first_column + tl.arange(0, BLOCK_N)[None, :]
    mask = (row >= min_row) & (row < M) & ((column < N) | (N % BLOCK_N == 0))
    tl.store(C + row.to(tl.int64) * c_stride + column, _add(acc, addends, row, column, mask, N), mask)


@triton.jit(do_not_specialize=["M"])
def gemm_kernel(
    A, B, C, M, a_stride, b_stride, c_stride, bias, residual, residual_stride,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """Compute a tile. With SPLITS above 1, C is the workspace and gets fp32 [SPLITS, M, N]."""
    row_tile, column_tile = grouped_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), (N + BLOCK_N - 1) // BLOCK_N, 8)
    row = (row_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    column = (column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]).to(tl.int64)
    STEPS: tl.constexpr = (K + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(STEPS):
        k = (tl.program_id(1) * STEPS + step) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        k_mask = (k < K) | (K % (BLOCK_K * SPLITS) == 0)
        b = tl.load(B + column * b_stride + k, ((column < N) | (N % BLOCK_N == 0)) & k_mask, 0.0)
        a = tl.load(A + row * a_stride + k, (row < M) & k_mask, 0.0)
        acc = tl.dot(a, b.T, acc)
    if SPLITS > 1:
        C = C.to(tl.pointer_type(tl.float32)) + tl.program_id(1).to(tl.int64) * M * N
    _store(
        C, c_stride, (bias, residual, residual_stride), acc, row_tile * BLOCK_M, column_tile * BLOCK_N, 0, M, N, BLOCK_N
    )


@triton.jit(do_not_specialize=["M"])
def gemm_merge_kernel(
    workspace, C, M, c_stride, bias, residual, residual_stride,
    N: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Sum the splits in a fixed order, so that the same call gives the same bits."""
    partials, count = workspace.to(tl.pointer_type(tl.float32)), M.to(tl.int64) * N
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        acc += tl.load(partials + split * count + index, index < count, 0.0)
    row, column = index // N, index % N
    acc = _add(acc, (bias, residual, residual_stride), row, column, index < count, N)
    tl.store(C + row * c_stride + column, acc, index < count)


@triton.jit(do_not_specialize=["M"])
def gemm_tma_kernel(
    A, A_extra, B, C, M, c_stride, bias, residual, residual_stride,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, EXTRA_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute BLOCK_M + EXTRA_M rows. Blocks are powers of two, so that takes two dots.

    B is the 64-row operand of wgmma, which lets A be narrow. C is a descriptor if `c_stride` is None.
    """
    row_tiles = tl.cdiv(M, BLOCK_M + EXTRA_M)
    row_tile, column_tile = grouped_tile(tl.program_id(0), row_tiles, (N + BLOCK_N - 1) // BLOCK_N, 16)
    tile_row, column = row_tile * (BLOCK_M + EXTRA_M), column_tile * BLOCK_N
    row = clamp_tile_start(tile_row, M, BLOCK_M + EXTRA_M)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if EXTRA_M:
        acc_extra = tl.zeros((BLOCK_N, EXTRA_M), tl.float32)
    for k in range(0, K, BLOCK_K):
        b = B.load([column, k])
        acc = tl.dot(b, A.load([row, k]).T, acc)
        if EXTRA_M:
            acc_extra = tl.dot(b, A_extra.load([row + BLOCK_M, k]).T, acc_extra)
    if c_stride is None:
        C.store([row, column], acc.T.to(C.dtype))  # rows shared with a neighbour get the same bits twice
    else:
        _store(C, c_stride, (bias, residual, residual_stride), acc.T, row, column, tile_row, M, N, BLOCK_N)
        if EXTRA_M:
            _store(
                C,
                c_stride,
                (bias, residual, residual_stride),
                acc_extra.T,
                row + BLOCK_M,
                column,
                tile_row,
                M,
                N,
                BLOCK_N,
            )


def _descriptor(meta: TensorMeta, rows: int, columns: int) -> Any:
    block = [int(rows), int(columns)]  # Triton takes no symbol here
    return TensorDescriptor(meta, list(meta.shape), list(meta.strides), block) if rows else None


def _addends(args: Matrices) -> tuple[Any, ...]:
    return args.bias, args.residual, args.residual.strides[0] if args.residual else None


def _tma_launch(problem: Problem, plan: Plan, args: Matrices) -> Launch:
    rows, extra = row_blocks(plan)
    boxes = (args.A, rows), (args.A, extra), (args.B, plan.columns)
    operands = [_descriptor(meta, height, plan.depth) for meta, height in boxes]
    # A TMA store gains 1.5% on large tiles, and on small ones only costs a descriptor.
    by_tma = rows >= 128 and not (extra or problem.n % 8 or args.bias or args.residual)
    result, stride = (_descriptor(args.C, rows, plan.columns), None) if by_tma else (args.C, args.C.strides[0])
    sizes = (problem.n, problem.k, rows, extra, plan.columns, plan.depth)
    return Launch(
        gemm_tma_kernel,
        (tile_count(problem, plan), 1, 1),
        (*operands, result, problem.length, stride, *_addends(args), *sizes),
        {"num_warps": plan.warps, "num_stages": plan.stages},
    )


def launches(problem: Problem, plan: Plan, call: Args) -> list[Launch]:
    if not problem.length or not problem.n:
        return []
    args = matrices(call)
    if plan.kernel == "tma":
        return [_tma_launch(problem, plan, args)]
    m, n = problem.length, problem.n
    result, stride = (call.workspace, n) if plan.splits > 1 else (args.C, args.C.strides[0])
    addends = (None, None, None) if plan.splits > 1 else _addends(args)
    sizes = (n, problem.k, plan.rows, plan.columns, plan.depth, plan.splits)
    main = Launch(
        gemm_kernel,
        (tile_count(problem, plan), plan.splits, 1),
        (args.A, args.B, result, m, args.A.strides[0], args.B.strides[0], stride, *addends, *sizes),
        {"num_warps": plan.warps, "num_stages": plan.stages},
    )
    if plan.splits == 1:
        return [main]
    arguments = (call.workspace, args.C, m, args.C.strides[0], *_addends(args), n, plan.splits, MERGE_BLOCK)
    return [main, Launch(gemm_merge_kernel, (ceil_div(m * n, MERGE_BLOCK), 1, 1), arguments, {"num_warps": 4})]
