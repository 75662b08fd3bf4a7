"""gpt-oss's expert layers.

Its checkpoint holds MXFP4. transformers either expands that to bf16 or shuffles it for a kernel from the Hub, and `moe`
reads neither. So `enable` puts the checkpoint's own layout back, in the place of theirs, and `disable` undoes that.
Nothing is rounded: bf16 experts that MXFP4 cannot hold exactly, as after fine-tuning, stay as they are.
"""

import copy
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations import mxfp4

from floorline import ops, step_ops
from floorline.integrations.handle import Handle

_PROJECTIONS = ("gate_up_proj", "down_proj")
_GROUP = 32  # weights that share a scale


def _expanded(blocks: Tensor, scales: Tensor) -> Tensor:
    """Return MXFP4 experts [E, N, K / 2] in bf16, as [E, K, N]."""
    weight = blocks.new_empty(len(blocks), 2 * blocks.shape[2], blocks.shape[1], dtype=torch.bfloat16)
    for expert, codes, scale in zip(weight, blocks.unflatten(2, (-1, _GROUP // 2)), scales, strict=True):
        expert.copy_(mxfp4._convert_moe_packed_tensors(codes[None], scale[None])[0])
    return weight


def round_to_mxfp4(model: nn.Module) -> None:
    """Give a gpt-oss model's bf16 experts values that its checkpoint could hold, which random ones are not."""
    for name, weight in model.named_parameters():
        for expert in weight.detach().split(1) if name.endswith(_PROJECTIONS) else ():
            expert.copy_(_expanded(*ops.quantize_weights_fp4(expert.mT)))


def _from_bf16(weight: Any) -> tuple[Tensor, Tensor] | None:
    if type(weight) is not nn.Parameter or weight.dtype != torch.bfloat16 or weight.is_meta or weight.shape[1] % _GROUP:
        return None
    parts = []
    for expert in weight.split(1):  # one at a time, so that this needs little memory, and soon gives up
        parts.append(ops.quantize_weights_fp4(expert.mT))
        if not torch.equal(_expanded(*parts[-1]), expert):
            return None
    blocks, scales = zip(*parts, strict=True)
    return torch.cat(blocks), torch.cat(scales)


def _from_hub_kernel(experts: Any, name: str) -> tuple[Tensor, Tensor] | None:
    if (precision := getattr(experts, f"{name}_precision_config")) is None:
        return None
    codes, stored_scales = getattr(experts, name).storage, precision.weight_scale.storage
    scales = stored_scales.layout.unswizzle_data(stored_scales.data).mT.contiguous()
    _, rows, groups = scales.shape
    blocks = codes.layout.unswizzle_data(codes.data).mT[:, :rows, : groups * _GROUP // 2].contiguous()  # less padding
    return (blocks, scales) if torch.equal(codes.layout.swizzle_data(blocks.mT), codes.data) else None


class PackedExperts(nn.Module):
    """A layer's experts in the checkpoint's layout. `stock` is transformers' module, less its two large weights."""

    stock: Any

    def __init__(self, stock: Any, packed: list[Any]) -> None:
        super().__init__()
        self.is_bf16 = not isinstance(stock, mxfp4.Mxfp4GptOssExperts)
        self.gate_up_proj_bias, self.down_proj_bias = stock.gate_up_proj_bias, stock.down_proj_bias
        for name, (blocks, scales) in zip(_PROJECTIONS, packed, strict=True):
            self.register_buffer(f"{name}_blocks", blocks, persistent=False)
            self.register_buffer(f"{name}_scales", scales, persistent=False)
            if self.is_bf16:  # the parameter itself stays, for whoever holds it
                getattr(stock, name).data = blocks.new_empty(0, dtype=torch.bfloat16)
            else:
                setattr(stock, name, None)
                setattr(stock, f"{name}_precision_config", None)
        vars(self)["stock"] = stock  # not a child, so that its empty weights are in no state dict

    def _packed(self, name: str) -> tuple[Tensor, Tensor]:
        return self._buffers[f"{name}_blocks"], self._buffers[f"{name}_scales"]  # type: ignore[return-value]

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        needs_gradient = torch.is_grad_enabled() and x.requires_grad
        if self.is_bf16 and (needs_gradient or x.dtype != torch.bfloat16):
            if needs_gradient and self.training and self.stock.gate_up_proj.requires_grad:
                raise RuntimeError("gpt-oss: its experts are packed, and cannot be trained; disable() floorline first")
            stock = copy.copy(self.stock)
            stock._parameters = stock._parameters | {
                name: _expanded(*self._packed(name)).to(x.dtype) for name in _PROJECTIONS
            }
            return stock(x, ids, weights)
        return ops.moe(
            *(x, ids, weights, *self._packed("gate_up_proj"), *self._packed("down_proj")),
            w13_bias=self.gate_up_proj_bias,
            w2_bias=self.down_proj_bias,
            interleaved=True,
            limit=self.stock.limit,
            alpha=self.stock.alpha,
            up_offset=1.0,
        )

    def restored(self) -> nn.Module:
        """Return transformers' module with its weights back, after which this one is empty."""
        for name in _PROJECTIONS:
            blocks, scales = self._buffers.pop(f"{name}_blocks"), self._buffers.pop(f"{name}_scales")
            assert blocks is not None and scales is not None
            if self.is_bf16:
                getattr(self.stock, name).data = _expanded(blocks, scales).to(self.down_proj_bias.dtype)
            else:
                mxfp4.swizzle_mxfp4_convertops(
                    blocks, scales, self.stock, name, blocks.device, mxfp4.triton_kernels_hub
                )
        return self.stock

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Save what transformers' own module would."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in _PROJECTIONS:
            blocks, scales = self._packed(name)
            if self.is_bf16:
                destination[prefix + name] = _expanded(blocks, scales)
            else:
                destination[f"{prefix}{name}_blocks"] = blocks.unflatten(2, (-1, _GROUP // 2))
                destination[f"{prefix}{name}_scales"] = scales

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if any(key.startswith(prefix) and not key.endswith("_bias") for key in state_dict):
            raise RuntimeError("gpt-oss: its experts are packed; disable() floorline before loading weights")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _restore(alive: "weakref.ref[Any]") -> None:
    if (mlp := alive()) is not None and isinstance(mlp.experts, PackedExperts):
        with torch.inference_mode(False):
            mlp.experts = mlp.experts.restored()


def pack_experts(handle: Handle, model: nn.Module) -> None:
    """Pack each of a gpt-oss model's expert layers that MXFP4 holds exactly, one at a time."""
    mlp: Any
    for mlp in [each for each in model.modules() if type(each).__name__ in ("GptOssMLP", "Mxfp4GptOssMLP")]:
        experts, kind = mlp.experts, type(mlp.experts).__name__
        if experts._forward_hooks or experts._forward_pre_hooks or "forward" in vars(experts):
            continue
        with torch.inference_mode(False), torch.no_grad():
            if kind == "GptOssExperts":
                packed = [_from_bf16(getattr(experts, name)) for name in _PROJECTIONS]
            else:
                packed = [
                    _from_hub_kernel(experts, name) if kind == "Mxfp4GptOssExperts" else None for name in _PROJECTIONS
                ]
        if all(packed):
            mlp.experts = PackedExperts(experts, packed).train(experts.training)
            mlp.experts._is_hooked = True  # `Mxfp4GptOssMLP` then routes with its router, and calls `forward`
            handle.on_disable(_restore, weakref.ref(mlp))


class Experts(NamedTuple):
    """A router, and `PackedExperts` or transformers' bf16 ones."""

    router: Any
    experts: Any

    @property
    def most_rows_in_step(self) -> float:
        """In a step, each token reads its own bf16 experts. Past three reads of each, the stock code is faster."""
        return (
            float("inf") if isinstance(self.experts, PackedExperts) else 3 * self.router.num_experts / self.router.top_k
        )

    def add(self, x: Tensor, residual: Tensor, is_step: bool) -> Tensor:
        router, experts = self
        ids, weights = ops.moe_router(x, router.weight, router.bias, top_k=router.top_k, scoring="softmax")
        if isinstance(experts, PackedExperts):
            return residual.add_(experts.forward(x, ids, weights))
        if not is_step:
            return residual.add_(experts(x, ids.long(), weights.to(x.dtype)))
        x, gate = x[:, None].expand(-1, router.top_k, -1), {"alpha": experts.alpha, "limit": experts.limit}
        hidden = step_ops.expert_gemv(x, ids, experts.gate_up_proj, experts.gate_up_proj_bias, **gate)
        outputs = step_ops.expert_gemv(hidden, ids, experts.down_proj, experts.down_proj_bias)
        return residual[:, None].baddbmm_(weights[:, None].to(outputs.dtype), outputs)[:, 0]
