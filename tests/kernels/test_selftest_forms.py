"""A self-test takes the form of the call that asks for it, so that a first call compiles little else."""

import functools

import pytest
import torch

from floorline import ops
from floorline.hardware.device import H100
from floorline.kernels.attention import plan as attention
from floorline.kernels.runtime.overrides import override
from floorline.kernels.runtime.planned_call import PlannedCall, record_calls

FP8 = torch.float8_e4m3fn


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def calls_of_selftest(function) -> list[PlannedCall]:
    """Run the self-test that `function`'s call asks for under the reference, and return its calls."""
    (call,) = record_calls(function, dry=True, implementation="reference")
    selftest = call.op.selftest(torch.device("cpu"), *call.op.selftest_form(call.args))
    with override(implementation="reference"):
        assert all(result.isfinite().all() for result in selftest())
    return record_calls(selftest, dry=True, implementation="reference")


def test_gemm_is_tested_in_the_calls_dtype():
    (call,) = record_calls(lambda: ops.gemm(meta(8, 64), meta(8, 64)), dry=True, implementation="reference")
    selftest = call.op.selftest(torch.device("cpu"), *call.op.selftest_form(call.args))
    assert record_calls(selftest, dry=True, implementation="reference")[0].args.A.dtype == torch.float16


@pytest.mark.parametrize(
    ("dtype", "paged", "options", "tested"),
    [
        (torch.float16, False, {}, [(torch.bfloat16, False)]),
        (torch.float16, True, {}, [(torch.bfloat16, True)]),
        (torch.float16, False, {"window": 9}, [(torch.bfloat16, False), (torch.bfloat16, True)]),
        (torch.float16, True, {"softcap": 9.0}, [(torch.bfloat16, True), (FP8, True)]),
        (torch.int8, False, {}, [(torch.int8, False)]),
        (torch.int8, True, {}, [(torch.int8, False), (torch.bfloat16, True)]),
        (FP8, True, {}, [(FP8, True)]),
    ],
)
def test_gqa_decode_is_tested_on_all_that_the_call_uses(dtype, paged, options, tested):
    cache, scale = meta(2, 64, 2, 64, dtype=dtype), {torch.int8: meta(2, 64), FP8: meta(1, dtype=torch.float32)}
    table = meta(2, 1, dtype=torch.int32) if paged else None
    given = {"page_table": table, "k_scale": scale.get(dtype), "v_scale": scale.get(dtype), **options}
    calls = calls_of_selftest(lambda: ops.gqa_decode(meta(2, 4, 64), cache, cache, **given))
    assert [(call.args.k_cache.dtype, call.problem.paged) for call in calls] == tested


@pytest.mark.parametrize(
    ("dtype", "page_size", "tested"),
    [
        (torch.float16, 1, [(1, 128, True)]),
        (torch.float16, 48, [(48, 128, True)]),
        (torch.float16, 4096, [(16, 64, False), (4, 64, False)]),
        (FP8, 16, [(16, 64, False), (4, 64, False)]),
    ],
)
def test_gqa_prefill_is_tested_on_the_calls_own_pages_or_with_both_loaders(dtype, page_size, tested):
    cache, bounds = meta(3, page_size, 2, 128, dtype=dtype), meta(3, dtype=torch.int32)
    scale = meta(1, dtype=torch.float32) if dtype == FP8 else None
    given = {"kv_indptr": bounds, "kv_indices": bounds, "k_scale": scale, "v_scale": scale, "return_lse": True}
    calls = calls_of_selftest(lambda: ops.gqa_prefill(meta(9, 4, 128), cache, cache, bounds, **given))
    assert [(call.problem.page_size, call.problem.head_size, bool(call.args.lse)) for call in calls] == tested


@pytest.mark.parametrize(("heads", "tested"), [((1, 3), (1, 3)), ((16, 64), (2, 2))])
def test_gdn_prefill_is_tested_on_the_calls_heads_unless_they_are_many(heads, tested):
    q, v, gate = meta(9, heads[0], 128), meta(9, heads[1], 128), meta(9, heads[1])
    rate, bounds = meta(heads[1], dtype=torch.float32), meta(2, dtype=torch.int32)
    (call,) = calls_of_selftest(lambda: ops.gdn_prefill(q, q, v, None, rate, gate, rate, gate, bounds))
    assert (call.args.q.shape[1], call.args.v.shape[1], call.args.a.dtype) == (*tested, torch.float16)


@pytest.mark.parametrize("prefix", [0, 5])
def test_block_causal_attention_is_tested_on_whole_tiles_and_on_split_ones(prefix):
    q, past, ids = meta(1, 4096, 32, 128), meta(1, prefix, 32, 128), meta(4096 + prefix, dtype=torch.int32)
    given = {"k_prefix": past, "v_prefix": past, "key_valid": meta(1, 4096 + prefix, dtype=torch.bool)}
    function = functools.partial(ops.block_causal_attention, q, q, q, ids, **given)
    (call,) = record_calls(function, dry=True, implementation="reference")
    chosen = attention.default(call.problem, H100)
    many, few = (attention.tiling(each.problem, chosen) for each in calls_of_selftest(function))
    assert many.whole_tiles > 2 * H100.multiprocessors
    assert few.num_partials
