"""A tensor argument's layout, without its data, and the checks that ops make on it.

Checks, plans and launch descriptions see only these, so whatever they decide holds for every call with that layout.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import torch

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides: tuple[int, ...] = ()
    stride = 1
    for size in shape[::-1]:
        strides, stride = (stride, *strides), stride * (size or 1)
    return strides


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one takes five times as long to make
class TensorMeta:
    name: str  # as errors call it
    position: int  # among the call's tensors
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int  # the address modulo 16

    def data_ptr(self) -> int:
        """Return a stand-in address. This and `dtype` are all that Triton asks of a tensor to compile for it."""
        return self.misalignment

    def viewed(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "TensorMeta":
        """Describe the same memory with other axes, in an eighth of the time of `dataclasses.replace`."""
        return TensorMeta(self.name, self.position, shape, strides, self.dtype, self.misalignment)

    def retyped(self, dtype: torch.dtype) -> "TensorMeta":
        """Describe the same address as another type of pointer, to stand in for an absent tensor."""
        return TensorMeta(self.name, self.position, self.shape, self.strides, dtype, self.misalignment)

    def require(self, shape: Sequence[int | str], dtypes: Sequence[torch.dtype], *, packed: int = 1) -> None:
        """Check shape and dtype, and that the last `packed` dimensions are contiguous. A string names a free size."""
        if self.dtype not in dtypes:
            choices = " or ".join(map(dtype_name, dtypes))
            raise TypeError(f"{self.name}: dtype must be {choices}, got {dtype_name(self.dtype)}")
        if shape != self.shape:
            fits = len(shape) == len(self.shape)
            for wanted, size in zip(shape, self.shape):  # noqa: B905  a keyword doubles the time of this loop
                if wanted != size and type(wanted) is not str:
                    fits = False
            if not fits:
                raise ValueError(f"{self.name}: shape must be [{', '.join(map(str, shape))}], got {list(self.shape)}")
        if not packed or (packed == 1 and self.strides[-1:] == (1,)):
            return
        dense = contiguous_strides(self.shape[-packed:])
        if self.strides[-packed:] == dense:
            return
        if 0 not in self.shape and any(self.shape[i] > 1 and self.strides[i] != dense[i] for i in range(-packed, 0)):
            if packed == 1:
                raise ValueError(f"{self.name}: last dimension must be contiguous, got stride {self.strides[-1]}")
            raise ValueError(f"{self.name}: last {packed} dimensions must be contiguous, got strides {self.strides}")

    def require_no_overlap(self) -> None:
        if self.strides == contiguous_strides(self.shape):
            return
        extent = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < extent and 0 not in self.shape:
                raise ValueError(
                    f"{self.name}: elements overlap in memory (strides {self.strides}), so cannot be written"
                )
            extent += stride * (size - 1)


def require_number(name: str, value: object) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise TypeError(f"{name}: must be a Python number, got {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{name}: must be finite, got {value}")
    return float(value)
