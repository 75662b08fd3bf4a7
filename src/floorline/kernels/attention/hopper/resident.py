# mypy: allow-untyped-defs
"""Attention to a few keys: K and V stay in shared memory while tiles of Q stream past, so the softmax is one step.

It is bound by memory and by the time that it takes to start. A CTA is one warpgroup with little code, and the two or
three that share an SM overlap one another's wgmmas, exponentials and stores. Neighbouring CTAs take neighbouring heads,
so that together they read whole tokens. Each buffer has a `full` barrier, and is refilled after a barrier of the CTA.
"""

import math

from floorline.kernels.attention.arguments import VARYING
from floorline.kernels.parts.pipeline import as_matrix, new_barriers
from floorline.kernels.parts.softmax import rounded_product, scale_and_shift
from floorline.kernels.parts.wgmma_softmax import as_operand_a, column_indices, mma_layout
from floorline.kernels.runtime import gluon
from floorline.kernels.runtime.gluon import barrier, gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait

# The first conversion clamps even an infinity. The second keeps it, and is otherwise no larger and has the same sign.
_FINITE_TO_FINITE_F16 = gl.constexpr("""{
    .reg .b32 nearest, truncated;
    cvt.rn.satfinite.f16x2.f32 nearest, $2, $1;
    cvt.rz.f16x2.f32 truncated, $2, $1;
    max.u16x2 $0, nearest, truncated;
}""")


@jit
def _round_mean(mean, TYPE: gl.constexpr):
    """Round a mean of values of TYPE. If it is finite, only the probs' rounding can take it beyond fp16's range."""
    if TYPE.is_fp16():
        return gl.inline_asm_elementwise(_FINITE_TO_FINITE_F16, "=r,f,f", [mean], gl.float16, True, 2)
    else:
        return mean.to(TYPE)


@jit
def load_tile(source, corner, full, buffer, pred=True):
    """Start a TMA load into `buffer`, which completes the barrier `full`."""
    mbarrier.expect(full, source.block_type.nbytes, pred=pred)
    gluon.tma_load(source, corner, full, buffer, pred=pred)


@jit(do_not_specialize=VARYING)
def attention_resident_kernel(
    Q, K, V, OUT, lse, lse_b, lse_h, lse_t, lse_unit, heads, group, q_len, kv_len, scale, STAGES: gl.constexpr
):
    BLOCK_M: gl.constexpr = Q.block_shape[2]
    BLOCK_N: gl.constexpr = K.block_shape[2]
    HEAD_DIM: gl.constexpr = K.block_shape[3]
    q_smem = gl.allocate_shared_memory(Q.dtype, [STAGES, 1, 1, BLOCK_M, HEAD_DIM], Q.layout)
    kv_smem = gl.allocate_shared_memory(K.dtype, [2, 1, 1, BLOCK_N, HEAD_DIM], K.layout)  # K, then V
    o_smem = gl.allocate_shared_memory(OUT.dtype, [1, 1, BLOCK_M, HEAD_DIM], OUT.layout)
    full = new_barriers(STAGES + 2, 1)  # the stages of Q, then K, then V
    gluon.fence_async_shared()
    batch, head = gl.program_id(0) // heads, gl.program_id(0) % heads
    first, stride = gl.program_id(1) * BLOCK_M, gl.num_programs(1) * BLOCK_M  # in rows of Q
    load_tile(Q, [batch, head, first, 0], full.index(0), q_smem.index(0))
    load_tile(K, [batch, head // group, 0, 0], full.index(STAGES), kv_smem.index(0))
    load_tile(V, [batch, head // group, 0, 0], full.index(STAGES + 1), kv_smem.index(1))
    for i in gl.static_range(1, STAGES):
        load_tile(Q, [batch, head, first + i * stride, 0], full.index(i), q_smem.index(i), i * stride < q_len - first)

    mbarrier.wait(full.index(STAGES), 0)
    for q_count in range(gl.cdiv(q_len - first, stride)):
        stage, row = q_count % STAGES, first + q_count * stride
        mbarrier.wait(full.index(stage), q_count // STAGES & 1)
        scores = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, mma_layout(BLOCK_N))
        k_tile = as_matrix(kv_smem.index(0)).permute((1, 0))
        scores = warpgroup_mma(as_matrix(q_smem.index(stage)), k_tile, scores, use_acc=False)
        barrier()
        ahead = STAGES * stride
        load_tile(Q, [batch, head, row + ahead, 0], full.index(stage), q_smem.index(stage), ahead < q_len - row)
        # BLOCK_N is the least power of two from 64 up that holds the keys, so above 64 its first half needs no mask.
        column, lane_offset = column_indices(scores)
        scores = gl.where((column < BLOCK_N // 128 * 64) | (column < kv_len - lane_offset), scores, -math.inf)
        raw_max = gl.max(scores, 1)
        row_scale, shift = scale_and_shift(raw_max, scale)
        probs = gl.exp2(scores * row_scale[:, None] - shift[:, None])
        row_sum, p_tile = gl.sum(probs, 1), as_operand_a(probs, Q.dtype, HEAD_DIM)
        mbarrier.wait(full.index(STAGES + 1), 0)
        acc = gl.zeros([BLOCK_M, HEAD_DIM], gl.float32, mma_layout(HEAD_DIM))
        pv = warpgroup_mma(p_tile, as_matrix(kv_smem.index(1)), acc, use_acc=False, is_async=True)
        if lse is not None:
            rows = row + gl.arange(0, BLOCK_M, gl.SliceLayout(1, mma_layout(BLOCK_N)))
            lse_base = lse + batch.to(gl.int64) * lse_b + head.to(gl.int64) * lse_h
            row_lse = (rounded_product(raw_max, scale) + gl.log2(row_sum)) * lse_unit
            gl.store(lse_base + rows.to(gl.int64) * lse_t, row_lse, rows < q_len)
        inv_sum = gl.convert_layout(1 / row_sum, gl.SliceLayout(1, mma_layout(HEAD_DIM)), True)
        gluon.tma_store_wait(0)  # the last tile has left o_smem
        barrier()
        acc, _ = warpgroup_mma_wait(0, deps=[pv, p_tile])
        as_matrix(o_smem).store(_round_mean(acc * inv_sum[:, None], OUT.dtype))
        gluon.fence_async_shared()
        barrier()
        gluon.tma_store(OUT, [batch, head, row, 0], o_smem)
    gluon.tma_store_wait(0)
