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
    constant_weights: bool = False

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
def whole_tiles(sizes, block):
    return all(size % block == 0 for size in sizes)


@triton.jit
def find_matrix(tile, weights, strides, sizes, tile_rows):
    """Return a tile's matrix, its stride and rows, the tile's first row there, and the matrix's first column out."""
    matrix, stride, rows, first, column = weights[0], strides[0], sizes[0], tile * tile_rows, 0
    for i in tl.static_range(1, len(sizes)):
        if first >= rows:
            first -= (rows + tile_rows - 1) // tile_rows * tile_rows
            matrix, stride, rows, column = weights[i], strides[i], sizes[i], column + rows
    return matrix, stride, rows, first, column


@triton.jit
def load_bias(biases, column, sizes):
    """Return the fp32 bias of each output column. It is 0 for a matrix that has none."""
    total = (column * 0).to(tl.float32)
    for i in tl.static_range(len(sizes)):
        if biases[i] is not None:
            total += tl.load(biases[i] + column, (column >= 0) & (column < sizes[i]), 0.0).to(tl.float32)
        column -= sizes[i]
    return total


@triton.jit
def gain(g, OFFSET: tl.constexpr):
    return g.to(tl.float32) + OFFSET if OFFSET != 0 else g.to(tl.float32)


@triton.jit
def swiglu(gate, up):
    return gate / (1 + tl.exp(-gate)) * up
