"""For deep windows: twelve warps hold the same 4 x 4 queries of twelve frames, and each changes frames on its own turn.

A `wgmma` takes 16 rows from each of four warps and does not care which frames they are. So a window of 11 a side visits
1.9 keys for each that it needs, where the best fixed tile of 64 queries visits 2.1, and one frame of keys serves the
whole program. A warp between frames, or past the last, gets a mask of zeros. The exponentials take as long as the
products, and the two overlap only in part.

Programs are persistent. A fourth warpgroup copies the frames, across the ends of runs.

    full[s]   its four warps arrive when their copies have landed; the others wait
    free[s]   each of those twelve arrives when its products have retired; the copiers wait

The roles part at a plain branch: `warp_specialize` would compile the products three times over, and spill.
"""

from floorline.kernels.neighborhood.geometry import STRIDES
from floorline.kernels.neighborhood.instructions import (
    VECTOR,
    afresh,
    as_halves,
    await_copies,
    barrier_arrive,
    barrier_init,
    barrier_wait,
    clear_piece,
    commit_copies,
    hide,
    in_whole_warp,
    keep_56_registers,
    load_word,
    shared_base,
    store_word,
    sync_program,
    sync_warp,
    take_152_registers,
    thread_index,
    warp_index,
)
from floorline.kernels.neighborhood.queries import admit, fetch, finish, indices, must_repeat, weigh, weigh_carefully
from floorline.kernels.neighborhood.runs import Call, Run, copy_column, key_frame, origin, run_at, seen, sight
from floorline.kernels.runtime.gluon import fence_async_shared, gl, jit, own_mma_wait, warpgroup_mma

SLOTS = gl.constexpr(12)
BLOCK = gl.constexpr(64 * 128)  # bytes of 64 vectors
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [16, 1], [16, 64, 16]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, PRODUCT.value, 2))
BY_WARP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [16, 1, 1], [1, 16, 8]))


@jit
def _full(stage, S: gl.constexpr):
    """The barrier's address. That of `free` follows."""
    return shared_base() + S.flag + 16 + 16 * stage


@jit
def _masks(which, S: gl.constexpr):
    """The thread's first word. Runs take tables 0 and 1 in turn, and table 2 is all zeros."""
    return shared_base() + S.table + which * S.steps * 128 + (thread_index() & 31) * 4


