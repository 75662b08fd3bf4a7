"""A warp's 16 queries, from their copy into shared memory to their results. The first axis of every tile is the warp.

Their state is (queries, weighted sums of values, each thread's sums of weights, maxima).

Softmax is the same whatever is subtracted from a row, and bf16 has the range of fp32. So a program's first pass
subtracts nothing, and needs no maximum and no rescaling. If some row's weights then overflow or all but vanish, which
takes a largest score outside about -55 to 80, the program does its work again CAREFULly, with a running maximum.
"""

import math

from floorline.kernels.neighborhood.instructions import (
    VECTOR,
    as_words,
    await_copies,
    copy_piece,
    in_whole_warp,
    load_matrices,
    load_word,
    moved,
    piece_offset,
    reciprocal,
    shared_base,
    store_word,
    sync_program,
    sync_warp,
    thread_index,
)
from floorline.kernels.neighborhood.runs import short_stride
from floorline.kernels.parts.softmax import advance
from floorline.kernels.runtime.gluon import gl, jit

SMALLEST_SUM = gl.constexpr(2.0**-80)  # weights under 2^-126 become zeros, and are then under 2^-46 of their sum
LARGEST_SUM = gl.constexpr(2.0**125)  # whose reciprocal is still a normal number


@jit
def indices(tile):
    """Its rows and its columns."""
    LAYOUT: gl.constexpr = tile.type.layout
    rows = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    columns = gl.arange(0, tile.shape[2], gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    return rows[None, :][:, :, None], columns[None, :][:, None, :]


@jit
def pieces(first, LAYOUT: gl.constexpr, S: gl.constexpr):
    """The addresses for `ldmatrix` in a tile of 16 vectors, from that of a thread's first piece."""
    zeros = gl.zeros([S.warps, 16, 64], gl.int32, LAYOUT)
    return zeros + (first ^ indices(zeros)[1] // 16 * 32)


@jit
def _lane_sums(tile):
    """Adds up what each thread holds of a row."""
    return gl.sum(gl.sum(tile.reshape(tile.shape[0], 16, tile.shape[2] // 8, 4, 2), 4), 2)


@jit
def _staging(thread, S: gl.constexpr):
    return shared_base() + S.staging + (thread >> 5) * 16 * VECTOR


@jit
def fetch(source, frame, run, call, S: gl.constexpr):
    """Starts copying the queries of `frame`. Past the grid's edge, its last are repeated."""
    thread = thread_index()
    column = thread >> 3 & 3
    source += frame * 16 * call.q[2] + (thread & 7) * 16
    source = moved(source, min(run.x + column, call.X - 1), short_stride(call.q, 3))
    for row in gl.static_range(4):
        address = _staging(thread, S) + piece_offset(row % 2 * 4 + column, thread) + row // 2 * 1024
        copy_piece(address, moved(source, min(run.y + row, call.Y - 1), short_stride(call.q, 2)))


@jit
def admit(source, following, run, call, S: gl.constexpr):
    """The state of the queries whose copy has been committed. Starts copying those of the frame `following`."""
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [S.warps, 1, 1], [1, 16, 8])
    thread = thread_index()
    await_copies()
    sync_warp()
    first = _staging(thread, S) + piece_offset(thread & 15, thread >> 4 & 1)
    queries = load_matrices(pieces(first, gl.DotOperandLayout(0, PRODUCT, 2), S))
    sync_warp()
    if in_whole_warp(following < run.end):
        fetch(source, following, run, call, S)
    total = gl.zeros([S.warps, 16, 64], gl.float32, PRODUCT)
    top = gl.full([S.warps, 16], -math.inf, gl.float32, gl.SliceLayout(2, PRODUCT))
    return as_words(queries), total, _lane_sums(total), top


@jit
def weigh(scores, sums, REAL: gl.constexpr):
    """The weights for masked scores in base 2, of which only the first REAL can count, and the new sums."""
    weights = gl.exp2(scores)
    if scores.shape[2] - 8 >= REAL:  # the compiler knows which registers these are, and drops x + -0 too
        nothing = gl.full(scores.shape, -(2**31), gl.int32, scores.type.layout).to(gl.float32, bitcast=True)
        weights = gl.where(indices(scores)[1] // 8 * 8 < REAL, weights, nothing)
    return weights.to(gl.bfloat16), sums + gl.convert_layout(_lane_sums(weights), sums.type.layout, assert_trivial=True)


@jit
def weigh_carefully(scores, state):
    """The weights and the new state, less their product with the values."""
    queries, total, sums, top = state
    top, shift, decay = advance(top, gl.max(scores, 2))
    sums *= gl.convert_layout(decay, gl.SliceLayout(2, sums.type.layout), assert_trivial=True)[:, :, None]
    weights, sums = weigh(scores - shift[:, :, None], sums, scores.shape[2])
    return weights, (queries, total * decay[:, :, None], sums, top)


@jit
def finish(state, target, frame, run, call, S: gl.constexpr):
    """Stores a frame of results, and raises the program's flag if one cannot be trusted."""
    WIDE: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [S.warps, 1, 1], [2, 1, 0])  # whole sectors
    total, sums = state[1], state[2]
    weight = gl.sum(sums, 2)
    by_row = gl.convert_layout(reciprocal(weight), gl.SliceLayout(2, total.type.layout), assert_trivial=True)
    rounded = gl.convert_layout((total * by_row[:, :, None]).to(gl.bfloat16), WIDE)
    row, channel = indices(rounded)
    y, x = run.y + row // 4, run.x + row % 4
    rows = moved(target + frame * 16 * call.out[2], y, short_stride(call.out, 2))
    rows = gl.multiple_of(moved(rows, x, short_stride(call.out, 3)).to(gl.pointer_type(gl.bfloat16)), [16, 16, 16])
    gl.store((rows + channel).broadcast_to(rounded.shape), rounded, (y < call.Y) & (x < call.X))
    sound = (weight[:, :, None] > SMALLEST_SUM) & (_lane_sums(gl.abs(total)) + weight[:, :, None] < LARGEST_SUM)
    store_word(shared_base() + S.flag, 1, ~sound & (run.y < call.Y) & (run.x < call.X))


@jit
def must_repeat(S: gl.constexpr):
    """Every warp of the program must ask."""
    sync_program()
    return in_whole_warp(load_word(shared_base() + S.flag) != 0)
