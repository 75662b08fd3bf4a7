"""`moe`: its contract, checks and registration."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floorline.kernels.grouped_gemm_fp8_fp4.op import MAX_EXPERTS, MAX_OUTPUTS, MAX_SIZE
from floorline.kernels.grouped_gemm_fp8_fp4.plan import WEIGHT_GROUP
from floorline.kernels.moe import plan, reference, spec
from floorline.kernels.runtime.contract import Touched, touched_entries
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, INDEX_DTYPES, contiguous_strides, require_number

MAX_TOP_K = 32
MAX_PAIRS = 2**30


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w13: Tensor,
    w13_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    *,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Run a layer of MXFP4 experts. For token m, and each of its experts e = ids[m, j]:

        gate, up = x[m] @ w13[e].T + w13_bias[e]
        gate, up = min(gate, limit), clamp(up, -limit, limit)
        hidden = gate * sigmoid(alpha * gate) * (up + up_offset)
        out[m] += weights[m, j] * (hidden @ w2[e].T + w2_bias[e])

    DeepSeek-V4 sets `limit`. gpt-oss has both biases, and `interleaved=True, limit=7.0, alpha=1.702, up_offset=1.0`;
    its checkpoint's `*_blocks.flatten(2)` and `*_scales` are the weights, as they are. Sums are in fp32, and `hidden`
    and each expert's result may be rounded to bf16. The weights of an expert that no token chose are not read.

    Args:
        x: [M, D] bf16. D is a multiple of 32, and M may be 0.
        ids: [M, top_k] int32 or int64, as `moe_router` gives them, with a top_k of 1 to 32. An id outside 0..E - 1,
            such as -1, is skipped whatever its weight, so a token with no other gets zeros. A repeat counts twice.
        weights: [M, top_k], bf16, fp16 or fp32.
        w13: [E, 2 I, D / 2] uint8: pairs of e2m1, low nibble first. I is a multiple of 32, and E up to 4096.
        w13_scale: [E, 2 I, D / 32] uint8, in which b means 2^(b - 127), and 255 is NaN.
        w2: [E, D, I / 2] uint8.
        w2_scale: [E, D, I / 32] uint8.
        w13_bias: [E, 2 I], bf16, fp16 or fp32.
        w2_bias: [E, D], likewise.
        interleaved: whether the rows of `w13` go gate, up, gate, up. Otherwise all the gate rows come first.
        limit: positive, or None for no clamps.
        out: [M, D] bf16, to write into.
        workspace: uint8 scratch memory, in place of allocating it: about 2 M top_k (D + I) bytes.

    Rows must be contiguous and may have any stride. The `hopper` kernels need contiguous weights and scales, up to 1024
    experts, and those tensors and the rows of `x` aligned to 16 bytes. They are exact for weight scales from 2^-60 to
    2^64 and activations below 2^63, whose products are above 2^-60. Smaller ones fade to 0, and larger ones give NaN or
    an infinity.
    """
    tensors = [x, ids, weights, w13, w13_scale, w2, w2_scale, w13_bias, w2_bias, out, workspace]
    return _OP(tensors, (interleaved, limit, alpha, up_offset))[-2]


