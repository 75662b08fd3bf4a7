import itertools
import json
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from support.compiler import python

from floorline import ops
from floorline.kernels.runtime.overrides import override
from floorline.kernels.runtime.symbolic import Symbol, spell
from floorline.kernels.runtime.tape import Tape
from floorline.kernels.runtime.untraced import untraced


def replay(function, first):
    """Return `function` as a tape has it after one call, giving False where the tape does not hold."""
    tape = Tape()
    result = spell(tape, function(Symbol(tape, tape.variable("n"), first)))
    exec("\n    ".join(["def run(n):", *tape.lines(), f"return {result}"]), tape.constants)
    return tape.constants["run"]


@dataclass(frozen=True)
class Sizes:
    length: int
    others: tuple[int, ...] = ()


class Cut(NamedTuple):
    parts: int
    is_long: bool


@untraced
def cut(sizes, most):
    total = sizes.length + sum(sizes.others)
    return Cut(next(parts for parts in range(most, 0, -1) if total % parts == 0), total > 60)


@pytest.mark.parametrize(
    ("function", "holds_for"),
    [
        (lambda n: -(-n // 16) * 3 + (2 - n) % 5 + (1 << (n - 1).bit_length()), range(1, 100)),
        (lambda n: math.floor(n / 3) + math.ceil(n**0.5) + (-2) ** n + sum(divmod(n, 7)), range(1, 100)),
        (lambda n: min(n, 50) + max(30, n), range(31, 51)),
        (lambda n: n + 1 if n % 16 else n, [n for n in range(1, 100) if n % 16]),
        (lambda n: sum(range(n // 10)) + n, range(40, 50)),
        (lambda n: int(n / 10) + n, range(40, 50)),
        (lambda n: {4: 7}[n // 10] + n, range(40, 50)),
        (lambda n: len(f"{n}") + n, [41]),
        (lambda n: math.gcd(n, 64), [41]),
        (lambda n: math.sqrt(n), [41]),
        (lambda n: (6 * n + 5) // 3 + (8 * n - 3) % 4 + (7 - 2 * n) // -2 + (0 | n), range(1, 100)),
        (lambda n: n if 100 - 3 * n < 0 and 7 * n <= 5 * n + 101 else 0, range(34, 51)),
        (lambda n: n if 2 * n != 60 and 2 * n != 63 else 0, [n for n in range(1, 100) if n != 30]),
        (lambda n: 2 ** (n - 10), range(10, 100)),
        (lambda n: untraced(math.gcd)(n, 64) + n, range(1, 100)),
        (lambda n: cut(Sizes(n), 8).parts * n, range(1, 61)),
        (lambda n: cut(Sizes(30), n).parts, range(1, 100)),
        (lambda n: cut(Sizes(n, (n // 10,)), 8).parts, range(40, 50)),
    ],
)
def test_a_tape_gives_the_functions_value_or_declines(function, holds_for):
    run = replay(function, 41)
    served = {n: result for n in range(1, 100) if (result := run(n)) is not False}
    assert served == {n: function(n) for n in holds_for}


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne])
def test_a_range_holds_just_the_numbers_that_compare_alike(compare):
    for scale, end, first in itertools.product((-3, -1, 1, 2), (*range(-4, 5), -1.5, 2.0, 2.5), range(-3, 4)):
        run = replay(lambda n: int(compare(scale * n + 1, end)), first)  # noqa: B023  it is called at once
        alike = [n for n in range(-9, 9) if compare(scale * n + 1, end) == compare(scale * first + 1, end)]
        assert [n for n in range(-9, 9) if run(n) is not False] == alike


@pytest.mark.slow
@pytest.mark.parametrize("descriptors", ["maps", "objects"])
def test_formulas_launch_what_planning_does_and_spare_a_decoder_most_of_it(descriptors):
    found = json.loads(python("-m", "support.new_lengths", descriptors))
    assert found["wrong"] == []
    assert max(found["planned_of_100"].values()) <= 8, found


@pytest.mark.gpu
def test_a_growing_cache_gets_the_bits_that_planning_gives():
    q, k, v = torch.randn(3, 1, 1200, 8, 128, device="cuda", dtype=torch.bfloat16)
    for n in range(1100, 1140):

        def calls(n=n):
            keys, values = k[:, :n], v[:, :n]
            return ops.gqa_decode(q[:, n], keys, values), ops.attention(q[:, :n], keys, values, causal=True)

        got = calls()
        with override(observer=lambda call: None):  # an observed call is always planned
            assert all(map(torch.equal, got, calls()))
