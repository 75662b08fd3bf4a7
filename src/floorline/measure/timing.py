"""Timing several contenders fairly: the same way, in interleaved rounds, until the medians are known."""

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from floorline.measure.stats import is_tight
from floorline.measure.timers import Mode, Step, Timer

SUSTAINED_ABOVE_US = 1000  # longer kernels meet the power limit, and their cold times wander by 25%
SUSTAINED_LEAD_IN_US = 60_000  # run untimed first, so that the clock settles to this contender's own power draw
ROUND_US = 10_000  # timed work per contender and round, at most
MIN_ROUNDS = 3
HALF_WIDTH = 0.005


@dataclass
class Series:
    samples: list[float] = field(default_factory=list)
    kernels: tuple[str, ...] = ()  # what the last sample launched, if the timer can tell
    empty: bool = False  # some sample saw no device activity at all


@dataclass(frozen=True)
class Graph:
    graph: torch.cuda.CUDAGraph
    outputs: Any  # what a replay fills
    source: object  # a graph holds only addresses; this keeps the captured function's tensors alive

    def __call__(self) -> Any:
        self.graph.replay()
        return self.outputs


def capture(call: Callable[[], Any]) -> Graph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()  # libraries set up per stream, which a capture forbids
        stream.synchronize()
        graph.capture_begin()
        try:
            outputs = call()
        finally:
            graph.capture_end()
    return Graph(graph, outputs, call)


def estimate(timer: Timer, step: Step) -> float:
    """A rough time in microseconds, to size rounds by."""
    return min(sample.us for sample in timer.run([step] * 2, flush=False))


def default_mode(timer: Timer, estimates: Sequence[float]) -> Mode:
    return "sustained" if timer.method != "host clock" and min(estimates) > SUSTAINED_ABOVE_US else "cold"


def _round(steps: Sequence[Step], estimates: Sequence[float], mode: Mode, most: int, rng: random.Random) -> list[Any]:
    """(contender, step) in running order. The order is shuffled, so that nobody always follows the same rival."""
    counts = [max(3, min(most, int(ROUND_US / max(us, 1.0)))) for us in estimates]
    order = rng.sample(range(len(steps)), len(steps))
    if mode == "cold":
        turns = [i for turn in range(max(counts)) for i in rng.sample(order, len(order)) if turn < counts[i]]
        return [(i, steps[i]) for i in turns]
    schedule = []
    for i in order:
        lead_in = min(2000, int(SUSTAINED_LEAD_IN_US / max(estimates[i], 1.0))) if mode == "sustained" else 0
        schedule += [(i, Step(steps[i].call, steps[i].reset, timed=False))] * (1 + lead_in) + [(i, steps[i])] * counts[
            i
        ]
    return schedule


def interleave(
    timer: Timer, steps: Sequence[Step], estimates: Sequence[float], mode: Mode, budget_s: float
) -> list[Series]:
    """Rounds of samples, until every median is known to half a percent or `budget_s` is spent."""
    series, rng, deadline = [Series() for _ in steps], random.Random(0), perf_counter() + budget_s
    most = 4 if timer.method == "host clock" else 20  # a CPU's flush takes tens of milliseconds
    rounds = 0
    while rounds < MIN_ROUNDS or (
        perf_counter() < deadline and not all(is_tight(s.samples, HALF_WIDTH, timer.resolution_us) for s in series)
    ):
        schedule = _round(steps, estimates, mode, most, rng)
        samples = timer.run([step for _, step in schedule], flush=mode == "cold")
        for i, sample in zip((i for i, step in schedule if step.timed), samples, strict=True):
            series[i].samples.append(sample.us)
            series[i].kernels = sample.kernels
            series[i].empty |= sample.us == 0
        rounds += 1
    return series


def host_costs(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Microseconds that the host spends in each eager call. Bursts are too short to fill the launch queue.

    Needs a process that has never profiled: CUPTI stays attached, and slows every launch.
    """
    costs: list[list[float]] = [[] for _ in calls]
    for _ in range(9):
        for call, cost in zip(calls, costs, strict=True):
            call()
            before = perf_counter()
            torch.cuda.synchronize()
            count = max(4, min(50, int(0.004 / (perf_counter() - before))))
            call()  # the first launch after a pause costs more
            before = perf_counter()
            for _ in range(count):
                call()
            cost.append((perf_counter() - before) / count * 1e6)
            torch.cuda.synchronize()
    return [statistics.median(cost) for cost in costs]
