# mypy: allow-untyped-defs, disable-error-code="assignment,var-annotated"
"""How the streaming kernel's producer turns a block of FP8 or INT8 codes into a 16-bit tile in shared memory.

Each of its four warps takes a quarter of the rows through registers, 16 codes a thread at a time. INT8 codes are
multiplied by their channels' scales. FP8 codes are exact in 16 bits, so their scales are left to the consumers.
"""

import math
from typing import Any, NamedTuple

from floorline.kernels.parts import ptx, wgmma
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit

# INT8 codes times scales may round past bf16's largest value. So keys are scaled down, and the scores' scale up.
KEY_HEADROOM = gl.constexpr(0.25)
SIGN_BITS = gl.constexpr(0x80808080 - 2**32)
_E4M3_TO_F16 = gl.constexpr(
    "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)
# bf16 has seven bits of fraction: (128 + the low seven bits) - (128, or 256 if the sign bit is set), times the scale.
# $4 is a pair of those 128s. Another even exponent there multiplies the codes by a power of 4 at no cost.
_INT8_TO_BF16 = gl.constexpr("""{
    .reg .b32 pair, low, sign;
    prmt.b32 pair, $1, 0, $3;
    lop3.b32 low, pair, $4, 0x007f007f, 0xec;  // pair & mask | $4
    lop3.b32 sign, pair, $4, 0x007f007f, 0xdc;  // pair & ~mask | $4
    sub.rn.bf16x2 pair, low, sign;
    mul.rn.bf16x2 $0, pair, $2;
}""")


class Scales(NamedTuple):
    pointer: Any
    page_stride: Any
    block_stride: Any
    head_stride: Any


@jit
def _halves(word):
    TEXT: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return gl.inline_asm_elementwise(TEXT, "=f,=f,r", [word], (gl.float32, gl.float32), True, 1)


@jit
def _f16_to_bf16(words):
    values = ()
    for i in gl.static_range(len(words)):
        values += _halves(words[i])
    return wgmma.pack_pairs(values, "bf16")


@jit
def load_scales(pointer, wanted):
    """Return the scales of 16 channels as pairs of bf16, or zeros."""
    TYPE: gl.constexpr = pointer.dtype.element_ty
    words = ()
    for i in gl.static_range(0, 16, 128 // TYPE.primitive_bitwidth):
        words += ptx.ld_global_v4(pointer + i, wanted, ".nc")
    if TYPE.is_fp32():
        return wgmma.pack_pairs([word.to(gl.float32, bitcast=True) for word in words], "bf16")
    else:
        return _f16_to_bf16(words) if TYPE.is_fp16() else words


@constexpr_function
def _bf16_pair(power_of_two):
    return (127 + round(math.log2(power_of_two))) * 0x00800080


@jit
def from_int8(codes, scales, GAIN: gl.constexpr):
    """Return 16 codes times their scales and GAIN, a power of 4, as pairs of bf16."""
    words = ()
    for i in gl.static_range(8):
        operands = [codes[i // 2], scales[i], 0x4342 if i % 2 else 0x4140, _bf16_pair(128 * GAIN)]
        words += (gl.inline_asm_elementwise(_INT8_TO_BF16, "=r,r,r,r,n", operands, gl.int32, False, 1),)
    return words


@jit
def from_fp8(codes, negate, DTYPE: gl.constexpr):
    """Return 16 codes as pairs of DTYPE, with the other sign if `negate`."""
    words, signs = (), gl.where(negate, SIGN_BITS, 0)
    for i in gl.static_range(4):
        words += gl.inline_asm_elementwise(_E4M3_TO_F16, "=r,=r,r", [codes[i] ^ signs], (gl.int32, gl.int32), False, 1)
    return _f16_to_bf16(words) if DTYPE == "bf16" else words
