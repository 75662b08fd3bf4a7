"""The two warpgroups that multiply. Each owns half of the 512 channels of the result, 128 registers a thread.

The leader also forms the scores and the softmax, and passes the weights to the follower through shared memory.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from floorline.kernels.parts.softmax import advance
from floorline.kernels.runtime.gluon import (
    barrier,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from floorline.kernels.sparse_mla import plan
from floorline.kernels.sparse_mla.results import HALF, finish_row, partial, sink_of

TILE = gl.constexpr(plan.TILE)
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, plan.TILE, 16]))
TOTAL = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF.value, 16]))
WEIGHTS = gl.constexpr(gl.DotOperandLayout(0, TOTAL.value, 2))
SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
BY_HEAD = gl.constexpr(gl.SliceLayout(1, TOTAL.value))


class Shared(NamedTuple):
    queries: Any
    keys: Any
    passed: Any
    biases: Any
    factors: Any
    full: Any
    free: Any
    ready: Any
    q_full: Any
    staged: Any
    remaining: Any


@jit
def arrive(at, pred=True):
    """Once, for the whole warpgroup."""
    barrier()
    mbarrier.arrive(at, pred=pred)


@jit
def _as_block(half):
    return half.reshape([1, TILE, HALF])


@jit
def fetch_queries(q, queries, arrived, row, rows):
    mbarrier.expect(arrived, 2 * q.block_type.nbytes, pred=row < rows)
    for half in gl.static_range(2):
        corner = [row, gl.program_id(1) * TILE, half * HALF]
        tma_load(q, corner, arrived, _as_block(queries.index(half)), pred=row < rows)


@jit
def _heads():
    """Opaque, or the addresses made from them are hoisted out of the loops, where no register is free."""
    heads = gl.program_id(1) * TILE + gl.arange(0, TILE, BY_HEAD)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [heads], gl.int32, is_pure=False, pack=1)


@jit
def _steps(remaining, turn):
    return remaining.index(turn & 3).load(SCALAR).item()


@jit
def _half_of_scores(scores, shared, turn, SIDE: gl.constexpr, FENCE: gl.constexpr):
    queries, keys, full = shared.queries, shared.keys, shared.full
    slot = (turn & 1) * 2 + SIDE
    mbarrier.wait(full.index(slot), (turn >> 1) & 1)
    if FENCE == 1:
        fence_async_shared()
    return warpgroup_mma(
        queries.index(SIDE + (turn >> 31)), keys.index(slot).permute((1, 0)), scores, use_acc=SIDE == 1, is_async=True
    )


@jit
def _softmax(scores, bias, scale, top, weight):
    scores = scores * scale + bias[None, :]
    top, shift, decay = advance(top, gl.max(scores, 1))
    weights = gl.exp2(scores - shift[:, None])
    return weights, top, weight * decay + gl.sum(weights, 1), gl.convert_layout(decay, BY_HEAD, assert_trivial=True)


@jit
def _as_operand(weights):
    return gl.convert_layout(weights.to(gl.bfloat16), WEIGHTS, assert_trivial=True)


@jit
def _stage_result(total, factor, half, row, results, MAY_SPLIT: gl.constexpr, SIDE: gl.constexpr):
    """Over the keys that this warpgroup has just finished with."""
    if not MAY_SPLIT or results.splits == 1:
        rounded = (total * factor[:, None]).to(gl.bfloat16)
    else:
        rounded = partial(total, factor, row, _heads(), results, SIDE).to(gl.bfloat16, bitcast=True)
    barrier()
    half.store(rounded)
    fence_async_shared()
    barrier()


@jit
def lead(
    q, shared, results, scale, UNIT: gl.constexpr, MAY_SPLIT: gl.constexpr, DELAY: gl.constexpr, FENCE: gl.constexpr
):
    """The keys in shared memory are 1 / UNIT of their values."""
    queries, keys, passed, biases, factors, full, free, ready, q_full, staged, remaining = shared
    rows, stride = results.rows, results.programs
    own_sink = sink_of(results, _heads())
    scale, unset = scale * UNIT, gl.zeros([TILE, TILE], gl.float32, SCORES)
    turn, phase = 0, 0
    for row in tl.range(gl.program_id(0), rows, stride, disable_licm=True):
        mbarrier.wait(q_full, phase)
        pending = _half_of_scores(_half_of_scores(unset, shared, turn, 0, FENCE), shared, turn, 1, FENCE)
        bias, steps = biases.index(turn & 1).load(gl.SliceLayout(0, SCORES)), _steps(remaining, turn)
        scores = warpgroup_mma_wait(0, deps=[pending])
        if steps == 1:
            barrier()
            fetch_queries(q, queries, q_full, row + stride, rows)
        top = gl.full([TILE], -math.inf, gl.float32, gl.SliceLayout(1, SCORES))
        exact, top, weight, decay = _softmax(scores, bias, scale, top, gl.zeros_like(top))
        weights, total = _as_operand(exact), gl.zeros([TILE, HALF], gl.float32, TOTAL)
        for step in range(1, steps):
            stage = turn & 1
            summing = warpgroup_mma(weights, keys.index(2 * stage), total, is_async=True)
            passed.index(stage).store(weights)
            factors.index(stage).store(decay)
            fence_async_shared()
            if DELAY == 0:
                arrive(ready.index(stage))
            turn += 1
            pending = _half_of_scores(unset, shared, turn, 0, FENCE)
            if DELAY == 1:
                arrive(ready.index(stage))
            total, _kept = warpgroup_mma_wait(1, deps=[summing, weights])
            arrive(free.index(2 * stage))
            pending = _half_of_scores(pending, shared, turn, 1, FENCE)
            if DELAY == 2:
                arrive(ready.index(stage))
            bias = biases.index(turn & 1).load(gl.SliceLayout(0, SCORES))
            scores = warpgroup_mma_wait(0, deps=[pending])
            if step + 1 == steps:
                barrier()
                fetch_queries(q, queries, q_full, row + stride, rows)
            exact, top, weight, decay = _softmax(scores, bias, scale, top, weight)
            weights, total = _as_operand(exact), total * decay[:, None]

        stage = turn & 1
        summing = warpgroup_mma(weights, keys.index(2 * stage), total, is_async=True)
        passed.index(stage).store(weights)
        factors.index(stage).store(decay)
        fence_async_shared()
        arrive(ready.index(stage))
        by_head = gl.convert_layout(top, BY_HEAD), gl.convert_layout(weight, BY_HEAD)
        factor = finish_row(by_head[0], by_head[1], own_sink, row, _heads(), results, MAY_SPLIT) * UNIT
        factors.index(2 + stage).store(factor)
        arrive(staged.index(0))
        total, _kept = warpgroup_mma_wait(0, deps=[summing, weights])
        _stage_result(total, factor, keys.index(2 * stage), row, results, MAY_SPLIT, 0)
        arrive(staged.index(1))
        turn, phase = turn + 1, phase ^ 1


@jit
def follow(out, shared, results, MAY_SPLIT: gl.constexpr):
    _, keys, passed, _, factors, _, free, ready, _, staged, remaining = shared
    rows, stride = results.rows, results.programs
    turn, phase = 0, 0
    for row in tl.range(gl.program_id(0), rows, stride, disable_licm=True):
        total = gl.zeros([TILE, HALF], gl.float32, TOTAL)
        mbarrier.wait(ready.index(turn & 1), (turn >> 1) & 1)
        steps = _steps(remaining, turn)
        for step in range(steps):
            stage = turn & 1
            mbarrier.wait(ready.index(stage), (turn >> 1) & 1)
            total *= factors.index(stage).load(BY_HEAD)[:, None]
            summing = warpgroup_mma(passed.index(stage), keys.index(2 * stage + 1), total, is_async=True)
            total = warpgroup_mma_wait(0, deps=[summing])
            arrive(free.index(2 * stage + 1), pred=step + 1 < steps)
            turn += 1

        last = (turn - 1) & 1
        mbarrier.wait(staged.index(0), phase)
        _stage_result(
            total, factors.index(2 + last).load(BY_HEAD), keys.index(2 * last + 1), row, results, MAY_SPLIT, 1
        )
        mbarrier.wait(staged.index(1), phase)
        place = row * results.splits + gl.program_id(2)
        for half in gl.static_range(2):
            tma_store(out, [place, gl.program_id(1) * TILE, half * HALF], _as_block(keys.index(2 * last + half)))
        for half in gl.static_range(2):
            tma_store_wait(1 - half)
            arrive(free.index(2 * last + half))
        phase ^= 1
