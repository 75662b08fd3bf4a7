"""Benchmark inputs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Inputs, Shapes, normal
from floorline.kernels.qsa_index_topk.cases import shuffled_pages
from floorline.kernels.qsa_index_topk.spec import lengths
from floorline.kernels.qsa_sparse_gqa_decode import reference
from floorline.kernels.qsa_sparse_gqa_decode.op import qsa_sparse_gqa_decode
from floorline.kernels.qsa_sparse_gqa_decode.peers import PEERS
from floorline.kernels.qsa_sparse_gqa_decode.plan import BLOCK
from floorline.kernels.qsa_sparse_gqa_decode.spec import chosen_blocks


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    rows, width = shapes["block_indices"]
    lists = [blocks + [-1] * (width - len(blocks)) for blocks in chosen_blocks(shapes.axes)]
    return {
        "q": 2 * normal(shapes["q"], generator),
        **{name: normal(shapes[name], generator) for name in ("k_cache", "v_cache")},
        "page_table": shuffled_pages(shapes, generator),
        "block_indices": torch.tensor(lists, device=generator.device).view(rows, width),
        "seq_lens": torch.tensor(lengths(shapes.axes), device=generator.device),
    }


def _skewed_lengths(inputs: Inputs, generator: torch.Generator) -> dict[str, Tensor]:
    """Shorten some rows to a few tokens, and list all their finished blocks."""
    seq_lens = hard_inputs.skewed_lengths("seq_lens", 2 * BLOCK + 1, 1, BLOCK)(inputs, generator)["seq_lens"]
    blocks = torch.arange(inputs["block_indices"].shape[1], device=generator.device)
    listed = blocks.where(blocks < seq_lens[:, None] // BLOCK, -1)
    shortened = (seq_lens != inputs["seq_lens"])[:, None]
    return {"seq_lens": seq_lens, "block_indices": listed.where(shortened, inputs["block_indices"])}


def _ours(inputs: Inputs) -> Callable[[], Any]:
    return functools.partial(qsa_sparse_gqa_decode, **inputs)


CASES = {
    "qsa_sparse_gqa_decode": Case(
        build=_build,
        reference=reference.qsa_sparse_gqa_decode,
        ours=_ours,
        peers=PEERS,
        hard={
            **hard_inputs.attention(("k_cache",), ("v_cache",), lambda _: (slice(None), slice(1))),
            "skewed lengths": _skewed_lengths,
        },
    )
}
