# mypy: allow-untyped-defs
"""The cluster kernel's loads. Four warps share them, with a TMA box for each of their first threads.

A box's size is a power of two, so the tile's rows come 64 at a time, and its columns 32 and then 8 at a time.
"""

from floorline.kernels.gemm.hopper import pipeline
from floorline.kernels.gemm.hopper.pipeline import ROW_BYTES
from floorline.kernels.gemm.hopper.schedule import work_at
from floorline.kernels.parts import ptx, ptx_cluster, ptx_gemm
from floorline.kernels.runtime.gluon import gl, griddep_launch_dependents, griddep_wait, jit

BOXES = (64, 32, 8)  # rows of the three descriptors
WARPS = gl.constexpr(4)


@jit
def tensor_map(INDEX: gl.constexpr):
    return ptx_cluster.tensor_map("gemm_cluster_kernel", INDEX)


@jit
def _prefetch_residual(result, work, s):
    """Ask L2 for a tile's residual, a token at a time. From DRAM, the epilogue's short pieces would come slowly."""
    row_end, column_end = gl.minimum(work.row + s.tile_rows, s.rows), gl.minimum(work.column + work.width, s.columns)
    swapped = s.swapped != 0
    token, token_end = gl.where(swapped, work.column, work.first_new_row), gl.where(swapped, column_end, row_end)
    feature, feature_end = gl.where(swapped, work.first_new_row, work.column), gl.where(swapped, row_end, column_end)
    for first in range(token, token_end, 32 * WARPS):
        mine = first + ptx.thread_index() % (32 * WARPS)
        source = result.residual + mine.to(gl.int64) * result.residual_stride + feature
        ptx_gemm.prefetch_bulk(source, 2 * (feature_end - feature), (mine < token_end) & (feature < feature_end))


@jit
def produce(result, s):
    thread, row_boxes = ptx.thread_index(), s.tile_rows >> 6
    box = (thread & 31) * WARPS + (thread >> 5) % WARPS - row_boxes  # below 0 for the rows' boxes
    first, steps = pipeline.step_range(s)
    k, stride = 64 * first, 64
    stage, phase = 0, 1  # waiting on the phase before a barrier's first passes at once
    if gl.num_ctas() > 1:
        ptx_cluster.cluster_arrive(True)
    for index in range(gl.program_id(0), s.count, gl.num_programs(0)):
        work = work_at(index, s)
        offset = gl.where(box < 0, 64 * (box + row_boxes), 8 * box + 24 * gl.minimum(box, work.width >> 5))
        source = gl.where(box < 0, tensor_map(0), gl.where(box < work.width >> 5, tensor_map(1), tensor_map(2)))
        row, wanted = gl.where(box < 0, work.row, work.column) + offset, (box < 0) | (offset < work.width)
        address = pipeline.stage_address(0, s) + ROW_BYTES * (offset + gl.where(box < 0, 0, s.tile_rows))
        size = gl.where(box + row_boxes == 0, ROW_BYTES * (s.tile_rows + work.width), 0)
        griddep_wait()
        for step in range(steps):
            later, later_phase = pipeline.advance(stage, phase, s)
            if step & 1 < s.bursts:  # DRAM is 3% faster if two steps, and so 256 bytes of a row, are asked for at once
                ptx.mbarrier_wait(pipeline.empty(later), later_phase)
            ptx.mbarrier_wait(pipeline.empty(stage), phase)
            full, target = pipeline.full(stage), address + stage * pipeline.stage_bytes(s)
            ptx_cluster.mbarrier_expect_tx(full, size, (thread & 31) == 0)
            ptx_cluster.tma_load(target, source, row, k, full, wanted)
            if result.residual is not None and gl.num_ctas() == 1 and step == steps // 2:
                _prefetch_residual(result, work, s)
            k, stage, phase = k + stride, later, later_phase
        k, stride = k - stride, -stride  # the next wave goes backwards, and starts with what is freshest in L2
    griddep_launch_dependents()
    if gl.num_ctas() > 1:
        ptx_cluster.cluster_wait()
    ptx_gemm.exit_thread()
