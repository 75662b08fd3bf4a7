"""The order in which programs take the tiles of a matrix."""

import triton
import triton.language as tl


@triton.jit
def grouped_tile(tile, row_tiles, column_tiles, GROUP: tl.constexpr):
    """(row, column) of the `tile`-th tile. Bands of GROUP rows are walked column by column, so that the tiles in
    flight together cover a near-square block and share their operands in L2."""
    band, within = tile // (GROUP * column_tiles), tile % (GROUP * column_tiles)
    height = min(row_tiles - band * GROUP, GROUP)
    return band * GROUP + within % height, within // height


@triton.jit
def slid_start(tile, size, TILE: tl.constexpr):
    """Where a tile starts if the last one slides back to end with the tensor, and so overlaps its neighbour.

    TMA fills rows outside a tensor about five times more slowly than it loads real ones.
    """
    return max(min(tile * TILE, size - TILE), 0)
