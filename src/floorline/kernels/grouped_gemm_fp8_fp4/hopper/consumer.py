# mypy: allow-untyped-defs, disable-error-code="assignment,misc,var-annotated"
"""A warpgroup that dequantises 128 rows of weights in registers and multiplies them with a tile's activations.

The weights are wgmma's 64-row operand A, twice, so the tile's rows can be any multiple of 8. A thread has four rows of
weights, and of every eight rows of activations, two.
"""

from floorline.kernels.grouped_gemm_fp8_fp4.hopper import config, fp4
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.epilogue import load_biases, store_tile
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.pipeline import (
    advance,
    empty_barrier,
    first_state,
    full_barrier,
    next_slot,
    own_first_row,
    read_work,
    release_work,
    tile_row,
    weights_offset,
)
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.wgmma import pinned, wgmma_commit_and_wait, wgmma_fence, wgmma_k32
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit

SCALE_STEPS = gl.constexpr(config.SCALE_STEPS)
MMA_HEIGHT = gl.constexpr(16)  # up to here `mma.sync` is the faster
ROOMY_HEIGHT = gl.constexpr(96)  # up to here, there are registers for both halves of two k-blocks


@jit
def _load_factors(scales, first_row, S: gl.constexpr):
    """Return the factors of four k-blocks: two words for each of a thread's rows."""
    factors = ()
    for m in gl.static_range(4):
        address = scales + tile_row(0, 0, m, S) * S.scale_pitch
        word = ptx.ld_shared_b32(address)
        if S.groups % 4:
            skipped = (first_row * S.groups + (tile_row(0, 0, m, S) * S.groups & 3)) * 8
            word = ptx.funnel_shift_right(word, ptx.ld_shared_b32(address + 4), skipped)
        factors += (fp4.to_factors(ptx.prmt(word, 0, 0x4140)), fp4.to_factors(ptx.prmt(word, 0, 0x4342)))
    return factors


