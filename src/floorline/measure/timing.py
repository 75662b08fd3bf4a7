"""Timing several candidates fairly: the same way, in interleaved rounds, until the medians are known."""

import bisect
import contextlib
import functools
import gc
import itertools
import math
import random
import statistics
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NamedTuple

import torch

from floorline.measure.stats import is_tight
from floorline.measure.timers import Mode, Sample, Step, Timer

SUSTAINED_ABOVE_US = 1000  # longer kernels meet the power limit, and their cold times wander by 25%
# Under the power limit an H100's clock wanders with a period of 1 s: 10 ms of calls are good to 8%, and a whole
# period's mean to 0.2%. Each candidate has a block to itself, or it would run on another's power budget.
LEAD_IN_US, BLOCK_US = 40_000, 1_000_000
CLOSE_TIMES = 0.02  # a block is good to 1%, so only two times this near need more than one
ROUGH_SHARE = 0.1  # of a block: for a candidate so far behind that its exact time decides nothing
MAX_BLOCK_CALLS = 10_000  # the host cannot launch and trace many more in a block's time
ROUND_US = 10_000  # timed work per candidate and round, at most
# After a rival's call, a kernel can take several calls to regain its time alone: FlashMLA's one-row decode loses 3 us
# of 17. So candidates alternate in stretches of calls, each after untimed ones, and too short for the clock to drift.
STRETCH_US, STRETCH_LEAD_IN_US, MAX_STRETCH_CALLS = 1000, 500, 10
MIN_ROUNDS = 3
HALF_WIDTH = 0.005
TICKS = 1.5  # a median that lies between two neighbouring ticks of the timer is as well known as it will ever be
# A kernel that tunes itself, or fills a pool, can be slow for many calls on end. No test can tell that from its
# settled speed, so it is called this often before it is timed, if the calls fit in the time that it is given.
SETTLING_CALLS, PATIENCE_S = 32, 2.0
SETTLED = 0.8  # of the earlier time; calls that all take less show that the kernel had not settled
MAX_RESTARTS = 3
HOST_ROUNDS, HOST_BUDGET_S = 7, 0.07
BURST_S = 0.002


def _last_period(times: Sequence[float]) -> Sequence[float]:
    """Keep a block's last period. Sized at full clock, a block outlasts one, which would bias its mean by up to 1%."""
    return times[-1 - bisect.bisect_left([*itertools.accumulate(reversed(times))], BLOCK_US) :]


@dataclass
class Series:
    samples: list[float] = field(default_factory=list)
    kernels: tuple[str, ...] = ()  # what the last sample launched, if the timer can tell
    empty: bool = False  # some sample saw no device activity at all
    rounds: int = 0
    restarts: int = 0

    def extend(self, calls: Sequence[Sample], mode: Mode) -> None:
        """Add one round's calls. A sustained block makes one sample. A much faster round replaces the earlier ones."""
        if calls:
            times = [call.us for call in calls]
            if self.samples and self.restarts < MAX_RESTARTS and max(times) < SETTLED * min(self.samples):
                self.samples, self.rounds, self.restarts = [], 0, self.restarts + 1
            self.rounds += 1
            self.samples += [statistics.fmean(_last_period(times))] if mode == "sustained" else times
            self.kernels = calls[-1].kernels
            self.empty |= 0 in times


@dataclass(frozen=True)
class Graph:
    graph: torch.cuda.CUDAGraph
    outputs: Any  # what a replay fills
    source: object  # a graph holds only addresses; this keeps the captured function's tensors alive

    def __call__(self) -> Any:
        self.graph.replay()
        return self.outputs


class Remote(NamedTuple):
    """A candidate that is timed in another process."""

    take_turn: Callable[[Mode, float], list[Sample]]
    estimate_us: float


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector: destroying an old graph is an error while another is being captured."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def capture(call: Callable[[], Any]) -> Graph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()  # libraries set up per stream, which a capture forbids
        stream.synchronize()
        with _without_collecting():
            graph.capture_begin()
            try:
                outputs = call()
            finally:
                graph.capture_end()
    return Graph(graph, outputs, call)


def waits_for_device(call: Callable[[], object]) -> bool:
    """Return whether `call` reads a result on the host, as `.item()` does, at less cost than a failed capture."""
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


