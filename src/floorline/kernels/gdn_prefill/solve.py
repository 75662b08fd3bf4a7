"""The warps that load a sequence's tokens and do the part of each chunk that does not depend on the state.

With G the running sum of log decays, D[i, j] = exp(G[i] - G[j]) and T = inverse(I + strictly_lower(beta K K' D)):

    into_state  = exp(G[-1] - G[i]) T[i, j] beta[j]
    into_output = scale ((Q K' D) T)[i, j] beta[j]

Both multiply the residuals V - exp(G) K S', so a chunk's output does not wait for its updates. Each of four warps solves
one chunk of a round, in its own registers.
"""

from floorline.kernels.gdn_prefill import plan
from floorline.kernels.gdn_prefill.addressing import gates
from floorline.kernels.gdn_prefill.tiles import along, as_left, load_tile, store_tile, transposed_as_right, zeros
from floorline.kernels.runtime.gluon import async_commit, async_load, async_wait, barrier, gl, jit, mbarrier, mma_v2

CHUNK = gl.constexpr(plan.CHUNK)
ROUND = gl.constexpr(4 * plan.CHUNK)
TOKENS = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))


@jit
def _add(x, y):
    return x + y


@jit
def _product(left, transposed_right, total):
    return mma_v2(as_left(left.to(gl.float16)), transposed_as_right(transposed_right.to(gl.float16)), total)


@jit
def _inverse(lower, upper, i, j):
    """Of I - lower, and its transpose. `upper` is the transpose of `lower`.

    Diagonal blocks are merged in pairs, which is exact where a power series cancels. The products take fp16, since keys
    that are alike would lose 1% in bf16.
    """
    inverse = gl.where(i == j, 1.0, gl.where(i ^ j == 1, lower, 0.0))
    transposed = gl.where(i == j, 1.0, gl.where(i ^ j == 1, upper, 0.0))
    for level in gl.static_range(1, 4):
        between = _product(inverse, gl.where((i ^ j) >> level == 1, upper, 0.0), gl.zeros_like(inverse))
        inverse, transposed = _product(between, transposed, inverse), _product(transposed, between, transposed)
    return inverse, transposed


@jit
def _solve(ring, stage, total, beta, scale):
    queries, keys, _, into_state, into_output, decays, _, _ = ring
    empty = zeros(CHUNK, CHUNK)
    SQUARE: gl.constexpr = empty.type.layout
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SQUARE, 2)
    DOWN: gl.constexpr = gl.SliceLayout(2, SQUARE)
    ACROSS: gl.constexpr = gl.SliceLayout(1, SQUARE)
    TYPE: gl.constexpr = keys.dtype
    i, j = along(CHUNK, 1, SQUARE), along(CHUNK, 2, SQUARE)
    key = load_tile(keys.index(stage), LEFT, 0)
    gram = mma_v2(key, transposed_as_right(key), empty)
    scores = mma_v2(load_tile(queries.index(stage), LEFT, 0), transposed_as_right(key), empty)
    own = gl.convert_layout(total, DOWN)[:, :, None]
    between = gl.exp2(-gl.abs(own - gl.convert_layout(total, ACROSS)[:, None, :]))
    by_row, by_column = gl.convert_layout(beta, DOWN)[:, :, None], gl.convert_layout(beta, ACROSS)[:, None, :]
    lower, upper = gram * gl.where(i > j, -by_row * between, 0.0), gram * gl.where(i < j, -by_column * between, 0.0)
    inverse, transposed = _inverse(lower, upper, i, j)

    # T's diagonal of ones is added in fp32: under strong decay it is the whole output.
    scores, strict = gl.where(i >= j, scores * between, 0.0), gl.where(i == j, 0.0, transposed)
    mixed = mma_v2(as_left(scores.to(TYPE)), transposed_as_right(strict.to(TYPE)), scores)
    store_tile(into_state.index(stage), inverse * (by_column * gl.exp2(gl.min(own, 1)[:, None, :] - own)))
    store_tile(into_output.index(stage), mixed * (scale * by_column))
    decays.index(stage).store(gl.exp2(total).reshape(ROUND))


@jit
def _fetch(ring, sources, strides, stage, start, end):
    """Starts copying a round's queries, keys and values. Those past the end become zeros."""
    for i in gl.static_range(3):
        _fetch_rows(ring[i].index(stage), sources[i], strides[i], start, end)


@jit
def _fetch_rows(buffer, source, stride, start, end):
    LANES: gl.constexpr = min(8, buffer.shape[1] // 8)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [4, 1], [1, 0])
    token = gl.arange(0, ROUND, gl.SliceLayout(1, LAYOUT))[:, None]
    cells = token.to(gl.int64) * stride + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    async_load(buffer, source + start.to(gl.int64) * stride + cells, token < end - start)


@jit
def _tokens():
    chunk, within = gl.arange(0, 4, gl.SliceLayout(1, TOKENS)), gl.arange(0, CHUNK, gl.SliceLayout(0, TOKENS))
    return chunk[:, None] * CHUNK + within[None, :]


@jit
def _load_gates(sources, strides, start, end):
    token = start + _tokens()
    real, token = token < end, token.to(gl.int64)
    return gl.load(sources[3] + token * strides[3], real, 0), gl.load(sources[4] + token * strides[4], real, 0)


@jit
def solve_rounds(ring, sources, strides, A_log, dt_bias, first, end, scale):
    """`sources` are q, k, v, a and b. The copies run two rounds ahead of the solves."""
    STAGES: gl.constexpr = ring[0].shape[0]
    solved, free = ring[6], ring[7]
    step, strength = _load_gates(sources, strides, first, end)
    log_rate, bias, rounds = gl.load(A_log), gl.load(dt_bias), gl.cdiv(end - first, ROUND)
    for early in gl.static_range(2):
        if early < rounds:
            _fetch(ring, sources, strides, early, first + early * ROUND, end)
        async_commit()
    for turn in range(rounds):
        start, ahead = first + turn * ROUND, turn + 2
        log2_decay, beta = gates(step, strength, log_rate, bias, start + _tokens() < end)
        total = gl.associative_scan(log2_decay, 1, _add)
        step, strength = _load_gates(sources, strides, start + ROUND, end)
        async_wait(1)
        barrier()
        _solve(ring, turn % STAGES, total, beta, scale)
        barrier()
        mbarrier.arrive(solved.index(turn % STAGES))
        if ahead < rounds:
            mbarrier.wait(free.index(ahead % STAGES), (ahead // STAGES + 1) % 2)  # passes at once the first time
            _fetch(ring, sources, strides, ahead % STAGES, start + 2 * ROUND, end)
        async_commit()
