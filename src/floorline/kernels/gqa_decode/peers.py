"""Other libraries' attention over a KV cache. `gqa_prefill` shares the adapters that take any number of queries."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from floorline.kernels.case_types import Inputs, Peer, Prepared, on_new_inputs
from floorline.kernels.gqa_decode import reference
from floorline.kernels.peers import FA3, FLASHINFER, fastest
from floorline.kernels.planning import ceil_div

Prepare = Callable[[Inputs], Prepared]
FP8 = torch.float8_e4m3fn
# e4m3 has 3 bits of fraction for bf16's 7. A peer that rounds the cache, q and the probs to it has rows 9% off, and
# single elements of a short sequence further off than a long one's are large.
FP8_SLACK = 64
FLASHINFER_SLACK = 4  # its rounding takes a rare element, or a short sequence's lse, past our tolerance
VIEW_PAGE = 64  # tokens, where a contiguous cache is viewed as pages
WORKSPACE_BYTES = 2**28  # of FlashInfer


def seq_lens(inputs: Inputs) -> Tensor:
    """Return each sequence's keys, however the definition gives them."""
    batch, page_size = len(inputs["q"]), inputs["k_cache"].shape[1]
    if "seq_lens" in inputs:
        return inputs["seq_lens"]
    if "kv_indptr" not in inputs:
        return torch.full((batch,), page_size, dtype=torch.int32, device=inputs["q"].device)
    pages = inputs["kv_indptr"].diff()
    if "kv_last_page_len" in inputs:
        return torch.add(inputs["kv_last_page_len"][: len(pages)], pages - 1, alpha=page_size)
    return pages * page_size


def _in_turn(*steps: Callable[[], object] | None) -> Callable[[], object]:
    return lambda: [step() for step in steps if step]


def page_table(inputs: Inputs) -> tuple[Tensor, Callable[[], None]]:
    """Return the page numbers as a table padded to whole tiles of 256 keys, and the `reset` that fills it."""
    starts, numbers, page_size = inputs["kv_indptr"], inputs["kv_indices"], inputs["k_cache"].shape[1]
    width = ceil_div(256 * ceil_div(int(starts.diff().max()) * page_size, 256), page_size)
    entries = (starts[:-1, None] + torch.arange(width, device=starts.device)).clamp(max=len(numbers) - 1)
    table = torch.empty_like(entries, dtype=torch.int32)
    return table, on_new_inputs(inputs, lambda: table.copy_(numbers[entries]))


def query_starts(inputs: Inputs) -> Tensor:
    q = inputs["q"]
    return inputs.get("qo_indptr", torch.arange(len(q) + 1, device=q.device)).int()


def finish_by_head(returned: Any) -> tuple[Tensor, Tensor]:
    """Bring FlashAttention's `lse`, [heads, tokens] in base e, to [tokens, heads] in base 2."""
    return returned[0], returned[1].T / math.log(2)


def _fa3(ahead: bool, inputs: Inputs) -> Prepared:
    """Prepare FlashAttention-3. With `ahead` its schedule is made before the call, as a server does once a step."""
    from sgl_kernel.flash_attn import flash_attn_with_kvcache, get_scheduler_metadata

    (tokens, heads, size), k, v = inputs["q"].shape, inputs["k_cache"], inputs["v_cache"]
    q, starts, lengths = inputs["q"].to(k.dtype), query_starts(inputs), seq_lens(inputs).int()  # FP8 needs q in FP8
    paged, longest = "kv_indptr" in inputs, int(starts.diff().max())
    table, fill_table = page_table(inputs) if paged else (None, None)
    capacity = k.shape[1] * (1 if table is None else table.shape[1])
    reset = _in_turn(fill_table, on_new_inputs(inputs, lambda: q.copy_(inputs["q"])) if k.dtype == FP8 else None)

    def setting(num_splits: int, pack_gqa: bool | None) -> Prepared:
        options = {"cache_seqlens": lengths, "cu_seqlens_q": starts, "max_seqlen_q": longest, "causal": True}
        options |= {"num_splits": num_splits, "pack_gqa": pack_gqa}
        if ahead:
            sizes = {"max_seqlen_k": capacity, "num_heads": heads, "num_heads_k": k.shape[2], "headdim": size}
            options["scheduler_metadata"] = get_scheduler_metadata(
                len(lengths), **sizes, qkv_dtype=k.dtype, page_size=k.shape[1] if paged else None, **options
            )
        options |= {"page_table": table, "softmax_scale": inputs.get("sm_scale"), "return_softmax_lse": True}
        call = functools.partial(flash_attn_with_kvcache, q, k, v, **options)
        return Prepared(lambda: call()[:2], reset, finish_by_head if paged else lambda returned: returned[0])

    packings = (True, None if ahead else False)  # where it packs unasked, a schedule made for no packing is wrong
    splits = (0, 1, 4, 32) if tokens <= 512 else (0, 1)
    return fastest(functools.partial(setting, *each) for each in itertools.product(splits, packings))


