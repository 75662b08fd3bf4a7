"""The ops' place in autograd. They have no derivative, so a result gets a node that raises in the backward pass.

The node leads to every tensor of the call that requires a gradient. So `torch.autograd.grad`, which runs only the nodes
on the way to its inputs, meets it too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from floorline.kernels.runtime import compat
from floorline.kernels.runtime.compat import CopyNode
from floorline.kernels.runtime.contract import Tensors
from floorline.kernels.runtime.planned_call import PlannedCall

# In the metadata of a written tensor's node: each source's node, or a leaf's id, which the edge to it keeps in use.
_ORIGINS = "floorline's origins"


def _message(name: str) -> str:
    return f"floorline's {name} is forward only, so no gradient can pass through it. Detach its result to go without."


@functools.cache
def failing_aliases(name: str, count: int) -> Callable[..., tuple[Tensor, ...]]:
    return compat.failing_aliases(_message(name), count)


def _raise(gradient: Tensor, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(_message(name))


# An op, because torch.compile traces the backward pass during the forward call, when nothing may raise yet.
torch.library.define(
    "floorline::no_gradient", "(Tensor gradient, str name, SymInt[] shape, ScalarType dtype) -> Tensor"
)
torch.library.impl("floorline::no_gradient", "default", _raise)
torch.library.register_fake("floorline::no_gradient", lambda like, _, shape, dtype: like.new_empty(shape, dtype=dtype))


class _ForwardOnly(torch.autograd.Function):
    """Records that an op has overwritten a tensor with a function of `sources`."""

    @staticmethod
    def forward(ctx: Any, written: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(written)
        ctx.op, ctx.layouts = name, [(t.shape, t.dtype) for t in (written, *sources)]
        return written

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        written, *sources = (torch.ops.floorline.no_gradient(gradient, ctx.op, *layout) for layout in ctx.layouts)
        return written, None, *sources


def _followed(sources: Sequence[Tensor]) -> list[Tensor]:
    """Put its buffer in place of each view that autograd has lost track of, since an op wrote to that buffer."""
    return [t if compat.follow_writes(t) else compat.view_base(t) for t in sources]


def _buffer_of(written: Tensor) -> Tensor | None:
    """Return the tensor to give the node, so that every view of it leads there.

    That is None for a parameter or an inference tensor, on which autograd records no write.
    """
    buffer = compat.view_base(written)
    return None if (written.requires_grad and buffer.is_leaf) or buffer.is_inference() else buffer


def record_traced(name: str, tensors: Sequence[Tensor | None], first_output: int) -> None:
    """Put a call's outputs into autograd's graph, in a way that torch.compile can trace."""
    if sources := [t for t in tensors if t is not None and t.requires_grad]:
        for written in tensors[first_output:]:
            if written is not None and written.is_floating_point() and (buffer := _buffer_of(written)) is not None:
                _ForwardOnly.apply(buffer, name, *_followed(sources))
                compat.follow_writes(written)


class Recording(NamedTuple):
    """Which of an eager call's tensors meet at its node, by position. Only floating-point results get the node."""

    allocated: tuple[int, ...]
    written: tuple[int, ...]
    sources: tuple[int, ...]  # that require a gradient, and are not among the written


def recording(call: PlannedCall) -> Recording | None:
    tensors = call.tensors
    allocated = tuple([meta.position for meta in call.missing if meta.dtype.is_floating_point])
    written = tuple([meta.position for meta in call.overwritten if meta.dtype.is_floating_point])
    sources = {id(tensor): meta.position for meta in call.given if (tensor := tensors[meta.position]).requires_grad}
    for position in written:
        sources.pop(id(tensors[position]), None)
    return Recording(allocated, written, (*sources.values(),)) if allocated or written else None


def is_recorded(recording: Recording, tensors: Tensors) -> bool:
    """Return whether the written tensors' node already leads to these sources, as when a loop refills one buffer."""
    found = None
    for position in recording.written:
        written = tensors[position]
        node: Any = (written if (base := written._base) is None else base).grad_fn
        if type(node) is not CopyNode or (origins := node.metadata.get(_ORIGINS)) is None:
            return False
        if (found is not None and origins is not found) or not (base is None or compat.follow_writes(written)):
            return False
        found = origins
    try:
        return found == [(source := tensors[position]).grad_fn or id(source) for position in recording.sources]
    except RuntimeError:  # a view that autograd has lost track of
        return False


def record(name: str, recording: Recording, tensors: Tensors) -> None:
    """Put an eager call's results into autograd's graph, be they views, parameters or inference tensors."""
    allocated, written, sources = recording
    ends = [tensors[position] for position in allocated + written + sources]
    replaced, buffers = [*enumerate(allocated)], []
    for i, position in enumerate(written, len(allocated)):
        if (buffer := _buffer_of(tensor := ends[i])) is not None:
            ends[i] = buffer
            buffers.append(i)
        if buffer is None or not (buffer is tensor or compat.follow_writes(tensor)):
            replaced.append((len(ends), position))
            ends.append(tensor.detach())
    try:
        aliases = failing_aliases(name, len(ends))(*ends)
    except RuntimeError:
        aliases = failing_aliases(name, len(ends))(*(ends := _followed(ends)))
    for i, position in replaced:
        tensors[position] = aliases[i]
    # A first write does not note its origins, since most tensors get no second.
    rewritten = not replaced and type(ends[0].grad_fn) is CopyNode
    origins = [source.grad_fn or id(source) for source in ends[len(written) :]] if rewritten else None
    for i in buffers:
        ends[i].copy_(aliases[i])  # onto itself, which moves no data and takes the node
        if origins is not None:
            ends[i].grad_fn.metadata[_ORIGINS] = origins


def refuse_tangents(name: str, tensors: Tensors) -> None:
    if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError(f"floorline's {name} has no derivative, so it cannot take a dual tensor")
