"""tools/update_docs.py"""

import runpy
import shutil
from types import SimpleNamespace

import pytest
from report.made import AWKWARD, H200, awkward, contest, peer, record, save
from support.paths import ROOT

from floorline.kernels import registry
from floorline.results import store

docs = SimpleNamespace(**runpy.run_path(str(ROOT / "tools" / "update_docs.py")))


def test_the_docs_agree_with_the_recorded_run():
    assert not list(docs.outdated(ROOT)), "run `python tools/update_docs.py`"


@pytest.fixture
def root(tmp_path, recorded_run):
    for name, blocks in docs.REQUIRED.items():
        parts = (f"Before {each}.\n<!-- generated: {each} -->\nold\n<!-- end -->\nAfter {each}.\n" for each in blocks)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("".join(parts))
    return tmp_path


def status(root, *options):
    return docs.main([str(root), *options])


def test_only_the_blocks_are_rewritten(root):
    assert (status(root, "--check"), "old" in (root / "README.md").read_text()) == (1, True)
    assert (status(root), status(root, "--check")) == (0, 0)
    readme, performance, limits, _ = ((root / name).read_text() for name in docs.REQUIRED)
    assert readme.startswith("Before model-headline.\n<!--") and readme.endswith("end -->\nAfter builtin-totals.\n")
    assert "3 won, 0 tied, 1 lost, **1 failed**, **1 skipped**, and its worst speedup is 0.50.\n" in readme
    assert "| beta | rival | 2/2 | 1.00 | **0.50** | 0.37 | 1 | 0 | **1** |\n" in readme
    assert "H100 80GB HBM3: 6 shapes of 4 built-in definitions\n" in limits
    for text in ("| beta | rival | 2/2 | 1.00 |", "abc123", "torch 2.11.0", "| outside | rival | 1/1 | 3.00 |"):
        assert text in performance


def test_an_edited_figure_and_a_new_result_are_both_caught(root):
    status(root)
    readme = root / "README.md"
    readme.write_text(readme.read_text().replace("0.50", "1.50"))
    assert list(docs.outdated(root)) == [readme]
    status(root)
    store.append(store.RECORDED, contest(1, 2, name="omega"))
    assert len(docs.outdated(root)) == 3


def test_the_headline_pools_a_rows_shapes_and_names_the_peer_that_is_most_often_fastest(root):
    for name, rival, times in [
        ("rmsnorm_qwen3_h128", "torch.compile autotuned", (20, 40)),
        ("fused_add_rmsnorm_qwen3_h5120", "quack", (10 / 8,)),
        ("gemm_bf16_n6144_k4096", "PyTorch", (70,)),
    ]:
        for size, us in enumerate(times):
            where = {"name": name, "axes": {"M": size}}
            store.append(store.RECORDED.with_name("models"), [record(10, **where), peer(us, rival, **where)])
    store.append(store.RECORDED.with_name("models"), [record(name="unknown", status="RUNTIME_ERROR")])
    assert docs.blocks(root)["model-headline"].splitlines()[2:5] == [
        "| Matrix multiplication | Llama, Qwen3 | PyTorch (not tuned) | 7.00 | 7.00 | - | 0 of 1 |",
        "| RMSNorm | Qwen3, gpt-oss, DeepSeek-V3 | torch.compile | 1.00 | **0.12** | - | **1** of 3 |",
        "| unknown | - | - | - | - | - | 0 of 1, **1 failed** |",
    ]


def test_the_headlines_rows_are_those_of_the_model_set():
    assert set(map(docs.row_title, registry.models())) == {title for title, _ in docs.ROWS.values()}


def test_the_h200_has_a_section_only_once_it_is_recorded(root):
    status(root)
    pages = [root / "docs" / name for name in ("performance.md", "limits.md")]
    assert not any("H200" in page.read_text() for page in pages)
    save(store.RECORDED.with_name("h200"), contest(10, 15, 5, name="alpha", device=H200))
    assert list(docs.outdated(root)) == pages
    status(root)
    performance, limits = (page.read_text() for page in pages)
    section = performance.partition("## On an H200")[2]
    assert "- Device: NVIDIA H200" in section and "| alpha | rival | 1/1 | 1.50 | 1.50 | 0.50 | 1 | 0 | 0 |" in section
    assert "- NVIDIA H200: 1 shape of 1 built-in definition" in limits


