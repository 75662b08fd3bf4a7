"""QSA beside the torch paths of SGLang's own methods, and MLA through SGLang's interface to FlashMLA."""

import inspect
import math
from types import SimpleNamespace as Stub

import pytest
import torch
from support.near import assert_near

from floorline import ops

LENGTHS, PAGE, PAGES = torch.tensor([2305, 70, 2400], dtype=torch.int32), 64, 38  # the first ends a page's first token


def bare(kind, **attributes):
    """Make an instance without the model that its constructor needs."""
    made = object.__new__(kind)
    vars(made).update(attributes)
    return made


@pytest.fixture
def table():
    torch.manual_seed(0)
    return torch.randperm(3 * PAGES).view(3, PAGES).int()


@pytest.mark.parametrize("defer", [True, False])
def test_the_indexer_picks_the_same_tokens(calls, table, defer):
    from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

    indexer = bare(QSAIndexer, index_n_heads=8, block_topk=512, compress_ratio=4, token_topk=2048)
    q, cache = torch.randn(3, 8, 32).bfloat16(), torch.randn(3 * PAGES, 16, 1, 32).bfloat16()
    arguments = q, cache, table, LENGTHS // 4, 16 * PAGES, LENGTHS - 1, LENGTHS, defer
    stock = inspect.unwrap(QSAIndexer.select_decode_tokens)(indexer, *arguments)
    assert torch.equal(indexer.select_decode_tokens(*arguments).sort().values, stock.sort().values)
    assert (calls.served, calls.declined) == ({"qsa_index_topk": 1}, {})


def test_qsa_decode_reads_the_pool_through_the_requests_slots(calls, table):
    from sglang.srt.layers.attention import qwen_sparse_attn_backend as module
    from sglang.srt.model_executor.forward_mode import ForwardMode

    slots = (table[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1).int()
    k, v = torch.randn(2, 3 * PAGES * PAGE + 1, 2, 32).bfloat16()
    requests, rows = torch.tensor([2, 0, 1]), torch.arange(3)
    positions = Stub(decode_logical_positions=LENGTHS - 1, get_seqlens_int32=lambda: LENGTHS)
    cache = Stub(key=lambda: k, value=lambda: v, view=None)
    backend = bare(
        module.QwenSparseAttnBackend,
        compress_ratio=4,
        qsa_profile=Stub(block_topk=512, budget=2048),
        token_to_kv_pool=Stub(layer_router=Stub(read=lambda layer: cache), qsa_compressed_page_size=16),
        req_to_token_pool=Stub(req_to_token=slots),
        forward_metadata=module.QwenSparseAttnMetadata(LENGTHS, rows, slots[requests], positions),
    )
    blocks = torch.full((3, 512), -1, dtype=torch.int32)
    for row, length in enumerate(LENGTHS.tolist()):
        blocks[row, : length // 4] = torch.randperm(length // 4)[:512]
    batch = Stub(forward_mode=ForwardMode.DECODE, req_pool_indices=requests)
    arguments = torch.randn(3, 8, 32).bfloat16(), Stub(layer_id=0, scaling=0.3), batch, blocks
    stock = inspect.unwrap(module.QwenSparseAttnBackend._forward_paged_attention)(backend, *arguments)
    assert (backend._forward_paged_attention(*arguments) - stock).norm() < 0.01 * stock.norm()
    assert (calls.served, calls.declined) == ({"qsa_sparse_gqa_decode": 1}, {})


def attend(q, keys, sink):
    """Return one row's output, largest scores and log-sum-exp, as FlashMLA defines them."""
    scores = 0.05 * q.double() @ keys.double().T
    weights = torch.cat([scores, sink[:, None]], 1).softmax(1)[:, :-1]
    return weights @ keys.double(), scores.amax(1), scores.logsumexp(1)


@pytest.mark.parametrize("legacy", [True, False])
def test_mla_prefill_returns_flashmlas_three_results(calls, legacy):
    from sglang.kernels.ops.attention.flash_mla_interface import flash_mla_sparse_fwd

    q, kv, sink = torch.randn(1, 64, 512).bfloat16(), torch.randn(90, 1, 512).bfloat16(), torch.randn(64)
    indices, length = torch.randperm(90)[None, None, :64].int(), torch.tensor([50], dtype=torch.int32)
    results = flash_mla_sparse_fwd(q, kv, indices, 0.05, 512, sink, length, use_legacy=legacy)
    base = math.log(2) if legacy else 1
    for actual, wanted, unit in zip(
        results, attend(q[0], kv[indices[0, 0, :50], 0], sink), (1, base, base), strict=True
    ):
        assert_near(actual, wanted[None] / unit)
    assert (calls.served, calls.declined) == ({"sparse_mla_prefill": 1}, {})


@pytest.mark.parametrize("compressed", [True, False])
def test_mla_decode_reads_one_or_two_padded_caches(calls, compressed):
    from sglang.kernels.ops.attention.flash_mla_interface import flash_mla_with_kvcache

    def cache(page):
        packed = ops.pack_mla_kv(torch.randn(128 // page, page, 512), "v4", layout="split")
        padded = torch.nn.functional.pad(packed.flatten(1), (0, -page * 584 % 576))
        indices = torch.randperm(128)[None, None, :64].int()
        keys = ops.unpack_mla_kv(packed, layout="split").flatten(0, 1)[indices[0, 0, :40]]
        return padded[:, : page * 584].view(-1, page, 1, 584), indices, torch.tensor([40], dtype=torch.int32), keys

    q, sink = torch.randn(1, 1, 64, 512).bfloat16(), torch.randn(64)
    window, indices, length, keys = cache(64)
    options = {"indices": indices, "topk_length": length, "attn_sink": sink, "softmax_scale": 0.05}
    if compressed:
        *extra, more = cache(16)
        options |= dict(zip(("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"), extra, strict=True))
        keys = torch.cat([keys, more])
    output, lse = flash_mla_with_kvcache(q, window, None, None, 512, None, is_fp8_kvcache=True, **options)
    wanted, _, wanted_lse = attend(q[0, 0], keys, sink)
    assert_near(output, wanted[None, None])
    assert_near(lse, wanted_lse[None, :, None])
    assert (calls.served, calls.declined) == ({"mixed_mla_decode": 1}, {})