def flashinfer_plan(wrapper: Any, inputs: Inputs, *leading: Tensor, **options: Any) -> Prepared:
    """Prepare one of FlashInfer's paged wrappers. Its plan, which a server makes once a step, is not timed."""
    q, k, v = inputs["q"], inputs["k_cache"], inputs["v_cache"]

    def plan() -> None:
        starts = inputs["kv_indptr"].int()
        last_page = seq_lens(inputs).int() - (starts.diff() - 1) * k.shape[1]
        sizes = (q.shape[1], k.shape[2], q.shape[2], k.shape[1])
        types = {"q_data_type": q.dtype, "kv_data_type": k.dtype}
        wrapper.plan(*leading, starts, numbers, last_page, *sizes, sm_scale=inputs.get("sm_scale"), **types, **options)

    numbers = inputs["kv_indices"].int().clone()
    plan()
    reset = on_new_inputs(inputs, lambda: numbers.copy_(inputs["kv_indices"]))
    return Prepared(lambda: wrapper.run(q, (k, v), return_lse=True), reset, slack=FLASHINFER_SLACK)


def flashinfer_workspace(inputs: Inputs) -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=inputs["q"].device)


def _flashinfer(tensor_cores: bool, inputs: Inputs) -> Prepared:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    wrapper = BatchDecodeWithPagedKVCacheWrapper(flashinfer_workspace(inputs), use_tensor_cores=tensor_cores)
    return flashinfer_plan(wrapper, inputs)


def _xqa(inputs: Inputs) -> Prepared:
    """Prepare FlashInfer's XQA. It gives no `lse`, and is spared that work: the reference's stands in."""
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    q, caches, (table, reset) = inputs["q"], (inputs["k_cache"], inputs["v_cache"]), page_table(inputs)
    arguments = (q, caches, flashinfer_workspace(inputs), table, seq_lens(inputs).int())
    sizes = {
        "max_seq_len": table.shape[1] * caches[0].shape[1],
        "bmm1_scale": inputs.get("sm_scale", q.shape[2] ** -0.5),
    }
    call = functools.partial(xqa_batch_decode_with_kv_cache, *arguments, **sizes)
    return Prepared(call, reset, lambda output: (output, reference.paged(**inputs)[1]), slack=FLASHINFER_SLACK)


