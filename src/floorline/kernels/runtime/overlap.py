"""Refusing a call that would write over memory which another of its tensors uses."""

import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np

from floorline.kernels.runtime.planned_call import PlannedCall
from floorline.kernels.runtime.tensor_meta import TensorMeta

_MAX_WORK = 10**6  # of NumPy's search, which is exponential at worst. Slices of one tensor take a few steps.
_REMEMBERED = 1024  # placements that were found to be harmless, for each layout


def span(meta: TensorMeta) -> int:
    """Return the bytes from the start of the first element to the end of the last."""
    last = sum(map(operator.mul, meta.shape, meta.strides)) - sum(meta.strides)
    return 0 if 0 in meta.shape else (last + 1) * meta.dtype.itemsize


def _as_array(meta: TensorMeta, address: int) -> np.ndarray:
    """Describe the layout to NumPy. The result points at no memory, and must not be read."""
    size = meta.dtype.itemsize
    layout = {"shape": meta.shape, "strides": tuple(stride * size for stride in meta.strides), "typestr": f"|V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (address, True), "version": 3}))


def share_a_byte(a: TensorMeta, b: TensorMeta, offset: int) -> bool:
    """Return whether `a` has a byte in common with `b`, if it starts `offset` bytes after it."""
    try:
        return np.shares_memory(_as_array(a, 2**56 + offset), _as_array(b, 2**56), _MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _same_elements(a: TensorMeta, b: TensorMeta) -> bool:
    if a.shape != b.shape or a.strides == b.strides:
        return a.shape == b.shape
    return all(size == 1 or ours == theirs for size, ours, theirs in zip(a.shape, a.strides, b.strides, strict=True))


def overlap_check(call: PlannedCall, spans: Sequence[int]) -> Callable[..., None]:
    """Return a check of the given tensors' addresses. It raises if an output or the workspace has a byte in common with
    another tensor, unless the op works in place there. Views that only interleave pass.
    """
    op, args, given, harmless = call.op, call.args, call.given, set[tuple[int, int, int]]()
    written = range(len(given) - len(call.overwritten), len(given))

    def require_disjoint(output: TensorMeta, other: TensorMeta, offset: int) -> None:
        in_place = op.in_place(args).get(op.names[output.position]) == other.name and _same_elements(output, other)
        if not (in_place and offset == 0) and share_a_byte(output, other, offset):
            unless = " unless the two start at one address" if in_place else ""
            raise ValueError(
                f"{output.name}: shares memory with {other.name}, which {op.name} cannot overwrite{unless}"
            )

    def check(*addresses: int) -> None:
        for i in written:
            for j in range(i):
                offset = addresses[i] - addresses[j]
                if -spans[i] < offset < spans[j] and (i, j, offset) not in harmless and spans[i] and spans[j]:
                    require_disjoint(given[i], given[j], offset)
                    if len(harmless) == _REMEMBERED:
                        harmless.clear()
                    harmless.add((i, j, offset))

    return check
