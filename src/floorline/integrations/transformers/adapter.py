"""`enable`, which puts floorline into one transformers model."""

from typing import Literal

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

from floorline.integrations.handle import Handle
from floorline.integrations.transformers.attention import serve_attention
from floorline.integrations.transformers.cache import Int8Cache, unwrap
from floorline.integrations.transformers.decoder import has_fast_pass
from floorline.integrations.transformers.experts import pack_experts
from floorline.integrations.transformers.forward import FastForward
from floorline.integrations.transformers.generation import Hooks
from floorline.integrations.transformers.hybrid_cache import HybridInt8Cache
from floorline.integrations.transformers.patches import Mark, replace_method


def _dynamic_cache(model: PreTrainedModel) -> Cache:
    return DynamicCache(config=model.config)


def enable(model: torch.nn.Module, *, kv_cache: Literal["int8"] | None = None) -> Handle:
    """Run a transformers model on floorline's kernels, until the handle's `disable()`. Other models are not affected.

    Any model that uses transformers' attention interface gets our attention. Llama, Mistral, Qwen2, Qwen3, Qwen3.5 and
    gpt-oss also get the fast pass: a fused prefill, and a decode step that is one CUDA graph, on the model's own
    weights. A call that cannot be served runs the stock code. The handle counts both kinds, and prints why.

    Args:
        model: which may be compiled or have PEFT adapters. Enabling it again first disables the earlier handle.
        kv_cache: "int8" makes `generate` use an `Int8Cache`, unless it is given a cache. A model that cannot have one
            is an error.
    """
    inner = unwrap(model)
    if kv_cache not in (None, "int8"):
        raise ValueError(f"kv_cache: must be None or 'int8', got {kv_cache!r}")
    int8_cache = HybridInt8Cache if has_fast_pass(inner) and type(inner).__name__.startswith("Qwen3_5") else Int8Cache
    if kv_cache:
        if not inner.can_generate():
            raise ValueError(f"kv_cache: {type(inner).__name__} does not generate, so it makes no cache")
        int8_cache(model)  # for its errors
    if earlier := vars(inner).get("_floorline"):
        earlier.handle.disable()

    handle = Handle()
    serve_attention(handle, inner)
    if not vars(inner).get("_floorline"):
        handle.patch(inner, "_floorline", Mark(handle))
    fast = FastForward(handle, int8_cache if kv_cache else _dynamic_cache) if has_fast_pass(inner) else None
    hooks = Hooks(handle, fast, int8_cache if kv_cache else None)
    if fast or kv_cache:
        replace_method(handle, inner, "_prepare_cache_for_generation", hooks.prepare_cache)
    if fast:
        pack_experts(handle, inner)
        replace_method(handle, inner, "forward", hooks.forward)
        replace_method(handle, inner, "generate", hooks.generate)
        replace_method(handle, inner, "_get_stopping_criteria", hooks.stopping_criteria)
    return handle
