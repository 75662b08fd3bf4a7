"""Inputs and peers. SGLang keeps a table of every token's slot; building it is not timed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floorline.kernels.case import Case, Contender, Inputs, Prepared, Shapes, normal
from floorline.kernels.qsa_index_topk.cases import shuffled_pages
from floorline.kernels.qsa_index_topk.spec import lengths
from floorline.kernels.qsa_sparse_gqa_decode import reference
from floorline.kernels.qsa_sparse_gqa_decode.op import qsa_sparse_gqa_decode
from floorline.kernels.qsa_sparse_gqa_decode.plan import BLOCK
from floorline.kernels.qsa_sparse_gqa_decode.spec import chosen_blocks


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    rows, width = shapes["block_indices"]
    lists = [blocks + [-1] * (width - len(blocks)) for blocks in chosen_blocks(shapes.axes)]
    return {
        "q": 2 * normal(shapes["q"], generator),
        **{name: normal(shapes[name], generator) for name in ("k_cache", "v_cache")},
        "page_table": shuffled_pages(shapes, generator),
        "block_indices": torch.tensor(lists, device=generator.device).view(rows, width),
        "seq_lens": torch.tensor(lengths(shapes.axes), device=generator.device),
    }


def _ours(inputs: Inputs) -> Callable[[], Any]:
    return functools.partial(qsa_sparse_gqa_decode, **inputs)


def _for_sglang(inputs: Inputs) -> tuple[Callable[[], Tensor], Tensor, Tensor, Tensor, Tensor, float]:
    """Its step from blocks to tokens; the flat caches; the table of slots; 0 to B; and the scale."""
    from sglang.srt.layers.attention.qsa.kernel import expand_qsa_block_indices

    q, blocks, seq_lens, page_size = (
        inputs["q"],
        inputs["block_indices"],
        inputs["seq_lens"],
        inputs["k_cache"].shape[1],
    )
    slots = inputs["page_table"][:, :, None] * page_size + torch.arange(page_size, device=q.device)
    return (
        functools.partial(expand_qsa_block_indices, blocks, seq_lens - 1, seq_lens, BLOCK, BLOCK * blocks.shape[1]),
        inputs["k_cache"].flatten(0, 1),
        inputs["v_cache"].flatten(0, 1),
        slots.flatten(1).int(),
        torch.arange(len(q) + 1, dtype=torch.int32, device=q.device),
        inputs.get("sm_scale") or q.shape[2] ** -0.5,
    )


def _sglang_in_place(inputs: Inputs, dtype: torch.dtype | None = None) -> Prepared:
    """It rounds the scaled queries to their own type, which in bf16 often fails the check. Converting is not timed."""
    from sglang.srt.layers.attention.qsa.sparse_attn import sparse_gqa_paged_prefill_triton as attend

    expand, k, v, slots, rows, scale = _for_sglang(inputs)
    q = inputs["q"].to(dtype or k.dtype, copy=True)
    return Prepared(
        lambda: attend(q, k, v, slots, expand(), rows, inputs["seq_lens"], scale, max_q=1),
        reset=lambda: q.copy_(inputs["q"]),
        finish=lambda output: output.to(k.dtype),
    )


def _sglang_gathered(inputs: Inputs) -> Prepared:
    from sglang.kernels.kda_kernels.qwen38_qsa_sm121.kernel import qwen38_qsa_sm121 as attend
    from sglang.srt.layers.attention.qsa import sparse_attn

    expand, k, v, slots, rows, scale = _for_sglang(inputs)
    (batch, width), seq_lens = expand().shape, inputs["seq_lens"]
    counts, starts = torch.empty_like(rows[:-1]), torch.empty_like(rows)
    packed = [cache.new_empty((batch * width, *cache.shape[1:])) for cache in (k, v)]

    def call() -> Tensor:
        tokens = expand()
        sparse_attn.qwen_sparse_fa2_cu_seqlens_triton(seq_lens, tokens, counts, starts, batch, width)
        sparse_attn.qwen_sparse_kv_extraction_compact_triton(
            k, v, slots, rows, tokens, seq_lens, starts, *packed, batch, width
        )
        return attend(inputs["q"], *packed, rows, starts, scale)

    return Prepared(call)


CASES = {
    "qsa_sparse_gqa_decode": Case(
        build=_build,
        reference=reference.qsa_sparse_gqa_decode,
        ours=_ours,
        peers=(
            Contender("SGLang in place", _sglang_in_place, "sglang"),
            Contender("SGLang in place, fp16 q", functools.partial(_sglang_in_place, dtype=torch.float16), "sglang"),
            Contender("SGLang gather and split", _sglang_gathered, "sglang"),
        ),
    )
}
