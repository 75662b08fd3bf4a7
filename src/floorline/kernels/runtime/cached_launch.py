"""A planned call, made ready to repeat on any tensors with the same layout. It holds no tensor."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from floorline.kernels.runtime import call_code, compat, gradients, interpreter, overlap
from floorline.kernels.runtime.contract import Tensors
from floorline.kernels.runtime.launch import Launch, Slots
from floorline.kernels.runtime.modes import default_arithmetic
from floorline.kernels.runtime.planned_call import PlannedCall

# Runs the call and fills in the outputs, or returns False, having done nothing, if the tensors have another layout.
CachedLaunch = Callable[[Tensors], bool]
# The launches of a call that was planned with symbols, each beside the same one in numbers.
Twins = Sequence[tuple[Launch, Launch]]


class _Thread(threading.local):
    has_context = False


_THREAD = _Thread()


def _on_device(index: int, function: Callable[..., Any], *arguments: Any) -> Any:
    with torch.cuda.device(index):
        torch.cuda.set_device(index)  # a new thread has no CUDA context, and no TMA descriptor can be made without one
        _THREAD.has_context = True
        return function(*arguments)


binder = call_code.binders(
    CopyNode=compat.CopyNode,
    current_device=compat.current_device,
    current_stream=compat.current_stream,
    empty=compat.empty_on_current_gpu,
    grad_enabled=torch.is_grad_enabled,
    increment_versions=compat.increment_versions,
    is_recorded=gradients.is_recorded,
    on_device=_on_device,
    rebased=compat.rebased,
    record=gradients.record,
    thread=_THREAD,
)


def _direct_launches(call: PlannedCall, index: int, twins: Twins) -> tuple[tuple[Slots, ...], list[Any]]:
    """Compile and load for GPU `index`. Return each launch's slots, and the values that `call_code` names."""
    if compat.current_device() != index:
        return _on_device(index, _direct_launches, call, index, twins)
    all_slots, values = [], list[Any]((index, compat.tensor_map_encoder()))
    for meta in call.missing:
        values.append((meta.shape, meta.strides, meta.dtype))
    for launch, like in twins or [(each, each) for each in call.launches()]:
        run, arguments, slots = launch.direct(like)
        values += run, arguments
        all_slots.append(slots)
    return tuple(all_slots), values


def _fallback_launch(
    call: PlannedCall, options: tuple[Any, ...], device: torch.device, dry: bool
) -> Callable[[Tensors], None]:
    """Run the reference, or the kernels in Triton's interpreter, or with `dry` only allocate."""
    op, missing = call.op, call.missing
    launches, is_reference = [] if dry else call.launches(), call.plan is None and not dry

    def run(tensors: Tensors) -> None:
        for meta in missing:
            tensors[meta.position] = torch.empty(meta.shape, dtype=meta.dtype, device=device)
        if is_reference:
            with default_arithmetic(device):
                op.reference(op.bind(tensors, options))
        for launch in launches:
            with default_arithmetic(device), interpreter.mended():
                launch.through_triton(tensors)()

    return run


class LaunchParts(NamedTuple):
    """What a `CachedLaunch` is made of."""

    form: call_code.Form
    tensors: Tensors  # the distinct ones, of these shapes and strides
    shapes: list[list[int]]
    strides: list[list[int]]
    spans: list[int]  # by position, if a given tensor is written
    check_overlap: Callable[..., None] | None
    values: list[Any]

    def bind(self) -> CachedLaunch:
        same_layout = compat.layout_guard(self.tensors, self.shapes, self.strides)
        return binder(self.form)(same_layout, self.spans, self.check_overlap, *self.values)


def launch_parts(call: PlannedCall, options: tuple[Any, ...], *, dry: bool, twins: Twins = ()) -> LaunchParts:
    tensors, given = call.tensors, call.given
    device, dry = tensors[0].device, dry or tensors[0].is_meta
    if dry or call.plan is None or compat.interpreting():
        launches, values = None, [_fallback_launch(call, options, device, dry)]
    else:
        launches, values = _direct_launches(call, device.index, twins)

    same_as: list[int | None] = [None] * len(tensors)
    firsts: dict[int, int] = {}
    distinct, shapes, strides, misalignments, needs_gradient = [], [], [], [], False
    for meta in given:
        tensor = tensors[position := meta.position]
        same_as[position] = first = firsts.setdefault(id(tensor), position)
        misalignments.append(meta.misalignment)
        if first == position:
            distinct.append(tensor)
            shapes.append([*meta.shape])
            strides.append([*meta.strides])
            needs_gradient |= tensor.requires_grad

    first_written, spans, check_overlap = len(tensors) if dry else len(call.op.inputs), [], None
    if given[-1].position >= first_written:
        spans = [0] * len(tensors)
        for meta in given:
            spans[meta.position] = overlap.span(meta)
        check_overlap = overlap.overlap_check(call, [spans[meta.position] for meta in given])
        if len(distinct) < len(given):  # the code takes it that a tensor may be given twice in this way
            check_overlap(*[firsts[id(tensors[meta.position])] << 64 for meta in given])  # the others far apart
    # The guard covers `requires_grad`, so a call that has no such tensor never asks about autograd.
    recording = gradients.recording(call) if needs_gradient and not dry else None
    allocated = tuple([meta.position for meta in call.missing])
    form = call_code.Form(call.op.name, (*same_as,), (*misalignments,), first_written, allocated, launches, recording)
    return LaunchParts(form, distinct, shapes, strides, spans, check_overlap, values)
