# mypy: allow-untyped-defs
"""The three warps that fill the stages, with `cp.async`. Unlike TMA it gathers rows and takes unaligned scales."""

from floorline.kernels.grouped_gemm_fp8_fp4.hopper import config
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.pipeline import (
    advance,
    empty_barrier,
    first_state,
    full_barrier,
    next_slot,
    read_work,
    release_work,
    source_rows,
    tile_row,
    weights_offset,
)
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import constexpr_function, gl, griddep_wait, jit

SCALE_STEPS, BOX_K = gl.constexpr(config.SCALE_STEPS), gl.constexpr(config.BOX_K)
WEIGHTS, SCALES, ACTIVATIONS = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
# A descriptor is passed as the map, and then a size and a stride for each axis.
ACTIVATIONS_MAP, WEIGHTS_MAP = gl.constexpr(0), gl.constexpr(5)
LEAD_STEPS = gl.constexpr(4)  # the next work is claimed this long before it is needed: any earlier unbalances the SMs


@constexpr_function
def _copy_text(size: int, prefetch: int) -> str:
    form = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global{f'.L2::{prefetch}B' if prefetch else ''}"
    return f"{{.reg .pred p; setp.lt.s32 p, $3, $4; @p {form} [$1], [$2], {size};}} // $0"


@jit
def copy_if_less(target, source, a, b, SIZE: gl.constexpr, PREFETCH: gl.constexpr):
    """Start a copy to shared memory if a < b. Given a predicate, LLVM would keep one for every copy of a step."""
    gl.inline_asm_elementwise(_copy_text(SIZE, PREFETCH), "=r,r,l,r,r", [target, source, a, b], gl.int32, False, 1)


@jit
def _first_weight_row(params, work, tile, S: gl.constexpr):
    return work.expert.to(gl.int64) * (params.n * S.segments) + tile * S.segment_rows


