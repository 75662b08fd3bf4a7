# mypy: allow-untyped-defs
# mypy: disable-error-code="assignment,misc"
"""The producer warps. They work in pairs, each pair on every fourth or sixth step.

When the consumers have left a stage, each warp stores one chunk of the output that lies there, and loads one.
Then one warp solves the step, and the other scores it.
"""

from typing import Any, NamedTuple

from floorline.kernels.gdn_prefill.addressing import gates
from floorline.kernels.gdn_prefill.hopper import instructions as op
from floorline.kernels.gdn_prefill.hopper import stages
from floorline.kernels.gdn_prefill.hopper.solve import score, solve
from floorline.kernels.gdn_prefill.hopper.stages import CHUNK, STAGES, TILE, TOKENS_TILE, chunk_tokens
from floorline.kernels.parts import ptx
from floorline.kernels.parts.addressing import prefetch_l2
from floorline.kernels.runtime.gluon import gl, jit


class Tokens(NamedTuple):
    """A pointer to the CTA's part of token 0 in each tensor, or each one's stride between tokens."""

    q: Any
    k: Any
    v: Any
    a: Any
    b: Any
    output: Any


@jit
def _at(pointer, token, stride):
    """Return the address of a token, in one instruction."""
    return ptx.mad_wide(pointer.to(gl.int64), token, stride * (pointer.dtype.element_ty.primitive_bitwidth // 8))


@jit
def _piece(tiles, pointer, stride, start, lane, ROUND: gl.constexpr):
    """Return the token in the chunk, the shared address and the global one of the lane's 16 bytes of four tokens."""
    token = (lane >> 3) + 4 * ROUND
    shared = tiles + ptx.swizzle_128b((lane >> 3) + ROUND % 2 * 4, lane) + ROUND // 2 * 1024
    return token, shared, _at(pointer + (lane & 7) * 8, start + token, stride)


@jit
def _load(tiles, pointer, stride, start, count, pred, lane, HALVES: gl.constexpr, PITCH: gl.constexpr):
    """Start copying HALVES times 64 channels of a chunk. Tokens from `count` on become zeros."""
    for i in gl.static_range(4):
        token, shared, source = _piece(tiles, pointer, stride, start, lane, i)
        for half in gl.static_range(HALVES):
            op.cp_async_or_zeros(shared, half * PITCH, source, half * 128, token >= count, pred[half])


@jit
def _store_output(tiles, pointer, stride, start, count, pred, lane, HALVES: gl.constexpr):
    for half in gl.static_range(HALVES):
        words = ()
        for i in gl.static_range(4):
            words += (ptx.ld_shared_v4(_piece(tiles, pointer, stride, start, lane, i)[1] + half * TOKENS_TILE),)
        for i in gl.static_range(4):
            token, _, target = _piece(tiles, pointer, stride, start, lane, i)
            op.st_global(target + half * 128, words[i], pred[half] & (token < count))


@jit
def _load_gates(inputs, strides, start, count, lane):
    token, mask = start + lane, lane < count
    a, b = _at(inputs.a, token, strides.a).to(inputs.a.dtype), _at(inputs.b, token, strides.b).to(inputs.b.dtype)
    return gl.load(a, mask, 0), gl.load(b, mask, 0)


@jit
def prefetch(inputs, strides, start, count, rows, lane):
    """Fetch a chunk into L2. No line is asked for twice, since requests for one line queue."""
    token, half = start + (lane & 15), (lane >> 4) * 128
    if (lane & 15) < count:
        prefetch_l2(_at(inputs.k, token, strides.k) + half)
        prefetch_l2(_at(inputs.q, token, strides.q) + half)
        if half < 2 * rows:
            prefetch_l2(_at(inputs.v, token, strides.v) + half)
        prefetch_l2(gl.where(lane < 16, _at(inputs.a, token, strides.a), _at(inputs.b, token, strides.b)))


@jit
def producer(warp, run, inputs, strides, parameters, scale, rows, has_tokens, has_values, S: gl.constexpr):
    """Take this warp's chunks through the stages. Without `has_tokens` they are zeros, and without `has_values` V.

    `parameters` are the head's A_log and dt_bias.
    """
    HALVES: gl.constexpr = S.consumers // 4
    steps = stages.step_count(run)
    for turn in range(warp >> 1, steps + (STAGES if S.output else 0), S.producers // 2):
        step, chunk = ptx.fresh(turn), ptx.fresh(warp & 1)
        lane = ptx.thread_index() & 31  # What is derived from it would spill if it were kept from turn to turn.
        held = ((lane & 7) * 8 < rows, rows > 64)  # whether the CTA has the lane's channels of each 64 of V
        stage, before = stages.stage_of(step), step - STAGES
        smem = stages.Buffers(*[ptx.fresh(x) for x in stages.buffers(stage, S)])
        keys, v = smem.keys + chunk * TILE, smem.v + chunk * TILE
        start, in_step = chunk_tokens(run, step, 0)
        in_step = gl.where(has_tokens, in_step, 0)
        a, b = _load_gates(inputs, strides, start, in_step, lane)
        start, count = start + chunk * CHUNK, in_step - chunk * CHUNK
        if before >= 0:
            ptx.mbarrier_wait(stages.empty_barrier(stage, S), stages.parity(before))
        if step < steps:
            if S.narrow and (before < 0) & (step > 0):  # The first steps ask in turn, so step 0 has its tokens first.
                ptx.named_barrier_sync(step, 128)
            _load(keys, inputs.k, strides.k, start, count, (True, True), lane, 2, S.key_pitch)
            if S.output:
                _load(keys + TOKENS_TILE, inputs.q, strides.q, start, count, (True, True), lane, 2, S.key_pitch)
            ptx.cp_async_commit()
        if S.output and before >= 0:  # A lane reads the very bytes that it then loads over.
            _store_output(v, inputs.output, strides.output, *chunk_tokens(run, before, chunk), held, lane, HALVES)
        if step < steps:
            _load(v, inputs.v, strides.v, start, gl.where(has_values, count, 0), held, lane, HALVES, TOKENS_TILE)
            ptx.cp_async_commit()
            if S.narrow and step + 1 < gl.minimum(steps, STAGES):
                ptx.named_barrier_arrive(step + 1, 128)
            g, beta = gates(a, b, *parameters, lane < in_step)
            if ((warp ^ warp >> 2) & 1) == 0:  # so that each scheduler has warps of both kinds
                solve(smem, warp >> 1, g, beta, lane, S)
            else:
                score(smem, warp >> 1, g, scale, lane, S)
            ptx.cp_async_wait()
            ptx.fence_proxy_async()
            ptx.mbarrier_arrive(stages.full_barrier(stage, S))
