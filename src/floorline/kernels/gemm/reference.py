"""GEMM in plain torch, with fp32 sums."""

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**26  # of A and of the product, in fp32 at a time


def gemm(
    *, A: Tensor, B: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Return fp32, or fill `out`. bf16 and fp16 values are exact in TF32, so that setting changes nothing."""
    if out is None:
        out = torch.empty((len(A), len(B)), dtype=torch.float32, device=A.device)
    weights, rows = B.float().T, max(1, CHUNK_ELEMENTS // max(*B.shape, 1))
    for start in range(0, len(A), rows):
        chunk = slice(start, start + rows)
        product = A[chunk].float() @ weights
        if bias is not None:
            product += bias
        if residual is not None:
            product += residual[chunk]
        out[chunk] = product
    return out
