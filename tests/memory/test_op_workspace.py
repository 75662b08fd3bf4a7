import functools
import random

import pytest
import torch

from floorline import ops
from floorline.errors import InputError
from floorline.hardware.device import H100
from floorline.kernels import registry
from floorline.kernels.gqa_decode import plan
from floorline.kernels.runtime.planned_call import record_calls
from floorline.memory import op_workspace


def declared(m, n, k):
    a, b = (torch.empty(rows, k, dtype=torch.float16, device="meta") for rows in (m, n))
    with ops.use("triton"):
        return record_calls(lambda: ops.gemm(a, b), dry=True, device=H100)[0].workspace_bytes


def test_a_split_product_needs_its_partial_sums():
    assert op_workspace("gemm", M=4, N=256, K=16384) == declared(4, 256, 16384) == 16 * 4 * 256 * 4


def test_most_calls_need_none():
    assert op_workspace("gemm", M=range(1, 257), N=4096, K=4096) == 0
    assert op_workspace("gemm", gpu="L4", M=range(1, 10**9), N=4096, K=4096) == 0  # fewer SMs: fewer lengths to try
    assert op_workspace("rmsnorm", batch_size=range(10**9), hidden_size=4096) == 0
    assert op_workspace("quantize_kv", num_tokens=range(10**9), num_channels=1024) == 0
    assert op_workspace("gdn_decode", batch_size=64, num_v_heads=8, head_size=128) == 0


def test_the_bound_is_the_most_that_any_call_in_the_range_declares():
    rng = random.Random(0)
    for _ in range(6):
        n, k, most = rng.choice([8, 100, 256, 512]), rng.choice([4096, 8201, 30000]), rng.randint(1, 300)
        assert op_workspace("gemm", M=range(1, most + 1), N=n, K=k) == max(declared(m + 1, n, k) for m in range(most))


def test_decode_attentions_bound_covers_shorter_caches_and_several_query_tokens():
    rng, needs = random.Random(0), []
    for _ in range(12):
        kv_heads, group, tokens = rng.choice([1, 2, 8]), rng.choice([1, 4, 7]), rng.choice([1, 3, 8])
        size, most, longest = rng.choice([40, 128, 256]), rng.choice([1, 9, 200]), rng.choice([3000, 70000])
        heads = {"num_qo_heads": kv_heads * group * tokens, "num_kv_heads": kv_heads, "head_dim": size}
        bound = op_workspace("gqa_decode", batch_size=range(1, most + 1), kv_len=longest, **heads)
        for batch, keys in ((rng.randint(1, most), rng.randint(1, longest)) for _ in range(10)):
            q = torch.empty(batch, tokens, kv_heads * group, size, dtype=torch.bfloat16, device="meta")
            cache = q.new_empty(batch, keys, kv_heads, size)
            with ops.use("triton"):
                (call,) = record_calls(functools.partial(ops.gqa_decode, q, cache, cache), dry=True, device=H100)
            needs.append(plan.workspace_bytes(call.problem, plan.default(call.problem, H100)))
            assert needs[-1] <= bound
    assert sum(map(bool, needs)) > 30


def test_the_largest_call_does_not_need_the_most():
    sizes = {"N": 256, "K": 16384}
    assert op_workspace("gemm", M=8192, **sizes) == 0 < op_workspace("gemm", M=range(0, 8193, 64), **sizes)


@pytest.mark.parametrize(
    ("op", "axes", "message"),
    [
        ("gem", {}, "did you mean 'gemm'"),
        ("gemm", {"M": 1, "N": 1}, "K: gemm needs this axis"),
        ("gemm", {"N": 1, "K": 1}, "M: gemm needs this axis"),
        ("gemm", {"M": 1, "N": range(4), "K": 1}, "N: must be a whole number"),
        ("gemm", {"M": range(0), "N": 1, "K": 1}, "M: must be a whole number or a range"),
        ("gemm", {"M": -1, "N": 1, "K": 1}, "M: must be a whole number"),
        ("gemm", {"rows": 1}, "rows: gemm has the axes M, N, K"),
        ("gemm", {"gpu": "H900"}, "unknown GPU"),
    ],
)
def test_bad_questions(op, axes, message):
    with pytest.raises(InputError, match=message):
        op_workspace(op, **axes)


def test_a_family_whose_ops_have_different_axes_names_them():
    builtin = next(each for each in registry.builtins() if each.signature.name == "mixed_mla_decode")
    with pytest.raises(ValueError, match="name mixed_mla_decode or mixed_mla_decode_v4 or sparse_mla_prefill"):
        op_workspace("sparse_mla", **builtin.constants, **builtin.workloads[0])
