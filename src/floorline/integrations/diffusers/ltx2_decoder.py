"""The LTX-2.5 decoder on `neighborhood_attention_3d`, with the norm and rotation of q and k in one pass each."""

from typing import Any

import torch
from diffusers.models.autoencoders.ltx2_diffusion_decoder import (
    LTX2VideoVaeNeighborhoodAttnProcessor,
    LTX2VideoVaeNeighborhoodNattenProcessor,
    LTX2VideoVaeRotaryPosEmbed3D,
)
from torch import Tensor, nn

from floorline import ops, step_ops
from floorline.integrations.diffusers.declining import unfit
from floorline.integrations.handle import Handle

_frequencies = LTX2VideoVaeRotaryPosEmbed3D._inv_freqs


def _can_fuse(attn: Any, device: torch.device) -> bool:
    """Return whether the norms and the rotation are the stock ones, and the norms' weights have not been offloaded."""
    norms = (attn.norm_q, attn.norm_k)
    return type(attn.rope) is LTX2VideoVaeRotaryPosEmbed3D and all(
        type(norm) is nn.RMSNorm and norm.weight.device == device and norm.weight.element_size() > 1 for norm in norms
    )


def _project(attn: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Do what `project_qkv` does, whose slices and fp32 copies take longer than all the rest of a layer."""
    shape, device = (*hidden_states.shape[:4], attn.heads, attn.head_dim), hidden_states.device
    along_t, along_y, _ = split = attn.rope.rope_dim_split
    frequencies = torch.cat([_frequencies(attn.rope, channels, device) for channels in split])
    angles = (
        torch.arange(torch.sym_max(shape[1], torch.sym_max(shape[2], shape[3])), device=device)[:, None] * frequencies
    )
    turns = torch.stack([angles.cos(), angles.sin()], -1).flatten(1)

    def rotated(linear: Any, norm: Any, scale: float) -> Tensor:
        starts = (along_t, along_t + along_y)
        return step_ops.axial_rope(
            linear(hidden_states).view(shape), norm.weight, turns, *starts, eps=norm.eps, scale=scale
        )

    q, k = rotated(attn.to_q, attn.norm_q, attn.scale), rotated(attn.to_k, attn.norm_k, 1.0)
    return q, k, attn.to_v(hidden_states).view(shape)


class Processor:
    """No subclass of the flex processor, or the model would build its mask, of up to 167 GiB."""

    def __init__(self, handle: Handle, stock: Any) -> None:
        self.handle, self.stock = handle, stock

    def __call__(self, attn: Any, hidden_states: Tensor, block_mask: Any = None) -> Tensor:
        reason = unfit([hidden_states], attn.parameters())
        if attn.head_dim > 128 or not all(size % 2 for size in attn.kernel_size):
            reason = "an even window, or a head size over 128"
        if reason or not self.handle.enabled:
            if reason:
                self.handle.decline(reason)
            return self.stock(attn, hidden_states, block_mask)
        self.handle.serve("neighborhood_attention_3d")
        fused = _can_fuse(attn, hidden_states.device)
        qkv = _project(attn, hidden_states) if fused else attn.project_qkv(hidden_states)
        out = ops.neighborhood_attention_3d(*qkv, attn.kernel_size, scale=1.0)  # q has been scaled
        del qkv
        return attn.to_out[0](out.flatten(4))


def processor_for(layer: nn.Module, handle: Handle) -> Processor | None:
    known = (LTX2VideoVaeNeighborhoodAttnProcessor, LTX2VideoVaeNeighborhoodNattenProcessor, Processor)
    return Processor(handle, layer.processor) if type(layer.processor) in known else None
