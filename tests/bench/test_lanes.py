"""Workers that compile side by side, and then take turns."""

import contextlib
import threading
import time
from dataclasses import replace
from unittest import mock

import pytest
from bench import sets

from floorline.bench.messages import Limits
from floorline.bench.pool import lanes
from floorline.bench.pool.local import LocalExecutor
from floorline.trace.read import read_set


def test_the_lanes_are_as_many_as_the_scarcest_resource_allows(monkeypatch):
    def count(machine=sets.GPU, cores=64, host_gib=512, definitions=40):
        monkeypatch.setattr(lanes.os, "sched_getaffinity", lambda _: range(cores))
        monkeypatch.setattr(lanes, "free_host_memory", lambda: host_gib * 2**30)
        return lanes.lane_count(machine, [sets.job(name=f"d{i}") for i in range(definitions)] * 2)

    assert [count(), count(cores=6), count(host_gib=20), count(definitions=3)] == [15, 6, 5, 3]
    assert [count(replace(sets.GPU, memory_bytes=gib * 2**30)) for gib in (16, 139)] == [3, 16]
    assert count(sets.CPU) == 0


def test_rehearsals_that_do_not_fit_together_wait_for_each_other():
    budget, held, peaks = lanes._MemoryBudget(10), [], []

    def hold(nbytes):
        with budget.holding(nbytes):
            held.append(nbytes)
            peaks.append(sum(held))
            time.sleep(0.01)
            held.remove(nbytes)

    threads = [threading.Thread(target=hold, args=(nbytes,)) for nbytes in (6, 6, 4, 10, 3, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(peaks) == 6 and max(peaks) == 10


@pytest.mark.slow
def test_each_job_runs_once_where_it_was_rehearsed_and_a_solutions_runs_last(tmp_path):
    definitions = [sets.definition(), *(sets.norm_definition() | {"name": name} for name in ("norm", "other"))]
    workloads = [sets.workload(f"{each['name']}{rows}", rows, each["name"]) for each in definitions for rows in (1, 2)]
    folder = sets.write_folder(tmp_path, definitions, workloads, [sets.solution("mine")])
    arguments = (Limits(120), lambda stage: None, print)
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(contextlib.closing(LocalExecutor(*arguments)))
        planned = sets.plan(read_set(folder), plain.machine(), full=True, check_only=True)
        jobs = [job for job in planned if not job.skipped]
        executor = stack.enter_context(contextlib.closing(lanes.Lanes(plain, 2, *arguments)))
        ordered = executor.rehearse(jobs)
        first_calls = [each.first_call_s["floorline"] for left in executor._waiting.values() for each in left]
        executor.measure_host_costs()
        results = [executor.run(job).candidates[0] for job in ordered]
        assert not any(lane.worker.running for lane in executor._waiting)
    assert sorted(map(id, ordered)) == sorted(map(id, jobs))
    assert [(each.name, each.passing) for each in results] == [("floorline", True)] * 4 + [("mine", True)] * 2
    assert [each.details["first_call_s"] for each in results[:4]] == first_calls


def test_a_job_that_would_leave_its_peers_no_room_waits_until_the_lanes_have_closed(monkeypatch):
    plain = mock.Mock(machine=lambda: replace(sets.GPU, memory_bytes=78 * 2**30))
    executor, rehearsed = lanes.Lanes(plain, 15, Limits(120), lambda stage: None, print), []
    monkeypatch.setattr(executor, "_rehearse_definition", lambda lane, jobs: rehearsed.extend(jobs))
    fits, crowded = (mock.Mock(solution=None, footprint=gib * 2**30) for gib in (38.5, 54.4))
    assert executor.rehearse([crowded, fits]) == [crowded, fits] and rehearsed == [fits]
