"""The part of a chunk that does not depend on the state, for one warpgroup.

With G the running sum of log decays, D[i, j] = exp(G[i] - G[j]) and T = inverse(I + strictly_lower(beta K K' D)):

    into_state  = exp(G[-1] - G[i]) T[i, j] beta[j]
    into_output = scale ((Q K' D) T)[i, j] beta[j]

Both multiply the residuals V - exp(G) K S', so a chunk's output does not wait for its updates.

T comes from merging diagonal blocks in pairs, which is exact where a power series cancels. Its products take fp16:
with bf16, keys that are alike cost 1% of the result. Blocks up to 16 x 16 stay in one warp's registers.
"""

from floorline.kernels.gdn_prefill.addressing import gates
from floorline.kernels.runtime.gluon import (
    barrier,
    fence_async_shared,
    gl,
    jit,
    mma_v2,
    warpgroup_mma,
    warpgroup_mma_wait,
)

CHUNK = gl.constexpr(64)
SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
TOKENS = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # every warp holds all 64, so sums need no barrier
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def _add(x, y):
    return x + y


@jit
def _left(values, TYPE: gl.constexpr):
    return gl.convert_layout(values.to(TYPE), gl.DotOperandLayout(0, values.type.layout, 2))


@jit
def _right(transposed):
    """An accumulator's registers are those of its transpose as a right operand, so this moves nothing."""
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, transposed.type.layout, 2)
    return gl.convert_layout(transposed.to(gl.float16).permute(0, 2, 1), RIGHT, assert_trivial=True)


@jit
def _repeated(blocks, like):
    """Each warp's block four times over."""
    split = like.reshape(4, 16, 4, 16)
    spread, _ = gl.broadcast(gl.convert_layout(blocks, gl.SliceLayout(2, split.type.layout))[:, :, None, :], split)
    return gl.convert_layout(spread.reshape(CHUNK, CHUNK), SQUARE, assert_trivial=True)


@jit
def _merging(i, j, DISTANCE: gl.constexpr, LEVEL: gl.constexpr):
    """A mask by blocks as ones and zeros, since multiplying issues at twice the rate of selecting."""
    return gl.where((i >> LEVEL) == (j >> LEVEL) ^ DISTANCE, 1.0, 0.0)


@jit
def _invert_diagonal_blocks(lower, on_diagonal):
    """Of I - lower, with zeros outside the four 16 x 16 blocks; and an identity in every block."""
    BLOCKS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8])
    picked = gl.sum((lower * on_diagonal).reshape(4, 16, 4, 16), 2)
    blocks = gl.convert_layout(picked, BLOCKS)
    flipped = gl.convert_layout(blocks.to(gl.float16).permute(0, 2, 1), BLOCKS)
    i = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, BLOCKS)))[None, :][:, :, None]
    j = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, BLOCKS)))[None, :][:, None, :]
    inverse = gl.where(i == j, 1.0, gl.where(i ^ j == 1, blocks, 0.0))
    transposed = gl.where(i == j, 1.0, gl.where(i ^ j == 1, flipped.to(gl.float32), 0.0))
    for level in gl.static_range(1, 4):
        product = mma_v2(_left(inverse, gl.float16), _right(flipped), gl.zeros_like(inverse))
        product = gl.where((i ^ j) >> level == 1, product, 0.0)
        inverse = mma_v2(_left(product, gl.float16), _right(transposed), inverse)
        transposed = mma_v2(_left(transposed, gl.float16), _right(product), transposed)
    return _repeated(inverse, lower) * on_diagonal, _repeated(gl.where(i == j, gl.zeros_like(inverse) + 1, 0.0), lower)


@jit
def publish(buffer, values):
    """Replaces what the tensor cores have been reading in `buffer`."""
    barrier()
    buffer.store(values.to(buffer.dtype))
    fence_async_shared()
    barrier()


@jit
def load_gates(a, b, a_stride, b_stride, start, end):
    token = start + gl.arange(0, CHUNK, TOKENS)
    real, token = token < end, token.to(gl.int64)
    return gl.load(a + token * a_stride, real, 0), gl.load(b + token * b_stride, real, 0)


@jit
def running_gates(step, strength, log_rate, bias, count):
    """G in base 2, and beta."""
    log2_decay, beta = gates(step, strength, log_rate, bias, gl.arange(0, CHUNK, TOKENS) < count)
    return gl.associative_scan(log2_decay, 0, _add), beta


@jit
def solve(queries, keys, total, beta, count, scale):
    """`into_state`, `into_output` and exp(G), for `count` tokens followed by zeros in shared memory."""
    DOWN: gl.constexpr = gl.SliceLayout(1, SQUARE)
    ACROSS: gl.constexpr = gl.SliceLayout(0, SQUARE)
    TYPE: gl.constexpr = keys.dtype
    zeros = gl.zeros((CHUNK, CHUNK), gl.float32, SQUARE)
    gram = warpgroup_mma(keys, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
    scores = warpgroup_mma(queries, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
    totals = gl.allocate_shared_memory(gl.float32, [CHUNK], PLAIN, total)
    betas = gl.allocate_shared_memory(gl.float32, [CHUNK], PLAIN, beta)
    last = gl.min(total, 0)
    i, j = gl.arange(0, CHUNK, DOWN)[:, None], gl.arange(0, CHUNK, ACROSS)[None, :]
    own = totals.load(DOWN)[:, None]
    between = gl.where(i >= j, gl.exp2(own - totals.load(ACROSS)[None, :]), 0.0)
    gram, scores, _, _ = warpgroup_mma_wait(0, deps=[gram, scores, keys, queries])
    # The diagonal of `lower` need not be cleared: it only ever reaches entries that are masked.
    lower, scores = gram * between * -betas.load(DOWN)[:, None], scores * between

    lowers = gl.allocate_shared_memory(gl.float16, [CHUNK, CHUNK], SWIZZLED, lower.to(gl.float16))
    inverses = gl.allocate_shared_memory(gl.float16, [CHUNK, CHUNK], SWIZZLED)
    on_diagonal = _merging(i, j, 0, 4)
    inverse, ones = _invert_diagonal_blocks(lower, on_diagonal)
    for level in gl.static_range(4, 6):
        if count > 1 << level:
            publish(inverses, inverse)
            product = warpgroup_mma(_left(inverse, gl.float16), lowers, zeros, use_acc=False)
            inverse = warpgroup_mma(_left(product * _merging(i, j, 1, level), gl.float16), inverses, inverse)

    # T's diagonal of ones is added in fp32: under strong decay it is the whole output.
    strict = gl.allocate_shared_memory(TYPE, [CHUNK, CHUNK], SWIZZLED)
    publish(strict, inverse - ones * on_diagonal)
    mixed = warpgroup_mma(_left(scores, TYPE), strict, scores)
    by_column = betas.load(ACROSS)[None, :]
    into_state = inverse * by_column * gl.exp2(last - own)
    return into_state.to(TYPE), (mixed * (scale * by_column)).to(TYPE), gl.exp2(totals.load(ACROSS)), gl.exp2(last)
