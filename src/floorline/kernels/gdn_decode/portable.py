# mypy: allow-untyped-defs
# mypy: disable-error-code="assignment,misc,var-annotated"
"""One pass over the state, in registers.

The kernel is a copy with 7 FLOPs per element on the way, so small batches are bound by one trip to memory and large
ones by bandwidth. Every load is issued before any is used, and the new state is stored before the output's reduction.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from floorline.kernels.gdn_decode.plan import Args, Plan, Problem
from floorline.kernels.parts.gdn_gates import inverse_norm, log_decay
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime import compat
from floorline.kernels.runtime.launch import Launch

_PRELOADED = tl.constexpr(4)  # tokens that are loaded ahead of their use; more would spill
_CHUNK_AXIS = tl.constexpr(0 if compat.spreads_lanes_from_last_axis() else 1)  # so that spare lanes take other rows


class Token(NamedTuple):
    """Pointers to one token's inputs, or their strides between tokens."""

    q: Any
    k: Any
    v: Any
    a: Any
    b: Any


@triton.jit
def _row_sum(tile):
    return tl.sum(tl.sum(tile, _CHUNK_AXIS, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _load_token(first, steps, T: tl.constexpr, column_mask, row_mask):
    t = tl.full((), T, tl.int64)
    k, q = tl.load(first.k + t * steps.k, column_mask, 0.0), tl.load(first.q + t * steps.q, column_mask, 0.0)
    v = tl.load(first.v + t * steps.v, row_mask, 0.0)
    return q, k, v, tl.load(first.a + t * steps.a), tl.load(first.b + t * steps.b)


@triton.jit(
    do_not_specialize=["num_slots", "a_stride", "b_stride", "index_stride", "a_step", "b_step"],
    do_not_specialize_on_alignment=["A_log", "a", "dt_bias", "b", "indices"],
)
def gdn_decode_kernel(
    state, q, k, v, A_log, a, dt_bias, b, indices, output, new_state, step_states, scale, num_slots,
    state_stride, index_stride, new_state_stride,
    q_stride, k_stride, v_stride, a_stride, b_stride, output_stride, steps_stride,
    q_step, k_step, v_step, a_step, b_step, output_step, steps_step,
    HEADS: tl.constexpr, GROUP: tl.constexpr, V: tl.constexpr, K: tl.constexpr, TOKENS: tl.constexpr,
    IN_PLACE: tl.constexpr, L2NORM: tl.constexpr, PDL: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A `_stride` is between sequences or slots, and a `_step` between a sequence's tokens."""
    TILES: tl.constexpr = (V + ROWS - 1) // ROWS
    program = tl.program_id(0).to(tl.uint32)
    sequence = (program // (TILES * HEADS)).to(tl.int64)
    head = (program // TILES % HEADS).to(tl.int32)
    # The tile's axes are rows and chunks, and then LANES threads of 4 columns: a row's sum needs log2(LANES) shuffles.
    row = (program % TILES).to(tl.int32) * ROWS + tl.expand_dims(tl.arange(0, ROWS), (_CHUNK_AXIS, 2))
    lane_columns = tl.max_contiguous(tl.arange(0, 4 * LANES), 4)
    chunk = tl.expand_dims(tl.arange(0, WIDTH // (4 * LANES)), (1 - _CHUNK_AXIS, 2))
    column = chunk * (4 * LANES) + lane_columns[None, None, :]
    row_mask = (row < V) | (V % ROWS == 0)
    mask = row_mask & (column < K)
    offset = (head * V + row) * K + column
    # Loaded at the tile's shape, so that they arrive in the state's register layout and skip shared memory.
    qk_offset = head // GROUP * K + column + 0 * row
    q, k, v = q + sequence * q_stride + qk_offset, k + sequence * k_stride + qk_offset, v + sequence * v_stride
    first = Token(q, k, v + head * V + row, a + sequence * a_stride + head, b + sequence * b_stride + head)
    steps = Token(q_step, k_step, v_step, a_step, b_step)
    output += sequence * output_stride + head * V + row
    if PDL:  # The kernel before may write any input, so nothing is loaded until it has ended.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    slot = sequence
    valid = True
    if indices is not None:
        slot = tl.load(indices + sequence * index_stride).to(tl.int64)
        valid = (slot >= 0) & (slot < num_slots)
    tokens = ()
    for t in tl.static_range(min(TOKENS, _PRELOADED)):
        tokens += (_load_token(first, steps, t, column < K, row_mask),)
    A_log, dt_bias = tl.load(A_log + head), tl.load(dt_bias + head)
    if state is not None:
        acc = tl.load(state + slot * state_stride + offset, mask & valid, 0.0)
    else:
        acc = tl.zeros(offset.shape, tl.float32)

    for t in tl.static_range(TOKENS):
        query, key, value, a_t, b_t = tokens[t]
        key, query = key.to(tl.float32), query.to(tl.float32)
        key_scale, output_scale = 1.0, scale
        if L2NORM:  # on the sums, so that no reduction waits for another
            key_scale, output_scale = inverse_norm(_row_sum(key * key)), scale * inverse_norm(_row_sum(query * query))
        decay, beta = tl.exp(log_decay(a_t, A_log, dt_bias)), tl.sigmoid(b_t.to(tl.float32))
        update = beta * key_scale * (value.to(tl.float32) - decay * key_scale * _row_sum(acc * key))
        acc = decay * acc + update * key
        if step_states is not None:
            tl.store(
                step_states + slot * steps_stride + tl.full((), t, tl.int64) * steps_step + offset, acc, mask & valid
            )
        if t + _PRELOADED < TOKENS:
            tokens += (_load_token(first, steps, t + _PRELOADED, column < K, row_mask),)
        if t == TOKENS - 1 and IN_PLACE:
            tl.store(new_state + slot * new_state_stride + offset, acc, mask & valid)
        elif t == TOKENS - 1 and new_state is not None:
            tl.store(new_state + sequence * new_state_stride + offset, tl.where(valid, acc, 0.0), mask)
        tl.store(output, tl.where(valid, output_scale * _row_sum(acc * query), 0.0), row_mask)
        output += output_step


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    heads, value_size, key_size, tokens = problem.value_heads, problem.value_size, problem.key_size, args.q.shape[1]
    inputs = (args.state, args.q, args.k, args.v, args.A_log, args.a, args.dt_bias, args.b, args.state_indices)
    by_token = (args.q, args.k, args.v, args.a, args.b, args.output, args.step_states)
    pdl = not compat.interpreting() and bool(cuda_capability_geq(9, 0))
    arguments = (
        *(*inputs, args.output, args.new_state, args.step_states),
        *(float(args.scale or key_size**-0.5), args.state.shape[0] if args.state else 0),
        *(meta.strides[0] if meta else 0 for meta in (args.state, args.state_indices, args.new_state, *by_token)),
        *(meta.strides[1] if meta and tokens > 1 else 0 for meta in by_token),
        *(heads, heads // args.q.shape[2], value_size, key_size, tokens, args.inplace, args.qk_l2norm, pdl),
        *(plan.rows, max(next_power_of_2(key_size), 4 * plan.lanes), plan.lanes),
    )
    grid = (problem.length * heads * ceil_div(value_size, plan.rows), 1, 1)
    # Left to itself, ptxas squeezes the kernel into 32 registers by holding loads back, and a pooled call then waits
    # for memory four times in a row.
    options = {"num_warps": plan.warps, "maxnreg": 168 if tokens == 1 else 255, "launch_pdl": pdl}
    return [Launch(gdn_decode_kernel, grid, arguments, options)]
