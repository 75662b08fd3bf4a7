"""Functions that a formula calls, with plain numbers, in place of following their arithmetic.

A formula holds only while every comparison comes out as it did. So a search, which makes many, would need a formula
for almost every length.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from floorline.kernels.runtime.symbolic import Symbol, spell, value_of
from floorline.kernels.runtime.tape import Tape

_P = ParamSpec("_P")
_T = TypeVar("_T")


@functools.cache
def _field_reader(kind: type) -> Callable[[Any], tuple[Any, ...]] | None:
    """Return the function that takes a dataclass or a named tuple apart, so that `kind(*fields)` builds it again."""
    if not dataclasses.is_dataclass(kind):
        return tuple if hasattr(kind, "_fields") else None
    names = [field.name for field in dataclasses.fields(kind)]
    return operator.attrgetter(*names) if len(names) > 1 else lambda value: (getattr(value, *names),)


def _fields(value: Any) -> tuple[Any, ...]:
    """Give a value's type and then its fields, or None and the value itself if it has none."""
    kind: type = type(value)
    return (kind, *read(value)) if (read := _field_reader(kind)) else (None, value)


def _built(fields: tuple[Any, ...]) -> Any:
    return fields[0](*fields[1:]) if fields[0] else fields[1]


def _with_symbols(tape: Tape, call: str, result: tuple[Any, ...]) -> Any:
    """Build what `call` gave, with a symbol for each integer. All else in it must stay as it is."""
    name = tape.variable(call).name
    tape.test(f"{name}[0] == {tape.constant(result[0])}", True)
    symbols = [
        Symbol(tape, tape.variable(f"{name}[{i}]"), field) if type(field) is int else field
        for i, field in enumerate(result)
    ]
    return _built((*symbols[1:],))


def untraced(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Wrap a function that depends on its arguments alone, which are hashable and given by position.

    The result and each argument may be a number, or a dataclass or named tuple with numbers among its fields.
    """
    latest: tuple[Any, Any] = None, None  # each of an op's formulas asks in turn

    def on_fields(*arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal latest
        asked, result = latest
        if asked != arguments:
            fields = _fields(function(*map(_built, arguments)))  # type: ignore[call-arg]
            result = [int if type(field) is int else field for field in fields], *fields
            latest = arguments, result
        return result

    @functools.wraps(function)
    def wrapped(*arguments: Any) -> Any:
        varying = {i: fields for i, fields in enumerate(map(_fields, arguments)) if Symbol in map(type, fields)}
        if not varying:
            return function(*arguments)  # type: ignore[call-arg]
        tape = next(field.tape for fields in varying.values() for field in fields if type(field) is Symbol)
        plain = [(*map(value_of, varying[i]),) if i in varying else (None, each) for i, each in enumerate(arguments)]
        hash((*plain,))  # which pins any symbol that lies deeper
        spelled = (
            f"({', '.join([spell(tape, field) for field in varying[i]])})" if i in varying else tape.constant(each)
            for i, each in enumerate(plain)
        )
        return _with_symbols(tape, f"{tape.constant(on_fields)}({', '.join(spelled)})", on_fields(*plain))

    return wrapped  # type: ignore[return-value]
