"""Appending in plain torch, a sequence at a time. It reads the lengths on the host."""

from typing import Any

import torch
from torch import Tensor

from floorline.kernels.kv_cache.plan import BLOCK, STAGED
from floorline.kernels.kv_int8.reference import find_scales, quantize_kv


def _block_scales(tokens: Tensor) -> Tensor:
    """Rounded up to bf16, so that no value clips."""
    return ((find_scales(tokens).view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)


def _write(new: Tensor, codes: Tensor, scales: Tensor, staged: Tensor, length: int, staged_from: int) -> None:
    """One sequence's keys or values, with heads and their dimensions as one axis."""
    first, end = length - length % BLOCK, length + len(new)
    positions = torch.arange(first, end, device=new.device)
    kept = staged[positions[: length - first] % STAGED]
    if (lost := min(staged_from, length) - first) > 0:
        largest = torch.finfo(new.dtype).max
        kept[:lost] = (codes[first : first + lost] * scales[first // BLOCK].float()).clamp(-largest, largest)
    tokens = torch.cat([kept, new])
    for block, part in enumerate(tokens.split(BLOCK), first // BLOCK):
        scales[block] = _block_scales(part)
        codes[block * BLOCK :][: len(part)] = quantize_kv(x=part, scale=scales[block])
    staged[positions[-STAGED:] % STAGED] = tokens[-STAGED:]


def append(t: Any) -> None:
    (batch, tokens), capacity = t.k.shape[:2], t.k_codes.shape[1]
    counts = [tokens] * batch if t.counts is None else t.counts.clamp(0, tokens).tolist()
    states = zip(counts, t.seq_lens.clamp(0, capacity).tolist(), t.staged_from.tolist(), strict=True)
    for b, (count, length, staged_from) in enumerate(states):
        if length + count > capacity:
            t.dropped[b] = min(int(t.dropped[b]) + count, 2**31 - 1)
        elif count:
            for new, *stored in ((t.k, t.k_codes, t.k_scale, t.k_staged), (t.v, t.v_codes, t.v_scale, t.v_staged)):
                codes, scales, staged = (each[b].flatten(1) for each in stored)
                _write(new[b, -count:].flatten(1), codes, scales, staged, length, staged_from)
            t.seq_lens[b] = length + count
            t.staged_from[b] = max(min(staged_from, length - length % BLOCK), length + count - STAGED)
