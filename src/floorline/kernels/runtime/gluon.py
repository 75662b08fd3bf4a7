# mypy: allow-untyped-defs
"""Gluon's names, under one spelling for every supported Triton."""

import functools
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from floorline.kernels.runtime import compat
from floorline.kernels.runtime.tensor_meta import TensorMeta, contiguous_strides

# Where two names are tried, Triton has renamed the function.
jit, constexpr_function = gluon.jit, gluon.constexpr_function
async_copy, mma_v2 = ampere.async_copy, ampere.mma_v2
fence_async_shared, mbarrier, tma = hopper.fence_async_shared, hopper.mbarrier, hopper.tma
warpgroup_mma, warpgroup_mma_wait = hopper.warpgroup_mma, hopper.warpgroup_mma_wait
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
async_commit, async_wait = async_copy.commit_group, async_copy.wait_group
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_store_wait = tma.store_wait
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@jit
def griddep_launch_dependents():
    """Let a kernel launched with `launch_pdl` start on whichever SMs are free."""
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, is_pure=False, pack=1)


@jit
def griddep_wait():
    """In a kernel launched with `launch_pdl`, wait until the one before has ended and its writes can be seen."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, is_pure=False, pack=1)


@functools.cache
def _checked_descriptor(dtype: torch.dtype, block: tuple[int, ...], rank: int) -> Any:
    """Make a descriptor over a stand-in. Triton's checks of a block take 20 us, too long to repeat for each length."""
    element = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.uint8: gl.uint8}[dtype]
    tensor = TensorMeta("", 0, (16,) * rank, contiguous_strides((16,) * rank), dtype, 0)
    layout = gl.NVMMASharedLayout.get_default_for(list(block), element)
    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.strides), list(block), layout)


def tma_descriptor(tensor: TensorMeta, *block: int) -> Any:
    """Return a TMA descriptor over bytes or 16-bit floats, with the swizzle that wgmma wants."""
    shape, strides, dtype = tensor.shape, tensor.strides, tensor.dtype
    assert strides[-1] == 1 and 0 not in shape, f"{tensor.name}: TMA needs contiguous rows, and no empty axis"
    assert not (tensor.misalignment or any(each * dtype.itemsize % 16 for each in strides[:-1])), "TMA needs 16 bytes"
    descriptor = compat.rebased(_checked_descriptor(dtype, block, len(shape)), tensor)
    descriptor.shape, descriptor.strides = [*shape], [*strides]
    return descriptor
