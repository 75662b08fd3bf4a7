"""Qwen-Image 2.1 on `block_causal_attention`: one call for the first step, and later the prefix read in place."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage21 import (
    QwenImage21AttnProcessor,
    QwenImage21FlexAttnProcessor,
    _qwenimage21_prepare_qkv,
)
from torch import Tensor, nn

from floorline import ops
from floorline.integrations.diffusers.declining import unfit, untuned
from floorline.integrations.handle import Handle

Segments = list[tuple[int, int, bool]]  # of the prefix: start, end, and whether it is text


def _image_ids(segments: Segments, tokens: int, device: torch.device) -> Tensor:
    """Number the images. What follows the last segment is the image being made."""
    ids = torch.full((tokens,), len(segments), dtype=torch.int32, device=device)
    for number, (start, end, is_text) in enumerate(segments):
        ids[start:end].fill_(-1 if is_text else number)
    return ids


class Processor(QwenImage21AttnProcessor):
    """It displaces the flex processor too. The model then builds no block mask, so declined calls go by segments."""

    def __init__(self, handle: Handle, stock: Any) -> None:
        self.handle, self._attention_backend, self._parallel_config = (
            handle,
            stock._attention_backend,
            stock._parallel_config,
        )

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        attention_mask: Any = None,
        rotary_emb: Tensor | None = None,
        layer_cache: Any = None,
        kv_cache_mode: str | None = None,
        cache_write_slice: slice | None = None,
        segments: Segments | None = None,
        key_valid: Tensor | None = None,
    ) -> Tensor:
        cached = kv_cache_mode == "cached" and layer_cache is not None
        reason = unfit([hidden_states], attn.parameters()) or untuned(
            hidden_states.device, attn.inner_dim // attn.heads
        )
        if self._parallel_config is not None:
            reason = "context parallelism"
        elif segments is None and not cached:
            reason = "a call with neither segments nor a cache"
        if reason or not self.handle.enabled:
            if reason:
                self.handle.decline(reason)
            cache = (layer_cache, kv_cache_mode, cache_write_slice)
            return super().__call__(attn, hidden_states, attention_mask, rotary_emb, *cache, segments, key_valid)

        self.handle.serve("block_causal_attention")
        written = None if cached else layer_cache  # given a cache to read, it would concatenate the prefix
        q, k, v, tokens = _qwenimage21_prepare_qkv(
            attn, hidden_states, rotary_emb, written, kv_cache_mode, cache_write_slice
        )
        k_prefix = v_prefix = None
        if cached:
            k_prefix, v_prefix = layer_cache.get()
            tokens += k_prefix.shape[1]
            key_valid = None if attention_mask is None else attention_mask[:, 0, 0]
        ids = _image_ids(segments or [], tokens, q.device)
        out = ops.block_causal_attention(q, k, v, ids, k_prefix=k_prefix, v_prefix=v_prefix, key_valid=key_valid)
        return attn.to_out[1](attn.to_out[0](out.flatten(2)))


def processor_for(layer: nn.Module, handle: Handle) -> Processor | None:
    known = (QwenImage21AttnProcessor, QwenImage21FlexAttnProcessor, Processor)
    return Processor(handle, layer.processor) if type(layer.processor) in known else None
