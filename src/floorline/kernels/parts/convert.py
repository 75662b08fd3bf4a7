# mypy: allow-untyped-defs
"""Converting FP8, FP4, UE8M0 and INT8 codes on chip. The first three use integer arithmetic, which SM80 can run."""

import math

import triton
import triton.language as tl


@triton.jit
def _from_half(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode_e4m3(codes):
    codes = codes.to(tl.int32)
    values = _from_half(((codes & 0x7F) << 7) | ((codes & 0x80) << 8)) * 256
    return tl.where((codes & 0x7F) == 0x7F, math.nan, values)


@triton.jit
def decode_e2m1(codes):
    """Return the fp32 values of FP4 codes, given one in each element."""
    codes = codes.to(tl.int32)
    return _from_half(((codes & 7) << 9) | ((codes & 8) << 12)) * 16384


@triton.jit
def decode_ue8m0(codes):
    codes = codes.to(tl.int32)
    return tl.where(codes == 255, 0x7FC00000, tl.maximum(codes << 23, 0x400000)).to(tl.float32, bitcast=True)


@triton.jit
def _encode(values, FRACTION: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr, SIGN: tl.constexpr):
    """Encode by adding a power of two whose last place is the format's step, so that fp32 rounds, ties to even."""
    size = tl.minimum(tl.abs(values), LARGEST)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 128 - BIAS)
    magic = (exponent + 23 - FRACTION) << 23
    steps = (size + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic
    return (((exponent - 128 + BIAS) << FRACTION) + steps) | ((values.to(tl.int32, bitcast=True) >> 31) & SIGN)


@triton.jit
def encode_e4m3(values):
    """Return as int32 the FP8 codes of fp32 values that are not NaN."""
    return _encode(values, 3, 7, 448.0, 0x80)


@triton.jit
def encode_e2m1(values):
    """Return as int32 the FP4 codes of fp32 values that are not NaN."""
    return _encode(values, 1, 1, 6.0, 8)


@triton.jit
def encode_ue8m0(values):
    """Return as int32 the exponent codes of positive, normal fp32 values, rounded up."""
    return (values.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23


# bf16 has seven bits of fraction: (128 + the low seven bits) - (128, or 256 if the sign bit is set), two at a time.
_SIGNED_BYTE = """{{
    .reg .b32 byte, low, sign, one;
    shr.b32 byte, $1, {shift};
    lop3.b32 low, byte, 0x007f007f, 0x43004300, 0xea;
    lop3.b32 sign, byte, 0x00800080, 0xc300c300, 0xea;
    mov.b32 one, 0x3f803f80;
    fma.rn.bf16x2 $0, low, one, sign;
}}"""
_LOW, _HIGH = (tl.constexpr(_SIGNED_BYTE.format(shift=shift)) for shift in (0, 8))


@triton.jit
def int8_pairs_to_bf16(words):
    """Return the low and the high byte of each int16, exactly, as bf16. The GPU's conversion instruction is slower."""
    return (
        tl.inline_asm_elementwise(_LOW, "=r,r", [words], tl.bfloat16, is_pure=True, pack=2),
        tl.inline_asm_elementwise(_HIGH, "=r,r", [words], tl.bfloat16, is_pure=True, pack=2),
    )


_E4M3_PAIRS = tl.constexpr("""{
    .reg .b32 sorted;
    .reg .b16 low, high;
    prmt.b32 sorted, $2, 0, 0x3120;
    mov.b32 {low, high}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, low;
    cvt.rn.f16x2.e4m3x2 $1, high;
}""")


@triton.jit
def e4m3_pairs_to_fp16(words):
    """Return the low and the high byte of each int16, which are FP8 codes, exactly, as fp16. It needs SM89."""
    return tl.inline_asm_elementwise(_E4M3_PAIRS, "=r,=r,r", [words], (tl.float16, tl.float16), is_pure=True, pack=2)
