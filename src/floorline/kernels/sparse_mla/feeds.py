"""The warpgroup that fills shared memory with a step's keys in bf16, half of the channels at a time.

It walks the program's rows and their steps as one sequence, so its loads run ahead across the end of a row.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from floorline.kernels.runtime.gluon import async_arrive, async_load, fence_async_shared, gl, jit, mbarrier
from floorline.kernels.sparse_mla.lists import counts_of, in_first_list, indices_of, is_valid, steps_of, token_addresses
from floorline.kernels.sparse_mla.products import SCALAR, TILE, arrive
from floorline.kernels.sparse_mla.results import HALF

# A nibble moved to the bottom of bf16's exponent is 2^-126 of its value. A scale of 448 has room for only 2^118 of
# that, so both formats are unpacked to 1 / 256 of their values, which saves FP4 a second multiplication.
UNIT = gl.constexpr(256.0)

_FP4_SCALES = gl.constexpr("""{
    .reg .b32 pair, low, high; .reg .b16 a, b;
    cvt.rn.f16x2.e4m3x2 pair, $2;
    mov.b32 {a, b}, pair;
    cvt.f32.f16 low, a;
    cvt.f32.f16 high, b;
    mul.f32 low, low, 0f7A800000;
    mul.f32 high, high, 0f7A800000;
    prmt.b32 $0, low, low, 0x3232;
    prmt.b32 $1, high, high, 0x3232;
}""")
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
def _prefetch_queries(source, row, rows, heads):
    """Into L2. Shared memory has no room for them until the row before has its last scores."""
    base, row_stride, head_stride = source
    thread = gl.arange(0, 2 * TILE, gl.BlockedLayout([1], [32], [4], [0]))
    head = gl.program_id(1) * TILE + thread // 2
    address = base + row.to(gl.int64) * row_stride + head.to(gl.int64) * head_stride
    gl.inline_asm_elementwise(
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
    shared.biases.index(turn & 1).store(gl.where(valid, 0.0, -math.inf).reshape(TILE))
    shared.remaining.index(turn & 3).store(gl.full([1], steps, gl.int32, SCALAR))


@jit
def gather(kv, kv_stride, source, shared, lists, results):
    """Copies bf16 rows. An invalid entry's row is filled with zeros, and not read."""
    keys, full, free = shared.keys, shared.full, shared.free
    rows = results.rows
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    key, channel = gl.arange(0, TILE, gl.SliceLayout(1, COPY)), gl.arange(0, HALF, gl.SliceLayout(0, COPY))
    cursor = _start_of(gl.program_id(0), lists, results)
    index, turn = _indices(cursor, lists, rows, key), 0
    while tl.condition(cursor.row < rows, disable_licm=True):
        row, steps = cursor.row, cursor.end - cursor.step
        valid = is_valid(index, lists[0].tokens)
        pointers = (kv + index.to(gl.int64) * kv_stride)[:, None] + channel[None, :]
        cursor = _after(cursor, lists, results)
        index = _indices(cursor, lists, rows, key)
        for half in gl.static_range(2):
            slot = (turn & 1) * 2 + half
            mbarrier.wait(free.index(slot), (turn >> 1) & 1 ^ 1)
            async_load(keys.index(slot), pointers + half * HALF, valid[:, None], cache_modifier=".cg")
            async_arrive(full.index(slot), increment_count=False)
            if half == 0:
                _describe(shared, turn, valid, steps)
                arrive(full.index(slot))
        if steps == 1:
            _prefetch_queries(source, row + results.programs, rows, results.heads)
        turn += 1


