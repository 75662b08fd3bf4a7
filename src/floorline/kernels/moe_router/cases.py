"""The router's benchmark inputs, output check and peers."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Inputs, Outputs, Shapes, normal
from floorline.kernels.moe_router import reference
from floorline.kernels.moe_router.op import moe_router
from floorline.kernels.moe_router.peers import PEERS
from floorline.kernels.moe_router.spec import TIE, TOP_K


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, torch.Tensor]:
    return {
        "x": normal(shapes["x"], generator),
        "weight": normal(shapes["weight"], generator) * max(shapes["x"][1], 1) ** -0.5,
        "bias": 0.1 * normal(shapes["bias"], generator),
    }


def _ours(inputs: Inputs) -> Callable[[], Any]:
    return functools.partial(moe_router, inputs["x"], inputs["weight"], inputs["bias"], scale=inputs.get("scale", 1.0))


def check_outputs(inputs: Inputs, outputs: Outputs, expected: Outputs) -> dict[str, str | None]:
    """Check ids by their scores, so that near ties may fall either way, and weights against the ids given."""
    ids, scores = outputs["ids"].long(), reference.scores_of(inputs["x"], inputs["weight"])
    if ((ids < 0) | (ids >= scores.shape[1])).any():
        return {"ids": "an id is outside the experts", "weights": None}
    ranking, picked = scores + inputs["bias"], scores.gather(1, ids)
    gaps = (ranking.gather(1, ids) - ranking.gather(1, expected["ids"].long())).abs()
    misplaced = (~(gaps < TIE) & (ids != expected["ids"])).any(1) | (ids.sort().values.diff() == 0).any(1)
    wanted = picked / (picked.sum(1, keepdim=True) + 1e-20) * inputs.get("scale", 1.0)
    off = ~torch.isclose(outputs["weights"], wanted, rtol=1e-4, atol=1e-6).all(1)

    def fault(name: str, wrong: torch.Tensor, right: torch.Tensor) -> str | None:
        if not wrong.any():
            return None
        row, count = int(wrong.byte().argmax()), int(wrong.sum())
        return f"{count} rows are wrong; row {row} is {outputs[name][row].tolist()}, not {right[row].tolist()}"

    return {"ids": fault("ids", misplaced, expected["ids"]), "weights": fault("weights", off, wanted)}


def _skewed_routing(inputs: Inputs, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Let the last experts, which lie side by side, win nearly every token, with every ranking below zero."""
    bias = inputs["bias"] - 4
    bias[-TOP_K - 2 :] += 2
    return {"bias": bias}


_HARD = {"large logits": hard_inputs.scaled(x=32), "skewed routing": _skewed_routing}
CASES = {"moe_router": Case(_build, reference.moe_router, _ours, PEERS, check_outputs=check_outputs, hard=_HARD)}
