"""Each warp takes 4 x 4 queries of three consecutive frames, and streams just their halo past them.

A `wgmma` tile of 64 queries visits 4 to 6 keys for each that a small window needs. The 16 queries of `mma.sync` visit
2.3 (7 x 7), 2.6 (5 x 5) or 1.7 (11 x 11), and none in vain along T. A program copies one frame of its warps' halo while
they work on the one before, and they meet at one barrier a frame. Each operand read from shared memory serves all three
frames of queries, without which shared memory would bind before the tensor cores.

A warp's frames form a queue. It fills, and drains at the end. Between, if the window is as deep as the queue, the oldest
frame leaves and a new one joins at every step, so that a run of any length loads each frame of keys once. For deeper
windows, GROUPS sets of warps take the frames in turn, to share what is loaded.

Softmax is the same whatever is subtracted from a row, and bf16 has fp32's range. So the first pass subtracts nothing,
and needs no maximum and no rescaling. If a row's weights then overflow or all but vanish, the program does its work
again with a running maximum.
"""

import math
from typing import Any, NamedTuple

from floorline.kernels.neighborhood.geometry import STRIDES, arguments, sees, window_start
from floorline.kernels.neighborhood.instructions import (
    VECTOR,
    as_halves,
    as_words,
    await_copies,
    commit_copies,
    copy_piece,
    in_whole_warp,
    load_matrices,
    load_matrices_crosswise,
    load_matrices_transposed,
    load_word,
    moved,
    piece_offset,
    reciprocal,
    shared_base,
    store_word,
    sync_program,
    sync_warp,
    thread_index,
    warp_index,
)
from floorline.kernels.neighborhood.plan import March, Plan, Problem, march, program_count, run_count
from floorline.kernels.parts.softmax import advance
from floorline.kernels.parts.tiles import grouped_tile
from floorline.kernels.runtime.gluon import gl, jit, mma_v2
from floorline.kernels.runtime.launch import Launch

# Weights under 2^-126 become zeros, which is then less than 2^-46 of their sum.
SMALLEST_SUM = gl.constexpr(2.0**-80)
LARGEST_SUM = gl.constexpr(2.0**125)  # whose reciprocal is still a normal number


class Share(NamedTuple):
    """What a thread knows of its part of the work."""

    flag: Any
    frames: Any  # addresses in shared memory: of two frames of keys and values,
    table: Any  # of the thread's first word in its warp's table,
    staging: Any  # and of the warp's next queries
    T: Any
    Y: Any
    X: Any
    y: Any  # the warp's first row of queries
    x: Any
    q: Any  # the head's pointer, and its strides along the grid
    k: Any
    v: Any
    out: Any
    scale: Any
    steps: Any  # 1 for a warp outside the grid, to save power; with 0 the compiler would copy every register


