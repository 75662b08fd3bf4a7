"""A definition's constraints, evaluated without `eval`: arithmetic, comparisons, indexing and a few reductions."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

MAX_LENGTH = 1000  # characters
MAX_BITS = 256  # of any integer on the way

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "int": int, "len": len, "max": max, "min": min}
_METHODS = {"all", "any", "dim", "item", "max", "min", "numel", "size", "sum"}


class _Undecided(Exception):
    """The expression names something that is not known yet, or uses Python beyond this subset."""


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr | str:
    if len(text) > MAX_LENGTH:
        return f"is over the limit of {MAX_LENGTH} characters"
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return f"is not a Python expression: {error}"


def syntax_fault(text: str) -> str | None:
    return parsed if isinstance(parsed := _parse(text), str) else None


def _arithmetic(kind: type, left: Any, right: Any) -> Any:
    if isinstance(left, tuple) or isinstance(right, tuple) or (kind is ast.Pow and abs(right) > MAX_BITS):
        raise _Undecided
    result = _OPERATORS[kind](left, right)
    if isinstance(result, int) and result.bit_length() > MAX_BITS:
        raise _Undecided
    return result


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    def each(nodes: list[ast.expr]) -> list[Any]:
        return [_value(child, names) for child in nodes]

    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            return tuple(each(items))
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand, names))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _arithmetic(type(op), *each([left, right]))
        case ast.BoolOp(op=op, values=values):
            return (all if isinstance(op, ast.And) else any)(_value(child, names) for child in values)
        case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _OPERATORS for op in ops):
            terms = each([left, *rest])
            return functools.reduce(
                operator.and_, (_OPERATORS[type(op)](*terms[i : i + 2]) for i, op in enumerate(ops))
            )
        case ast.Slice(lower=lower, upper=upper, step=step):
            return slice(*(part and _value(part, names) for part in (lower, upper, step)))
        case ast.Subscript(value=value, slice=index):
            return _value(value, names)[_value(index, names)]
        case ast.Attribute(value=value, attr="shape"):
            return tuple(_value(value, names).shape)
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*each(args))
        case ast.Call(func=ast.Attribute(value=value, attr=method), args=args, keywords=[]) if method in _METHODS:
            return getattr(_value(value, names), method)(*each(args))
    raise _Undecided


def holds(text: str, names: Mapping[str, Any]) -> bool | None:
    """None if it cannot be told from `names`: axes, and tensors once there are any."""
    if isinstance(parsed := _parse(text), str):
        return None
    try:
        return bool(_value(parsed, names))
    except (ZeroDivisionError, IndexError):
        return False
    except (_Undecided, ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError):
        return None
