"""One layer's quantised keys and values by position, and attention over them.

Keys, values and queries are [batch, heads, tokens, head_size], as in transformers. What the host needs to know of the
sequences is in NumPy arrays, so that a step without a mask never syncs.
"""

from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import repeat_kv

from floorline.integrations.transformers.masks import MAX_QUERIES, MaskReader, Reading, keep_all
from floorline.ops import Int8KVCache

_BLOCK = 64  # tokens that share scales, and so leave a window together
_MAX_HEAD_SIZE = 256  # of `gqa_decode` and `gqa_prefill`
_MASK_AT_ONCE = 2**24  # entries
# For each cache and window, the latest mask's reading and `_is_causal`, which syncs, so that layers share it.
_VERDICTS: WeakKeyDictionary[MaskReader, dict[int | None, tuple[Reading, bool]]] = WeakKeyDictionary()


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise RuntimeError("Int8Cache is for inference: no gradient flows to the keys and values that it holds")


def _count(flags: np.ndarray) -> np.ndarray:
    """Count each row's true flags, without the cast of every flag that `sum` would make."""
    return np.bitwise_count(np.packbits(flags, 1)).sum(1, dtype=np.int64)


def _is_causal(mask: Tensor, reading: Reading, window: int | None) -> bool:
    """Return whether each real query sees just the kept tokens up to itself, within the window. The mask stays put."""
    kept, tokens = np.concatenate([reading.held, reading.real], 1), reading.real.shape[1]
    if mask.dtype != torch.bool or mask.shape[1:] != (1, tokens, kept.shape[1]):
        return False
    is_kept = torch.from_numpy(kept).to(mask.device)
    rank, wrong = is_kept.cumsum(1), torch.zeros((), dtype=torch.bool, device=mask.device)
    for first in range(0, tokens, rows := max(1, _MASK_AT_ONCE // kept.size)):
        own, is_real = (each[:, -tokens:][:, first : first + rows, None] for each in (rank, is_kept))
        seen = is_kept[:, None] & (rank[:, None] <= own) & (rank[:, None] > own - (window or kept.shape[1]))
        wrong |= ((seen != mask[:, 0, first : first + rows]) & is_real).any()
    return not wrong


class Int8History:
    """The real tokens of positions `first` to `length`, packed in order in an `Int8KVCache` that is kept to size.

    Attributes:
        held: [batch, length - first] bool, the positions that hold a real token.
        counts: [batch], a host copy of the store's lengths. A sequence may still start with tokens before `first`.
        record_past: whether tokens outside the window are kept until the next `crop`.
    """

    def __init__(self, window: int | None, capacity: int, masks: MaskReader) -> None:
        self.window, self.least_capacity, self.masks = window, capacity, masks
        self.record_past, self.steps = False, 0
        self.reset()

    def reset(self) -> None:
        self.store: Int8KVCache | None = None
        self.held, self.counts = np.ones((0, 0), bool), np.zeros(0, np.int64)
        self.first = 0

    @property
    def length(self) -> int:
        return self.first + self.held.shape[1]

    @property
    def room(self) -> int:
        """The tokens that every sequence can still take without a new store."""
        return 0 if self.store is None else self.store.capacity - int(self.counts.max())

    def reserve(self, tokens: int, spare: int) -> None:
        """Make room for `tokens`. A store that has to be made gets room for `spare` more, unless its window is less."""
        if self.room < tokens:
            self.least_capacity = max(self.least_capacity, self.length + tokens + spare)
            if self.store is not None:
                self._resize(tokens)

    def count_step(self) -> None:
        """Count a token of each sequence that the caller has appended to `store` itself, as a graph does."""
        self.held, self.counts = np.concatenate([self.held, np.ones((len(self.held), 1), bool)], 1), self.counts + 1
        self._finish_step()

    def read(self, k: Tensor, v: Tensor, real: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """Add new tokens, and return the keys and values that their queries can see: the earlier ones dequantised.

        `real`, [batch, tokens] bool, is false at padding, which is not kept.
        """
        reading = keep_all(self._visible(len(k)), k.shape[2])
        return self._read(k, v, reading if real is None else reading._replace(real=real))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
        """Add new tokens, and return what `sdpa` gives over them and the earlier ones."""
        batch, _, tokens, size = k.shape
        reading = self.masks.read(mask, self._visible(batch), tokens, self.window, self.steps)
        if self.length and not causal and size <= _MAX_HEAD_SIZE and self._kernels_match(reading, mask, q):
            self._forget(reading.held)
            # For one token, transformers may fold a group's heads into the axis of the tokens.
            output = self.attend_codes(q.reshape(batch, -1, tokens, size), k, v, reading.real, sm_scale=scale)
            return output.reshape(q.shape)
        k, v = (each.to(q.dtype) for each in self._read(k, v, reading))
        grouped = q.shape[1] != k.shape[1]
        if grouped and mask is not None:  # on a GPU, `enable_gqa` with a mask would store all the scores
            k, v, grouped = repeat_kv(k, q.shape[1] // k.shape[1]), repeat_kv(v, q.shape[1] // v.shape[1]), False
        return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)

    def attend_codes(self, q: Tensor, k: Tensor, v: Tensor, real: np.ndarray, **options: Any) -> Tensor:
        """Add the new tokens that are `real`, and attend causally from the codes, with the options of `gqa_decode`.

        The window counts real tokens, and padding gets zeros.
        """
        store = self._append(k, v, real)
        queries = q.transpose(1, 2).to(store.dtype)
        if real.all():
            output = store.attend(queries, window=self.window, **options)
        else:
            places = tuple(torch.from_numpy(each).to(q.device) for each in real.nonzero())
            starts = torch.from_numpy(np.pad(_count(real).cumsum(), (1, 0))).to(q.device)
            packed = store.attend(queries[places], cu_seqlens=starts, window=self.window, **options)
            output = torch.zeros_like(queries).index_put(places, packed)
        self._finish_step()
        output = output.transpose(1, 2).to(q.dtype)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            output.requires_grad_().register_hook(_refuse_gradient)
        return output

    def dequantized(self, part: int, dtype: torch.dtype) -> Tensor | None:
        """Return the keys (`part` 0) or values (1) that the next token can see. Padding gets some finite values."""
        if (store := self.store) is None:
            return None
        codes, scales = (store.v_codes, store.v_scale) if part else (store.k_codes, store.k_scale)
        held, blocks = self._visible(len(codes)), self.counts.max() // _BLOCK + 1
        scales = scales[:, :blocks, None].to(torch.promote_types(scales.dtype, dtype))
        tokens = (codes.unflatten(1, (-1, _BLOCK))[:, :blocks] * scales).flatten(1, 2)
        if held.all() and (self.counts == (end := self.counts[0])).all():
            tokens = tokens[:, end - held.shape[1] : end]
        else:
            slots = self.counts[:, None] - held[:, ::-1].cumsum(1)[:, ::-1].clip(min=1)
            tokens = tokens[torch.arange(len(held), device=codes.device)[:, None], torch.from_numpy(slots.clip(min=0))]
        if dtype == torch.float16:  # a scale is rounded up, so the largest code may pass the largest number
            tokens = tokens.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return tokens.transpose(1, 2).to(dtype)

    def crop(self, tokens: int) -> None:
        """Remove the newest `tokens` positions, and then what the window has left behind."""
        if self.store is not None:
            end = self.held.shape[1] - tokens
            self._rollback(_count(self.held[:, end:]))
            self.held = self.held[:, :end]
            self._slide()

    def select(self, rows: Tensor) -> None:
        if self.store is not None:
            self.store = self.store[rows.to(self.store.seq_lens.device)]
            self.held, self.counts = self.held[rows.numpy()], self.counts[rows.numpy()]

    def _visible(self, batch: int) -> np.ndarray:
        """Return `held` for the earlier positions that a mask covers."""
        if self.store is None:
            return np.ones((batch, 0), bool)
        return self.held[:, 1 - self.window :] if self.window else self.held

    def _kernels_match(self, reading: Reading, mask: Tensor | None, q: Tensor) -> bool:
        """Return whether `attend_codes` shows each real query just the keys that the mask does."""
        if not self._window_fits(reading):
            return False
        if reading.decodable or mask is None or q.shape[2] != reading.real.shape[1]:
            return reading.decodable
        if not reading.real[:, -1].all():  # `generate` reads the last position's logits even if it is padding
            return False
        verdicts = _VERDICTS.setdefault(self.masks, {})
        if self.window not in verdicts or verdicts[self.window][0] is not reading:
            verdicts[self.window] = reading, _is_causal(mask, reading, self.window)
        return verdicts[self.window][1]

    def _window_fits(self, reading: Reading) -> bool:
        """Return whether a window of tokens, as the kernel counts it, reaches no further back than one of positions."""
        if self.window is None or reading.held.all():
            return True
        older = self.counts > _count(self._visible(len(self.held)))
        return not (older & ~reading.held.all(1)).any()

    def _read(self, k: Tensor, v: Tensor, reading: Reading) -> tuple[Tensor, Tensor]:
        keys, values = self.dequantized(0, k.dtype), self.dequantized(1, v.dtype)
        if keys is None or values is None:
            keys, values = k, v  # a prompt attends to its own keys, unquantised
        else:
            keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
            for each in (keys, values):
                if each.requires_grad:
                    each.register_hook(_refuse_gradient)
            self._forget(reading.held)
        self._append(k, v, reading.real)
        self._finish_step()
        return keys, values

    def _forget(self, kept: np.ndarray) -> None:
        """Give up the visible positions that are not in `kept`. They are the newest tokens of their sequences."""
        visible = self._visible(len(kept))
        if kept is not visible and not np.array_equal(kept, visible):
            self._rollback(_count(visible) - _count(kept))
            self.held = np.concatenate([self.held[:, : -kept.shape[1]], kept], 1)

    # The store is written under `inference_mode`, which alone may change tensors whichever mode made or loaded them.
    @torch.inference_mode()
    def _rollback(self, counts: np.ndarray) -> None:
        assert self.store is not None
        if counts.any():
            self.store.rollback(torch.from_numpy(counts).to(self.store.seq_lens.device))
            self.counts = self.counts - counts

    @torch.inference_mode()
    def _append(self, k: Tensor, v: Tensor, real: np.ndarray) -> Int8KVCache:
        batch, heads, tokens, size = k.shape
        if self.store is None:
            dtype = torch.float16 if v.dtype == torch.float16 else torch.bfloat16
            capacity = max(tokens, min(self.least_capacity, self._room(0)))
            self.store = Int8KVCache(batch, capacity, heads, size, dtype=dtype, device=k.device)
            self.held, self.counts = np.ones((batch, 0), bool), np.zeros(batch, np.int64)
        elif self.counts.max() + tokens > self.store.capacity:
            self._resize(tokens)
        k, v = (each.detach().transpose(1, 2).to(self.store.dtype) for each in (k, v))
        if real.all():
            self.store.append(k, v)
            self.counts = self.counts + tokens
        else:
            real_last = torch.arange(batch, device=k.device)[:, None], torch.from_numpy(real.argsort(1, stable=True))
            self.store.append(k[real_last], v[real_last], torch.from_numpy(_count(real)).to(k.device))
            self.counts = self.counts + _count(real)
        self.held = np.concatenate([self.held, real], 1)
        return self.store

    def _finish_step(self) -> None:
        self.steps += 1
        if not self.record_past:
            self._slide()

    def _slide(self) -> None:
        """Move `first` up to the window, and give back the memory that is no longer called for."""
        assert self.store is not None
        visible = self._visible(len(self.held))
        self.first, self.held = self.length - visible.shape[1], visible
        if self.store.capacity >= self._room(0) + _BLOCK:
            self._resize(0)

    def _room(self, tokens: int) -> int:
        """Return the capacity to have when `tokens` more come. From 256 tokens on, that takes under 2 bytes each."""
        length = self.length + tokens
        room = self.least_capacity if length <= self.least_capacity else length + length // 8
        if self.window is None:
            return room
        return min(room, max(length - self.first, self.window - 1 + MAX_QUERIES) + _BLOCK - 1)

    def _resize(self, tokens: int) -> None:
        assert self.store is not None
        blocks = (self.counts - _count(self.held)) // _BLOCK
        self.store = self.store.trimmed(torch.from_numpy(blocks).to(self.store.seq_lens.device), self._room(tokens))
        self.counts = self.counts - blocks * _BLOCK
