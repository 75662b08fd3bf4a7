"""The definition, in fp32, a row at a time."""

import math

import torch
from torch import Tensor


def row_scores(q: Tensor, k_cache: Tensor, page_numbers: Tensor, length: int) -> Tensor:
    pages, page_size, _, size = k_cache.shape
    block = torch.arange(min(max(length, 0), len(page_numbers) * page_size), device=q.device)
    page = page_numbers[block // page_size].long()
    exists = (page >= 0) & (page < pages)
    products = k_cache[page[exists], block[exists] % page_size, 0].float() @ q.float().T
    scores = torch.zeros(len(block), dtype=torch.float32, device=q.device)
    scores[exists] = torch.where(products > 0, products, 0.0).sum(1) / math.sqrt(size)
    return scores


def qsa_index_topk(*, q: Tensor, k_cache: Tensor, page_table: Tensor, context_lens: Tensor) -> Tensor:
    block_indices = torch.full((len(q), 512), -1, dtype=torch.int32, device=q.device)
    for row, length in enumerate(context_lens.tolist()):
        best = row_scores(q[row], k_cache, page_table[row], length).argsort(descending=True, stable=True)[:512]
        block_indices[row, : len(best)] = best.sort().values
    return block_indices
