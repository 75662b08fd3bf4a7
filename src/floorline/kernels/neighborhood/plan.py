"""Choosing a kernel and a tile, sharing the tiles among programs, and laying out the Gluon kernels' shared memory."""

import functools
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

Triple = tuple[int, int, int]  # along T, Y and X

PATCH = 4  # a warp of "mma" has this many queries along X, and at head size 64 along Y
MAX_KX = 13  # of a Gluon kernel, whose code and registers grow with it
VECTOR_BYTES = 128
GLUON_BYTES = 256  # of shared memory, in which `warp_specialize` passes its arguments
RERUN_FLAGS = 256  # a word for each of a CTA's work tiles; any further ones share them
WGMMA_FRAMES = (8, 12)  # that it can hold at a time, which must exceed kt
WGMMA_QUERIES = 192
MAX_BUFFER_BYTES = 225 * 1024  # of shared memory, which leaves room for the flags and barriers
MMA_TILES = {64: ((16, 8), (4, 32)), 128: ((8, 8), (4, 16))}  # rows and columns by head size; each takes about as long
START_FRAMES = {"mma": 1.0, "wgmma": 10}  # what starting a work tile costs, in frames of queries
MIN_FRAMES = 2  # of a work tile, to fill the queue of "mma"
# Persistent programs drift apart, and then miss each other's halos in L2. New ones cost less after this many frames for
# each of ky x kx: on an H100 from about 100 frames at 5 x 5, which memory binds, and not yet at 144 at 7 x 7.
DRIFT_FRAMES = 4


class Args(Arguments[T]):
    q: T
    k: T
    v: T
    out: T
    kt: int
    ky: int
    kx: int
    scale: float | None


@dataclass(frozen=True)
class Problem:
    length: int  # B
    grid: Triple
    heads: int
    size: int
    window: Triple
    native: bool  # every vector is at an address divisible by 16, and rows are under 2 GiB apart
    fp16: bool = False


@dataclass(frozen=True)
class Plan:
    kernel: str  # "mma", "wgmma" or "portable"
    frames: int  # of queries that a program holds at a time
    rows: int
    columns: int
    warps: int  # that hold queries
    keys: int  # in a step
    programs: int = 0  # that the GPU holds at once; not for "portable"
    # What else a Gluon kernel is compiled for. The self-test reads these, so as to check and compile that kernel alone.
    window: Triple = field(default=(3, 5, 5), compare=False)
    size: int = field(default=64, compare=False)
    fp16: bool = field(default=False, compare=False)

    @property
    def implementation(self) -> str:
        return "triton" if self.kernel == "portable" else "hopper"


class Sizes(NamedTuple):
    """The constants of a Gluon kernel."""

    kt: int
    ky: int
    kx: int
    dtype: str  # as PTX spells it
    planes: int  # of 64 channels in a head
    optimistic: bool  # first tries the softmax without a maximum
    shift: float  # that it then subtracts from every score, in base 2
    warps: int  # consumers
    frames: int  # of queries in a tile
    rows: int
    columns: int
    patch_rows: int  # of "mma"
    group_rows: int  # rows of tiles that are walked together
    halo_rows: int
    halo_columns: int
    stages: int  # each with two planes of a frame: K and V at head size 64, and K or V at 128
    frame_bytes: int  # of one plane
    stage_bytes: int
    scratch_offset: int  # after the stages: the offset tables of "mma", or the queries and outputs of "wgmma"
    flags_offset: int  # then the rerun flags and the barriers
    smem_bytes: int


class Schedule(NamedTuple):
    """How a Gluon kernel's CTAs share the tiles. The last wave is split along T, so that it too fills the GPU."""

    one_shot_ctas: int  # take one tile and end, so that neighbours start together. Then comes a persistent CTA per SM
    waves: int  # of whole tiles that the persistent CTAs take
    last_wave: int  # the number of tiles in it
    num_splits: int  # of each of these, one to a CTA
    split_frames: int  # that the splits cover together. The spare CTAs share what remains of each tile, its tail


@dataclass(frozen=True)  # a NamedTuple in a constexpr tuple loses its names
class KeyBlock:
    """A rectangle of 16 keys in a patch's halo, and which halves of the patch see it: the upper is 0, the lower 1."""

    row: int
    column: int
    width: int
    first_half: int
    last_half: int


def key_blocks(ky: int, kx: int) -> tuple[KeyBlock, ...]:
    """Cover a patch's halo for "mma". Its halves share blocks of 2 x 8, and each has its own of 8 x 2 beside them."""
    wide = [KeyBlock(row, 0, 8, int(row > ky), int(row > 0)) for row in range(0, ky + 3, 2)]
    corners = [(row, column) for column in range(8, kx + 3, 2) for row in range(0, ky + 1, 8)]
    upper, lower = ([KeyBlock(row + 2 * half, column, 2, half, half) for row, column in corners] for half in (0, 1))
    return *upper, *wide, *lower


