# mypy: allow-untyped-defs
"""The gate, in one pass."""

import triton
import triton.language as tl

from floorline.kernels.gating.plan import Args, Plan, Problem
from floorline.kernels.parts.dependent_launch import overlap_launches
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.launch import Launch


@triton.jit(do_not_specialize=["rows"])
def gated_kernel(
    x, gate, weight, output, x_strides, gate_strides, output_strides, rows, eps,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token, head, mask = row // HEADS, row % HEADS, (row < rows) & (column < SIZE)
    overlap_launches(PDL)
    values = tl.load(x + token * x_strides[0] + head * x_strides[1] + column, mask, 0.0).to(tl.float32)
    gates = tl.load(gate + token * gate_strides[0] + head * gate_strides[1] + column, mask, 0.0).to(tl.float32)
    if weight is not None:
        gain = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32)
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / SIZE) + eps) * gain
    values *= tl.sigmoid(gates) * gates if SILU else tl.sigmoid(gates)
    tl.store(output + token * output_strides[0] + head * output_strides[1] + column, values, mask)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    strides = (meta.strides[:2] for meta in (args.x, args.gate, args.output))
    constants = (*args.x.shape[1:], args.activation == "silu", plan.rows, plan.columns, plan.pdl)
    arguments = (args.x, args.gate, args.weight, args.output, *strides, problem.length, float(args.eps), *constants)
    grid = (ceil_div(problem.length, plan.rows) * ceil_div(problem.size, plan.columns), 1, 1)
    return [Launch(gated_kernel, grid, arguments, {"num_warps": plan.warps, "launch_pdl": plan.pdl})]