@jit
def _along(size: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    """0 to `size` along the rows (1) or the columns (2) of every warp's tile."""
    if AXIS == 1:
        return gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@jit
def _addresses(address, LAYOUT: gl.constexpr, S: gl.constexpr):
    """For a tile of 16 vectors, from the address of a lane's first piece."""
    zeros = gl.zeros([S.warps, 16, 64], gl.int32, LAYOUT)
    return zeros + (address ^ (_along(64, 2, LAYOUT) // 16 * 32))


@jit
def _key_place(key, S: gl.constexpr):
    """In a warp's halo. Keys go down strips whose width lets eight in a row fall into different banks."""
    line = key // S.strip
    return line % (S.ky + 3), line // (S.ky + 3) * S.strip + key % S.strip


@jit
def _piece(key, piece, window, room, S: gl.constexpr):
    """Its index among a frame's 16-byte pieces, which are fewer than 2^12. Masked keys stay within what is loaded."""
    row, column = _key_place(key, S)
    vector = min(window[0] + row, room[0] - 1) * S.columns + min(window[1] + column, room[1] - 1)
    return piece_offset(vector, piece) >> 4


@jit
def _write_table(table, lane, corner, halo_corner, Y, X, S: gl.constexpr):
    """For each step of 16 keys: where the lane's `ldmatrix` row is, and which of its eight scores count."""
    y, x = corner
    top = min(window_start(y, Y, S.ky), halo_corner[0] + S.rows - S.ky - 3)
    left = min(window_start(x, X, S.kx), halo_corner[1] + S.columns - S.kx - 3)
    window = (top - halo_corner[0], left - halo_corner[1])
    room = (min(window[0] + S.ky + 3, Y), min(window[1] + S.kx + 3, X))
    for step in range(S.steps):
        word = _piece(16 * step + lane % 8 + lane // 16 * 8, lane // 8 % 2, window, room, S) << 20
        word |= _piece(16 * step + lane % 16, lane // 16, window, room, S) << 8
        for i in gl.static_range(4):
            key = 16 * step + i // 2 * 8 + lane % 4 * 2 + i % 2
            row, column = _key_place(key, S)
            across = sees(x + lane // 4 % 4, left + column, X, S.kx) & (key < (S.ky + 3) * (S.kx + 3))
            for half in gl.static_range(2):
                word |= (across & sees(y + lane // 16 + 2 * half, top + row, Y, S.ky)).to(gl.int32) << (4 * half + i)
        store_word(table + 128 * step, word)


@jit
def _fetch_frame(frame, job, S: gl.constexpr):
    """A frame outside the grid stands for the one that a window gains by sliding inward."""
    thread, target = thread_index(), job.frames + (frame & 1) * 2 * S.frame_bytes
    frame = min(frame + gl.where(frame < 0, S.kt, gl.where(frame >= job.T, -S.kt, 0)), job.T - 1)
    for first in gl.static_range(0, S.columns, 4 * S.warps):
        column = first + (thread >> 3)
        if column < min(S.columns, job.X):
            for i in gl.static_range(2):
                pointer, t_stride, y_stride, x_stride = job.v if i else job.k
                pointer = moved(pointer + frame * t_stride + (thread & 7) * 16, column, x_stride)
                for row in gl.static_range(S.rows):
                    # The swizzle repeats every eight rows or sooner, which leaves few addresses to work out.
                    vector = row * S.columns % 8 + column
                    address = target + piece_offset(vector, thread) + (i * S.frame_bytes + row * S.columns // 8 * 1024)
                    copy_piece(address, pointer, True if row < S.ky else row < job.Y)
                    pointer = moved(pointer, 1, y_stride)


@jit
def _fetch_queries(frame, job):
    pointer, t_stride, y_stride, x_stride = job.q
    thread = thread_index()
    column = thread >> 3 & 3
    pointer = moved(
        pointer + min(frame, job.T - 1) * t_stride + (thread & 7) * 16, min(job.x + column, job.X - 1), x_stride
    )
    for row in gl.static_range(4):
        address = job.staging + piece_offset(row % 2 * 4 + column, thread) + row // 2 * 1024
        copy_piece(address, moved(pointer, min(job.y + row, job.Y - 1), y_stride), True)


@jit
def _lane_sums(tile):
    """Adds up what each thread holds of a row."""
    return gl.sum(gl.sum(tile.reshape(tile.shape[0], 16, tile.shape[2] // 8, 4, 2), 4), 2)


@jit
def _admit(frame, end, job, S: gl.constexpr):
    """The state of the staged queries, which are those of `frame`. Starts copying the warp's next."""
    thread = thread_index()
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [S.warps, 1, 1], [1, 16, 8])
    await_copies()
    sync_warp()
    first = job.staging + piece_offset(thread & 15, thread >> 4 & 1)
    queries = as_words(load_matrices(_addresses(first, gl.DotOperandLayout(0, PRODUCT, 2), S)))
    sync_warp()
    if frame + S.groups < end:
        _fetch_queries(frame + S.groups, job)
    sums = _lane_sums(gl.zeros([S.warps, 16, 16], gl.float32, PRODUCT))
    top = gl.full([S.warps, 16], -math.inf, gl.float32, gl.SliceLayout(2, PRODUCT))
    return queries, gl.zeros([S.warps, 16, 64], gl.float32, PRODUCT), sums, top


@jit
def _step(queue, word, keys_at, scale, CAREFUL: gl.constexpr, S: gl.constexpr):
    """16 keys, for every frame of queries."""
    PRODUCT: gl.constexpr = queue[0][1].type.layout
    LEFT: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, PRODUCT, 2)
    keys = load_matrices_crosswise(_addresses(word >> 16 & 0xFFF0, LEFT, S) + keys_at)
    keys = gl.convert_layout(keys.permute(0, 2, 1), RIGHT, assert_trivial=True)
    values = load_matrices_transposed(_addresses(word >> 4 & 0xFFF0, RIGHT, S) + (keys_at + S.frame_bytes))
    zeros, column = gl.zeros([S.warps, 16, 16], gl.float32, PRODUCT), _along(16, 2, PRODUCT)
    visible = word & (1 << (_along(16, 1, PRODUCT) // 8 * 4 + column // 8 * 2 + column % 2)) != 0
    bias, scores, advanced = gl.where(visible, zeros, -math.inf), (), ()
    for i in gl.static_range(len(queue)):
        scores += (mma_v2(as_halves(queue[i][0]), keys, zeros),)
    for i in gl.static_range(len(queue)):
        queries, total, sums, top = queue[i]
        if CAREFUL:
            masked = gl.where(visible, scores[i] * scale, -math.inf)
            top, shift, decay = advance(top, gl.max(masked, 2))
            weights, total = gl.exp2(masked - shift[:, :, None]), total * decay[:, :, None]
            sums *= gl.convert_layout(decay, gl.SliceLayout(2, sums.type.layout))[:, :, None]
        else:
            weights = gl.exp2(scores[i] * scale + bias)
        total = mma_v2(gl.convert_layout(weights.to(gl.bfloat16), LEFT), values, total)
        advanced += ((queries, total, sums + _lane_sums(weights), top),)
    return advanced


@jit
def _turn(frame, last, job, S: gl.constexpr):
    """Waits for `frame`'s keys and values, and starts copying the next over the one before."""
    await_copies()
    sync_program()
    if frame < last:
        _fetch_frame(frame + 1, job, S)
    commit_copies()


@jit
def _attend(queue, frame, COUNT: gl.constexpr, last, job, CAREFUL: gl.constexpr, S: gl.constexpr):
    """To COUNT frames of keys from `frame` on."""
    for i in range(COUNT):
        _turn(frame + i, last, job, S)
        keys_at, word = job.frames + (frame + i & 1) * 2 * S.frame_bytes, load_word(job.table)
        if S.unrolled and len(queue) >= S.unrolled and not CAREFUL:
            for step in gl.static_range(S.steps):
                this, word = word, load_word(job.table + 128 * (step + 1))
                queue = _step(queue, this, keys_at, job.scale, CAREFUL, S)
        else:
            for step in range(job.steps):
                following = load_word(job.table + 128 * (step + 1))
                queue = _step(queue, word, keys_at, job.scale, CAREFUL, S)
                word = following
    return queue


@jit
def _finish(state, frame, end, job, S: gl.constexpr):
    """Stores a frame of results. Returns, for each thread's part of a row, whether it cannot be trusted."""
    pointer, t_stride, y_stride, x_stride = job.out
    total, sums = state[1], state[2]
    WIDE: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [S.warps, 1, 1], [2, 1, 0])  # whole sectors
    weight = gl.sum(sums, 2)
    by_row = gl.convert_layout(reciprocal(weight), gl.SliceLayout(2, total.type.layout), assert_trivial=True)
    rounded = gl.convert_layout((total * by_row[:, :, None]).to(gl.bfloat16), WIDE)
    row, column = job.y + _along(16, 1, WIDE) // 4, job.x + _along(16, 1, WIDE) % 4
    rows = moved(moved(pointer + frame * t_stride, row, y_stride), column, x_stride).to(gl.pointer_type(gl.bfloat16))
    pointers = (gl.multiple_of(rows, [16, 16, 16]) + _along(64, 2, WIDE)).broadcast_to(rounded.shape)
    gl.store(pointers, rounded, (frame < end) & (row < job.Y) & (column < job.X))
    sizes = gl.convert_layout(_lane_sums(gl.abs(total)), sums.type.layout, assert_trivial=True) + weight[:, :, None]
    sound = (weight[:, :, None] > SMALLEST_SUM) & (sizes < LARGEST_SUM)
    store_word(job.flag, 1, ~sound & (frame < end) & (job.y < job.Y) & (job.x < job.X))


@jit
def _must_repeat(job):
    sync_program()
    return in_whole_warp(load_word(job.flag) != 0)


@jit
def _run(first, end, group, job, DEPTH: gl.constexpr, CAREFUL: gl.constexpr, S: gl.constexpr):
    """The frames from `first` to `end`. They are at most DEPTH x GROUPS, unless the window is exactly that deep."""
    G: gl.constexpr = S.groups
    rounds = gl.cdiv(end - first, G) - DEPTH + 1 if S.kt == DEPTH * G else 1
    keys = first - S.kt // 2
    last, frame = keys + (rounds + DEPTH - 1) * G + S.kt - 2, first + group
    sync_program()
    _fetch_queries(frame, job)
    _fetch_frame(keys, job, S)
    commit_copies()
    if G > 1:
        for each in range(keys, keys + group):
            _turn(each, last, job, S)
    keys, queue = keys + group, ()
    for i in gl.static_range(DEPTH - 1):
        queue = _attend(queue + (_admit(frame + i * G, end, job, S),), keys, G, last, job, CAREFUL, S)
        keys += G
    FULL: gl.constexpr = S.kt - (DEPTH - 1) * G
    for _round in range(rounds):
        full = _attend(queue + (_admit(frame + (DEPTH - 1) * G, end, job, S),), keys, FULL, last, job, CAREFUL, S)
        _finish(full[0], frame, end, job, S)
        queue, keys, frame = full[1:], keys + FULL, frame + G
    for i in gl.static_range(DEPTH - 1):
        queue = _attend(queue, keys + i * G, G, last, job, CAREFUL, S)
        _finish(queue[0], frame + i * G, end, job, S)
        queue = queue[1:]
    if G > 1:
        for each in range(keys + (DEPTH - 1) * G, last + 1):
            _turn(each, last, job, S)


@jit
def _walk(pointer, sequence, head, top, left, b_stride, t_stride, y_stride, x_stride, h_stride):
    """An address, and its strides along the grid in bytes. The kernel is given them in units of 16."""
    offset = sequence * b_stride + head * h_stride + top * y_stride + left * x_stride
    return pointer.to(gl.int64) + offset * 16, t_stride * 16, y_stride.to(gl.int32) * 16, x_stride.to(gl.int32) * 16


@jit(do_not_specialize=[*STRIDES, "T", "Y", "X", "H", "runs", "together", "band"])
def neighborhood_march_kernel(
    q, k, v, out,
    q_b: gl.int64, q_t: gl.int64, q_y: gl.int64, q_x: gl.int64, q_h: gl.int64,
    k_b: gl.int64, k_t: gl.int64, k_y: gl.int64, k_x: gl.int64, k_h: gl.int64,
    v_b: gl.int64, v_t: gl.int64, v_y: gl.int64, v_x: gl.int64, v_h: gl.int64,
    o_b: gl.int64, o_t: gl.int64, o_y: gl.int64, o_x: gl.int64, o_h: gl.int64,
    T, Y, X, H, scale, runs, together, band, S: gl.constexpr,
):  # fmt: skip
    memory = gl.allocate_shared_memory(gl.int32, [S.bytes // 128, 1, 32], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    row_tiles, column_tiles = gl.cdiv(Y, 4 * S.down), gl.cdiv(X, 4 * S.across)
    rest, head = gl.program_id(0) // together, gl.program_id(0) % together
    rest, tile = rest // (row_tiles * column_tiles), rest % (row_tiles * column_tiles)
    rest, run = rest // runs, rest % runs
    sequence, head = rest // (H // together), head + rest % (H // together) * together
    row_tile, column_tile = grouped_tile(tile, row_tiles, column_tiles, band)
    if S.kt == S.depth * S.groups:
        first = run * (T // runs) + min(run, T % runs)
        end = first + T // runs + (run < T % runs)
    else:
        first = run * S.depth * S.groups
        end = min(first + S.depth * S.groups, T)

    thread, base = thread_index(), shared_base()
    warp, y, x = warp_index(), row_tile * 4 * S.down, column_tile * 4 * S.across
    halo_corner = (max(min(y - S.ky // 2, Y - S.rows), 0), max(min(x - S.kx // 2, X - S.columns), 0))
    corner = (y + warp // S.across % S.down * 4, x + warp % S.across * 4)
    group = warp // (S.down * S.across) if S.groups > 1 else 0
    table = base + 4 * S.frame_bytes + warp * S.steps * 128 + thread % 32 * 4
    staging = base + 4 * S.frame_bytes + S.warps * S.steps * 128 + warp * 16 * VECTOR
    _write_table(table, thread % 32, corner, halo_corner, Y, X, S)
    job = Share(
        base + S.bytes - 128, base, table, staging, T, Y, X, corner[0], corner[1],
        _walk(q, sequence, head, 0, 0, q_b, q_t, q_y, q_x, q_h), _walk(k, sequence, head, halo_corner[0], halo_corner[1], k_b, k_t, k_y, k_x, k_h),
        _walk(v, sequence, head, halo_corner[0], halo_corner[1], v_b, v_t, v_y, v_x, v_h), _walk(out, sequence, head, 0, 0, o_b, o_t, o_y, o_x, o_h), scale,
        gl.where(in_whole_warp((corner[0] < Y) & (corner[1] < X)), S.steps, 1),
    )  # fmt: skip
    FLAG: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [S.warps, 1], [1, 0])
    memory.index(S.bytes // 128 - 1).store(gl.zeros([1, 32], gl.int32, FLAG))
    _run(first, end, group, job, S.depth, False, S)
    if _must_repeat(job):
        for frame in range(first, end, S.groups):
            _run(frame, min(frame + S.groups, end), group, job, 1, True, S)
    memory._keep_alive()


def launch(problem: Problem, plan: Plan, t: Any) -> Launch:
    layout = March._make(map(gl.constexpr, march(problem.window, plan)))
    return Launch(
        neighborhood_march_kernel,
        (program_count(problem, plan), 1, 1),
        (*arguments(t, 8), run_count(problem, plan), math.gcd(problem.heads, plan.together), plan.band, layout),
        {"num_warps": plan.warps},
    )
