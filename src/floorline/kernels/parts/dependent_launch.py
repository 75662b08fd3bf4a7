# mypy: allow-untyped-defs
"""Programmatic dependent launch for short kernels in plain Triton."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def overlap_launches(PDL: tl.constexpr):
    """Let the next kernel start, and wait for the results of the one before. Without `launch_pdl`, do nothing."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
