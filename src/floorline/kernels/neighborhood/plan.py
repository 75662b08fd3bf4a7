"""Choosing a kernel and a tile, and laying out the Gluon kernels' shared memory."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2

Triple = tuple[int, int, int]  # along T, Y and X

PATCH = 4  # a warp of a Gluon kernel has this many queries along Y and along X
VECTOR_BYTES = 128
RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each program
WIDEST_WINDOW = 13  # of a Gluon kernel: 128 threads copy a row of a patch's halo, eight to a key
MARCH_TILES = {(8, 8): 1.0, (4, 16): 1.05, (4, 32): 1.15}  # and the relative time of a patch in each, on an H100
START_FRAMES = {"march": 2, "relay": 7}  # what starting a run costs, in frames of queries


@dataclass(frozen=True)
class Problem:
    length: int  # B
    grid: Triple
    heads: int
    size: int
    window: Triple
    native: bool  # bf16, with every vector at an address divisible by 16, and rows under 2 GiB apart


@dataclass(frozen=True)
class Plan:
    kernel: str  # "box" (portable), "march" or "relay"
    frames: int  # of queries that a program holds at a time
    rows: int
    columns: int
    warps: int
    keys: int  # in a step
    programs: int = 0  # that the GPU holds at once; not for "box"

    @property
    def implementation(self) -> str:
        return "triton" if self.kernel == "box" else "hopper"


class Sizes(NamedTuple):
    """The constants of a Gluon kernel."""

    kt: int
    ky: int
    kx: int
    warps: int
    down: int  # patches in a tile
    across: int
    band: int  # rows of tiles that are walked together
    rows: int  # of a tile's halo
    columns: int
    keys: int  # in one frame of a patch's halo
    steps: int  # through those
    blocks: int  # "relay": steps of 64 keys; one more may have 16
    strip: int  # "march": columns that a warp's keys go down together
    stages: int  # frames of keys and values in shared memory
    frame_bytes: int  # "march": of the keys in one
    staging: int  # after the stages come each warp's next queries,
    table: int  # the masks,
    flag: int  # and the flag that asks for a careful pass, with the barriers
    bytes: int


def sizes(window: Triple, plan: Plan) -> Sizes:
    (_, ky, kx), down, across = window, plan.rows // PATCH, plan.columns // PATCH
    rows, columns, keys = plan.rows + ky - 1, plan.columns + kx - 1, (ky + PATCH - 1) * (kx + PATCH - 1)
    steps, blocks, frame_bytes = ceil_div(keys, plan.keys), (keys + 47) // 64, VECTOR_BYTES * rows * columns
    if plan.kernel == "march":
        stages, staging, holders, tables, unit = 2, 4 * frame_bytes, plan.warps, plan.warps, 128
    else:
        unit = 64 * VECTOR_BYTES
        stages, staging, holders, tables = 3, 3 * (2 * blocks + 1) * unit, plan.frames, 3
    table = staging + holders * PATCH**2 * VECTOR_BYTES
    flag = table + tables * steps * 128
    band = max(1, math.isqrt(plan.programs * plan.columns // plan.rows) // (2 if plan.kernel == "march" else 1))
    strip = math.gcd(columns, kx + PATCH - 1, 8)
    return Sizes(
        *window, plan.warps, down, across, band, rows, columns, keys, steps, blocks, strip, stages, frame_bytes,
        staging, table, flag, ceil_div(flag + 128, unit) * unit,
    )  # fmt: skip


def _tiles(problem: Problem, plan: Plan) -> int:
    """In one frame of every sequence and head."""
    _, y, x = problem.grid
    return problem.length * problem.heads * ceil_div(y, plan.rows) * ceil_div(x, plan.columns)


def _frames_taken(problem: Problem, plan: Plan, cuts: int) -> float:
    return ceil_div(cuts * _tiles(problem, plan), plan.programs) * (problem.grid[0] / cuts + START_FRAMES[plan.kernel])


def cut_count(problem: Problem, plan: Plan) -> int:
    """Into how many runs the frames are cut: in the Gluon kernels, as many as end soonest."""
    if plan.kernel == "box":
        return ceil_div(problem.grid[0], plan.frames)
    most = min(max(1, problem.grid[0] // plan.frames), 32)
    return min(range(1, most + 1), key=functools.partial(_frames_taken, problem, plan))


def run_count(problem: Problem, plan: Plan) -> int:
    return _tiles(problem, plan) * cut_count(problem, plan)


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
        return Plan("box", max(frames, 16 // (rows * columns)), rows, columns, warps=4, keys=1024)
    return Plan("box", *_boxes(problem.window, 64)[0], warps=4, keys=64 if problem.size <= 64 else 32)


@functools.cache
def _marches(window: Triple, device: Device) -> list[Plan]:
    """Those of which an SM's shared memory holds eight warps, as its registers do."""
    plans = []
    for rows, columns in MARCH_TILES:
        warps = rows * columns // PATCH**2
        plan = Plan("march", window[0], rows, columns, warps, keys=16, programs=device.multiprocessors * 8 // warps)
        if 8 // warps * (sizes(window, plan).bytes + RESERVED_BYTES) <= device.shared_bytes + RESERVED_BYTES:
            plans.append(plan)
    return plans


def _gluon_plans(problem: Problem, device: Device) -> list[Plan]:
    """The fastest first."""

    def cost(plan: Plan) -> float:
        return _tiles(replace(problem, length=1), plan) * plan.warps * MARCH_TILES[plan.rows, plan.columns]

    plans = sorted(_marches(problem.window, device), key=cost) if problem.window[0] <= 3 else []
    relay = Plan("relay", 12, PATCH, PATCH, warps=16, keys=64, programs=device.multiprocessors)
    needs = sizes(problem.window, relay)
    fits = 3 <= needs.kt < relay.frames and needs.blocks and needs.bytes <= device.shared_bytes
    return [*plans, relay] if fits else plans


def candidates(problem: Problem, device: Device) -> list[Plan]:
    fast = device.sm == (9, 0) and problem.native and problem.size == 64 and problem.window[2] <= WIDEST_WINDOW
    return [*(_gluon_plans(problem, device) if fast else ()), portable(problem, device)]


def default(problem: Problem, device: Device) -> Plan:
    return candidates(problem, device)[0]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return 0


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return 0
