# mypy: allow-untyped-defs
# mypy: disable-error-code="assignment,misc,var-annotated"
"""The consumers' step where a CTA holds only 16 rows of a state, and the inputs are bf16.

`wgmma` would leave all the work on those rows to one warp. Here each of the four has 32 of the state's columns and 8 of
the step's tokens, and uses `mma.sync`. Values are rounded where `consumer.py` rounds them. The warps meet twice:

    1. they share the rounded state, and each multiplies all of it by its tokens' K
    2. they share the residuals, and each finds all the updates, for its columns of the state and its tokens' output

A warp's reads of either buffer come before the other meeting, so neither needs a second copy.
"""

from floorline.kernels.gdn_prefill.hopper import instructions as op
from floorline.kernels.gdn_prefill.hopper import stages
from floorline.kernels.gdn_prefill.hopper.stages import TOKENS_TILE
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit

# The exchange has slots of four words a lane: two for each warp's rounded state, one for its residuals, and four for
# its state in fp32.
_SLOT = gl.constexpr(512)
_ROUNDED, _RESIDUALS, _EXACT = (gl.constexpr(first) for first in (0, 8, 12))


@jit
def meet():
    ptx.named_barrier_sync(stages.CONSUMER_BARRIER, 128)


@jit
def _slot(number, lane, S: gl.constexpr):
    return stages.exchange(S) + number * _SLOT + lane * 16


@jit
def _channels(token, eighth, S: gl.constexpr):
    """Return the offset of a token's 8 channels from 8 `eighth` on, in K or Q."""
    return (eighth >> 3) * S.key_pitch + ptx.swizzle_128b(token, eighth)


@jit
def _own_tokens(tiles, warp, lane, S: gl.constexpr):
    """Load the warp's tokens of K or Q as operand B, with the channels in the order of `_whole_state`."""
    words = ()
    for i in gl.static_range(4):
        words += ptx.ldmatrix_x4(tiles + _channels(8 * warp + (lane & 7), 4 * (warp ^ i) + (lane >> 3), S), 0, False)
    return words


@jit
def _own_channels(keys, warp, lane, S: gl.constexpr):
    """Load the warp's channels of K as operand B: four words for each 8."""
    words = ()
    for i in gl.static_range(4):
        words += ptx.ldmatrix_x4(keys + _channels(lane, 4 * warp + i, S), 0, True)
    return words


