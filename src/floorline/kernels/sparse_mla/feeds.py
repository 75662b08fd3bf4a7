"""The warpgroup that fills shared memory with a step's keys in bf16, half of the channels at a time.

It walks the program's rows and their steps as one sequence, so its loads run ahead across the end of a row.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from floorline.kernels.sparse_mla.trace import stamp
from floorline.kernels.runtime.gluon import async_commit, async_wait, barrier, async_arrive, async_load, fence_async_shared, gl, jit, mbarrier
from floorline.kernels.sparse_mla.lists import Cache, counts_of, in_first_list, indices_of, is_valid, steps_of, token_addresses
from floorline.kernels.sparse_mla.products import SCALAR, TILE, arrive
from floorline.kernels.sparse_mla.results import HALF

# A nibble moved to the bottom of bf16's exponent is 2^-126 of its value. A scale of 448 has room for only 2^118 of
# that, so both formats are unpacked to 1 / 256 of their values, which saves FP4 a second multiplication.
UNIT = gl.constexpr(256.0)

_FP4_SCALES = gl.constexpr(
    "{ .reg .b16 p0, p1, h0, h1; .reg .b32 t; mov.b32 {p0, p1}, $4;"
    + "".join(
        f"cvt.rn.f16x2.e4m3x2 t, p{byte // 2}; mov.b32 {{h0, h1}}, t; cvt.f32.f16 t, h{byte % 2};"
        f"mul.f32 t, t, 0f7A800000; prmt.b32 ${byte}, t, t, 0x3232;"
        for byte in range(4)
    )
    + "}"
)
# For each byte: a nibble in each half of a word; times 4160, which leaves copies 6 and 12 bits up; keep the magnitude
# from the first and the sign from the second.
_FP4_CODES = gl.constexpr(
    "{ .reg .b32 even, odd, t; and.b32 even, $8, 0x0f0f0f0f; shr.u32 odd, $8, 4; and.b32 odd, odd, 0x0f0f0f0f;"
    + "".join(
        f"prmt.b32 t, even, odd, {0x8480 + 0x101 * byte}; mul.lo.u32 t, t, 4160; and.b32 t, t, 0x81c081c0;"
        f"mul.rn.bf16x2 t, t, $9; mov.b32 {{${2 * byte}, ${2 * byte + 1}}}, t;"
        for byte in range(4)
    )
    + "}"
)
_FP8_SCALE = gl.constexpr(
    "{ .reg .b32 t, u; mul.lo.u32 t, $1, 0x00800080; mov.b32 u, 0x3b803b80; mul.rn.bf16x2 $0, t, u; }"
)
# e4m3 has three bits of fraction, so the upper half of its fp32 is its bf16. Rounding to that is four times slower.
_FP8_CODES = gl.constexpr(
    "{ .reg .b16 p0, p1, a, b; .reg .b32 t, low, high; mov.b32 {p0, p1}, $4;"
    + "".join(
        f"cvt.rn.f16x2.e4m3x2 t, p{pair}; mov.b32 {{a, b}}, t; cvt.f32.f16 low, a; cvt.f32.f16 high, b;"
        f"prmt.b32 t, low, high, 0x7632; mul.rn.bf16x2 t, t, $5; mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, t;"
        for pair in range(2)
    )
    + "}"
)


CODE_COPY = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
SCALE_COPY = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))
# Eight neighbouring lanes have eight keys, which the swizzles send to different banks.
RUNS = gl.constexpr(gl.BlockedLayout([1, 1, 8], [8, 4, 1], [4, 1, 1], [2, 0, 1]))


class Cursor(NamedTuple):
    row: Any
    step: Any
    end: Any
    counts: Any


@jit
def _start_of(row, lists, results):
    counts = counts_of(lists, row)
    first, end = steps_of(lists, counts, results.splits, TILE)
    return Cursor(row, first, end, counts)


@jit
def _after(cursor, lists, results):
    if cursor.step + 1 == cursor.end:
        following = _start_of(cursor.row + results.programs, lists, results)
    else:
        following = Cursor(cursor.row, cursor.step + 1, cursor.end, cursor.counts)
    return following


@jit
def _indices(cursor, lists, rows, key):
    return indices_of(lists, cursor.row, rows, cursor.counts, cursor.step, key, TILE)


@jit
def _prefetch_queries(source, row, rows, heads, TWEAK: gl.constexpr):
    """Into L2. Shared memory has no room for them until the row before has its last scores."""
    base, row_stride, head_stride = source
    thread = gl.arange(0, 2 * TILE, gl.BlockedLayout([1], [32], [4], [0]))
    head = gl.program_id(1) * TILE + thread // 2
    address = base + row.to(gl.int64) * row_stride + head.to(gl.int64) * head_stride
    gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b64 o; createpolicy.fractional.L2::evict_first.b64 o, 1.0; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global.L2::cache_hint [$1], 1024, o; } // $0" if TWEAK & 4 else
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], 1024; } // $0",
        "=r,l,r",
        [address, ((row < rows) & (head < heads) & (thread % 2 == 0)).to(gl.int32)],
        gl.int32,
        is_pure=False,
        pack=1,
    )


@jit
def _describe(shared, turn, valid, steps):
    """What to add to a step's scores, and the steps that its row has left."""
    shared.biases.index(turn & 3).store(gl.where(valid, 0.0, -math.inf).reshape(TILE))
    shared.remaining.index(turn & 3).store(gl.full([1], steps, gl.int32, SCALAR))


