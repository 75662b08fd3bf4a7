"""Choosing a call's implementation and plan, and falling back where the preferred one cannot run."""

import functools
import warnings
from typing import Any

import torch

from floorline.hardware.device import INTERPRETER, Device
from floorline.kernels import planning
from floorline.kernels.runtime import compat, selftest
from floorline.kernels.runtime.contract import OpContract
from floorline.kernels.runtime.overrides import Overrides


class Unavailable(RuntimeError):
    """A pinned implementation cannot run this call."""

    def __init__(self, op: str, implementation: str, why: str) -> None:
        super().__init__(f"{op} cannot use the {implementation} implementation: {why}")
        self.why = why


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


@functools.cache
def device_info(device: torch.device) -> Device:
    """Return what planners need to know of a torch device."""
    if device.type != "cuda" or torch.version.hip:
        return INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)
    shared = gpu.shared_memory_per_block_optin
    return Device(gpu.name, (gpu.major, gpu.minor), gpu.multi_processor_count, gpu.L2_cache_size, shared)


def unavailable_reason(implementation: str, device: Device) -> str | None:
    """Return why no op can run `implementation` on `device`, or None."""
    if implementation == "reference":
        return None
    if not compat.HAVE_TRITON:
        return "Triton is not installed"
    if implementation == "hopper":
        if device.sm != (9, 0):
            return f"it needs an SM90 GPU, not {device.name}"
        return "Triton's interpreter cannot run it" if compat.interpreting() else None
    if device.sm >= (8, 0) or compat.interpreting():
        return None
    return f"it needs an SM80 or newer GPU, not {device.name}, or TRITON_INTERPRET=1 at start-up"


def _portable_plan(op: OpContract[Any], problem: Any, device: Device) -> Any:
    return getattr(op.planner, "portable", op.planner.default)(problem, device)


def _preferred_plan(op: OpContract[Any], problem: Any, device: Device, pinned: str | None) -> Any:
    plan = planning.choose(op.planner, problem, device)
    if pinned in (None, plan.implementation):
        return plan
    if pinned == "triton":
        return _portable_plan(op, problem, device)
    for candidate in op.planner.candidates(problem, device):
        if candidate.implementation == pinned:
            return candidate
    raise Unavailable(op.name, str(pinned), f"there is none for {planning.describe(problem)}")


def current_gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def choose_plan(
    op: OpContract[Any],
    args: Any,
    problem: Any,
    device: Device,
    overrides: Overrides,
    tensors_on: torch.device | None = None,
) -> tuple[Any, bool]:
    """Return the plan (None stands for the reference), and whether the same call will always get it.

    A self-test runs on the tensors' device. A warm-up, which names the device to plan for, is for the current GPU.
    """
    pinned = overrides.implementation
    if overrides.plan is not None:
        return overrides.plan, True
    if pinned == "reference" or (pinned is None and not device.is_gpu):
        return None, True
    if reason := unavailable_reason(pinned or "triton", device):
        if pinned:
            raise Unavailable(op.name, pinned, reason)
        warn_once(f"{op.name} falls back to its slow reference implementation: {reason}")
        return None, True
    if not overrides.device and compat.interpreting():  # it runs on the CPU, with no PTX, even for a GPU's tensors
        return _preferred_plan(op, problem, INTERPRETER, pinned), True
    plan = _preferred_plan(op, problem, device, pinned)
    if plan.implementation != "hopper":
        return plan, True
    reason, final = unavailable_reason("hopper", device), True
    if not reason:
        gpu = tensors_on if tensors_on and not overrides.device else current_gpu()
        reason, final = selftest.outcome(op, args, problem, plan, device, gpu)
    if not reason:
        return plan, True
    if pinned:
        raise Unavailable(op.name, pinned, reason)
    warn_once(f"{op.name} uses its triton implementation in place of the hopper one: {reason}")
    return _portable_plan(op, problem, device), final
