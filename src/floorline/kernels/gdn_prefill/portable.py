# mypy: allow-untyped-defs
"""The chunked form in one kernel, for any head size and layout. A program holds some rows of one head's state."""

import triton
import triton.language as tl

from floorline.kernels.gdn_prefill import addressing
from floorline.kernels.gdn_prefill.addressing import UNALIGNED, VARYING, ZEROS, arguments, gates, seq_start, slot_of
from floorline.kernels.gdn_prefill.plan import Args, Plan, Problem, program_count
from floorline.kernels.parts.gdn_gates import inverse_norm
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.launch import Launch


@triton.jit
def _to_tf32(tile):
    """Round fp32 to the 11 bits that the tensor cores keep, since they would truncate. 16-bit values need none."""
    if tile.dtype == tl.float32:
        bits = tl.minimum(tile.to(tl.int32, bitcast=True), 0x7FC00000)  # or the GPU's NaN would carry into the sign
        tile = ((bits + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tile.to(tl.float32)


@triton.jit
def _dot_tf32(a, b, acc=None):
    """Multiply in TF32, whatever TRITON_F32_DEFAULT says."""
    return tl.dot(_to_tf32(a), _to_tf32(b), acc, input_precision="tf32")


@triton.jit
def _as_operand(state, tile):
    """Return the state in the tile's type, and the factor that each column lacks. fp16 needs them scaled to fit."""
    if tile.dtype == tl.float16:
        unit = tl.maximum(tl.max(tl.abs(state), 0, keep_dims=True), 2.0**-100) * 2.0**-14
        return (state * (1.0 / unit)).to(tile.dtype), unit
    else:
        return state.to(tile.dtype), 1.0


@triton.jit
def _inverse(lower, i, j, CHUNK: tl.constexpr):
    """Invert I - lower by merging diagonal blocks in pairs. A power series would cancel badly when keys are alike."""
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, lower, 0.0))
    block = 2
    while block < CHUNK:
        off_diagonal = tl.where(((i ^ j) >= block) & ((i ^ j) < 2 * block), lower, 0.0)
        inverse = _dot_tf32(_dot_tf32(inverse, off_diagonal), inverse, inverse)
        block *= 2
    return inverse


@triton.jit
def _load_chunk(pointers, stride, column_mask, start, end, CHUNK: tl.constexpr):
    token = (start + tl.arange(0, CHUNK)).to(tl.int64)[:, None]
    return tl.load(pointers + token * stride, (token < end) & column_mask, 0.0)


@triton.jit
def _norm_factor(tile, L2NORM: tl.constexpr):
    """Return what `qk_l2norm` multiplies each row by. It is applied to the products, which saves a rounding."""
    if L2NORM:
        return inverse_norm(tl.sum(tile.to(tl.float32) * tile.to(tl.float32), 1, keep_dims=True))
    else:
        return tl.full((tile.shape[0], 1), 1.0, tl.float32)


@triton.jit
def _picked(tile, chosen):
    return tl.sum(tl.where(chosen, tile.to(tl.float32), 0.0), 0)


