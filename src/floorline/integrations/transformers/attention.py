"""Our attention behind transformers' attention interface, for any model that uses it.

The model still gets its stock masks, so any call can go to the stock attention. A mask that is plainly causal, sliding
or padded also carries a `Pattern` that says so. One that the model has since changed carries none, and is declined.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from floorline import ops
from floorline.integrations.handle import Handle
from floorline.integrations.transformers.masks import MAX_QUERIES
from floorline.integrations.transformers.patches import Mark, replace_method

NAMES = {"sdpa": "floorline", "eager": "floorline_eager"}  # ours, by the implementation that takes declined calls
_MAX_HEAD_SIZE = 256
_STEP_HEAD_SIZES = (64, 128, 256)  # that `gqa_decode` has tuned kernels for; `attention` takes any multiple of 8
# Keywords that reach an attention function and do not change its result. The window is read from the mask.
_PASSED_ALONG = frozenset(
    {"cache", "cache_position", "position_ids", "use_cache", "sliding_window", "return_dict", "logits_to_keep"}
    | {"output_hidden_states", "output_router_logits", "num_items_in_batch", "encoder_hidden_states"}
)
_SLIDING = masking_utils.sliding_window_causal_mask_function(1)


class Pattern(NamedTuple):
    """What a mask shows: of the first `keys` keys, the valid ones, and if `causal` none past a query's own."""

    causal: bool
    window: int | None = None
    keys: int | None = None  # None for all, or for `seq_lens`
    seq_lens: Tensor | None = None  # [batch], in a step over a static cache
    key_valid: Tensor | None = None  # [batch, keys] bool
    first_key: Tensor | None = None  # [batch], if all that `key_valid` hides is left padding


def _parts(function: Any) -> tuple[Any, ...]:
    return function.__closure__[0].cell_contents


def _window(function: Any) -> int | None:
    """Return the window of a mask function that `sliding_window_causal_mask_function` made, and else None."""
    if getattr(function, "__code__", None) is not _SLIDING.__code__ or len(parts := _parts(function)) != 2:
        return None
    overlay, causal = parts
    plain = getattr(overlay, "__code__", None) is _parts(_SLIDING)[0].__code__
    return overlay.__closure__[0].cell_contents if plain and causal is masking_utils.causal_mask_function else None


def _pattern(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **others: Any,
) -> Pattern | None:
    window = _window(mask_function)
    pattern = Pattern(window is not None or mask_function is masking_utils.causal_mask_function, window)
    if not (pattern.causal or mask_function is masking_utils.bidirectional_mask_function):
        return None
    keys = q_offset + q_length - kv_offset if pattern.causal else kv_length
    if attention_mask is not None:
        valid = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if valid is None or valid.ndim != 2 or len(valid) != batch_size:
            return None
        valid = valid[:, kv_offset : kv_offset + kv_length].bool().contiguous()
        shown = valid[:, : int(keys)]
        first_key = (~shown).sum(1, dtype=torch.int32)
        only_left = not (shown[:, :-1] & ~shown[:, 1:]).any()
        if not only_left or first_key.any():
            pattern = pattern._replace(key_valid=valid, first_key=first_key if only_left else None)
    is_step = q_length <= MAX_QUERIES and (pattern.key_valid is None or pattern.first_key is not None)
    if pattern.causal and is_step and (isinstance(keys, Tensor) or keys < kv_length):
        lengths = torch.zeros(batch_size, dtype=torch.int32, device=others["device"])
        return pattern._replace(seq_lens=lengths.add_(keys))  # no number, for which compiled code would compile again
    return pattern._replace(keys=None if keys == kv_length else int(keys)) if keys <= kv_length else None


def _mask(stock: str, **arguments: Any) -> Tensor | None:
    mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[stock](**arguments)
    if mask is not None and not torch.compiler.is_compiling():
        mask = mask.contiguous()  # as `generate` does to a static cache's, which would leave the pattern behind
        mask.floorline_pattern = _pattern(**arguments | {"device": mask.device})
    return mask


def _stock_eager(module: nn.Module) -> Callable[..., Any] | None:
    """Find the function that a module's `forward` falls back on. Each model defines its own."""
    forward = inspect.unwrap(type(module).forward)
    found = [forward.__globals__.get(name) for name in forward.__code__.co_names if "eager" in name]
    return found[0] if len(found) == 1 else None


def _has_kernel(q: Tensor, v: Tensor) -> bool:
    size, value_size = q.shape[3], v.shape[3]
    if q.shape[2] <= MAX_QUERIES:
        return size == value_size and (size in _STEP_HEAD_SIZES if q.is_cuda else size <= _MAX_HEAD_SIZE)
    return max(size, value_size) <= _MAX_HEAD_SIZE and not (q.is_cuda and (size % 8 or value_size % 8))


