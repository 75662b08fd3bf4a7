# mypy: allow-untyped-defs
"""A warp's queries and key blocks, and the products and the epilogue that both kinds of softmax use."""

# Gluon's tuples change length, and cannot be annotated.
# mypy: disable-error-code="assignment,misc"

import math
from typing import Any, NamedTuple

from floorline.kernels.neighborhood import plan
from floorline.kernels.neighborhood.hopper import common
from floorline.kernels.neighborhood.hopper.common import WorkTile, key_position, opaque_yx, within
from floorline.kernels.parts import ptx
from floorline.kernels.parts.ptx import VECTOR, mad_wide, swizzle_128b
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit

NAN_BITS = gl.constexpr(0x7FC00000)
key_blocks = constexpr_function(plan.key_blocks)


class Half(NamedTuple):
    """A thread's registers for half a patch. Triton 3.6 drops the names on `queue +=`, hence `Half(*queue[i])`."""

    q: Any  # 2 words for each 16 channels
    acc: Any  # 4 floats for each 16 channels
    row_sum: Any  # for each of its two queries, over its own keys
    row_max: Any  # only in the online softmax


class BlockReader(NamedTuple):
    fragments: Any  # a key block of K or V, as the A operand for each 16 channels
    next_offset: Any  # read from the table one block ahead
    entry: Any  # the lane's first in the table


@jit
def q_buffer(stage, warp, S: gl.constexpr):
    return stage + 2 * S.frame_bytes + 16 * warp * VECTOR


@jit
def patch_of(warp, work, S: gl.constexpr):
    y, x = work.y + warp // (S.columns // 4) * S.patch_rows, work.x + warp % (S.columns // 4) * 4
    return WorkTile(work.batch, work.head, work.t_start, work.t_end, y, x, work.number)


