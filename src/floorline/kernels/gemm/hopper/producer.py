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
def produce(s, SPLITS: gl.constexpr):
    PAIR: gl.constexpr = gl.num_ctas() // SPLITS
    thread, rank, row_boxes = ptx.thread_index(), ptx_cluster.rank(), s.tile_rows >> 6
    box = (thread & 31) * WARPS + (thread >> 5) % WARPS - row_boxes  # below 0 for the rows' boxes
    shared = ((box < 0) == (s.swapped != 0)) & (PAIR > 1)  # the weights, of which each CTA loads every other box
    first, steps = pipeline.step_range(s, SPLITS)
    k, stride = 64 * first, 64
    stage, phase = 0, 1  # waiting on the phase before a barrier's first passes at once
    if gl.num_ctas() > 1:
        ptx_cluster.cluster_arrive(True)
    if PAIR > 1:  # splits load for themselves alone, and need not wait yet
        ptx_cluster.cluster_wait()
    for index in range(gl.program_id(0), s.count, gl.num_programs(0)):
        work = work_at(index, rank, s, PAIR)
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
            ptx_cluster.tma_load(target, source, row, k, full, wanted & ~shared, False)
            if PAIR > 1:
                ptx_cluster.tma_load(target, source, row, k, full, wanted & shared & ((box & 1) == rank), True)
            k, stage, phase = k + stride, later, later_phase
        k, stride = k - stride, -stride  # the next wave goes backwards, and starts with what is freshest in L2
    griddep_launch_dependents()
    if PAIR > 1:
        ptx_cluster.sync_cluster(True)
    elif SPLITS > 1:
        ptx_cluster.cluster_wait()
    ptx_gemm.exit_thread()
