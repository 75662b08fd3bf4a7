"""Benchmark inputs for the expert layer."""

import functools
from collections.abc import Callable

import torch

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Harden, Inputs, Shapes, normal, with_unsigned_bytes
from floorline.kernels.grouped_gemm_fp8_fp4.cases import random_weights
from floorline.kernels.grouped_gemm_fp8_fp4.spec import routed_ids
from floorline.kernels.moe import reference
from floorline.kernels.moe.op import moe
from floorline.kernels.moe.peers import PEERS


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """The floor counts the experts in use, so the seed only renames them."""
    n, device = shapes.axes, generator.device
    drawn = routed_ids(n["M"] * n["top_k"], n["E"], n.get("skew", 0), n["top_k"])
    names = torch.randperm(n["E"], generator=generator, device=device)
    w13, w13_scale = random_weights(n["E"], n["gate_up"], n["D"], generator)
    w2, w2_scale = random_weights(n["E"], n["D"], n["gate_up"] // 2, generator)
    return {
        "x": normal(shapes["x"], generator),
        "ids": names[torch.tensor(drawn, dtype=torch.int64, device=device)].view(shapes["ids"]),
        "weights": normal(shapes["weights"], generator).softmax(1),
        "w13": w13,
        "w13_scale": w13_scale,
        "w2": w2,
        "w2_scale": w2_scale,
    }


def _same_experts(inputs: Inputs, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Send every token to the first one's experts."""
    return {"ids": inputs["ids"][:1].expand_as(inputs["ids"]).clone()}


def _ours(inputs: Inputs) -> Callable[[], torch.Tensor]:
    return functools.partial(moe, **with_unsigned_bytes(inputs))


_HARD: dict[str, Harden] = {
    "outlier channels": hard_inputs.outlier_channels("x", factor=16.0),
    "skewed routing and tiny values": hard_inputs.together(_same_experts, hard_inputs.tiny("x")),
}
CASES = {"moe": Case(_build, reference.moe, _ours, PEERS, hard=_HARD)}
