# mypy: allow-untyped-defs
"""Where queries, keys and results are. All three kernels take the same arguments, and call these functions on them.

`page_table` is the op's `page_table` or its `kv_indices`, and PAGE is the page size, or 0 for a contiguous cache.
A stride is named by tensor and axis: `k_p`, `k_t` and `k_h` are K's by page, token and head, and `ks_p` its scales'.
An FP8 cache arrives as uint8. `scale` and `softcap` are in base 2.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from floorline.kernels.gqa_decode.plan import Args, Plan, Problem, sharing, split_count, tile_rows
from floorline.kernels.parts.addressing import load_clamped
from floorline.kernels.parts.softmax import BF16_MAX, HEADROOM_BITS, LOG2_E, clamp_rounding, split_range, within_range
from floorline.kernels.parts.split_kv import SplitMerge, store_result
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.tensor_meta import TensorMeta

# Not specialised on.
VARYING = ("table_stride", "lse_stride", "capacity", "num_pages", "window", "scale_block", "batch", "cohort", "cuts")


class Lengths(NamedTuple):
    """All that decides which keys each sequence's queries see."""

    seq_lens: Any
    kv_indptr: Any
    first_key: Any
    table_stride: Any
    capacity: Any
    window: Any


class KVRange(NamedTuple):
    """The keys that a program reads."""

    page_table: Any  # at this sequence's first page number; None for a contiguous cache
    sequence: Any
    first: Any
    end: Any


@triton.jit
def tile_coords(tile_row, ROWS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TOKENS: tl.constexpr):
    """Return the program's sequence and KV head, and the query token and head of each row of its tile."""
    TILES: tl.constexpr = (GROUP * TOKENS + ROWS - 1) // ROWS
    program = tl.program_id(0)
    kv_head, row = program // TILES % KV_HEADS, program % TILES * ROWS + tile_row
    sequence = program // (TILES * KV_HEADS)
    return sequence.to(tl.int64), kv_head.to(tl.int64), row // GROUP, kv_head * GROUP + row % GROUP


@triton.jit
def batch_size(ROWS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TOKENS: tl.constexpr):
    return tl.num_programs(0) // ((GROUP * TOKENS + ROWS - 1) // ROWS * KV_HEADS)


@triton.jit
def sequence_bounds(sequence, seq_lens, kv_indptr, table_stride, capacity, PAGE: tl.constexpr):
    """Return the sequence's offset in the page table, and its length.

    `capacity` bounds a sequence's keys or, with `kv_indptr`, the page numbers of all.
    """
    if kv_indptr is None:
        offset, length = sequence * table_stride, capacity
    else:
        offset = load_clamped(kv_indptr + sequence, 0, capacity)
        length = (load_clamped(kv_indptr + sequence + 1, offset, capacity) - offset) * PAGE
    if seq_lens is not None:
        length = load_clamped(seq_lens + sequence, 0, length)
    return offset, length


@triton.jit
def visible_range(sequence, oldest_query, end, window, first_key):
    """Return the range of keys before `end` that the queries from position `oldest_query` on may see, or 0 and 0."""
    first = end * 0 if window is None else tl.maximum(oldest_query + 1, window) - window
    if first_key is not None:
        first = load_clamped(first_key + sequence, first, end)
        first, end = tl.where(first < end, first, 0), tl.where(first < end, end, 0)
    return first, end


@triton.jit
def key_range(lengths, sequence, TOKENS: tl.constexpr, PAGE: tl.constexpr):
    """Return a sequence's offset in the page table, and the range of keys that its newest TOKENS tokens see."""
    offset, length = sequence_bounds(
        sequence, lengths.seq_lens, lengths.kv_indptr, lengths.table_stride, lengths.capacity, PAGE
    )
    first, length = visible_range(sequence, length - TOKENS, length, lengths.window, lengths.first_key)
    return offset, first, length


@triton.jit
def even_split(first, length, workspace, STEP: tl.constexpr):
    """Return the keys of split `program_id(1)`. Without a `workspace` there is one split, and no division."""
    if workspace is None:
        return first // STEP * STEP, length
    else:
        return split_range(first, length, tl.program_id(1), tl.num_programs(1), STEP)


@triton.jit
def is_inside(kv, position):
    return (position.to(tl.uint32) >= kv.first.to(tl.uint32)) & (position < kv.end)


