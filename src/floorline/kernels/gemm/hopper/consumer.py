# mypy: allow-untyped-defs
"""The cluster kernel's products. Each of one or two warpgroups owns BLOCKS blocks of 64 rows."""

from typing import Any, NamedTuple

from floorline.kernels.gemm import tiling
from floorline.kernels.gemm.hopper import accumulator, epilogue, pipeline
from floorline.kernels.gemm.hopper.accumulator import CHUNK, block_chunks
from floorline.kernels.gemm.hopper.epilogue import Region
from floorline.kernels.gemm.hopper.pipeline import ROW_BYTES
from floorline.kernels.gemm.hopper.schedule import work_at
from floorline.kernels.parts import ptx, ptx_cluster, ptx_gemm
from floorline.kernels.runtime.gluon import gl, griddep_wait, jit

SPLIT_CHUNKS = gl.constexpr(tiling.MAX_SPLIT_COLUMNS // CHUNK.value)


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
            ptx_cluster.mbarrier_arrive_if(previous, reader.releases & (step > first))
            previous = pipeline.empty(stage)
            stage, phase = pipeline.advance(stage, phase, s)
        accumulator.wait(0)
        ptx_cluster.mbarrier_arrive_if(previous, reader.releases)
    elif width <= MIDDLE:
        stage, phase = _multiply_steps(first, end, stage, phase, width, reader, s, LEAST, MIDDLE, BLOCKS, DTYPE)
    else:
        stage, phase = _multiply_steps(first, end, stage, phase, width, reader, s, MIDDLE + 8, MOST, BLOCKS, DTYPE)
    return stage, phase


@jit
def _multiply_tiles(warp, result, s, BLOCKS: gl.constexpr):
    DTYPE: gl.constexpr = result.C.dtype.element_ty
    SPLITS: gl.constexpr = gl.num_ctas()
    HOLDS: gl.constexpr = BLOCKS == 1 and SPLITS == 1 and result.bias is None and result.residual is None
    CHUNKS: gl.constexpr = block_chunks(BLOCKS) if SPLITS == 1 else SPLIT_CHUNKS
    rows_before, ring = (warp >> 2) * BLOCKS * 64, pipeline.stage_address(0, s) & 0x3FFFF
    leader = (ptx.thread_index() & 31) == 0
    reader = Reader((ring + ROW_BYTES * rows_before) >> 4, (ring + ROW_BYTES * s.tile_rows) >> 4, leader)
    staging, steps = epilogue.staging_at(pipeline.staging_address(warp), s), pipeline.step_range(s)[1]
    stage, phase, held_chunks = 0, 0, 0
    held = epilogue.piece_cursor(result.C, result.stride, Region(0, 0, 0, 0), s, s.swapped != 0)
    accumulator.clear(BLOCKS)
    griddep_wait()
    for index in range(gl.program_id(0), s.count, gl.num_programs(0)):
        work = work_at(index, s)
        row = work.row + rows_before
        # A warpgroup with no new rows only releases the stages: at the power limit, energy is time.
        width = gl.where((row + BLOCKS * 64 > work.first_new_row) & (row < s.rows), work.width, 0)
        column_end = gl.minimum(work.column + width, s.columns)
        region = Region(row + 16 * (warp & 3), work.first_new_row, work.column, column_end)
        cursor = epilogue.piece_cursor(result.C, result.stride, region, s, s.swapped != 0)
        # Each of the first steps is followed by a chunk of the tile before, while the other warpgroup multiplies.
        for step in range(held_chunks + 1):
            end = gl.where(step < held_chunks, step + 1, steps)
            stage, phase = _multiply_steps(step, end, stage, phase, width, reader, s, 0, CHUNK * CHUNKS, BLOCKS, DTYPE)
            if HOLDS and step < held_chunks:
                words = accumulator.read_held(step)
                if s.swapped != 0:
                    epilogue.store_chunk(words, CHUNK * step, held, staging, True)
                else:
                    epilogue.store_chunk(words, CHUNK * step, held, staging, False)
        held_chunks = 0
        if SPLITS > 1:
            epilogue.sum_splits(pipeline.stage_address(s.stages, s), width, region, result, s, CHUNKS)
        elif HOLDS and (index + gl.num_programs(0) < s.count) & (steps > CHUNKS):
            accumulator.hold(DTYPE)
            held, held_chunks = cursor, gl.cdiv(width, CHUNK)
        else:
            for block in gl.static_range(BLOCKS):
                if block:
                    region = Region(region.row + 64, region.first_row, region.column, region.column_end)
                    cursor = epilogue.piece_cursor(result.C, result.stride, region, s, s.swapped != 0)
                if s.swapped != 0:
                    epilogue.store_block(cursor, width, region, result, staging, s, block * CHUNKS, CHUNKS, True)
                else:
                    epilogue.store_block(cursor, width, region, result, staging, s, block * CHUNKS, CHUNKS, False)


@jit
def consume(result, s, BLOCKS: gl.constexpr):
    warp = ptx.warp_index()
    if gl.num_ctas() > 1:
        ptx_cluster.sync_cluster(True)
    if warp * BLOCKS * 16 < s.tile_rows:
        _multiply_tiles(warp, result, s, BLOCKS)
    ptx_gemm.exit_thread()  # sooner than by Gluon's way out, which hands the registers back
