"""What docs/public.md promises. The samples under frozen/ are never edited: a new format gets a new sample.

After adding a name or an option, run `PYTHONPATH=tests python tests/test_public.py > tests/frozen/surface.txt`. A line
that the diff then loses is a break, unless it only gained a keyword. tests/kernels/test_planning.py holds the frozen
tuning table.
"""

import dataclasses
import hashlib
import importlib
import inspect
import json

import pytest
import torch
import typer
from report.made import run
from support.paths import ROOT

from floorline import benchmarking, ops
from floorline.cli.main import app
from floorline.fusion.study import files as study
from floorline.trace.read import read_set

FROZEN = ROOT / "tests" / "frozen"
MODULES = ("ops", "memory", "fusion", "integrations.diffusers", "integrations.transformers")


def _parameters(function):
    """Without annotations, whose text varies between versions of Python and torch."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])


def _members(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{each.name}" for each in dataclasses.fields(kind) if not each.name.startswith("_"))
    else:
        yield f"{name}{_parameters(kind.__init__)}"
    for member, value in sorted(vars(kind).items()):
        if not member.startswith("_") and isinstance(value, property):
            yield f"{name}.{member}"
        elif not member.startswith("_") and inspect.isfunction(value):
            yield f"{name}.{member}{_parameters(value)}"


def names(module):
    found = importlib.import_module(f"floorline.{module}")
    for name in sorted(found.__all__):
        value, name = getattr(found, name), f"{module}.{name}"
        yield from _members(name, value) if inspect.isclass(value) else [f"{name}{_parameters(value)}"]


def top_level():
    yield f"benchmark{_parameters(benchmarking.benchmark)}"
    yield from _members("benchmark", benchmarking.Benchmark)


def options(command=None, name="floorline"):
    command = command or typer.main.get_command(app)
    yield name
    for each in command.params:
        if each.param_type_name == "argument":
            yield f"{name} {'ARGUMENT' if each.required else '[ARGUMENT]'}{'...' * (each.nargs == -1)}"
        else:
            value = "" if each.is_flag else " VALUE" + "..." * each.multiple
            default = f" = {each.default}" * (each.default not in (None, False))
            yield f"{name} {'|'.join([*each.opts, *each.secondary_opts])}{value}{default}"
    for word, below in sorted(getattr(command, "commands", {}).items()):
        yield from options(below, f"{name} {word}")


def pinned(prefix):
    return [line for line in (FROZEN / "surface.txt").read_text().splitlines() if line.startswith(prefix)]


def test_benchmark_and_its_result():
    assert list(top_level()) == pinned("benchmark")


@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures(module):
    if module.startswith("integrations"):
        pytest.importorskip(module.partition(".")[2])
    assert [*names(module)] == pinned(f"{module}.")


def test_commands_and_options():
    assert [*options()] == pinned("floorline")


def test_help_cuts_no_commands_summary_short(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    summaries = run("--help").out.partition("Commands:")[2]
    assert "bench" in summaries and "..." not in summaries


def paths_in(value, above=""):
    """Of every field of a JSON value, such as `definitions.shapes.us`."""
    if isinstance(value, list):
        return {path for each in value for path in paths_in(each, above)}
    fields = value.items() if isinstance(value, dict) else ()
    return {path for name, each in fields for path in (above + name, *paths_in(each, f"{above}{name}."))}


@pytest.mark.parametrize(("command", "fields"), json.loads((FROZEN / "json-fields.json").read_text()).items())
def test_json_output_loses_no_field(monkeypatch, command, fields):
    monkeypatch.chdir(FROZEN)
    assert set(fields) <= paths_in(json.loads(run(*command.split(), "--json").out))


def test_results_of_version_1():
    (found,) = json.loads(run("report", FROZEN / "results.jsonl", "--json").out)["definitions"]
    assert found["shapes"] == [
        {"axes": {"M": 256}, "status": "PASSED", "us": 15.873, "peer": "cuBLAS", "peer_us": 17.856, "floor_us": 12.595}
    ]
    assert (found["device"], found["shapes_won"]) == ("NVIDIA H100 80GB HBM3", 1)


def test_an_exported_solution_still_runs():
    found = read_set(FROZEN / "trace")
    (definition,), (solution,) = found.definitions.values(), found.solutions.values()
    assert (found.axes(definition.name), found.warnings) == ([{"batch_size": 1}], [])
    x, weight = torch.linspace(-2, 2, 4096).bfloat16()[None], torch.full([4096], 3.0).bfloat16()
    outputs = []
    for source in (solution.sources[0].content, definition.reference):
        exec(source, scope := {})
        outputs.append(scope["run"](x, weight))
    torch.testing.assert_close(*outputs)


def test_fusion_files_of_version_1():
    (cell,) = json.loads(run("fusion", "analyze", FROZEN / "study" / "timing.csv", "--json").out)["cells"]
    assert (cell["t_stream_us"], cell["t_graph_us"], cell["t_fused_us"]) == (68.747, 22.496, 20.832)
    found = study.read_folder(FROZEN / "study")
    assert found.series[study.Case("warm", "f1", 2048, "unfused-graph")].us == [21.813, 21.621]
    assert found.counters[study.Case("cold", "f1", 2048, "fused")].read_bytes == 58729472
    assert found.setting.startswith("Measured on 2026-12-25")


@pytest.mark.parametrize(
    ("pack", "digest"),
    [
        (lambda x: [ops.pack_mla_kv(x, "fp8")], "eb5b8b670826cb8a"),
        (lambda x: [ops.pack_mla_kv(x, "fp4")], "73a99014a25484e6"),
        (lambda x: [ops.pack_mla_kv(x, "fp8", layout="split")], "ad96565ab88cb408"),
        (lambda x: [ops.pack_mla_kv(x, "fp4", layout="split")], "14aefe6062c655f9"),
        (ops.quantize_weights_fp4, "8bdaf979802e75ea"),
        (lambda x: ops.quantize_activations_fp8(x[0]), "ad96565ab88cb408"),
        (lambda x: ops.quantize_kv(x[0]), "a6983fbc6777454d"),
    ],
)
def test_packed_bytes(pack, digest):
    index = torch.arange(2048).view(1, 4, 512)
    x = ((index * 37 % 255 - 127) * (index // 24 % 7 + 1) / 64).bfloat16()
    data = b"".join(each.contiguous().view(torch.uint8).numpy().tobytes() for each in pack(x))
    assert hashlib.sha256(data).hexdigest()[:16] == digest


if __name__ == "__main__":
    print(*(line for module in MODULES for line in names(module)), *top_level(), *options(), sep="\n")
