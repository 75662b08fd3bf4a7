"""`moe_router`, its argument checks and its registered op."""

from collections.abc import Callable

import torch
from torch import Tensor

from floorline.kernels.moe_router import plan, reference
from floorline.kernels.moe_router.spec import MOE_ROUTER
from floorline.kernels.runtime.op import Op, split_out
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, HALF_DTYPES, require_number

MAX_EXPERTS = 1024  # one warp holds a token's scores
MAX_TOP_K = 32
SCORINGS = ("sqrt_softplus", "softmax")
MAX_SIZE = 2**30  # of M and D; tile coordinates are 32-bit


def moe_router(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    top_k: int = 6,
    scale: float = 1.0,
    scoring: str = "sqrt_softplus",
    out: tuple[Tensor | None, Tensor | None] | Tensor | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, all in fp32. With `scoring="sqrt_softplus"`, as in DeepSeek-V4.1:

        score = sqrt(softplus(x @ weight.T))
        ids = the top_k largest of score + bias, best first
        weights = scale * score[ids] / (sum(score[ids]) + 1e-20)

    With `scoring="softmax"`, as in gpt-oss, and in Qwen3 and Mixtral, which have no bias:

        logit = x @ weight.T + bias
        ids = the top_k largest of logit, best first
        weights = scale * softmax(logit[ids])

    Ties go to the lower id, and NaN ranks as +inf does, so a token's ids are always distinct and in range.

    Args:
        x: [M, D], bf16 or fp16. M may be 0.
        weight: [E, D], of x's dtype, with up to 1024 experts.
        bias: [E], bf16, fp16 or fp32, or None for zeros.
        top_k: from 1 to 32, and at most E.
        scale: what a token's weights sum to.
        out: (ids, weights), to write into.
        workspace: uint8 scratch memory for the logits, in place of allocating it.

    Returns:
        ids [M, top_k] int32, and weights [M, top_k] fp32.

    Rows must be contiguous and may have any stride.
    """
    _, _, _, ids, weights, _ = _OP([x, weight, bias, *split_out(out, 2), workspace], (top_k, scale, scoring))
    return ids, weights


def _check(args: plan.Args) -> None:
    args.x.require(["M", "D"], HALF_DTYPES)
    args.weight.require(["E", args.x.shape[1]], [args.x.dtype])
    experts = args.weight.shape[0]
    if args.bias:
        args.bias.require([experts], FLOAT_DTYPES)
    if max(args.x.shape) > MAX_SIZE:
        raise ValueError(f"x: no dimension may exceed {MAX_SIZE}, got {list(args.x.shape)}")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"weight: there must be 1 to {MAX_EXPERTS} experts, got {experts}")
    if isinstance(args.top_k, bool) or not isinstance(args.top_k, int):
        raise TypeError(f"top_k: must be an int, got {type(args.top_k).__name__}")
    if not 1 <= args.top_k <= min(experts, MAX_TOP_K):
        raise ValueError(f"top_k: must be from 1 to {min(experts, MAX_TOP_K)} with {experts} experts, got {args.top_k}")
    require_number("scale", args.scale)
    if args.scoring not in SCORINGS:
        raise ValueError(f"scoring: must be {' or '.join(map(repr, SCORINGS))}, got {args.scoring!r}")


def _problem(args: plan.Args) -> plan.Problem:
    aligned = all(
        not meta.misalignment and meta.strides[0] % 8 == 0 and meta.strides[0] >= meta.shape[1] > 0
        for meta in (args.x, args.weight)
    )
    return plan.Problem(args.x.shape[0], args.weight.shape[0], args.x.shape[1], args.top_k, aligned)


def _reference(args: plan.Args[Tensor]) -> None:
    ids, weights = reference.moe_router(**{name: getattr(args, name) for name in (*_OP.inputs, *_OP.options)})
    args.ids.copy_(ids)
    args.weights.copy_(weights)


def _selftest(device: torch.device) -> Callable[[], tuple[Tensor, Tensor]]:
    """Build a ragged call whose logits are small integers, so that some tie and no order of summing changes one."""
    generator = torch.Generator(device).manual_seed(0)
    x, weight = (torch.randint(-2, 3, (n, 1096), generator=generator, device=device).bfloat16() for n in (99, 200))
    return lambda: moe_router(x, weight, torch.zeros(200, device=device))


_OP: Op[plan.Args] = Op(
    name="moe_router",
    arguments=plan.Args,
    outputs=("ids", "weights"),
    check=_check,
    output_specs=lambda args: [((args.x.shape[0], args.top_k), dtype) for dtype in (torch.int32, torch.float32)],
    problem=_problem,
    planner=plan,
    reference=_reference,
    selftest=_selftest,
    matmul_flops=lambda args: MOE_ROUTER.flops(dict(zip("MDE", (*args.x.shape, args.weight.shape[0]), strict=True))),
)
