"""Small calls of every op, one for each way of using it. The promises are tested on all of them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from floorline import ops
from support.kernels import DEVICE, generator, inputs_of

GDN, NORM, FUSED_NORM, GEMM = (
    "gdn_decode_qk4_v8_d128_k_last",
    "rmsnorm_h4096",
    "fused_add_rmsnorm_h4096",
    "dense_gemm_bf16_nt_n4096_k4096",
)


@dataclass(frozen=True)
class Example:
    name: str
    op: Callable
    definition: str  # whose tolerances apply
    build: Callable  # (length, seed, device) -> keyword arguments
    mutates: tuple = ()
    length: int = 5

    def arguments(self, length=None, seed=0, device=DEVICE):
        return self.build(self.length if length is None else length, seed, device)


def _gdn(length, seed, device, **more):
    sizes = {"num_q_heads": 1, "num_k_heads": 1, "num_v_heads": 2, "head_size": 48}
    return inputs_of(GDN, seed, device, batch_size=length, **sizes) | more


def _gdn_pooled(length, seed, device, inplace):
    indices = torch.randperm(length + 3, generator=generator(seed, device), device=device)[:length]
    indices[2:3] = -1
    pool = _gdn(length + 3, seed, device)["state"]
    return _gdn(length, seed, device, state=pool, state_indices=indices.int(), inplace=inplace)


def _norm(definition, width, **more):
    def build(length, seed, device):
        inputs = inputs_of(definition, seed, device, batch_size=length, hidden_size=width)
        return {"x": inputs.pop("hidden_states"), **inputs, **more}

    return build


def _gemm(n, k):
    return lambda length, seed, device: inputs_of(GEMM, seed, device, M=length, N=n, K=k)


EXAMPLES = (
    Example("gdn_decode", ops.gdn_decode, GDN, _gdn),
    Example("gdn_decode-no-state", ops.gdn_decode, GDN, lambda *a: _gdn(*a, state=None)),
    Example("gdn_decode-in-place", ops.gdn_decode, GDN, lambda *a: _gdn(*a, inplace=True), ("state",)),
    Example("gdn_decode-gathered", ops.gdn_decode, GDN, lambda *a: _gdn_pooled(*a, False)),
    Example("gdn_decode-pooled", ops.gdn_decode, GDN, lambda *a: _gdn_pooled(*a, True), ("state",)),
    Example("rmsnorm", ops.rmsnorm, NORM, _norm(NORM, 200)),
    Example("rmsnorm-residual", ops.rmsnorm, FUSED_NORM, _norm(FUSED_NORM, 4096, return_residual=True)),
    Example("rmsnorm-wide", ops.rmsnorm, FUSED_NORM, _norm(FUSED_NORM, 20000)),
    Example("gemm", ops.gemm, GEMM, _gemm(200, 328), length=70),
    Example("gemm-unaligned", ops.gemm, GEMM, _gemm(51, 77), length=70),
    Example("gemm-split", ops.gemm, GEMM, _gemm(40, 8200)),
    # On an H100, the Gluon kernel alone, and with a second kernel for the last rows.
    Example("gemm-waves", ops.gemm, GEMM, _gemm(2040, 1032), length=4170 if DEVICE.type == "cuda" else 9),
    Example("gemm-overlapped", ops.gemm, GEMM, _gemm(4096, 2056 if DEVICE.type == "cuda" else 24), length=1030),
)
