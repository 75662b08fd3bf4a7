# mypy: allow-untyped-defs
"""Split-KV attention: storing each split's partial result, and merging the partials in a fixed order.

A workspace holds normalised fp32 partials, and then the two terms of each one's `Lse`, in one of two layouts:

    by query, for decode   [queries, splits, head size], [queries, splits, 2]   store_result, SplitMerge
    by tile, for prefill   [count, ROWS, WIDTH], [count, ROWS, 2]               store_partial, merge_partials

An odd head size counts as the next even one where the `Lse`s start, which aligns them to 8 bytes. The workspace has
about one tile for each program that fills the GPU, so 32 bits index it.
"""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from floorline.kernels.parts.softmax import Lse, finalize, update_max
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.tensor_meta import TensorMeta

MERGE_VARYING = ("num_splits", "lse_stride")


@triton.jit
def store_split_lse(pointer, lse, valid):
    """Store both terms as one word of 8 bytes, so that a merge needs no more loads than for one."""
    low, high = lse.row_max.to(tl.uint32, bitcast=True), lse.log_sum.to(tl.uint32, bitcast=True)
    tl.store(pointer.to(tl.pointer_type(tl.uint64)), low.to(tl.uint64) | high.to(tl.uint64) << 32, valid)


@triton.jit
def load_split_lse(pointer, present):
    word = tl.load(pointer.to(tl.pointer_type(tl.uint64)), present, 0xFF800000)  # an absent split has -inf and 0
    low, high = word.to(tl.uint32), (word >> 32).to(tl.uint32)
    return Lse(low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True))


@triton.jit
def split_weight(lse, shift):
    """Return the sum of a split's probs under `shift`. The large terms cancel before the small one joins them."""
    return tl.exp2((lse.row_max - shift) + lse.log_sum)


@triton.jit
def store_result(
    result, row_lse, sequence, sequences, query, valid, channel, targets,
    QUERIES: tl.constexpr, SIZE: tl.constexpr, LSE_UNIT: tl.constexpr, workspace, lse,
):  # fmt: skip
    """Store `result` [rows, channels] as the output or, given a workspace, as the partial of split `program_id(1)`."""
    output, o_b, lse_stride = targets
    stored = valid[:, None] & (channel[None, :] < SIZE)
    if workspace is None:
        tl.store(output + sequence * o_b + (query[:, None] * SIZE + channel[None, :]), result, stored)
        if lse is not None:
            tl.store(lse + sequence * lse_stride + query, (row_lse.row_max + row_lse.log_sum) * LSE_UNIT, valid)
    else:
        partials, num_splits = workspace.to(tl.pointer_type(tl.float32)), tl.num_programs(1)
        partial = (sequence.to(tl.int32) * QUERIES + query) * num_splits + tl.program_id(1)
        tl.store(partials + (partial[:, None] * SIZE + channel[None, :]), result, stored)
        first_lse = sequences * QUERIES * (SIZE + SIZE % 2) * num_splits
        store_split_lse(partials + (first_lse + 2 * partial), row_lse, valid)


@triton.jit
def reduce_splits(workspace, num_splits, split, present, channel, SIZE: tl.constexpr):
    """Return acc, row_max and row_sum over the splits of query `program_id(0)`."""
    partials, first = workspace.to(tl.pointer_type(tl.float32)), tl.program_id(0) * num_splits
    wanted = present[:, None] & (channel[None, :] < SIZE)
    first_lse = tl.num_programs(0) * (SIZE + SIZE % 2) * num_splits
    lse = load_split_lse(partials + (first_lse + 2 * first) + 2 * split, present)
    results = tl.load(partials + first * SIZE + (split[:, None] * SIZE + channel[None, :]), wanted, 0.0)
    row_max, shift, _ = update_max(-math.inf, tl.max(lse.row_max, 0))
    weights = split_weight(lse, shift)
    return tl.sum(results * weights[:, None], 0), row_max, tl.sum(weights, 0)


