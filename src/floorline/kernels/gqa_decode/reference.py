"""Attention over a KV cache in plain torch, in fp32, one sequence at a time."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

OPTIONS = (
    *("seq_lens", "k_scale", "v_scale", "page_table", "kv_indptr", "kv_indices", "sink", "dropped", "first_key"),
    *("sm_scale", "window", "softcap"),
)
_SCORES_AT_ONCE = 2**26


def _pages(
    sequence: int, page_table: Tensor | None, kv_indptr: Tensor | None, kv_indices: Tensor | None, like: Tensor
) -> Tensor:
    if kv_indptr is not None and kv_indices is not None:
        start, end = kv_indptr[sequence : sequence + 2].clamp(min=0).tolist()
        return kv_indices[start:end].long()
    return like.new_tensor([sequence], dtype=torch.int64) if page_table is None else page_table[sequence].long()


def _read(cache: Tensor, scale: Tensor | None, page: Tensor, offset: Tensor) -> Tensor:
    values = cache[page, offset].float()
    if scale is None:
        return values
    if scale.ndim < 2:
        return values * scale.reshape(-1, 1)
    return values * (scale if scale.ndim == 2 else scale[page, offset // (cache.shape[1] // scale.shape[1])]).float()


def _double(half: Tensor, dtype: torch.dtype) -> Tensor:
    """Double a result, and clamp it to the range of `dtype` if the codes' rounding may be what took it beyond."""
    limit = torch.finfo(dtype).max / 2
    return 2 * torch.where(half.abs() * (1 - 1 / 32) <= limit, half.clamp(-limit, limit), half)


def attend_rows(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    bounds: list[int],
    *,
    seq_lens: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    kv_indices: Tensor | None = None,
    sink: Tensor | None = None,
    dropped: Tensor | None = None,
    first_key: Tensor | None = None,
    sm_scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp in base e. Sequence b's newest tokens are `q[bounds[b]:bounds[b + 1]]`."""
    pages, page_size, kv_heads, size = k_cache.shape
    queries, scale = q.float().unflatten(1, (kv_heads, -1)), size**-0.5 if sm_scale is None else sm_scale
    sinks = (q.new_full(q.shape[1:2], -math.inf) if sink is None else sink).float().reshape(1, kv_heads, -1)
    output, lse = torch.zeros_like(queries), sinks.repeat(len(q), 1, 1)
    if k_scale is not None and v_scale is not None:  # halved, since the code of bf16's largest value overflows fp32
        k_scale, v_scale, scale = k_scale.float() / 2, v_scale.float() / 2, 2 * scale
    for b, (start, end) in enumerate(itertools.pairwise(bounds)):
        if end <= start:
            continue
        numbers = _pages(b, page_table, kv_indptr, kv_indices, q)
        length = len(numbers) * page_size
        length = length if seq_lens is None else min(max(int(seq_lens[b]), 0), length)
        newest = torch.arange(length - (end - start), length, device=q.device)
        first = max(0 if first_key is None else int(first_key[b]), length - len(newest) + 1 - (window or length), 0)
        position = torch.arange(min(first, length), length, device=q.device)
        page = numbers[position // max(page_size, 1)]
        position, page = (each[(page >= 0) & (page < pages)] for each in (position, page))
        offset = position % max(page_size, 1)
        keys, values = _read(k_cache, k_scale, page, offset), _read(v_cache, v_scale, page, offset)
        for own in newest.split(max(1, _SCORES_AT_ONCE // (q.shape[1] * max(len(keys), 1)))):
            rows, distance = own - length + end, own[:, None, None, None] - position
            scores = torch.einsum("thgd,nhd->thgn", queries[rows], keys) * scale
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            scores.masked_fill_((distance < 0) | (distance >= (window or length)), -math.inf)
            scores = torch.cat([scores, lse[rows][..., None]], -1)
            lse[rows] = scores.logsumexp(-1)
            probs = scores.softmax(-1)[..., :-1].masked_fill(lse[rows][..., None].isneginf(), 0)
            output[rows] = torch.einsum("thgn,nhd->thgd", probs, values)
        if dropped is not None and dropped[b] != 0:
            output[start:end] = lse[start:end] = math.nan
    return (output if v_scale is None else _double(output, q.dtype)).flatten(1, 2), lse.flatten(1, 2)


def attend(q: Tensor, k_cache: Tensor, v_cache: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Do `attend_rows` for `q` [B, Hq, D] or [B, T, Hq, D]."""
    bounds = [b * (1 if q.ndim == 3 else q.shape[1]) for b in range(len(q) + 1)]
    output, lse = attend_rows(q.flatten(0, -3), k_cache, v_cache, bounds, **options)
    return output.reshape(q.shape), lse.reshape(q.shape[:-1])


def store(args: Any, output: Tensor, lse: Tensor) -> None:
    """Fill a call's outputs."""
    args.output.copy_(output)
    if args.lse is not None:
        args.lse.copy_(lse / math.log(2) if args.lse_base2 else lse)


def contiguous(
    *,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    sm_scale: float | None = None,
) -> Tensor:
    return attend(q, k_cache, v_cache, k_scale=k_scale, v_scale=v_scale, sm_scale=sm_scale)[0]


def paged(
    *,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor | None = None,
    seq_lens: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    sm_scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp in base 2."""
    if kv_last_page_len is not None:
        seq_lens = (kv_indptr.diff() - 1) * k_cache.shape[1] + kv_last_page_len
    tensors = {"kv_indptr": kv_indptr, "kv_indices": kv_indices, "k_scale": k_scale, "v_scale": v_scale}
    output, lse = attend(q, k_cache, v_cache, seq_lens=seq_lens, sm_scale=sm_scale, window=None, **tensors)
    return output, lse / math.log(2)
