# mypy: allow-untyped-defs, disable-error-code="assignment,misc,var-annotated"
"""The three warps that fill the stages. TMA brings the weights, and tall tiles of sorted activations. `cp.async` brings
what it cannot: scales, whose rows are not aligned, and activations that are gathered or few."""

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
)
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import constexpr_function, gl, griddep_wait, jit

SCALE_STEPS, BOX_K = gl.constexpr(config.SCALE_STEPS), gl.constexpr(config.BOX_K)
BOX_ROWS, SLAB = gl.constexpr(config.BOX_ROWS), gl.constexpr(config.SLAB)
WEIGHTS, SCALES, ACTIVATIONS, LOADERS = (gl.constexpr(role) for role in range(4))
# Among the kernel's parameters, a descriptor is the map, and then a size and a stride for each axis.
ACTIVATIONS_MAP, WEIGHTS_MAP = gl.constexpr(0), gl.constexpr(5)
LEAD_STEPS = gl.constexpr(4)  # the next work is claimed this long before it is needed: any earlier unbalances the SMs


@jit
def copy_if_less(target, source, a, b, SIZE: gl.constexpr):
    """Start a copy to shared memory if a < b. Given a predicate, LLVM would keep one for every copy of a step."""
    COPY: gl.constexpr = "cp.async.cg.shared.global" if SIZE == 16 else "cp.async.ca.shared.global"
    TEXT: gl.constexpr = "{.reg .pred p; setp.lt.s32 p, $3, $4; @p " + COPY + " [$1], [$2], $5;} // $0"
    gl.inline_asm_elementwise(TEXT, "=r,r,l,r,r,n", [target, source, a, b, SIZE], gl.int32, False, 1)


@constexpr_function
def _tma_text(parameter: int, corner: str, prefetch: bool) -> str:
    """Gluon's TMA wants views of shared memory and one issuing thread. So the PTX names the kernel's parameter."""
    box, tensor = f"[map, {{{corner}}}]", f"tensor.{corner.count(',') + 1}d"
    load = (
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$3], $6;"
        f"@$1 cp.async.bulk.{tensor}.shared::cluster.global.mbarrier::complete_tx::bytes [$2], {box}, [$3];"
    )
    action = f"cp.async.bulk.prefetch.{tensor}.L2.global {box};" if prefetch else load
    address = f"mov.b64 map, grouped_stream_kernel_param_{parameter}; cvta.param.u64 map, map;"
    return f"{{.reg .b64 map; {address} @$1 {action}}} // $0"


@jit
def _tma(TEXT: gl.constexpr, wanted, target, barrier, byte, row, BYTES: gl.constexpr):
    """In each lane that wants a box, have the barrier expect it and start its load."""
    gl.inline_asm_elementwise(TEXT, "=r,b,r,r,r,r,n", [wanted, target, barrier, byte, row, BYTES], gl.int32, False, 1)


