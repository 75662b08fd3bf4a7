# mypy: allow-untyped-defs
# mypy: disable-error-code="assignment,misc"
# ruff: noqa: RUF005  (Triton cannot unpack into a tuple)
"""The consumer warps, which take 16 rows of a state each through the steps.

The state stays in registers as an accumulator, and each result is the next product's operand A without moving. So all
is transposed: rows are V's channels, and columns are tokens or K's channels. A step's serial path is

    1. round the state, and multiply it by K and by Q
    2. multiply the residual by the `inverse`, which gives the updates
    3. add the updates times the `scores` to the output, and times K to the decayed state

The products with Q and K take operands of the inputs' type, and the two small ones TF32. In fp16 each row of an operand
is first scaled by a power of two, so the state keeps fp32's range. `narrow.py` has the step for 16 rows in all.
"""

from floorline.kernels.gdn_prefill.hopper import instructions as op
from floorline.kernels.gdn_prefill.hopper import narrow, stages
from floorline.kernels.gdn_prefill.hopper.stages import SIZE, STAGES, STEP, TILE, TOKENS_TILE, kind
from floorline.kernels.parts import ptx
from floorline.kernels.parts.wgmma import scale_rows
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
def _quartet(state, warp, NARROW: gl.constexpr):
    """Return where the thread's first four neighbouring elements are, as `_exchanged` leaves them, and if it is odd."""
    if NARROW:
        state, warp = state + warp * 32, 0
    row, column = _corner(warp)
    return state + row * SIZE + (column & 4) + (column & 2) * 4, (column & 2) != 0


