"""Qwen-Image 2.1 on `block_causal_attention`: one call for the first step, and later the prefix read in place."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21AttnProcessor, QwenImage21FlexAttnProcessor
from torch import Tensor

from floorline import ops
from floorline.integrations.diffusers.declining import unfit, untuned
from floorline.integrations.diffusers.processors import WithBackend, rotate

Segments = list[tuple[int, int, bool]]  # of the prefix: start, end, and whether it is text


def _image_ids(segments: Segments, tokens: int, device: torch.device) -> Tensor:
    """Number the images. What follows the last segment is the image being made."""
    ids = torch.full((tokens,), len(segments), dtype=torch.int32, device=device)
    for number, (start, end, is_text) in enumerate(segments):
        ids[start:end].fill_(-1 if is_text else number)
    return ids


class Processor(WithBackend):
    """The model builds no block mask for this one, so declined calls go by segments, whichever it displaces."""

    DISPLACES = (QwenImage21AttnProcessor, QwenImage21FlexAttnProcessor)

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
        cached, size = kv_cache_mode == "cached" and layer_cache is not None, attn.inner_dim // attn.heads
        reason = unfit([hidden_states], attn.parameters()) or untuned(hidden_states.device, size)
        if self._parallel_config is not None:
            reason = "context parallelism"
        elif rotary_emb is None or (segments is None and not cached):
            reason = "a call that the model does not make"
        if not self.serves("block_causal_attention", reason) or rotary_emb is None:
            others = (attention_mask, rotary_emb, layer_cache, kv_cache_mode, cache_write_slice, segments, key_valid)
            return QwenImage21AttnProcessor.__call__(self, attn, hidden_states, *others)

        q, k, v = (linear(hidden_states).unflatten(-1, (-1, size)) for linear in (attn.to_q, attn.to_k, attn.to_v))
        turns = torch.view_as_real(rotary_emb).flatten(1).float()
        q, k = rotate(q, attn.norm_q, turns), rotate(k, attn.norm_k, turns)
        k_prefix, v_prefix, tokens = None, None, q.shape[1]
        if cached:
            k_prefix, v_prefix = layer_cache.get()
            tokens += k_prefix.shape[1]
            key_valid = None if attention_mask is None else attention_mask[:, 0, 0]
        elif layer_cache is not None and kv_cache_mode == "extract" and cache_write_slice is not None:
            layer_cache.store(k[:, cache_write_slice].clone(), v[:, cache_write_slice].clone())
        ids = _image_ids(segments or [], tokens, q.device)
        out = ops.block_causal_attention(q, k, v, ids, k_prefix=k_prefix, v_prefix=v_prefix, key_valid=key_valid)
        return attn.to_out[1](attn.to_out[0](out.flatten(2)))
