# mypy: allow-untyped-defs
"""The shared memory and barriers of the warpgroups.

Each counts the steps of all its CTA's rows in `kv_count`, which gives the stage and the phase. There are two stages of
KV, each in a left (0) and a right (1) half of 256 channels.

    barrier      arrives                                                     waits
    full[half]   producer; the left one covers mask and steps_left           left consumer
    empty[half]  the half's PV has ended, or the O staged there has left     producer; left consumer, for probs
    q_full       TMA, with a row's Q                                         left consumer
    P_READY      left consumer, having stored probs and alpha                right consumer
    QK_ISSUED    left consumer, so that the right PV overlaps its softmax    right consumer
    O_READY      left consumer, having staged its half of O                  right consumer
"""

import math
from typing import Any, NamedTuple

from floorline.kernels.parts.pipeline import new_barriers
from floorline.kernels.runtime.gluon import barrier, gl, jit, mbarrier
from floorline.kernels.sparse_mla import plan
from floorline.kernels.sparse_mla.epilogue import HALF_DIM

TILE = gl.constexpr(plan.TILE)
THREADS = gl.constexpr(128)  # of a warpgroup. Each one's cp.async copies arrive for it
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
PER_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class SharedStorage(NamedTuple):
    q: Any
    kv: Any
    probs: Any
    per_head: Any  # rows ALPHA, FACTOR and SINK
    mask: Any  # of four steps: 0 or -inf for each key
    steps_left: Any  # of four steps: how many the row has left
    full: Any
    empty: Any
    q_full: Any


@jit
def new_storage():
    q = gl.allocate_shared_memory(gl.bfloat16, [2, TILE, HALF_DIM], SWIZZLED)
    kv = gl.allocate_shared_memory(gl.bfloat16, [4, TILE, HALF_DIM], SWIZZLED)
    probs = gl.allocate_shared_memory(gl.bfloat16, [TILE, TILE], SWIZZLED)
    per_head = gl.allocate_shared_memory(gl.float32, [3, TILE], PLAIN)
    mask = gl.allocate_shared_memory(gl.float32, [4, TILE], PLAIN)
    steps_left = gl.allocate_shared_memory(gl.int32, [4, 1], PLAIN)
    full = gl.allocate_shared_memory(gl.int64, [4, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(4):
        mbarrier.init(full.index(i), count=THREADS + 1 - i % 2)
    empty, q_full = new_barriers(4, 1), new_barriers(1, 1).index(0)
    return SharedStorage(q, kv, probs, per_head, mask, steps_left, full, empty, q_full)


@jit
def first_row(params):
    """Return the CTA's first row. Rows go from the last, since in a causal chunk that has the longest list."""
    return params.rows - 1 - gl.program_id(0)


@jit
def next_row(row, odd, params):
    """Return the CTA's next row, or a negative number. Odd waves run backwards, which evens out growing lists."""
    cta = gl.program_id(0)
    return row - gl.where(odd != 0, 2 * cta + 1, 2 * (params.ctas - cta) - 1)


@jit
def stage_at(stages, kv_count, half):
    return stages.index((kv_count & 1) * 2 + half)


@jit
def wait_stage(barriers, kv_count, half):
    """Wait for a step's barrier. Those of steps before the first pass at once."""
    mbarrier.wait(stage_at(barriers, kv_count, half), (kv_count >> 1) & 1)


@jit
def sync_and_arrive(target, pred=True):
    """Arrive on an mbarrier once, when the whole warpgroup has come."""
    barrier()
    mbarrier.arrive(target, pred=pred)


@jit
def publish_step(smem, kv_count, valid, steps_left):
    smem.mask.index(kv_count & 3).store(gl.where(valid, 0.0, -math.inf))
    smem.steps_left.index(kv_count & 3).store(gl.full([1], steps_left, gl.int32, PER_THREAD))


@jit
def is_last_step(smem, kv_count):
    return smem.steps_left.index(kv_count & 3).load(PER_THREAD).item() == 1