def _as_pages(prepare: Prepare, inputs: Inputs) -> Prepared:
    """Prepare a peer that reads only pages, on a view of a contiguous cache as such if it is one."""
    if "kv_indptr" in inputs:
        return prepare(inputs)
    (batch, keys, *_), device = inputs["k_cache"].shape, inputs["q"].device
    page_size = math.gcd(keys, VIEW_PAGE)
    views = {name: inputs[name].view(-1, page_size, *inputs[name].shape[2:]) for name in ("k_cache", "v_cache")}
    numbers = torch.arange(batch * keys // page_size + 1, dtype=torch.int32, device=device)
    prepared = prepare(
        {**inputs, **views, "kv_indptr": numbers[:: keys // page_size].clone(), "kv_indices": numbers[:-1]}
    )
    return replace(prepared, finish=lambda returned: (prepared.finish or tuple)(returned)[0])


def _on_fp8(prepare: Prepare, inputs: Inputs) -> Prepared:
    """Prepare a peer on a copy of a scaled cache in unscaled FP8, and hold it to FP8_SLACK times the tolerance."""
    copies = {name: torch.empty_like(inputs[name], dtype=FP8) for name in ("k_cache", "v_cache")}

    def convert() -> None:
        for side in "kv":
            codes, scale = inputs[f"{side}_cache"], inputs[f"{side}_scale"]
            scale = scale[None, None, :, None] if scale.ndim == 1 else scale
            values = codes.unflatten(1, (scale.shape[1], -1)).bfloat16() * scale[:, :, None].bfloat16()
            copies[f"{side}_cache"].copy_(values.flatten(1, 2))

    convert()
    prepared = prepare(
        {name: value for name, value in inputs.items() if not name.endswith(("k_scale", "v_scale"))} | copies
    )
    reset = _in_turn(on_new_inputs(inputs, convert, converted=True), prepared.reset)
    return replace(prepared, reset=reset, slack=FP8_SLACK)


def _sdpa(backend: SDPBackend, folded: bool, inputs: Inputs) -> Prepared:
    """Prepare SDPA. `folded` passes a group's query heads as tokens, so that they share one pass over the keys."""
    q, (k, v) = inputs["q"], (inputs[name].transpose(1, 2) for name in ("k_cache", "v_cache"))
    queries = q.unflatten(1, (k.shape[1], -1)) if folded else q[:, :, None]

    def call() -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(queries, k, v, scale=inputs.get("sm_scale"), enable_gqa=not folded)

    return Prepared(call, finish=lambda output: output.reshape(q.shape))


def gather_pages(inputs: Inputs, pages: Tensor, k: Tensor, v: Tensor) -> None:
    """Copy the pages, as neither peer reads pages of one token. This is not timed, which spares them a step."""
    for name, copy in (("k_cache", k), ("v_cache", v)):
        torch.index_select(inputs[name][:, 0], 0, pages, out=copy)


def _padded(cudnn: bool, inputs: Inputs) -> Prepared:
    """Gather the sequences into a dense batch, with a mask where their lengths differ."""
    q, ends, scale = inputs["q"], inputs["kv_indptr"], inputs.get("sm_scale")
    lengths, kv_heads = ends.diff(), inputs["k_cache"].shape[2]
    longest = int(lengths.max()) if len(q) == 1 else 64 * ceil_div(int(lengths.max()), 64)
    position = torch.arange(longest, device=q.device)
    mask = torch.where(position < lengths[:, None], 0.0, -math.inf).to(q.dtype)[:, None, None] if len(q) > 1 else None
    entries = (ends[:-1, None] + position).clamp(max=len(inputs["kv_indices"]) - 1).flatten()
    k, v = (q.new_empty(len(entries), kv_heads, q.shape[2]) for _ in range(2))
    dense = [q[:, :, None], *(each.unflatten(0, (len(q), longest)).transpose(1, 2) for each in (k, v))]

    def call() -> Any:
        if cudnn:
            return torch.ops.aten._scaled_dot_product_cudnn_attention(*dense, mask, True, scale=scale)[:2]
        return torch.ops.aten._scaled_dot_product_flash_attention(*dense, scale=scale)[:2]

    def finish(returned: Any) -> tuple[Tensor, Tensor]:
        return returned[0].reshape(q.shape), returned[1].reshape(q.shape[:2]) / math.log(2)

    return Prepared(
        call, on_new_inputs(inputs, lambda: gather_pages(inputs, inputs["kv_indices"][entries], k, v)), finish
    )


def _packed(inputs: Inputs) -> Prepared:
    """Gather the sequences end to end for FlashAttention-2, with a group's query heads as that many tokens."""
    q, ends, scale = inputs["q"], inputs["kv_indptr"].int(), inputs.get("sm_scale")
    (batch, heads, size), kv_heads = q.shape, inputs["k_cache"].shape[2]
    if batch == 1:  # its dense kernel splits the keys, and its ragged one does not
        return _padded(False, inputs)
    group = heads // kv_heads
    k, v = (q.new_empty(len(inputs["kv_indices"]), kv_heads, size) for _ in range(2))
    queries = q.new_empty(batch, group, kv_heads, size)
    ragged = (group * torch.arange(batch + 1, dtype=torch.int32, device=q.device), ends, group, int(ends.diff().max()))

    def gather() -> None:
        queries.copy_(q.unflatten(1, (kv_heads, group)).transpose(1, 2))
        gather_pages(inputs, inputs["kv_indices"], k, v)

    def call() -> Any:
        forward = torch.ops.aten._flash_attention_forward
        return forward(queries.flatten(0, 1), k, v, *ragged, 0.0, False, False, scale=scale)[:2]

    def finish(returned: Any) -> tuple[Tensor, Tensor]:
        output, lse = returned[0].view(queries.shape), returned[1].reshape(kv_heads, batch, group)
        return output.transpose(1, 2).reshape(q.shape), lse.transpose(0, 1).reshape(batch, heads) / math.log(2)

    return Prepared(call, on_new_inputs(inputs, gather), finish)


def by_token(prepare: Prepare, inputs: Inputs) -> Prepared:
    """Prepare a peer that gathers pages of one token, on a view of larger pages as such."""
    lengths, page_size = seq_lens(inputs).clamp(min=0).long(), inputs["k_cache"].shape[1]
    ends, sequence = F.pad(lengths.cumsum(0), (1, 0)), torch.repeat_interleave(lengths)
    position = torch.arange(len(sequence), device=lengths.device) - ends[sequence]
    entry, slots = inputs["kv_indptr"][sequence] + position // page_size, torch.empty_like(position)
    views = {name: inputs[name].flatten(0, 1)[:, None] for name in ("k_cache", "v_cache")}
    prepared = prepare({**inputs, **views, "kv_indptr": ends, "kv_indices": slots})
    find_slots = on_new_inputs(
        inputs, lambda: slots.copy_(inputs["kv_indices"][entry].long() * page_size + position % page_size)
    )

    def reset() -> None:
        find_slots()
        if prepared.reset:
            prepared.reset()

    return replace(prepared, reset=reset)


FLASH_ATTENTION_3 = (
    FA3.peer("FlashAttention-3", functools.partial(_fa3, False)),
    FA3.peer("FlashAttention-3, scheduled ahead", functools.partial(_fa3, True)),
)
_IN_PLACE = (
    *FLASH_ATTENTION_3,
    FLASHINFER.peer("FlashInfer", functools.partial(_as_pages, functools.partial(_flashinfer, True))),
    FLASHINFER.peer("FlashInfer, no tensor cores", functools.partial(_as_pages, functools.partial(_flashinfer, False))),
    FLASHINFER.peer(
        "FlashInfer, XQA",
        functools.partial(_as_pages, _xqa),
        suits=lambda axes: axes.get("page_size", VIEW_PAGE) in (16, 32, 64, 128),
    ),
)
_GATHERED = (Peer("cuDNN, gathered", functools.partial(_padded, True)), Peer("FlashAttention-2, gathered", _packed))

# Folding the heads gains FlashAttention-2 up to 5%, and costs cuDNN up to eightfold.
CONTIGUOUS = (
    Peer("cuDNN", functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION, False)),
    Peer("FlashAttention-2", functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION, True)),
    *_IN_PLACE,
)
PAGED = (*_GATHERED, *_IN_PLACE)
PARTLY_FILLED = (*(replace(peer, prepare=functools.partial(by_token, peer.prepare)) for peer in _GATHERED), *_IN_PLACE)
ON_FP8 = tuple(
    replace(peer, name=f"{peer.name}, FP8", prepare=functools.partial(_on_fp8, peer.prepare)) for peer in _IN_PLACE
)
