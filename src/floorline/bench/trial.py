"""One job from start to end: check, time, and check again. Runs in the worker."""

import contextlib
import dataclasses
import functools
import statistics
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch

from floorline.bench import inputs
from floorline.bench.entrants import Entrant, entrants, package_version
from floorline.bench.job import BARE_LAUNCH, Entry, Job, Outcome, Stage, Uncapturable, Verdict
from floorline.bench.judge import Judge, poison
from floorline.bench.station import Station
from floorline.kernels import planning
from floorline.kernels.case import Prepared
from floorline.kernels.runtime.scope import observe
from floorline.measure import timing
from floorline.measure.clocks import read_clocks
from floorline.measure.compare import BrokenReference
from floorline.measure.timers import Mode, Step
from floorline.trace.models import Status

BUDGET_S = 1.0  # for the rounds of one shape, beyond the minimum
COPY_SHOWN_ABOVE = 0.4  # bytes written per byte read, from which a copy is the fairer yardstick


@dataclass
class Runner:
    entrant: Entrant
    entry: Entry
    prepared: Prepared | None = None
    graph: timing.Graph | None = None
    estimate_us: float = 0.0

    @property
    def call(self) -> Callable[[], Any]:
        assert self.prepared
        return self.graph or self.prepared.call

    @property
    def reset(self) -> Callable[[], object] | None:
        return self.prepared.reset if self.prepared else None


def failure(error: BaseException) -> Verdict:
    """The cause on the first line, then the traceback without the harness's own frames."""
    compiling = any("Compil" in kind.__name__ or kind.__name__ == "OutOfResources" for kind in type(error).__mro__)
    status: Status = "COMPILE_ERROR" if compiling else "RUNTIME_ERROR"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "floorline/bench" not in frame.filename]
    return Verdict(status, f"{type(error).__name__}: {error}\n{''.join(traceback.format_list(frames[-8:]))}".strip())


