"""A persistent, warp-specialised kernel that unpacks the weights in registers, as the 64-row operand of wgmma."""

import dataclasses
from typing import Any

import triton

from floorline.kernels.grouped_gemm_fp8_fp4 import plan as planner
from floorline.kernels.grouped_gemm_fp8_fp4.plan import Plan, Problem
from floorline.kernels.grouped_gemm_fp8_fp4.schedule import count_tiles, find_tile
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.gluon import (
    async_arrive,
    async_load,
    barrier,
    blocks,
    gl,
    jit,
    mbarrier,
    mma_v2,
    reinterpret,
    release_next_kernel,
    tma_load,
    wait_for_previous_kernel,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from floorline.kernels.runtime.launch import Launch

PIECE = gl.constexpr(planner.PIECE)
CHUNK = gl.constexpr(64)  # of K in one batch of products: 128 bytes of bf16, the width of the swizzle
PRODUCER_WARPS = gl.constexpr(1)
BOOST = gl.constexpr(64)
WIDEN_ROWS = 4

_UNPACK = gl.constexpr(
    "{.reg .b32 a, b, x, y, t;"
    "shr.u32 a, $8, 6; lop3.b32 y, $8, a, 0x88008800, 0xE4;"
    "shl.b32 a, $8, 8; shl.b32 b, $8, 2; lop3.b32 x, a, b, 0x88008800, 0xE4;"
    + "".join(
        f"shl.b32 t, {source}, {shift}; and.b32 t, t, 0x81C081C0; mul.rn.bf16x2 t, t, $9;"
        f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, t;"
        for pair, (source, shift) in enumerate((("x", 4), ("x", 0), ("y", 4), ("y", 0)))
    )
    + "}"
)

_CHEAP = gl.constexpr("{.reg .b32 t;" + "".join(f"and.b32 t, $8, {0x9F40_9F40 + (p << 7)}; mov.b32 {{${2*p}, ${2*p+1}}}, t;" for p in range(4)) + "}")


@triton.constexpr_function
def _word_layout(columns: int, warps: int) -> Any:
    """Of [columns, 16] words. A thread has one scale group of each of its columns, which are neighbours."""
    own = columns // (8 * warps)
    registers = [[0, 1], [0, 2], *([1 << i, 0] for i in range(own.bit_length() - 1))]
    lanes = [[0, 4], [0, 8], [own, 0], [2 * own, 0], [4 * own, 0]]
    across = [[8 * own << i, 0] for i in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, across, [], [columns, 16])


@triton.constexpr_function
def _leading(width: int) -> int:
    return 1 << (width.bit_length() - 1)


@triton.constexpr_function
def _log2(n: int) -> int:
    return n.bit_length() - 1


@triton.constexpr_function
def _narrower(widths: int, i: int) -> int:
    return 8 * max(0, (widths % (1 << i)).bit_length() - 1)


@jit
def _next(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@jit(do_not_specialize=["M"])
def widen_kernel(a, a_scale, workspace, M, a_stride, scale_stride, K, GROUP: gl.constexpr, ROWS: gl.constexpr, FAKE: gl.constexpr):
    release_next_kernel()
    if gl.program_id(0) == 0:
        _stamp((workspace + (M + 2 * PIECE).to(gl.int64) * K * 2).to(gl.pointer_type(gl.int32)), 6, FAKE)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [2, 16], [gl.num_warps(), 1], [1, 0])
    spans = K // 256
    row = (gl.program_id(0) // spans * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]).to(gl.int64)
    first, k = gl.program_id(0) % spans * 256, gl.arange(0, 256, gl.SliceLayout(0, LAYOUT))[None, :]
    codes = gl.load(a + row * a_stride + first + k, row < M)
    exponent = gl.load(a_scale + row * scale_stride + (first + k) // GROUP, row < M).to(gl.int32) + BOOST
    factors = gl.where(exponent < 255, exponent << 23, 0x7FC00000).to(gl.float32, bitcast=True)
    values = (codes.to(gl.float32) * factors).to(gl.bfloat16)
    # k = (half, lane, chunk and word, element, pair) becomes (half, chunk and word, pair, lane, element).
    values = values.reshape(ROWS, 2, 4, 4, 2, 4).permute(0, 1, 3, 5, 2, 4).reshape(ROWS, 256)
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [gl.num_warps(), 1], [1, 0])
    row = (gl.program_id(0) // spans * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, STORED))[:, None]).to(gl.int64)
    wide = workspace.to(gl.pointer_type(gl.bfloat16))
    k = gl.arange(0, 256, gl.SliceLayout(0, STORED))[None, :]
    gl.store(wide + row * K + first + k, gl.convert_layout(values, STORED), row < M)
    if gl.program_id(0) == 0:
        gl.store((wide + (M + 2 * PIECE).to(gl.int64) * K).to(gl.pointer_type(gl.int32)), 0)
        _stamp((wide + (M + 2 * PIECE).to(gl.int64) * K).to(gl.pointer_type(gl.int32)), 5, FAKE)


@jit
def _stamp(counter, i, FAKE: gl.constexpr):
    if FAKE & 2:
        gl.inline_asm_elementwise("{.reg .b32 t; mov.u32 t, %globaltimer_lo; st.global.u32 [$1], t;} // $0", "=r,l", [(counter + 256 + gl.program_id(0) * 128 + i).to(gl.int64)], gl.int32, False, 1)


@jit
def _meet(INSTRUCTION: gl.constexpr, stage, THREADS: gl.constexpr):
    gl.inline_asm_elementwise(INSTRUCTION, "=r,r,r", [gl.to_tensor(8 + stage), gl.to_tensor(THREADS)], gl.int32, False, 1)


@jit
def _await_free(free, stage, phase, THREADS: gl.constexpr):
    if THREADS:
        _meet("bar.sync $1, $2; // $0", stage, THREADS)
    else:
        mbarrier.wait(free.index(stage), phase)


@jit
def _prefetch(address, size):
    gl.inline_asm_elementwise(
        "{.reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; and.b32 t, t, 127; setp.eq.u32 p, t, 0;"
        "@p cp.async.bulk.prefetch.L2.global [$1], $2;} // $0",
        "=r,l,r", [address.to(gl.int64), size], gl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@jit
def _produce(W, A, A4, w_scale, offsets, counter, ring, M, experts, N, K, EXPERTS: gl.constexpr, ROWS: gl.constexpr, PREFETCH: gl.constexpr, FAKE: gl.constexpr, THREADS: gl.constexpr):
    w_tiles, scales, a_tiles, notes, full, free = ring
    STAGES: gl.constexpr = w_tiles.shape[0]
    COLUMNS: gl.constexpr = w_tiles.shape[1]
    DEPTH: gl.constexpr = 2 * w_tiles.shape[2]
    WORDS: gl.constexpr = DEPTH // 128
    PIECES: gl.constexpr = (ROWS + PIECE - 1) // PIECE
    FLAT: gl.constexpr = gl.BlockedLayout([1], [32], [PRODUCER_WARPS], [0])
    COPY: gl.constexpr = gl.BlockedLayout([1, 4 * WORDS], [32, 1], [PRODUCER_WARPS, 1], [1, 0])
    _stamp(counter, 1, FAKE)
    every = gl.arange(0, EXPERTS, gl.BlockedLayout([EXPERTS // 32], [32], [PRODUCER_WARPS], [0]))
    counted, field = count_tiles(offsets, every, experts, M, ROWS), gl.arange(0, 4, FLAT)
    kept = gl.allocate_shared_memory(gl.int32, [EXPERTS], gl.SwizzledSharedLayout(1, 1, 1, [0]), counted)
    scale_stride = K // DEPTH * (4 * WORDS)
    own = gl.arange(0, COLUMNS, gl.SliceLayout(1, COPY))[:, None]
    byte = gl.arange(0, 4 * WORDS, gl.SliceLayout(0, COPY))[None, :]
    column_tiles, tile, stage, phase = gl.cdiv(N, COLUMNS), gl.program_id(0), 0, 1
    expert, row, rows = find_tile(tile // column_tiles, counted, offsets, experts, M, ROWS)
    _stamp(counter, 2, FAKE)
    while rows > 0:
        column = gl.minimum(tile % column_tiles * COLUMNS, N - COLUMNS)
        w_row = expert * N + column
        its_scales = w_scale + w_row.to(gl.int64) * scale_stride
        if FAKE & 4:
            its_scales = w_scale + (w_row % 4096).to(gl.int64) * scale_stride
        if PREFETCH:
            _prefetch(its_scales, COLUMNS * scale_stride)
        for step in range(K // DEPTH):
            _await_free(free, stage, phase, THREADS)
            arrived = full.index(stage)
            if step == 0:
                notes.index(stage).store(gl.where(field == 0, rows, gl.where(field == 1, row, column)))
            pieces = _opaque(gl.cdiv(rows, PIECE) if not FAKE & 8 else gl.minimum(rows, 1))
            fours = (pieces + 1) // 4 if PIECES >= 4 else 0
            pieces = gl.maximum(pieces, 4 * fours)
            for n in gl.static_range(1, PIECES + 1):
                mbarrier.expect(arrived, (COLUMNS + 4 * n * PIECE) * DEPTH // 2, pred=pieces == n)
            if FAKE & 1:
                tma_load(W, [w_row * (K // DEPTH) + step * COLUMNS, 0], arrived, w_tiles.index(stage))
            else:
                tma_load(W, [w_row, step * (DEPTH // 2)], arrived, w_tiles.index(stage))
            stride = _opaque(K // DEPTH) * (4 * WORDS)
            async_load(scales.index(stage), its_scales + step * (4 * WORDS) + (own % 32 * stride + byte) + (own & ~31) * stride)
            async_arrive(arrived, False)
            _stamp(counter, 10 + 3 * step, FAKE)
            wait_for_previous_kernel()
            _stamp(counter, 11 + 3 * step, FAKE)
            if PIECES >= 4:
                tall = reinterpret(a_tiles, gl.uint8, [a_tiles.shape[0] // 4, 4 * PIECE, 2 * CHUNK], a_tiles.layout)
                for four in range(fours):
                    for chunk in gl.static_range(DEPTH // CHUNK):
                        spot = (stage * (DEPTH // CHUNK) + chunk) * (_leading(PIECES) // 4) + four
                        tma_load(A4, [row + four * 4 * PIECE, 2 * (step * DEPTH + chunk * CHUNK)], arrived, tall.index(spot))
            for piece in range(4 * fours, pieces):
                for chunk in gl.static_range(DEPTH // CHUNK):
                    place = _place(stage * (DEPTH // CHUNK) + chunk, piece, STAGES * DEPTH // CHUNK, PIECES)
                    tma_load(A, [row + piece * PIECE, 2 * (step * DEPTH + chunk * CHUNK)], arrived, a_tiles.index(place))
            _stamp(counter, 12 + 3 * step, FAKE)
            stage, phase = _next(stage, phase, STAGES)
        tile = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
        expert, row, rows = find_tile(tile // column_tiles, kept.load(every.type.layout), offsets, experts, M, ROWS)
    _await_free(free, stage, phase, THREADS)
    notes.index(stage).store(0 * field)
    barrier()
    mbarrier.arrive(full.index(stage))
    async_arrive(full.index(stage), False)
    for _ in range(STAGES - 1):
        stage, phase = _next(stage, phase, STAGES)
        _await_free(free, stage, phase, THREADS)


@jit
def _unpacked(words, factors, LAYOUT: gl.constexpr, ASM: gl.constexpr):
    """[columns, lane, word] to the left operand [columns, CHUNK]."""
    COLUMNS: gl.constexpr = words.shape[0]
    WARPS: gl.constexpr = gl.num_warps()
    v0, v4, v1, v5, v2, v6, v3, v7 = gl.inline_asm_elementwise(
        ASM, "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, factors], (gl.bfloat16,) * 8, True, 1
    )
    values = gl.join(gl.join(gl.join(v0, v2), gl.join(v1, v3)), gl.join(gl.join(v4, v6), gl.join(v5, v7)))
    values = values.reshape(8 * WARPS, COLUMNS // (16 * WARPS), 2, 4, 4, 2).permute(1, 0, 2, 4, 3, 5)
    values = values.reshape(COLUMNS // 16, 8, 2, 32).permute(0, 2, 1, 3).reshape(COLUMNS, 32)
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)


@jit
def _chunks(words):
    even, odd = words.reshape(words.shape[0], 4, 2, 2).split()
    return even.split()[0], odd.split()[0], even.split()[1], odd.split()[1]


@jit
def _place(slot, piece, SLOTS: gl.constexpr, PIECES: gl.constexpr):
    """Where a piece lies. An operand of 2^n pieces must start at a multiple of 2^n, so a slot's pieces past its
    largest power of two lie apart, behind all the others."""
    FIRST: gl.constexpr = _leading(PIECES)
    return gl.where(piece < FIRST, slot * FIRST + piece, (SLOTS - 1) * FIRST + slot * (PIECES - FIRST) + piece)


@jit
def _activations(a_tiles, place, ROWS: gl.constexpr, HALF: gl.constexpr):
    tiles = reinterpret(a_tiles, gl.bfloat16, [a_tiles.shape[0] * PIECE // ROWS, ROWS, CHUNK], gl.NVMMASharedLayout(128, 16))
    return tiles.index(place >> _log2(ROWS // PIECE) if ROWS >= PIECE else 2 * place).slice(32 * HALF, 32, 1).permute((1, 0))


@jit
def _store(out, out_stride, total, rows):
    COLUMNS: gl.constexpr = total.shape[0]
    ROWS: gl.constexpr = total.shape[1]
    WARPS: gl.constexpr = gl.num_warps()
    values = total.to(gl.bfloat16).reshape(COLUMNS // (16 * WARPS), WARPS, 2, 8, ROWS)
    values = values.permute(4, 1, 3, 0, 2).reshape(ROWS, COLUMNS)
    LAYOUT: gl.constexpr = _result_layout(ROWS, COLUMNS, WARPS)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    # Split into the lane's part and constants, or LLVM keeps every row's offset in a register across the main loop.
    own, shared = row & 6, row & ~6
    out_stride = _opaque(out_stride) // 8 * 8
    targets = out + (own * out_stride + column) + shared.to(gl.int64) * out_stride
    gl.store(targets, gl.convert_layout(values, LAYOUT, assert_trivial=True), shared < rows - own)


@triton.constexpr_function
def _result_layout(rows: int, columns: int, warps: int) -> Any:
    own = columns // (8 * warps)
    registers = [[0, 1 << i] for i in range(own.bit_length() - 1)]
    registers += [[1, 0], *([8 << i, 0] for i in range(rows.bit_length() - 4))]
    lanes = [[2, 0], [4, 0], [0, own], [0, 2 * own], [0, 4 * own]]
    across = [[0, 8 * own << i] for i in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, across, [], [rows, columns])


@jit
def _multiply(out, out_stride, ring, stage, phase, rows, K, WIDTH: gl.constexpr, OVERLAP: gl.constexpr, SYNC: gl.constexpr, counter, FAKE: gl.constexpr):
    w_tiles, scales, a_tiles, _, full, free = ring
    STAGES: gl.constexpr = w_tiles.shape[0]
    COLUMNS: gl.constexpr = w_tiles.shape[1]
    DEPTH: gl.constexpr = 2 * w_tiles.shape[2]
    PIECES: gl.constexpr = a_tiles.shape[0] // STAGES // (DEPTH // CHUNK)
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = _leading(WIDTH)
    MORE: gl.constexpr = WIDTH - ROWS
    WORDS: gl.constexpr = _word_layout(COLUMNS, WARPS)
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8]) if SYNC else gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, ROWS, 16])
    total = gl.zeros((COLUMNS, ROWS), gl.float32, PRODUCT)
    if MORE:
        OTHER: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, MORE, 16])
        more = gl.zeros((COLUMNS, MORE), gl.float32, OTHER)
    all_words = reinterpret(w_tiles, gl.int32, [STAGES, COLUMNS, DEPTH // 8], gl.NVMMASharedLayout(DEPTH // 2, 32))
    all_scales = reinterpret(scales, gl.uint8, [STAGES, COLUMNS, DEPTH // 32], scales.layout)
    for _step in range(K // DEPTH):
        if OVERLAP < 5:
            mbarrier.wait(full.index(stage), phase)
        _stamp(counter, 80 + _step, FAKE)
        for half in gl.static_range(DEPTH // 128):
            chunks = _chunks(all_words.index(stage).slice(16 * half, 16, 1).load(WORDS))
            exponents = all_scales.index(stage).slice(4 * half, 4, 1).load(chunks[0].type.layout)
            factors = gl.minimum((exponents.to(gl.uint32) + (126 - BOOST)) * 0x00800080, 0x7FC07FC0)
            for chunk in gl.static_range(4):
                slot = stage * (DEPTH // CHUNK) + 2 * half + chunk // 2
                weights = _unpacked(chunks[chunk], factors, gl.DotOperandLayout(0, PRODUCT, 2), _CHEAP if FAKE & 16 else _UNPACK)
                right = _activations(a_tiles, _place(slot, 0, STAGES * DEPTH // CHUNK, PIECES), ROWS, chunk % 2)
                if SYNC:
                    total = mma_v2(weights, right.load(gl.DotOperandLayout(1, PRODUCT, 2)), total)
                else:
                    total = warpgroup_mma(weights, right, total, is_async=True)
                if 4 * half + chunk == DEPTH // 32 - (1 if OVERLAP == 7 else 2) and OVERLAP >= 5:
                    coming, its_phase = _next(stage, phase, STAGES)
                    mbarrier.wait(full.index(coming), its_phase)
                if MORE:
                    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, OTHER, 2), assert_trivial=True)
                    more = warpgroup_mma(weights, _activations(a_tiles, _place(slot, ROWS // PIECE, STAGES * DEPTH // CHUNK, PIECES), MORE, chunk % 2), more, is_async=True)
                    total, more = warpgroup_mma_wait(2 * (OVERLAP % 4 > 0) * (OVERLAP == 2 or 4 * half + chunk + 1 < DEPTH // 32), deps=[total, more])
                elif not SYNC:
                    total = warpgroup_mma_wait(1 * (OVERLAP % 4 > 0) * (OVERLAP == 2 or 4 * half + chunk + 1 < DEPTH // 32), deps=[total])
                if OVERLAP == 2 and half + chunk == 0:
                    mbarrier.arrive(free.index(gl.where(stage == 0, STAGES - 1, stage - 1)), pred=_step > 0)
        if OVERLAP > 2:
            _meet("bar.arrive $1, $2; // $0", stage, 32 * WARPS + 32)
        if OVERLAP < 2:
            mbarrier.arrive(free.index(stage))
        stage, phase = _next(stage, phase, STAGES)
    if OVERLAP == 2:
        if MORE:
            total, more = warpgroup_mma_wait(0, deps=[total, more])
        else:
            total = warpgroup_mma_wait(0, deps=[total])
        mbarrier.arrive(free.index(gl.where(stage == 0, STAGES - 1, stage - 1)))
    _stamp(counter, 3, FAKE)
    _store(out, out_stride, total, rows)
    _stamp(counter, 4, FAKE)
    if MORE:
        _store(out + ROWS * out_stride, out_stride, more, rows - ROWS)
    return stage, phase


@jit
def _opaque(value):
    return gl.inline_asm_elementwise("redux.sync.max.s32 $0, $1, -1;", "=r,r", [value], gl.int32, False, 1)


@jit
def _field(note, wanted):
    """The reduction tells ptxas that all lanes agree, which keeps wgmma's descriptors in uniform registers."""
    value = gl.sum(gl.where(wanted, note, 0), 0)
    return gl.inline_asm_elementwise("redux.sync.max.s32 $0, $1, -1;", "=r,r", [value], gl.int32, False, 1)


@jit
def _read_note(ring, stage, phase):
    _, _, _, notes, full, _ = ring
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    mbarrier.wait(full.index(stage), phase)
    note, field = notes.index(stage).load(LAYOUT), gl.arange(0, 4, LAYOUT)
    return _field(note, field == 0), _field(note, field == 1), _field(note, field == 2)


@jit
def _consume(out, out_stride, ring, K, WIDTHS: gl.constexpr, OVERLAP: gl.constexpr, SYNC: gl.constexpr, counter, FAKE: gl.constexpr):
    stage, phase = 0, 0
    if OVERLAP > 2:
        for empty in range(ring[0].shape[0]):
            _meet("bar.arrive $1, $2; // $0", empty, 32 * gl.num_warps() + 32)
    rows, row, column = _read_note(ring, stage, phase)
    while rows > 0:
        corner = gl.multiple_of(out + (row.to(gl.int64) * out_stride + column), 16)
        for i in gl.static_range(1, 32):
            if WIDTHS >> i & 1:
                if rows > _narrower(WIDTHS, i) and rows <= 8 * i:
                    stage, phase = _multiply(corner, out_stride, ring, stage, phase, rows, K, 8 * i, OVERLAP, 8 * i <= SYNC, counter, FAKE)
        rows, row, column = _read_note(ring, stage, phase)


@jit(do_not_specialize=["M", "experts"])
def grouped_stream_kernel(
    W, A, A4, w_scale, offsets, out, workspace, M, experts, N, K, out_stride,
    EXPERTS: gl.constexpr, ROWS: gl.constexpr, STAGES: gl.constexpr, WIDTHS: gl.constexpr,
    OVERLAP: gl.constexpr, REGISTERS: gl.constexpr, PREFETCH: gl.constexpr, FAKE: gl.constexpr, SYNC: gl.constexpr,
):  # fmt: skip
    COLUMNS: gl.constexpr = W.block_type.shape[0]
    DEPTH: gl.constexpr = 2 * W.block_type.shape[1]
    w_tiles = gl.allocate_shared_memory(gl.uint8, [STAGES, COLUMNS, DEPTH // 2], W.layout)
    a_tiles = gl.allocate_shared_memory(gl.uint8, [STAGES * DEPTH // CHUNK * ROWS // PIECE, PIECE, 2 * CHUNK], A.layout)
    scales = gl.allocate_shared_memory(gl.uint8, [STAGES, COLUMNS, DEPTH // 32], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    notes = gl.allocate_shared_memory(gl.int32, [STAGES, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1 + 32 * PRODUCER_WARPS)
        mbarrier.init(free.index(i), count=1)
    ring = (w_tiles, scales, a_tiles, notes, full, free)
    THREADS: gl.constexpr = 32 * (gl.num_warps() + 1) if OVERLAP > 2 else 0
    counter = (workspace + (M + 2 * PIECE).to(gl.int64) * K * 2).to(gl.pointer_type(gl.int32))
    _stamp(counter, 0, FAKE)
    gl.warp_specialize(
        [
            (_consume, (out, out_stride, ring, K, WIDTHS, OVERLAP, SYNC, counter, FAKE)),
            (_produce, (W, A, A4, w_scale, offsets, counter, ring, M, experts, N, K, EXPERTS, ROWS, PREFETCH, FAKE, THREADS)),
        ],
        [PRODUCER_WARPS],
        [REGISTERS],
    )


def launches(problem: Problem, plan: Plan, t: Any) -> list[Launch]:
    m, experts, n, k = problem.length, problem.experts, problem.n, problem.k
    widening = (t.a, t.a_scale, t.workspace, m, t.a.strides[0], t.a_scale.strides[0], k, problem.group, 8, plan.fake & 2)
    weights = dataclasses.replace(t.w, shape=(experts * n, k // 2), strides=(k // 2, 1))
    if plan.fake & 1:
        weights = dataclasses.replace(t.w, shape=(experts * n * k // plan.depth, plan.depth // 2), strides=(plan.depth // 2, 1))
    wide = dataclasses.replace(t.workspace, shape=(m + 2 * planner.PIECE, 2 * k), strides=(2 * k, 1))
    operands = (blocks(weights, plan.columns, plan.depth // 2), blocks(wide, planner.PIECE, 2 * CHUNK.value), blocks(wide, 4 * planner.PIECE, 2 * CHUNK.value))
    tensors = (*operands, t.w_scale, t.offsets, t.out, t.workspace)
    tiling = (max(128, next_power_of_2(experts)), plan.rows, plan.stages, sum(1 << width // 8 for width in plan.widths), plan.overlap, plan.consumers, plan.prefetch, plan.fake, plan.sync)
    return [
        Launch(widen_kernel, (ceil_div(m, 8) * (k // 256), 1, 1), widening, {"num_warps": 4}),
        Launch(
            grouped_stream_kernel,
            (plan.programs, 1, 1),
            (*tensors, m, experts, n, k, t.out.strides[0], *tiling),
            {"num_warps": plan.warps, "launch_pdl": True, **({"maxnreg": plan.registers} if plan.registers else {})},
        ),
    ]
