"""Every private torch and Triton name that the ops rely on, so that an upgrade is one edit."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch.autograd import forward_ad

HAVE_TRITON = importlib.util.find_spec("triton") is not None

# The public forms of these four cost 1 to 3 us each, which is as much as the launch itself.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = getattr(
    torch._C._dynamo.guards,
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
increment_versions: Callable[[Sequence[torch.Tensor]], None] = torch._C._increment_version  # skips inference tensors
below_autograd = torch._C._AutoDispatchBelowAutograd
_KEYS_OF_PLAIN_TENSORS = {
    (torch._C.DispatchKeySet(backend) | torch._C.DispatchKeySet(autograd)).raw_repr()
    for backend, autograd in (
        (torch._C.DispatchKey.CPU, torch._C.DispatchKey.AutogradCPU),
        (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.AutogradCUDA),
    )
}


def only_backend_is_left(keys: Any) -> bool:
    """Return whether no mode, subclass or transform awaits a call that the dispatcher has brought to autograd."""
    return keys.raw_repr() in _KEYS_OF_PLAIN_TENSORS


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def failing_aliases(message: str, count: int) -> Callable[..., tuple[torch.Tensor, ...]]:
    """Return a function of `count` tensors that gives their aliases, under one node that raises in the backward pass.

    It takes a quarter of the time of a `torch.autograd.Function`.
    """
    return torch._C._functions.DelayedError(message, count)


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (base := tensor._base) is None else base


def follow_writes(tensor: torch.Tensor) -> bool:
    """Have autograd follow a view through writes to its buffer, as it does a slice. Return whether it can.

    By itself it refuses for a view from `split`, `unbind` or a `no_grad` block. It cannot for a node's later outputs.
    """
    if not tensor._is_view():
        return True
    if not tensor.output_nr:
        torch._C._autograd._set_creation_meta(tensor, torch._C._autograd.CreationMeta.DEFAULT)
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return False
    return True


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a test that its arguments have these tensors' shapes, strides, dtypes, devices and `requires_grad`.

    It holds none of them. Dynamo's own guard does this in one C++ call, several times faster than Python could.
    """
    if len({*map(id, tensors)}) < len(tensors):  # Dynamo's guard refuses a tensor given twice
        firsts = [next(j for j, other in enumerate(tensors) if other is t) for t in tensors]
        repeats = [(i, j) for i, j in enumerate(firsts) if i != j]
        distinct = [i == j for i, j in enumerate(firsts)]
        guard = layout_guard([*compress(tensors, distinct)])

        def with_repeats(*these: torch.Tensor) -> bool:
            for i, j in repeats:
                if these[i] is not these[j]:
                    return False
            return guard(*compress(these, distinct))

        return with_repeats
    try:
        sizes, strides = [[*t.shape] for t in tensors], [[*t.stride()] for t in tensors]
        guards: Any = torch._C._dynamo.guards
        return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):

        def layouts(*these: torch.Tensor) -> list[Any]:
            return [
                t.layout == torch.strided and (t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in these
            ]

        expected = layouts(*tensors)
        return lambda *these: layouts(*these) == expected


def triton_version() -> str:
    import triton

    return triton.__version__


def interpreting() -> bool:
    if not HAVE_TRITON:
        return False
    import triton

    return bool(triton.knobs.runtime.interpret)


@contextlib.contextmanager
def without_torchs_ptxas() -> Iterator[None]:
    """Assemble with Triton's own ptxas, or the user's choice. The first torch.compile points the whole process at the
    one in torch's wheel, and a kernel's instructions would then depend on whether it was compiled before or after."""
    chosen = os.environ.get("TRITON_PTXAS_PATH", "")
    if not Path(chosen).is_relative_to(Path(torch.__file__).absolute().parent):
        yield
        return
    del os.environ["TRITON_PTXAS_PATH"]
    try:
        yield
    finally:
        os.environ["TRITON_PTXAS_PATH"] = chosen


def specialization(kernel: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Return the current device, and what of these arguments decides which compiled kernel Triton takes there."""
    import triton

    device = triton.runtime.driver.active.get_current_device()
    return device, *kernel.device_caches[device][-1](*arguments)[1]


def direct_launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Return a compiled kernel's `run`, and the arguments that stand between the stream and the kernel's own.

    `run(*grid, stream, *those, *arguments)` skips Triton's binding, specialisation, cache lookup and launch hooks.
    It takes addresses for pointers, which also skips a driver query for each. They are valid while `compiled` lives.
    """
    compiled._init_handles()  # loads the binary. `run` would not try again after a load that failed.
    run = compiled.run
    if triton_version().startswith("3.6.") and not (run.global_scratch_size or run.profile_scratch_size):
        # One Python frame fewer. The arguments of the C function below it differ between releases.
        flags = (run.launch_cooperative_grid, run.launch_pdl, None, None)
        return run.launch, (compiled.function, *flags, compiled.packed_metadata, None, None, None)
    return run, (compiled.function, compiled.packed_metadata, None, None, None)


def rebased(descriptor: Any, base: Any) -> Any:
    """Copy a TMA descriptor onto another tensor of the same layout, without validating that layout again."""
    copy = object.__new__(type(descriptor))
    copy.__dict__ = {**descriptor.__dict__, "base": base}
    return copy
