"""Calls at new lengths, without checking and planning each anew.

When a call differs in its sizes from earlier ones, it is planned again with a `Symbol` for each size and stride that
has varied. That leaves a formula: code that gives the `CachedLaunch` for any sizes at which every check, plan and
kernel comes out the same way, and False for all others.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from floorline.kernels.runtime import call_code, compat
from floorline.kernels.runtime.cached_launch import CachedLaunch, LaunchParts, binder, launch_parts
from floorline.kernels.runtime.contract import Tensors
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.overrides import Overrides
from floorline.kernels.runtime.planned_call import PlannedCall, plan_call
from floorline.kernels.runtime.symbolic import Symbol, spell
from floorline.kernels.runtime.tape import Tape
from floorline.kernels.runtime.tensor_meta import TensorMeta

Formula = Callable[[Tensors], Any]
Axis = tuple[int, int]  # a tensor's position, and an index into its sizes and then its strides

MAX_FORMULAS = 32
# Writing a formula takes as long as planning about five calls. Past the first few, calls earn the right to another.
FREE_FORMULAS = 6
EARNED_BY_HIT, EARNED_BY_MISS = 1 / 4, 1 / 256


class _Unsuited(Exception):
    """A call came out otherwise with symbols than with numbers."""


def _require_equal(symbolic: Any, plain: Any) -> None:
    """Compare the two, which also pins each symbol inside the first."""
    if not (symbolic is plain or symbolic == plain):
        raise _Unsuited


def _symbolic_metas(tape: Tape, call: PlannedCall, varying: set[Axis]) -> list[TensorMeta | None]:
    metas: list[TensorMeta | None] = [None] * len(call.tensors)
    for meta in call.given:
        i, rank = meta.position, len(meta.shape)
        numbers: list[Any] = [*meta.shape, *meta.strides]
        for axis, number in enumerate(numbers):
            if (i, axis) in varying:
                read = tape.variable(f"t{i}.shape[{axis}]" if axis < rank else f"t{i}.stride()[{axis - rank}]")
                numbers[axis] = Symbol(tape, read, number)
        metas[i] = meta.viewed(tuple(numbers[:rank]), tuple(numbers[rank:]))
    return metas


def _require_same_kind(symbolic: Any, plain: Any, specialized: bool) -> None:
    if type(symbolic) is Symbol:
        compat.kind_of_number(symbolic, specialized)
    elif type(symbolic) is tuple:
        for ours, theirs in zip(symbolic, plain, strict=True):
            _require_same_kind(ours, theirs, True)
    elif isinstance(meta := getattr(symbolic, "base", symbolic), TensorMeta):
        _require_equal(meta.viewed((), ()), getattr(plain, "base", plain).viewed((), ()))


def _require_same_kernel(symbolic: Launch, plain: Launch) -> None:
    """Test whatever of the arguments decides which compiled kernel a launch gets."""
    _require_equal((id(symbolic.kernel), symbolic.options), (id(plain.kernel), plain.options))
    for parameter, ours, theirs in zip(plain.kernel.params, symbolic.arguments, plain.arguments, strict=True):
        if parameter.is_constexpr:
            _require_equal(ours, theirs)
        else:
            _require_same_kind(ours, theirs, not parameter.do_not_specialize)


def _resized(descriptor: Any, shape: list[int], strides: list[int]) -> Any:
    copy = compat.rebased(descriptor, descriptor.base)
    copy.shape, copy.strides = shape, strides
    return copy


def _spell_items(tape: Tape, symbolic: Sequence[Any], plain: Sequence[Any]) -> str | None:
    """Spell a sequence's items, with one name for each run of constants, or return None if all are constant."""
    pairs = zip(symbolic, plain, strict=True)
    items = [None if ours is theirs else _spell(tape, ours, theirs) for ours, theirs in pairs]
    if not any(items):
        return None
    text, start = "", 0
    for item, group in itertools.groupby(items):
        run = plain[start : (start := start + len([*group]))]
        if item:
            text += f"{item}, " * len(run)
        else:
            text += f"*{tape.constant(run)}, " if len(run) > 1 else f"{tape.constant(run[0])}, "
    return text


