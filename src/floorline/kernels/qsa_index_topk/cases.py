"""Inputs, and the output check."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Inputs, Outputs, Shapes, normal
from floorline.kernels.qsa_index_topk import reference
from floorline.kernels.qsa_index_topk.op import qsa_index_topk
from floorline.kernels.qsa_index_topk.peers import PEERS
from floorline.kernels.qsa_index_topk.plan import TOPK
from floorline.kernels.qsa_index_topk.spec import lengths

SLACK = 1e-4  # of a row's highest score: more than the order of a sum moves it, and less than rounding to bf16 does


def shuffled_pages(shapes: Shapes, generator: torch.Generator) -> Tensor:
    """Return a page table that leaves out page 0, and starts over if the cache has too few."""
    (rows, width), pages = shapes["page_table"], shapes["k_cache"][0]
    order = torch.randperm(max(pages - 1, 1), generator=generator, device=generator.device) + (pages > 1)
    return order[torch.arange(rows * width, device=generator.device) % len(order)].view(rows, width)


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    return {
        **{name: normal(shapes[name], generator) for name in ("q", "k_cache")},
        "page_table": shuffled_pages(shapes, generator),
        "context_lens": torch.tensor(lengths(shapes.axes), device=generator.device),
    }


def row_fault(indices: Tensor, scores: Tensor) -> str | None:
    count = min(len(scores), TOPK)
    chosen = indices[:count].long()
    if (indices[count:] != -1).any() or ((chosen < 0) | (chosen >= len(scores))).any() or len(chosen.unique()) < count:
        return f"must hold {count} distinct blocks below {len(scores)}, and then only -1"
    if len(scores) <= TOPK:
        return None
    best = scores.topk(TOPK).values
    lowest, highest_left = float(scores[chosen].min()), float(scores.index_fill(0, chosen, 0.0).max())
    if max(float(best[-1]) - lowest, highest_left - float(best[-1])) > SLACK * float(best[0]):
        return f"has a block that scores {lowest:.6g} and lacks one that scores {highest_left:.6g}"
    return None


def check_outputs(inputs: Inputs, outputs: Outputs, expected: Outputs) -> dict[str, str | None]:
    """Accept the best blocks in any order, and with ties falling either way."""
    for row, length in enumerate(inputs["context_lens"].tolist()):
        indices = outputs["block_indices"][row]
        if torch.equal(indices, expected["block_indices"][row]):
            continue
        scores = reference.row_scores(inputs["q"][row], inputs["k_cache"], inputs["page_table"][row], length)
        if fault := row_fault(indices, scores):
            return {"block_indices": f"row {row} {fault}"}
    return {"block_indices": None}


def _ours(inputs: Inputs) -> Callable[[], Any]:
    return functools.partial(qsa_index_topk, **inputs)


CASES = {
    "qsa_index_topk": Case(
        build=_build,
        reference=reference.qsa_index_topk,
        ours=_ours,
        peers=PEERS,
        check_outputs=check_outputs,
        hard={
            # All in a few bins of a histogram, where a radix select may run out of room.
            "large scores that lie close together": hard_inputs.shifted(q=4, k_cache=4),
            "tiny scores and skewed lengths": hard_inputs.together(
                hard_inputs.tiny("q", "k_cache"), hard_inputs.skewed_lengths("context_lens", TOPK + 1, 1, TOPK)
            ),
        },
    )
}
