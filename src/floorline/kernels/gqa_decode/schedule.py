# mypy: allow-untyped-defs
"""The order in which a ragged batch's sequences start, when they are more than the GPU holds at once.

A long sequence that starts last streams on alone, at a fraction of the bandwidth. That costs 5% of a batch of 64.
"""

from floorline.kernels.runtime.gluon import gl, jit

LAST = gl.constexpr(64)  # sequences that are sorted. Earlier ones end before the GPU drains.


@jit
def longest_first(turn, sequences, seq_lens, kv_indptr):
    """The sequence whose `turn` it is. Whatever the lengths hold, each gets one turn, because no two ranks tie."""
    PAIRS: gl.constexpr = gl.BlockedLayout([1, 4], [16, 2], [gl.num_warps(), 1], [1, 0])
    first, sequence = gl.maximum(sequences - LAST, 0), turn.to(gl.int32)
    if sequence >= first:
        own = gl.arange(0, LAST, gl.SliceLayout(1, PAIRS))
        present = first + own < sequences
        if seq_lens is None:
            length = gl.load(kv_indptr + first + own + 1, present, 0) - gl.load(kv_indptr + first + own, present, 0)
        else:
            length = gl.load(seq_lens + first + own, present, 0)
        # Among equals the earlier goes first, so absent sequences come last.
        urgency = gl.minimum(gl.maximum(length, 0), 2**24).to(gl.int32) * LAST - own
        others = gl.convert_layout(urgency, gl.SliceLayout(0, PAIRS))
        rank = gl.sum((others[None, :] > urgency[:, None]).to(gl.int32), 1)
        sequence = first + gl.sum(gl.where(rank == sequence - first, own, 0), 0)
    return sequence.to(gl.int64)
