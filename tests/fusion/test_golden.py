"""DecodeBench's published measurements, and what its own functions make of them."""

import json
import re

import pytest
from support.paths import shared

from floorline import fusion


@pytest.fixture(params=["t4", "rtx6000pro"])
def folder(request):
    return shared(f"golden/decodebench/{request.param}")


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def test_the_published_figures_and_intervals_come_out(folder, expected, fusion_command):
    cells = json.loads(fusion_command("analyze", folder / "timing.csv", "--json").out)["cells"]
    for cell, wanted in zip(cells, expected["cells"], strict=True):
        cell["n_per_variant"] = cell["trials"]
        assert [cell[key] for key in ("fusion", "dim", "batch")] == [wanted[key] for key in ("fusion", "dim", "batch")]
        assert cell["gpu"] == expected["gpu_name"]
        wanted["published"].pop("tau_gap_us", None)  # from Nsight's counters
        for source, tolerance in (("published", 0.006), ("recomputed", 1e-5)):
            for name, value in wanted[source].items():
                assert cell[name] == pytest.approx(value, abs=tolerance), (source, name)


@pytest.mark.filterwarnings("ignore:stage .* internally")
def test_the_byte_model_of_written_and_of_traced_stages(expected):
    for case in expected["byte_model_cases"]:
        chains = [[fusion.StageTrace(**stage) for stage in case["stages"]]]
        if demo := re.fullmatch(r"demo (\w+) dim=(\d+) batch=(\d+)", case["name"]):
            chain, inputs, _ = fusion.build_demo(demo[1], int(demo[2]), int(demo[3]), device="meta")
            chains.append(chain.trace(inputs))
        for traces in chains:
            assert [(t.name, sorted(t.reads), t.write) for t in traces] == [
                (t["name"], sorted(t["reads"]), t["write"]) for t in case["stages"]
            ]
            sums = fusion.total_bytes(traces), fusion.eliminable_bytes(traces)
            assert sums == (case["total_bytes"], case["eliminable_bytes"])
            assert fusion.compute_verdict(2, 1, *sums).bound == case["verdict"]


def test_the_verdicts(expected):
    for case in expected["verdict_cases"]:
        verdict = fusion.compute_verdict(**case["args"])
        for name, value in case["result"].items():
            assert getattr(verdict, name) == (pytest.approx(value, rel=1e-9) if isinstance(value, float) else value)


def test_the_statistics():
    case = json.loads(shared("golden/decodebench/t4/expected.json").read_text())["stats_case"]
    assert vars(fusion.summarize(case["a"])) == pytest.approx(case["summarize_a"], rel=1e-9)
    assert fusion.bootstrap_diff_ci(case["a"], case["b"]) == pytest.approx(case["bootstrap_diff_ci_lo_hi_point"])
