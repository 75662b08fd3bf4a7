"""Choosing a GEMM kernel and its tile: list the tilings that fill the SMs, and take the one that `cost.py` favours."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from floorline.hardware.device import Device
from floorline.kernels.gemm.cost import Tile, estimate_us, gemv_us
from floorline.kernels.gemm.tiling import DEPTH, MAX_COLUMNS, MAX_SPLIT_COLUMNS, stage_count
from floorline.kernels.parts.gemv_warps import gemv_warps
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T
from floorline.kernels.runtime.untraced import untraced


class Args(Arguments[T]):
    A: T
    B: T
    bias: T | None
    residual: T | None
    C: T
    constant_weights: bool


@dataclass(frozen=True)
class Problem:
    length: int  # M
    n: int
    k: int
    aligned: bool  # rows of A and B start at addresses divisible by 16. If 8 divides N, so do the other tensors'


@dataclass(frozen=True)
class Plan:
    kernel: str  # in Triton, "pointers" (any layout, SM80) or "tma"; in Gluon, "gemv" or "cluster"
    rows: int  # tokens of a tile, unless it is swapped. For the TMA kernel, the sum of one or two powers of two
    columns: int
    depth: int  # of K in a step
    stages: int
    warps: int = 4
    splits: int = 1  # of K; "pointers" and "cluster" only
    programs: int = 0  # the most that the cluster kernel starts, unless it splits K
    swapped: bool = False  # the cluster kernel's rows are features, and its columns tokens

    @property
    def implementation(self) -> str:
        return "hopper" if self.kernel in ("gemv", "cluster") else "triton"


# Depth and warps, by tokens and features. A step of the TMA kernel takes 0.2 us or more, so small tiles go deep.
_TRITON_TILES = {
    "pointers": {(16, 32): (256, 4), (32, 64): (128, 4), (64, 64): (64, 4), (128, 128): (32, 8)},
    "tma": {
        **{(tokens, 64): (256, 4) for tokens in (16, 32)},
        **{(tokens, 64): (128, 4) for tokens in (64, 80, 96)},
        **{(128, features): (64, 4) for features in (64, 128)},
        (256, 128): (64, 8),
    },
}


def row_blocks(plan: Plan) -> tuple[int, int]:
    """Split a tile's rows into a power of two and the rest."""
    first = 1 << (plan.rows.bit_length() - 1)
    return first, plan.rows - first


def tile_count(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.length, plan.rows) * ceil_div(problem.n, plan.columns)


@functools.cache
def triton_tiles(kernel: str) -> tuple[Tile, ...]:
    return tuple(Tile(kernel, features, tokens, swapped=True) for tokens, features in _TRITON_TILES[kernel])