@jit
def _along(size: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    """0 to `size` along one of the axes (key, run of 32 channels, word)."""
    if AXIS == 0:
        return gl.arange(0, size, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@jit
def _locate(caches, lists, index, fp8):
    a, b = caches
    cache = (
        gl.where(fp8, a[0], b[0]), gl.where(fp8, a[1], b[1]), gl.where(fp8, a[2], b[2]),
        gl.where(fp8, a[3], b[3]), gl.where(fp8, a[4], b[4]), gl.where(fp8, a[5], b[5]),
    )  # fmt: skip
    codes, scales = token_addresses(cache, index, 16)
    return codes, scales, is_valid(index, gl.where(fp8, lists[0].tokens, lists[1].tokens)), fp8


@jit
def _load_half(place, SIDE: gl.constexpr):
    """For each run of 32 channels: 16 bytes of codes, 16 more if they are FP8, and the 2 bytes that hold its scales."""
    codes, scales, valid, fp8 = place
    run = 8 * SIDE + _along(8, 1, gl.constexpr(valid.type.layout))
    words = (codes + run * gl.where(fp8, 2, 1) * 16).to(gl.pointer_type(gl.int32)) + _along(
        4, 2, gl.constexpr(valid.type.layout)
    )
    pairs = scales.to(gl.pointer_type(gl.uint16)) + (run >> fp8.to(gl.int32))
    return gl.load(words, valid, 0), gl.load(words + 4, valid & fp8, 0), gl.load(pairs, valid, 0)


@jit
def _from_fp4(words, pairs):
    low, high = gl.inline_asm_elementwise(_FP4_SCALES, "=r,=r,h", [pairs], (gl.int32, gl.int32), True, 1)
    scales = gl.where(_along(4, 2, gl.constexpr(words.type.layout)) < 2, low, high)
    v = gl.inline_asm_elementwise(
        _FP4_CODES, "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, scales], (gl.bfloat16,) * 8, True, 1
    )
    even, odd = gl.join(gl.join(v[0], v[4]), gl.join(v[2], v[6])), gl.join(gl.join(v[1], v[5]), gl.join(v[3], v[7]))
    return gl.join(even, odd).reshape(TILE, HALF)


@jit
def _from_fp8(words, scales):
    v = gl.inline_asm_elementwise(_FP8_CODES, "=h,=h,=h,=h,r,r", [words, scales], (gl.bfloat16,) * 4, True, 1)
    return gl.join(gl.join(v[0], v[2]), gl.join(v[1], v[3])).reshape(TILE, 8, 16)


@jit
def _store_half(buffer, loaded, fp8, FENCE: gl.constexpr):
    words, more, pairs = loaded
    if fp8:
        exponents = (pairs.to(gl.int32) >> (_along(8, 1, gl.constexpr(words.type.layout)) % 2 * 8)) & 255
        scales = gl.inline_asm_elementwise(_FP8_SCALE, "=r,r", [exponents], gl.int32, True, 1)
        buffer.store(gl.join(_from_fp8(words, scales), _from_fp8(more, scales)).permute(0, 1, 3, 2).reshape(TILE, HALF))
        # Or the compiler joins the branches before their stores, and holds a whole half in registers.
        gl.inline_asm_elementwise("// $0", "=r", [], gl.int32, is_pure=False, pack=1)
    else:
        buffer.store(_from_fp4(words, pairs))
    if FENCE == 0:
        fence_async_shared()


@jit
def unpack(caches, source, shared, lists, results, LANES: gl.constexpr, FENCE: gl.constexpr):
    """Indices are loaded two steps ahead and codes one, into registers. An invalid entry unpacks to zeros."""
    keys, full, free = shared.keys, shared.full, shared.free
    rows = results.rows
    # Eight neighbouring lanes have eight keys, which the swizzle sends to different banks.
    RUNS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [32 // LANES, LANES, 1], [4, 1, 1], [2, 0, 1])
    key = _along(TILE, 0, RUNS)
    cursor = _start_of(gl.program_id(0), lists, results)
    row, index = cursor.row, _indices(cursor, lists, rows, key)
    fp8, steps = in_first_list(cursor.counts, cursor.step, TILE), cursor.end - cursor.step
    cursor = _after(cursor, lists, results)
    following = _indices(cursor, lists, rows, key)
    place = _locate(caches, lists, index, fp8)
    valid, left, right = place[2], _load_half(place, 0), _load_half(place, 1)
    turn = 0
    while tl.condition(row < rows, disable_licm=True):
        slot, phase = (turn & 1) * 2, (turn >> 1) & 1 ^ 1
        mbarrier.wait(free.index(slot), phase)
        _describe(shared, turn, valid, steps)
        _store_half(keys.index(slot), left, fp8, FENCE)
        arrive(full.index(slot))
        place = _locate(caches, lists, following, in_first_list(cursor.counts, cursor.step, TILE))
        left = _load_half(place, 0)
        mbarrier.wait(free.index(slot + 1), phase)
        _store_half(keys.index(slot + 1), right, fp8, FENCE)
        arrive(full.index(slot + 1))
        right = _load_half(place, 1)
        if steps == 1:
            _prefetch_queries(source, row + results.programs, rows, results.heads)
        row, valid, fp8, steps = cursor.row, place[2], place[3], cursor.end - cursor.step
        cursor = _after(cursor, lists, results)
        following = _indices(cursor, lists, rows, key)
        turn += 1
