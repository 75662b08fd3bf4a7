"""Prefill with the queries in registers, which leaves shared memory for three steps of keys."""

import math
from typing import Any, NamedTuple

import triton.language as tl

from floorline.kernels.parts.softmax import advance
from floorline.kernels.runtime.gluon import (
    async_arrive,
    async_load,
    async_commit,
    async_wait,
    barrier,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from floorline.kernels.sparse_mla.lists import LIST_VARYING, Entries, counts_of, indices_of, is_valid
from floorline.kernels.sparse_mla.products import BY_HEAD, SCALAR, SCORES, TILE, TOTAL, _as_block, _heads, arrive
from floorline.kernels.sparse_mla.results import HALF, RESULT_VARYING, Results, finish_row, sink_of

COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Ring(NamedTuple):
    keys: Any
    passed: Any
    biases: Any
    factors: Any
    remaining: Any
    full: Any
    ready: Any
    rest: Any


@jit
def _next(slot, phase):
    return gl.where(slot == 2, 0, slot + 1), phase ^ (slot == 2).to(gl.int32)


@jit
def _score(ring, results, scale, DELAY: gl.constexpr):
    slot, phase, sink = 0, 0, sink_of(results, _heads())
    QUERIES: gl.constexpr = gl.DotOperandLayout(0, SCORES, 2)
    for row in tl.range(gl.program_id(0), results.rows, results.programs, disable_licm=True):
        mbarrier.wait(ring.full.index(2 * slot), phase)
        left, steps = ring.keys.index(2 * slot).load(QUERIES), ring.remaining.index(slot).load(SCALAR).item()
        mbarrier.wait(ring.full.index(2 * slot + 1), phase)
        half = ring.keys.index(2 * slot + 1)
        ring.rest.store(half.slice(192, 64, 1).load(COPY))
        fence_async_shared()
        middle, right = half.slice(0, 128, 1).load(QUERIES), half.slice(128, 64, 1).load(QUERIES)
        ring.remaining.index(3 + slot).store(gl.full([1], steps, gl.int32, SCALAR))
        arrive(ring.ready.index(slot))
        top = gl.full([TILE], -math.inf, gl.float32, gl.SliceLayout(1, SCORES))
        weight = gl.zeros_like(top)
        for step in range(steps):
            slot, phase = _next(slot, phase)
            before = ring.ready.index(gl.where(slot == 0, 2, slot - 1))
            held = step > (1 if DELAY > 2 else 0)
            mbarrier.wait(ring.full.index(2 * slot), phase)
            pending = gl.zeros([TILE, TILE], gl.float32, SCORES)
            pending = warpgroup_mma(
                left, ring.keys.index(2 * slot).permute((1, 0)), pending, use_acc=False, is_async=True
            )
            if DELAY % 2 == 1:
                mbarrier.arrive(before, pred=held)
            mbarrier.wait(ring.full.index(2 * slot + 1), phase)
            keys = ring.keys.index(2 * slot + 1)
            pending = warpgroup_mma(middle, keys.slice(0, 128, 1).permute((1, 0)), pending, is_async=True)
            pending = warpgroup_mma(right, keys.slice(128, 64, 1).permute((1, 0)), pending, is_async=True)
            pending = warpgroup_mma(ring.rest, keys.slice(192, 64, 1).permute((1, 0)), pending, is_async=True)
            if DELAY % 2 == 0:
                mbarrier.arrive(before, pred=held)
            scores = warpgroup_mma_wait(0, deps=[pending])
            scores = scores * scale + ring.biases.index(slot).load(gl.SliceLayout(0, SCORES))[None, :]
            top, shift, decay = advance(top, gl.max(scores, 1))
            ring.factors.index(slot).store(decay)
            weights = gl.exp2(scores - shift[:, None])
            ring.passed.index(slot).store(weights.to(gl.bfloat16))
            weight = weight * decay + gl.sum(weights, 1)
            fence_async_shared()
            barrier()
            if DELAY > 2:
                mbarrier.arrive(ring.ready.index(slot), pred=(step == 0) & (steps > 1))
        head = _heads()
        factor = finish_row(
            gl.convert_layout(top, BY_HEAD), gl.convert_layout(weight, BY_HEAD), sink, row, head, results, False
        )
        ring.factors.index(3 + slot).store(factor)
        arrive(ring.ready.index(slot))
        slot, phase = _next(slot, phase)


@jit
def _feed(cursor, index, slot, ring, sources, lists, results, side):
    """Step -1 is the row's queries."""
    row, step, count = cursor
    q, q_stride, q_head_stride, kv, kv_stride = sources
    key, channel = gl.arange(0, TILE, gl.SliceLayout(1, COPY)), gl.arange(0, HALF, gl.SliceLayout(0, COPY))
    base = gl.where(step < 0, q + row.to(gl.int64) * q_stride * 8, kv) + side * HALF
    index = gl.where(step < 0, gl.program_id(1) * TILE + key, index)
    valid = is_valid(index, gl.where(row < results.rows, gl.where(step < 0, results.heads, lists[0].tokens), 0))
    pointers = (base + index.to(gl.int64) * gl.where(step < 0, q_head_stride, kv_stride) * 8)[:, None] + channel[
        None, :
    ]
    async_load(ring.keys.index(2 * slot + side), pointers, valid[:, None], cache_modifier=".cg")
    async_arrive(ring.full.index(2 * slot + side), increment_count=False)
    if side == 0:
        ring.biases.index(slot).store(gl.where(valid, 0.0, -math.inf))
        ring.remaining.index(slot).store(gl.full([1], gl.maximum((count + TILE - 1) // TILE, 1), gl.int32, SCALAR))
        arrive(ring.full.index(2 * slot))
    step += 1
    if (step > 0) & (step * TILE >= count):
        row, step = row + results.programs, -1
        count = counts_of(lists, row)[0]
    ahead = gl.where(step < 0, 0, count)
    index = indices_of(lists, row, results.rows, (ahead, ahead), gl.maximum(step, 0), key, TILE)
    if side == 1:
        if (step >= 0) & ((step + 1) * TILE >= count - TILE) & ((step + 1) * TILE < gl.maximum(count, TILE + 1)):
            thread = gl.arange(0, 2 * TILE, gl.BlockedLayout([1], [32], [4], [0]))
            head = gl.program_id(1) * TILE + thread // 2
            address = q + ((row + results.programs).to(gl.int64) * q_stride + head.to(gl.int64) * q_head_stride) * 8
            gl.inline_asm_elementwise(
                "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], 1024; } // $0",
                "=r,l,r",
                [
                    address,
                    ((row + results.programs < results.rows) & (head < results.heads) & (thread % 2 == 0)).to(gl.int32),
                ],
                gl.int32,
                is_pure=False,
                pack=1,
            )
    return (row, step, count), index


@jit
def _sum(out, ring, sources, lists, results, side: gl.constexpr):
    cursor = (gl.program_id(0), -1, counts_of(lists, gl.program_id(0))[0])
    index = gl.zeros([TILE], gl.int32, gl.SliceLayout(1, COPY))
    total = gl.zeros([TILE, HALF], gl.float32, TOTAL)
    slot, phase, row, left = 0, 1, gl.program_id(0), -3
    while tl.condition(row < results.rows, disable_licm=True):
        if left < 0:
            left += 1
        else:
            mbarrier.wait(ring.ready.index(slot), phase)
            if left == 0:
                left = ring.remaining.index(3 + slot).load(SCALAR).item()
            else:
                total *= ring.factors.index(slot).load(BY_HEAD)[:, None]
                half = ring.keys.index(2 * slot + side)
                total = warpgroup_mma_wait(0, deps=[warpgroup_mma(ring.passed.index(slot), half, total, is_async=True)])
                left -= 1
                barrier()
                if left == 0:
                    half.store((total * ring.factors.index(3 + slot).load(BY_HEAD)[:, None]).to(gl.bfloat16))
                    fence_async_shared()
                    barrier()
                    tma_store(out, [row, gl.program_id(1) * TILE, side * HALF], _as_block(half))
                    total, row = gl.zeros_like(total), row + results.programs
                    tma_store_wait(0)
            barrier()
        cursor, index = _feed(cursor, index, slot, ring, sources, lists, results, side)
        slot, phase = _next(slot, phase)
    async_commit()
    async_wait(0)


@jit(do_not_specialize=[*LIST_VARYING, *RESULT_VARYING])
def mla_ring_kernel(
    out, q, q_stride, q_head_stride, kv, kv_stride, indices, stride, width, tokens, length, lengths,
    scale, rows, heads, programs, splits, sink, sink_heads, lse, lse_stride, lse_heads,
    max_logits, max_stride, max_heads, workspace, DELAY: gl.constexpr, REGS: gl.constexpr,
):  # fmt: skip
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    ring = Ring(
        gl.allocate_shared_memory(gl.bfloat16, [6, TILE, HALF], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [3, TILE, TILE], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [3, TILE], PLAIN),
        gl.allocate_shared_memory(gl.float32, [6, TILE], PLAIN),
        gl.allocate_shared_memory(gl.int32, [6, 1], PLAIN),
        gl.allocate_shared_memory(gl.int64, [6, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.bfloat16, [TILE, TILE], SWIZZLED),
    )
    for i in gl.static_range(3):
        mbarrier.init(ring.full.index(2 * i), count=129)
        mbarrier.init(ring.full.index(2 * i + 1), count=128)
        mbarrier.init(ring.ready.index(i), count=1)
    lists, sources = (
        (Entries(indices, stride, width, tokens, length, lengths),),
        (q, q_stride, q_head_stride, kv, kv_stride),
    )
    results = Results(
        rows,
        heads,
        programs,
        splits,
        sink,
        sink_heads,
        lse,
        lse_stride,
        lse_heads,
        max_logits,
        max_stride,
        max_heads,
        workspace,
    )
    gl.warp_specialize(
        [
            (_score, (ring, results, scale, DELAY)),
            (_sum, (out, ring, sources, lists, results, gl.constexpr(0))),
            (_sum, (out, ring, sources, lists, results, gl.constexpr(1))),
        ],
        [4, 4],
        [REGS, REGS],
    )
