import json
from collections import Counter

import pytest
import torch
from report.made import run
from support.cli import floorline

from floorline.bench import tune
from floorline.errors import InputError
from floorline.hardware.device import A100
from floorline.kernels import planning, registry
from floorline.kernels.rmsnorm import plan as planner

NARROW = ("-k", "fused_add", "--shape", "batch_size=8,hidden_size=512")


def task(rows, *times_us):
    problem = planner.Problem(rows, 4096, 2, False)
    plans = list(dict.fromkeys([planner.default(problem, A100), *planner.candidates(problem, A100)]))
    times = {plan: us for plan, us in zip(plans[: len(times_us)], times_us, strict=True) if us}
    return tune.TuningTask("rmsnorm_h4096", {"batch_size": rows}, problem, plans, times_us=times)


@pytest.mark.parametrize(("times", "winner"), [((10, 9.95, 11), 0), ((10, 9.95, 9.8), 2), ((None, 12, 11), 2)])
def test_the_default_stays_unless_it_is_clearly_beaten(times, winner):
    made = task(8, *times)
    assert made.winner == made.plans[winner]


def test_nothing_wins_if_nothing_was_timed():
    assert task(8).winner is None


def test_winners_are_added_to_the_table_and_then_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOORLINE_CACHE_DIR", str(tmp_path))
    both = [task(8, 10, 5), task(800, 10, 11, 5)]
    assert {tune.store(each, A100) for each in both} == {tmp_path / "tuned/rmsnorm/tuned-A100.json"}
    assert [planning.choose(planner, each.problem, A100) for each in both] == [both[0].plans[1], both[1].plans[2]]


@pytest.mark.parametrize("text", ['{"version": 1, "plans": {"a": {},}}', '{"version": 2, "plans": {}}', "[]"])
def test_a_file_that_winners_cannot_be_added_to_is_kept(tmp_path, monkeypatch, text):
    monkeypatch.setenv("FLOORLINE_CACHE_DIR", str(tmp_path))
    path = tune.store(made := task(8, 10, 5), A100)
    path.write_text(text)
    with pytest.raises(InputError, match="mend it or move it"):
        tune.require_tables([made], A100)
    with pytest.raises(InputError, match=r"tuned-A100\.json"):
        tune.store(made, A100)
    assert path.read_text() == text


def test_every_family_has_shapes_to_tune():
    counts = Counter(each.builtin.signature.family for each in tune.tuning_tasks([], []))
    assert counts.keys() == set(registry.FAMILIES) - {"moe"}  # whose definitions are all in the model set
    assert (counts["gdn_decode"], counts["gemm"], counts["attention"]) == (7, 3 * 7 + 43, 56)


@pytest.mark.slow
def test_a_dry_run_compiles_the_candidates_and_stores_nothing(tmp_path):
    done = floorline("tune", *NARROW, "--dry-run", "--json", env={"FLOORLINE_CACHE_DIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    (shape,) = json.loads(done.stdout)["shapes"]
    assert len(shape["plans"]) > 4
    assert all("block=512" in each["plan"] and each["dropped"] is each["us"] is None for each in shape["plans"])
    assert not (tmp_path / "tuned").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("-k", "nothing"), "no definition's name contains 'nothing'"),
        (("--shape", "rows=4"), "no chosen definition runs on the axes rows"),
        (("-k", "gdn", "--shape", "batch_size=1,num_v_heads=7", "--dry-run"), "needs a multiple of q's 4 heads"),
        pytest.param(NARROW, "--dry-run", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")),
    ],
)
def test_bad_input(arguments, message):
    done = run("tune", *arguments)
    assert done.status == 2 and message in done.err


@pytest.mark.gpu
@pytest.mark.slow
def test_tuning_times_every_plan_and_stores_the_winner(tmp_path):
    done = floorline("tune", *NARROW, "--json", env={"FLOORLINE_CACHE_DIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert all(each["us"] > 0 for each in result["shapes"][0]["plans"])
    (table,) = tmp_path.glob("tuned/rmsnorm/*.json")
    (plans,) = json.loads(table.read_text())["plans"].values()
    assert planning.describe(planner.Plan(**plans["8"])) == result["shapes"][0]["winner"]
