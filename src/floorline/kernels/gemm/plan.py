"""Choosing a GEMM kernel and its tile.

A product with few rows is bound by streaming the weights, and one with thousands by the tensor cores. In between, the
limit is how fast an SM takes in its operands. One estimate covers all three: waves of tiles, each taking as long as the
slower of its wgmmas and its loads.
"""

import functools
from dataclasses import dataclass, replace

from floorline.hardware.device import Device
from floorline.kernels.parts.gemv_warps import gemv_warps
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

FLOPS_PER_CYCLE = 4096  # of one H100 SM
LOAD_BYTES_PER_CYCLE = 56
START_CYCLES = 4000  # to fill a pipeline and store a tile
EPILOGUE_CYCLES = 1500  # the part of that which the persistent kernel pays for each tile
MISSING_ROW_COST = 5  # TMA fills a row outside the tensor this many times more slowly than it loads one
WGMMA_ROWS = 64  # a wgmma with fewer rows of A takes as long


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
    aligned: bool  # every row starts at an address divisible by 16, as TMA needs


@dataclass(frozen=True)
class Plan:
    # "pointers" (any layout, SM80), "tma", "persistent" (Gluon), or "persistent+tma": whole waves in the Gluon kernel
    # and the remaining rows in the tile given here.
    kernel: str
    rows: int  # for the TMA kernel, the sum of one or two powers of two
    columns: int
    depth: int  # of K in a pipeline stage
    stages: int
    warps: int = 4
    splits: int = 1  # of K; "pointers" only
    programs: int = 0  # of the persistent kernel

    @property
    def implementation(self) -> str:
        return "hopper" if self.programs or self.kernel == "gemv" else "triton"


PERSISTENT = Plan("persistent", rows=128, columns=256, depth=64, stages=4, warps=8)

# (rows, columns, depth, warps). A step of the TMA kernel takes 0.2 us or more, so small tiles take deep steps.
_POINTER_TILES = ((16, 32, 256, 4), (32, 64, 128, 4), (64, 64, 64, 4), (128, 128, 32, 8))
_TMA_TILES = (
    *((rows, 64, 256, 4) for rows in (16, 32)),
    *((rows, 64, 128, 4) for rows in (64, 80, 96, 160)),
    *((rows, 64, 64, 4) for rows in (128, 192)),
    (64, 128, 128, 4),
    *((rows, 128, 64, 4) for rows in (128, 192)),
    (256, 128, 64, 8),
)


def row_blocks(plan: Plan) -> tuple[int, int]:
    """Split a tile's rows into a power of two and the rest."""
    first = 1 << (plan.rows.bit_length() - 1)
    return first, plan.rows - first


def tile_count(rows: int, problem: Problem, plan: Plan) -> int:
    return ceil_div(rows, plan.rows) * ceil_div(problem.n, plan.columns)


def persistent_rows(problem: Problem, plan: Plan) -> int:
    """Return how many leading rows go to the Gluon kernel."""
    if plan.kernel != "persistent+tma":
        return problem.length if plan.kernel == "persistent" else 0
    whole_waves = tile_count(problem.length, problem, PERSISTENT) // plan.programs
    row_tiles = whole_waves * plan.programs // max(1, ceil_div(problem.n, PERSISTENT.columns))
    return min(problem.length, row_tiles * PERSISTENT.rows)


@functools.cache
def _tiles(kernel: str, device: Device) -> tuple[Plan, ...]:
    """Return a plan for each tile, with as many stages as shared memory holds."""
    shapes, most = (_TMA_TILES, 9) if kernel == "tma" else (_POINTER_TILES, 4)
    room = device.shared_bytes - 512
    return tuple(
        Plan(kernel, rows, columns, depth, min(most, room // (2 * (rows + columns) * depth)), warps)
        for rows, columns, depth, warps in shapes
    )


def _cycles(problem: Problem, plan: Plan, device: Device) -> float:
    sms, leading = device.multiprocessors, persistent_rows(problem, plan)
    cycles = idle = 0.0
    if leading:
        tiles = tile_count(leading, problem, PERSISTENT)
        per_tile = 2 * PERSISTENT.rows * PERSISTENT.columns * problem.k / FLOPS_PER_CYCLE + EPILOGUE_CYCLES
        cycles, idle = START_CYCLES + ceil_div(tiles, sms) * per_tile, -tiles % sms * per_tile
    missing = max(0, plan.rows - problem.length) if plan.kernel != "pointers" else 0
    loading = 2 * (plan.rows + plan.columns + (MISSING_ROW_COST - 1) * missing) / LOAD_BYTES_PER_CYCLE
    mma_rows = sum(max(rows, WGMMA_ROWS) for rows in row_blocks(plan) if rows)
    multiplying = 2 * mma_rows * plan.columns / FLOPS_PER_CYCLE
    per_tile = max(loading, multiplying) * problem.k / plan.splits + START_CYCLES
    # The second kernel starts on the SMs that the first leaves idle.
    tiles = tile_count(problem.length - leading, problem, plan) * plan.splits - int(idle / per_tile)
    cycles += ceil_div(max(tiles, leading < problem.length), sms) * per_tile
    # A second kernel has to gain clearly: at the power limit, an idle SM's share of the power goes to the others.
    return cycles * (1.03 if plan.kernel == "persistent+tma" else 1)


def _split_k(problem: Problem, device: Device) -> list[Plan]:
    """Return a split-K plan if the tiles alone would leave three quarters of the SMs idle."""
    plan = min(_tiles("pointers", device), key=lambda tile: _cycles(problem, tile, device))
    splits = min(device.multiprocessors // max(1, tile_count(problem.length, problem, plan)), problem.k // 1024, 16)
    return [replace(plan, splits=next_power_of_2(splits + 1) // 2)] if splits >= 4 else []


def _ranked(problem: Problem, device: Device) -> list[Plan]:
    plans = list(_tiles("tma" if problem.aligned and device.sm == (9, 0) else "pointers", device))
    if plans[0].kernel == "tma":
        mixed = [replace(plan, kernel="persistent+tma", programs=device.multiprocessors) for plan in plans]
        plans.append(replace(PERSISTENT, programs=device.multiprocessors))
        if 0 < persistent_rows(problem, mixed[0]) < problem.length:
            plans += sorted(mixed, key=lambda plan: _cycles(problem, plan, device))[:3]
    few = []
    if (
        plans[0].kernel == "tma"
        and problem.length <= 16
        and problem.k % 8 == 0
        and (problem.n > 1024 or problem.k < 8192)
    ):
        few = [Plan("gemv", 8 if problem.length <= 8 else 16, 16, 0, 1, gemv_warps(ceil_div(problem.n, 16), device))]
    return few + _split_k(problem, device) + sorted(plans, key=lambda plan: _cycles(problem, plan, device))


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        rows, columns, depth = (min(max(16, next_power_of_2(n)), 1024) for n in (problem.length, problem.n, problem.k))
        return Plan("pointers", rows, columns, depth, stages=1)
    return next(plan for plan in _ranked(problem, device) if plan.implementation == "triton")


def default(problem: Problem, device: Device) -> Plan:
    return _ranked(problem, device)[0] if device.is_gpu else portable(problem, device)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    """Return the four plans with the lowest estimates, and always the Gluon kernel."""
    return [plan for rank, plan in enumerate(_ranked(problem, device)) if rank < 4 or plan.kernel == "persistent"]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return 4 * plan.splits * problem.length * problem.n if plan.splits > 1 else 0


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return device.multiprocessors // 4 * max(rows for rows, *_ in _POINTER_TILES)
