"""The INT8 cache of Qwen3.5, whose Gated DeltaNet layers keep their states as they are."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from floorline.integrations.transformers.cache import Int8Cache


class HybridInt8Cache(Int8Cache):
    """An `Int8Cache` that also has transformers' own layers for linear attention. `nbytes` leaves those out."""

    stock_layers = Int8Cache.stock_layers | {"linear_attention": LinearAttentionLayer}

    def _recurrent(self) -> list[LinearAttentionLayer]:
        return [layer for layer in self.layers if isinstance(layer, LinearAttentionLayer)]

    def crop(self, tokens_to_remove: int) -> None:
        for layer in self._recurrent():
            layer.crop(tokens_to_remove)
        super().crop(tokens_to_remove)

    def _select(self, select: Callable[[Tensor], Tensor]) -> None:
        for layer in self._recurrent():
            if layer.has_previous_state[0]:
                layer.reorder_cache(select(torch.arange(len(layer.conv_states[0]), device="cpu")))
        super()._select(select)
