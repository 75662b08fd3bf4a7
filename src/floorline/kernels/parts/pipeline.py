# mypy: allow-untyped-defs
"""Barriers and buffers for pipelines that are written with Gluon's own TMA operations."""

from floorline.kernels.runtime.gluon import gl, jit, mbarrier


@jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    """Allocate COUNT mbarriers, each of which completes a phase after ARRIVALS arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@jit
def as_matrix(buffer):
    """View a box whose leading axes are 1 as its last two axes."""
    return buffer.reshape([buffer.shape[len(buffer.shape) - 2], buffer.shape[len(buffer.shape) - 1]])
