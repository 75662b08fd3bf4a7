"""Numbers that write down, as Python, the arithmetic that is done with them and every test that is made of them.

A `Symbol` is no `int`, so nothing can use its value unseen. A use that has no formula, such as an index, a hash or
text, pins it: the code then holds for that value alone.
"""

import math
import operator
from collections.abc import Callable
from typing import Any


class Tape:
    """Straight-line code, which returns False where a test comes out otherwise than it did."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._results: dict[str, Symbol] = {}
        self._tested: set[str] = set()

    def spell(self, value: Any) -> str:
        if type(value) is Symbol:
            return value.name or self.spell(value.value)
        if value is None or type(value) in (int, bool):
            return f"({value})" if value and value < 0 else str(value)
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def result(self, expression: str, value: float) -> "Symbol":
        if expression not in self._results:
            self._results[expression] = Symbol(self, name := f"v{len(self._results)}", value)
            self.lines.append(f"{name} = {expression}")
        return self._results[expression]

    def test(self, expression: str, outcome: bool) -> bool:
        if expression not in self._tested:
            self._tested.add(expression)
            self.lines.append(f"if {'not ' if outcome else ''}{expression}: return False")
        return outcome


def _value_of(number: Any) -> Any:
    return number.value if type(number) is Symbol else number


def _is_variable(number: Any) -> bool:
    return type(number) is Symbol and number.name is not None


def _binary(sign: str, function: Callable[[Any, Any], Any], identity: int | None, reflected: bool) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if type(other) not in (Symbol, int, bool, float):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        value = function(_value_of(a), _value_of(b))
        if not (_is_variable(a) or _is_variable(b)):
            return value
        if type(other) is int and other == identity:
            return self
        tape = (a if _is_variable(a) else b).tape
        expression = f"{tape.spell(a)} {sign} {tape.spell(b)}"
        return tape.test(expression, value) if type(value) is bool else tape.result(expression, value)

    return method


def _arithmetic(sign: str, function: Callable[[Any, Any], Any], identity: int | None = None) -> tuple[Any, Any]:
    return _binary(sign, function, identity, False), _binary(sign, function, identity if sign in "+*" else None, True)


def _unary(template: str, function: Callable[[Any], Any]) -> Any:
    def method(self: "Symbol") -> Any:
        value = function(self.value)
        return self.tape.result(template.format(self.name), value) if self.name else value

    return method


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda self, *arguments: function(self.pin(), *arguments)


class Symbol:
    """A number, and the variable that holds it in a tape's code. Once pinned it has none, and is a constant."""

    __slots__ = ("name", "tape", "value")

    def __init__(self, tape: Tape, name: str | None, value: Any) -> None:
        self.tape, self.name, self.value = tape, name, value

    def pin(self) -> Any:
        _ = self == self.value
        return self.value

    def __eq__(self, other: Any) -> Any:
        if (equal := self._equals(other)) is True and type(_value_of(other)) is type(self.value):
            if not _is_variable(other):
                self.name = None
            elif self.name:
                self.name = other.name  # so that what follows from either is written once
            else:
                other.name = None
        return equal

    def __bool__(self) -> bool:
        return self != 0

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __int__(self) -> int:
        return operator.index(self._whole())

    _equals = _binary("==", operator.eq, None, False)
    __lt__, __gt__ = _arithmetic("<", operator.lt)
    __le__, __ge__ = _arithmetic("<=", operator.le)
    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __neg__ = _unary("-{}", operator.neg)
    __floor__, __ceil__ = _unary("{}.__floor__()", math.floor), _unary("{}.__ceil__()", math.ceil)
    bit_length = _unary("{}.bit_length()", int.bit_length)
    _whole = _unary("int({})", int)
    __index__, __float__ = _pinning(operator.index), _pinning(float)
    __hash__, __repr__, __format__, __round__ = _pinning(hash), _pinning(repr), _pinning(format), _pinning(round)
