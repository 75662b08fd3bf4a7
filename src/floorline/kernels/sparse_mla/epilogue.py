# mypy: allow-untyped-defs
"""Finalising the softmax, for Triton and Gluon kernels alike, and merging the portable kernel's split-KV partials.

The workspace holds partials [rows, splits, heads, 512] in fp16, and then their stats [rows, splits, heads, 4] in fp32:
the `Lse`, and a scale for each half of the channels, so that any magnitude keeps 11 bits. fp32 partials would
double the bytes, which at 12 rows are already five times the inputs.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from floorline.kernels.parts.softmax import LOG2_E, Lse, update_max
from floorline.kernels.parts.split_kv import load_split_lse, split_weight, store_split_lse
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.tensor_meta import TensorMeta
from floorline.kernels.sparse_mla.plan import (
    HEAD_DIM,
    SPLIT_STATS,
    Args,
    Plan,
    PrefillArgs,
    Problem,
    row_ctas,
    workspace_bytes,
)

DIM, HALF_DIM = tl.constexpr(HEAD_DIM), tl.constexpr(HEAD_DIM // 2)
STATS = tl.constexpr(SPLIT_STATS)
LN_2 = tl.constexpr(math.log(2))


class Params(NamedTuple):
    """An absent tensor has a stand-in and 0 heads, so one compiled kernel serves every combination of them."""

    rows: Any
    heads: Any
    ctas: Any  # that share the rows. As a parameter it needs no register, and the size of the grid does
    splits: Any
    sink: Any
    sink_heads: Any
    lse: Any
    lse_stride: Any
    lse_heads: Any
    max_logits: Any
    max_stride: Any
    max_heads: Any
    workspace: Any


PARAMS_VARYING = [name for name in Params._fields if name != "workspace"]


@triton.jit
def _as_fp32(pointer):
    return pointer.to(tl.pointer_type(tl.float32))


@triton.jit
def load_sink(params, head):
    return tl.load(_as_fp32(params.sink) + head, head < params.sink_heads, -math.inf)


@triton.jit
def finalize(row_max, row_sum, sink):
    """Return the lse in base 2, without the sink; its term beside `row_max`; and the factor that normalises."""
    empty = row_sum == 0  # row_max is then -inf
    row_sum = tl.where(empty, 1.0, row_sum)
    log_sum = tl.log2(row_sum)
    return row_max + log_sum, log_sum, tl.where(empty, 0.0, 1 / (row_sum + tl.exp2(sink * LOG2_E - row_max)))


@triton.jit
def natural_lse(row_lse):
    return tl.where(row_lse == -math.inf, math.inf, row_lse * LN_2)


@triton.jit
def _stats_base(params):
    return _as_fp32(params.workspace) + params.rows.to(tl.int64) * params.splits * params.heads * HALF_DIM


@triton.jit
def _split_stats(params, row, head):
    partial = (row.to(tl.int64) * params.splits + tl.program_id(2)) * params.heads + head
    return _stats_base(params) + partial * STATS


@triton.jit
def finalize_row(row_max, row_sum, max_logit, sink, row, head, params, DECODE: tl.constexpr):
    """Store a row's lse and largest scores, and return its normalising factor. A split leaves the sink to the merge."""
    row_lse, log_sum, factor = finalize(row_max, row_sum, tl.where(params.splits > 1, -math.inf, sink))
    if DECODE and params.splits > 1:
        store_split_lse(_split_stats(params, row, head), Lse(row_max, log_sum), head < params.heads)
    else:
        lse = _as_fp32(params.lse) + row.to(tl.int64) * params.lse_stride
        tl.store(lse + head, natural_lse(row_lse), head < params.lse_heads)
    if not DECODE:
        max_logits = _as_fp32(params.max_logits) + row.to(tl.int64) * params.max_stride
        tl.store(max_logits + head, max_logit * LN_2, head < params.max_heads)
    return factor


@triton.jit
def scale_partial(acc, factor, row, head, params):
    """Return the factor that brings a split's `acc` into fp16's range, and store the scale of each half in `acc`."""
    amax = tl.maximum(tl.max(tl.abs(acc), 1), 2.0**-100)
    for half in tl.static_range(2):
        tl.store(_split_stats(params, row, head) + 2 + half, amax * factor, head < params.heads)
    return 1 / amax


@triton.jit
def merge_splits(out, out_stride, params, split, half_head, channel):
    """Merge some half heads of row `program_id(0)`, in a fixed order, so that the same call gives the same bits."""
    heads, splits = params.heads, params.splits
    row, head, half = tl.program_id(0).to(tl.int64), half_head // 2, half_head % 2
    partial, valid = (row * splits + split) * heads + head, (split < splits) & (head < heads)
    stats, start = _stats_base(params) + partial * STATS, params.workspace.to(tl.pointer_type(tl.float16))
    partials = tl.load(start + partial * DIM + half * HALF_DIM + channel, valid, 0.0)
    split_lse, scales = load_split_lse(stats, valid), tl.load(stats + 2 + half, valid, 0.0)
    sink = load_sink(params, head)
    row_max, shift, _ = update_max(-math.inf, tl.max(split_lse.row_max, 0)[None, :, :])
    weights = split_weight(split_lse, shift)
    row_lse, _, factor = finalize(row_max, tl.sum(weights, 0)[None, :, :], sink)
    merged = tl.sum(partials.to(tl.float32) * (weights * scales), 0)[None, :, :] * factor
    tl.store(out + row * out_stride + half_head * HALF_DIM + channel, merged, head < heads)
    lse = _as_fp32(params.lse) + row * params.lse_stride
    tl.store(lse + head, natural_lse(row_lse), (head < params.lse_heads) & (half == 0))


def launch_params(problem: Problem, plan: Plan, args: Args) -> Params:
    def per_head(meta: TensorMeta | None) -> tuple[TensorMeta, int, int]:
        return (meta, meta.strides[0], meta.shape[-1]) if meta else (args.q.retyped(torch.float32), 0, 0)

    sink, _, sink_heads = per_head(args.sink)
    outputs = (*per_head(args.lse), *per_head(args.max_logits if isinstance(args, PrefillArgs) else None))
    workspace = args.workspace if workspace_bytes(problem, plan) else args.q.retyped(torch.uint8)
    sizes = (problem.length, problem.heads, row_ctas(problem, plan), plan.splits)
    return Params(*sizes, sink, sink_heads, *outputs, workspace)


def scale_log2(args: Args) -> float:
    return (HEAD_DIM**-0.5 if args.sm_scale is None else float(args.sm_scale)) * math.log2(math.e)


def merge_launches(kernel: Any, args: Args, params: Params, **options: Any) -> list[Launch]:
    """Return the launch of a merge kernel, or none if the call has one split."""
    padded_splits = max(4, next_power_of_2(params.splits))
    half_heads = 16 if padded_splits == 4 else 4
    grid = (params.rows, ceil_div(2 * params.heads, half_heads), 1)
    arguments = (args.output, args.output.strides[0], *params, padded_splits, half_heads)
    return [Launch(kernel, grid, arguments, options)] if params.splits > 1 else []
