# mypy: allow-untyped-defs
"""The router in plain Triton: a split-K GEMM, and a top-k kernel that sums the splits in a fixed order and scores them.

On SM90 the second starts beside the first (PDL) and waits, which saves 1.2 us. One kernel would need counters that
someone has cleared. The experts are wgmma's 64-row operand, which lets the tokens be few.

A round of the top-k finds the highest key below the last one found. As unsigned integers, `key - threshold` puts every
lower key above the rest and keeps their order, so a round costs one fused add-and-max a key and masks nothing out. It
passes over equal keys, so a token with a tie among its best is selected again, by rounds that cost thrice as much.
"""

from typing import Any

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from floorline.kernels.moe_router.plan import Args, Plan, Problem
from floorline.kernels.parts.addressing import clamp_tile_start
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.tensor_meta import TensorMeta

KEY_MAX = tl.constexpr(2**31 - 1)  # above the key of +inf
KEY_MIN = tl.constexpr(-(2**31))  # below the key of -inf


@triton.jit
def _store(logits, acc, first_row, first_expert, min_row, M, EXPERTS: tl.constexpr):
    """Store `acc`, which is [experts, tokens]."""
    expert = first_expert + tl.arange(0, acc.shape[0])[:, None]
    row = first_row + tl.arange(0, acc.shape[1])[None, :]
    mask = (row >= min_row) & (row < M) & (expert < EXPERTS)
    tl.store(logits + (row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * EXPERTS + expert, acc, mask)


@triton.jit(do_not_specialize=["M"])
def router_logits_kernel(
    x, x_extra, weight, workspace, M, x_stride, weight_stride,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, EXTRA_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Write fp32 [M, SPLITS, EXPERTS]. The operands are TMA descriptors if their strides are None."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    N_TILES: tl.constexpr = (EXPERTS + BLOCK_N - 1) // BLOCK_N
    STEPS: tl.constexpr = (WIDTH + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    tile_row, first_expert = tl.program_id(0) // N_TILES * (BLOCK_M + EXTRA_M), tl.program_id(0) % N_TILES * BLOCK_N
    first_row = clamp_tile_start(tile_row, M, BLOCK_M + EXTRA_M)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if EXTRA_M:
        acc_extra = tl.zeros((BLOCK_N, EXTRA_M), tl.float32)
    for step in range(STEPS):
        first = (tl.program_id(1) * STEPS + step) * BLOCK_K
        if x_stride is None:
            w_tile, x_tile = weight.load([first_expert, first]), x.load([first_row, first])
        else:
            k, expert = first + tl.arange(0, BLOCK_K)[None, :], first_expert + tl.arange(0, BLOCK_N)[:, None]
            row, k_mask = first_row + tl.arange(0, BLOCK_M)[:, None], (k < WIDTH) | (WIDTH % (BLOCK_K * SPLITS) == 0)
            valid = (expert < EXPERTS) | (EXPERTS % BLOCK_N == 0)
            w_tile = tl.load(weight + expert.to(tl.int64) * weight_stride + k, valid & k_mask, 0.0)
            x_tile = tl.load(x + row.to(tl.int64) * x_stride + k, (row < M) & k_mask, 0.0)
        acc = tl.dot(w_tile, x_tile.T, acc)
        if EXTRA_M:
            acc_extra = tl.dot(w_tile, x_extra.load([first_row + BLOCK_M, first]).T, acc_extra)
    logits = workspace.to(tl.pointer_type(tl.float32))
    _store(logits, acc, first_row, first_expert, tile_row, M, EXPERTS)
    if EXTRA_M:
        _store(logits, acc_extra, first_row + BLOCK_M, first_expert, tile_row, M, EXPERTS)


@triton.jit
def sqrt_softplus(z):
    """Return sqrt(softplus(z)), with softplus(z) = max(z, 0) + log1p(t) and t = exp(-|z|)."""
    # The fast exponential and square root take subnormals for 0, whose roots are as large as the denominator's 1e-20.
    root = tl.exp2(tl.abs(z) * -0.7213475204444817)
    t = root * root
    # log1p(t) / t on [0, 1], to 3e-7.
    ratio = ((-0.00857488 * t + 0.04421526) * t - 0.10785570) * t + 0.17757211
    ratio = (((ratio * t - 0.24499701) * t + 0.33276198) * t - 0.49997452) * t + 0.99999981
    root = tl.sqrt(tl.where(z < 0, t * 2.0**32 * ratio, t * ratio + z))
    return tl.where(z < 0, root * 2.0**-16, root)


@triton.jit
def sort_key(ranking):
    """Return an int32 in the order of the floats, with NaN equal to +inf. A score plus a bias is never -0."""
    bits = tl.where(ranking < float("inf"), ranking, float("inf")).to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def wrapped_offsets(keys, valid, threshold):
    """Subtract as uint32. `threshold` plus the largest result is the next key below it, or no lower if none is."""
    return tl.where(valid, keys - threshold, 0).to(tl.uint32, bitcast=True)


@triton.jit
def _by_lane(values):
    """View as [..., runs, 32, 4]: a warp's loads give each lane four of every 128 experts."""
    return values.reshape(values.shape[:-1] + (values.shape[-1] // 128, 32, 4))  # noqa: RUF005


@triton.jit
def _lane_max(values):
    return tl.max(tl.max(values, -1), -2)


@triton.jit
def _per_lane(values):
    """Broadcast one value a lane against `_by_lane`."""
    return tl.expand_dims(values, (-3, -1))


@triton.jit
def _top_k(keys, expert, lane, tie_rounds, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """Give lane r the expert of rank r. It records which lane holds that key, and gathers from it after the rounds."""
    valid, target, owner = expert < EXPERTS, tl.zeros_like(lane), tl.zeros_like(lane)
    threshold, descending = KEY_MAX, True
    for rank in tl.static_range(TOP_K):
        steps = _lane_max(_by_lane(wrapped_offsets(keys, valid, threshold)))
        step = tl.max(steps, -1, keep_dims=len(keys.shape) > 1)
        holder = tl.max(tl.where(steps == step, lane, 0), -1, keep_dims=len(keys.shape) > 1)
        lower = step.to(tl.int32, bitcast=True) + threshold
        threshold, descending = lower, (lower < threshold) & descending
        target, owner = tl.where(lane == rank, threshold, target), tl.where(lane == rank, holder, owner)
    held, in_lane = _by_lane(keys), _by_lane(expert & ~124)
    gathered = tl.gather(held, _per_lane(owner).broadcast_to(held.shape), -2)
    chosen = _lane_max(tl.where((gathered == _per_lane(target)) & (in_lane < EXPERTS), in_lane, 0)) + 4 * owner
    reached = tl.sum((valid & (keys >= threshold)).to(tl.int32), -1, keep_dims=True)
    if tl.max(((reached != TOP_K) | ~descending).to(tl.int32)):  # a tie
        for i in range(tie_rounds):
            highest = valid & (keys == tl.max(keys, -1, keep_dims=True))
            best = tl.min(tl.where(highest, expert, EXPERTS), -1, keep_dims=True)
            keys, chosen = tl.where(expert == best, KEY_MIN, keys), tl.where(lane == i, best, chosen)
    return chosen


@triton.jit(do_not_specialize=["M", "ids_stride", "weights_stride", "tie_rounds"])
def router_select_kernel(
    workspace, bias, ids, weights, M, ids_stride, weights_stride, scale, tie_rounds,
    TOP_K: tl.constexpr, EXPERTS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr,
    PDL: tl.constexpr, SOFTMAX: tl.constexpr,
):  # fmt: skip
    """Select a token's experts in one warp. `tie_rounds` is TOP_K at run time, so that its loop is not unrolled."""
    row, expert, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, 32)
    if TOKENS > 1:  # for the interpreter; on a GPU, even a leading axis of 1 costs a third more instructions
        row = row * TOKENS + tl.arange(0, TOKENS)[:, None]
        expert, lane = expert[None, :], lane[None, :].broadcast_to(TOKENS, 32)
    logits = workspace.to(tl.pointer_type(tl.float32)) + row * (SPLITS * EXPERTS) + expert
    valid, row_mask = expert < EXPERTS, (row < M) | (TOKENS == 1)
    biases = 0.0 if bias is None else tl.load(bias + expert, valid, 0.0).to(tl.float32)
    if PDL:
        tl.extra.cuda.gdc_wait()
    z = tl.load(logits, valid & row_mask, 0.0)
    for split in tl.static_range(1, SPLITS):
        z += tl.load(logits + split * EXPERTS, valid & row_mask, 0.0)
    score = tl.where(valid, z if SOFTMAX else sqrt_softplus(z), 0.0)
    chosen = _top_k(tl.where(valid, sort_key(score + biases), KEY_MIN), expert, lane, tie_rounds, EXPERTS, TOP_K)
    if SOFTMAX:
        best = tl.where(lane < TOP_K, tl.gather(score + biases, chosen, -1), -float("inf"))
        scores = tl.exp(best - tl.max(best, -1, keep_dims=True))
    else:
        scores = tl.where(lane < TOP_K, tl.gather(score, chosen, -1), 0.0)
    normalised = scores / (tl.sum(scores, -1, keep_dims=True) + 1e-20) * scale
    tl.store(ids + row * ids_stride + lane, chosen, row_mask & (lane < TOP_K))
    tl.store(weights + row * weights_stride + lane, normalised, row_mask & (lane < TOP_K))


def _descriptor(meta: TensorMeta, rows: int, columns: int) -> Any:
    return TensorDescriptor(meta, list(meta.shape), list(meta.strides), [rows, columns]) if rows else None


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    if not problem.length:
        return []
    m, experts, rows = problem.length, problem.experts, 1 << (plan.rows.bit_length() - 1)
    strides: list[int | None]
    if plan.tma:
        blocks = ((args.x, rows), (args.x, plan.rows - rows), (args.weight, plan.columns))
        operands, strides = [_descriptor(meta, size, plan.depth) for meta, size in blocks], [None, None]
    else:
        operands, strides = [args.x, None, args.weight], [args.x.strides[0], args.weight.strides[0]]
    tiling = (experts, problem.width, rows, plan.rows - rows, plan.columns, plan.depth, plan.splits, plan.overlapped)
    results = (args.ids, args.weights, m, args.ids.strides[0], args.weights.strides[0], float(args.scale))
    sizes = (problem.top_k, problem.top_k, experts, plan.splits, max(128, next_power_of_2(experts)), plan.tokens)
    # Room to have every split's loads in flight together, or else for 32 tokens on an SM.
    registers = 255 if plan.splits > 2 or experts > 384 else 64
    grid = (ceil_div(m, plan.rows) * ceil_div(experts, plan.columns), plan.splits, 1)
    arguments = (*operands, args.workspace, m, *strides, *tiling)
    gemm = Launch(router_logits_kernel, grid, arguments, {"num_warps": 4, "num_stages": plan.stages})
    arguments = (args.workspace, args.bias, *results, *sizes, plan.overlapped, args.scoring == "softmax")
    options = {"num_warps": 1, "launch_pdl": plan.overlapped, "maxnreg": registers}
    return [gemm, Launch(router_select_kernel, (ceil_div(m, plan.tokens), 1, 1), arguments, options)]
