"""Choosing a tile.

A product with few rows is bound by streaming the weights, and one with thousands by the tensor cores. In between, the
limit is how fast an SM takes in its operands, about 56 bytes a cycle. One estimate covers all three: waves of tiles,
each taking as long as the slower of its products and its loads.
"""

import functools
from dataclasses import astuple, dataclass, replace
from typing import Any

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2

FLOPS_PER_CYCLE = 4096  # of one H100 SM
LOAD_BYTES_PER_CYCLE = 56
CYCLES_PER_TILE = 3000  # to fill the pipeline and store the result
# TMA fills a row outside the tensor with zeros five times more slowly than it loads one.
MISSING_ROW_COST = 5


@dataclass(frozen=True)
class Problem:
    length: int  # M
    n: int
    k: int
    aligned: bool  # every row starts at an address divisible by 16, as TMA needs


@dataclass(frozen=True)
class Plan:
    kernel: str  # "pointers" (any layout, SM80), "tma", or "persistent" (Gluon)
    rows: int  # of A in a tile; for "tma" with `transposed`, the sum of one or two powers of two
    columns: int
    depth: int  # of K in a pipeline stage
    stages: int
    warps: int = 4
    transposed: bool = False  # B is the 64-row operand of wgmma, and A the one that may be as narrow as 8
    splits: int = 1  # of K, for "pointers"
    tma_store: bool = False
    group: int = 16
    pieces: int = 4
    skip: bool = False
    balance: bool = False

    @property
    def implementation(self) -> str:
        return "hopper" if self.kernel == "persistent" else "triton"


def _staged(kernel: str, rows: int, columns: int, depth: int, device: Device, **more: Any) -> Plan:
    """With as many stages as shared memory holds. The Gluon kernel keeps 32 KiB of it for its epilogue."""
    room = device.shared_bytes - 512 - (2**15 if kernel == "persistent" else 0)
    most = 12 if device.sm == (9, 0) and kernel != "pointers" else 4
    return Plan(kernel, rows, columns, depth, min(most, room // (2 * (rows + columns) * depth)), **more)


@functools.cache
def _tiles(device: Device, aligned: bool) -> list[Plan]:
    if not aligned or device.sm != (9, 0):
        shapes = [(16, 32, 256, 4), (32, 64, 128, 4), (64, 64, 64, 4), (128, 128, 32, 8)]
        return [_staged("pointers", *shape[:3], device, warps=shape[3]) for shape in shapes]
    # A step of the TMA kernel costs at least 0.2 us whatever its size, so small tiles take deep steps.
    narrow = [(16, 64, 256), (32, 64, 256), (64, 64, 128), (80, 64, 128), (96, 64, 128), (128, 64, 64)]
    narrow += [(16, 128, 128), (32, 128, 128), (64, 128, 64)]
    wide = [(80, 128, 128), (96, 128, 128), (128, 128, 64), (160, 128, 64), (192, 128, 64)]
    wide += [(144, 256, 64), (160, 256, 64), (192, 256, 64)]
    return [
        *(_staged("tma", *shape, device, transposed=True) for shape in narrow),
        _staged("persistent", 128, 256, 64, device),
        *(_staged("tma", *shape, device, warps=8, transposed=True, tma_store=True) for shape in wide),
        _staged("tma", 128, 256, 64, device, warps=8, tma_store=True),
    ]


def _tile_count(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.length, plan.rows) * ceil_div(problem.n, plan.columns)


def _cycles(problem: Problem, plan: Plan, device: Device) -> float:
    missing = max(0, plan.rows - problem.length) if plan.kernel != "pointers" else 0
    loading = 2 * (plan.rows + plan.columns + (MISSING_ROW_COST - 1) * missing) / LOAD_BYTES_PER_CYCLE
    multiplying = 2 * plan.rows * plan.columns / FLOPS_PER_CYCLE
    waves = ceil_div(_tile_count(problem, plan) * plan.splits, device.multiprocessors)
    per_tile = max(loading, multiplying) * problem.k / plan.splits + CYCLES_PER_TILE
    if plan.kernel == "persistent":  # later tiles find the pipeline full
        return waves * per_tile - 0.6 * CYCLES_PER_TILE * (waves - 1) + 500
    return waves * per_tile


def _split(problem: Problem, device: Device) -> Plan | None:
    """For a product whose tiles would leave three quarters of the SMs idle."""
    plan = min(_tiles(device, False)[:3], key=lambda tile: _cycles(problem, tile, device))
    splits = min(device.multiprocessors // max(1, _tile_count(problem, plan)), problem.k // 1024, 16)
    return replace(plan, splits=next_power_of_2(splits + 1) // 2) if splits >= 4 else None


def _ranked(problem: Problem, device: Device) -> list[Plan]:
    ranked = sorted(_tiles(device, problem.aligned), key=lambda plan: _cycles(problem, plan, device))
    split = _split(problem, device)
    return [split, *ranked] if split else ranked


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        rows, columns, depth = (min(max(16, next_power_of_2(size)), 1024) for size in astuple(problem)[:3])
        return Plan("pointers", rows, columns, depth, 1)
    return next(plan for plan in _ranked(problem, device) if plan.implementation == "triton")


def default(problem: Problem, device: Device) -> Plan:
    return _ranked(problem, device)[0] if device.is_gpu else portable(problem, device)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    """The tiles that the estimate puts near the best, and the Gluon kernel always."""
    ranked = _ranked(problem, device)
    limit = 1.3 * min(_cycles(problem, plan, device) for plan in ranked if plan.splits == 1)
    return [
        plan
        for plan in ranked
        if _cycles(problem, plan, device) <= limit or plan.splits > 1 or plan.kernel == "persistent"
    ]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return 4 * plan.splits * problem.length * problem.n if plan.splits > 1 else 0
