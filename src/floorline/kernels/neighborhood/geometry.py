"""Windows along one axis, and the arguments that describe a grid. All the kernels use them."""

import math
from typing import Any

import triton
import triton.language as tl

STRIDES = tuple(f"{tensor}_{axis}" for tensor in "qkvo" for axis in "btyxh")


@triton.jit
def window_start(position, length, WINDOW: tl.constexpr):
    """The window slides inward at the borders. A position past the end gets the last window."""
    return tl.minimum(tl.maximum(position - WINDOW // 2, 0), length - WINDOW)


def arguments(t: Any, unit: int) -> tuple[Any, ...]:
    """The tensors, their STRIDES in multiples of `unit` elements, T, Y, X and H, and the scale for base 2."""
    slots = (t.q, t.k, t.v, t.out)
    scale = t.q.shape[-1] ** -0.5 if t.scale is None else t.scale
    strides = (stride // unit for slot in slots for stride in slot.strides[:-1])
    return *slots, *strides, *t.q.shape[1:5], scale * math.log2(math.e)
