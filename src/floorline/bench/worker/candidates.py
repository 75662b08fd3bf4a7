"""The candidates that run in the worker itself: our kernel, its variants, the peers and the CPU baseline."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from floorline.bench.check import inputs
from floorline.bench.check.outputs import OutputChecker, poison
from floorline.bench.messages import HARNESS_S, Announce, CandidateResult, CheckResult, Job, Stage, failure
from floorline.definitions.match import OURS
from floorline.kernels import planning
from floorline.kernels.case_types import Inputs, Peer, Prepared, case_of
from floorline.kernels.runtime.fingerprint import fingerprint
from floorline.kernels.runtime.planned_call import record_calls
from floorline.measure import timing
from floorline.measure.compare import BrokenReference
from floorline.measure.session import DeviceSession, Uncapturable
from floorline.results.record import REFERENCE, Role

CPU_BASELINE = "CPU, one thread"


@dataclass
class LocalCandidate:
    session: DeviceSession
    announce: Announce
    peer: Peer  # its `prepare` takes inputs by the definition's names
    role: Role
    output_names: list[str]
    timed: bool = True
    skipped: str | None = None
    is_reference: bool = False  # then its outputs may be wider than the declared ones
    graph: timing.Graph | None = None
    estimate_us: float = 0.0

    def __post_init__(self) -> None:
        self.result = CandidateResult(self.peer.name, self.role)

    @property
    def call(self) -> Callable[[], Any]:
        return self.graph or self.prepared.call

    def begin(self, doing: str) -> None:
        self.announce(Stage(doing, self.peer.name, self.role))

    @contextlib.contextmanager
    def record_failure(self, doing: str, uuid: str | None = None) -> Iterator[None]:
        """Begin a stage in which an exception fails the candidate: on one workload, or with no `uuid` on all."""
        self.begin(doing)
        try:
            yield
        except BrokenReference:
            self.announce(Stage("running the reference"))
            raise
        except Uncapturable:
            raise
        except (Exception, SystemExit) as error:
            self.session.require_alive(error)
            if uuid is None:
                self.result.fail(failure(error))
            else:
                self.result.checks[uuid] = failure(error)

    def prepare(self, given: Inputs) -> Prepared:
        """Make a call on `given` ready, outside any check."""
        self.begin("compiling")
        prepared = self.peer.prepare(given)
        if prepared.reset:
            prepared.reset()
        return prepared

    def prepare_and_check(self, checker: OutputChecker, uuid: str) -> None:
        if self.skipped:
            self.result.checks[uuid] = CheckResult(None, self.skipped)
            return
        began = time.perf_counter()

        def first_call() -> Any:
            self.begin("compiling")
            returned = self.prepared.call()
            self.session.synchronize()
            self.result.details.setdefault("first_call_s", round(time.perf_counter() - began, 3))
            self.begin("checking")
            return returned

        with self.record_failure("compiling", uuid):
            self.prepared = self.peer.prepare(checker.live)
            self.begin("checking")
            self.result.checks[uuid] = checker.check(self.prepared, first_call, self.output_names, self.is_reference)

    def check(self, checker: OutputChecker) -> CheckResult:
        if self.graph:
            poison(self.graph.outputs, sparing=checker.live)
        return checker.check(self.prepared, self.call, self.output_names, self.is_reference)

    def check_hard(self, checker: OutputChecker) -> CheckResult:
        self.begin("checking")
        try:
            return self.check(checker)
        except Exception as error:
            self.session.require_alive(error)
            return failure(error)

    def record_plan(self) -> None:
        """Note in the result which of our kernels ran."""
        (call,) = record_calls(self.call, dry=True)
        self.result.details |= {
            "implementation": call.implementation if self.session.on_gpu else "triton, interpreted",
            "plan": call.plan and planning.describe(call.plan),
            "workspace_bytes": call.workspace_bytes,
        }
        if self.session.on_gpu and call.plan:
            self.result.details["fingerprint"] = fingerprint(call.launches())
            self.result.details["user_tuned"] = planning.is_user_tuned(call.op.planner, call.problem, call.device)

    def capture(self, checker: OutputChecker) -> bool:
        """Capture a graph, and return whether it does all that the call does. It would miss an unjoined stream."""
        if self.is_reference and timing.waits_for_device(self.call):  # plain references often do
            return False
        self.graph = self.session.capture(self.call)
        if self.check(checker).status != "PASSED":
            self.graph = None
        return self.graph is not None


def peer_version(peer: Peer) -> str | None:
    """Return the version of the package that a peer comes from, or None if it is not installed. Imports nothing."""
    package = peer.package or "torch"
    if importlib.util.find_spec(package) is None:
        return None
    try:
        return importlib.metadata.version(peer.distribution or package)
    except importlib.metadata.PackageNotFoundError:  # a build under another name
        return "unknown version"


def _family_candidates(job: Job, session: DeviceSession, announce: Announce) -> Iterator[LocalCandidate]:
    assert job.match
    case, on_gpu, to_ours = case_of(job.match.signature), session.on_gpu, job.match.arguments
    output_names, axes = job.match.output_names, job.match.our_axes(job.sizes)

    def candidate(peer: Peer, role: Role, skipped: str | None = None, plan: Any = None) -> LocalCandidate:
        interpreted = role == "ours" and not on_gpu

        def prepare(given: Inputs) -> Prepared:
            prepared = peer.prepare(to_ours(given))
            return prepared.pinned(implementation="triton", plan=plan) if interpreted or plan else prepared

        renamed = replace(peer, prepare=prepare)
        return LocalCandidate(session, announce, renamed, role, output_names, timed=not interpreted, skipped=skipped)

    ours = Peer(OURS, lambda given: Prepared(case.ours(given)))
    if job.plans:
        yield from (candidate(replace(ours, name=planning.describe(plan)), "ours", plan=plan) for plan in job.plans)
        return
    if on_gpu or not job.solution:  # beside a solution ours is only a yardstick, and the interpreter gives no time
        yield candidate(ours, "ours", job.ours_skipped)
    if on_gpu and not job.ours_skipped:
        yield from (candidate(variant, "variant") for variant in case.variants)
    dtype = next(iter(job.definition.inputs.values())).dtype
    for peer in case.peers:
        if (on_gpu or peer.on_cpu) and peer.suits(axes) and dtype in (peer.dtypes or (dtype,)):
            absent = peer.package and peer_version(peer) is None
            yield candidate(peer, "peer", peer.absence if absent else None)


def local_candidates(job: Job, session: DeviceSession, announce: Announce) -> list[LocalCandidate]:
    """List a job's candidates other than its solution. Where no peer can run, the reference is timed instead."""
    found = list(_family_candidates(job, session, announce)) if job.match else []
    if job.timed and not job.plans and not any(each.role == "peer" and not each.skipped for each in found):
        reference, names = inputs.reference_of(job)
        peer = Peer(REFERENCE, lambda given: Prepared(functools.partial(reference, given)))
        found.append(LocalCandidate(session, announce, peer, "peer", names, is_reference=True))
    return [each for each in found if job.includes(each.peer.name) and (job.timed or each.role != "peer")]


