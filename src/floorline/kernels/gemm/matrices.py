"""A call's tensors as matrices: leading dimensions become rows."""

import itertools
import math
from typing import NamedTuple

from floorline.kernels.gemm.plan import Args
from floorline.kernels.runtime.tensor_meta import TensorMeta


class Matrices(NamedTuple):
    A: TensorMeta
    B: TensorMeta
    bias: TensorMeta | None
    residual: TensorMeta | None
    C: TensorMeta


def _as_matrix(meta: TensorMeta) -> TensorMeta:
    if len(meta.shape) == 2 and meta.shape[0] > 1 and meta.shape[1] and meta.strides[1] == 1:
        return meta
    *leading, columns = meta.shape
    axes = [axis for axis, size in enumerate(leading) if size > 1] if all(meta.shape) else []
    for outer, inner in itertools.pairwise(axes):
        if meta.strides[outer] != meta.strides[inner] * leading[inner]:
            layout = f"shape {meta.shape} and strides {meta.strides}"
            raise ValueError(f"{meta.name}: rows must be evenly spaced, got {layout}")
    # A lone row keeps the stride that more rows would have, so that it gets the kernel that a warm-up compiled.
    stride = meta.strides[axes[-1]] if axes else max((*meta.strides[-2:-1], columns))
    return meta.viewed((math.prod(leading), columns), (stride, 1))


def matrices(args: Args) -> Matrices:
    residual = args.residual and _as_matrix(args.residual)
    return Matrices(_as_matrix(args.A), _as_matrix(args.B), args.bias, residual, _as_matrix(args.C))
