"""`rmsnorm_gemv` and `swiglu_gemv`, their argument checks and their registered ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from floorline.kernels.fused_gemv import plan, reference
from floorline.kernels.fused_gemv.spec import EPS, RMSNORM_GEMV, SWIGLU_GEMV
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, HALF_DTYPES, TensorMeta, require_number

MAX_SIZE = 2**31 - 2**13  # of K, and of M * N; steps and programs are counted in 32 bits
_ABSENT = (None,) * 4  # one for each matrix that a call may have


def rmsnorm_gemv(
    x: Tensor,
    g: Tensor,
    W: Tensor | Sequence[Tensor],
    eps: float = EPS,
    *,
    bias: Tensor | Sequence[Tensor | None] | None = None,
    weight_offset: float = 0.0,
    constant_weights: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`rmsnorm(x, g, eps) @ W.T + bias` as one kernel, summed in fp32.

    Args:
        x: [M, K], bf16 or fp16. The result is [M, N], of the same dtype.
        g: [K], bf16, fp16 or fp32.
        W: [N, K], of x's dtype, as `torch.nn.Linear` stores its weight. Or a tuple of up to four such matrices, like a
            layer's q, k and v, which are read where they lie. Their results stand side by side, so N is their rows in
            all, and `result.split(sizes, 1)` gives a view of each. Errors call them W, W1, W2 and W3.
        eps: not negative.
        bias: [N], of x's dtype. For a tuple of matrices, a tuple with a bias or None for each.
        weight_offset: added to `g` in fp32. Gemma's and Qwen3.5's norms take 1.
        constant_weights: a promise that no earlier kernel that may still be running writes `W`; see `gemm`.
        out: where to write the result. It must not overlap an input.

    `x * g` need not fit in x's dtype; it may be rounded to that dtype's precision. Rows must be contiguous and may
    have any stride. M and N may be 0. Each 16 tokens read the weights anew, so `rmsnorm` and then `gemm` are much
    faster for more.
    """
    matrices = _as_tuple(W)
    if not 0 < len(matrices) <= len(_ABSENT):
        raise ValueError(f"W: must be 1 to {len(_ABSENT)} matrices, got {len(matrices)}")
    if any(weights is None for weights in matrices):
        raise TypeError("W: must be dense tensors, got None")
    biases = () if bias is None else _as_tuple(bias)
    if bias is not None and len(biases) != len(matrices):
        raise ValueError(f"bias: must have an entry for each of W's {len(matrices)} matrices, got {len(biases)}")
    tensors = [x, g, *matrices, *_ABSENT[len(matrices) :], *biases, *_ABSENT[len(biases) :], out, None]
    return _RMSNORM(tensors, (eps, weight_offset, bool(constant_weights)))[-2]


