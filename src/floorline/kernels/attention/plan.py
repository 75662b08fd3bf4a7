"""Choosing a kernel, and which tiles to split.

A tile is some rows of one head. Long sequences are bound by the tensor cores and stream their keys past each tile.
A few keys stay in shared memory while the queries stream past them. Where the last wave of tiles would leave half the
SMs idle, as a few queries always do, those tiles' keys are split among programs and merged.
"""

from dataclasses import dataclass, replace

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2

MAX_HEAD_SIZE = 256
MAX_SPLITS = 32
MERGE_STEPS = 3  # of the streaming kernel take as long as storing partial results and merging them


@dataclass(frozen=True)
class Problem:
    length: int  # queries of a sequence, or of all sequences if they are packed
    keys: int  # likewise, the prefix included
    batch: int  # sequences
    heads: int
    head_size: int
    mask: str  # "none", "causal" or "images"
    packed: bool
    regular: bool  # TMA can address every tensor, and the scale is positive


@dataclass(frozen=True)
class Plan:
    kernel: str  # "portable", "streaming", "resident" or "split"
    rows: int
    keys: int  # in a step
    stages: int
    programs: int  # that run at once
    splits: int = MAX_SPLITS  # at most
    rounds: int = 1

    @property
    def implementation(self) -> str:
        return "triton" if self.kernel == "portable" else "hopper"


@dataclass(frozen=True)
class Tiling:
    """The first `whole` tiles are an item of work each, and the others `splits` items."""

    per_head: int
    tiles: int
    whole: int
    splits: int

    @property
    def partials(self) -> int:
        return (self.tiles - self.whole) * self.splits

    @property
    def items(self) -> int:
        return self.whole + self.partials


def is_uneven(problem: Problem) -> bool:
    return problem.packed or problem.mask != "none"


def tiling(problem: Problem, plan: Plan) -> Tiling:
    # Packed, each sequence may add a ragged tile, and so may the rows before the first and after the last.
    per_head = (
        problem.length // plan.rows + problem.batch + 2 if problem.packed else ceil_div(problem.length, plan.rows)
    )
    tiles = per_head * problem.heads * (1 if problem.packed else problem.batch) if problem.length else 0
    last_wave, steps = tiles % plan.programs, ceil_div(problem.keys, plan.keys)
    if plan.kernel == "split":
        each = ceil_div(steps, min(max(1, plan.programs // max(1, tiles)), plan.splits))
        return Tiling(per_head, tiles, 0, ceil_div(steps, each))
    if not last_wave or problem.packed or plan.kernel == "resident" or (is_uneven(problem) and tiles > plan.programs):
        return Tiling(per_head, tiles, tiles, 1)
    each = ceil_div(steps, min(plan.rounds * plan.programs // last_wave, plan.splits))
    if steps - each <= MERGE_STEPS:
        return Tiling(per_head, tiles, tiles, 1)
    return Tiling(per_head, tiles, tiles - last_wave, ceil_div(steps, each))


def padded_size(problem: Problem) -> int:
    return max(16, next_power_of_2(problem.head_size))


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan("portable", 256, 512, 1, 1)
    small = problem.head_size <= 128 and problem.regular  # unaligned vectors hold an address for each element
    return Plan("portable", 64, 64 if small else 16, 2, 2 * device.multiprocessors)


def _streaming(problem: Problem, device: Device) -> Plan:
    return Plan("streaming", 128, 128, 2, device.multiprocessors)


def _split(problem: Problem, device: Device) -> Plan:
    return Plan(
        "split", 64, 8192 // problem.head_size, 2, device.multiprocessors * (3 if problem.head_size == 64 else 2)
    )


def default(problem: Problem, device: Device) -> Plan:
    if not (device.sm == (9, 0) and problem.regular and problem.head_size in (64, 128) and problem.keys):
        return portable(problem, device)
    if is_uneven(problem):
        return _streaming(problem, device)
    if problem.keys * problem.head_size > 256 * 64:
        few = ceil_div(problem.length, 64) * problem.batch * problem.heads <= device.multiprocessors
        return _split(problem, device) if few and problem.keys <= 4096 else _streaming(problem, device)
    keys = max(64, next_power_of_2(problem.keys))
    return Plan("resident", 64, keys, 2, device.multiprocessors * (3 if keys * problem.head_size <= 128 * 64 else 2))


def candidates(problem: Problem, device: Device) -> list[Plan]:
    first = default(problem, device)
    others = [replace(first, programs=2 * first.programs)] if first.kernel == "resident" else []
    others += [replace(first, splits=1)] if tiling(problem, first).partials else []
    return list(dict.fromkeys([first, *others, portable(problem, device)]))


def other_lengths(problem: Problem) -> list[Problem]:
    """The number of keys varies between calls too."""
    return [replace(problem, keys=keys) for keys in (64, 128, 256, 2**16)]


def table_words(problem: Problem, plan: Plan) -> int:
    """A counter of the items handed out; with images, each sequence's padded range and each query's last key too."""
    if problem.mask == "images":
        return 4 * ceil_div(1 + 2 * problem.batch + problem.length, 4)
    return 4 if is_uneven(problem) and plan.kernel == "streaming" else 0


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    """The table, then an fp32 result and a log-sum-exp for each row of each split."""
    work = tiling(problem, plan)
    return (
        4 * (table_words(problem, plan) + work.partials * plan.rows * (padded_size(problem) + 1)) if work.tiles else 0
    )


def longest_with_workspace(problem: Problem, device: Device) -> int:
    """The last wave repeats with at most this period."""
    return 128 * device.multiprocessors
