"""The families that have a fast pass, and a model of one as plain tuples of its own weights."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation

from floorline.integrations.transformers.attention import NAMES
from floorline.integrations.transformers.experts import Experts, PackedExperts
from floorline.integrations.transformers.patches import is_replaced

# Each class, and what its `forward` returns.
FAMILIES = {
    "LlamaForCausalLM": "CausalLMOutputWithPast",
    "MistralForCausalLM": "CausalLMOutputWithPast",
    "Qwen2ForCausalLM": "CausalLMOutputWithPast",
    "Qwen3ForCausalLM": "CausalLMOutputWithPast",
    "Qwen3_5ForCausalLM": "CausalLMOutputWithPast",
    "Qwen3_5ForConditionalGeneration": "MultimodalCausalLMOutputWithPast",
    "GptOssForCausalLM": "MoeCausalLMOutputWithPast",
}
_TORCH_MODULES = (nn.Linear, nn.Embedding, nn.ModuleList, nn.Conv1d, nn.SiLU, SiLUActivation)
_PLAIN_ATTENTION = {*NAMES, *NAMES.values(), "flex_attention", *(f"flash_attention_{n}" for n in (2, 3, 4))}
_MAX_HEAD_SIZE = 256
_MAX_TAPS = 4


class Declined(Exception):
    """The fast pass cannot serve a call, for this reason. It is raised before anything is changed."""


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float  # the gain is `weight + offset`


class Attention(NamedTuple):
    inputs: tuple[Linear, ...]  # q, k, v
    output: Linear
    q_norm: Norm | None
    k_norm: Norm | None
    head_size: int
    scale: float
    window: int | None
    sink: Tensor | None
    gated: bool  # each head of q is followed by a gate for that head's output


class DeltaNet(NamedTuple):
    inputs: tuple[Linear, ...]  # q, k and v together; the output's gate; b; a
    output: Linear
    conv: Tensor  # [channels, 1, taps]
    A_log: Tensor
    dt_bias: Tensor
    norm: Norm
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int


class Mlp(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear


class Block(NamedTuple):
    mixer_norm: Norm
    mixer: Attention | DeltaNet
    mlp_norm: Norm
    mlp: Mlp | Experts


class Decoder(NamedTuple):
    embedding: nn.Embedding
    rotary: Any
    blocks: tuple[Block, ...]
    norm: Norm
    head: Linear
    result: type[Any]  # what the model's `forward` returns


def has_fast_pass(model: PreTrainedModel) -> bool:
    return type(model).__name__ in FAMILIES and type(model).__module__.startswith("transformers.models.")


def _body(model: Any) -> Any:
    return getattr(model.model, "language_model", model.model)


def _tree(module: nn.Module) -> list[nn.Module]:
    found = [module]
    for each in found:  # `modules()` takes five times as long
        found += [child for child in each._modules.values() if child is not None]
    return found


def _hooks(module: nn.Module) -> Iterator[Any]:
    """Yield a module's hooks, but for those that transformers leaves behind once it has recorded hidden states."""
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
            yield hook


def fingerprint(model: PreTrainedModel) -> list[Any]:
    """Return a value that changes whenever `describe` might give another result, or a graph of it is outdated."""
    body = _body(model)
    found: list[Any] = [body.config._attn_implementation, body.config.num_hidden_layers, id(body.rotary_emb.inv_freq)]
    found.append(getattr(body.config, "sliding_window", None))
    found += len(torch_module._global_forward_hooks), len(torch_module._global_forward_pre_hooks)
    for module in (model, model.model, *_tree(body), *_tree(model.lm_head)):
        state = vars(module)
        found += id(module), id(state.get("forward")), state["training"]
        found += len(state["_forward_hooks"]), len(state["_forward_pre_hooks"])
        for tensor in state["_parameters"].values():
            found += id(tensor), type(tensor) is nn.Parameter and tensor.data_ptr()
    return found


