# mypy: allow-untyped-defs
"""The layer as a dispatch, two grouped GEMMs and the weighted sum.

The first GEMM gathers its tokens and applies the activation, so no sorted copy of them is stored, nor gate and up.
"""

import triton
import triton.language as tl

from floorline.kernels.grouped_gemm_fp8_fp4.hopper.fp4 import GAIN, to_operand
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.gemm import Lines, Tensors, gemm_launch
from floorline.kernels.moe.plan import Args, Plan, Problem, workspace
from floorline.kernels.moe.routing import combine_launch, part, sort_pairs
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.launch import Launch

ROWS, DEPTH = tl.constexpr(16), tl.constexpr(256)  # of x, in one program


@triton.jit(
    do_not_specialize=["counters", "offsets", "row_tokens", "pair_rows", "operand", "M", "experts", "ids_stride"]
)
def moe_dispatch_kernel(
    x, ids, workspace, counters, offsets, row_tokens, pair_rows, operand, M, experts, width, x_stride, ids_stride,
    TOP_K: tl.constexpr, SORT_BLOCK: tl.constexpr,
):  # fmt: skip
    """The first programs sort the pairs and clear the GEMMs' counters. The rest make x the first GEMM's operand."""
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    if tl.program_id(0) < experts:
        starts = part(workspace, offsets, tl.int32)
        tokens, rows = part(workspace, row_tokens, tl.int32), part(workspace, pair_rows, tl.int32)
        sort_pairs(tl.program_id(0), ids, starts, tokens, rows, M * TOP_K, ids_stride, TOP_K, SORT_BLOCK)
        tl.store(part(workspace, counters, tl.int32) + tl.arange(0, 64), 0, tl.program_id(0) == 0)
    else:
        tile, blocks = tl.program_id(0) - experts, tl.cdiv(width, DEPTH)
        token = (tile // blocks * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        k = tile % blocks * DEPTH + tl.arange(0, DEPTH)[None, :]
        values = to_operand(tl.load(x + token * x_stride + k, (token < M) & (k < width)).to(tl.float32) * GAIN)
        tl.store(part(workspace, operand, tl.bfloat16) + token * width + k, values, (token < M) & (k < width))


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    parts, scratch = workspace(problem), (args.workspace,) * 3
    operand = parts.results  # which the second GEMM overwrites
    tables = (parts.counters, parts.offsets, parts.row_tokens, parts.pair_rows, operand)
    sizes = (problem.length, problem.experts, problem.width, args.x.strides[0], args.ids.strides[0], problem.top_k)
    grid = (problem.experts + ceil_div(problem.length, ROWS.value) * ceil_div(problem.width, DEPTH.value), 1, 1)
    dispatch = (args.x, args.ids, args.workspace, *tables, *sizes, 512 if plan.rows <= 32 else 2048)
    first = Lines(operand, parts.counters, parts.offsets, parts.row_tokens, parts.hidden)
    second = Lines(parts.hidden, parts.counters + 1, parts.offsets, out=parts.results)
    gate_up = Tensors(args.w13, args.w13_scale, args.w13_bias, *scratch)
    down = Tensors(args.w2, args.w2_scale, args.w2_bias, *scratch)
    return [
        Launch(moe_dispatch_kernel, grid, dispatch, {"num_warps": 8, "launch_pdl": True}),
        gemm_launch(problem.gate_up, plan, gate_up, first, problem.inner, args.activation, args.interleaved),
        gemm_launch(problem.down, plan, down, second, problem.width),
        combine_launch(problem, args, parts, overlapped=True),
    ]
