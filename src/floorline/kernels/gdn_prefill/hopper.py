"""The state's pass on `wgmma`, with the solves before it in a kernel of their own or, for short batches, inside it.

Every product is transposed, so that the state's rows are the 64 rows of a warpgroup: the state stays in registers as
an accumulator, and each result is the next product's left operand without passing through shared memory. A chunk is
1024 cycles of tensor-core work and takes in 56 KiB, which one SM loads in about 900.

    full[s]     the producer expects a stage's bytes, and TMA completes it; the consumer waits
    free[s]     the consumer arrives when it has finished a chunk; the producer waits
    handed[w]   in the fused kernel, the other warpgroup arrives when it has parked the state; warpgroup w waits
"""

import dataclasses
from typing import Any

import triton.language as tl

from floorline.kernels.gdn_prefill import plan as planner
from floorline.kernels.gdn_prefill.addressing import (
    UNALIGNED,
    VARYING,
    batch_arguments,
    boundary,
    slot_of,
    state_arguments,
    token_arguments,
)
from floorline.kernels.gdn_prefill.plan import Plan, Problem, chunk_slots, workspace_bytes
from floorline.kernels.gdn_prefill.solve import CHUNK, SWIZZLED, load_gates, running_gates, solve
from floorline.kernels.parts.prefetch import prefetch
from floorline.kernels.runtime.gluon import (
    TensorDescriptor,
    async_commit,
    async_load,
    async_wait,
    barrier,
    blocks,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    reinterpret,
    release_next_kernel,
    tma_load,
    wait_for_previous_kernel,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from floorline.kernels.runtime.launch import Launch

SIZE = gl.constexpr(planner.HOPPER_SIZE)
MATRIX_BYTES = gl.constexpr(planner.MATRIX_BYTES)
RANKED = gl.constexpr(64)  # sequences are ordered by length within runs of this many


@jit
def _rows_and_columns(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@jit
def _vectors(COLUMNS: gl.constexpr):
    """A chunk's tokens and columns, 16 bytes to a thread."""
    return _rows_and_columns(CHUNK, COLUMNS, gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0]))


@jit
def _fetch(buffer, source, stride, start, end):
    token, column = _vectors(buffer.shape[1])
    async_load(buffer, source + (start + token).to(gl.int64) * stride + column, start + token < end)


