"""Benchmark inputs for sparse MLA."""

import functools

import torch
from torch import Tensor

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Inputs, Shapes, normal, with_unsigned_bytes
from floorline.kernels.formats.mla import FP4_BYTES, V4_BYTES, codes_and_scales, quantize
from floorline.kernels.sparse_mla import peers, reference, spec
from floorline.kernels.sparse_mla.op import mixed_mla_decode, sparse_mla_prefill
from floorline.kernels.sparse_mla.plan import HEAD_DIM


def _random_order(rows: int, count: int, generator: torch.Generator) -> Tensor:
    return torch.rand(rows, count, generator=generator, device=generator.device).argsort(1)


def _build_prefill(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    """Build rows that list the compressed tokens that they chose, their window, and then -1."""
    (rows, topk), device = shapes["indices"], generator.device
    compressed, *by_row = spec.prefill_choices(shapes.axes)
    choices, recent = (torch.tensor(each, dtype=torch.int64, device=device)[:, None] for each in by_row)
    most = min(compressed, max(topk - spec.WINDOW, 0))
    picks = torch.zeros(rows, topk, dtype=torch.int64, device=device)
    for start in range(0, rows if most else 0, 512):
        seen = torch.arange(compressed, device=device) < choices[start : start + 512]
        scores = torch.rand(seen.shape, generator=generator, device=device) + seen
        picks[start : start + 512, :most] = scores.topk(most).indices
    chosen, window = choices.clamp(max=most), recent.clamp(max=min(topk, spec.WINDOW))
    position = torch.arange(topk, device=device)
    indices = picks.where(position < chosen, compressed + recent - window + position - chosen)
    floats = {name: normal(shapes[name], generator) for name in ("q", "kv", "sink")}
    return floats | {"indices": indices.where(position < chosen + window, -1), "length": (chosen + window)[:, 0]}


def _decode_indices(shapes: Shapes, bits: int, generator: torch.Generator) -> Tensor:
    """Give each request its own shuffled pages. Its FP8 windows overlap, and its FP4 choices have a common part."""
    (rows, topk), (pages, page_size, _) = shapes[f"indices{bits}"], shapes[f"cache{bits}"]
    (count, each), device = spec.requests(shapes.axes), generator.device
    if not (pages and page_size and rows):
        return torch.full((rows, topk), -1, device=device)
    owned, own = max(1, (pages - 1) // count), spec.own_entries(shapes.axes, bits)
    page_table = _random_order(1, max(pages, count * owned), generator)[0, : count * owned].view(count, owned) % pages
    row, entry = torch.arange(each, device=device)[:, None], torch.arange(topk, device=device)
    if bits == 8:  # across the end of a page
        position = ((page_size - topk // 2 + row + entry) % (owned * page_size)).flatten().expand(count, -1)
    else:
        rank = (entry + (entry >= topk - own) * row * own).gather(1, _random_order(each, topk, generator))
        position = _random_order(count, owned * page_size, generator)[:, rank.flatten() % (owned * page_size)]
    return (page_table.gather(1, position // page_size) * page_size + position % page_size).view(rows, topk)


def _decode_cache(shape: tuple[int, ...], indices: Tensor, generator: torch.Generator) -> Tensor:
    """Build a cache that is NaN but for the listed tokens."""
    (_, page_size, token_bytes), listed = shape, indices[indices >= 0].unique()
    codes, scales = quantize(normal((len(listed), HEAD_DIM), generator), token_bytes)
    if token_bytes == FP4_BYTES:
        # With scales of 1, 1.25 or 1.5 times a power of two, the peer's FP8 holds the same values and can be judged.
        scales = (scales & 0xF8) | (scales & 6).clamp(max=4)
    cache = torch.full(shape, 255, dtype=torch.uint8, device=generator.device)
    targets = codes_and_scales(cache, "split" if token_bytes == V4_BYTES else "interleaved")
    for target, part in zip(targets, (codes, scales), strict=True):
        target[listed // max(page_size, 1), listed % max(page_size, 1)] = part
    return cache


def _build_decode(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    inputs = {name: normal(shapes[name], generator) for name in ("q", "sink")}
    for bits in (8, 4):
        inputs[f"indices{bits}"] = indices = _decode_indices(shapes, bits, generator)
        inputs[f"cache{bits}"] = _decode_cache(shapes[f"cache{bits}"], indices, generator)
    return inputs


def _short_lists(inputs: Inputs, generator: torch.Generator) -> dict[str, Tensor]:
    """Cut every other row's lists to one entry, as at the start of a request."""
    made = {name: inputs[name].clone() for name in ("indices", "indices8", "indices4", "length") if name in inputs}
    for name, tensor in made.items():
        if name == "length":
            tensor[::2].clamp_(max=1)
        else:
            tensor[::2, int(name != "indices4") :] = -1
    return made


_HARD = {
    "large scores": hard_inputs.large("q"),
    "attention sinks and skewed lengths": hard_inputs.together(hard_inputs.shifted(sink=10), _short_lists),
}

CASES = {
    "mixed_mla_decode": Case(
        _build_decode,
        reference.decode,
        lambda inputs: functools.partial(mixed_mla_decode, **with_unsigned_bytes(inputs), return_lse=True),
        (peers.DECODE,),
        hard=_HARD,
    ),
    "mixed_mla_decode_v4": Case(
        _build_decode,
        reference.decode_v4,
        lambda inputs: functools.partial(
            mixed_mla_decode, **with_unsigned_bytes(inputs), layout="split", return_lse=True
        ),
        (peers.DECODE_V4,),
        hard=_HARD,
    ),
    "sparse_mla_prefill": Case(
        _build_prefill,
        reference.prefill,
        lambda inputs: functools.partial(sparse_mla_prefill, **inputs, return_lse=True, return_max_logits=True),
        (peers.PREFILL,),
        hard=_HARD | {"outlier channels": hard_inputs.outlier_channels("kv", factor=32)},
    ),
}
