"""Two plain Triton kernels with one tile a program: one through pointers for any layout, and one through TMA.

Up to a few hundred rows the TMA kernel is the fastest that we have, because it has the shortest prologue.
"""

from typing import Any

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from floorline.kernels.gemm.plan import Plan, Problem
from floorline.kernels.parts.tiles import grouped_tile, slid_start
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.slot import Slot

MERGE_BLOCK = 512


@triton.jit
def _store(C, c_stride, total, first_row, first_column, lowest_row, M, N: tl.constexpr):
    row = first_row + tl.arange(0, total.shape[0])[:, None]
    column = first_column + tl.arange(0, total.shape[1])[None, :]
    inside = (row >= lowest_row) & (row < M) & ((column < N) | (N % total.shape[1] == 0))
    tl.store(C + row.to(tl.int64) * c_stride + column, total, inside)


@triton.jit(do_not_specialize=["M"])
def gemm_kernel(
    A, B, C, M, a_stride, b_stride, c_stride,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """With SPLITS above 1, C is the workspace and gets fp32 [SPLITS, M, N]."""
    row_tile, column_tile = grouped_tile(tl.program_id(0), tl.cdiv(M, ROWS), (N + COLUMNS - 1) // COLUMNS, 8)
    row = (row_tile * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = (column_tile * COLUMNS + tl.arange(0, COLUMNS)[:, None]).to(tl.int64)
    STEPS: tl.constexpr = (K + DEPTH * SPLITS - 1) // (DEPTH * SPLITS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        k = (tl.program_id(1) * STEPS + step) * DEPTH + tl.arange(0, DEPTH)[None, :]
        k_inside = (k < K) | (K % (DEPTH * SPLITS) == 0)
        b = tl.load(B + column * b_stride + k, ((column < N) | (N % COLUMNS == 0)) & k_inside, 0.0)
        a = tl.load(A + row * a_stride + k, (row < M) & k_inside, 0.0)
        total = tl.dot(a, b.T, total)
    if SPLITS > 1:
        C = C.to(tl.pointer_type(tl.float32)) + tl.program_id(1).to(tl.int64) * M * N
    _store(C, c_stride, total, row_tile * ROWS, column_tile * COLUMNS, 0, M, N)


@triton.jit(do_not_specialize=["M"])
def gemm_merge_kernel(workspace, C, M, c_stride, N: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """Sums the splits in a fixed order, so that the same call gives the same bits."""
    partials, count = workspace.to(tl.pointer_type(tl.float32)), M.to(tl.int64) * N
    cell = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + split * count + cell, cell < count, 0.0)
    tl.store(C + cell // N * c_stride + cell % N, total, cell < count)


@triton.jit(do_not_specialize=["M"])
def gemm_tma_kernel(
    A, A_more, B, C, CD, CD_more, M, c_stride,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, MORE: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """A tile has ROWS + MORE rows. Triton's blocks are powers of two, so MORE gets a product of its own."""
    row_tile, column_tile = grouped_tile(tl.program_id(0), tl.cdiv(M, ROWS + MORE), (N + COLUMNS - 1) // COLUMNS, 16)
    row, column = slid_start(row_tile, M, ROWS + MORE), column_tile * COLUMNS
    total = tl.zeros((COLUMNS, ROWS) if TRANSPOSED else (ROWS, COLUMNS), tl.float32)
    if MORE:
        more = tl.zeros((COLUMNS, MORE), tl.float32)
    for k in range(0, K, DEPTH):
        b, a = B.load([column, k]), A.load([row, k])
        total = tl.dot(b, a.T, total) if TRANSPOSED else tl.dot(a, b.T, total)
        if MORE:
            more = tl.dot(b, A_more.load([row + ROWS, k]).T, more)
    own = row_tile * (ROWS + MORE)  # rows below this belong to the previous tile
    if CD is not None:
        CD.store([row, column], (total.T if TRANSPOSED else total).to(CD.dtype))
        if MORE:
            CD_more.store([row + ROWS, column], more.T.to(CD.dtype))
    else:
        _store(C, c_stride, total.T if TRANSPOSED else total, row, column, own, M, N)
        if MORE:
            _store(C, c_stride, more.T, row + ROWS, column, own, M, N)


def _blocks(slot: Slot, rows: int, columns: int) -> Any:
    return TensorDescriptor(slot, list(slot.shape), list(slot.strides), [rows, columns]) if rows else None


def launches(problem: Problem, plan: Plan, t: Any) -> list[Launch]:
    m, n, k = problem.length, problem.n, problem.k
    grid = (ceil_div(m, plan.rows) * ceil_div(n, plan.columns), plan.splits, 1)
    options = {"num_warps": plan.warps, "num_stages": plan.stages}
    if not grid[0]:
        return []
    if plan.kernel == "tma":
        rows = 1 << (plan.rows.bit_length() - 1)
        more = plan.rows - rows
        tensors = (
            _blocks(t.A, rows, plan.depth),
            _blocks(t.A, more, plan.depth),
            _blocks(t.B, plan.columns, plan.depth),
            t.C,
            _blocks(t.C, rows * plan.tma_store, plan.columns),
            _blocks(t.C, more * plan.tma_store, plan.columns),
        )
        tile = (rows, more, plan.columns, plan.depth, plan.transposed)
        return [Launch(gemm_tma_kernel, grid, (*tensors, m, t.C.strides[0], n, k, *tile), options)]

    target, stride = (t.workspace, n) if plan.splits > 1 else (t.C, t.C.strides[0])
    sizes = (plan.rows, plan.columns, plan.depth, plan.splits)
    product = Launch(
        gemm_kernel, grid, (t.A, t.B, target, m, t.A.strides[0], t.B.strides[0], stride, n, k, *sizes), options
    )
    if plan.splits == 1:
        return [product]
    merging = (t.workspace, t.C, m, t.C.strides[0], n, plan.splits, MERGE_BLOCK)
    return [product, Launch(gemm_merge_kernel, (ceil_div(m * n, MERGE_BLOCK), 1, 1), merging, {"num_warps": 4})]
