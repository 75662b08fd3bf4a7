# mypy: allow-untyped-defs
# mypy: disable-error-code="assignment,misc"
# ruff: noqa: RUF005  (Triton cannot unpack into a tuple)
"""The consumer warps, which take 16 rows of a state each through the steps.

The state stays in registers as an accumulator, and each result is the next product's operand A without moving. So all
is transposed: rows are V's channels, and columns are tokens or K's channels. A step's serial path is

    1. round the state, and multiply it by K and Q of both chunks
    2. form the first chunk's residual, and from it, with the `link`, the second's
    3. add both residuals times `mixed` to the decayed state, and times `w_output` to the output

A `wgmma` takes no less time with under 64 columns, which is why a step has two chunks.
"""

from floorline.kernels.gdn_prefill.hopper import instructions as op
from floorline.kernels.gdn_prefill.hopper import stages
from floorline.kernels.gdn_prefill.hopper.stages import (
    DECAY,
    FACTOR_BYTES,
    K_FACTORS,
    Q_FACTORS,
    SIZE,
    STAGES,
    TILE,
    kind,
)
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit


@jit
def _corner(warp):
    """Return the row and the column of the thread's first element of the CTA's state."""
    lane = ptx.thread_index() & 31
    return warp * 16 + (lane >> 2), (lane & 3) * 2


@jit
def _exchanged(pairs, odd):
    """Have even lanes trade their second pair for their neighbours' first. Doing it again undoes it."""
    x, y = ptx.shfl_xor(gl.where(odd, pairs[0], pairs[2]), 1), ptx.shfl_xor(gl.where(odd, pairs[1], pairs[3]), 1)
    first = (gl.where(odd, x, pairs[0]), gl.where(odd, y, pairs[1]))
    return first + (gl.where(odd, pairs[2], x), gl.where(odd, pairs[3], y))


@jit
def _quartet(state, warp):
    """Return where the thread's first four neighbouring elements are, as `_exchanged` leaves them, and if it is odd."""
    row, column = _corner(warp)
    return state + row * SIZE + (column & 4) + (column & 2) * 4, (column & 2) != 0


@jit
def load_state(state, warp, wanted):
    """Return the thread's registers of the CTA's rows, which start at `state`, or zeros if they are not `wanted`."""
    acc = op.zeros(SIZE // 2)
    if wanted:
        source, odd = _quartet(state, warp)
        loaded, ordered = (), ()
        for i in gl.static_range(SIZE // 8):
            loaded += (op.ld_global_floats(source + (i % 2 * 8 * SIZE + i // 2 * 16)),)
        for i in gl.static_range(0, SIZE // 8, 2):
            upper, lower = _exchanged(loaded[i], odd), _exchanged(loaded[i + 1], odd)
            ordered += upper[:2] + lower[:2] + upper[2:] + lower[2:]
        acc = ordered
    return acc


@jit
def store_state(state, acc, warp, wanted):
    if wanted:
        target, odd = _quartet(state, warp)
        for i in gl.static_range(0, SIZE // 2, 8):
            for half in gl.static_range(0, 4, 2):
                pairs = (acc[i + half], acc[i + half + 1], acc[i + half + 4], acc[i + half + 5])
                op.st_global(target + (half * 4 * SIZE + 2 * i), _exchanged(pairs, odd), True)


@jit
def identity(first_row, warp):
    """Return the thread's registers of the identity's rows from `first_row` on."""
    row, column = _corner(warp)
    acc = ()
    for i in gl.static_range(SIZE // 2):
        acc += (gl.where(first_row + row - column == i // 4 * 8 + i % 2 - i // 2 % 2 * 8, 1.0, 0.0),)
    return acc


@jit
def _by_column(values, factors):
    """Multiply a thread's eight elements of 16 tokens by the factors of its four tokens."""
    products = ()
    for i in gl.static_range(8):
        products += (values[i] * factors[i // 4 * 2 + i % 2],)
    return products


@jit
def _residual(sk, v, factors, S: gl.constexpr):
    return op.plus(op.unpack_all(v, kind(S)), _by_column(sk, factors))


@jit
def consumer(acc, begin, end, warp, rows, S: gl.constexpr):
    """Return the state after the steps from number `begin` up to `end`."""
    SECOND: gl.constexpr = 16 if S.output else 8  # where the second chunk's products start
    lane = ptx.thread_index() & 31
    own = (warp >> 2) * TILE + ptx.swizzle_128b((lane & 7) + (lane >> 4) * 8, warp * 2 + (lane >> 3 & 1))  # in V
    stage, parity = stages.stage_of(begin), stages.parity(begin)
    if begin < end:
        ptx.mbarrier_wait(stages.full_barrier(stage, S), parity)
    for step in range(begin, end):
        first, second = stages.buffers(stage, 0, S), stages.buffers(stage, 1, S)
        factors = op.hidden(first.factors + (lane & 3) * 16)
        decay = op.ld_shared_float(factors + DECAY)
        products = op.wgmma(op.pack_all(acc, "bf16"), first.keys, S.key_pitch // 128)
        op.wgmma_commit()
        v_0 = ptx.ldmatrix_x4(first.v + own, 0, True)
        factors_0 = op.ld_shared_floats(factors + K_FACTORS)
        link = ptx.ld_shared_v4(first.link + 16 * lane)
        v_1 = ptx.ldmatrix_x4(second.v + own, 0, True)
        factors_1 = op.ld_shared_floats(factors + FACTOR_BYTES + K_FACTORS)
        decay_1 = op.ld_shared_float(factors + FACTOR_BYTES + DECAY)
        if not ptx.vote_all(decay == 1.0):  # But for the branch, ptxas would put this after the wait.
            acc = [x * decay for x in acc]
        products = op.wgmma_wait(products)
        if S.output:
            q_factors_0 = op.ld_shared_floats(factors + Q_FACTORS)
            q_factors_1 = op.ld_shared_floats(factors + FACTOR_BYTES + Q_FACTORS)

        exact, later = _residual(products[:8], v_0, factors_0, S), _residual(products[SECOND:], v_1, factors_1, S)
        residual_0, decayed = op.pack_all(exact, "bf16"), op.pack_all([x * decay_1 for x in exact], "bf16")
        later = op.mma_16x16(residual_0, link, later, "bf16")
        residual_1 = op.pack_all(later, "bf16")
        acc = op.wgmma_add(acc, decayed + residual_1, first.mixed, True)
        if S.output:
            out = _by_column(products[8:], q_factors_0) + _by_column(products[24:], q_factors_1)
            out = op.wgmma_add(out, residual_0 + residual_1, first.w_output, False)
        op.wgmma_commit()

        empty, wraps = stages.empty_barrier(stage, S), stage == STAGES - 1
        stage, parity = gl.where(wraps, 0, stage + 1), parity ^ wraps.to(gl.int32)
        if step + 1 < end:
            ptx.mbarrier_wait(stages.full_barrier(stage, S), parity)
        acc = op.wgmma_wait(acc)
        if S.output:
            out = op.pack_all(op.pinned(out), kind(S))
            ptx.stmatrix_x4_trans(first.v + own, out[:4])
            ptx.stmatrix_x4_trans(second.v + own, out[4:])
        op.mbarrier_arrive_as(empty, gl.where(rows == SIZE, 1, S.consumers // 4))  # also for a warpgroup with no rows
    return acc
