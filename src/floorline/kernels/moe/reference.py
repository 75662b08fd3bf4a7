"""The expert layer in plain torch, an expert at a time, in fp32."""

import torch
from torch import Tensor

from floorline.kernels.formats.experts import apply_scales
from floorline.kernels.formats.numbers import decode_e2m1


def _project(rows: Tensor, expert: int, w: Tensor, w_scale: Tensor, bias: Tensor | None) -> Tensor:
    product = rows @ apply_scales(decode_e2m1(w[expert].view(torch.uint8)), w_scale[expert].view(torch.uint8)).T
    return product if bias is None else product + bias[expert]


def moe(
    *,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w13: Tensor,
    w13_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    out, inner = torch.zeros(x.shape, dtype=torch.float32, device=x.device), w13.shape[1] // 2
    for expert in ids[(ids >= 0) & (ids < len(w13))].unique().tolist():
        chosen = ids == expert
        tokens = chosen.any(1)
        both = _project(x[tokens].float(), expert, w13, w13_scale, w13_bias)
        gate, up = (both[:, 0::2], both[:, 1::2]) if interleaved else (both[:, :inner], both[:, inner:])
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        hidden = gate * torch.sigmoid(alpha * gate) * (up + up_offset)
        shares = weights.float().where(chosen, 0).sum(1, keepdim=True)
        out[tokens] += shares[tokens] * _project(hidden, expert, w2, w2_scale, w2_bias)
    return out
