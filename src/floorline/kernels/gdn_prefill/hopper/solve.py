# mypy: allow-untyped-defs
# mypy: disable-error-code="assignment,misc,var-annotated"
# ruff: noqa: RUF005  (Triton cannot unpack into a tuple)
"""The part of a chunk that does not depend on the state S. One warp does it, in its own registers.

With G the cumulative sum of log decays, D[i, j] = exp(G[i] - G[j]) and T = inverse(I + strictly_lower(beta K K' D)):

    w_state  = beta[i] T'[i, j] exp(G[-1] - G[j])
    w_output = scale ((Q K' D) T)[i, j] beta[j]

With the residual R = V - exp(G) K S', a chunk adds R' (w_state K) to S and w_output R to its output, so the output does
not wait for the update. `qk_l2norm` scales these products' rows and columns, and leaves Q and K as they are.

When keys are alike, every sum over T's entries cancels, and an operand of it in bf16 costs 1% to 4%. So those sums are
formed first, from wider operands: `w_output` in TF32, and `w_state K` from a high and a low part. Only results are
rounded, and always to bf16, since in fp16 the state could overflow.

A step's second chunk meets the state from before the first. What the first adds to its S K' and S Q' is the first's
residual times a `link`.

A 16 x 16 matrix is four blocks, named by row and column as in `t_01`. Of each a lane holds a pair: row lane / 4, and
columns 2 (lane % 4) and the next.
"""

from typing import Any, NamedTuple

from floorline.kernels.gdn_prefill.hopper import instructions as op
from floorline.kernels.gdn_prefill.hopper.stages import DECAY, K_FACTORS, LINK_FACTORS, Q_FACTORS, TILE, kind
from floorline.kernels.parts import ptx
from floorline.kernels.parts.gdn_gates import inverse_norm
from floorline.kernels.runtime.gluon import gl, jit


class Blocks(NamedTuple):
    b00: Any
    b10: Any
    b01: Any
    b11: Any


@jit
def _blocks(acc):
    return Blocks(acc[:2], acc[2:4], acc[4:6], acc[6:])


class Spread(NamedTuple):
    """A value for each token, as a lane needs it: at its row and at its pair of columns, of block 0 and of block 1."""

    row_0: Any
    row_1: Any
    columns_0: Any
    columns_1: Any


@jit
def _spread(x, first, lane):
    """Spread a value that lane `first` + i holds for token i."""
    row, column = first + (lane >> 2), first + (lane & 3) * 2
    columns_0 = (op.shfl(x, column), op.shfl(x, column + 1))
    columns_1 = (op.shfl(x, column + 8), op.shfl(x, column + 9))
    return Spread(op.shfl(x, row), op.shfl(x, row + 8), columns_0, columns_1)


@jit
def _inverse_norms(block_00, block_11, lane):
    """Spread the norm's factors, from the diagonal of the vectors' products with one another."""
    odd = (lane & 4) != 0
    first = inverse_norm(gl.where(odd, block_00[1], block_00[0]))
    second = inverse_norm(gl.where(odd, block_11[1], block_11[0]))
    row, column = (lane & 28) + (lane >> 3), 9 * (lane & 3)  # the lanes that hold those entries of the diagonal
    columns_0 = (op.shfl(first, column), op.shfl(first, column + 4))
    columns_1 = (op.shfl(second, column), op.shfl(second, column + 4))
    return Spread(op.shfl(first, row), op.shfl(second, row), columns_0, columns_1)


@jit
def _times(x, y):
    return x[0] * y[0], x[1] * y[1]


@jit
def _scaled(x, factor):
    return x[0] * factor, x[1] * factor


@jit
def _kept(x, mask):
    return gl.where(mask[0], x[0], 0.0), gl.where(mask[1], x[1], 0.0)


@jit
def _decay(g, columns):
    """Return the decay between one token and each of a pair, whichever comes first."""
    return gl.exp2(-gl.abs(g - columns[0])), gl.exp2(-gl.abs(g - columns[1]))


class Gates(NamedTuple):
    """What a solve needs of the gates. It is worked out while the tokens are on their way."""

    beta: Any  # a `Spread`
    between: Any  # D's `Blocks`, mirrored above the diagonal
    to_end: Any  # exp(G[-1] - G) at the columns of blocks 0 and 1
    from_start: Any  # exp(G) there
    before: Any  # the decay from the step's start to the chunk's
    onwards: Any  # and from there to the step's end


