"""Timing several contenders fairly: the same way, in interleaved rounds, until the medians are known."""

import random
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from floorline.measure.stats import is_tight
from floorline.measure.timeline import Sample
from floorline.measure.timers import Mode, Step, Timer

SUSTAINED_ABOVE_US = 1000  # longer kernels meet the power limit, and their cold times wander by 25%
SUSTAINED_LEAD_IN_US = 60_000  # run untimed first, so that the clock settles to this contender's own power draw
ROUND_US = 10_000  # timed work per contender and round, at most
MIN_ROUNDS = 3
HALF_WIDTH = 0.005
TICKS = 1.5  # a median that lies between two neighbouring ticks of the timer is as well known as it will ever be


@dataclass
class Series:
    samples: list[float] = field(default_factory=list)
    kernels: tuple[str, ...] = ()  # what the last sample launched, if the timer can tell
    empty: bool = False  # some sample saw no device activity at all

    def extend(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self.samples.append(sample.us)
            self.kernels = sample.kernels
            self.empty |= sample.us == 0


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


def waits_for_device(call: Callable[[], object]) -> bool:
    """Whether `call` reads a result on the host, as `.item()` does. Cheaper to learn here than by a failed capture."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return False


def synchronised(call: Callable[[], object]) -> Callable[[], None]:
    """For eager timing: work on another stream can neither start under the flush nor run on past the sample's end."""

    def alone() -> None:
        torch.cuda.synchronize()
        call()
        torch.cuda.synchronize()

    return alone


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


def one_round(
    timer: Timer, steps: Sequence[Step], estimates: Sequence[float], mode: Mode, rng: random.Random
) -> list[list[Sample]]:
    """Each step's samples, in the order in which they were taken."""
    if not steps:
        return []
    most = 4 if timer.method == "host clock" else 20  # a CPU's flush takes tens of milliseconds
    schedule, found = _round(steps, estimates, mode, most, rng), [list[Sample]() for _ in steps]
    samples = timer.run([step for _, step in schedule], flush=mode == "cold")
    for i, sample in zip((i for i, step in schedule if step.timed), samples, strict=True):
        found[i].append(sample)
    return found


def interleave(
    timer: Timer,
    steps: Sequence[Step],
    estimates: Sequence[float],
    mode: Mode,
    budget_s: float,
    *,
    elsewhere: Callable[[], list[Sample]] | None = None,
    patient: bool = False,
) -> list[Series]:
    """Rounds of samples, until `budget_s` is spent or, unless `patient`, every median is known to half a percent.

    `elsewhere` takes a round of one more contender, in another process. Its series comes last.
    """
    series, rng = [Series() for _ in range(len(steps) + bool(elsewhere))], random.Random(0)
    rounds, deadline = 0, perf_counter() + budget_s

    def known() -> bool:
        return all(is_tight(s.samples, HALF_WIDTH, TICKS * timer.resolution_us) for s in series if s.samples)

    while rounds < MIN_ROUNDS or (perf_counter() < deadline and (patient or not known())):
        taken = one_round(timer, steps, estimates, mode, rng) + ([elsewhere()] if elsewhere else [])
        for each, samples in zip(series, taken, strict=True):
            each.extend(samples)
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
