"""Attention in plain torch, in fp32, a few rows at a time."""

import itertools
import math

import torch
from torch import Tensor

SCORES_AT_ONCE = 2**27


def attend_between(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_first: Tensor,
    kv_limit: Tensor,
    scale: float | None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and lse [heads, rows] of one sequence, whose row i sees keys kv_first[i] up to kv_limit[i]."""
    rows, heads, size = q.shape
    queries = q.float().unflatten(1, (k.shape[1], -1)).permute(1, 2, 0, 3).contiguous()
    keys, values = k.float().permute(1, 2, 0), v.float().transpose(0, 1)
    output, lse = queries.new_zeros(*queries.shape[:3], v.shape[2]), queries.new_full(queries.shape[:3], -math.inf)
    step, firsts, limits = max(1, SCORES_AT_ONCE // max(1, heads * len(k))), kv_first.tolist(), kv_limit.tolist()
    for row in range(0, rows, step):
        chunk, last = slice(row, row + step), min(row + step, rows) - 1
        low, high = firsts[row], limits[last]
        if low >= high:
            continue
        scores = (queries[:, :, chunk].flatten(1, 2) @ keys[..., low:high]).unflatten(1, (queries.shape[1], -1))
        scores *= size**-0.5 if scale is None else scale  # in the queries, its rounding would part equal scores
        if softcap is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        key, early, late = torch.arange(low, high, device=q.device), firsts[last] - low, limits[row] - low
        scores[..., :early].masked_fill_(key[:early] < kv_first[chunk, None], -math.inf)
        scores[..., late:].masked_fill_(key[late:] >= kv_limit[chunk, None], -math.inf)
        blind = (kv_first[chunk] >= kv_limit[chunk])[:, None]
        row_max = scores.amax(-1, keepdim=True).masked_fill_(blind, 0)
        row_sum = scores.sub_(row_max).exp_().sum(-1, keepdim=True)
        sums = (scores.flatten(1, 2) @ values[:, low:high]).unflatten(1, scores.shape[1:3])
        output[:, :, chunk] = (sums / row_sum).masked_fill_(blind, 0)
        lse[:, :, chunk] = (row_max + row_sum.log())[..., 0]
    return output.flatten(0, 1).transpose(0, 1), lse.flatten(0, 1)


def _sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    key_valid: Tensor | None,
    window: int | None,
    sink: Tensor | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    hidden = torch.arange(len(q), device=q.device).flip(0) if causal else q.new_zeros(len(q), dtype=torch.long)
    kv_limit = (len(k) - hidden).clamp(min=0)
    kv_first = (kv_limit - min(len(k), window or len(k))).clamp(min=0)
    if key_valid is not None:
        kept_before = torch.cat([hidden.new_zeros(1), key_valid.cumsum(0)])
        k, v, kv_first, kv_limit = k[key_valid], v[key_valid], kept_before[kv_first], kept_before[kv_limit]
    output, lse = attend_between(q, k, v, kv_first, kv_limit, scale, softcap)
    if sink is None:
        return output, lse
    share = torch.sigmoid(lse - sink.float()[:, None]).masked_fill(lse.isneginf(), 0)
    return output * share.T[..., None], torch.logaddexp(lse, sink.float()[:, None])


def batched(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    key_valid: Tensor | None = None,
    window: int | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    output = torch.empty(*q.shape[:-1], v.shape[-1], device=q.device)
    lse = output.new_empty(len(q), q.shape[2], q.shape[1])
    for b in range(len(q)):
        valid = None if key_valid is None else key_valid[b]
        output[b], lse[b] = _sequence(q[b], k[b], v[b], scale, causal, valid, window, sink, softcap)
    return output, lse


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor,
    scale: float | None,
    causal: bool,
    key_valid: Tensor | None = None,
    window: int | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    output = torch.zeros(*q.shape[:-1], v.shape[-1], device=q.device)
    lse = output.new_full((q.shape[1], len(q)), -math.inf)
    if sink is not None:
        lse[:] = sink[:, None]
    spans = (
        itertools.starmap(slice, itertools.pairwise(cu.clamp(min=0).tolist())) for cu in (cu_seqlens, cu_seqlens_k)
    )
    for rows, keys in zip(*spans, strict=True):
        valid = None if key_valid is None else key_valid[keys]
        output[rows], lse[:, rows] = _sequence(q[rows], k[keys], v[keys], scale, causal, valid, window, sink, softcap)
    return output, lse


def dense(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    return batched(q, k, v, scale, False)[0]


def causal_self(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    return batched(q, k, v, scale, True)[0]


def windowed(
    q: Tensor, k: Tensor, v: Tensor, window: int, sink: Tensor | None = None, scale: float | None = None
) -> Tensor:
    return batched(q, k, v, scale, True, None, window, sink)[0]


def ragged(
    q: Tensor, k: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor, sm_scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Return packed causal attention, and its log-sum-exp as FlashInfer gives it: [tokens, heads], in base 2."""
    output, lse = packed(q, k, v, qo_indptr, kv_indptr, sm_scale, True)
    return output, (lse.T / math.log(2)).contiguous()


def kv_limits(image_ids: Tensor) -> Tensor:
    """Return how many keys each token sees: up to itself, or to its image's end."""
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
    output = torch.empty(*q.shape[:-1], v.shape[-1], device=q.device)
    limits = kv_limits(image_ids)[len(image_ids) - q.shape[1] :]
    for b in range(len(q)):
        kept = torch.ones_like(image_ids, dtype=torch.bool) if key_valid is None else key_valid[b]
        output[b] = attend_between(q[b], k[b, kept], v[b, kept], 0 * limits, kept.cumsum(0)[limits - 1], scale)[0]
    return output
