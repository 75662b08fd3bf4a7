"""A persistent kernel that walks a patch of queries along T, and loads each frame of the patch's halo once."""

import math
from typing import Any, NamedTuple

from floorline.kernels.neighborhood.geometry import STRIDES, arguments, window_start
from floorline.kernels.neighborhood.instructions import (
    VECTOR,
    as_halves,
    as_words,
    await_copies,
    barrier_arrive,
    barrier_init,
    await_older_copies,
    barrier_arrive_after_copies,
    barrier_wait,
    clear_piece,
    commit_copies,
    copy_piece,
    copy_piece_or_zeros,
    give_up_registers,
    hide,
    in_whole_warp,
    load_matrices,
    load_word,
    moved,
    piece_offset,
    reciprocal,
    settle,
    shared_base,
    store_word,
    sync_program,
    sync_warp,
    take_registers,
    thread_index,
    warp_index,
)
from floorline.kernels.neighborhood.plan import Plan, Problem, Relay, program_count, relay, run_count
from floorline.kernels.parts.softmax import advance
from floorline.kernels.parts.tiles import grouped_tile
from floorline.kernels.runtime.gluon import fence_async_shared, gl, jit, own_mma_wait, warpgroup_mma
from floorline.kernels.runtime.launch import Launch

BLOCK = gl.constexpr(64 * 128)  # bytes of 64 vectors
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [16, 1], [16, 64, 16]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, PRODUCT.value, 2))
SMALLEST_SUM = gl.constexpr(2.0**-80)  # weights under 2^-126 become zeros, which is then under 2^-46 of their sum
LARGEST_SUM = gl.constexpr(2.0**125)  # whose reciprocal is still a normal number


class Call(NamedTuple):
    q: Any  # a pointer and its five strides, in units of 16 bytes
    k: Any
    v: Any
    out: Any
    T: Any
    Y: Any
    X: Any
    H: Any
    scale: Any
    runs: Any
    together: Any
    band: Any
    count: Any


class Run(NamedTuple):
    """One patch of one head, over some frames."""

    sequence: Any
    head: Any
    first: Any
    end: Any
    own: Any  # its first row that no other patch stores
    y: Any
    x: Any


