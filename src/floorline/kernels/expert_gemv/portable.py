# mypy: allow-untyped-defs
"""One token needs no tensor cores, so each thread sums its own columns over the rows that it loads."""

import triton
import triton.language as tl

from floorline.kernels.expert_gemv.plan import Args, Plan, Problem
from floorline.kernels.parts.dependent_launch import overlap_launches
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.launch import Launch


@triton.jit(do_not_specialize=["top_k", "experts"])
def expert_gemv_kernel(
    x, ids, weight, bias, output, x_strides, weight_stride, bias_stride, top_k, experts, alpha, limit,
    K: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    STRIPS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    pair, first = (tl.program_id(0) // STRIPS).to(tl.int64), tl.program_id(0) % STRIPS * COLUMNS
    column = first + tl.arange(0, COLUMNS)
    x += pair // top_k * x_strides[0] + pair % top_k * x_strides[1]
    overlap_launches(PDL)
    expert = tl.minimum(tl.maximum(tl.load(ids + pair), 0), experts - 1).to(tl.int64)
    weight += expert * weight_stride + column[None, :]
    acc = tl.zeros((DEPTH, COLUMNS), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)[:, None]
        tile = tl.load(weight + k * N, (k < K) & (column[None, :] < N), 0.0, eviction_policy="evict_first")
        acc += tile.to(tl.float32) * tl.load(x + k, k < K, 0.0).to(tl.float32)
    result = tl.sum(acc, 0) + tl.load(bias + expert * bias_stride + column, column < N, 0.0).to(tl.float32)
    if alpha is None:
        tl.store(output + pair * N + column, result, column < N)
    else:
        gate, up = result.reshape(COLUMNS // 2, 2).split()
        gate, up = tl.where(gate > limit, limit, gate), tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
        half = first // 2 + tl.arange(0, COLUMNS // 2)
        tl.store(output + pair * (N // 2) + half, gate * tl.sigmoid(alpha * gate) * (up + 1), half < N // 2)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    experts, k, n = args.weight.shape
    strides = (args.x.strides[:2], args.weight.strides[0], args.bias.strides[0])
    numbers = (args.ids.shape[1], experts, None if args.alpha is None else float(args.alpha), float(args.limit))
    arguments = (args.x, args.ids, args.weight, args.bias, args.output, *strides, *numbers)
    grid = (problem.length * ceil_div(n, plan.columns), 1, 1)
    options = {"num_warps": plan.warps, "launch_pdl": plan.pdl}
    return [Launch(expert_gemv_kernel, grid, (*arguments, k, n, plan.columns, plan.depth, plan.pdl), options)]
