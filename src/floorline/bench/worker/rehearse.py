"""A job's first calls, made ahead of it so that all that it needs is imported and compiled."""

import time

from floorline.bench.check.inputs import make_inputs
from floorline.bench.messages import Announce, Job, Stage
from floorline.bench.worker.candidates import local_candidates
from floorline.measure.session import DeviceSession


def rehearse(job: Job, session: DeviceSession, announce: Announce) -> dict[str, float]:
    """Call each candidate once, and return the seconds of those that did not raise. The job itself reports the rest."""
    announce(Stage("making inputs"))
    given, seconds = make_inputs(job, job.workloads[0], session.device), {}
    for candidate in local_candidates(job, session, announce):
        if not (candidate.skipped or candidate.is_reference):
            with candidate.record_failure("compiling"):
                began = time.perf_counter()
                candidate.prepare(given).call()
                session.synchronize()
                seconds[candidate.peer.name] = round(time.perf_counter() - began, 3)
    return seconds
