"""Benchmark inputs, and how the benchmark calls the op."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from floorline.kernels import hard_inputs
from floorline.kernels.case_types import Case, Inputs, Peer, Prepared, Shapes
from floorline.kernels.neighborhood import peers, reference
from floorline.kernels.neighborhood.op import neighborhood_attention_3d
from floorline.kernels.peers import NATTEN


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    """Draw large inputs in bf16, since one tensor can be 16 GB in fp32."""
    kind = torch.bfloat16 if math.prod(shapes["q"]) > 2**28 else torch.float32
    return {name: torch.randn(shapes[name], generator=generator, device=generator.device, dtype=kind) for name in "qkv"}


def _arguments(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, tuple[int, int, int]]:
    return inputs["q"], inputs["k"], inputs["v"], (inputs["kt"], inputs["ky"], inputs["kx"])


def _ours(inputs: Inputs) -> Callable[[], Tensor]:
    return functools.partial(neighborhood_attention_3d, *_arguments(inputs), scale=inputs.get("scale"))


def _prepared(peer: Callable[..., peers.Attend], inputs: Inputs) -> Prepared:
    q, k, v, window = _arguments(inputs)
    return Prepared(functools.partial(peer(q, k, v, window, inputs.get("scale")), q, k, v))


_PEERS = (
    NATTEN.peer("NATTEN", functools.partial(_prepared, peers.natten), compiles=True),
    Peer("flex_attention in tile order", functools.partial(_prepared, peers.flex), compiles=True),
)

# One sink in every window.
_HARD = hard_inputs.attention(("k",), ("v",), lambda n: (slice(None), *(slice(0, None, n[f"k{a}"]) for a in "tyx")))

CASES = {
    "neighborhood_attention_3d": Case(_build, reference.attend, _ours, _PEERS, sample=reference.sample, hard=_HARD)
}