def _spell(tape: Tape, symbolic: Any, plain: Any) -> str | None:
    """Return an expression for a value that planning gave, or None if `plain` does for every length."""
    kind = type(symbolic)
    if kind is Symbol:
        _require_equal(symbolic.value, plain)
        return symbolic.variable and spell(tape, symbolic)
    if kind in (list, tuple):
        items = _spell_items(tape, symbolic, plain)
        return items and (f"[{items}]" if kind is list else f"({items})")
    if isinstance(getattr(symbolic, "base", None), TensorMeta):
        _require_equal(symbolic.block_shape, plain.block_shape)
        layout = _spell_items(tape, (symbolic.shape, symbolic.strides), (plain.shape, plain.strides))
        return layout and f"resized({tape.constant(plain)}, {layout})"
    if kind is not TensorMeta:  # each call puts an address in the place of one
        _require_equal(symbolic, plain)
    return None


def _spell_arguments(tape: Tape, symbolic: Sequence[Any], plain: Sequence[Any]) -> str:
    return _spell_items(tape, symbolic, plain) or f"*{tape.constant(plain)}"


def _fixed(layouts: Sequence[Sequence[Any]]) -> list[list[Any]]:
    return [[None if type(number) is Symbol else number for number in layout] for layout in layouts]


def write_formula(
    call: PlannedCall, plain: LaunchParts, options: tuple[Any, ...], overrides: Overrides, varying: set[Axis]
) -> Formula:
    """Plan a call again, with these axes free. Its kernels must be loaded."""
    tape = Tape()
    traced = plan_call(call.op, call.tensors, options, overrides, _symbolic_metas(tape, call, varying))
    twins = [*zip(traced.launches(), call.launches(), strict=True)]
    for pair in twins:
        _require_same_kernel(*pair)
    parts = launch_parts(traced, options, dry=False, twins=twins)
    _require_equal(parts.form, plain.form)
    layouts = _spell_arguments(tape, (parts.shapes, parts.strides), (plain.shapes, plain.strides))
    values = _spell_arguments(tape, (parts.spans, None, *parts.values), (plain.spans, None, *plain.values))
    distinct = ", ".join(f"t{i}" for i in plain.form.distinct)
    body = [
        "if not fits(same_layout, tensors): return False",
        *(f"t{i} = tensors[{i}]" for i in plain.form.given),
        *tape.lines(),
        f"return bind(layout_guard([{distinct}], {layouts}), {values})",
    ]
    names: dict[str, Any] = {**tape.constants, "bind": binder(plain.form), "fits": call_code.guard(plain.form)}
    names |= {"layout_guard": compat.layout_guard, "resized": _resized}
    names["same_layout"] = compat.layout_guard(plain.tensors, _fixed(parts.shapes), _fixed(parts.strides))
    exec(compile("\n    ".join(["def formula(tensors):", *body]), f"<formula of {call.op.name}>", "exec"), names)
    return names["formula"]


class Formulas:
    """An op's formulas for one set of options and overrides."""

    def __init__(self) -> None:
        self._formulas: list[Formula] = []  # the last to have served is first
        self._credit = float(FREE_FORMULAS)
        self._seen: dict[tuple[Any, ...], tuple[dict[Axis, int], set[Axis]]] = {}

    def derive(self, tensors: Tensors) -> CachedLaunch | None:
        """Return the launch for these tensors, if a formula covers them. It declines any whose spans of memory meet."""
        for formula in (formulas := self._formulas):
            if launch := formula(tensors):
                if formula is not formulas[0]:
                    self._formulas = [formula, *[each for each in formulas if each is not formula]]
                self._credit += EARNED_BY_HIT
                return launch
        return None

    def learn(self, call: PlannedCall, parts: LaunchParts, options: tuple[Any, ...], overrides: Overrides) -> None:
        """Note which axes of a call differ from those of its kind's first, and write its formula if that may pay."""
        kind = tuple([(meta.position, len(meta.shape), meta.dtype) for meta in call.given])
        axes = {(meta.position, i): n for meta in call.given for i, n in enumerate(meta.shape + meta.strides)}
        first, varying = self._seen.setdefault(kind, (axes, set()))
        varying.update([axis for axis, number in axes.items() if number != first[axis]])
        self._credit = min(self._credit + EARNED_BY_MISS, MAX_FORMULAS)
        if varying and self._credit >= 1:
            self._credit -= 1
            with contextlib.suppress(Exception):  # a family may do what no symbol can, and is then planned each time
                formula = write_formula(call, parts, options, overrides, varying)
                self._formulas = [formula, *self._formulas[: MAX_FORMULAS - 1]]
