"""Benchmark inputs and the output check for Gated DeltaNet prefill."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Inputs, Outputs, Shapes
from floorline.kernels.gdn_decode import cases as decode
from floorline.kernels.gdn_prefill import reference
from floorline.kernels.gdn_prefill.op import gdn_prefill
from floorline.kernels.gdn_prefill.peers import PEERS
from floorline.kernels.gdn_prefill.spec import GDN_PREFILL, TOLERANCE
from floorline.kernels.lengths import LENGTH_AXES, split


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    """Draw decode's values, and cut them as LENGTH_AXES say, or else at random. The cuts depend on the shape alone."""
    tokens, sequences = shapes["q"][0], shapes["cu_seqlens"][0] - 1
    if shapes.axes.keys() & LENGTH_AXES:
        cuts = [*itertools.accumulate(split(tokens, sequences, shapes.axes))][:-1]
    else:
        cuts = random.Random(f"{tokens} {sequences}").sample(range(1, max(tokens, sequences)), max(sequences - 1, 0))
    bounds = torch.tensor([0, *sorted(cuts), tokens][: sequences + 1], device=generator.device).clamp(max=tokens)
    return decode.CASES["gdn_decode"].build(shapes, generator) | {"cu_seqlens": bounds}


def fault(actual: Tensor, expected: Tensor) -> str | None:
    """Say how `actual` misses the tolerance, if it does. 1 element in 10,000 may be off by three times its bound.

    The L2 bound is for each head: under strong decay a row is one product q . k, which can cancel to nearly nothing.
    """
    if not actual.numel():
        return None
    error, size = (actual.float() - expected.float()).abs().nan_to_num(torch.inf, torch.inf), expected.float().abs()
    bound = TOLERANCE.element * (size + size.square().mean().sqrt())
    if (far := int((error > 3 * bound).sum())) or (near := int((error > bound).sum())) > error.numel() // 10_000:
        return f"{far or near} of {error.numel()} elements are outside {'3 times ' if far else ''}the tolerance"
    errors, norms = (x.transpose(0, 1).flatten(1).norm(dim=1) for x in (error, size))
    relative = (errors / norms.clamp(min=0.01 * norms.mean())).nan_to_num(0.0, torch.inf)
    if (worst := float(relative.max())) > TOLERANCE.row:
        return f"head {int(relative.argmax())} has relative error {worst:.3g}, over {TOLERANCE.row:g}"
    return None


def check_outputs(inputs: Inputs, outputs: Outputs, expected: Outputs) -> dict[str, str | None]:
    return {name: fault(outputs[name], wanted) for name, wanted in expected.items()}


def _ours(inputs: Inputs) -> Callable[[], Any]:
    arguments: list[Any] = [inputs.get(each.name) for each in GDN_PREFILL.inputs]
    return functools.partial(gdn_prefill, *arguments)


def _repeated_key(inputs: Inputs, generator: torch.Generator) -> dict[str, Tensor]:
    """Repeat each key 128 times, as a run of one token does, and write it at full strength to a state that lasts."""
    keys = inputs["k"][torch.arange(len(inputs["k"]), device=generator.device) // 128 * 128]
    return {**decode.LONG_MEMORY(inputs, generator), "k": keys, "b": inputs["b"] + 3}


_HARD = {
    "long memory and skewed lengths": hard_inputs.together(decode.LONG_MEMORY, hard_inputs.skewed_bounds("cu_seqlens")),
    "saturated gates": decode.SATURATED_GATES,
    "a repeated key": _repeated_key,
}
CASES = {"gdn_prefill": Case(_build, reference.gdn_prefill, _ours, PEERS, check_outputs=check_outputs, hard=_HARD)}
