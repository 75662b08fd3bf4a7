"""The Gluon kernels work in runs: one tile of one head, followed along T. Each frame of its halo is read once."""

from typing import Any, NamedTuple

from floorline.kernels.neighborhood.geometry import window_start
from floorline.kernels.neighborhood.instructions import (
    copy_piece,
    copy_piece_or_zeros,
    moved,
    piece_offset,
    thread_index,
)
from floorline.kernels.parts.tiles import grouped_tile
from floorline.kernels.runtime.gluon import gl, jit


class Call(NamedTuple):
    q: Any  # a pointer and its five strides, in units of 16 bytes
    k: Any
    v: Any
    out: Any
    T: Any
    Y: Any
    X: Any
    H: Any
    scale: Any
    cuts: Any  # into how many runs the frames are cut


class Run(NamedTuple):
    sequence: Any
    head: Any
    first: Any  # frame
    end: Any
    y: Any  # the first row of this warp's 4 x 4 queries
    x: Any
    top: Any  # the first row of the tile's halo
    left: Any


@jit
def run_at(index, warp, call, S: gl.constexpr):
    """Runs in flight together are neighbours in one head, so that they find each other's halo in L2."""
    row_tiles, column_tiles = gl.cdiv(call.Y, 4 * S.down), gl.cdiv(call.X, 4 * S.across)
    rest, tile = index // (row_tiles * column_tiles), index % (row_tiles * column_tiles)
    head, cut = rest // call.cuts, rest % call.cuts
    row_tile, column_tile = grouped_tile(tile, row_tiles, column_tiles, S.band)
    length, longer = call.T // call.cuts, call.T % call.cuts
    first, y, x = cut * length + min(cut, longer), row_tile * 4 * S.down, column_tile * 4 * S.across
    top, left = max(min(y - S.ky // 2, call.Y - S.rows), 0), max(min(x - S.kx // 2, call.X - S.columns), 0)
    y, x = y + warp // S.across % S.down * 4, x + warp % S.across * 4
    return Run(head // call.H, head % call.H, first, first + length + (cut < longer), y, x, top, left)


@jit
def origin(tensor, run, y, x):
    """The address of a vector in frame 0."""
    pointer, b_stride, _, y_stride, x_stride, h_stride = tensor
    return pointer.to(gl.int64) + 16 * (run.sequence * b_stride + run.head * h_stride + y * y_stride + x * x_stride)


@jit
def short_stride(tensor, AXIS: gl.constexpr):
    """In bytes, along Y (2) or X (3), where the plan has seen that it fits in 32 bits."""
    return tensor[1 + AXIS].to(gl.int32) * 16


@jit
def key_frame(run, turn, call, S: gl.constexpr):
    """A frame outside the grid stands for the one that a window gains by sliding inward, so T has no special cases."""
    frame = run.first - S.kt // 2 + turn
    return frame + gl.where(frame < 0, S.kt, gl.where(frame >= call.T, -S.kt, 0))


@jit
def copy_column(target, source, column, tensor, call, SPLIT: gl.constexpr, GAP: gl.constexpr, S: gl.constexpr):
    """A thread's piece of one column of a halo, whose vectors are stored row by row. Those from the SPLIT-th on lie
    GAP bytes further. Only a grid smaller than the halo lacks rows, which become zeros."""
    thread = thread_index()
    for row in gl.static_range(S.rows):
        # The swizzle repeats every four rows or sooner, which leaves few addresses to work out.
        address = target + piece_offset(row * S.columns % 8 + column, thread) + row * S.columns // 8 * 1024
        if (row + 1) * S.columns > SPLIT:
            address += gl.where(row * S.columns + column >= SPLIT, GAP, 0)
        if row < S.ky:
            copy_piece(address, source)
        else:
            copy_piece_or_zeros(address, source, row >= call.Y)
        source = moved(source, 1, short_stride(tensor, 2))


@jit
def sight(run, top, left, call, S: gl.constexpr):
    """From (`top`, `left`): the first rows that a thread's two queries see, and a bit for each column that they do."""
    lane = thread_index() & 31
    upper, x = run.y + (lane >> 4), run.x + (lane >> 2 & 3)
    columns = (1 << S.kx) - 1 << window_start(x, call.X, S.kx) - left
    return window_start(upper, call.Y, S.ky) - top, window_start(upper + 2, call.Y, S.ky) - top, columns


@jit
def seen(view, row, column, S: gl.constexpr):
    """Four bits, in the order of a product's registers, for a key and the next in its row."""
    pair = view[2] >> column & 3
    upper, lower = (row - view[0]).to(gl.uint32) < S.ky, (row - view[1]).to(gl.uint32) < S.ky
    return gl.where(upper, pair, 0) | gl.where(lower, pair << 2, 0)
