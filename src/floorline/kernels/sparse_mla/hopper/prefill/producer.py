# mypy: allow-untyped-defs
"""The warpgroup that gathers the listed tokens into shared memory. An invalid entry's bytes become zeros, unread.

It walks the CTA's rows and their steps as one sequence, so its copies run ahead across the end of a row.
"""

from typing import Any, NamedTuple

import triton.language as tl

from floorline.kernels.runtime.gluon import async_arrive, async_load, gl, jit
from floorline.kernels.sparse_mla.epilogue import HALF_DIM
from floorline.kernels.sparse_mla.hopper.prefill.pipeline import (
    PER_THREAD,
    TILE,
    first_row,
    next_row,
    publish_step,
    stage_at,
    sync_and_arrive,
    wait_stage,
)
from floorline.kernels.sparse_mla.indices import is_valid, load_indices, load_lengths

_PREDICATED = "{{ .reg .pred p; setp.ne.b32 p, $2, 0; @p {}; }} // $0"
_PREFETCH_LINE = gl.constexpr(_PREDICATED.format("prefetch.global.L2 [$1]"))
_PREFETCH_KIB = gl.constexpr(_PREDICATED.format("cp.async.bulk.prefetch.L2.global [$1], 1024"))


class Cursor(NamedTuple):
    row: Any
    odd: Any  # whether the CTA has had an odd number of rows before it
    step: Any
    length: Any


@jit
def _prefetch(PTX: gl.constexpr, address, mask):
    gl.inline_asm_elementwise(PTX, "=r,l,r", [address, mask.to(gl.int32)], gl.int32, is_pure=False, pack=1)


@jit
def prefetch_list(entries, row):
    """Fetch a row's length and its first 1024 indices into L2, so that neither waits for the other or for Q."""
    position, start = 8 * gl.arange(0, 128, PER_THREAD), entries.indices + row.to(gl.int64) * entries.stride
    _prefetch(_PREFETCH_LINE, start + position, (position < entries.topk) & (row >= 0))
    _prefetch(_PREFETCH_LINE, entries.length + row, (row >= 0) & (row < entries.length_rows))


@jit
def _prefetch_q(q, row, params):
    """Fetch a row's Q into L2. Shared memory has no room for it until the row before has done its last QK."""
    thread = gl.arange(0, 2 * TILE, PER_THREAD)
    head = gl.program_id(1) * TILE + thread // 2
    address = q.base + row.to(gl.int64) * q.row_stride + head.to(gl.int64) * q.head_stride
    _prefetch(_PREFETCH_KIB, address, (row >= 0) & (head < params.heads) & (thread % 2 == 0))


@jit
def _first_step(row, odd, lists, params):
    length = gl.where(row >= 0, load_lengths(lists, gl.maximum(row, 0))[0], 0)
    prefetch_list(lists[0], next_row(row, odd, params))
    return Cursor(row, odd, row * 0, length)


@jit
def _step_indices(cursor, lists, LAYOUT: gl.constexpr):
    key = gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))
    return load_indices(lists, cursor.row, (cursor.length,), cursor.step, key, TILE)


@jit
def gather(kv, kv_stride, q, smem, lists, params):
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    channel = gl.arange(0, HALF_DIM, gl.SliceLayout(0, COPY))[None, :]
    cursor = _first_step(first_row(params), gl.to_tensor(0), lists, params)
    index, kv_count = _step_indices(cursor, lists, COPY), 0
    while tl.condition(cursor.row >= 0, disable_licm=True):
        valid, tokens = is_valid(index, lists[0].tokens), (kv + index.to(gl.int64) * kv_stride)[:, None] + channel
        steps_left = gl.maximum(gl.cdiv(cursor.length, TILE), 1) - cursor.step
        if steps_left == 1:
            cursor = _first_step(next_row(cursor.row, cursor.odd, params), cursor.odd ^ 1, lists, params)
        else:
            cursor = Cursor(cursor.row, cursor.odd, cursor.step + 1, cursor.length)
        index = _step_indices(cursor, lists, COPY)  # before the copies, behind which it would queue
        for half in gl.static_range(2):
            wait_stage(smem.empty, kv_count - 2, half)
            target = stage_at(smem.kv, kv_count, half)
            async_load(target, tokens + half * HALF_DIM, valid[:, None], cache_modifier=".cg")
            async_arrive(stage_at(smem.full, kv_count, half), increment_count=False)
            if half == 0:
                publish_step(smem, kv_count, valid, steps_left)
                sync_and_arrive(stage_at(smem.full, kv_count, half))
        kv_count += 1
        if steps_left == 1:
            _prefetch_q(q, cursor.row, params)
