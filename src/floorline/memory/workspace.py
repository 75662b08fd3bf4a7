"""`gqa_workspace`: its keywords, its result, and which estimate of `ort_gqa` each kind asks for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError

from floorline.errors import InputError, did_you_mean
from floorline.hardware.datasheet import require_gpu
from floorline.memory.ort_gqa import node, scratch
from floorline.memory.ort_gqa.arithmetic import ALIGNMENT, INT32_MAX, NoEstimate, checked, pack
from floorline.memory.ort_gqa.dispatch import default_routes
from floorline.memory.ort_gqa.problem import CallShape, Problem, Route, Target


@dataclass(frozen=True, kw_only=True)
class Workspace:
    """An estimate, or why there is none. What the kind of estimate does not produce is None."""

    status: Literal["ok", "invalid", "overflow", "unavailable"] = "ok"
    reason: str | None = None
    total_bytes: int | None = None
    route: str | None = None  # the route sized, or the one that sets a bound
    routes: list[str] | None = None  # those that a bound covers

    effective_capacity: int | None = None
    separate_past_bytes: int | None = None
    staged_key_bytes: int | None = None
    compaction_bytes: int | None = None
    length_vector_bytes: int | None = None
    qkv_bytes: int | None = None
    preparation_bytes: int | None = None

    backend_bytes: int | None = None
    splits: int | None = None
    split_output_bytes: int | None = None
    xqa_scratch_bytes: int | None = None

    persistent_prepack_bytes: int | None = None
    requirements: list[dict[str, int]] = field(default_factory=list)  # the level 2 declaration
    cost_bytes: int | None = None
    accepted: bool | None = None


class _Device(BaseModel):
    sm: tuple[NonNegativeInt, NonNegativeInt]
    multiprocessors: int = Field(ge=1, le=INT32_MAX)


class _Call(BaseModel):
    route: Route


class _Maxima(BaseModel):
    routes: list[Route]


class _Node(BaseModel):
    attributes: dict[str, Any]
    dtype: str = "float16"
    cache_dtype: str | None = None
    shapes: dict[str, tuple[int, ...] | None]
    enabled: list[Route] | None = None
    constant_head_sink: bool = False
    level: Literal[1, 2] = 1


class _Budget(_Node):
    level: Literal[1] = 1
    base_bytes: NonNegativeInt
    limit_kib: NonNegativeInt
    consumed_bytes: NonNegativeInt = 0


_KINDS: dict[str, type[_Call | _Maxima | _Node]] = dict.fromkeys(("route", "preparation", "backend"), _Call)
_KINDS |= {"bound": _Maxima, "node": _Node, "budget": _Budget}
_SHAPE_DEFAULTS = {each.name: each.default for each in fields(CallShape)} | {"T": None}
_PROBLEM = TypeAdapter(Problem)
_Parsed = TypeVar("_Parsed")


def _parse(validate: Callable[[Any], _Parsed], values: object, prefix: str = "") -> _Parsed:
    try:
        return validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise NoEstimate("invalid", f"{prefix}{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _problem(config: Mapping[str, Any]) -> Problem:
    shape = dict(config)
    shape |= {name: shape[name].upper() for name in ("k_quant", "v_quant") if isinstance(shape.get(name), str)}
    if shape.get("T") is None:
        shape["T"] = shape.get("C")
    return _parse(_PROBLEM.validate_python, shape)


def _one_call(kind: str, p: Problem, route: Route, target: Target | None) -> Workspace:
    parts = {} if kind == "backend" else vars(scratch.preparation(p, route))
    if kind != "preparation":
        parts = parts | vars(scratch.backend(p, route, target))
    total = pack(parts.get("preparation_bytes", 0), parts.get("backend_bytes", 0))
    return Workspace(total_bytes=total, route=route, **parts)


def _one_node(given: _Node, target: Target) -> Workspace:
    if unknown := next((name for name in given.shapes if name not in node.INPUTS), None):
        raise NoEstimate("invalid", f"shapes: {unknown!r} is not an input{did_you_mean(unknown, node.INPUTS)}")
    described = node.Node(
        given.attributes, given.dtype, given.cache_dtype or given.dtype, given.shapes, given.constant_head_sink
    )
    enabled = default_routes(target) if given.enabled is None else given.enabled
    estimate = None
    try:
        estimate = node.estimate(described, target, enabled, given.level)
    except NoEstimate as failure:
        result = Workspace(status=failure.status, reason=failure.reason)
    else:
        declared = {"bytes": estimate.total_bytes, "slot": 0, "alignment": ALIGNMENT}
        result = Workspace(**vars(estimate), requirements=[declared] if given.level == 2 else [])
    if isinstance(given, _Budget):
        cost = checked(node.partition_cost(given.base_bytes, estimate))
        accepted = node.count_admitted([given.consumed_bytes + cost], given.limit_kib) == 1
        return replace(result, cost_bytes=cost, accepted=accepted)
    return result


def gqa_workspace(kind: str, *, device: str | Mapping[str, Any] | None = None, **config: Any) -> Workspace:
    """Estimate the scratch memory of one ONNX Runtime GroupQueryAttention node on CUDA.

    `kind` is "route" (one call on one route), "preparation" or "backend" (its two halves), "bound" (any call up
    to the given dimensions), "node" (ONNX Runtime's own estimate, from attributes and shapes) or "budget" (that
    node against a partitioning limit). `device` is a GPU's name or `{"sm": (8, 0), "multiprocessors": 108}`.
    docs/tools/onnx.md lists the keywords.

    An estimate that fails is returned with its `status` and `reason`, and `total_bytes` is None. Only an unknown
    kind, keyword or GPU name raises, with a ValueError.
    """
    if kind not in _KINDS:
        raise InputError(f"unknown kind {kind!r}; choose one of {', '.join(_KINDS)}")
    schema = _KINDS[kind]
    keywords = [*schema.model_fields, *(() if issubclass(schema, _Node) else _SHAPE_DEFAULTS)]
    for name, value in config.items():
        # A shape keyword left at its default says nothing, so one dictionary of defaults can be passed to every kind.
        if name not in keywords and (name, value) not in _SHAPE_DEFAULTS.items():
            raise InputError(f"kind {kind!r} has no keyword {name!r}{did_you_mean(name, keywords)}")
    try:
        target = None
        if device is not None:
            gpu = require_gpu(device) if isinstance(device, str) else _parse(_Device.model_validate, device, "device.")
            target = Target(gpu.sm, gpu.multiprocessors)
        given = _parse(schema.model_validate, config)
        if isinstance(given, _Call):
            return _one_call(kind, _problem(config), given.route, target)
        if target is None:
            raise NoEstimate("invalid", f"kind {kind!r} depends on the GPU: give `device`")
        if isinstance(given, _Node):
            return _one_node(given, target)
        assert isinstance(given, _Maxima)
        total, route = scratch.bound(_problem(config), given.routes, target)
        return Workspace(total_bytes=total, route=route, routes=list(given.routes))
    except NoEstimate as failure:
        return Workspace(status=failure.status, reason=failure.reason)
