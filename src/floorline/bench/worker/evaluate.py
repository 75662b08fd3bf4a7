"""One job from start to end: check every candidate, time those that pass in interleaved rounds, and check again."""

import functools
import itertools
import statistics
import warnings
from dataclasses import replace
from typing import Any, cast

import torch

from floorline.bench.check import inputs
from floorline.bench.check.hard import hard_goldens
from floorline.bench.check.outputs import VACUOUS, OutputChecker, tensors_in
from floorline.bench.check.work import reference_work
from floorline.bench.messages import HARNESS_S, TIMING_ALL, TURN_GRACE_S, Announce, CheckResult, Job, JobResult, Stage
from floorline.bench.solution.audit import AuditedCall
from floorline.bench.solution.client import SolutionCandidate, SolutionProcess
from floorline.bench.worker.candidates import LocalCandidate, cpu_baseline, local_candidates, peer_version
from floorline.hardware.floor import Work, floor
from floorline.measure import timing
from floorline.measure.clocks import read_clocks
from floorline.measure.session import DeviceSession
from floorline.measure.timers import Mode, Step
from floorline.trace import constraints
from floorline.trace.models import Workload

# For the rounds of one shape, beyond the minimum. Short kernels have their hundreds of samples sooner.
BUDGET_S, SHORT_BUDGET_S, SHORT_US = 1.0, 0.2, 100
COPY_SHOWN_ABOVE = 0.4  # bytes written per byte read, from which a copy is the fairer yardstick
FAR_BEHIND = 1.25  # times the fastest peer's estimate; a peer beyond this sets no speedup, and is timed roughly
SHORT_PATIENCE_S = 0.025  # for kernels to settle where there is no solution, and so none of unknown habits


def evaluate(job: Job, session: DeviceSession, announce: Announce, process: SolutionProcess) -> JobResult:
    process.start(job.pending_solution)
    solution = SolutionCandidate(job, process, session.device, announce) if job.pending_solution else None
    result = _Evaluation(job, session, announce, solution).run()
    if solution:
        result.reads = process.reads()
        process.release()
    return result


def _numbered(returned: Any) -> dict[str, torch.Tensor]:
    return {str(i): tensor for i, tensor in enumerate(tensors_in(returned))}


