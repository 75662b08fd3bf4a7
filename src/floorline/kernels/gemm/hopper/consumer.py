# mypy: allow-untyped-defs
"""The cluster kernel's products. Each of one or two warpgroups owns BLOCKS blocks of 64 rows."""

from typing import Any, NamedTuple

from floorline.kernels.gemm import tiling
from floorline.kernels.gemm.hopper import accumulator, addends, epilogue, pipeline, producer
from floorline.kernels.gemm.hopper.accumulator import CHUNK, block_chunks
from floorline.kernels.gemm.hopper.epilogue import Region
from floorline.kernels.gemm.hopper.pipeline import ROW_BYTES
from floorline.kernels.gemm.hopper.schedule import work_at
from floorline.kernels.parts import ptx, ptx_cluster, ptx_gemm
from floorline.kernels.runtime.gluon import gl, griddep_wait, jit

SPLIT_CHUNKS = gl.constexpr(tiling.MAX_SPLIT_COLUMNS // CHUNK.value)
LAG_BARRIER = gl.constexpr(6)


class Reader(NamedTuple):
    rows_at: Any  # in the first stage, counted in 16 bytes
    columns_at: Any
    releases: Any  # true in one thread of a warp


@jit
def _multiply_steps(
    first, end, stage, phase, width, reader, s,
    LEAST: gl.constexpr, MOST: gl.constexpr, BLOCKS: gl.constexpr, DTYPE: gl.constexpr,
):  # fmt: skip
    """Find the loop for `width` by bisection, and run its steps: one or more. No wgmma is in flight at a branch."""
    MIDDLE: gl.constexpr = (LEAST + MOST) // 16 * 8
    if LEAST == MOST:
        gl.assume(first < end)
        previous = pipeline.empty(0)
        for step in range(first, end):
            ptx.mbarrier_wait(pipeline.full(stage), phase)
            offset = stage * (pipeline.stage_bytes(s) >> 4)
            accumulator.multiply(reader.rows_at + offset, reader.columns_at + offset, step > 0, MOST, BLOCKS, DTYPE)
            accumulator.wait(1)
            ptx.mbarrier_arrive_if(previous, reader.releases & (step > first))
            previous = pipeline.empty(stage)
            stage, phase = pipeline.advance(stage, phase, s)
        accumulator.wait(0)
        ptx.mbarrier_arrive_if(previous, reader.releases)
    elif width <= MIDDLE:
        stage, phase = _multiply_steps(first, end, stage, phase, width, reader, s, LEAST, MIDDLE, BLOCKS, DTYPE)
    else:
        stage, phase = _multiply_steps(first, end, stage, phase, width, reader, s, MIDDLE + 8, MOST, BLOCKS, DTYPE)
    return stage, phase


@jit
def _store(C, stride, cursor, width, region, staging, s, BLOCKS: gl.constexpr):
    CHUNKS: gl.constexpr = block_chunks(BLOCKS)
    for block in gl.static_range(BLOCKS):
        if block:
            region = Region(region.row + 64, region.first_row, region.column, region.column_end)
            cursor = epilogue.piece_cursor(C, stride, region, s, s.swapped != 0)
        if s.swapped != 0:
            epilogue.store_block(cursor, width, staging, block * CHUNKS, CHUNKS, C.dtype.element_ty, True)
        else:
            epilogue.store_block(cursor, width, staging, block * CHUNKS, CHUNKS, C.dtype.element_ty, False)


@jit
def _multiply_tiles(warp, result, s, BLOCKS: gl.constexpr):
    DTYPE: gl.constexpr = result.C.dtype.element_ty
    SPLITS: gl.constexpr = gl.num_ctas()
    HOLDS: gl.constexpr = BLOCKS == 1 and SPLITS == 1
    CHUNKS: gl.constexpr = block_chunks(BLOCKS) if SPLITS == 1 else SPLIT_CHUNKS
    rows_before, ring = (warp >> 2) * BLOCKS * 64, pipeline.stage_address(0, s) & 0x3FFFF
    leader = (ptx.thread_index() & 31) == 0
    reader = Reader((ring + ROW_BYTES * rows_before) >> 4, (ring + ROW_BYTES * s.tile_rows) >> 4, leader)
    staging = epilogue.staging_at(pipeline.staging_address(warp), s)
    stage, phase, held_chunks, index = 0, 0, 0, gl.program_id(0)
    held = epilogue.piece_cursor(result.C, result.stride, Region(0, 0, 0, 0), s, s.swapped != 0)
    accumulator.clear(BLOCKS)
    griddep_wait()
    while index < s.count:
        work, later = work_at(index, s), index + gl.num_programs(0)
        row, steps = work.row + rows_before, pipeline.step_range(s)[1]
        # A warpgroup with no new rows only releases the stages: at the power limit, energy is time.
        width = gl.where((row + BLOCKS * 64 > work.first_new_row) & (row < s.rows), work.width, 0)
        column_end = gl.minimum(work.column + width, s.columns)
        region = Region(row + 16 * (warp & 3), work.first_new_row, work.column, column_end)
        bias = None if result.bias is None or SPLITS > 1 else addends.load_bias(result.bias, row, work, s)
        holds = (later < s.count) & HOLDS
        # One warpgroup finishes first if the tile is not held, so that its stores overlap the other's steps.
        lag = gl.where(holds, 0, s.lag)
        waits = (lag > 0) & (warp >= 4)
        # Each of the first steps is followed by a chunk of the tile before, while the other warpgroup multiplies.
        first, last_run = 0, held_chunks + waits.to(gl.int32)
        for run in range(last_run + 1):
            end = gl.where(run == last_run, steps, gl.minimum(gl.where(run < held_chunks, run + 1, steps), steps - lag))
            if waits & (run == last_run):
                ptx.named_barrier_sync(LAG_BARRIER, 256)
            if first < end:
                stage, phase = _multiply_steps(
                    first, end, stage, phase, width, reader, s, 0, CHUNK * CHUNKS, BLOCKS, DTYPE
                )
                first = end
            if HOLDS and run < held_chunks:
                words = accumulator.read_held(run)
                if s.swapped != 0:
                    epilogue.store_chunk(words, CHUNK * run, held, staging, True)
                else:
                    epilogue.store_chunk(words, CHUNK * run, held, staging, False)
        accumulator.wait(0)  # none is in flight, but without this, adding to the sums serialises the wgmmas
        if (lag > 0) & (warp < 4):
            ptx.named_barrier_arrive(LAG_BARRIER, 256)
        held_chunks = 0
        if SPLITS > 1:
            epilogue.sum_splits(pipeline.stage_address(s.stages, s), width, region, result, s, CHUNKS)
        else:
            if bias is not None:
                addends.add_bias(bias, warp, width, s, BLOCKS, DTYPE)
            if result.residual is not None:
                stage, phase = addends.add_residual(warp, width, stage, phase, s, BLOCKS, DTYPE)
            held = epilogue.piece_cursor(result.C, result.stride, region, s, s.swapped != 0)
            if HOLDS and holds:
                held_chunks = gl.cdiv(width, CHUNK)
            else:
                _store(result.C, result.stride, held, width, region, staging, s, BLOCKS)
        if HOLDS:
            accumulator.hold(DTYPE)  # on every path, so that the old words' registers are free above
        index = later


@jit
def consume(result, s, BLOCKS: gl.constexpr):
    # Through a shuffle, ptxas would often take the warp's index to differ by thread, and the whole mainloop with it.
    warp, consumers = ptx.redux_min(ptx.thread_index() >> 5), s.tile_rows // (16 * BLOCKS)
    for stage in gl.static_range(0, pipeline.MAX_STAGES, gl.num_warps()):
        ptx.mbarrier_init(pipeline.full(stage + warp), producer.WARPS)
        ptx.mbarrier_init(pipeline.empty(stage + warp), consumers)
    ptx.sync_cta()
    if gl.num_ctas() > 1:
        ptx_cluster.sync_cluster(True)
    if warp < consumers:
        _multiply_tiles(warp, result, s, BLOCKS)
    ptx_gemm.exit_thread()  # sooner than by Gluon's way out, which hands the registers back