def sizes(problem: Problem, plan: Plan, dtype: str = "bf16") -> Sizes:
    (_, ky, kx), planes = problem.window, problem.size // 64
    halo_rows, halo_columns = plan.rows + ky - 1, plan.columns + kx - 1
    q_bytes = plan.warps * 16 * VECTOR_BYTES
    if plan.kernel == "mma":
        frame_bytes = halo_rows * halo_columns * VECTOR_BYTES
        stage_bytes, scratch_bytes = 2 * frame_bytes + q_bytes, plan.warps * len(key_blocks(ky, kx)) * 64
        most_stages = planes + 1
    else:
        halo_rows = ceil_div(halo_rows, 4) * 4  # it is stored in bands of four
        frame_bytes = halo_rows * halo_columns * VECTOR_BYTES
        stage_bytes, scratch_bytes, most_stages = 2 * frame_bytes, q_bytes, 4
    stages = max(2, min(most_stages, (MAX_BUFFER_BYTES - scratch_bytes) // stage_bytes))
    group_rows = max(1, math.isqrt(plan.programs * plan.columns // plan.rows) // (2 if plan.kernel == "mma" else 1))
    flags_offset = stages * stage_bytes + scratch_bytes
    smem_bytes = ceil_div(flags_offset + 4 * RERUN_FLAGS + 16 * stages, VECTOR_BYTES) * VECTOR_BYTES
    optimistic = planes == 1 and (dtype == "bf16" or plan.kernel == "mma")
    shift = 0.0 if dtype == "bf16" else math.log2(math.prod(problem.window) / 2)  # so that scores of 0 sum to 2
    return Sizes(
        *problem.window, dtype, planes, optimistic, shift, plan.warps, plan.frames, plan.rows,
        plan.columns, PATCH // planes, group_rows, halo_rows, halo_columns, stages, frame_bytes, stage_bytes,
        stages * stage_bytes, flags_offset, smem_bytes,
    )  # fmt: skip


def tile_count(problem: Problem, plan: Plan) -> int:
    """Count the tiles in one frame of every sequence and head."""
    _, y, x = problem.grid
    return problem.length * problem.heads * ceil_div(y, plan.rows) * ceil_div(x, plan.columns)


def schedule(problem: Problem, plan: Plan) -> Schedule:
    """Choose the tail that ends soonest. Work tiles that start together stay at one frame, and share halos in L2."""
    frames, start = problem.grid[0], START_FRAMES[plan.kernel]
    waves, last = divmod(tile_count(problem, plan) - 1, plan.programs)
    last_wave, one_shot_ctas = last + 1, 0
    if plan.kernel == "mma" and waves * frames >= DRIFT_FRAMES * math.prod(problem.window[1:]):
        one_shot_ctas, waves = waves * plan.programs, 0
    num_splits = max(1, min(plan.programs // last_wave, frames // MIN_FRAMES))
    spare_ctas = plan.programs - num_splits * last_wave
    if not spare_ctas:
        return Schedule(one_shot_ctas, waves, last_wave, num_splits, frames)
    tails_each = ceil_div(last_wave, spare_ctas)

    def frames_taken(tail: int) -> float:
        return max(ceil_div(frames - tail, num_splits) + start, tails_each * (tail + start) if tail else 0)

    even = int((frames + num_splits * start * (1 - tails_each)) / (num_splits * tails_each + 1))
    tails = [tail for tail in (even, even + 1) if MIN_FRAMES <= tail <= frames - num_splits * MIN_FRAMES]
    return Schedule(one_shot_ctas, waves, last_wave, num_splits, frames - min([0, *tails], key=frames_taken))


@functools.cache
def _query_boxes(window: Triple, queries: int) -> list[Triple]:
    """List the boxes of that many queries whose sides are powers of two, the smallest halo first."""
    sides = [1 << power for power in range(queries.bit_length())]
    boxes = [(t, y, x) for t, y, x in itertools.product(sides, repeat=3) if t * y * x == queries]
    return sorted(boxes, key=lambda box: math.prod(side + k - 1 for side, k in zip(box, window, strict=True)))


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        frames, rows, columns = (
            min(next_power_of_2(n), most) for n, most in zip(problem.grid, (4, 16, 16), strict=True)
        )
        return Plan("portable", max(frames, 16 // (rows * columns)), rows, columns, warps=4, keys=1024)
    return Plan("portable", *_query_boxes(problem.window, 64)[0], warps=4, keys=64 if problem.size <= 64 else 32)


def _gluon_plans(problem: Problem, device: Device) -> list[Plan]:
    """List the plans that fit in shared memory, the fastest first."""

    def fits(plan: Plan) -> bool:
        return sizes(problem, plan).smem_bytes + GLUON_BYTES <= device.shared_bytes

    (kt, _, kx), programs, plans = problem.window, device.multiprocessors, []
    if kt <= 3:
        tiles = (Plan("mma", kt, *tile, 8, 16, programs) for tile in MMA_TILES[problem.size])
        plans += sorted(filter(fits, tiles), key=functools.partial(tile_count, replace(problem, length=1)))
    if kt >= 3 and problem.size == 64:
        deep = (
            Plan("wgmma", n, 2, WGMMA_QUERIES // (2 * n), 12, 4 * (kx + 3), programs) for n in WGMMA_FRAMES if n > kt
        )
        plans += itertools.islice(filter(fits, deep), 1)
    return [replace(plan, window=problem.window, size=problem.size, fp16=problem.fp16) for plan in plans]


def candidates(problem: Problem, device: Device) -> list[Plan]:
    fast = device.sm == (9, 0) and problem.native and problem.size in MMA_TILES and problem.window[2] <= MAX_KX
    return [*(_gluon_plans(problem, device) if fast else ()), portable(problem, device)]


def default(problem: Problem, device: Device) -> Plan:
    return candidates(problem, device)[0]
