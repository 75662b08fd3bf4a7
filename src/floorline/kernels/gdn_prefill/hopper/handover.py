# mypy: allow-untyped-defs
# mypy: disable-error-code="assignment,misc"

"""The hand-over of a state from piece to piece of a long sequence.

A piece takes a state S to S M + Z. M is what it makes of the identity when V is zero, and Z what it makes of zeros. For
each cut and head the workspace holds Z and then M of the piece that ends there, and this kernel replaces each Z with
the true state. A sequence's first piece starts from the given state, so its Z is true already. In M's place it keeps
that given state, which with `inplace` the last piece may overwrite while the first is still to start.

M and S are each split into a high and a low bf16. With fewer bits, a head with a long memory would gather the same
error at every cut. M lies in the order of operand B's registers: [k / 16, n / 16, high or low, lane, 4 words].
"""

from floorline.kernels.gdn_prefill.hopper import instructions as op
from floorline.kernels.gdn_prefill.hopper import schedule, stages
from floorline.kernels.gdn_prefill.hopper.stages import SIZE
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, griddep_launch_dependents, griddep_wait, jit

MATRIX = gl.constexpr(SIZE.value**2)
TILES = gl.constexpr(SIZE.value // 16)  # of 16 columns, one for each warp
# For a head, each with 32 rows. Streaming M binds a CTA, and more CTAs would keep the pieces' own from their SMs.
CTAS = gl.constexpr(4)
_OPERAND = gl.constexpr(512)  # bytes of a 16 x 16 matrix in bf16
_ROW_BYTES = gl.constexpr(2 * TILES.value * _OPERAND.value)  # of 16 rows of S, in both parts


@jit
def summary_of(workspace, cut, head, HEADS: gl.constexpr):
    """Return where Z is. M follows it."""
    return workspace.to(gl.pointer_type(gl.float32)) + (cut * HEADS + head).to(gl.int64) * (2 * MATRIX)


@jit
def store_m(target, acc, warp):
    """Store a consumer warp's 16 rows of M. The CTA's rows start at `target`."""
    target += warp * 16 * SIZE + (ptx.thread_index() & 31) * 4
    for i in gl.static_range(TILES):
        parts = op.high_and_low(acc[8 * i : 8 * i + 8], "bf16")
        for j in gl.static_range(2):
            op.st_global(target + (2 * i + j) * (_OPERAND // 4), [ptx.movmatrix_trans(x) for x in parts[j]], True)


@jit
def _z_pair(corner, PAIR: gl.constexpr):
    """Return where a pair of a thread's two accumulators is, given where its first one is."""
    return corner + ((PAIR // 4 * 16 + PAIR % 2 * 8) * SIZE + PAIR // 2 % 2 * 8)


@jit
def _load_z(corner):
    z = ()
    for i in gl.static_range(8):
        z += op.ld_global_pair(_z_pair(corner, i))
    return z


@jit
def _load_m(summary, warp):
    """Return a warp's 16 columns of M."""
    columns, m = summary + MATRIX + warp * (_OPERAND // 2) + (ptx.thread_index() & 31) * 4, ()
    for i in gl.static_range(2 * TILES):
        m += op.ld_global_floats(columns + (i // 2 * 16 * SIZE + i % 2 * (_OPERAND // 4)))
    return m


@jit
def _times_m(state, z, m):
    """Return a warp's 16 x 16 of S M + Z. The 16 rows of S are in shared memory, at `state`."""
    small, other = ptx.zeros(8), ptx.zeros(8)  # three chains are quicker than one
    for i in gl.static_range(TILES):
        high, low = ptx.ld_shared_v4(state + 2 * i * _OPERAND), ptx.ld_shared_v4(state + (2 * i + 1) * _OPERAND)
        z = op.mma_16x16(high, m[8 * i : 8 * i + 4], z, "bf16")
        small = op.mma_16x16(high, m[8 * i + 4 : 8 * i + 8], small, "bf16")
        other = op.mma_16x16(low, m[8 * i : 8 * i + 4], other, "bf16")
    return op.plus(z, op.plus(small, other))


@jit
def _advanced(state, z, m, exchange, warp):
    """Return a warp's columns of S M + Z. The warps share their columns of S at `exchange`, and meet once."""
    for i in gl.static_range(2):
        high, low = op.high_and_low(state[8 * i : 8 * i + 8], "bf16")
        op.st_shared_v4(exchange + i * _ROW_BYTES + warp * 2 * _OPERAND, high, True)
        op.st_shared_v4(exchange + i * _ROW_BYTES + warp * 2 * _OPERAND + _OPERAND, low, True)
    ptx.sync_cta()
    return _times_m(exchange, z[:8], m) + _times_m(exchange + _ROW_BYTES, z[8:], m)


@jit(do_not_specialize=["tokens", "sequences", "piece", "longest_uncut"], do_not_specialize_on_alignment=["cu_seqlens"])
def gdn_handover_kernel(workspace, cu_seqlens, tokens, sequences, piece, longest_uncut, HEADS: gl.constexpr):
    NEXT: gl.constexpr = HEADS * 2 * MATRIX  # from one cut's summary to the next one's
    griddep_launch_dependents()
    stages.allocate(4 * _ROW_BYTES)  # for alternate cuts, so that the warps meet only once for each
    program, warp, lane = gl.program_id(0), ptx.warp_index(), ptx.thread_index() & 31
    batch = schedule.Batch(cu_seqlens, tokens, sequences, piece, longest_uncut)
    first, end = schedule.bounds(batch, schedule.cut_sequence(batch, program // (CTAS * HEADS)))
    head, corner = program // CTAS % HEADS, (program % CTAS * 32 + (lane >> 2)) * SIZE + warp * 16 + (lane & 3) * 2
    first_cut, last_cut = first // piece, (end - 1) // piece - 1
    if first_cut < last_cut:
        summary = summary_of(workspace, first_cut + 1, head, HEADS)
        ptx.sync_cta()
        griddep_wait()
        state, z, m = _load_z(summary - NEXT + corner), _load_z(summary + corner), _load_m(summary, warp)
        for cut in range(first_cut + 1, last_cut + 1):
            next_z, next_m = z, m
            if cut < last_cut:
                next_z, next_m = _load_z(summary + NEXT + corner), _load_m(summary + NEXT, warp)
            state = _advanced(state, z, m, ptx.shared_base() + (cut & 1) * (2 * _ROW_BYTES) + 16 * lane, warp)
            for i in gl.static_range(8):
                op.st_global(_z_pair(summary + corner, i), state[2 * i : 2 * i + 2], True)
            summary, z, m = summary + NEXT, next_z, next_m
    elif program == 0:
        griddep_wait()  # The pieces wait for this kernel alone, so it must not end before the summaries do.
