import pytest
from report.made import AWKWARD, awkward, contest, record
from support.paths import ROOT

from floorline.report import docs
from floorline.results import store


def test_the_docs_agree_with_the_recorded_run():
    assert not list(docs.outdated(ROOT)), "run `python -m floorline.report.docs`"


@pytest.fixture
def root(tmp_path, recorded_run):
    (tmp_path / "docs").mkdir()
    for name, blocks in docs.REQUIRED.items():
        parts = (f"Before {each}.\n<!-- generated: {each} -->\nold\n<!-- end -->\nAfter {each}.\n" for each in blocks)
        (tmp_path / name).write_text("".join(parts))
    return tmp_path


def status(root, *options):
    return docs.main([str(root), *options])


def test_only_the_blocks_are_rewritten(root):
    assert (status(root, "--check"), "old" in (root / "README.md").read_text()) == (1, True)
    assert (status(root), status(root, "--check")) == (0, 0)
    readme, performance = ((root / name).read_text() for name in docs.REQUIRED)
    assert readme.startswith("Before headline.\n<!--") and readme.endswith("<!-- end -->\nAfter headline.\n")
    assert "| beta | rival | 2/2 | 1.00 | **0.50** | 0.37 |\n" in readme
    for text in ("| host us | bare launch us |", "Commit: abc123", "torch 2.11.0", "| outside | rival | 1/1 | 3.00 |"):
        assert text in performance


def test_an_edited_figure_and_a_new_result_are_both_caught(root):
    status(root)
    readme = root / "README.md"
    readme.write_text(readme.read_text().replace("**0.50**", "1.50"))
    assert list(docs.outdated(root)) == [readme]
    status(root)
    store.append(store.RECORDED, contest(1, 2, name="omega"))
    assert len(docs.outdated(root)) == 2


def test_shapes_that_the_run_lacks_are_named(root):
    store.append(store.RECORDED, [record(name="gemm_n4096_k4096", axes={"M": size}) for size in (8, 8191)])
    status(root)
    for name in docs.REQUIRED:
        text = (root / name).read_text()
        assert "gemm_n4096_k4096 (42 of 43 shapes)" in text and " rmsnorm_h4096 (14 of 14 shapes)" in text


def test_a_name_cannot_end_a_block(root):
    store.append(store.RECORDED, [record(name=text) for text in AWKWARD])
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


def test_a_run_from_two_devices_is_refused(root, capsys):
    store.append(store.RECORDED, awkward("L4"))
    assert (status(root), "one device" in capsys.readouterr().err) == (2, True)
