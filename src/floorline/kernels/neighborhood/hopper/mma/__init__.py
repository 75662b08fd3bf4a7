# mypy: allow-untyped-defs
"""For windows up to three frames deep: each warp holds 4 x 4 queries of all the frames that see one frame of keys.

Eight queries visit 1.6 (7 x 7) or 1.9 (5 x 5) keys for each that they need, where the 64 of a `wgmma` would visit 4.2
and 5.8. So this kernel uses `mma.sync`, and every operand that it reads from shared memory serves all of a warp's
frames. At 3x7x7 a frame of keys takes a warp 240 of them at 6 cycles each, which hide little of its other 880
instructions. Memory's floor for that work is 2400 cycles. The barrier table is in common.py.

Both MMAs are transposed, K Q^T and V^T P^T, so that half a patch (2 x 4 queries) is their 8 columns and meets only the
keys that it sees. Lane 4 i + j holds queries 2 j and 2 j + 1, and of every 16 keys or channels the i-th and (i + 8)-th.

A warp's frames form a queue of Halves. It fills, then one frame is pushed and one popped for every frame of keys, and
then it drains. A stage holds two planes of 64 channels, and each warp's new queries, whose buffer the epilogue reuses.
At head size 64 the planes are K and V. At 128 a patch is one half, and K and V take a stage each. Only keys inside the
grid are copied, each once, and an offset table tells each lane where those of its key blocks lie.
"""

# Gluon's tuples change length, and cannot be annotated.
# mypy: disable-error-code="assignment,misc"

from floorline.kernels.neighborhood import plan
from floorline.kernels.neighborhood.hopper import common
from floorline.kernels.neighborhood.hopper.common import Params, Strided, key_position, opaque_yx
from floorline.kernels.neighborhood.hopper.mma import halves, online, optimistic
from floorline.kernels.parts import ptx
from floorline.kernels.parts.ptx import VECTOR, mad_wide, swizzle_128b
from floorline.kernels.runtime.gluon import gl, jit


@jit
def _copy_q(stage, work, t, params, S: gl.constexpr):
    """Copy a frame of queries. Each warp takes one row and plane of every patch."""
    thread = ptx.thread_index() & 127
    plane, row = (0, thread >> 5) if S.planes == 1 else (thread >> 6, thread >> 5 & 1)
    source = common.frame_address(params.q, work, t) + plane * VECTOR + (thread & 7) * 16
    for i in gl.static_range(S.warps):
        patch = halves.patch_of(i, work, S)
        y, x = patch.y + row, patch.x + (thread >> 3 & 3)
        target = halves.q_buffer(stage, i, S) + swizzle_128b(thread >> 3, thread)
        ptx.cp_async_16(target, 0, common.query_address(source, y, x, params), True)


@jit
def _copy_planes(stage, first, second, work, kv_frame, params, S: gl.constexpr):
    copy = common.partition_copy(work, first, second, S)
    top, rows = halves.halo_span(work.y, params.Y, S.rows, S.ky)
    left, columns = halves.halo_span(work.x, params.X, S.columns, S.kx)
    source = copy.source + key_position(work.t_start, kv_frame, params.T, S.kt) * copy.stride_t
    source = mad_wide(source, left + copy.column, copy.stride_x)
    for row in range(copy.row, rows, 2):
        line = mad_wide(source, top + row, copy.stride_y)
        target = stage + copy.offset + swizzle_128b(row * S.halo_columns + copy.column, ptx.thread_index())
        for i in gl.static_range(0, S.halo_columns, 4):
            vector = mad_wide(line, i, copy.stride_x) if i else line
            common.cp_async_vectors(target, i, vector, i + copy.column < columns)


@jit
def _produce(work, kv_count, params, S: gl.constexpr):
    for kv_frame in range(work.t_end - work.t_start + S.kt - 1):
        stage = common.producer_acquire(kv_count, S)
        if work.t_start + kv_frame < work.t_end:
            _copy_q(stage, opaque_yx(work), work.t_start + kv_frame, params, S)
        _copy_planes(stage, params.k, params.v if S.planes == 1 else params.k, opaque_yx(work), kv_frame, params, S)
        ptx.cp_async_mbarrier_arrive(common.full_barrier(kv_count, S))
        if S.planes == 2:
            stage = common.producer_acquire(kv_count + 1, S)
            _copy_planes(stage, params.v, params.v, opaque_yx(work), kv_frame, params, S)
            ptx.cp_async_mbarrier_arrive(common.full_barrier(kv_count + 1, S))
        kv_count += S.planes
    return kv_count


