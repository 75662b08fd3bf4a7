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
GQA, GQA_INT8 = "gqa_decode_h32_kv8_d128", "gqa_decode_int8_h32_kv8_d128"
GQA_PAGED = "gqa_paged_decode_h32_kv8_d128_ps1"
QUANTIZE, DEQUANTIZE = "kv_int8_quantize", "kv_int8_dequantize"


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


def _gqa(definition, size=64, **more):
    def build(length, seed, device):
        axes = {"num_qo_heads": 4, "num_kv_heads": 2, "head_dim": size, "kv_len": 320, "num_blocks": 5}
        pages = {"num_pages": 700, "len_indptr": length + 1, "num_kv_indices": 130 * length}
        inputs = inputs_of(definition, seed, device, batch_size=length, **axes, **pages)
        if definition != GQA_PAGED:
            inputs["seq_lens"] = torch.randint(320, (length,), generator=generator(seed, device), device=device).int()
        return inputs | more

    return build


def _gemm(n, k):
    return lambda length, seed, device: inputs_of(GEMM, seed, device, M=length, N=n, K=k)


def _kv(definition, width, dtype=torch.float32, **more):
    def build(length, seed, device):
        inputs = inputs_of(definition, seed, device, num_tokens=length, num_channels=width)
        return {name: t.to(dtype) if t.is_floating_point() else t for name, t in inputs.items()} | more

    return build


def _codes(**arguments):
    """Without the scales, which are the caller's own tensor."""
    return ops.quantize_kv(**arguments)[0]


EXAMPLES = (
    Example("gdn_decode", ops.gdn_decode, GDN, _gdn),
    Example("gdn_decode-no-state", ops.gdn_decode, GDN, lambda *a: _gdn(*a, state=None)),
    Example("gdn_decode-in-place", ops.gdn_decode, GDN, lambda *a: _gdn(*a, inplace=True), ("state",)),
    Example("gdn_decode-gathered", ops.gdn_decode, GDN, lambda *a: _gdn_pooled(*a, False)),
    Example("gdn_decode-pooled", ops.gdn_decode, GDN, lambda *a: _gdn_pooled(*a, True), ("state",)),
    Example("quantize_kv", _codes, QUANTIZE, _kv(QUANTIZE, 203)),
    Example("quantize_kv-search", ops.quantize_kv, QUANTIZE, _kv(QUANTIZE, 96, torch.bfloat16, scale=None)),
    Example("quantize_kv-split", ops.quantize_kv, QUANTIZE, _kv(QUANTIZE, 20, torch.float16, scale=None), length=1100),
    Example("dequantize_kv", ops.dequantize_kv, DEQUANTIZE, _kv(DEQUANTIZE, 203)),
    Example("rmsnorm", ops.rmsnorm, NORM, _norm(NORM, 200)),
    Example("rmsnorm-residual", ops.rmsnorm, FUSED_NORM, _norm(FUSED_NORM, 4096, return_residual=True)),
    Example("rmsnorm-wide", ops.rmsnorm, FUSED_NORM, _norm(FUSED_NORM, 20000)),
    Example("gqa_decode", ops.gqa_decode, GQA, _gqa(GQA), length=2),
    Example("gqa_decode-portable", ops.gqa_decode, GQA, _gqa(GQA, size=40, window=200), length=2),
    Example("gqa_decode-int8", ops.gqa_decode, GQA_INT8, _gqa(GQA_INT8), length=2),
    Example("gqa_decode-paged", ops.gqa_decode, GQA_PAGED, _gqa(GQA_PAGED, return_lse=True), length=2),
    Example("gemm", ops.gemm, GEMM, _gemm(200, 328), length=70),
    Example("gemm-unaligned", ops.gemm, GEMM, _gemm(51, 77), length=70),
    Example("gemm-split", ops.gemm, GEMM, _gemm(40, 8200)),
    # On an H100, the Gluon kernel alone, and with a second kernel for the last rows.
    Example("gemm-waves", ops.gemm, GEMM, _gemm(2040, 1032), length=4170 if DEVICE.type == "cuda" else 9),
    Example("gemm-overlapped", ops.gemm, GEMM, _gemm(4096, 2056 if DEVICE.type == "cuda" else 24), length=1030),
)
