# mypy: allow-untyped-defs
"""Unpacking quantised values on chip."""

import triton
import triton.language as tl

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
def signed_bytes(words):
    """The low and the high byte of each int16, exactly, as bf16. The GPU's conversion instruction is slower."""
    return (
        tl.inline_asm_elementwise(_LOW, "=r,r", [words], tl.bfloat16, is_pure=True, pack=2),
        tl.inline_asm_elementwise(_HIGH, "=r,r", [words], tl.bfloat16, is_pure=True, pack=2),
    )
