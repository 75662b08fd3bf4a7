"""Judging one call. Every contender runs on the same tensors, which are refilled in place. Runs in the worker."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch

from floorline.bench import inputs
from floorline.bench.entrants import Entrant
from floorline.bench.job import Job, Verdict
from floorline.kernels.case import torch_dtype
from floorline.kernels.runtime.slot import dtype_name
from floorline.measure.compare import compare, same_bits


def poison(returned: Any) -> None:
    """So that a later call cannot pass by leaving this memory as it is."""
    values = (
        returned.values()
        if isinstance(returned, dict)
        else returned
        if isinstance(returned, tuple | list)
        else [returned]
    )
    for value in values:
        if type(value) is torch.Tensor:
            with contextlib.suppress(RuntimeError):  # expanded views and packed types cannot be filled
                value.fill_(math.nan if value.is_floating_point() else 101)


class Judge:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._device, self._tolerances = job, device, inputs.tolerances(job)
        self.live: dict[str, Any] = {}

    def load(self, draw: inputs.Draw) -> None:
        """New contents at the same addresses."""
        self._draw = draw
        self.live = self.live or inputs.copied(draw.inputs)
        self.live = {name: self.live[name] if isinstance(v, torch.Tensor) else v for name, v in draw.inputs.items()}
        self._restore()

    def _restore(self) -> None:
        for name, value in self._draw.inputs.items():
            if isinstance(value, torch.Tensor):
                self.live[name].resize_as_(value).copy_(value)

    def _poison_free_memory(self) -> None:
        """An unwritten `torch.empty` must not come up holding someone else's right answer."""
        outputs = self._job.definition.outputs
        sizes = [t.numel() * torch_dtype(outputs[name].dtype).itemsize for name, t in self._draw.expected.items()]
        blocks = [torch.full((size,), 255, dtype=torch.uint8, device=self._device) for size in sizes * 2]
        del blocks

    def check(self, entrant: Entrant, call: Callable[[], Any], reset: Callable[[], object] | None) -> Verdict:
        returned = None
        try:
            if reset:
                reset()
            self._poison_free_memory()
            returned = call()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            return self._verdict(entrant, returned)
        finally:
            poison(returned)
            self._restore()

    def _form_fault(self, name: str, value: Any, unrounded: bool) -> Verdict | None:
        declared, shape = self._job.definition.outputs[name], self._draw.expected[name].shape
        if type(value) is not torch.Tensor:  # a subclass could do its work inside the comparison
            return Verdict("INCORRECT_SHAPE", f"{name} must be a plain torch.Tensor, got {type(value).__name__}")
        if value.shape != shape:
            return Verdict("INCORRECT_SHAPE", f"{name} has shape {list(value.shape)}, not {list(shape)}")
        if value.dtype != torch_dtype(declared.dtype) and not unrounded:
            return Verdict("INCORRECT_DTYPE", f"{name} is {dtype_name(value.dtype)}, not {declared.dtype}")
        if value.device != self._device:
            return Verdict("RUNTIME_ERROR", f"{name} is on {value.device}, not {self._device}")
        return None

    def _verdict(self, entrant: Entrant, returned: Any) -> Verdict:
        declared = self._job.definition.outputs
        outputs = inputs.named_outputs(returned, entrant.output_names)
        if outputs is None:
            return Verdict("INCORRECT_SHAPE", f"it must return {len(declared)} output(s): {', '.join(declared)}")
        comparisons = {}
        for name, value in outputs.items():
            if declared[name].shape is None and isinstance(value, int | float):
                value = torch.tensor(value, dtype=torch_dtype(declared[name].dtype), device=self._device)
            if fault := self._form_fault(name, value, entrant.unrounded):
                return fault
            comparisons[name] = compare(value, self._draw.expected[name], self._tolerances[name])
        faults = [f"{name}: {each.fault}" for name, each in comparisons.items() if each.fault]
        faults += [
            f"it changed its input {name}"
            for name, value in self._draw.inputs.items()
            if isinstance(value, torch.Tensor) and not same_bits(self.live[name], value)
        ]
        errors = [(each.max_absolute, each.max_relative) for each in comparisons.values()]
        return Verdict(
            "INCORRECT_NUMERICAL" if faults else "PASSED", "; ".join(faults), *map(max, zip(*errors, strict=True))
        )
