# mypy: allow-untyped-defs
"""RMSNorm in Triton. Many rows are bound by bandwidth, and a few by one trip to memory, which the weight shares."""

import triton
import triton.language as tl

from floorline.kernels.parts.dependent_launch import overlap_launches
from floorline.kernels.parts.projection import gain
from floorline.kernels.planning import ceil_div
from floorline.kernels.rmsnorm.plan import Args, Plan, Problem, row_layout
from floorline.kernels.runtime.launch import Launch


@triton.jit
def _row_start(row, inner_rows, strides):
    outer, inner = strides
    return row * inner if inner_rows is None else row // inner_rows * outer + row % inner_rows * inner


@triton.jit
def _load_sum(x, x_rows, residual, residual_rows, column, mask):
    hidden = tl.load(x + x_rows + column, mask, 0.0).to(tl.float32)
    if residual is not None:
        hidden += tl.load(residual + residual_rows + column, mask, 0.0).to(tl.float32)
    return hidden


@triton.jit(do_not_specialize=["rows", "inner_rows"])
def rmsnorm_kernel(
    x, weight, residual, output, summed, eps, rows, inner_rows, x_strides, residual_strides, output_strides,
    summed_strides, WIDTH: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    EARLY_WEIGHT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row_mask = (row < rows) | (ROWS == 1)
    x_rows, residual_rows = _row_start(row, inner_rows, x_strides), _row_start(row, inner_rows, residual_strides)
    output_rows, summed_rows = _row_start(row, inner_rows, output_strides), _row_start(row, inner_rows, summed_strides)
    overlap_launches(PDL)

    if WIDTH > BLOCK:
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            part = _load_sum(x, x_rows, residual, residual_rows, column, row_mask & (column < WIDTH))
            squares += part * part
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        mask = row_mask & (column < WIDTH)
        gamma = gain(tl.load(weight + column, column < WIDTH, 0.0), OFFSET)
        hidden = _load_sum(x, x_rows, residual, residual_rows, column, mask)
        if EARLY_WEIGHT:
            # eps is never negative. Without this false dependence, ptxas moves the weight's load to after the row has
            # arrived, and a small batch waits for memory twice.
            hidden = tl.where(eps < 0, gamma, hidden)
        if WIDTH <= BLOCK:
            squares = hidden * hidden
        rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) * (1.0 / WIDTH) + eps)
        tl.store(output + output_rows + column, hidden * rstd * gamma, mask)
        if summed is not None:
            tl.store(summed + summed_rows + column, hidden, mask)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    inner_rows, strides = row_layout(args)
    tensors = (args.x, args.weight, args.residual, args.output, args.summed)
    constants = (problem.width, float(args.weight_offset), plan.rows, plan.block, plan.early_weight, plan.pdl)
    arguments = (*tensors, float(args.eps), problem.length, inner_rows, *strides, *constants)
    options = {"num_warps": plan.warps, "launch_pdl": plan.pdl}
    return [Launch(rmsnorm_kernel, (ceil_div(problem.length, plan.rows), 1, 1), arguments, options)]
