# mypy: allow-untyped-defs, disable-error-code="assignment,misc,var-annotated"
"""The ends of the layer, for both implementations: sorting the pairs by expert, and each token's weighted sum."""

import triton
import triton.language as tl

from floorline.kernels.moe import plan
from floorline.kernels.moe.plan import Args, Problem, Workspace
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.launch import Launch

LINE = tl.constexpr(plan.LINE)


@triton.jit
def part(workspace, line, DTYPE: tl.constexpr):
    """Return a pointer to the part of the workspace that starts on this line."""
    return (workspace + line.to(tl.int64) * LINE).to(tl.pointer_type(DTYPE))


@triton.jit
def _load_ids(ids, pair, pairs, ids_stride, TOP_K: tl.constexpr):
    return tl.load(ids + (pair // TOP_K).to(tl.int64) * ids_stride + pair % TOP_K, pair < pairs, -1)


@triton.jit
def sort_pairs(
    expert, ids, offsets, row_tokens, pair_rows, pairs, ids_stride, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """Find one expert's rows. Each expert has a program that reads all the ids, so no counter needs clearing."""
    lower = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, pairs, BLOCK):
        chosen = _load_ids(ids, first + tl.arange(0, BLOCK), pairs, ids_stride, TOP_K)
        lower += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    end = tl.sum(lower)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = _load_ids(ids, pair, pairs, ids_stride, TOP_K) == expert
        row = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(row_tokens + row, pair // TOP_K, own)
        tl.store(pair_rows + pair, row, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(offsets + expert + 1, end)
    tl.store(offsets, 0, expert == 0)


@triton.jit(do_not_specialize=["experts", "pair_rows", "results", "ids_stride", "weights_stride"])
def moe_combine_kernel(
    ids, weights, workspace, out, experts, pair_rows, results, width, ids_stride, weights_stride, out_stride,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Sum a token's results in the order of its ids."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    blocks = tl.cdiv(width, BLOCK)
    token, column = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    pair_rows, results = part(workspace, pair_rows, tl.int32), part(workspace, results, tl.bfloat16)
    terms = ()
    for slot in tl.static_range(TOP_K):
        expert, row = tl.load(ids + token * ids_stride + slot), tl.load(pair_rows + token * TOP_K + slot)
        terms += (((expert >= 0) & (expert < experts), row, tl.load(weights + token * weights_stride + slot)),)
    if PDL:  # the sort had ended before the last GEMM began
        tl.extra.cuda.gdc_wait()
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        valid, row, share = terms[slot]
        result = tl.load(results + row.to(tl.int64) * width + column, valid & (column < width), 0.0)
        total += tl.where(valid, share.to(tl.float32), 0.0) * result.to(tl.float32)
    tl.store(out + token * out_stride + column, total, column < width)


def combine_launch(problem: Problem, args: Args, parts: Workspace, *, overlapped: bool) -> Launch:
    block = min(next_power_of_2(problem.width), 1024)
    tensors = (args.ids, args.weights, args.workspace, args.out)
    sizes = (problem.experts, parts.pair_rows, parts.results, problem.width)
    strides = (args.ids.strides[0], args.weights.strides[0], args.out.strides[0])
    grid = (problem.length * ceil_div(problem.width, block), 1, 1)
    arguments = (*tensors, *sizes, *strides, problem.top_k, block, overlapped)
    return Launch(moe_combine_kernel, grid, arguments, {"num_warps": 4, "launch_pdl": overlapped})
