"""`expert_gemv`: its contract and argument checks."""

import math

from torch import Tensor

from floorline.kernels.expert_gemv import plan, reference
from floorline.kernels.runtime.contract import touched_entries
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, HALF_DTYPES, INDEX_DTYPES, require_number


def expert_gemv(
    x: Tensor, ids: Tensor, weight: Tensor, bias: Tensor, *, alpha: float | None = None, limit: float = 7.0
) -> Tensor:
    """`x[m, j] @ weight[e] + bias[e]` for `e = ids[m, j]`, in fp32 with one rounding. Each pair reads its expert anew.

    Args:
        x: [M, top_k, K], bf16 or fp16, with any strides but the last. The result is [M, top_k, N].
        ids: [M, top_k] int32 or int64, clamped to the experts that there are.
        weight: [E, K, N], of x's dtype. Each expert is contiguous.
        bias: [E, N].
        alpha, limit: with `alpha`, columns alternate gate and up, and the result has N / 2 of
            `gate * sigmoid(alpha * gate) * (up + 1)`, after `gate` is capped at `limit` and `up` clamped to it.
    """
    return _OP([x, ids, weight, bias, None, None], (alpha, limit))[-2]


def _check(args: plan.Args) -> None:
    args.x.require(["M", "top_k", "K"], HALF_DTYPES)
    args.ids.require(args.x.shape[:2], INDEX_DTYPES, packed=2)
    args.weight.require(["E", args.x.shape[2], "N"], [args.x.dtype], packed=2)
    experts, k, n = args.weight.shape
    args.bias.require([experts, n], FLOAT_DTYPES)
    if not (experts and 0 < k * n < 2**31):
        raise ValueError(f"weight: needs at least one expert, of 1 to 2^31 - 1 elements, got {[experts, k, n]}")
    if args.alpha is not None:
        require_number("alpha", args.alpha)
        if n % 2:
            raise ValueError(f"weight: with alpha, N must be even, got {n}")
    require_number("limit", args.limit)


_OP = Op(
    name="expert_gemv",
    arguments=plan.Args,
    outputs=("output",),
    check=_check,
    output_specs=lambda args: [
        ((*args.ids.shape, args.weight.shape[2] // (1 if args.alpha is None else 2)), args.x.dtype)
    ],
    problem=lambda args: plan.Problem(math.prod(args.ids.shape), args.weight.shape[2]),
    planner=plan,
    reference=reference.expert_gemv,
    touched=lambda args: touched_entries(args, ("weight", "bias"), math.prod(args.ids.shape), 1, args.ids),
)
