"""How long a tiling of a product takes, near enough to rank them.

Waves of tiles take a step along K in the time of their wgmmas or of their loads, and the whole call in the time of its
steps, of DRAM or of L2. Limits that lie close together add up in part. The constants are a least-squares fit to about
1,400 cold calls on an H100, of 150 shapes; at those the tiling with the least estimate is 1% slower than the best.
"""

from typing import NamedTuple

from floorline.kernels.gemm.tiling import DEPTH, last_wave

START_US = {"cluster": 2.88, "tma": 2.68, "pointers": 2.68}  # to launch, fill a pipeline and store a tile
MMA_NS = 0.02  # in a step, for each element of the accumulator, when all SMs work
POWER_EXPONENT = 0.18  # idle SMs leave their share of the power limit to the others
LOAD_NS = {"cluster": 0.70, "tma": 0.735, "pointers": 0.735}  # in a step, for each row of either operand
MISSING_ROW_COST = 0.6  # extra, for a row outside the tensor
UNPAIRED_COST = 0.085  # extra, where neighbouring programs do not always load the same weights
SMALL_BOX_NS = 7.2
LEAST_STEP_NS = 84.0  # the producers' instructions
TWO_DOTS_COST = 0.094  # extra, for a TMA tile whose tokens are no power of two
NEXT_TILE_US = 0.45  # for a tile of 128 rows
SPLIT_US, SPLIT_ELEMENT_US = 0.44, 1.3e-4
DRAM_BYTES_PER_US, L2_BYTES_PER_US = 3.13e6, 20e6


class Tile(NamedTuple):
    kernel: str
    rows: int  # of the accumulator
    columns: int
    swapped: bool  # its rows are features
    splits: int = 1


def estimate_us(m: int, n: int, k: int, tile: Tile, sms: int) -> float:
    kernel, rows, columns, swapped, splits = tile
    all_rows, all_columns = (n, m) if swapped else (m, n)
    row_tiles, column_tiles = -(-all_rows // rows), -(-all_columns // columns)
    token_tiles, feature_tiles = (column_tiles, row_tiles) if swapped else (row_tiles, column_tiles)
    tiles, is_cluster = row_tiles * column_tiles * splits, kernel == "cluster"
    late, part = last_wave(tiles, sms, columns)
    waves, part = tiles // sms or 1, (part if is_cluster else columns) if late else 0

    busy = all_rows * all_columns * splits / (sms * rows * (waves * columns + part))
    mma_ns = MMA_NS * rows * busy**POWER_EXPONENT
    load_ns = LOAD_NS[kernel] * (1 + UNPAIRED_COST * (token_tiles % 2) / (token_tiles or 1) ** 0.5)
    loaded_rows, step_ns = rows + MISSING_ROW_COST * max(0, rows - all_rows), 0.0
    for count, width in ((waves, columns), (1, part))[: 2 if part else 1]:
        loads = load_ns * (loaded_rows + width)
        if is_cluster:
            loads = max(loads + SMALL_BOX_NS * (width % 32 // 8), LEAST_STEP_NS)
        step_ns += count * ((mma_ns * width) ** 4 + loads**4) ** 0.25
    sm_us = step_ns * -(-k // (DEPTH * splits)) / 1000 + NEXT_TILE_US * (waves - (not part)) * (rows / 128) ** 2
    if not is_cluster and columns & (columns - 1):
        sm_us *= 1 + TWO_DOTS_COST

    dram_us = 2 * (m + n) * k / DRAM_BYTES_PER_US
    l2_us = 2 * (m * feature_tiles + n * ((token_tiles + 1) // 2)) * k / L2_BYTES_PER_US
    merge_us = SPLIT_US + SPLIT_ELEMENT_US * rows * columns if splits > 1 else 0
    return START_US[kernel] + (sm_us**4 + dram_us**4 + l2_us**4) ** 0.25 + merge_us
