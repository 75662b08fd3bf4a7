# mypy: allow-untyped-defs
"""The layer in plain Triton, for any layout: a sort, two grouped GEMMs of one tile a CTA, and the weighted sum."""

import triton
import triton.language as tl

from floorline.kernels.grouped_gemm_fp8_fp4.portable import load_weights
from floorline.kernels.grouped_gemm_fp8_fp4.tile_scheduler import cumulative_tiles, find_tile
from floorline.kernels.moe.plan import Args, Plan, Problem, workspace
from floorline.kernels.moe.routing import combine_launch, part, sort_pairs
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.launch import Launch

SORT_BLOCK = 512


@triton.jit(do_not_specialize=["offsets", "row_tokens", "pair_rows", "pairs", "ids_stride"])
def moe_sort_kernel(
    ids, workspace, offsets, row_tokens, pair_rows, pairs, ids_stride, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    offsets = part(workspace, offsets, tl.int32)
    row_tokens, pair_rows = part(workspace, row_tokens, tl.int32), part(workspace, pair_rows, tl.int32)
    sort_pairs(tl.program_id(0), ids, offsets, row_tokens, pair_rows, pairs, ids_stride, TOP_K, BLOCK)


@triton.jit(do_not_specialize=["offsets", "source", "target", "pairs", "experts"])
def moe_project_kernel(
    x, w, w_scale, bias, workspace, offsets, source, target, pairs, experts, N, K, limit, alpha, up_offset,
    x_stride, w_expert, w_stride, w_scale_expert, w_scale_stride, bias_stride,
    INTERLEAVED: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    """With `x`, gather the tokens listed at `source`, and store the activation. Without, multiply the rows there."""
    offsets, column_tiles = part(workspace, offsets, tl.int32), tl.cdiv(N, BLOCK_N)
    tile_ends = cumulative_tiles(offsets, tl.arange(0, EXPERTS), experts, pairs, BLOCK_M)
    expert, first, rows = find_tile(tl.program_id(0) // column_tiles, tile_ends, offsets, experts, pairs, BLOCK_M)
    if rows > 0:
        row_mask, row = tl.arange(0, BLOCK_M)[:, None] < rows, first.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
        first_column = tl.program_id(0) % column_tiles * BLOCK_N
        column = first_column + tl.arange(0, BLOCK_N)
        w_row = column.to(tl.int64)
        if x is None:
            a_rows = part(workspace, source, tl.bfloat16) + row * K
        else:
            a_rows = x + tl.load(part(workspace, source, tl.int32) + row, row_mask, 0).to(tl.int64) * x_stride
            if not INTERLEAVED:
                w_row = w_row // 2 + w_row % 2 * (N // 2)
        w_rows = w + expert.to(tl.int64) * w_expert + w_row[:, None] * w_stride
        w_scales = w_scale + expert.to(tl.int64) * w_scale_expert + w_row[:, None] * w_scale_stride
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            weights = load_weights(w_rows, w_scales, column[:, None] < N, step, K, BLOCK_K)
            acc = tl.dot(tl.load(a_rows + k, row_mask & (k < K), 0.0), weights.T, acc)
        if bias is not None:
            acc += tl.load(bias + expert.to(tl.int64) * bias_stride + w_row, column < N, 0.0).to(tl.float32)[None, :]
        results = part(workspace, target, tl.bfloat16)
        if x is None:
            tl.store(results + row * N + column[None, :], acc, row_mask & (column[None, :] < N))
        else:
            gate, up = acc.reshape(BLOCK_M, BLOCK_N // 2, 2).split()
            unit = first_column // 2 + tl.arange(0, BLOCK_N // 2)[None, :]
            if limit is not None:
                gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
                up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
            hidden = gate / (1 + tl.exp(-alpha * gate)) * (up + up_offset)
            tl.store(results + row * (N // 2) + unit, hidden, row_mask & (unit < N // 2))


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    pairs, experts, parts = problem.pairs, problem.experts, workspace(problem)
    if not pairs:
        return []

    def project(x, w, scale, bias, source, target, n, k):
        tensors = (x, w, scale, bias, args.workspace, parts.offsets, source, target)
        strides = (args.x.strides[0], *w.strides[:2], *scale.strides[:2], bias.strides[0] if bias else 0)
        tiling = (args.interleaved, next_power_of_2(experts), plan.rows, plan.columns, plan.depth)
        grid = (min(pairs, experts + pairs // plan.rows) * ceil_div(n, plan.columns), 1, 1)
        arguments = (*tensors, pairs, experts, n, k, *args.activation, *strides, *tiling)
        return Launch(moe_project_kernel, grid, arguments, {"num_warps": 4, "num_stages": plan.stages})

    tables = (parts.offsets, parts.row_tokens, parts.pair_rows)
    sort = (args.ids, args.workspace, *tables, pairs, args.ids.strides[0], problem.top_k, SORT_BLOCK)
    width, inner = problem.width, problem.inner
    return [
        Launch(moe_sort_kernel, (experts, 1, 1), sort, {"num_warps": 4}),
        project(args.x, args.w13, args.w13_scale, args.w13_bias, parts.row_tokens, parts.hidden, 2 * inner, width),
        project(None, args.w2, args.w2_scale, args.w2_bias, parts.hidden, parts.results, width, inner),
        combine_launch(problem, args, parts, overlapped=False),
    ]
