"""Wan's self-attention, with q and k normed and rotated in one pass. The attention itself goes through the backend."""

from typing import Any

from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, _get_qkv_projections
from torch import Tensor

from floorline.integrations.diffusers.processors import Tables, WithBackend, rotate_rows


class Processor(WithBackend):
    DISPLACES = (WanAttnProcessor,)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Tables | None = None,
    ) -> Tensor:
        if encoder_hidden_states is not None or rotary_emb is None or not self.rotates(attn, hidden_states):
            return self.stock(attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb)
        q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in _get_qkv_projections(attn, hidden_states, None))
        q, k = rotate_rows([q, k], [attn.norm_q, attn.norm_k], rotary_emb)
        out = dispatch_attention_fn(q, k, v, attention_mask, backend=self._attention_backend)
        return attn.to_out[1](attn.to_out[0](out.flatten(2)))
