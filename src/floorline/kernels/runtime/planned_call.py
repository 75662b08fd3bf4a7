"""Checking and planning one call of an op."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from floorline.hardware.device import Device
from floorline.kernels import planning
from floorline.kernels.runtime.contract import OpContract, Tensors
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.overrides import Overrides, override
from floorline.kernels.runtime.plan_choice import choose_plan, device_info
from floorline.kernels.runtime.tensor_meta import TensorMeta, contiguous_strides


@dataclass(slots=True)
class PlannedCall:
    op: OpContract[Any]
    tensors: Tensors
    args: Any  # the op's `Arguments`, of `TensorMeta`s
    given: list[TensorMeta]  # the tensors that the caller passed
    missing: list[TensorMeta]  # the outputs and workspace to allocate
    problem: Any
    device: Device
    plan: Any  # None for the reference
    cacheable: bool  # the same layout will always get this plan
    overlap: bool = True

    @property
    def implementation(self) -> str:
        return "reference" if self.plan is None else self.plan.implementation

    @property
    def workspace_bytes(self) -> int:
        return 0 if self.plan is None else planning.workspace_bytes(self.op.planner, self.problem, self.plan)

    @property
    def overwritten(self) -> list[TensorMeta]:
        """The outputs and workspace that the caller passed, which are the last of `given`."""
        return [meta for meta in self.given if meta.position >= len(self.op.inputs)]

    def launches(self) -> list[Launch]:
        if self.plan is None:
            return []
        launches = [each for each in self.op.launches(self.problem, self.plan, self.args) if all(each.grid)]
        if launches and not self.overlap:
            launches[0] = replace(launches[0], options={**launches[0].options, "launch_pdl": False})
        return launches


def _describe(op: OpContract[Any], tensors: Tensors) -> list[TensorMeta | None]:
    """Return each tensor's layout, having checked that all are dense and on one device."""
    metas: list[TensorMeta | None] = [None] * len(tensors)
    device, labels, required = getattr(tensors[0], "device", None), op.labels, op.required
    for position, x in enumerate(tensors):
        if x is None and position not in required:
            continue
        label = labels[position]
        if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
            got = x.layout if isinstance(x, torch.Tensor) else type(x).__name__
            raise TypeError(f"{label}: must be a dense torch.Tensor, got {got}")
        if x.device != device:
            raise ValueError(f"{label}: is on {x.device}, but {labels[0]} is on {device}")
        metas[position] = TensorMeta(label, position, tuple(x.shape), x.stride(), x.dtype, x.data_ptr() & 15)
    return metas


def plan_call(
    op: OpContract[Any],
    tensors: Tensors,
    options: tuple[Any, ...],
    overrides: Overrides,
    metas: list[TensorMeta | None] | None = None,
) -> PlannedCall:
    """Check the inputs, then the outputs, choose a plan, and check the workspace against it. Nothing is allocated."""
    metas, missing = metas or _describe(op, tensors), []
    args = op.bind_metas(metas, options)
    op.check(args)

    for position, spec in enumerate(op.output_specs(args), len(op.inputs)):
        output = metas[position]
        if spec:
            shape, dtype = tuple(spec[0]), spec[1]
            if output:
                output.require(shape, [dtype])
                output.require_no_overlap()
            else:
                missing.append(TensorMeta(op.labels[position], position, shape, contiguous_strides(shape), dtype, 0))
                setattr(args, op.names[position], missing[-1])
        elif output:
            raise ValueError(f"{output.name}: this call has no such output")

    problem, tensors_on = op.problem(args), tensors[0].device
    device = overrides.device or device_info(tensors_on)
    plan, cacheable = choose_plan(op, args, problem, device, overrides, tensors_on)
    given = [*filter(None, metas)]
    call = PlannedCall(op, tensors, args, given, missing, problem, device, plan, cacheable, overrides.overlap)
    needed = call.workspace_bytes
    if workspace := metas[-1]:
        workspace.require(["bytes"], [torch.uint8])
        if workspace.shape[0] < needed:
            raise ValueError(f"workspace: this call needs {needed} bytes, got {workspace.shape[0]}")
        if workspace.misalignment:
            raise ValueError("workspace: its address must be divisible by 16")
    else:  # described even if this plan needs none, so that other plans for the layout can be compiled
        workspace = args.workspace = TensorMeta("workspace", len(tensors) - 1, (needed,), (1,), torch.uint8, 0)
        if needed:
            missing.append(workspace)
    return call


def record_calls(function: Callable[[], object], **overrides: Any) -> list[PlannedCall]:
    """Run `function` under these overrides, and return the op calls that it made."""
    calls: list[PlannedCall] = []
    with override(observer=calls.append, **overrides):
        function()
    return calls
