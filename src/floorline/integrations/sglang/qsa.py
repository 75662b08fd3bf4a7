"""Qwen's sparse attention in decode: the indexer, and attention over the blocks that it picks."""

from typing import Any

from sglang.srt.layers.attention.qsa.kernel import expand_qsa_block_indices
from torch import Tensor

from floorline import ops
from floorline.integrations.sglang.hooks import decline_if, instead_of

BLOCKS, BLOCK_TOKENS = 512, 4


@instead_of("sglang.srt.layers.attention.qsa.qsa_indexer.QSAIndexer.select_decode_tokens", "qsa_index_topk")
def select(
    self: Any,
    q: Tensor,
    compressed_cache: Tensor,
    compressed_page_table: Tensor,
    compressed_lengths: Tensor,
    max_model_len: int,
    query_positions: Tensor,
    sequence_lengths: Tensor,
    defer_expansion: bool = False,
    rows_per_request: int = 1,
) -> Tensor:
    """Heads past `index_n_heads` are padding. `rows_per_request` only says which rows may share their loads."""
    decline_if(self.block_topk != BLOCKS, f"not {BLOCKS} blocks")
    decline_if(rows_per_request > 1, "speculative verification")
    blocks = ops.qsa_index_topk(q[:, : self.index_n_heads], compressed_cache, compressed_page_table, compressed_lengths)
    if defer_expansion:
        return blocks
    return expand_qsa_block_indices(blocks, query_positions, sequence_lengths, self.compress_ratio, self.token_topk)


@instead_of(
    "sglang.srt.layers.attention.qwen_sparse_attn_backend.QwenSparseAttnBackend._forward_paged_attention",
    "qsa_sparse_gqa_decode",
)
def attend(self: Any, q: Tensor, layer: Any, forward_batch: Any, topk_indices: Tensor) -> Tensor:
    decline_if(not forward_batch.forward_mode.is_decode(), "speculative verification")
    decline_if(self.compress_ratio != BLOCK_TOKENS or not self._uses_block_indices(topk_indices), "tokens, not blocks")
    decline_if(self._fp4_kv(layer.layer_id) is not None, "an FP4 cache")
    pool, metadata = self.token_to_kv_pool, self._resolve_metadata(forward_batch)
    cache, page = pool.layer_router.read(layer.layer_id), pool.qsa_compressed_page_size * BLOCK_TOKENS
    k, v = (slots[: len(slots) // page * page].unflatten(0, (-1, page)) for slots in (cache.key(), cache.value()))
    requests = metadata.row_req_pool_indices
    requests = forward_batch.req_pool_indices if requests is None else requests
    # The indexer's own page table may be stale past the last finished block, where the newest tokens lie.
    page_table = self.req_to_token_pool.req_to_token[:, ::page].index_select(0, requests) // page
    output = ops.qsa_sparse_gqa_decode(q, k, v, page_table, topk_indices, metadata.sequence_lengths, layer.scaling)
    return output.flatten(1)


HOOKS = (select, attend)