@triton.jit
def store_merged(
    result, row_lse, channel, wanted, output, lse, o_b, lse_stride,
    QUERIES: tl.constexpr, SIZE: tl.constexpr, LSE_UNIT: tl.constexpr,
):  # fmt: skip
    """Store some channels of query `program_id(0)`, and its log-sum-exp if there is an `lse`."""
    sequence, query = (tl.program_id(0) // QUERIES).to(tl.int64), tl.program_id(0) % QUERIES
    tl.store(output + sequence * o_b + (query * SIZE + channel), result, wanted & (channel < SIZE))
    if lse is not None:
        value = (row_lse.row_max + row_lse.log_sum) * LSE_UNIT
        tl.store(lse + sequence * lse_stride + query, value, wanted & (tl.program_id(1) == 0))


@triton.jit(do_not_specialize=MERGE_VARYING)
def merge_splits_kernel(
    workspace, output, lse, num_splits, o_b, lse_stride,
    QUERIES: tl.constexpr, SIZE: tl.constexpr, LSE_UNIT: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Merge the splits. A program takes CHANNELS channels of one query."""
    split, channel = tl.arange(0, SPLITS), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    acc, row_max, row_sum = reduce_splits(workspace, num_splits, split, split < num_splits, channel, SIZE)
    row_lse, factor = finalize(row_max, row_sum, None)
    store_merged(acc * factor, row_lse, channel, True, output, lse, o_b, lse_stride, QUERIES, SIZE, LSE_UNIT)


@dataclass(frozen=True)
class SplitMerge:
    """What a merge kernel needs to know of a call."""

    workspace: TensorMeta
    output: TensorMeta
    sequences: int
    queries: int  # per sequence
    num_splits: int
    lse: TensorMeta | None = None
    lse_unit: float = 1.0

    @property
    def tile(self) -> tuple[int, int]:
        """Return the splits and channels of a program. Few sizes serve all counts, so that few kernels are compiled."""
        return (4, 128) if self.num_splits <= 4 else (max(16, next_power_of_2(self.num_splits)), 32)

    def launch(self, kernel: Any = merge_splits_kernel, **options: Any) -> Launch:
        size, strides = self.output.shape[-1], (self.output.strides[0], self.lse.strides[0] if self.lse else 0)
        grid = (self.sequences * self.queries, ceil_div(size, self.tile[1]), 1)
        constants = (self.queries, size, self.lse_unit, *self.tile)
        return Launch(
            kernel, grid, (self.workspace, self.output, self.lse, self.num_splits, *strides, *constants), options
        )


@triton.jit
def store_partial(scratch, index, count, result, row_lse, row, channel, valid, ROWS: tl.constexpr):
    """Store partial `index` of `count`. The partials of one tile have consecutive indices."""
    WIDTH: tl.constexpr = result.shape[1]
    tl.store(scratch + (index * ROWS + row[:, None]) * WIDTH + channel[None, :], result, valid[:, None])
    store_split_lse(scratch + (count * WIDTH + 2 * index) * ROWS + 2 * row, row_lse, valid)


@triton.jit
def merge_tiles(scratch, first, num_splits, count, row, channel, valid, ROWS: tl.constexpr, UNROLL: tl.constexpr):
    """Return some rows' result and `Lse`, from the `num_splits` partials that start at index `first`."""
    WIDTH: tl.constexpr = channel.shape[0]
    row_sum, acc = (0 * row).to(tl.float32), (0 * row[:, None] * channel[None, :]).to(tl.float32)  # in their layouts
    row_max = row_sum - math.inf
    for start in range(0, num_splits, UNROLL):
        for i in tl.static_range(UNROLL):  # their loads are in flight together
            place, present = (first + start + i) * ROWS + row, valid & (start + i < num_splits)
            result = tl.load(scratch + place[:, None] * WIDTH + channel[None, :], present[:, None], 0.0)
            lse = load_split_lse(scratch + count * WIDTH * ROWS + 2 * place, present)
            row_max, shift, alpha = update_max(row_max, lse.row_max)
            weight = split_weight(lse, shift)
            acc, row_sum = acc * alpha[:, None] + result * weight[:, None], row_sum * alpha + weight
    row_lse, factor = finalize(row_max, row_sum, None)
    return acc * factor[:, None], row_lse


@triton.jit
def merge_partials(scratch, first, num_splits, count, row, valid, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return merge_tiles(scratch, first, num_splits, count, row, tl.arange(0, WIDTH), valid, ROWS, 4)