@jit
def _dequantize_rows(words, factors, FIRST: gl.constexpr, K: gl.constexpr):
    """Return operand A for two of a thread's rows, at the K-th k-block that `factors` covers."""
    upper = fp4.dequantize(words[FIRST], factors[2 * FIRST + K // 2], K % 2)
    return upper, fp4.dequantize(words[FIRST + 1], factors[2 * FIRST + 2 + K // 2], K % 2)


@jit
def _mma_k32(acc0, acc1, words, factors, activations, K: gl.constexpr):
    """Add 32 of K with `mma.sync`. A `wgmma` of under 64 columns takes as long as one of 64, and holds up its warp."""
    a, sums0, sums1 = _dequantize_rows(words, factors, 0, K) + _dequantize_rows(words, factors, 2, K), (), ()
    for j in gl.static_range(0, len(acc0), 4):
        b = ptx.ldmatrix_x4(activations, 2 * j * ptx.VECTOR, False)
        sums0 += fp4.mma_k32(acc0[j : j + 4], a[0], a[1], b)
        sums1 += fp4.mma_k32(acc1[j : j + 4], a[2], a[3], b)
    return sums0, sums1


@jit
def _step(acc0, acc1, state, scales, own, K_BLOCKS: gl.constexpr, S: gl.constexpr):
    """Multiply one stage. Weights are dequantised while those before them are multiplied, but ptxas would serialise
    every wgmma if one were in flight from one turn of a loop to the next."""
    first_row, own_weights, own_activations = own
    ptx.mbarrier_wait(full_barrier(state, S), state.phase)
    if 2 * len(acc0) > MMA_HEIGHT and S.gathers:
        ptx.fence_proxy_async()
    stage = ptx.shared_base() + state.stage * S.stage_bytes
    following = ptx.ldmatrix_x4(stage + own_weights, 0, False)
    for k in gl.static_range(K_BLOCKS):
        if k % 4 == 0:
            factors = _load_factors(scales + k, first_row, S)
        words = following
        if k + 1 < K_BLOCKS:
            following = ptx.ldmatrix_x4(stage + own_weights ^ 16 * (k + 1), 0, False)
        if 2 * len(acc0) <= MMA_HEIGHT:
            activations = (stage + own_activations ^ k % 2 * 64) + k // 2 * S.box_bytes
            acc0, acc1 = _mma_k32(acc0, acc1, words, factors, activations, k % 4)
        else:  # not a function, since each that returns the accumulators adds a tenth to the time to compile
            descriptor = (stage >> 4) + (k // 2 * S.box_bytes + k % 2 * 64) // 16
            a0 = _dequantize_rows(words, factors, 0, k % 4)
            if 2 * len(acc0) > ROOMY_HEIGHT:
                wgmma_fence()
                acc0 = wgmma_k32(acc0, a0[0], a0[1], descriptor)
                wgmma_commit_and_wait(1)
            a1 = _dequantize_rows(words, factors, 2, k % 4)
            wgmma_fence()
            if 2 * len(acc0) <= ROOMY_HEIGHT:
                acc0 = wgmma_k32(acc0, a0[0], a0[1], descriptor)
            acc1 = wgmma_k32(acc1, a1[0], a1[1], descriptor)
            wgmma_commit_and_wait(0 if k + 1 == K_BLOCKS else 1)
    if 2 * len(acc0) <= MMA_HEIGHT:  # or the arrival overtakes the last `ldmatrix`, and then so can TMA
        ptx.fence_proxy_async()
    ptx.mbarrier_arrive(empty_barrier(state, S))
    return acc0, acc1


@jit
def _zeros(COUNT: gl.constexpr):
    return (gl.to_tensor(0.0),) * COUNT


@jit
def _mainloop(state, slot, HEIGHT: gl.constexpr, S: gl.constexpr):
    """Return a tile's two accumulators, filled out to the tallest height so that all heights share an epilogue."""
    first_row = own_first_row(S)
    thread = ptx.thread_index()
    matrix, row = thread >> 3 & 3, thread & 7  # whose address this lane gives to `ldmatrix`
    own = (first_row, weights_offset(thread >> 5, row, matrix, S), ptx.swizzle_128b(row, matrix))
    own_scales = ptx.shared_base() + S.scales + first_row * S.scale_pitch
    WHOLE_STEPS: gl.constexpr = S.groups // S.k_blocks
    SLOT_BYTES: gl.constexpr = S.columns * S.scale_pitch
    acc0, acc1 = pinned(_zeros(HEIGHT // 2)), pinned(_zeros(HEIGHT // 2))
    for step in range(ptx.opaque(WHOLE_STEPS) if WHOLE_STEPS > 1 else WHOLE_STEPS):  # not unrolled
        scales = own_scales + slot * SLOT_BYTES + (step & SCALE_STEPS - 1) * S.k_blocks
        acc0, acc1 = _step(acc0, acc1, state, scales, own, S.k_blocks, S)
        state = advance(state, S)
        slot = gl.where((step + 1 & SCALE_STEPS - 1) == 0, next_slot(slot, S.stages), slot)
    if S.steps > WHOLE_STEPS:
        scales = own_scales + slot * SLOT_BYTES + WHOLE_STEPS % SCALE_STEPS * S.k_blocks
        acc0, acc1 = _step(acc0, acc1, state, scales, own, S.groups % S.k_blocks, S)
        state = advance(state, S)
    rest = _zeros((S.rows - HEIGHT) // 2)
    return pinned(acc0) + rest, pinned(acc1) + rest, state


@jit
def _pass_over(state, S: gl.constexpr):
    """Release a tile's stages unread."""
    for _ in range(ptx.opaque(S.steps)):  # not unrolled
        ptx.mbarrier_wait(full_barrier(state, S), state.phase)
        ptx.mbarrier_arrive(empty_barrier(state, S))
        state = advance(state, S)
    return state


@constexpr_function
def _next_lower(heights: int, height: int) -> int:
    """Return the tallest of `heights` below this one, or 0."""
    return 8 * max((heights % (1 << height // 8)).bit_length() - 1, 0)


@jit
def consume(params, S: gl.constexpr):
    state, slot, count = first_state(0), 0, 0
    work = read_work(count, S)
    while work.rows > 0:
        release_work(S)
        for tile in range(work.first_tile, work.end_tile):
            # In a ragged tile a warpgroup may have no columns, and leave the tensor cores to the other.
            first_row = tile * S.segment_rows + (ptx.warp_index() >> 2) * (128 // S.segments)
            if S.consumer_warps == 4 or first_row < params.n:
                biases = load_biases(params, work.expert, tile, S)
                acc0, acc1 = _zeros(S.rows // 2), _zeros(S.rows // 2)
                for height in gl.static_range(8, S.rows + 1, 8):  # the lowest that holds the rows
                    if S.heights >> height // 8 & 1:  # noqa: SIM102
                        if (work.rows > _next_lower(S.heights, height)) & (work.rows <= height):
                            acc0, acc1, state = _mainloop(state, slot, height, S)
                store_tile(params, acc0, acc1, biases, work, tile, S)
            else:
                state = _pass_over(state, S)
            slot = (slot + (S.steps + SCALE_STEPS - 1) // SCALE_STEPS) % S.stages
        count += 1
        work = read_work(count, S)
