"""The definitions, in fp32."""

import torch
from torch import Tensor


def rmsnorm_gemv(*, x: Tensor, g: Tensor, W: Tensor, eps: float = 1e-5) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        factor = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
        return (x.float() * factor * g.float()) @ W.float().T


def swiglu_gemv(*, xh: Tensor, Wg: Tensor, Wu: Tensor) -> Tensor:
    with torch.autocast(xh.device.type, enabled=False):
        return torch.nn.functional.silu(xh.float() @ Wg.float().T) * (xh.float() @ Wu.float().T)
