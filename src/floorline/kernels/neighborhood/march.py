"""For windows up to three frames deep: each warp holds 4 x 4 queries of all the frames that see one frame of keys.

Sixteen queries visit 2.3 (7 x 7) or 2.6 (5 x 5) keys for each that they need, where the 64 of a `wgmma` visit 4.2 and
5.8. So this kernel uses `mma.sync`, and every operand that it reads from shared memory serves all of a warp's frames.
A 5 x 5 window is then bound by memory, and a 7 x 7 one by the SMs: an `mma.sync` takes 6 cycles, and hides little else.

A warp's frames form a queue. It fills, then the oldest leaves and a new one joins at every turn, and then it drains.
A program is one run. It copies the next frame of its halo while it works on this one, and meets at one barrier a turn.
"""

# Gluon's tuples change length, and cannot be annotated.
# mypy: disable-error-code="assignment"

import math

from floorline.kernels.neighborhood.geometry import STRIDES, window_start
from floorline.kernels.neighborhood.instructions import (
    as_halves,
    await_copies,
    commit_copies,
    in_whole_warp,
    load_matrices_crosswise,
    load_matrices_transposed,
    load_word,
    moved,
    piece_offset,
    shared_base,
    store_word,
    sync_program,
    thread_index,
    warp_index,
)
from floorline.kernels.neighborhood.queries import (
    admit,
    fetch,
    finish,
    indices,
    must_repeat,
    pieces,
    weigh,
    weigh_carefully,
)
from floorline.kernels.neighborhood.runs import (
    Call,
    Run,
    copy_column,
    key_frame,
    origin,
    run_at,
    seen,
    short_stride,
    sight,
)
from floorline.kernels.runtime.gluon import gl, jit, mma_v2


