"""The fused GEMVs in plain torch, in fp32."""

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**21  # of the weights, in fp32 at a time


def _product(x: Tensor, weights: Tensor) -> Tensor:
    rows = max(1, CHUNK_ELEMENTS // max(1, weights.shape[1]))
    return torch.cat([x @ chunk.float().T for chunk in weights.split(rows)], 1)


def _normalised(x: Tensor, g: Tensor, eps: float, weight_offset: float) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps) * (g.float() + weight_offset)


def rmsnorm_gemv(
    *, x: Tensor, g: Tensor, W: Tensor, eps: float = 1e-5, bias: Tensor | None = None, weight_offset: float = 0.0
) -> Tensor:
    product = _product(_normalised(x, g, eps, weight_offset), W)
    return product if bias is None else product + bias.float()


def swiglu_gemv(
    *, xh: Tensor, Wg: Tensor, Wu: Tensor, g: Tensor | None = None, eps: float = 1e-5, weight_offset: float = 0.0
) -> Tensor:
    h = xh.float() if g is None else _normalised(xh, g, eps, weight_offset)
    return torch.nn.functional.silu(_product(h, Wg)) * _product(h, Wu)
