# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The streaming kernel's consumers. Each warpgroup takes 64 rows of a tile, and knows of its keys only what the
producer's messages say, so one mainloop serves every mask and cache.
"""

import math
from typing import Any, NamedTuple

from floorline.kernels.attention.hopper import config, softmax
from floorline.kernels.attention.hopper.config import buffer_of, consumer_release, consumer_wait, read_tile
from floorline.kernels.parts import ptx, wgmma
from floorline.kernels.parts.softmax import BF16_MAX, FP16_MAX, HEADROOM, HEADROOM_BITS, LOG2_E, finalize
from floorline.kernels.runtime.gluon import gl, jit

PINGPONG = gl.constexpr(8)  # the first of a named barrier for each consumer; Triton numbers its own from 0
LEAST_SCALE = gl.constexpr(1e-30)


class Scoring(NamedTuple):
    scale: Any  # in base 2, of a product or, under a soft cap, of its tanh
    cap_scale: Any  # None, or the factor inside the tanh
    window: Any
    sink: Any
    kv_limits: Any  # each query's, under a block-causal mask


class Outputs(NamedTuple):
    pointer: Any
    o_b: Any
    o_h: Any
    o_t: Any
    lse: Any
    lse_b: Any
    lse_h: Any
    lse_t: Any
    lse_unit: Any
    workspace: Any
    partials_word: Any  # where the splits' results start in it, as `parts/split_kv.py` lays them out by tile
    lses_word: Any


@jit
def _tile_rows(warp, lane):
    return 16 * warp + (lane >> 2), 16 * warp + (lane >> 2) + 8


@jit
def _kv_limits(q_count, scoring, warp, lane, C: gl.constexpr):
    """Return how many leading keys each of the thread's rows may see."""
    first = read_tile(q_count, config.TOKEN, C)
    tokens = [first + row // C.pack for row in _tile_rows(warp, lane)]
    if C.block_causal:
        last = read_tile(q_count, config.Q_END, C) - 1
        return [gl.load(scoring.kv_limits + gl.minimum(token, last)) for token in tokens]
    else:
        diagonal = read_tile(q_count, config.DIAGONAL, C)
        return [token + diagonal for token in tokens]


@jit
def _start_qk(q_count, kv_count, warp, C: gl.constexpr):
    q = buffer_of(q_count, C.q) + (warp >> 2) * (64 * C.row_bytes)
    return wgmma.wgmma_ss(q, buffer_of(kv_count, C.k), C.rows, C.keys, C.head_size, C.row_bytes, C.dtype)


@jit
def _wait_k(kv_count, lane, C: gl.constexpr):
    """Wait for a block of K, and return the lane's part of its message."""
    consumer_wait(kv_count, C.k)
    return ptx.ld_shared_v2(config.block_message(kv_count, lane & 3, C))


@jit
def _finish_qk(
    scores, message, q_count, kv_count, is_last, limits, scoring, lane, PENDING: gl.constexpr, C: gl.constexpr
):
    """Wait for a block's scores, release what they were made of, and cap and mask them."""
    word, start = message
    limits = [limit - start for limit in limits]
    whole = (word == -1) & (limits[0] >= C.keys) & (limits[1] <= scoring.window)
    whole = ptx.vote_all(whole)
    scores = wgmma.wgmma_wait(scores, PENDING)
    consumer_release(kv_count, C.k)
    if not C.staged and is_last:
        consumer_release(q_count, C.q)
    if scoring.cap_scale is not None:
        scores = [ptx.tanh_approx(score * scoring.cap_scale) for score in scores]
    if not whole:
        scores = softmax.mask(scores, word, limits, scoring.window, lane)
    return scores


@jit
def _mainloop(q_count, kv_count, blocks, scoring, warp, lane, C: gl.constexpr):
    """Attend to a tile's blocks. Return its accumulator, normalised, and the `Lse` of each of the thread's rows."""
    message = _wait_k(kv_count, lane, C)
    scores = _start_qk(q_count, kv_count, warp, C)
    if C.staged and q_count > 0:
        wgmma.tma_store_wait_read()
        consumer_release(q_count - 1, C.q)
    limits, last = _kv_limits(q_count, scoring, warp, lane, C), kv_count + blocks - 1
    scores = _finish_qk(scores, message, q_count, kv_count, blocks == 1, limits, scoring, lane, 0, C)
    rows = softmax.first_rows(scores, scoring.scale)
    probs, rows = softmax.exponentials(scores, rows, C.summed_by_pv)
    p, acc = wgmma.pack_pairs(probs, C.dtype), ()
    for _ in gl.static_range(C.v_size // 2 + 4 * C.summed_by_pv):
        acc += (gl.to_tensor(0.0),)
    if blocks > 1:
        message = _wait_k(kv_count + 1, lane, C)

    for count in range(kv_count + 1, last + 1):  # K runs one block ahead of V
        if C.rows > 64:
            ptx.named_barrier_sync(PINGPONG + (warp >> 2), 256)
        scores = _start_qk(q_count, count, warp, C)
        consumer_wait(count - 1, C.v)
        acc = wgmma.wgmma_rs(acc, p, buffer_of(count - 1, C.v), C.row_bytes, C.dtype)
        if C.rows > 64:
            ptx.named_barrier_arrive(PINGPONG + ((warp >> 2) + 1) % (C.rows // 64), 256)
        scores = _finish_qk(scores, message, q_count, count, count == last, limits, scoring, lane, 1, C)
        grown, alphas = softmax.has_grown(scores, rows), (gl.to_tensor(1.0), gl.to_tensor(1.0))
        if grown:
            rows, alphas = softmax.follow_maxima(scores, rows, scoring.scale)

        # PV retires during the first half of the exponentials, so the probs can be packed during the second.
        early, rows = softmax.exponentials(scores[: C.keys // 4], rows, C.summed_by_pv)
        consumer_wait(count - 1, C.v)  # this passes at once, and its branch keeps ptxas from moving the next wait up
        acc = wgmma.wgmma_wait(acc, 0)
        consumer_release(count - 1, C.v)
        late, rows = softmax.exponentials(scores[C.keys // 4 :], rows, C.summed_by_pv)
        p = wgmma.pack_pairs(early + late, C.dtype)
        if count < last:
            message = _wait_k(count + 1, lane, C)
        if grown:
            acc = wgmma.scale_rows(acc, alphas)

    consumer_wait(last, C.v)
    acc = wgmma.wgmma_rs(acc, p, buffer_of(last, C.v), C.row_bytes, C.dtype)
    if C.summed_by_pv:
        acc = wgmma.wgmma_wait(acc, 0)
        consumer_release(last, C.v)
        sums = acc[C.v_size // 2], acc[C.v_size // 2 + 2]
    else:
        sums = softmax.whole_sum(rows[0]), softmax.whole_sum(rows[1])
    upper, lower = _tile_rows(warp, lane)
    upper_lse, upper_factor = _finalize(rows[0].raw_max, sums[0], upper, q_count, scoring, C)
    lower_lse, lower_factor = _finalize(rows[1].raw_max, sums[1], lower, q_count, scoring, C)
    if not C.summed_by_pv:
        acc = wgmma.wgmma_wait(acc, 0)
        consumer_release(last, C.v)
    if C.cache == "int8":  # bf16's range ends where fp32's does, so this cannot wait until the rows are normalised
        acc = softmax.clamp_rows(acc, [total * (HEADROOM * BF16_MAX) for total in sums])
    return wgmma.scale_rows(acc[: C.v_size // 2], (upper_factor, lower_factor)), (upper_lse, lower_lse)


@jit
def _fp8_mainloop(q_count, kv_count, blocks, scoring, warp, lane, C: gl.constexpr):
    """Run the mainloop with the tile's scale of K, which multiplies the products before any soft cap."""
    factor = read_tile(q_count, config.K_SCALE, C).to(gl.float32, bitcast=True)
    if scoring.cap_scale is None:
        scale = gl.where(scoring.scale * factor < LEAST_SCALE, LEAST_SCALE, scoring.scale * factor)
        scaled = Scoring(scale, None, scoring.window, scoring.sink, scoring.kv_limits)
    else:
        scaled = Scoring(scoring.scale, scoring.cap_scale * factor, scoring.window, scoring.sink, scoring.kv_limits)
    return _mainloop(q_count, kv_count, blocks, scaled, warp, lane, C)


@jit
def _finalize(raw_max, total, tile_row, q_count, scoring, C: gl.constexpr):
    """Return a row's `Lse`, and the factor that turns its accumulator into its result."""
    if C.has_dropped:
        total *= read_tile(q_count, config.V_SCALE, C).to(gl.float32, bitcast=True)
    row_max = gl.where(total == 0, -math.inf, raw_max * scoring.scale)
    if C.cache == "int8":  # the producer has multiplied the values by HEADROOM
        row_max, total = row_max + HEADROOM_BITS, total * HEADROOM
    if scoring.sink is None:
        lse, factor = finalize(row_max, total, None)
    else:  # the first split has it
        sink = gl.load(scoring.sink + read_tile(q_count, config.HEAD, C) + tile_row % C.pack).to(gl.float32) * LOG2_E
        lse, factor = finalize(row_max, total, gl.where(read_tile(q_count, config.SPLIT, C) == 0, sink, -math.inf))
    if C.cache == "fp8":
        factor *= read_tile(q_count, config.V_SCALE, C).to(gl.float32, bitcast=True)
    return lse, factor


@jit
def _exchange(first, second, lane, BIT: gl.constexpr):
    """Swap `second` in the lanes that lack BIT with `first` in those that have it."""
    has_bit = lane & BIT != 0
    received = ptx.shfl_idx(gl.where(has_bit, first, second), lane ^ BIT)
    return gl.where(has_bit, received, first), gl.where(has_bit, second, received)


@jit
def _store_row(words, ROW: gl.constexpr, target, valid, lane):
    """Store one of the thread's rows. Transposing within each quad of lanes gives a thread 16 bytes in a run."""
    GROUPS: gl.constexpr = len(words) // 2
    for first in gl.static_range(0, GROUPS, 4):
        a, b = _exchange(words[2 * first + ROW], words[2 * ((first + 1) % GROUPS) + ROW], lane, 1)
        c, d = _exchange(words[2 * ((first + 2) % GROUPS) + ROW], words[2 * ((first + 3) % GROUPS) + ROW], lane, 1)
        a, c = _exchange(a, c, lane, 2)
        b, d = _exchange(b, d, lane, 2)
        ptx.st_global(target + 8 * (lane & 3) + 8 * first, (a, b, c, d), valid & (first + (lane & 3) < GROUPS))


@jit
def _store_by_tma(words, buffer, tensor_map, batch, token, head, warp, lane, C: gl.constexpr):
    """Store the warp's 16 rows, through the place of its queries."""
    buffer += warp * (16 * C.row_bytes)
    CHUNK_BYTES: gl.constexpr = C.rows * C.row_bytes
    words += words[:2]  # an odd number of groups ends in padding
    for byte in gl.static_range(0, 2 * C.v_size, 32):
        offset = wgmma.swizzled((lane & 15) * C.row_bytes + byte % C.row_bytes + (lane & 16), C.row_bytes)
        ptx.stmatrix_x4(buffer + byte // C.row_bytes * CHUNK_BYTES + offset, words[byte // 8 : byte // 8 + 4])
    ptx.fence_proxy_async()
    ptx.sync_warp()
    for byte in gl.static_range(0, 2 * C.v_size, C.row_bytes):
        wgmma.tma_store_4d(buffer + byte // C.row_bytes * CHUNK_BYTES, tensor_map, (batch, token, head, byte // 2))
    wgmma.tma_store_commit()


@jit
def _store_partial(acc, lses, partial, valid, out, warp, lane, C: gl.constexpr):
    words = out.workspace.to(gl.pointer_type(gl.float32))
    for row in gl.static_range(2):
        place, values = partial * C.rows + _tile_rows(warp, lane)[row], softmax.of_row(acc, row)
        target = words + (out.partials_word + place * C.partial_width + 2 * (lane & 3))
        for i in gl.static_range(0, len(values), 2):
            ptx.st_global(target + 4 * i, values[i : i + 2], valid[row])
        terms = lses[row].row_max, lses[row].log_sum
        ptx.st_global(words + (out.lses_word + 2 * place), terms, valid[row])


@jit
def _epilogue(acc, lses, q_count, out, o_map, warp, lane, C: gl.constexpr):
    """Store a whole tile's output, or a split's partial result."""
    batch, head = read_tile(q_count, config.BATCH, C), read_tile(q_count, config.HEAD, C)
    first, q_end = read_tile(q_count, config.TOKEN, C), read_tile(q_count, config.Q_END, C)
    partial, rows = read_tile(q_count, config.PARTIAL, C), _tile_rows(warp, lane)
    valid = [first + row // C.pack < q_end for row in rows]
    if partial >= 0:
        _store_partial(acc, lses, partial, valid, out, warp, lane, C)
    else:
        if C.dtype == "f16":
            acc = softmax.clamp_rows(acc, (FP16_MAX, FP16_MAX))
        words, tokens = wgmma.pack_pairs(acc, C.dtype), [(first + row // C.pack).to(gl.int64) for row in rows]
        heads, warp_token = [(head + row % C.pack).to(gl.int64) for row in rows], first + 16 // C.pack * warp
        if C.staged and warp_token + 16 // C.pack <= q_end:  # TMA would write a ragged box over the next sequence
            _store_by_tma(words, buffer_of(q_count, C.q), o_map, batch, warp_token, head, warp, lane, C)
        elif warp_token < q_end:
            for i in gl.static_range(2):
                target = out.pointer + batch.to(gl.int64) * out.o_b + heads[i] * out.o_h + tokens[i] * out.o_t
                _store_row(words, i, target, valid[i], lane)
        if out.lse is not None:
            for i in gl.static_range(2):
                place = out.lse + batch.to(gl.int64) * out.lse_b + heads[i] * out.lse_h + tokens[i] * out.lse_t
                value = (lses[i].row_max + lses[i].log_sum) * out.lse_unit
                ptx.st_global(place, (value,), valid[i] & (lane & 3 == 0))


@jit
def consume(scoring, out, o_map, C: gl.constexpr):
    warp, lane = (ptx.redux_min(ptx.thread_index()) >> 5) - 4, ptx.thread_index() & 31
    if C.rows > 64 and warp >> 2 == C.rows // 64 - 1:
        ptx.named_barrier_arrive(PINGPONG, 256)  # consumer 0 goes first
    q_count, kv_count = gl.to_tensor(0), gl.to_tensor(0)
    consumer_wait(q_count, C.q)
    blocks = ptx.opaque(read_tile(q_count, config.BLOCKS, C))
    while blocks > 0:
        if C.cache == "fp8":
            acc, lses = _fp8_mainloop(q_count, kv_count, blocks, scoring, warp, lane, C)
        else:
            acc, lses = _mainloop(q_count, kv_count, blocks, scoring, warp, lane, C)
        _epilogue(acc, lses, q_count, out, o_map, warp, lane, C)
        q_count, kv_count = q_count + 1, kv_count + blocks
        consumer_wait(q_count, C.q)
        blocks = ptx.opaque(read_tile(q_count, config.BLOCKS, C))
    if C.rows > 64 and warp < 4:
        ptx.named_barrier_sync(PINGPONG, 256)  # take the last consumer's last arrival
    wgmma.tma_store_wait_read()
