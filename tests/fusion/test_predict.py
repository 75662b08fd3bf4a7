import json
import re
import textwrap

import pytest
import torch
from support.paths import ROOT

from floorline import fusion
from floorline.fusion import decodebench
from floorline.results.ceilings import ASSUMED_LATENCY_US


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_the_gain_is_the_launches_and_the_reads_that_go():
    x, per_us = meta(2**19), 0.32e6  # a MiB, and a T4's bytes in a microsecond
    found = fusion.predict(fusion.trace(lambda: x.sin() * x), "t4")
    floors = [ASSUMED_LATENCY_US + reads * x.nbytes / per_us for reads in (1, 2)]
    assert [stage.floor_us for stage in found.stages] == pytest.approx(floors)
    assert (found.fused_us, found.gain_us) == pytest.approx(floors)  # the second read of x goes too
    assert found.cached_gain_us == pytest.approx(ASSUMED_LATENCY_US)
    assert (found.gpu, found.eliminable_bytes, found.total_bytes) == ("T4", 2 * x.nbytes, 5 * x.nbytes)


def test_products_run_at_the_peak_of_their_own_type():
    a, b = meta(8192, 8192), meta(2048, 2048, dtype=torch.float32)
    found = fusion.predict(fusion.trace(lambda: (a @ a, b @ b)))
    assert found.fused_bound == "compute" and found.gain_us == pytest.approx(0, abs=1e-6)
    assert found.fused_us == pytest.approx(2 * 8192**3 / 989e6 + 2 * 2048**3 / 67e6)


def test_a_view_costs_no_launch():
    chain = fusion.Sequence("chain")
    chain.stage(lambda x: x.t())
    chain.stage(lambda y: y + 1)
    found = fusion.predict(chain.trace({"x": meta(4, 4)}))
    assert (found.stages[0].bound, found.gain_us) == ("view", 0)


def test_stages_written_by_hand_have_no_floor():
    with pytest.raises(ValueError, match="'a' was not traced"):
        fusion.predict([fusion.StageTrace("a", [1], 1, True)])


@pytest.mark.filterwarnings("ignore:stage .* internally")
def test_the_studys_attention_bytes_are_what_tracing_finds():
    chain, inputs, _ = fusion.build_demo("f4", batch=3, device="meta")
    assert [(t.reads, t.write) for t in chain.trace(inputs)] == [
        (t.reads, t.write) for t in decodebench.study_traces("f4", 1024, 3)
    ]


def test_a_demo_from_the_command_line(fusion_command):
    found = json.loads(fusion_command("predict", "f2", "--dim", 2048, "--batch", 2, "--gpu", "a100", "--json").out)
    assert (found["gpu"], found["eliminable_bytes"]) == ("A100", 4 * 2 * 8192 * 2)
    assert "gemv(xh <- previous stage rmsnorm, W <- input)" in fusion_command("predict", "f1").out


@pytest.fixture
def predict_file(tmp_path, fusion_command):
    def run(body, *options):
        source = "import torch\nfrom floorline.fusion import Sequence\ndef build():\n"
        (tmp_path / "chain.py").write_text(source + textwrap.indent(textwrap.dedent(body).strip(), "    "))
        return fusion_command("predict", f"{tmp_path}/chain.py:build", *options)

    return run


@pytest.mark.parametrize(
    "returned",
    [
        "torch.nn.Linear(2**20, 2**20, bias=False).cuda(), torch.ones(2**20, device='cuda')",
        "torch.mv, (torch.ones(2**20, 2**20).to('cuda:0'), torch.ones(2**20))",
        "lambda x, W: W @ x, {'W': torch.ones(2**20, 2**20), 'x': torch.ones(2**20)}",
    ],
)
def test_a_file_written_for_a_gpu_needs_neither_one_nor_memory(predict_file, returned):
    done = predict_file(f"print('building')\nreturn {returned}", "--json")
    assert json.loads(done.out)["total_bytes"] == 4 * (2**40 + 2 * 2**20) and done.err == "building\n"


def test_a_function_that_needs_values_is_told_how_to_get_them(predict_file):
    body = "return lambda x: x * x.sum().item(), torch.ones(4)"
    assert re.search(r"chain.py:4: .*try --no-meta", predict_file(body).err)
    assert predict_file(body, "--no-meta").status == 0


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("s = Sequence('s'); s.stage(lambda x, w: x); return s, {'x': 1}", "parameter 'w' is unbound"),
        ("s = Sequence('s'); s.stage(lambda x: 1 / x); return s, {'x': 0}", r"py:4: ZeroDiv.*\(in stage 'lambda'\)"),
        ("s = Sequence('s'); s.stage(lambda x: x.t()); return s, {'x': torch.ones(2)}", "moves no data"),
        ("return 3", "must return .* got int"),
        ("raise SystemExit(0)", "SystemExit"),
        ("return (", "cannot be imported: SyntaxError"),
    ],
)
def test_a_bad_file_names_the_cause(predict_file, body, cause):
    done = predict_file(body)
    assert done.status == 2 and re.search(cause, done.err), done.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("f3", "give f1, f2, f4 or FILE.py:FUNCTION"),
        ("absent.py:build", "no such file"),
        ("absent.py:build --batch 2", "--batch is for f1"),
        ("f1 --batch -3", "batch must be from 1"),
        ("f1 --dim 100", "2048 or 4096"),
        ("f1 --gpu H1000", "unknown GPU"),
        ("f1 --byte-threshold 2", "from 0 to 1"),
    ],
)
def test_bad_arguments_name_the_cause(fusion_command, arguments, cause):
    done = fusion_command("predict", *arguments.split())
    assert done.status == 2 and cause in done.err


def test_the_manuals_examples_give_what_it_says(capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tools/fusion.md").read_text(), re.DOTALL)
    source = "".join(blocks)
    exec(source, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", source) != []
