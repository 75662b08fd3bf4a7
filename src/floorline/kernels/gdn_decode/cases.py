"""Benchmark inputs for a Gated DeltaNet decode step."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Inputs, Peer, Prepared, Shapes, normal, uniform
from floorline.kernels.gdn_decode import peers, reference
from floorline.kernels.gdn_decode.op import gdn_decode


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Draw unit q and k (with beta |k|^2 above 2 the state diverges), and gates as the model initialises them."""
    time_step = uniform(shapes["dt_bias"], math.log(0.001), math.log(0.1), generator).exp()
    return {
        **{name: F.normalize(normal(shapes[name], generator), dim=-1) for name in ("q", "k")},
        **{name: normal(shapes[name], generator) for name in ("v", "a", "b")},
        "state": 0.3 * normal(shapes["state"], generator),
        "A_log": uniform(shapes["A_log"], 1, 16, generator).log(),
        "dt_bias": time_step.expm1().log(),
    }


def _build_mtp(shapes: Shapes, generator: torch.Generator) -> dict[str, torch.Tensor]:
    slots = torch.randperm(shapes["state"][0], generator=generator, device=generator.device)[: shapes["q"][0]]
    steps = torch.zeros(shapes["step_states"], device=generator.device)
    return _build(shapes, generator) | {"state_indices": slots, "step_states": steps}


def _ours(inputs: Inputs, **options: Any) -> Callable[[], Any]:
    arguments: list[Any] = [
        inputs.get(name) for name in ("q", "k", "v", "state", "A_log", "a", "dt_bias", "b", "scale")
    ]
    options |= {name: inputs[name] for name in ("qk_l2norm", "state_indices", "step_states") if name in inputs}
    return functools.partial(gdn_decode, *arguments, **options)


def _ours_pooled(inputs: Inputs) -> Prepared:
    pool, indices, reset = peers.private_pool(inputs)
    return Prepared(_ours({**inputs, "state": pool, "state_indices": indices}, inplace=True), reset)


def _uneven_norms(inputs: Inputs, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Where the op normalises q and k, give them lengths from 2^-12, at which its epsilon counts, to 2^8."""
    names = ("q", "k") if inputs.get("qk_l2norm") else ()
    return {n: inputs[n] * uniform((*inputs[n].shape[:-1], 1), -12, 8, generator).exp2().to(inputs[n]) for n in names}


_VARIANTS = (Peer("floorline pooled", _ours_pooled),)
# Each step then keeps about 0.9999 of the state, and a write replaces little of it.
LONG_MEMORY = hard_inputs.together(hard_inputs.scaled(A_log=0, dt_bias=0), hard_inputs.shifted(dt_bias=-10, b=-4))
SATURATED_GATES = hard_inputs.large("a", "b", "v")
_HARD = {"long memory": LONG_MEMORY, "saturated gates": SATURATED_GATES, "tiny values": hard_inputs.tiny("v", "state")}
_HARD["uneven norms"] = _uneven_norms
CASES = {
    "gdn_decode": Case(_build, reference.gdn_decode, _ours, peers.DECODE, _VARIANTS, hard=_HARD),
    "gdn_mtp": Case(_build_mtp, reference.gdn_mtp, functools.partial(_ours, update_state=False), peers.MTP, hard=_HARD),
}
