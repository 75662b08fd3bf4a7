# mypy: allow-untyped-defs
"""The tile scheduler, the pipeline and the range checks that both Gluon kernels use.

A work tile is one Y x X tile of one head, over a range of frames. Its halo is the keys that any of its queries see.
Each consumer warp holds a small patch of queries. A producer warpgroup copies each frame of the halo into stages of
shared memory once, with `cp.async`, and runs ahead into the next work tile. Both count these stages in `kv_count`.

    full[s]    the producer arrives when its copies have landed; the consumers wait
    empty[s]   each consumer warp arrives when it has done with the stage; the producer waits

Softmax is the same whatever is subtracted from a row. So an optimistic kernel, unless a sample of scores looks large,
subtracts a constant, and needs no maximum and no rescaling. If some row's probs then overflow or all but vanish, a
second pass reruns that work tile with the online softmax. The other kernels have only that one.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from floorline.kernels.neighborhood import plan
from floorline.kernels.neighborhood.arguments import STRIDES
from floorline.kernels.parts import ptx
from floorline.kernels.parts.addressing import grouped_tile
from floorline.kernels.parts.ptx import VECTOR, mad_wide, opaque
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit

VARYING = (*STRIDES, "T", "Y", "X", "H", *plan.Schedule._fields)
RERUN_FLAGS = gl.constexpr(plan.RERUN_FLAGS)


@dataclass(frozen=True)
class Limits:
    """Where a softmax with no maximum is accurate."""

    least_sum: int  # of a row, as the bits of an fp32
    most_sum: int
    large_score: float  # in base 2. One this large in a sample makes it likely that some row is out of range


@constexpr_function
def limits(dtype: str) -> Limits:
    if dtype == "bf16":  # probs under 2^-126 become zeros, and the reciprocal of 2^125 is still a normal number
        return Limits(127 - 80 << 23, 127 + 125 << 23, 48.0)
    return Limits(127 - 6 << 23, 127 + 15 << 23, 9.0)  # a subnormal prob is off by 2^-25, and 2^16 is infinite


class Strided(NamedTuple):
    """A tensor and its strides in bytes. The plan has checked that those along Y and X fit in 32 bits."""

    pointer: Any
    stride_b: Any
    stride_t: Any
    stride_y: Any
    stride_x: Any
    stride_h: Any


class Params(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    out: Strided
    T: Any
    Y: Any
    X: Any
    H: Any
    scale: Any
    schedule: plan.Schedule


class WorkTile(NamedTuple):
    batch: Any
    head: Any
    t_start: Any
    t_end: Any
    y: Any  # of its first query
    x: Any
    number: Any  # among this CTA's work tiles


class Copy(NamedTuple):
    """One producer thread's part in copying a halo."""

    offset: Any  # of K or V in a stage
    source: Any
    stride_t: Any
    stride_y: Any
    stride_x: Any
    row: Any  # the first that it copies, and then every second
    column: Any  # and then every fourth


@jit
def work_count(params):
    """Return how many work tiles this CTA has."""
    one_shot_ctas, waves, last_wave, num_splits, split_frames = params.schedule
    spare_index = gl.program_id(0) - one_shot_ctas - num_splits * last_wave
    spare_ctas = max(gl.num_programs(0) - one_shot_ctas - num_splits * last_wave, 1)
    has_split = spare_index < 0
    tails = gl.where(split_frames < params.T, gl.cdiv(last_wave - spare_index, spare_ctas), 0)
    in_last_wave = gl.where(has_split, 1, tails)
    return gl.where(gl.program_id(0) < one_shot_ctas, 1, waves + in_last_wave)


