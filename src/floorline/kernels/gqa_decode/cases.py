"""Benchmark inputs for the contiguous, paged, INT8 and FP8 definitions."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Inputs, Peer, Prepared, Shapes, normal, on_new_inputs, uniform
from floorline.kernels.gqa_decode import peers, reference
from floorline.kernels.gqa_decode.op import gqa_decode
from floorline.kernels.lengths import split


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    return {name: normal(shapes[name], generator) for name in ("q", "k_cache", "v_cache")}


def _build_int8(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    """Draw codes like those of quantised normal values, where the largest of 64 is about 2.6 standard deviations."""
    k, v = (normal(shapes[name], generator).mul_(48).round_().clamp_(-127, 127) for name in ("k_cache", "v_cache"))
    scales = {name: uniform(shapes[name], 0.5 / 48, 1.5 / 48, generator) for name in ("k_scale", "v_scale")}
    return {"q": normal(shapes["q"], generator), "k_cache": k, "v_cache": v, **scales}


def _build_fp8(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    """Draw normal values that use most of e4m3's range, and scales that bring them back to about 1."""
    k, v = (normal(shapes[name], generator).mul_(64).clamp_(-448, 448) for name in ("k_cache", "v_cache"))
    scales = {name: uniform(shapes[name], 0.5 / 64, 1.5 / 64, generator) for name in ("k_scale", "v_scale")}
    return {"q": normal(shapes["q"], generator), "k_cache": k, "v_cache": v, **scales}


def _build_paged(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    """Scatter the pages, with lengths that differ up to sevenfold. The lengths depend on the shape alone."""
    (batch, *_), (used,) = shapes["q"], shapes["kv_indices"]
    rng = random.Random(used)
    ends = torch.tensor([0.0, *(rng.uniform(1, 7) for _ in range(batch))], dtype=torch.float64).cumsum(0)
    inputs, kv_indptr = _build(shapes, generator), (ends * (used / max(float(ends[-1]), 1))).round()
    return inputs | {"kv_indptr": kv_indptr.to(generator.device), "kv_indices": scattered_pages(shapes, generator)}


def scattered_pages(shapes: Shapes, generator: torch.Generator) -> Tensor:
    (used,), pages = shapes["kv_indices"], shapes["k_cache"][0]
    return torch.randperm(max(pages, used), generator=generator, device=generator.device)[:used] % max(pages, 1)


def _build_partly_filled(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    """Scatter the pages, and end each sequence anywhere in its last. The lengths depend on the shape alone."""
    (batch, *_), (used,), page_size = shapes["q"], shapes["kv_indices"], shapes["k_cache"][1]
    pages, rng = split(used, batch, shapes.axes), random.Random(used)
    last = [rng.randint(1, max(page_size, 1)) if count else 0 for count in pages]
    lists = {
        "kv_indptr": [0, *itertools.accumulate(pages)],
        "kv_last_page_len": last,
        "seq_lens": [max(count - 1, 0) * page_size + keys for count, keys in zip(pages, last, strict=True)],
    }
    build = _build if "k_scale" not in shapes else _build_fp8 if len(shapes["k_scale"]) == 1 else _build_int8
    inputs = build(shapes, generator)
    inputs |= {name: torch.tensor(each, device=generator.device) for name, each in lists.items() if name in shapes}
    return inputs | {"kv_indices": scattered_pages(shapes, generator)}


def _ours(inputs: Inputs) -> Callable[[], Any]:
    options: Inputs = {"return_lse": True, "lse_base2": True} if "kv_indptr" in inputs else {}
    return functools.partial(gqa_decode, **inputs, **options)


def _ours_by_last_page(inputs: Inputs) -> Callable[[], Any]:
    """Bind the op. It takes whole lengths, and the three small launches that work them out are timed with it."""
    call: Any = _ours({name: value for name, value in inputs.items() if name != "kv_last_page_len"})
    return lambda: call(seq_lens=peers.seq_lens(inputs))


def _dequantised(inputs: Inputs) -> Prepared:
    """Run our own kernel on the dequantised cache."""
    caches = [torch.empty_like(inputs[name], dtype=inputs["q"].dtype) for name in ("k_cache", "v_cache")]

    def dequantise() -> None:
        for cache, side in zip(caches, "kv", strict=True):
            codes, scale = inputs[f"{side}_cache"], inputs[f"{side}_scale"]
            blocks = (scale.shape[1], -1)
            torch.mul(codes.unflatten(1, blocks), scale[:, :, None], out=cache.unflatten(1, blocks))

    unscaled = {name: value for name, value in inputs.items() if name not in ("k_scale", "v_scale")}
    call = _ours(unscaled | {"k_cache": caches[0], "v_cache": caches[1]})
    return Prepared(call, on_new_inputs(inputs, dequantise), slack=2)  # the copy is rounded to 16 bits


def _first_pages(inputs: Inputs) -> Tensor:
    starts = inputs["kv_indptr"][:-1].long()
    return inputs["kv_indices"][starts[starts < len(inputs["kv_indices"])]].long()


_INT8_PEERS = (Peer("floorline bf16", _dequantised), *peers.ON_FP8)

_CACHES = ("k_cache",), ("v_cache",)
_HARD = hard_inputs.attention(*_CACHES, lambda _: (slice(None), slice(1)))
_INT8_HARD = {
    "large scores": hard_inputs.large("q", "v_scale"),
    "outlier channels": hard_inputs.outlier_channels("k_scale", "v_scale", factor=32),
    "tiny values": hard_inputs.tiny("v_scale"),
}
_FP8_HARD = {name: _INT8_HARD[name] for name in ("large scores", "tiny values")}
PAGED_HARD = hard_inputs.attention(*_CACHES, _first_pages) | {"skewed lengths": hard_inputs.skewed_bounds("kv_indptr")}

CASES = {
    "gqa_decode": Case(_build, reference.contiguous, _ours, peers.CONTIGUOUS, hard=_HARD),
    "gqa_decode_int8": Case(_build_int8, reference.contiguous, _ours, _INT8_PEERS, hard=_INT8_HARD),
    "gqa_paged_decode": Case(_build_paged, reference.paged, _ours, peers.PAGED, hard=PAGED_HARD),
    "gqa_paged_decode_last_page": Case(
        _build_partly_filled, reference.paged, _ours_by_last_page, peers.PARTLY_FILLED, hard=PAGED_HARD
    ),
    "gqa_paged_decode_seq_lens": Case(
        _build_partly_filled, reference.paged, _ours, peers.PARTLY_FILLED, hard=PAGED_HARD
    ),
    "gqa_paged_decode_int8": Case(_build_partly_filled, reference.paged, _ours, _INT8_PEERS, hard=_INT8_HARD),
    "gqa_paged_decode_fp8": Case(_build_partly_filled, reference.paged, _ours, peers.ON_FP8, hard=_FP8_HARD),
}
