"""Compiling ahead of the first request."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from floorline.kernels import planning, registry
from floorline.kernels.runtime import compat
from floorline.kernels.runtime.launch import COMPILE_LOCK, Launch
from floorline.kernels.runtime.overrides import OVERRIDES, Overrides
from floorline.kernels.runtime.plan_choice import choose_plan, device_info
from floorline.kernels.runtime.planned_call import PlannedCall, record_calls


def builtin_calls() -> list[Callable[[], object]]:
    """Return one call on meta tensors for each built-in definition."""
    from floorline.kernels.case_types import case_of, meta_inputs

    return [
        case_of(builtin.signature).ours(meta_inputs(builtin, builtin.workloads[-1])) for builtin in registry.builtins()
    ]


def launches_at_every_length(call: PlannedCall) -> Iterator[Launch]:
    """Yield the launches of every plan that a call with this layout can get as its length varies."""
    op, overrides = call.op, OVERRIDES.get() or Overrides()
    problems = planning.at_every_length(op.planner, call.problem, call.device)
    problems = [each for each in problems if each.length <= op.max_length(each)]  # past it, counts may outgrow 32 bits
    if others := getattr(op.planner, "other_lengths", None):
        problems += [other for problem in problems[:: max(1, len(problems) // 16)] for other in others(problem)]
    calls = (
        dataclasses.replace(call, problem=p, plan=choose_plan(op, call.args, p, call.device, overrides)[0])
        for p in problems
    )
    # One plan may split its work further at short lengths, which shows in the workspace and needs another merge.
    for sized in {(each.plan, each.workspace_bytes // each.problem.length): each for each in calls}.values():
        yield from sized.launches()


def warmup(function: Callable[..., object] | None = None, /, *args: Any, **kwargs: Any) -> None:
    """Compile and load, on the current GPU, the kernels that later calls will need. No op runs.

    `warmup(ops.rmsnorm, x, weight)` covers calls with those widths, dtypes and options at every batch size or length.
    `function` may be any callable that calls ops; their outputs are left unwritten, and tensors may be on the meta
    device. `warmup()` covers the built-in definitions. Without a GPU, only the arguments are checked.
    """
    if function is None and (args or kwargs):
        raise TypeError("warmup: arguments were given without a function to call")
    if function is not None and not callable(function):
        raise TypeError(f"function: must be an op such as floorline.ops.rmsnorm, or a callable, got {function!r}")
    with COMPILE_LOCK:  # this may import Triton
        on_gpu = torch.cuda.is_available() and not compat.interpreting()
    device = device_info(torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"))
    for each in [functools.partial(function, *args, **kwargs)] if function else builtin_calls():
        for call in record_calls(each, dry=True, device=device):
            with COMPILE_LOCK:
                for launch in launches_at_every_length(call) if on_gpu else ():
                    compat.direct_launcher(launch.compile())
