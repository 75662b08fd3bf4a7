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
def _dot_tf32(a, b, acc=None):
    """Multiply fp32 tiles in TF32, whatever TRITON_F32_DEFAULT says."""
    return tl.dot(a, b, acc, input_precision="tf32")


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
            s_tile, decay = acc.to(tl.bfloat16), tl.exp2(g_cumsum)  # in fp16 the state could overflow
            residual = v_tile.to(tl.float32) - decay * k_scale * tl.dot(k_tile.to(tl.bfloat16), s_tile)
            out = decay * tl.dot(q_tile.to(tl.bfloat16), s_tile)
            pair_decay = tl.exp2(tl.where(i >= j, g_cumsum - g_cumsum.T, -float("inf"))) * k_scale.T
            qk, kk = pair_decay * tl.dot(q_tile, k_tile.T), pair_decay * k_scale * tl.dot(k_tile, k_tile.T)
            v_new = _dot_tf32(_inverse(tl.where(i > j, -beta * kk, 0.0), i, j, CHUNK), beta * residual)
            out = _dot_tf32(qk, v_new, out)
            out = tl.where(valid, scale * q_scale * out, 0.0)
            tl.store(output + token * output_stride + head * V + row, out, mask & row_mask)
            # In TF32: when keys are alike the tokens' updates cancel, and bf16 would lose 1%.
            v_new *= k_scale * tl.exp2(g_last - g_cumsum)
            acc = _dot_tf32(k_tile.T.to(tl.float32), v_new, acc * tl.exp2(g_last))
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
