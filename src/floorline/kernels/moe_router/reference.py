"""The router in plain torch, in fp32."""

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**26  # of x and of the scores, in fp32 at a time


def scores_of(x: Tensor, weight: Tensor) -> Tensor:
    """Return [M, E]. bf16 and fp16 values are exact in TF32, so that setting changes nothing."""
    z = x.float() @ weight.float().T
    return torch.where(z > 20, z, z.exp().log1p()).sqrt()


def moe_router(
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    top_k: int = 6,
    scale: float = 1.0,
    scoring: str = "sqrt_softplus",
) -> tuple[Tensor, Tensor]:
    ids, weights, softmax = [], [], scoring == "softmax"
    for tokens in x.split(max(1, CHUNK_ELEMENTS // max(weight.shape))):
        scores = tokens.float() @ weight.float().T if softmax else scores_of(tokens, weight)
        biased = scores if bias is None else scores + bias
        ranking = biased.nan_to_num(torch.inf, torch.inf, -torch.inf)
        best = ranking.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
        picked = (biased if softmax else scores).gather(1, best)
        ids.append(best.int())
        weights.append((picked.softmax(1) if softmax else picked / (picked.sum(1, keepdim=True) + 1e-20)) * scale)
    return torch.cat(ids), torch.cat(weights)
