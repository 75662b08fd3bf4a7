# mypy: allow-untyped-defs, disable-error-code="assignment, misc"
"""The two warpgroups that multiply. Each accumulates one half of O's channels, in 128 registers a thread.

The left one also does QK and the softmax, and passes the probs through shared memory. The right one sends both halves
of O out. A warp has the same 16 heads in both.
"""

import triton.language as tl

from floorline.kernels.parts import ptx, wgmma
from floorline.kernels.runtime.gluon import gl, jit
from floorline.kernels.sparse_mla.epilogue import LN_2, finalize, load_sink, natural_lse
from floorline.kernels.sparse_mla.hopper.persistent import pipeline as pipe
from floorline.kernels.sparse_mla.hopper.persistent.pipeline import CONSUMERS, TILE, TILE_BYTES, kv_half
from floorline.kernels.sparse_mla.hopper.persistent.products import wgmma_pv, wgmma_qk
from floorline.kernels.sparse_mla.hopper.persistent.softmax import (
    new_softmax,
    quad_max,
    quad_sum,
    softmax_step,
)
from floorline.kernels.sparse_mla.hopper.registers import ld_shared, st_shared


@jit
def _upper_head(thread):
    """Return the first of a thread's two heads. The other is 8 further on."""
    return gl.program_id(1) * TILE + (thread >> 5 << 4) + (thread >> 2 & 7)


@jit
def _by_head(thread):
    """Return the address, but for an array's offset, of the two floats that go with a thread's heads."""
    return ptx.shared_base() + (thread >> 2 << 3)


@jit
def _store_tile(words, thread, SLOT: gl.constexpr):
    head, start = (thread >> 5 << 4) + (thread & 15), ptx.shared_base() + (pipe.STAGING + SLOT * TILE_BYTES)
    for i in gl.static_range(4):
        ptx.stmatrix_x4(start + ptx.swizzle_128b(head, 2 * i + (thread >> 4 & 1)), words[4 * i : 4 * i + 4])


@jit
def _stage_tile(values, factors, thread, SLOT: gl.constexpr):
    """Normalise a tile of O, and store it for TMA."""
    _store_tile(wgmma.pack_pairs(wgmma.scale_rows(values, factors), "bf16"), thread, SLOT)


@jit
def _issue_qk(scores, kv_count, HALF: gl.constexpr, C: gl.constexpr):
    pipe.wait_half(pipe.FULL, kv_count, HALF)
    if C.packed:
        ptx.fence_proxy_async()  # for `expand`'s stores. This is faster than a fence there, among loads in flight
    # `kv_count >> 31` is 0. Without it Q's 32 descriptors are kept in registers, and spill.
    q = ptx.shared_base() + (kv_count >> 31) + HALF * pipe.HALF_BYTES
    return wgmma_qk(scores, q, kv_half(kv_count, 0) + HALF * pipe.HALF_BYTES)


@jit
def _finish_qk(scores, kv_count, following, warp, FIRST: gl.constexpr, C: gl.constexpr):
    """Issue the right half of a step's QK, and return the products, the `Step`, and whether all its keys are valid.

    After a row's last QK, start loading the Q of the row `following`.
    """
    step = pipe.load_step(kv_count)
    scores = _issue_qk(scores, kv_count, 1, C)
    if not FIRST:
        ptx.named_barrier_sync(pipe.QK_ISSUED, CONSUMERS)
    all_valid = ptx.vote_all(step.low_keys & step.high_keys == -1)
    scores = wgmma.wgmma_wait(scores, 0)
    if step.last:
        if warp != 0:
            ptx.named_barrier_arrive(pipe.Q_EMPTY, 128)
        else:
            ptx.named_barrier_sync(pipe.Q_EMPTY, 128)
            if following >= 0:
                pipe.load_q(following, C)
    return scores, step, all_valid


@jit
def _issue_left_pv(acc, probs, alphas, kv_count, thread):
    pipe.wait_half(pipe.EMPTY, kv_count - 1, 1)  # there is room for one step's probs
    _store_tile(probs, thread, 0)
    st_shared(_by_head(thread), pipe.ALPHAS, alphas)
    ptx.named_barrier_arrive(pipe.P_READY, CONSUMERS)
    return wgmma_pv(acc, probs, kv_half(kv_count, 0))


@jit
def _finalize_heads(state, row, thread, params, C: gl.constexpr):
    """Store the lse and the largest scores, and return the factors that normalise O."""
    sinks, factors, lses, logits = ld_shared(_by_head(thread), pipe.SINKS, 2, gl.float32), (), (), ()
    for i in gl.static_range(2):
        row_lse, _, factor = finalize(state.row_max[i], quad_sum(state.row_sum[i]), sinks[i])
        factors += (factor * C.descale,)
        lses += (row_lse,)
        logits += (quad_max(state.max_logit[i]),)
    lower, stores = thread & 1 == 1, thread & 2 == 0
    head, row = _upper_head(thread) + 8 * (thread & 1), row.to(gl.int64)
    row_lse, max_logit = natural_lse(gl.where(lower, lses[1], lses[0])), gl.where(lower, logits[1], logits[0]) * LN_2
    ptx.st_global(params.lse + row * params.lse_stride + head, (row_lse,), stores & (head < params.lse_heads))
    ptx.st_global(params.max_logits + row * params.max_stride + head, (max_logit,), stores & (head < params.max_heads))
    return factors


