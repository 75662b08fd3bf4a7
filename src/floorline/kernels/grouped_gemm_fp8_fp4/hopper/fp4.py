# mypy: allow-untyped-defs
"""From FP4 codes to the bf16 register operand of an MMA, in under two instructions a weight.

A thread's word of eight codes becomes four pairs: codes 0 and 4, 1 and 5, 2 and 6, 3 and 7. Nothing is shuffled to undo
that. Instead each 32 activations are stored in the order that results, by `to_operand`.
"""

import triton
import triton.language as tl

from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit

# Activations are 2^64 too large and weights 2^64 too small, so that one bf16 factor both rebiases and scales a code.
BIAS = gl.constexpr(64)
GAIN = gl.constexpr(2.0**BIAS.value)

# With its sign at bit 15 and the rest at bits 8 to 6, a code is a bf16 of 2^-126 times its value. x holds codes 1 and 5
# so, and 0 and 4 four bits lower; y likewise 3, 7, 2 and 6.
_CVT_FP4 = gl.constexpr(
    "shr.u32 a, $4, 6; lop3.b32 y, $4, a, 0x88008800, 0xE4;"
    "shl.b32 a, $4, 8; shl.b32 b, $4, 2; lop3.b32 x, a, b, 0x88008800, 0xE4;"
    + "".join(
        f"shl.b32 a, {source}, {shift}; and.b32 a, a, 0x81C081C0; mul.rn.bf16x2 ${pair}, a, f;"
        for pair, (source, shift) in enumerate((("x", 4), ("x", 0), ("y", 4), ("y", 0)))
    )
)
_WORDS = gl.constexpr((gl.int32,) * 4)


@jit
def to_factors(scales):
    """Turn two ue8m0 scales, one in each half of a word, into bf16 factors. One that is too large becomes NaN."""
    shifted = scales * 128 + (126 - BIAS) * 0x00800080
    return gl.inline_asm_elementwise("min.u16x2 $0, $1, $2;", "=r,r,r", [shifted, 0x7FC07FC0], gl.int32, True, 1)


@jit
def activation_factor(scale):
    """Turn an int32 that holds a ue8m0 scale into an fp32 factor with the `GAIN`. One that is too large becomes NaN."""
    return gl.where(scale + BIAS < 255, (scale + BIAS) << 23, 0x7FC00000).to(gl.float32, bitcast=True)


@jit
def dequantize(word, factors, HALF: gl.constexpr):
    """Return a word's four pairs, times the factor in the low or the high HALF of `factors`, in 15 instructions."""
    SPLIT: gl.constexpr = "{other, h}" if HALF else "{h, other}"
    START: gl.constexpr = "{.reg .b32 a, b, x, y, f; .reg .b16 h, other; mov.b32 " + SPLIT + ", $5; mov.b32 f, {h, h};"
    return gl.inline_asm_elementwise(START + _CVT_FP4 + "}", "=r,=r,=r,=r,r,r", [word, factors], _WORDS, True, 1)


@jit
def mma_k32(acc, upper, lower, b):
    """Add 32 of K with `mma.sync`. `upper` and `lower` are the four pairs of a thread's rows g and g + 8 of A."""
    acc = ptx.mma_m16n8k16((upper[0], lower[0], upper[1], lower[1]), (b[0], b[1]), acc)
    return ptx.mma_m16n8k16((upper[2], lower[2], upper[3], lower[3]), (b[2], b[3]), acc)


@triton.jit
def to_operand(values):
    """Round fp32 [rows, K] that hold their `GAIN`, and reorder them for the GEMM. Triton and Gluon both call it."""
    by_word = values.to(tl.bfloat16).reshape(values.shape[0], values.shape[1] // 32, 8, 4)
    return by_word.permute(0, 1, 3, 2).reshape(values.shape)


@jit
def swiglu(gate, up, limit, alpha, up_offset, FACTOR: gl.constexpr):
    """Return `moe`'s activation times FACTOR. NaN passes the clamps."""
    if limit is not None:
        gate = gl.inline_asm_elementwise("min.NaN.f32 $0, $1, $2;", "=r,r,r", [gate, limit], gl.float32, True, 1)
        CLAMP: gl.constexpr = "min.NaN.xorsign.abs.f32 $0, $1, $2;"
        up = gl.inline_asm_elementwise(CLAMP, "=r,r,r", [up, limit], gl.float32, True, 1)
    SIGMOID: gl.constexpr = "{.reg .f32 t; ex2.approx.ftz.f32 t, $1; add.f32 t, t, 1.0; rcp.approx.ftz.f32 $0, t;}"
    sigmoid = gl.inline_asm_elementwise(SIGMOID, "=r,r", [gate * (alpha * -1.4426950408889634)], gl.float32, True, 1)
    return gate * sigmoid * (up * FACTOR + up_offset * FACTOR)
