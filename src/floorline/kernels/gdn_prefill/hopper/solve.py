# mypy: allow-untyped-defs
# mypy: disable-error-code="assignment,misc,var-annotated"
# ruff: noqa: RUF005  (Triton cannot unpack into a tuple)
"""The part of a step that does not depend on the state S. Two warps do it, each in its own registers.

With G the cumulative sum of log decays and D[i, j] = exp(G[i] - G[j]), one warp finds each of

    inverse = inverse(I + strictly_lower(K K' D) diag(beta))
    scores  = scale lower(Q K' D)

The tokens' updates are U = diag(beta) inverse (V - exp(G) K S'). The step adds (exp(G[-1] - G) U)' K to the decayed
state, and scores U to the output. `qk_l2norm` scales these products' rows and columns, and leaves Q and K as they are.

K enters the state as it was given, so every rounding error lies along a key, and later tokens correct it. A rounded
product of K would leave errors outside the keys' span, which add up for as long as the head remembers.

A matrix is a tuple of 8 x 8 blocks. Of each a lane holds a pair: row lane / 4, and columns 2 (lane % 4) and the next.
A triangular one has ten blocks, and `_at` finds them.
"""

from floorline.kernels.gdn_prefill.addressing import STRONGEST_WRITE
from floorline.kernels.gdn_prefill.hopper import instructions as op
from floorline.kernels.gdn_prefill.hopper import narrow, stages
from floorline.kernels.gdn_prefill.hopper.stages import TILE, TOKENS_TILE, kind
from floorline.kernels.parts import ptx
from floorline.kernels.parts.gdn_gates import inverse_norm
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit

# Bounds on the sum of the squares below the diagonal. Updates in bf16 cost about 0.07% of the state times its root.
_ALIKE = gl.constexpr(16)
_UNEVEN = gl.constexpr(2048)  # Unit keys reach 496. Keys of very different lengths could overflow the fp16 inverse.


@constexpr_function
def _at(later, earlier):
    """Return the place in a triangular matrix of the block that pairs two groups of 8 tokens."""
    return later * (later + 1) // 2 + earlier


@jit
def _by_row(x, lane):
    """Return, of a value that each lane holds for a token, those at this lane's row of each group of 8."""
    rows = ()
    for i in gl.static_range(4):
        rows += (op.shfl(x, 8 * i + (lane >> 2)),)
    return rows


@jit
def _by_column(x, lane):
    pairs = ()
    for i in gl.static_range(4):
        pairs += ((op.shfl(x, 8 * i + (lane & 3) * 2), op.shfl(x, 8 * i + (lane & 3) * 2 + 1)),)
    return pairs


@jit
def _outer(rows, columns):
    """Return the upper triangle of each row's value times each column's."""
    blocks = ()
    for i in gl.static_range(4):
        for j in gl.static_range(i + 1):
            blocks += ((rows[j] * columns[i][0], rows[j] * columns[i][1]),)
    return blocks


@jit
def _decays(G, lane, UPPER: gl.constexpr):
    """Return a triangle of the decays between tokens. The diagonal blocks are mirrored."""
    rows, columns, blocks = _by_row(G, lane), _by_column(G, lane), ()
    for i in gl.static_range(4):
        for j in gl.static_range(i + 1):
            logs = op.minus(columns[i], (rows[j], rows[j])) if UPPER else op.minus((rows[i], rows[i]), columns[j])
            if i == j:
                logs = [gl.abs(x) * -1.0 for x in logs]
            blocks += ([gl.exp2(x) for x in logs],)
    return blocks


@jit
def _times(x, y):
    blocks = ()
    for i in gl.static_range(len(x)):
        blocks += ((x[i][0] * y[i][0], x[i][1] * y[i][1]),)
    return blocks


@jit
def _rows_times(x, rows, UPPER: gl.constexpr):
    blocks = ()
    for i in gl.static_range(4):
        for j in gl.static_range(i + 1):
            blocks += ([value * rows[j if UPPER else i] for value in x[_at(i, j)]],)
    return blocks


@jit
def _masked(x, kept):
    """Zero the elements of a triangle's diagonal blocks that are not `kept`."""
    blocks = ()
    for i in gl.static_range(4):
        pair = x[_at(i, i)]
        blocks += x[_at(i, 0) : _at(i, i)] + ((gl.where(kept[0], pair[0], 0.0), gl.where(kept[1], pair[1], 0.0)),)
    return blocks


@jit
def _inverse_norms(diagonal, lane):
    """Return the norm's factor for the lane's token, from the diagonal blocks of the vectors' products."""
    square = gl.to_tensor(0.0)
    for i in gl.static_range(4):
        held = gl.where((lane & 4) != 0, diagonal[i][1], diagonal[i][0])
        square = gl.where(lane >> 3 == i, op.shfl(held, (lane & 7) * 4 + (lane >> 1 & 3)), square)
    return inverse_norm(square)