@functools.cache
def plan_of(tile: Tile, device: Device) -> Plan:
    """Give a tile as many stages as shared memory holds."""
    kernel, rows, columns, swapped, splits = tile
    if kernel == "cluster":
        stages = stage_count(rows, columns, splits)
        return Plan(kernel, rows, columns, DEPTH, stages, 8, splits, device.multiprocessors, swapped)
    depth, warps = _TRITON_TILES[kernel][columns, rows]
    stages = min(9 if kernel == "tma" else 4, (device.shared_bytes - 512) // (2 * (rows + columns) * depth))
    return Plan(kernel, columns, rows, depth, stages, warps)


@functools.lru_cache(4096)
def _column_counts(rows: int, row_tiles: int, fewest: int, sms: int) -> tuple[int, ...]:
    """Return how many tiles side by side fill the fewest waves or one more, and the `fewest` that cover the columns."""
    waves = ceil_div(row_tiles * fewest, sms)
    if rows == 64 and waves > 2 and row_tiles > 1:
        return ()
    counts = {waves * sms // row_tiles}
    if waves > 1 or rows == 256:
        counts |= {(waves + 1) * sms // row_tiles, fewest}
    return tuple(counts)


def _split_tiles(m: int, n: int, splits: int, sms: int) -> Iterator[Tile]:
    """Yield the tiles that fill one wave of clusters. Two equal tiles of features beat three unequal ones."""
    # A cluster lies within one group of 16 or 18 SMs, so large ones leave some unused.
    clusters = (sms if splits == 2 else sms * 10 // 11) // splits
    for rows in (64, 128):
        column_tiles = clusters // ceil_div(m, rows)
        if column_tiles == 3 and 192 < n <= 256 and splits > 2:
            if rows == 64:
                yield Tile("cluster", 128, 64, True, splits)
        elif column_tiles * MAX_SPLIT_COLUMNS >= n and rows < 2 * max(m, 33):
            yield Tile("cluster", rows, ceil_div(n, 32 * column_tiles) * 32, False, splits)
    pairs = clusters // 2
    if splits == 4 and 128 < n <= 256 and 64 * pairs < m <= 96 * pairs:
        yield Tile("cluster", 128, ceil_div(m, 8 * pairs) * 8, True, splits)


def _cluster_tiles(m: int, n: int, k: int, sms: int) -> Iterator[Tile]:
    """Yield, for each height, the narrowest tiles that need the fewest waves or one more, and the widest."""
    if ceil_div(m, 128) * ceil_div(n, 256) >= 7 * sms and -m % 128 <= 0.03 * m:
        yield Tile("cluster", 128, 256, False)  # the power limit binds, not the last wave, and this draws the least
        return
    for swapped, all_rows, all_columns in ((False, m, n), (True, n, m)):
        for rows, most in MAX_COLUMNS.items():
            if rows < 2 * all_rows or (swapped and rows == 64):
                row_tiles, fewest = -(-all_rows // rows), -(-all_columns // most)
                for count in _column_counts(rows, row_tiles, fewest, sms):
                    columns = -(-all_columns // (8 * count)) * 8
                    if rows == 64 and columns in (56, 88) and not swapped:  # three small boxes cost more than a large
                        columns += 8
                    yield Tile("cluster", rows, columns, swapped)
    for splits in (2, 4, 8):
        if k >= 4 * DEPTH * splits:
            yield from _split_tiles(m, n, splits, sms)


def _ranked(problem: Problem, tiles: list[Tile] | tuple[Tile, ...], device: Device) -> list[Tile]:
    m, n, k = max(problem.length, 1), max(problem.n, 1), problem.k
    return sorted(tiles, key=lambda tile: estimate_us(m, n, k, tile, device.multiprocessors))


def _has_tma(problem: Problem, device: Device) -> bool:
    return problem.aligned and device.sm == (9, 0)


def _small_tma_tiles(m: int, n: int, k: int, sms: int) -> Iterator[Tile]:
    """Yield the TMA kernel's tiles that may beat the cluster kernel by their deeper steps: small ones, in one wave."""
    for tile in triton_tiles("tma") if m <= 256 or (m <= 1024 and k <= 4096) else ():
        count = ceil_div(n, tile.rows) * ceil_div(m, tile.columns)
        if tile.rows == 64 and tile.columns <= max(m, 16) and (0.9 * sms if tile.columns > 80 else 0) < count <= sms:
            yield tile


def _hopper_tiles(problem: Problem, device: Device) -> list[Tile]:
    sizes = problem.length, problem.n, problem.k, device.multiprocessors
    if not (_has_tma(problem, device) and all(sizes) and problem.n % 8 == 0):  # the result leaves 16 bytes at a time
        return []
    return _ranked(problem, [*_cluster_tiles(*sizes), *_small_tma_tiles(*sizes)], device)


def _gemv_is_behind(problem: Problem, programs: int, depth: int, sms: int) -> bool:
    """Tell whether the streaming kernel loses to tiles, though it has programs enough."""
    m, n, k = problem.length, problem.n, problem.k
    if m > 8 and 2 * sms < programs < 2.25 * sms:  # each has half the warps, and too few loads are in flight
        return True
    if m <= 12 or min(n, k) < 2048 or n > 64 * sms:
        return False
    # Every program also reads all the tokens, which leaves no slack for a ragged last wave or step.
    return programs * k < 0.9 * ceil_div(programs, sms) * sms * ceil_div(k, depth) * depth


def _gemv(problem: Problem, device: Device) -> list[Plan]:
    """Return the streaming kernel's plan where it leads: for 16 tokens or fewer, or for very few outputs."""
    m, sms = problem.length, device.multiprocessors
    programs = ceil_div(m, 16) * ceil_div(problem.n, 16)
    if not (_has_tma(problem, device) and problem.k % 8 == 0) or (m > 16 and programs > sms):
        return []
    warps = gemv_warps(programs, device)
    behind = _gemv_is_behind(problem, programs, 128 * warps, sms)
    if behind or m > 16 or 2 * programs <= sms:
        tiles = _hopper_tiles(problem, device)
        if tiles and (
            behind or estimate_us(m, problem.n, problem.k, tiles[0], sms) < gemv_us(problem.k, programs, sms)
        ):
            return []
    return [Plan("gemv", 8 if m <= 8 else 16, 16, 128 * warps, 1, warps)]


def _portable_plans(problem: Problem, device: Device) -> list[Plan]:
    """Rank the Triton tiles. Split-K leads if the tiles alone would leave three quarters of the SMs idle."""
    plans = [plan_of(tile, device) for tile in _ranked(problem, triton_tiles("pointers"), device)]
    splits = min(device.multiprocessors // max(1, tile_count(problem, plans[0])), problem.k // 1024, 16)
    split = [replace(plans[0], splits=next_power_of_2(splits + 1) // 2)] if splits >= 4 else []
    if _has_tma(problem, device):
        plans = [plan_of(tile, device) for tile in _ranked(problem, triton_tiles("tma"), device)]
    return split + plans


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        rows, columns, depth = (min(max(16, next_power_of_2(n)), 1024) for n in (problem.length, problem.n, problem.k))
        return Plan("pointers", rows, columns, depth, stages=1)
    return _portable_plans(problem, device)[0]


@untraced
def default(problem: Problem, device: Device) -> Plan:
    if gemv := _gemv(problem, device):
        return gemv[0]
    tiles = _hopper_tiles(problem, device)
    return plan_of(tiles[0], device) if tiles else portable(problem, device)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    """Return the default, the six tilings with the least estimates, and the best two in plain Triton."""
    tiled = [plan_of(tile, device) for tile in _hopper_tiles(problem, device)[:6]]
    return [*dict.fromkeys(_gemv(problem, device) + tiled + _portable_plans(problem, device)[:2])]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return 4 * plan.splits * problem.length * problem.n if plan.kernel == "pointers" and plan.splits > 1 else 0


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return device.multiprocessors // 4 * max(tokens for tokens, _ in _TRITON_TILES["pointers"])
