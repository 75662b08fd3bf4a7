"""What a family gives the runtime to make an op."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from floorline.kernels.planning import Planner
from floorline.kernels.runtime.arguments import Arguments
from floorline.kernels.runtime.launch import Launch

A = TypeVar("A", bound=Arguments[Any])

OutputSpec = tuple[Sequence[int], torch.dtype] | None  # shape and dtype, or None where this call has no such output
Tensors = list[Any]  # inputs, then outputs, then the workspace; None where absent or still to be allocated


class Touched(NamedTuple):
    """How many of a tensor's elements a call touches at most. Which ones depends on values, which are not looked at."""

    elements: int
    chosen_by: Any  # the index tensors


def touched_entries(args: Any, names: Sequence[str], used: int, axes: int, *chosen_by: Any) -> dict[str, Touched]:
    """Describe `used` entries of each named cache that is present. The first one's leading `axes` count its entries."""
    held = max(math.prod(getattr(args, names[0]).shape[:axes]), 1)
    caches = {name: cache for name in names if (cache := getattr(args, name)) is not None}
    return {
        name: Touched(math.prod(cache.shape) * min(used, held) // held, chosen_by) for name, cache in caches.items()
    }


@functools.cache
def _kernels(planner: str, implementation: str) -> Any:
    family = planner.removesuffix(".plan")
    return importlib.import_module(f"{family}.{'hopper' if implementation == 'hopper' else 'portable'}")


def _launches_of_plan(problem: Any, plan: Any, args: Any) -> Sequence[Launch]:
    """Call `launches` of the `hopper` or `portable` module beside the planner. Triton is not imported until then."""
    return _kernels(type(plan).__module__, plan.implementation).launches(problem, plan, args)


@dataclass(eq=False)
class OpContract(Generic[A]):
    """A family's parts, in the order in which a first call uses them."""

    name: str
    arguments: type[A]  # the first input is never optional
    outputs: tuple[str, ...]  # which of its tensors are written
    check: Callable[[A], None]  # raises on bad inputs or options
    output_specs: Callable[[A], Sequence[OutputSpec]]  # also gets traced tensors, so it may read shapes and dtypes only
    problem: Callable[[A], Any]  # gives the planner's Problem
    planner: Planner
    reference: Callable[[Any], object]  # gets real tensors, and fills the outputs
    launches: Callable[[Any, Any, A], Sequence[Launch]] = _launches_of_plan  # of a Problem and its Plan
    in_place: Callable[[A], Mapping[str, str]] = (
        lambda args: {}
    )  # output -> the one input whose memory it may take over
    max_length: Callable[[Any], float] = lambda problem: math.inf  # the greatest `length` that `check` lets pass
    selftest: Callable[..., Callable[[], Any]] | None = None  # builds, on a device, the call that checks a kernel
    # Further arguments of `selftest`: what of a call its kernel is compiled for, so that it is compiled once.
    selftest_form: Callable[[A], tuple[Any, ...]] = lambda args: ()
    # For `floorline fusion`, which passes traced tensors. Other arithmetic is taken to hide behind memory traffic.
    matmul_flops: Callable[[A], int] | None = None
    touched: Callable[[A], Mapping[str, Touched]] = lambda args: {}  # the tensors that a call touches only in part

    def __post_init__(self) -> None:
        types = {name: kind for name, kind in self.arguments.schema_types().items() if name not in self.outputs}
        self.inputs = {name: kind for name, kind in types.items() if kind.startswith("Tensor")}
        self.options = {name: kind for name, kind in types.items() if name not in self.inputs}
        self.names = (*self.inputs, *self.outputs, "workspace")  # of the `Tensors`
        self._fields = (*self.names, *self.options)
        self.required = {position for position, kind in enumerate(self.inputs.values()) if kind == "Tensor"}
        outs = [f"out[{i}]" for i in range(len(self.outputs))] if len(self.outputs) > 1 else ["out"]
        self.labels = (*self.inputs, *outs, "workspace")  # what errors call them

    def bind(self, tensors: Sequence[Any], options: Sequence[Any]) -> A:
        """Give names to a call's tensors, or their `TensorMeta`s, and its options."""
        return self.arguments(self._fields, (*tensors, *options))

    def bind_metas(self, metas: Sequence[Any], options: Sequence[Any]) -> A:
        """Do what `bind` does, in a third of its time but in a way that torch 2.11's Dynamo cannot follow."""
        args = object.__new__(self.arguments)
        args.__dict__ = dict(zip(self._fields, (*metas, *options), strict=True))
        return args
