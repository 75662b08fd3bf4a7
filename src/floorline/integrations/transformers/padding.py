"""From a model's attention mask to the tokens that are worth keeping.

The model counts padded positions, and the cache holds only real tokens. `gqa_decode` takes no mask, so each mask is
checked to be the one that it will in effect apply.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _refuse(cause: str) -> ValueError:
    return ValueError(f"attention_mask: {cause}")


class Padding:
    def __init__(self) -> None:
        self._real: Tensor | None = None  # [batch, positions]; None while no position is padding
        self._seen: dict[tuple[int, int, int | None], tuple[Any, Tensor | None]] = {}

    def begin_pass(self) -> None:
        self._seen.clear()

    def counts(self, mask: Tensor | None, batch: int, past: int, tokens: int, window: int | None) -> Tensor | None:
        """How many of each sequence's new tokens are real; None if all are. Syncs once for each mask of a pass."""
        if mask is None:
            if self._real is not None and not self._real[:, :past].all():
                raise _refuse("is missing, but earlier tokens were padded")
            if (past and tokens > 1) or (window and past + tokens > window):
                raise _refuse("is missing, so the model's attention is not known to be causal within its window")
            self._real = None
            return None
        if (key := (id(mask), past, window)) not in self._seen:
            self._seen[key] = mask, self._read(mask, batch, past, tokens, window)  # kept, so that its id is not reused
        return self._seen[key][1]

    def _read(self, mask: Tensor, batch: int, past: int, tokens: int, window: int | None) -> Tensor | None:
        wanted = (1, tokens, past + tokens)
        if mask.dtype != torch.bool or mask.shape[1:] != wanted:
            raise _refuse(f"must be 2-D, or boolean {[batch, *wanted]}, got {mask.dtype} {list(mask.shape)}")
        mask = mask[:, 0].expand(batch, -1, -1)
        new = mask[:, :, past:].diagonal(0, 1, 2)  # a real token sees itself
        if (new[:, :-1] & ~new[:, 1:]).any():
            raise _refuse("padding must come before the new tokens; set the tokenizer's padding_side to 'left'")
        real = torch.cat([new.new_ones(batch, past) if self._real is None else self._real[:, :past].to(new), new], 1)
        rank = real.cumsum(1)
        key_rank, query_rank = rank[:, None, :], rank[:, past:, None]
        applied = real[:, None, :] & (key_rank <= query_rank)
        if window:
            applied &= key_rank > query_rank - window
        if ((applied != mask) & new[:, :, None]).any():
            raise _refuse("the INT8 cache serves causal attention over all earlier real tokens, or a sliding window")
        self._real = None if real.all() else real
        return None if new.all() else new.sum(1, dtype=torch.int32)

    def real_between(self, start: int, end: int) -> int | Tensor:
        """In each sequence."""
        return end - start if self._real is None else self._real[:, start:end].sum(1)

    def rearrange(self, choose: Callable[[Tensor], Tensor | None]) -> None:
        self._real = None if self._real is None else choose(self._real)
