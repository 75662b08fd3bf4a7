# mypy: allow-untyped-defs
"""Scoring straight from global memory into the tensor cores' registers. It is bound by memory.

A sum over channels may take them in any order, so each thread loads 16 bytes of a key and holds them as the A operand
of `mma.sync`, with no shared memory and no barrier.

A CTA's first step is fixed, so that its page numbers load together with the lengths. The steps that are left are dealt
out evenly by the live lengths, so one long row among short ones gets the whole GPU.
"""

from typing import Any, NamedTuple

from floorline.kernels.parts.layouts import add
from floorline.kernels.qsa_index_topk import addressing
from floorline.kernels.qsa_index_topk.addressing import TOPK, key_offset, load_length, load_page, relu, scores_pointer
from floorline.kernels.runtime.gluon import gl, griddep_launch_dependents, jit, mma_v2

POOL = gl.constexpr(128)  # neighbouring rows, whose CTAs share their steps. Each warp holds all their lengths


class Pool(NamedTuple):
    first_row: Any
    ends: Any  # for each row, the shared steps up to and with its own
    total: Any
    ctas: Any


@jit
def _count_shared_steps(context_lens, row, rows, capacity, per_row, KEYS: gl.constexpr):
    first_row = row // POOL * POOL
    each = first_row + gl.arange(0, POOL, gl.BlockedLayout([POOL // 32], [32], [gl.num_warps()], [0]))
    lengths = load_length(context_lens, gl.minimum(each, rows - 1), capacity)
    steps = gl.where((each < rows) & (lengths > TOPK), gl.maximum(gl.cdiv(lengths, KEYS) - per_row, 0), 0)
    ends = gl.associative_scan(steps, 0, add)
    return Pool(first_row, ends, gl.max(ends, 0), gl.minimum(rows - first_row, POOL) * per_row)


@jit
def _locate(pool, step, context_lens, capacity, per_row, KEYS: gl.constexpr):
    """Return a shared step's row, its first block, and the row's length, which is 0 past the last step."""
    earlier = (pool.ends <= step) & (step < pool.total)
    row, skipped = pool.first_row + gl.sum(earlier.to(gl.int32), 0), gl.max(gl.where(earlier, pool.ends, 0), 0)
    start = gl.where(step < pool.total, per_row + step - skipped, 0) * KEYS
    return row, start, gl.where(step < pool.total, load_length(context_lens, row, capacity), 0)


@jit(do_not_specialize=addressing.VARYING)
def qsa_stream_score_kernel(
    q, k_cache, page_table, context_lens, workspace, q_b, q_h, k_p, k_t, table_stride, score_stride, rows, capacity,
    pages, HEADS: gl.constexpr, SIZE: gl.constexpr, PAGE: gl.constexpr, KEYS: gl.constexpr, GROUP: gl.constexpr,
    MAX_TILE: gl.constexpr, MORE_STEPS: gl.constexpr,
):  # fmt: skip
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    OPERAND_A: gl.constexpr = gl.DotOperandLayout(0, MMA, 8)
    OPERAND_B: gl.constexpr = gl.DotOperandLayout(1, MMA, 8)
    griddep_launch_dependents()
    row, split, per_row = gl.program_id(0) % rows, gl.program_id(0) // rows, gl.num_programs(0) // rows
    key, start = gl.arange(0, KEYS, gl.SliceLayout(1, OPERAND_A)), split * KEYS
    page = load_page(start + key, page_table + row.to(gl.int64) * table_stride, capacity, PAGE)
    length = load_length(context_lens, row, capacity)
    length = gl.where(length > TOPK, length, 0)
    head = gl.arange(0, 8, gl.SliceLayout(0, OPERAND_B))[None, :]
    q += head.to(gl.int64) * q_h + gl.arange(0, SIZE, gl.SliceLayout(1, OPERAND_B))[:, None]
    channel = gl.arange(0, SIZE, gl.SliceLayout(0, OPERAND_A))[None, :]
    if MORE_STEPS:
        pool = _count_shared_steps(context_lens, row, rows, capacity, per_row, KEYS)
        step = split * (pool.ctas // per_row) + row - pool.first_row
        if start >= length:
            row, start, length = _locate(pool, step, context_lens, capacity, per_row, KEYS)
            page = load_page(start + key, page_table + row.to(gl.int64) * table_stride, length, PAGE)
            step += pool.ctas

    while start < length:
        offset, exists = key_offset(start + key, page, pages, k_p, k_t, PAGE)
        valid = exists & (start + key < length)
        # Keys are read once, and would push the scores out of L2.
        keys = gl.load(k_cache + offset[:, None] + channel, valid[:, None], 0, eviction_policy="evict_first")
        q_tile, scores = (
            gl.load(q + row.to(gl.int64) * q_b, head < HEADS, 0),
            scores_pointer(workspace, row, score_stride),
        )
        next_start, next_length = start, length * 0
        if MORE_STEPS:
            row, next_start, next_length = _locate(pool, step, context_lens, capacity, per_row, KEYS)
            page = load_page(next_start + key, page_table + row.to(gl.int64) * table_stride, next_length, PAGE)
            step += pool.ctas
        score = gl.sum(relu(mma_v2(keys, q_tile, gl.zeros((KEYS, 8), gl.float32, MMA))), 1)
        block = start + gl.arange(0, KEYS, score.type.layout)
        score = gl.where(block < length, score, -1.0).to(gl.int32, bitcast=True)  # so that whole vectors can be read
        gl.store(scores + block, score)
        if length > MAX_TILE:
            maxima = gl.max(score.reshape(KEYS // GROUP, GROUP), 1)
            gl.store(scores + score_stride + start // GROUP + gl.arange(0, KEYS // GROUP, maxima.type.layout), maxima)
        start, length = gl.multiple_of(next_start, KEYS), next_length
