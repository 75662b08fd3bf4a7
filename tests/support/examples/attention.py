import torch

from floorline import ops
from support.examples.example import Example
from support.kernels import generator

DENSE = "noncausal_dense_attention_h32_d64"


def heads(seed, device, *shapes, dtype=torch.bfloat16):
    draw = generator(seed, device)
    return [torch.randn(shape, generator=draw, device=device).to(dtype) for shape in shapes]


def _dense(queries, keys, **more):
    def build(length, seed, device):
        q, k, v = heads(seed, device, (length, queries, 2, 64), *[(length, keys, 1, 64)] * 2)
        return {"q": q, "k": k, "v": v, **more}

    return build


def _packed(length, seed, device):
    q, k, v = heads(seed, device, *[(30 * length, 1, 64)] * 3)
    cuts = torch.randint(30 * length + 1, (3,), generator=generator(seed, device), device=device).sort().values
    return {"q": q, "k": k, "v": v, "cu_seqlens": cuts.int(), "causal": True, "return_lse": True}


def _images(length, seed, device):
    q, k, v, k_prefix, v_prefix = heads(seed, device, *[(length, 40, 1, 64)] * 3, *[(length, 9, 1, 64)] * 2)
    image_ids = (torch.arange(49, device=device, dtype=torch.int32) - 12 - seed) // 20
    key_valid = torch.rand(length, 49, generator=generator(seed, device), device=device) < 0.8
    cached = {"k_prefix": k_prefix, "v_prefix": v_prefix, "key_valid": key_valid}
    return {"q": q, "k": k, "v": v, "image_ids": image_ids, **cached}


EXAMPLES = (
    Example("attention", ops.attention, DENSE, _dense(70, 50), length=2),
    Example("attention-packed", ops.attention, DENSE, _packed, length=2),
    Example("block_causal_attention", ops.block_causal_attention, DENSE, _images, length=2),
)
