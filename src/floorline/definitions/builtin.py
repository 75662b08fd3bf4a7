"""The built-in set and the model set, as Trace sets in memory, and choosing among a set's definitions."""

import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from floorline.errors import InputError, did_you_mean
from floorline.kernels import registry
from floorline.kernels.spec_types import Argument, Builtin
from floorline.trace.models import Definition, Workload
from floorline.trace.read import TraceSet

RECONSTRUCTED = "shapes:reconstructed"  # the tag of a definition whose shapes come from reading serving code


def workload_id(definition: str, axes: Mapping[str, int], repeat: int = 0) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"floorline {definition} {sorted(axes.items())} {repeat}"))


def definition_of(builtin: Builtin) -> Definition:
    signature, dtypes = builtin.signature, builtin.dtypes
    # A scalar that decides the work, such as a window, is stated as an axis too.
    stated = {name: int(value) for name, value in builtin.scalars.items() if name in signature.optional_axes}
    constants = {**stated, **builtin.constants}
    given = {*constants, *(name for axes in builtin.workloads for name in axes)}
    axes = {**signature.axes, **{name: text for name, text in signature.optional_axes.items() if name in given}}
    tags = ["shapes:published" if builtin.published else RECONSTRUCTED]

    def axis(name: str) -> dict[str, Any]:
        kind = {"type": "const", "value": constants[name]} if name in constants else {"type": "var"}
        return {**kind, "description": axes[name]}

    def tensors(arguments: tuple[Argument, ...]) -> dict[str, Any]:
        return {
            each.name: {"shape": each.axes, "dtype": dtypes[each.name], "description": each.description}
            for each in arguments
            if each.name in dtypes
        }

    return Definition.model_validate(
        {
            "name": builtin.name,
            "op_type": signature.op_type,
            "description": builtin.description,
            "tags": tags,
            "axes": {name: axis(name) for name in axes},
            "constraints": signature.constraints,
            "inputs": tensors(signature.inputs),
            "outputs": tensors(signature.outputs),
            "reference": "",
        }
    )


def workloads_of(builtin: Builtin, definition: Definition) -> list[Workload]:
    inputs = {
        name: {"type": "scalar", "value": builtin.scalars[name]} if name in builtin.scalars else {"type": "random"}
        for name in definition.inputs
    }
    repeats, workloads = Counter[Any](), []
    for axes in builtin.workloads:
        identity = workload_id(builtin.name, axes, repeats[shape := tuple(axes.items())])
        repeats[shape] += 1
        workloads.append(Workload.model_validate({"uuid": identity, "axes": axes, "inputs": inputs}))
    return workloads


def builtin_set() -> TraceSet:
    return _set_of(registry.builtins())


def model_set() -> TraceSet:
    return _set_of(registry.models())


def miniature_of(name: str) -> Mapping[str, int] | None:
    """Return the runtime axes that stand for a shipped definition's workloads on a CPU, if it has such."""
    return next((each.miniature for each in (*registry.builtins(), *registry.models()) if each.name == name), None)


def _set_of(entries: Sequence[Builtin]) -> TraceSet:
    found = TraceSet()
    for builtin in entries:
        found.definitions[builtin.name] = definition = definition_of(builtin)
        found.workloads[builtin.name] = workloads_of(builtin, definition)
    return found


def choose_definitions(trace_set: TraceSet, containing: Sequence[str], named: Sequence[str] = ()) -> list[Definition]:
    """Keep the definitions whose name holds any of `containing`, and is among `named`. An empty list keeps all."""
    for name in named:
        if name not in trace_set.definitions:
            raise InputError(f"no definition is named {name!r}{did_you_mean(name, trace_set.definitions)}")
    names = sorted(name for name in trace_set.definitions if not named or name in named)
    for text in containing:
        if not any(text in name for name in names):
            raise InputError(f"no definition's name contains {text!r}; there are: {', '.join(names)}")
    return [trace_set.definitions[name] for name in names if any(text in name for text in containing or [""])]
