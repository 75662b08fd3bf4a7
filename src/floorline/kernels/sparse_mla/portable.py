# mypy: allow-untyped-defs
"""Sparse MLA in plain Triton, for any alignment. Keys are dequantised in registers, once for both QK and PV."""

import math

import triton
import triton.language as tl

from floorline.kernels.parts.convert import decode_e2m1, decode_e4m3, decode_ue8m0
from floorline.kernels.parts.softmax import update_max
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.sparse_mla.epilogue import (
    DIM,
    HALF_DIM,
    PARAMS_VARYING,
    Params,
    finalize_row,
    launch_params,
    load_sink,
    merge_launches,
    merge_splits,
    scale_log2,
    scale_partial,
)
from floorline.kernels.sparse_mla.indices import (
    DECODE_VARYING,
    FP4,
    FP8,
    PREFILL_VARYING,
    V4,
    V4_SCALED,
    IndexList,
    PagedCache,
    Queries,
    decode_arguments,
    in_first_list,
    index_list,
    is_valid,
    load_indices,
    load_lengths,
    slot_addresses,
    step_range,
)
from floorline.kernels.sparse_mla.plan import Args, DecodeArgs, Plan, Problem, head_tiles


@triton.jit
def _load_dequantized(cache, index, valid, FORMAT: tl.constexpr, ALIGN: tl.constexpr):
    GROUPS: tl.constexpr = 16 if FORMAT == FP8 else 32 if FORMAT == FP4 else 8
    BYTES: tl.constexpr = (DIM // 2 if FORMAT == FP4 else DIM) // GROUPS
    code_start, scale_start = slot_addresses(cache, index, index.to(tl.uint32) // cache.page_size.to(tl.uint32), ALIGN)
    group, valid = tl.arange(0, GROUPS)[None, :, None], valid[:, None, None]
    codes = tl.load(code_start[:, None, None] + group * BYTES + tl.arange(0, BYTES), valid, 0)
    scales = tl.load(scale_start[:, None, None] + group, valid, 0)
    if FORMAT == FP4:
        values = tl.interleave(decode_e2m1(codes & 15), decode_e2m1(codes >> 4)) * decode_e4m3(scales)
    else:
        values = decode_e4m3(codes) * decode_ue8m0(scales)
    if FORMAT == V4:  # read as bytes, since a cache may lie at any address
        rope = tl.load(code_start[:, None, None] + V4_SCALED + tl.arange(0, 2 * BYTES), valid, 0).to(tl.uint32)
        low, high = rope.reshape(index.shape[0], 1, BYTES, 2).split()
        values = tl.where(group < V4_SCALED // BYTES, values, (high << 24 | low << 16).to(tl.float32, bitcast=True))
    return values.to(tl.bfloat16).reshape(index.shape[0], DIM)


@triton.jit
def _attend(q, out, out_stride, kv, kv_stride, cache8, cache4, lists, scale, params, HEADS, KEYS, ALIGN, FORMAT):
    """Attend for one split of a tile of a row's heads. Prefill passes `kv`, and decode the two caches."""
    row, head, channel = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, DIM)[None, :]
    mask = (head < params.heads)[:, None]
    q_start = q.base + row.to(tl.int64) * q.row_stride + head[:, None].to(tl.int64) * q.head_stride
    q_tile = tl.load(q_start + channel, mask, 0)
    row_max, row_sum = tl.full((HEADS,), -math.inf, tl.float32), tl.zeros((HEADS,), tl.float32)
    acc = tl.zeros((HEADS, DIM), tl.float32)
    lengths = load_lengths(lists, row)
    first, end = step_range(lists, lengths, tl.program_id(2), params.splits, KEYS)
    for step in range(first, end):
        index = load_indices(lists, row, lengths, step, tl.arange(0, KEYS), KEYS)
        valid = is_valid(index, lists[0].tokens)
        if len(lists) == 1:
            keys = tl.load(kv + index[:, None].to(tl.int64) * kv_stride + channel, valid[:, None], 0)
        elif in_first_list(lengths, step, KEYS):
            keys = _load_dequantized(cache8, index, valid, FORMAT, ALIGN)
        else:
            valid = is_valid(index, lists[1].tokens)
            keys = _load_dequantized(cache4, index, valid, V4 if FORMAT == V4 else FP4, ALIGN)
        scores = tl.where(valid[None, :], tl.dot(q_tile, keys.T) * scale, -math.inf)
        row_max, shift, alpha = update_max(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - shift[:, None])
        row_sum = row_sum * alpha + tl.sum(probs, 1)
        acc = tl.dot(probs.to(tl.bfloat16), keys, acc * alpha[:, None])
    factor = finalize_row(row_max, row_sum, row_max, load_sink(params, head), row, head, params, len(lists) > 1)
    if len(lists) == 1 or params.splits == 1:
        tl.store(out + row.to(tl.int64) * out_stride + head[:, None] * DIM + channel, acc * factor[:, None], mask)
    else:
        partial = (row.to(tl.int64) * params.splits + tl.program_id(2)) * params.heads + head[:, None]
        target = params.workspace.to(tl.pointer_type(tl.float16)) + partial * DIM + channel
        tl.store(target, acc * scale_partial(acc, factor, row, head, params)[:, None], mask)


@triton.jit(do_not_specialize=[*PREFILL_VARYING, *PARAMS_VARYING])
def mla_prefill_kernel(
    q, q_stride, q_head_stride, out, out_stride, kv, kv_stride, indices, stride, topk, tokens, length, length_rows,
    scale, rows, heads, ctas, splits, sink, sink_heads, lse, lse_stride, lse_heads, max_logits, max_stride, max_heads,
    workspace, HEADS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    params = Params(rows, heads, ctas, splits, sink, sink_heads, lse, lse_stride, lse_heads,
                    max_logits, max_stride, max_heads, workspace)  # fmt: skip
    lists = (IndexList(indices, stride, topk, tokens, length, length_rows),)
    queries = Queries(q, q_stride, q_head_stride)
    _attend(queries, out, out_stride, kv, kv_stride, None, None, lists, scale, params, HEADS, KEYS, 1, None)


@triton.jit(do_not_specialize=[*DECODE_VARYING, *PARAMS_VARYING])
def mla_decode_kernel(
    q, q_stride, q_head_stride, out, out_stride,
    indices8, stride8, topk8, tokens8, length8, length_rows8, indices4, stride4, topk4, tokens4, length4, length_rows4,
    base8, page_size8, page_stride8, code_stride8, scale_start8, scale_stride8,
    base4, page_size4, page_stride4, code_stride4, scale_start4, scale_stride4,
    scale, rows, heads, ctas, splits, sink, sink_heads, lse, lse_stride, lse_heads, max_logits, max_stride, max_heads,
    workspace, HEADS: tl.constexpr, KEYS: tl.constexpr, ALIGN: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    list8 = IndexList(indices8, stride8, topk8, tokens8, length8, length_rows8)
    list4 = IndexList(indices4, stride4, topk4, tokens4, length4, length_rows4)
    cache8 = PagedCache(base8, page_size8, page_stride8, code_stride8, scale_start8, scale_stride8)
    cache4 = PagedCache(base4, page_size4, page_stride4, code_stride4, scale_start4, scale_stride4)
    params = Params(rows, heads, ctas, splits, sink, sink_heads, lse, lse_stride, lse_heads,
                    max_logits, max_stride, max_heads, workspace)  # fmt: skip
    queries, lists = Queries(q, q_stride, q_head_stride), (list8, list4)
    _attend(queries, out, out_stride, None, None, cache8, cache4, lists, scale, params, HEADS, KEYS, ALIGN, FORMAT)


@triton.jit(do_not_specialize=PARAMS_VARYING)
def mla_merge_kernel(
    out, out_stride, rows, heads, ctas, splits, sink, sink_heads, lse, lse_stride, lse_heads,
    max_logits, max_stride, max_heads, workspace, SPLITS: tl.constexpr, HALF_HEADS: tl.constexpr,
):  # fmt: skip
    params = Params(rows, heads, ctas, splits, sink, sink_heads, lse, lse_stride, lse_heads,
                    max_logits, max_stride, max_heads, workspace)  # fmt: skip
    split, channel = tl.arange(0, SPLITS)[:, None, None], tl.arange(0, HALF_DIM)[None, None, :]
    half_head = tl.program_id(1) * HALF_HEADS + tl.arange(0, HALF_HEADS)[None, :, None]
    merge_splits(out, out_stride, params, split, half_head, channel)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    params = launch_params(problem, plan, args)
    q_and_out = (args.q, *args.q.strides[:2], args.output, args.output.strides[0])
    rest = (scale_log2(args), *params, plan.heads, plan.keys)
    if isinstance(args, DecodeArgs):
        token_bytes = args.cache8.shape[2]
        align = math.gcd(16, token_bytes) if problem.aligned else 1
        kernel, arguments = mla_decode_kernel, (*q_and_out, *decode_arguments(args, align), *rest, align, token_bytes)
    else:
        entries = index_list(args.indices, args.length, args.kv.shape[0])
        kernel, arguments = mla_prefill_kernel, (*q_and_out, args.kv, args.kv.strides[0], *entries, *rest)
    grid = (problem.length, head_tiles(problem, plan), plan.splits)
    attend = Launch(kernel, grid, arguments, {"num_warps": 8, "num_stages": 2})
    return [attend, *merge_launches(mla_merge_kernel, args, params, num_warps=8)]
