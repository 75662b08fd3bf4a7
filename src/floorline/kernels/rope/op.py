"""`rope`: its contract and argument checks."""

import math
from typing import Any

import torch
from torch import Tensor

from floorline.kernels.rope import plan, reference
from floorline.kernels.runtime.contract import OutputSpec, touched_entries
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, HALF_DTYPES, require_number

MAX_HEAD_SIZE = 1024


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    v: Tensor | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    seq_lens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate channel i of each head with channel i + P, in fp32 with one rounding. Returns the queries and the keys.

    Args:
        q: [B, T, Hq, D], bf16 or fp16.
        k, v: [B, T, Hkv, D]. `v` is only copied, into `v_cache`.
        cos, sin: [B or 1, T, P], with 2 P at most D. Channels from 2 P on are not rotated.
        q_weight, k_weight: [D]. Each head first takes an RMSNorm with `eps`, and a gain of `weight + weight_offset`.
        k_cache, v_cache: [B, capacity, Hkv, D], to write into. `k_cache` is then returned as the keys.
        seq_lens: [B] int32. The tokens take the T slots before this one, and otherwise the first T. A token whose
            slot is outside the cache is left out.

    Only the last dimension must be contiguous.
    """
    tensors = [q, k, v, cos, sin, q_weight, k_weight, seq_lens, None, k_cache, v_cache, None]
    output, keys, _, _ = _OP(tensors, (eps, weight_offset))[-4:]
    return output, keys


def check_rotation(args: Any, max_head_size: int) -> None:
    """Check the queries, the keys, the angles and the norm."""
    args.q.require(["B", "T", "Hq", "D"], HALF_DTYPES)
    batch, tokens, _, size = args.q.shape
    args.k.require([batch, tokens, "Hkv", size], [args.q.dtype])
    args.cos.require([1 if args.cos.shape[:1] == (1,) else batch, tokens, "P"], FLOAT_DTYPES)
    args.sin.require(args.cos.shape, [args.cos.dtype])
    if not 0 < 2 * args.cos.shape[2] <= size <= max_head_size:
        raise ValueError(f"cos: needs 0 < 2 P <= D <= {max_head_size}, got P = {args.cos.shape[2]} and D = {size}")
    if bool(args.q_weight) != bool(args.k_weight):
        raise ValueError("q_weight: q_weight and k_weight go together")
    for weight in filter(None, (args.q_weight, args.k_weight)):
        weight.require([size], FLOAT_DTYPES)
    require_number("eps", args.eps)
    require_number("weight_offset", args.weight_offset)


def _check(args: plan.Args) -> None:
    check_rotation(args, MAX_HEAD_SIZE)
    batch = args.q.shape[0]
    if bool(args.v) != bool(args.v_cache) or ((args.v or args.seq_lens) and not args.k_cache):
        raise ValueError("v_cache: v and v_cache go together, and they and seq_lens need k_cache")
    if args.v:
        args.v.require(args.k.shape, [args.q.dtype])
    if args.k_cache:
        args.k_cache.require([batch, "capacity", *args.k.shape[2:]], [args.q.dtype])
    if args.seq_lens:
        args.seq_lens.require([batch], [torch.int32])


def _output_specs(args: plan.Args) -> list[OutputSpec]:
    keys = (args.k if args.k_cache is None else args.k_cache).shape, args.q.dtype
    return [(args.q.shape, args.q.dtype), keys, None if args.v is None else keys]


_OP = Op(
    name="rope",
    arguments=plan.Args,
    outputs=("output", "k_cache", "v_cache"),
    check=_check,
    output_specs=_output_specs,
    problem=lambda args: plan.Problem(math.prod(args.q.shape[:2]), args.q.shape[3]),
    planner=plan,
    reference=reference.rope,
    touched=lambda args: touched_entries(args, ("k_cache", "v_cache"), math.prod(args.q.shape[:2]), 2),
)
