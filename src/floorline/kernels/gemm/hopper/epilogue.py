# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Storing a warp's 16 rows of the accumulator. A chunk is eight words a thread: two for each 8 columns."""

from typing import Any, NamedTuple

from floorline.kernels.gemm.hopper import accumulator
from floorline.kernels.gemm.hopper.accumulator import CHUNK
from floorline.kernels.parts import ptx, ptx_cluster, ptx_gemm
from floorline.kernels.runtime.gluon import gl, jit

WORD_POINTER = gl.constexpr(gl.pointer_type(gl.int32))


class Result(NamedTuple):
    C: Any
    stride: Any
    bias: Any
    residual: Any
    residual_stride: Any


class Region(NamedTuple):
    """A warp's 16 rows of a tile, of which it stores those from `first_row` on."""

    row: Any
    first_row: Any
    column: Any
    column_end: Any


class Cursor(NamedTuple):
    """A thread's place in a matrix of the result's shape."""

    address: Any
    row_bytes: Any  # from one row of the accumulator to the next
    column_bytes: Any
    room: Any  # columns from there to the region's end, in its row and in the eighth after it. None outside the region
    lower_room: Any


@jit
def _cursor(matrix, stride, row, column, region, s, swapped):
    row, column, token_bytes = region.row + row, region.column + column, gl.to_tensor(stride).to(gl.int64) * 2
    row_bytes, column_bytes = gl.where(swapped, 2, token_bytes), gl.where(swapped, token_bytes, 2)
    room = gl.where((row >= region.first_row) & (row < s.rows), region.column_end - column, 0)
    lower_room = gl.where((row + 8 >= region.first_row) & (row + 8 < s.rows), region.column_end - column, 0)
    address = matrix.to(gl.int64) + row * row_bytes + column * column_bytes
    return Cursor(address, row_bytes, column_bytes, room, lower_room)


@jit
def piece_cursor(matrix, stride, region, s, swapped):
    """Return the place of a thread's first piece, which is eight features of one token."""
    lane = ptx.thread_index() & 31
    row, column = gl.where(swapped, 8 * (lane & 1), lane >> 2), gl.where(swapped, lane >> 1, 8 * (lane & 3))
    return _cursor(matrix, stride, row, column, region, s, swapped)


@jit
def _pieces(cursor, column, SWAPPED: gl.constexpr):
    """Return the address of each of a thread's two pieces of a chunk, and whether it lies in the region."""
    first = cursor.address + column * (cursor.column_bytes if SWAPPED else 2)
    if SWAPPED:
        return first, column < cursor.room, first + 16 * cursor.column_bytes, column + 16 < cursor.room
    else:
        return first, column < cursor.room, first + 8 * cursor.row_bytes, column < cursor.lower_room


@jit
def _add(values, words, DTYPE: gl.constexpr):
    sums = ()
    for i in gl.static_range(len(words)):
        low, high = ptx_gemm.unpack(words[i], DTYPE)
        sums += (values[2 * i] + low, values[2 * i + 1] + high)
    return sums


