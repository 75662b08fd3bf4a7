"""Benchmark inputs for prefill over a paged cache."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Inputs, Shapes, normal
from floorline.kernels.gqa_decode.cases import PAGED_HARD, scattered_pages
from floorline.kernels.gqa_decode.peers import seq_lens
from floorline.kernels.gqa_prefill import peers, reference, spec
from floorline.kernels.gqa_prefill.op import gqa_prefill


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    """Scatter the pages. Each sequence but the first ends anywhere in its last. The lengths depend on the shape."""
    (tokens, pages), page_size = spec.drawn_lengths(shapes.axes), shapes["k_cache"][1]
    rng = random.Random(len(pages))
    last = [0 if not count else rng.randint(1, page_size) if b else page_size for b, count in enumerate(pages)]
    lists = {
        "qo_indptr": [0, *itertools.accumulate(tokens)],
        "kv_indptr": [0, *itertools.accumulate(pages)],
        "kv_last_page_len": [*last, 0],
        "seq_lens": [max(count - 1, 0) * page_size + keys for count, keys in zip(pages, last, strict=True)],
    }
    inputs = {name: normal(shapes[name], generator) for name in ("q", "k_cache", "v_cache")}
    for name in (name for name in lists if name in shapes):
        inputs[name] = torch.tensor(lists[name][: shapes[name][0]], device=generator.device)
    return inputs | {"kv_indices": scattered_pages(shapes, generator)}


def _ours(inputs: Inputs) -> Callable[[], Any]:
    """Bind the op. It takes whole lengths: from `kv_last_page_len`, three small launches are timed with it."""
    given = {name: value for name, value in inputs.items() if name not in ("qo_indptr", "kv_last_page_len")}
    call = functools.partial(gqa_prefill, **given, cu_seqlens=inputs["qo_indptr"], return_lse=True, lse_base2=True)
    return (lambda: call(seq_lens=seq_lens(inputs))) if "kv_last_page_len" in inputs else call


_HARD = PAGED_HARD | {"skewed queries": hard_inputs.skewed_bounds("qo_indptr")}
CASES = {each.name: Case(_build, reference.paged_prefill, _ours, peers.PAGED, hard=_HARD) for each in spec.SIGNATURES}