def _check_experts(args: plan.Args, width: int) -> None:
    args.w13.require(["E", "2 I", width // 2], [torch.uint8])
    experts, gate_up, _ = args.w13.shape
    if gate_up % (2 * WEIGHT_GROUP) or not 0 < gate_up <= MAX_SIZE:
        raise ValueError(f"w13: an expert's rows must be a multiple of 64, from 64 to {MAX_SIZE}, got {gate_up}")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"w13: there must be 1 to {MAX_EXPERTS} experts, got {experts}")
    args.w13_scale.require([experts, gate_up, width // WEIGHT_GROUP], [torch.uint8])
    args.w2.require([experts, width, gate_up // 4], [torch.uint8])
    args.w2_scale.require([experts, width, gate_up // 2 // WEIGHT_GROUP], [torch.uint8])
    for bias, size in ((args.w13_bias, gate_up), (args.w2_bias, width)):
        if bias:
            bias.require([experts, size], FLOAT_DTYPES)


def _check(args: plan.Args) -> None:
    args.x.require(["M", "D"], [torch.bfloat16])
    m, width = args.x.shape
    if width % WEIGHT_GROUP or not 0 < width <= MAX_SIZE:
        raise ValueError(f"x: D must be a multiple of {WEIGHT_GROUP}, from {WEIGHT_GROUP} to {MAX_SIZE}, got {width}")
    args.ids.require([m, "top_k"], INDEX_DTYPES)
    if not 1 <= args.ids.shape[1] <= MAX_TOP_K:
        raise ValueError(f"ids: a token must have 1 to {MAX_TOP_K} experts, got {args.ids.shape[1]}")
    args.weights.require(args.ids.shape, FLOAT_DTYPES)
    _check_experts(args, width)
    if m > (most := _max_tokens(_problem(args))):
        raise ValueError(f"x: at these sizes M may not exceed {most}, got {m}")
    if not isinstance(args.interleaved, bool):
        raise TypeError(f"interleaved: must be a bool, got {type(args.interleaved).__name__}")
    if args.limit is not None and require_number("limit", args.limit) <= 0:
        raise ValueError(f"limit: must be positive, or None, got {args.limit}")
    require_number("alpha", args.alpha)
    require_number("up_offset", args.up_offset)


def _max_tokens(problem: plan.Problem) -> int:
    """Keep the numbers of pairs and of tiles within 32 bits."""
    return min(MAX_PAIRS, MAX_OUTPUTS // max(problem.width, 2 * problem.inner)) // problem.top_k


def _problem(args: plan.Args) -> plan.Problem:
    packed = (args.w13, args.w13_scale, args.w2, args.w2_scale)
    dense = all(not meta.misalignment and meta.strides == contiguous_strides(meta.shape) for meta in packed)
    dense &= not args.x.misalignment and args.x.strides[0] % 8 == 0
    (m, width), (experts, gate_up, _) = args.x.shape, args.w13.shape
    return plan.Problem(m, args.ids.shape[1], experts, width, gate_up // 2, dense)


def _reference(args: plan.Args[Tensor]) -> None:
    args.out.copy_(reference.moe(**{name: getattr(args, name) for name in (*_OP.inputs, *_OP.options)}))


def _touched(args: plan.Args) -> dict[str, Touched]:
    names = ("w13", "w13_scale", "w2", "w2_scale", "w13_bias", "w2_bias")
    return touched_entries(args, names, args.ids.shape[0] * args.ids.shape[1], 1, args.ids)


def _flops(args: plan.Args) -> int:
    (m, top_k), width = args.ids.shape, args.x.shape[1]
    return spec.flops({"M": m, "top_k": top_k, "D": width, "gate_up": args.w13.shape[1]})


def _selftest(device: torch.device) -> Callable[[], Tensor]:
    """Build a call with groups of many heights, ragged tiles and steps, and rows of scales that are not aligned."""
    source: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    tokens, experts, width, inner = 700, 24, 1312, 352
    x, weights = torch.randn(tokens, width, **source).bfloat16(), torch.rand(tokens, 3, **source)
    ids = (torch.rand(tokens, 3, **source) ** 3 * experts).int()
    packed = [
        torch.randint(low, high, (experts, n, k // per_byte), dtype=torch.uint8, **source)
        for n, k in ((2 * inner, width), (width, inner))
        for per_byte, low, high in ((2, 0, 256), (WEIGHT_GROUP, 119, 123))
    ]
    return lambda: moe(x, ids, weights, *packed)


_OP: Op[plan.Args] = Op(
    name="moe",
    arguments=plan.Args,
    outputs=("out",),
    check=_check,
    output_specs=lambda args: [(args.x.shape, torch.bfloat16)],
    problem=_problem,
    planner=plan,
    reference=_reference,
    max_length=_max_tokens,
    selftest=_selftest,
    matmul_flops=_flops,
    touched=_touched,
)