@triton.jit
def _token_by_token(acc, q, k, v, g, beta, i):
    """Return a chunk's unscaled output and the transposed state after it, in fp32. `i` numbers the tokens."""
    out = tl.zeros(v.shape, tl.float32)
    for t in tl.range(v.shape[0], disable_licm=True):
        acc *= tl.exp2(_picked(g, i == t))[None, :]
        key = _picked(k, i == t)[:, None]
        acc += key * (_picked(beta, i == t) * (_picked(v, i == t) - tl.sum(acc * key, 0)))[None, :]
        out = tl.where(i == t, tl.sum(acc * _picked(q, i == t)[:, None], 0)[None, :], out)
    return out, acc


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def gdn_prefill_kernel(
    q, k, v, a, b, state, indices, new_state, output,
    q_stride, k_stride, v_stride, a_stride, b_stride, state_stride, index_stride, new_state_stride, output_stride,
    A_log, dt_bias, cu_seqlens, tokens, sequences, num_slots, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, IN_PLACE: tl.constexpr,
    save_at, saved_state, saved_stride, L2NORM: tl.constexpr,
    V: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (V + ROWS - 1) // ROWS
    program = tl.program_id(0)
    sequence, head = program // (TILES * HEADS), program // TILES % HEADS
    first, end = seq_start(cu_seqlens, sequence, tokens), seq_start(cu_seqlens, sequence + 1, tokens)
    slot, valid = slot_of(sequence, indices, index_stride, num_slots)
    row, column = program % TILES * ROWS + tl.arange(0, ROWS)[None, :], tl.arange(0, WIDTH)
    row_mask, column_mask = (row < V) | (V % ROWS == 0), (column < K) | (K == WIDTH)
    offset, state_mask = (head * V + row) * K + column[:, None], row_mask & column_mask[:, None]
    acc = tl.zeros((WIDTH, ROWS), tl.float32)  # the state, transposed
    if state is not None:
        acc = tl.load(state + slot * state_stride + offset, state_mask & valid, 0.0)
    addressing.zero_unowned(output, output_stride, cu_seqlens, tokens, sequences, tl.arange(0, ZEROS), HEADS * V)
    A_log, dt_bias = tl.load(A_log + head), tl.load(dt_bias + head)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    q, k = q + head // GROUP * K + column[None, :], k + head // GROUP * K + column[None, :]
    middle = end
    if save_at is not None:
        saved_at = addressing.save_point(save_at, sequence, first, end)
        middle = tl.where(saved_at < 0, end, saved_at)

    for part in range(1 if save_at is None else 2):  # the tokens before the saved state, and those after it
        begin, stop = tl.where(part == 0, first, middle), tl.where(part == 0, middle, end)
        next_q = _load_chunk(q, q_stride, column_mask[None, :], begin, stop, CHUNK)
        next_k = _load_chunk(k, k_stride, column_mask[None, :], begin, stop, CHUNK)

        for start in tl.range(begin, stop, CHUNK, disable_licm=True):  # hoisted, the masks and addresses spill
            token = (start + tl.arange(0, CHUNK)).to(tl.int64)
            mask = token < stop
            a_tile, b_tile = (
                tl.load(a + token * a_stride + head, mask, 0),
                tl.load(b + token * b_stride + head, mask, 0),
            )
            g, beta = gates(a_tile, b_tile, A_log, dt_bias, mask)
            g_cumsum, g_last = tl.cumsum(g, 0)[:, None], tl.sum(g, 0)
            token, mask, beta = token[:, None], mask[:, None], beta[:, None]
            # A chunk ahead, since the compiler waits for each load in turn.
            q_tile, next_q = next_q, _load_chunk(q, q_stride, column_mask[None, :], start + CHUNK, stop, CHUNK)
            k_tile, next_k = next_k, _load_chunk(k, k_stride, column_mask[None, :], start + CHUNK, stop, CHUNK)
            v_tile = tl.load(v + token * v_stride + head * V + row, mask & row_mask, 0.0)

            q_scale, k_scale = _norm_factor(q_tile, L2NORM), _norm_factor(k_tile, L2NORM)
            kk = tl.dot(k_tile, k_tile.T)
            if not L2NORM and tl.max(tl.where(i == j, beta * kk, 0.0)) > addressing.STRONGEST_WRITE:
                out, acc = _token_by_token(acc, q_tile, k_tile, v_tile, g[:, None], beta, i)
            else:
                pair_decay = tl.exp2(tl.where(i >= j, g_cumsum - g_cumsum.T, -float("inf"))) * k_scale.T
                lower = tl.where(i > j, -beta * pair_decay * k_scale * kk, 0.0)
                inverse = _inverse(lower, i, j, CHUNK)  # first, while few registers are live
                decay = tl.exp2(g_cumsum)
                s_tile, unit = _as_operand(acc, k_tile)
                residual = v_tile.to(tl.float32) - decay * k_scale * (tl.dot(k_tile, s_tile) * unit)
                out = decay * (tl.dot(q_tile, s_tile) * unit)
                v_new = _dot_tf32(inverse, beta * residual)
                out = _dot_tf32(pair_decay * tl.dot(q_tile, k_tile.T), v_new, out)
                # In TF32: when keys are alike the tokens' updates cancel, and bf16 would lose 1%.
                v_new *= k_scale * tl.exp2(g_last - g_cumsum)
                acc = _dot_tf32(k_tile.T, v_new, acc * tl.exp2(g_last))
            out = tl.where(valid, scale * q_scale * out, 0.0)
            tl.store(output + token * output_stride + head * V + row, out, mask & row_mask)
        if save_at is not None:
            wanted = state_mask & valid & (saved_at >= 0) & (part == 0)
            tl.store(saved_state + sequence.to(tl.int64) * saved_stride + offset, acc, wanted)

    if IN_PLACE:
        tl.store(new_state + slot * new_state_stride + offset, acc, state_mask & valid & (first < end))
    else:
        tl.store(new_state + sequence.to(tl.int64) * new_state_stride + offset, tl.where(valid, acc, 0.0), state_mask)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    if not problem.sequences:
        return addressing.without_sequences(problem, args)
    padded = max(32, next_power_of_2(problem.key_size))  # with 16, Triton 3.6 cannot compile `qk_l2norm`
    sizes = (problem.value_size, problem.key_size, padded, plan.rows, plan.chunk)
    grid, options = (program_count(problem, plan.rows), 1, 1), {"num_warps": 8, "num_stages": 1, "maxnreg": 255}
    return [Launch(gdn_prefill_kernel, grid, (*arguments(problem, args), args.qk_l2norm, *sizes), options)]
