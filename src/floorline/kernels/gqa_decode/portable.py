# mypy: allow-untyped-defs
"""Split-KV decode attention for any layout, and its loop over the keys, which `gqa_prefill` shares.

Scales never touch an INT8 cache's codes: K's go into the query, and V's into each step's result.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from floorline.kernels.gqa_decode import addressing, balance
from floorline.kernels.gqa_decode.addressing import KVRange, Lengths, is_valid, page_of, page_offset, tile_coords
from floorline.kernels.gqa_decode.plan import Args, Plan, Problem, grid, split_count
from floorline.kernels.parts.addressing import load_vectors
from floorline.kernels.parts.convert import decode_e4m3
from floorline.kernels.parts.softmax import HEADROOM, finalize, split_range, update_max
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.launch import Launch


class Side(NamedTuple):
    """The keys or the values, with their strides by page, token and head, and their scales with theirs."""

    cache: Any
    page_stride: Any
    token_stride: Any
    head_stride: Any
    scale: Any
    scale_page_stride: Any
    scale_block_stride: Any
    scale_head_stride: Any


@triton.jit
def _load_keys(side, page, offset, kv_head, valid, TYPE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Load keys or values without their scales: INT8 codes as bf16, and all others as TYPE."""
    start = page * side.page_stride + offset * side.token_stride + kv_head * side.head_stride
    if side.scale is None:
        return load_vectors(side.cache + start, valid, SIZE, PADDED)
    elif side.cache.dtype.element_ty == tl.int8:
        return load_vectors(side.cache + start, valid, SIZE, PADDED).to(tl.float32).to(tl.bfloat16)
    else:
        return decode_e4m3(load_vectors(side.cache.to(tl.pointer_type(tl.uint8)) + start, valid, SIZE, PADDED)).to(TYPE)


@triton.jit
def _load_scales(side, page, block, kv_head, channel, wanted):
    start = page * side.scale_page_stride + block * side.scale_block_stride + kv_head * side.scale_head_stride
    return tl.load(side.scale + start + channel, wanted, 0).to(tl.float32)[None, :]


