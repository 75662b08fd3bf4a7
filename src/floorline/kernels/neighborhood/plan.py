"""Choosing a kernel and a tile, by the keys that it visits for each one that it needs."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2

Triple = tuple[int, int, int]  # along T, Y and X

PATCH = 4  # a warp of the Gluon kernel has this many queries along Y and along X
RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each program
START_FRAMES = 2.0  # what starting a run costs, in frames of queries


@dataclass(frozen=True)
class Problem:
    length: int  # B
    grid: Triple
    heads: int
    size: int
    window: Triple
    native: bool  # bf16, with every head's vector at an address divisible by 16


@dataclass(frozen=True)
class Plan:
    implementation: str
    frames: int  # of queries that a program holds at a time
    rows: int
    columns: int
    warps: int
    keys: int = 16  # in a step
    programs: int = 0  # that the GPU holds at once; "hopper" only
    together: int = 2
    band: int = 6
    unrolled: int = 0
    runs: int = 0
    halved: int = 0
    spare: int = 0
    feed: int = 2


class March(NamedTuple):
    """The constants of the Gluon kernel."""

    kt: int
    ky: int
    kx: int
    warps: int  # groups x down x across
    groups: int
    down: int
    across: int
    depth: int  # frames of queries that a warp holds
    rows: int  # of the program's halo
    columns: int
    strip: int  # columns of a warp's halo that its keys go down together
    steps: int  # of 16 keys in a warp's halo
    frame_bytes: int  # of the halo's keys, or of its values
    bytes: int  # of shared memory: two frames of each, then each warp's table, then its next queries
    unrolled: int


def march(window: Triple, plan: Plan) -> March:
    (kt, ky, kx), down, across = window, plan.rows // PATCH, plan.columns // PATCH
    groups, rows, columns = plan.warps // (down * across), plan.rows + ky - 1, plan.columns + kx - 1
    steps, frame_bytes = ceil_div((ky + PATCH - 1) * (kx + PATCH - 1), 16), 128 * rows * columns
    size = 4 * frame_bytes + 128 * plan.warps * (steps + PATCH * PATCH) + 128
    strip, depth = math.gcd(columns, kx + PATCH - 1, 8), plan.frames // groups
    return March(
        kt,
        ky,
        kx,
        plan.warps,
        groups,
        down,
        across,
        depth,
        rows,
        columns,
        strip,
        steps,
        frame_bytes,
        size,
        plan.unrolled,
    )


class Relay(NamedTuple):
    kt: int
    ky: int
    kx: int
    frames: int
    side: int
    halved: int
    rows: int
    columns: int
    blocks: int
    steps: int
    stages: int
    ahead: int
    spare: int
    feed: int


def relay(window: Triple, plan: Plan) -> Relay:
    rows, columns = plan.rows + window[1] - 1, plan.columns + window[2] - 1
    blocks, steps = (rows * columns + 47) // 64, ceil_div(rows * columns, 64)
    stages = min(4, 24 // (2 * blocks + 1))
    return Relay(*window, plan.frames // 3, plan.rows, plan.halved, rows, columns, blocks, steps, stages, plan.unrolled, plan.spare, plan.feed)


RELAY = Plan("hopper", 12, 4, 4, 16, 64, 132, 1, 12)
FLAT = Plan("hopper", 3, 8, 8, 16, 64, 132, 2, 6, halved=1)


def _columns(problem: Problem, plan: Plan) -> int:
    """Tiles in one frame of every sequence and head."""
    _, y, x = problem.grid
    return problem.length * problem.heads * ceil_div(y, plan.rows) * ceil_div(x, plan.columns)


def run_count(problem: Problem, plan: Plan) -> int:
    """Into how many programs the frames are cut. Where runs can be of any length, as many as end soonest."""
    frames = problem.grid[0]
    if plan.warps == 16:
        start = 1.5 if plan.frames == 3 else 7
        return plan.runs or min(
            range(1, min(max(1, frames // plan.frames), 32) + 1),
            key=lambda runs: ceil_div(runs * _columns(problem, plan), plan.programs) * (frames / runs + start),
        )
    if plan.implementation != "hopper" or plan.frames != problem.window[0]:
        return ceil_div(frames, plan.frames)
    if plan.runs:
        return min(plan.runs, frames // plan.frames)

    def time(runs: int) -> float:
        return ceil_div(runs * _columns(problem, plan), plan.programs) * (frames / runs + START_FRAMES)

    return min(range(1, min(frames // plan.frames, 32) + 1), key=time)


def program_count(problem: Problem, plan: Plan) -> int:
    return _columns(problem, plan) * run_count(problem, plan)


def padded_size(problem: Problem) -> int:
    return max(16, next_power_of_2(problem.size))


@functools.cache
def _boxes(window: Triple, queries: int) -> list[Triple]:
    """With sides that are powers of two, the smallest halo first."""
    sides = [1 << power for power in range(queries.bit_length())]
    boxes = [(t, y, x) for t, y, x in itertools.product(sides, repeat=3) if t * y * x == queries]
    return sorted(boxes, key=lambda box: math.prod(side + k - 1 for side, k in zip(box, window, strict=True)))


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        frames, rows, columns = (
            min(next_power_of_2(n), most) for n, most in zip(problem.grid, (4, 16, 16), strict=True)
        )
        return Plan("triton", max(frames, 16 // (rows * columns)), rows, columns, warps=4, keys=1024)
    return Plan("triton", *_boxes(problem.window, 64)[0], warps=4, keys=64 if problem.size <= 64 else 32)


@functools.cache
def _marches(window: Triple, device: Device) -> list[Plan]:
    """Those that fit in shared memory with eight warps on an SM, the likeliest first."""
    depth, plans = min(window[0], 3), []
    for groups, rows, columns in ((1, 8, 8), (1, 8, 16), (1, 16, 8), (2, 8, 8)):
        plan = Plan("hopper", groups * depth, rows, columns, groups * rows * columns // PATCH**2)
        resident = (device.shared_bytes + RESERVED_BYTES) // (march(window, plan).bytes + RESERVED_BYTES)
        if plan.frames <= window[0] and resident * plan.warps >= 8:
            plans.append(replace(plan, programs=device.multiprocessors * 8 // plan.warps))
    return plans


def candidates(problem: Problem, device: Device) -> list[Plan]:
    fast = device.sm == (9, 0) and problem.native and problem.size == 64
    return [*(_marches(problem.window, device) if fast else ()), portable(problem, device)]


def default(problem: Problem, device: Device) -> Plan:
    return candidates(problem, device)[0]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return 0


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return 0
