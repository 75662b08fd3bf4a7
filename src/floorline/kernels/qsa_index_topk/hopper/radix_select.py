# mypy: allow-untyped-defs
"""Radix select: the 512 highest of the values that one CTA holds in registers. It is bound by latency.

A pass makes a histogram of one range in up to 2048 bins, and narrows the range to the bin that holds the 512th. It
ends once that whole bin is needed, which takes two passes for most rows and three at most. Only counts go through
atomics, and ranks come from a prefix sum, so the result does not depend on timing.

Gluon has no atomics on shared memory, so this memory is declared and reached in PTX. A tile has a row per thread.
"""

from floorline.kernels.parts.layouts import add
from floorline.kernels.parts.ptx import ld_shared_b32, redux_add
from floorline.kernels.qsa_index_topk.addressing import TOPK, load_length, scores_pointer
from floorline.kernels.runtime.gluon import barrier, gl, griddep_wait, jit

BINS = gl.constexpr(2048)
# Word offsets in the scratch memory, after the bins.
SELECTED = gl.constexpr(BINS.value + 4)  # the bin after the last counts the values outside the range
WARP_SUMS = gl.constexpr(SELECTED.value + TOPK.value)
KTH_BIN = gl.constexpr(WARP_SUMS.value + 32)  # bin << 16 | how many of it to select << 1 | whether that is all of it

_DECLARE_SCRATCH = gl.constexpr(f"{{ .shared .align 16 .b32 scratch[{KTH_BIN.value + 1}]; mov.u32 $0, scratch; }}")
_RED_SHARED_ADD = gl.constexpr("red.shared.add.u32 [$1], 1; // $0")
_ST_SHARED_IF = gl.constexpr("{ .reg .pred p; setp.ne.u32 p, $3, 0; @p st.shared.b32 [$1], $2; } // $0")
_LD_AND_CLEAR = gl.constexpr(
    "{ .reg .b32 a; mov.b32 a, $2; ld.shared.v2.b32 {$0, $1}, [a]; st.shared.v2.b32 [a], {0, 0}; }"
)
# For each set bit of $2, from the lowest: stores $3 plus its position, at successive words from $1.
_ST_SET_BITS = gl.constexpr("""{
    .reg .pred done; .reg .b32 at, bits, rest, index;
    mov.b32 at, $1; mov.b32 bits, $2;
next:
    setp.eq.b32 done, bits, 0; @done bra end;
    sub.s32 rest, bits, 1; and.b32 rest, rest, bits; xor.b32 index, rest, bits; bfind.u32 index, index;
    add.s32 index, index, $3; st.shared.b32 [at], index;
    add.s32 at, at, 4; mov.b32 bits, rest; bra next;
end:
} // $0""")
_WARP_SCAN = gl.constexpr(
    "{ .reg .pred p; .reg .b32 t; mov.b32 $0, $1;"
    + "".join(f" shfl.sync.up.b32 t|p, $0, {1 << i}, 0, -1; @p add.s32 $0, $0, t;" for i in range(5))
    + " }"
)


@jit
def _blocked_indices(PER_THREAD: gl.constexpr):
    """Return 0, 1, 2 ... as a tile with a row of PER_THREAD for each thread."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, PER_THREAD], [32, 1], [gl.num_warps(), 1], [1, 0])
    thread = gl.arange(0, 32 * gl.num_warps(), gl.SliceLayout(1, LAYOUT))
    return thread[:, None] * PER_THREAD + gl.arange(0, PER_THREAD, gl.SliceLayout(0, LAYOUT))[None, :]


@jit
def _st_shared_b32(address, value, pred):
    """Store where `pred` holds. The predicate is made in the PTX: `ptx.st_shared_b32` compiles differently."""
    gl.inline_asm_elementwise(_ST_SHARED_IF, "=r,r,r,r", [address, value, pred.to(gl.int32)], gl.int32, False, 1)


@jit
def _load_and_clear(scratch, bins):
    return gl.inline_asm_elementwise(_LD_AND_CLEAR, "=r,=r,r,r", [scratch + 4 * bins], gl.int32, False, 2)


@jit
def _new_scratch():
    """Declare the scratch memory, once in a kernel, and return its address. Its first use needs a barrier before it."""
    scratch = gl.inline_asm_elementwise(_DECLARE_SCRATCH, "=r", [], gl.int32, False, 1)
    _load_and_clear(scratch, _blocked_indices(BINS // (32 * gl.num_warps())))
    return scratch


@jit
def _scan_threads(scratch, count):
    """Return the exclusive prefix sum over the CTA's threads. It costs a barrier, and the next call needs another."""
    thread = gl.arange(0, count.shape[0], count.type.layout)
    lane, warp = thread % 32, thread // 32
    in_warp = gl.inline_asm_elementwise(_WARP_SCAN, "=r,r", [count], gl.int32, False, 1)
    _st_shared_b32(scratch + 4 * (WARP_SUMS + warp), in_warp, lane == 31)
    barrier()
    earlier = gl.where(lane < warp, ld_shared_b32(scratch + 4 * (WARP_SUMS + lane)), 0)
    earlier = redux_add(earlier)
    return earlier + in_warp - count


