"""Choosing a kernel and its tiles. The offsets stay on the GPU, so a plan knows only the mean rows of an expert."""

from dataclasses import dataclass

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

WEIGHT_GROUP = 32
CONSUMER_COLUMNS = 128  # of one warpgroup of the Gluon kernel
MAX_HOPPER_EXPERTS = 1024  # one warp searches them, in two rounds of 32
LINE = 128  # bytes. A workspace's parts start on lines, and are placed by them, which fits in 32 bits
SPAN_DEPTH = 2048  # of K, in the tiles that a CTA claims at once, so that claiming stays ahead of loading


class Args(Arguments[T]):
    a: T
    a_scale: T
    w: T
    w_scale: T
    offsets: T
    out: T


@dataclass(frozen=True)
class Problem:
    length: int  # M
    experts: int
    n: int
    k: int
    group: int  # activations that share a scale
    dense: bool  # the weights and their scales are contiguous, and they and the output's rows are aligned


@dataclass(frozen=True)
class Plan:
    rows: int  # of the tallest tile
    columns: int
    depth: int  # of K in a pipeline stage
    stages: int
    programs: int = 0  # persistent CTAs of the Gluon kernel

    @property
    def implementation(self) -> str:
        return "hopper" if self.programs else "triton"


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        columns, depth = (min(max(WEIGHT_GROUP, next_power_of_2(n)), 512) for n in (problem.n, problem.k))
        return Plan(64, columns, depth, stages=1)
    return Plan(16, 64, 128, stages=3) if problem.length <= 16 * problem.experts else Plan(64, 64, 64, stages=3)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    """List plans from the shortest tiles to the tallest. Shared memory holds three stages of each."""
    fits = problem.k > 0 and problem.n > 0 and problem.n % 8 == 0
    if not (device.sm == (9, 0) and problem.dense and fits and problem.experts <= MAX_HOPPER_EXPERTS):
        return [portable(problem, device)]
    sms = device.multiprocessors
    # Two CTAs an SM cover each other's starts and ends, which gains up to 5% for a few experts.
    return [Plan(32, 128, 256, 3, 2 * sms), Plan(64, 256, 256, 3, sms), Plan(176, 256, 128, 3, sms)]


def default(problem: Problem, device: Device) -> Plan:
    """Choose a tile with room above the mean group, since a taller group dequantises its weights again."""
    plans = candidates(problem, device)
    return next((plan for plan in plans if 1.6 * problem.length <= plan.rows * problem.experts), plans[-1])


def heights(plan: Plan) -> tuple[int, ...]:
    """Return the heights of tile that a Gluon plan has a mainloop for. A tall plan seldom needs the lowest."""
    return (*((8, 16) if plan.rows <= 64 else ()), *range(32, plan.rows + 1, 16))


def span(problem: Problem, plan: Plan) -> int:
    """Return how many tiles of columns a CTA claims at once: more when K is short, while every CTA has many turns."""
    tiles = ceil_div(problem.n, plan.columns) * min(problem.length, problem.experts)
    return max(1, min(SPAN_DEPTH // problem.k, tiles // (6 * plan.programs)))


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    """Count the activations in bf16, and the tile scheduler's counter."""
    return 2 * problem.length * problem.k + LINE if plan.programs and problem.length else 0
