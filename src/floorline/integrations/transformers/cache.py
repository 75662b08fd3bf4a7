"""`Int8Cache`, the transformers `Cache` that `generate` takes."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import DummyLayer, get_layer_types_and_kwargs

from floorline.integrations.transformers.history import Int8History
from floorline.integrations.transformers.layers import Int8Layer, Layer, SmallWindowLayer
from floorline.integrations.transformers.masks import MaskReader

# An `Int8KVCache` keeps 72 tokens in 16 bits too, and a window needs up to 134 spare ones: below 293 tokens that can
# take more than 16 bits a token would.
_MIN_INT8_WINDOW = 320
_PEFT_PREPARE = "base_model_prepare_inputs_for_generation"
_SDPA = ("sdpa", "floorline")  # ours hands an `Int8Cache`'s keys on to `sdpa`
_SERVED = {"full_attention", "sliding_attention", "chunked_attention"}


def unwrap(model: object) -> PreTrainedModel:
    """Return the outermost transformers model in `model`, which `torch.compile` or PEFT may have wrapped."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"model: must be a transformers model, or a module around one, got {type(model).__name__}")


def _unsupported_reason(wrapper: torch.nn.Module, model: PreTrainedModel, stock_kinds: Iterable[str]) -> str | None:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "it is an encoder-decoder"
    has_own_kind = model.can_generate() and not model._supports_default_dynamic_cache()
    if has_own_kind or "cache" not in inspect.signature(model.forward).parameters:
        return "it does not take a cache of keys and values"
    if not hasattr(config, "num_hidden_layers"):
        return "it is not one stack of layers"
    if others := set(get_layer_types_and_kwargs(config)[0]) - _SERVED - {*stock_kinds}:
        return f"it has layers of type {', '.join(sorted(others))}"
    if getattr(getattr(wrapper, "active_peft_config", None), "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE"):
        return "prefix tuning puts a cache of its own in the place of any other"
    return None


def _refill_when_discarded(kind: type[PreTrainedModel]) -> None:
    """Make a model class refill an `Int8Cache` where it would discard it. Nothing changes for any other cache.

    When a sequence passes `original_max_position_embeddings`, Phi-3 and its kin change their rotary frequencies, and
    run the whole sequence again with a new `DynamicCache`. They ask the cache nothing that would let it step in.
    """
    prepare = kind.prepare_inputs_for_generation
    if hasattr(prepare, "refills_int8_cache"):
        return

    @functools.wraps(prepare)
    def prepare_and_refill(model: PreTrainedModel, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = prepare(model, *args, **kwargs)
        if isinstance(cache := kwargs.get("cache"), Int8Cache) and inputs.get("cache") is None:
            cache.reset()
            inputs = prepare(model, *args, **kwargs | {"next_sequence_length": None}) | {"cache": cache}
        return inputs

    vars(prepare_and_refill)["refills_int8_cache"] = True
    kind.prepare_inputs_for_generation = prepare_and_refill


class Int8Cache(Cache):
    """An `Int8KVCache` for each layer of `model`. They grow as needed, and let go of what leaves a sliding window.

    It goes wherever transformers' `DynamicCache` does, and leaves the model as it is. Under `sdpa` attention, the
    default, every pass after the first reads the codes with `gqa_decode` or `gqa_prefill`; anything else gets one layer
    dequantised at a time. A model that cannot be served is an error before the first token. No gradient flows through
    the cache.

    Args:
        model: a decoder in bf16, fp16 or fp32, which may be compiled or have PEFT adapters. An fp32 model's keys,
            values and queries are rounded to bf16.
        capacity: tokens to make room for at the start, or as many of them as a layer's window needs.
    """

    stock_layers: ClassVar[dict[str, type]] = {"dummy": DummyLayer}  # by layer type, those that are not quantised

    def __init__(self, model: torch.nn.Module, *, capacity: int = 256) -> None:
        inner = unwrap(model)
        if type(capacity) is not int or capacity < 1:
            raise ValueError(f"capacity: must be a whole number, at least 1, got {capacity!r}")
        if reason := _unsupported_reason(model, inner, self.stock_layers):
            raise NotImplementedError(f"Int8Cache cannot serve {type(inner).__name__}: {reason}")
        config = inner.config.get_text_config(decoder=True)
        kinds, options = get_layer_types_and_kwargs(config)
        # A dummy layer may attend to an earlier layer's keys, which must then be tensors.
        lazy, masks = config._attn_implementation in _SDPA and "dummy" not in kinds, MaskReader()

        def layer(kind: str, sliding_window: int | None = None, **others: Any) -> Any:
            if kind in self.stock_layers:
                return self.stock_layers[kind](**others)
            if sliding_window is not None and sliding_window < _MIN_INT8_WINDOW:
                return SmallWindowLayer(sliding_window)
            return Int8Layer(Int8History(sliding_window, capacity, masks), lazy)

        super().__init__(layers=[layer(kind, **each) for kind, each in zip(kinds, options, strict=True)])
        self._pass_start = 0  # the first layer's length before the latest forward pass
        self._discarded_by: Any = None
        if inner.can_generate() and hasattr(inner.config, "original_max_position_embeddings"):
            self._discarded_by = type(inner)
            _refill_when_discarded(type(inner))
            # PEFT took the method when it wrapped the model.
            if getattr(getattr(model, _PEFT_PREPARE, None), "__self__", None) is inner:
                setattr(model, _PEFT_PREPARE, self._discarded_by.prepare_inputs_for_generation.__get__(inner))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state.copy()
        if self._discarded_by is not None:
            _refill_when_discarded(self._discarded_by)

    def _settled(self) -> list[Layer]:
        """Return the layers that hold tokens, with none of them still waiting."""
        layers = [layer for layer in self.layers if isinstance(layer, Layer)]
        for layer in layers:
            layer.settle()
        return [layer for layer in layers if layer.is_initialized]

    @property
    def nbytes(self) -> int:
        """The bytes of all its keys, values and scales, spare capacity included."""
        return sum(layer.nbytes for layer in self._settled())

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer = self.layers[layer_idx]
        if layer_idx == 0:
            self._pass_start = layer.get_seq_length()
        elif layer.get_seq_length() < self._pass_start:
            raise RuntimeError("Int8Cache: an earlier call stopped before its last layer; reset() the cache")
        return layer.update(key_states, value_states)

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the newest tokens. Their number is negative, as for transformers' own caches.

        As there, going back past a full sliding window needs `activate_past_recording()` before those tokens came.
        """
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove: must be negative or 0, got {tokens_to_remove}")
        ends = [(layer, max(0, layer.length + int(tokens_to_remove))) for layer in self._settled()]
        if any(end - layer.visible(end) < layer.first for layer, end in ends):
            raise RuntimeError(
                "Int8Cache: this crop needs tokens that have left a sliding window; call activate_past_recording() "
                "before adding the tokens to crop, or continue a copy.deepcopy of the cache"
            )
        self._pass_start = 0
        for layer, end in ends:
            layer.crop(end - layer.length)

    def reset(self) -> None:
        super().reset()
        self._pass_start = 0

    def _select(self, select: Callable[[Tensor], Tensor]) -> None:
        """Keep the sequences that `select` picks from a CPU tensor of their numbers."""
        if layers := self._settled():
            rows = select(torch.arange(layers[0].sequences or 0, device="cpu"))
            for layer in layers:
                layer.select(rows)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select(lambda rows: rows[torch.as_tensor(indices, device="cpu")])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(lambda rows: rows.repeat_interleave(repeats, 0))
