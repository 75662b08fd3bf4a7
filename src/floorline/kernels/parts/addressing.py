# mypy: allow-untyped-defs
"""Where programs find their tiles and vectors. All but `load_vectors` serve Triton and Gluon kernels alike."""

import triton
import triton.language as tl


@triton.jit
def grouped_tile(tile, row_tiles, column_tiles, GROUP: tl.constexpr):
    """Return (row, column) of the `tile`-th tile. Bands of GROUP rows are walked by column, so that the tiles in
    flight together cover a near-square block and share their operands in L2."""
    band, within = tile // (GROUP * column_tiles), tile % (GROUP * column_tiles)
    height = min(row_tiles - band * GROUP, GROUP)
    return band * GROUP + within % height, within // height


@triton.jit
def clamp_tile_start(start, size, TILE: tl.constexpr):
    """Return `start`, moved back if a tile there would end past `size`. The tile then overlaps its neighbour.

    TMA fills rows outside a tensor about five times more slowly than it loads real ones.
    """
    return max(min(start, size - TILE), 0)


@triton.jit
def load_vectors(starts, wanted, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Gather vectors of SIZE into [rows, PADDED], a power of two wide, with zeros past SIZE and in unwanted rows."""
    channel = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + channel, wanted[:, None] & ((channel < SIZE) | (SIZE == PADDED)), 0)


@triton.jit
def prefetch_l2(pointers):
    """Fetch each pointer's line into L2. All must be inside their buffers. The interpreter cannot run this."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def load_clamped(address, least, most):
    """Load an int32 or int64 offset or length that nothing has checked, as an int32 within the bounds."""
    return tl.minimum(tl.maximum(tl.load(address), least), most).to(tl.int32)