@jit
def spread_gates(g, beta, chunk, lane):
    """Return a chunk's `Gates`, from the log2 decay and the beta that each lane holds for a token of the step."""
    cumulative = op.half_warp_cumsum(g)
    G = _spread(cumulative, 16 * chunk, lane)
    first, second = op.shfl(cumulative, gl.to_tensor(15)), op.shfl(cumulative, gl.to_tensor(31))
    last = gl.where(chunk == 0, first, second)
    between = Blocks(
        _decay(G.row_0, G.columns_0), _decay(G.row_1, G.columns_0),
        _decay(G.row_0, G.columns_1), _decay(G.row_1, G.columns_1),
    )  # fmt: skip
    to_end = (_decay(last, G.columns_0), _decay(last, G.columns_1))
    from_start = (_decay(0.0, G.columns_0), _decay(0.0, G.columns_1))
    before, onwards = gl.exp2(gl.where(chunk == 0, 0.0, first)), gl.exp2(gl.where(chunk == 0, first + second, second))
    return Gates(_spread(beta, 16 * chunk, lane), between, to_end, from_start, before, onwards)


@jit
def _fragment(tiles, lane, STEP: gl.constexpr, PITCH: gl.constexpr):
    """Return the lane's `ldmatrix` address for 16 channels of 16 tokens. The second 64 channels are PITCH bytes on."""
    return tiles + ptx.swizzle_128b(lane & 15, STEP % 4 * 2 + (lane >> 4)) + STEP // 4 * PITCH


@jit
def _as_b(lane):
    """Return the lane whose `_fragment` loads the tokens as operand B, which has the middle two matrices exchanged."""
    return (lane & 7) + (lane & 8) * 2 + (lane >> 4) * 8


@jit
def _as_bf16(words):
    return op.pack_all(op.unpack_all(words, "f16"), "bf16")


@jit
def _products(smem, lane, S: gl.constexpr):
    """Return K K', Q K' and Q Q', of which those that the kernel does not need stay zero."""
    kk, qk, qq = op.zeros(8), op.zeros(8), op.zeros(8)
    for step in gl.static_range(8):
        address = _fragment(smem.keys, lane, step, S.key_pitch)
        # Loading K again is quicker than moving its registers.
        k = ptx.ldmatrix_x4(_fragment(smem.keys, _as_b(lane), step, S.key_pitch), 0, False)
        kk = op.mma_16x16(ptx.ldmatrix_x4(address, 0, False), k, kk, kind(S))
        if S.output:
            q = ptx.ldmatrix_x4(address, TILE, False)
            qk = op.mma_16x16(q, k, qk, kind(S))
            if S.l2norm:
                qq = op.mma_16x16(q, (q[0], q[2], q[1], q[3]), qq, kind(S))
            if S.fp16:
                op.stmatrix_x4(address + TILE, _as_bf16(q))
    return _blocks(kk), _blocks(qk), _blocks(qq)


@jit
def _block_products(a, b, acc):
    """Add a[i] b[i]' to acc[i] for two 8 x 8 blocks at once. `a` and `b` have a word of fp16 for each."""
    zero = gl.to_tensor(0)
    return op.mma((a[0], zero, zero, a[1]), b, acc, "f16")


@jit
def _inverse(lower, upper, upper_01, lane):
    """Return blocks 00, 01 and 11 of T', where T inverts I - L. `upper` is L' in both diagonal blocks, as `lower` is L.

    Diagonal blocks are merged in pairs, which is exact where a power series cancels.
    """
    apart = (lane >> 2) ^ (lane & 3) * 2  # row XOR column
    inverse, transposed = (), ()
    for i in gl.static_range(4):
        inverse += (gl.where(apart == i % 2, 1.0, gl.where(apart < 2, lower[i], 0.0)),)
        transposed += (gl.where(apart == i % 2, 1.0, gl.where(apart < 2, upper[i], 0.0)),)
    upper = op.pack_all(upper, "f16")
    for level in gl.static_range(1, 3):
        between = (gl.where(apart >> level == 1, upper[0], 0), gl.where(apart >> level == 1, upper[1], 0))
        corner = op.pack_all(_block_products(op.pack_all(inverse, "f16"), between, op.zeros(4)), "f16")
        before = op.pack_all(transposed, "f16")
        inverse, transposed = _block_products(corner, before, inverse), _block_products(before, corner, transposed)
    zero = gl.to_tensor(0)
    corner = op.mma((op.pack(inverse[2:], "f16"), zero), (op.pack(upper_01, "f16"),), op.zeros(4), "f16")
    corner = op.mma((op.pack(transposed[:2], "f16"), zero), (op.pack(corner[:2], "f16"),), op.zeros(4), "f16")
    return transposed[:2], corner[:2], transposed[2:]


