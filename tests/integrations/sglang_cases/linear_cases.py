"""SGLang's own MLPs, linear layers and output head."""

import importlib
import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support.near import assert_near

pytestmark = pytest.mark.usefixtures("one_rank")


def make_mlp(name="llama.LlamaMLP", dtype=torch.bfloat16):
    module, kind = name.split(".")
    mlp = getattr(importlib.import_module(f"sglang.srt.models.{module}"), kind)(64, 96, "silu").to(dtype)
    torch.manual_seed(0)
    for weight in mlp.parameters():
        weight.data.normal_(std=0.1)
    return mlp


def expected(mlp, x):
    gate, up = F.linear(x.double(), mlp.gate_up_proj.weight.double()).chunk(2, -1)
    return F.linear(F.silu(gate) * up, mlp.down_proj.weight.double())


@pytest.mark.parametrize("name", ["llama.LlamaMLP", "qwen2.Qwen2MLP", "qwen2_moe.Qwen2MoeMLP"])
@pytest.mark.parametrize(
    ("tokens", "served", "declined"),
    [
        (3, {"swiglu_gemv": 1, "gemm": 1}, {}),
        (40, {"gemm": 2}, {"swiglu_gemv: over 16 tokens": 1}),
        (200, {}, {"swiglu_gemv: over 16 tokens": 1, "gemm: over 64 tokens": 2}),
    ],
)
def test_an_mlp_is_served_at_decode_sizes(calls, name, tokens, served, declined):
    mlp, x = make_mlp(name), torch.randn(tokens, 64).bfloat16()
    assert_near(mlp(x), expected(mlp, x))
    assert (calls.served, calls.declined) == (served, declined)


def test_fp32_goes_to_sglang(calls):
    mlp, x = make_mlp(dtype=torch.float32), torch.randn(2, 64)
    assert_near(mlp(x), expected(mlp, x))
    assert (calls.served, calls.declined) == ({}, {"swiglu_gemv: refused xh": 1, "gemm: refused A": 2})


def test_a_hook_on_the_projection_still_runs(calls):
    mlp, seen = make_mlp(), []
    mlp.gate_up_proj.register_forward_hook(lambda *args: seen.append(args))
    mlp(torch.randn(2, 64).bfloat16())
    assert len(seen) == 1 and calls.declined == {"swiglu_gemv: forward hooks": 1}


def test_the_batch_invariant_mode_is_left_alone(calls, monkeypatch):
    monkeypatch.setattr("sglang.srt.batch_invariant_ops.batch_invariant_ops._batch_invariant_MODE", True)
    make_mlp()(torch.randn(2, 64).bfloat16())
    assert not calls.served and calls.declined["gemm: batch-invariant mode"] == 2


def test_a_bias_an_addend_and_an_output_are_kept(calls):
    layer = make_mlp().down_proj
    x, bias, addend, output = (torch.randn(shape).bfloat16() for shape in [(5, 96), (64,), (5, 64), (5, 64)])
    product = F.linear(x.double(), layer.weight.double(), bias.double())
    assert_near(layer.quant_method.apply_with_addend(layer, x, addend.clone(), bias), product + addend)
    assert layer.quant_method.apply_into(layer, x, output, bias) is output
    assert_near(output, product)
    assert (calls.served, calls.declined) == ({"gemm": 2}, {})


@pytest.mark.parametrize("fp32", [False, True])
def test_the_output_head_gives_what_sglangs_does(calls, fp32):
    from sglang.srt.layers.logits_processor import LogitsProcessor
    from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

    processor, head = LogitsProcessor(SimpleNamespace(vocab_size=128)), ParallelLMHead(128, 64).bfloat16()
    head.weight.data.normal_()
    processor.use_fp32_lm_head, x, unfit = fp32, torch.randn(4, 64).bfloat16(), torch.empty(4, 128)
    logits = processor._compute_lm_head(x, head, out=unfit)
    stock = inspect.unwrap(LogitsProcessor._compute_lm_head)(processor, x, head, out=unfit)
    assert logits.dtype == stock.dtype
    assert_near(logits.double(), stock.double())
    assert (calls.served, calls.declined) == (
        ({}, {"gemm, output head: fp32 logits": 1}) if fp32 else ({"gemm, output head": 1}, {})
    )


@pytest.mark.parametrize("computed", [False, True])
def test_only_a_parameter_is_promised_to_be_constant(computed):
    from floorline.kernels.runtime.planned_call import record_calls

    layer = make_mlp().down_proj
    holder = SimpleNamespace(weight=2 * layer.weight) if computed else layer
    (call,) = record_calls(lambda: layer.quant_method.apply(holder, torch.ones(2, 96).bfloat16()))
    assert call.args.constant_weights is not computed


@pytest.fixture
def small_prefills(monkeypatch):
    monkeypatch.setattr("floorline.integrations.sglang.linear.LARGE", 96)
    monkeypatch.setattr("floorline.integrations.sglang.linear.WHOLE_TILES", 16)


@pytest.mark.usefixtures("small_prefills")
@pytest.mark.parametrize(
    ("tokens", "width", "served"), [(112, 96, True), (80, 96, False), (113, 96, False), (112, 64, False)]
)
def test_a_prefill_is_served_if_it_is_large_and_fills_its_tiles(calls, tokens, width, served):
    method, x, weight = make_mlp().down_proj.quant_method, torch.randn(tokens, 96), torch.randn(width, 96)
    x, weight = x.bfloat16(), weight.bfloat16()
    assert_near(method.apply(SimpleNamespace(weight=weight), x), F.linear(x.double(), weight.double()))
    assert (calls.served, calls.declined) == (({"gemm": 1}, {}) if served else ({}, {"gemm: over 64 tokens": 1}))


@pytest.mark.usefixtures("small_prefills")
@pytest.mark.parametrize(
    ("tokens", "bias", "why_not"),
    [(96, False, None), (8, False, "not a long prefill"), (96, True, "a bias or a gather")],
)
def test_a_long_prefills_queries_need_no_copy(calls, monkeypatch, tokens, bias, why_not):
    from sglang.srt.models.llama import LlamaAttention

    monkeypatch.setitem(sys.modules, "vllm._custom_ops", SimpleNamespace(rotary_embedding=None))  # imported on a CPU
    attention = LlamaAttention(SimpleNamespace(), 256, 4, 2, bias=bias).bfloat16()
    attention.rotary_emb.forward = attention.rotary_emb.forward_native
    for weight in attention.parameters():
        weight.data.normal_(std=0.1)
    positions, x = torch.arange(tokens), torch.randn(tokens, 256).bfloat16()
    ours = attention.forward_prepare_native(positions, x)
    assert calls.declined == ({f"gemm, queries apart: {why_not}": 1} if why_not else {})
    assert why_not or (calls.served == {"gemm, queries apart": 1} and ours[0].is_contiguous())
    stock = inspect.unwrap(LlamaAttention.forward_prepare_native)(attention, positions, x)
    for got, wanted in zip(ours, stock, strict=True):
        assert_near(got, wanted.double())
