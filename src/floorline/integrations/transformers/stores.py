"""Where the fast pass keeps a cache layer's contents.

A graph needs addresses that stay, and transformers' dynamic layers move at every token. So a store owns buffers with
room to spare, and shows its layer views of the filled part. The cache stays transformers' own: any other code can read,
crop, copy or extend it. A store that then finds other tensors in its layer takes their contents over.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from floorline import ops, step_ops
from floorline.integrations.transformers.cache import Int8Cache
from floorline.integrations.transformers.decoder import Attention, Declined, Decoder, DeltaNet
from floorline.integrations.transformers.hybrid_cache import HybridInt8Cache
from floorline.integrations.transformers.layers import Int8Layer, SmallWindowLayer

# Room to spare costs memory, and running out of it a copy and a capture.
_SPARE_BYTES = 2**29
_SPARE_TOKENS = (16, 1024)


class Padding(NamedTuple):
    """A call's attention mask, of every position so far, where it hides any."""

    shown: np.ndarray  # [batch, positions] bool
    on_device: Tensor

    @property
    def has_holes(self) -> bool:
        """Whether it hides more than left padding."""
        return bool((self.shown[:, :-1] & ~self.shown[:, 1:]).any())


class Tokens(NamedTuple):
    """What all the layers share in one pass."""

    cos: Tensor  # [batch or 1, tokens, rotated pairs]
    sin: Tensor
    padding: Padding | None = None  # in a prefill
    is_step: bool = False
    even_lengths: bool = False  # in a step with no padding


class Span(NamedTuple):
    """The slots that a step attends to, in buffers of one capacity that are equally full."""

    seq_lens: Tensor
    first_key: Tensor | None = None
    page_table: Tensor | None = None  # of pages of one token, with -1 in the mask's holes


def _norms(layer: Attention) -> dict[str, Any]:
    if not ((q := layer.q_norm) and (k := layer.k_norm)):
        return {}
    return {"q_weight": q.weight, "k_weight": k.weight, "eps": q.eps, "weight_offset": q.offset}


def _rope(layer: Attention, q: Tensor, k: Tensor, tokens: Tokens, **cache: Any) -> tuple[Tensor, Tensor]:
    return step_ops.rope(q, k, tokens.cos, tokens.sin, **_norms(layer), **cache)


def _decode_options(layer: Attention, tokens: Tokens) -> dict[str, Any]:
    return {"sink": layer.sink, "sm_scale": layer.scale, "window": layer.window, "even_lengths": tokens.even_lengths}


def _prefill(layer: Attention, q: Tensor, k: Tensor, v: Tensor, padding: Padding | None) -> Tensor:
    valid = None if padding is None else padding.on_device[:, -k.shape[1] :]
    window = layer.window if layer.window and layer.window < k.shape[1] else None
    return ops.attention(q, k, v, scale=layer.scale, causal=True, window=window, sink=layer.sink, key_valid=valid)


