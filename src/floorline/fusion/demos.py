"""DecodeBench's three demonstration chains, in fp16."""

import functools
from typing import Any

from floorline.errors import InputError
from floorline.fusion.published import CHAINS, HEAD_SIZE
from floorline.fusion.sequence import Sequence

MAX_BATCH = 65_535
_FEATURES = {2048: 8192, 4096: 11008}  # of the gated projection, by hidden size
_KEYS = 1024


def build_demo(
    name: str, dim: int = 4096, batch: int = 1, *, device: str = "cuda"
) -> tuple[Sequence, dict[str, Any], list[dict[str, Any]]]:
    """`(sequence, inputs, replicas)` for f1 (RMSNorm, GEMV), f2 (gate, up, SwiGLU) or f4 (attention).

    There is one replica, because `profile` flushes L2.
    """
    if name not in CHAINS:
        raise InputError(f"unknown demo {name!r}; choose one of {', '.join(CHAINS)}")
    if dim not in _FEATURES:
        raise InputError(f"a demo's dim must be {' or '.join(map(str, _FEATURES))}, got {dim}")
    if not 1 <= batch <= MAX_BATCH:
        raise InputError(f"a demo's batch must be from 1 to {MAX_BATCH:,}, got {batch}")
    import torch
    from torch.nn.functional import linear, rms_norm, silu

    normal, chain = functools.partial(torch.randn, dtype=torch.float16, device=device), Sequence(name)
    if name == "f1":
        inputs = {"x": normal(batch, dim), "g": normal(dim), "W": normal(dim, dim)}
        chain.stage(lambda x, g: rms_norm(x, (dim,), g, 1e-6), name="rmsnorm")
        chain.stage(lambda xh, W: linear(xh, W), name="gemv")
    elif name == "f2":
        inputs = {"xh": normal(batch, dim)} | {each: normal(_FEATURES[dim], dim) for each in ("Wg", "Wu")}
        chain.stage(lambda xh, Wg: linear(xh, Wg), name="gate")
        chain.stage(lambda xh, Wu: linear(xh, Wu), name="up")
        chain.stage(lambda up, gate: silu(gate) * up, name="swiglu")
    else:
        heads = dim // HEAD_SIZE
        inputs = {"q": normal(batch, heads, HEAD_SIZE)} | {kv: normal(batch, heads, _KEYS, HEAD_SIZE) for kv in "KV"}
        chain.stage(lambda q, K: torch.einsum("bhd,bhld->bhl", q, K).float(), name="scores")
        chain.stage(lambda s: s.softmax(-1), name="softmax")
        chain.stage(lambda p, V: torch.einsum("bhl,bhld->bhd", p.half(), V), name="weighted_v")
    return chain, inputs, [inputs]
