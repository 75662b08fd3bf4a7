"""The RMSNorms that ours races."""

import functools

import torch.nn.functional as F
from torch import Tensor

from floorline.kernels.case_types import Inputs, Peer, Prepared, compiled_peers
from floorline.kernels.peers import FLASHINFER, QUACK, fastest
from floorline.kernels.rmsnorm import reference
from floorline.kernels.rmsnorm.spec import EPS


def unpack(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor | None, float]:
    return inputs["hidden_states"], inputs["weight"], inputs.get("residual"), inputs.get("eps", EPS)


def _torch(inputs: Inputs) -> Prepared:
    x, weight, residual, eps = unpack(inputs)
    return Prepared(lambda: F.rms_norm(x if residual is None else x + residual, weight.shape, weight, eps))


def _plain(hidden_states: Tensor, weight: Tensor, residual: Tensor | None = None, eps: float = EPS) -> Tensor:
    result = reference.rmsnorm(hidden_states=hidden_states, weight=weight, residual=residual, eps=eps)
    return result.to(hidden_states.dtype)


def _flashinfer(inputs: Inputs) -> Prepared:
    """With a residual, FlashInfer works in place on copies, and also writes the sum, which the definition lacks."""
    from flashinfer import norm

    x, weight, residual, eps = unpack(inputs)
    if residual is None:
        calls = (functools.partial(norm.rmsnorm, x, weight, eps, enable_pdl=pdl) for pdl in (False, True))
        return fastest(functools.partial(Prepared, call) for call in calls)
    result, summed = x.clone(), residual.clone()

    def call() -> Tensor:
        norm.fused_add_rmsnorm(result, summed, weight, eps)
        return result

    return Prepared(call, reset=lambda: (result.copy_(x), summed.copy_(residual)))


def _quack(inputs: Inputs) -> Prepared:
    """With a residual, quack also writes the sum."""
    from quack.rmsnorm import rmsnorm_fwd

    x, weight, residual, eps = unpack(inputs)
    return Prepared(lambda: rmsnorm_fwd(x, weight, residual=residual, eps=eps)[0])


PEERS = (
    Peer("F.rms_norm", _torch, on_cpu=True),
    *compiled_peers(_plain),
    FLASHINFER.peer("FlashInfer", _flashinfer),
    QUACK.peer("quack", _quack),
)