def _call_all(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()


class Trial:
    def __init__(self, job: Job, station: Station, announce: Callable[[Stage], None]) -> None:
        self.job, self.station, self.announce = job, station, announce
        self.judge = Judge(job, station.device)
        announce(Stage("loading the reference"))
        self.runners = [Runner(each, Entry(each.name, each.role)) for each in entrants(job, station.device)]
        self.outcome = Outcome([runner.entry for runner in self.runners])

    def run(self) -> Outcome:
        usable = self._check_workloads()
        if not usable:
            return self.outcome
        for runner in self._passing():
            if runner.entrant.role in ("ours", "variant"):
                runner.entry.facts = self._facts(runner)
            if runner.entrant.package:
                self.outcome.libs[runner.entrant.package] = package_version(runner.entrant.package) or ""
        if self.job.timed and (timed := [runner for runner in self._passing() if runner.entrant.timed]):
            self._time(timed)
        # New values at the old addresses, through the very call that was timed: this catches a result that is
        # cached, a kernel that is right only at first, and work that a graph did not capture.
        self.announce(Stage("running the reference"))
        self.judge.load(inputs.draw(self.job, usable[-1], self.station.device, attempt=1))
        for runner in self._passing():
            with self._blamed(runner, "checking again"):
                if runner.graph:
                    poison(runner.graph.outputs)
                verdict = self.judge.check(runner.entrant, runner.call, runner.reset)
                if verdict.status != "PASSED":
                    self._fail(
                        runner, dataclasses.replace(verdict, log=f"on a later call with new values: {verdict.log}")
                    )
        return self.outcome

    def host_costs(self) -> dict[str, float]:
        """Of each contender's eager call, and of our kernels launched as `kernel[grid](...)`."""
        self.announce(Stage("making inputs"))
        given = inputs.make_inputs(self.job, self.job.workloads[0], self.station.device)
        calls = {}
        for runner in (runner for runner in self.runners if not runner.entrant.skipped):
            with self._blamed(runner, "measuring host cost"):
                prepared = runner.entrant.prepare(given)
                if prepared.reset:
                    prepared.reset()
                made = observe(prepared.call)
                calls[runner.entrant.name] = prepared.call
                if runner.entrant.role == "ours":
                    launches = [launch.through_triton(call.tensors) for call in made for launch in call.launches()]
                    calls[BARE_LAUNCH] = launches[0] if len(launches) == 1 else functools.partial(_call_all, launches)
        return dict(zip(calls, timing.host_costs(list(calls.values())), strict=True))

    def _passing(self) -> list[Runner]:
        return [
            r
            for r in self.runners
            if r.prepared and all(v.status in ("PASSED", None) for v in r.entry.verdicts.values())
        ]

    def _fail(self, runner: Runner, verdict: Verdict) -> None:
        runner.entry.verdicts = {uuid: verdict if v.status else v for uuid, v in runner.entry.verdicts.items()}
        runner.entry.samples = []

    @contextlib.contextmanager
    def _blamed(self, runner: Runner, doing: str, uuid: str | None = None) -> Iterator[None]:
        """An exception inside fails the contender: on one workload, or with no `uuid` on all."""
        self.announce(Stage(doing, runner.entrant.name, runner.entrant.role))
        try:
            yield
        except BrokenReference:
            self.announce(Stage("running the reference"))
            raise
        except Uncapturable:
            raise
        except (Exception, SystemExit) as error:
            self.station.require_alive(error)
            if uuid is None:
                self._fail(runner, failure(error))
            else:
                runner.entry.verdicts[uuid] = failure(error)

    def _check_workloads(self) -> list[Any]:
        usable = []
        for workload in self.job.workloads:
            self.announce(Stage("running the reference"))
            unusable = None
            try:
                self.judge.load(inputs.draw(self.job, workload, self.station.device))
                usable.append(workload)
            except (inputs.Unusable, torch.OutOfMemoryError) as error:
                unusable = str(error).split("\n")[0]
            for runner in self.runners:
                if reason := unusable or runner.entrant.skipped:
                    runner.entry.verdicts[workload.uuid] = Verdict(None, reason)
                    continue
                with self._blamed(runner, "checking", workload.uuid):
                    runner.prepared = runner.entrant.prepare(self.judge.live)
                    runner.entry.verdicts[workload.uuid] = self.judge.check(runner.entrant, runner.call, runner.reset)
        return usable

    def _facts(self, runner: Runner) -> dict[str, Any]:
        (call,) = observe(runner.call, dry=True)
        return {
            "implementation": call.implementation if self.station.on_gpu else "triton, interpreted",
            "plan": call.plan and planning.describe(call.plan),
            "workspace_bytes": call.workspace_bytes,
        }

    def _capture(self, runner: Runner) -> bool:
        """Whether a graph does all that the call does. Work on a stream of its own would be left out."""
        try:
            runner.graph = graph = timing.capture(runner.call)
        except Exception as error:
            self.station.require_alive(error)
            raise Uncapturable from None
        torch.cuda.synchronize()
        poison(graph.outputs)
        return self.judge.check(runner.entrant, graph, runner.reset).status == "PASSED"

    def _step(self, runner: Runner) -> Step:
        if not (self.outcome.eager and self.station.on_gpu):
            return Step(runner.call, runner.reset)

        def settle() -> None:  # so that work left running on another stream is not put down to the next contender
            torch.cuda.synchronize()
            if runner.reset:
                runner.reset()

        return Step(runner.call, settle)

    def _copies(self) -> list[Step]:
        job = self.job
        work = job.service.work(job.workloads[0].axes | job.definition.constants) if job.service else None
        if not (work and self.station.on_gpu and work.write_bytes > COPY_SHOWN_ABOVE * work.read_bytes):
            return []
        if work.operand != "fp32" or job.plans:  # the yardstick of tensor-core work is the peak
            return []
        from floorline.measure.probes import copiers

        calls = copiers((work.read_bytes + work.write_bytes) // 2)
        return [Step(call if self.outcome.eager else timing.capture(call)) for call in calls]

    def _time(self, runners: list[Runner]) -> None:
        self.announce(Stage("measuring the device"))
        outcome, timer = self.outcome, self.station.timer
        outcome.ceilings, outcome.method = self.station.ceilings, timer.method
        outcome.eager = self.job.eager or not self.station.on_gpu
        for runner in runners:
            with self._blamed(runner, "capturing"):
                outcome.eager = outcome.eager or not self._capture(runner)
        for runner in runners:
            if outcome.eager:
                runner.graph = None
            with self._blamed(runner, "warming up"):
                runner.estimate_us = timing.estimate(timer, self._step(runner))
        if not (runners := [runner for runner in runners if any(runner is each for each in self._passing())]):
            return

        # Together they cannot be told apart; the last to have joined, a user's function if any, is the suspect.
        suspect = next((runner for runner in reversed(runners) if runner.entrant.role == "solution"), runners[0])
        estimates, copies = [runner.estimate_us for runner in runners], self._copies()
        outcome.mode = mode = cast(Mode, self.job.mode or timing.default_mode(timer, estimates))
        self.announce(Stage("timing", suspect.entrant.name, suspect.entrant.role))
        steps = [*map(self._step, runners), *copies]
        series = timing.interleave(timer, steps, estimates + [min(estimates)] * len(copies), mode, BUDGET_S)
        outcome.clocks = read_clocks(self.station.device)
        outcome.copy_us = min((statistics.median(each.samples) for each in series[len(runners) :]), default=None)
        for runner, each in zip(runners, series, strict=False):
            if not each.empty:
                runner.entry.samples, runner.entry.kernels = each.samples, each.kernels
            elif any(0 not in shape for shape in self._output_shapes()):
                self._fail(runner, Verdict("RUNTIME_ERROR", "a timed call put no work on the device"))

    def _output_shapes(self) -> list[tuple[int, ...]]:
        shapes = self.job.definition.shapes(self.job.workloads[0].axes)
        return [shapes.get(name, ()) for name in self.job.definition.outputs]
