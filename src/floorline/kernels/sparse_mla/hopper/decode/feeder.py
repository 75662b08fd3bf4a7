# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The warpgroup that feeds both products: it gathers the listed tokens, and turns scores into probs.

In the softmax a head has four or eight threads, each with a run of keys.
"""

import math
from typing import Any, NamedTuple

from floorline.kernels.parts import ptx, ptx_cluster
from floorline.kernels.parts.ptx_cluster import mapa
from floorline.kernels.parts.softmax import update_max
from floorline.kernels.parts.wgmma_softmax import RESCALE_THRESHOLD
from floorline.kernels.runtime.gluon import gl, jit
from floorline.kernels.sparse_mla.epilogue import finalize, natural_lse
from floorline.kernels.sparse_mla.hopper.decode import storage
from floorline.kernels.sparse_mla.hopper.decode.gather import gather
from floorline.kernels.sparse_mla.hopper.decode.storage import SCORE_ROW
from floorline.kernels.sparse_mla.hopper.dequant import kv_descale
from floorline.kernels.sparse_mla.hopper.registers import ld_shared, st_async, st_shared

PASS = gl.constexpr(32)  # heads whose scores the softmax holds at once


class PerHead(NamedTuple):
    """The part of `Params` that decode needs."""

    sink: Any
    sink_heads: Any
    lse: Any
    lse_stride: Any
    lse_heads: Any


@jit
def _own_keys(thread, HEADS: gl.constexpr):
    """Return this thread's head in the first pass, and which run of keys it has."""
    PER_WARP: gl.constexpr = min(HEADS, PASS) // 4
    thread = ptx.fresh(thread)
    return (thread >> 5) * PER_WARP + (thread & PER_WARP - 1), (thread & 31) // PER_WARP


@jit
def _across_head(x, MAXIMUM: gl.constexpr, HEADS: gl.constexpr):
    for bit in gl.static_range(2, 5):
        if 4 << bit >= min(HEADS, PASS):
            other = ptx.shfl_xor(x, 1 << bit)
            x = gl.maximum(x, other) if MAXIMUM else x + other
    return x


@jit
def _softmax_pass(state, scale, smem, stage, thread, step, end, FIRST: gl.constexpr, C: gl.constexpr):
    """Store probs and alpha for the heads from FIRST on. Return the new state, and whether PV must rescale.

    The state is the lagging maximum and the thread's part of the sum.
    """
    OWN: gl.constexpr = min(C.heads, PASS) // 2
    row_max, row_sum = state
    head, part = _own_keys(thread, C.heads)
    head += FIRST
    source, scores = smem + C.scores + head * SCORE_ROW + 4 * OWN * part, ()
    biases = stage + C.bias + 4 * OWN * part
    if FIRST == 0:
        ptx.named_barrier_sync(storage.SCORES_FULL, 128 + 128 * C.scorers)
    for i in gl.static_range(0, OWN, 4):
        bias, products = ld_shared(biases, 4 * i, 4, gl.float32), ld_shared(source, 4 * i, 4, gl.float32)
        if C.scorers > 1:
            rest = ld_shared(source, C.heads * SCORE_ROW + 4 * i, 4, gl.float32)
            products = (products[0] + rest[0], products[1] + rest[1], products[2] + rest[2], products[3] + rest[3])
        for j in gl.static_range(4):
            scores += (products[j] * scale + bias[j],)
    step_max = gl.to_tensor(-math.inf)
    for i in gl.static_range(0, OWN, 4):
        run_max = gl.maximum(gl.maximum(scores[i], scores[i + 1]), gl.maximum(scores[i + 2], scores[i + 3]))
        step_max = run_max if i == 0 else gl.maximum(step_max, run_max)
    step_max = _across_head(step_max, True, C.heads)
    if C.heads <= FIRST + PASS and step + 1 < end:
        ptx.named_barrier_arrive(storage.SCORES_EMPTY, 128 + 128 * C.scorers)
    risen = step_max > row_max + RESCALE_THRESHOLD
    new_max, shift, alpha = update_max(row_max, gl.where(risen, step_max, row_max))
    st_shared(smem + C.alphas + (step & 1) * (4 * C.heads) + 4 * head, 0, (alpha,))
    row_sum *= alpha
    for i in gl.static_range(0, OWN, 8):
        words, run_sum = (), 0.0
        for j in gl.static_range(i, i + 8, 2):
            low, high = gl.exp2(scores[j] - shift), gl.exp2(scores[j + 1] - shift)
            words += (ptx.cvt_bf16x2(low, high),)
            run_sum = low + high if j == i else run_sum + (low + high)
        row_sum += run_sum
        st_shared(smem + (step & 1) * (128 * C.heads) + ptx.swizzle_128b(head, (OWN * part + i) >> 3), 0, words)
    return (new_max, row_sum), risen & (row_max > -math.inf)


