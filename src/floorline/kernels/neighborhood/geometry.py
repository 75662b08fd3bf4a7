"""The arguments that describe a grid, with which every kernel's begin."""

import math
from typing import Any

STRIDES = tuple(f"{tensor}_{axis}" for tensor in "qkvo" for axis in "btyxh")


def arguments(t: Any, unit: int) -> tuple[Any, ...]:
    """The tensors, their STRIDES in multiples of `unit` bytes, T, Y, X and H, and the scale for base 2."""
    slots = (t.q, t.k, t.v, t.out)
    scale = t.q.shape[-1] ** -0.5 if t.scale is None else t.scale
    strides = (2 * stride // unit for slot in slots for stride in slot.strides[:-1])
    return *slots, *strides, *t.q.shape[1:5], scale * math.log2(math.e)
