"""The ops' place in autograd. They have no derivative, so a result gets a node that raises in the backward pass.

The node leads to every tensor of the call that requires a gradient. So `torch.autograd.grad`, which runs only the nodes
on the way to its inputs, meets it too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from floorline.kernels.runtime import compat
from floorline.kernels.runtime.contract import Tensors
from floorline.kernels.runtime.planned_call import PlannedCall


def _message(name: str) -> str:
    return f"floorline's {name} is forward only, so no gradient can pass through it. Detach its result to go without."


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


def recorder(call: PlannedCall) -> Callable[[Tensors], None] | None:
    """Return a function that puts an eager call's results into autograd's graph, or None if nothing leads there."""
    source_positions = [meta.position for meta in call.given if call.tensors[meta.position].requires_grad]
    if not source_positions:
        return None
    overwritten = [meta.position for meta in call.overwritten if meta.dtype.is_floating_point]
    allocated = [meta.position for meta in call.missing if meta.dtype.is_floating_point]
    if not (overwritten or allocated):
        return None
    aliases = compat.failing_aliases(_message(call.op.name), 1 + len(source_positions))

    def alias_with_node(result: Tensor, sources: list[Tensor]) -> Tensor:
        try:
            return aliases(result, *sources)[0]
        except RuntimeError:
            return aliases(result, *_followed(sources))[0]

    def record(tensors: Tensors) -> None:
        sources = [*map(tensors.__getitem__, source_positions)]
        for position in allocated:
            tensors[position] = alias_with_node(tensors[position], sources)
        for position in overwritten:
            if (buffer := _buffer_of(written := tensors[position])) is not None:
                buffer.copy_(alias_with_node(buffer, sources))  # onto itself, which moves no data and takes the node
            if buffer is None or not compat.follow_writes(written):
                tensors[position] = alias_with_node(written.detach(), sources)

    return record


def refuse_tangents(name: str, tensors: Tensors) -> None:
    if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError(f"floorline's {name} has no derivative, so it cannot take a dual tensor")
