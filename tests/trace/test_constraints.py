import random

import pytest
import torch

from floorline.trace.constraints import holds, syntax_fault

NAMES = {"n": 6, "heads": 8, "indptr": torch.tensor([0, 2, 6])}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("n == indptr[-1].item()", True),
        ("len(indptr) == n", False),
        ("indptr.shape[0] == 3 and heads % 4 == 0", True),
        ("(indptr[1:] >= indptr[:-1]).all()", True),
        ("1 <= n < heads < 8", False),
        ("heads in (4, 8)", True),
        ("n % 0 == 1", False),
        ("indptr[7] == 0", False),
        ("unknown > 0", None),
        ("9 ** 9 ** 9 ** 9 > 0", None),
        ("(1,) * 10 ** 12", None),
        ("n.__class__", None),
        ("n == 6 or unknown", True),
        pytest.param("-" * 63 + "n", True, id="deepest"),
        pytest.param("-" * 64 + "n", None, id="too deep"),
        ("indptr.zero_()", None),
    ],
)
def test_values(text, expected):
    assert holds(text, NAMES) is expected


def test_no_code_runs(tmp_path):
    assert holds(f"open({str(tmp_path / 'ran')!r}, 'w')", NAMES) is None
    assert list(tmp_path.iterdir()) == []


def test_text_that_is_no_expression_or_too_long():
    assert "not a Python expression" in syntax_fault("n ==")
    assert "limit of 1000" in syntax_fault("n+" * 600 + "n")
    assert holds("-" * 990 + "n", NAMES) is None


def test_arithmetic_agrees_with_python():
    rng = random.Random(0)

    def term(depth):
        if depth == 0:
            return rng.choice(["n", "heads", "1", "3"])
        return f"({term(depth - 1)} {rng.choice(['+', '-', '*'])} {term(depth - 1)} {rng.choice(['//', '%'])} 5)"

    for _ in range(300):
        text = f"{term(2)} {rng.choice(['<', '==', '>='])} {term(2)}"
        assert holds(text, NAMES) is eval(text, dict(NAMES)), text
