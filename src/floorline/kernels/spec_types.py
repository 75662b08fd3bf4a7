"""What a family's `spec.py` is made of: signatures, their cost and tolerance, and the built-in definitions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from floorline.errors import InputError
from floorline.hardware.floor import Work

# Bytes per element, by the dtype names of the Trace format. An axis along packed FP4 data counts bytes.
ITEM_BYTES = {
    **dict.fromkeys(("float64", "int64"), 8),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("float16", "bfloat16", "int16"), 2),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1", "int8", "uint8", "bool"), 1),
}
HALF_DTYPES = ("bfloat16", "float16")
FLOAT_DTYPES = (*HALF_DTYPES, "float32")
INDEX_DTYPES = ("int32", "int64")

Axes = Mapping[str, int]


def countable(axis: str, size: int, most: int) -> int:
    """Return `size`, or refuse it above `most`: work or inputs along this axis are made one entry at a time."""
    if size > most:
        raise InputError(f"{axis}: this definition's work is counted one by one, for at most {most}, not {size}")
    return size


def table(names: str, *rows: Sequence[int]) -> list[dict[str, int]]:
    """Make a workload of each row of sizes. `names` are the columns' axes, separated by spaces."""
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


class Shapes(dict[str, tuple[int, ...]]):
    """Each tensor's shape by name, and the axes that they come from, those that no tensor has included."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], axes: Axes) -> None:
        super().__init__(shapes)
        self.axes = axes


@dataclass(frozen=True)
class Tolerance:
    """Every element must have |error| <= element * (|ref| + rms(ref)), and every row (the last axis) a relative L2
    error of at most `row`. Both scale with the reference, so zeros never pass for small outputs."""

    element: float
    row: float
    by_row: bool = False  # rms(ref) is that of the element's own row
    share: float = 1.0  # of the elements, that must be within their bound


@dataclass(frozen=True)
class Argument:
    name: str
    axes: tuple[str, ...] | None  # None for a Python scalar
    dtypes: tuple[str, ...]  # those that the kernel takes; the built-in definitions use the first
    description: str
    aliases: tuple[str, ...] = ()
    optional: bool = False  # a definition may leave it out
    like: str | None = None  # the argument whose dtype it must share
    structured: bool = False  # floats for which standard normal values make no sense


@dataclass(frozen=True)
class Signature:
    """One way of calling an op, as a Trace definition sees it."""

    family: str
    name: str
    op_type: str
    axes: Mapping[str, str]  # name -> description
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    flops: Callable[[Axes], int]
    problems: Callable[[Axes], Sequence[Any]]  # the planner's problems that these axes can pose, whatever the layout
    tolerances: Mapping[str, Tolerance]
    operand: str = "fp32"
    constraints: tuple[str, ...] = ()
    touched: Callable[[Axes], Axes] = lambda axes: {}  # for axes that a call reads only part of, how much
    cost: Callable[[Axes], Work] | None = None  # where the bytes that a call moves are not its tensors' sizes
    sampled: bool = False  # whether its case has a `sample`, by which large shapes are checked
    label: str = ""  # finds its row of the README's table, where `name` does not; starts with the public op's name
    # Axes that size no tensor and that a definition may leave out, such as how uneven its lengths are
    optional_axes: Mapping[str, str] = field(default_factory=dict)

    def shapes(self, axes: Axes) -> Shapes:
        tensors = (*self.inputs, *self.outputs)
        return Shapes({t.name: tuple(axes[axis] for axis in t.axes) for t in tensors if t.axes is not None}, axes)

    def work(self, axes: Axes, dtypes: Mapping[str, str]) -> Work:
        """Count a call's bytes and FLOPs. What it touches of each tensor named in `dtypes` is moved once."""
        if self.cost:
            return self.cost(axes)
        shapes = self.shapes({**axes, **self.touched(axes)})
        size = {n: math.prod(shape) * ITEM_BYTES[dtypes[n]] for n, shape in shapes.items() if n in dtypes}
        read, written = (sum(size.get(t.name, 0) for t in side) for side in (self.inputs, self.outputs))
        return Work(read, written, self.flops(axes), self.operand)


@dataclass(frozen=True)
class Builtin:
    """A definition of the built-in set or the model set, with its workloads."""

    name: str
    description: str
    signature: Signature
    constants: Axes
    workloads: Sequence[Axes]  # runtime axes; a shape that was captured several times is repeated
    published: bool  # whether the shapes are the published ones, or reconstructed from serving code
    scalars: Mapping[str, float] = field(default_factory=dict)
    dtype: str | None = None  # in place of the signature's first choice, for every tensor that takes it
    miniature: Axes | None = None  # runtime axes for quick checks, where every workload is too large for a CPU

    @property
    def dtypes(self) -> dict[str, str]:
        """The dtype of each argument that the definition has."""
        return {
            t.name: self.dtype if self.dtype in t.dtypes else t.dtypes[0]
            for t in (*self.signature.inputs, *self.signature.outputs)
            if t.axes is not None or t.name in self.scalars
        }
