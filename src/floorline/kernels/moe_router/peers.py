"""The router's peer: cuBLAS, and then SGLang's gate."""

import functools

import torch

from floorline.kernels.case_types import Inputs, Prepared
from floorline.kernels.moe_router.spec import TOP_K
from floorline.kernels.peers import SGLANG


def _sglang(inputs: Inputs) -> Prepared:
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    x, weight, bias = inputs["x"], inputs["weight"].t(), inputs["bias"]
    gate = functools.partial(
        moe_fused_gate,
        routed_scaling_factor=inputs.get("scale", 1.0),
        apply_routed_scaling_factor_on_output=True,
        renormalize_epsilon=1e-20,
        sqrtsoftplus_log1p=True,
    )
    return Prepared(lambda: gate(torch.mm(x, weight, out_dtype=torch.float32), bias, TOP_K, "sqrtsoftplus")[::-1])


PEERS = (SGLANG.peer("cuBLAS + SGLang", _sglang),)
