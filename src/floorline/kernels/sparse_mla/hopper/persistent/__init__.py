# mypy: allow-untyped-defs
"""Persistent, warp-specialised prefill, and decode of many rows. A CTA takes 64 heads of one row after another.

The two kernels differ in their producer, which brings 64 keys a step into shared memory as bf16. A step is 2,048 cycles
of tensor-core work: 1,024 for QK, and 512 for each half of PV. Q and two stages of KV fill shared memory, so there is
no third stage, and the softmax is hidden instead by holding the right half's PV back until the next QK is issued.
`pipeline.py` has the table of barriers.

As in `parts/ptx.py`, a scalar is a thread's own, and a tile is a tuple of them.
"""

from floorline.kernels.parts import ptx
from floorline.kernels.parts.ptx_gemm import allocate_shared
from floorline.kernels.runtime.gluon import gl, jit
from floorline.kernels.sparse_mla.epilogue import PARAMS_VARYING, Params
from floorline.kernels.sparse_mla.hopper.decode.gather import prefetch_lists
from floorline.kernels.sparse_mla.hopper.persistent import pipeline as pipe
from floorline.kernels.sparse_mla.hopper.persistent.consumer import consume_left, consume_right
from floorline.kernels.sparse_mla.hopper.persistent.expand import expand
from floorline.kernels.sparse_mla.hopper.persistent.gather import gather, prefetch_list
from floorline.kernels.sparse_mla.indices import (
    DECODE_VARYING,
    DIVISOR_VARYING,
    PREFILL_VARYING,
    IndexList,
    PagedCache,
    Queries,
)


@jit(do_not_specialize=["kv_stride", *PREFILL_VARYING, *PARAMS_VARYING])
def mla_gather_kernel(
    q_desc, o_desc, q, q_stride, q_head_stride, kv, kv_stride,
    indices, stride, topk, tokens, length, length_rows, scale, rows, heads, ctas, splits,
    sink, sink_heads, lse, lse_stride, lse_heads, max_logits, max_stride, max_heads, workspace, C: gl.constexpr,
):  # fmt: skip
    """Run prefill, over bf16 tokens. `kv_stride` is in units of 16 bytes."""
    entries = IndexList(indices, stride, topk, tokens, length, length_rows)
    params = Params(rows, heads, ctas, splits, sink, sink_heads, lse, lse_stride, lse_heads,
                    max_logits, max_stride, max_heads, workspace)  # fmt: skip
    prefetch_list(entries, pipe.first_row(params), ptx.thread_index())
    smem = allocate_shared(pipe.SHARED_BYTES)
    pipe.start(params, C)
    queries = Queries(q, q_stride, q_head_stride)
    gl.warp_specialize(
        [
            (gather, (kv, kv_stride.to(gl.int64) * 8, queries, entries, params)),
            (consume_left, (params, scale, C)),
            (consume_right, (params, C)),
        ],
        [4, 4],
        [208, 160],  # registers, which leave the producer 72
    )
    smem._keep_alive()


@jit(do_not_specialize=[*DECODE_VARYING, *DIVISOR_VARYING, *PARAMS_VARYING])
def mla_expand_kernel(
    q_desc, o_desc, indices8, stride8, topk8, tokens8, length8, length_rows8,
    indices4, stride4, topk4, tokens4, length4, length_rows4,
    base8, page_size8, page_stride8, code_stride8, scale_start8, scale_stride8,
    base4, page_size4, page_stride4, code_stride4, scale_start4, scale_stride4,
    multiplier8, shift8, multiplier4, shift4, q, q_stride, q_head_stride, scale, rows, heads, ctas, splits,
    sink, sink_heads, lse, lse_stride, lse_heads, max_logits, max_stride, max_heads, workspace, C: gl.constexpr,
):  # fmt: skip
    """Run decode, over the quantised caches."""
    lists = (
        IndexList(indices8, stride8, topk8, tokens8, length8, length_rows8),
        IndexList(indices4, stride4, topk4, tokens4, length4, length_rows4),
    )
    caches = (
        PagedCache(base8, page_size8, page_stride8, code_stride8, scale_start8, scale_stride8),
        PagedCache(base4, page_size4, page_stride4, code_stride4, scale_start4, scale_stride4),
    )
    params = Params(rows, heads, ctas, splits, sink, sink_heads, lse, lse_stride, lse_heads,
                    max_logits, max_stride, max_heads, workspace)  # fmt: skip
    prefetch_lists(lists, pipe.first_row(params), ptx.thread_index())
    smem = allocate_shared(pipe.SHARED_BYTES)
    pipe.start(params, C)
    divisors = ((multiplier8, shift8), (multiplier4, shift4))
    gl.warp_specialize(
        [
            (expand, (Queries(q, q_stride, q_head_stride), lists, caches, divisors, params, C)),
            (consume_left, (params, scale * C.descale, C)),
            (consume_right, (params, C)),
        ],
        [4, 4],
        [208, 160],  # registers, which leave the producer 72
    )
    smem._keep_alive()
