"""The definitions, in fp32, a few rows at a time."""

import itertools
import math

import torch
from torch import Tensor

SCORES_AT_ONCE = 2**27


def attend_below(q: Tensor, k: Tensor, v: Tensor, reach: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """One sequence, in which row i sees the first reach[i] keys. Gives the output and the log-sum-exp [heads, rows]."""
    rows, heads, size = q.shape
    queries = q.float().unflatten(1, (k.shape[1], -1)).permute(1, 2, 0, 3) * (size**-0.5 if scale is None else scale)
    keys, values = k.float().permute(1, 2, 0), v.float().transpose(0, 1)
    output, lse = torch.zeros_like(queries), queries.new_full(queries.shape[:3], -math.inf)
    step, limits = max(1, SCORES_AT_ONCE // max(1, heads * len(k))), reach.tolist()
    for first in range(sum(limit == 0 for limit in limits), rows, step):
        some, nearest, furthest = slice(first, first + step), limits[first], limits[min(first + step, rows) - 1]
        scores = (queries[:, :, some].flatten(1, 2) @ keys[..., :furthest]).unflatten(1, (queries.shape[1], -1))
        scores[..., nearest:].masked_fill_(
            torch.arange(nearest, furthest, device=q.device) >= reach[some, None], -math.inf
        )
        top = scores.amax(-1, keepdim=True)
        total = scores.sub_(top).exp_().sum(-1, keepdim=True)
        output[:, :, some] = (scores.flatten(1, 2) @ values[:, :furthest]).unflatten(1, scores.shape[1:3]) / total
        lse[:, :, some] = (top + total.log())[..., 0]
    return output.flatten(0, 1).transpose(0, 1), lse.flatten(0, 1)


def _sequence(q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool) -> tuple[Tensor, Tensor]:
    behind = torch.arange(len(q), device=q.device).flip(0) * causal
    return attend_below(q, k, v, (len(k) - behind).clamp(min=0), scale)


def batched(q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool) -> tuple[Tensor, Tensor]:
    output = torch.empty(q.shape, device=q.device)
    lse = output.new_empty(len(q), q.shape[2], q.shape[1])
    for b in range(len(q)):
        output[b], lse[b] = _sequence(q[b], k[b], v[b], scale, causal)
    return output, lse


def packed(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, cu_seqlens_k: Tensor, scale: float | None, causal: bool
) -> tuple[Tensor, Tensor]:
    output = torch.zeros(q.shape, device=q.device)
    lse = output.new_full((q.shape[1], len(q)), -math.inf)
    spans = (
        itertools.starmap(slice, itertools.pairwise(cu.clamp(min=0).tolist())) for cu in (cu_seqlens, cu_seqlens_k)
    )
    for rows, keys in zip(*spans, strict=True):
        output[rows], lse[:, rows] = _sequence(q[rows], k[keys], v[keys], scale, causal)
    return output, lse


def dense(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    return batched(q, k, v, scale, False)[0]


def reaches(image_ids: Tensor) -> Tensor:
    """How many keys each token sees: up to itself, or to its image's end."""
    last = torch.ones_like(image_ids, dtype=torch.bool)
    last[:-1] = (image_ids[:-1] < 0) | (image_ids[:-1] != image_ids[1:])
    ends = last.nonzero()[:, 0]
    return ends[torch.searchsorted(ends, torch.arange(len(last), device=last.device))] + 1


def block_causal(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    image_ids: Tensor,
    k_prefix: Tensor | None = None,
    v_prefix: Tensor | None = None,
    key_valid: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    if k_prefix is not None and v_prefix is not None:
        k, v = torch.cat([k_prefix, k], 1), torch.cat([v_prefix, v], 1)
    output, reach = torch.empty(q.shape, device=q.device), reaches(image_ids)[len(image_ids) - q.shape[1] :]
    for b in range(len(q)):
        kept = torch.ones_like(image_ids, dtype=torch.bool) if key_valid is None else key_valid[b]
        output[b] = attend_below(q[b], k[b, kept], v[b, kept], kept.cumsum(0)[reach - 1], scale)[0]
    return output
