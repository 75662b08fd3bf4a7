"""The chunked form in one kernel, with chunks of 16 tokens. A program carries some rows of one head's state.

Only the state's pass is serial, and most batches are too small to hide it, so the kernel is built for that path's
latency. Four warps load and solve a round of four chunks, while the others carry the state through the round before.

    solved[s]   the solving warps arrive when a stage's tokens and matrices are in place; the carrying warps wait
    free[s]     the carrying warps arrive when they have finished with it; the solving warps wait
"""

from typing import Any

from floorline.kernels.gdn_prefill import plan as planner
from floorline.kernels.gdn_prefill.addressing import UNALIGNED, VARYING, arguments, boundary, slot_of
from floorline.kernels.gdn_prefill.carry import carry_rounds
from floorline.kernels.gdn_prefill.plan import Plan, Problem
from floorline.kernels.gdn_prefill.solve import CHUNK, ROUND, solve_rounds
from floorline.kernels.parts.prefetch import prefetch
from floorline.kernels.runtime.gluon import gl, jit, mbarrier
from floorline.kernels.runtime.launch import Launch

SIZE = gl.constexpr(planner.HOPPER_SIZE)
RANKED = gl.constexpr(64)  # sequences are ordered by length within runs of this many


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
def _prefetch_first_tokens(sources, strides, tokens):
    """A short batch's tokens arrive in L2 while the boundaries do."""
    token = gl.minimum(gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), tokens - 1).to(gl.int64)
    for i in gl.static_range(5):
        prefetch(sources[i] + token * strides[i])
        if i < 2:
            prefetch(sources[i] + token * strides[i] + SIZE // 2)


@jit
def _rounds(TYPE: gl.constexpr, STAGES: gl.constexpr, WIDTH: gl.constexpr):
    LANES: gl.constexpr = min(8, WIDTH // 8)
    return gl.allocate_shared_memory(TYPE, [STAGES, ROUND, WIDTH], gl.SwizzledSharedLayout(8, 8 // LANES, LANES, [1, 0]))


@jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def gdn_pipelined_kernel(
    q, k, v, a, b, state, indices, new_state, output,
    q_stride, k_stride, v_stride, a_stride, b_stride, state_stride, index_stride, new_state_stride, output_stride,
    A_log, dt_bias, cu_seqlens, tokens, sequences, slots, scale,
    HEADS: gl.constexpr, GROUP: gl.constexpr, IN_PLACE: gl.constexpr,
    ROWS: gl.constexpr, WARPS: gl.constexpr, STAGES: gl.constexpr, SPLIT: gl.constexpr, LONGEST_FIRST: gl.constexpr,
    REGISTERS: gl.constexpr,
):  # fmt: skip
    TYPE: gl.constexpr = q.dtype.element_ty
    TILES: gl.constexpr = SIZE // ROWS
    POOLED: gl.constexpr = indices is not None
    sequence, tile = gl.program_id(0) // (TILES * HEADS), gl.program_id(0) % (TILES * HEADS)
    head = tile // TILES
    sources = (q + head // GROUP * SIZE, k + head // GROUP * SIZE, v + tile * ROWS, a + head, b + head)
    strides = (q_stride, k_stride, v_stride, a_stride, b_stride)
    if LONGEST_FIRST:
        sequence = _by_length(sequence, cu_seqlens, tokens, sequences)
    elif tokens > 0:
        prefetch(cu_seqlens + sequence)
        prefetch(A_log + head)
        prefetch(dt_bias + head)
        _prefetch_first_tokens(sources, strides, tokens)
    first, end = boundary(cu_seqlens, sequence, tokens), boundary(cu_seqlens, sequence + 1, tokens)
    slot, live = slot_of(sequence, indices, index_stride, slots)

    solved = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(solved.index(i), count=1)
        mbarrier.init(free.index(i), count=1)
    ring = (
        _rounds(TYPE, STAGES, SIZE),
        _rounds(TYPE, STAGES, SIZE),
        _rounds(TYPE, STAGES, ROWS),
        _rounds(TYPE, STAGES, CHUNK),
        _rounds(TYPE, STAGES, CHUNK),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROUND], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        solved,
        free,
    )
    if state is not None:
        state += slot * state_stride + tile * ROWS * SIZE
    new_state += (slot if IN_PLACE else sequence.to(gl.int64)) * new_state_stride + tile * ROWS * SIZE
    span = (first, end, live, (live & (first < end)) | (not IN_PLACE))
    share = scale * (1 / WARPS if SPLIT else 1.0)  # warps that split the columns each add `into_output`'s product
    gl.warp_specialize(
        [
            (solve_rounds, (ring, sources, strides, A_log + head, dt_bias + head, first, end, share)),
            (carry_rounds, (ring, state, new_state, output + tile * ROWS, output_stride, span, scale, SPLIT, POOLED)),
        ],
        [WARPS],
        [REGISTERS],
    )


def launch(problem: Problem, plan: Plan, t: Any) -> Launch:
    registers = 168 if plan.warps == 8 else 240
    tiling = (plan.rows, plan.warps, plan.stages, plan.rows < 16 * plan.warps, plan.longest_first, registers)
    grid = (problem.sequences * problem.value_heads * SIZE.value // plan.rows, 1, 1)
    return Launch(gdn_pipelined_kernel, grid, (*arguments(problem, t), *tiling), {"num_warps": 4, "maxnreg": registers})
