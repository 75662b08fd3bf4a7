import functools

import torch

from floorline import ops
from support.examples.example import Example
from support.kernels import generator

DECODE = "mixed_mla_decode_deepseek41_h64_d512_k8128_k4512"
PREFILL = "sparse_mla_prefill_h64_d512_k640"
PAGES = (3, 8)  # and their slots


def draws(seed, device):
    """Return functions that draw normal values, and int32 from `low` up to `high`."""
    source = {"generator": generator(seed, device), "device": device}
    integers = functools.partial(torch.randint, dtype=torch.int32, **source)
    return functools.partial(torch.randn, **source), lambda low, high, *shape: integers(low, high, shape)


def prefill(rows, seed, device, heads=8, width=70):
    normal, integers = draws(seed, device)
    return {
        "q": normal(rows, heads, 512).bfloat16(),
        "kv": normal(24, 512).bfloat16(),
        "indices": integers(-2, 26, rows, width),
        "sink": normal(heads),
        "length": integers(width // 2, width + 9, rows),
        "return_lse": True,
        "return_max_logits": True,
    }


def decode(rows, seed, device, heads=8, widths=(20, 70), layout="interleaved", formats=("fp8", "fp4")):
    normal, integers = draws(seed, device)
    arguments = {"q": normal(rows, heads, 512).bfloat16(), "sink": normal(heads), "layout": layout, "return_lse": True}
    for bits, width, format in zip((8, 4), widths, formats, strict=True):
        arguments[f"cache{bits}"] = ops.pack_mla_kv(normal(*PAGES, 512), format, layout=layout)
        arguments[f"indices{bits}"] = integers(-2, 26, rows, width)
    return arguments | {"length4": integers(widths[1] // 2, widths[1] + 9, rows)}


decode_v4 = functools.partial(decode, layout="split", formats=("v4", "v4"))

EXAMPLES = (
    Example("sparse_mla_prefill", ops.sparse_mla_prefill, PREFILL, prefill, length=3),
    Example("mixed_mla_decode", ops.mixed_mla_decode, DECODE, decode, length=3),
    Example("mixed_mla_decode_v4", ops.mixed_mla_decode, DECODE, decode_v4, length=3),
)