def test_the_model_set_and_the_newest_triton_have_tables_once_they_are_recorded(root):
    assert docs.blocks(root)["model-headline"] == docs.NO_MODELS and not docs.blocks(root)["newest-triton"]
    save(store.RECORDED.with_name("models"), contest(10, 8, 5, name="causal_attention_h32_kv8_d128"))
    slower = [record(11, name="alpha", axes={"M": 2}), record(110 * 1.21, name="alpha", axes={"M": 10})]
    save(store.RECORDED.with_name("newest-triton"), slower)
    made = docs.blocks(root)
    assert "| rival | **0.80** | **0.80** | 0.50 | **1** of 1 |" in made["model-headline"]
    assert "| alpha | 2/2 | 1.21 | 1.33 |" in made["newest-triton"]


def test_a_scoreboard_names_the_definitions_that_it_lacks(root):
    three = [record(10, name="gemm_n4096_k4096", axes={"M": rows}) for rows in (1, 2, 4)]
    shutil.rmtree(store.RECORDED)
    save(store.RECORDED, [*three, record(10, name="rmsnorm_h4096", axes={"batch_size": 1})])
    save(store.RECORDED.with_name("models"), [record(10, name="gemm_bf16_n6144_k4096", axes={"M": 1})])
    made = docs.blocks(root)
    assert (
        "The run has 4 of the set's" in made["builtin-totals"]
        and " rmsnorm_h4096 (13 of 14 shapes)" in made["builtin-totals"]
    )
    assert "gemm_n4096_k4096 (" not in made["builtin-totals"].partition("Not recorded")[2]
    assert "gemm_bf16_n6144_k4096 (3 of 4 shapes)" in made["model-headline"]


def test_the_studys_page_says_whether_it_has_run(root):
    page = root / docs.STUDY / "README.md"
    status(root)
    assert "The study has not been run" in page.read_text()
    shutil.copytree(ROOT / "tests" / "frozen" / "study", page.parent, dirs_exist_ok=True)
    assert list(docs.outdated(root)) == [page]
    status(root)
    assert "| b | f1/fused/2048 | PASS | model / counted 1.001 |" in page.read_text()


def test_shapes_that_the_run_lacks_are_named(root):
    store.append(store.RECORDED, [record(name="gemm_n4096_k4096", axes={"M": size}) for size in (8, 8191)])
    status(root)
    for name in ("README.md", "docs/performance.md"):
        text = (root / name).read_text()
        assert "gemm_n4096_k4096 (42 of 43 shapes)" in text and " rmsnorm_h4096 (14 of 14 shapes)" in text


def test_a_name_cannot_end_a_block(root):
    for run in ("builtin", "models"):
        store.append(store.RECORDED.with_name(run), [record(name=text) for text in AWKWARD])
    assert (status(root), status(root, "--check")) == (0, 0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("no markers", "lacks `<!-- generated: setting -->`"),
        ("<!-- generated: setting --> prose <!-- generated: published --> <!-- end -->", "needs its own"),
        ("<!-- generated: settings --> <!-- end -->", "no block is named 'settings'"),
    ],
)
def test_bad_markers_change_no_file(root, capsys, text, cause):
    (root / "docs" / "performance.md").write_text(text)
    assert (status(root), cause in capsys.readouterr().err, "old" in (root / "README.md").read_text()) == (
        2,
        True,
        True,
    )


@pytest.mark.parametrize("run", ["builtin", "published", "h200"])
def test_a_run_from_another_device_is_refused(root, capsys, run):
    store.append(store.RECORDED.with_name(run), awkward("L4"))
    assert (status(root), "alone, but holds L4" in capsys.readouterr().err) == (2, True)
