# mypy: allow-untyped-defs
"""Sharing a batch's keys evenly among the SMs, from lengths that stay on the device, in one launch.

There is no scheduler kernel: each program finds its own work from the lengths of its cohort of up to 64 sequences. If
they are nearly even, it takes one KV head of one sequence. Otherwise the long ones are cut into pieces, and programs
take pieces in order of size, so that the short ones fill in behind the long ones as SMs come free.

    grid    (tiles of KV heads and queries, sequences of a cohort + `cuts`, cohorts); programs left over exit at once

The pieces of a cut sequence go to the workspace. The program that finishes last merges them, in a fixed order, so none
waits for another, and a batch with no cut pays for no merge. It knows that it is last from a counter that nothing has
zeroed: the counter means something only while its upper 52 bits are TAG, and the last program wipes them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from floorline.kernels.gqa_decode import plan
from floorline.kernels.gqa_decode.addressing import key_range
from floorline.kernels.parts.split_kv import merge_tiles, store_partial

TAG = tl.constexpr(0x7FA5_C3D1_7F9B_6000)  # each half is an fp32 NaN that no arithmetic produces
COUNT_BITS = tl.constexpr(12)
COHORT = tl.constexpr(plan.MAX_COHORT)
RANK_BITS = tl.constexpr(5)
RANKS = tl.constexpr(2**RANK_BITS.value)  # pieces are sorted into this many sizes


class Piece(NamedTuple):
    index: Any
    count: Any  # of its sequence's pieces; 0 for a program that is left over


@triton.jit
def _add(x, y):
    return x + y


@triton.jit
def _cut(keys, present, usual, lane):
    """Cut sequences into pieces of about `usual` keys. Return the lane, index and count of piece `program_id(1)`."""
    pieces = tl.maximum(tl.floor(keys / usual + 0.75), 1)  # so there are at most `cuts` more than sequences
    rank = tl.minimum((keys / pieces * (RANKS / 1.25 / usual)).to(tl.int32), RANKS - 1)
    counts, item = tl.where(present, pieces.to(tl.int32), 0), tl.program_id(1)
    own_rank, larger = 0, 0
    for bit in tl.static_range(RANK_BITS - 1, -1, -1):  # bisect for the highest rank that has enough pieces from it up
        ahead = tl.sum(tl.where(rank >= own_rank + (1 << bit), counts, 0), 0)
        own_rank, larger = own_rank + tl.where(ahead > item, 1 << bit, 0), tl.where(ahead > item, larger, ahead)
    counts = tl.where(rank == own_rank, counts, 0)
    index = item - larger - (tl.associative_scan(counts, 0, _add) - counts)
    found = tl.sum(tl.where((index >= 0) & (index < counts), index << 20 | counts << 8 | lane, 0), 0)
    return found & 255, found >> 20, found >> 8 & 4095


@triton.jit
def find_piece(lengths, batch, cohort, cuts, whole, least, lane, TOKENS: tl.constexpr, PAGE: tl.constexpr):
    """Return this program's sequence and `Piece`, given a `plan.Sharing`, and `lane`, which counts to COHORT."""
    start = tl.program_id(2) * cohort
    sequences = tl.minimum(cohort, batch - start)
    _, first, end = key_range(lengths, tl.minimum(start + lane, batch - 1), TOKENS, PAGE)
    keys = tl.where(lane < sequences, end - first, 0)
    total = tl.sum(keys.to(tl.uint32) >> 6, 0).to(tl.float32) * 64 + 63 * sequences  # rounded up; the sum fits 32 bits
    own, index, count = tl.program_id(1), 0, (tl.program_id(1) < sequences).to(tl.int32)
    if tl.max(keys, 0) > total * whole + least:
        own, index, count = _cut(keys.to(tl.float32), lane < sequences, tl.maximum(total / cuts, least), lane)
    return (start + own).to(tl.int64), Piece(index, count)


@triton.jit
def _slots(workspace, piece, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Return the counter and the first slot of the sequence, and its cohort's partials and how many there are.

    Every program has a slot, with a tile's `store_partial` and 16 bytes for a counter, which keeps the tiles aligned.
    """
    slots = tl.num_programs(0) * tl.num_programs(1)
    first = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1) - piece.index
    start = workspace + tl.program_id(2).to(tl.int64) * slots * (16 + 4 * ROWS * (WIDTH + 2))
    return start.to(tl.pointer_type(tl.int64)) + first, first, start.to(tl.pointer_type(tl.float32)) + 4 * slots, slots


@triton.jit
def tag_counter(workspace, piece, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """See to it that a cut sequence's counter has the TAG. A tagged one stays so until this program has arrived."""
    if piece.count > 1:
        counter, _, _, _ = _slots(workspace, piece, ROWS, WIDTH)
        seen = tl.load(counter, volatile=True)
        stale = tl.where(seen >> COUNT_BITS == TAG >> COUNT_BITS, 0, seen)
        tl.atomic_cas(counter, stale, 0 * stale + TAG, sem="relaxed")


@triton.jit
def merge_if_last(workspace, piece, result, row_lse, row, channel, valid, UNROLL: tl.constexpr):
    """Return whether the sequence is now done and, if it is, its result [rows, channels] and `Lse`."""
    ROWS: tl.constexpr = result.shape[0]
    FEW: tl.constexpr = min(UNROLL, 4)
    done = piece.count == 1
    if not done:
        counter, first, partials, slots = _slots(workspace, piece, ROWS, result.shape[1])
        store_partial(partials, first + piece.index, slots, result, row_lse, row, channel, valid, ROWS)
        tl.debug_barrier()  # so that one thread's release covers every thread's stores
        done = tl.atomic_add(counter, 1, sem="acq_rel") - TAG == piece.count - 1
        if done:
            tl.store(counter, 0)
            if UNROLL > FEW and piece.count > FEW:
                result, row_lse = merge_tiles(partials, first, piece.count, slots, row, channel, valid, ROWS, UNROLL)
            else:
                result, row_lse = merge_tiles(partials, first, piece.count, slots, row, channel, valid, ROWS, FEW)
    return done, result, row_lse
