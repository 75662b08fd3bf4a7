import itertools
import json
import math
import random

import pytest
import torch
from support.kernels import DEVICE, faults, generator, kernel
from support.kv_caches import CACHES, LAYOUTS, draw_call, ints, normal, options_for
from support.paths import shared

from floorline import ops
from floorline.definitions.match import match_kernel
from floorline.kernels.case_types import case_of, torch_dtype
from floorline.kernels.gqa_prefill.plan import Plan
from floorline.trace.models import Definition

PREFILL = "gqa_prefill_batched_h32_kv8_d128_ps16"
SMALL_TILES = Plan("triton", 32, 64, 8, 1)


@pytest.mark.parametrize("seed", range(22 if DEVICE.type == "cuda" else 11))
def test_every_cache_and_option_matches_a_token_at_a_time(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 5, 64, 65]), rng.randint(100, 300), rng.randint(1, 300)]
    tokens = [rng.choice([0, 1, 7]), rng.randint(1, 40), rng.randint(1, 40)]
    layout, kind, size = LAYOUTS[seed % 3], CACHES[seed // 3 % 3], rng.choice([64, 128, 128, 256, 40])
    arguments, (output, lse) = draw_call(rng, layout, kind, lengths, tokens, size, options_for(seed))
    for scope in (ops.use("reference"), kernel(None if seed % 2 else SMALL_TILES)):
        with scope:
            got = ops.gqa_prefill(**arguments, cu_seqlens=ints([0, *itertools.accumulate(tokens)]), return_lse=True)
        assert not faults(PREFILL, got[0], output)
        torch.testing.assert_close(got[1].double().cpu(), lse, rtol=0, atol=1e-2 if kind == "int8" else 1e-4)


def test_chunks_give_what_the_whole_prompt_does():
    q, k, v = normal(90, 4, 64), normal(1, 90, 2, 64, seed=1), normal(1, 90, 2, 64, seed=2)
    with kernel():
        chunks = [ops.gqa_prefill(q[a:b], k, v, ints([0, b - a]), ints([b])) for a, b in ((0, 33), (33, 89), (89, 90))]
    with ops.use("reference"):
        assert not faults(PREFILL, torch.cat(chunks), ops.attention(q[None], k, v, causal=True)[0])


@pytest.mark.parametrize("offsets", [[3, 8, 8, 11], [-7, 4, 9, 2**30], [6]])
def test_tokens_that_no_sequence_owns_get_zeros_and_their_sink(offsets):
    q, cache, sink = normal(14, 2, 64), normal(len(offsets) - 1, 20, 1, 64, seed=1), normal(2, dtype=torch.float32)
    unowned = [token for token in range(14) if not offsets[0] <= token < offsets[-1]]
    results = []
    for scope in (ops.use("reference"), kernel()):
        with scope:
            out = (torch.full_like(q, math.nan), torch.full((14, 2), math.nan, device=DEVICE))
            results.append(ops.gqa_prefill(q, cache, cache, ints(offsets), sink=sink, return_lse=True, out=out))
        assert not out[0][unowned].any()
        torch.testing.assert_close(out[1][unowned], sink.expand(len(unowned), 2))
    assert not faults(PREFILL, results[1], results[0])


def test_a_sequence_that_lost_tokens_gets_nan():
    codes, scale = (30 * normal(2, 64, 1, 64)).to(torch.int8), torch.full((1, 64), 1 / 30, device=DEVICE)
    options = {"k_scale": scale, "v_scale": scale, "dropped": ints([0, 3])}
    for scope in (ops.use("reference"), kernel()):
        with scope:
            output = ops.gqa_prefill(normal(9, 2, 64), codes, codes, ints([0, 5, 9]), **options)
        assert output[:5].isfinite().all() and output[5:].isnan().all()


@pytest.mark.parametrize("keys", [64, pytest.param(4096, marks=pytest.mark.gpu)])  # unsplit, and split
@pytest.mark.parametrize(
    ("dtype", "codes"),
    [(torch.float16, torch.float8_e4m3fn), (torch.float16, torch.int8), (torch.bfloat16, torch.int8)],
    ids=str,
)
def test_a_mean_that_only_rounding_takes_out_of_range_is_clamped(dtype, codes, keys):
    top, signs = torch.finfo(dtype).max, normal(1, 1, 1, 64).sign()
    q, k, v = normal(9, 2, 64).to(dtype), (9 * normal(1, keys, 1, 64, seed=1)).to(codes), (64 * signs).to(codes)
    ones = torch.ones((1, 64) if codes == torch.int8 else (), device=DEVICE)

    def attend(excess):
        scales = {"k_scale": ones / 9, "v_scale": ones * (excess * top / 64)}
        with kernel():
            return ops.gqa_prefill(q, k, v.repeat(1, keys, 1, 1), ints([0, 9]), **scales)

    assert torch.equal(attend(1.01), (top * signs[0].to(dtype)).expand_as(q))
    assert not attend(1.1).isfinite().any()


def test_int8_keys_at_the_top_of_bf16s_range_spoil_no_score():
    q, codes = normal(9, 2, 64), (30 * normal(1, 64, 1, 64, seed=1)).to(torch.int8)
    k_scale, v_scale = torch.full((2, 1, 64), 1 / 32, device=DEVICE)
    q[..., 0], codes[..., 0] = 0, 127
    with ops.use("reference"):
        wanted = ops.gqa_prefill(q, codes, codes, ints([0, 9]), k_scale=k_scale, v_scale=v_scale)
    k_scale[0, 0] = 1.01 * torch.finfo(torch.bfloat16).max / 127
    with kernel():
        assert not faults(
            PREFILL, ops.gqa_prefill(q, codes, codes, ints([0, 9]), k_scale=k_scale, v_scale=v_scale), wanted
        )


def test_the_published_definitions_are_served_though_most_queries_see_no_key():
    paths = sorted(shared("trace-public").glob("definitions/gqa_paged/gqa_paged_prefill_*.json"))
    matches = [match_kernel(Definition.model_validate(json.loads(path.read_text())), {}) for path in paths]
    assert {each.signature.family for each in matches} == {"gqa_prefill"}
    for matched in {(each.signature_name, each.axes.get("batch_size")): each for each in matches}.values():
        sizes = {"num_qo_heads": 5, "num_kv_heads": 1, "head_dim": 128, "page_size": 4, "batch_size": 2}
        axes = matched.our_axes(sizes | {"total_q": 34, "len_indptr": 3, "num_kv_indices": 3, "num_pages": 9})
        case = case_of(matched.signature)
        built = case.build(matched.signature.shapes(axes), generator())
        inputs = {name: value.to(torch_dtype(matched.dtypes[name])) for name, value in built.items()}
        with kernel():
            output, lse = case.ours(inputs)()
        assert not faults(PREFILL, (output, lse), case.reference(**inputs))
        assert not output[:9].any() and lse[:9].isneginf().all() and lse[-1].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 3, 4, 64).bfloat16()}, r"q: shape must be \[tokens, Hq, D\]"),
        ({"cu_seqlens": torch.zeros(0).int()}, "cu_seqlens: .*empty"),
        ({"cu_seqlens": torch.zeros(4).int()}, r"k_cache: shape must be \[3, "),
        ({"seq_lens": torch.zeros(6).int()}, r"seq_lens: shape must be \[2\]"),
        ({"q": torch.zeros(1, 4, 64).bfloat16().expand(2**28, -1, -1)}, "q: .*at most"),
        ({"softcap": -1.0}, "softcap: must be None or positive"),
    ],
)
def test_bad_arguments_are_named(change, message):
    q, cache = torch.zeros(6, 4, 64).bfloat16(), torch.zeros(2, 9, 2, 64).bfloat16()
    with pytest.raises(ValueError, match=message):
        ops.gqa_prefill(**{"q": q, "k_cache": cache, "v_cache": cache, "cu_seqlens": torch.zeros(3).int()} | change)