@jit
def _state_cells(ROWS: gl.constexpr):
    row, column = _rows_and_columns(ROWS, SIZE, gl.NVMMADistributedLayout([3, 0], [ROWS // 16, 1], [16, SIZE, 16]))
    return row * SIZE + column


@jit
def _operand(values, TYPE: gl.constexpr):
    return gl.convert_layout(values.to(TYPE), gl.DotOperandLayout(0, values.type.layout, 2))


@jit
def _begin(carried, tiles, decay, scale):
    """A chunk's products with the state. Leaves those that give its updates and its output under way."""
    queries, keys, values, into_state, into_output = tiles
    BY_TOKEN: gl.constexpr = decay.type.layout.parent
    zeros = gl.zeros((carried.shape[0], CHUNK), gl.float32, BY_TOKEN)
    rounded = gl.convert_layout(carried.to(keys.dtype), gl.DotOperandLayout(0, BY_TOKEN, 2), assert_trivial=True)
    recalled = warpgroup_mma(rounded, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
    wanted = values.permute((1, 0)).load(BY_TOKEN)
    result = warpgroup_mma(rounded, queries.permute((1, 0)), zeros, use_acc=False, is_async=True)
    recalled = warpgroup_mma_wait(1, deps=[recalled])
    residuals = _operand(wanted.to(gl.float32) + (-decay)[None, :] * recalled, keys.dtype)
    updates = warpgroup_mma(residuals, into_state.permute((1, 0)), zeros, use_acc=False, is_async=True)
    result, _ = warpgroup_mma_wait(1, deps=[result, rounded])
    result = warpgroup_mma(residuals, into_output.permute((1, 0)), result * (scale * decay)[None, :], is_async=True)
    return residuals, updates, result


@jit
def _conclude(decayed, begun, tiles, output, output_stride, start, end, live):
    """Stores the chunk's output, which passes through the values' buffer, and returns the state after it."""
    queries, keys, values, into_state, into_output = tiles
    residuals, updates, result = begun
    updates = warpgroup_mma_wait(1, deps=[updates]).to(keys.dtype)
    updates = gl.convert_layout(updates, gl.DotOperandLayout(0, decayed.type.layout, 2), assert_trivial=True)
    pending = warpgroup_mma(updates, keys, decayed, is_async=True)
    result, _ = warpgroup_mma_wait(1, deps=[result, residuals])
    values.permute((1, 0)).store(result.to(keys.dtype))
    token, column = _vectors(decayed.shape[0])
    stored = gl.where(live, values.load(token.type.layout), 0.0)
    gl.store(output + (start + token).to(gl.int64) * output_stride + column, stored, start + token < end)
    return warpgroup_mma_wait(0, deps=[pending, updates, queries, keys, into_state, into_output])[0]


@jit
def _take_turns(shared, TEAM: gl.constexpr, POOLED: gl.constexpr):
    """One warpgroup's share of a sequence: every other chunk. Its solve overlaps the other's."""
    sources, strides, parameters, span, parked, handed, new_state, output, output_stride, scale = shared
    TYPE: gl.constexpr = output.dtype.element_ty
    first, end, live, stored = span
    queries = gl.allocate_shared_memory(TYPE, [CHUNK, SIZE], SWIZZLED)
    keys = gl.allocate_shared_memory(TYPE, [CHUNK, SIZE], SWIZZLED)
    values = gl.allocate_shared_memory(TYPE, [CHUNK, 64], SWIZZLED)
    # Hoisted out of the loop, the masks and addresses spill.
    for chunk in tl.range(TEAM, gl.cdiv(end - first, CHUNK), 2, disable_licm=True):
        start = first + chunk * CHUNK
        _fetch(keys, sources[1], strides[1], start, end)
        _fetch(queries, sources[0], strides[0], start, end)
        _fetch(values, sources[2], strides[2], start, end)
        async_commit()
        step, strength = load_gates(sources[3], sources[4], strides[3], strides[4], start, end)
        log_rate, bias = gl.load(parameters[0]), gl.load(parameters[1])
        total, beta = running_gates(step, strength, log_rate, bias, end - start)
        async_wait(0)
        fence_async_shared()
        barrier()
        into_state, into_output, decay, last = solve(queries, keys, total, beta, end - start, scale)
        barrier()
        into_state = gl.allocate_shared_memory(TYPE, [CHUNK, CHUNK], SWIZZLED, into_state)
        into_output = gl.allocate_shared_memory(TYPE, [CHUNK, CHUNK], SWIZZLED, into_output)
        fence_async_shared()
        barrier()
        mbarrier.wait(handed.index(TEAM), (chunk - 1) // 2 % 2, pred=chunk > 0)
        tiles, cell = (queries, keys, values, into_state, into_output), _state_cells(64)
        begun, kept = _begin(parked.load(cell.type.layout), tiles, decay, scale), live if POOLED else True
        carried = _conclude(parked.load(cell.type.layout) * last, begun, tiles, output, output_stride, start, end, kept)
        if start + CHUNK < end:
            parked.store(carried)
            barrier()
            mbarrier.arrive(handed.index(1 - TEAM))
        else:
            gl.store(new_state + cell, gl.where(kept, carried, 0.0), stored)


@jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def gdn_fused_kernel(
    q, k, A_log, a, dt_bias, b, q_stride, k_stride, a_stride, b_stride, v, v_stride,
    state, indices, new_state, output, slots, state_stride, index_stride, new_state_stride, output_stride,
    cu_seqlens, tokens, sequences, scale, HEADS: gl.constexpr, GROUP: gl.constexpr, IN_PLACE: gl.constexpr,
    PREFETCH: gl.constexpr,
):  # fmt: skip
    """A solve needs most of the registers, so between chunks the state is parked in shared memory."""
    POOLED: gl.constexpr = indices is not None
    sequence, half = gl.program_id(0) // (2 * HEADS), gl.program_id(0) % (2 * HEADS)
    head, handed = half // 2, gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    prefetch(cu_seqlens + sequence)
    q, k, v, a, b = q + head // GROUP * SIZE, k + head // GROUP * SIZE, v + half * 64, a + head, b + head
    if PREFETCH and tokens > 0:  # a short batch's tokens arrive in L2 while the boundaries do
        token = gl.minimum(gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), tokens - 1).to(gl.int64)
        prefetch(a + token * a_stride)
        prefetch(b + token * b_stride)
        for i in gl.static_range(2):
            prefetch(k + token * k_stride + 64 * i)
            prefetch(q + token * q_stride + 64 * i)
        prefetch(v + token * v_stride)
        prefetch(A_log + head)
        prefetch(dt_bias + head)
    slot, live = slot_of(sequence, indices, index_stride, slots)
    parked = gl.allocate_shared_memory(gl.float32, [64, SIZE], gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))
    row, column = _rows_and_columns(64, SIZE, gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))
    if state is None:
        parked.store(gl.zeros((64, SIZE), gl.float32, row.type.layout))
    else:
        async_load(parked, state + slot * state_stride + (half * 64 + row) * SIZE + column, live)
    async_commit()
    first, end = boundary(cu_seqlens, sequence, tokens), boundary(cu_seqlens, sequence + 1, tokens)
    for i in gl.static_range(2):
        mbarrier.init(handed.index(i), count=1)
    new_state += (slot if IN_PLACE else sequence.to(gl.int64)) * new_state_stride + half * 64 * SIZE
    if first < end:
        shared = (
            (q, k, v, a, b), (q_stride, k_stride, v_stride, a_stride, b_stride), (A_log + head, dt_bias + head),
            (first, end, live, live | (not IN_PLACE)), parked, handed,
            new_state, output + half * 64, output_stride, scale,
        )  # fmt: skip
        gl.warp_specialize(
            [(_take_turns, (shared, gl.constexpr(0), POOLED)), (_take_turns, (shared, gl.constexpr(1), POOLED))],
            [4],
            [248],
        )
    else:
        async_wait(0)
        if not IN_PLACE:
            gl.store(new_state + row * SIZE + column, 0.0)


@jit
def _owner(chunk_slot, cu_seqlens, tokens, sequences):
    """The last sequence whose chunks start at or before this slot. Every warp searches by itself."""
    owner = 0
    for base in range(1, sequences, 64):
        sequence = base + gl.arange(0, 64, gl.BlockedLayout([2], [32], [4], [0]))
        start = boundary(cu_seqlens, gl.minimum(sequence, sequences), tokens)
        owner += gl.sum(((sequence < sequences) & (start // CHUNK + sequence <= chunk_slot)).to(gl.int32), 0)
    return owner


@jit
def _decays(workspace, entry, tokens, sequences, HEADS: gl.constexpr):
    """They follow all the matrices."""
    matrices = (tokens // CHUNK + sequences).to(gl.int64) * (HEADS * 2 * MATRIX_BYTES)
    return (workspace + matrices).to(gl.pointer_type(gl.float32)) + entry.to(gl.int64) * CHUNK


@jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def gdn_solve_kernel(
    q, k, A_log, a, dt_bias, b, q_stride, k_stride, a_stride, b_stride, workspace,
    cu_seqlens, tokens, sequences, scale, HEADS: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    TYPE: gl.constexpr = q.dtype.element_ty
    release_next_kernel()
    entry = gl.program_id(0)
    chunk_slot, head = entry // HEADS, entry % HEADS
    log_rate, bias = gl.load(A_log + head), gl.load(dt_bias + head)
    sequence = _owner(chunk_slot, cu_seqlens, tokens, sequences)
    first, end = boundary(cu_seqlens, sequence, tokens), boundary(cu_seqlens, sequence + 1, tokens)
    start = first + (chunk_slot - sequence - first // CHUNK) * CHUNK
    if (first <= start) & (start < end):
        queries = gl.allocate_shared_memory(TYPE, [CHUNK, SIZE], SWIZZLED)
        keys = gl.allocate_shared_memory(TYPE, [CHUNK, SIZE], SWIZZLED)
        _fetch(keys, k + head // GROUP * SIZE, k_stride, start, end)
        _fetch(queries, q + head // GROUP * SIZE, q_stride, start, end)
        async_commit()
        step, strength = load_gates(a + head, b + head, a_stride, b_stride, start, end)
        total, beta = running_gates(step, strength, log_rate, bias, end - start)
        async_wait(0)
        fence_async_shared()
        barrier()
        matrices = solve(queries, keys, total, beta, end - start, scale)
        decays = _decays(workspace, entry, tokens, sequences, HEADS)
        gl.store(decays + gl.arange(0, CHUNK, total.type.layout), gl.exp2(total))
        row, column = _vectors(CHUNK)
        cells = (workspace + entry.to(gl.int64) * (2 * MATRIX_BYTES)).to(gl.pointer_type(TYPE)) + row * CHUNK + column
        barrier()
        for i in gl.static_range(2):
            gl.store(cells + i * CHUNK * CHUNK, gl.convert_layout(matrices[i], row.type.layout))


@jit
def _by_length(place, cu_seqlens, tokens, sequences):
    """The sequence at this place when the longest come first: started late, a long one would run on alone."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [gl.num_warps(), 1], [1, 0])
    base = place // RANKED * RANKED
    ONCE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    index = gl.arange(0, RANKED, ONCE)
    start = boundary(cu_seqlens, gl.minimum(base + index, sequences), tokens)
    end = boundary(cu_seqlens, gl.minimum(base + index + 1, sequences), tokens)
    order = gl.maximum(end - start, 0) // CHUNK * RANKED - index  # distinct, and lowest for those past the last
    orders = gl.allocate_shared_memory(gl.int32, [RANKED], gl.SwizzledSharedLayout(1, 1, 1, [0]), order)
    ahead = orders.load(gl.SliceLayout(0, LAYOUT))[None, :] > orders.load(gl.SliceLayout(1, LAYOUT))[:, None]
    rank = gl.sum(ahead.to(gl.int32), 1)
    return base + gl.sum(gl.where(rank == place - base, gl.arange(0, RANKED, rank.type.layout), 0), 0)


@jit
def _request_tokens(sources, ring, columns, stage, start):
    arrived = ring[4].index(stage)
    mbarrier.expect(arrived, 2 * sources[0].block_type.nbytes + sources[2].block_type.nbytes + 2 * MATRIX_BYTES)
    for i in gl.static_range(3):
        tma_load(sources[i], [start, columns[i]], arrived, ring[i].index(stage))


@jit
def _produce(sources, ring, columns, first, end, entry, HEADS: gl.constexpr):
    """The first stages' tokens are asked for while the solves still run."""
    STAGES: gl.constexpr = ring[0].shape[0]
    chunks = gl.cdiv(end - first, CHUNK)
    for early in range(gl.minimum(chunks, STAGES)):
        _request_tokens(sources, ring, columns, early, first + early * CHUNK)
    wait_for_previous_kernel()
    for chunk in range(chunks):
        stage = chunk % STAGES
        if chunk >= STAGES:
            mbarrier.wait(ring[5].index(stage), (chunk // STAGES - 1) % 2)
            _request_tokens(sources, ring, columns, stage, first + chunk * CHUNK)
        tma_load(sources[3], [(entry + chunk * HEADS) * (2 * CHUNK), 0], ring[4].index(stage), ring[3].index(stage))


@jit
def _clear_after(buffer, count):
    """TMA also brings the tokens that follow a sequence, and a weight of zero would not hide a NaN among them."""
    token, _ = _vectors(buffer.shape[1])
    buffer.store(gl.where(token < count, buffer.load(token.type.layout), 0.0))


@jit
def _consume(
    ring, decays, span, state, new_state, output, output_stride, scale, HEADS: gl.constexpr, POOLED: gl.constexpr
):
    queries, keys, values, matrices, full, free = ring
    first, end, live, stored = span
    STAGES: gl.constexpr = values.shape[0]
    ACROSS: gl.constexpr = gl.SliceLayout(0, gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, CHUNK, 16]))
    chunks, cell = gl.cdiv(end - first, CHUNK), _state_cells(values.shape[2])
    carried = gl.zeros_like(cell).to(gl.float32)
    if state is not None:
        carried = gl.load(state + cell, live & (first < end), 0.0)
    wait_for_previous_kernel()
    decay, last = gl.load(decays + gl.arange(0, CHUNK, ACROSS)), gl.load(decays + CHUNK - 1)
    for chunk in range(chunks):
        start, stage, kept = first + chunk * CHUNK, chunk % STAGES, live if POOLED else True
        mbarrier.wait(full.index(stage), chunk // STAGES % 2)
        if end - start < CHUNK:
            _clear_after(keys.index(stage), end - start)
            _clear_after(values.index(stage), end - start)
            fence_async_shared()
            barrier()
        pair = reinterpret(matrices.index(stage), keys.dtype, [2, CHUNK, CHUNK], SWIZZLED)
        tiles = (queries.index(stage), keys.index(stage), values.index(stage), pair.index(0), pair.index(1))
        begun, decayed = _begin(carried, tiles, decay, scale), carried * last
        following = decays + gl.minimum(chunk + 1, chunks - 1).to(gl.int64) * (HEADS * CHUNK)
        decay, last = gl.load(following + gl.arange(0, CHUNK, ACROSS)), gl.load(following + CHUNK - 1)
        carried = _conclude(decayed, begun, tiles, output, output_stride, start, end, kept)
        barrier()
        mbarrier.arrive(free.index(stage))
    gl.store(new_state + cell, gl.where(live if POOLED else True, carried, 0.0), stored)


@jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def gdn_pass_kernel(
    Q, K, V, Matrices, workspace,
    state, indices, new_state, output, slots, state_stride, index_stride, new_state_stride, output_stride,
    cu_seqlens, tokens, sequences, scale, HEADS: gl.constexpr, GROUP: gl.constexpr, IN_PLACE: gl.constexpr,
    ROWS: gl.constexpr, STAGES: gl.constexpr, LONGEST_FIRST: gl.constexpr,
):  # fmt: skip
    TILES: gl.constexpr = SIZE // ROWS
    POOLED: gl.constexpr = indices is not None
    sequence, tile = gl.program_id(0) // (TILES * HEADS), gl.program_id(0) % (TILES * HEADS)
    if LONGEST_FIRST:
        sequence = _by_length(sequence, cu_seqlens, tokens, sequences)
    first, end = boundary(cu_seqlens, sequence, tokens), boundary(cu_seqlens, sequence + 1, tokens)
    head = tile // TILES
    slot, live = slot_of(sequence, indices, index_stride, slots)
    queries = gl.allocate_shared_memory(Q.dtype, [STAGES, CHUNK, SIZE], Q.layout)
    keys = gl.allocate_shared_memory(K.dtype, [STAGES, CHUNK, SIZE], K.layout)
    values = gl.allocate_shared_memory(V.dtype, [STAGES, CHUNK, ROWS], V.layout)
    matrices = gl.allocate_shared_memory(gl.uint8, [STAGES, 2 * CHUNK, 2 * CHUNK], Matrices.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(free.index(i), count=1)
    fence_async_shared()
    if state is not None:
        state += slot * state_stride + tile * ROWS * SIZE
    new_state += (slot if IN_PLACE else sequence.to(gl.int64)) * new_state_stride + tile * ROWS * SIZE
    ring, entry = (queries, keys, values, matrices, full, free), (first // CHUNK + sequence) * HEADS + head
    decays, span = (
        _decays(workspace, entry, tokens, sequences, HEADS),
        (first, end, live, (live & (first < end)) | (not IN_PLACE)),
    )
    columns = (head // GROUP * SIZE, head // GROUP * SIZE, tile * ROWS)
    gl.warp_specialize(
        [
            (
                _consume,
                (ring, decays, span, state, new_state, output + tile * ROWS, output_stride, scale, HEADS, POOLED),
            ),
            (_produce, ((Q, K, V, Matrices), ring, columns, first, end, entry, HEADS)),
        ],
        [1],
        [24],
    )


def _by_token(slot: Any, columns: int) -> Any:
    tokens, heads, size = slot.shape
    flat = dataclasses.replace(slot, shape=(tokens, heads * size), strides=(slot.strides[0], 1))
    return blocks(flat, CHUNK.value, columns)


def launches(problem: Problem, plan: Plan, t: Any) -> list[Launch]:
    batch = batch_arguments(problem, t)
    grid = (problem.sequences * problem.value_heads * SIZE.value // plan.rows, 1, 1)
    if not (plan.stages and problem.length):  # TMA cannot describe an empty tensor
        arguments = (
            *token_arguments(t),
            t.v,
            t.v.strides[0],
            *state_arguments(t),
            *batch,
            t.inplace,
            not plan.longest_first,
        )
        return [Launch(gdn_fused_kernel, grid, arguments, {"num_warps": 4})]
    line = 2 * CHUNK.value  # bytes in a row of a matrix
    shape = [workspace_bytes(problem, plan) // line, line]
    matrices = TensorDescriptor(t.workspace, shape, [line, 1], [line, line], gl.NVMMASharedLayout(128, 8))
    sources = (_by_token(t.q, SIZE.value), _by_token(t.k, SIZE.value), _by_token(t.v, plan.rows), matrices)
    passing = (
        *sources,
        t.workspace,
        *state_arguments(t),
        *batch,
        t.inplace,
        plan.rows,
        plan.stages,
        plan.longest_first,
    )
    paired = {"maxnreg": 128} if plan.stages == 2 and plan.rows == 64 else {}  # two programs to an SM
    solves = (chunk_slots(problem) * problem.value_heads, 1, 1)
    return [
        Launch(gdn_solve_kernel, solves, (*token_arguments(t), t.workspace, *batch), {"num_warps": 4, "maxnreg": 168}),
        Launch(gdn_pass_kernel, grid, passing, {"num_warps": plan.rows // 16, "launch_pdl": True, **paired}),
    ]
