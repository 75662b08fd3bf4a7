"""`attention` as one of diffusers' attention backends.

Their names are a closed enum, and a backend is told nothing of its caller. So each handle registers names of its own,
one for each backend that it displaces. They are instances of the enum but not members, so no listing shows them.
"""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry, dispatch_attention_fn
from torch import Tensor

from floorline import ops
from floorline.integrations.diffusers.declining import unfit, untuned
from floorline.integrations.handle import Handle

_register = _AttentionBackendRegistry.register
_supports_context_parallel = _AttentionBackendRegistry._is_context_parallel_available
_KEYWORDS = _AttentionBackendRegistry._supported_arg_names


def register(text: str, function: Callable[..., Any], context_parallel: bool = False) -> AttentionBackendName:
    name = str.__new__(AttentionBackendName, text)
    name._name_ = name._value_ = text
    _register(name, supports_context_parallel=context_parallel)(function)
    return name


def padding_of(mask: Any, query: Tensor, key: Tensor) -> Tensor | None:
    """Return a mask as [batch, keys], if it is boolean and hides the same keys from every head and query."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape[-1] != key.shape[1]:
        return None
    if mask.ndim == 4 and mask.shape[2] == 1 and (mask.shape[1] == 1 or mask.stride(1) == 0):
        return mask[:, 0, 0].expand(query.shape[0], -1).contiguous()
    return mask.contiguous() if mask.ndim == 2 and mask.shape[0] == query.shape[0] else None


def _unfit_layout(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> str | None:
    if not (query.ndim == 4 and key.shape == value.shape and key.shape[::3] == query.shape[::3]):
        return "batches or head sizes that differ"
    if key.shape[2] != query.shape[2] and not enable_gqa:
        return "broadcast heads"
    if any(each.stride(3) != 1 for each in (query, key, value)):
        return "strided channels"
    return untuned(query.device, query.shape[3])


def _new_backend(handle: Handle, stock: Any, number: int) -> AttentionBackendName:
    """Register a backend that hands what it declines to `stock`. None is whichever is active at the time."""

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        _parallel_config: Any = None,
        **others: Any,
    ) -> Any:
        key_valid = padding_of(attn_mask, query, key)
        reason = unfit([query, key, value]) or _unfit_layout(query, key, value, enable_gqa)
        if dropout_p:
            reason = "dropout"
        elif _parallel_config is not None:
            reason = "context parallelism"
        elif any(others.values()):
            reason = ", ".join(others)
        elif attn_mask is not None and key_valid is None:
            reason = "a mask other than boolean padding"
        elif is_causal and query.shape[1] != key.shape[1]:  # torch aligns the first query and key, and we the last
            reason = "a causal mask that is not square"
        if handle.enabled and not reason:  # a copy of the model keeps this backend after `disable()`
            handle.serve("attention")
            return ops.attention(query, key, value, scale=scale, causal=is_causal, key_valid=key_valid)
        if handle.enabled and reason:
            handle.decline(reason)
        options = (attn_mask, dropout_p, is_causal, scale, enable_gqa, others)
        return dispatch_attention_fn(query, key, value, *options, backend=stock, parallel_config=_parallel_config)

    parallel = stock is None or _supports_context_parallel(AttentionBackendName(stock))
    name = register(f"floorline_{handle.key}_{number}", attend, parallel)
    _KEYWORDS[name] = set().union(*_KEYWORDS.values())  # or the dispatcher would drop the stock backend's options
    return name


class Backends:
    """One handle's backends, by those that they displace."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._by_stock: dict[Any, AttentionBackendName] = {}

    def serve(self, processor: Any) -> bool:
        """Give a processor our backend, and return whether it can have it. Some act on their backend's name."""
        if not hasattr(processor, "_attention_backend") or hasattr(processor, "_SUPPORTED_BACKENDS"):
            return False
        if type(processor).__name__.startswith("AceStep"):
            return False
        if (stock := processor._attention_backend) not in self._by_stock.values():  # layers may share a processor
            if stock not in self._by_stock:
                self._by_stock[stock] = _new_backend(self._handle, stock, len(self._by_stock))
            self._handle.patch(processor, "_attention_backend", self._by_stock[stock])
        return True
