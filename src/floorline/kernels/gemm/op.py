"""`gemm`, its argument checks and its registered op."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from floorline.kernels.gemm import plan, reference
from floorline.kernels.gemm.matrices import matrices
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import HALF_DTYPES, TensorMeta

MAX_SIZE = 2**31 - 2**10  # of M, N and K; tile coordinates are 32-bit


def gemm(
    A: Tensor,
    B: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    constant_weights: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`A @ B.T + bias + residual`, summed in fp32 and rounded once. Without a residual, that is `F.linear(A, B, bias)`.

    Args:
        A: [..., K], bf16 or fp16. The result is [..., N], of the same dtype. Any size may be 0.
        B: [N, K], of A's dtype, as `torch.nn.Linear` stores its weight.
        bias: [N], of A's dtype.
        residual: of the result's shape and dtype.
        constant_weights: a promise that no earlier kernel that may still be running writes `B`, as holds for a model's
            parameters in a decode step. For up to 16 rows on SM90, its first loads may then overlap the kernel before.
        out: where to write the result. It may be `residual` itself, and must not overlap another input.
        workspace: uint8 scratch memory, in place of allocating it. The portable kernel may split a long K through it.

    Rows must be contiguous, and evenly spaced by any stride. The fastest kernels need N divisible by 8, and every row
    to start at an address divisible by 16.
    """
    return _OP([A, B, bias, residual, out, workspace], (bool(constant_weights),))[-2]


def _result_shape(args: plan.Args) -> tuple[int, ...]:
    return (*args.A.shape[:-1], args.B.shape[0])


def _check(args: plan.Args) -> None:
    args.A.require([*args.A.shape[:-1], "K"], HALF_DTYPES)
    args.B.require(["N", args.A.shape[-1]], [args.A.dtype])
    if args.bias:
        args.bias.require(args.B.shape[:1], [args.A.dtype])
    if args.residual:
        args.residual.require(_result_shape(args), [args.A.dtype])
    for meta in (args.A, args.B):
        if max(math.prod(meta.shape[:-1]), meta.shape[-1]) > MAX_SIZE:
            raise ValueError(f"{meta.name}: neither rows nor columns may exceed {MAX_SIZE}, got {list(meta.shape)}")


def _is_aligned(meta: TensorMeta) -> bool:
    """Return whether TMA can read it: rows start at multiples of 16 bytes, and do not overlap."""
    stride = meta.strides[0]
    return not meta.misalignment and (len(meta.shape) == 1 or (stride % 8 == 0 and stride >= meta.shape[1]))


def _problem(args: plan.Args) -> plan.Problem:
    A, B, *others = matrices(args)
    (m, k), n = A.shape, B.shape[0]
    aligned = _is_aligned(A) and _is_aligned(B) and k > 0
    return plan.Problem(m, n, k, aligned and (n % 8 > 0 or all(map(_is_aligned, filter(None, others)))))


def _reference(args: plan.Args[Tensor]) -> None:
    m, (n, k) = math.prod(args.A.shape[:-1]), args.B.shape
    residual = None if args.residual is None else args.residual.view(m, n)
    reference.gemm(A=args.A.view(m, k), B=args.B, bias=args.bias, residual=residual, out=args.C.view(m, n))


def _selftest(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Callable[[], Tensor]:
    """Build a call that is ragged in every dimension, with more tiles than SMs and more steps than stages."""
    generator = torch.Generator(device).manual_seed(0)
    A, B = (torch.randn(rows, 648, generator=generator, device=device, dtype=dtype) for rows in (2100, 2120))
    return lambda: gemm(A, B)


_OP = Op(
    name="gemm",
    arguments=plan.Args,
    outputs=("C",),
    in_place=lambda args: {"C": "residual"},
    check=_check,
    output_specs=lambda args: [(_result_shape(args), args.A.dtype)],
    problem=_problem,
    planner=plan,
    reference=_reference,
    selftest=_selftest,
    selftest_form=lambda args: (args.A.dtype,),
    matmul_flops=lambda args: 2 * math.prod(args.A.shape) * args.B.shape[0],
)
