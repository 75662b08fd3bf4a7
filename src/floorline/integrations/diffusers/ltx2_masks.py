"""LTX-2's text masks, in a form that shows the backend that they only hide keys.

The model would turn each into a bias of -10000 and copy it for every head, and a backend could not tell that from any
other bias without waiting for the GPU.
"""

from typing import Any

import torch
from diffusers import LTX2VideoTransformer3DModel
from diffusers.models.transformers.transformer_ltx2 import LTX2Attention
from torch import Tensor, nn

from floorline.integrations.handle import Handle


def _valid(mask: Tensor) -> Tensor:
    return (mask == mask.amax(1, keepdim=True))[:, None]  # the same bias on every key hides none


def _as_padding(mask: Tensor) -> Tensor | None:
    """Return a mask of weights as boolean [batch, 1, keys], or None if it hides nothing, or as it is if it has others.

    Outside compiled code and CUDA graphs this waits for the GPU, once a forward pass. The pipeline's masks hide
    nothing, and the kernels without one are the fastest.
    """
    if torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return mask if mask.is_floating_point() else _valid(mask)
    host = mask.cpu()  # one copy costs less than a launch for each comparison
    if not ((host == 0) | (host == 1)).all():
        return mask
    return None if _valid(host).all() else _valid(mask)


def _before_forward(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if getattr(model, "_parallel_config", None) is not None:  # whose plan splits these masks, and expects them 2D
        return args, kwargs
    video, audio = (kwargs.get(name) for name in ("encoder_attention_mask", "audio_encoder_attention_mask"))
    kwargs = dict(kwargs)
    if video is not None and video.ndim == 2:
        kwargs["encoder_attention_mask"] = _as_padding(video)
    if audio is not None and audio.ndim == 2:
        kwargs["audio_encoder_attention_mask"] = (
            kwargs["encoder_attention_mask"] if audio is video else _as_padding(audio)
        )
    return args, kwargs


class _ForEachHead:
    """Stands in for `prepare_attention_mask`, and broadcasts a boolean mask where that would copy it."""

    def __init__(self, heads: int) -> None:
        self.heads = heads

    def __call__(self, mask: Tensor, keys: int, batch: int) -> Tensor:
        if mask.dtype == torch.bool and mask.shape == (batch, 1, keys):
            return mask[:, None].expand(-1, self.heads, -1, -1)
        return LTX2Attention.prepare_attention_mask(self, mask, keys, batch)  # which reads only `heads`


def serve(module: nn.Module, handle: Handle) -> None:
    if isinstance(module, LTX2VideoTransformer3DModel):
        handle.on_disable(module.register_forward_pre_hook(_before_forward, with_kwargs=True).remove)
    elif isinstance(module, LTX2Attention):
        handle.patch(module, "prepare_attention_mask", _ForEachHead(module.heads))
