"""`Int8KVCache`, which owns a layer's codes, scales and lengths."""

import copy
from typing import Any

import torch
from torch import Tensor

from floorline.kernels.gqa_decode.op import gqa_decode
from floorline.kernels.gqa_decode.plan import MAX_TOKENS as MAX_DECODED
from floorline.kernels.gqa_prefill.op import gqa_prefill
from floorline.kernels.kv_cache.op import APPEND, MAX_CHANNELS, MAX_TOKENS, STATE
from floorline.kernels.kv_cache.plan import BLOCK, STAGED
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.op import split_out

_TENSORS = tuple(f"_{name}" if "staged" in name else name for name in STATE)  # the attributes, in the op's order


def _is_contiguous_slice(sequences: object) -> bool:
    return isinstance(sequences, slice) and sequences.step in (None, 1)


def _require_count(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name}: must be a whole number, got {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name}: must be from {least} to {most}, got {value}")


class Int8KVCache:
    """One layer's keys and values for a batch of sequences, as INT8 codes together with their scales.

    Each channel has a bf16 scale for each block of 64 tokens. An append quantises the open block again from a 16-bit
    copy of the newest tokens, so nothing clips, errors do not add up, and the contents depend only on the tokens held,
    not on how they arrived. NaN and infinities get the codes that `quantize_kv` gives them.

    On a GPU, `append`, `attend`, `rollback` and `reset` never sync with the host, and `append` allocates nothing.

    Args:
        batch: sequences.
        capacity: tokens in each, rounded up to a multiple of 64.
        kv_heads, head_size: the shape of a token's key, and of its value. `head_size` is even.
        dtype: of the keys, values and queries: bf16 or fp16.

    Attributes:
        k_codes, v_codes: [batch, capacity, kv_heads, head_size] int8.
        k_scale, v_scale: [batch, capacity / 64, kv_heads, head_size] bf16.
        seq_lens: [batch] int32, the tokens held.
        dropped: [batch] int32, the tokens refused for want of room since the last `reset`.
    """

    def __init__(
        self,
        batch: int,
        capacity: int,
        kv_heads: int,
        head_size: int,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> None:
        _require_count("batch", batch, 0, MAX_TOKENS)
        _require_count("capacity", capacity, 1, MAX_TOKENS)
        _require_count("head_size", head_size, 2, MAX_CHANNELS)
        _require_count("kv_heads", kv_heads, 1, MAX_CHANNELS // head_size)
        if head_size % 2:
            raise ValueError(f"head_size: must be even, got {head_size}")
        if dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f"dtype: must be torch.bfloat16 or torch.float16, got {dtype!r}")

        def zeros(kind: torch.dtype, rows: int | None = None) -> Tensor:
            return torch.zeros((batch, rows, kv_heads, head_size) if rows else (batch,), dtype=kind, device=device)

        blocks = ceil_div(capacity, BLOCK)
        self.k_codes, self.v_codes = (zeros(torch.int8, blocks * BLOCK) for _ in range(2))
        self.k_scale, self.v_scale = (zeros(torch.bfloat16, blocks) for _ in range(2))
        # Position p is in row p % STAGED, for every p from `_staged_from` on.
        self._k_staged, self._v_staged = (zeros(dtype, STAGED) for _ in range(2))
        self.seq_lens, self._staged_from, self.dropped = (zeros(torch.int32) for _ in range(3))

    @property
    def capacity(self) -> int:
        return self.k_codes.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self._k_staged.dtype

    @property
    def nbytes(self) -> int:
        """The bytes of all its tensors."""
        return sum(getattr(self, name).nbytes for name in _TENSORS)

    def append(self, k: Tensor, v: Tensor, counts: Tensor | None = None) -> None:
        """Add T tokens to every sequence, or the last `counts[b]` of them to sequence b.

        A sequence without room for all its new tokens takes none of them, and `dropped` counts them.

        Args:
            k, v: [batch, T, kv_heads, head_size], of the cache's dtype, with any strides but the last.
            counts: [batch] int32 or int64 on the cache's device, clamped to 0..T. The padding before is never read.
        """
        if isinstance(k, Tensor) and k.device != self.k_codes.device:
            raise ValueError(f"k: is on {k.device}, but the cache is on {self.k_codes.device}")
        APPEND([k, v, counts, *[getattr(self, name) for name in _TENSORS], None], ())

    def attend(self, q: Tensor, *, cu_seqlens: Tensor | None = None, even_lengths: bool = False, **options: Any) -> Any:
        """Attend from the codes, for the queries of the newest tokens, with the options of `gqa_decode`.

        `q` is [batch, Hq, D] or [batch, T, Hq, D], and more than 8 tokens go to `gqa_prefill`. With `cu_seqlens`, it
        is [tokens, Hq, D], packed as that op takes it. A sequence that has lost tokens gets NaN until it is reset.
        """
        held: dict[str, Any] = {"k_scale": self.k_scale, "v_scale": self.v_scale, "dropped": self.dropped}
        if cu_seqlens is not None:
            return gqa_prefill(q, self.k_codes, self.v_codes, cu_seqlens, self.seq_lens, **held, **options)
        if isinstance(q, Tensor) and q.ndim == 4 and q.shape[1] > MAX_DECODED:
            return self._attend_batched(q, **options)
        return gqa_decode(q, self.k_codes, self.v_codes, self.seq_lens, even_lengths=even_lengths, **held, **options)

    def _attend_batched(self, q: Tensor, out: Any = None, **options: Any) -> Any:
        batch, tokens = q.shape[:2]
        if batch != len(self.seq_lens):
            raise ValueError(f"q: must have the cache's {len(self.seq_lens)} sequences, got {batch}")
        given = split_out(out, 2)
        if any(each.shape[:2] != q.shape[:2] or not each.is_contiguous() for each in given if each is not None):
            raise ValueError(f"out: for more than {MAX_DECODED} tokens, must be contiguous and start as q's shape does")
        starts = torch.arange(0, (batch + 1) * tokens, tokens, device=q.device)
        packed = tuple(None if each is None else each.flatten(0, 1) for each in given)
        results = self.attend(q.flatten(0, 1), cu_seqlens=starts, out=packed, **options)
        if isinstance(results, tuple):
            return tuple(each.unflatten(0, (batch, tokens)) for each in results)
        return results.unflatten(0, (batch, tokens))

    def rollback(self, counts: int | Tensor) -> None:
        """Forget each sequence's newest `counts` tokens (a number, or a tensor [batch]), or all if it has fewer.

        Up to 8 tokens back from a sequence's greatest length, the next append leaves exactly what it would have left
        had they never come. Further back, it may round the up to 63 tokens of the reopened block a second time.
        """
        self.seq_lens.sub_(self._per_sequence("counts", counts)).clamp_(min=0)

    def _per_sequence(self, name: str, counts: int | Tensor) -> int | Tensor:
        """Check a number, or a tensor with one for each sequence, and clamp it to 0..capacity."""
        if not isinstance(counts, Tensor):
            _require_count(name, counts, 0, 2**31 - 1)
            return min(counts, self.capacity)
        if counts.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name}: dtype must be int32 or int64, got {counts.dtype}")
        if (counts.shape, counts.device) != (self.seq_lens.shape, self.seq_lens.device):
            wanted = f"[{len(self.seq_lens)}] on {self.seq_lens.device}"
            raise ValueError(f"{name}: must be {wanted}, got {list(counts.shape)} on {counts.device}")
        return counts.clamp(0, self.capacity)

    def reset(self) -> None:
        """Empty every sequence. `cache[i].reset()` empties one."""
        self.seq_lens.zero_()
        self.dropped.zero_()

    def __getitem__(self, sequences: int | slice | Tensor) -> "Int8KVCache":
        """Return some sequences as a cache: a view for a number or a slice, and a copy for a tensor of indices."""
        batch = len(self.seq_lens)
        if isinstance(sequences, int):
            if not -batch <= sequences < batch:
                raise IndexError(f"sequence {sequences} is outside a cache of {batch}")
            sequences = slice(sequences, sequences + 1 or None)
        elif not (sequences.ndim == 1 if isinstance(sequences, Tensor) else _is_contiguous_slice(sequences)):
            raise TypeError(f"sequences: must be a number, a slice with step 1 or a 1-D tensor, got {sequences!r}")
        chosen = copy.copy(self)
        for name in _TENSORS:
            setattr(chosen, name, getattr(self, name)[sequences])
        return chosen

    def grown(self, capacity: int) -> "Int8KVCache":
        """Return a copy with at least this much room."""
        _require_count("capacity", capacity, self.capacity, MAX_TOKENS)
        batch, _, heads, head_size = self.k_codes.shape
        larger = Int8KVCache(batch, capacity, heads, head_size, dtype=self.dtype, device=self.k_codes.device)
        for name in _TENSORS:
            old = getattr(self, name)
            getattr(larger, name)[tuple(map(slice, old.shape))] = old
        return larger

    def trimmed(self, blocks: int | Tensor, capacity: int) -> "Int8KVCache":
        """Return a copy with room for `capacity` tokens, without each sequence's oldest `blocks` blocks of 64.

        This frees what a sliding window has left behind, and rounds nothing again. `blocks` is a number or a tensor
        [batch], and only full blocks go. Tokens that then do not fit are lost, and `dropped` counts them.
        """
        _require_count("capacity", capacity, 1, MAX_TOKENS)
        blocks = (self.seq_lens // BLOCK).clamp(max=self._per_sequence("blocks", blocks)).clamp(min=0).int()
        rows, kept, ring = (
            torch.arange(count, device=blocks.device) for count in (len(blocks), ceil_div(capacity, BLOCK), STAGED)
        )
        kept_blocks = rows[:, None], (blocks[:, None] + kept).clamp(max=self.capacity // BLOCK - 1)
        turned_ring = rows[:, None], (blocks[:, None] * BLOCK + ring) % STAGED
        result = copy.copy(self)
        result.k_codes, result.v_codes = (
            codes.unflatten(1, (-1, BLOCK))[kept_blocks].flatten(1, 2) for codes in (self.k_codes, self.v_codes)
        )
        result.k_scale, result.v_scale = self.k_scale[kept_blocks], self.v_scale[kept_blocks]
        result._k_staged, result._v_staged = self._k_staged[turned_ring], self._v_staged[turned_ring]
        result._staged_from = (self._staged_from - blocks * BLOCK).clamp(min=0)
        lengths = self.seq_lens - blocks * BLOCK
        result.seq_lens = lengths.clamp(max=result.capacity)
        result.dropped = self.dropped + (lengths - result.seq_lens).minimum(2**31 - 1 - self.dropped)
        return result
