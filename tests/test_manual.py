"""The README and the docs, as a reader follows them. fusion.md and the `--solution` template are tested apart."""

import re

import pytest
from support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_CODE = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
_NEEDS_A_MODEL = re.compile(r"model\.generate|config\.json|onnxruntime")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", _CODE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`.*?`", "", _CODE.sub("", page.read_text()))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert {page.name for page in PAGES[1:]} <= set(re.findall(r"\(docs/(.*?)\)", PAGES[0].read_text()))


def examples(page):
    blocks = [code for language, code in _CODE.findall(page.read_text()) if language == "python"]
    return "".join(code for code in blocks if not _NEEDS_A_MODEL.search(code))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page.name != "fusion.md"], ids=lambda page: page.name
)
def test_the_examples_run_and_give_the_shapes_that_they_state(page):
    exec(source := examples(page), scope := {})
    for name, shape in re.findall(r"^(\w+) = .*  # \[([\d, ]+)\]$", source, re.MULTILINE):
        assert [*scope[name].shape] == [*map(int, shape.split(","))], name
