"""How long a tiling of a product takes, near enough to rank them.

A step along K takes the time of its wgmmas, of its loads, or of a trip to memory shared among the stages. The whole
call takes the time of its steps, of DRAM or of L2. Limits that lie close together add up in part. The constants are a
least-squares fit to cold calls of about 200 shapes on an H100, where the tiling with the least estimate was on average
0.6% slower than the best of those timed.
"""

import functools
from typing import NamedTuple

from floorline.kernels.gemm.tiling import DEPTH, last_wave, stage_count

MMA_NS = 0.0193  # in a step, for each element of the accumulator
MISSING_ROW_COST = 0.023  # in rows, times the square of those that lie outside the tensor
NEXT_TILE_US = 0.51  # for a tile of 128 rows
DRAM_BYTES_PER_US = 3.11e6
L2_BYTES_PER_US = 24e6  # as the SMs see it, whose neighbours share loads

# The Triton kernels
TRITON_START_US, TRITON_ROW_NS = 2.45, 0.84  # to launch, fill the stages and store a tile; to load a row of a step
TWO_DOTS_COST = 1.14  # of a tile whose tokens are no power of two

# The cluster kernel
START_US, ROW_NS = 3.17, 0.49
SMALL_BOX_NS, LEAST_STEP_NS = 17.0, 90.0  # the producers' instructions
TRIP_NS = 905.0
SPLIT_ELEMENT_US = 1.7e-4
SPLIT_L2_BYTES_PER_US = 9.5e6  # neighbours are at different places along K
SWAPPED_COST, LARGE = 1.02, 2048  # of a swapped tile, where M and N are both over that


class Tile(NamedTuple):
    kernel: str
    rows: int  # of the accumulator
    columns: int
    swapped: bool  # its rows are features
    splits: int = 1


_Waves = tuple[int, float, float]  # how many tiles, their steps' time to the fourth power, and the time between them


def _together(a: float, b: float, c: float = 0.0) -> float:
    return (a**4 + b**4 + c**4) ** 0.25


@functools.lru_cache(4096)
def _cluster_waves(tile: Tile, loaded_rows: float, tiles: int, k: int, sms: int) -> tuple[float, list[_Waves]]:
    """Return the time to start, and the whole waves and the last. Many lengths share these, so they are kept."""
    _, rows, columns, _, splits = tile
    late, part = last_wave(tiles, sms, columns)
    trip_ns, next_tile_us = TRIP_NS / (stage_count(rows, columns, splits) - 1), NEXT_TILE_US * (rows / 128) ** 2
    found, steps = [], -(-k // (DEPTH * splits))
    for waves, width, count in ((tiles // sms or 1, columns, tiles - late), (1, part, late)):
        if count:
            loads_ns = max(ROW_NS * (loaded_rows + width) + SMALL_BOX_NS * (width % 32 // 8), LEAST_STEP_NS)
            step_ns = _together(MMA_NS * rows * width, loads_ns, trip_ns)
            found.append((count, (waves * steps * step_ns / 1000) ** 4, waves * next_tile_us))
    return START_US - next_tile_us + (SPLIT_ELEMENT_US * rows * columns if splits > 1 else 0), found


def estimate_us(m: int, n: int, k: int, tile: Tile, sms: int) -> float:
    """Estimate a cold call. Each new length waits for a dozen of these, so `_together` is partly written out."""
    kernel, rows, columns, swapped, splits = tile
    all_rows, all_columns = (n, m) if swapped else (m, n)
    row_tiles, column_tiles = -(-all_rows // rows), -(-all_columns // columns)
    tiles = row_tiles * column_tiles * splits
    loaded_rows = rows + MISSING_ROW_COST * (rows - all_rows) ** 2 if rows > all_rows else rows
    l2_bytes = 2 * (all_rows * column_tiles + all_columns * row_tiles) * k
    l2_us = l2_bytes / (SPLIT_L2_BYTES_PER_US if splits > 1 else L2_BYTES_PER_US)
    memory_us = ((2 * (m + n) * k / DRAM_BYTES_PER_US) ** 4 + l2_us**4) ** 0.25

    if kernel != "cluster":
        step_ns = _together(MMA_NS * rows * columns, TRITON_ROW_NS * (loaded_rows + columns))
        step_ns *= TWO_DOTS_COST if columns & (columns - 1) else 1
        return TRITON_START_US + _together(-(-tiles // sms) * -(-k // (DEPTH * splits)) * step_ns / 1000, memory_us)

    total, waves = _cluster_waves(tile, loaded_rows, tiles, k, sms)
    for count, steps_us4, between_us in waves:
        total += (steps_us4 + (memory_us * count / tiles) ** 4) ** 0.25 + between_us
    return total * SWAPPED_COST if swapped and m > LARGE and n > LARGE else total


def gemv_us(k: int, programs: int, sms: int) -> float:
    """Estimate the streaming kernel where its programs are too few to keep DRAM busy."""
    return 1.7 + 7.2e-4 * k * (1 if 2 * programs <= sms else 1.8)
