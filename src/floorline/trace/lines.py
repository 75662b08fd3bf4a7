"""Checking and keeping workload lines without building their models, for sets of 100,000."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict  # pydantic refuses the standard one before Python 3.12

from floorline.trace.models import MAX_AXIS, Name, Source, Workload

_STRICT = with_config(ConfigDict(strict=True, extra="allow"))
_INPUT = with_config(ConfigDict(strict=True, extra="ignore"))  # quicker; an unknown field then costs a careful reading


@_INPUT
class _Random(TypedDict):
    type: Literal["random"]


@_INPUT
class _Scalar(TypedDict):
    type: Literal["scalar"]
    value: bool | int | float


@_INPUT
class _Snapshot(TypedDict):
    type: Literal["safetensors"]
    path: Name
    tensor_key: Name


@_STRICT
class _Workload(TypedDict):
    uuid: Name
    axes: dict[Name, Annotated[int, Field(ge=0, le=MAX_AXIS)]]
    inputs: NotRequired[dict[Name, Annotated[_Random | _Scalar | _Snapshot, Field(discriminator="type")]]]


@_STRICT
class _Line(TypedDict):
    definition: Name
    workload: _Workload
    solution: NotRequired[None]
    evaluation: NotRequired[None]


_parse = TypeAdapter(_Line).validator.validate_json


class _LazyInputs(Mapping[str, Source]):
    """A checked line's inputs, parsed again when asked for: as objects they take four times the memory."""

    __slots__ = ("_content",)

    def __init__(self, line: str) -> None:
        self._content: str | Mapping[str, Source] = line

    def _parsed(self) -> Mapping[str, Source]:
        if isinstance(self._content, str):
            self._content = Workload.model_validate(json.loads(self._content)["workload"]).inputs
        return self._content

    def __getitem__(self, name: str) -> Source:
        return self._parsed()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parsed())

    def __len__(self) -> int:
        return len(self._parsed())


def workload_in(line: str) -> Workload:
    """Of a line that has been checked."""
    fields = json.loads(line)["workload"]
    workload = Workload.model_validate(fields | {"inputs": {}} if fields.get("inputs") else fields)
    if fields.get("inputs"):
        vars(workload)["inputs"] = _LazyInputs(line)
    return workload


class StoredWorkloads(Sequence[Workload]):
    """Checked lines, made into workloads when one is first asked for. Counting shapes needs only `axes`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.axes: list[dict[str, int]] = []

    @functools.cached_property
    def _workloads(self) -> list[Workload]:
        made = []
        for line, axes in zip(self.lines, self.axes, strict=True):
            made.append(workload_in(line))
            made[-1].axes = axes  # the same values, held once
        return made

    def __getitem__(self, index: Any) -> Any:
        return self._workloads[index]

    def __len__(self) -> int:
        return len(self.lines)


def ordinary(line: str) -> dict[str, Any] | None:
    """The line as plain dicts. None leaves it to the `Trace` model, which takes all that this does and names faults."""
    try:
        whole = _parse(line)
    except ValueError:
        return None
    fields = whole["workload"]
    inputs = fields.get("inputs", {})
    keys = len(whole) + len(fields) + len(fields["axes"]) + len(inputs) + sum(map(len, inputs.values()))
    # This parser keeps the last of two equal keys. With a colon for each key and no list, none was lost or nested.
    return whole if keys == line.count(":") and "[" not in line else None