class KVStore:
    """Keys and values in 16 bits, [batch, capacity, heads, size]. The first `used` slots hold the newest positions."""

    def __init__(self, layer: Any, mixer: Attention) -> None:
        self.layer, self.mixer, self.used = layer, mixer, 0
        self.k = self.v = torch.empty(0, 0)
        self._shown: tuple[Any, ...] = (self.k, self.v)
        self.span = Span(self.k)

    @property
    def room(self) -> int:
        """The tokens that can be added without moving anything: none, if other code has changed the layer."""
        is_ours = self.layer.keys is self._shown[0] and self.layer.values is self._shown[1]
        return self.k.shape[1] - self.used if is_ours else 0

    def check(self, batch: int, padding: Padding | None) -> None:
        keys, weight = self.layer.keys, self.mixer.inputs[1].weight
        if getattr(self.layer, "sliding_window", None) not in (None, self.mixer.window):
            raise Declined("a cache with another window than the model's")
        fits = (batch, len(weight) // self.mixer.head_size, weight.dtype, weight.device)
        if keys is not None and keys.numel() and (*keys.shape[:2], keys.dtype, keys.device) != fits:
            raise Declined("a cache of another batch size, dtype or device")

    def reserve(self, batch: int, tokens: int, spare: int) -> None:
        if self.room >= tokens:
            return
        layer, weight, size = self.layer, self.mixer.inputs[1].weight, self.mixer.head_size
        self.used = layer.keys.shape[2] if layer.keys is not None and layer.keys.numel() else 0
        self.k, self.v = (weight.new_empty(batch, self.used + tokens + spare, len(weight) // size, size) for _ in "kv")
        if self.used:
            self.k[:, : self.used], self.v[:, : self.used] = layer.keys.transpose(1, 2), layer.values.transpose(1, 2)
        elif not layer.is_initialized:
            layer.lazy_initialization(self.k, self.v)
        self.advance(0)

    def new_span(self, padding: Padding | None) -> Span:
        """Describe the slots before a step's token, where `padding` includes that token."""
        (batch, capacity), device = self.k.shape[:2], self.k.device
        seq_lens = torch.full((batch,), self.used, dtype=torch.int32, device=device)
        if padding is None:
            return Span(seq_lens)
        hidden = ~padding.on_device[:, -self.used - 1 :]
        if not padding.has_holes:
            return Span(seq_lens, first_key=hidden.sum(1, dtype=torch.int32))
        table = torch.arange(batch * capacity, dtype=torch.int32, device=device).view(batch, capacity)
        table[:, : self.used + 1].masked_fill_(hidden, -1)
        return Span(seq_lens, page_table=table)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens) -> Tensor:
        mixer, keys, values = self.mixer, self.k, self.v
        if not tokens.is_step:
            start, end = self.used, self.used + q.shape[1]
            q, _ = _rope(mixer, q, k, tokens, v=v, k_cache=keys[:, start:end], v_cache=values[:, start:end])
            return _prefill(mixer, q, keys[:, :end], values[:, :end], tokens.padding)
        span = self.span
        q, _ = _rope(mixer, q, k, tokens, v=v, k_cache=keys, v_cache=values, seq_lens=span.seq_lens)
        if span.page_table is not None:
            keys, values = keys.flatten(0, 1)[:, None], values.flatten(0, 1)[:, None]
        return ops.gqa_decode(q, keys, values, **span._asdict(), **_decode_options(mixer, tokens))

    def advance(self, tokens: int, is_step: bool = False) -> None:
        """Show the layer the tokens that a pass has written."""
        layer, (batch, capacity, heads, size) = self.layer, self.k.shape
        self.used += tokens
        shown = min(self.used, layer.sliding_window - 1) if layer.is_sliding else self.used
        view = (
            (batch, heads, shown, size),
            (capacity * heads * size, size, heads * size, 1),
            (self.used - shown) * heads * size,
        )
        self._shown = layer.keys, layer.values = self.k.as_strided(*view), self.v.as_strided(*view)
        if type(layer) is SmallWindowLayer:
            layer.length += tokens
        elif layer.is_sliding:
            layer.cumulative_length += tokens

    def take_back(self) -> None:
        """Undo a step that was never shown to the layer."""


class Int8Store:
    """An `Int8Layer`'s own codes. It holds only the real tokens, so a step needs no mask."""

    def __init__(self, layer: Int8Layer, mixer: Attention) -> None:
        self.layer, self.history, self.mixer = layer, layer.history, mixer
        self._codes: ops.Int8KVCache | None = None

    @property
    def room(self) -> int:
        return self.history.room if self.history.store is self._codes else 0

    def check(self, batch: int, padding: Padding | None) -> None:
        self.layer.settle()
        if self.layer.sliding_window != self.mixer.window:
            raise Declined("a cache with another window than the model's")
        if self.layer.sequences not in (None, batch):
            raise Declined("a cache of another batch size, dtype or device")
        held = self.history.held
        if not (held.all() if padding is None else self._holds_what_is_shown(padding)):
            raise Declined("a mask that differs from the tokens that an Int8Cache holds")
        if padding is not None and self.mixer.window and padding.has_holes:
            raise Declined("an INT8 window with padding between its tokens")

    def _holds_what_is_shown(self, padding: Padding) -> bool:
        history = self.history
        return not history.length or np.array_equal(history.held, padding.shown[:, history.first : history.length])

    def reserve(self, batch: int, tokens: int, spare: int) -> None:
        if self.room < tokens:
            self.history.reserve(tokens, spare)
            self._codes = self.history.store

    def attend(self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens) -> Tensor:
        mixer = self.mixer
        if not tokens.is_step:
            output = self._extend(*_rope(mixer, q, k, tokens), v, tokens.padding)
            self.layer.length, self.layer.dtype = self.history.length, v.dtype  # at once, in case a later layer fails
            return output
        assert self._codes is not None
        with torch.inference_mode():
            q = step_ops.rope_int8(q, k, tokens.cos, tokens.sin, v=v, cache=self._codes, **_norms(mixer))
        return self._codes.attend(q, **_decode_options(mixer, tokens))

    def _extend(self, q: Tensor, k: Tensor, v: Tensor, padding: Padding | None) -> Tensor:
        """Attend from the codes, but a prompt to its own keys, and padding at the end to a dequantised copy."""
        self.layer.lazy_initialization(k, v)
        real = np.ones(k.shape[:2], bool) if padding is None else padding.shown[:, -k.shape[1] :]
        k, v, mixer = k.transpose(1, 2), v.transpose(1, 2), self.mixer
        if self.history.length and real[:, -1].all():
            output = self.history.attend_codes(q.transpose(1, 2), k, v, real, sink=mixer.sink, sm_scale=mixer.scale)
            return output.transpose(1, 2).contiguous()
        keys, values = self.history.read(k, v, real)
        return _prefill(mixer, q, keys.transpose(1, 2), values.transpose(1, 2), padding)

    def advance(self, tokens: int, is_step: bool = False) -> None:
        if is_step:
            self.history.count_step()
            self.layer.length += 1

    def take_back(self) -> None:
        assert self._codes is not None
        with torch.inference_mode():
            self._codes.rollback(1)


class DeltaStore:
    """Gated DeltaNet's states. transformers sees the recurrent one as [batch, heads, K, V]: ours, transposed."""

    def __init__(self, layer: Any, mixer: DeltaNet) -> None:
        self.layer, self.mixer = layer, mixer
        self.conv = self.state = self._shown = torch.empty(0)

    @property
    def room(self) -> int:
        is_ours = self.layer.conv_states[0] is self.conv and self.layer.recurrent_states[0] is self._shown
        return 2**31 if is_ours and self.layer.has_previous_state[0] else 0

    def check(self, batch: int, padding: Padding | None) -> None:
        conv, weight = self.layer.conv_states[0], self.mixer.conv
        fits = (batch, len(weight), weight.shape[2], weight.dtype, weight.device)
        if self.layer.has_previous_state[0] and (*conv.shape, conv.dtype, conv.device) != fits:
            raise Declined("a cache of another batch size, dtype or device")

    def reserve(self, batch: int, tokens: int, spare: int) -> None:
        if self.room:
            return
        layer, mixer = self.layer, self.mixer
        channels, _, taps = mixer.conv.shape
        self.conv = mixer.conv.new_zeros(batch, channels, taps)
        self.state = self.conv.new_zeros(
            batch, mixer.value_heads, mixer.value_size, mixer.key_size, dtype=torch.float32
        )
        self._shown = self.state.mT
        if layer.has_previous_state[0]:
            self.conv.copy_(layer.conv_states[0])
            self._shown.copy_(layer.recurrent_states[0])
        layer.conv_states[0], layer.recurrent_states[0], layer.conv_kernel_size[0] = self.conv, self._shown, taps
        layer.dtype, layer.device = self.conv.dtype, self.conv.device
        layer.cumulative_length_linear = layer.cumulative_length_linear.to(layer.device, copy=True, non_blocking=True)
        for flags in (
            layer.is_conv_states_initialized,
            layer.is_recurrent_states_initialized,
            layer.has_previous_state,
        ):
            flags[0] = True

    def mix(self, qkv: Tensor, a: Tensor, b: Tensor, tokens: Tokens) -> Tensor:
        """Convolve [batch, tokens, channels], and take the states through those tokens."""
        mixer, (batch, length, _) = self.mixer, qkv.shape
        keys = mixer.key_heads * mixer.key_size
        q, k, v = step_ops.short_conv(qkv, mixer.conv[:, 0], self.conv).split([keys, keys, qkv.shape[2] - 2 * keys], 2)
        q, k = (each.unflatten(2, (-1, mixer.key_size)) for each in (q, k))
        v = v.unflatten(2, (-1, mixer.value_size))
        options: dict[str, Any] = {"inplace": True, "qk_l2norm": True}
        if tokens.is_step:
            return ops.gdn_decode(q, k, v, self.state, mixer.A_log, a, mixer.dt_bias, b, **options)[0]
        q, k, v, a, b = (each.flatten(0, 1) for each in (q, k, v, a, b))
        bounds = torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=q.device)
        return ops.gdn_prefill(q, k, v, self.state, mixer.A_log, a, mixer.dt_bias, b, bounds, **options)[0]

    def advance(self, tokens: int, is_step: bool = False) -> None:
        """Do nothing: the states are written in place, and `Stores` moves all the layers' counts in one launch."""

    def take_back(self) -> None:
        """Do nothing, since a state cannot go back. A step is started early only on a cache that nobody will see."""


Store = KVStore | Int8Store | DeltaStore
_STORES: dict[tuple[type, type], Any] = {
    (DynamicLayer, Attention): KVStore,
    (DynamicSlidingWindowLayer, Attention): KVStore,
    (SmallWindowLayer, Attention): KVStore,
    (Int8Layer, Attention): Int8Store,
    (LinearAttentionLayer, DeltaNet): DeltaStore,
}


class Stores:
    """A store for each layer of one cache. It does not hold the cache itself, and so ends when the cache does."""

    def __init__(self, decoder: Decoder, cache: Cache) -> None:
        if type(cache) not in (DynamicCache, Int8Cache, HybridInt8Cache) or cache.offloading:
            raise Declined("an offloaded cache" if getattr(cache, "offloading", False) else f"a {type(cache).__name__}")
        if not cache.layers and all(isinstance(block.mixer, Attention) for block in decoder.blocks):
            cache.layers += [DynamicLayer() for _ in decoder.blocks]  # as a `DynamicCache()` would itself
        pairs = [(layer, block.mixer) for layer, block in zip(cache.layers, decoder.blocks, strict=False)]
        if len(cache.layers) != len(decoder.blocks) or any((type(a), type(b)) not in _STORES for a, b in pairs):
            raise Declined("a cache whose layers are not the model's")
        self.decoder, self.layers = decoder, list(cache.layers)
        self.each: list[Store] = [_STORES[type(layer), type(mixer)](layer, mixer) for layer, mixer in pairs]
        self.recurrent = [store.layer for store in self.each if isinstance(store, DeltaStore)]
        self._counted = [store.layer for store in self.each if not isinstance(store, DeltaStore)] or self.recurrent
        self._token_bytes = sum(4 * len(mixer.inputs[1].weight) for _, mixer in pairs if isinstance(mixer, Attention))

    @property
    def length(self) -> int:
        """The positions so far, padding included."""
        return int(self._counted[0].get_seq_length())

    @property
    def room(self) -> int:
        return min(store.room for store in self.each)

    def check(self, batch: int, padding: Padding | None) -> None:
        if any(getattr(layer, "record_past", False) for layer in self.layers):
            raise Declined("a cache that records its past")
        if len({int(layer.get_seq_length()) for layer in self._counted}) > 1:
            raise Declined("a cache whose layers differ in length")
        for store in self.each:
            store.check(batch, padding)

    def reserve(self, batch: int, tokens: int, expected: float) -> None:
        """Make room for `tokens`, and wherever that moves a buffer, for some of the `expected` ones after them."""
        least, most = _SPARE_TOKENS
        spare = int(min(expected, most, max(least, _SPARE_BYTES // max(1, batch * self._token_bytes))))
        for store in self.each:
            store.reserve(batch, tokens, max(spare, 0))

    def begin_steps(self, padding: Padding | None) -> list[Span]:
        """Give each 16-bit store a span, and return the distinct ones. A step adds 1 to their lengths."""
        spans: dict[tuple[int, int], Span] = {}
        for store in self.each:
            if isinstance(store, KVStore):
                key = store.used, store.k.shape[1]
                store.span = spans[key] = spans.get(key) or store.new_span(padding)
        return [*spans.values()]

    def count_on_device(self, tokens: int) -> None:
        if self.recurrent:
            torch._foreach_add_([layer.cumulative_length_linear for layer in self.recurrent], tokens)

    def advance(self, tokens: int, is_step: bool = False) -> None:
        for store in self.each:
            store.advance(tokens, is_step)
