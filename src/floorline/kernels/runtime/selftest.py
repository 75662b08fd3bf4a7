"""Gluon moves between Triton releases. Under any but that of the full recorded runs, a `hopper` kernel is used only
after it has compiled and matched the reference once.

A verdict on the kernel (it matched, differed or crashed) is kept on disk, under Triton's hash of it. An exception is
none: it may come from a missing C compiler or a full GPU, so the next call tries again.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from floorline.hardware.device import Device
from floorline.io.files import cache_dir, read_cache, write_cache
from floorline.kernels.planning import describe, workspace_bytes
from floorline.kernels.runtime import compat
from floorline.kernels.runtime.compile_ahead import compile_ahead
from floorline.kernels.runtime.contract import OpContract
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.modes import default_arithmetic
from floorline.kernels.runtime.overrides import Overrides, override
from floorline.kernels.runtime.tensor_meta import TensorMeta

RECORDED_TRITON = ("3.6.0",)
RETRY_SECONDS = 3.0  # that a process spends on trying a kernel again after exceptions, before it does without
_CACHE_VERSION = 3

Launches = Callable[[], list[Launch]]


class Outcome(NamedTuple):
    failure: str  # why the kernel must not be used, or ""
    final: bool = True  # for this process


_NOT_YET = "it has not been checked under this Triton, which a graph capture forbids; call floorline.ops.warmup() first"
_outcomes: dict[str, Outcome] = {}
_retried_seconds: dict[str, float] = {}


def _launches(op: OpContract[Any], plan: Any, device: Device, *form: Any) -> list[Launch]:
    assert op.selftest
    launches: list[Launch] = []
    with override(plan=plan, dry=True, device=device, observer=lambda call: launches.extend(call.launches())):
        op.selftest(torch.device("cpu"), *form)()
    return launches


def _own_launches(op: OpContract[Any], args: Any, problem: Any, plan: Any) -> list[Launch]:
    """Return the launches of the call that asks for the self-test. Its workspace is yet to be described."""
    size = workspace_bytes(op.planner, problem, plan)
    workspace = TensorMeta("workspace", len(op.names) - 1, (size,), (1,), torch.uint8, 0)
    metas = [*(getattr(args, name) for name in op.names[:-1]), workspace]
    args = op.bind_metas(metas, [getattr(args, name) for name in op.options])
    return [each for each in op.launches(problem, plan, args) if all(each.grid)]


def _rehearse(op: OpContract[Any], plan: Any, gpu: torch.device, *form: Any) -> None:
    """Run the self-test's reference, whose first run has torch load its own kernels and libraries."""
    assert op.selftest
    call = op.selftest(gpu, *form)
    for overrides in (Overrides(plan=plan, dry=True), Overrides("reference")):  # the inputs may depend on the plan
        with override(**overrides._asdict()):
            call()


def _kernel_hashes(op: OpContract[Any], plan: Any, device: Device, gpu: torch.device, own: Launches, *form: Any) -> str:
    """Return Triton's hashes of the kernels that the self-test launches. It compiles them, and `own` beside them."""
    launches = functools.cache(lambda: _launches(op, plan, device, *form))
    if not torch.cuda.is_current_stream_capturing():
        compile_ahead(lambda: [*launches(), *own()], gpu, lambda: _rehearse(op, plan, gpu, *form))
    return " ".join(launch.compile().hash for launch in launches())


def _run(op: OpContract[Any], plan: Any, gpu: torch.device, *form: Any) -> str:
    """Run the self-test under `plan` and then under the reference. Return what is wrong with the kernel, or ""."""
    assert op.selftest
    call, version = op.selftest(gpu, *form), compat.triton_version()

    def results(overrides: Overrides) -> tuple[torch.Tensor, ...]:
        with override(**overrides._asdict()):
            result = call()
        return result if isinstance(result, tuple) else (result,)

    torch.cuda.current_stream(gpu).synchronize()  # a crash of earlier work is raised here, and not blamed on the kernel
    try:
        ours = results(Overrides(plan=plan))
        torch.cuda.current_stream(gpu).synchronize()
    except RuntimeError:
        try:
            torch.cuda.current_stream(gpu).synchronize()
        except RuntimeError:  # only a kernel's crash leaves an error that stays
            return f"it crashed the GPU under Triton {version}"
        raise
    for got, wanted in zip(ours, results(Overrides("reference")), strict=True):
        errors = (got.float() - wanted.float()).norm(dim=-1)
        if not bool((errors <= 1e-2 * wanted.float().norm(dim=-1)).all()):
            return f"it does not match the reference under Triton {version}"
    return ""


def _verdict(
    name: str, op: OpContract[Any], plan: Any, device: Device, gpu: torch.device, own: Launches, *form: Any
) -> Outcome:
    with torch.cuda.device(gpu), default_arithmetic(gpu):
        key = f"{name} {_kernel_hashes(op, plan, device, gpu, own, *form)}"
        if not isinstance(failure := read_cache("selftest", key, _CACHE_VERSION), str):
            if torch.cuda.is_current_stream_capturing():
                return Outcome(_NOT_YET, final=False)
            failure = _run(op, plan, gpu, *form)
            write_cache("selftest", key, _CACHE_VERSION, failure)
    return Outcome(failure and f"{failure} (`floorline doctor` has it checked again)")


def outcome(
    op: OpContract[Any], args: Any, problem: Any, plan: Any, device: Device, gpu: torch.device | None
) -> Outcome:
    """Return whether the plan's kernel may be used for a call. A self-test runs on `gpu`, and waits for it, once."""
    assert op.selftest, f"{op.name} has a hopper kernel, so it needs a self-test"
    if compat.triton_version() in RECORDED_TRITON or gpu is None:  # no GPU: it is only compiled
        return Outcome("")
    form = op.selftest_form(args)
    name, start = " ".join(map(str, (op.name, *form, describe(plan), device.name))), time.monotonic()
    if found := _outcomes.get(name):
        return found
    try:
        found = _verdict(name, op, plan, device, gpu, functools.partial(_own_launches, op, args, problem, plan), *form)
    except Exception as error:
        spent = _retried_seconds[name] + time.monotonic() - start if name in _retried_seconds else 0.0
        _retried_seconds[name] = spent
        cause = str(error).strip().rpartition("\n")[2][:200]  # a compiler's error ends with it
        failure = f"its self-test under Triton {compat.triton_version()} raised {type(error).__name__}: {cause}"
        found = Outcome(failure, final=spent > RETRY_SECONDS)
    if found.final:
        _outcomes[name] = found
    return found


def forget_failures() -> None:
    """Have every kernel that failed its self-test take it again, at its next first call."""
    _outcomes.clear()
    _retried_seconds.clear()
    for path in (cache_dir() / "selftest").glob("*.json"):
        if read_cache("selftest", path.stem, _CACHE_VERSION):
            write_cache("selftest", path.stem, _CACHE_VERSION, None)
