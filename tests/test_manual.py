"""The top-level pages, the docs and the studies, as a reader follows them.

The examples of fusion.md and the `--solution` template are run by the tests of their commands. That of
fusion-timing.md needs a GPU.
"""

import re

import pytest
from support.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("studies/**/*.md")])
_CODE = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
_NEEDS_MORE = re.compile(r"enable\(pipe|model\.generate|config\.json|onnxruntime|\.profile\(")


def path_of(page):
    return page.relative_to(ROOT).as_posix()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", _CODE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=path_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`.*?`", "", _CODE.sub("", page.read_text()))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    linked = re.findall(r"\]\((.*?)\)", (ROOT / "README.md").read_text())
    assert set(map(path_of, PAGES)) - set(linked) == {"README.md"}


def examples(page):
    blocks = [code for language, code in _CODE.findall(page.read_text()) if language == "python"]
    return "".join(code for code in blocks if not _NEEDS_MORE.search(code))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page.name != "fusion.md"], ids=path_of)
def test_the_examples_run_and_give_the_shapes_that_they_state(page):
    exec(source := examples(page), scope := {})
    for name, shape in re.findall(r"^(\w+) = .*  # \[([\d, ]+)\]$", source, re.MULTILINE):
        assert [*scope[name].shape] == [*map(int, shape.split(","))], name