@jit
def _whole_state(acc, warp, lane, S: gl.constexpr):
    """Return all the rounded state as operand A. Its quarter i is that of warp `warp ^ i`."""
    words = op.pack_all(acc, "bf16")
    for half in gl.static_range(2):
        op.st_shared_v4(_slot(_ROUNDED + 2 * warp + half, lane, S), words[4 * half : 4 * half + 4], True)
    meet()
    for i in gl.static_range(2, 8):
        words += ptx.ld_shared_v4(_slot(_ROUNDED + 2 * (warp ^ i // 2), lane, S) + i % 2 * _SLOT)
    return words


@jit
def _times_tokens(state, tokens):
    even, odd = ptx.zeros(4), ptx.zeros(4)  # two chains are quicker than one
    for i in gl.static_range(0, 16, 4):
        even = ptx.mma_m16n8k16(state[2 * i : 2 * i + 4], tokens[i : i + 2], even)
        odd = ptx.mma_m16n8k16(state[2 * i + 4 : 2 * i + 8], tokens[i + 2 : i + 4], odd)
    return op.plus(even, odd)


@jit
def store_inverse(target, words, lane):
    """Store the inverse's ten blocks as they are, in fp16. Every consumer loads them all."""
    op.st_shared_v4(target + lane * 16, words[:4], True)
    op.st_shared_v4(target + lane * 16 + _SLOT, words[4:8], True)
    ptx.st_shared_v2(target + lane * 8 + 2 * _SLOT, words[8:], True)


@jit
def _inverse_rows(source, lane):
    """Load the inverse's four groups of 8 rows as operand B in TF32."""
    words = ptx.ld_shared_v4(source + lane * 16) + ptx.ld_shared_v4(source + lane * 16 + _SLOT)
    floats = op.unpack_all(words + ptx.ld_shared_v2(source + lane * 8 + 2 * _SLOT), "f16")
    return floats[:2], floats[2:6], floats[6:12], floats[12:]


@jit
def _own_scores(scores, warp, lane):
    """Load the scores of the warp's tokens as operand B."""
    words = ()
    for i in gl.static_range(0, 8, 4):
        words += ptx.ldmatrix_x4(scores + ptx.swizzle_128b(lane & 7, i + (lane >> 3)) + warp * 8 * ptx.VECTOR, 0, False)
    return words


@jit
def _times_row(operand, row, total):
    """Add to `total` the product of an operand in TF32 with as many blocks of a row."""
    for i in gl.static_range(0, len(operand), 4):
        total = op.mma_tf32(operand[i : i + 4], row[i // 2 : i // 2 + 2], total)
    return total


@jit
def _updated(acc, words, keys):
    """Add the updates' words times `_own_channels` to the state."""
    for half in gl.static_range(2):
        sums = ()
        for i in gl.static_range(0, 16, 4):
            sums += ptx.mma_m16n8k16(
                words[4 * half : 4 * half + 4], keys[i + 2 * half : i + 2 * half + 2], acc[i : i + 4]
            )
        acc = sums
    return acc


@jit
def step(acc, smem, warp, lane, header, following, S: gl.constexpr):
    """Take the state through a step, and leave the output in V's place. Return it, and the `following` header."""
    factors = smem.factors + (lane & 3) * 32
    own = smem.v + ptx.swizzle_128b(8 * warp + (lane & 7), lane >> 3 & 1)
    keys = _own_tokens(smem.keys, warp, lane, S)
    v, k_factors = op.ldmatrix_x2_trans(own), op.ld_shared_pair(factors + stages.K_FACTORS + 8 * warp)
    state, inverse = _whole_state(acc, warp, lane, S), _inverse_rows(smem.inverse, lane)
    residual = op.plus(op.unpack_all(v, "bf16"), op.by_column(_times_tokens(state, keys), k_factors))
    op.st_shared_v4(_slot(_RESIDUALS + warp, lane, S), op.tf32_operand(residual), True)
    meet()

    residuals, updates = (), ()
    for i in gl.static_range(4):
        residuals += op.ld_shared_floats(_slot(_RESIDUALS + i, lane, S))
    next_header = stages.await_step(*following, S)  # here, where the warp waits for the residuals anyway
    betas, decays = stages.load_factors(factors + stages.BETAS), stages.load_factors(factors + stages.DECAYS)
    keys, scores = _own_channels(smem.keys, warp, lane, S), _own_scores(smem.scores, warp, lane)
    q_factors = op.ld_shared_pair(factors + stages.Q_FACTORS + 8 * warp)
    for i in gl.static_range(4):
        updates += _times_row(residuals[: 4 * i + 4], inverse[i], ptx.zeros(4))
    acc = op.pinned([x * header.decay for x in acc])
    out = _times_tokens(state, _own_tokens(smem.keys + TOKENS_TILE, warp, lane, S))  # late, to delay no meeting
    updates = op.by_column(updates, betas)
    out = _times_row(op.tf32_operand(updates), scores, op.by_column(out, q_factors))
    updates = op.by_column(updates, decays)
    words = op.pack_all(updates, "bf16")
    acc = _updated(acc, words, keys)
    op.stmatrix_x2_trans(own, op.pack_all(out, "bf16"))
    if ptx.vote_all(header.mode == stages.TWO_PARTS):
        acc = _updated(acc, op.pack_all(op.minus(updates, op.unpack_all(words, "bf16")), "bf16"), keys)
    return acc, next_header


@jit
def put_columns(acc, warp, S: gl.constexpr):
    """Store the fp32 state of the warps from `warp` on in the exchange."""
    for i in gl.static_range(len(acc) // 4):
        op.st_shared_v4(_slot(_EXACT + 4 * warp + i, ptx.thread_index() & 31, S), acc[4 * i : 4 * i + 4], True)


@jit
def get_columns(warp, WARPS: gl.constexpr, S: gl.constexpr):
    """Load what `put_columns` stored for WARPS warps from `warp` on."""
    acc = ()
    for i in gl.static_range(4 * WARPS):
        acc += op.ld_shared_floats(_slot(_EXACT + 4 * warp + i, ptx.thread_index() & 31, S))
    return acc
