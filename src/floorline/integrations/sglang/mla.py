"""DeepSeek-V4's sparse attention, in place of the two FlashMLA calls that SGLang makes on Hopper."""

import math
from typing import Any

import torch
from torch import Tensor

from floorline import ops
from floorline.integrations.sglang.hooks import decline_if, instead_of

INTERFACE = "sglang.kernels.ops.attention.flash_mla_interface"
HEAD_SIZE, V4_TOKEN_BYTES = 512, 584


@instead_of(f"{INTERFACE}.flash_mla_sparse_fwd", "sparse_mla_prefill")
def prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = HEAD_SIZE,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    use_legacy: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """With `use_legacy`, the largest scores and the log-sum-exp are returned in base 2."""
    decline_if({q.shape[2], d_v} != {HEAD_SIZE} or kv.shape[1] != 1, "not DeepSeek-V4's heads")
    output, lse, max_logits = ops.sparse_mla_prefill(
        q,
        kv[:, 0],
        indices[:, 0],
        sink=attn_sink,
        length=topk_length,
        sm_scale=sm_scale,
        return_lse=True,
        return_max_logits=True,
    )
    if use_legacy:
        torch._foreach_mul_([max_logits, lse], math.log2(math.e))
    return output, max_logits, lse


@instead_of(f"{INTERFACE}.flash_mla_with_kvcache", "mixed_mla_decode")
def decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    kv_format: str | None = None,
    *,
    use_legacy: bool = True,
    heads_per_group: int = 0,
) -> tuple[Tensor, Tensor]:
    """The schedule's two arguments are FlashMLA's own business, and a sparse call reads no table or lengths."""
    decline_if(indices is None or causal or descale_q is not None or descale_k is not None, "dense attention")
    assert indices is not None
    caches = k_cache, k_cache if extra_k_cache is None else extra_k_cache  # a layer may have its window alone
    is_v4 = all(cache.shape[2:] == (1, V4_TOKEN_BYTES) for cache in caches) and head_dim_v == HEAD_SIZE
    decline_if(not (is_v4 and is_fp8_kvcache and use_legacy) or kv_format, "not DeepSeek-V4's cache")
    decline_if(q.shape[1] != 1 or heads_per_group, "several tokens a row")
    extra = indices[:, :, :0] if extra_indices_in_kvcache is None else extra_indices_in_kvcache
    window, compressed = (cache[:, :, 0].view(torch.uint8) for cache in caches)
    output, lse = ops.mixed_mla_decode(
        q[:, 0],
        window,
        compressed,
        indices[:, 0],
        extra[:, 0],
        sink=attn_sink,
        length8=topk_length,
        length4=extra_topk_length,
        sm_scale=softmax_scale,
        layout="split",
        return_lse=True,
    )
    return output[:, None], lse[:, :, None]


HOOKS = (prefill, decode)