@jit
def _to_tf32(values):
    """Round to the 11 bits that the MMA keeps."""
    return [(x.to(gl.int32, bitcast=True) + 0x1000).to(gl.float32, bitcast=True) for x in values]


@jit
def _times_inverse(p_00, p_10, p_11, t_00, t_01, t_11, above):
    """Return blocks 00, 10 and 11 of P T, given T'. Its ones are added in fp32: under strong decay they are all."""
    left, zero = _to_tf32((p_00[0], p_10[0], p_00[1], p_10[1])), gl.to_tensor(0.0)
    right = _to_tf32(p_11)
    right = (zero, right[0], zero, right[1])
    first = op.mma(right, _to_tf32(t_01), op.mma(left, _to_tf32(_kept(t_00, above)), p_00 + p_10, "tf32"), "tf32")
    return first[:2], first[2:], op.mma(right, _to_tf32(_kept(t_11, above)), (zero, zero) + p_11, "tf32")[2:]


@jit
def _mix_keys(w_state, smem, lane, S: gl.constexpr):
    """Store `w_state K`, given blocks 00, 01 and 11 one after the other."""
    high, low = op.high_and_low(w_state, kind(S))
    zero = op.hidden_zero(lane)  # Given a constant, ptxas builds the operand anew for every MMA.
    high, low = (high[0], zero, high[1], high[2]), (low[0], zero, low[1], low[2])
    keys = ()
    for step in gl.static_range(8):
        # Two steps ahead, since ptxas moves no load above a store.
        for ahead in gl.static_range(0 if step == 0 else step + 2, min(step + 3, 8)):
            keys += (ptx.ldmatrix_x4(_fragment(smem.keys, lane, ahead, S.key_pitch), 0, True),)
        k = keys[step]
        mixed = op.mma_16x16(high, k, op.mma_16x16(low, k, op.zeros(8), kind(S)), kind(S))
        op.stmatrix_x4(_fragment(smem.mixed, lane, step, TILE), op.pack_all(mixed, "bf16"))
        if S.fp16:
            ptx.stmatrix_x4_trans(_fragment(smem.keys, lane, step, S.key_pitch), _as_bf16(k))


@jit
def _store_factors(target, gate, norm, scale, lane):
    """Store what multiplies each token's S K' or S Q', with the decay from the step's start and from the chunk's."""
    factors = _times(gate.from_start[0], norm.columns_0) + _times(gate.from_start[1], norm.columns_1)
    factors = [scale * x for x in factors]
    op.st_shared_v4(target + (lane & 3) * 16, [gate.before * x for x in factors], lane < 4)
    op.st_shared_v4(target + (lane & 3) * 16 + LINK_FACTORS, factors, lane < 4)


