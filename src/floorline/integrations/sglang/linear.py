"""16-bit linear layers, gated MLPs and the output head, at decode sizes."""

from typing import Any

from sglang.srt.layers.linear import MergedColumnParallelLinear
from sglang.srt.layers.logits_processor import should_apply_lm_head_quant_method
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.runtime_context import get_exec, get_forward
from torch import Tensor

from floorline import ops
from floorline.integrations.sglang.hooks import decline_if, instead_of

MAX_TOKENS = 64  # past this a product is no longer bound by reading its weights, and cuBLAS is level with ours
MAX_GATED_TOKENS = 16
METHOD = "sglang.srt.layers.quantization.unquant.UnquantizedLinearMethod"


def _weight(layer: Any, x: Any, max_tokens: int = MAX_TOKENS) -> Tensor:
    """Return a layer's weight, or decline a product that is not ours to make."""
    decline_if(not isinstance(x, Tensor) or type(layer.weight.data) is not Tensor, "not plain tensors")
    decline_if(x.numel() > max_tokens * x.shape[-1], f"over {max_tokens} tokens")
    return layer.weight


@instead_of(f"{METHOD}.apply", "gemm")
def apply(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.gemm(x, _weight(layer, x), bias=bias)


@instead_of(f"{METHOD}.apply_with_addend", "gemm")
def apply_with_addend(self: Any, layer: Any, x: Tensor, addend: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.gemm(x, _weight(layer, x), bias=bias, residual=addend, out=addend)


@instead_of(f"{METHOD}.apply_into", "gemm")
def apply_into(self: Any, layer: Any, x: Tensor, output: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.gemm(x, _weight(layer, x), bias=bias, out=output)


@instead_of("sglang.srt.layers.logits_processor.LogitsProcessor._compute_lm_head", "gemm, output head")
def output_head(
    self: Any, hidden_states: Tensor, lm_head: Any, embedding_bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """SGLang ignores `embedding_bias` for a 16-bit head, and treats `out` as an offer."""
    decline_if(hasattr(lm_head, "apply_lora"), "LoRA")
    quantized = should_apply_lm_head_quant_method(lm_head, getattr(lm_head, "quant_method", None))
    decline_if(quantized or not hasattr(lm_head, "weight"), "quantized")
    decline_if(self.use_fp32_lm_head or self.use_fp32_lm_head_output, "fp32 logits")
    decline_if(self.rl_on_policy_target is not None, "on-policy RL mode")
    weight = _weight(lm_head, hidden_states)
    fits = out is not None and (out.shape, out.dtype) == ((len(hidden_states), len(weight)), weight.dtype)
    return ops.gemm(hidden_states, weight, out=out if fits else None)


def _gate(mlp: Any, x: Tensor) -> Tensor:
    layer = mlp.gate_up_proj
    decline_if(type(layer) is not MergedColumnParallelLinear, "LoRA, or split projections")
    decline_if(any(type(p.quant_method) is not UnquantizedLinearMethod for p in (layer, mlp.down_proj)), "quantized")
    decline_if(layer.bias is not None or layer.gather_output or get_forward().sp_active, "a bias or a gather")
    decline_if(any(m._forward_hooks or m._forward_pre_hooks for m in (layer, mlp.act_fn)), "forward hooks")
    decline_if(get_exec().deterministic.rl_on_policy_target is not None, "on-policy RL mode")
    return ops.swiglu_gemv(x, *_weight(layer, x, MAX_GATED_TOKENS).chunk(2))


@instead_of("sglang.srt.models.llama.LlamaMLP.forward", "swiglu_gemv")
def llama_mlp(self: Any, x: Tensor, forward_batch: Any = None) -> Tensor:
    return self.down_proj(_gate(self, x))[0]


@instead_of("sglang.srt.models.qwen2.Qwen2MLP.forward", "swiglu_gemv")
def qwen2_mlp(self: Any, x: Tensor, forward_batch: Any = None) -> Tensor:
    return self.down_proj(_gate(self, x), forward_batch=forward_batch)[0]


@instead_of("sglang.srt.models.qwen2_moe.Qwen2MoeMLP.forward", "swiglu_gemv")
def qwen2_moe_mlp(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(_gate(self, x))[0]


HOOKS = (apply, apply_with_addend, apply_into, output_head, llama_mlp, qwen2_mlp, qwen2_moe_mlp)
