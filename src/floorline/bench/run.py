"""A whole run: plan the jobs, leave out the finished ones, share out the rest, and keep the records as they come."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from floorline.bench.messages import CheckResult, Job, JobResult, Machine, Progress, Stage, Warn
from floorline.bench.planning import Options, choose_workloads, plan
from floorline.bench.pool.lanes import Lanes, lane_count
from floorline.bench.pool.local import LocalExecutor
from floorline.bench.pool.ray_cluster import ray_executors
from floorline.bench.pool.scheduler import Executor, ExecutorLost, schedule
from floorline.bench.records import RunInfo, to_records
from floorline.bench.resume import ResumeIndex, stamp
from floorline.errors import InputError
from floorline.results import store
from floorline.results.history import origin_of
from floorline.results.record import Record
from floorline.trace.read import TraceSet


class _RunState:
    """A run's records and progress. Executors report to it from their own threads, which Ctrl-C does not interrupt."""

    def __init__(self, out: Path | None, progress: Progress) -> None:
        self._out, self._progress, self.lock = out, progress, threading.Lock()
        self.records: list[Record] = []
        self.index: ResumeIndex | None = None
        self.total = 0
        self._done: set[int] = set()
        self._rounds = Counter[Any]()
        self._thread = threading.local()

    def show(self, doing: str = "") -> None:
        label = getattr(self._thread, "label", "")
        self._progress(len(self._done), self.total, ": ".join(filter(None, (label, doing))))

    def announce(self, stage: Stage) -> None:
        if not self.total or getattr(self._thread, "label", None):
            self.show(f"{stage.doing} {stage.name or ''}".strip())

    def begin(self, job: Job) -> None:
        axes = (f"{axis}={size}" for axis, size in job.workloads[0].axes.items())
        self._thread.label = " ".join([job.definition.name, *axes, *([job.solution.name] if job.solution else [])])
        self.show()

    def keep(self, info: RunInfo, job: Job, result: JobResult) -> None:
        with self.lock:
            # Records with one run id and shape were timed together, so a shape's next solution gets another id.
            earlier = self._rounds[key := (job.definition.name, job.workloads[0].shape(job.definition))]
            self._rounds[key] += 1
            made = to_records(replace(info, id=f"{info.id}.{earlier}") if earlier else info, job, result)
            stamp(job, result, made, self.index)
            if self._out:
                store.append(self._out, made)
            self.records += made
            self._done.add(id(job))
            self._thread.label = ""

    def unfinished(self, jobs: Sequence[Job]) -> list[Job]:
        """Return what the results folder lacks of these jobs, and take over the records of the rest."""
        assert self.index
        left = []
        for job in jobs:
            found = [self.index.finished(job, workload) for workload in job.workloads]
            self.records += [record for records in found for record in records]
            if missing := tuple(each for each, records in zip(job.workloads, found, strict=True) if not records):
                left.append(replace(job, workloads=missing))
        return left


def other_gpus(machine: Machine, wanted: int | None) -> Sequence[str | None]:
    """Return CUDA_VISIBLE_DEVICES for each local executor after the first, which has the first GPU."""
    if not machine.device.is_gpu:
        return [None] * ((wanted or 1) - 1)
    if (wanted or 0) > machine.gpus:
        raise InputError(f"--workers {wanted}: there are {machine.gpus} GPU(s), and two workers cannot time on one")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else map(str, range(machine.gpus))
    return [name.strip() for name in names][1 : wanted or machine.gpus]


def _open_executors(stack: contextlib.ExitStack, options: Options, state: _RunState, warn: Warn) -> list[Executor]:
    if options.ray is not None:
        return stack.enter_context(ray_executors(options.ray, options.workers, options.limits, warn))

    def local(gpu: str | None) -> Executor:
        return stack.enter_context(contextlib.closing(LocalExecutor(options.limits, state.announce, warn, gpu)))

    first = local(None)
    return [first, *map(local, other_gpus(first.machine(), options.workers))]


def run(trace_set: TraceSet, options: Options, out: Path | None, progress: Progress, warn: Warn) -> list[Record]:
    """Return the records of all that was asked for, whether made now or found in `out`."""
    chosen = choose_workloads(trace_set, options)
    state = _RunState(out, progress)
    with contextlib.ExitStack() as stack:
        stack.callback(state.lock.acquire)  # last of all: let a write that is under way end, and no other begin
        progress(0, 0, "starting the worker")
        executors = _open_executors(stack, options, state, warn)
        try:
            info = RunInfo(executors[0].machine())
            parameters = {each.name: executors[0].parameters(each) for each in options.solutions}
        except ExecutorLost as lost:
            raise InputError(f"the cluster could not start a worker: {lost}") from None
        jobs = plan(trace_set, chosen, options, info.machine, parameters, warn)
        if out:
            store.prepare(out)
            state.index = ResumeIndex(out, info.machine, options.limits, warn)
            for solution in options.solutions:
                state.index.version(solution)  # now, so that a later edit is not taken for measured
            if not options.again and (left := state.unfinished(jobs)) != jobs:
                warn(f"{out} already holds {len(jobs) - len(left)} of {len(jobs)} results; --again runs them anew")
                jobs = left
        if len(executors) > 1 and not info.machine.device.is_gpu and not options.check_only:
            warn("workers that share a CPU disturb each other's times")

        def verify(executor: Executor) -> None:
            if (name := executor.machine().name) != info.machine.name:
                raise InputError(f"its device is {name}, and this run is on {info.machine.name}")

        def run_job(executor: Executor, job: Job) -> None:
            state.begin(job)
            state.keep(replace(info, machine=executor.machine()), job, executor.run(job))

        state.total = len(jobs)
        for job in (each for each in jobs if each.skipped):
            state.begin(job)
            state.keep(info, job, JobResult([job.result_for_all(*job.scored, CheckResult(None, str(job.skipped)))]))
        jobs = [job for job in jobs if not job.skipped]
        first = executors[0]
        if len(executors) == 1 and isinstance(first, LocalExecutor) and (count := lane_count(info.machine, jobs)) > 1:
            lanes = stack.enter_context(contextlib.closing(Lanes(first, count, options.limits, state.announce, warn)))
            progress(0, 0, f"compiling in {count} workers")
            executors, jobs = [lanes], lanes.rehearse(jobs)
            progress(0, 0, "measuring host cost")
            lanes.measure_host_costs()
        schedule(executors, jobs, verify, run_job, warn)
        progress(state.total, state.total, "done")
    unchecked = ((each.definition, text) for each in state.records for text in origin_of(each).unchecked_constraints)
    for name, text in dict.fromkeys(unchecked):
        warn(f"{name}: the constraint {text!r} could not be evaluated, so it was not checked")
    return state.records
