# mypy: allow-untyped-defs
"""Copying a step's indices and then its tokens into a stage. An invalid entry's bytes become zeros, unread.

Indices travel by `cp.async` too, with the tokens of the stage's previous step. L1 answers in order, so a load into
registers would wait for every copy before it.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit
from floorline.kernels.sparse_mla.hopper.decode import storage
from floorline.kernels.sparse_mla.hopper.decode.storage import KEYS, row_key
from floorline.kernels.sparse_mla.hopper.registers import cp_async, ld_shared, prefetch_line, st_shared
from floorline.kernels.sparse_mla.indices import FP4, V4, in_first_list, index_addresses, is_valid, slot_addresses

ALIGN = gl.constexpr(8)  # bytes: the unit of the caches' strides


class Sources(NamedTuple):
    """What a row's tokens are gathered from. All but `row` have an item for each list."""

    row: Any
    lists: Any
    lengths: Any
    caches: Any
    divisors: Any  # from `plan.page_divisor`


@jit
def prefetch_lists(lists, row, thread):
    """Fetch the start of each list into L2, eight indices a thread, so that it does not wait for the lengths."""
    for i in gl.static_range(2):
        prefetch_line(lists[i].indices + row.to(gl.int64) * lists[i].stride + 8 * thread, 8 * thread < lists[i].topk)


@jit
def _fetch_index(sources, step, stage, place, pred, C: gl.constexpr):
    source, listed = index_addresses(sources.lists, sources.row, sources.lengths, step, row_key(place), KEYS)
    target = stage + C.indices + 4 * place
    cp_async(target, source, 0, 4, True, pred & listed)
    ptx.st_shared_b32(target, -1, pred & ~listed)


@jit
def fetch_first_indices(sources, first, smem, thread, C: gl.constexpr):
    """Start copying the indices for every stage, with one warpgroup."""
    for i in gl.static_range(0, gl.constexpr(C.stages), 2):
        ahead = i + (thread & 1)
        _fetch_index(sources, first + ahead, smem + C.stage + ahead * C.stage_bytes, thread >> 1, ahead < C.stages, C)
    ptx.cp_async_commit()


@jit
def _shuffle_address(address, lane):
    low, high = ptx.shfl_idx(address.to(gl.int32), lane), ptx.shfl_idx((address >> 32).to(gl.int32), lane)
    return high.to(gl.int64) << 32 | low.to(gl.uint32).to(gl.int64)


@jit
def _copy_tokens(sources, stage, thread, LIST: gl.constexpr, C: gl.constexpr):
    """Copy a warp's 16 tokens. Two lanes find each one and copy its scales.

    Eight lanes copy 128 bytes of its codes. L1 takes an instruction a line at a time, so with two a step is 8% slower.
    """
    FORMAT: gl.constexpr = C.second if LIST else C.first
    CODES: gl.constexpr = storage.code_bytes(FORMAT)
    ROW: gl.constexpr = storage.row_bytes(FORMAT)
    place, lane = thread >> 1, thread & 31
    (index,) = ld_shared(stage + 4 * place, C.indices, 1)
    multiplier, shift = sources.divisors[LIST]
    page = tl.umulhi(index.to(gl.uint32) << 1, multiplier.to(gl.uint32)) >> shift.to(gl.uint32)
    codes, scales = slot_addresses(sources.caches[LIST], index, page, ALIGN)
    valid, byte = is_valid(index, sources.lists[LIST].tokens), 16 * (lane & 7)
    codes, rows = gl.where(valid, codes.to(gl.int64), 0), stage + ((thread >> 5 << 4) + (lane >> 3)) * ROW + byte
    for i in gl.static_range(0, 16, 4):
        source = _shuffle_address(codes, 2 * (i + (lane >> 3)))
        for offset in gl.static_range(0, CODES, 128):
            inside = offset + 128 <= CODES or byte < CODES - offset
            cp_async(rows + i * ROW, source + byte, offset, 16, source != 0, inside)
    byte = 16 * (thread & 1)
    target, inside = stage + place * ROW + byte + CODES, byte < (32 if FORMAT == FP4 else 16)
    cp_async(target, scales + byte, 0, 8 if FORMAT == V4 else 16, valid, inside)
    st_shared(stage + 4 * row_key(place), C.bias, (gl.where(valid, 0.0, -math.inf),))


@jit
def gather(sources, step, end, stage, thread, C: gl.constexpr):
    """Start filling a stage, with one warpgroup."""
    thread = ptx.fresh(thread)
    if in_first_list(sources.lengths, step, KEYS):
        _copy_tokens(sources, stage, thread, 0, C)
    else:
        _copy_tokens(sources, stage, thread, 1, C)
    if step + C.stages < end:
        ptx.sync_warp()
        _fetch_index(sources, step + C.stages, stage, thread >> 1, thread & 1 == 0, C)
    ptx.cp_async_mbarrier_arrive(stage + C.full)
