"""The definition, in fp32, a row at a time."""

import math

import torch
from torch import Tensor


def qsa_sparse_gqa_decode(
    *,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    block_indices: Tensor,
    seq_lens: Tensor,
    sm_scale: float | None = None,
) -> Tensor:
    pages, page_size, kv_heads, size = k_cache.shape
    output = torch.zeros(q.shape, dtype=torch.float32, device=q.device)
    within = torch.arange(4, device=q.device)
    for row, length in enumerate(seq_lens.long().clamp(0, page_table.shape[1] * page_size).tolist()):
        blocks = block_indices[row].long()
        blocks = blocks[(blocks >= 0) & (blocks < length // 4)]
        tokens = torch.cat([(4 * blocks[:, None] + within).flatten(), length // 4 * 4 + within[: length % 4]])
        page = page_table[row, tokens // page_size].long()
        exists = (page >= 0) & (page < pages)
        keys, values = (cache[page[exists], tokens[exists] % page_size].float() for cache in (k_cache, v_cache))
        scores = torch.einsum("hgd,thd->hgt", q[row].float().unflatten(0, (kv_heads, -1)), keys)
        weights = torch.softmax(scores * (sm_scale or 1 / math.sqrt(size)), dim=-1)
        output[row] = torch.einsum("hgt,thd->hgd", weights, values).flatten(0, 1)
    return output
