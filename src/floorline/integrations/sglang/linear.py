"""16-bit linear layers, gated MLPs and the output head, at decode sizes and in long prefills."""

from typing import Any

from sglang.srt.layers.linear import MergedColumnParallelLinear, QKVParallelLinear
from sglang.srt.layers.logits_processor import should_apply_lm_head_quant_method
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.runtime_context import get_exec, get_forward
from torch import Tensor
from torch.nn import Parameter

from floorline import ops
from floorline.integrations.sglang.hooks import decline_if, instead_of

MAX_TOKENS = 64  # past this a product is no longer bound by reading its weights, and cuBLAS is level with ours
MAX_GATED_TOKENS = 16
LARGE, WHOLE_TILES = 4096, 256  # ours leads again where no size is smaller, if the tokens fill whole tiles
METHOD = "sglang.srt.layers.quantization.unquant.UnquantizedLinearMethod"


def _tokens(layer: Any, x: Any) -> int:
    decline_if(not isinstance(x, Tensor) or type(layer.weight.data) is not Tensor, "not plain tensors")
    return x.shape[:-1].numel()


def _is_large(layer: Any, x: Tensor) -> bool:
    tokens = _tokens(layer, x)
    return min(tokens, *layer.weight.shape) >= LARGE and tokens % WHOLE_TILES == 0


def _product(layer: Any, x: Tensor, **options: Any) -> Tensor:
    decline_if(_tokens(layer, x) > MAX_TOKENS and not _is_large(layer, x), f"over {MAX_TOKENS} tokens")
    return ops.gemm(x, layer.weight, constant_weights=_is_constant(layer), **options)


def _is_constant(layer: Any) -> bool:
    """Return whether the weight may be fetched while the kernel before ends, as one that was just computed may not."""
    return isinstance(layer.weight, Parameter)


@instead_of(f"{METHOD}.apply", "gemm")
def apply(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return _product(layer, x, bias=bias)


@instead_of(f"{METHOD}.apply_with_addend", "gemm")
def apply_with_addend(self: Any, layer: Any, x: Tensor, addend: Tensor, bias: Tensor | None = None) -> Tensor:
    return _product(layer, x, bias=bias, residual=addend, out=addend)


@instead_of(f"{METHOD}.apply_into", "gemm")
def apply_into(self: Any, layer: Any, x: Tensor, output: Tensor, bias: Tensor | None = None) -> Tensor:
    return _product(layer, x, bias=bias, out=output)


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
    tokens, weight = _tokens(lm_head, hidden_states), lm_head.weight
    fits = out is not None and (out.shape, out.dtype) == ((tokens, len(weight)), weight.dtype)
    return _product(lm_head, hidden_states, out=out if fits else None)


def _require_bare_product(layer: Any, kind: type) -> None:
    """Decline unless calling the layer would only multiply by its weight, so that the call may be left out."""
    decline_if(type(layer) is not kind, "LoRA, or split projections")
    decline_if(type(layer.quant_method) is not UnquantizedLinearMethod, "quantized")
    decline_if(layer.bias is not None or layer.gather_output or get_forward().sp_active, "a bias or a gather")
    decline_if(layer._forward_hooks or layer._forward_pre_hooks, "forward hooks")
    decline_if(get_exec().deterministic.rl_on_policy_target is not None, "on-policy RL mode")


@instead_of("sglang.srt.models.llama.LlamaAttention.forward_prepare_native", "gemm, queries apart")
def llama_qkv(self: Any, positions: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give the queries a product of their own. Attention would copy them out of rows that they share with k and v."""
    layer = self.qkv_proj
    _require_bare_product(layer, QKVParallelLinear)
    decline_if(not _is_large(layer, hidden_states), "not a long prefill")
    q, kv = (ops.gemm(hidden_states, weight) for weight in layer.weight.split([self.q_size, 2 * self.kv_size]))
    k, v = kv.chunk(2, -1)
    q, k = self.rotary_emb(positions, q, k)
    return q, k, v


def _gate(mlp: Any, x: Tensor) -> Tensor:
    layer = mlp.gate_up_proj
    _require_bare_product(layer, MergedColumnParallelLinear)
    decline_if(type(mlp.down_proj.quant_method) is not UnquantizedLinearMethod, "quantized")
    decline_if(mlp.act_fn._forward_hooks or mlp.act_fn._forward_pre_hooks, "forward hooks")
    decline_if(_tokens(layer, x) > MAX_GATED_TOKENS, f"over {MAX_GATED_TOKENS} tokens")
    return ops.swiglu_gemv(x, *layer.weight.chunk(2), constant_weights=_is_constant(layer))


@instead_of("sglang.srt.models.llama.LlamaMLP.forward", "swiglu_gemv")
def llama_mlp(self: Any, x: Tensor, forward_batch: Any = None) -> Tensor:
    return self.down_proj(_gate(self, x))[0]


@instead_of("sglang.srt.models.qwen2.Qwen2MLP.forward", "swiglu_gemv")
def qwen2_mlp(self: Any, x: Tensor, forward_batch: Any = None) -> Tensor:
    return self.down_proj(_gate(self, x), forward_batch=forward_batch)[0]


@instead_of("sglang.srt.models.qwen2_moe.Qwen2MoeMLP.forward", "swiglu_gemv")
def qwen2_moe_mlp(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(_gate(self, x))[0]


HOOKS = (apply, apply_with_addend, apply_into, output_head, llama_qkv, llama_mlp, qwen2_mlp, qwen2_moe_mlp)