@jit
def work_at(number, params, S: gl.constexpr):
    """Return a work tile of this CTA. Those in flight together are neighbours in one head, and share halos in L2."""
    one_shot_ctas, waves, last_wave, num_splits, split_frames = params.schedule
    # Opaque, or the divisors' reciprocals would hold a dozen registers for good.
    last_wave, num_splits = opaque(last_wave), opaque(num_splits)
    Y, X, H = opaque(params.Y), opaque(params.X), opaque(params.H)
    index, start, end = number * (gl.num_programs(0) - one_shot_ctas) + gl.program_id(0), 0, params.T
    if (number >= waves) & (gl.program_id(0) >= one_shot_ctas):
        split = (gl.program_id(0) - one_shot_ctas) // last_wave
        if split < num_splits:
            length, longer = split_frames // num_splits, split_frames % num_splits
            index, start = index - split * last_wave, split * length + min(split, longer)
            end = start + length + (split < longer)
        else:  # a tail
            index, start = index - (number - waves + 1) * num_splits * last_wave, split_frames
    row_tiles, column_tiles = gl.cdiv(Y, S.rows), gl.cdiv(X, S.columns)
    head, tile = index // (row_tiles * column_tiles), index % (row_tiles * column_tiles)
    row_tile, column_tile = grouped_tile(tile, row_tiles, column_tiles, S.group_rows)
    y, x = row_tile * S.rows, column_tile * S.columns
    return WorkTile(opaque(head // H), opaque(head % H), opaque(start), opaque(end), opaque(y), opaque(x), number)


@jit
def opaque_yx(work):
    """Return `work` with an opaque position, so that addresses made from it hold no registers between frames."""
    return WorkTile(work.batch, work.head, work.t_start, work.t_end, opaque(work.y), opaque(work.x), work.number)


@jit
def frame_address(tensor, work, t):
    base = tensor.pointer.to(gl.int64)
    return base + work.batch * tensor.stride_b + t * tensor.stride_t + work.head * tensor.stride_h


@jit
def query_address(frame, y, x, params):
    """Return the address of a query in a frame. Past the grid's edge, the last one is repeated."""
    row = mad_wide(frame, min(y, params.Y - 1), params.q.stride_y.to(gl.int32))
    return mad_wide(row, min(x, params.X - 1), params.q.stride_x.to(gl.int32))


@jit
def key_position(start, offset, length, WINDOW: gl.constexpr):
    """Return, along one axis, the key at `offset` in the halo of the queries from `start` on.

    A position outside the grid stands for the key that a window gains by sliding inward. So the query at `start` + i
    sees the offsets from i to i + WINDOW - 1 at a border too, and every tile has the same mask.
    """
    position = start - WINDOW // 2 + offset
    return min(position + gl.where(position < 0, WINDOW, gl.where(position >= length, -WINDOW, 0)), length - 1)


@jit
def within(offset, SIZE: gl.constexpr):
    """Return 0 <= offset < SIZE, in one comparison."""
    return offset.to(gl.uint32) < SIZE


@jit
def partition_copy(work, k, v, S: gl.constexpr):
    """Return this thread's Copy. Two warps take each plane, alternating rows. Eight threads take a vector.

    At head size 128, `k` and `v` are one tensor, and the second plane is its second 64 channels.
    """
    thread, warp = ptx.thread_index(), ptx.warp_index()
    is_v = warp & 1 != 0
    source = gl.where(is_v, frame_address(v, work, 0) + (S.planes - 1) * VECTOR, frame_address(k, work, 0))
    source += (thread & 7) * 16
    stride_t = gl.where(is_v, v.stride_t, k.stride_t)
    stride_y = gl.where(is_v, v.stride_y.to(gl.int32), k.stride_y.to(gl.int32))
    # Were this known to be warp-uniform, each use would first move it out of a uniform register.
    stride_x = gl.where(thread & 32 != 0, v.stride_x.to(gl.int32), k.stride_x.to(gl.int32))
    return Copy((warp & 1) * S.frame_bytes, source, stride_t, stride_y, stride_x, warp >> 1 & 1, thread >> 3 & 3)


@jit
def cp_async_vectors(target, SKIP: gl.constexpr, source, pred):
    """Copy a warp's four vectors to SKIP vectors past `target`. SKIP, a multiple of 4, flips one bit of the swizzle."""
    ptx.cp_async_16(target ^ SKIP % 8 * 16, SKIP * VECTOR, source, pred)


@jit
def full_barrier(kv_count, S: gl.constexpr):
    """Return the address of a stage's `full` barrier. Its `empty` barrier is 8 bytes on."""
    return ptx.shared_base() + S.flags_offset + 4 * RERUN_FLAGS + 16 * (kv_count % S.stages)


@jit
def init_flags_and_barriers(FULL_ARRIVALS: gl.constexpr, S: gl.constexpr):
    thread = ptx.thread_index()
    ptx.st_shared_b32(ptx.shared_base() + S.flags_offset + 4 * thread, 0, thread < RERUN_FLAGS)
    if thread < S.stages:
        ptx.mbarrier_init(full_barrier(thread, S), FULL_ARRIVALS)
        ptx.mbarrier_init(full_barrier(thread, S) + 8, S.warps)


@jit
def producer_acquire(kv_count, S: gl.constexpr):
    """Wait for a stage to be empty, and return its address."""
    ptx.mbarrier_wait(full_barrier(kv_count, S) + 8, ~(kv_count // S.stages) & 1)
    return ptx.shared_base() + kv_count % S.stages * S.stage_bytes


@jit
def consumer_wait(kv_count, S: gl.constexpr):
    """Wait for a stage to be full, and return its address."""
    ptx.mbarrier_wait(full_barrier(kv_count, S), kv_count // S.stages & 1)
    return ptx.shared_base() + kv_count % S.stages * S.stage_bytes


@jit
def consumer_release(kv_count, S: gl.constexpr):
    ptx.mbarrier_arrive(full_barrier(kv_count, S) + 8)


@jit
def _rerun_flag(number, S: gl.constexpr):
    return ptx.shared_base() + S.flags_offset + 4 * (number & RERUN_FLAGS - 1)


@jit
def flag_out_of_range(work, pred, S: gl.constexpr):
    ptx.st_shared_b32(_rerun_flag(work.number, S), 1, pred)


@jit
def needs_rerun(number, S: gl.constexpr):
    """Return whether a work tile was flagged. The whole CTA must have ended its first pass."""
    return ptx.vote_all(ptx.ld_shared_b32(_rerun_flag(number, S)) != 0)


@jit
def distance_in_range(row_sum, S: gl.constexpr):
    """Return how far a row's sum is above the least. One below it wraps round, so only the largest need be tested."""
    return row_sum.to(gl.uint32, bitcast=True) - limits(S.dtype).least_sum


@jit
def is_out_of_range(distance, S: gl.constexpr):
    return distance >= limits(S.dtype).most_sum - limits(S.dtype).least_sum


@jit
def all_small(score, S: gl.constexpr):
    """Return whether every lane's scaled score is."""
    return ptx.vote_all(score.abs() < limits(S.dtype).large_score)


@jit
def spread_non_finite(words, probe):
    """Return a word that is not finite if `probe` or one of four words is not. Each is a pair of bf16."""
    return ptx.fma_bf16x2(words[0], words[1], ptx.fma_bf16x2(words[2], words[3], probe))


@jit
def is_non_finite(word):
    return (word & 0x7F807F80) + 0x800080 & ~0x7FFF7FFF != 0  # an exponent of all ones carries


@jit
def matrix_address(buffer, lane, PART: gl.constexpr):
    """Return a lane's `ldmatrix` or `stmatrix` address for the first or second 32 channels of eight vectors."""
    return buffer + (ptx.swizzle_128b(lane & 7, lane >> 3) ^ 64 * PART)


@jit
def run_producer(produce: gl.constexpr, params, S: gl.constexpr):
    """Call `produce` on each of this CTA's work tiles, and then on those that were flagged."""
    kv_count = gl.to_tensor(0).to(gl.uint32)
    for rerun in range(1 + S.optimistic):
        for number in range(work_count(params)):
            if rerun == 0 or needs_rerun(number, S):
                kv_count = produce(work_at(number, params, S), kv_count, params, S)
        ptx.cp_async_commit()
        ptx.cp_async_wait()
        ptx.sync_cta()


@jit
def allocate_shared(WARPS: gl.constexpr, S: gl.constexpr):
    smem = gl.allocate_shared_memory(gl.int32, [S.smem_bytes // 128, 1, 32], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    # One store goes through Gluon, which otherwise sees no use of shared memory and declares none.
    zeros = gl.zeros([1, 32], gl.int32, gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0]))
    smem.index(S.flags_offset // 128).store(zeros)
    return smem