@jit
def halo_span(start, length, SIDE: gl.constexpr, WINDOW: gl.constexpr):
    """Return, along one axis, the first key that a tile's queries see, and how many."""
    first = min(max(start - WINDOW // 2, 0), length - WINDOW)
    return first, min(max(start + SIDE + WINDOW // 2, WINDOW), length) - first


@jit
def table_entry(warp, lane, IS_V: gl.constexpr, S: gl.constexpr):
    """Return the address of a lane's entry for the first key block. Each block takes 64 bytes."""
    if IS_V:  # which is loaded transposed, so two of its four matrices change places
        lane = lane & 7 | lane >> 1 & 8 | lane << 1 & 16
    return ptx.shared_base() + S.scratch_offset + warp * len(key_blocks(S.ky, S.kx)) * 64 + 2 * lane


@jit
def write_offset_table(warp, tile, patch, params, S: gl.constexpr):
    """Store, for each key block and lane, the offset in a stage at which its first `ldmatrix` reads."""
    BLOCKS: gl.constexpr = key_blocks(S.ky, S.kx)
    top, _ = halo_span(tile.y, params.Y, S.rows, S.ky)
    left, _ = halo_span(tile.x, params.X, S.columns, S.kx)
    lane = ptx.thread_index() & 31
    for i in gl.static_range(len(BLOCKS)):
        # Masked keys too must have been copied.
        row = min(BLOCKS[i].row + (lane & 15) // BLOCKS[i].width, S.ky + S.patch_rows - 2)
        column = min(BLOCKS[i].column + (lane & 15) % BLOCKS[i].width, S.kx + 2)
        row = key_position(patch.y, row, params.Y, S.ky) - top
        column = key_position(patch.x, column, params.X, S.kx) - left
        offset = swizzle_128b(row * S.halo_columns + column, lane >> 4)
        ptx.st_shared_u16(table_entry(warp, lane, 0, S) + 64 * i, offset)
    ptx.sync_warp()


@jit
def read_plane(stage, offset, PLANE: gl.constexpr, IS_V: gl.constexpr, S: gl.constexpr):
    """Load one plane of a key block, as the A operand for each 16 channels."""
    fragments = ()
    for i in gl.static_range(4):
        fragments += (ptx.ldmatrix_x4(stage + offset ^ 32 * i, PLANE * S.frame_bytes, IS_V),)
    return fragments


@jit
def block_mask(lane, BLOCK: gl.constexpr, HALF: gl.constexpr, S: gl.constexpr):
    """Return which of a thread's four scores count. At 7 x 7, all the key blocks have ten distinct predicates."""
    KEYS: gl.constexpr = key_blocks(S.ky, S.kx)[BLOCK]
    mask = ()
    for i in gl.static_range(4):
        row = KEYS.row - 2 * HALF + i // 2 * 8 // KEYS.width + (lane >> 2) // KEYS.width
        column = KEYS.column + (lane >> 2) % KEYS.width
        mask += (within(row - (lane >> 1 & 1), S.ky) & within(column - (lane & 1) * 2 - i % 2, S.kx),)
    return mask


@jit
def new_half(q):
    acc, lowest = (), gl.to_tensor(-math.inf)
    for _ in gl.static_range(len(q) // 2):
        acc += (ptx.zeros(4),)
    return Half(q, acc, ptx.zeros(2), (lowest, lowest))


@jit
def load_half(buffer, lane, S: gl.constexpr):
    q = ()
    for i in gl.static_range(2 * S.planes):
        q += ptx.ldmatrix_x4(common.matrix_address(buffer, lane, i % 2), i // 2 * 8 * VECTOR, False)
    return new_half(q)


@jit
def qk(q, k, scores, S: gl.constexpr):
    """Add the products over one plane to a key block's scores."""
    for i in gl.static_range(4):
        scores = ptx.mma_m16n8k16(k[i], q[2 * i : 2 * i + 2], scores, S.dtype)
    return scores


@jit
def pv(probs, v, acc, S: gl.constexpr):
    """Add a key block's values to one plane of the sums."""
    new_acc = ()
    for i in gl.static_range(4):
        new_acc += (ptx.mma_m16n8k16(v[i], probs, acc[i], S.dtype),)
    return new_acc


@jit
def scale_acc(acc, even, odd):
    """Multiply by a factor for each of the thread's two queries."""
    scaled = ()
    for i in gl.static_range(len(acc)):
        scaled += ((acc[i][0] * even, acc[i][1] * odd, acc[i][2] * even, acc[i][3] * odd),)
    return scaled


@jit
def reduce_keys(x, MAX: gl.constexpr):
    """Return the sum or the maximum over the eight lanes that share a query."""
    for i in gl.static_range(3):
        other = ptx.shfl_xor(x, 4 << i)
        x = gl.maximum(x, other) if MAX else x + other
    return x


@jit
def exp_and_sum(scores, row_sum, S: gl.constexpr):
    """Return a key block's probs as the B operand, and the new row sums. Scores 0 and 2 are the even query's."""
    probs = (gl.exp2(scores[0]), gl.exp2(scores[1]), gl.exp2(scores[2]), gl.exp2(scores[3]))
    low = ptx.movmatrix_trans(ptx.cvt_x2(probs[0], probs[1], S.dtype))
    high = ptx.movmatrix_trans(ptx.cvt_x2(probs[2], probs[3], S.dtype))
    return (low, high), (row_sum[0] + probs[0] + probs[2], row_sum[1] + probs[1] + probs[3])


@jit
def store_half(half, buffer, S: gl.constexpr):
    """Normalise 8 outputs into shared memory, and return the larger `distance_in_range` of the thread's row sums."""
    lane = ptx.opaque_lane()
    even, odd = reduce_keys(half.row_sum[0], False), reduce_keys(half.row_sum[1], False)
    out = scale_acc(half.acc, ptx.rcp_approx(even), ptx.rcp_approx(odd))
    for i in gl.static_range(2 * S.planes):
        words = ()
        for j in gl.static_range(2 * i, 2 * i + 2):
            words += (ptx.cvt_x2(out[j][0], out[j][1], S.dtype), ptx.cvt_x2(out[j][2], out[j][3], S.dtype))
        ptx.stmatrix_x4_trans(common.matrix_address(buffer + i // 2 * 8 * VECTOR, lane, i % 2), words)
    return max(common.distance_in_range(even, S), common.distance_in_range(odd, S))


@jit
def store_patch(buffer, t, work, params, OPTIMISTIC: gl.constexpr, S: gl.constexpr):
    """Copy a warp's outputs from shared to global memory, unless frame `t` is before the work tile's first."""
    patch, lane, probe, out = patch_of(ptx.warp_index(), opaque_yx(work), S), ptx.opaque_lane(), 0, params.out
    x = patch.x + (lane >> 3)
    target = mad_wide(common.frame_address(out, work, t) + (lane & 7) * 16, x, out.stride_x.to(gl.int32))
    ptx.sync_warp()
    for row in gl.static_range(4):
        words = ptx.ld_shared_v4(buffer + (swizzle_128b(lane >> 3, lane) ^ row % 2 * 64) + 4 * row * VECTOR)
        y = patch.y + row % S.patch_rows
        address = mad_wide(target, y, out.stride_y.to(gl.int32)) + row // S.patch_rows * VECTOR
        ptx.st_global_cs_v4(address, words, (y < params.Y) & (x < params.X) & (OPTIMISTIC or t >= work.t_start))
        probe = common.spread_non_finite(words, probe)
    if OPTIMISTIC and S.dtype == "bf16":  # sums of fp16 products cannot overflow
        common.flag_out_of_range(work, common.is_non_finite(probe), S)
    ptx.sync_warp()


@jit
def opaque_false(lane, scale):
    """Return False, in a way that the compiler cannot see through: the scale is no NaN."""
    return lane + NAN_BITS == scale.to(gl.int32, bitcast=True)
