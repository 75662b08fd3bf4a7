"""`short_conv`: its contract and argument checks."""

from torch import Tensor

from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, HALF_DTYPES
from floorline.kernels.short_conv import plan, reference


def short_conv(x: Tensor, weight: Tensor, state: Tensor) -> Tensor:
    """`silu` of each channel's causal convolution over the tokens, in fp32 with one rounding.

    Args:
        x: [B, T, C], bf16 or fp16, with any strides but the last. The result has its shape and dtype.
        weight: [C, taps], contiguous, with 1 to 4 taps. The last one multiplies the token itself.
        state: [B, C, taps], of x's dtype: each channel's last inputs, oldest first. It is moved on by T, in place.
    """
    return _OP([x, weight, None, state, None], ())[2]


def _check(args: plan.Args) -> None:
    args.x.require(["B", "T", "C"], HALF_DTYPES)
    args.weight.require([args.x.shape[2], "taps"], FLOAT_DTYPES, packed=2)
    if not 0 < args.weight.shape[1] <= plan.MAX_TAPS:
        raise ValueError(f"weight: must have 1 to {plan.MAX_TAPS} taps, got {args.weight.shape[1]}")
    if args.state is None:
        raise TypeError("state: must be a dense torch.Tensor, got NoneType")
    args.state.require([args.x.shape[0], *args.weight.shape], [args.x.dtype], packed=2)


_OP = Op(
    name="short_conv",
    arguments=plan.Args,
    outputs=("output", "state"),
    check=_check,
    output_specs=lambda args: [(args.x.shape, args.x.dtype), (args.state.shape, args.x.dtype)],
    problem=lambda args: plan.Problem(args.x.shape[1]),
    planner=plan,
    reference=reference.short_conv,
)
