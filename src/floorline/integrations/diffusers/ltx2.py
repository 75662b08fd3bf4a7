"""LTX-2's rotated attentions, with q and k normed and rotated in one pass. The attention goes through the backend."""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_ltx2 import LTX2AudioVideoAttnProcessor, LTX2PerturbedAttnProcessor
from torch import Tensor

from floorline.integrations.diffusers.processors import Tables, WithBackend, rotate_rows

_TABLE_NDIM = {"interleaved": 3, "split": 4}  # by `rope_type`


def _rotate(attn: Any, xs: list[Tensor], norms: list[Any], tables: Tables) -> list[Tensor]:
    """Rotate [batch, tokens, channels]. Split tables are [batch, heads, tokens, pairs], with heads of their own."""
    interleaved = attn.rope_type == "interleaved"
    cos, sin = (each.unflatten(2, (attn.heads, -1)) if interleaved else each.transpose(1, 2) for each in tables)
    rotated = rotate_rows([x.unflatten(2, (cos.shape[2], -1)) for x in xs], norms, (cos, sin), interleaved)
    return [x.flatten(2) for x in rotated]


class Processor(WithBackend):
    DISPLACES = (LTX2AudioVideoAttnProcessor, LTX2PerturbedAttnProcessor)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: Tables | None = None,
        key_rotary_emb: Tables | None = None,
        perturbation_mask: Tensor | None = None,
        all_perturbed: Any = None,
    ) -> Tensor:
        plain = attention_mask is None and perturbation_mask is None and not all_perturbed
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        known = query_rotary_emb is not None and query_rotary_emb[0].ndim == _TABLE_NDIM.get(attn.rope_type)
        if query_rotary_emb is None or not (plain and known and self.rotates(attn, hidden_states, context)):
            others = (encoder_hidden_states, attention_mask, query_rotary_emb, key_rotary_emb)
            perturbing = (perturbation_mask, all_perturbed) if type(self.stock) is LTX2PerturbedAttnProcessor else ()
            return self.stock(attn, hidden_states, *others, *perturbing)

        q, k, v = attn.to_q(hidden_states), attn.to_k(context), attn.to_v(context)
        if key_rotary_emb is None and q.shape == k.shape:
            q, k = _rotate(attn, [q, k], [attn.norm_q, attn.norm_k], query_rotary_emb)
        else:
            (q,) = _rotate(attn, [q], [attn.norm_q], query_rotary_emb)
            (k,) = _rotate(attn, [k], [attn.norm_k], key_rotary_emb or query_rotary_emb)
        q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in (q, k, v))
        out = dispatch_attention_fn(q, k, v, backend=self._attention_backend)
        if attn.to_gate_logits is not None:
            out = out * (2.0 * torch.sigmoid(attn.to_gate_logits(hidden_states)))[..., None]
        return attn.to_out[1](attn.to_out[0](out.flatten(2)))
