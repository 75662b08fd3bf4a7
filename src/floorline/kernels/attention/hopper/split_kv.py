# mypy: allow-untyped-defs
"""Split-KV attention for a few queries: a tile of Q stays in shared memory while one split of K and V streams past.

It is bound by memory and by the time that it takes to start, so a CTA is one warpgroup that loads for itself, with the
barriers of resident.py. It writes partial results, for the merge kernel.
"""

from floorline.kernels.attention.arguments import VARYING
from floorline.kernels.attention.hopper.resident import load_tile
from floorline.kernels.attention.tile_scheduler import block_range, decode_tile, locate_block
from floorline.kernels.parts import wgmma_softmax
from floorline.kernels.parts.pipeline import as_matrix, new_barriers
from floorline.kernels.parts.split_kv import store_partial
from floorline.kernels.parts.wgmma_softmax import as_operand_a, mask_columns, mma_layout, rescale_acc, softmax_step
from floorline.kernels.runtime import gluon
from floorline.kernels.runtime.gluon import barrier, gl, jit, mbarrier, warpgroup_mma


@jit(do_not_specialize=VARYING)
def attention_split_kernel(Q, K, V, workspace, heads, group, q_len, kv_len, scale, STAGES: gl.constexpr):
    BLOCK_M: gl.constexpr = Q.block_shape[2]
    BLOCK_N: gl.constexpr = K.block_shape[2]
    HEAD_DIM: gl.constexpr = K.block_shape[3]
    gluon.griddep_launch_dependents()
    q_smem = gl.allocate_shared_memory(Q.dtype, [1, 1, BLOCK_M, HEAD_DIM], Q.layout)
    kv_smem = gl.allocate_shared_memory(K.dtype, [2 * STAGES, 1, 1, BLOCK_N, HEAD_DIM], K.layout)  # K and V in turn
    full = new_barriers(2 * STAGES + 1, 1)  # those buffers, then Q
    gluon.fence_async_shared()
    tile, split, num_splits = gl.program_id(0), gl.program_id(1), gl.num_programs(1)
    m_block, batch, head = decode_tile(tile, gl.cdiv(q_len, BLOCK_M), heads)
    row = m_block * BLOCK_M
    n_first, n_end = block_range(0, kv_len, 0, split, num_splits, BLOCK_N)
    load_tile(Q, [batch, head, row, 0], full.index(2 * STAGES), q_smem)
    for i in gl.static_range(STAGES):
        kv_head = head // group
        key, _, _ = locate_block(n_first + i, 0, kv_len, BLOCK_N)
        load_tile(K, [batch, kv_head, key, 0], full.index(2 * i), kv_smem.index(2 * i), n_first + i < n_end)
        load_tile(V, [batch, kv_head, key, 0], full.index(2 * i + 1), kv_smem.index(2 * i + 1), n_first + i < n_end)

    acc, raw_max, row_sum = wgmma_softmax.init_softmax(HEAD_DIM, BLOCK_N)
    mbarrier.wait(full.index(2 * STAGES), 0)
    for n_block in range(n_first, n_end):
        stage, phase = (n_block - n_first) % STAGES * 2, (n_block - n_first) // STAGES & 1
        refill = n_block + STAGES < n_end
        next_key, _, _ = locate_block(n_block + STAGES, 0, kv_len, BLOCK_N)
        mbarrier.wait(full.index(stage), phase)
        scores = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, mma_layout(BLOCK_N))
        q_tile, k_tile = as_matrix(q_smem), as_matrix(kv_smem.index(stage))
        scores = warpgroup_mma(q_tile, k_tile.permute((1, 0)), scores, use_acc=False)
        barrier()
        load_tile(K, [batch, kv_head, next_key, 0], full.index(stage), kv_smem.index(stage), refill)
        start, low, high = locate_block(n_block, 0, kv_len, BLOCK_N)
        if low + BLOCK_N > high:
            scores = mask_columns(scores, low - start, gl.full([BLOCK_M], high - start, gl.int32, raw_max.type.layout))
        probs, raw_max, row_sum, alpha = softmax_step(scores, raw_max, row_sum, scale)
        acc = rescale_acc(acc, alpha)
        mbarrier.wait(full.index(stage + 1), phase)
        acc = warpgroup_mma(as_operand_a(probs, Q.dtype, HEAD_DIM), as_matrix(kv_smem.index(stage + 1)), acc)
        barrier()
        load_tile(V, [batch, kv_head, next_key, 0], full.index(stage + 1), kv_smem.index(stage + 1), refill)

    lse, inv_sum = wgmma_softmax.finalize_wgmma(raw_max, row_sum, scale, HEAD_DIM)
    offsets = gl.arange(0, BLOCK_M, inv_sum.type.layout)
    dim = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, acc.type.layout))
    partials = workspace.to(gl.pointer_type(gl.float32))
    index, count = tile * num_splits + split, gl.num_programs(0) * num_splits
    store_partial(partials, index, count, acc * inv_sum[:, None], lse, offsets, dim, offsets < q_len - row, BLOCK_M)
