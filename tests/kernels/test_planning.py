"""Tuning tables, and the lengths that warming up covers."""

import dataclasses
import functools
import json

import pytest
import torch

from floorline import ops
from floorline.hardware.device import A100, H100
from floorline.kernels import planning, registry
from floorline.kernels.gdn_decode import plan as planner
from floorline.kernels.gqa_decode import plan as gqa_decode
from floorline.kernels.runtime import warmup
from floorline.kernels.runtime.planned_call import record_calls

PROBLEM = planner.Problem(40, 8, 128, 128)
DEFAULT, TUNED = planner.default(PROBLEM, A100), planner.Plan(rows=16, warps=8, lanes=32)
# A table as version 1 stores it. Every later release must read this text.
VERSION_1 = """{"version": 1, "device": "A100", "plans": {
  "value_heads=8 value_size=128 key_size=128": {
    "40": {"rows": 16, "warps": 8, "lanes": 32}
  }
}}
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOORLINE_CACHE_DIR", str(tmp_path))
    found = planning.user_table(planner, A100)
    found.parent.mkdir(parents=True)
    return found


def test_a_table_is_written_in_version_1(path):
    planning.write_table(path, A100, {planning.problem_key(PROBLEM): {40: TUNED}})
    assert path.read_text() == VERSION_1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_speaks_for_lengths_just_under_a_tuned_one(path, encoding):
    path.write_text(VERSION_1, encoding, newline="\r\n")
    chosen = {n: planning.choose(planner, dataclasses.replace(PROBLEM, length=n), A100) for n in (29, 30, 40, 41)}
    assert chosen == {29: DEFAULT, 30: TUNED, 40: TUNED, 41: DEFAULT}
    assert planning.choose(planner, dataclasses.replace(PROBLEM, value_heads=16), A100) != TUNED


def test_a_table_does_not_speak_across_a_change_of_regime(path):
    path.write_text(VERSION_1.replace('"40"', '"16"'))
    short, long = (dataclasses.replace(PROBLEM, length=n) for n in (13, 14))
    assert planning.choose(planner, long, A100) == TUNED
    assert planning.choose(planner, short, A100) == planner.default(short, A100) != DEFAULT


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1[:70], "not valid JSON"),
        ("", "the file is empty"),
        ("[]", "not a tuning table"),
        (VERSION_1.replace('"version": 1', '"version": 9'), "version 9"),
        (VERSION_1.replace("lanes", "stages"), "not an entry"),
        (VERSION_1.replace('"40"', '"forty"'), "not an entry"),
        (VERSION_1.replace('"warps": 8', '"warps": 7'), "no plan with rows=16 warps=7"),
        (VERSION_1.replace('"warps": 8', '"warps": [8]'), "no plan with"),
    ],
)
def test_a_damaged_or_outdated_table_gives_a_warning_and_the_default(path, text, cause):
    path.write_text(text)
    with pytest.warns(UserWarning, match=f"tuned-A100.json.*{cause}.*default plan"):
        assert planning.choose(planner, PROBLEM, A100) == DEFAULT
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("key", "plans"),
    [
        (planning.problem_key(PROBLEM), {"38": {"rows": 16, "stages": 3}}),
        (planning.problem_key(PROBLEM), {"38": {"rows": 16, "warps": 7, "lanes": 32}}),
        (planning.problem_key(PROBLEM), {"-1": dataclasses.asdict(TUNED), "38": None}),
        ("other", [1]),
    ],
)
def test_a_bad_entry_costs_no_other_and_is_kept_for_mending(path, key, plans):
    stored = json.loads(VERSION_1) | {"note": "mine"}
    stored["plans"][key] = stored["plans"][key] | plans if key in stored["plans"] else plans
    path.write_text(json.dumps(stored))
    path.chmod(0o600)
    with pytest.warns(UserWarning, match="ignored"):
        assert planning.choose(planner, dataclasses.replace(PROBLEM, length=38), A100) == TUNED
    planning.write_table(path, A100, {planning.problem_key(PROBLEM): {400: TUNED}})
    stored["plans"][planning.problem_key(PROBLEM)]["400"] = dataclasses.asdict(TUNED)
    assert (json.loads(path.read_text()), path.stat().st_mode & 0o777) == (stored, 0o600)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("builtin", registry.builtins(), ids=lambda builtin: builtin.name)
def test_the_shipped_tables_hold_only_plans_that_exist(builtin):
    family = registry.module(builtin.signature.family, "plan")
    table = planning.shipped_table(family, H100)
    assert not table.exists() or json.loads(table.read_text())["plans"]
    for problem in builtin.signature.problems({**builtin.constants, **builtin.workloads[0]}):
        for sized in planning.at_every_length(family, problem, H100):
            assert isinstance(planning.choose(family, sized, H100), family.Plan)


def test_warming_up_stops_at_the_longest_call_that_an_op_takes():
    q = torch.empty(1, 18, 34, 60, 32, 64, dtype=torch.bfloat16, device="meta")
    call = functools.partial(ops.neighborhood_attention_3d, q, q, q, (3, 7, 7))
    (planned,) = record_calls(call, dry=True, device=H100, implementation="triton")
    with ops.use("triton"):
        assert 2**20 < max(launch.grid[0] for launch in warmup.launches_at_every_length(planned)) < 2**31


def test_a_key_from_before_its_problem_gained_fields_still_finds_its_plan(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOORLINE_CACHE_DIR", str(tmp_path))
    problem = gqa_decode.Problem(8, 4096, 8, 4, 128, paged=False, int8=False, aligned=True)
    tuned = next(plan for plan in gqa_decode.candidates(problem, H100) if plan != gqa_decode.default(problem, H100))
    released = "context=4096 kv_heads=8 rows=4 head_size=128 paged=False int8=False aligned=True"
    planning.write_table(planning.user_table(gqa_decode, H100), H100, {released: {8: tuned}})
    assert planning.choose(gqa_decode, problem, H100) == tuned
