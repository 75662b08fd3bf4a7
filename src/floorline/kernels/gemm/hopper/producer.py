# mypy: allow-untyped-defs
"""The cluster kernel's loads. Four warps share them, with a TMA box for each of their first threads.

A box's size is a power of two, so the tile's rows come 64 at a time, and its columns 32 and then 8 at a time.
"""

from floorline.kernels.gemm.hopper import addends, pipeline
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
def produce(result, s):
    HAS_RESIDUAL: gl.constexpr = result.residual is not None and gl.num_ctas() == 1
    thread, row_boxes = ptx.thread_index(), s.tile_rows >> 6
    worker = pipeline.producer_index()
    box = worker - row_boxes  # below 0 for the rows' boxes
    stage, phase, backwards = 0, 1, False  # waiting on the phase before a barrier's first passes at once
    if gl.num_ctas() > 1:
        ptx_cluster.cluster_arrive(True)
    index = gl.program_id(0)
    start = index
    gl.assume(index < s.count)
    while index < s.count:
        work = work_at(index, s)
        first, steps = pipeline.step_range(s)
        k, stride = 64 * gl.where(backwards, s.steps - 1 - first, first), gl.where(backwards, -64, 64)
        offset = gl.where(box < 0, 64 * worker, 8 * box + 24 * gl.minimum(box, work.width >> 5))
        source = gl.where(box < 0, tensor_map(0), gl.where(box < work.width >> 5, tensor_map(1), tensor_map(2)))
        row, wanted = gl.where(box < 0, work.row, work.column) + offset, (box < 0) | (offset < work.width)
        address = pipeline.stage_address(0, s) + ROW_BYTES * (offset + gl.where(box < 0, 0, s.tile_rows))
        size = gl.where(worker == 0, ROW_BYTES * (s.tile_rows + work.width), 0)
        if index == start:
            ptx.sync_cta()  # the consumers have initialised the barriers meanwhile
            griddep_wait()
        gl.assume(steps > 0)
        for step in range(steps):
            later, later_phase = pipeline.advance(stage, phase, s)
            if step & 1 < s.bursts:  # DRAM is 3% faster if two steps, and so 256 bytes of a row, are asked for at once
                ptx.mbarrier_wait(pipeline.empty(later), later_phase)
            ptx.mbarrier_wait(pipeline.empty(stage), phase)
            full, target = pipeline.full(stage), address + stage * pipeline.stage_bytes(s)
            ptx_cluster.mbarrier_expect_tx(full, size, (thread & 31) == 0)
            ptx_cluster.tma_load(target, source, row, k, full, wanted)
            if HAS_RESIDUAL and step == steps >> 1:
                addends.prefetch_residual(tensor_map(3), work, s)
            k, stage, phase = k + stride, later, later_phase
        if HAS_RESIDUAL:
            stage, phase = addends.load_residual(tensor_map(3), work, stage, phase, s)
        backwards = not backwards  # so the next wave starts with what is freshest in L2
        index += gl.num_programs(0)
    griddep_launch_dependents()
    if gl.num_ctas() > 1:
        ptx_cluster.cluster_wait()
    ptx_gemm.exit_thread()
