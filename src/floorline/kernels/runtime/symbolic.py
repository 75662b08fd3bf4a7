"""Numbers that write on a `Tape` the arithmetic that is done with them, and every test that is made of them.

A `Symbol` is no `int`, so nothing can use its value unseen. A use that has no formula, such as an index, a hash or
text, pins it: the code then holds for that value alone.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from floorline.kernels.runtime.tape import Tape, Variable

_Binary = Callable[[Any, Any], Any]
# Given a symbol and an integer, the scale and offset of the result, or None if it is no multiple of the same variable.
_Linear = Callable[["Symbol", int], tuple[int, int] | None]


def value_of(number: Any) -> Any:
    return number.value if type(number) is Symbol else number


def spell(tape: Tape, value: Any) -> str:
    """Return an expression for a symbol or a constant."""
    if type(value) is not Symbol:
        return tape.constant(value)
    if not value.variable:
        return tape.constant(value.value)
    text = value.variable.name if value.scale == 1 else f"{value.scale}*{value.variable.name}"
    return f"({text}{value.offset:+})" if value.offset else text if value.scale == 1 else f"({text})"


def _written(sign: str, function: _Binary, a: Any, b: Any) -> Any:
    """Do an operation that needs a line of its own."""
    if not {type(a), type(b)} <= {Symbol, int, bool, float}:
        return NotImplemented
    value = function(value_of(a), value_of(b))
    if not (varying := [each for each in (a, b) if type(each) is Symbol and each.variable]):
        return value
    tape = varying[0].tape
    expression = f"{spell(tape, a)} {sign} {spell(tape, b)}"
    if type(value) is not bool:
        return Symbol(tape, tape.variable(expression), value)
    tape.test(expression, value)
    return value


def _operation(sign: str, function: _Binary, linear: _Linear | None = None, reflected: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if type(other) is Symbol and not other.variable:
            other = other.value
        if linear and type(other) is type(self.value) is int and self.variable and (form := linear(self, other)):
            value = function(other, self.value) if reflected else function(self.value, other)
            return Symbol(self.tape, self.variable, value, *form) if form[0] else value
        return _written(sign, function, other, self) if reflected else _written(sign, function, self, other)

    return method


def _both_ways(sign: str, function: _Binary, left: _Linear | None = None, right: _Linear | None = None) -> Any:
    return _operation(sign, function, left), _operation(sign, function, right, reflected=True)


def _sum(x: "Symbol", n: int) -> tuple[int, int]:
    return x.scale, x.offset + n


def _product(x: "Symbol", n: int) -> tuple[int, int]:
    return x.scale * n, x.offset * n


def _quotient(x: "Symbol", n: int) -> tuple[int, int] | None:
    return None if x.scale % n else (x.scale // n, x.offset // n)


def _remainder(x: "Symbol", n: int) -> tuple[int, int] | None:
    return None if x.scale % n else (0, x.offset % n)


def _gap(a: "Symbol", b: Any) -> tuple[int, int] | None:
    """Return the scale and offset of `a - b`, if that is an integer that depends on a's variable alone."""
    if a.variable and type(a.value) is int:
        if type(b) is int:
            return a.scale, a.offset - b
        if type(b) is Symbol and b.variable is a.variable:
            return a.scale - b.scale, a.offset - b.offset
    return None


def _ordering(sign: str, function: _Binary, side: int, limit: int) -> Any:
    """Return a comparison of `a` with `b` that holds if `side * (a - b)` is at most `limit`."""

    def method(self: "Symbol", other: Any) -> Any:
        if type(other) is float and type(self.value) is int and math.isfinite(other):
            other = math.ceil(other) if sign in ("<", ">=") else math.floor(other)
        if not (self.variable and (gap := _gap(self, other))):
            return _written(sign, function, self, other)
        scale, room = side * gap[0], limit - side * gap[1]
        outcome = function(self.value, value_of(other))
        if scale:
            self.variable.require_at_most(*((scale, room) if outcome else (-scale, -room - 1)))
        return outcome

    return method


