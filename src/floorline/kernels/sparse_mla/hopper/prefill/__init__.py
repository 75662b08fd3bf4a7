# mypy: allow-untyped-defs
"""Persistent, warp-specialised prefill. A CTA takes 64 heads of one row after another, 64 keys a step.

A step is 2,048 cycles of tensor-core work: 1,024 for QK, and 512 for each half of PV. It moves about as many cycles'
worth through shared memory. Q and two stages of KV fill that, so there is no third stage, and the softmax is hidden
instead by holding the right half's PV back until the next QK is issued. `pipeline.py` has the table of barriers.
"""

from floorline.kernels.runtime.gluon import fence_async_shared, gl, jit
from floorline.kernels.sparse_mla.epilogue import PARAMS_VARYING, Params
from floorline.kernels.sparse_mla.hopper.prefill.consumer import O_TILES, consume_left, consume_right, load_q
from floorline.kernels.sparse_mla.hopper.prefill.pipeline import SWIZZLED, TILE, first_row, new_storage
from floorline.kernels.sparse_mla.hopper.prefill.producer import gather, prefetch_list
from floorline.kernels.sparse_mla.indices import PREFILL_VARYING, IndexList, Queries


@jit(do_not_specialize=["kv_stride", *PREFILL_VARYING, *PARAMS_VARYING])
def mla_gather_kernel(
    q_desc, o_desc, o_tile_desc, q, q_stride, q_head_stride, kv, kv_stride,
    indices, stride, topk, tokens, length, length_rows, scale, rows, heads, ctas, splits,
    sink, sink_heads, lse, lse_stride, lse_heads, max_logits, max_stride, max_heads, workspace,
):  # fmt: skip
    """Run prefill, over bf16 tokens. `kv_stride` is in units of 16 bytes."""
    lists = (IndexList(indices, stride, topk, tokens, length, length_rows),)
    params = Params(rows, heads, ctas, splits, sink, sink_heads, lse, lse_stride, lse_heads,
                    max_logits, max_stride, max_heads, workspace)  # fmt: skip
    prefetch_list(lists[0], first_row(params))
    smem = new_storage()
    o_tiles = gl.allocate_shared_memory(gl.bfloat16, [O_TILES, TILE, TILE], SWIZZLED)
    fence_async_shared()
    load_q(q_desc, smem, first_row(params))
    gl.warp_specialize(
        [
            (consume_left, (q_desc, smem, params, scale)),
            (consume_right, (o_desc, o_tile_desc, o_tiles, smem, params)),
            (gather, (kv, kv_stride.to(gl.int64) * 8, Queries(q, q_stride, q_head_stride), smem, lists, params)),
        ],
        [4, 4],
        [184, 80],  # registers, which leave the left consumer 240
    )
