"""The LTX-2.5 decoder on `neighborhood_attention_3d`."""

from typing import Any

import torch
from diffusers.models.autoencoders.ltx2_diffusion_decoder import (
    LTX2VideoVaeNeighborhoodAttnProcessor,
    LTX2VideoVaeNeighborhoodNattenProcessor,
    LTX2VideoVaeRotaryPosEmbed3D,
)
from torch import Tensor

from floorline import ops
from floorline.integrations.diffusers.declining import unfit
from floorline.integrations.diffusers.processors import Displacing, rotate

_frequencies = LTX2VideoVaeRotaryPosEmbed3D._inv_freqs


def _project(attn: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Do what `project_qkv` does, which takes longer than all the rest of a layer."""
    shape, device = (*hidden_states.shape[:4], attn.heads, attn.head_dim), hidden_states.device
    along_t, along_y, _ = split = attn.rope.rope_dim_split
    positions = torch.arange(sum(shape[1:4]), device=device)
    angles = positions[:, None] * torch.cat([_frequencies(attn.rope, channels, device) for channels in split])
    turns, starts = torch.stack([angles.cos(), angles.sin()], -1).flatten(1), (along_t, along_t + along_y)
    q = rotate(attn.to_q(hidden_states).view(shape), attn.norm_q, turns, starts, attn.scale)
    k = rotate(attn.to_k(hidden_states).view(shape), attn.norm_k, turns, starts)
    return q, k, attn.to_v(hidden_states).view(shape)


class Processor(Displacing):
    """No subclass of the flex processor, or the model would build its mask, of up to 167 GiB."""

    DISPLACES = (LTX2VideoVaeNeighborhoodAttnProcessor, LTX2VideoVaeNeighborhoodNattenProcessor)

    def __call__(self, attn: Any, hidden_states: Tensor, block_mask: Any = None) -> Tensor:
        reason = unfit([hidden_states], attn.parameters())
        if attn.head_dim > 128 or not all(size % 2 for size in attn.kernel_size):
            reason = "an even window, or a head size over 128"
        if not self.serves("neighborhood_attention_3d", reason):
            return self.stock(attn, hidden_states, block_mask)
        out = ops.neighborhood_attention_3d(*_project(attn, hidden_states), attn.kernel_size, scale=1.0)
        return attn.to_out[0](out.flatten(4))
