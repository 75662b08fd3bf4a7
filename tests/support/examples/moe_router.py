from floorline import ops
from support.examples.example import Example
from support.kernels import inputs_of

ROUTER = "moe_router_gemm_topk_deepseek41_d5120_e384_topk6"


def _router(length, seed, device):
    """The logits are exact in any order of summing, so that a near tie is most unlikely to fall the other way."""
    inputs = inputs_of(ROUTER, seed, device, M=length, D=328, E=40)
    return inputs | {"x": inputs["x"].round(), "weight": (inputs["weight"] * 64).round() / 64}


EXAMPLES = (Example("moe_router", ops.moe_router, ROUTER, _router),)