@jit
def _key_place(key, S: gl.constexpr):
    """In a warp's halo. Keys go down strips whose width lets eight in a row fall into different banks."""
    key = key.to(gl.uint32)
    line = key // S.strip
    return (line % (S.ky + 3)).to(gl.int32), (line // (S.ky + 3) * S.strip + key % S.strip).to(gl.int32)


@jit
def _piece(key, piece, first, S: gl.constexpr):
    """Its index among a frame's 16-byte pieces, which are fewer than 2^12."""
    row, column = _key_place(min(key, S.keys - 1), S)
    return piece_offset(first + row * S.columns + column, piece) >> 4


@jit
def _table(S: gl.constexpr):
    thread = thread_index()
    return shared_base() + S.table + (thread >> 5) * S.steps * 128 + (thread & 31) * 4


@jit
def _write_table(table, run, call, S: gl.constexpr):
    """A word for each step of 16 keys: the thread's piece of the keys, that of the values, and which scores count."""
    lane = thread_index() & 31
    top = min(window_start(run.y, call.Y, S.ky), run.top + S.rows - S.ky - 3)
    left = min(window_start(run.x, call.X, S.kx), run.left + S.columns - S.kx - 3)
    first, view = (top - run.top) * S.columns + left - run.left, sight(run, top, left, call, S)
    for step in range(S.steps):
        word = _piece(16 * step + (lane & 7) + (lane >> 4) * 8, lane >> 3 & 1, first, S) << 20
        word |= _piece(16 * step + (lane & 15), lane >> 4, first, S) << 8
        for i in gl.static_range(2):
            row, column = _key_place(16 * step + 8 * i + (lane & 3) * 2, S)
            word |= seen(view, row, column, S) << 4 * i
        store_word(table + 128 * step, word)


@jit
def _fetch_frame(turn, sources, run, call, S: gl.constexpr):
    """Eight threads take each column. Past the grid's edge, its last is repeated."""
    thread, frame = thread_index(), key_frame(run, turn, call, S)
    for first in gl.static_range(0, S.columns, 4 * S.warps):
        column = first + (thread >> 3)
        if column < S.columns:
            for i in gl.static_range(2):
                tensor = call.v if i else call.k
                source = sources[i] + frame * 16 * tensor[2] + (thread & 7) * 16
                source = moved(source, min(column, call.X - 1), short_stride(tensor, 3))
                target = shared_base() + (2 * (turn & 1) + i) * S.frame_bytes
                copy_column(target, source, column, tensor, call, S.rows * S.columns, 0, S)


@jit
def _step(queue, word, keys_at, scale, REAL: gl.constexpr, CAREFUL: gl.constexpr, S: gl.constexpr):
    """16 keys, for every frame of queries."""
    PRODUCT: gl.constexpr = queue[0][1].type.layout
    LEFT: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, PRODUCT, 2)
    keys = load_matrices_crosswise(pieces(word >> 16 & 0xFFF0, LEFT, S) + keys_at)
    keys = gl.convert_layout(keys.permute(0, 2, 1), RIGHT, assert_trivial=True)
    values = load_matrices_transposed(pieces(word >> 4 & 0xFFF0, RIGHT, S) + (keys_at + S.frame_bytes))
    zeros = gl.zeros([S.warps, 16, 16], gl.float32, PRODUCT)
    row, column = indices(zeros)
    visible = word & (1 << (column // 8 * 4 + row // 8 * 2 + column % 2)) != 0
    bias, scores, advanced = gl.where(visible, zeros, -math.inf), (), ()
    for i in gl.static_range(len(queue)):
        scores += (mma_v2(as_halves(queue[i][0]), keys, zeros),)
    for i in gl.static_range(len(queue)):
        if CAREFUL:
            weights, state = weigh_carefully(gl.where(visible, scores[i] * scale, -math.inf), queue[i])
        else:
            weights, sums = weigh(scores[i] * scale + bias, queue[i][2], REAL)
            state = (queue[i][0], queue[i][1], sums, queue[i][3])
        advanced += ((state[0], mma_v2(gl.convert_layout(weights, LEFT), values, state[1]), state[2], state[3]),)
    return advanced


@jit
def _turn(queue, turn, sources, table, run, call, CAREFUL: gl.constexpr, S: gl.constexpr):
    """Waits for a frame of keys and values, starts copying the next over the one before, and attends."""
    await_copies()
    sync_program()
    if turn < run.end - run.first + S.kt - 2:
        _fetch_frame(turn + 1, sources, run, call, S)
    commit_copies()
    keys_at, word = shared_base() + (turn & 1) * 2 * S.frame_bytes, load_word(table)
    # Outside the loop, a last step can skip the keys that it lacks, and leave its sums where the next turn wants them.
    APART: gl.constexpr = 1 if len(queue) > 2 and S.steps > 1 else 0
    # A warp outside the grid takes one step, because the compiler would copy every register to allow for none.
    for step in range(gl.where(in_whole_warp((run.y < call.Y) & (run.x < call.X)), S.steps - APART, 1)):
        following = load_word(table + 128 * (step + 1))
        queue = _step(queue, word, keys_at, call.scale, 16, CAREFUL, S)
        word = following
    if APART:
        queue = _step(queue, word, keys_at, call.scale, S.keys - 16 * (S.steps - 1), CAREFUL, S)
    return queue


@jit
def _start(source, sources, run, call, S: gl.constexpr):
    fetch(source, run.first, run, call, S)
    _fetch_frame(gl.to_tensor(0), sources, run, call, S)
    commit_copies()


@jit(do_not_specialize=[*STRIDES, "T", "Y", "X", "H", "cuts"])
def neighborhood_march_kernel(
    q, k, v, out,
    q_b: gl.int64, q_t: gl.int64, q_y: gl.int64, q_x: gl.int64, q_h: gl.int64,
    k_b: gl.int64, k_t: gl.int64, k_y: gl.int64, k_x: gl.int64, k_h: gl.int64,
    v_b: gl.int64, v_t: gl.int64, v_y: gl.int64, v_x: gl.int64, v_h: gl.int64,
    o_b: gl.int64, o_t: gl.int64, o_y: gl.int64, o_x: gl.int64, o_h: gl.int64,
    T, Y, X, H, scale, cuts, S: gl.constexpr,
):  # fmt: skip
    memory = gl.allocate_shared_memory(gl.int32, [S.bytes // 128, 1, 32], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    # Through Gluon, which otherwise sees no use of shared memory and declares none.
    lowered = gl.zeros([1, 32], gl.int32, gl.BlockedLayout([1, 1], [1, 32], [S.warps, 1], [1, 0]))
    memory.index(S.flag // 128).store(lowered)
    call = Call(
        (q, q_b, q_t, q_y, q_x, q_h), (k, k_b, k_t, k_y, k_x, k_h), (v, v_b, v_t, v_y, v_x, v_h),
        (out, o_b, o_t, o_y, o_x, o_h), T, Y, X, H, scale, cuts,
    )  # fmt: skip
    run, table = run_at(gl.program_id(0), warp_index(), call, S), _table(S)
    source, target = origin(call.q, run, 0, 0), origin(call.out, run, 0, 0)
    sources = (origin(call.k, run, run.top, run.left), origin(call.v, run, run.top, run.left))
    _start(source, sources, run, call, S)
    _write_table(table, run, call, S)

    queue, length = (), run.end - run.first
    for i in gl.static_range(S.kt - 1):
        queue += (admit(source, run.first + i + 1, run, call, S),)
        queue = _turn(queue, gl.to_tensor(i), sources, table, run, call, False, S)
    for turn in range(S.kt - 1, length):
        full = queue
        full += (admit(source, run.first + turn + 1, run, call, S),)
        full = _turn(full, turn, sources, table, run, call, False, S)
        finish(full[0], target, run.first + turn - S.kt + 1, run, call, S)
        queue = full[1:]
    for i in gl.static_range(S.kt - 1):
        queue = _turn(queue, length + i, sources, table, run, call, False, S)
        finish(queue[0], target, run.end + i - S.kt + 1, run, call, S)
        queue = queue[1:]

    if must_repeat(S):
        for frame in range(run.first, run.end):
            one = Run(run.sequence, run.head, frame, frame + 1, run.y, run.x, run.top, run.left)
            _start(source, sources, one, call, S)
            alone = (admit(source, frame + 1, one, call, S),)
            for turn in range(S.kt):
                alone = _turn(alone, turn, sources, table, one, call, True, S)
            finish(alone[0], target, frame, one, call, S)
            sync_program()
