"""The warps that carry some rows of a state through a sequence's chunks, and store the output.

The state stays in registers as an accumulator, and each result is the next product's operand without moving. The warps
divide it in one of two ways. By rows they never meet. By columns each has a quarter of the work on the serial path, and
they add up their products with the keys through shared memory once a chunk.
"""

from floorline.kernels.gdn_prefill.solve import CHUNK, ROUND
from floorline.kernels.gdn_prefill.tiles import along, as_left, load_tile, store_tile, transposed_as_right, zeros
from floorline.kernels.runtime.gluon import barrier, gl, jit, mbarrier, mma_v2

NARROW = gl.constexpr(gl.SwizzledSharedLayout(8, 4, 2, [1, 0]))  # for rows of 32 bytes


@jit
def _chunk_of(buffers, stage, INDEX: gl.constexpr):
    return buffers.index(stage).slice(INDEX * CHUNK, CHUNK)


@jit
def _advance(carried, ring, stage, exchange, scale, INDEX: gl.constexpr):
    """The state after one chunk, and the chunk's output. With an `exchange`, each warp has a term of that."""
    queries, keys, values, into_state, into_output, decays, _, _ = ring
    ROWS: gl.constexpr = carried.shape[1]
    TYPE: gl.constexpr = keys.dtype
    SUMS: gl.constexpr = carried.type.layout
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, 2)
    SPLIT: gl.constexpr = exchange is not None
    key, decay = _chunk_of(keys, stage, INDEX), _chunk_of(decays, stage, INDEX)
    rounded = carried.to(TYPE)
    recalled = mma_v2(as_left(rounded), load_tile(key.permute((1, 0)), RIGHT, 0 if SPLIT else None), zeros(ROWS, CHUNK))
    across = -decay.load(gl.SliceLayout(0, gl.SliceLayout(1, SUMS)))[None, :][:, None, :]
    down = scale * decay.load(gl.SliceLayout(0, gl.SliceLayout(2, SUMS)))[None, :][:, :, None]
    last = decay.slice(CHUNK - 1, 1).load(gl.SliceLayout(0, gl.SliceLayout(1, SUMS)))[None, :][:, None, :]
    wanted = load_tile(_chunk_of(values, stage, INDEX).permute((1, 0)), SUMS, None if SPLIT else 0)
    query = load_tile(_chunk_of(queries, stage, INDEX), LEFT, 1 if SPLIT else None)
    to_state = load_tile(_chunk_of(into_state, stage, INDEX).permute((1, 0)), RIGHT, None)
    to_output = load_tile(_chunk_of(into_output, stage, INDEX), LEFT, None)
    written = load_tile(key, RIGHT, 1 if SPLIT else None)
    result = mma_v2(query, transposed_as_right(rounded), zeros(CHUNK, ROWS))
    if SPLIT:
        store_tile(exchange[INDEX], recalled * across)
        barrier()
        terms = (
            load_tile(exchange[INDEX].slice(0, ROWS), SUMS, None) + load_tile(exchange[INDEX].slice(ROWS, ROWS), SUMS, None),
            load_tile(exchange[INDEX].slice(2 * ROWS, ROWS), SUMS, None) + load_tile(exchange[INDEX].slice(3 * ROWS, ROWS), SUMS, None),
        )
        residuals = terms[0] + terms[1] + wanted
    else:
        residuals = (wanted.to(gl.float32) + recalled * across).to(TYPE)
    updates = mma_v2(as_left(residuals), to_state, zeros(ROWS, CHUNK))
    carried = mma_v2(as_left(updates.to(TYPE)), written, carried * last)
    return carried, mma_v2(to_output, transposed_as_right(residuals), result * down)


@jit
def _store_output(output, stride, token, row, values, end, live):
    gl.store(output + token.to(gl.int64) * stride + row, gl.where(live, values, 0.0), token < end)


@jit
def _exchange(TYPE: gl.constexpr, ROWS: gl.constexpr):
    return gl.allocate_shared_memory(TYPE, [4 * ROWS, CHUNK], NARROW)


@jit
def carry_rounds(ring, state, new_state, output, output_stride, span, scale, SPLIT: gl.constexpr, POOLED: gl.constexpr):
    first, end, live, stored = span
    WARPS: gl.constexpr = gl.num_warps()
    STAGES: gl.constexpr = ring[0].shape[0]
    SIZE: gl.constexpr = ring[0].shape[2]
    TYPE: gl.constexpr = ring[0].dtype
    ROWS: gl.constexpr = ring[2].shape[2] // (1 if SPLIT else WARPS)
    COLUMNS: gl.constexpr = SIZE // (WARPS if SPLIT else 1)
    solved, free, carried = ring[6], ring[7], zeros(ROWS, COLUMNS)
    SUMS: gl.constexpr = carried.type.layout
    warp, kept = along(WARPS, 0, SUMS), live if POOLED else True
    cell = warp * (COLUMNS if SPLIT else ROWS * SIZE) + along(ROWS, 1, SUMS) * SIZE + along(COLUMNS, 2, SUMS)
    if state is not None:
        carried = gl.load(state + cell, live & (first < end), 0.0)
    if SPLIT:
        # A buffer for each chunk of a round, so that one barrier a chunk is enough.
        exchange = (_exchange(TYPE, ROWS), _exchange(TYPE, ROWS), _exchange(TYPE, ROWS), _exchange(TYPE, ROWS))
        terms = gl.allocate_shared_memory(gl.float32, [4 * ROUND, ROWS], gl.SwizzledSharedLayout(8, 32 // ROWS, ROWS // 8, [1, 0]))

    for turn in range(gl.cdiv(end - first, ROUND)):
        start, stage = first + turn * ROUND, turn % STAGES
        mbarrier.wait(solved.index(stage), turn // STAGES % 2)
        for i in gl.static_range(4):
            if i == 0 or start + i * CHUNK < end:
                if SPLIT:
                    carried, result = _advance(carried, ring, stage, exchange, scale, i)
                    store_tile(terms.slice(i * 4 * CHUNK, 4 * CHUNK), result)
                else:
                    carried, result = _advance(carried, ring, stage, None, scale, i)
                    token, row = start + i * CHUNK + along(CHUNK, 1, SUMS), warp * ROWS + along(ROWS, 2, SUMS)
                    _store_output(output, output_stride, token, row, result, end, kept)
        barrier()
        mbarrier.arrive(free.index(stage))
        if SPLIT:
            _store_sums(output, output_stride, terms, start, end, kept)
    gl.store(new_state + cell, gl.where(kept, carried, 0.0), stored)


@jit
def _store_sums(output, stride, terms, start, end, live):
    """Each warp adds up the four terms of one chunk's output."""
    ROWS: gl.constexpr = terms.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 128 // ROWS, ROWS // 4], [4, 1, 1], [2, 1, 0])
    sums = gl.sum(load_tile(terms, LAYOUT, 0).reshape(4, 4, CHUNK, ROWS), 1)
    token = start + along(4, 0, LAYOUT) * CHUNK + along(CHUNK, 1, LAYOUT)
    sums = gl.convert_layout(sums, LAYOUT, assert_trivial=True)
    _store_output(output, stride, token, along(ROWS, 2, LAYOUT), sums, end, live)
