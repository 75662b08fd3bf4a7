"""Sparse MLA in the model set: all 64 heads, and the 16 of one of four tensor-parallel ranks."""

from dataclasses import replace

from floorline.kernels.sparse_mla.spec import BUILTINS, DECODE_V4, chunk, step
from floorline.kernels.spec_types import Builtin

_DECODE, _, _PREFILL = BUILTINS

_V41 = tuple(
    replace(
        builtin,
        name=f"{builtin.signature.name}_h{heads}",
        description=f"{role} of DeepSeek-V4.1-Flash with {heads} heads, over 128 window tokens and 512 chosen ones.",
        constants={**builtin.constants, "num_heads": heads},
        workloads=workloads,
    )
    for builtin, role, workloads in (
        (_DECODE, "A decode step", [step(rows, 256) for rows in (1, 32, 192)]),
        (_PREFILL, "A prefill chunk", [chunk(512, 0, 2), chunk(4096, 32768, 2)]),
    )
    for heads in (64, 16)
)
_V4 = tuple(
    Builtin(
        f"mixed_mla_decode_v4_h{heads}",
        f"A decode step of DeepSeek-V4 with {heads} heads, over caches of 584 bytes a token.",
        DECODE_V4,
        {**_DECODE.constants, "num_heads": heads, "token_bytes8": 584, "token_bytes4": 584},
        [step(rows, 256) for rows in batches],
        published=False,
        miniature=_DECODE.miniature,
    )
    for heads, batches in ((64, (1, 8, 32, 96, 384)), (16, (96,)))
)
MODELS = (*_V41, *_V4)