@jit
def _scan_tile(scratch, counts):
    """Return the exclusive prefix sum over a tile, row by row."""
    return _scan_threads(scratch, gl.sum(counts, 1))[:, None] + gl.associative_scan(counts, 1, add) - counts


@jit
def _bitmask(flags):
    """Pack each thread's row into one word."""
    bit = gl.arange(0, flags.shape[1], gl.SliceLayout(0, flags.type.layout))[None, :]
    return gl.sum(gl.where(flags, 1 << bit, 0), 1)


@jit
def _radix_select(scratch, values, first_index):
    """Leave the indices of the 512 highest values at SELECTED, in the tile's order. Ties go to the earlier.

    A thread's indices count up from `first_index`. At least 512 values must be 0 or more; no negative one is selected.
    """
    bins = _blocked_indices(BINS // (32 * gl.num_warps()))  # bin 0 has the highest values
    high, shift, remaining, done = 0x7FFFFFFF, 31, TOPK.value, 0
    while (shift > 0) & (done == 0):
        shift = gl.maximum(shift - 11, 0)
        digit = gl.minimum((high - values).to(gl.uint32) >> shift.to(gl.uint32), BINS).to(gl.int32)
        gl.inline_asm_elementwise(_RED_SHARED_ADD, "=r,r", [scratch + 4 * digit], gl.int32, False, 1)
        barrier()
        counts = _load_and_clear(scratch, bins)
        left = remaining - _scan_tile(scratch, counts)
        _st_shared_b32(scratch + 4 * KTH_BIN, bins << 16 | left << 1 | (left == counts), (left > 0) & (left <= counts))
        barrier()
        kth_bin = ld_shared_b32(scratch + 4 * KTH_BIN)
        high, remaining, done = high - (kth_bin >> 16 << shift), (kth_bin & 0xFFFF) >> 1, kth_bin & 1
    if done:
        selected = _bitmask(values > high - (1 << shift))
    else:
        tied = values == high
        # Summed as booleans, they get a stack frame from Triton 3.9.
        ones = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tied.to(gl.int32)], gl.int32, True, 1)
        selected = _bitmask((values > high) | (tied & (_scan_tile(scratch, ones) < remaining)))
        barrier()
    rank = _scan_threads(scratch, gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [selected], gl.int32, True, 1))
    target = scratch + 4 * (SELECTED + rank)
    gl.inline_asm_elementwise(_ST_SET_BITS, "=r,r,r,r", [target, selected, first_index], gl.int32, False, 1)
    barrier()


@jit
def _select(scratch, source, end, narrowed, GROUP: gl.constexpr, SIZE: gl.constexpr):
    """Select among the values before `end` or, once `narrowed`, among those in the groups selected before."""
    PER_THREAD: gl.constexpr = SIZE // (32 * gl.num_warps())
    index = _blocked_indices(PER_THREAD)
    if SIZE == TOPK * GROUP:
        gl.static_assert(PER_THREAD <= GROUP)
        group = gl.min(index, 1) // GROUP
        selected_group = ld_shared_b32(scratch + 4 * (SELECTED + group))
        index += (gl.where(narrowed, selected_group - group, 0) * GROUP)[:, None]
    values = gl.load(source + index, index < gl.multiple_of((end + 3) & -4, 4), -1)
    _radix_select(scratch, values, gl.min(index, 1))


@jit(do_not_specialize=["out_stride", "capacity"])
def qsa_radix_select_kernel(
    workspace, context_lens, block_indices, out_stride, score_stride, capacity,
    GROUP: gl.constexpr, MAX_TILE: gl.constexpr,
):  # fmt: skip
    """Select a row's blocks. The tile's size follows the live length, since a masked value costs as much as any."""
    row = gl.program_id(0).to(gl.int64)
    rank = gl.arange(0, TOPK, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    length = load_length(context_lens, row, capacity)
    selected = gl.where(rank < length, rank, -1)
    if workspace is not None:
        scratch, scores = _new_scratch(), scores_pointer(workspace, row, score_stride)
        rounds = (length > TOPK).to(gl.int32) + (length > MAX_TILE).to(gl.int32)
        barrier()
        griddep_wait()
        for i in range(rounds):  # a long row selects among its groups' maxima first
            last, narrowed = i == rounds - 1, i == 1
            source, end = scores + gl.where(last, 0, score_stride), gl.where(last, length, gl.cdiv(length, GROUP))
            count = gl.where(narrowed, TOPK * GROUP, end)
            if count <= 1024:
                _select(scratch, source, end, narrowed, GROUP, 1024)
            elif count <= 2048:
                _select(scratch, source, end, narrowed, GROUP, 2048)
            elif count <= 4096:
                _select(scratch, source, end, narrowed, GROUP, 4096)
            else:
                _select(scratch, source, end, narrowed, GROUP, MAX_TILE)
        selected = gl.where(length > TOPK, ld_shared_b32(scratch + 4 * (SELECTED + rank)), selected)
    gl.store(block_indices + row * out_stride + rank, selected)
