"""`floorline bench --model` on tiny configs of diffusers."""

import json

import pytest
import torch
from report.made import run
from support.tiny_diffusion import TINY

from floorline import ops

pytest.importorskip("diffusers")


def bench(folder, name, *arguments, **changes):
    config, shape = TINY[name]
    (folder / "config.json").write_text(json.dumps(config | changes))
    axes = ",".join(f"{axis}={size}" for axis, size in shape.items() if axis not in ("padding", "references"))
    return run("bench", "--model", str(folder), "--shape", axes, *arguments)


@pytest.mark.parametrize(
    ("name", "works"),
    [("qwen_image21", ["first step", "cached step"]), pytest.param("decoder", ["decode"], marks=pytest.mark.slow)],
)
def test_each_piece_of_work_is_checked_and_timed_beside_a_peer(tmp_path, name, works):
    found = json.loads(bench(tmp_path, name, "--json", "--layers", "1").out)
    assert [(check["work"], check["passed"]) for check in found["checks"]] == [(work, True) for work in works]
    timed = {(each["work"], each["role"]) for each in found["measurements"] if each["ms"]}
    assert timed == {(work, role) for work in works for role in ("ours", "peer")}


def test_a_peer_that_raises_is_reported_and_long_calls_are_timed_once(tmp_path, monkeypatch):
    from floorline.bench.model import diffusion

    def refuse(backend, step):
        calls.append(backend)
        raise RuntimeError("no kernel for this GPU")

    calls = []
    monkeypatch.setattr(diffusion, "_under", refuse)
    monkeypatch.setattr(diffusion, "STEADY_MS", 0)
    ours, *peers = json.loads(bench(tmp_path, "wan", "--json").out)["measurements"]
    assert ours["ms"] and {each["skipped"] for each in peers} == {"RuntimeError: no kernel for this GPU"}
    assert len(calls) == len(peers)


@pytest.mark.slow
def test_each_compiled_peer_runs_its_own_attention(monkeypatch):
    from floorline.bench.model import diffusion, random_diffusion
    from floorline.integrations.diffusers.backend import register

    torch.compiler.reset()
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: lambda graph, inputs: graph)
    peers = {
        "plus": register("floorline_test_plus", lambda query: query),
        "minus": register("floorline_test_minus", lambda query: -query),
    }
    model = random_diffusion.build(TINY["wan"][0], None, torch.device("cpu"))
    found = diffusion.solutions(model, peers, TINY["wan"][1], compiled=True)
    with torch.no_grad():
        assert not torch.equal(found["plus"]["step"](), found["minus"]["step"]())


def test_wrong_attention_fails(tmp_path, monkeypatch):
    assert bench(tmp_path, "wan", "--check-only").status == 0
    monkeypatch.setattr(ops, "attention", lambda q, k, v, **options: torch.zeros_like(q))
    assert bench(tmp_path, "wan", "--check-only").status == 1


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"_class_name": "UNet2DModel"}, [], "'UNet2DModel' has no benchmark"),
        ({"num_layers": "many"}, [], "cannot build it"),
        ({"quantization_config": {"quant_method": "gguf"}}, [], "quantised"),
        ({}, ["--shape", "prompt=4"], "axes are frames, height, width, text"),
        ({}, ["--shape", "height=4"], "at least 32"),
    ],
)
def test_bad_input_is_named(tmp_path, changes, arguments, message):
    done = bench(tmp_path, "wan", *arguments, **changes)
    assert done.status == 2 and message in done.err
