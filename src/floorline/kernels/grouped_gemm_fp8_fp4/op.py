"""`grouped_gemm_fp8_fp4`: its contract, checks and registration."""

from collections.abc import Callable

import torch
from torch import Tensor

from floorline.kernels.formats.experts import ACTIVATION_GROUPS
from floorline.kernels.grouped_gemm_fp8_fp4 import plan, reference, spec
from floorline.kernels.runtime.contract import touched_entries
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import contiguous_strides

MAX_EXPERTS = 4096  # every program reads all the offsets
MAX_SIZE = 2**20  # of N and K; with the next, this keeps tile numbers and TMA coordinates within 32 bits
MAX_OUTPUTS = 2**36
MAX_SELFTEST_K = 8192  # at which its weights take 150 MB


def grouped_gemm_fp8_fp4(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    *,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Multiply each row of activations by its expert's weights, summing in fp32 and rounding once to bf16:

        out[m] = dequantised a[m] @ dequantised w[e].T    for offsets[e] <= m < offsets[e + 1]

    A scale byte b means 2^(b - 127), and 255 is NaN. `quantize_activations_fp8` and `quantize_weights_fp4` make the
    operands. The weights of an expert with no rows are not read.

    Args:
        a: [M, K] float8_e4m3fn, sorted by expert. K is a multiple of 32, and M may be 0.
        a_scale: [M, K / 32] or [M, K / 128] uint8.
        w: [E, N, K / 2] uint8: pairs of e2m1, low nibble first. There may be up to 4096 experts.
        w_scale: [E, N, K / 32] uint8.
        offsets: [E + 1] int32, rising, on the same device. They are clamped to 0..M. A row that no expert owns is
            padding: it may hold NaN, and gives zeros. One that several own gets either's result, or NaN.
        out: [M, N] bf16, to write into.
        workspace: uint8 scratch memory, in place of allocating it. The `hopper` kernels need up to 2 M K + 128 bytes.

    Rows must be contiguous and may have any stride. The `hopper` kernel needs contiguous weights and scales, up to
    1024 experts, and N divisible by 8. It is exact for weight scales from 2^-60 to 2^64 and activations below 2^63;
    smaller weights fade to 0, and larger operands give NaN or an infinity.
    """
    *_, output, _ = _OP([a, a_scale, w, w_scale, offsets, out, workspace], ())
    return output


def _check(args: plan.Args) -> None:
    args.a.require(["M", "K"], [torch.float8_e4m3fn])
    m, k = args.a.shape
    if k % plan.WEIGHT_GROUP:
        raise ValueError(f"a: K must be a multiple of {plan.WEIGHT_GROUP}, the weights' scale group, got {k}")
    args.a_scale.require([m, "K / G"], [torch.uint8])
    if all(args.a_scale.shape[1] * group != k for group in ACTIVATION_GROUPS):
        raise ValueError(
            f"a_scale: shape must be [M, K / 32] or [M, K / 128] with K = {k}, got {list(args.a_scale.shape)}"
        )
    args.w.require(["E", "N", k // 2], [torch.uint8])
    experts, n, _ = args.w.shape
    args.w_scale.require([experts, n, k // plan.WEIGHT_GROUP], [torch.uint8])
    args.offsets.require([experts + 1], [torch.int32])
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"w: there must be 1 to {MAX_EXPERTS} experts, got {experts}")
    if max(n, k) > MAX_SIZE:
        raise ValueError(f"w: N and K may not exceed {MAX_SIZE}, got {n} and {k}")
    if m > 2**30 or m * max(n, k) > MAX_OUTPUTS:
        raise ValueError(f"a: M may not exceed 2^30, nor M x N and M x K 2^36, got M = {m}")


def _problem(args: plan.Args) -> plan.Problem:
    (m, k), (experts, n, _) = args.a.shape, args.w.shape
    weights = (args.w, args.w_scale)
    dense = all(not meta.misalignment and meta.strides == contiguous_strides(meta.shape) for meta in weights)
    dense &= not args.out.misalignment and args.out.strides[0] % 8 == 0 and args.out.strides[0] < 2**28
    group = k // args.a_scale.shape[1] if k else plan.WEIGHT_GROUP
    return plan.Problem(m, experts, n, k, group, dense, not args.a.misalignment and args.a.strides[0] % 16 == 0)


def _selftest(device: torch.device, k: int = 1312) -> Callable[[], Tensor]:
    """Build a call with every height of tile and more tiles than SMs. The default K ends in a ragged step."""
    generator, n = torch.Generator(device).manual_seed(0), 1296
    counts = torch.tensor([0, *range(0, 200, 7)], device=device)
    m, experts = int(counts.sum()), len(counts) - 1

    def draw(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device=device, dtype=torch.uint8)

    # Each is two small draws combined, since a CPU takes most of a second to draw every byte. 0xBF rules out NaN.
    a = ((draw(0, 256, m, 1) ^ draw(0, 256, k)) & 0xBF).view(torch.float8_e4m3fn)
    w = draw(0, 256, experts, 1, k // 2) ^ draw(0, 256, n, k // 2)
    rest = (draw(125, 129, m, k // 32), w, draw(119, 123, experts, n, k // 32))
    return lambda: grouped_gemm_fp8_fp4(a, *rest, counts.cumsum(0).int())


_OP = Op(
    name="grouped_gemm_fp8_fp4",
    arguments=plan.Args,
    outputs=("out",),
    check=_check,
    output_specs=lambda args: [((args.a.shape[0], args.w.shape[1]), torch.bfloat16)],
    problem=_problem,
    planner=plan,
    reference=lambda args: reference.grouped_gemm_fp8_fp4(
        a=args.a, a_scale=args.a_scale, w=args.w, w_scale=args.w_scale, offsets=args.offsets, out=args.out
    ),
    selftest=_selftest,
    selftest_form=lambda args: (k,) if (k := args.a.shape[1]) <= MAX_SELFTEST_K else (),
    matmul_flops=lambda args: spec.flops({"M": args.a.shape[0], "N": args.w.shape[1], "K": args.a.shape[1]}),
    touched=lambda args: touched_entries(args, ("w", "w_scale"), args.a.shape[0], 1, args.offsets),
)
