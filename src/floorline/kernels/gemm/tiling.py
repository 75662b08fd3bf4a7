"""The limits of the cluster kernel's tiles, which its planner and its launch share."""

from floorline.kernels.planning import ceil_div

DEPTH = 64  # of K in a stage
MAX_COLUMNS = {64: 256, 128: 256, 256: 160}  # by a tile's rows. Registers and four stages allow no more
MAX_SPLIT_COLUMNS = 128
MIN_PART_COLUMNS = 32
MAX_STAGES = 16
SHARED_BYTES = 226 * 1024
HEADER_BYTES = 9 * 1024  # the barriers, and 1 KiB for each consumer warp's epilogue


def stage_count(rows: int, columns: int, splits: int) -> int:
    """Return how many stages shared memory holds. With splits, it also takes in the others' fp32 sums."""
    sums = 4 * rows * ceil_div(columns, max(32, 8 * splits)) * max(32, 8 * splits) if splits > 1 else 0
    return min(MAX_STAGES, (SHARED_BYTES - 128 - HEADER_BYTES - sums) // (2 * DEPTH * (rows + columns)))


def last_wave(tiles: int, clusters: int, columns: int) -> tuple[int, int]:
    """Return the tiles that follow the whole waves, and the columns of the parts into which those are cut."""
    late = tiles % clusters if tiles > clusters else 0
    parts = min(clusters // late, ceil_div(columns, MIN_PART_COLUMNS)) if late else 1
    return late, ceil_div(columns, 8 * parts) * 8