def _unary(template: str, function: Callable[[Any], Any]) -> Any:
    def method(self: "Symbol") -> Any:
        value, tape = function(self.value), self.tape
        return Symbol(tape, tape.variable(template.format(spell(tape, self))), value) if self.variable else value

    return method


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda self, *arguments: function(self.pin(), *arguments)


class Symbol:
    """A number, which is `scale * variable + offset` in a tape's code. Once pinned it has no variable."""

    __slots__ = ("offset", "scale", "tape", "value", "variable")

    def __init__(self, tape: Tape, variable: Variable | None, value: Any, scale: int = 1, offset: int = 0) -> None:
        self.tape, self.variable, self.value, self.scale, self.offset = tape, variable, value, scale, offset

    def pin(self) -> Any:
        if self.variable:
            _ = self == self.value
        return self.value

    def __eq__(self, other: Any) -> Any:
        if self.variable and (gap := _gap(self, other)):
            (scale, offset), equal = gap, self.value == value_of(other)
            if scale and equal:
                self.variable.least = self.variable.most = -offset // scale
                self.variable = None
            elif scale and offset % scale == 0:
                self.variable.excluded.add(-offset // scale)
            return equal
        if (equal := _written("==", operator.eq, self, other)) is True and type(value_of(other)) is type(self.value):
            if not (type(other) is Symbol and other.variable):
                self.variable = None
            elif self.variable:  # so that what follows from either is written once
                self.variable, self.scale, self.offset = other.variable, other.scale, other.offset
            else:
                other.variable = None
        return equal

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201  `!=` would come here by a slower way

    def __add__(self, other: Any) -> Any:
        if type(other) is Symbol and other.variable is self.variable and (gap := _gap(self, -other)):
            return Symbol(self.tape, self.variable, self.value + other.value, *gap) if gap[0] else gap[1]
        return self._plus(other)

    def __sub__(self, other: Any) -> Any:
        if gap := _gap(self, other):
            return Symbol(self.tape, self.variable, self.value - value_of(other), *gap) if gap[0] else gap[1]
        return self._minus(other)

    def __neg__(self) -> Any:
        return self * -1

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __pow__(self, other: Any) -> Any:
        _ = other < 0  # which decides whether the result is an integer
        return _written("**", operator.pow, self, other)

    def __rpow__(self, other: Any) -> Any:
        _ = self < 0
        return _written("**", operator.pow, other, self)

    def __int__(self) -> int:
        return operator.index(self._whole())

    __lt__, __le__ = _ordering("<", operator.lt, 1, -1), _ordering("<=", operator.le, 1, 0)
    __gt__, __ge__ = _ordering(">", operator.gt, -1, -1), _ordering(">=", operator.ge, -1, 0)
    _plus, __radd__ = _both_ways("+", operator.add, _sum, _sum)
    _minus, __rsub__ = _both_ways("-", operator.sub, lambda x, n: _sum(x, -n), lambda x, n: (-x.scale, n - x.offset))
    __mul__, __rmul__ = _both_ways("*", operator.mul, _product, _product)
    __truediv__, __rtruediv__ = _both_ways("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways("//", operator.floordiv, _quotient)
    __mod__, __rmod__ = _both_ways("%", operator.mod, _remainder)
    __lshift__, __rlshift__ = _both_ways("<<", operator.lshift)
    __rshift__, __rrshift__ = _both_ways(">>", operator.rshift)
    __and__, __rand__ = _both_ways("&", operator.and_)
    __or__, __ror__ = _both_ways("|", operator.or_)
    __floor__, __ceil__ = _unary("{}.__floor__()", math.floor), _unary("{}.__ceil__()", math.ceil)
    bit_length, _whole = _unary("{}.bit_length()", int.bit_length), _unary("int({})", int)
    __index__, __float__ = _pinning(operator.index), _pinning(float)
    __hash__, __repr__, __format__, __round__ = _pinning(hash), _pinning(repr), _pinning(format), _pinning(round)
