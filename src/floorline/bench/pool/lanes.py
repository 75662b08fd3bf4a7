"""Several workers on one GPU, which compile side by side and then time one after the other.

Importing and compiling take longer than timing, and need only a core each. Much of it is cached in the process alone,
so the worker that rehearsed a definition is the one that runs it.
"""

import contextlib
import inspect
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from floorline.bench.messages import Announce, Job, JobResult, Limits, Machine, UserFunction, Warn, free_host_memory
from floorline.bench.pool.local import LocalExecutor
from floorline.bench.process.handle import ProcessLost

MAX_LANES = 16
LANE_GPU_BYTES, LANE_HOST_BYTES = 2**30, 4 * 2**30  # of an idle worker: its context, libraries and flush buffer
LANES_SHARE = 0.2  # of the GPU's memory, for all idle workers
PEERS_MARGIN = 1.25  # on a job's footprint, which leaves out the peers' own copies of its weights


def lane_count(machine: Machine, jobs: Sequence[Job]) -> int:
    """Return how many lanes the cores, the memories and the number of definitions allow. A CPU has none."""
    if not machine.device.is_gpu:
        return 0
    definitions = {job.definition.name for job in jobs if job.solution is None}
    by_memory = min(int(LANES_SHARE * machine.memory_bytes), free_host_memory() * LANE_GPU_BYTES // LANE_HOST_BYTES)
    return min(MAX_LANES, len(os.sched_getaffinity(0)), len(definitions), by_memory // LANE_GPU_BYTES)


class _MemoryBudget:
    """Keeps the rehearsals that run at one time within the GPU's memory."""

    def __init__(self, total_bytes: float) -> None:
        self._free, self._changed = total_bytes, threading.Condition()

    @contextlib.contextmanager
    def holding(self, nbytes: float) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: nbytes <= self._free)
            self._free -= nbytes
        try:
            yield
        finally:
            with self._changed:
                self._free += nbytes
                self._changed.notify_all()


@dataclass
class _Rehearsed:
    job: Job
    first_call_s: dict[str, float]  # by candidate; one that raised is absent
    host_us: dict[str, float] = field(default_factory=dict)


class Lanes:
    """An executor that runs each rehearsed job in its lane, and any other job in `plain`."""

    def __init__(self, plain: LocalExecutor, count: int, limits: Limits, announce: Announce, warn: Warn) -> None:
        self._plain, self._room_bytes = plain, plain.machine().memory_bytes - count * LANE_GPU_BYTES
        self._budget = _MemoryBudget(self._room_bytes)
        self._waiting = {LocalExecutor(limits, announce, warn): list[_Rehearsed]() for _ in range(count)}

    def machine(self) -> Machine:
        return self._plain.machine()

    def parameters(self, solution: UserFunction) -> inspect.Signature | None:
        return self._plain.parameters(solution)

    def _on_each(self, work: Callable[[LocalExecutor], object]) -> None:
        threads = ThreadPoolExecutor(len(self._waiting))
        try:
            list(threads.map(work, self._waiting))
        finally:
            threads.shutdown(wait=False)  # after Ctrl-C, `close` ends what they wait for

    def _rehearse_definition(self, lane: LocalExecutor, jobs: list[Job]) -> None:
        """Stop at a hang or a crash. The rest are then ordinary jobs, which find out whose it is."""
        with contextlib.suppress(ProcessLost):
            for job in jobs:
                with self._budget.holding(job.footprint / 2):  # there is no reference
                    self._waiting[lane].append(_Rehearsed(job, lane.worker.request("rehearse", job)))

    def rehearse(self, jobs: Sequence[Job]) -> list[Job]:
        """Rehearse the jobs that score our kernels and fit beside the idle lanes. Return all, in the order to run."""
        suited = [job for job in jobs if job.solution is None and PEERS_MARGIN * job.footprint <= self._room_bytes]
        by_definition = [list(group) for _, group in itertools.groupby(suited, lambda job: job.definition.name)]
        pending = iter(sorted(by_definition, key=len, reverse=True))

        def take(lane: LocalExecutor) -> None:
            for each in pending:
                self._rehearse_definition(lane, each)
            if not self._waiting[lane]:
                lane.close()

        self._on_each(take)
        taken = {id(each.job): each.job for rehearsed in self._waiting.values() for each in rehearsed}
        return [*taken.values(), *(job for job in jobs if id(job) not in taken)]

    def _ahead_of_jobs(self, lane: LocalExecutor, request: str) -> None:
        """If this fails, the lane's first job meets the fault and reports it."""
        if any(each.job.timed for each in self._waiting[lane]):
            with contextlib.suppress(ProcessLost):
                lane.worker.request(request)

    def measure_host_costs(self) -> None:
        """Measure one job at a time, on a quiet machine. Only then may the lanes start CUPTI, which slows launches."""
        for lane, rehearsed in self._waiting.items():
            for each in (each for each in rehearsed if each.job.timed and not each.job.sampled):
                each.host_us = lane.host_times(lane.worker, replace(each.job, only=frozenset(each.first_call_s)))
            self._ahead_of_jobs(lane, "release_memory")
        self._on_each(lambda lane: self._ahead_of_jobs(lane, "start_timer"))

    def run(self, job: Job) -> JobResult:
        """Run the next job of those that `rehearse` returned. A lane closes after its last."""
        lane = next((lane for lane, left in self._waiting.items() if left and left[0].job is job), None)
        if lane is None:
            return self._plain.run(job)
        rehearsed = self._waiting[lane].pop(0)
        result = lane.run(job, host_us=rehearsed.host_us)
        for candidate in result.candidates:
            if "first_call_s" in candidate.details and candidate.name in rehearsed.first_call_s:
                candidate.details["first_call_s"] = rehearsed.first_call_s[candidate.name]
        if result.clocks:  # the idle lanes are no strangers on the GPU
            idle = sum(other.worker.running for other in self._waiting if other is not lane)
            result.clocks["processes"] = max(1, result.clocks["processes"] - idle)
        if not self._waiting[lane]:
            lane.close()
        return result

    def close(self) -> None:
        for lane in self._waiting:
            lane.close()