@jit
def _load_weights(params, work, tile, step, stage, barrier, S: gl.constexpr):
    """A lane loads one slab. `gemm._weights_map` has the axes."""
    CORNER: gl.constexpr = "$4, 0, 0, 0, $5" if S.gated else "$4, $5, 0"
    SLAB_BYTES: gl.constexpr = SLAB * S.depth // 2
    lane, byte = ptx.thread_index() & 31, step * (S.depth // 2)
    slab, ahead = lane % (S.columns // SLAB), lane // (S.columns // SLAB) * 128
    row = tile * S.segment_rows + slab * (SLAB // S.segments)
    index = (work.expert * (params.n * S.segments) + row) // (SLAB // S.segments if S.gated else 4)
    target, wanted = stage + S.stage_weights + slab * SLAB_BYTES, row < params.n
    _tma(_tma_text(WEIGHTS_MAP, CORNER, False), wanted & (ahead == 0), target, barrier, byte, index, SLAB_BYTES)
    if S.prefetch:
        wanted &= (byte % S.prefetch == 0) & (ahead > 0) & (ahead < S.prefetch) & (byte + ahead < S.k // 2)
        _tma(_tma_text(WEIGHTS_MAP, CORNER, True), wanted, 0, 0, byte + ahead, index, 0)


@jit
def _load_sorted_rows(work, step, stage, barrier, S: gl.constexpr):
    """A lane loads one box. The last along the rows slides back to end with the tile."""
    lane = ptx.thread_index() & 31
    row, box = lane // (S.depth // BOX_K) * BOX_ROWS, lane % (S.depth // BOX_K)
    wanted = (row < work.rows) & (step * S.depth + box * BOX_K < S.k)
    row = gl.maximum(gl.minimum(row, (work.rows + 7 & ~7) - BOX_ROWS), 0)
    target, byte = stage + box * S.box_bytes + row * ptx.VECTOR, 2 * (step * S.depth + box * BOX_K)
    TEXT: gl.constexpr = _tma_text(ACTIVATIONS_MAP, "$4, $5", False)
    _tma(TEXT, wanted, target, barrier, byte, work.first_row + row, BOX_ROWS * ptx.VECTOR)


@jit
def _gather_rows(params, work, count, step, stage, WARP: gl.constexpr, WARPS: gl.constexpr, S: gl.constexpr):
    """The warps take 16 rows in turn, and each eight lanes four of them. A copy holds its address's registers for about
    100 cycles, so the four rows' copies are interleaved."""
    lane = ptx.thread_index() & 31
    own_row, k = 4 * (lane >> 3), step * S.depth + 8 * (lane & 7)
    source, listed = (params.a + k).to(gl.int64), source_rows(count, S) + 4 * own_row
    for first in range(16 * WARP, work.rows, 16 * WARPS):
        rows, addresses = ptx.ld_shared_v4(listed + 4 * first), ()
        for i in gl.static_range(4):
            addresses += (ptx.mad_wide(source, rows[i], 2 * S.k),)
        for box in gl.static_range(S.depth // BOX_K):
            bound = -1 if S.k % S.depth == 0 else gl.where(k + box * BOX_K < S.k, -1, 2**31 - 1)  # above it, copy
            for i in gl.static_range(4):
                target = stage + first * ptx.VECTOR + ptx.swizzle_128b(own_row + i, lane & 7) + box * S.box_bytes
                copy_if_less(target, addresses[i] + 2 * box * BOX_K, bound, rows[i], 16)


@jit
def _copy_scale_words(params, work, tile, step, slot, WORD: gl.constexpr, WORDS: gl.constexpr, S: gl.constexpr):
    """Copy WORDS aligned words of each row's scales, from the WORD-th that this step needs."""
    lane = ptx.thread_index() & 31
    own_row, word = lane // WORDS, WORD + lane % WORDS
    byte = step * S.k_blocks + 4 * word  # from the start of the row's first word
    rows = gl.where(byte < S.groups + (own_row * S.groups & 3), params.n - tile * S.segment_rows - own_row, 0)
    target = ptx.shared_base() + S.scales + (slot * S.columns + own_row) * S.scale_pitch + 4 * word
    first_row = work.expert * (params.n * S.segments) + tile * S.segment_rows
    source = params.w_scale + first_row.to(gl.int64) * S.groups + ((own_row * S.groups & ~3) + byte)
    for first in range(0, ptx.opaque(S.segment_rows), SLAB):  # unrolled, it would spill
        for segment in gl.static_range(S.segments):
            slab = target + (segment * S.segment_rows + first) * S.scale_pitch
            scales = source + (segment * params.n + first).to(gl.int64) * S.groups
            for row in gl.static_range(0, SLAB, 32 // WORDS):
                copy_if_less(slab + row * S.scale_pitch, scales + row * S.groups, row, rows - first, 4)


@jit
def _fill(params, work, count, tile, step, state, slot, ROLE: gl.constexpr, S: gl.constexpr):
    """Start a warp's loads for one step, and return the slot for the next scales."""
    ptx.mbarrier_wait(empty_barrier(state, S), state.phase)
    stage = ptx.shared_base() + state.stage * S.stage_bytes
    if ROLE == WEIGHTS:
        _load_weights(params, work, tile, step, stage, full_barrier(state, S), S)
    elif ROLE == SCALES:
        if step % SCALE_STEPS == 0:
            _copy_scale_words(params, work, tile, step, slot, 0, S.k_blocks, S)
            if S.groups % 4:
                _copy_scale_words(params, work, tile, step, slot, S.k_blocks, 1, S)
            slot = next_slot(slot, S.stages)
    elif not S.gated:
        if S.gathers:
            _gather_rows(params, work, count, step, stage, 0, 1, S)
        else:
            _load_sorted_rows(work, step, stage, full_barrier(state, S), S)
    if S.gated:  # one warp alone falls behind the tensor cores
        _gather_rows(params, work, count, step, stage, (ROLE + 1) % LOADERS, LOADERS, S)
    ptx.cp_async_mbarrier_arrive(full_barrier(state, S))
    return slot


@jit
def produce(params, ROLE: gl.constexpr, S: gl.constexpr):
    """Load one operand of every step. Only the activations wait for the kernel before."""
    state, slot, count = first_state(1), 0, 0
    if ROLE == ACTIVATIONS or S.gated:
        griddep_wait()
    work = read_work(count, S)
    while work.rows > 0:
        steps_to_release = gl.maximum((work.end_tile - work.first_tile) * S.steps - LEAD_STEPS, 0)
        if ROLE != WEIGHTS:
            release_work(S)
        for tile in range(work.first_tile, work.end_tile):
            for step in range(S.steps):
                if ROLE == WEIGHTS:
                    if steps_to_release == 0:
                        release_work(S)
                    steps_to_release -= 1
                slot = _fill(params, work, count, tile, step, state, slot, ROLE, S)
                state = advance(state, S)
        count += 1
        work = read_work(count, S)
    ptx.cp_async_commit()
    ptx.cp_async_wait()
