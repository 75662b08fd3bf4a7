"""`rope_int8`: its contract, argument checks and reference."""

import copy

from torch import Tensor

from floorline.kernels.kv_cache import reference as kv_cache
from floorline.kernels.kv_cache.cache import _TENSORS, Int8KVCache
from floorline.kernels.kv_cache.op import APPEND, STATE
from floorline.kernels.rope.op import check_rotation
from floorline.kernels.rope.reference import rotate
from floorline.kernels.rope_int8 import plan
from floorline.kernels.runtime.op import Op


def rope_int8(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    v: Tensor,
    cache: Int8KVCache,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Tensor:
    """Do `q, k = rope(...)` and `cache.append(k, v)` for one token a sequence, with D at most 256. Returns `q`."""
    tensors = [q, cos, sin, q_weight, k_weight, k, v, None, None, *[getattr(cache, name) for name in _TENSORS], None]
    return _OP(tensors, (eps, weight_offset))[8]


def _check(args: plan.Args) -> None:
    check_rotation(args, plan.MAX_HEAD_SIZE)
    APPEND.check(args)
    if args.q.shape[1] != 1:
        raise ValueError(f"q: a sequence must have one token, got {args.q.shape[1]}")


def _reference(args: plan.Args[Tensor]) -> None:
    args.output.copy_(rotate(args.q, args.q_weight, args))
    rotated = copy.copy(args)
    rotated.k = rotate(args.k, args.k_weight, args).to(args.k.dtype)
    kv_cache.append(rotated)


_OP = Op(
    name="rope_int8",
    arguments=plan.Args,
    outputs=("output", *STATE),
    check=_check,
    output_specs=lambda args: [(args.q.shape, args.q.dtype), *APPEND.output_specs(args)],
    problem=lambda args: plan.Problem(args.q.shape[0], args.q.shape[3]),
    planner=plan,
    reference=_reference,
    touched=APPEND.touched,
)
