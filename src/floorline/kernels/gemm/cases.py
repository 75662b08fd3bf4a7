"""GEMM's benchmark inputs."""

import functools
from collections.abc import Callable

import torch

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Inputs, Shapes, normal
from floorline.kernels.gemm import reference
from floorline.kernels.gemm.op import gemm
from floorline.kernels.gemm.peers import PEERS


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, torch.Tensor]:
    return {"A": normal(shapes["A"], generator), "B": normal(shapes["B"], generator) * max(shapes["B"][1], 1) ** -0.5}


def _ours(inputs: Inputs) -> Callable[[], torch.Tensor]:
    return functools.partial(gemm, inputs["A"], inputs["B"])


CASES = {"gemm": Case(_build, reference.gemm, _ours, PEERS, hard=hard_inputs.magnitudes("A"))}
