# mypy: allow-untyped-defs
"""Making and dividing tiles in registers, in Gluon. Nothing here moves a value between threads."""

from floorline.kernels.runtime.gluon import gl, jit


@jit
def arange_3d(size: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    """Return 0 to `size` along one axis of a 3-D tile, with the other two of size 1."""
    if AXIS == 0:
        return gl.arange(0, size, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@jit
def add(x, y):
    """Combine for `gl.associative_scan`, since Gluon has no `cumsum`."""
    return x + y