@jit
def _load_weights(params, work, tile, step, stage, S: gl.constexpr):
    lane = ptx.thread_index() & 31
    place, k_block = lane // S.k_blocks, step * S.k_blocks + lane % S.k_blocks
    own_row = tile_row(place, S)
    source = params.w + (_first_weight_row(params, work, tile, S) + own_row) * (S.k // 2) + 16 * k_block
    sources = (source, source + params.n.to(gl.int64) * (S.k // 2))  # by segment
    rows = gl.where(k_block < S.groups, params.n - tile * S.segment_rows - own_row, 0)
    PLACES: gl.constexpr = 32 // S.k_blocks  # of one instruction
    for i in gl.static_range(8 // PLACES):
        target = stage + weights_offset(place + i * PLACES, lane % S.k_blocks, S)
        for first in gl.static_range(0, S.columns, 8):
            row = tile_row(first + i * PLACES, S) % S.segment_rows
            source = sources[first // 8 % S.segments] + row * (S.k // 2)
            copy_if_less(target + first * S.depth // 2, source, row, rows, 16, S.prefetch)


@constexpr_function
def _tma_text(parameter: int, corner: str) -> str:
    """Gluon's TMA wants views of shared memory and one issuing thread. So name the kernel's parameter in the PTX."""
    load = f"cp.async.bulk.tensor.{corner.count(',') + 1}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    return (
        f"{{.reg .b64 map; mov.b64 map, grouped_stream_kernel_param_{parameter}; cvta.param.u64 map, map;"
        f"@$1 mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$3], $6; @$1 {load} [$2], [map, {{{corner}}}], [$3];}}"
        "// $0"
    )


@jit
def _load_box(TEXT: gl.constexpr, wanted, target, barrier, byte, row, BYTES: gl.constexpr):
    """Have a barrier expect a box, and start its load, in each lane that wants one."""
    gl.inline_asm_elementwise(TEXT, "=r,b,r,r,r,r,n", [wanted, target, barrier, byte, row, BYTES], gl.int32, False, 1)


@jit
def _load_weights_tma(params, work, tile, step, stage, barrier, S: gl.constexpr):
    """A lane loads 64 rows. `gemm._weights_map` has the axes."""
    TEXT: gl.constexpr = _tma_text(WEIGHTS_MAP, "$4, 0, 0, 0, $5" if S.gated else "$4, $5, 0")
    lane = ptx.thread_index() & 31
    row = tile * S.segment_rows + lane * (64 // S.segments)
    index = (work.expert * (params.n * S.segments) + row) // (64 // S.segments if S.gated else 4)
    wanted, target = (lane < S.columns // 64) & (row < params.n), stage + S.stage_weights + lane * 32 * S.depth
    _load_box(TEXT, wanted, target, barrier, step * (S.depth // 2), index, 32 * S.depth)


@jit
def _load_activations_tma(work, step, stage, barrier, S: gl.constexpr):
    """A lane loads one box. The last along the rows slides back to end with the tile."""
    lane = ptx.thread_index() & 31
    row, box = lane // (S.depth // BOX_K) * S.tma_rows, lane % (S.depth // BOX_K)
    wanted = (row < work.rows) & (step * S.depth + box * BOX_K < S.k)
    row = gl.maximum(gl.minimum(row, (work.rows + 7 & ~7) - S.tma_rows), 0)
    target, byte = stage + box * S.box_bytes + row * ptx.VECTOR, 2 * (step * S.depth + box * BOX_K)
    TEXT: gl.constexpr = _tma_text(ACTIVATIONS_MAP, "$4, $5")
    _load_box(TEXT, wanted, target, barrier, byte, work.first_row + row, S.tma_rows * ptx.VECTOR)


@jit
def _copy_scale_words(params, work, tile, step, slot, WORD: gl.constexpr, WORDS: gl.constexpr, S: gl.constexpr):
    """Copy WORDS aligned words of each row's scales, from the WORD-th that this step needs."""
    lane = ptx.thread_index() & 31
    own_row, word = lane // WORDS, WORD + lane % WORDS
    byte = step * S.k_blocks + 4 * word  # from the start of the row's first word
    wanted = byte < S.groups + (own_row * S.groups & 3)
    rows = gl.where(wanted, params.n - tile * S.segment_rows - own_row, 0)
    target = ptx.shared_base() + S.scales + (slot * S.columns + own_row) * S.scale_pitch + 4 * word
    source = params.w_scale + _first_weight_row(params, work, tile, S) * S.groups + ((own_row * S.groups & ~3) + byte)
    for first in range(0, ptx.opaque(S.segment_rows), 64):  # unrolled, it would spill
        for segment in gl.static_range(S.segments):
            slab = target + (segment * S.segment_rows + first) * S.scale_pitch
            scales = source + (segment * params.n + first).to(gl.int64) * S.groups
            for row in gl.static_range(0, 64, 32 // WORDS):
                copy_if_less(slab + row * S.scale_pitch, scales + row * S.groups, row, rows - first, 4, 0)


@jit
def _load_activations(params, work, count, step, stage, S: gl.constexpr):
    """Each eight lanes copy four rows of every 16."""
    lane = ptx.thread_index() & 31
    own_row, k = 4 * (lane >> 3), step * S.depth + 8 * (lane & 7)
    source, listed = (params.a + k).to(gl.int64), source_rows(count, S) + 4 * own_row
    for first in range(0, work.rows, 16):
        rows = ptx.ld_shared_v4(listed + 4 * first)
        for i in gl.static_range(4):
            target = stage + first * ptx.VECTOR + ptx.swizzle_128b(own_row + i, lane & 7)
            row = ptx.mad_wide(source, rows[i], 2 * S.k)
            for box in gl.static_range(S.depth // BOX_K):
                # A row of -1 is never above this, and no row is above the other.
                bound = -1 if S.k % S.depth == 0 else gl.where(k + box * BOX_K < S.k, -1, 2**31 - 1)
                copy_if_less(target + box * S.box_bytes, row + 2 * box * BOX_K, bound, rows[i], 16, 0)


@jit
def produce(params, OPERAND: gl.constexpr, S: gl.constexpr):
    """Load one operand of every step. Only the activations wait for the kernel before."""
    state, slot, count = first_state(1), 0, 0
    if OPERAND == ACTIVATIONS:
        griddep_wait()
    work = read_work(count, S)
    while work.rows > 0:
        steps_to_release = gl.maximum((work.end_tile - work.first_tile) * S.steps - LEAD_STEPS, 0)
        if OPERAND != WEIGHTS:
            release_work(S)
        for tile in range(work.first_tile, work.end_tile):
            for step in range(S.steps):
                if OPERAND == WEIGHTS:
                    if steps_to_release == 0:
                        release_work(S)
                    steps_to_release -= 1
                ptx.mbarrier_wait(empty_barrier(state, S), state.phase)
                stage = ptx.shared_base() + state.stage * S.stage_bytes
                if S.skip >> OPERAND & 2:
                    pass
                elif OPERAND == WEIGHTS and S.tma:
                    _load_weights_tma(params, work, tile, step, stage, full_barrier(state, S), S)
                elif OPERAND == WEIGHTS:
                    _load_weights(params, work, tile, step, stage, S)
                elif OPERAND == ACTIVATIONS and S.tma_rows > 0:
                    _load_activations_tma(work, step, stage, full_barrier(state, S), S)
                elif OPERAND == ACTIVATIONS:
                    _load_activations(params, work, count, step, stage, S)
                elif step % SCALE_STEPS == 0:
                    _copy_scale_words(params, work, tile, step, slot, 0, S.k_blocks, S)
                    if S.groups % 4:
                        _copy_scale_words(params, work, tile, step, slot, S.k_blocks, 1, S)
                    slot = next_slot(slot, S.scale_slots)
                ptx.cp_async_mbarrier_arrive(full_barrier(state, S))
                state = advance(state, S)
        count += 1
        work = read_work(count, S)
    ptx.cp_async_commit()
    ptx.cp_async_wait()