@jit
def _fragments(tiles, lane, STEP: gl.constexpr, PITCH: gl.constexpr):
    """Load 16 channels of each chunk as operand A. The second 64 channels are PITCH bytes on."""
    address = tiles + ptx.swizzle_128b(lane & 15, STEP % 4 * 2 + (lane >> 4))
    first = ptx.ldmatrix_x4(address, STEP // 4 * PITCH, False)
    return first, ptx.ldmatrix_x4(address, STEP // 4 * PITCH + TILE, False)


@jit
def _as_operand_b(a):
    return a[0], a[2], a[1], a[3]


@jit
def _products(left, keys, lane, UPPER: gl.constexpr, SQUARES: gl.constexpr, S: gl.constexpr):
    """Return a triangle of `left` times K', and if SQUARES the diagonal blocks of `left` times itself."""
    first, corner, second, squares_0, squares_1 = ptx.zeros(8), ptx.zeros(8), ptx.zeros(8), ptx.zeros(8), ptx.zeros(8)
    as_b = (lane & 7) + (lane & 8) * 2 + (lane >> 4) * 8  # operand B has the middle two matrices exchanged
    for step in gl.static_range(8):
        if step == 4 and not S.output:  # There ptxas would load so far ahead that it spills.
            op.scheduling_barrier()
        # If `left` is K, loading it again is quicker than moving its registers, but `narrow` needs the bandwidth.
        a = _fragments(left, lane, step, S.key_pitch)
        b = [_as_operand_b(x) for x in a] if S.narrow and UPPER else _fragments(keys, as_b, step, S.key_pitch)
        first = op.mma_16x16(a[0], b[0], first, kind(S))
        corner = op.mma_16x16(a[0 if UPPER else 1], b[1 if UPPER else 0], corner, kind(S))
        second = op.mma_16x16(a[1], b[1], second, kind(S))
        if SQUARES:
            squares_0 = op.mma_16x16(a[0], _as_operand_b(a[0]), squares_0, kind(S))
            squares_1 = op.mma_16x16(a[1], _as_operand_b(a[1]), squares_1, kind(S))
    KEPT: gl.constexpr = 4 if UPPER else 2  # where an accumulator has the triangle's block off its diagonal
    blocks = (first[:2], first[KEPT : KEPT + 2], first[6:], corner[:2], corner[6 - KEPT : 8 - KEPT], second[:2])
    blocks += (corner[KEPT : KEPT + 2], corner[6:], second[KEPT : KEPT + 2], second[6:])
    return blocks, (squares_0[:2], squares_0[6:], squares_1[:2], squares_1[6:])


@jit
def _merged(later, between, earlier, onto):
    """Return `onto` + later between' earlier' for two 8 x 8 blocks at once, each a word of fp16."""
    zero = gl.to_tensor(0)
    left = op.mma_in_fp16((later[0], zero, zero, later[1]), between, (zero, zero))
    return op.mma_in_fp16((left[0], zero, zero, left[1]), earlier, onto)


@jit
def _transposed(words):
    return [ptx.movmatrix_trans(word) for word in words]


@jit
def _diagonal_inverses(upper, lane):
    """Return the inverse of I - L for two 8 x 8 blocks, given each one's L'."""
    apart = (lane >> 2) ^ (lane & 3) * 2  # row XOR column
    one = gl.where(apart == 0, 0x3C00, gl.where(apart == 1, 0x3C000000, 0))
    transposed = [gl.where(apart < 2, word | one, 0) for word in upper]
    inverse = _transposed(transposed)
    for level in gl.static_range(1, 3):
        inverse = _merged(inverse, [gl.where(apart >> level == 1, word, 0) for word in upper], transposed, inverse)
        if level == 1:
            transposed = _transposed(inverse)
    return inverse


@jit
def _inverse(upper, lane):
    """Return the inverse of I - L, given L'. Both are triangles with a word of fp16 for each block.

    Diagonal blocks are merged in pairs, which is exact where a power series cancels.
    """
    zero = gl.to_tensor(0)
    t_00, t_22 = _diagonal_inverses((upper[_at(0, 0)], upper[_at(2, 2)]), lane)
    t_11, t_33 = _diagonal_inverses((upper[_at(1, 1)], upper[_at(3, 3)]), lane)
    earlier = _transposed((t_00, t_22))
    t_10, t_32 = _merged((t_11, t_33), (upper[_at(1, 0)], upper[_at(3, 2)]), earlier, (zero, zero))
    left = ()
    for j in gl.static_range(2):
        left += op.mma_in_fp16((t_22, t_32, zero, t_33), (upper[_at(2, j)], upper[_at(3, j)]), (zero, zero))
    t_20, t_30 = op.mma_in_fp16(left, (earlier[0], ptx.movmatrix_trans(t_10)), (zero, zero))
    t_21, t_31 = op.mma_in_fp16(left, (zero, ptx.movmatrix_trans(t_11)), (zero, zero))
    return t_00, t_10, t_11, t_20, t_21, t_22, t_30, t_31, t_32, t_33


@jit
def _store_triangle(target, blocks, lane):
    """Store a lower triangle as operand B of `wgmma_tf32`, where each 8 columns have the even ones first."""
    for i in gl.static_range(4):
        row = ()
        for j in gl.static_range(4):
            if j <= i:
                row += blocks[_at(i, j)]
            else:
                row += ptx.zeros(2)
        for half in gl.static_range(2):
            address = target + ptx.swizzle_128b(lane & 7, 4 * half + (lane >> 3)) + i * 8 * ptx.VECTOR
            ptx.stmatrix_x4(address, row[4 * half : 4 * half + 4])


@jit
def _mode(upper, strictly, S: gl.constexpr):
    """Return how the consumers must take the step, given its -beta K K' D with the diagonal and without."""
    squares = gl.to_tensor(0.0)
    for i in gl.static_range(len(strictly)):
        squares = squares + strictly[i][0] * strictly[i][0] + strictly[i][1] * strictly[i][1]
    if not S.l2norm:
        largest = gl.to_tensor(0.0)
        for i in gl.static_range(4):
            largest = gl.maximum(largest, gl.maximum(gl.abs(upper[_at(i, i)][0]), gl.abs(upper[_at(i, i)][1])))
        squares = gl.where(largest > STRONGEST_WRITE, 2.0 * _UNEVEN, squares)
    total = ptx.redux_add((gl.minimum(squares, 2.0 * _UNEVEN) * 256.0).to(gl.int32))
    chunked = gl.where(total > 256 * _ALIKE, stages.TWO_PARTS, stages.PLAIN)
    return gl.where(total > 256 * _UNEVEN, stages.SERIAL, chunked)


@jit
def _await_tokens(pair, prepared, S: gl.constexpr):
    """Wait for K and Q of both chunks, but not V. The `prepared` blocks pass through, so they are found first."""
    if S.consumers == 4:  # With 96 registers they would spill.
        prepared = [op.pinned(block) for block in prepared]
        op.scheduling_barrier()
    op.cp_async_wait_but_last()
    ptx.named_barrier_sync(stages.FIRST_PAIR_BARRIER + pair, 64)
    return prepared


@jit
def _weights(G, beta, lane):
    return _rows_times(_decays(G, lane, True), _by_row(-beta, lane), True)


@jit
def solve(smem, pair, g, beta, lane, S: gl.constexpr):
    """Fill a stage's `inverse`, and all its factors but Q's. Each lane brings one token's log2 decay and beta."""
    G = op.warp_cumsum(g)
    last = op.shfl(G, gl.to_tensor(31))
    LATE: gl.constexpr = S.consumers == 8 and not S.output  # there the weights would spill during the products
    weights = _await_tokens(pair, () if LATE else _weights(G, beta, lane), S)
    kk, _ = _products(smem.keys, smem.keys, lane, True, False, S)
    upper, norm = _times(kk, _weights(G, beta, lane) if LATE else weights), gl.to_tensor(1.0)
    if S.l2norm:
        norm = _inverse_norms((kk[_at(0, 0)], kk[_at(1, 1)], kk[_at(2, 2)], kk[_at(3, 3)]), lane)
        upper = _times(upper, _outer(_by_row(norm, lane), _by_column(norm, lane)))
    row, column = lane >> 2, (lane & 3) * 2
    strictly = _masked(upper, (row < column, row < column + 1))
    inverse = _inverse([op.pack(block, "f16") for block in strictly], lane)
    mode = _mode(upper, strictly, S)

    own, serial = smem.factors + stages.factor_offset(lane), (mode == stages.SERIAL) & (not S.l2norm)
    ptx.st_shared_b32(own + stages.K_FACTORS, -norm * gl.exp2(G))
    ptx.st_shared_b32(own + stages.BETAS, norm * beta)
    ptx.st_shared_b32(own + stages.DECAYS, gl.exp2(gl.where(serial, g, last - G)))
    ptx.st_shared_v2(smem.factors + stages.HEADER, (gl.exp2(last), mode), lane == 0)
    if S.narrow:
        narrow.store_inverse(smem.inverse, inverse, lane)
    else:
        _store_triangle(smem.inverse, [op.unpack_all((word,), "f16") for word in inverse], lane)


@jit
def score(smem, pair, g, scale, lane, S: gl.constexpr):
    """Fill a stage's `scores`, and the factors of S Q'. A kernel with no output needs neither."""
    if S.output:
        G = op.warp_cumsum(g)
        weights = _decays(G, lane, False)
        if not S.l2norm:
            weights = _rows_times(weights, (scale, scale, scale, scale), False)
        weights = _await_tokens(pair, weights, S)
        qk, qq = _products(smem.keys + TOKENS_TILE, smem.keys, lane, False, S.l2norm, S)
        if S.l2norm:
            scale *= _inverse_norms(qq, lane)
            weights = _rows_times(weights, _by_row(scale, lane), False)
        row, column = lane >> 2, (lane & 3) * 2
        scores = _masked(_times(qk, weights), (row >= column, row >= column + 1))
        _store_triangle(smem.scores, [op.to_tf32(block) for block in scores], lane)
        ptx.st_shared_b32(smem.factors + stages.factor_offset(lane) + stages.Q_FACTORS, scale * gl.exp2(G))
    else:
        _await_tokens(pair, (), S)
