"""Sparse MLA prefill and decode in plain torch, in fp32."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from floorline.kernels.formats.mla import codes_and_scales, dequantize

CHUNK_KEYS = 2**16  # gathered at a time, 2 KiB each


def _valid_entries(indices: Tensor, length: Tensor | None, tokens: int) -> Tensor:
    valid = (indices >= 0) & (indices < tokens)
    position = torch.arange(indices.shape[1], device=indices.device)
    return valid if length is None else valid & (position < length[:, None])


def _attend(
    q: Tensor, keys_of: Callable[[slice], Tensor], valid: Tensor, sink: Tensor | None, sm_scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return out, lse and max_logits. `keys_of` gives some rows' keys, with anything at all for invalid entries."""
    out = q.new_zeros(q.shape, dtype=torch.float32)
    lse, max_logits = out.new_full(q.shape[:2], math.inf), out.new_full(q.shape[:2], -math.inf)
    step = max(1, CHUNK_KEYS // max(valid.shape[1], 1))
    for start in range(0, len(q) if valid.shape[1] else 0, step):
        rows = slice(start, start + step)
        keys = keys_of(rows).float().where(valid[rows, :, None], 0.0)
        scores = (q[rows].float() @ keys.mT) * (q.shape[2] ** -0.5 if sm_scale is None else sm_scale)
        scores = scores.where(valid[rows, None], -math.inf)
        lse[rows] = scores.logsumexp(2).where(valid[rows].any(1, keepdim=True), math.inf)
        max_logits[rows] = scores.amax(2)
        # Not exp(scores - lse): beside a large maximum, lse has lost the size of the sum.
        shift = max_logits[rows].nan_to_num(math.nan, math.inf, 0.0)
        probs = (scores - shift[:, :, None]).exp()
        row_sum = probs.sum(2) + (0 if sink is None else (sink - shift).exp())
        out[rows] = (probs / row_sum.clamp(min=1)[:, :, None]) @ keys
    return out, lse, max_logits


def prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sink: Tensor | None = None,
    length: Tensor | None = None,
    sm_scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    indices = indices if len(kv) else indices[:, :0]
    valid = _valid_entries(indices, length, len(kv))
    return _attend(q, lambda rows: kv[indices[rows].where(valid[rows], 0).long()], valid, sink, sm_scale)


def decode(
    q: Tensor,
    cache8: Tensor,
    cache4: Tensor,
    indices8: Tensor,
    indices4: Tensor,
    sink: Tensor | None = None,
    length8: Tensor | None = None,
    length4: Tensor | None = None,
    sm_scale: float | None = None,
    layout: str = "interleaved",
) -> tuple[Tensor, Tensor]:
    lists = []
    for cache, indices, length in ((cache8, indices8, length8), (cache4, indices4, length4)):
        listed = indices if cache.numel() else indices[:, :0]
        valid = _valid_entries(listed, length, cache.shape[0] * cache.shape[1])
        lists.append((codes_and_scales(cache, layout), listed.where(valid, 0).long(), valid))

    def keys_of(rows: slice) -> Tensor:
        found = []
        for (codes, scales), index, _ in lists:
            page, slot = index[rows] // max(codes.shape[1], 1), index[rows] % max(codes.shape[1], 1)
            found.append(dequantize(codes[page, slot], scales[page, slot]))
        return torch.cat(found, 1)

    return _attend(q, keys_of, torch.cat([valid for _, _, valid in lists], 1), sink, sm_scale)[:2]


def decode_v4(
    q: Tensor,
    cache8: Tensor,
    cache4: Tensor,
    indices8: Tensor,
    indices4: Tensor,
    sink: Tensor | None = None,
    sm_scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    return decode(q, cache8, cache4, indices8, indices4, sink, sm_scale=sm_scale, layout="split")