@jit
def consume_left(params, scale, C: gl.constexpr):
    """Run QK, the softmax and the left half of PV.

    A PV and the next QK share an iteration, because ptxas serialises all wgmma if a partial wait is for one from the
    iteration before.
    """
    thread, warp = ptx.thread_index() & 127, ptx.warp_index() & 3
    head = _upper_head(thread)
    sinks = load_sink(params, head), load_sink(params, head + 8)
    st_shared(_by_head(thread), pipe.SINKS, sinks)
    row, kv_count, odd = pipe.first_row(params), 0, 0
    while tl.condition(row >= 0, disable_licm=True):
        following = pipe.next_row(row, odd, params)
        ptx.mbarrier_wait(ptx.shared_base() + pipe.Q_FULL, odd)
        scores = _issue_qk((), kv_count, 0, C)
        ptx.mbarrier_wait(ptx.shared_base() + pipe.Q_FULL + 8, odd)
        scores, step, all_valid = _finish_qk(scores, kv_count, following, warp, True, C)
        state, last = new_softmax(), step.last
        probs, alphas, state, acc = softmax_step(scores, state, ptx.zeros(128), step, all_valid, scale, thread, True)
        ptx.named_barrier_sync(pipe.P_FREE, CONSUMERS)
        while not last:
            acc = _issue_left_pv(acc, probs, alphas, kv_count, thread)
            kv_count += 1
            scores = _issue_qk((), kv_count, 0, C)
            acc = wgmma.wgmma_wait(acc, 1)
            ptx.mbarrier_arrive(pipe.barrier_at(pipe.EMPTY, kv_count - 1, 0))
            scores, step, all_valid = _finish_qk(scores, kv_count, following, warp, False, C)
            probs, alphas, state, acc = softmax_step(scores, state, acc, step, all_valid, scale, thread, False)
            last = step.last

        acc = _issue_left_pv(acc, probs, alphas, kv_count, thread)
        ptx.named_barrier_sync(pipe.QK_ISSUED, CONSUMERS)
        factors = _finalize_heads(state, row, ptx.fresh(thread), params, C)
        st_shared(_by_head(thread), pipe.FACTORS, factors)
        acc = wgmma.wgmma_wait(acc, 0)
        ptx.mbarrier_arrive(pipe.barrier_at(pipe.EMPTY, kv_count, 0))
        anew = ptx.fresh(thread)
        for i in gl.static_range(3, -1, -1):
            if i == 0:
                pipe.wait_half(pipe.EMPTY, kv_count, 1)
            _stage_tile(acc[32 * i : 32 * i + 32], factors, anew, i)
        ptx.fence_proxy_async()
        ptx.named_barrier_arrive(pipe.O_READY, CONSUMERS)
        row, kv_count, odd = following, kv_count + 1, odd ^ 1


@jit
def _wait_sent(PENDING: gl.constexpr):
    """Wait until all but the newest PENDING of the warp's TMA stores have read their shared memory."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group.read $1; // $0", "=r,n", [PENDING], gl.int32, False, 1)
    ptx.sync_warp()


@jit
def _send_tile(row, warp, INDEX: gl.constexpr, SLOT: gl.constexpr, C: gl.constexpr):
    """Start storing the warp's 16 heads of one of O's tiles."""
    source = ptx.shared_base() + 2048 * warp + (pipe.STAGING + SLOT * TILE_BYTES)
    corner = row, INDEX, gl.program_id(1) * TILE + 16 * warp, 0
    wgmma.tma_store_4d(source, pipe.tensor_map(1, C), corner)
    wgmma.tma_store_commit()


@jit
def _right_pv(acc, kv_count, thread):
    """Add a step to the right half of O. Return that, and whether the step was its row's last."""
    ptx.named_barrier_sync(pipe.P_READY, CONSUMERS)
    last = pipe.load_step(kv_count).last
    ptx.fence_proxy_async()
    alphas = ld_shared(_by_head(thread), pipe.ALPHAS, 2, gl.float32)
    if not ptx.vote_all((alphas[0] == 1) & (alphas[1] == 1)):
        acc = wgmma.scale_rows(acc, alphas)
    if last:
        _wait_sent(0)  # the left consumer is about to stage its half
    ptx.named_barrier_sync(pipe.QK_ISSUED, CONSUMERS)
    probs, values = (ptx.shared_base() + pipe.STAGING >> 4,), kv_half(kv_count, 1)
    acc = wgmma.wgmma_wait(wgmma_pv(acc, probs, values), 0)
    ptx.mbarrier_arrive(pipe.barrier_at(pipe.EMPTY, kv_count, 1))
    return acc, last


@jit
def consume_right(params, C: gl.constexpr):
    """Run the right half of PV, and send O out. That takes 3,000 cycles, during which the next row starts."""
    thread, warp = ptx.thread_index() & 127, ptx.warp_index() & 3
    row, odd, kv_count = pipe.first_row(params), 0, 0
    ptx.named_barrier_arrive(pipe.P_FREE, CONSUMERS)
    while tl.condition(row >= 0, disable_licm=True):
        acc, last = ptx.zeros(128), False
        while not last:
            acc, last = _right_pv(acc, kv_count, thread)
            kv_count += 1
        following = pipe.next_row(row, odd, params)
        ptx.named_barrier_sync(pipe.O_READY, CONSUMERS)
        for i in gl.static_range(4):
            _send_tile(row, warp, i, i, C)
        factors = ld_shared(_by_head(thread), pipe.FACTORS, 2, gl.float32)
        _wait_sent(3)
        if following >= 0:
            ptx.named_barrier_arrive(pipe.P_FREE, CONSUMERS)
        anew = ptx.fresh(thread)
        for i in gl.static_range(4):
            _wait_sent(2)
            _stage_tile(acc[32 * i : 32 * i + 32], factors, anew, 1 + i % 3)
            ptx.fence_proxy_async()
            ptx.sync_warp()
            _send_tile(row, warp, 4 + i, 1 + i % 3, C)
        row, odd = following, odd ^ 1
    _wait_sent(0)
