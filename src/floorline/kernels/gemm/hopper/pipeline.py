# mypy: allow-untyped-defs
"""The cluster kernel's shared memory: its barriers, a staging buffer for each consumer warp, then the stages."""

from floorline.kernels.gemm import tiling
from floorline.kernels.parts import ptx, ptx_cluster
from floorline.kernels.runtime.gluon import gl, jit

MAX_STAGES, HEADER_BYTES = gl.constexpr(tiling.MAX_STAGES), gl.constexpr(tiling.HEADER_BYTES)
ROW_BYTES = gl.constexpr(2 * tiling.DEPTH)  # of an operand, in a stage


@jit
def full(stage):
    return ptx.shared_base() + 8 * stage


@jit
def empty(stage):
    return ptx.shared_base() + 8 * (MAX_STAGES + stage)


@jit
def staging_address(warp):
    return ptx.shared_base() + 1024 * (1 + warp)


@jit
def stage_bytes(s):
    return (s.tile_rows + s.tile_columns) * ROW_BYTES


@jit
def stage_address(stage, s):
    return ptx.shared_base() + HEADER_BYTES + stage * stage_bytes(s)


@jit
def advance(stage, phase, s):
    wraps = stage + 1 == s.stages
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@jit
def release_after_reading(stage):
    """Give back a stage that the warp has read with its own loads, for which an arrival would not wait."""
    ptx.fence_proxy_async()
    ptx.mbarrier_arrive(empty(stage))


@jit
def step_range(s):
    """Return this CTA's first step along K, and how many it takes."""
    first = ptx_cluster.rank() * s.steps // gl.num_ctas()
    return first, (ptx_cluster.rank() + 1) * s.steps // gl.num_ctas() - first


@jit
def producer_index():
    """Count through the four producer warps' threads, a lane at a time, so that a few boxes go to different warps."""
    thread = ptx.thread_index()
    return (thread & 31) * 4 + (thread >> 5 & 3)