class _Evaluation:
    def __init__(self, job: Job, session: DeviceSession, announce: Announce, solution: SolutionCandidate | None):
        self.job, self.session, self.announce, self.solution = job, session, announce, solution
        self.checker = OutputChecker(job, session.device)
        # The default run without a GPU: the interpreter takes seconds a call, and only the peers get a time.
        self._brief = not (session.on_gpu or job.thorough or job.solution)
        announce(Stage("loading the reference"))
        self.local = local_candidates(job, session, announce)
        results = [each.result for each in (*self.local, solution) if each]
        self.result = JobResult(results, tolerances={n: self.checker.tolerances[n] for n in job.definition.outputs})

    def run(self) -> JobResult:
        if usable := [workload for workload in self.job.workloads if self._check(workload)]:
            for candidate in (each for each in self.local if each.result.passing):
                if candidate.role != "peer":
                    candidate.record_plan()
                if package := candidate.peer.package:
                    self.result.libs[package] = peer_version(candidate.peer) or ""
            if self.job.timed:
                self._time_candidates()
            self._check_again(usable[-1])
            if self.job.timed and (baseline := cpu_baseline(self.job, self.checker, self.announce)):
                self.result.candidates.append(baseline)
            if self.job.hard:
                self._check_hard(usable[-1])
        return self.result

    def _timeable(self) -> list[LocalCandidate]:
        """List the local candidates that have passed so far, except those in the interpreter."""
        return [each for each in self.local if each.timed and each.result.passing]

    def _check(self, workload: Workload) -> bool:
        """Check every candidate on a workload. Return False if its inputs cannot be had."""
        self.announce(Stage("running the reference"))
        try:
            self.checker.load(inputs.make_golden(self.job, workload, self.session.device))
        except (inputs.UnusableInputs, torch.OutOfMemoryError) as error:
            for result in self.result.candidates:
                result.checks[workload.uuid] = CheckResult(None, str(error).split("\n")[0])
            return False
        known = self.job.sizes | self.checker.golden.inputs
        self.result.unchecked_constraints.update(constraints.undecided(self.job.definition.constraints, known))
        self.result.tolerances |= {name: self.checker.tolerances[name] for name in self.checker.golden.written}
        for candidate in self.local:
            candidate.prepare_and_check(self.checker, workload.uuid)
        if self.solution:
            self.solution.result.checks[workload.uuid] = self.solution.check(workload, self.checker)
        if self.checker.is_vacuous():
            self.result.vacuous.add(workload.uuid)
            warnings.warn(f"{self.job.definition.name}: {VACUOUS}", stacklevel=1)
            for result in self.result.candidates:
                if result.checks[workload.uuid].status == "PASSED":
                    result.checks[workload.uuid] = CheckResult(None, VACUOUS)
        return True

    def _check_hard(self, workload: Workload) -> None:
        """Check the scored candidate on each hard input, until it fails one. Peers are only yardsticks."""
        ours = next((each for each in self.local if each.role == "ours"), None)
        scored = self.solution if self.job.solution else ours
        if not (scored and scored.result.passing):
            return
        self.announce(Stage("running the reference"))
        passed = []
        goldens = hard_goldens(self.job, workload, self.checker.golden, self.session.device)
        for golden in itertools.islice(goldens, 1 if self._brief else None):
            self.checker.load(golden)
            if isinstance(scored, SolutionCandidate):
                check = scored.check_hard(workload, self.checker)
            else:
                check = scored.check_hard(self.checker)
            if check.status == "PASSED":
                passed.append(golden.hard)
            elif check.status:
                scored.result.fail(replace(check, log=f'on the hard input "{golden.hard}": {check.log}'))
                break
            self.announce(Stage("running the reference"))
        scored.result.details["hard_inputs"] = tuple(passed)

    def _check_again(self, workload: Workload) -> None:
        """Check the very call that was timed, on new values at the old addresses. This catches a result that is
        cached, a kernel that is right only at first, and work that a graph did not capture."""
        candidates = self._timeable()  # the interpreter is slow, and has neither races nor graphs
        solution = self.solution if self.solution and self.solution.result.passing else None
        if not (candidates or solution):
            return
        self.announce(Stage("running the reference"))
        self.checker.load(inputs.make_golden(self.job, workload, self.session.device, attempt=1))
        for candidate in candidates:
            with candidate.record_failure("checking"):
                if (check := candidate.check(self.checker)).status != "PASSED":
                    candidate.result.fail(replace(check, log=f"on a later call with new values: {check.log}"))
        if solution:
            with solution.record_failure():
                solution.check_again(workload, self.checker)

    def _launchable(self, *, eager: bool) -> tuple[list[LocalCandidate], SolutionCandidate | None]:
        """Return the passing candidates that can be launched in this way. All can be launched eagerly."""
        solution = self.solution
        takes_part = solution and solution.result.passing and (eager or not solution.result.eager)
        return [each for each in self._timeable() if eager or not each.result.eager], solution if takes_part else None

    def _time_candidates(self) -> None:
        """Time the graphs by themselves, so that a candidate without one changes no other's time. If there is such a
        candidate, time all eagerly too, for a like comparison. Beside a solution, the others are timed only if it is.
        """
        solution = self.solution
        if not (solution.result.passing and solution.timed if solution else self._timeable()):
            return
        self.announce(Stage("measuring the device", grace_s=HARNESS_S))
        self.result.ceilings, self.result.method = self.session.ceilings, self.session.timer.method
        self.result.work = self.job.work or self._traced_work()
        self._capture()
        for eager in (False, True):
            if self._is_due(eager):
                self._warm_up(eager)
            if self._is_due(eager):  # warming up can fail a candidate
                self._run_rounds(eager)

    def _traced_work(self) -> Work | None:
        """Count the reference's work. One that cannot be traced leaves the shape without a floor."""
        self.announce(Stage("running the reference"))
        try:
            return reference_work(self.job, self.checker.spec, self.checker.golden.inputs)
        except Exception as error:
            self.session.require_alive(error)
            warnings.warn(
                f"{self.job.definition.name} has no floor: its reference cannot be traced: {error}", stacklevel=1
            )
            return None

    def _is_due(self, eager: bool) -> bool:
        """Tell whether some candidate's own time is to be taken with this kind of launch."""
        if self.solution and not self.solution.result.passing:
            return False
        return any(each.result.eager == eager for each in (*self._timeable(), self.solution) if each)

    def _capture(self) -> None:
        """Capture each candidate in a graph, and mark those that cannot be as eager."""
        graphs = self.session.on_gpu and not self.job.sampled
        if solution := self.solution:
            with solution.record_failure():
                solution.result.eager = not (graphs and solution.capture(self.checker))
        for candidate in self._timeable():
            with candidate.record_failure("capturing"):
                capturable = graphs and candidate.peer.name not in self.job.uncapturable
                candidate.result.eager = not (capturable and candidate.capture(self.checker))

    def _warm_up(self, eager: bool) -> None:
        timer, patience_s = self.session.timer, timing.PATIENCE_S if self.solution else SHORT_PATIENCE_S
        local, solution = self._launchable(eager=eager)
        for candidate in local:
            with candidate.record_failure("warming up"):
                candidate.estimate_us = timing.settle(timer, self._step(candidate, eager), patience_s)
            if self.job.one_by_one and candidate.result.passing:
                with candidate.record_failure("timing"):
                    steps, estimates = [self._step(candidate, eager)], [candidate.estimate_us]
                    timing.interleave(timer, steps, estimates, "cold", BUDGET_S, thorough=True)
        if solution:
            with solution.record_failure():
                solution.warm_up(eager, timer.method)

    def _step(self, candidate: LocalCandidate, eager: bool) -> Step:
        """Make a timed step. Beside a solution it is audited too, so that the device does the same between calls."""
        call = self.session.eager(candidate.prepared.call) if eager else candidate.call
        if self.solution is None:
            restores = candidate.is_reference and self.checker.golden.written
            return Step(call, self.checker.restore_written if restores else candidate.prepared.reset)
        audited = AuditedCall(call, self.solution.variation, self.checker.live, _numbered)

        def reset() -> None:
            audited.reset()
            if candidate.prepared.reset:
                candidate.prepared.reset()

        return Step(audited.call, reset)

    def _copies(self, mode: Mode, eager: bool) -> list[Step]:
        """Make plain copies of as many bytes as the op moves, if it writes about as much as it reads."""
        work = self.job.work
        if not (work and self.session.on_gpu and work.write_bytes > COPY_SHOWN_ABOVE * work.read_bytes):
            return []
        if work.operand != "fp32" or self.job.plans:  # the yardstick of tensor-core work is the peak
            return []
        from floorline.measure.probes import copiers

        calls = copiers((work.read_bytes + work.write_bytes) // 2)
        steps = [Step(call if eager else timing.capture(call)) for call in calls]
        if mode == "sustained":  # a block takes a second or more, which only the likeliest copy is worth
            return [min(steps, key=functools.partial(timing.estimate, self.session.timer))]
        return steps

    def _run_rounds(self, eager: bool) -> None:
        """Time all that can be launched in this way. The shape's first rounds fix its mode, copy and clocks."""
        result, timer, work, first = self.result, self.session.timer, self.result.work, not self.result.mode
        local, solution = self._launchable(eager=eager)
        candidates = [each for each in (*local, solution) if each]
        fastest_us = min(each.estimate_us for each in candidates)
        memory_bound = work is not None and floor(work, self.session.ceilings).bound != "compute"
        chosen = result.mode or self.job.mode
        result.mode = mode = cast(Mode, chosen or timing.default_mode(timer, fastest_us, memory_bound))
        self.announce(Stage("preparing", grace_s=HARNESS_S))
        copies = self._copies(mode, eager) if first else []
        peers = {i: each.estimate_us for i, each in enumerate(local) if each.role == "peer" and each.estimate_us}
        rough = {i for i, us in peers.items() if us > FAR_BEHIND * min(peers.values())}
        for i in rough:
            local[i].result.rough = True
        series = timing.interleave(
            timer,
            [*(self._step(each, eager) for each in local), *copies],
            [each.estimate_us for each in local] + [fastest_us] * len(copies),
            mode,
            SHORT_BUDGET_S if fastest_us < SHORT_US or self._brief else BUDGET_S,
            thorough=mode == "sustained" and self.job.thorough,
            rough=rough,
            remote=timing.Remote(solution.take_turn, solution.estimate_us) if solution else None,
            on_turn=lambda: self.announce(Stage(TIMING_ALL, grace_s=TURN_GRACE_S[mode])),
        )
        self.announce(Stage("preparing", grace_s=HARNESS_S))
        if first:
            result.clocks, result.resolution_us = read_clocks(self.session.device), timer.resolution_us
            copied = [series.pop(len(local)) for _ in copies]
            result.copy_us = min((statistics.median(each.samples) for each in copied), default=None)
        for candidate, each in zip(candidates, series, strict=True):
            if candidate.result.passing and not each.empty:
                candidate.result.keep(each.samples, each.kernels, eager=eager)
            elif candidate.result.passing and any(self.checker.spec.output_bytes):
                candidate.result.fail(CheckResult("RUNTIME_ERROR", "a timed call put no work on the device"))
        if solution and solution.result.passing:
            with solution.record_failure():
                solution.check_timed_calls(self.checker)
