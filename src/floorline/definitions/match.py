"""Which of our kernels matches a definition: by op type, tensor names, shapes and dtypes, never by shape alone."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from floorline.hardware.floor import Work
from floorline.kernels import registry
from floorline.kernels.spec_types import Argument, Signature
from floorline.trace import constraints
from floorline.trace.models import Definition, TensorSpec

OURS = "floorline"  # our kernel's name among a definition's solutions


@dataclass(frozen=True)
class KernelMatch:
    signature_name: str  # the signature itself holds functions, and this goes to the worker
    names: Mapping[str, str]  # the definition's tensor names -> ours
    axes: Mapping[str, str]  # our axis names -> the definition's
    dtypes: Mapping[str, str]  # by our names
    constants: Mapping[str, float]  # our scalar arguments that the definition fixes, having no input for them

    @property
    def signature(self) -> Signature:
        return next(each for each in registry.signatures() if each.name == self.signature_name)

    @property
    def output_names(self) -> list[str]:
        """The definition's names for the outputs, in the order in which the family's functions return them."""
        theirs = {ours: name for name, ours in self.names.items()}
        return [theirs[output.name] for output in self.signature.outputs]

    def by_our_names(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self.names[name]: value for name, value in values.items()}

    def arguments(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the inputs as the family's functions take them."""
        return {**self.constants, **self.by_our_names(inputs)}

    def our_axes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {ours: sizes[theirs] for ours, theirs in self.axes.items() if theirs in sizes}

    def work(self, sizes: Mapping[str, int]) -> Work:
        return self.signature.work(self.our_axes(sizes), self.dtypes)


class _Mismatch(Exception):
    pass


def _pair(
    theirs: Mapping[str, TensorSpec], ours: tuple[Argument, ...], renames: Mapping[str, str]
) -> dict[str, Argument]:
    by_name = {alias: each for each in ours for alias in each.aliases} | {each.name: each for each in ours}
    paired: dict[str, Argument] = {}
    for name in theirs:
        argument = by_name.get(renames.get(name, name))
        if argument is None or argument in paired.values():
            free = ", ".join(each.name for each in ours if each not in paired.values()) or "none left"
            raise _Mismatch(f"{name!r} is none of our tensors ({free}); --map {name}=NAME says which it is")
        paired[name] = argument
    if missing := [each.name for each in ours if not each.optional and each not in paired.values()]:
        raise _Mismatch(f"it lacks {', '.join(missing)}")
    return paired


def _bindings(tree: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """Yield each name that source assigns, passes by keyword or gives a default, with the expression."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name, node.value
            case ast.keyword(arg=str(name)):
                yield name, node.value
            case ast.arguments():
                positional = [each.arg for each in (*node.posonlyargs, *node.args)]
                yield from zip(positional[len(positional) - len(node.defaults) :], node.defaults, strict=True)
                yield from zip((each.arg for each in node.kwonlyargs), node.kw_defaults, strict=True)


def _constant(definition: Definition, argument: Argument) -> float | None:
    """Find the one value that the reference gives a scalar by name.

    An epsilon may also be the reference's only small number, or be stated in the description.
    """
    names, tree = (argument.name, *argument.aliases), ast.parse(definition.reference or "")
    bound = [value for name, value in _bindings(tree) if name.lower().strip("_") in names]
    sources = [{n.value for n in bound if isinstance(n, ast.Constant) and isinstance(n.value, int | float)}]
    if argument.name == "eps":
        literals = (n.value for n in ast.walk(tree) if isinstance(n, ast.Constant))
        sources.append({value for value in literals if isinstance(value, float) and 0 < value <= 1e-3})
        stated = re.findall(
            r"(?i)\beps(?:ilon)?\b[a-z =:]{1,20}?(\d+(?:\.\d+)?e-\d+|0\.\d+)", definition.description or ""
        )
        sources.append(set(map(float, stated)))
    return next((float(*values) for values in sources if len(values) == 1), None)


def _match(definition: Definition, signature: Signature, renames: Mapping[str, str]) -> KernelMatch:
    paired = _pair(definition.inputs, signature.inputs, renames) | _pair(definition.outputs, signature.outputs, renames)
    tensors, constants = definition.inputs | definition.outputs, definition.constants
    dtypes = {argument.name: tensors[name].dtype for name, argument in paired.items()}
    axes: dict[str, str] = {}  # the definition's name for each of ours
    for name, argument in paired.items():
        shape, dtype = tensors[name].shape, tensors[name].dtype
        if argument.axes is None and shape is None:
            continue
        if argument.axes is None or shape is None or len(shape) != len(argument.axes):
            raise _Mismatch(f"{name} should be {'a scalar' if argument.axes is None else list(argument.axes)}")
        allowed = (dtypes[argument.like],) if argument.like else argument.dtypes
        if dtype not in allowed:
            raise _Mismatch(f"{name} is {dtype}, not {' or '.join(allowed)}")
        for ours, theirs in zip(argument.axes, shape, strict=True):
            first = axes.setdefault(ours, theirs)
            if constants.get(first, first) != constants.get(theirs, theirs):
                raise _Mismatch(f"{name} has axis {theirs} where {first} is expected")
    named = (*signature.axes, *signature.optional_axes)  # some size no tensor
    axes = {name: name for name in named if name in definition.axes} | axes
    unpaired = [each for each in signature.inputs if each.axes is None and each not in paired.values()]
    fixed = {each.name: value for each in unpaired if (value := _constant(definition, each)) is not None}
    names = {name: argument.name for name, argument in paired.items()}
    matched = KernelMatch(signature.name, names, axes, dtypes, fixed)
    for text in signature.constraints:
        if constraints.holds(text, matched.our_axes(definition.constants)) is False:
            raise _Mismatch(f"our kernel needs {text}")
    return matched


def match_kernel(definition: Definition, renames: Mapping[str, str]) -> KernelMatch | str:
    """Return how one of our kernels fits a definition, or the reason that none does."""
    reasons = []
    signatures = [each for each in registry.signatures() if each.op_type == definition.op_type]
    for signature in sorted(signatures, key=lambda each: abs(len(each.inputs) - len(definition.inputs))):
        try:
            return _match(definition, signature, renames)
        except _Mismatch as mismatch:
            reasons.append(f"floorline's {signature.name} does not fit it: {mismatch}")
    return reasons[0] if reasons else f"floorline has no kernel for op type {definition.op_type!r}"
