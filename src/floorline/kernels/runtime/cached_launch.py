"""A planned call, made ready to repeat on any tensors with the same layout. It holds no tensor."""

import contextlib
import math
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch

from floorline.kernels.runtime import compat, gradients, interpreter
from floorline.kernels.runtime.contract import Tensors
from floorline.kernels.runtime.modes import default_arithmetic
from floorline.kernels.runtime.overlap import overlap_check
from floorline.kernels.runtime.planned_call import PlannedCall

# Runs the call and fills in the outputs, or returns False, having done nothing, if the tensors have another layout.
CachedLaunch = Callable[[Tensors], bool]
_Run = Callable[[Tensors, list[int]], None]  # the tensors, and the addresses of those that were given


class _Thread(threading.local):
    has_context = False


_THREAD = _Thread()
_HERE = contextlib.nullcontext()


def _direct_launch(call: PlannedCall, index: int) -> _Run:
    """Compile and load for GPU `index`, so that a run only allocates and calls the driver."""
    order = [meta.position for meta in (*call.given, *call.missing)]
    with torch.cuda.device(index) if compat.current_device() != index else _HERE:
        launches = [launch.direct(order) for launch in call.launches()]
    allocations = [(meta.position, meta.shape, meta.strides, meta.dtype) for meta in call.missing]
    empty, current_device, current_stream = compat.empty_on_current_gpu, compat.current_device, compat.current_stream

    def run(tensors: Tensors, addresses: list[int]) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return run(tensors, addresses)
        if not _THREAD.has_context:  # a new thread has no CUDA context, and no TMA descriptor can be made without one
            torch.cuda.set_device(index)
            _THREAD.has_context = True
        for position, shape, strides, dtype in allocations:
            tensors[position] = tensor = empty(shape, strides, dtype)
            addresses.append(tensor.data_ptr())
        stream = current_stream(index)
        for launch in launches:
            launch(stream, tensors, addresses)

    return run


def _fallback_launch(call: PlannedCall, options: tuple[Any, ...], device: torch.device, dry: bool) -> _Run:
    """Run the reference, or the kernels in Triton's interpreter, or with `dry` only allocate."""
    op, missing = call.op, call.missing
    launches, is_reference = [] if dry else call.launches(), call.plan is None and not dry

    def run(tensors: Tensors, addresses: list[int]) -> None:
        for meta in missing:
            tensors[meta.position] = torch.empty(meta.shape, dtype=meta.dtype, device=device)
        if is_reference:
            with default_arithmetic(device):
                op.reference(op.bind(tensors, options))
        for launch in launches:
            with default_arithmetic(device), interpreter.mended():
                launch.through_triton(tensors)()

    return run


def cache_launch(call: PlannedCall, options: tuple[Any, ...], *, dry: bool) -> CachedLaunch:
    device = call.tensors[0].device
    dry = dry or device.type == "meta"
    if dry or call.plan is None or compat.interpreting():
        run = _fallback_launch(call, options, device, dry)
    else:
        run = _direct_launch(call, device.index)
    positions = [meta.position for meta in call.given]
    pick_given = operator.itemgetter(*positions) if len(positions) > 1 else operator.itemgetter(slice(1))
    same_layout = compat.layout_guard(pick_given(call.tensors))
    written = len(call.overwritten)
    check_overlap = overlap_check(call) if written and not dry else None
    overwritten, increment_versions = slice(-written, None), compat.increment_versions
    # The guard covers `requires_grad`, so a call that has no such tensor never asks about autograd.
    record, grad_enabled = None if dry else gradients.recorder(call), torch.is_grad_enabled
    misalignments = [meta.misalignment for meta in call.given]
    aligned, address_of, gcd = not any(misalignments), torch.Tensor.data_ptr, math.gcd

    def cached_launch(tensors: Tensors) -> bool:
        given = pick_given(tensors)
        if not same_layout(*given):
            return False
        addresses = [*map(address_of, given)]
        if gcd(16, *addresses) != 16 if aligned else [address & 15 for address in addresses] != misalignments:
            return False
        if check_overlap:
            check_overlap(addresses)
            increment_versions(given[overwritten])
        run(tensors, addresses)
        if record and grad_enabled():
            record(tensors)
        return True

    return cached_launch
