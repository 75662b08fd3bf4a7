"""Choosing the router GEMM's tile and its splits of K, the width.

Past a few tokens the GEMM is bound by how fast an SM takes in its operands, so the estimate is waves of tiles, each
as long as its loads and its partial sums. Splits fill the SMs that the tiles alone would leave idle.
"""

import functools
from dataclasses import dataclass, replace

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

LOAD_BYTES_PER_CYCLE = 56  # of one SM
PARTIAL_BYTES_PER_CYCLE = 12  # written, and then read by the top-k
START_CYCLES = 3000
SPLIT_CYCLES = 50  # that each split adds to the top-k
FEW_TOKENS = 16  # tokens, up to which pointers save the fetch of TMA's descriptors
HOPPER_TOKENS = 256  # tokens: at 192, four warps select a token 0.3 us sooner than one, and at 384 no sooner
DIRECT_DEPTH = 1024  # eight warps of 128

# (rows, columns, depth, the splits to choose from).
_POINTER_TILES = ((16, 32, 128, (10,)), (64, 64, 64, (1, 5)))
_TMA_TILES = (
    (16, 64, 256, (5,)),
    (32, 64, 256, (5,)),
    (64, 64, 128, (5,)),
    (96, 64, 128, (1, 2, 5)),
    (192, 64, 64, (2,)),
    (192, 128, 64, (1, 2)),
)


class Args(Arguments[T]):
    x: T
    weight: T
    bias: T | None
    ids: T
    weights: T
    top_k: int
    scale: float
    scoring: str


@dataclass(frozen=True)
class Problem:
    length: int  # M
    experts: int
    width: int
    top_k: int
    aligned: bool  # rows of x and of the weight start at addresses divisible by 16, as TMA needs


@dataclass(frozen=True)
class Plan:
    rows: int  # tokens; with TMA, the sum of one or two powers of two
    columns: int  # experts
    depth: int  # of the width in a pipeline stage
    splits: int
    stages: int
    tma: bool = False
    overlapped: bool = False  # the top-k starts while the GEMM runs, which needs SM90
    tokens: int = 1  # of one program of the top-k
    implementation: str = "triton"  # "hopper" has its own top-k, and without TMA its own GEMM


def _tiles(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.length, plan.rows) * ceil_div(problem.experts, plan.columns)


def _cycles(problem: Problem, plan: Plan, device: Device) -> float:
    depth = ceil_div(problem.width, plan.depth * plan.splits) * plan.depth
    loading = 2 * (plan.rows + plan.columns) * depth / LOAD_BYTES_PER_CYCLE
    per_tile = START_CYCLES + loading + 4 * plan.rows * plan.columns / PARTIAL_BYTES_PER_CYCLE
    return ceil_div(_tiles(problem, plan) * plan.splits, device.multiprocessors) * per_tile + SPLIT_CYCLES * plan.splits


@functools.cache
def _plans(tma: bool, device: Device) -> tuple[Plan, ...]:
    """Return a plan for each tile and number of splits, with as many stages as pay and shared memory holds."""
    room, most, plans = device.shared_bytes - 512, 6 if tma else 4, []
    for rows, columns, depth, choices in _TMA_TILES if tma else _POINTER_TILES:
        stages = min(most, 1024 // depth, room // (2 * (rows + columns) * depth))
        plans += [Plan(rows, columns, depth, splits, stages, tma, device.sm >= (9, 0)) for splits in choices]
    return tuple(plans)


def _portable_plans(problem: Problem, device: Device) -> list[Plan]:
    """Return the four plans with the lowest estimates."""
    if not device.is_gpu:
        sizes = (problem.length, problem.experts, problem.width)
        rows, columns, depth = (min(max(16, next_power_of_2(n)), 512) for n in sizes)
        return [Plan(rows, columns, depth, splits=1, stages=1, tokens=rows)]
    tma = problem.aligned and device.sm == (9, 0) and problem.length > FEW_TOKENS
    useful = (p for p in _plans(tma, device) if p.splits == 1 or _tiles(problem, p) < device.multiprocessors)
    return sorted(useful, key=lambda plan: _cycles(problem, plan, device))[:4]


def portable(problem: Problem, device: Device) -> Plan:
    return _portable_plans(problem, device)[0]


def candidates(problem: Problem, device: Device) -> list[Plan]:
    plans = _portable_plans(problem, device)
    if device.sm != (9, 0) or not problem.aligned or problem.length > HOPPER_TOKENS:
        return plans
    if problem.length > FEW_TOKENS:
        return [replace(plans[0], implementation="hopper"), *plans]
    splits = min(ceil_div(problem.width, DIRECT_DEPTH), 8)
    direct = Plan(FEW_TOKENS, 16, DIRECT_DEPTH, splits, stages=1, overlapped=True, implementation="hopper")
    return [direct, *plans] if problem.width % 8 == 0 else plans


def default(problem: Problem, device: Device) -> Plan:
    return candidates(problem, device)[0]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return 4 * plan.splits * problem.length * problem.experts


def longest_with_workspace(problem: Problem, device: Device) -> int:
    """The need can fall where a longer call gets fewer splits, and past a wave of tiles there are none."""
    return device.multiprocessors * max(rows for rows, *_ in _TMA_TILES)
