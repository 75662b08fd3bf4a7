# mypy: allow-untyped-defs
"""The two warpgroups that multiply. Each accumulates one half of O's channels, in 128 registers a thread.

The left one also does QK and the softmax, and passes the probs through shared memory. The right one stores O.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from floorline.kernels.parts.layouts import split_columns
from floorline.kernels.parts.ptx import named_barrier_arrive, named_barrier_sync
from floorline.kernels.parts.wgmma_softmax import (
    as_operand_a,
    init_softmax,
    mma_layout,
    prescaled_softmax_step,
    rescale_acc,
)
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
from floorline.kernels.sparse_mla.epilogue import HALF_DIM, finalize_row, load_sink
from floorline.kernels.sparse_mla.hopper.prefill.pipeline import (
    TILE,
    first_row,
    is_last_step,
    next_row,
    stage_at,
    sync_and_arrive,
    wait_stage,
)

P_READY, QK_ISSUED, O_READY = gl.constexpr(8), gl.constexpr(9), gl.constexpr(10)  # named barriers, above Triton's own
CONSUMERS = gl.constexpr(256)  # the threads that meet at them
ALPHA, FACTOR, SINK = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)  # rows of `smem.per_head`
SCORES = gl.constexpr(mma_layout(TILE.value))
BY_HEAD = gl.constexpr(gl.SliceLayout(1, mma_layout(HALF_DIM.value)))
O_TILES = gl.constexpr(3)  # staging tiles of 64 channels, that have room beside KV


class Softmax(NamedTuple):
    row_max: Any  # may lag behind the largest score: see RESCALE_THRESHOLD
    row_sum: Any
    max_logit: Any


@jit
def _as_box(tile):
    return tile.reshape([1, TILE, tile.shape[1]])


@jit
def load_q(q_desc, smem, row):
    mbarrier.expect(smem.q_full, 2 * q_desc.block_type.nbytes, pred=row >= 0)
    for half in gl.static_range(2):
        corner = [row, gl.program_id(1) * TILE, half * HALF_DIM]
        tma_load(q_desc, corner, smem.q_full, _as_box(smem.q.index(half)), pred=row >= 0)


@jit
def _heads():
    """Return the heads opaquely, or addresses made from them are hoisted out of loops that have no free register."""
    heads = gl.program_id(1) * TILE + gl.arange(0, TILE, BY_HEAD)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [heads], gl.int32, is_pure=False, pack=1)


@jit
def _by_head(values):
    return gl.convert_layout(values, BY_HEAD, assert_trivial=True)


@jit
def _scale_rows(acc, factor):
    return acc * gl.convert_layout(factor, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@jit
def _issue_qk(scores, smem, kv_count, HALF: gl.constexpr):
    # `kv_count >> 31` is 0. Without it Q's 32 descriptors are kept in registers, and spill.
    q_tile, keys = smem.q.index(HALF + (kv_count >> 31)), stage_at(smem.kv, kv_count, HALF)
    wait_stage(smem.full, kv_count, HALF)
    return warpgroup_mma(q_tile, keys.permute((1, 0)), scores, use_acc=HALF == 1, is_async=True)


@jit
def _softmax(qk, state, q_desc, smem, kv_count, following, scale):
    """Wait for a step's QK, and return probs, alpha, the new state, and whether the step is its row's last.

    After a row's last QK, start loading the Q of the row `following`.
    """
    mask = smem.mask.index(kv_count & 3).load(gl.SliceLayout(0, SCORES))
    last = is_last_step(smem, kv_count)
    scores = warpgroup_mma_wait(0, deps=[qk])
    if last:
        barrier()
        load_q(q_desc, smem, following)
    scores = scores * scale + mask[None, :]
    probs, row_max, row_sum, alpha = prescaled_softmax_step(scores, state.row_max, state.row_sum)
    return probs, alpha, Softmax(row_max, row_sum, gl.maximum(state.max_logit, gl.max(scores, 1))), last


@jit
def _issue_left_pv(acc, probs, alpha, smem, kv_count):
    wait_stage(smem.empty, kv_count - 1, 1)  # there is room for one step's probs
    smem.probs.store(probs)
    smem.per_head.index(ALPHA).store(alpha)
    named_barrier_arrive(P_READY, CONSUMERS)
    return warpgroup_mma(probs, stage_at(smem.kv, kv_count, 0), acc, is_async=True)


@jit
def consume_left(q_desc, smem, params, scale):
    """Run QK, the softmax and the left half of PV.

    A PV and the next QK share an iteration, because ptxas serialises all wgmma if a partial wait is for one from the
    iteration before.
    """
    smem.per_head.index(SINK).store(load_sink(params, _heads()))
    row, kv_count, q_phase = first_row(params), 0, 0
    no_scores = gl.zeros([TILE, TILE], gl.float32, SCORES)
    while tl.condition(row >= 0, disable_licm=True):
        _, row_max, row_sum = init_softmax(HALF_DIM, TILE, -math.inf)
        state, following = Softmax(row_max, row_sum, row_max), next_row(row, q_phase, params)
        mbarrier.wait(smem.q_full, q_phase)
        qk = _issue_qk(_issue_qk(no_scores, smem, kv_count, 0), smem, kv_count, 1)
        probs32, alpha, state, last = _softmax(qk, state, q_desc, smem, kv_count, following, scale)
        probs, alpha = as_operand_a(probs32, gl.bfloat16, HALF_DIM), gl.full_like(alpha, 1.0)
        acc = gl.zeros([TILE, HALF_DIM], gl.float32, mma_layout(HALF_DIM))
        while not last:
            pv = _issue_left_pv(acc, probs, alpha, smem, kv_count)
            kv_count += 1
            qk = _issue_qk(no_scores, smem, kv_count, 0)
            acc, _probs = warpgroup_mma_wait(1, deps=[pv, probs])
            sync_and_arrive(stage_at(smem.empty, kv_count - 1, 0))
            qk = _issue_qk(qk, smem, kv_count, 1)
            named_barrier_arrive(QK_ISSUED, CONSUMERS)
            probs32, alpha, state, last = _softmax(qk, state, q_desc, smem, kv_count, following, scale)
            probs, acc = as_operand_a(probs32, gl.bfloat16, HALF_DIM), rescale_acc(acc, alpha)

        pv = _issue_left_pv(acc, probs, alpha, smem, kv_count)
        row_max, row_sum = _by_head(state.row_max), _by_head(gl.sum(state.row_sum, 1))
        max_logit, sink = _by_head(state.max_logit), smem.per_head.index(SINK).load(BY_HEAD)
        factor = finalize_row(row_max, row_sum, max_logit, sink, row, _heads(), params, False)
        smem.per_head.index(FACTOR).store(factor)
        named_barrier_arrive(QK_ISSUED, CONSUMERS)
        acc, _probs = warpgroup_mma_wait(0, deps=[pv, probs])
        acc = _scale_rows(acc, factor)
        barrier()
        stage_at(smem.kv, kv_count, 0).store(acc.to(gl.bfloat16))  # where the row's last KV was
        fence_async_shared()
        named_barrier_arrive(O_READY, CONSUMERS)
        row, kv_count, q_phase = following, kv_count + 1, q_phase ^ 1


@jit
def _right_pv(smem, kv_count):
    """Return a row's right accumulator, its normalising factor, and the last step's count. That stage is still held."""
    acc, last = gl.zeros([TILE, HALF_DIM], gl.float32, mma_layout(HALF_DIM)), False
    while not last:
        named_barrier_sync(P_READY, CONSUMERS)
        acc = rescale_acc(acc, smem.per_head.index(ALPHA).load(BY_HEAD))
        last = is_last_step(smem, kv_count)
        fence_async_shared()
        named_barrier_sync(QK_ISSUED, CONSUMERS)
        pv = warpgroup_mma(smem.probs, stage_at(smem.kv, kv_count, 1), acc, is_async=True)
        acc = warpgroup_mma_wait(0, deps=[pv])
        sync_and_arrive(stage_at(smem.empty, kv_count, 1), pred=not last)
        kv_count += 1
    return acc, smem.per_head.index(FACTOR).load(BY_HEAD), kv_count - 1


@jit
def consume_right(o_desc, o_tile_desc, o_tiles, smem, params):
    """Run the right half of PV, and store it through `o_tiles`. O takes 3,000 cycles to leave an SM, and the next row's
    KV then waits only for the left half."""
    row, odd, kv_count = first_row(params), 0, 0
    while tl.condition(row >= 0, disable_licm=True):
        acc, factor, kv_count = _right_pv(smem, kv_count)
        head = gl.program_id(1) * TILE
        named_barrier_sync(O_READY, CONSUMERS)
        tma_store_wait(0)
        tma_store(o_desc, [row, head, 0], _as_box(stage_at(smem.kv, kv_count, 0)))
        sync_and_arrive(stage_at(smem.empty, kv_count, 1))
        low, high = split_columns(_scale_rows(acc, factor).to(gl.bfloat16))
        tiles = split_columns(low) + split_columns(high)
        for i in gl.static_range(O_TILES):
            o_tiles.index(i).store(tiles[i])
        fence_async_shared()
        tma_store_wait(0)
        sync_and_arrive(stage_at(smem.empty, kv_count, 0))
        for i in gl.static_range(4):
            if i == O_TILES:
                tma_store_wait(O_TILES - 1)
                barrier()
                o_tiles.index(0).store(tiles[i])
                fence_async_shared()
                barrier()
            tma_store(o_tile_desc, [row, head, HALF_DIM + i * TILE], _as_box(o_tiles.index(i % O_TILES)))
        row, odd, kv_count = next_row(row, odd, params), odd ^ 1, kv_count + 1
    tma_store_wait(0)
