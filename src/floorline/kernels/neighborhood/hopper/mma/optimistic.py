# mypy: allow-untyped-defs
"""A frame of keys with no maximum. The queue holds the upper and the lower Half of each frame, the oldest first."""

# Gluon's tuples change length, and cannot be annotated.
# mypy: disable-error-code="assignment,misc"

import math
from dataclasses import dataclass

from floorline.kernels.neighborhood.hopper import common
from floorline.kernels.neighborhood.hopper.mma import halves
from floorline.kernels.neighborhood.hopper.mma.halves import BlockReader, Half, key_blocks
from floorline.kernels.parts import ptx
from floorline.kernels.parts.ptx import VECTOR, swizzle_128b
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit


@dataclass(frozen=True)
class Step:
    block: int
    half: int
    loads: bool  # this half is the first that sees the block


@constexpr_function
def _steps(ky: int, kx: int) -> tuple[Step, ...]:
    return tuple(
        Step(i, half, half == block.first_half)
        for i, block in enumerate(key_blocks(ky, kx))
        for half in range(block.first_half, block.last_half + 1)
    )


@jit
def _new_reader(warp, lane, IS_V: gl.constexpr, S: gl.constexpr):
    entry = halves.table_entry(warp, lane, IS_V, S)
    return BlockReader((), ptx.ld_shared_u16(entry), entry)


@jit
def _read_block(reader, stage, BLOCK: gl.constexpr, IS_V: gl.constexpr, S: gl.constexpr):
    offset = reader.next_offset
    fragments = halves.read_plane(stage, offset, IS_V, IS_V, S)
    if len(key_blocks(S.ky, S.kx)) > BLOCK + 1:
        offset = ptx.ld_shared_u16(reader.entry + 64 * (BLOCK + 1))
    return BlockReader(fragments, offset, reader.entry)


@jit
def _softmax_pv(half, scores, mask, v, scale, S: gl.constexpr):
    """Return the half after 16 more keys, with no maximum."""
    masked = ()
    for i in gl.static_range(4):
        masked += (gl.fma(scores[i], scale, gl.where(mask[i], 0.0 - S.shift, -math.inf)),)
    probs, row_sum = halves.exp_and_sum(masked, half.row_sum, S)
    return Half(half.q, halves.pv(probs, v, half.acc, S), row_sum, half.row_max)


@jit
def _attend(queue, kv_count, stage, warp, lane, scale, S: gl.constexpr):
    """Attend to one frame of keys. A step's QK is issued before the last one's softmax, so as to run beside it.

    ptxas puts off whatever nothing waits for, and spills its operands. So stores that `never` happen ask for each
    step's row sums, and a step later for its last PV. Where kx <= 5 it also starts too much too early, unless a wait
    that passes at once divides the code.
    """
    STEPS: gl.constexpr = _steps(S.ky, S.kx)
    never = halves.opaque_false(lane, scale)
    k, v, next_scores = _new_reader(warp, lane, 0, S), _new_reader(warp, lane, 1, S), ()
    for step in gl.static_range(-1, len(STEPS)):
        scores, next_scores = next_scores, ()
        if step + 1 < len(STEPS):
            if STEPS[step + 1].loads:
                k = _read_block(k, stage, STEPS[step + 1].block, 0, S)
            for i in gl.static_range(0, len(queue), 2):
                q = Half(*queue[i + STEPS[step + 1].half]).q
                next_scores += (halves.qk(q, k.fragments, ptx.zeros(4), S),)
        if step >= 0:
            if STEPS[step].loads:
                v = _read_block(v, stage, STEPS[step].block, 1, S)
            mask, new = halves.block_mask(lane, STEPS[step].block, STEPS[step].half, S), ()
            for i in gl.static_range(len(queue)):
                if i % 2 == STEPS[step].half:
                    new += (_softmax_pv(Half(*queue[i]), scores[i // 2], mask, v.fragments, scale, S),)
                    ptx.st_shared_v2(stage, Half(*new[i // 2]).row_sum, never)
                if step > 0 and i == len(queue) - 2 + STEPS[step - 1].half:
                    ptx.st_shared_b32(stage, Half(*queue[i]).acc[3][0], never)
            # In one assignment, since Triton walks the whole of a tuple in each.
            queue = [new[i // 2] if i % 2 == STEPS[step].half else queue[i] for i in (0, 1, 2, 3, 4, 5)[: len(queue)]]
            if S.kx <= 5 and step == len(STEPS) // 2 - 1:
                common.consumer_wait(kv_count, S)
    return queue


@jit
def advance(queue, kv_count, t, warp, lane, work, params, PUSH: gl.constexpr, POP: gl.constexpr, S):
    """Consume one frame of keys. `t` is the frame of the queries that are popped."""
    stage = common.consumer_wait(kv_count, S)
    if PUSH:
        buffer, fresh_lane = halves.q_buffer(stage, ptx.warp_index(), S), ptx.thread_index() & 31
        queue += (halves.load_half(buffer, fresh_lane, S), halves.load_half(buffer + 8 * VECTOR, fresh_lane, S))
    queue = _attend(queue, kv_count, stage, warp, lane, params.scale, S)
    if POP:
        ptx.sync_warp()
        buffer = halves.q_buffer(stage, ptx.warp_index(), S)
        upper, lower = (
            halves.store_half(Half(*queue[0]), buffer, S),
            halves.store_half(Half(*queue[1]), buffer + 8 * VECTOR, S),
        )
        common.flag_out_of_range(work, common.is_out_of_range(max(upper, lower), S), S)
        halves.store_patch(buffer, t, work, params, True, S)
        queue = queue[2:]
    common.consumer_release(kv_count, S)
    return queue


@jit
def scores_are_small(kv_count, scale, S: gl.constexpr):
    """Guess from 8 queries and 16 keys of a work tile's first frame whether its softmax can do without a maximum."""
    stage, lane = common.consumer_wait(kv_count, S), ptx.opaque_lane()
    key = (lane >> 2 & 3) % S.ky * S.halo_columns + (lane & 3) % S.kx
    k = halves.read_plane(stage, swizzle_128b(key, lane >> 4), 0, 0, S)
    scores = halves.qk(halves.load_half(halves.q_buffer(stage, ptx.warp_index(), S), lane, S).q, k, ptx.zeros(4), S)
    largest = gl.maximum(gl.maximum(scores[0].abs(), scores[1].abs()), gl.maximum(scores[2].abs(), scores[3].abs()))
    return common.all_small(largest * scale, S)
