"""`floorline bench --model`, on tiny configs."""

import json

import pytest
import torch
from report.made import run
from support.paths import ROOT

from floorline.bench.model import record
from floorline.errors import InputError
from floorline.hardware.floor import Ceilings
from floorline.measure.session import DeviceSession

pytest.importorskip("transformers")
from support.tiny_models import FAMILIES, SIZES

from floorline.bench.model import random_decoder
from floorline.integrations.transformers import enable, passes
from floorline.integrations.transformers.decoder import describe

MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(DeviceSession, "ceilings", Ceilings(1.0, 1e12, 0, {"fp32": 1e15}))

    def write(kind="llama", **more):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | SIZES | FAMILIES.get(kind, {}) | more))
        return str(tmp_path)

    return write


def test_a_run_is_checked_timed_shown_and_stored(config, tmp_path):
    done = run("bench", "--model", config(), "--shape", "prompt=5,new=3", "--layers", "1", "--out", str(tmp_path))
    assert done.status == 0 and "cut to 1 layer" in done.out and "batch=1 prompt=5 new=3" in done.out
    stored = record.read(*(tmp_path / "models").iterdir())
    assert [check.passed for check in stored.checks] == [True, True]
    assert {(each.work, each.role) for each in stored.measurements if each.ms} == {
        (work, role) for work in ("prefill", "step", "generate") for role in ("ours", "variant", "peer")
    }
    assert all(bool(each.floor_ms) == (each.role != "peer") for each in stored.measurements)


@pytest.mark.parametrize(("kind", "more"), [("qwen3_5_text", {}), ("gpt_oss", MXFP4)])
def test_other_families_pass_their_check(config, kind, more):
    found = json.loads(run("bench", "--model", config(kind, **more), "--check-only", "--json").out)
    assert [check["passed"] for check in found["checks"]] == [True, True] and not found["measurements"]


def test_wrong_logits_fail(config, monkeypatch):
    monkeypatch.setattr(passes.StepProducts, "add", lambda self, x, layer, residual: residual)
    done = run("bench", "--model", config(), "--check-only")
    assert done.status == 1 and "FAILED" in done.out


@pytest.mark.parametrize(
    ("more", "arguments", "message"),
    [
        ({}, ["--shape", "M=4"], "axes are batch, prompt, new"),
        ({}, ["--layers", "3"], "the model has 2"),
        ({}, ["-k", "gemm"], "cannot go with -k"),
        ({"kind": "olmo2"}, [], "has no fast pass"),
        ({"hidden_size": "wide"}, [], "cannot build it"),
        ({"hidden_act": "gelu"}, [], "GELUActivation"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "quantised by awq"),
    ],
)
def test_bad_input_is_named(config, more, arguments, message):
    done = run("bench", "--model", config(**more), *arguments)
    assert done.status == 2 and message in done.err


@torch.no_grad()
def test_a_steps_floor_reads_each_weight_and_key_once_and_only_the_chosen_experts():
    sizes = {"model_type": "gpt_oss", "num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 8}
    model = random_decoder.build(SIZES | sizes | MXFP4, None, torch.device("cpu"))
    with enable(model):
        work = random_decoder.work(describe(model), 1, 100, 1)
    attention, expert, keys = 64 * (64 + 32 + 32 + 64), 3 * 64 * 32, (8 + 100) * 2 * 32
    assert work.read_bytes == 2 * (97 * 64 + 2 * attention + keys) + 2 * 2 * expert * (1 / 2 + 1 / 32)


def test_version_1_of_the_record_opens_and_a_later_one_is_refused(tmp_path):
    path = ROOT / "tests" / "frozen" / "model-record.json"
    assert record.read(path).measurements[0].axes == {"batch": 1, "prompt": 5, "new": 3}
    (later := tmp_path / "later.json").write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(InputError, match="version 1"):
        record.read(later)
