"""RMSNorm's benchmark inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Inputs, Shapes, normal
from floorline.kernels.rmsnorm import reference
from floorline.kernels.rmsnorm.op import rmsnorm
from floorline.kernels.rmsnorm.peers import PEERS, unpack
from floorline.kernels.rmsnorm.spec import SIGNATURES


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    return {name: normal(shape, generator) for name, shape in shapes.items() if name != "output"}


def _ours(inputs: Inputs) -> Callable[[], Tensor]:
    x, weight, residual, eps = unpack(inputs)
    return lambda: rmsnorm(x, weight, eps, residual=residual)


_CASE = Case(_build, reference.rmsnorm, _ours, PEERS, hard=hard_inputs.magnitudes("hidden_states", "residual"))
CASES = {signature.name: _CASE for signature in SIGNATURES}
