# mypy: allow-untyped-defs
"""What the kernels for a few tokens share: up to four weight matrices in one launch, whose results lie side by side.

The device functions serve Triton and Gluon kernels alike.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.tensor_meta import TensorMeta

MAX_MATRICES = 4


@dataclass(frozen=True)
class Projection:
    """`h @ weights.T + biases + residual`, or `silu(h @ weights.T) * (h @ up.T)`, for `x` or its RMSNorm `h`."""

    x: TensorMeta
    weights: tuple[TensorMeta, ...]
    output: TensorMeta
    biases: tuple[TensorMeta | None, ...] = ()
    up: TensorMeta | None = None
    residual: TensorMeta | None = None
    g: TensorMeta | None = None
    eps: float = 0.0
    weight_offset: float = 0.0

    def feature_tiles(self, features: int) -> int:
        return sum(ceil_div(matrix.shape[0], features) for matrix in self.weights)

    def arguments(self) -> tuple[Any, ...]:
        """Return the arguments with which each kernel begins."""
        weights, biases = ((*given, *[None] * (MAX_MATRICES - len(given))) for given in (self.weights, self.biases))
        tensors = (self.x, self.g, *weights, *biases, self.up, self.residual, self.output)
        strides = (meta.strides[0] if meta else None for meta in (self.x, self.up, self.residual, self.output))
        weight_strides = tuple(matrix.strides[0] for matrix in self.weights)
        sizes = tuple(matrix.shape[0] for matrix in self.weights)
        tokens, k = self.x.shape
        return (*tensors, float(self.eps), tokens, *strides, weight_strides, sizes, k, float(self.weight_offset))


@triton.constexpr_function
def columns_before(sizes, count):
    return sum(sizes[:count])


@triton.constexpr_function
def whole_tiles(sizes, block):
    return all(size % block == 0 for size in sizes)


@triton.jit
def find_matrix(tile, weights, strides, SIZES: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return a tile's matrix, its stride and rows, the tile's first row there, and the matrix's first column out."""
    matrix, stride, rows, first, column = weights[0], strides[0], SIZES[0], tile * BLOCK_N, 0
    for i in tl.static_range(1, len(SIZES)):
        if first >= rows:
            first -= (SIZES[i - 1] + BLOCK_N - 1) // BLOCK_N * BLOCK_N
            matrix, stride, rows, column = weights[i], strides[i], SIZES[i], columns_before(SIZES, i)
    return matrix, stride, rows, first, column


@triton.jit
def load_bias(biases, column, SIZES: tl.constexpr):
    """Return the fp32 bias of each output column. It is 0 for a matrix that has none."""
    total = (column * 0).to(tl.float32)
    for i in tl.static_range(len(SIZES)):
        if biases[i] is not None:
            index = column - columns_before(SIZES, i)
            total += tl.load(biases[i] + index, (index >= 0) & (index < SIZES[i]), 0.0).to(tl.float32)
    return total


@triton.jit
def gain(g, OFFSET: tl.constexpr):
    return g.to(tl.float32) + OFFSET if OFFSET != 0 else g.to(tl.float32)


@triton.jit
def swiglu(gate, up):
    return gate / (1 + tl.exp(-gate)) * up
