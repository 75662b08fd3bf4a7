"""`axial_rope`: its contract and argument checks."""

from torch import Tensor, float32

from floorline.kernels.axial_rope import plan, reference
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, HALF_DTYPES, require_number


def axial_rope(
    x: Tensor,
    turns: Tensor,
    y_start: int,
    x_start: int,
    *,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    scale: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """Scale each head, and rotate its neighbouring pairs of channels, in fp32 with one rounding.

    Args:
        x: [B, T, Y, X, H, D], contiguous, bf16 or fp16. D is even and at most 2,048.
        turns: fp32 [positions, D], contiguous. Row p holds each pair's cosine and sine at position p. It has at least
            as many rows as T, Y and X are long.
        y_start, x_start: the first channels that take their position from Y and from X. Earlier ones take it from T.
        weight: [D]. Each head first takes an RMSNorm with this gain and `eps`.
        out: where to write the result. `out=x` works in place.
    """
    return _OP([x, weight, turns, out, None], (y_start, x_start, eps, scale))[-2]


def _check(args: plan.Args) -> None:
    args.x.require(["B", "T", "Y", "X", "H", "D"], HALF_DTYPES, packed=6)
    size, longest = args.x.shape[5], max(args.x.shape[1:4])
    if size % 2 or not 0 < size <= plan.TILE:
        raise ValueError(f"x: head size must be even and from 2 to {plan.TILE}, got {size}")
    if args.weight:
        args.weight.require([size], FLOAT_DTYPES)
    args.turns.require(["positions", size], [float32], packed=2)
    if args.turns.shape[0] < longest:
        raise ValueError(f"turns: needs {longest} positions, got {args.turns.shape[0]}")
    if args.y_start % 2 or args.x_start % 2 or not 0 <= args.y_start <= args.x_start <= size:
        raise ValueError(f"y_start, x_start: must be even, in order and at most {size}")
    if args.output:
        args.output.require(args.x.shape, [args.x.dtype], packed=6)
    require_number("eps", args.eps)
    require_number("scale", args.scale)


_OP = Op(
    name="axial_rope",
    arguments=plan.Args,
    outputs=("output",),
    in_place=lambda args: {"output": "x"},
    check=_check,
    output_specs=lambda args: [(args.x.shape, args.x.dtype)],
    problem=lambda args: plan.Problem(args.x.shape[0] * args.x.shape[1] * args.x.shape[2], *args.x.shape[3:]),
    planner=plan,
    reference=reference.axial_rope,
)
