"""The attention that a diffusion model's benchmark races, put into the model."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor

from floorline.integrations.diffusers.backend import register
from floorline.kernels.neighborhood import peers, reference
from floorline.kernels.peers import FA3, NATTEN

Attend = Callable[[Tensor, Tensor, Tensor, tuple[int, int, int], float], Tensor]


@torch.library.custom_op("floorline_peers::flash_attention_3", mutates_args=())
def _flash_attention_3(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    from sgl_kernel.flash_attn import flash_attn_with_kvcache

    return flash_attn_with_kvcache(q, k, v, softmax_scale=scale, num_splits=0)


_flash_attention_3.register_fake(lambda q, k, v, scale: q.new_empty(q.shape))


def _fa3(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, scale: float | None = None) -> Tensor:
    if attn_mask is not None:  # which it cannot take
        return dispatch_attention_fn(query, key, value, attn_mask, scale=scale, backend=AttentionBackendName.NATIVE)
    return _flash_attention_3(query, key, value, scale)


def backends(device: torch.device) -> tuple[dict[str, AttentionBackendName], list[str]]:
    """Return a transformer's peers as diffusers' backends, and notes of those that are missing."""
    if device.type != "cuda":
        return {"diffusers, native": AttentionBackendName.NATIVE}, []
    found = {"diffusers, cuDNN": AttentionBackendName._NATIVE_CUDNN}
    if importlib.util.find_spec(FA3.package) is None or torch.cuda.get_device_capability(device) != (9, 0):
        return found, [f"FlashAttention-3 was not run: it needs Hopper and {FA3.requirement}."]
    return found | {"diffusers, FlashAttention-3": register("floorline_peer_fa3", _fa3)}, []


def definition(q: Tensor, k: Tensor, v: Tensor, window: tuple[int, int, int], scale: float) -> Tensor:
    return reference.attend(q=q, k=k, v=v, kt=window[0], ky=window[1], kx=window[2], scale=scale).to(q.dtype)


def _prepared_once(prepare: Callable[..., Callable[..., Tensor]]) -> Attend:
    """Build a peer's masks, or choose its tiles, once for each grid and window."""
    prepared = {}

    @torch.compiler.disable
    def attend(q: Tensor, k: Tensor, v: Tensor, window: tuple[int, int, int], scale: float) -> Tensor:
        if (q.shape, window) not in prepared:
            prepared[q.shape, window] = prepare(q, k, v, window, scale)
        return prepared[q.shape, window](q, k, v)

    return attend


def neighborhoods(device: torch.device) -> tuple[dict[str, Attend], list[str]]:
    """Return the decoder's peers, and notes of those that are missing."""
    if device.type != "cuda":
        return {"diffusers, plain torch": definition}, []
    found = {"diffusers, flex_attention in tile order": _prepared_once(peers.flex)}
    notes = ["diffusers' own flex_attention processor is not run: its mask over all pairs of tokens does not fit."]
    if importlib.util.find_spec(NATTEN.package) is None:
        return found, [*notes, f"NATTEN was not run: it needs {NATTEN.requirement}."]
    return found | {"diffusers, NATTEN": _prepared_once(peers.natten)}, notes


def _process(attend: Attend, attn: Any, hidden_states: Tensor, block_mask: None = None) -> Tensor:
    q, k, v = attn.project_qkv(hidden_states)
    return attn.to_out[0](attend(q, k, v, attn.kernel_size, 1.0).flatten(4))


def with_neighborhood(decoder: Any, attend: Attend) -> Any:
    """Give the decoder what diffusers' NATTEN processor does, with `attend` for its attention."""
    decoder.set_attn_processor(functools.partial(_process, attend))
    return decoder
