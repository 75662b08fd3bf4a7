# mypy: allow-untyped-defs
"""A frame of keys with the online softmax. The queue holds each half's frames together, the oldest first.

A half takes all its scores before any exponential, and so finds a maximum and rescales once a frame. The scores have
room since the newest frame has no sums yet and the halves take turns. ptxas would load many key blocks ahead and then
spill, so each block is a basic block of its own.
"""

# Gluon's tuples change length, and cannot be annotated.
# mypy: disable-error-code="assignment,misc"

import math
from dataclasses import dataclass

from floorline.kernels.neighborhood.hopper import common
from floorline.kernels.neighborhood.hopper.mma import halves
from floorline.kernels.neighborhood.hopper.mma.halves import BlockReader, Half, key_blocks
from floorline.kernels.parts import ptx
from floorline.kernels.parts.ptx import VECTOR
from floorline.kernels.parts.softmax import update_max
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit


@dataclass(frozen=True)
class Group:
    """Key blocks of one half, whose scores fit in the registers together."""

    half: int
    blocks: tuple[int, ...]
    last: bool  # of the half's groups


@constexpr_function
def _groups(kt: int, ky: int, kx: int, half: int) -> tuple[Group, ...]:
    seen = [i for i, block in enumerate(key_blocks(ky, kx)) if block.first_half <= half <= block.last_half]
    size = len(seen) if kt * len(seen) <= 15 else 6 // kt
    return tuple(Group(half, tuple(seen[i : i + size]), i + size >= len(seen)) for i in range(0, len(seen), size))


