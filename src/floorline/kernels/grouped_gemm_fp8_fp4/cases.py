"""Benchmark inputs for the grouped GEMM."""

import functools
import itertools
from collections.abc import Callable

import torch

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Harden, Inputs, Shapes, normal, with_unsigned_bytes
from floorline.kernels.grouped_gemm_fp8_fp4 import reference
from floorline.kernels.grouped_gemm_fp8_fp4.op import grouped_gemm_fp8_fp4
from floorline.kernels.grouped_gemm_fp8_fp4.peers import PEERS
from floorline.kernels.grouped_gemm_fp8_fp4.spec import routing
from floorline.kernels.quantize_fp8.reference import quantize_activations_fp8


def random_weights(experts: int, n: int, k: int, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw codes, and scales from 2^-8 to 2^-5."""

    def integers(per_byte: int, low: int, high: int) -> torch.Tensor:
        shape = (experts, n, k // per_byte)
        return torch.randint(low, high, shape, generator=generator, device=generator.device, dtype=torch.uint8)

    return integers(2, 0, 256), integers(32, 119, 123)


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, torch.Tensor]:
    n = shapes.axes
    group = 128 if n["K"] == 128 * n["a_groups"] else 32
    a, a_scale = quantize_activations_fp8(normal(shapes["a"], generator), group)
    w, w_scale = random_weights(n["E"], n["N"], n["K"], generator)
    offsets = [0, *itertools.accumulate(routing(n))]
    return {
        "a": a,
        "a_scale": a_scale,
        "w": w,
        "w_scale": w_scale,
        "offsets": torch.tensor(offsets, dtype=torch.int32, device=generator.device),
    }


def _skewed_routing(inputs: Inputs, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Send one row to the first expert, one to the last, and all the rest to one in the middle."""
    offsets, rows = torch.full_like(inputs["offsets"], min(1, len(inputs["a"]))), len(inputs["a"])
    offsets[len(offsets) // 2 :] = max(rows - 1, min(1, rows))
    offsets[0], offsets[-1] = 0, rows
    return {"offsets": offsets}


def _rescaled(octaves: int, groups: slice, inputs: Inputs, generator: torch.Generator) -> dict[str, torch.Tensor]:
    exponents = inputs["a_scale"].view(torch.uint8).int()
    exponents[:, groups] += octaves
    return {"a_scale": exponents.to(torch.uint8).view(inputs["a_scale"].dtype)}


def _ours(inputs: Inputs) -> Callable[[], torch.Tensor]:
    return functools.partial(grouped_gemm_fp8_fp4, **with_unsigned_bytes(inputs))


_HARD: dict[str, Harden] = {
    "outlier channels": functools.partial(_rescaled, 8, slice(1, 2)),
    "skewed routing and tiny values": hard_inputs.together(
        _skewed_routing, functools.partial(_rescaled, -12, slice(None))
    ),
}
CASES = {"grouped_gemm_fp8_fp4": Case(_build, reference.grouped_gemm_fp8_fp4, _ours, PEERS, hard=_HARD)}
