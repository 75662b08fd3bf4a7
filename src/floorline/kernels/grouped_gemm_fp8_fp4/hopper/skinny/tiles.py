# mypy: allow-untyped-defs, disable-error-code="assignment,attr-defined,misc,var-annotated"
"""Cutting each expert's rows into tiles. Every warp does it for itself, so none waits for a scheduler."""

from typing import Any, NamedTuple

from floorline.kernels.grouped_gemm_fp8_fp4.tile_scheduler import group_rows
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit


class Tile(NamedTuple):
    expert: Any
    row: Any  # in lane i, the tile's i-th row, or -1


@jit
def _row_tiles(rows, S: gl.constexpr):
    gl.static_assert(S.rows == 8)
    return (rows + 7) >> 3


@jit
def index_tiles(params, S: gl.constexpr):
    """Return the number of tiles, and `find_tile`'s index: in lane i, the tiles of experts 32 i to 32 i + 31."""
    lane, start, end, tiles, counts = ptx.thread_index() & 31, 0, 0, 0, ()
    for i in gl.static_range(S.rounds):
        counts += (group_rows(params.offsets, 32 * i + lane, params.experts, params.m)[1],)
    for i in gl.static_range(S.rounds):
        start = gl.where(lane == i, tiles, start)
        tiles += ptx.redux_add(_row_tiles(counts[i], S))
        end = gl.where(lane >= i, tiles, end)
    return tiles, (start, end)


@jit
def find_tile(params, index, tile, S: gl.constexpr):
    lane, first_expert = ptx.thread_index() & 31, 0
    lane_start, lane_end = index
    if S.rounds > 1:
        owner = ptx.popc(ptx.vote_ballot(lane_end <= tile))
        first_expert, tile = 32 * owner, tile - ptx.shfl_idx(lane_start, owner)
    start, rows = group_rows(params.offsets, first_expert + lane, params.experts, params.m)
    ends = ptx.prefix_sum(_row_tiles(rows, S))
    found = ptx.popc(ptx.vote_ballot(ends <= tile))
    skipped = ptx.shfl_idx(tile - ends + _row_tiles(rows, S), found) * S.rows + lane
    start, rows = ptx.shfl_idx(start, found), ptx.shfl_idx(rows, found)
    # Offsets that are wild enough to overflow the sums must not lead outside the buffers.
    row = gl.where((lane < S.rows) & (skipped >= 0) & (skipped < rows), start + skipped, -1)
    return Tile(gl.minimum(first_expert + found, params.experts - 1), row)


@jit
def clear_unowned_rows(params, S: gl.constexpr):
    """Store zeros in the rows that no expert owns. All between the first and the last offset have one."""
    first, end = gl.load(params.offsets), gl.load(params.offsets + params.experts)
    if (first > 0) | (end < params.m):
        lane = ptx.thread_index() & 31
        for row in range(gl.program_id(0) * S.warps + ptx.warp_index(), params.m, S.programs * S.warps):
            if (row < first) | (row >= end):
                owners = 0
                for i in range(0, params.experts, 32):
                    start, rows = group_rows(params.offsets, i + lane, params.experts, params.m)
                    owners |= ptx.vote_ballot((row >= start) & (row < start + rows))
                target = params.out + row.to(gl.int64) * params.out_stride + 8 * lane
                for i in range(0, gl.where(owners == 0, S.n, 0), 256):
                    ptx.st_global(target + i, (gl.to_tensor(0),) * 4, i + 8 * lane < S.n)
