# mypy: allow-untyped-defs
"""Asking L2 for memory that a load will want once its address is known."""

import triton
import triton.language as tl


@triton.jit
def prefetch(pointers):
    """Each one's line. They must all be inside their buffers. Not for the interpreter."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)
