# mypy: allow-untyped-defs
"""Prefill over a KV cache of any layout. A program takes a tile of one KV head's queries, and runs decode's loop.

A tile's rows are packed as in FlashAttention-3's PackGQA: row r is token r // GROUP and the group's head r % GROUP.
"""

import triton
import triton.language as tl

from floorline.kernels.gqa_decode import addressing
from floorline.kernels.gqa_decode.addressing import KVRange
from floorline.kernels.gqa_decode.portable import Side, attend_keys
from floorline.kernels.gqa_prefill.plan import Args, Plan, Problem
from floorline.kernels.parts.addressing import load_clamped, load_vectors
from floorline.kernels.parts.softmax import LOG2_E, finalize, within_range
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.launch import Launch


@triton.jit
def _first_token(cu_seqlens, sequence, batch, tokens):
    """Return where a sequence starts. Sequences -1 and `batch` stand for the tokens that none owns, at the two ends."""
    start = load_clamped(cu_seqlens + tl.minimum(tl.maximum(sequence, 0), batch), 0, tokens)
    return tl.where(sequence < 0, 0, tl.where(sequence > batch, tokens, start))


@triton.jit
def _locate(tile, cu_seqlens, batch, tokens, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Return a tile's sequence, its first row, and the end of that sequence's tokens.

    Sequence s has the tiles from its first row // ROWS + s + 1 on, which are enough, so a bisection finds it.
    """
    sequence, after = -1, batch + 1
    while after - sequence > 1:
        middle = sequence + (after - sequence) // 2
        started = _first_token(cu_seqlens, middle, batch, tokens) * GROUP // ROWS + middle + 1 <= tile
        sequence, after = tl.where(started, middle, sequence), tl.where(started, after, middle)
    start = _first_token(cu_seqlens, sequence, batch, tokens) * GROUP
    return sequence, start + (tile - start // ROWS - after) * ROWS, _first_token(cu_seqlens, after, batch, tokens)


@triton.jit(do_not_specialize=(*addressing.VARYING, "tokens"))
def gqa_prefill_kernel(
    k_cache, v_cache, k_scale, v_scale, seq_lens, page_table, kv_indptr, first_key, dropped, sink,
    k_p, k_t, k_h, v_p, v_t, v_h, ks_p, ks_t, ks_h, vs_p, vs_t, vs_h,
    table_stride, capacity, num_pages, window, scale_block, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    q, cu_seqlens, output, lse, q_t, q_h, o_t, lse_stride, batch, tokens,
    LSE_UNIT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late tokens see the most keys, so they go first
    sequence, first_row, q_end = _locate(program // KV_HEADS, cu_seqlens, batch, tokens, GROUP, ROWS)
    sequence = sequence.to(tl.int64)
    if first_row < q_end * GROUP:
        row, kv_head = first_row + tl.arange(0, ROWS), (program % KV_HEADS).to(tl.int64)
        token, head, channel = row // GROUP, kv_head * GROUP + row % GROUP, tl.arange(0, PADDED)
        table_offset, length, first, end, lost_tokens = 0 * sequence, 0 * q_end, 0 * q_end, 0 * q_end, 0 * q_end
        if (sequence >= 0) & (sequence < batch):
            offset, length = addressing.sequence_bounds(sequence, seq_lens, kv_indptr, table_stride, capacity, PAGE)
            table_offset = offset.to(tl.int64)
            end = tl.maximum(length - q_end + tl.minimum((first_row + ROWS - 1) // GROUP + 1, q_end), 0)
            first, end = addressing.visible_range(sequence, length - q_end + first_row // GROUP, end, window, first_key)
            if dropped is not None:
                lost_tokens = (tl.load(dropped + sequence) != 0).to(tl.int32)
        valid = token < q_end
        acc, row_max, row_sum = attend_keys(
            load_vectors(q + token.to(tl.int64) * q_t + head * q_h, valid, SIZE, PADDED), length - q_end + token,
            Side(k_cache, k_p, k_t, k_h, k_scale, ks_p, ks_t, ks_h),
            Side(v_cache, v_p, v_t, v_h, v_scale, vs_p, vs_t, vs_h),
            KVRange(None if page_table is None else page_table + table_offset, sequence, first, end),
            first // KEYS * KEYS, kv_head, lost_tokens, num_pages, window, scale_block, scale, softcap,
            SIZE, PAGE, KEYS,
        )  # fmt: skip
        row_lse, factor = finalize(
            row_max, row_sum, None if sink is None else tl.load(sink + head).to(tl.float32) * LOG2_E
        )
        result = within_range(acc * factor[:, None], output.dtype.element_ty)
        starts = output + token.to(tl.int64) * o_t + head * SIZE
        tl.store(starts[:, None] + channel[None, :], result, valid[:, None] & (channel[None, :] < SIZE))
        if lse is not None:
            value = (row_lse.row_max + row_lse.log_sum) * LSE_UNIT
            tl.store(lse + token.to(tl.int64) * lse_stride + head, value, valid)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    tiles = problem.length * problem.group // plan.rows + problem.batch + 2 if problem.length else 0
    arguments = (
        *addressing.cache_arguments(args, problem.batch),
        *(args.q, args.cu_seqlens, args.output, args.lse, *args.q.strides[:2], args.output.strides[0]),
        *(args.lse.strides[0] if args.lse else 0, problem.batch, problem.length, addressing.lse_unit(args)),
        *(plan.rows, plan.keys, max(16, next_power_of_2(problem.head_size))),
    )
    options = {"num_warps": plan.warps, "num_stages": plan.stages}
    return [Launch(gqa_prefill_kernel, (tiles * problem.kv_heads, 1, 1), arguments, options)]
