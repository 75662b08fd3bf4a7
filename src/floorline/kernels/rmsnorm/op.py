"""`rmsnorm`, its argument checks and its registered op."""

import math
from typing import Any, Literal, overload

from torch import Tensor

from floorline.kernels.rmsnorm import plan, reference
from floorline.kernels.rmsnorm.spec import EPS
from floorline.kernels.runtime.contract import OutputSpec
from floorline.kernels.runtime.op import Op, split_out
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, require_number


@overload
def rmsnorm(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    residual: Tensor | None = ...,
    return_residual: Literal[False] = ...,
    weight_offset: float = ...,
    out: Tensor | None = ...,
) -> Tensor: ...
@overload
def rmsnorm(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    residual: Tensor,
    return_residual: Literal[True],
    weight_offset: float = ...,
    out: tuple[Tensor | None, Tensor | None] | None = ...,
) -> tuple[Tensor, Tensor]: ...
def rmsnorm(
    x: Tensor,
    weight: Tensor,
    eps: float = EPS,
    *,
    residual: Tensor | None = None,
    return_residual: bool = False,
    weight_offset: float = 0.0,
    out: Any = None,
) -> Any:
    """`s * rsqrt(mean(s^2) + eps) * weight` over the last dimension, for `s = x + residual`, in fp32 with one rounding.

    Args:
        x: [..., D], bf16, fp16 or fp32. The result has its shape and dtype.
        weight: [D], any of the three dtypes.
        eps: not negative.
        residual: like `x`, or None.
        return_residual: return `(result, s)`, for the next layer's residual.
        weight_offset: added to `weight` in fp32. Gemma's and Qwen3.5's norms take 1.
        out: where to write the result, or both results as a tuple. `out=x` and `out=(x, residual)` work in place.

    The last dimension must be contiguous. Rows may be spaced by one stride or two, so the heads of a packed
    projection are read in place.
    """
    output, summed = (None, None) if out is None else split_out(out, 2)
    options = (eps, bool(return_residual), weight_offset)
    _, _, _, output, summed, _ = _OP([x, weight, residual, output, summed, None], options)
    return (output, summed) if return_residual else output


def _check(args: plan.Args) -> None:
    args.x.require([*args.x.shape[:-1], "D"], FLOAT_DTYPES)
    args.weight.require(args.x.shape[-1:], FLOAT_DTYPES)
    if args.residual:
        args.residual.require(args.x.shape, [args.x.dtype])
    elif args.return_residual:
        raise ValueError("residual: is None, but return_residual=True needs one")
    if require_number("eps", args.eps) < 0:
        raise ValueError(f"eps: must not be negative, got {args.eps}")
    require_number("weight_offset", args.weight_offset)


def _output_specs(args: plan.Args) -> list[OutputSpec]:
    return [(args.x.shape, args.x.dtype), (args.x.shape, args.x.dtype) if args.return_residual else None]


def _problem(args: plan.Args) -> plan.Problem:
    plan.row_layout(args)  # raises if two strides cannot address the rows
    rows = math.prod(args.x.shape[:-1]) if args.x.shape[-1] else 0
    return plan.Problem(rows, args.x.shape[-1], args.x.dtype.itemsize, args.residual is not None)


def _reference(args: plan.Args[Tensor]) -> None:
    weight = args.weight.float() + args.weight_offset
    output = reference.rmsnorm(hidden_states=args.x, weight=weight, residual=args.residual, eps=args.eps)
    if args.summed is not None and args.residual is not None:
        args.summed.copy_(args.x + args.residual)
    args.output.copy_(output)


_OP = Op(
    name="rmsnorm",
    arguments=plan.Args,
    outputs=("output", "summed"),
    in_place=lambda args: {"output": "x", "summed": "residual"},
    check=_check,
    output_specs=_output_specs,
    problem=_problem,
    planner=plan,
    reference=_reference,
)
