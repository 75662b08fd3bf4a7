"""A whole run: plan the jobs, see each through a worker, and keep the records as they come."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from floorline.bench import planner
from floorline.bench.job import OURS, Entry, Job, Outcome, Stage, Uncapturable, Verdict
from floorline.bench.planner import Options, Skip
from floorline.bench.records import Run, to_records
from floorline.bench.supervisor import Worker, WorkerLost
from floorline.errors import InputError
from floorline.results import store
from floorline.results.record import Record, Role
from floorline.trace.read import TraceSet

Progress = Callable[[int, int, str], None]  # shapes done, shapes in all, and what is happening


def _entry(job: Job, name: str, role: Role, verdict: Verdict) -> Entry:
    return Entry(name, role, {workload.uuid: verdict for workload in job.workloads})


def _subject_only(job: Job, verdict: Verdict) -> Outcome:
    if job.solution:
        return Outcome([_entry(job, job.solution.name, "solution", verdict)])
    return Outcome([_entry(job, OURS, "ours", verdict)])


def see_through(worker: Worker, job: Job) -> Outcome:
    """A contender that hangs or crashes gets that as its result, and the job starts again without it."""
    casualties: list[Entry] = []
    while True:
        try:
            outcome: Outcome = worker.ask("run", job)
        except Uncapturable:
            job = replace(job, eager=True)
        except WorkerLost as lost:
            name = lost.stage.name
            if name is None or name in job.excluded:
                return _subject_only(
                    job, replace(lost.verdict, log=f"failed while {lost.stage.doing}: {lost.verdict.log}")
                )
            casualties.append(_entry(job, name, lost.stage.role, lost.verdict))
            job = replace(job, excluded=job.excluded | {name})
        else:
            outcome.entries += casualties
            return outcome


def _host_costs(worker: Worker, job: Job, outcome: Outcome, warn: Callable[[str], None]) -> dict[str, float]:
    untimed = frozenset(entry.name for entry in outcome.entries if not entry.samples)
    try:
        return worker.ask("host_costs", replace(job, excluded=untimed)) if len(untimed) < len(outcome.entries) else {}
    except WorkerLost as lost:
        warn(f"{job.definition.name}: host cost was not measured: {lost.verdict.log.splitlines()[0]}")
        return {}


def run(
    trace_set: TraceSet, options: Options, out: Path | None, progress: Progress, warn: Callable[[str], None]
) -> list[Record]:
    chosen = planner.choose_workloads(trace_set, options)
    records: list[Record] = []
    done, total, label = 0, 0, ""

    def on_stage(stage: Stage) -> None:
        progress(done, total, f"{label}: {stage.doing} {stage.name or ''}".strip())

    with contextlib.ExitStack() as stack:
        # Two workers, because a process that has profiled pays for CUPTI at every later launch.
        worker, unprofiled = (stack.enter_context(Worker(options.timeout_s, on_stage, warn)) for _ in range(2))
        progress(0, 0, "starting the worker")
        try:
            this = Run(worker.ask("machine"))
            inputs_of = {name: list(trace_set.definitions[name].inputs) for name in chosen}
            unfit = worker.ask("unfit_definitions", options.solution, inputs_of) if options.solution else {}
        except WorkerLost as lost:
            what = "the worker" if lost.stage.doing == "starting" or not options.solution else options.solution.path
            raise InputError(f"{what} could not be loaded: {lost.verdict.log}") from None
        work = planner.plan(trace_set, chosen, options, this.machine, unfit, warn)
        if out:
            store.prepare(out)
        if with_host_costs := this.machine.device.is_gpu and not options.check_only:
            unprofiled.start()

        total, eager = len(work), set[str]()
        for done, item in enumerate(work):
            job = item.job if isinstance(item, Skip) else item
            name = job.definition.name
            label = " ".join([name, *(f"{axis}={size}" for axis, size in job.workloads[0].axes.items())])
            progress(done, total, label)
            if isinstance(item, Skip):
                outcome = _subject_only(job, Verdict(None, item.reason))
            else:
                outcome = see_through(worker, replace(job, eager=name in eager))
                if outcome.eager:  # one method for all of a definition's shapes from here on, and no more restarts
                    eager.add(name)
                if with_host_costs:
                    outcome.host_us = _host_costs(unprofiled, job, outcome, warn)
            made = to_records(this, job, outcome)
            if out:
                store.append(out, made)
            records += made
        progress(total, total, "done")
    return records
