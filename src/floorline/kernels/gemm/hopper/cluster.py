# mypy: allow-untyped-defs
"""A persistent, warp-specialised GEMM whose tile is chosen at run time, so that a new shape seldom compiles anything.

The accumulator has 64, 128 or 256 rows and any multiple of 8 columns. Its rows are tokens and its columns features, or
if it is swapped the reverse, so either can be cut to fit the SMs. A CTA takes a tile in each wave, and the tiles of a
last, partial wave are cut into narrower ones. With few tiles, a cluster of CTAs shares out each one's K, and they add
their sums through distributed shared memory.

    full[s]    each producer warp arrives, one expects the stage's bytes, and TMA completes it; consumers wait
    empty[s]   each consumer warp arrives when its wgmmas on that stage have retired; producers wait
    CTA        all meet once the consumers have initialised those barriers
    lag        the first warpgroup arrives when it has summed a tile; the second waits, before its last steps
    cluster    its CTAs meet when all have started, and their consumers again when they have sent their sums
"""

import functools
from typing import Any

from floorline.kernels.gemm import tiling
from floorline.kernels.gemm.hopper import accumulator, addends, producer
from floorline.kernels.gemm.hopper.consumer import consume
from floorline.kernels.gemm.hopper.epilogue import Result
from floorline.kernels.gemm.hopper.schedule import Schedule, schedule
from floorline.kernels.gemm.matrices import Matrices
from floorline.kernels.gemm.plan import Plan, Problem
from floorline.kernels.parts import ptx, ptx_cluster, ptx_gemm
from floorline.kernels.runtime import gluon, untraced
from floorline.kernels.runtime.gluon import gl, jit
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.tensor_meta import TensorMeta

SHARED_BYTES = gl.constexpr(tiling.SHARED_BYTES)


@jit(do_not_specialize=["c_stride", "residual_stride", *Schedule._fields])
def gemm_cluster_kernel(
    row_boxes, column_boxes, small_boxes, residual_boxes, rows, columns, steps, tile_rows, tile_columns, stages,
    swapped, bursts, lag, count, whole, late, by_late, late_columns, part_columns, band_tiles, by_band_tiles, height,
    by_height, last_band, last_height, by_last_height, C, c_stride, bias, residual, residual_stride,
    BLOCKS: gl.constexpr,
):  # fmt: skip
    accumulator.declare()
    if ptx.thread_index() == 0:
        for i in gl.static_range(3):
            ptx_cluster.prefetch_tensor_map(producer.tensor_map(i))
    smem = ptx_gemm.allocate_shared(SHARED_BYTES)
    s = Schedule(
        rows, columns, steps, tile_rows, tile_columns, stages, swapped, bursts, lag, count, whole, late, by_late,
        late_columns, part_columns, band_tiles, by_band_tiles, height, by_height, last_band, last_height,
        by_last_height,
    )  # fmt: skip
    result = Result(C, c_stride, bias, residual, residual_stride)
    gl.warp_specialize([(consume, (result, s, BLOCKS)), (producer.produce, (result, s))], [4], [40])
    smem._keep_alive()


@functools.cache
def _layout(ctas: int) -> Any:
    return gl.NVMMASharedLayout(128, 16, 2, cga_layout=ptx_gemm.in_every_cta(ctas))


def _descriptor(matrix: TensorMeta, rows: int, ctas: int) -> Any:
    descriptor = gluon.tma_descriptor(matrix, rows, tiling.DEPTH)
    descriptor.layout = _layout(ctas)
    return descriptor


_schedule = untraced.untraced(schedule)


def launch(problem: Problem, plan: Plan, args: Matrices) -> Launch:
    s = _schedule(problem, plan)
    rows, columns = (args.B, args.A) if plan.swapped else (args.A, args.B)
    descriptors = (_descriptor(*box, plan.splits) for box in zip((rows, columns, columns), producer.BOXES, strict=True))
    result = Result(args.C, args.C.strides[0], args.bias, args.residual, args.residual and args.residual.strides[0])
    residual = _descriptor(args.residual, addends.BOX.value, 1) if args.residual and plan.splits == 1 else None
    grid = (s.count if plan.splits > 1 else min(s.count, plan.programs), 1, 1)
    arguments = (*descriptors, residual, *s, *result, (plan.rows + 127) // 128)
    return Launch(gemm_cluster_kernel, grid, arguments, {"num_warps": 8, "num_ctas": plan.splits, "launch_pdl": True})
