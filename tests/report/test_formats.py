"""`report --html`, `--markdown` and `--csv`, without a browser."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report.made import AWKWARD, H200, awkward, contest, large, mixed, peer, record, run, save, write_set

from floorline.io.escape import printable, to_csv
from floorline.report.bench import markdown, page
from floorline.report.bench.csv import results_csv
from floorline.report.bench.plots import roofline
from floorline.results import store
from floorline.results.summary import summarise

PARSER = MarkdownIt().enable(["table", "strikethrough"])
MARKUP = st.text(st.sampled_from([*"\\`*_[]()<>|$~#!&;:/.-+=@ a1\n\t\0\ud800é", "'", '"']), min_size=1, max_size=12)


def parsed(text):
    """Each cell or paragraph, as its (kind, content) parts."""
    return [[(c.type, c.content) for c in token.children] for token in PARSER.parse(text) if token.type == "inline"]


def test_markdown():
    lines = markdown.document(summarise(mixed())).splitlines()
    assert {
        "| alpha | rival | 2/2 | 4.00 | 2.00 | 0.63 | 2 | 0 | 0 |",
        "| beta | rival | 2/2 | 1.00 | **0.50** | 0.37 | 1 | 0 | **1** |",
        "| delta | - | 0/1, 1 skipped | - | - | - | 0 | 0 | 0 |",
        "| gamma | rival | 0/1, **1 failed** | - | - | - | 0 | 0 | 0 |",
        "| beta | M=1 | 606.0 | 1009 | 500.0 |",
        "| 2 | passed | 10.00 | 20.00 | 2.00 | 5.00 | 0.50 | 15.5 | 20.5 |",
        "- Commit: unknown for 4 workloads; abc123 for 1 workload",
    } <= set(lines)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(MARKUP)
def test_escaped_markdown_reads_back_as_the_same_text(text):
    text = f"{text}.x"  # never blank, and never a bare dash, which stands for "no figure"
    escaped, wanted = markdown.escape(text), [("text", printable(text).strip())]
    assert parsed(escaped) == parsed(f"- {escaped}") == parsed(f"### {escaped}") == [wanted]
    assert parsed(f"| {escaped} | b |\n| --- | --- |") == [wanted, [("text", "b")]]


def test_github_finds_no_formula_or_link():
    assert markdown.escape("$x$ http://a www.b a_b") == r"\$x\$ http\://a www\.b a_b"


@pytest.mark.parametrize("text", AWKWARD)
def test_names_stay_text_in_markdown_and_csv(text):
    summaries, shown = summarise(awkward(text)), printable(text)
    cells = parsed(markdown.document(summaries))
    assert {kind for cell in cells for kind, _ in cell} <= {"text", "strong_open", "strong_close"}
    assert [("text", f"{shown} ({shown})")] in cells and [("text", f"{shown}! us")] in cells
    rows = list(csv.DictReader(results_csv(summaries).splitlines()))
    assert {row["definition"] for row in rows} == {f"'{shown}" if text.startswith("=") else shown}
    assert not any(cell.startswith("=") for row in rows for cell in row.values())


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1"])
def test_csv_formulas_are_inert_and_numbers_are_not_touched(text):
    assert to_csv([[text, -1, None]]) == f"'{text},-1,\n"


def test_csv():
    rows = list(csv.DictReader(results_csv(summarise(mixed())).splitlines()))
    assert len(rows) == len(mixed())
    keys = ("shape", "solution", "us", "floor_us", "peer", "speedup", "standing")
    assert [[row[key] for key in keys] for row in rows[4:6]] == [
        ["M=1", "floorline", "1000.0", "400.0", "rival", "0.5", "lost"],
        ["M=1", "rival", "500.0", "400.0", "", "", ""],
    ]
    assert [row["status"] for row in rows[-3:]] == ["SKIPPED", "INCORRECT_NUMERICAL", "PASSED"]


def test_the_page_is_self_contained_and_repeatable():
    text = page.page(summarise(large(3, 3)))
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:href="|src="|url\()(.*?)[")]', text))
    assert text == page.page(summarise(large(3, 3)))


def test_the_pages_speedup_leaves_out_eager_pytorch_and_our_own_kernels():
    def top(records):
        text = page.page(summarise(records))
        return re.search(r'<div class="tile"><b class="">(.*?)</b>(.*?)<', text).groups(), "easy, own." in text

    easy = [record(10, name="easy"), peer(80, "PyTorch", name="easy")]
    own = [record(10, name="own"), peer(40, "floorline bf16", name="own")]
    assert top([*contest(10, 20), *easy, *own]) == (("2.00", "speedup over tuned peers"), True)
    assert top(easy) == (("8.00", "speedup over the peer"), False)
    assert top([*contest(10, 20), *easy, peer(90, name="easy")])[0][0] == "4.00"  # a rival ran, and was slower still


def test_a_shape_at_its_floor_lies_on_the_roof_and_a_slower_one_under_it():
    records = [record(us, floor_us=100, axes={"M": us}) for us in (100, 1000, 10_000)] + [record(5, axes={"M": 0})]
    svg, count = roofline({"d0": summarise(records)[0]})
    root = ElementTree.fromstring(svg)
    marks = [(float(use.get("x")), float(use.get("y"))) for use in root.iterfind(".//*[@id='d0-marks']//{*}use")]
    roof = next(path for path in root.iterfind(".//{*}path") if "stroke-width: 1.1" in path.get("style", ""))
    x0, y0, x1, y1, _, _ = map(float, re.findall(r"[\d.]+", roof.get("d")))
    (x, y), (_, lower), (_, lowest) = marks
    assert count == 3 and y == pytest.approx(y0 + (x - x0) * (y1 - y0) / (x1 - x0), abs=0.01)
    assert lowest - lower == pytest.approx(lower - y) and lower > y


FLOOR = record(floor_us=5).floorline.floor.model_dump()


@pytest.mark.parametrize(
    ("device", "peak", "label"),
    [
        (H200, 67e12, "fp32 peak: 67 TFLOP/s"),
        (H200, 989e12, "fp16 and bf16 peak: 989 TFLOP/s"),
        (H200, 1979e12, "fp8 and int8 peak: 1,979 TFLOP/s"),
        (H200, 500e12, "compute peak: 500 TFLOP/s"),
        ("an unlisted GPU", 989e12, "compute peak: 989 TFLOP/s"),
    ],
)
def test_the_roofline_names_its_ceilings(device, peak, label):
    (summary,) = summarise([record(device=device, floor=FLOOR | {"peak_flops": peak})])
    texts = {each.text for each in ElementTree.fromstring(roofline({"d0": summary}).svg).iterfind(".//{*}text")}
    assert {label, "memory bandwidth: 3,000 GB/s"} <= texts


def test_one_long_row_does_not_flatten_the_bars_of_time_left():
    records = [record(10 + left, floor_us=10, name=f"op{left}") for left in (999_999, 999, 9, 0)]
    table = page.page(summarise(records)).partition('class="headroom"')[2].partition("</table>")[0]
    assert "log scale" in table and re.findall(r"width:([\d.]+)%", table) == ["100.0", "50.0", "16.7"]


@pytest.mark.parametrize(
    "records",
    [
        [record(None)],
        [record(status=None, skipped="why\ud800")],
        [record(axes={}, floor_us=10)],
        [record(axes={"a": 1}), record(axes={"b": 2})],
        contest(1e-320, 1e300, 5, mode="warm"),
        contest(1e300, 1e-320, 5),
        *([record(floor=FLOOR | {key: value})] for key in ("flops", "read_bytes") for value in (0, -1, 10**400)),
        *([record(floor=FLOOR | {key: value})] for key in ("us", "bandwidth", "peak_flops") for value in (0, 1e-320)),
    ],
)
def test_odd_results_give_every_format(tmp_path, records):
    targets = [part for form in ("html", "markdown", "csv") for part in (f"--{form}", tmp_path / f"out.{form}")]
    done = run("report", save(tmp_path / "r", records), *targets, "--json")
    assert (done.status, json.loads(done.out)["definitions"][0]["name"]) == (0, "op")
    assert all("H100" in path.read_text() for path in targets[1::2])


def test_standard_output_and_links(tmp_path):
    results = save(tmp_path / "r", mixed())
    assert run("report", results, "--csv", "-").out == results_csv(summarise(mixed()))
    (tmp_path / "link").symlink_to(tmp_path / "real")
    run("report", results, "--markdown", tmp_path / "link")
    assert (tmp_path / "real").read_text().startswith("# Results on")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--html", "r"), "RESULTS and --html"),
        (("--html", "r/traces"), "is a folder"),
        (("--html", "pipe"), "not a regular file"),
        (("--html", "r/traces/all.jsonl/page"), "is not a folder"),
        (("--html", "x" * 300), "cannot be written"),
        (("--csv", "r/traces/all.jsonl"), "hold results"),
        (("--csv", "a", "--markdown", "./a"), "both use"),
        (("--csv", "-", "--json"), "standard output"),
        (("--published",), "not both"),
        (("--gpu", "H200"), "not both"),
        (("-k", "omega"), "'omega'"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    before = (file := save(tmp_path / "r", mixed()) / "traces" / "all.jsonl").read_bytes()
    done = run("report", "r", *arguments)
    assert (done.status, done.out, cause in done.err, file.read_bytes()) == (2, "", True, before)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [("page.html", "<html>\n<body>\n", "cannot be read back"), ("all.jsonl", "[\r\n{},\r\n{}]", "a JSON array")],
)
def test_a_file_of_another_kind_is_one_error(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text, encoding="utf-8-sig")
    done = run("report", tmp_path / name)
    assert (done.status, cause in done.err, done.err.count("\n")) == (2, True, 1)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_behind_standard_output_is_no_failed_check(tmp_path):
    with Path("/dev/full").open("w") as full:
        line = [sys.executable, "-m", "floorline", "report", save(tmp_path, mixed())]
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "error: cannot write: No space left on device\n")


def test_too_many_shapes_for_a_page(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_SHAPES", 5)
    done = run("report", save(tmp_path, mixed()), "--html", tmp_path / "page.html")
    assert (done.status, "have 6; use -k or --csv" in done.err) == (2, True)


def test_with_no_argument_the_recorded_runs(recorded_run):
    assert run("report", "recorded").out == run("report", "--gpu", "NVIDIA H100").out == run("report").out
    assert ("alpha" in run("report").out, "outside" in run("report", "--published").out) == (True, True)


def test_the_run_of_another_gpu(recorded_run):
    assert "no recorded run named 'h200'" in run("report", "--gpu", "H200").err
    save(store.RECORDED.with_name("h200"), [record(device=H200)])
    assert json.loads(run("report", "--gpu", "h200", "--json").out)["device"] == H200
    assert "on H100 and H200 only" in run("report", "--gpu", "L4").err


def test_without_a_recorded_run(no_recorded_run):
    done = run("report")
    assert (done.status, "no recorded run" in done.err) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "banned"),
    [
        ("--help", "torch triton numpy matplotlib pydantic jinja2 scipy"),
        ("shapes set --json", "torch triton matplotlib"),
        ("shapes set --out out", "torch triton"),
        ("shapes", "torch triton matplotlib"),
        ("report r --html page.html", "torch triton"),
        ("report r --csv -", "torch triton matplotlib"),
        ("compare r r", "torch triton matplotlib"),
        ("floor gemm_n4096_k4096 M=1", "torch triton matplotlib"),
    ],
)
def test_commands_load_only_what_they_need(tmp_path, command, banned):
    save(tmp_path / "r", mixed())
    write_set(tmp_path / "set", {"op": [(1,)]})
    line = [sys.executable, "-X", "importtime", "-m", "floorline", *command.split()]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
    loaded = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "typer" in loaded and not loaded & set(banned.split())