@jit
def load_state(state, warp, wanted, S: gl.constexpr):
    """Return the thread's registers of the CTA's rows, which start at `state`, or zeros if they are not `wanted`."""
    acc = ptx.zeros(S.columns // 2)
    if wanted:
        source, odd = _quartet(state, warp, S.narrow)
        loaded, ordered = (), ()
        for i in gl.static_range(S.columns // 8):
            loaded += (op.ld_global_floats(source + (i % 2 * 8 * SIZE + i // 2 * 16)),)
        for i in gl.static_range(0, S.columns // 8, 2):
            upper, lower = _exchanged(loaded[i], odd), _exchanged(loaded[i + 1], odd)
            ordered += upper[:2] + lower[:2] + upper[2:] + lower[2:]
        acc = ordered
    return acc


@jit
def store_state(state, acc, warp, wanted, S: gl.constexpr):
    if wanted:
        target, odd = _quartet(state, warp, S.narrow)
        for i in gl.static_range(0, len(acc), 8):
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
def _row_max(values, least):
    """Return the largest magnitude in each of the thread's two rows, or `least` where that is more."""
    found = ()
    for row in gl.static_range(2):
        even, odd = least[row], least[row]
        for i in gl.static_range(2 * row, len(values), 4):
            even, odd = gl.maximum(even, gl.abs(values[i])), gl.maximum(odd, gl.abs(values[i + 1]))
        largest = gl.maximum(even, odd)
        for bit in gl.static_range(2):
            largest = gl.maximum(largest, ptx.shfl_xor(largest, 1 << bit))
        found += (largest,)
    return found


@jit
def _fp16_scales(largest):
    """Return the powers of two that bring each row's largest magnitude to between 2^14 and 2^15, and their inverses."""
    bits = [(x.to(gl.int32, bitcast=True) & 0x7F800000) - (14 << 23) for x in largest]
    up = [((254 << 23) - x).to(gl.float32, bitcast=True) for x in bits]
    return up, [x.to(gl.float32, bitcast=True) for x in bits]


@jit
def _small_operand(values, S: gl.constexpr):
    """Return operand A of `wgmma_tf32`. The instruction truncates, which only beside fp16 is worth avoiding."""
    if S.fp16:
        values = op.to_tf32(values)
    return values


@jit
def _fp16_update(acc, unit, largest, decay, updates):
    """Return the decayed state and the updates' words in one new `unit`, and that. It keeps the state under 2^80."""
    least = [gl.maximum(x * 2.0**-64, 2.0**-80) for x in op.by_column(largest, unit)]
    up, down = _fp16_scales(_row_max(updates, least))
    acc = scale_rows(acc, [gl.minimum(x, 2.0**126) for x in op.by_column([decay * x for x in unit], up)])
    return acc, op.pack_all(scale_rows(updates, up), "f16"), down


@jit
def _step(acc, unit, smem, own, lane_offset, header, following, S: gl.constexpr):
    """Take the state through a step, and leave the output in V's place, at `own`.

    In fp16 each row of the state is `acc` times its `unit`. Return both, and the header of the `following` step.
    """
    factors, decay = ptx.fresh(smem.factors + lane_offset), header.decay
    if S.fp16:
        tiny = gl.to_tensor(2.0**-100)
        largest = _row_max(acc, (tiny, tiny))
        up, down = _fp16_scales(largest)
        state, down = op.pack_all(scale_rows(acc, up), "f16"), op.by_column(down, unit)
    else:
        state = op.pack_all(acc, "bf16")
    COLUMNS: gl.constexpr = 2 * STEP if S.output else STEP
    if S.fp16:
        products = op.wgmma((), state, smem.keys, COLUMNS, S.key_pitch, kind(S))
    else:  # The first half's product runs while the second half is rounded.
        products = op.wgmma((), state[:16], smem.keys, COLUMNS, S.key_pitch, kind(S))
        products = op.wgmma(products, state[16:], smem.keys + S.key_pitch, COLUMNS, S.key_pitch, kind(S))
    op.wgmma_commit()
    v = ptx.ldmatrix_x4(own, 0, True) + ptx.ldmatrix_x4(own, TILE, True)
    k_factors = stages.load_factors(factors + stages.K_FACTORS)
    FIRST: gl.constexpr = 32  # registers of the state that decay during this product, and the rest during the next
    if not S.fp16 and not ptx.vote_all(decay == 1.0):  # But for the branch, ptxas would put this after the wait.
        acc = [x * decay for x in acc[:FIRST]] + acc[FIRST:]
    products = op.wgmma_wait(products, 0)
    sk = scale_rows(products[:16], down) if S.fp16 else products[:16]
    residual = op.plus(op.unpack_all(v, kind(S)), op.by_column(sk, k_factors))
    updates = op.wgmma_tf32((), _small_operand(residual, S), smem.inverse)
    op.wgmma_commit()
    if S.output:
        out, q_factors = products[16:], stages.load_factors(factors + stages.Q_FACTORS)
    betas, decays = stages.load_factors(factors + stages.BETAS), stages.load_factors(factors + stages.DECAYS)
    if not S.fp16:
        op.scheduling_barrier()  # or ptxas would hold up the product's issue with this work
        acc = acc[:FIRST] + op.pinned([x * decay for x in acc[FIRST:]])
        if S.output:
            out = op.pinned(op.by_column(out, q_factors))
        op.scheduling_barrier()
    elif S.output:
        out = scale_rows(op.by_column(out, q_factors), down)
    updates = op.by_column(op.wgmma_wait(updates, 0), betas)
    if S.output:
        out = op.wgmma_tf32(out, _small_operand(updates, S), smem.scores)
        op.wgmma_commit()

    updates = op.by_column(updates, decays)
    if S.fp16:
        acc, words, unit = _fp16_update(acc, unit, largest, decay, updates)
    else:
        words = op.pack_all(updates, "bf16")
        if ptx.vote_all(header.mode == stages.TWO_PARTS):
            low = op.pack_all(op.minus(updates, op.unpack_all(words, "bf16")), "bf16")
            acc = op.wgmma_add(acc, low, smem.keys, S.key_pitch, "bf16")
            op.wgmma_commit()
            acc = op.wgmma_wait(acc, 0)
    acc = op.wgmma_add(acc, words, smem.keys, S.key_pitch, kind(S))
    op.wgmma_commit()
    if S.output:
        out = op.pack_all(op.wgmma_wait(out, 1), kind(S))
        ptx.stmatrix_x4_trans(own, out[:4])
        ptx.stmatrix_x4_trans(own + TILE, out[4:])
    header = stages.await_step(*following, S)
    return op.wgmma_wait(acc, 0), unit, header


@jit
def _load_vector(tiles, token, lane, S: gl.constexpr):
    """Return a token's K or Q at the thread's columns of the state."""
    words = ()
    for i in gl.static_range(SIZE // 8):
        words += (ptx.ld_shared_b32(tiles + i // 8 * S.key_pitch + ptx.swizzle_128b(token, i) + (lane & 3) * 4),)
    return op.unpack_all(words, kind(S))


@jit
def _row_dots(acc, vector):
    """Return each of the thread's two rows of the state times a vector from `_load_vector`."""
    products, dots = op.by_column(acc, vector), ()
    for row in gl.static_range(2):
        total = gl.to_tensor(0.0)
        for i in gl.static_range(2 * row, len(acc), 4):
            total = total + products[i] + products[i + 1]
        for bit in gl.static_range(2):
            total += ptx.shfl_xor(total, 1 << bit)
        dots += (total,)
    return dots


@jit
def _serial_step(acc, smem, warp, scale, S: gl.constexpr):
    """Do `_step` token by token, in fp32."""
    lane = ptx.thread_index() & 31
    for token in range(STEP):
        factors = smem.factors + stages.factor_offset(token)
        decay, beta = op.ld_shared_float(factors + stages.DECAYS), op.ld_shared_float(factors + stages.BETAS)
        upper = smem.v + (warp >> 2) * TOKENS_TILE + ptx.swizzle_128b(token, 2 * warp) + (lane >> 2) * 2
        v = op.unpack_all((ptx.ld_shared_u16(upper) | ptx.ld_shared_u16(upper ^ 16) << 16,), kind(S))
        acc, k = [x * decay for x in acc], _load_vector(smem.keys, token, lane, S)
        sk = _row_dots(acc, k)
        update, updated = (beta * (v[0] - sk[0]), beta * (v[1] - sk[1])), ()
        for i in gl.static_range(len(acc)):
            updated += (acc[i] + update[i // 2 % 2] * k[i // 4 * 2 + i % 2],)
        acc = updated
        if S.output:
            sq = _row_dots(acc, _load_vector(smem.keys + TOKENS_TILE, token, lane, S))
            word = op.pack((scale * sq[0], scale * sq[1]), kind(S))
            ptx.sync_warp()
            if (lane & 3) < 2:
                ptx.st_shared_u16(upper ^ (lane & 1) * 16, word >> (lane & 1) * 16)
    return acc


@jit
def _narrow_serial_step(acc, smem, warp, scale, S: gl.constexpr):
    """Have the first warp do `_serial_step` on the columns of all four."""
    narrow.put_columns(acc, warp, S)
    narrow.meet()
    if warp == 0:
        narrow.put_columns(_serial_step(narrow.get_columns(warp, 4, S), smem, warp, scale, S), warp, S)
    narrow.meet()
    return narrow.get_columns(warp, 1, S)


@jit
def _ones():
    return gl.to_tensor(1.0), gl.to_tensor(1.0)


@jit
def _following(stage, parity):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), parity ^ wraps.to(gl.int32)


@jit
def _release(stage, rows, S: gl.constexpr):
    """Arrive at the stage's `empty` barrier, also for a warpgroup with no rows."""
    op.mbarrier_arrive_as(stages.empty_barrier(stage, S), gl.where(rows == SIZE, 1, S.consumers // 4))


@jit
def consumer(acc, begin, end, warp, rows, scale, S: gl.constexpr):
    """Return the state after the steps from number `begin` up to `end`."""
    lane = ptx.thread_index() & 31
    own = (warp >> 2) * TOKENS_TILE + ptx.swizzle_128b((lane & 7) + (lane >> 4) * 8, warp * 2 + (lane >> 3 & 1))
    stage, parity = stages.stage_of(begin), stages.parity(begin)
    zero = op.hidden_zero(lane)
    header = stages.await_step(stage, parity, begin < end, zero, S)
    unit = _ones()
    if not S.l2norm:  # The steps that go token by token lie outside the inner loop, to spare it a branch.
        step = ptx.fresh(begin)
        while step < end:
            while ptx.vote_all((step < end) & (header.mode != stages.SERIAL)):
                smem, following = stages.buffers(stage, S), _following(stage, parity) + (step + 1 < end, zero)
                if S.narrow:
                    acc, header = narrow.step(acc, smem, warp, lane, header, following, S)
                else:
                    acc, unit, header = _step(acc, unit, smem, smem.v + own, (lane & 3) * 32, header, following, S)
                _release(stage, rows, S)
                stage, parity, step = following[0], following[1], step + 1
            if step < end:
                if S.fp16:
                    acc = scale_rows(acc, unit)
                if S.narrow:
                    acc = _narrow_serial_step(acc, stages.buffers(stage, S), warp, scale, S)
                else:
                    acc = _serial_step(acc, stages.buffers(stage, S), warp, scale, S)
                _release(stage, rows, S)
                stage, parity = _following(stage, parity)
                step, unit = step + 1, _ones()
                header = stages.await_step(stage, parity, step < end, zero, S)
    else:
        for step in range(begin, end):
            smem, following = stages.buffers(stage, S), _following(stage, parity) + (step + 1 < end, zero)
            if S.narrow:
                acc, header = narrow.step(acc, smem, warp, lane, header, following, S)
            else:
                acc, unit, header = _step(acc, unit, smem, smem.v + own, (lane & 3) * 32, header, following, S)
            _release(stage, rows, S)
            stage, parity = following[0], following[1]
    return scale_rows(acc, unit) if S.fp16 else acc