@jit
def solve(smem, chunk, gate, scale, lane, S: gl.constexpr):
    """Fill a chunk's `mixed`, `w_output` and `factors` from its `keys`, and leave those in bf16."""
    kk, qk, qq = _products(smem, lane, S)
    one = gl.to_tensor(1.0)
    k_norm = Spread(one, one, (one, one), (one, one))
    q_norm = k_norm
    if S.l2norm:
        k_norm = _inverse_norms(kk.b00, kk.b11, lane)
        if S.output:
            q_norm = _inverse_norms(qq.b00, qq.b11, lane)
    _store_factors(smem.factors + K_FACTORS, gate, k_norm, -1.0, lane)
    if S.output:
        _store_factors(smem.factors + Q_FACTORS, gate, q_norm, scale, lane)
    ptx.st_shared_b32(smem.factors + DECAY + (lane & 3) * 16, gate.onwards, lane < 4)

    row, column, beta = lane >> 2, (lane & 3) * 2, gate.beta
    above = (row < column, row < column + 1)
    d_00, d_01 = _times(gate.between.b00, k_norm.columns_0), _times(gate.between.b01, k_norm.columns_1)
    d_10, d_11 = _times(gate.between.b10, k_norm.columns_0), _times(gate.between.b11, k_norm.columns_1)

    kk_00, kk_11 = _times(kk.b00, _scaled(d_00, -k_norm.row_0)), _times(kk.b11, _scaled(d_11, -k_norm.row_1))
    below = (row > column, row > column + 1)
    lower = _kept(_scaled(kk_00, beta.row_0), below) + _kept(_scaled(kk_11, beta.row_1), below)
    upper = _kept(_times(kk_00, beta.columns_0), above) + _kept(_times(kk_11, beta.columns_1), above)
    upper_01 = _times(kk.b01, _times(_scaled(d_01, -k_norm.row_0), beta.columns_1))
    t_00, t_01, t_11 = _inverse(lower, upper, upper_01, lane)

    if S.output:
        causal = (row >= column, row >= column + 1)
        p_00, p_11 = _kept(_times(qk.b00, d_00), causal), _kept(_times(qk.b11, d_11), causal)
        w_00, w_10, w_11 = _times_inverse(p_00, _times(qk.b10, d_10), p_11, t_00, t_01, t_11, above)
        w_00 = _times(w_00, _scaled(beta.columns_0, scale * q_norm.row_0))
        w_10 = _times(w_10, _scaled(beta.columns_0, scale * q_norm.row_1))
        w_11 = _times(w_11, _scaled(beta.columns_1, scale * q_norm.row_1))
        weights, zero = smem.w_output + ptx.swizzle_128b(lane & 15, 2 * chunk + (lane >> 4)), gl.to_tensor(0)
        op.stmatrix_x4(weights, op.pack_all(w_00 + w_10 + op.zeros(2) + w_11, "bf16"))
        op.st_shared_v4(weights ^ 32, (zero, zero, zero, zero), chunk == 0)  # nothing passes from second to first

    to_end_0, to_end_1 = _times(gate.to_end[0], k_norm.columns_0), _times(gate.to_end[1], k_norm.columns_1)
    w_state = _times(t_00, _scaled(to_end_0, beta.row_0)) + _times(t_01, _scaled(to_end_1, beta.row_0))
    _mix_keys(w_state + _times(t_11, _scaled(to_end_1, beta.row_1)), smem, lane, S)


@jit
def link(first, second, for_q, wanted, lane, S: gl.constexpr):
    """Store the weights with which the first chunk's residual adds to the second's, or if `for_q` is 1 to its output.

    They are the second chunk's K or Q times the first one's `mixed`. If the second is empty, they are not `wanted`.
    """
    rows, mixed = op.hidden(second.keys + for_q * TILE), op.hidden(first.mixed)
    product = op.zeros(8)
    if wanted:
        other = op.zeros(8)  # two chains are quicker than one
        for step in gl.static_range(8):
            a = ptx.ldmatrix_x4(_fragment(rows, lane, step, S.key_pitch), 0, False)
            b = ptx.ldmatrix_x4(_fragment(mixed, _as_b(lane), step, TILE), 0, False)
            product, other = other, op.mma_16x16(a, b, product, "bf16")
        factors = second.factors + LINK_FACTORS + for_q * Q_FACTORS + (lane >> 3) * 16 + (lane & 4)  # the lane's row
        row_0, row_1 = op.ld_shared_float(factors), op.ld_shared_float(factors + 8)
        sums = _blocks(op.plus(product, other))
        product = _scaled(sums.b00, row_0) + _scaled(sums.b10, row_1)
        product += _scaled(sums.b01, row_0) + _scaled(sums.b11, row_1)
    words = op.pack_all(product, "bf16")
    if for_q == 0:
        op.st_shared_v4(first.link + 16 * lane, (words[0], words[2], words[1], words[3]), True)
    else:
        op.stmatrix_x4(_fragment(second.w_output, lane, 0, 0), words)
