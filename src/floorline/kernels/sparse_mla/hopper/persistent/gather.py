# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Prefill's producer: two warpgroups that copy the listed tokens. An invalid entry's bytes become zeros, unread.

They walk the CTA's rows and their steps as one sequence, so the copies run ahead across the end of a row. While they
copy a step, they load the next one's indices.
"""

from typing import Any, NamedTuple

import triton.language as tl

from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit
from floorline.kernels.sparse_mla.hopper.persistent import pipeline as pipe
from floorline.kernels.sparse_mla.hopper.persistent.pipeline import TILE, TILE_BYTES
from floorline.kernels.sparse_mla.hopper.registers import ld_global_or, prefetch_line
from floorline.kernels.sparse_mla.indices import is_valid


class Cursor(NamedTuple):
    """A step, and what has been loaded for it."""

    row: Any
    odd: Any  # whether the CTA has had an odd number of rows before it
    start: Any  # its place in the list
    length: Any  # as given, so that it may lie outside the list
    low: Any  # the indices of the keys `lane` and `lane` + 32, whatever the length
    high: Any


@jit
def _load_indices(entries, row, odd, start, lane):
    """Start loading a step's indices and its row's length. Neither waits for the other."""
    live, position = row >= 0, start + lane
    length = ld_global_or(entries.length + row, live & (row < entries.length_rows), entries.topk)
    address = entries.indices + row.to(gl.int64) * entries.stride + position
    low = ld_global_or(address, live & (position < entries.topk), -1)
    return Cursor(row, odd, start, length, low, ld_global_or(address + 32, live & (position + 32 < entries.topk), -1))


@jit
def _is_last(cursor, entries):
    return (cursor.start + TILE >= cursor.length) | (cursor.start + TILE >= entries.topk)


@jit
def _load_next(cursor, entries, lane, params):
    last = _is_last(cursor, entries)
    row = gl.where(last, pipe.next_row(cursor.row, cursor.odd, params), cursor.row)
    return _load_indices(entries, row, cursor.odd ^ last.to(gl.int32), gl.where(last, 0, cursor.start + TILE), lane)


@jit
def _listed(cursor, entries, lane):
    """Return a step's indices, with -1 for all that are invalid."""
    indices = ()
    for i in gl.static_range(2):
        index = cursor.high if i else cursor.low
        listed = cursor.start + lane + 32 * i < cursor.length
        indices += (gl.where(listed & is_valid(index, entries.tokens), index, -1),)
    return indices


@jit
def prefetch_list(entries, row, thread):
    """Fetch a row's length and its first 1024 indices into L2."""
    start = entries.indices + row.to(gl.int64) * entries.stride
    prefetch_line(start + 8 * thread, (8 * thread < entries.topk) & (row >= 0))
    prefetch_line(entries.length + row, (row >= 0) & (row < entries.length_rows) & (thread == 0))


@jit
def _copy_16(target, TARGET_OFFSET: gl.constexpr, source, SOURCE_OFFSET: gl.constexpr, valid):
    TEXT: gl.constexpr = "cp.async.cg.shared.global [$1 + $4], [$2 + $5], 16, $3; // $0"
    operands = [target, source, ~valid, TARGET_OFFSET, SOURCE_OFFSET]
    gl.inline_asm_elementwise(TEXT, "=r,r,l,b,n,n", operands, gl.int32, is_pure=False, pack=1)


@jit
def _copy_half(target, sources, valid, HALF: gl.constexpr):
    for i in gl.static_range(2):
        for tile in gl.static_range(4 * HALF, 4 * HALF + 4):
            _copy_16(target, tile * TILE_BYTES + 128 * 32 * i, sources[i], 128 * tile, valid[i])


@jit
def gather(kv, kv_stride, q, entries, params):
    """Copy every step. A thread has 16 bytes of each tile, for two keys that lie 32 apart."""
    thread, kv_count = ptx.thread_index(), 0
    lane = thread & 31
    cursor = _load_indices(entries, pipe.first_row(params), gl.to_tensor(0), gl.to_tensor(0), lane)
    while tl.condition(ptx.vote_all(cursor.row >= 0), disable_licm=True):
        indices, last, sources, valid = _listed(cursor, entries, lane), _is_last(cursor, entries), (), ()
        for i in gl.static_range(2):
            index = ptx.shfl_idx(indices[i], thread >> 3)
            sources += (kv + index.to(gl.int64) * kv_stride + 8 * (thread & 7),)
            valid += (index >= 0,)
        step = ptx.vote_ballot(indices[0] >= 0), ptx.vote_ballot(indices[1] >= 0), last.to(gl.int32), gl.to_tensor(0)
        ahead = _load_next(cursor, entries, lane, params)  # before the copies, behind which it would queue
        for half in gl.static_range(2):
            pipe.wait_half(pipe.EMPTY, kv_count - 2, half)
            target = pipe.kv_half(kv_count, 0) + ptx.swizzle_128b(thread >> 3, thread)
            _copy_half(target, sources, valid, half)
            ptx.cp_async_mbarrier_arrive(pipe.barrier_at(pipe.FULL, kv_count, half))
            if half == 0:
                ptx.st_shared_v4(pipe.step_address(kv_count), step, thread == 0)
                ptx.mbarrier_arrive_if(pipe.barrier_at(pipe.FULL, kv_count, 0), thread == 0)
        if cursor.start == 0:
            prefetch_list(entries, pipe.next_row(cursor.row, cursor.odd, params), thread)
        if ptx.vote_all(last):
            pipe.prefetch_q(q, ahead.row, thread, params)
        cursor, kv_count = ahead, kv_count + 1
