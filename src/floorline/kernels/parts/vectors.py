# mypy: allow-untyped-defs
"""Gathering a head's vectors in plain Triton, whose tiles are a power of two wide."""

import triton
import triton.language as tl


@triton.jit
def load_vectors(starts, wanted, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """[rows, PADDED], with zeros past SIZE and in the unwanted rows."""
    channel = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + channel, wanted[:, None] & ((channel < SIZE) | (SIZE == PADDED)), 0)
