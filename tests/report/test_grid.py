"""Tables in terminals of any width."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from floorline.report.grid import Grid


def shown(grid, width):
    out = io.StringIO()
    Console(file=out, width=width, color_system=None).print(grid)
    lines = out.getvalue().splitlines()
    assert max(map(cell_len, lines)) <= width
    return [" ".join(line.split()) for line in lines if "─" not in line]


def times():
    grid = Grid("M", "ours us", "torch.compile us", "CPU us", left=0, keys=1)
    grid.add_row("131072", "902.5", "910.9", "1402100")
    return grid


@pytest.mark.parametrize(
    ("width", "lines"),
    [
        (80, ["M ours us torch.compile us CPU us", "131072 902.5 910.9 1402100"]),
        (38, ["ours torch.compile", "M us us CPU us", "131072 902.5 910.9 1402100"]),
        (35, ["M ours us torch.compile us", "131072 902.5 910.9", "", "M CPU us", "131072 1402100"]),
    ],
)
def test_headings_wrap_between_words_and_then_columns_move_below_with_their_key(width, lines):
    assert shown(times(), width) == lines


def test_a_long_name_folds_before_the_table_splits():
    grid = Grid("name", "us")
    grid.add_row("a" * 30, "12.5")
    assert shown(grid, 27) == ["name us", "a" * 20 + " 12.5", "a" * 10]


def test_a_table_without_rows_keeps_its_headings():
    assert shown(Grid("name", "us"), 80) == ["name us"]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.integers(20, 200),
    st.lists(st.text("ab_ 漢", max_size=90), max_size=4),
    st.lists(st.tuples(st.text("xy. ", max_size=40), st.integers(0, 10**15)), min_size=1, max_size=20),
)
def test_every_figure_stays_whole_and_no_text_is_lost(width, names, columns):
    headings, figures = [heading for heading, _ in columns], [str(figure) for _, figure in columns]
    grid = Grid(*["n"] * len(names), *headings, left=len(names))
    grid.add_row(*names, *figures)
    text = " ".join(shown(grid, width))
    assert [word for word in text.split() if word.isdigit()] == figures
    assert all(text.count(letter) >= "".join([*names, *headings]).count(letter) for letter in "ab_漢xy.")
