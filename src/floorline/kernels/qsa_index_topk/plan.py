"""How many programs score a row, and how the selection narrows a long one.

Scoring streams the keys once, on the whole GPU. Selecting is one program a row, so it must see few values: past
`MAX_TILE` scores it first selects the 512 best groups by their maxima, since those hold the 512 best scores.
"""

from dataclasses import dataclass, replace

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.arguments import Arguments, T

TOPK = 512
MAX_HEADS = 64
MAX_HEAD_SIZE = 256
MAX_TILE = 8192  # values that the hopper selection holds in registers, unless groups of 32 make it twice that
GROUPS = (8, 16, 32)


class Args(Arguments[T]):
    q: T
    k_cache: T
    page_table: T
    context_lens: T
    block_indices: T


@dataclass(frozen=True)
class Problem:
    length: int  # rows
    capacity: int  # blocks that a row's pages can hold
    heads: int
    head_size: int
    aligned: bool  # the addresses and strides of q and the cache are divisible by 16


@dataclass(frozen=True)
class Plan:
    implementation: str
    keys: int  # that a program scores in a step
    programs: int  # that score, at most, unless there are more rows; 0 means one for each step


def max_tile(group: int) -> int:
    return max(MAX_TILE, TOPK * group)


def group_size(problem: Problem) -> int | None:
    """Return the smallest group that leaves few enough maxima, if there is one."""
    return next((group for group in GROUPS if problem.capacity <= group * max_tile(group)), None)


def programs_per_row(problem: Problem, plan: Plan) -> int:
    """Count the programs that start on a row. The hopper kernel deals the later steps out by the live lengths."""
    if problem.capacity <= TOPK:
        return 0
    steps = ceil_div(problem.capacity, plan.keys)
    return max(1, min(steps, plan.programs // max(1, problem.length))) if plan.programs else steps


def score_stride(problem: Problem) -> int:
    """Return how many scores a row of the workspace has. An eighth as many group maxima follow them."""
    return ceil_div(problem.capacity, 1024) * 1024


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan("triton", 1024, 1)
    return Plan("triton", 64 if problem.aligned else 32, 8 * device.multiprocessors)


def default(problem: Problem, device: Device) -> Plan:
    suits = problem.aligned and problem.heads <= 8 and problem.head_size in (64, 128) and group_size(problem)
    if not (device.sm == (9, 0) and suits):
        return portable(problem, device)
    # Two waves: four gain 1% more on full tables, but cost 1.2 us where a wide table leaves most programs no work.
    programs = 8 * device.multiprocessors
    return Plan("hopper", 128, programs if problem.length * ceil_div(problem.capacity, 128) > programs else 0)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    first = default(problem, device)
    return list(dict.fromkeys([first, *(replace(first, programs=n * device.multiprocessors) for n in (4, 8, 16))]))


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return 4 * problem.length * score_stride(problem) * 9 // 8 if problem.capacity > TOPK else 0