def estimate(timer: Timer, step: Step) -> float:
    """Return a rough time in microseconds, to size rounds by."""
    return min(sample.us for sample in timer.run([step] * 2, flush=False))


def settle(timer: Timer, step: Step, patience_s: float) -> float:
    """Warm a step up until it gets no faster, and return its estimate. Beyond `patience_s`, it has to keep gaining."""
    us, calls, gaining = estimate(timer, step), 2, False
    spent_us = calls * us
    while gaining or (calls < SETTLING_CALLS and spent_us < patience_s * 1e6):
        count = max(2, min(SETTLING_CALLS // 2, int(ROUND_US / max(us, 1.0))))
        times = [sample.us for sample in timer.run([step] * count, flush=False)]
        calls, spent_us = calls + count, spent_us + sum(times)
        us, gaining = min(us, *times), min(times) < SETTLED * us
    return us


def default_mode(timer: Timer, fastest_us: float, memory_bound: bool) -> Mode:
    """Choose sustained for long kernels, unless they are memory-bound and so do not slow down with the SMs' clock."""
    limited = timer.method != "host clock" and fastest_us > SUSTAINED_ABOVE_US and not memory_bound
    return "sustained" if limited else "cold"


def calls_per_turn(timer: Timer, mode: Mode, estimate_us: float) -> tuple[int, int]:
    """Return how many untimed and how many timed calls a candidate makes in a round."""
    if mode == "sustained":
        us = max(estimate_us, BLOCK_US / MAX_BLOCK_CALLS)
        return round(LEAD_IN_US / us), max(1, round(BLOCK_US / us))
    most = 4 if timer.method == "host clock" else 20  # a CPU's flush takes tens of milliseconds
    return int(mode == "warm"), max(3, min(most, int(ROUND_US / max(estimate_us, 1.0))))


def _steps_of_turn(timer: Timer, step: Step, mode: Mode, estimate_us: float) -> list[Step]:
    lead_in, count = calls_per_turn(timer, mode, estimate_us)
    return [Step(step.call, step.reset, timed=False)] * lead_in + [step] * count


def take_turn(timer: Timer, step: Step, mode: Mode, estimate_us: float) -> list[Sample]:
    """Time one candidate's calls of one round, in order."""
    return timer.run(_steps_of_turn(timer, step, mode, estimate_us), flush=mode == "cold")


def _stretches(timer: Timer, step: Step, mode: Mode, estimate_us: float, *, mixed: bool) -> list[list[Step]]:
    """Cut a candidate's turn into the stretches of calls that no rival's call may come between."""
    steps = _steps_of_turn(timer, step, mode, estimate_us)
    if not mixed:
        return [steps]
    if timer.method == "host clock":
        return [[each] for each in steps]
    us = max(estimate_us, 1.0)
    lead_in = [replace(step, timed=False)] * min(MAX_STRETCH_CALLS, int(STRETCH_LEAD_IN_US / us))
    length = max(1, min(MAX_STRETCH_CALLS, int(STRETCH_US / us)))
    return [lead_in + steps[first : first + length] for first in range(0, len(steps), length)]


def _shared_round(
    timer: Timer, turns: Sequence[list[list[Step]]], mode: Mode, rng: random.Random
) -> list[list[Sample]]:
    """Time one round, for samples by candidate. The order is shuffled, so that none always follows another, and then
    reversed, so that a steady drift cancels."""
    found, order, schedule = [list[Sample]() for _ in turns], list(range(len(turns))), list[tuple[int, Step]]()
    for n in range(max(map(len, turns), default=0)):
        order = order[::-1] if n % 2 else rng.sample(order, len(order))
        schedule += [(i, step) for i in order if n < len(turns[i]) for step in turns[i][n]]
    samples = timer.run([step for _, step in schedule], flush=mode == "cold") if schedule else []
    for i, sample in zip((i for i, step in schedule if step.timed), samples, strict=True):
        found[i].append(sample)
    return found


def _rough_block(timer: Timer, step: Step, mode: Mode, estimate_us: float) -> list[Sample]:
    lead_in, count = calls_per_turn(timer, mode, estimate_us)
    return timer.run([replace(step, timed=False)] * lead_in + [step] * math.ceil(ROUGH_SHARE * count), flush=False)


def _sustained_rounds(
    turns: Sequence[Callable[[Mode, float], list[Sample]]],
    estimates: Sequence[float],
    scored: int,
    rounds: int,
    on_turn: Callable[[], None],
) -> list[Series]:
    """Give each candidate a block, and `rounds` in all to the scored one and its fastest rival if they are close."""
    series, due = [Series() for _ in turns], list(range(len(turns)))
    for number in range(rounds):
        for i in sorted(due, reverse=number % 2 == 1):
            on_turn()
            latest_us = series[i].samples[-1] if series[i].samples else estimates[i]
            series[i].extend(turns[i]("sustained", latest_us), "sustained")
        firsts = {i: each.samples[0] for i, each in enumerate(series) if each.samples}
        rival = min(firsts.keys() - {scored}, key=firsts.__getitem__, default=None)
        if rival is None or not math.isclose(firsts.get(scored, 0), firsts[rival], rel_tol=CLOSE_TIMES):
            break
        due = [scored, rival]
    return series


def interleave(
    timer: Timer,
    steps: Sequence[Step],
    estimates: Sequence[float],
    mode: Mode,
    budget_s: float,
    *,
    remote: Remote | None = None,
    thorough: bool = False,
    rough: Container[int] = (),
    on_turn: Callable[[], None] = lambda: None,
) -> list[Series]:
    """Time rounds until `budget_s` is spent or, unless `thorough`, every median is known to half a percent.
    Sustained timing takes one round, and if `thorough` two more where the scored candidate and its rival are close.

    The scored candidate is `remote`, whose series comes last, or else the first step. The steps at the indices `rough`
    get a short block, and no round is added for their sake. `on_turn` is called before each stretch of work.
    """
    remotes = [remote] if remote else []
    if mode == "sustained":
        takers = [functools.partial(_rough_block if i in rough else take_turn, timer, s) for i, s in enumerate(steps)]
        return _sustained_rounds(
            [*takers, *(each.take_turn for each in remotes)],
            [*estimates, *(each.estimate_us for each in remotes)],
            len(steps) if remote else 0,
            MIN_ROUNDS if thorough else 1,
            on_turn,
        )
    # A remote candidate makes its calls in a row, so then everyone does.
    mixed = mode == "cold" and not remote
    turns = [_stretches(timer, step, mode, us, mixed=mixed) for step, us in zip(steps, estimates, strict=True)]
    series, rng = [Series() for _ in (*steps, *remotes)], random.Random(0)
    rounds, deadline, restarted = 0, perf_counter() + budget_s, list[Series]()

    def known() -> bool:
        exact = (each.samples for i, each in enumerate(series) if each.samples and i not in rough)
        return all(is_tight(samples, HALF_WIDTH, TICKS * timer.resolution_us) for samples in exact)

    def too_few() -> bool:
        return rounds < MIN_ROUNDS or any(s.rounds < MIN_ROUNDS for s in restarted)

    while too_few() or (perf_counter() < deadline and (thorough or not known())):
        on_turn()
        taken = _shared_round(timer, turns, mode, rng)
        taken += [each.take_turn(mode, each.estimate_us) for each in remotes]
        for each, calls in zip(series, taken, strict=True):
            each.extend(calls, mode)
        restarted = [each for each, calls in zip(series, taken, strict=True) if calls and each.restarts]
        rounds += 1
    return series


def host_costs(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Return the microseconds that the host spends in each eager call. Bursts are too short to fill the launch queue.

    Needs a process that has never profiled: CUPTI stays attached, and slows every launch.
    """
    costs: list[list[float]] = [[] for _ in calls]
    deadline = perf_counter() + HOST_BUDGET_S
    for _ in range(HOST_ROUNDS):
        for call, cost in zip(calls, costs, strict=True):
            before = perf_counter()
            call()
            torch.cuda.synchronize()
            count = max(4, min(50, int(BURST_S / (perf_counter() - before))))
            call()  # the first launch after a pause costs more
            before = perf_counter()
            for _ in range(count):
                call()
            cost.append((perf_counter() - before) / count * 1e6)
            torch.cuda.synchronize()
        if perf_counter() > deadline:
            break
    return [statistics.median(cost) for cost in costs]
