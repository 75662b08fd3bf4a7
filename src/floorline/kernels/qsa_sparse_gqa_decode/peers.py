"""SGLang's ways to attend to listed blocks. Bringing the inputs into its form is not timed."""

import functools

import torch
from torch import Tensor

from floorline.kernels.case_types import Inputs, Prepared, on_new_inputs
from floorline.kernels.peers import SGLANG, fastest
from floorline.kernels.planning import ceil_div
from floorline.kernels.qsa_sparse_gqa_decode.plan import BLOCK

FA3_TABLE_ALIGN = 64  # SGLang pads its table of slots to a multiple of this


class _ForSglang:
    """The inputs as SGLang keeps them: flat caches, and a table of every token's slot."""

    def __init__(self, inputs: Inputs, dtype: torch.dtype | None = None) -> None:
        from sglang.srt.layers.attention.qsa.kernel import expand_qsa_block_indices as expand

        self._inputs, q, blocks, self.lengths = inputs, inputs["q"], inputs["block_indices"], inputs["seq_lens"]
        self._positions = self.lengths - 1
        self.tokens = functools.partial(expand, blocks, self._positions, self.lengths, BLOCK, BLOCK * blocks.shape[1])
        self.q, self.scale = torch.empty_like(q, dtype=dtype), inputs.get("sm_scale") or q.shape[2] ** -0.5
        self.k, self.v = (inputs[name].flatten(0, 1) for name in ("k_cache", "v_cache"))
        self.rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        self._places = torch.arange(inputs["k_cache"].shape[1], dtype=torch.int32, device=q.device)
        self.slots = self.rows.new_empty((len(q), inputs["page_table"].shape[1] * len(self._places)))

    def refresh(self) -> None:
        firsts = self._inputs["page_table"][:, :, None] * len(self._places)
        torch.add(firsts, self._places, out=self.slots.view(*firsts.shape[:2], -1))
        torch.sub(self.lengths, 1, out=self._positions)
        self.q.copy_(self._inputs["q"])


def _sglang_in_place(inputs: Inputs) -> Prepared:
    """Pass q as fp16: SGLang rounds the scaled queries to their own type, which fails the check in bf16."""
    from sglang.srt.layers.attention.qsa.sparse_attn import sparse_gqa_paged_prefill_triton as attend

    t = _ForSglang(inputs, torch.float16)
    return Prepared(
        lambda: attend(t.q, t.k, t.v, t.slots, t.tokens(), t.rows, t.lengths, t.scale, max_q=1),
        on_new_inputs(inputs, t.refresh),
        lambda output: output.to(t.k.dtype),
    )


def _sglang_gathered(inputs: Inputs) -> Prepared:
    from sglang.kernels.kda_kernels.qwen38_qsa_sm121.kernel import qwen38_qsa_sm121 as attend
    from sglang.srt.layers.attention.qsa import sparse_attn

    t = _ForSglang(inputs)
    (batch, width), counts, starts = t.tokens().shape, torch.empty_like(t.rows[:-1]), torch.empty_like(t.rows)
    packed = [cache.new_empty((batch * width, *cache.shape[1:])) for cache in (t.k, t.v)]

    def call() -> Tensor:
        tokens = t.tokens()
        sparse_attn.qwen_sparse_fa2_cu_seqlens_triton(t.lengths, tokens, counts, starts, batch, width)
        sparse_attn.qwen_sparse_kv_extraction_compact_triton(
            t.k, t.v, t.slots, t.rows, tokens, t.lengths, starts, *packed, batch, width
        )
        return attend(t.q, *packed, t.rows, starts, t.scale)

    return Prepared(call, on_new_inputs(inputs, t.refresh))


def _sglang_fa3(inputs: Inputs) -> Prepared:
    """Run SGLang's path on an H100: expand the blocks, list their slots, and call FlashAttention-3 on pages of 1."""
    from sgl_kernel.flash_attn import flash_attn_with_kvcache
    from sglang.srt.layers.attention.qsa.sparse_attn import qwen_sparse_fa3_page_table_triton

    t = _ForSglang(inputs)
    (batch, width), reset = t.tokens().shape, on_new_inputs(inputs, t.refresh)
    table, counts = t.rows.new_empty(batch, FA3_TABLE_ALIGN * ceil_div(width, FA3_TABLE_ALIGN)), t.rows.new_empty(batch)
    options = {"page_table": table, "cache_seqlens": counts, "softmax_scale": t.scale}

    def call(num_splits: int) -> Tensor:
        qwen_sparse_fa3_page_table_triton(t.slots, t.rows, t.tokens(), t.lengths, table, counts)
        return flash_attn_with_kvcache(t.q[:, None], t.k[:, None], t.v[:, None], num_splits=num_splits, **options)

    # SGLang passes 0, which leaves the number of splits to FlashAttention-3.
    calls = [functools.partial(call, num_splits) for num_splits in (0, 1, 4, 32)]
    return fastest(functools.partial(Prepared, each, reset, lambda output: output[:, 0]) for each in calls)


PEERS = (
    SGLANG.peer("SGLang FlashAttention-3 in place", _sglang_fa3),
    SGLANG.peer("SGLang in place", _sglang_in_place),
    SGLANG.peer("SGLang gather and split", _sglang_gathered),
)