@jit
def _write_masks(which, run, call, S: gl.constexpr):
    """For each step a word, whose bits say which of a thread's 32 scores count. Each warp takes a step."""
    thread, view = thread_index() & 127, sight(run, run.top, run.left, call, S)
    if thread < 32 * S.steps:
        word = 0
        for i in gl.static_range(8):
            key = 64 * (thread >> 5) + 8 * i + (thread & 3) * 2
            word |= seen(view, key // S.columns, key % S.columns, S) << 4 * i
        store_word(_masks(which, S) + 128 * (thread >> 5), word)


@jit
def _produce(call, runs, count, S: gl.constexpr):
    """A stage is the keys in blocks of 64, then the values, then one block for up to 16 more of each."""
    which = 0
    for index in range(gl.program_id(0), runs, gl.num_programs(0)):
        run, thread = run_at(index, 0, call, S), thread_index() & 127
        x = min(run.left + (thread >> 3), call.X - 1)
        keys = origin(call.k, run, run.top, x) + (thread & 7) * 16
        values = origin(call.v, run, run.top, x) + (thread & 7) * 16
        for turn in range(run.end - run.first + S.kt - 1):
            frame, stage, column = key_frame(run, turn, call, S), count % S.stages, thread_index() >> 3 & 15
            target = shared_base() + stage * (2 * S.blocks + 1) * BLOCK
            barrier_wait(_full(stage, S) + 8, ~(count // S.stages) & 1)
            if column < S.columns:
                source = keys + frame * 16 * call.k[2]
                copy_column(target, source, column, call.k, call, 64 * S.blocks, S.blocks * BLOCK, S)
                source = values + frame * 16 * call.v[2]
                copy_column(target + S.blocks * BLOCK, source, column, call.v, call, 64 * S.blocks, 16 * VECTOR, S)
            commit_copies()
            if turn == 0:  # every run has two turns or more, so by now the one before last has ended
                _write_masks(which, run, call, S)
            await_copies()
            fence_async_shared()
            sync_warp()
            barrier_arrive(_full(stage, S))
            count += 1
        which ^= 1
    return count


@jit
def _by_warp(tile):
    return gl.convert_layout(tile.reshape(16, 16, tile.shape[1]), BY_WARP, assert_trivial=True)


@jit
def _whole(tile, LAYOUT: gl.constexpr):
    return gl.convert_layout(tile.reshape(256, tile.shape[2]), LAYOUT, assert_trivial=True)


@jit
def _tile(memory, stage, STEP: gl.constexpr, VALUES: gl.constexpr, S: gl.constexpr):
    if S.blocks > STEP:
        return memory.index(stage * (2 * S.blocks + 1) + VALUES * S.blocks + STEP)
    else:
        return memory.index(stage * (2 * S.blocks + 1) + 2 * S.blocks).slice(16 * VALUES, 16)


@jit
def _start_scores(queries, memory, stage, STEP: gl.constexpr, S: gl.constexpr):
    KEYS: gl.constexpr = 64 if S.blocks > STEP else 16
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [16, 1], [16, KEYS, 16])
    left = gl.convert_layout(queries, gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)
    keys, zeros = _tile(memory, stage, STEP, 0, S).permute((1, 0)), gl.zeros([256, KEYS], gl.float32, LAYOUT)
    return warpgroup_mma(left, keys, zeros, use_acc=False, is_async=True)


@jit
def _masked(scores, word, scale):
    scores = _by_warp(scores)
    return hide(scores * scale, word >> indices(scores)[1] // 16 * 8)


@jit
def _settle(sums, masks):
    """A store that never happens. ptxas would put off sums that nothing waits for, and spill their terms."""
    store_word(masks, sums, masks == 1)


@jit
def _attend(state, masks, memory, stage, scale, S: gl.constexpr):
    """To one frame. One wait serves a step's values and the next one's scores, and a short step joins the first."""
    SHORT: gl.constexpr = S.steps > S.blocks
    queries, total, sums = _whole(as_halves(state[0]), LEFT), _whole(state[1], PRODUCT), state[2]
    if SHORT:
        short = _start_scores(queries, memory, stage, S.blocks, S)
    pending = _start_scores(queries, memory, stage, 0, S)
    if SHORT:
        word = load_word(masks + 128 * S.blocks)
        last_weights, sums = weigh(_masked(own_mma_wait(1, [short]), word, scale), sums, S.keys - 64 * S.blocks)
    for step in gl.static_range(S.blocks):
        word = load_word(masks + 128 * step)
        scores = own_mma_wait(0, [pending])
        weights, sums = weigh(_masked(scores, word, scale), sums, S.keys - 64 * step)
        _settle(sums, masks)
        total = warpgroup_mma(_whole(weights, LEFT), _tile(memory, stage, step, 1, S), total, is_async=True)
        if step == 0 and SHORT:
            total = warpgroup_mma(
                _whole(last_weights, LEFT), _tile(memory, stage, S.blocks, 1, S), total, is_async=True
            )
        if step + 1 < S.blocks:
            pending = _start_scores(queries, memory, stage, step + 1, S)
    return state[0], _by_warp(own_mma_wait(0, [total])), sums, state[3]


@jit
def _attend_carefully(state, masks, memory, stage, scale, S: gl.constexpr):
    queries = _whole(as_halves(state[0]), LEFT)
    for step in gl.static_range(S.steps):
        scores = own_mma_wait(0, [_start_scores(queries, memory, stage, step, S)])
        weights, state = weigh_carefully(_masked(scores, load_word(masks + 128 * step), scale), state)
        _settle(state[2], masks)
        values = _tile(memory, stage, step, 1, S)
        total = warpgroup_mma(_whole(weights, LEFT), values, _whole(state[1], PRODUCT), is_async=True)
        state = (state[0], _by_warp(own_mma_wait(0, [total])), state[2], state[3])
    return state


@jit
def _consume(call, runs, memory, count, CAREFUL: gl.constexpr, S: gl.constexpr):
    which, order = 0, warp_index() >> 2
    for index in range(afresh(gl.program_id(0)), runs, gl.num_programs(0)):
        # The reciprocals of these divisors would otherwise hold a dozen registers.
        T, Y, X, H, cuts = afresh(call.T), afresh(call.Y), afresh(call.X), afresh(call.H), afresh(call.cuts)
        run = run_at(index, 0, Call(0, 0, 0, 0, T, Y, X, H, 0, cuts), S)
        source, target = origin(call.q, run, 0, 0), origin(call.out, run, 0, 0)
        length, lead = run.end - run.first, 4 * order
        frame = run.first + lead + (thread_index() >> 5 & 3)
        fetch(source, min(frame, run.end - 1), run, call, S)
        commit_copies()
        state = admit(source, frame + SLOTS, run, call, S)
        commit_copies()
        # Some warp of the four has work in the turns from `lead` to `stop`.
        latest = length - 1 - lead
        stop = gl.where(latest < 0, 0, lead + latest // SLOTS * SLOTS + min(latest % SLOTS, 3) + S.kt)
        for turn in range(length + S.kt - 1):
            stage = count % S.stages
            barrier_wait(_full(stage, S), count // S.stages & 1)
            busy = (turn >= lead) & (turn < stop)
            if S.kt + 3 < SLOTS:
                busy &= (turn - lead) % SLOTS < S.kt + 3
            if in_whole_warp(busy):
                masks = _masks(gl.where(run.first + turn < frame, 2, which), S)
                if CAREFUL:
                    state = _attend_carefully(state, masks, memory, stage, call.scale, S)
                else:
                    state = _attend(state, masks, memory, stage, call.scale, S)
            barrier_arrive(_full(stage, S) + 8)
            if in_whole_warp((run.first + turn == frame + S.kt - 1) & (frame < run.end)):
                here = Run(run.sequence, run.head, run.first, run.end, afresh(run.y), afresh(run.x), run.top, run.left)
                finish(state, target, frame, here, call, S)
                frame += SLOTS
                state = admit(source, frame + SLOTS, here, call, S)
                commit_copies()
            count += 1
        # The warpgroup that ends a run first begins the next.
        which, order = which ^ 1, (order + 2 * gl.cdiv(length, 4)) % 3
    return count


@jit(do_not_specialize=[*STRIDES, "T", "Y", "X", "H", "cuts", "runs"])
def neighborhood_relay_kernel(
    q, k, v, out,
    q_b: gl.int64, q_t: gl.int64, q_y: gl.int64, q_x: gl.int64, q_h: gl.int64,
    k_b: gl.int64, k_t: gl.int64, k_y: gl.int64, k_x: gl.int64, k_h: gl.int64,
    v_b: gl.int64, v_t: gl.int64, v_y: gl.int64, v_x: gl.int64, v_h: gl.int64,
    o_b: gl.int64, o_t: gl.int64, o_y: gl.int64, o_x: gl.int64, o_h: gl.int64,
    T, Y, X, H, scale, cuts, runs: gl.int32, S: gl.constexpr,
):  # fmt: skip
    memory = gl.allocate_shared_memory(gl.bfloat16, [S.bytes // BLOCK, 64, 64], gl.NVMMASharedLayout(128, 16, 2))
    call = Call(
        (q, q_b, q_t, q_y, q_x, q_h), (k, k_b, k_t, k_y, k_x, k_h), (v, v_b, v_t, v_y, v_x, v_h),
        (out, o_b, o_t, o_y, o_x, o_h), T, Y, X, H, scale, cuts,
    )  # fmt: skip
    thread = thread_index()
    store_word(shared_base() + S.flag, 0, thread == 0)
    if thread < S.stages:
        barrier_init(_full(thread, S), 4)
        barrier_init(_full(thread, S) + 8, SLOTS)
    store_word(_masks(2, S) + 128 * (thread >> 5), 0, thread < 32 * S.steps)
    # The values past the halo's last have weights of 0, and must not be NaN.
    SHORT: gl.constexpr = S.steps - S.blocks
    if thread < (64 * S.blocks + 16 * SHORT - S.keys) * 8:
        for i in gl.static_range(S.stages):
            end = shared_base() + (i * (2 * S.blocks + 1) + 2 * S.blocks) * BLOCK + SHORT * 32 * VECTOR
            clear_piece(end - 16 - 16 * thread)
    fence_async_shared()
    sync_program()
    if in_whole_warp(thread >= 32 * SLOTS):
        keep_56_registers()
        turns = _produce(call, runs, gl.to_tensor(0), S)
        if must_repeat(S):
            _produce(call, runs, turns, S)
    else:
        take_152_registers()
        turns = _consume(call, runs, memory, gl.to_tensor(0), False, S)
        if must_repeat(S):
            _consume(call, runs, memory, turns, True, S)
