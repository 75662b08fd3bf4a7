# mypy: allow-untyped-defs
"""The router's two kernels in Gluon, for calls so short that latency is all.

The GEMM has one read of DRAM to wait for. Each warp loads its slice of K straight into the operands of `mma.sync`, so
every load is in flight at once and no chain of MMAs is longer than eight. The top-k divides a token's loads and scores
among four warps, and each thread ranks and stores its own experts.
"""

from floorline.kernels.moe_router import portable
from floorline.kernels.moe_router.plan import Args, Plan, Problem
from floorline.kernels.moe_router.portable import KEY_MAX, KEY_MIN, sort_key, sqrt_softplus, wrapped_offsets
from floorline.kernels.parts.layouts import arange_3d
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.gluon import gl, griddep_launch_dependents, griddep_wait, jit, mma_v2
from floorline.kernels.runtime.launch import Launch

WARPS = gl.constexpr(8)  # of the GEMM
VECTOR = gl.constexpr(8)  # elements of a load


@jit(do_not_specialize=["M"])
def router_direct_kernel(
    x, weight, workspace, M, x_vectors, weight_vectors,
    EXPERTS: gl.constexpr, WIDTH: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr,
    SPLITS: gl.constexpr,
):  # fmt: skip
    """Write fp32 [M, SPLITS, EXPERTS]. Strides are counted in vectors, which tells the compiler of their alignment."""
    griddep_launch_dependents()
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    OP_A: gl.constexpr = gl.DotOperandLayout(0, MMA, VECTOR)
    OP_B: gl.constexpr = gl.DotOperandLayout(1, MMA, VECTOR)
    REDUCE: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, 2], [1, 1, WARPS], [1, 2, 0])
    N_TILES: gl.constexpr = (EXPERTS + BLOCK_N - 1) // BLOCK_N
    STEPS: gl.constexpr = (WIDTH + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    WARP_K: gl.constexpr = BLOCK_K // WARPS
    EVEN_K: gl.constexpr = WIDTH % (BLOCK_K * SPLITS) == 0
    first_row, first_expert = gl.program_id(0) // N_TILES * BLOCK_M, gl.program_id(0) % N_TILES * BLOCK_N
    expert, row = first_expert + arange_3d(BLOCK_N, 1, OP_A), first_row + arange_3d(BLOCK_M, 2, OP_B)
    valid = (expert < EXPERTS) | (EXPERTS % BLOCK_N == 0)
    acc = gl.zeros((WARPS, BLOCK_N, BLOCK_M), gl.float32, MMA)
    for step in range(STEPS):
        first = (gl.program_id(1) * STEPS + step) * BLOCK_K
        k = first + arange_3d(WARPS, 0, OP_A) * WARP_K + arange_3d(WARP_K, 2, OP_A)
        k_mask = (k // VECTOR < WIDTH // VECTOR) | EVEN_K
        w_tile = gl.load(weight + expert.to(gl.int64) * weight_vectors * VECTOR + k, valid & k_mask, 0.0)
        j = first + arange_3d(WARPS, 0, OP_B) * WARP_K + arange_3d(WARP_K, 1, OP_B)
        x_mask = (row < M) & ((j // VECTOR < WIDTH // VECTOR) | EVEN_K)
        acc = mma_v2(w_tile, gl.load(x + row.to(gl.int64) * x_vectors * VECTOR + j, x_mask, 0.0), acc)
    logits = gl.sum(gl.convert_layout(acc, REDUCE), 0)
    column = first_expert + gl.arange(0, BLOCK_N, gl.SliceLayout(1, logits.type.layout))[:, None]
    token = first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(0, logits.type.layout))[None, :]
    offset = (token.to(gl.int64) * SPLITS + gl.program_id(1)) * EXPERTS + column
    gl.store(workspace.to(gl.pointer_type(gl.float32)) + offset, logits, (token < M) & (column < EXPERTS))


@jit(do_not_specialize=["ids_stride", "weights_stride", "tie_rounds"])
def router_rank_kernel(
    workspace, bias, ids, weights, ids_stride, weights_stride, scale, tie_rounds,
    TOP_K: gl.constexpr, EXPERTS: gl.constexpr, SPLITS: gl.constexpr, BLOCK: gl.constexpr, SOFTMAX: gl.constexpr,
):  # fmt: skip
    """Select one token's experts by portable.py's rounds. Every warp gets all the keys, so none waits for another."""
    SHARDED: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    PAIRS: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 4, 2], [1, 32, 1], [4, 1, 1], [2, 1, 0]))
    REPLICATED: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))
    row = gl.program_id(0).to(gl.int64)
    own, expert = gl.arange(0, BLOCK, SHARDED), gl.arange(0, BLOCK, REPLICATED)
    logits = workspace.to(gl.pointer_type(gl.float32)) + row * (SPLITS * EXPERTS) + own
    own_valid, valid = own < EXPERTS, expert < EXPERTS
    biases = 0.0 if bias is None else gl.load(bias + own, own_valid, 0.0).to(gl.float32)
    griddep_wait()
    z = gl.load(logits, own_valid, 0.0)
    for split in gl.static_range(1, SPLITS):
        z += gl.load(logits + split * EXPERTS, own_valid, 0.0)
    score = z + biases if SOFTMAX else sqrt_softplus(z)
    own_keys = gl.where(own_valid, sort_key(score if SOFTMAX else score + biases), KEY_MIN)
    keys, scores = gl.convert_layout(gl.join(own_keys, score.to(gl.int32, bitcast=True)), PAIRS).split()
    keys, scores = gl.convert_layout(keys, REPLICATED), gl.convert_layout(scores, REPLICATED)
    scores = scores.to(gl.float32, bitcast=True)
    if SOFTMAX:
        highest = gl.max(keys, 0)
        shift = (highest ^ (highest >> 31 & 0x7FFFFFFF)).to(gl.float32, bitcast=True)  # undoes `sort_key`
        score, scores = gl.exp(score - shift), gl.exp(scores - shift)
    threshold, descending, ranks = gl.to_tensor(KEY_MAX), True, gl.full_like(own, TOP_K)
    for rank in gl.static_range(TOP_K):
        lower = threshold + gl.max(wrapped_offsets(keys, valid, threshold), 0).to(gl.int32, bitcast=True)
        threshold, descending, ranks = lower, descending & (lower < threshold), gl.where(own_keys == lower, rank, ranks)
    picked = valid & (keys >= threshold)
    score_sum = gl.sum(gl.where(picked, scores, 0.0), 0)
    if (gl.sum(picked.to(gl.int32), 0) != TOP_K) | ~descending:  # a tie
        ranks = gl.full_like(own, TOP_K)
        for i in range(tie_rounds):
            best = gl.min(gl.where(keys == gl.max(keys, 0), expert, BLOCK), 0)
            keys, ranks = gl.where(expert == best, KEY_MIN, keys), gl.where(own == best, i, ranks)
        score_sum = gl.sum(gl.where(valid & (keys == KEY_MIN), scores, 0.0), 0)
    chosen, normalised = ranks < TOP_K, score / (score_sum + 1e-20) * scale
    gl.store(ids + row * ids_stride + ranks, own, chosen)
    gl.store(weights + row * weights_stride + ranks, normalised, chosen)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    if not problem.length:
        return []
    gemm, _ = portable.launches(problem, plan, args)
    if not plan.tma:
        vectors = (meta.strides[0] // VECTOR.value for meta in (args.x, args.weight))
        tiling = (problem.experts, problem.width, plan.rows, plan.columns, plan.depth, plan.splits)
        values = (args.x, args.weight, args.workspace, problem.length, *vectors, *tiling)
        gemm = Launch(router_direct_kernel, gemm.grid, values, {"num_warps": WARPS.value, "maxnreg": 128})
    results = (args.ids, args.weights, args.ids.strides[0], args.weights.strides[0], float(args.scale), problem.top_k)
    sizes = (problem.top_k, problem.experts, plan.splits, max(512, next_power_of_2(problem.experts)))
    options = {"num_warps": 4, "launch_pdl": True, "maxnreg": 255}
    arguments = (args.workspace, args.bias, *results, *sizes, args.scoring == "softmax")
    return [gemm, Launch(router_rank_kernel, (problem.length, 1, 1), arguments, options)]
