# mypy: allow-untyped-defs
"""Dequantising in registers, exactly.

Each `from_` function makes part of wgmma's A operand. It takes four values a0 to a3 and four more, b0 to b3, and
returns the bf16 pairs (a0, b0) to (a3, b3). In QK they are eight channels of a key, and in PV four channels of two
keys. `scales` is a pair too, for the a's and the b's.
"""

from floorline.kernels.runtime.gluon import constexpr_function, gl, jit
from floorline.kernels.sparse_mla.indices import FP4, FP8, V4

_PAIRS = gl.constexpr((gl.int32,) * 4)

# A nibble's sign goes to bit 15 and its magnitude to bits 8 to 6, so the two move by distances that differ by 6. One
# bitwise select joins them for both nibbles of a byte. That is 15 instructions for eight values.
_FP4 = gl.constexpr(
    """{ .reg .b32 signs, sizes;
    shl.b32 signs, $4, 8; shl.b32 sizes, $4, 2; lop3.b32 $1, signs, sizes, 0x88008800, 0xe4; shl.b32 $0, $1, 4;
    shr.u32 sizes, $4, 6; lop3.b32 $3, $4, sizes, 0x88008800, 0xe4; shl.b32 $2, $3, 4;"""
    + "".join(f"and.b32 ${i}, ${i}, 0x81c081c0; mul.rn.bf16x2 ${i}, ${i}, $5;" for i in range(4))
    + "}"
)
# e4m3 has three bits of fraction, so the upper half of its fp32 is its bf16.
_FP8 = gl.constexpr(
    "{ .reg .b16 a<2>, b<2>, x<2>, y<2>; .reg .b32 s, t; mov.b32 {a0, a1}, $4; mov.b32 {b0, b1}, $5;"
    + "".join(
        f"cvt.rn.f16x2.e4m3x2 t, a{i}; mov.b32 {{x0, x1}}, t; cvt.rn.f16x2.e4m3x2 t, b{i}; mov.b32 {{y0, y1}}, t;"
        + "".join(
            f"cvt.f32.f16 s, x{j}; cvt.f32.f16 t, y{j}; prmt.b32 t, s, t, 0x7632; mul.rn.bf16x2 ${2 * i + j}, t, $6;"
            for j in range(2)
        )
        for i in range(2)
    )
    + "}"
)
_FP8_IN_ORDER = gl.constexpr(
    "{ .reg .b16 a<4>, x, y; .reg .b32 s, t; mov.b32 {a0, a1}, $4; mov.b32 {a2, a3}, $5;"
    + "".join(
        f"cvt.rn.f16x2.e4m3x2 t, a{i}; mov.b32 {{x, y}}, t; cvt.f32.f16 s, x; cvt.f32.f16 t, y;"
        f"prmt.b32 t, s, t, 0x7632; mul.rn.bf16x2 ${i}, t, $6;"
        for i in range(4)
    )
    + "}"
)
_BF16 = gl.constexpr(
    "prmt.b32 $0, $4, $6, 0x5410; prmt.b32 $1, $4, $6, 0x7632;prmt.b32 $2, $5, $7, 0x5410; prmt.b32 $3, $5, $7, 0x7632;"
)


@constexpr_function
def kv_descale(token_bytes):
    """Return what dequantised values must still be multiplied by.

    A nibble moved to the bottom of bf16's exponent is 2^-126 of its value. A scale of 448 has room for only 2^118 of
    that, so both of V4.1's formats come out at 1 / 256 of their values, which saves FP4 a second multiplication.
    """
    return 1.0 if token_bytes == V4.value else 256.0


@constexpr_function
def _scales_ptx(token_bytes):
    if token_bytes == FP4.value:
        return """{ .reg .b16 a, b; .reg .b32 s, t; mad.lo.u32 t, $2, 256, $1; cvt.u16.u32 a, t;
            cvt.rn.f16x2.e4m3x2 t, a; mov.b32 {a, b}, t; cvt.f32.f16 s, a; cvt.f32.f16 t, b; prmt.b32 t, s, t, 0x7632;
            mov.b32 s, 0x7a807a80; mul.rn.bf16x2 $0, t, s; }"""
    factor = "0x3b803b80" if token_bytes == FP8.value else "0x3f803f80"
    # The byte 255 first becomes infinity, and adding 0 times that makes it NaN.
    return f"""{{ .reg .b32 s, t; mad.lo.u32 t, $2, 65536, $1; shl.b32 t, t, 7; mov.b32 s, {factor};
        mul.rn.bf16x2 t, t, s; mov.b32 s, 0; fma.rn.bf16x2 $0, t, s, t; }}"""


@jit
def convert_scales(a, b, FORMAT: gl.constexpr):
    """Return two scale bytes as the bf16 pair that `from_fp4` or `from_fp8` takes."""
    return gl.inline_asm_elementwise(_scales_ptx(FORMAT), "=r,r,r", [a, b], gl.int32, is_pure=True, pack=1)


@jit
def spread(pair):
    """Return each half of a pair, twice. ptxas folds that into the multiplications."""
    TEXT: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; mov.b32 $0, {a, a}; mov.b32 $1, {b, b}; }"
    return gl.inline_asm_elementwise(TEXT, "=r,=r,r", [pair], (gl.int32, gl.int32), is_pure=True, pack=1)


@jit
def from_fp4(word, scales):
    return gl.inline_asm_elementwise(_FP4, "=&r,=&r,=&r,=&r,r,r", [word, scales], _PAIRS, is_pure=True, pack=1)


@jit
def from_fp8(a, b, scales):
    return gl.inline_asm_elementwise(_FP8, "=&r,=&r,=&r,=&r,r,r,r", [a, b, scales], _PAIRS, is_pure=True, pack=1)


@jit
def from_bf16(words):
    """Take the a's in two words and the b's in two more."""
    return gl.inline_asm_elementwise(_BF16, "=&r,=&r,=&r,=&r,r,r,r,r", words, _PAIRS, is_pure=True, pack=1)


@jit
def fp4_in_order(first, second, scales):
    """Return two words' values, each as four pairs of neighbours. Sorting the nibbles takes six instructions."""
    TEXT: gl.constexpr = """{ .reg .b32 even, odd; shl.b32 even, $3, 4; lop3.b32 even, $2, even, 0x0f0f0f0f, 0xe4;
        shr.u32 odd, $2, 4; lop3.b32 odd, odd, $3, 0x0f0f0f0f, 0xe4;
        prmt.b32 $0, even, odd, 0x5410; prmt.b32 $1, even, odd, 0x7632; }"""
    words = gl.inline_asm_elementwise(TEXT, "=r,=r,r,r", [first, second], (gl.int32, gl.int32), is_pure=True, pack=1)
    low, high = from_fp4(words[0], scales), from_fp4(words[1], scales)
    return (low[0], low[2], high[0], high[2]), (low[1], low[3], high[1], high[3])


@jit
def fp8_in_order(first, second, scales):
    """Return two words' values as four pairs of neighbours."""
    return gl.inline_asm_elementwise(_FP8_IN_ORDER, "=&r,=&r,=&r,=&r,r,r,r", [first, second, scales], _PAIRS, True, 1)
