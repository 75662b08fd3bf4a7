"""What an eager call costs the host. Runs in a worker that has never profiled, since CUPTI slows every launch."""

import contextlib
import functools
from collections.abc import Callable

from floorline.bench.check.inputs import make_inputs
from floorline.bench.messages import BARE_LAUNCH, Announce, CandidateFailed, Job, Stage
from floorline.bench.solution.client import SolutionCandidate, SolutionProcess
from floorline.bench.worker.candidates import local_candidates
from floorline.kernels.runtime.planned_call import record_calls
from floorline.measure import timing
from floorline.measure.session import DeviceSession


def _call_all(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()


def host_times(job: Job, session: DeviceSession, announce: Announce, process: SolutionProcess) -> dict[str, float]:
    """Time each candidate but the plain reference and torch.compile, and our kernels as `kernel[grid](...)`.

    Other libraries take long to prepare, and are timed on one shape of each definition of a thorough run.
    """
    with_libraries = job.thorough and job.probed
    process.start(solution := job.pending_solution)
    announce(Stage("making inputs"))
    given = make_inputs(job, job.workloads[0], session.device)
    calls = {}
    for candidate in local_candidates(job, session, announce):
        peer = candidate.peer
        if candidate.skipped or candidate.is_reference or peer.compiles or (peer.package and not with_libraries):
            continue
        prepared = candidate.prepare(given)
        planned = record_calls(prepared.call)
        calls[peer.name] = prepared.call
        if candidate.role == "ours":
            launches = [launch.through_triton(call.tensors) for call in planned for launch in call.launches()]
            calls[BARE_LAUNCH] = launches[0] if len(launches) == 1 else functools.partial(_call_all, launches)
    announce(Stage("measuring host cost"))
    times_us = dict(zip(calls, timing.host_costs(list(calls.values())), strict=True))
    if solution:
        with contextlib.suppress(CandidateFailed):  # it has been checked already, and merely goes without this figure
            SolutionCandidate(job, process, session.device, announce).send_inputs(job.workloads[0], given)
            process.request("compiling", "call_once")
            times_us[solution.name] = process.request("measuring host cost", "host_cost")
        process.release()
    return times_us
