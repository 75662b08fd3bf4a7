"""Wan's self-attention, with q and k rotated in one pass each. The attention itself goes through the backend."""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, _get_qkv_projections
from torch import Tensor

from floorline.integrations.diffusers.declining import unfit
from floorline.integrations.diffusers.processors import WithBackend, rotate


class Processor(WithBackend):
    DISPLACES = (WanAttnProcessor,)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        plain = encoder_hidden_states is None and self._parallel_config is None and self.handle.enabled
        if not plain or rotary_emb is None or len(rotary_emb[0]) > 1 or unfit([hidden_states], attn.parameters()):
            return self.stock(attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb)
        q, k, v = _get_qkv_projections(attn, hidden_states, None)
        q, k, v = (x.to(v.dtype).unflatten(2, (attn.heads, -1)) for x in (attn.norm_q(q), attn.norm_k(k), v))
        cos, sin = rotary_emb  # each [1, tokens, 1, size], with every value twice
        turns = torch.stack([cos[0, :, 0, ::2], sin[0, :, 0, 1::2]], -1).flatten(1).float()
        q, k = rotate(q, None, turns), rotate(k, None, turns)
        out = dispatch_attention_fn(q, k, v, attention_mask, backend=self._attention_backend)
        return attn.to_out[1](attn.to_out[0](out.flatten(2)))