def swiglu_gemv(
    xh: Tensor,
    Wg: Tensor,
    Wu: Tensor,
    *,
    g: Tensor | None = None,
    eps: float = EPS,
    weight_offset: float = 0.0,
    constant_weights: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`silu(xh @ Wg.T) * (xh @ Wu.T)` as one kernel, in fp32 with one rounding.

    Args:
        xh: [M, K], bf16 or fp16. The result is [M, N], of the same dtype.
        Wg, Wu: [N, K], of xh's dtype. They may be separate, the halves of one packed weight, or its even and odd rows.
        g, eps, weight_offset: with `g`, the tokens are first normalised, as in `rmsnorm_gemv`.
        constant_weights: a promise that no earlier kernel that may still be running writes `Wg` or `Wu`; see `gemm`.
        out: where to write the result. It must not overlap an input.

    Rows must be contiguous and may have any stride. M and N may be 0. The kernels are made for decoding; past 32
    tokens, `gemm` is faster.
    """
    return _SWIGLU([xh, Wg, Wu, g, out, None], (eps, weight_offset, bool(constant_weights)))[-2]


def _as_tuple(tensors: Any) -> tuple[Any, ...]:
    return tuple(tensors) if isinstance(tensors, tuple | list) else (tensors,)


def _features(args: plan.RmsnormArgs[Any]) -> int:
    return sum(weights.shape[0] for weights, _ in args.matrices())


def _check_products(x: TensorMeta, *matrices: TensorMeta) -> None:
    x.require(["M", "K"], HALF_DTYPES)
    for weights in matrices:
        weights.require(["N", x.shape[1]], [x.dtype])
    if not 0 < x.shape[1] <= MAX_SIZE:
        raise ValueError(f"{x.name}: K must be from 1 to {MAX_SIZE}, got {x.shape[1]}")
    if x.shape[0] * (n := sum(weights.shape[0] for weights in matrices)) > MAX_SIZE:
        raise ValueError(f"{x.name}: the result may have {MAX_SIZE} elements, not {x.shape[0]} x {n}")


def _check_norm(x: TensorMeta, args: plan.RmsnormArgs | plan.SwigluArgs) -> None:
    if require_number("eps", args.eps) < 0:
        raise ValueError(f"eps: must not be negative, got {args.eps}")
    require_number("weight_offset", args.weight_offset)
    if args.g:
        args.g.require(x.shape[1:], FLOAT_DTYPES)
    elif args.weight_offset or args.eps != EPS:
        raise ValueError("g: is None, but eps and weight_offset belong to its norm")


def _check_rmsnorm(args: plan.RmsnormArgs) -> None:
    _check_products(args.x, *(weights for weights, _ in args.matrices()))
    for weights, bias in args.matrices():
        if bias:
            bias.require(weights.shape[:1], [args.x.dtype])
    _check_norm(args.x, args)


def _check_swiglu(args: plan.SwigluArgs) -> None:
    _check_products(args.xh, args.Wg)
    args.Wu.require(args.Wg.shape, [args.xh.dtype])
    _check_norm(args.xh, args)


def _problem(x: TensorMeta, n: int, *others: TensorMeta | None, gated: bool) -> plan.Problem:
    aligned = x.shape[1] % 16 == 0 and not any(
        meta.misalignment or any(stride % 16 for stride in meta.strides[:-1]) for meta in (x, *others) if meta
    )
    return plan.Problem(x.shape[0], n, x.shape[1], gated, aligned)


def _rmsnorm_reference(args: plan.RmsnormArgs[Tensor]) -> None:
    norm: dict[str, Any] = {"x": args.x, "g": args.g, "eps": args.eps, "weight_offset": args.weight_offset}
    parts = args.output.split([len(weights) for weights, _ in args.matrices()], 1)
    for part, (weights, bias) in zip(parts, args.matrices(), strict=True):
        part.copy_(reference.rmsnorm_gemv(W=weights, bias=bias, **norm))


def _swiglu_reference(args: plan.SwigluArgs[Tensor]) -> None:
    norm: dict[str, Any] = {"g": args.g, "eps": args.eps, "weight_offset": args.weight_offset}
    args.output.copy_(reference.swiglu_gemv(xh=args.xh, Wg=args.Wg, Wu=args.Wu, **norm))


def _selftest(device: torch.device, *, gated: bool) -> Callable[[], Tensor]:
    """Build a call that is ragged in every dimension."""
    generator = torch.Generator(device).manual_seed(0)
    x, W = (torch.randn(rows, 2320, generator=generator, device=device, dtype=torch.bfloat16) for rows in (21, 106))
    return lambda: swiglu_gemv(x, *W.chunk(2), g=x[0]) if gated else rmsnorm_gemv(x, x[0], W.chunk(2))


_RMSNORM = Op(
    name="rmsnorm_gemv",
    arguments=plan.RmsnormArgs,
    outputs=("output",),
    check=_check_rmsnorm,
    output_specs=lambda args: [((args.x.shape[0], _features(args)), args.x.dtype)],
    problem=lambda args: _problem(args.x, _features(args), args.g, args.W, args.W1, args.W2, args.W3, gated=False),
    planner=plan,
    reference=_rmsnorm_reference,
    selftest=lambda device: _selftest(device, gated=False),
    matmul_flops=lambda args: RMSNORM_GEMV.flops({"M": args.x.shape[0], "N": _features(args), "K": args.W.shape[1]}),
)
_SWIGLU = Op(
    name="swiglu_gemv",
    arguments=plan.SwigluArgs,
    outputs=("output",),
    check=_check_swiglu,
    output_specs=lambda args: [((args.xh.shape[0], args.Wg.shape[0]), args.xh.dtype)],
    problem=lambda args: _problem(args.xh, args.Wg.shape[0], args.g, args.Wg, args.Wu, gated=True),
    planner=plan,
    reference=_swiglu_reference,
    selftest=lambda device: _selftest(device, gated=True),
    matmul_flops=lambda args: SWIGLU_GEMV.flops({"M": args.xh.shape[0], "N": args.Wg.shape[0], "K": args.Wg.shape[1]}),
)
