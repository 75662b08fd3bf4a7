# mypy: allow-untyped-defs
"""The warpgroup that dequantises FP8 and FP4 codes into bf16 KV, exactly. FP4 takes 5.5 instructions for two values."""

import triton.language as tl

from floorline.kernels.parts.layouts import arange_3d
from floorline.kernels.runtime.gluon import fence_async_shared, gl, jit, mbarrier
from floorline.kernels.sparse_mla.epilogue import HALF_DIM
from floorline.kernels.sparse_mla.hopper.pipeline import TILE, read_step, stage_at, sync_and_arrive, wait_stage

# (key, group of 32 bytes, word). Eight neighbouring lanes have eight keys, which swizzle to different banks.
WORDS = gl.constexpr(gl.BlockedLayout([1, 1, 8], [8, 4, 1], [4, 1, 1], [2, 0, 1]))
# A nibble moved to the bottom of bf16's exponent is 2^-126 of its value. A scale of 448 has room for only 2^118 of
# that, so both formats are dequantised to 1 / 256 of their values, which saves FP4 a second multiplication.
KV_DESCALE = gl.constexpr(256.0)

_CVT_FP4_SCALES = gl.constexpr(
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
_CVT_FP4 = gl.constexpr(
    "{ .reg .b32 even, odd, t; and.b32 even, $8, 0x0f0f0f0f; shr.u32 odd, $8, 4; and.b32 odd, odd, 0x0f0f0f0f;"
    + "".join(
        f"prmt.b32 t, even, odd, {0x8480 + 0x101 * byte}; mul.lo.u32 t, t, 4160; and.b32 t, t, 0x81c081c0;"
        f"mul.rn.bf16x2 t, t, $9; mov.b32 {{${2 * byte}, ${2 * byte + 1}}}, t;"
        for byte in range(4)
    )
    + "}"
)
_CVT_FP8_SCALE = gl.constexpr(
    "{ .reg .b32 t, u; mul.lo.u32 t, $1, 0x00800080; mov.b32 u, 0x3b803b80; mul.rn.bf16x2 $0, t, u; }"
)
# e4m3 has three bits of fraction, so the upper half of its fp32 is its bf16.
_CVT_FP8 = gl.constexpr(
    "{ .reg .b16 p0, p1, a, b; .reg .b32 t, low, high; mov.b32 {p0, p1}, $4;"
    + "".join(
        f"cvt.rn.f16x2.e4m3x2 t, p{pair}; mov.b32 {{a, b}}, t; cvt.f32.f16 low, a; cvt.f32.f16 high, b;"
        f"prmt.b32 t, low, high, 0x7632; mul.rn.bf16x2 t, t, $5; mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, t;"
        for pair in range(2)
    )
    + "}"
)


@jit
def _from_fp4(words, scale_words):
    s = gl.inline_asm_elementwise(_CVT_FP4_SCALES, "=r,=r,=r,=r,r", [scale_words], (gl.int32,) * 4, True, 1)
    word = arange_3d(8, 2, WORDS)
    scales = gl.where(word < 4, gl.where(word < 2, s[0], s[1]), gl.where(word < 6, s[2], s[3]))
    v = gl.inline_asm_elementwise(_CVT_FP4, "=h," * 8 + "r,r", [words, scales], (gl.bfloat16,) * 8, True, 1)
    even, odd = gl.join(gl.join(v[0], v[4]), gl.join(v[2], v[6])), gl.join(gl.join(v[1], v[5]), gl.join(v[3], v[7]))
    return gl.join(even, odd).reshape(TILE, HALF_DIM)


@jit
def _from_fp8(words, scale_words):
    exponents = (scale_words >> (8 * arange_3d(4, 1, WORDS))) & 255
    scales = gl.inline_asm_elementwise(_CVT_FP8_SCALE, "=r,r", [exponents], gl.int32, True, 1)
    v = gl.inline_asm_elementwise(_CVT_FP8, "=h,=h,=h,=h,r,r", [words, scales], (gl.bfloat16,) * 4, True, 1)
    return gl.join(gl.join(v[0], v[2]), gl.join(v[1], v[3])).reshape(TILE, HALF_DIM // 2)


@jit
def dequantize(code_pipe, smem, params):
    row, kv_count, code_count = gl.program_id(0), 0, 0
    chunk = 0  # of the step: FP4 has two, and FP8 four
    while tl.condition(row < params.rows, disable_licm=True):
        stage = code_count & 1
        mbarrier.wait(code_pipe.full.index(stage), (code_count >> 1) & 1)
        last, fp8 = read_step(smem, kv_count)
        words = code_pipe.codes.index(stage).load(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [0, 1])).reshape(TILE, 4, 8)
        words = gl.convert_layout(words, WORDS, assert_trivial=True)
        scale_words = code_pipe.scales.index(stage).load(gl.SliceLayout(2, WORDS))[:, :, None]
        sync_and_arrive(code_pipe.empty.index(stage))
        half = gl.where(fp8, chunk >> 1, chunk)
        wait_stage(smem.empty, kv_count - 2, half)
        target = stage_at(smem.kv, kv_count, half)
        if not fp8:
            target.store(_from_fp4(words, scale_words))
        else:
            values = _from_fp8(words, scale_words)
            if stage == 0:
                target.slice(0, HALF_DIM // 2, 1).store(values)
            else:
                target.slice(HALF_DIM // 2, HALF_DIM // 2, 1).store(values)
        code_count, chunk = code_count + 1, chunk + 1
        if (stage == 1) | (not fp8):
            fence_async_shared()
            sync_and_arrive(stage_at(smem.full, kv_count, half))
            if half == 1:
                row, kv_count, chunk = gl.where(last, row + params.ctas, row), kv_count + 1, 0
