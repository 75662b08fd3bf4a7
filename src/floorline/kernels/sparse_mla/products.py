"""The two warpgroups that multiply. Each owns half of the 512 channels of the result, 128 registers a thread.

The leader also forms the scores and the softmax, and passes the weights to the follower through shared memory.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from floorline.kernels.parts.weights import as_operand, empty_sums, rescaled, weigh
from floorline.kernels.sparse_mla.trace import stamp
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
def _half_of_scores(scores, shared, turn, SIDE: gl.constexpr, FENCE: gl.constexpr, TWEAK: gl.constexpr):
    queries, keys, full = shared.queries, shared.keys, shared.full
    slot = (turn & 1) * 2 + SIDE
    stamp(turn, 2 * SIDE, TWEAK)
    mbarrier.wait(full.index(slot), (turn >> 1) & 1)
    stamp(turn, 2 * SIDE + 1, TWEAK)
    if FENCE == 1:
        fence_async_shared()
    return warpgroup_mma(
        queries.index(SIDE + (turn >> 31)), keys.index(slot).permute((1, 0)), scores, use_acc=SIDE == 1, is_async=True
    )


@jit
def _softmax(scores, bias, scale, state):
    """`state` is the shift, which lags the maximum, the sums below it, and the maximum."""
    scores = scores * scale + bias[None, :]
    weights, top, sums, decay = weigh(scores, state[0], state[1], 1.0)
    return weights, (top, sums, gl.maximum(state[2], gl.max(scores, 1))), gl.convert_layout(decay, BY_HEAD, True)


@jit
def _fresh():
    _, top, sums = empty_sums(HALF, TILE)
    return top, sums, top


@jit
def _finish(state, sink, row, results, MAY_SPLIT: gl.constexpr):
    top, peak = gl.convert_layout(state[0], BY_HEAD, True), gl.convert_layout(state[2], BY_HEAD, True)
    weight = gl.convert_layout(gl.sum(state[1], 1), BY_HEAD, True)
    return finish_row(top, weight, peak, sink, row, _heads(), results, MAY_SPLIT)


@jit
def _pass_on(shared, turn, weights, decay):
    """There is room for one step's weights. The follower frees its keys when it has done with the last ones."""
    mbarrier.wait(shared.free.index((turn & 1 ^ 1) * 2 + 1), ((turn - 1) >> 1) & 1)
    shared.passed.store(weights)
    shared.factors.index(turn & 1).store(decay)
    fence_async_shared()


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
    q, shared, results, scale, UNIT: gl.constexpr, MAY_SPLIT: gl.constexpr, DELAY: gl.constexpr, FENCE: gl.constexpr, TWEAK: gl.constexpr
):
    """The keys in shared memory are 1 / UNIT of their values."""
    queries, keys, passed, biases, factors, full, free, ready, q_full, staged, remaining = shared
    rows, stride = results.rows, results.programs
    own_sink = sink_of(results, _heads())
    scale, unset = scale * UNIT, gl.zeros([TILE, TILE], gl.float32, SCORES)
    turn, phase = 0, 0
    for row in tl.range(gl.program_id(0), rows, stride, disable_licm=True):
        mbarrier.wait(q_full, phase)
        pending = _half_of_scores(_half_of_scores(unset, shared, turn, 0, FENCE, TWEAK), shared, turn, 1, FENCE, TWEAK)
        bias, steps = biases.index(turn & 3).load(gl.SliceLayout(0, SCORES)), _steps(remaining, turn)
        stamp(turn, 4, TWEAK)
        scores = warpgroup_mma_wait(0, deps=[pending])
        stamp(turn, 5, TWEAK)
        if steps == 1:
            barrier()
            fetch_queries(q, queries, q_full, row + stride, rows)
        exact, state, decay = _softmax(scores, bias, scale, _fresh())
        weights, total = as_operand(exact, gl.bfloat16, HALF), gl.zeros([TILE, HALF], gl.float32, TOTAL)
        for step in range(1, steps):
            stage = turn & 1
            summing = warpgroup_mma(weights, keys.index(2 * stage), total, is_async=True)
            stamp(turn, 7, TWEAK)
            if not TWEAK & 8:
                _pass_on(shared, turn, weights, decay)
            stamp(turn, 8, TWEAK)
            if DELAY == 0:
                arrive(ready.index(stage))
            turn += 1
            pending = _half_of_scores(unset, shared, turn, 0, FENCE, TWEAK)
            if TWEAK & 8:
                _pass_on(shared, turn - 1, weights, decay)
            if DELAY == 1:
                arrive(ready.index(stage))
            total, _kept = warpgroup_mma_wait(1, deps=[summing, weights])
            arrive(free.index(2 * stage))
            pending = _half_of_scores(pending, shared, turn, 1, FENCE, TWEAK)
            if DELAY == 2:
                arrive(ready.index(stage))
            bias = biases.index(turn & 3).load(gl.SliceLayout(0, SCORES))
            stamp(turn, 4, TWEAK)
            scores = warpgroup_mma_wait(0, deps=[pending])
            stamp(turn, 5, TWEAK)
            if step + 1 == steps:
                barrier()
                fetch_queries(q, queries, q_full, row + stride, rows)
            exact, state, decay = _softmax(scores, bias, scale, state)
            weights, total = as_operand(exact, gl.bfloat16, HALF), rescaled(total, decay)

        stage = turn & 1
        summing = warpgroup_mma(weights, keys.index(2 * stage), total, is_async=True)
        stamp(turn, 7, TWEAK)
        _pass_on(shared, turn, weights, decay)
        stamp(turn, 8, TWEAK)
        arrive(ready.index(stage))
        factor = _finish(state, own_sink, row, results, MAY_SPLIT) * UNIT
        factors.index(2 + stage).store(factor)
        arrive(staged.index(0))
        total, _kept = warpgroup_mma_wait(0, deps=[summing, weights])
        stamp(turn, 9, TWEAK)
        _stage_result(total, factor, keys.index(2 * stage), row, results, MAY_SPLIT, 0)
        arrive(staged.index(1))
        stamp(turn, 10, TWEAK)
        turn, phase = turn + 1, phase ^ 1


@jit
def follow(out, shared, results, MAY_SPLIT: gl.constexpr, TWEAK: gl.constexpr):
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
            stamp(turn, 12, TWEAK)
            total = rescaled(total, factors.index(stage).load(BY_HEAD))
            summing = warpgroup_mma(passed, keys.index(2 * stage + 1), total, is_async=True)
            total = warpgroup_mma_wait(0, deps=[summing])
            stamp(turn, 13, TWEAK)
            arrive(free.index(2 * stage + 1), pred=step + 1 < steps)
            turn += 1

        last = (turn - 1) & 1
        mbarrier.wait(staged.index(0), phase)
        _stage_result(
            total, factors.index(2 + last).load(BY_HEAD), keys.index(2 * last + 1), row, results, MAY_SPLIT, 1
        )
        mbarrier.wait(staged.index(1), phase)
        stamp(turn - 1, 14, TWEAK)
        place = row * results.splits + gl.program_id(2)
        for half in gl.static_range(2):
            tma_store(out, [place, gl.program_id(1) * TILE, half * HALF], _as_block(keys.index(2 * last + half)))
        for half in gl.static_range(2):
            tma_store_wait(1 - half)
            stamp(turn - 1, 15 + half, TWEAK)
            arrive(free.index(2 * last + half))
        phase ^= 1
