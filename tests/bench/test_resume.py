"""Whatever stops a run, finished results stay, and the same command does the rest."""

import json
import os
import random
import re
import resource
import signal
import time
from dataclasses import replace

import pytest
import torch
from bench import sets

from floorline.bench.messages import CheckResult, JobResult, Limits, UserFunction
from floorline.bench.pool.local import run_with_retries
from floorline.bench.records import RunInfo, to_records
from floorline.bench.resume import ResumeIndex, stamp
from floorline.kernels import registry
from floorline.kernels.case_types import case_of
from floorline.kernels.peers import LIBRARIES
from floorline.results import store
from floorline.trace.models import Definition, Solution


def held(out):
    return [each.workload.uuid for each in store.read_for_resuming(store.path_of(out, "rmsnorm", "norm"), print)]


def command(folder, count):
    lines = [sets.workload(str(i), i + 1, "norm") for i in range(count)]
    return sets.write_folder(folder / "set", [sets.norm_definition()], lines), "--full", "--check-only", "--out", folder


def finish(arguments, count, **options):
    run = sets.start(*arguments, "--json", **options)
    printed, errors = run.communicate()
    assert run.returncode == 0, errors
    assert [row["passed"] for row in json.loads(printed)["definitions"]] == [count]
    return errors


# Only the command's process writes results. With a stand-in for its worker it loads no torch, and starts 3 s sooner.
STAND_IN_WORKER = """
import time
from floorline.bench.messages import CheckResult, JobResult, Machine
from floorline.bench.pool.local import LocalExecutor
from floorline.cli.main import main
from floorline.hardware.device import INTERPRETER

def run(self, job):
    time.sleep(0.01)
    return JobResult([job.result_for_all(*job.scored, CheckResult("PASSED"))])

LocalExecutor.run, LocalExecutor.machine = run, lambda self: Machine("CPU", INTERPRETER, 2**33, {"triton": "3.6.0"})
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "kills", "count", "startup_s"),
    [(("-c", STAND_IN_WORKER), 20, 200, 0.6), (("-m", "floorline"), 3, 40, 2)],
    ids=["stand-in worker", "real worker"],
)
def test_kills_at_random_moments_lose_nothing(tmp_path, program, kills, count, startup_s):
    arguments, rng = command(tmp_path, count), random.Random(13)
    for number in range(kills):
        before, run = held(tmp_path), sets.start(*arguments, program=program, env=os.environ | {"MARK": str(tmp_path)})
        if number % 3 == 0:  # while it starts
            time.sleep(rng.uniform(0, startup_s))
        else:
            next((line for line in run.stderr if line.startswith("[2/")), None)
            before.append(str(len(before)))  # it has said that one more is done
            time.sleep(rng.uniform(0, 0.05))
        run.send_signal(signal.SIGTERM if number % 4 == 2 else signal.SIGKILL)
        run.communicate()
        assert held(tmp_path)[: len(before)] == before[:count]
    before = held(tmp_path)
    assert f"already holds {len(before)} of {count}" in finish(arguments, count, program=program)
    assert [each.workload.uuid for each in store.read([tmp_path], pytest.fail)] == [*map(str, range(count))]
    sets.wait_until(lambda: not sets.marked_processes(f"MARK={tmp_path}"), 30)


@pytest.mark.slow
def test_a_disk_that_fills_up_in_mid_line(tmp_path):
    arguments = command(tmp_path, 12)
    run = sets.start(*arguments, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
    sets.wait_until((tmp_path / "traces").exists, tick_s=0.001)  # the worker has started, and keeps its own room
    resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (5000, 5000))
    errors = run.communicate()[1]
    assert run.returncode == 2 and re.search(r"norm.jsonl: cannot be written: .*a rerun resumes\n$", errors), errors
    kept = len(store.read([tmp_path], pytest.fail))
    assert 0 < kept < 12 and f"already holds {kept} of 12" in finish(arguments, 12)
    assert held(tmp_path) == [*map(str, range(12))]


@pytest.mark.slow
def test_two_runs_into_one_folder(tmp_path):
    arguments = command(tmp_path, 40)
    for run in [
        sets.start(*arguments, "--again", *more) for more in ([], [] if torch.cuda.is_available() else ["--workers", 2])
    ]:
        assert "Traceback" not in run.communicate()[1] and run.returncode == 0
    assert sorted(int(each.workload.uuid) for each in store.read([tmp_path], pytest.fail)) == sorted([*range(40)] * 2)
    assert "already holds 40 of 40" in finish(arguments, 40) and len(held(tmp_path)) == 80


def keep(out, job, status="PASSED", log="", **more):
    result = JobResult([job.result_for_all(*job.scored, CheckResult(status, log))], **more)
    records = to_records(RunInfo(sets.GPU, commit=None), job, result)
    stamp(job, result, records, ResumeIndex(out, sets.GPU, Limits(), pytest.fail))
    store.append(out, records)


def stands(out, job, machine=sets.GPU, **limits):
    return bool(ResumeIndex(out, machine, Limits(**limits), pytest.fail).finished(job, job.workloads[0]))


def test_a_result_stands_until_what_it_depends_on_changes(tmp_path):
    keep(tmp_path, job := sets.job(solution=Solution(**sets.solution("s"))))
    assert stands(tmp_path, job) and stands(tmp_path, job, timeout_s=5)
    for changed in (
        replace(job, solution=Solution(**sets.solution("s", "run = right"))),
        replace(job, solution=Solution(**sets.solution("s", fills=True))),
        replace(job, definition=Definition(**sets.definition(reference="def run(x, w): return x"))),
        replace(job, workloads=sets.job(rows=9).workloads),
        replace(job, mode="warm"),
        replace(job, timed=False),
    ):
        assert not stands(tmp_path, changed)
    assert not stands(tmp_path, job, replace(sets.GPU, name="NVIDIA H200"))
    assert not stands(tmp_path, job, replace(sets.GPU, libs={"triton": "3.7.0"}))


def test_a_thorough_result_stands_for_a_quick_one_and_not_the_reverse(tmp_path):
    keep(tmp_path, quick := sets.job(thorough=False))
    assert stands(tmp_path, quick) and not stands(tmp_path, sets.job())
    keep(tmp_path, sets.job())
    assert stands(tmp_path, quick) and stands(tmp_path, sets.job())


def test_an_edit_to_an_imported_neighbour_counts_and_no_other(tmp_path):
    for name, text in {"mine.py": "from helper import run", "helper.py": "run = 1", "other.py": ""}.items():
        (tmp_path / name).write_text(text)
    keep(tmp_path, job := sets.job(solution=UserFunction(tmp_path / "mine.py", "run")))
    (tmp_path / "other.py").write_text("changed = True")
    assert stands(tmp_path, job)
    (tmp_path / "helper.py").write_text("run = 2")
    assert not stands(tmp_path, job)


@pytest.mark.parametrize(
    ("source", "changed"),
    [
        ("safe_open(HERE / 'data' / 'w.safetensors')", "data/w.safetensors"),
        ("safe_open(f'{HERE}/data/w{n}.safetensors')", "data/w7.safetensors"),
        ("if (HERE / 'settings.json').exists(): pass", "settings.json"),
        ("load(sources=['k.cu'])", "data/k.cuh"),
    ],
)
def test_a_file_that_only_native_code_may_open_counts_by_its_name(tmp_path, source, changed):
    (tmp_path / "data").mkdir()
    for name, text in {"mine.py": source, "k.cu": '#include "data/k.cuh"', "data/k.cuh": ""}.items():
        (tmp_path / name).write_text(text)
    keep(tmp_path, job := sets.job(solution=UserFunction(tmp_path / "mine.py", "run")))
    (tmp_path / "data/notes.txt").write_text("of no concern")
    assert stands(tmp_path, job)
    (tmp_path / changed).write_text("new")
    assert not stands(tmp_path, job)


def test_a_pass_is_run_again_if_what_the_solution_read_is_unknown(tmp_path):
    keep(tmp_path, job := sets.job(solution=Solution(**sets.solution("s"))), reads=None)
    assert not stands(tmp_path, job)


@pytest.mark.slow
def test_every_file_that_a_solution_reads_counts_and_none_that_it_writes(tmp_path, worker):
    source = f"""
    import importlib, pathlib
    here = pathlib.Path({str(tmp_path)!r})
    helper = importlib.import_module("help" + "er")

    def run(x, w):
        print("called", file=open(here / "calls.log", "a"))
        return right(x, w) * float((here / ("sca" + "le")).read_text()) * len(os.listdir(here / "shards"))
    """
    (tmp_path / "shards").mkdir()
    for name, text in {"mine.py": sets.python(source), "helper.py": "", "scale": "1", "shards/0": ""}.items():
        (tmp_path / name).write_text(text)
    job = sets.job(solution=UserFunction(tmp_path / "mine.py", "run"), timed=False)
    result = run_with_retries(worker, job)
    assert result.candidates[-1].passing
    assert result.reads.keys() == {str(tmp_path / name) for name in ("helper.py", "calls.log", "scale", "shards")}
    keep(tmp_path, job, reads=result.reads)
    (tmp_path / "calls.log").write_text("")
    for name, was in (("scale", "1"), ("helper.py", ""), ("shards/1", "")):
        assert stands(tmp_path, job)
        (tmp_path / name).write_text("2")
        assert not stands(tmp_path, job)
        (tmp_path / name).write_text(was)


def test_a_failure_is_tried_again_under_another_limit_or_after_a_full_disk(tmp_path):
    keep(tmp_path, job := sets.job(), "TIMEOUT")
    assert stands(tmp_path, job) and not stands(tmp_path, job, timeout_s=900)
    keep(tmp_path, job, "COMPILE_ERROR", "OSError: [Errno 28] No space left on device")
    assert not stands(tmp_path, job)


def test_every_peers_version_is_part_of_the_key():
    peers = [peer for signature in registry.signatures() for peer in case_of(signature).peers]
    assert {peer.distribution or peer.package for peer in peers if peer.package} <= {
        library.distribution for library in LIBRARIES
    }
