"""Every private torch and Triton name that the ops rely on, so that an upgrade is one edit."""

import contextlib
import functools
import importlib.util
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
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
CopyNode: Any = torch._C._functions.CopyBackwards  # type: ignore[attr-defined]
is_tracing: Callable[[], bool] = torch._C._is_tracing
below_autograd = torch._C._AutoDispatchBelowAutograd
_set_creation_meta, _PLAIN_VIEW = torch._C._autograd._set_creation_meta, torch._C._autograd.CreationMeta.DEFAULT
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
    node = torch._C._functions.DelayedError(message, count)
    return node if count > 1 else lambda tensor: (node(tensor),)


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (base := tensor._base) is None else base


def follow_writes(tensor: torch.Tensor) -> bool:
    """Have autograd follow a view through writes to its buffer, as it does a slice. Return whether it can.

    By itself it refuses for a view from `split`, `unbind` or a `no_grad` block. It cannot for a node's later outputs.
    """
    if not tensor._is_view():
        return True
    if not tensor.output_nr:
        _set_creation_meta(tensor, _PLAIN_VIEW)
        return True
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return False
    return True


def layout_guard(
    tensors: Sequence[torch.Tensor], shapes: list[list[int]], strides: list[list[int]]
) -> Callable[..., bool]:
    """Return a test that its arguments have these distinct tensors' types, layouts, devices and `requires_grad`.

    It holds none of them. Dynamo's own guard does this in one C++ call, several times faster than Python could. It
    lets any value pass for a size or stride of None.
    """
    try:
        guards: Any = torch._C._dynamo.guards
        return guards.TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):

        def layout(t: Any) -> Any:
            dense = isinstance(t, torch.Tensor) and t.layout == torch.strided
            return dense and (type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad)

        expected = [*map(layout, tensors)]
        return lambda *these: [*map(layout, these)] == expected and len({*map(id, these)}) == len(these)


@functools.cache
def _triton() -> Any:
    import triton

    return triton


def triton_version() -> str:
    return _triton().__version__


def compiles_slowly() -> bool:
    """Return whether this Triton is one after 3.6, which take much longer over a kernel with many scalars."""
    return not triton_version().startswith("3.6.")


def spreads_lanes_from_last_axis() -> bool:
    """Return whether, of two axes that are not contiguous, a warp's lanes go to the later. In 3.6 it is the earlier."""
    return not triton_version().startswith("3.6.")


def sinks_loads_to_their_loop() -> bool:
    """Return whether this Triton's ptxas may move loads that only a loop uses below the test for entering it."""
    return not triton_version().startswith("3.6.")


def interpreting() -> bool:
    return HAVE_TRITON and bool(_triton().knobs.runtime.interpret)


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


def start_driver() -> object:
    """Return Triton's driver. With a cold cache, the first call waits for a C compiler."""
    return _triton().runtime.driver.active


def hash_triton() -> None:
    """Have Triton hash its own files, as it does once before it first compiles."""
    _triton().runtime.cache.triton_key()


def compile_key(kernel: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return what is equal for two launches of one compiled kernel."""
    return kernel.cache_key, specialization(kernel, arguments), *options.items()


def specialization(kernel: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Return the current device, and what of these arguments decides which compiled kernel Triton takes there."""
    device = _triton().runtime.driver.active.get_current_device()
    return device, *kernel.device_caches[device][-1](*arguments)[1]


def kind_of_number(number: Any, specialized: bool) -> object:
    """Return what Triton compiles a kernel for, of an argument that is a number."""
    width = -(2**31) <= number < 2**31 or (number < 0, number < 2**63)
    return (width, number == 1, number % 16 == 0) if specialized else width


def direct_launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...], list[tuple[Any, ...]]]:
    """Return a compiled kernel's `run`, the arguments between the stream and the kernel's own, and its TMA formats.

    `run(*grid, stream, *those, *arguments)` skips Triton's binding, specialisation, cache lookup and launch hooks.
    It takes addresses for pointers, which also skips a driver query for each. They are valid while `compiled` lives.
    If there are formats, `run` takes each descriptor as a tensor map, its sizes and its strides.
    """
    compiled._init_handles()  # loads the binary. `run` would not try again after a load that failed.
    run = compiled.run
    if not triton_version().startswith("3.6.") or run.global_scratch_size or run.profile_scratch_size:
        return run, (compiled.function, compiled.packed_metadata, None, None, None), []
    # The C function below Triton's Python, which takes 2 us for each descriptor. Its arguments differ between releases.
    flags = (run.launch_cooperative_grid, run.launch_pdl, None, None)
    fixed = (compiled.function, *flags, compiled.packed_metadata, None, None, None)
    maps = getattr(compiled.metadata, "tensordesc_meta", None)
    if not maps or any(each["fp4_padded"] for each in maps):
        return run.launch, fixed, []
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST as host_types

    formats = [(m["swizzle"], m["elem_size"], host_types[m["elem_type"]], m["block_size"]) for m in maps]
    return inspect.getclosurevars(run.launch).nonlocals["launcher"], fixed, formats


@functools.cache
def tensor_map_encoder() -> Callable[..., Any] | None:
    """Return `encode(address, *format, shape, strides, pads_with_nan)`, for `direct_launcher`'s formats."""
    return getattr(_triton().runtime.driver.active.utils, "fill_tma_descriptor", None)


def rebased(descriptor: Any, base: Any) -> Any:
    """Copy a TMA descriptor onto another tensor of the same layout, without validating that layout again."""
    copy = object.__new__(type(descriptor))
    copy.__dict__ = {**descriptor.__dict__, "base": base}
    return copy