@jit
def gather(kv, kv_stride, source, shared, lists, results, TWEAK: gl.constexpr):
    """Copies bf16 rows. An invalid entry's row is filled with zeros, and not read."""
    keys, full, free = shared.keys, shared.full, shared.free
    rows = results.rows
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    key, channel = gl.arange(0, TILE, gl.SliceLayout(1, COPY)), gl.arange(0, HALF, gl.SliceLayout(0, COPY))
    cursor = _start_of(gl.program_id(0), lists, results)
    index, turn = _indices(cursor, lists, rows, key), 0
    while tl.condition(cursor.row < rows, disable_licm=True):
        row, steps = cursor.row, cursor.end - cursor.step
        due = (steps == 5) | ((cursor.step == 1) & (steps < 5)) if TWEAK & 2 else steps == 1
        valid = is_valid(index, lists[0].tokens)
        pointers = (kv + index.to(gl.int64) * kv_stride)[:, None] + channel[None, :]
        cursor = _after(cursor, lists, results)
        index = _indices(cursor, lists, rows, key)
        for half in gl.static_range(2):
            slot = (turn & 1) * 2 + half
            mbarrier.wait(free.index(slot), (turn >> 1) & 1 ^ 1)
            stamp(turn, 20 + 2 * half, TWEAK)
            async_load(keys.index(slot), pointers + half * HALF, valid[:, None], cache_modifier=".cg")
            async_arrive(full.index(slot), increment_count=False)
            stamp(turn, 21 + 2 * half, TWEAK)
            if half == 0:
                _describe(shared, turn, valid, steps)
                arrive(full.index(slot))
        if due:
            _prefetch_queries(source, row + results.programs, rows, results.heads, TWEAK)
        turn += 1