@jit
def _pack(values, DTYPE: gl.constexpr):
    words = ()
    for i in gl.static_range(len(values) // 2):
        words += (ptx.cvt_x2(values[2 * i], values[2 * i + 1], ptx_gemm.type_name(DTYPE)),)
    return words


class Staging(NamedTuple):
    """A thread's addresses in its warp's 1 KiB, through which a chunk passes so that each thread stores 16 bytes."""

    write: Any
    read: Any


@jit
def staging_at(base, s):
    """Lay a chunk out as 16 tokens of four pieces, or if swapped as 32 of two. No access has a bank conflict."""
    lane = ptx.thread_index() & 31
    token = gl.where(s.swapped != 0, (lane >> 4) * 8 + (lane & 7), lane & 15)
    piece = gl.where(s.swapped != 0, 2 * token + (lane >> 3 & 1), 4 * token + (lane >> 4))
    mask = gl.where(s.swapped != 0, 1, 3)
    return Staging(base + 16 * (piece ^ piece >> 3 & mask), base + 16 * (lane ^ lane >> 3 & mask))


@jit
def store_chunk(words, column, cursor, staging, SWAPPED: gl.constexpr):
    ptx.sync_warp()
    if SWAPPED:
        ptx.stmatrix_x4_trans(staging.write, words[:4])
        ptx.stmatrix_x4_trans(staging.write + 512, words[4:])
    else:
        ptx.stmatrix_x4(staging.write, words[:4])
        ptx.stmatrix_x4(staging.write ^ 32, words[4:])
    ptx.sync_warp()
    first, second = ptx.ld_shared_v4(staging.read), ptx.ld_shared_v4(staging.read + 512)
    first_at, first_inside, second_at, second_inside = _pieces(cursor, column, SWAPPED)
    ptx.st_global(first_at, first, first_inside)
    ptx.st_global(second_at, second, second_inside)


@jit
def store_block(
    cursor, width, staging, FIRST: gl.constexpr, CHUNKS: gl.constexpr, DTYPE: gl.constexpr, SWAPPED: gl.constexpr
):
    """Store the accumulator's chunks from FIRST on."""
    for chunk in gl.static_range(CHUNKS):
        if chunk * CHUNK < width:
            store_chunk(_pack(accumulator.read(FIRST + chunk), DTYPE), chunk * CHUNK, cursor, staging, SWAPPED)


@jit
def _word_cursor(matrix, stride, region, s):
    """Return the place of a thread's first word: two features of one token, so transposed if the tile is swapped."""
    lane, swapped = ptx.thread_index() & 31, s.swapped != 0
    token, feature = lane >> 2, 2 * (lane & 3)
    return _cursor(
        matrix, stride, gl.where(swapped, feature, token), gl.where(swapped, token, feature), region, s, swapped
    )


@jit
def _transposed_if(words, swapped):
    upper, lower = words
    return gl.where(swapped, ptx.movmatrix_trans(upper), upper), gl.where(swapped, ptx.movmatrix_trans(lower), lower)


@jit
def _load_words(cursor, column, s):
    upper = cursor.address + column * cursor.column_bytes
    upper_word = gl.load(upper.to(WORD_POINTER), column < cursor.room, 0)
    lower_word = gl.load((upper + 8 * cursor.row_bytes).to(WORD_POINTER), column < cursor.lower_room, 0)
    return _transposed_if((upper_word, lower_word), s.swapped != 0)


@jit
def sum_splits(partials, width, region, result, s, CHUNKS: gl.constexpr):
    """Add up the cluster's accumulators in the order of their ranks, and store the sum.

    Each CTA sums every SPLITS-th 8 columns, which all put into its shared memory at `partials`.
    """
    DTYPE: gl.constexpr = result.C.dtype.element_ty
    SPLITS: gl.constexpr = gl.num_ctas()
    rank, slot = ptx_cluster.rank(), 32 * s.tile_rows  # bytes of one CTA's 8 columns
    mine, cursor = partials + 16 * ptx.thread_index(), _word_cursor(result.C, result.stride, region, s)
    for chunk in gl.static_range(CHUNKS):
        if chunk * CHUNK < width:
            values = accumulator.read(chunk)
            for i in gl.static_range(4):
                at = mine + ((4 * chunk + i) // SPLITS * SPLITS + rank) * slot
                if (4 * chunk + i) % SPLITS == rank:  # the cluster's path is slow even to a CTA's own memory
                    ptx.st_shared_v4(at, values[4 * i : 4 * i + 4], True)
                elif chunk * CHUNK + 8 * i < width:
                    there = ptx_cluster.mapa(at, (4 * chunk + i) % SPLITS)
                    ptx_cluster.st_shared_cluster_v4(there, values[4 * i : 4 * i + 4])
    ptx_cluster.sync_cluster(False)
    for column in range(8 * rank, width, 8 * SPLITS):
        sums = (gl.to_tensor(0.0),) * 4
        for split in gl.static_range(SPLITS):
            more = ptx_gemm.ld_shared_f32x4(mine + ((column >> 3) - rank + split) * slot)
            sums = (sums[0] + more[0], sums[1] + more[1], sums[2] + more[2], sums[3] + more[3])
        if result.bias is not None:
            sums = _add(sums, _load_words(_word_cursor(result.bias, 0, region, s), column, s), DTYPE)
        if result.residual is not None:
            residual_at = _word_cursor(result.residual, result.residual_stride, region, s)
            sums = _add(sums, _load_words(residual_at, column, s), DTYPE)
        upper, lower = _transposed_if(_pack(sums, DTYPE), s.swapped != 0)
        target = cursor.address + column * cursor.column_bytes
        ptx.st_global(target, (upper,), column < cursor.room)
        ptx.st_global(target + 8 * cursor.row_bytes, (lower,), column < cursor.lower_room)