@triton.jit
def page_of(kv, position, PAGE: tl.constexpr, otherwise=-1):
    """Return the page of each position, or a negative number outside the range `kv`."""
    inside = is_inside(kv, position)
    if kv.page_table is None:
        return tl.where(inside, kv.sequence.to(tl.int32), -1)
    else:
        return tl.load(kv.page_table + position.to(tl.uint32) // PAGE, inside, otherwise)


@triton.jit
def run_page_of(kv, position, PAGE: tl.constexpr, otherwise=-1):
    """Return the page of a run of keys, and of their scales, from `position`, which may lie before the range `kv`."""
    return page_of(KVRange(kv.page_table, kv.sequence, 0 * kv.end, kv.end), position, PAGE, otherwise)


@triton.jit
def is_valid(page, num_pages):
    return (page >= 0) & (page < tl.maximum(num_pages, 0))  # which the compiler can make one unsigned comparison


@triton.jit
def page_offset(position, PAGE: tl.constexpr):
    if PAGE:
        position = (position.to(tl.uint32) % PAGE).to(tl.int32)
    return position


@triton.jit
def causal_mask(position, query_position, window):
    distance = query_position - position
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


@triton.jit
def scaled_scores(products, scale, softcap):
    """Return the scores in base 2, under a `softcap` in base 2 if there is one.

    `tanh.approx` is off by 2^-11 of the cap, which is 2% of a prob at a cap of 50. This is within 2^-20 of the score.
    """
    scores = products * scale
    if softcap is not None:
        x = scores * (1 / softcap)
        series = scores * (1 + x * x * (-1 / 3 + x * x * (2 / 15)))
        scores = tl.where(tl.abs(x) < 0.125, series, softcap - 2 * softcap / (tl.exp2(x * (2 * LOG2_E)) + 1))
    return scores


@triton.jit
def load_sink(sink, row, split, ROWS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TOKENS: tl.constexpr):
    """Return each row's sink in base 2, or -inf in all splits but the first."""
    _, _, token, head = tile_coords(row, ROWS, KV_HEADS, GROUP, TOKENS)
    return tl.load(sink + head, (token < TOKENS) & (split == 0), -math.inf).to(tl.float32) * LOG2_E


@triton.jit
def finish_int8(acc, row_max, row_sum, lost_tokens, TYPE: tl.constexpr):
    """Return the sums over an INT8 cache, ready to normalise. Lost tokens make `row_sum` NaN, and so every result."""
    if TYPE.is_bf16():  # its range ends where fp32's does, so `store_tile` would clamp too late
        acc = clamp_rounding(acc, BF16_MAX * row_sum[:, None])
    return acc, row_max + HEADROOM_BITS, tl.where(lost_tokens != 0, math.nan, row_sum)


@triton.jit
def store_tile(
    result, row_lse, sequence, row, channel, output, o_b, lse, lse_stride, workspace, ROWS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TOKENS: tl.constexpr, SIZE: tl.constexpr, LSE_UNIT: tl.constexpr,
):  # fmt: skip
    _, _, token, head = tile_coords(row, ROWS, KV_HEADS, GROUP, TOKENS)
    result = within_range(result, output.dtype.element_ty)
    store_result(
        result, row_lse, sequence, batch_size(ROWS, KV_HEADS, GROUP, TOKENS), token * (KV_HEADS * GROUP) + head,
        token < TOKENS, channel, (output, o_b, lse_stride), TOKENS * KV_HEADS * GROUP, SIZE, LSE_UNIT, workspace, lse,
    )  # fmt: skip


def lse_unit(args: Args) -> float:
    return 1.0 if args.lse_base2 or not args.lse else math.log(2)


def split_merge(problem: Problem, args: Args, num_splits: int) -> SplitMerge:
    queries = problem.kv_heads * problem.rows
    return SplitMerge(args.workspace, args.output, problem.length, queries, num_splits, args.lse, lse_unit(args))


def _scale_strides(scale: TensorMeta | None) -> tuple[int, ...]:
    """Return a scale's strides by page, block and head. Each is 0 where one scale serves them all."""
    if scale and len(scale.shape) > 1:
        return (0, 0, *scale.strides)[-4:-1]
    return 0, 0, scale.strides[0] if scale and math.prod(scale.shape) > 1 else 0


def lengths_of(args: Args, batch: int) -> Lengths:
    table, page_size = args.page_table, args.k_cache.shape[1]
    capacity = args.kv_indices.shape[0] if args.kv_indices else page_size * (table.shape[1] if table else 1)
    table_stride = table.strides[0] if table else capacity // max(1, batch)  # with `kv_indptr`, the mean
    return Lengths(args.seq_lens, args.kv_indptr, args.first_key, table_stride, capacity, args.window)


def cache_arguments(args: Args, batch: int) -> tuple[Any, ...]:
    """Return the parameters from `k_cache` to `PAGE`, with which every kernel over a KV cache starts."""
    k, v, k_scale, table = args.k_cache, args.v_cache, args.k_scale, args.page_table
    if k.dtype == torch.float8_e4m3fn:  # Triton refuses even a pointer to FP8 on SM80
        k, v = (dataclasses.replace(cache, dtype=torch.uint8) for cache in (k, v))
    (num_pages, page_size, kv_heads, size), numbers = k.shape, table or args.kv_indices
    lengths = lengths_of(args, batch)
    # The tokens that share scales, or 0 if all do.
    scale_block = ceil_div(page_size, max(1, k_scale.shape[1])) if k_scale and len(k_scale.shape) == 4 else 0
    return (
        *(k, v, k_scale, args.v_scale, args.seq_lens, numbers, args.kv_indptr, args.first_key, args.dropped, args.sink),
        *(*k.strides[:3], *v.strides[:3], *_scale_strides(k_scale), *_scale_strides(args.v_scale)),
        *(lengths.table_stride, lengths.capacity, num_pages, args.window, scale_block),
        (size**-0.5 if args.sm_scale is None else float(args.sm_scale)) * LOG2_E.value,
        None if args.softcap is None else float(args.softcap) * LOG2_E.value,
        *(kv_heads, args.q.shape[-2] // kv_heads, size, page_size if numbers else 0),
    )


def arguments(problem: Problem, plan: Plan, args: Args) -> tuple[Any, ...]:
    """Return the decode kernels' parameters from `k_cache` to `KEYS`."""
    q, num_splits = args.q, split_count(problem, plan)
    return (
        *cache_arguments(args, q.shape[0]),
        *(q, args.output, args.lse, args.workspace if num_splits > 1 or plan.longest_first else None),
        *(q.strides[0], q.strides[1], q.strides[-2], args.output.strides[0], args.lse.strides[0] if args.lse else 0),
        *(q.shape[1] if len(q.shape) == 4 else 1, lse_unit(args), tile_rows(problem), plan.keys),
    )


def sharing_arguments(problem: Problem, plan: Plan) -> tuple[Any, ...]:
    """Return the parameters from `batch` to `least`, which are None unless the plan balances the batch."""
    return (problem.length, *sharing(problem, plan)) if plan.longest_first else (None,) * 5
