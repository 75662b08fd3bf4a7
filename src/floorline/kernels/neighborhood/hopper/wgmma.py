# mypy: allow-untyped-defs
"""For deep windows: twelve warps hold a row of patches of 2 x 2 queries, in every frame that sees one frame of keys.

A `wgmma` takes 16 rows from each of four warps, and does not care which queries they are. A warp holds one patch in
four frames, and three warps hold it in twelve (two in eight, if kt is under 8). So a warpgroup has two neighbouring
patches and multiplies by their joint halo, while each warp takes the exponentials of its own patch's halo alone. At 11
a side that is 1.55 products and 1.3 exponentials for each score that is needed.

A half is a warp's upper or lower 8 rows: its patch in two frames. It lives for kt + 1 frames of keys, of which each of
its two frames masks one, and then gives way to the warp's next. Lane 4 i + j holds row i, which is frame i // 4 and the
patch's query i % 4, and of every 8 keys the j-th pair.

Keys are stored in bands of four rows, and within a band in strips of two columns, which are 8 keys. The first band has
the rows that not every query sees, and any padding, so a few values hold the whole mask. A step is one band, of which
both patches see all but one strip, so that their softmaxes end together.

Beside the barriers of common.py, named barriers 1 to 3 make the warpgroups issue their products in turn. A warpgroup's
own chain of steps then sets the time, so each branch in the loop over frames costs about 1%.

Producer and consumers part at a plain branch: `warp_specialize` would compile the MMAs three times over, and spill.
"""

# Gluon's tuples change length, and cannot be annotated.
# mypy: disable-error-code="assignment,misc,var-annotated"

import math
from typing import Any, NamedTuple

from floorline.kernels.neighborhood import plan
from floorline.kernels.neighborhood.hopper import common, wgmma_ptx
from floorline.kernels.neighborhood.hopper.common import Params, Strided, WorkTile, key_position, within
from floorline.kernels.parts import ptx
from floorline.kernels.parts.ptx import VECTOR, mad_wide, swizzle_128b
from floorline.kernels.parts.softmax import rounded_product, update_max
from floorline.kernels.runtime.gluon import constexpr_function, fence_async_shared, gl, jit

STRIP = gl.constexpr(8 * VECTOR.value)  # bytes


class Row(NamedTuple):
    """The softmax of a thread's row of a half."""

    t: Any  # its frame, from the work tile's start, and so the first frame of keys that it sees
    row_sum: Any  # over the thread's own keys
    row_max: Any  # only in the online softmax
    alpha: Any  # likewise: it rescales the sums from before the last step


class Lane(NamedTuple):
    """Where in global memory a thread copies a half's queries from, and its outputs to."""

    q: Any  # in the work tile's first frame
    out: Any
    frames: Any  # that it stores: none outside the grid


class Ending(NamedTuple):
    """A half that has seen its last keys. Its outputs are whole one step later."""

    kv_frame: Any  # in which they are
    t: Any
    row_sum: Any


@constexpr_function
def _runs_ahead(S):
    """Return whether the producer goes on before a stage's copies have landed. Other windows were not measured."""
    return S.kt == S.ky == S.kx == 11


