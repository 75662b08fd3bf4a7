"""The code of a formula: assignments, and tests that return False.

Compiling it is the largest cost of a formula, so it is kept short. Nothing is written twice, and all the comparisons of
one integer with constants become one test of its range, right where it is assigned.
"""

import math
from collections.abc import Iterator
from typing import Any


class Variable:
    """A name in the code. If it holds an integer, that must be from `least` to `most`, and not among `excluded`."""

    __slots__ = ("excluded", "expression", "least", "most", "name")

    def __init__(self, name: str, expression: str) -> None:
        self.name, self.expression = name, expression
        self.least: float = -math.inf
        self.most: float = math.inf
        self.excluded: set[int] = set()

    def require_at_most(self, scale: int, limit: int) -> None:
        """Narrow the range so that `scale` times the variable is at most `limit`."""
        if scale > 0:
            self.most = min(self.most, limit // scale)
        else:
            self.least = max(self.least, -(limit // -scale))

    def lines(self) -> Iterator[str]:
        name, least, most = self.name, self.least, self.most
        yield f"{name} = {self.expression}"
        while least in self.excluded:
            least += 1
        while most in self.excluded:
            most -= 1
        failures = [f"{name} == {each}" for each in self.excluded if least < each < most]
        if least == most:
            failures.append(f"{name} != {least}")
        else:
            failures += [f"{name} {sign} {end}" for sign, end in (("<", least), (">", most)) if type(end) is int]
        if failures:
            yield f"if {' or '.join(failures)}: return False"


class Tape:
    """Straight-line code, which returns False where a test comes out otherwise than it did."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._entries: dict[str, Variable | bool] = {}  # by expression: its variable, or how a test came out

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):
            return f"({value})" if value and value < 0 else str(value)
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def variable(self, expression: str) -> Variable:
        if not isinstance(found := self._entries.get(expression), Variable):
            found = self._entries[expression] = Variable(f"v{len(self._entries)}", expression)
        return found

    def test(self, expression: str, outcome: bool) -> None:
        self._entries[expression] = outcome

    def lines(self) -> Iterator[str]:
        for expression, entry in self._entries.items():
            if isinstance(entry, Variable):
                yield from entry.lines()
            else:
                yield f"if {'not ' if entry else ''}{expression}: return False"