@jit
def _walk(advance: gl.constexpr, kv_count, warp, lane, work, params, S: gl.constexpr):
    """Take a patch along its work tile's frames."""
    queue, length = (), work.t_end - work.t_start
    for i in gl.static_range(S.kt - 1):
        queue = advance(queue, kv_count + i * S.planes, 0, warp, lane, work, params, True, False, S)
    for i in range(S.kt - 1, length):
        count, t = kv_count + i * S.planes, work.t_start + i - S.kt + 1
        queue = advance(queue, count, t, warp, lane, work, params, True, True, S)
    for i in gl.static_range(S.kt - 1):
        count, t = kv_count + (length + i) * S.planes, work.t_end + i - S.kt + 1
        queue = advance(queue, count, t, warp, lane, work, params, False, True, S)


@jit
def _walk_with_full_queue(kv_count, warp, lane, work, params, S: gl.constexpr):
    """Do an online `_walk` in a third of the code, with frames before and after the work tile's that are thrown away.

    It is for kernels that have the optimistic code too: what lies past the first 64 KiB is slow to fetch.
    """
    queue = ()
    for _ in gl.static_range((S.kt - 1) * S.patch_rows // 2):
        queue += (halves.new_half(ptx.zeros(8 * S.planes, gl.int32)),)
    for i in range(work.t_end - work.t_start + S.kt - 1):
        count, t = kv_count + i * S.planes, work.t_start + i - S.kt + 1
        queue = online.advance(queue, count, t, warp, lane, work, params, True, True, S)


@jit
def _consume(number, kv_count, params, ONLINE: gl.constexpr, S: gl.constexpr):
    """Return how many stages a work tile took: none, if it is not ONLINE and its scores look large."""
    work, warp, lane = common.work_at(number, params, S), ptx.warp_index(), ptx.thread_index() & 31
    patch, stages = halves.patch_of(warp, work, S), (work.t_end - work.t_start + S.kt - 1) * S.planes
    halves.write_offset_table(warp, work, patch, params, S)
    if ptx.vote_all((patch.y >= params.Y) | (patch.x >= params.X)):  # the patch is outside the grid
        for i in range(stages):
            common.consumer_wait(kv_count + i, S)
            common.consumer_release(kv_count + i, S)
    elif ONLINE and S.optimistic:
        _walk_with_full_queue(kv_count, warp, lane, work, params, S)
    elif ONLINE:
        _walk(online.advance, kv_count, warp, lane, work, params, S)
    elif optimistic.scores_are_small(kv_count, params.scale, S):
        _walk(optimistic.advance, kv_count, warp, lane, work, params, S)
    else:
        stages = 0
    return stages


@jit
def _producer(params, S: gl.constexpr):
    common.run_producer(_produce, params, S)


@jit
def _consumer(params, S: gl.constexpr):
    """Do without a maximum until a work tile's scores look large. Do the rest with one, and then the flagged tiles."""
    kv_count, first, stages = gl.to_tensor(0).to(gl.uint32), gl.to_tensor(0), gl.to_tensor(1)
    if S.optimistic:
        while (stages > 0) & (first < common.work_count(params)):
            stages = _consume(first, kv_count, params, False, S)
            kv_count += stages
            first += stages > 0
    for rerun in range(1 + S.optimistic):
        for number in range(gl.where(rerun == 0, first, 0), common.work_count(params)):
            if rerun == 0 or common.needs_rerun(number, S):
                kv_count += _consume(number, kv_count, params, True, S)
        ptx.sync_cta()


@jit(do_not_specialize=common.VARYING)
def neighborhood_mma_kernel(
    q, k, v, out,
    q_b: gl.int64, q_t: gl.int64, q_y: gl.int64, q_x: gl.int64, q_h: gl.int64,
    k_b: gl.int64, k_t: gl.int64, k_y: gl.int64, k_x: gl.int64, k_h: gl.int64,
    v_b: gl.int64, v_t: gl.int64, v_y: gl.int64, v_x: gl.int64, v_h: gl.int64,
    o_b: gl.int64, o_t: gl.int64, o_y: gl.int64, o_x: gl.int64, o_h: gl.int64,
    T, Y, X, H, scale, one_shot_ctas, waves, last_wave, num_splits, split_frames, S: gl.constexpr,
):  # fmt: skip
    smem = common.allocate_shared(S.warps, S)
    params = Params(
        Strided(q, q_b, q_t, q_y, q_x, q_h), Strided(k, k_b, k_t, k_y, k_x, k_h),
        Strided(v, v_b, v_t, v_y, v_x, v_h), Strided(out, o_b, o_t, o_y, o_x, o_h),
        T, Y, X, H, scale, plan.Schedule(one_shot_ctas, waves, last_wave, num_splits, split_frames),
    )  # fmt: skip
    common.init_flags_and_barriers(128, S)
    gl.warp_specialize([(_consumer, (params, S)), (_producer, (params, S))], [4], [24])
    smem._keep_alive()