def _declined(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, dropout: float, options: dict[str, Any]
) -> str | None:
    if not (isinstance(k, Tensor) and isinstance(v, Tensor)):
        return "an Int8Cache attends by itself"
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return "gradients"
    if dropout:
        return "dropout"
    if not (q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)):
        return "not bf16 or fp16"
    if getattr(module.config, "output_attentions", False):
        return "output_attentions"
    for name, value in options.items():
        if value is not None and value is not False and name not in _PASSED_ALONG:
            return name
    if not (q.ndim == 4 and k.shape[:3] == v.shape[:3] and len(k) == len(q) and q.numel() and k.numel()):
        return "shapes"
    if not _has_kernel(q, v):
        return "a head size with no tuned kernel"
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        return "strides"
    if q.device.type != "cpu" and not (q.is_cuda and _is_hopper(q.device)):
        return "not a Hopper GPU"
    return None


@torch.compiler.assume_constant_result
def _is_hopper(device: torch.device) -> bool:
    return _capability(device) == (9, 0)


_capability = functools.cache(torch.cuda.get_device_capability)


def _serve(handle: Handle, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scale: Any, **options: Any) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    valid = pattern.key_valid
    if pattern.keys is not None:
        k, v, valid = k[:, : pattern.keys], v[:, : pattern.keys], None if valid is None else valid[:, : pattern.keys]
    options["window"] = pattern.window
    is_step = q.shape[1] == 1 or (pattern.causal and q.shape[1] <= MAX_QUERIES)
    if is_step and (valid is None or pattern.first_key is not None):
        handle.serve("gqa_decode")
        return ops.gqa_decode(q, k, v, pattern.seq_lens, first_key=pattern.first_key, sm_scale=scale, **options)
    handle.serve("attention")
    return ops.attention(q, k, v, scale=scale, causal=pattern.causal, key_valid=valid, **options)


def _attend(
    stock: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, Any]:
    if (served := getattr(module, "_floorline", None)) is not None:
        others = dict(options)
        dropout, scale, causal, sink, softcap = (
            others.pop(name, None) for name in ("dropout", "scaling", "is_causal", "s_aux", "softcap")
        )
        if not (reason := _declined(module, query, key, value, dropout, others)):
            if attention_mask is not None:
                pattern = getattr(attention_mask, "floorline_pattern", None)
                if attention_mask.shape[-2:] != (query.shape[2], key.shape[2]):
                    pattern = None
            elif (
                stock == "sdpa"
                and query.shape[2] > 1
                and (getattr(module, "is_causal", True) if causal is None else causal)
            ):
                pattern = Pattern(True, keys=query.shape[2]) if query.shape[2] <= key.shape[2] else None
            else:
                pattern = Pattern(False)
            if pattern is not None:
                return _serve(served.handle, query, key, value, pattern, scale, sink=sink, softcap=softcap), None
        served.handle.decline(f"attention: {reason or 'a mask that is not plainly causal, sliding or padded'}")
    function: Any = sdpa_attention_forward if stock == "sdpa" else _stock_eager(module)
    return function(module, query, key, value, attention_mask, **options)


@functools.cache
def _can_switch(kind: Any, stock: str) -> bool:
    """Return whether a class uses the interface, and its code nowhere asks whether the implementation is `stock`."""
    if not kind._can_set_attn_implementation():
        return False
    source = inspect.getsource(sys.modules[kind.__module__])
    return not re.search(rf"""_attn_implementation (==|!=|in|not in) .*["']{stock}["']""", source)


def _models(model: PreTrainedModel) -> list[PreTrainedModel]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _stock_name(model: PreTrainedModel) -> str:
    """Look through our name, which a config may already have: it can be shared, or copied, while it is switched."""
    name = model.config._attn_implementation
    return next((stock for stock, ours in NAMES.items() if ours == name), name)


def _before_continuous_batching(
    handle: Handle, model: PreTrainedModel, stock: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Switch back for good, since continuous batching refuses our name, and its thread outlives this call."""
    handle.decline("attention: continuous batching")
    for inner in _models(model):
        inner.config._attn_implementation_internal = _stock_name(inner)
    return stock(*args, **kwargs)


def serve_attention(handle: Handle, model: PreTrainedModel) -> None:
    """Switch the model, and each model inside it, from `sdpa` or `eager` to our attention."""
    for inner in _models(model):
        stock = _stock_name(inner)
        modules = [each for each in inner.modules() if getattr(each, "config", None) is inner.config]
        callers = [each for each in modules if "ALL_ATTENTION_FUNCTIONS" in _names_in_forward(each)]
        if stock not in NAMES:
            handle.decline(f"attention: it is set to {stock}")
        elif not _can_switch(inner.__class__, stock) or (stock == "eager" and not all(map(_stock_eager, callers))):
            handle.decline(f"attention: the model has code of its own for {stock}")
        else:
            handle.patch(inner.config, "_attn_implementation_internal", NAMES[stock])
            for module in callers:
                handle.patch(module, "_floorline", Mark(handle))
    if hasattr(model, "init_continuous_batching"):
        replace_method(
            handle, model, "init_continuous_batching", functools.partial(_before_continuous_batching, handle)
        )


def _names_in_forward(module: nn.Module) -> tuple[str, ...]:
    return getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())


for _stock, _name in NAMES.items():
    AttentionInterface.register(_name, functools.partial(_attend, _stock))
    AttentionMaskInterface.register(_name, functools.partial(_mask, _stock))