@jit
def _produce(work, kv_count, params, S: gl.constexpr):
    """Copy two rows of a strip at a time. Up to 9 strips, their positions can stay in registers."""
    PADDING: gl.constexpr = S.halo_rows - S.ky - 1
    copy = common.partition_copy(work, params.k, params.v, S)
    first = 2 * copy.row + (copy.column >> 1)  # of the rows that this thread copies, and then every fourth
    target = copy.offset + swizzle_128b(2 * first + (copy.column & 1), ptx.thread_index())
    for kv_frame in range(work.t_end - work.t_start + S.kt - 1):
        stage = common.producer_acquire(kv_count, S)
        frame = copy.source + key_position(work.t_start, kv_frame, params.T, S.kt) * copy.stride_t
        left, lines = ptx.opaque(work.x) if S.halo_columns > 18 else work.x, ()
        for i in gl.static_range(0, S.halo_rows, 4):  # the halo's last row is stored first
            row = i + first - 1 - PADDING if i else gl.where(first == 0, S.ky, max(first - 1 - PADDING, 0))
            lines += (mad_wide(frame, key_position(work.y, row, params.Y, S.ky), copy.stride_y),)
        for strip in gl.static_range(S.halo_columns // 2):
            x = key_position(left, 2 * strip + (copy.column & 1), params.X, S.kx)
            for band in gl.static_range(len(lines)):
                source = mad_wide(lines[band], x, copy.stride_x)
                ptx.cp_async_16(stage + target, (band * S.halo_columns // 2 + strip) * STRIP, source, True)
        if _runs_ahead(S):
            ptx.cp_async_mbarrier_arrive(common.full_barrier(kv_count, S))
        else:
            ptx.cp_async_commit()
            ptx.cp_async_wait()
            fence_async_shared()
            ptx.mbarrier_arrive(common.full_barrier(kv_count, S))
        kv_count += 1
    return kv_count


@jit
def _lane_of(patch, params, S: gl.constexpr):
    lane, out = ptx.opaque_lane(), params.out
    y, x = patch.y + (lane >> 4), patch.x + (lane >> 3 & 1)
    q = common.query_address(common.frame_address(params.q, patch, patch.t_start) + (lane & 7) * 16, y, x, params)
    target = mad_wide(common.frame_address(out, patch, patch.t_start) + (lane & 7) * 16, y, out.stride_y.to(gl.int32))
    frames = gl.where((y < params.Y) & (x < params.X), patch.t_end - patch.t_start, 0)
    return Lane(q, mad_wide(target, x, out.stride_x.to(gl.int32)), frames)


@jit
def _buffer(S: gl.constexpr):
    """Return the address of the warp's 8 vectors for queries, which 8 for outputs follow, and the lane."""
    thread = ptx.thread_index()
    return ptx.shared_base() + S.scratch_offset + (thread >> 5) * 16 * VECTOR, thread & 31


@jit
def _prefetch_q(own, t, length, params, BUFFER: gl.constexpr, S: gl.constexpr):
    """Start copying a half's queries. Past the work tile's last frame, that one is repeated."""
    buffer, lane = _buffer(S)
    for i in gl.static_range(2):
        source = own.q + min(t + i, length - 1).to(gl.uint32) * params.q.stride_t
        common.cp_async_vectors(buffer + swizzle_128b(lane >> 3, lane), 8 * BUFFER + 4 * i, source, True)
    ptx.cp_async_commit()


@jit
def _load_q(BUFFER: gl.constexpr, S: gl.constexpr):
    """Return the queries that were prefetched, as a word for each 8 channels."""
    ptx.cp_async_wait()
    ptx.sync_warp()
    buffer, lane = _buffer(S)
    first = ptx.ldmatrix_x4(common.matrix_address(buffer, lane, 0), 8 * BUFFER * VECTOR, False)
    return first + ptx.ldmatrix_x4(common.matrix_address(buffer, lane, 1), 8 * BUFFER * VECTOR, False)


@jit
def _new_row(t):
    return Row(t, gl.to_tensor(0.0), gl.to_tensor(-math.inf), gl.to_tensor(1.0))


@jit
def _next_half(t, S: gl.constexpr):
    """Return the first frame of the warp's half that ends after the one at `t`."""
    return t + gl.where(t & 2 == 0, 2, S.frames - 2)


@jit
def _last_kv_frame(t, length, S: gl.constexpr):
    return ptx.opaque(gl.where(t < length, min(t + 1, length - 1) + S.kt - 1, -1))


@jit
def _stage_outputs(sums, row_sum, HALF: gl.constexpr, S: gl.constexpr):
    """Normalise a half's outputs into shared memory, and return zeros."""
    buffer, lane = _buffer(S)
    factor = ptx.rcp_approx(row_sum)
    for i in gl.static_range(2):
        words = ()
        for j in gl.static_range(8 * i, 8 * i + 8, 2):
            words += (ptx.cvt_x2(sums[j] * factor, sums[j + 1] * factor, S.dtype),)
        ptx.stmatrix_x4(common.matrix_address(buffer + 8 * VECTOR, lane, i), words)
    ptx.comment(HALF)  # merging the two halves' branches would cost 100 moves
    return ptx.zeros(16)


@jit
def _store(acc, ending, own, work, params, ONLINE: gl.constexpr, S: gl.constexpr):
    """Store a half's outputs, prefetch the queries that the other half takes next, and return `acc` without them."""
    upper, lower, probe = _half_of(acc, 0), _half_of(acc, 1), 0
    if ending.t & 2 == 0:
        upper = _stage_outputs(upper, ending.row_sum, "upper", S)
    else:
        lower = _stage_outputs(lower, ending.row_sum, "lower", S)
    ptx.sync_warp()
    _prefetch_q(own, _next_half(ending.t, S) + S.frames, work.t_end - work.t_start, params, 0, S)
    buffer, lane = _buffer(S)
    for i in gl.static_range(2):
        words = ptx.ld_shared_v4(buffer + (swizzle_128b(lane >> 3, lane) ^ 64 * i) + (8 + 4 * i) * VECTOR)
        target = own.out + (ending.t + i).to(gl.uint32) * params.out.stride_t
        ptx.st_global_cs_v4(target, words, ending.t + i < own.frames)
        probe = common.spread_non_finite(words, probe)
    if not ONLINE:
        out_of_range = common.is_out_of_range(common.distance_in_range(ending.row_sum, S), S)
        common.flag_out_of_range(work, out_of_range | common.is_non_finite(probe), S)
    return _interleave(upper, lower, 2)


@jit
def _interleave(upper, lower, RUN: gl.constexpr):
    """Return the halves' registers as `wgmma` orders them: RUN of the upper's, RUN of the lower's, and so on."""
    both = ()
    for i in gl.static_range(0, len(upper), RUN):
        both += upper[i : i + RUN] + lower[i : i + RUN]
    return both


@jit
def _half_of(result, HALF: gl.constexpr):
    own = ()
    for i in gl.static_range(2 * HALF, len(result), 4):
        own += result[i : i + 2]
    return own


@jit
def _sees(live, lane, EDGE: gl.constexpr, COLUMN: gl.constexpr, S: gl.constexpr):
    """Return whether a lane's query sees its key in a COLUMN of the patch's halo, in the first band if EDGE."""
    y, x, row = lane >> 3 & 1, lane >> 2 & 1, lane & 3
    if EDGE:  # the halo's last row, its first, and then two that are padding or that every query sees
        live &= (row != y) & (row < 2 if S.halo_rows > S.ky + 1 else True)
    if COLUMN == 0 or S.kx == COLUMN:
        live &= x == (COLUMN != 0)
    return live


@jit
def _softmax(row, scores, kv_frame, lane, scale, RIGHT: gl.constexpr, EDGE: gl.constexpr, ONLINE: gl.constexpr, S):
    """Return the Row after a band, and a word of probs for each strip.

    The patch is the RIGHT or the left of its warpgroup's two, and so does not see the first or the last strip.
    """
    t, row_sum, row_max, alpha = row
    masked, probs, live = (), (), within(kv_frame - t, S.kt)
    for column in gl.static_range(S.kx + 1):
        score, seen = scores[2 * RIGHT + column], _sees(live, lane, EDGE, column, S)
        if ONLINE:
            masked += (gl.where(seen, rounded_product(score, scale), -math.inf),)
        else:
            masked += (gl.fma(score, scale, gl.where(seen, 0.0, -math.inf)),)
    if ONLINE:
        largest = row_max
        for i in gl.static_range(len(masked)):
            largest = gl.maximum(largest, masked[i])
        largest = gl.maximum(largest, ptx.shfl_xor(largest, 1))
        row_max, shift, alpha = update_max(row_max, gl.maximum(largest, ptx.shfl_xor(largest, 2)))
        row_sum *= alpha
    for i in gl.static_range(0, len(masked), 2):
        even, odd = masked[i : i + 2]
        even, odd = (gl.exp2(even - shift), gl.exp2(odd - shift)) if ONLINE else (gl.exp2(even), gl.exp2(odd))
        probs += (ptx.cvt_x2(even, odd, S.dtype),)
        row_sum += even + odd
    unseen = ptx.zeros(1, gl.int32)
    return Row(t, row_sum, row_max, alpha), unseen + probs if RIGHT else probs + unseen


@jit
def _softmax_step(upper, lower, scores, kv_frame, right, lane, scale, EDGE: gl.constexpr, ONLINE: gl.constexpr, S):
    """Return both halves' Rows and probs. Whether the patch is the right one is known only at run time."""
    if right:
        upper, upper_probs = _softmax(upper, _half_of(scores, 0), kv_frame, lane, scale, 1, EDGE, ONLINE, S)
        lower, lower_probs = _softmax(lower, _half_of(scores, 1), kv_frame, lane, scale, 1, EDGE, ONLINE, S)
    else:
        upper, upper_probs = _softmax(upper, _half_of(scores, 0), kv_frame, lane, scale, 0, EDGE, ONLINE, S)
        lower, lower_probs = _softmax(lower, _half_of(scores, 1), kv_frame, lane, scale, 0, EDGE, ONLINE, S)
    return upper, lower, _interleave(upper_probs, lower_probs, 1)


@jit
def _rescale(acc, upper, lower):
    scaled = ()
    for i in gl.static_range(len(acc)):
        scaled += (acc[i] * (lower if i & 2 else upper),)
    return scaled


@jit
def _keys(first_keys, slot, BAND: gl.constexpr, S: gl.constexpr):
    """Return the descriptor of a band of a stage, given that of the first stage's first. It counts in 16 bytes."""
    return first_keys + slot * (S.stage_bytes // 16) + BAND * S.halo_columns // 2 * STRIP // 16


@jit
def _issue_pv(acc, probs, keys, DEFER: gl.constexpr, S: gl.constexpr):
    """Multiply a band's probs by its values, two strips at a time, and return the sums and any probs that are left.

    An odd last strip goes with the one before it, whose probs are then zeros. With DEFER it is left, to lead the next
    band's probs and go with that band's first strip.
    """
    STRIPS: gl.constexpr = (S.kx + 3) // 2
    LEADING: gl.constexpr = len(probs) // 2 - STRIPS
    GAP: gl.constexpr = (S.halo_columns // 2 - STRIPS + 1) * STRIP
    if LEADING:
        acc, probs = wgmma_ptx.pv(acc, probs[:4], keys, S.frame_bytes - GAP, GAP, S.dtype), probs[4:]
    PAIRED: gl.constexpr = len(probs) // 4 * 4
    acc = wgmma_ptx.pv(acc, probs[:PAIRED], keys, S.frame_bytes + LEADING * STRIP, STRIP, S.dtype)
    probs = probs[PAIRED:]
    if len(probs) and not DEFER:
        last, probs = ptx.zeros(2, gl.int32) + probs, ()
        if S.halo_rows == 4:  # or ptxas, which writes the zeros late, serialises every product
            wgmma_ptx.fence()
        acc = wgmma_ptx.pv(acc, last, keys, S.frame_bytes + (STRIPS - 2) * STRIP, STRIP, S.dtype)
    wgmma_ptx.commit()
    return acc, probs


@jit
def _consume(work, kv_count, params, ONLINE: gl.constexpr, S: gl.constexpr):
    """Issue each step's QK with the PV of the step before, which then runs beside the softmax, across frames too."""
    BANDS: gl.constexpr = S.halo_rows // 4
    warp, lane, length = ptx.warp_index(), ptx.opaque_lane(), work.t_end - work.t_start
    number, t = 4 * warp // S.frames, ptx.opaque(4 * warp % S.frames)  # of the warp's patch, and its first frame
    left = ptx.opaque(4 * (warp & ~3) // S.frames)  # the first of the warpgroup's two patches
    right, turn, next_turn = ptx.vote_all(number > left), 1 + (warp >> 2), 1 + ((warp >> 2) + 1) % 3
    patch = WorkTile(work.batch, work.head, work.t_start, work.t_end, work.y, work.x + 2 * number, work.number)
    own = _lane_of(patch, params, S)
    for i in gl.static_range(2):
        _prefetch_q(own, t + 2 * i, length, params, i, S)
    upper_q, lower_q = _load_q(0, S), _load_q(1, S)
    ptx.sync_warp()
    _prefetch_q(own, t + S.frames, length, params, 0, S)
    upper, lower = _new_row(t + (lane >> 4)), _new_row(t + 2 + (lane >> 4))
    acc, probs = ptx.zeros(32), ptx.zeros(S.kx + 3, gl.int32)
    ends, ending = _last_kv_frame(t, length, S), Ending(gl.to_tensor(-1), t, gl.to_tensor(0.0))
    # The stage and its phase are counted, since dividing kv_count would lengthen the chain by 3%.
    slot, phase = (kv_count % S.stages).to(gl.int32), (kv_count // S.stages & 1).to(gl.int32)
    first_keys, barriers = wgmma_ptx.descriptor(ptx.shared_base() + left * STRIP), common.full_barrier(0, S)
    keys, empty, releases = _keys(first_keys, slot, BANDS - 1, S), common.full_barrier(0, S), gl.to_tensor(False)
    for kv_frame in range(length + S.kt - 1):
        ptx.mbarrier_wait(barriers + 16 * slot, phase)
        for band in gl.static_range(BANDS):
            keys_before, keys = keys, _keys(first_keys, slot, band, S)
            ptx.named_barrier_sync(turn, 256)
            wgmma_ptx.fence()
            scores = wgmma_ptx.qk(_interleave(upper_q, lower_q, 1), keys, 4 * (S.kx + 3), S.dtype)
            wgmma_ptx.commit()
            # Probs that are left over cannot be rescaled, nor cheaply be carried into the next frame.
            acc, left_over = _issue_pv(acc, probs, keys_before, band == 1 and BANDS > 2 and not ONLINE, S)
            ptx.named_barrier_arrive(next_turn, 256)
            upper, lower, probs = _softmax_step(
                upper, lower, wgmma_ptx.wait(1, scores), kv_frame, right, lane, params.scale, band == 0, ONLINE, S
            )
            probs = left_over + probs
            if ONLINE or band == 0 or band == BANDS - 1:
                acc = wgmma_ptx.wait(0, acc)
            if band == 0:  # the frame before is done
                ptx.mbarrier_arrive_if(empty, releases)
                if kv_frame == ending.kv_frame:
                    acc = _store(acc, ending, own, work, params, ONLINE, S)
            if ONLINE:
                acc = _rescale(acc, upper.alpha, lower.alpha)
        if kv_frame == ends:  # the half at frame t gives way
            q, row_sum = _load_q(0, S), gl.where(t & 2 == 0, upper.row_sum, lower.row_sum)
            row_sum += ptx.shfl_xor(row_sum, 1)
            ending = Ending(kv_frame + 1, t, row_sum + ptx.shfl_xor(row_sum, 2))
            if t & 2 == 0:
                upper_q, upper = q, _new_row(upper.t + S.frames)
            else:
                lower_q, lower = q, _new_row(lower.t + S.frames)
            t = _next_half(t, S)
            ends = _last_kv_frame(t, length, S)
        empty, releases, wraps = barriers + 16 * slot + 8, lane == 0, slot == S.stages - 1
        slot, phase = gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)
    wgmma_ptx.fence()
    acc = wgmma_ptx.wait(0, _issue_pv(acc, probs, keys, False, S)[0])
    ptx.mbarrier_arrive_if(empty, releases)
    if ending.kv_frame == length + S.kt - 1:
        _store(acc, ending, own, work, params, ONLINE, S)
    ptx.cp_async_wait()
    ptx.sync_warp()
    return kv_count + length + S.kt - 1


@jit
def _scores_are_small(params, S: gl.constexpr):
    """Guess from 32 scores whether the softmax can do without a maximum. Every warp of a CTA takes the same ones."""
    lane, scores = ptx.thread_index() & 31, gl.to_tensor(0)
    sample = WorkTile(0, lane % params.H, 0, 0, gl.program_id(0) % params.Y, lane % params.X, 0)
    q = common.frame_address(params.q, sample, 0) + sample.y * params.q.stride_y + sample.x * params.q.stride_x
    k = common.frame_address(params.k, sample, 1) + sample.y * params.k.stride_y + sample.x * params.k.stride_x
    for i in gl.static_range(0, VECTOR, 4):
        words = (q + i).to(gl.pointer_type(gl.int32)), (k + i).to(gl.pointer_type(gl.int32))
        scores = ptx.fma_bf16x2(gl.load(words[0]), gl.load(words[1]), scores)
    score = (scores << 16).to(gl.float32, bitcast=True) + (scores >> 16 << 16).to(gl.float32, bitcast=True)
    return common.all_small(score * params.scale, S)


@jit
def _consumer(params, S: gl.constexpr):
    kv_count, first = gl.to_tensor(0).to(gl.uint32), gl.to_tensor(0)
    if ptx.vote_all(ptx.warp_index() >= 8):  # the first warpgroup has the first turn
        ptx.named_barrier_arrive(1, 256)
    if S.optimistic:
        first = gl.where(_scores_are_small(params, S), common.work_count(params), 0)
        for number in range(first):
            kv_count = _consume(common.work_at(number, params, S), kv_count, params, False, S)
    for rerun in range(1 + S.optimistic):
        for number in range(gl.where(rerun == 0, first, 0), common.work_count(params)):
            if rerun == 0 or common.needs_rerun(number, S):
                kv_count = _consume(common.work_at(number, params, S), kv_count, params, True, S)
        ptx.sync_cta()


@jit(do_not_specialize=common.VARYING)
def neighborhood_wgmma_kernel(
    q, k, v, out,
    q_b: gl.int64, q_t: gl.int64, q_y: gl.int64, q_x: gl.int64, q_h: gl.int64,
    k_b: gl.int64, k_t: gl.int64, k_y: gl.int64, k_x: gl.int64, k_h: gl.int64,
    v_b: gl.int64, v_t: gl.int64, v_y: gl.int64, v_x: gl.int64, v_h: gl.int64,
    o_b: gl.int64, o_t: gl.int64, o_y: gl.int64, o_x: gl.int64, o_h: gl.int64,
    T, Y, X, H, scale, one_shot_ctas, waves, last_wave, num_splits, split_frames, S: gl.constexpr,
):  # fmt: skip
    smem = common.allocate_shared(S.warps + 4, S)
    params = Params(
        Strided(q, q_b, q_t, q_y, q_x, q_h), Strided(k, k_b, k_t, k_y, k_x, k_h),
        Strided(v, v_b, v_t, v_y, v_x, v_h), Strided(out, o_b, o_t, o_y, o_x, o_h),
        T, Y, X, H, scale, plan.Schedule(one_shot_ctas, waves, last_wave, num_splits, split_frames),
    )  # fmt: skip
    common.init_flags_and_barriers(128 if _runs_ahead(S) else 4, S)
    ptx.sync_cta()
    if ptx.vote_all(ptx.thread_index() >= 32 * S.warps):
        ptx.setmaxnreg_dec(32)
        common.run_producer(_produce, params, S)
    else:
        ptx.setmaxnreg_inc(160)
        _consumer(params, S)
    smem._keep_alive()
