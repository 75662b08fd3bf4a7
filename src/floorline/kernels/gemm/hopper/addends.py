# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Adding the bias and the residual to a finished accumulator. Both are on their way while it is still being summed.

After a tile's last step, each warpgroup's part of the residual takes a stage, as boxes of 64 tokens by 64 features.
"""

from floorline.kernels.gemm.hopper import accumulator, pipeline
from floorline.kernels.gemm.hopper.accumulator import CHUNK, block_chunks
from floorline.kernels.parts import ptx, ptx_cluster, ptx_gemm
from floorline.kernels.runtime.gluon import gl, jit

BOX = gl.constexpr(64)
BOX_BYTES = gl.constexpr(2 * 64 * 64)


@jit
def _box(worker, group, work, s):
    """Return the first token and feature of a producer thread's box for a warpgroup, and how many boxes that has."""
    tall = s.tile_rows >> 8  # 1 if a warpgroup has two blocks
    row, column = work.row + BOX * ((group << tall) + (worker & tall)), work.column + BOX * (worker >> tall)
    swapped = s.swapped != 0
    return gl.where(swapped, column, row), gl.where(swapped, row, column), (work.width + BOX - 1) >> 6 << tall


@jit
def _warpgroups(s):
    return gl.minimum(s.tile_rows >> 6, 2)


@jit
def prefetch_residual(tensor_map, work, s):
    """Ask L2 for a tile's residual. A whole wave's would take DRAM longer than the stages can hide."""
    worker = pipeline.producer_index()
    token, feature, boxes = _box(worker >> 1, worker & 1, work, s)
    ptx_gemm.tma_prefetch(tensor_map, token, feature, (worker >> 1 < boxes) & (worker & 1 < _warpgroups(s)))


@jit
def load_residual(tensor_map, work, stage, phase, s):
    for group in range(_warpgroups(s)):
        worker = pipeline.producer_index()
        token, feature, boxes = _box(worker, group, work, s)
        full, target = pipeline.full(stage), pipeline.stage_address(stage, s) + worker * BOX_BYTES
        ptx.mbarrier_wait(pipeline.empty(stage), phase)
        ptx_cluster.mbarrier_expect_tx(
            full, gl.where(worker == 0, boxes * BOX_BYTES, 0), (ptx.thread_index() & 31) == 0
        )
        ptx_cluster.tma_load(target, tensor_map, token, feature, full, worker < boxes)
        stage, phase = pipeline.advance(stage, phase, s)
    return stage, phase


@jit
def _add_words(CHUNK_INDEX: gl.constexpr, words, DTYPE: gl.constexpr):
    values = ()
    for i in gl.static_range(len(words)):
        values += ptx_gemm.unpack(words[i], DTYPE)
    accumulator.add(CHUNK_INDEX, values)


@jit
def _add_boxes(base, warp, width, BLOCKS: gl.constexpr, DTYPE: gl.constexpr, SWAPPED: gl.constexpr):
    lane = ptx.thread_index() & 31
    if SWAPPED:  # `ldmatrix` takes 16 columns: of the warp's upper and lower 8 rows, and then again
        offset = ptx.swizzle_128b((lane >> 4) * 8 + (lane & 7), 2 * (warp & 3) + (lane >> 3 & 1))
    else:
        offset = ptx.swizzle_128b(16 * (warp & 3) + (lane & 15), lane >> 4)
    for box in gl.static_range((block_chunks(BLOCKS) + 1) // 2):
        if box * BOX < width:
            for block in gl.static_range(BLOCKS):
                for chunk in gl.static_range(min(2, block_chunks(BLOCKS) - 2 * box)):
                    words = ()
                    for i in gl.static_range(2 * chunk, 2 * chunk + 2):
                        at = base + (offset if SWAPPED else offset ^ 32 * i)
                        words += ptx.ldmatrix_x4(
                            at, (box * BLOCKS + block) * BOX_BYTES + (2048 * i if SWAPPED else 0), SWAPPED
                        )
                    _add_words(block * block_chunks(BLOCKS) + 2 * box + chunk, words, DTYPE)


@jit
def add_residual(warp, width, stage, phase, s, BLOCKS: gl.constexpr, DTYPE: gl.constexpr):
    for group in range(_warpgroups(s)):
        ptx.mbarrier_wait(pipeline.full(stage), phase)
        if group == warp >> 2:
            if s.swapped != 0:
                _add_boxes(pipeline.stage_address(stage, s), warp, width, BLOCKS, DTYPE, True)
            else:
                _add_boxes(pipeline.stage_address(stage, s), warp, width, BLOCKS, DTYPE, False)
        pipeline.release_after_reading(stage)
        stage, phase = pipeline.advance(stage, phase, s)
    return stage, phase


@jit
def load_bias(bias, row, work, s):
    """Return eight values for each lane: of the tile's columns or, if it is swapped, of the rows from `row` on."""
    feature = gl.where(s.swapped != 0, row, work.column) + 8 * (ptx.thread_index() & 31)
    return ptx.ld_global_v4((bias + feature).to(gl.int64), feature < gl.where(s.swapped != 0, s.rows, s.columns), "")


@jit
def add_bias(bias, warp, width, s, BLOCKS: gl.constexpr, DTYPE: gl.constexpr):
    """Pass what `load_bias` gave through the warp's staging buffer, where `ldmatrix` reads each row eight times."""
    lane, staging = ptx.thread_index() & 31, pipeline.staging_address(warp)
    ptx.sync_warp()
    ptx.st_shared_v4(staging + 16 * lane, bias, True)
    ptx.sync_warp()
    if s.swapped != 0:
        for block in gl.static_range(BLOCKS):
            words = ptx.ldmatrix_x4(staging + 32 * (warp & 3) + 16 * (lane >> 3 & 1), 128 * block, True)
            for chunk in gl.static_range(block_chunks(BLOCKS)):
                _add_words(block * block_chunks(BLOCKS) + chunk, words[:2] * 4, DTYPE)
    else:
        for chunk in gl.static_range(block_chunks(BLOCKS)):
            if chunk * CHUNK < width:
                a, b, c, d = ptx.ldmatrix_x4(staging + 16 * (lane >> 3), 2 * CHUNK * chunk, False)
                for block in gl.static_range(BLOCKS):
                    _add_words(block * block_chunks(BLOCKS) + chunk, (a, a, b, b, c, c, d, d), DTYPE)