@jit
def _read_ahead(reader, stage, STEP: gl.constexpr, IS_V: gl.constexpr, GROUP: gl.constexpr, S: gl.constexpr):
    """Load the STEP-th of a group's planes, if it has so many. They are counted block by block."""
    fragments, offset, entry = reader
    if len(GROUP.blocks) * S.planes > STEP:
        fragments = halves.read_plane(stage, offset, IS_V if S.planes == 1 else STEP % 2, IS_V, S)
        if (STEP + 1) % S.planes == 0 and len(GROUP.blocks) * S.planes > STEP + 1:
            offset = ptx.ld_shared_u16(entry + 64 * GROUP.blocks[STEP // S.planes + 1])
    return BlockReader(fragments, offset, entry)


@jit
def _start_group(stage, warp, lane, IS_V: gl.constexpr, GROUP: gl.constexpr, S: gl.constexpr):
    entry = halves.table_entry(warp, lane, IS_V, S)
    return _read_ahead(
        BlockReader((), ptx.ld_shared_u16(entry + 64 * GROUP.blocks[0]), entry), stage, 0, IS_V, GROUP, S
    )


@jit
def _qk_group(frames, stage, warp, lane, never, GROUP: gl.constexpr, S: gl.constexpr):
    """Return the scores of one half's frames, as [block][frame][4]."""
    reader, blocks = _start_group(stage, warp, lane, 0, GROUP, S), ()
    for block in gl.static_range(len(GROUP.blocks)):
        scores = ()
        for plane in gl.static_range(S.planes):
            k, partial, scores = reader.fragments, scores, ()
            reader = _read_ahead(reader, stage, block * S.planes + plane + 1, 0, GROUP, S)
            for frame in gl.static_range(len(frames)):
                q = Half(*frames[frame]).q[8 * plane : 8 * plane + 8]
                scores += (halves.qk(q, k, partial[frame] if plane else ptx.zeros(4), S),)
        if block + 1 < len(GROUP.blocks):
            ptx.scheduling_barrier(never, stage)
        blocks += (scores,)
    return blocks


@jit
def _softmax(half, scores, lane, scale, FRAME: gl.constexpr, FRESH: gl.constexpr, GROUP: gl.constexpr, S):
    """Return one frame's half at its new maximum, and its probs for each block. A FRESH half has no sums to rescale."""
    masked, probs = (), ()
    for block in gl.static_range(len(scores)):
        mask = halves.block_mask(lane, GROUP.blocks[block], GROUP.half, S)
        for i in gl.static_range(4):
            masked += (gl.where(mask[i], scores[block][FRAME][i] * scale, -math.inf),)
    even, odd = masked[:2]
    for i in gl.static_range(2, len(masked), 2):
        even, odd = gl.maximum(even, masked[i]), gl.maximum(odd, masked[i + 1])
    max0, shift0, alpha0 = update_max(half.row_max[0], halves.reduce_keys(even, True))
    max1, shift1, alpha1 = update_max(half.row_max[1], halves.reduce_keys(odd, True))
    acc = half.acc if FRESH else halves.scale_acc(half.acc, alpha0, alpha1)
    row_sum = half.row_sum if FRESH else (half.row_sum[0] * alpha0, half.row_sum[1] * alpha1)
    for i in gl.static_range(0, len(masked), 4):
        shifted = (masked[i] - shift0, masked[i + 1] - shift1, masked[i + 2] - shift0, masked[i + 3] - shift1)
        operand, row_sum = halves.exp_and_sum(shifted, row_sum, S)
        probs += (operand,)
    return Half(half.q, acc, row_sum, (max0, max1)), probs


@jit
def _softmax_group(frames, scores, lane, scale, PUSHED: gl.constexpr, GROUP: gl.constexpr, S: gl.constexpr):
    """Return the frames, and their probs as [frame][block]. If PUSHED, the last frame has seen no key before."""
    rescaled, probs = (), ()
    for i in gl.static_range(len(frames)):
        half, own = _softmax(Half(*frames[i]), scores, lane, scale, i, PUSHED and i == len(frames) - 1, GROUP, S)
        rescaled += (half,)
        probs += (own,)
    return rescaled, probs


@jit
def _pv_group(frames, probs, stage, warp, lane, never, GROUP: gl.constexpr, S: gl.constexpr):
    """Return one half's frames with `probs`, which is [frame][block], times V added."""
    reader = _start_group(stage, warp, lane, 1, GROUP, S)
    for block in gl.static_range(len(GROUP.blocks)):
        for plane in gl.static_range(S.planes):
            if plane == 0:
                ptx.scheduling_barrier(never, stage)
            v, before, frames = reader.fragments, frames, ()
            reader = _read_ahead(reader, stage, block * S.planes + plane + 1, 1, GROUP, S)
            for frame in gl.static_range(len(before)):
                q, acc, row_sum, row_max = before[frame]
                added = halves.pv(probs[frame][block], v, acc[4 * plane : 4 * plane + 4], S)
                frames += (Half(q, acc[: 4 * plane] + added + acc[4 * plane + 4 :], row_sum, row_max),)
    ptx.scheduling_barrier(never, stage)
    return frames


@jit
def _attend(frames, kv_count, stage, warp, lane, scale, HALF: gl.constexpr, PUSH: gl.constexpr, S):
    """Attend to one frame of keys with one half's frames. Return them, and the stage that holds V."""
    GROUPS: gl.constexpr = _groups(S.kt, S.ky, S.kx, HALF)
    v_stage, never = stage, ptx.vote_all(halves.opaque_false(lane, scale))
    for i in gl.static_range(len(GROUPS)):
        scores = _qk_group(frames, stage, warp, lane, never, gl.constexpr(GROUPS[i]), S)
        if S.planes == 2 and GROUPS[i].last:
            common.consumer_release(kv_count, S)
        frames, probs = _softmax_group(frames, scores, lane, scale, PUSH and i == 0, gl.constexpr(GROUPS[i]), S)
        if S.planes == 2 and i == 0:
            v_stage = common.consumer_wait(kv_count + 1, S)
        frames = _pv_group(frames, probs, v_stage, warp, lane, never, gl.constexpr(GROUPS[i]), S)
    return frames, v_stage


@jit
def advance(queue, kv_count, t, warp, lane, work, params, PUSH: gl.constexpr, POP: gl.constexpr, S):
    """Consume one frame of keys. `t` is the frame of the queries that are popped."""
    HALVES: gl.constexpr = S.patch_rows // 2
    QUEUED: gl.constexpr = len(queue) // HALVES
    stage, new_queue = common.consumer_wait(kv_count, S), ()
    for half in gl.static_range(HALVES):
        frames = queue[half * QUEUED : (half + 1) * QUEUED]
        if PUSH:
            frames += (halves.load_half(halves.q_buffer(stage, ptx.warp_index(), S) + half * 8 * VECTOR, lane, S),)
        frames, v_stage = _attend(frames, kv_count, stage, warp, lane, params.scale, half, PUSH, S)
        if POP:
            ptx.sync_warp()
            halves.store_half(Half(*frames[0]), halves.q_buffer(v_stage, ptx.warp_index(), S) + half * 8 * VECTOR, S)
            frames = frames[1:]
        new_queue += frames
    if POP:
        halves.store_patch(halves.q_buffer(v_stage, ptx.warp_index(), S), t, work, params, False, S)
    common.consumer_release(kv_count + S.planes - 1, S)
    return new_queue