def _require_stock(model: PreTrainedModel) -> None:
    """Decline a model whose modules do anything but what transformers wrote, since the fast pass calls none of them."""
    body, dtype, device = _body(model), model.lm_head.weight.dtype, model.lm_head.weight.device
    modules = (model, model.model, *_tree(body), *_tree(model.lm_head))
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise Declined("hooks")
    for module in modules:
        kind = type(module)
        is_expert_layer = kind is PackedExperts or isinstance(module._modules.get("experts"), PackedExperts)
        if not (kind in _TORCH_MODULES or kind.__module__ == type(model).__module__ or is_expert_layer):
            raise Declined(f"adapters or other layers ({kind.__name__} of {kind.__module__.partition('.')[0]})")
        if next(_hooks(module), None) is not None:
            raise Declined("hooks")
        if is_replaced(module, "forward") or kind.forward.__module__ not in (kind.__module__, nn.Module.__module__):
            raise Declined("a replaced forward")
        if module.training and getattr(module, "attention_dropout", 0):
            raise Declined("dropout")
        for tensor in module.parameters(recurse=False):
            if type(tensor) is not nn.Parameter or not tensor.is_contiguous():
                raise Declined("weights that are not plain contiguous tensors")
            if tensor.device != device:
                raise Declined("several devices")
            if kind in _TORCH_MODULES and not (tensor.dtype == dtype and dtype in (torch.bfloat16, torch.float16)):
                raise Declined("not bf16 or fp16")
    if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)):
        raise Declined("not a CPU, or a GPU of SM80 or newer")
    if body.config._attn_implementation not in _PLAIN_ATTENTION:
        raise Declined(f"attention is set to {body.config._attn_implementation}")
    if "dynamic" in body.rotary_emb.rope_type:
        raise Declined("dynamic RoPE")  # it reads the positions on the host


def _linears(module: Any, *names: str) -> tuple[Linear, ...]:
    return tuple(Linear(layer.weight, layer.bias) for layer in map(module.get_submodule, names))


def _norm(module: Any) -> Norm:
    if type(module).__name__ == "Qwen3_5RMSNorm":
        return Norm(module.weight, module.eps, 1.0)
    return Norm(module.weight, module.variance_epsilon, 0.0)


def _attention(module: Any) -> Attention:
    family = type(module).__name__.removesuffix("Attention")
    if module.head_dim > _MAX_HEAD_SIZE:
        raise Declined("head size")
    q_norm, k_norm = (_norm(module.q_norm), _norm(module.k_norm)) if hasattr(module, "q_norm") else (None, None)
    window = module.config.sliding_window if family == "Mistral" else getattr(module, "sliding_window", None)
    *inputs, output = _linears(module, "q_proj", "k_proj", "v_proj", "o_proj")
    sink, gated = getattr(module, "sinks", None), family == "Qwen3_5"
    return Attention(tuple(inputs), output, q_norm, k_norm, module.head_dim, module.scaling, window, sink, gated)


def _delta_net(module: Any) -> DeltaNet:
    if module.conv_kernel_size > _MAX_TAPS or max(module.head_k_dim, module.head_v_dim) > _MAX_HEAD_SIZE:
        raise Declined("Gated DeltaNet's sizes")
    *inputs, output = _linears(module, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
    sizes = (module.num_k_heads, module.head_k_dim, module.num_v_heads, module.head_v_dim)
    return DeltaNet(
        tuple(inputs), output, module.conv1d.weight, module.A_log, module.dt_bias, _norm(module.norm), *sizes
    )


def _block(layer: Any) -> Block:
    mixer = _delta_net(layer.linear_attn) if hasattr(layer, "linear_attn") else _attention(layer.self_attn)
    mlp: Mlp | Experts  # `_require_stock` has refused every activation but SiLU
    if hasattr(layer.mlp, "experts"):
        mlp = Experts(layer.mlp.router, layer.mlp.experts)
        if isinstance(mlp.experts, PackedExperts) and mixer.output.weight.dtype != torch.bfloat16:
            raise Declined("MXFP4 experts in fp16")
    else:
        mlp = Mlp(*_linears(layer.mlp, "gate_proj", "up_proj", "down_proj"))
    return Block(_norm(layer.input_layernorm), mixer, _norm(layer.post_attention_layernorm), mlp)


def describe(model: PreTrainedModel) -> Decoder:
    """Gather the weights of a model that `has_fast_pass`, or raise `Declined`."""
    body = _body(model)
    try:
        _require_stock(model)
        blocks = tuple(map(_block, body.layers[: body.config.num_hidden_layers]))
        norm, (head,) = _norm(body.norm), _linears(model, "lm_head")
    except AttributeError as error:
        raise Declined("layers that have been removed or rearranged") from error
    result = getattr(sys.modules[type(model).__module__], FAMILIES[type(model).__name__])
    return Decoder(body.embed_tokens, body.rotary_emb, blocks, norm, head, result)
