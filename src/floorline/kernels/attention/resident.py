"""Many queries by a few keys: K and V stay in shared memory, and the softmax is a single step.

The work is bound by reading the queries and writing the result. A program is one warpgroup, and the two to four that
share an SM overlap one another's products, exponentials and stores. Neighbouring programs take neighbouring heads, so
that together they read whole tokens.
"""

import math
from typing import Any

from floorline.kernels.attention.arguments import VARYING, by_head, lse_of, scale_of
from floorline.kernels.attention.plan import Plan, Problem, tiling
from floorline.kernels.parts.ring import matrix
from floorline.kernels.parts.softmax import LOG2_E
from floorline.kernels.parts.weights import as_operand, product_layout
from floorline.kernels.runtime.gluon import (
    barrier,
    blocks,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from floorline.kernels.runtime.launch import Launch


@jit
def _fetch(source, corner, arrived, buffer, wanted=True):
    mbarrier.expect(arrived, source.block_type.nbytes, pred=wanted)
    tma_load(source, corner, arrived, buffer, pred=wanted)


@jit(do_not_specialize=VARYING)
def attention_resident_kernel(Q, K, V, OUT, lse, l_b, l_h, heads, group, queries, keys, scale, STAGES: gl.constexpr):
    ROWS: gl.constexpr = Q.block_shape[2]
    KEYS: gl.constexpr = K.block_shape[2]
    SIZE: gl.constexpr = K.block_shape[3]
    asking = gl.allocate_shared_memory(Q.dtype, [STAGES, 1, 1, ROWS, SIZE], Q.layout)
    held = gl.allocate_shared_memory(K.dtype, [2, 1, 1, KEYS, SIZE], K.layout)
    result = gl.allocate_shared_memory(OUT.dtype, [1, 1, ROWS, SIZE], OUT.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [STAGES + 2, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES + 2):
        mbarrier.init(arrived.index(i), count=1)
    fence_async_shared()
    batch, head = gl.program_id(0) // heads, gl.program_id(0) % heads
    first, stride = gl.program_id(1) * ROWS, gl.num_programs(1) * ROWS
    _fetch(Q, [batch, head, first, 0], arrived.index(0), asking.index(0))
    _fetch(K, [batch, head // group, 0, 0], arrived.index(STAGES), held.index(0))
    _fetch(V, [batch, head // group, 0, 0], arrived.index(STAGES + 1), held.index(1))
    for i in gl.static_range(1, STAGES):
        _fetch(Q, [batch, head, first + i * stride, 0], arrived.index(i), asking.index(i), i * stride < queries - first)

    SCORES: gl.constexpr = product_layout(KEYS)
    TOTAL: gl.constexpr = product_layout(SIZE)
    mbarrier.wait(arrived.index(STAGES), 0)
    for turn in range(gl.cdiv(queries - first, stride)):
        stage, row = turn % STAGES, first + turn * stride
        mbarrier.wait(arrived.index(stage), turn // STAGES & 1)
        scores, across = gl.zeros([ROWS, KEYS], gl.float32, SCORES), matrix(held.index(0)).permute((1, 0))
        scores = warpgroup_mma(matrix(asking.index(stage)), across, scores, use_acc=False)
        barrier()
        ahead = STAGES * stride
        _fetch(Q, [batch, head, row + ahead, 0], arrived.index(stage), asking.index(stage), ahead < queries - row)
        scores = gl.where(gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :] < keys, scores, -math.inf)
        top = gl.max(scores, 1) * scale
        weights = gl.exp2(scores * scale - top[:, None])
        weight, operand = gl.sum(weights, 1), as_operand(weights, Q.dtype, TOTAL)
        mbarrier.wait(arrived.index(STAGES + 1), 0)
        total = gl.zeros([ROWS, SIZE], gl.float32, TOTAL)
        summing = warpgroup_mma(operand, matrix(held.index(1)), total, use_acc=False, is_async=True)
        if lse is not None:
            rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
            own = lse + batch.to(gl.int64) * l_b + head.to(gl.int64) * l_h
            gl.store(own + rows, (top + gl.log2(weight)) / LOG2_E, rows < queries)
        factor = gl.convert_layout(1 / weight, gl.SliceLayout(1, TOTAL), True)
        tma_store_wait(0)
        barrier()
        total, _ = warpgroup_mma_wait(0, deps=[summing, operand])
        matrix(result).store((total * factor[:, None]).to(OUT.dtype))
        fence_async_shared()
        barrier()
        tma_store(OUT, [batch, head, row, 0], result)
    tma_store_wait(0)


def attend(problem: Problem, plan: Plan, t: Any) -> Launch:
    slots = ((t.q, plan.rows), (t.k, plan.keys), (t.v, plan.keys), (t.output, plan.rows))
    descriptors = [blocks(by_head(slot), 1, 1, rows, problem.head_size) for slot, rows in slots]
    sizes = (problem.heads, problem.heads // t.k.shape[-2], problem.length, problem.keys)
    heads = problem.batch * problem.heads
    return Launch(
        attention_resident_kernel,
        (heads, min(max(1, plan.programs // heads), tiling(problem, plan).per_head), 1),
        (*descriptors, *lse_of(t), *sizes, scale_of(problem, t), plan.stages),
        {"num_warps": 4} | ({"maxnreg": plan.tweak} if plan.tweak else {}),
    )
