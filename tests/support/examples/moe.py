from floorline import ops
from floorline.kernels.case_types import normal
from floorline.kernels.moe.spec import sizes
from support.examples.example import Example
from support.kernels import generator, inputs_of

MOE = "moe_fp4_e32_d2880_i2880_top4"
GPT_OSS = {"interleaved": True, "limit": 7.0, "alpha": 1.702, "up_offset": 1.0}


def layer(tokens, experts=3, top_k=2, width=96, inner=64, *, biases=False, seed=0, **where):
    inputs = inputs_of(MOE, seed, **where, M=tokens, **sizes(experts, top_k, width, inner))
    source = generator(seed, inputs["x"].device)
    for name in ("w13", "w2") if biases else ():
        inputs[f"{name}_bias"] = normal(inputs[name].shape[:2], source).bfloat16()
    return inputs


def _gpt_oss(length, seed, device):
    return layer(length, experts=2, biases=True, seed=seed, device=device) | GPT_OSS


EXAMPLES = (Example("moe", ops.moe, MOE, _gpt_oss, length=2),)
