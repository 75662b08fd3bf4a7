"""`row_rope`: its contract and argument checks."""

from torch import Tensor

from floorline.kernels.row_rope import plan, reference
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, HALF_DTYPES, require_number


def row_rope(
    q: Tensor,
    q_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Take one RMSNorm over all of a token's heads and rotate each, in fp32 with one rounding. Returns q and k.

    Args:
        q: [B, T, H, D], bf16 or fp16. D is even and at most 1,024.
        k: like q. Passing both reads the tables once.
        q_weight, k_weight: [H x D], the gains.
        cos, sin: [B or 1, T, H or 1, D] if `interleaved`, with a value for each channel, and otherwise [..., D / 2].
        interleaved: pair neighbouring channels, and not the two halves of a head.

    Only the last dimension must be contiguous.
    """
    q_out, k_out, _ = _OP([q, k, q_weight, k_weight, cos, sin, None, None, None], (eps, interleaved))[-3:]
    return q_out, k_out


def _check(args: plan.Args) -> None:
    args.q.require(["B", "T", "H", "D"], HALF_DTYPES)
    batch, tokens, heads, size = args.q.shape
    if size % 2 or not 0 < size <= plan.TILE:
        raise ValueError(f"q: head size must be even and from 2 to {plan.TILE}, got {size}")
    if bool(args.k) != bool(args.k_weight):
        raise ValueError("k_weight: k and k_weight go together")
    if args.k:
        args.k.require(args.q.shape, [args.q.dtype])
    for weight in filter(None, (args.q_weight, args.k_weight)):
        weight.require([heads * size], FLOAT_DTYPES)
    batch, heads = 1 if args.cos.shape[:1] == (1,) else batch, 1 if args.cos.shape[2:3] == (1,) else heads
    args.cos.require([batch, tokens, heads, size if args.interleaved else size // 2], FLOAT_DTYPES)
    args.sin.require(args.cos.shape, [args.cos.dtype])
    require_number("eps", args.eps)


_OP = Op(
    name="row_rope",
    arguments=plan.Args,
    outputs=("q_out", "k_out"),
    check=_check,
    output_specs=lambda args: [None if x is None else (x.shape, x.dtype) for x in (args.q, args.k)],
    problem=lambda args: plan.Problem(args.q.shape[0] * args.q.shape[1], args.q.shape[3]),
    planner=plan,
    reference=reference.row_rope,
)