@jit
def _along(size: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    """0 to `size` along one of the axes of a tile."""
    if AXIS == 0:
        return gl.arange(0, size, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@jit
def _is_fp8(cursor):
    return in_first_list(cursor.counts, cursor.step, TILE)


@jit
def _packet_after(cursor, side, lists, results):
    """A packet is 256 bytes of codes for each key: a whole step of FP4, or one side of a step of FP8."""
    side = (_is_fp8(cursor) & (side == 0)).to(gl.int32)
    if side == 0:
        cursor = _after(cursor, lists, results)
    return cursor, side


@jit
def _fetch(staging, cursor, side, index, turn, caches, shared, lists):
    """Starts copying a packet, and describes its step. An invalid entry's bytes become zeros, and are not read.

    Each 32 bytes of codes get a word of scales: their four in FP4, and in FP8 the word that holds their one.
    """
    a, b = caches
    fp8 = _is_fp8(cursor)
    cache = Cache(
        gl.where(fp8, a[0], b[0]), gl.where(fp8, a[1], b[1]), gl.where(fp8, a[2], b[2]),
        gl.where(fp8, a[3], b[3]), gl.where(fp8, a[4], b[4]), gl.where(fp8, a[5], b[5]),
    )  # fmt: skip
    codes, scales = token_addresses(cache, index, 16)
    valid = is_valid(index, gl.where(fp8, lists[0].tokens, lists[1].tokens))
    word = gl.arange(0, 64, gl.SliceLayout(0, CODE_COPY))[None, :]
    words = (codes + side * 256).to(gl.pointer_type(gl.int32))[:, None] + word
    async_load(staging[0], words, valid[:, None], cache_modifier=".cg")
    BY_KEY: gl.constexpr = gl.SliceLayout(1, SCALE_COPY)
    run, wanted = gl.arange(0, 8, gl.SliceLayout(0, SCALE_COPY))[None, :], gl.convert_layout(valid, BY_KEY, True)[:, None]
    scales = gl.convert_layout(scales, BY_KEY, True).to(gl.pointer_type(gl.int32))[:, None]
    async_load(staging[1], scales + gl.where(fp8, 2 * side + run // 4, run), wanted)
    async_commit()
    if side == 0:
        _describe(shared, turn, valid, cursor.end - cursor.step)
        if fp8:  # the other side has only half a step in which to arrive
            gl.inline_asm_elementwise(
                "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0",
                "=r,l,r",
                [gl.convert_layout(codes, BY_KEY, True)[:, None] + (287 + 32 * run), wanted.to(gl.int32)],
                gl.int32,
                is_pure=False,
                pack=1,
            )


@jit
def _read(staging, PART: gl.constexpr):
    """Half of a packet: its codes [keys, 4 runs, 8 words], and their scales [keys, 4 runs, 1]."""
    words = staging[0].slice(32 * PART, 32, 1).load(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [0, 1]))
    scales = staging[1].slice(4 * PART, 4, 1).load(gl.SliceLayout(2, RUNS))
    return gl.convert_layout(words.reshape(TILE, 4, 8), RUNS, True), scales[:, :, None]


@jit
def _from_fp4(part):
    s = gl.inline_asm_elementwise(_FP4_SCALES, "=r,=r,=r,=r,r", [part[1]], (gl.int32,) * 4, True, 1)
    word = _along(8, 2, RUNS)
    scales = gl.where(word < 4, gl.where(word < 2, s[0], s[1]), gl.where(word < 6, s[2], s[3]))
    v = gl.inline_asm_elementwise(_FP4_CODES, "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [part[0], scales], (gl.bfloat16,) * 8, True, 1)
    even, odd = gl.join(gl.join(v[0], v[4]), gl.join(v[2], v[6])), gl.join(gl.join(v[1], v[5]), gl.join(v[3], v[7]))
    return gl.join(even, odd).reshape(TILE, HALF)


@jit
def _from_fp8(part):
    exponents = (part[1] >> (8 * _along(4, 1, RUNS))) & 255
    scales = gl.inline_asm_elementwise(_FP8_SCALE, "=r,r", [exponents], gl.int32, True, 1)
    v = gl.inline_asm_elementwise(_FP8_CODES, "=h,=h,=h,=h,r,r", [part[0], scales], (gl.bfloat16,) * 4, True, 1)
    return gl.join(gl.join(v[0], v[2]), gl.join(v[1], v[3])).reshape(TILE, HALF // 2)


@jit
def _claim(shared, turn, side):
    mbarrier.wait(shared.free.index((turn & 1) * 2 + side), (turn >> 1) & 1 ^ 1)
    return shared.keys.index((turn & 1) * 2 + side)


@jit
def _deliver(shared, turn, side, FENCE: gl.constexpr):
    if FENCE == 0:
        fence_async_shared()
    arrive(shared.full.index((turn & 1) * 2 + side))


@jit
def unpack(caches, source, staging, shared, lists, results, FENCE: gl.constexpr, TWEAK: gl.constexpr):
    """While one packet is unpacked from registers, the next is copied into shared memory and a third's indices load.

    Loads into registers cannot run ahead like that: ptxas gives them one counter, so using any waits for the newest.
    """
    rows, key = results.rows, gl.arange(0, TILE, gl.SliceLayout(1, CODE_COPY))
    coming, coming_side = _start_of(gl.program_id(0), lists, results), 0
    first_index = _indices(coming, lists, rows, key)
    row, fp8, side, steps, turn = coming.row, _is_fp8(coming), 0, coming.end - coming.step, 0
    later, coming_side = _packet_after(coming, side, lists, results)
    index = _indices(later, lists, rows, key)
    stamp(turn, 28, TWEAK)
    _fetch(staging, coming, side, first_index, turn, caches, shared, lists)
    stamp(turn, 29, TWEAK)
    coming = later
    while tl.condition(row < rows, disable_licm=True):
        stamp(turn, 24, TWEAK)
        async_wait(0)
        barrier()
        stamp(turn, 25, TWEAK)
        parts = _read(staging, 0), _read(staging, 1)
        barrier()
        _fetch(staging, coming, coming_side, index, turn + 1, caches, shared, lists)
        later, later_side = _packet_after(coming, coming_side, lists, results)
        index = _indices(later, lists, rows, key)
        stamp(turn, 26, TWEAK)
        if fp8:
            half = _claim(shared, turn, side)
            stamp(turn, 20, TWEAK)
            for part in gl.static_range(2):
                half.slice(part * (HALF // 2), HALF // 2, 1).store(_from_fp8(parts[part]))
            _deliver(shared, turn, side, FENCE)
            stamp(turn, 23, TWEAK)
        else:
            for part in gl.static_range(2):
                half = _claim(shared, turn, part)
                stamp(turn, 20 + 2 * part, TWEAK)
                half.store(_from_fp4(parts[part]))
                _deliver(shared, turn, part, FENCE)
                stamp(turn, 21 + 2 * part, TWEAK)
        if (steps == 2) & (side == 0):
            _prefetch_queries(source, row + results.programs, rows, results.heads, TWEAK)
        row, fp8, side, steps = coming.row, _is_fp8(coming), coming_side, coming.end - coming.step
        turn += 1 - coming_side
        coming, coming_side = later, later_side
    async_wait(0)