@jit
def _run(index, call, S: gl.constexpr):
    row_tiles, column_tiles = gl.cdiv(call.Y, S.side), gl.cdiv(call.X, S.side)
    index = index.to(gl.uint32)
    rest, head = index // call.together.to(gl.uint32), index % call.together.to(gl.uint32)
    tiles = (row_tiles * column_tiles).to(gl.uint32)
    rest, tile = rest // tiles, rest % tiles
    rest, part = (rest // call.runs.to(gl.uint32)).to(gl.int32), (rest % call.runs.to(gl.uint32)).to(gl.int32)
    head = head.to(gl.int32) + rest * call.together
    row_tile, column_tile = grouped_tile(tile.to(gl.int32), row_tiles, column_tiles, call.band)
    length, longer = call.T // call.runs, call.T % call.runs
    first, own = part * length + min(part, longer), row_tile * S.side
    y = min(own, call.Y - S.side) if S.halved else own
    return Run(head // call.H, head % call.H, first, first + length + (part < longer), own, y, column_tile * S.side)


@jit
def _origin(tensor, run, y, x):
    """The address of a vector in frame 0."""
    pointer, b_stride, _, y_stride, x_stride, h_stride = tensor
    return pointer.to(gl.int64) + 16 * (run.sequence * b_stride + run.head * h_stride + y * y_stride + x * x_stride)


@jit
def _bytes(stride):
    return stride.to(gl.int32) * 16


@jit
def _place(row, position, S: gl.constexpr):
    """In the patch, of one of the 16 queries of the warp at `position` in its warpgroup."""
    if S.side == 4:
        return row >> 2, row & 3
    else:
        return position + (row >> 3) * 4, row & 7


@jit
def _control(S: gl.constexpr):
    """Where the barriers, the flag and the masks are."""
    return shared_base() + (S.stages * (2 * S.blocks + 1) + 3) * BLOCK


@jit
def _masks(number, S: gl.constexpr):
    """The thread's first word for the program's `number`-th run. One of -1 has only zeros."""
    return _control(S) + 128 + gl.where(number < 0, 2, number & 1) * S.steps * 512 + (thread_index() & 127) * 4


@jit
def _write_masks(number, run, top, left, call, S: gl.constexpr):
    """For each step a word, whose bits say which of a thread's 32 scores count."""
    thread = thread_index() & 127
    upper, x = _place(thread >> 2 & 7, thread >> 5, S)
    lower = _place((thread >> 2 & 7) + 8, thread >> 5, S)[0]
    starts = (window_start(run.y + upper, call.Y, S.ky) - top, window_start(run.y + lower, call.Y, S.ky) - top)
    across = (1 << S.kx) - 1 << window_start(run.x + x, call.X, S.kx) - left
    for step in range(min(call.T - 1, 0), S.steps):  # from 0, but not unrolled, which would spill
        word = 0
        for i in gl.static_range(8):
            key = (64 * step + 8 * i + (thread & 3) * 2).to(gl.uint32)
            pair = across >> (key % S.columns).to(gl.int32) & 3
            for half in gl.static_range(2):
                seen = key // S.columns - starts[half].to(gl.uint32) < S.ky
                word |= gl.where(seen, pair, 0) << 4 * i + 2 * half
        store_word(_masks(number, S) + 512 * step, word)


@jit
def _copy_frame(target, source, y_stride, top, call, VALUES: gl.constexpr, S: gl.constexpr):
    """Eight threads take each column. Keys past the last whole block share one more with such values."""
    thread = thread_index() & 127
    column = thread >> 3
    for row in gl.static_range(S.rows):
        # The swizzle repeats every eight rows or sooner, which leaves few addresses to work out.
        address = target + piece_offset(row * S.columns % 8 + column, thread)
        address += VALUES * S.blocks * BLOCK + row * S.columns // 8 * 1024
        if (row + 1) * S.columns > 64 * S.blocks:
            beyond = row * S.columns + column >= 64 * S.blocks
            address += gl.where(beyond, 16 * VECTOR if VALUES else S.blocks * BLOCK, 0)
        if S.halved * (S.ky // 2) <= row and row < S.ky:
            copy_piece(address, source, True)
        else:
            copy_piece_or_zeros(address, source, (top + row).to(gl.uint32) >= call.Y.to(gl.uint32))
        source = moved(source, 1, y_stride)


@jit
def _produce(call, count, S: gl.constexpr):
    number = 0
    for index in range(gl.program_id(0), call.count, gl.num_programs(0)):
        run = _run(index, call, S)
        top = run.y - S.ky // 2 if S.halved else max(min(run.y - S.ky // 2, call.Y - S.rows), 0)
        left = max(min(run.x - S.kx // 2, call.X - S.columns), 0)
        thread = thread_index() & 127
        column = min(left + (thread >> 3), call.X - 1)
        keys = _origin(call.k, run, top, column) + (thread & 7) * 16
        values = _origin(call.v, run, top, column) + (thread & 7) * 16
        for turn in range(run.end - run.first + S.kt - 1):
            # A frame outside the grid stands for the one that a window gains by sliding inward.
            frame = run.first - S.kt // 2 + turn
            frame += gl.where(frame < 0, S.kt, gl.where(frame >= call.T, -S.kt, 0))
            stage = count % S.stages
            target = shared_base() + stage * (2 * S.blocks + 1) * BLOCK
            barrier_wait(_control(S) + 16 * stage + 8, ~(count // S.stages) & 1)
            if thread_index() & 127 < 8 * S.columns:
                _copy_frame(target, keys + frame * 16 * call.k[2], _bytes(call.k[3]), top, call, 0, S)
                _copy_frame(target, values + frame * 16 * call.v[2], _bytes(call.v[3]), top, call, 1, S)
            if S.feed == 2:
                barrier_arrive_after_copies(_control(S) + 16 * stage)
            else:
                commit_copies()
            if turn == 0:
                _write_masks(number, run, top, left, call, S)
            if S.feed == 1:
                await_older_copies()
                fence_async_shared()
                sync_warp()
                if in_whole_warp((number > 0) | (turn > 0)):
                    barrier_arrive(_control(S) + 16 * ((count - 1) % S.stages))
            else:
                if S.feed == 0:
                    await_copies()
                    fence_async_shared()
                sync_warp()
                barrier_arrive(_control(S) + 16 * stage)
            count += 1
        number += 1
    commit_copies()
    await_copies()
    if S.feed == 1:
        fence_async_shared()
        sync_warp()
        barrier_arrive(_control(S) + 16 * ((count - 1) % S.stages))
    return count


@jit
def _indices(tile):
    """Its rows within their warp, and its columns."""
    LAYOUT: gl.constexpr = tile.type.layout
    rows, columns = gl.arange(0, 256, gl.SliceLayout(1, LAYOUT)), gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))
    return rows[:, None] % 16, columns[None, :]


@jit
def _lane_sums(tile):
    """Adds up what each thread holds of a row."""
    LAYOUT: gl.constexpr = gl.DistributedLinearLayout(
        [[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0], [64, 0], [128, 0]], [], [256, 4]
    )
    sums = gl.sum(gl.sum(tile.reshape(256, tile.shape[1] // 8, 4, 2), 3), 1)
    return gl.convert_layout(sums, LAYOUT, assert_trivial=True)


@jit
def _staging(S: gl.constexpr):
    return _control(S) - 3 * BLOCK + (thread_index() >> 5) * 16 * VECTOR


@jit
def _fetch_queries(source, frame, run, call, S: gl.constexpr):
    thread = thread_index()
    source += frame * 16 * call.q[2] + (thread & 7) * 16
    for i in gl.static_range(4):
        y, x = _place(4 * i + (thread >> 3 & 3), thread >> 5 & 3, S)
        vector = moved(source, min(run.y + y, call.Y - 1), _bytes(call.q[3]))
        vector = moved(vector, min(run.x + x, call.X - 1), _bytes(call.q[4]))
        copy_piece(_staging(S) + piece_offset(i % 2 * 4 + (thread >> 3 & 3), thread) + i // 2 * 1024, vector, True)
    commit_copies()


@jit
def _admit(source, frame, run, call, S: gl.constexpr):
    """The state of the staged queries, which are those of `frame`. Starts copying the warp's next."""
    thread = thread_index()
    await_copies()
    sync_warp()
    first = _staging(S) + piece_offset(thread & 15, thread >> 4 & 1)
    zeros = gl.zeros([256, 64], gl.int32, LEFT)
    queries = load_matrices(zeros + (first ^ _indices(zeros)[1] // 16 * 32))
    sync_warp()
    if in_whole_warp(frame + 3 * S.frames < run.end):
        _fetch_queries(source, frame + 3 * S.frames, run, call, S)
    total = gl.zeros([256, 64], gl.float32, PRODUCT)
    return as_words(queries), total, _lane_sums(total), gl.full([256], -math.inf, gl.float32, gl.SliceLayout(1, PRODUCT))


@jit
def _finish(state, target, frame, run, call, S: gl.constexpr):
    """Stores a frame of results, and raises the flag if one cannot be trusted."""
    total, sums = state[1], state[2]
    WIDE: gl.constexpr = gl.DistributedLinearLayout(  # four threads fill a sector
        [[0, 1], [0, 2], [0, 16], [0, 32], [8, 0]],
        [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0], [64, 0], [128, 0]],
        [],
        [256, 64],
    )
    weight = gl.sum(sums, 1)
    by_row = gl.convert_layout(reciprocal(weight), gl.SliceLayout(1, PRODUCT), assert_trivial=True)
    rounded = gl.convert_layout((total * by_row[:, None]).to(gl.bfloat16), WIDE)
    row, channel = _indices(rounded)
    y, x = _place(row, thread_index() >> 5 & 3, S)
    y, x = run.y + y, run.x + x
    rows = moved(moved(target + frame * 16 * call.out[2], y, _bytes(call.out[3])), x, _bytes(call.out[4]))
    pointers = gl.multiple_of(rows.to(gl.pointer_type(gl.bfloat16)), [16, 16]) + channel
    gl.store(pointers, rounded, (y >= run.own) & (y < call.Y) & (x < call.X))
    sound = (weight[:, None] > SMALLEST_SUM) & (_lane_sums(gl.abs(total)) + weight[:, None] < LARGEST_SUM)
    store_word(_control(S) + 64, 1, ~sound)


@jit
def _tile(memory, stage, STEP: gl.constexpr, VALUES: gl.constexpr, S: gl.constexpr):
    if STEP < S.blocks:
        return memory.index(stage * (2 * S.blocks + 1) + VALUES * S.blocks + STEP)
    else:
        return memory.index(stage * (2 * S.blocks + 1) + 2 * S.blocks).slice(16 * VALUES, 16)


@jit
def _scores(queries, memory, stage, STEP: gl.constexpr, S: gl.constexpr):
    KEYS: gl.constexpr = 64 if STEP < S.blocks else 16
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [16, 1], [16, KEYS, 16])
    left = gl.convert_layout(queries, gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)
    keys, zeros = _tile(memory, stage, STEP, 0, S).permute((1, 0)), gl.zeros([256, KEYS], gl.float32, LAYOUT)
    return warpgroup_mma(left, keys, zeros, use_acc=False, is_async=True)


@jit
def _in_reach(row, key, S: gl.constexpr):
    """Whether any thread can see the score that it holds in this register. The compiler knows, and skips the rest."""
    first = key // 8 * 8
    if S.halved:
        start = row // 8 * 4 * S.columns
        return (first + 8 > start) & (first < start + (S.ky + 3) * S.columns)
    else:
        return first + 0 * row < S.rows * S.columns


@jit
def _attend(state, masks, memory, stage, scale, CAREFUL: gl.constexpr, S: gl.constexpr):
    """To one frame."""
    AHEAD: gl.constexpr = 0 if CAREFUL else S.ahead
    words, total, sums, top = state
    queries = as_halves(words)
    pending = _scores(queries, memory, stage, 0, S)
    for step in gl.static_range(S.steps):
        word = load_word(masks + 512 * step)
        if AHEAD == 1:
            if step + 1 < S.steps:
                following = _scores(queries, memory, stage, step + 1, S)
            scores = own_mma_wait((1 if step + 1 < S.steps else 0) + (1 if step else 0), [pending])
        elif AHEAD == 2:
            scores = own_mma_wait(1 if step else 0, [pending])
        else:
            scores, total = own_mma_wait(0, [pending, total])
        row, key = _indices(scores)
        scores = hide(scores * scale, word >> key // 16 * 8)
        if CAREFUL:
            top, shift, decay = advance(top, gl.convert_layout(gl.max(scores, 1), top.type.layout, assert_trivial=True))
            scores -= gl.convert_layout(shift, gl.SliceLayout(1, scores.type.layout), assert_trivial=True)[:, None]
            total *= decay[:, None]
            sums *= gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
        nothing = gl.full(scores.shape, -(2**31), gl.int32, scores.type.layout).to(gl.float32, bitcast=True)  # x + -0 is x
        weights = gl.where(_in_reach(row, 64 * step + key, S), gl.exp2(scores), nothing)
        sums += _lane_sums(weights)
        settle(sums, masks, masks == 1)
        if AHEAD == 2 and step + 1 < S.steps:
            pending = _scores(queries, memory, stage, step + 1, S)
        rounded = gl.convert_layout(weights.to(gl.bfloat16), LEFT, assert_trivial=True)
        total = warpgroup_mma(rounded, _tile(memory, stage, step, 1, S), total, is_async=True)
        if step + 1 < S.steps:
            if AHEAD == 1:
                pending = following
            elif AHEAD == 0:
                pending = _scores(queries, memory, stage, step + 1, S)
    return words, own_mma_wait(0, [total]), sums, top


@jit
def _weights(scores, word, scale, STEP: gl.constexpr, S: gl.constexpr):
    row, key = _indices(scores)
    nothing = gl.full(scores.shape, -(2**31), gl.int32, scores.type.layout).to(gl.float32, bitcast=True)  # x + -0 is x
    weights = gl.exp2(hide(scores * scale, word >> key // 16 * 8))
    weights = gl.where(_in_reach(row, 64 * STEP + key, S), weights, nothing)
    return gl.convert_layout(weights.to(gl.bfloat16), LEFT, assert_trivial=True), _lane_sums(weights)


@jit
def _attend_quickly(state, masks, memory, stage, scale, S: gl.constexpr):
    """To one frame. The short last step goes with the first, which saves a wait."""
    words, total, sums, top = state
    queries = as_halves(words)
    if S.steps > S.blocks:
        short = _scores(queries, memory, stage, S.blocks, S)
    pending = _scores(queries, memory, stage, 0, S)
    if S.steps > S.blocks:
        word = load_word(masks + 512 * S.blocks)
        short_weights, more = _weights(own_mma_wait(1, [short]), word, scale, S.blocks, S)
        sums += more
    for step in gl.static_range(S.blocks):
        word = load_word(masks + 512 * step)
        scores = own_mma_wait((1 + (step == 1 and S.steps > S.blocks)) if step and S.ahead == 4 else 0, [pending])
        weights, more = _weights(scores, word, scale, step, S)
        sums += more
        settle(sums, masks, masks == 1)
        if S.ahead == 4 and step + 1 < S.blocks:
            pending = _scores(queries, memory, stage, step + 1, S)
        total = warpgroup_mma(weights, _tile(memory, stage, step, 1, S), total, is_async=True)
        if step == 0 and S.steps > S.blocks:
            total = warpgroup_mma(short_weights, _tile(memory, stage, S.blocks, 1, S), total, is_async=True)
        if S.ahead == 3 and step + 1 < S.blocks:
            pending = _scores(queries, memory, stage, step + 1, S)
    return words, own_mma_wait(0, [total]), sums, top


@jit
def _consume(call, memory, count, CAREFUL: gl.constexpr, S: gl.constexpr):
    SLOTS: gl.constexpr = 3 * S.frames
    number, order = 0, warp_index() >> 2
    for index in range(gl.program_id(0), call.count, gl.num_programs(0)):
        run = _run(index, call, S)
        source, target = _origin(call.q, run, 0, 0), _origin(call.out, run, 0, 0)
        length, lead = run.end - run.first, order * S.frames
        frame = run.first + lead + (thread_index() >> 5 & S.frames - 1)
        _fetch_queries(source, min(frame, run.end - 1), run, call, S)
        state = _admit(source, frame, run, call, S)
        # Some warp of the four has work in the turns from `lead` to `stop`.
        latest = length - 1 - lead
        stop = gl.where(latest < 0, 0, lead + latest // SLOTS * SLOTS + min(latest % SLOTS, S.frames - 1) + S.kt)
        for turn in range(length + S.kt - 1):
            stage = count % S.stages
            barrier_wait(_control(S) + 16 * stage, count // S.stages & 1)
            busy = (turn >= lead) & (turn < stop)
            if S.kt + S.frames - 1 < SLOTS:
                busy &= (turn - lead) % SLOTS < S.kt + S.frames - 1
            if in_whole_warp(busy):
                masks = _masks(gl.where(run.first + turn < frame, -1, number) if S.frames > 1 else number & 1, S)
                if S.ahead >= 3 and not CAREFUL:
                    state = _attend_quickly(state, masks, memory, stage, call.scale, S)
                else:
                    state = _attend(state, masks, memory, stage, call.scale, CAREFUL, S)
            barrier_arrive(_control(S) + 16 * stage + 8)
            if in_whole_warp((run.first + turn == frame + S.kt - 1) & (frame < run.end)):
                _finish(state, target, frame, run, call, S)
                frame += SLOTS
                state = _admit(source, frame, run, call, S)
            count += 1
        # The warpgroup that ends a run first begins the next.
        number, order = number + 1, (order + 2 * gl.cdiv(length, S.frames)) % 3
    return count


@jit
def _must_repeat(S: gl.constexpr):
    sync_program()
    return in_whole_warp(load_word(_control(S) + 64) != 0)


@jit(do_not_specialize=[*STRIDES, "T", "Y", "X", "H", "runs", "together", "band", "count"])
def neighborhood_relay_kernel(
    q, k, v, out,
    q_b: gl.int64, q_t: gl.int64, q_y: gl.int64, q_x: gl.int64, q_h: gl.int64,
    k_b: gl.int64, k_t: gl.int64, k_y: gl.int64, k_x: gl.int64, k_h: gl.int64,
    v_b: gl.int64, v_t: gl.int64, v_y: gl.int64, v_x: gl.int64, v_h: gl.int64,
    o_b: gl.int64, o_t: gl.int64, o_y: gl.int64, o_x: gl.int64, o_h: gl.int64,
    T, Y, X, H, scale, runs, together, band, count: gl.int32, S: gl.constexpr,
):  # fmt: skip
    STAGE: gl.constexpr = 2 * S.blocks + 1
    memory = gl.allocate_shared_memory(gl.bfloat16, [S.stages * STAGE + 4, 64, 64], gl.NVMMASharedLayout(128, 16, 2))
    call = Call(
        (q, q_b, q_t, q_y, q_x, q_h), (k, k_b, k_t, k_y, k_x, k_h), (v, v_b, v_t, v_y, v_x, v_h),
        (out, o_b, o_t, o_y, o_x, o_h), T, Y, X, H, scale, runs, together, band, count,
    )  # fmt: skip
    thread = thread_index()
    if thread < S.stages:
        barrier_init(_control(S) + 16 * thread, 132 if S.feed == 2 else 4)
        barrier_init(_control(S) + 16 * thread + 8, 12)
    if thread < 4 + S.steps * 96:
        clear_piece(_control(S) + 64 + 16 * thread)
    # The values past the halo's last have weights of 0, and must not be NaN.
    TAIL: gl.constexpr = S.steps - S.blocks
    if thread < (64 * S.blocks + 16 * TAIL - S.rows * S.columns) * 8:
        for i in gl.static_range(S.stages):
            clear_piece(shared_base() + (i * STAGE + 2 * S.blocks) * BLOCK + TAIL * 32 * VECTOR - 16 - 16 * thread)
    fence_async_shared()
    sync_program()
    if in_whole_warp(thread >= 384):
        give_up_registers(S.spare)
        turns = _produce(call, gl.to_tensor(0), S)
        if _must_repeat(S):
            _produce(call, turns, S)
    else:
        take_registers(S.spare)
        turns = _consume(call, memory, gl.to_tensor(0), False, S)
        if _must_repeat(S):
            _consume(call, memory, turns, True, S)


def launch(problem: Problem, plan: Plan, t: Any) -> Launch:
    constants, count = Relay._make(map(gl.constexpr, relay(problem.window, plan))), program_count(problem, plan)
    order = (run_count(problem, plan), math.gcd(problem.heads, plan.together), plan.band, count)
    return Launch(
        neighborhood_relay_kernel,
        (min(count, plan.programs), 1, 1),
        (*arguments(t, 8), *order, constants),
        {"num_warps": 16, "maxnreg": 128},
    )
