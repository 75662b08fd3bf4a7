# mypy: allow-untyped-defs, disable-error-code="assignment"
"""A one-token and a tensor-core kernel, each for both ops: `g` is None without RMSNorm, and `up` without SwiGLU.

An SM's share of the bandwidth is 7 weights a cycle, so one token needs no tensor cores, and each program can afford to
square it again. The norm is one number for a token, so it is applied to the sums.
"""

import triton
import triton.language as tl

from floorline.kernels.fused_gemv.plan import Plan, Problem, RmsnormArgs, SwigluArgs
from floorline.kernels.parts.dependent_launch import overlap_launches
from floorline.kernels.parts.projection import Projection, find_matrix, gain, load_bias, swiglu, whole_tiles
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.launch import Launch


@triton.jit
def _mask(index, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    return (index < SIZE) | (SIZE % BLOCK == 0)


@triton.jit
def _row_sums(a, b):
    return tl.sum(tl.join(a, b), 1, keep_dims=True).split()  # one exchange between warps, not two


@triton.jit
def _load_weights(rows_at, up, start, n_mask, K: tl.constexpr, BLOCK_K: tl.constexpr):
    k = start + tl.arange(0, BLOCK_K)[None, :]
    mask = n_mask & _mask(k, K, BLOCK_K)
    w = tl.load(rows_at[0] + k, mask, 0.0, eviction_policy="evict_first")
    return w, w if up is None else tl.load(rows_at[1] + k, mask, 0.0, eviction_policy="evict_first")


@triton.jit
def _add_step(sums, weights, x_row, g, up, start, K: tl.constexpr, BLOCK_K: tl.constexpr, OFFSET: tl.constexpr):
    acc, up_acc, squares = sums
    k = start + tl.arange(0, BLOCK_K)[None, :]
    k_mask = _mask(k, K, BLOCK_K)
    x_tile = tl.load(x_row + k, k_mask, 0.0).to(tl.float32)
    if g is not None:
        squares += x_tile * x_tile
        x_tile *= gain(tl.load(g + k, k_mask, 0.0), OFFSET)
    if up is not None:
        up_acc += weights[1].to(tl.float32) * x_tile
    return acc + weights[0].to(tl.float32) * x_tile, up_acc, squares


@triton.jit(do_not_specialize=["M"])
def gemv_stream_kernel(
    x, g, w0, w1, w2, w3, b0, b1, b2, b3, up, residual, output, eps, M, x_stride, up_stride, residual_stride,
    output_stride, strides, SIZES: tl.constexpr, K: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr, EARLY_STEPS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) % M).to(tl.int64)
    weights, stride, rows, first, column = find_matrix(tl.program_id(0) // M, (w0, w1, w2, w3), strides, SIZES, BLOCK_N)
    feature = first.to(tl.int64) + tl.arange(0, BLOCK_N)[:, None]
    n_mask = (feature < rows) | whole_tiles(SIZES, BLOCK_N)
    rows_at = weights + feature * stride, up + feature * up_stride if up is not None else weights
    early = ()
    for step in tl.static_range(EARLY_STEPS):
        early += (_load_weights(rows_at, up, step * BLOCK_K, n_mask, K, BLOCK_K),)
    overlap_launches(PDL)
    zeros = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    sums, x_row = (zeros, zeros, tl.zeros((1, BLOCK_K), tl.float32)), x + token * x_stride
    for step in tl.static_range(EARLY_STEPS):
        sums = _add_step(sums, early[step], x_row, g, up, step * BLOCK_K, K, BLOCK_K, OFFSET)
    for start in range(EARLY_STEPS * BLOCK_K, K, BLOCK_K):
        sums = _add_step(
            sums, _load_weights(rows_at, up, start, n_mask, K, BLOCK_K), x_row, g, up, start, K, BLOCK_K, OFFSET
        )
    acc, up_acc, squares = sums
    if up is None:
        dot, total = _row_sums(acc, squares)
        result = dot * tl.rsqrt(total * (1.0 / K) + eps) + load_bias((b0, b1, b2, b3), column + feature, SIZES)
    else:
        rstd = 1.0 if g is None else tl.rsqrt(tl.sum(squares) * (1.0 / K) + eps)
        dot, up_dot = _row_sums(acc, up_acc)
        result = swiglu(dot * rstd, up_dot * rstd)
    tl.store(output + token * output_stride + column + feature, result, n_mask)


@triton.jit(do_not_specialize=["M"])
def gemv_tile_kernel(
    x, g, w0, w1, w2, w3, b0, b1, b2, b3, up, residual, output, eps, M, x_stride, up_stride, residual_stride,
    output_stride, strides, SIZES: tl.constexpr, K: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    token_tiles = tl.cdiv(M, BLOCK_M)
    token = (tl.program_id(0) % token_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    tile = tl.program_id(0) // token_tiles
    weights, stride, rows, first, column = find_matrix(tile, (w0, w1, w2, w3), strides, SIZES, BLOCK_N)
    feature = first.to(tl.int64) + tl.arange(0, BLOCK_N)[:, None]
    m_mask, n_mask = token < M, (feature < rows) | whole_tiles(SIZES, BLOCK_N)
    acc, up_acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32), tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        k_mask = _mask(k, K, BLOCK_K)
        w = tl.load(weights + feature * stride + k, n_mask & k_mask, 0.0)
        x_tile = tl.load(x + token * x_stride + k, m_mask & k_mask, 0.0)
        if g is not None:
            gamma, x_fp32 = gain(tl.load(g + k, k_mask, 0.0), OFFSET), x_tile.to(tl.float32)
            squares += x_fp32 * x_fp32
            # As TF32: x * g can overflow fp16, and finding the norm first would hold up the weights.
            x_tile = x_fp32 * gamma
        if up is not None:
            up_w = tl.load(up + feature * up_stride + k, n_mask & k_mask, 0.0)
            up_acc = tl.dot(up_w.to(x_tile.dtype), x_tile.T, up_acc, input_precision="tf32")
        acc = tl.dot(w.to(x_tile.dtype), x_tile.T, acc, input_precision="tf32")
    rstd = 1.0 if g is None else tl.rsqrt(tl.sum(squares, 1) * (1.0 / K) + eps)[None, :]
    if up is None:
        result = acc * rstd + load_bias((b0, b1, b2, b3), column + feature, SIZES)
    else:
        result = swiglu(acc * rstd, up_acc * rstd)
    tl.store(output + token * output_stride + column + feature.T, result.T, m_mask & n_mask.T)


def projection(args: RmsnormArgs | SwigluArgs) -> Projection:
    norm = {
        "g": args.g,
        "eps": args.eps,
        "weight_offset": args.weight_offset,
        "constant_weights": args.constant_weights,
    }
    if isinstance(args, SwigluArgs):
        return Projection(args.xh, (args.Wg,), args.output, up=args.Wu, **norm)  # type: ignore[arg-type]
    weights, biases = zip(*args.matrices(), strict=True)
    return Projection(args.x, weights, args.output, biases, **norm)  # type: ignore[arg-type]


def launches(problem: Problem, plan: Plan, args: RmsnormArgs | SwigluArgs) -> list[Launch]:
    call = projection(args)
    grid = (ceil_div(problem.length, plan.tokens) * call.feature_tiles(plan.features), 1, 1)
    if plan.tokens == 1:
        # Left to aim for 32 registers, ptxas issues the loads one after another, which costs up to 4%.
        options = {"num_warps": plan.warps, "maxnreg": 128, "launch_pdl": plan.pdl}
        starts_early = plan.pdl and call.constant_weights and plan.features == 1
        early_steps = min(plan.stages, problem.k // plan.depth) if starts_early else 0
        arguments = (*call.arguments(), plan.features, plan.depth, plan.pdl, early_steps)
        return [Launch(gemv_stream_kernel, grid, arguments, options)]
    arguments = (*call.arguments(), plan.tokens, plan.features, plan.depth)
    return [Launch(gemv_tile_kernel, grid, arguments, {"num_warps": plan.warps, "num_stages": plan.stages})]
