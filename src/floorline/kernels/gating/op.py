"""`gated`: its contract and argument checks."""

from typing import Literal

from torch import Tensor

from floorline.kernels.gating import plan, reference
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, HALF_DTYPES, require_number


def gated(
    x: Tensor,
    gate: Tensor,
    activation: Literal["silu", "sigmoid"] = "silu",
    *,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    out: Tensor | None = None,
) -> Tensor:
    """`x * activation(gate)`, in fp32 with one rounding.

    Args:
        x, gate: [tokens, heads, D], bf16 or fp16. Only the last dimension must be contiguous.
        weight: [D], with D at most 2,048. Each head of `x` first takes an RMSNorm with this gain and `eps`.
        out: where to write the result. `out=x` works in place.
    """
    return _OP([x, gate, weight, out, None], (activation, eps))[-2]


def _check(args: plan.Args) -> None:
    args.x.require(["tokens", "heads", "D"], HALF_DTYPES)
    args.gate.require(args.x.shape, [args.x.dtype])
    if args.activation not in ("silu", "sigmoid"):
        raise ValueError(f"activation: must be 'silu' or 'sigmoid', got {args.activation!r}")
    if args.weight:
        args.weight.require(args.x.shape[2:], FLOAT_DTYPES)
        if args.x.shape[2] > plan.TILE:
            raise ValueError(f"weight: a norm takes heads of at most {plan.TILE}, got {args.x.shape[2]}")
    require_number("eps", args.eps)


_OP = Op(
    name="gated",
    arguments=plan.Args,
    outputs=("output",),
    in_place=lambda args: {"output": "x"},
    check=_check,
    output_specs=lambda args: [(args.x.shape, args.x.dtype)],
    problem=lambda args: plan.Problem(args.x.shape[0] * args.x.shape[1], args.x.shape[2]),
    planner=plan,
    reference=reference.gated,
)
