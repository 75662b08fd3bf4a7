"""The executor for one device of this machine, and retrying a job when a candidate takes its worker down."""

import contextlib
import inspect
import time
from collections import defaultdict
from dataclasses import replace

from floorline.bench.messages import TIMING_ALL, Announce, Job, JobResult, Limits, Machine, Stage, UserFunction, Warn
from floorline.bench.process.handle import ProcessHandle, ProcessLost
from floorline.errors import InputError


def run_with_retries(worker: ProcessHandle, job: Job) -> JobResult:
    """Run a job. A candidate that hangs or crashes gets that as its result, and the job starts again without it."""
    crashed = []
    while True:
        try:
            result: JobResult = worker.request("evaluate", job)
        except ProcessLost as lost:
            name = lost.stage.name
            if lost.capture_failed and name and name not in job.uncapturable:
                job = replace(job, uncapturable=job.uncapturable | {name})
            elif name is None and lost.stage.doing == TIMING_ALL and not job.one_by_one:
                job = replace(job, one_by_one=True)
            elif name is None or name in job.excluded:
                log = f"failed while {lost.stage.doing}: {lost.check.log}"
                return JobResult([job.result_for_all(*job.scored, replace(lost.check, log=log))])
            else:
                crashed.append(job.result_for_all(name, lost.stage.role, lost.check))
                job = replace(job, excluded=job.excluded | {name})
        else:
            result.candidates += crashed
            return result


class LocalExecutor:
    def __init__(self, limits: Limits, announce: Announce, warn: Warn, gpu: str | None = None) -> None:
        self._announce, self._warn = announce, warn
        self._seconds: dict[str, float] = defaultdict(float)
        self._doing, self._since = "preparing", time.perf_counter()
        self._machine: Machine | None = None
        # Two workers, because a process that has profiled pays for CUPTI at every later launch.
        self.worker, self._unprofiled = (ProcessHandle(limits, self._enter, warn, gpu=gpu) for _ in range(2))

    def _enter(self, stage: Stage) -> None:
        now = time.perf_counter()
        self._seconds[self._doing] += now - self._since
        self._doing, self._since = stage.doing, now
        self._announce(stage)

    def machine(self) -> Machine:
        try:
            self._machine = self._machine or self.worker.request("machine")
        except ProcessLost as lost:
            raise InputError(f"the worker could not be started: {lost.check.log}") from None
        assert self._machine
        return self._machine

    def parameters(self, solution: UserFunction) -> inspect.Signature | None:
        try:
            return self.worker.request("parameters", solution)
        except ProcessLost as lost:
            raise InputError(f"{solution.name} could not be loaded: {lost.check.log}") from None

    def run(self, job: Job, host_us: dict[str, float] | None = None) -> JobResult:
        """Run a job, and measure its host costs unless they are given."""
        if with_host_times := host_us is None and job.timed and not job.sampled and self.machine().device.is_gpu:
            self._unprofiled.start()
            if job.solution:  # so that its two processes start side by side
                with contextlib.suppress(ProcessLost):
                    self._unprofiled.request("start_solution", job.solution)
        self._enter(Stage("preparing"))
        self._seconds.clear()
        result = run_with_retries(self.worker, job)
        if with_host_times:
            timed = frozenset(each.name for each in result.candidates if each.samples)
            host_us = self.host_times(self._unprofiled, replace(job, only=timed))
        result.host_us = host_us or {}
        if result.clocks and job.solution:  # the two solution processes are no strangers on the GPU
            result.clocks["processes"] = max(result.clocks["processes"] - 2, min(result.clocks["processes"], 2))
        self._enter(Stage("preparing"))
        result.seconds = {doing: round(seconds, 3) for doing, seconds in self._seconds.items()}
        return result

    def host_times(self, unprofiled: ProcessHandle, job: Job) -> dict[str, float]:
        try:
            return unprofiled.request("host_times", job) if job.only else {}
        except ProcessLost as lost:
            self._warn(f"{job.definition.name}: host cost was not measured: {lost.check.log.splitlines()[0]}")
            return {}

    def close(self) -> None:
        self.worker.close()
        self._unprofiled.close()