def cpu_baseline(job: Job, checker: OutputChecker, announce: Announce) -> CandidateResult | None:
    """Check and time a family's CPU baseline on the checker's inputs. The result stands for the whole shape.

    It makes one call, on one thread, because the largest take seconds during which the GPU waits.
    """
    if not (job.match and job.thorough) or job.plans or job.solution or job.ours_skipped:
        return None
    if CPU_BASELINE in job.excluded or (function := case_of(job.match.signature).host_baseline) is None:
        return None
    announce(Stage("timing", CPU_BASELINE, "variant", grace_s=HARNESS_S))
    samples, threads = [], torch.get_num_threads()
    try:
        given = job.match.arguments(checker.golden.inputs)
        given |= {name: tensor.to("cpu", copy=True) for name, tensor in inputs.only_tensors(given).items()}
        torch.set_num_threads(1)
        began = time.perf_counter()
        returned = function(**given)
        us = (time.perf_counter() - began) * 1e6
        outputs = [each.to(checker.spec.device) for each in (returned if isinstance(returned, tuple) else [returned])]
        check = checker.compare(checker.spec.outputs(outputs, job.match.output_names, any_dtype=True), checker.golden)
        if check.status == "PASSED":
            samples.append(us)
    except Exception as error:
        check = failure(error)
    finally:
        torch.set_num_threads(threads)
    return replace(job.result_for_all(CPU_BASELINE, "variant", check), samples=samples, on_host=True)
