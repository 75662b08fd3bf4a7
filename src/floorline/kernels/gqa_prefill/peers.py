"""Other libraries' prefill over a paged cache."""

import functools
from typing import Any

import torch

from floorline.kernels.attention.peers import FLASHINFER_BACKENDS
from floorline.kernels.case_types import Inputs, Peer, Prepared, on_new_inputs
from floorline.kernels.gqa_decode import peers as decode
from floorline.kernels.peers import FA4, FLASHINFER, fastest


def _flashinfer(inputs: Inputs) -> Prepared:
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    def planned(backend: str) -> Prepared:
        wrapper = BatchPrefillWithPagedKVCacheWrapper(decode.flashinfer_workspace(inputs), backend=backend)
        return decode.flashinfer_plan(wrapper, inputs, decode.query_starts(inputs), causal=True)

    return fastest(functools.partial(planned, backend) for backend in FLASHINFER_BACKENDS)


def _fa4(inputs: Inputs) -> Prepared:
    from flash_attn.cute import flash_attn_varlen_func

    starts, (table, reset) = decode.query_starts(inputs), decode.page_table(inputs)
    call = functools.partial(
        flash_attn_varlen_func,
        *(inputs[name] for name in ("q", "k_cache", "v_cache")),
        cu_seqlens_q=starts,
        max_seqlen_q=int(starts.diff().max()),
        seqused_k=decode.seq_lens(inputs).int(),
        page_table=table,
        softmax_scale=inputs.get("sm_scale"),
        causal=True,
        return_lse=True,
    )
    calls = (functools.partial(call, pack_gqa=pack_gqa) for pack_gqa in (True, False))
    return fastest(functools.partial(Prepared, each, reset, decode.finish_by_head) for each in calls)


def _fa2_gathered(inputs: Inputs) -> Prepared:
    q, starts, ends = inputs["q"], decode.query_starts(inputs), inputs["kv_indptr"].int()
    k, v = (q.new_empty(len(inputs["kv_indices"]), *inputs["k_cache"].shape[2:]) for _ in range(2))
    ragged = (starts, ends, int(starts.diff().max()), int(ends.diff().max()))

    def call() -> Any:
        forward = torch.ops.aten._flash_attention_forward
        return forward(q, k, v, *ragged, 0.0, True, False, scale=inputs.get("sm_scale"))[:2]

    gather = on_new_inputs(inputs, lambda: decode.gather_pages(inputs, inputs["kv_indices"], k, v))
    return Prepared(call, gather, decode.finish_by_head)


PAGED = (
    Peer("FlashAttention-2, gathered", functools.partial(decode.by_token, _fa2_gathered)),
    *decode.FLASH_ATTENTION_3,
    FA4.peer("FlashAttention-4", _fa4),
    FLASHINFER.peer("FlashInfer", _flashinfer),
)
