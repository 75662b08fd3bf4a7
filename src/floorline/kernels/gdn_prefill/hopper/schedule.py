# mypy: allow-untyped-defs
# mypy: disable-error-code="assignment,misc"
"""Which tokens a CTA takes. Every warp reads `cu_seqlens` for itself, so the lengths never leave the GPU.

A sequence of over `longest_uncut` tokens is cut at each multiple of `piece` on the packed token axis. Cut j lies before
token (j + 1) piece, so its place in the workspace needs no prefix sum.
"""

from typing import Any, NamedTuple

from floorline.kernels.gdn_prefill.addressing import save_point, seq_start
from floorline.kernels.gdn_prefill.hopper import instructions as op
from floorline.kernels.gdn_prefill.hopper.stages import SIZE, Run, mailbox
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit

SORT_RUN = gl.constexpr(128)  # sequences are sorted by length within runs of this many


class Batch(NamedTuple):
    cu_seqlens: Any
    tokens: Any
    sequences: Any
    piece: Any
    longest_uncut: Any


class Work(NamedTuple):
    run: Any
    is_cut: Any  # the sequence has other pieces
    cut: Any  # then, the cut at which the run starts, or if it `is_first` that at which it ends
    is_first: Any  # of the sequence's pieces
    is_last: Any
    saves: Any  # the state at the run's `middle` is the one to save


@jit
def _start(batch, sequence):
    return seq_start(batch.cu_seqlens, gl.minimum(sequence, batch.sequences), batch.tokens)


@jit
def bounds(batch, sequence):
    """Return a sequence's first token and its end. One past the last is empty."""
    return _start(batch, sequence), _start(batch, sequence + 1)


@jit
def work_of(batch, sequence, cut, save_at, CUTS: gl.constexpr):
    """Return the `Work` of the sequence's piece that starts at a cut, or with -1 of its first."""
    first, end = bounds(batch, sequence)
    begin, stop, is_cut, is_first = first, end, False, cut < 0
    if CUTS:
        begin, is_cut = gl.where(is_first, first, (cut + 1) * batch.piece), end - first > batch.longest_uncut
        ends_at = begin // batch.piece
        stop, cut = (
            gl.where(is_cut, gl.minimum((ends_at + 1) * batch.piece, end), end),
            gl.where(is_first, ends_at, cut),
        )
    middle, saves = stop, False
    if save_at is not None:
        saved_at = save_point(save_at, sequence, first, end)
        saves = (saved_at >= gl.where(is_first, begin, begin + 1)) & (saved_at <= gl.maximum(begin, stop))
        middle = gl.where(saves, saved_at, stop)
    return Work(Run(begin, middle, stop), is_cut, cut, is_first, stop == end, saves)


@jit
def sequence_of_cut(batch, cut):
    """Return the sequence that is cut there, or -1 if none is."""
    found, token = -1, (cut + 1) * batch.piece
    for base in range(0, batch.sequences, 32):
        sequence = base + (ptx.thread_index() & 31)
        first, end = bounds(batch, sequence)
        found = gl.where((first < token) & (token < end) & (end - first > batch.longest_uncut), sequence, found)
    return op.warp_max(found)


@jit
def cut_sequence(batch, number):
    """Return the `number`-th sequence that is cut, or one past the last sequence if there are not so many."""
    found = -1
    for _ in range(number + 1):  # Only a few can be long enough.
        earliest = batch.sequences
        for base in range(found + 1, batch.sequences, 32):
            sequence = base + (ptx.thread_index() & 31)
            first, end = bounds(batch, sequence)
            earliest = gl.where(end - first > batch.longest_uncut, gl.minimum(earliest, sequence), earliest)
        found = -op.warp_max(-earliest)
    return found


@jit
def _ranked(batch, rank, S: gl.constexpr):
    """Return the sequence of this rank, with the longest of each run first. The warps share the work, and meet."""
    base, lane = rank // SORT_RUN * SORT_RUN, ptx.thread_index() & 31
    priorities = ()
    for i in gl.static_range(0, SORT_RUN, 32):
        first, end = bounds(batch, base + i + lane)
        priorities += ((gl.maximum(end - first, 0) >> 6) * SORT_RUN - i - lane,)  # distinct, and lowest past the last
    for place in range(ptx.warp_index(), gl.minimum(batch.sequences - base, SORT_RUN), gl.num_warps()):
        own, ahead = priorities[0], 0
        for i in gl.static_range(1, len(priorities)):
            own = gl.where(place >= 32 * i, priorities[i], own)
        own = op.shfl(own, place & 31)
        for i in gl.static_range(len(priorities)):
            ahead += (priorities[i] > own).to(gl.int32)
        ptx.st_shared_b32(mailbox(S), base + place, ptx.redux_add(ahead) == rank - base)
    ptx.sync_cta()
    return ptx.opaque(ptx.ld_shared_b32(mailbox(S)))


@jit
def longest_first(batch, number, first_row, rows, spares, longest_unhalved, S: gl.constexpr):
    """Return a CTA's sequence, first row and count of rows. Started late, a long sequence would run on alone.

    Each of the first `spares` sequences has a second CTA, which takes half the rows if the sequence is long enough to
    set the time. Otherwise that CTA gets sequence -1. All its warps must call this, since they meet here.
    """
    has_spare, is_spare = number < 2 * spares, (number & 1) == 1
    sequence = _ranked(batch, gl.where(has_spare, number >> 1, number - spares), S)
    if has_spare:
        first, end = bounds(batch, sequence)
        if end - first > longest_unhalved:
            first_row, rows = gl.where(is_spare, SIZE // 2, 0), gl.to_tensor(SIZE // 2)
        elif is_spare:
            sequence = -1
    return sequence, first_row, rows


@jit
def zero_unowned(batch, output, stride, WIDTH: gl.constexpr):
    """Zero this CTA's share of the output rows before the first sequence and after the last, with one warp."""
    first, end = _start(batch, 0), _start(batch, batch.sequences)
    if (first > 0) | (end < batch.tokens):
        lane, zero = ptx.thread_index() & 31, gl.to_tensor(0)
        for base in range(0, batch.sequences, 32):  # `cu_seqlens` that is padded with zeros must not wipe the results
            end = gl.maximum(end, _start(batch, base + lane))
        end = op.warp_max(end)
        for i in range(gl.program_id(0), first + batch.tokens - end, gl.num_programs(0)):
            row = output + gl.where(i < first, i, i - first + end).to(gl.int64) * stride + lane * 8
            for column in range(0, WIDTH, 256):
                op.st_global(row + column, (zero, zero, zero, zero), column + lane * 8 < WIDTH)
