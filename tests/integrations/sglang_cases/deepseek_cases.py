"""SGLang's own DeepSeek-V4 block of experts, built and loaded as a server on Hopper does it."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.near import assert_near

from floorline import ops

pytestmark = pytest.mark.usefixtures("one_rank")
EXPERTS, WIDTH, TOP_K, SCALE, LIMIT = 8, 128, 3, 1.5, 1.0
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


@pytest.fixture
def build(monkeypatch):
    """Return a builder of the block, with what SGLang asks of the GPU and of FlashInfer answered for it."""
    from sglang.srt.layers.moe import topk, utils
    from sglang.srt.layers.quantization import fp8, modelopt_quant, mxfp4_flashinfer_cutlass_moe
    from sglang.srt.models.deepseek_v2 import DeepseekV2MoE
    from sglang.srt.runtime_context import get_flags

    monkeypatch.setattr(get_flags().moe, "runner_backend", utils.MoeRunnerBackend.FLASHINFER_MXFP4)
    monkeypatch.setattr(fp8, "get_platform", lambda: mock.Mock(is_sm90=True))
    monkeypatch.setattr(modelopt_quant, "_worker_device_capability", lambda: (9, 0))
    monkeypatch.setattr(mxfp4_flashinfer_cutlass_moe, "is_flashinfer_available", lambda: True)
    monkeypatch.setattr(topk, "can_postprocess_precomputed_topk", lambda config: True)

    def make(**changes):
        sizes = {
            "hidden_size": WIDTH,
            "moe_intermediate_size": WIDTH,
            "n_routed_experts": EXPERTS,
            "n_shared_experts": None,
        }
        routing = {
            "num_experts_per_tok": TOP_K,
            "routed_scaling_factor": SCALE,
            "norm_topk_prob": True,
            "n_group": 1,
            "topk_group": 1,
        }
        kinds = {
            "hidden_act": "silu",
            "topk_method": "noaux_tc",
            "scoring_func": "sqrtsoftplus",
            "swiglu_limit": LIMIT,
            "architectures": ["DeepseekV4ForCausalLM"],
            "model_type": "deepseek_v4",
        }
        quantization = fp8.Fp8Config(True, weight_block_size=[128, 128], is_fp4_experts=True)
        torch.set_default_dtype(torch.bfloat16)
        try:
            return DeepseekV2MoE(
                SimpleNamespace(**sizes | routing | kinds | changes), 0, quantization, is_deepseek_v4=True
            )
        finally:
            torch.set_default_dtype(torch.float32)

    return make


def load(block):
    """Load random experts through SGLang's loader, and return their values as [expert, (gate, down, up), out, in]."""
    torch.manual_seed(0)
    block.gate.weight.data.normal_(std=0.1)
    block.gate.e_score_correction_bias.data.normal_(std=0.1)
    packed, scales = ops.quantize_weights_fp4(0.1 * torch.randn(EXPERTS, 3, WIDTH, WIDTH))
    for expert in range(EXPERTS):
        for i, shard in enumerate(["w1", "w2", "w3"]):
            name = "w2_weight" if shard == "w2" else "w13_weight"
            for key, stored in (
                (name, packed.view(torch.int8)),
                (f"{name}_scale_inv", scales.view(torch.float8_e8m0fnu)),
            ):
                block.experts.weight_loader(getattr(block.experts, key), stored[expert, i], key, shard, expert)
    block.experts.quant_method.process_weights_after_loading(block.experts)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
    return E2M1[codes] * 2.0 ** (scales.double() - 127).repeat_interleave(32, -1)


def sglangs_routes(block, x):
    from sglang.srt.layers.moe.topk import biased_topk_impl

    logits, bias = x.float() @ block.gate.weight.float().T, block.gate.e_score_correction_bias
    with torch.compiler.set_stance("force_eager"):
        weights, ids = biased_topk_impl(x, logits, bias, TOP_K, True, "sqrtsoftplus")
    return ids, SCALE * weights


def expected(experts, x, ids, weights):
    gate, down, up = experts[ids.long()].unbind(2)
    gate, up = (torch.einsum("mkoi,mi->mko", each, x.double()) for each in (gate, up))
    hidden = F.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)
    return torch.einsum("mkoi,mki,mk->mo", down, hidden, weights.double())


@pytest.mark.parametrize("in_a_graph", [False, True])
def test_the_block_routes_and_runs_its_experts_through_our_ops(build, calls, monkeypatch, in_a_graph):
    block = build()
    experts, x = load(block), torch.randn(5, WIDTH).bfloat16()
    block.alt_stream = mock.MagicMock()
    monkeypatch.setattr(block, "_forward_shared_experts", lambda x, *others, **options: torch.zeros_like(x))
    monkeypatch.setattr("sglang.srt.models.deepseek_v2._is_cuda", True)  # elsewhere it scales the result once more
    for name in ("current_stream", "stream", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    with torch.no_grad():
        output = (block.forward_normal_dual_stream if in_a_graph else block.forward_normal)(x.clone())
    assert_near(output.double(), expected(experts, x, *sglangs_routes(block, x)))
    assert (calls.served, calls.declined) == ({"moe_router": 1, "moe": 1}, {})
    monkeypatch.undo()
    assert isinstance(block.gate(torch.ones(40, WIDTH).bfloat16()), torch.Tensor)


def test_a_rank_runs_only_its_own_experts_and_no_padding(build, monkeypatch):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    block = build()
    experts, x, weights = load(block), torch.randn(2, WIDTH).bfloat16(), torch.rand(2, TOP_K)
    monkeypatch.setattr(block.experts, "moe_ep_rank", 1)
    ids = torch.tensor([[EXPERTS + 2, 3, 2 * EXPERTS], [-1, EXPERTS, EXPERTS + 7]], dtype=torch.int32)
    output = block.experts(x, StandardTopKOutput(weights, ids, None))
    assert_near(output.double(), expected(experts, x, ids % EXPERTS, weights * (ids // EXPERTS == 1)))


def test_a_layer_that_is_left_keeps_sglangs_layout(build, calls, monkeypatch):
    from sglang.srt.runtime_context import get_model

    from floorline.integrations.sglang import experts

    assert not build().experts.quant_method.load_up_proj_weight_first
    monkeypatch.setattr(experts, "CHECKPOINT_FORMATS", experts.CHECKPOINT_FORMATS - {get_model().load_format})
    assert build().experts.quant_method.load_up_proj_weight_first
    assert calls.declined == {"moe, for a whole layer: not loaded from a checkpoint": 1}


@pytest.mark.parametrize(
    ("changes", "reason"), [({"norm_topk_prob": False}, "another formula"), ({"router_fp32": True}, "refused weight")]
)
def test_a_declined_router_gives_sglang_its_own_logits(build, calls, monkeypatch, changes, reason):
    from sglang.srt.layers.moe import topk

    block, x = build(**changes), torch.randn(40, WIDTH).bfloat16()
    load(block)
    routes = torch.rand(40, TOP_K), torch.zeros(40, TOP_K, dtype=torch.int32)
    for name in ("fused_topk_native", "fused_topk", "biased_topk_jit_kernel_impl"):
        monkeypatch.setattr(topk, name, lambda **arguments: routes)
    with torch.no_grad():
        assert torch.equal(block.gate_and_topk(x, None, None, False).router_logits, block.gate(x))
    assert (calls.served, calls.declined) == ({}, {f"moe_router: {reason}": 1})
