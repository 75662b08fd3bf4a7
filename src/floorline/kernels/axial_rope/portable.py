# mypy: allow-untyped-defs
"""The norm and the rotation, in one pass. The table of turns stays in L1."""

import triton
import triton.language as tl

from floorline.kernels.axial_rope.plan import Args, Plan, Problem
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.launch import Launch


@triton.jit(do_not_specialize=["T", "Y", "X"])
def axial_rope_kernel(
    x, weight, turns, output, T, Y, X, eps, scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, Y_START: tl.constexpr, X_START: tl.constexpr, VECTORS: tl.constexpr,
    CHANNELS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(X * HEADS, VECTORS)
    row, channel = tl.program_id(0) // tiles, tl.arange(0, CHANNELS)[None, :]
    vector = tl.program_id(0) % tiles * VECTORS + tl.arange(0, VECTORS)[:, None]
    mask = (vector < X * HEADS) & (channel < SIZE)
    offset = (row.to(tl.int64) * X * HEADS + vector) * SIZE + channel
    values = tl.load(x + offset, mask, 0.0).to(tl.float32)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / SIZE) + eps)
        values *= inverse_rms * tl.load(weight + channel, channel < SIZE, 0.0).to(tl.float32)
    values *= scale
    position = tl.where(channel < Y_START, row // Y % T, tl.where(channel < X_START, row % Y, vector // HEADS))
    cos, sin = tl.split(tl.load(turns + position * SIZE + channel, mask, 0.0).reshape(VECTORS, CHANNELS // 2, 2))
    even, odd = tl.split(values.reshape(VECTORS, CHANNELS // 2, 2))
    tl.store(output + offset, tl.join(even * cos - odd * sin, even * sin + odd * cos).reshape(VECTORS, CHANNELS), mask)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    tensors, numbers = (args.x, args.weight, args.turns, args.output), (float(args.eps), float(args.scale))
    constants = (problem.heads, problem.size, args.y_start, args.x_start, plan.vectors, plan.channels)
    grid = (problem.length * ceil_div(problem.columns * problem.heads, plan.vectors), 1, 1)
    arguments = (*tensors, *args.x.shape[1:4], *numbers, *constants)
    return [Launch(axial_rope_kernel, grid, arguments, {"num_warps": plan.warps})]