@triton.jit
def attend_keys(
    q_tile, query_position, keys, values, kv, low, kv_head, lost_tokens, num_pages, window, scale_block, scale, softcap,
    SIZE: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Return acc, row_max and row_sum over the range `kv`, in steps from `low`, which is a multiple of KEYS."""
    ROWS: tl.constexpr = q_tile.shape[0]
    PADDED: tl.constexpr = q_tile.shape[1]
    INT8: tl.constexpr = keys.cache.dtype.element_ty == tl.int8
    if keys.scale is not None and not INT8:
        scale *= tl.load(keys.scale + kv_head * keys.scale_head_stride).to(tl.float32)
    row_max, row_sum = tl.full((ROWS,), -math.inf, tl.float32), tl.zeros((ROWS,), tl.float32)
    acc, channel = tl.zeros((ROWS, PADDED), tl.float32), tl.arange(0, PADDED)
    for start in range(low, kv.end, KEYS):
        position = start + tl.arange(0, KEYS)
        page, offset = page_of(kv, position, PAGE), page_offset(position, PAGE)
        valid, page, offset = is_valid(page, num_pages), page.to(tl.int64), offset.to(tl.int64)
        k = _load_keys(keys, page, offset, kv_head, valid, q_tile.dtype, SIZE, PADDED)
        v = _load_keys(values, page, offset, kv_head, valid, q_tile.dtype, SIZE, PADDED)
        if INT8:
            scale_page = addressing.run_page_of(kv, tl.cast(start, tl.int32), PAGE).to(tl.int64)
            block = (page_offset(tl.cast(start, tl.int32), PAGE) // max(scale_block, 1)).to(tl.int64)
            # Scales for the whole cache apply even if this step's first page is not valid.
            scaled = (is_valid(scale_page, num_pages) | (scale_block == 0)) & (channel < SIZE)
            k_factor = _load_scales(keys, scale_page, block, kv_head, channel, scaled)
            v_factor = _load_scales(values, scale_page, block, kv_head, channel, scaled)
            scores = tl.dot((q_tile * k_factor).to(tl.bfloat16), k.T)
        else:
            scores = tl.dot(q_tile, k.T)
        mask = valid[None, :] & addressing.causal_mask(position[None, :], query_position[:, None], window)
        scores = tl.where(mask, addressing.scaled_scores(scores, scale, softcap), -math.inf)
        row_max, shift, alpha = update_max(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - shift[:, None])
        if INT8:
            probs *= HEADROOM
        row_sum, acc = row_sum * alpha + tl.sum(probs, 1), acc * alpha[:, None]
        if INT8:
            acc += tl.dot(probs.to(v.dtype), v) * v_factor
        else:
            acc = tl.dot(probs.to(v.dtype), v, acc)
    if INT8:
        acc, row_max, row_sum = addressing.finish_int8(acc, row_max, row_sum, lost_tokens, q_tile.dtype)
    elif values.scale is not None:
        acc *= tl.load(values.scale + kv_head * values.scale_head_stride).to(tl.float32)
    return acc, row_max, row_sum


@triton.jit(do_not_specialize=addressing.VARYING)
def gqa_decode_kernel(
    k_cache, v_cache, k_scale, v_scale, seq_lens, page_table, kv_indptr, first_key, dropped, sink,
    k_p, k_t, k_h, v_p, v_t, v_h, ks_p, ks_t, ks_h, vs_p, vs_t, vs_h,
    table_stride, capacity, num_pages, window, scale_block, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    q, output, lse, workspace, q_b, q_t, q_h, o_b, lse_stride,
    TOKENS: tl.constexpr, LSE_UNIT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PADDED: tl.constexpr,
    batch, cohort, cuts, whole, least,
):  # fmt: skip
    """Attend to one split of a sequence or, given a `batch`, to the piece that `balance` finds."""
    row, lengths = tl.arange(0, ROWS), Lengths(seq_lens, kv_indptr, first_key, table_stride, capacity, window)
    sequence, kv_head, token, head = tile_coords(row, ROWS, KV_HEADS, GROUP, TOKENS)
    if batch is not None:
        lane = tl.arange(0, balance.COHORT)
        sequence, piece = balance.find_piece(lengths, batch, cohort, cuts, whole, least, lane, TOKENS, PAGE)
        if piece.count == 0:
            return
        balance.tag_counter(workspace, piece, ROWS, PADDED)
    table_offset, first, length = addressing.key_range(lengths, sequence, TOKENS, PAGE)
    if batch is None:
        low, high = addressing.even_split(first, length, workspace, KEYS)
    else:
        low, high = split_range(first, length, piece.index, piece.count, KEYS)
    q += sequence * q_b + token.to(tl.int64) * q_t + head.to(tl.int64) * q_h
    acc, row_max, row_sum = attend_keys(
        load_vectors(q, token < TOKENS, SIZE, PADDED), length - TOKENS + token,
        Side(k_cache, k_p, k_t, k_h, k_scale, ks_p, ks_t, ks_h),
        Side(v_cache, v_p, v_t, v_h, v_scale, vs_p, vs_t, vs_h),
        KVRange(None if page_table is None else page_table + table_offset, sequence, first, high), low, kv_head,
        0 if dropped is None else tl.load(dropped + sequence), num_pages, window, scale_block, scale, softcap,
        SIZE, PAGE, KEYS,
    )  # fmt: skip
    split, channel = tl.program_id(1) if batch is None else piece.index, tl.arange(0, PADDED)
    row_sink = None if sink is None else addressing.load_sink(sink, row, split, ROWS, KV_HEADS, GROUP, TOKENS)
    row_lse, factor = finalize(row_max, row_sum, row_sink)
    done, result = True, acc * factor[:, None]
    if batch is not None:
        done, result, row_lse = balance.merge_if_last(
            workspace, piece, result, row_lse, row, channel, token < TOKENS, 2
        )
    if done:
        addressing.store_tile(
            result, row_lse, sequence, row, channel, output, o_b, lse, lse_stride, workspace if batch is None else None,
            ROWS, KV_HEADS, GROUP, TOKENS, SIZE, LSE_UNIT,
        )  # fmt: skip


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    padded, num_splits = max(16, next_power_of_2(problem.head_size)), split_count(problem, plan)
    arguments = (*addressing.arguments(problem, plan, args), padded, *addressing.sharing_arguments(problem, plan))
    options = {"num_warps": plan.warps, "num_stages": plan.stages}
    attend = Launch(gqa_decode_kernel, grid(problem, plan), arguments, options)
    return [attend, addressing.split_merge(problem, args, num_splits).launch()] if num_splits > 1 else [attend]