@jit
def _merge_stats(row_max, row_sum, smem, head, part, C: gl.constexpr):
    """Exchange maxima and sums with the cluster. Return the row's, and each split's weight."""
    SPLITS: gl.constexpr = C.splits
    PER_HEAD: gl.constexpr = 128 // C.heads
    stats, barrier = smem + C.stats + 8 * head, smem + C.barriers
    ptx_cluster.cluster_wait()
    for first in gl.static_range(0, SPLITS, PER_HEAD):
        if first + part < C.splits:
            slot = mapa(stats + 8 * C.heads * ptx_cluster.rank(), first + part)
            st_async(slot, (row_max, row_sum), mapa(barrier, first + part))
    ptx.mbarrier_wait(barrier, 0)
    splits, largest = (), gl.to_tensor(-math.inf)
    for split in gl.static_range(SPLITS):
        splits += (ld_shared(stats, 8 * C.heads * split, 2, gl.float32),)
        largest = gl.maximum(largest, splits[split][0])
    shift, total, weights = gl.where(largest == -math.inf, 0.0, largest), 0.0, ()
    for split in gl.static_range(SPLITS):
        weights += (gl.exp2(splits[split][0] - shift),)
        total += weights[split] * splits[split][1]
    return largest, total, weights


@jit
def run_feeder(sources, scale, per_head, smem, thread, first, end, C: gl.constexpr):
    scale, state = scale * kv_descale(C.first), (gl.to_tensor(-math.inf), gl.to_tensor(0.0))
    second_state, free = state, smem + C.stage
    ptx.cp_async_wait()
    ptx.sync_warp()
    for step in range(first - C.stages + 1, end):
        stage = storage.next_stage(free, smem, C)
        if step >= first:
            state, rescale = _softmax_pass(state, scale, smem, stage, thread, step, end, 0, C)
            if C.heads > PASS:
                second_state, also = _softmax_pass(second_state, scale, smem, stage, thread, step, end, PASS, C)
                rescale |= also
            storage.hand_over(rescale)
        if step + C.stages - 1 < end:  # into the stage that PV has just finished
            gather(sources, step + C.stages - 1, end, free, thread, C)
        free = stage

    head, part = _own_keys(thread, C.heads)
    row_max, row_sum = state[0], _across_head(state[1], False, C.heads)
    if C.heads > PASS:  # from here on, half of a head's threads stand for the second pass's head
        second, second_sum = part & 1 == 1, _across_head(second_state[1], False, C.heads)
        row_max, row_sum = gl.where(second, second_state[0], row_max), gl.where(second, second_sum, row_sum)
        head, part = head + PASS * (part & 1), part >> 1
    if C.splits > 1:
        row_max, row_sum, weights = _merge_stats(row_max, row_sum, smem, head, part, C)
    (sink,) = ld_shared(smem + 4 * head, C.sinks, 1, gl.float32)
    row_lse, _, factor = finalize(row_max, row_sum, sink)
    factor *= kv_descale(C.first)
    if C.splits > 1:
        for split in gl.static_range(len(weights)):
            st_shared(smem + C.weights + 4 * head, 4 * C.heads * split, (factor * weights[split],))
    else:
        st_shared(smem + C.weights + 4 * head, 0, (factor,))
    storage.hand_over(False)
    head += gl.program_id(1) * C.heads
    target = per_head.lse.to(gl.pointer_type(gl.float32)) + sources.row.to(gl.int64) * per_head.lse_stride + head
    stored = (head < per_head.lse_heads) & (part == 0) & (ptx_cluster.rank() == 0)
    ptx.st_global(target.to(gl.int64), (natural_lse(row_lse),), stored)
