"""A pass through a decoder's blocks: a prompt's, or one token's for each sequence."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from floorline import ops, step_ops
from floorline.integrations.transformers.decoder import Decoder, Linear, Mlp, Norm
from floorline.integrations.transformers.stores import DeltaStore, Int8Store, KVStore, Stores, Tokens

MAX_FUSED_ROWS = 16  # past this, it costs more to normalise in each tile of weights than in a launch of its own
_STEP: dict[str, Any] = {"constant_weights": True}  # a product fetches its weights while the kernel before ends


def normalize(x: Tensor, norm: Norm) -> Tensor:
    return ops.rmsnorm(x, norm.weight, norm.eps, weight_offset=norm.offset)


class PromptProducts:
    """The linear layers for many tokens, through cuBLAS: it is as fast there, and a new length compiles nothing."""

    def normed(
        self, x: Tensor, norm: Norm, layers: tuple[Linear, ...], keep: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        x = normalize(x, norm) if keep is None else normalize(x, norm).mul_(keep)
        return tuple(linear(x, *layer) for layer in layers)

    def swiglu(self, x: Tensor, norm: Norm, mlp: Mlp) -> Tensor:
        gate, up = (each[:, None] for each in self.normed(x, norm, (mlp.gate, mlp.up)))
        return step_ops.gated(up, gate, out=up)[:, 0]

    def add(self, x: Tensor, layer: Linear, residual: Tensor) -> Tensor:
        return residual.addmm_(x, layer.weight.T) if layer.bias is None else residual.add_(linear(x, *layer))

    def head(self, x: Tensor, norm: Norm, layer: Linear, out: Tensor) -> None:
        out.copy_(linear(normalize(x, norm), *layer))


class StepProducts(PromptProducts):
    """The linear layers for a few tokens, each one launch with its norm, bias, gate or residual."""

    def normed(
        self, x: Tensor, norm: Norm, layers: tuple[Linear, ...], keep: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        weights, biases = zip(*layers, strict=True)
        joined = ops.rmsnorm_gemv(x, norm.weight, weights, norm.eps, bias=biases, weight_offset=norm.offset, **_STEP)
        return joined.split([len(weight) for weight in weights], 1)

    def swiglu(self, x: Tensor, norm: Norm, mlp: Mlp) -> Tensor:
        if mlp.gate.bias is not None or mlp.up.bias is not None:
            return super().swiglu(x, norm, mlp)
        return ops.swiglu_gemv(
            x, mlp.gate.weight, mlp.up.weight, g=norm.weight, eps=norm.eps, weight_offset=norm.offset, **_STEP
        )

    def add(self, x: Tensor, layer: Linear, residual: Tensor) -> Tensor:
        return ops.gemm(x, layer.weight, bias=layer.bias, residual=residual, out=residual, **_STEP)

    def head(self, x: Tensor, norm: Norm, layer: Linear, out: Tensor) -> None:
        ops.rmsnorm_gemv(
            x, norm.weight, layer.weight, norm.eps, bias=layer.bias, weight_offset=norm.offset, out=out, **_STEP
        )


def embed(decoder: Decoder, ids: Tensor) -> Tensor:
    """Look up `ids` [batch]. `embedding` takes up to 16 rows in turn, at 1 us each, and `gather` 6 us for any."""
    weight = decoder.embedding.weight
    return weight.gather(0, ids[:, None].expand(-1, weight.shape[1])) if 4 < len(ids) <= 16 else decoder.embedding(ids)


def rotary_angles(decoder: Decoder, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the model's own cosines and sines, in fp32, with one of each for a pair of channels."""
    cos, sin = decoder.rotary(positions.new_empty(0, dtype=torch.float32), positions)
    pairs = len(decoder.rotary.inv_freq)
    return cos[..., :pairs], sin[..., :pairs]


def _attention(x: Tensor, norm: Norm, store: KVStore | Int8Store, tokens: Tokens, products: PromptProducts) -> Tensor:
    mixer, length = store.mixer, tokens.cos.shape[1]
    q, k, v = (
        each.view(len(x) // length, length, -1, mixer.head_size) for each in products.normed(x, norm, mixer.inputs)
    )
    if not mixer.gated:
        return store.attend(q, k, v, tokens).view(len(x), -1)
    output = store.attend(q[:, :, ::2], k, v, tokens).flatten(0, 1)
    return step_ops.gated(output, q[:, :, 1::2].flatten(0, 1), "sigmoid", out=output).flatten(1)


def _delta_net(x: Tensor, norm: Norm, store: DeltaStore, tokens: Tokens, products: PromptProducts) -> Tensor:
    mixer, length = store.mixer, tokens.cos.shape[1]
    # As in transformers, padding goes through the recurrence as zeros, but never a lone token.
    keep = tokens.padding.on_device[:, -length:].reshape(-1, 1) if tokens.padding and length > 1 else None
    qkv, gate, b, a = (each.unflatten(0, (-1, length)) for each in products.normed(x, norm, mixer.inputs, keep))
    output = store.mix(qkv, a, b, tokens).view(len(x), -1, mixer.value_size)
    gate = gate.view(output.shape)
    return step_ops.gated(output, gate, weight=mixer.norm.weight, eps=mixer.norm.eps, out=output).flatten(1)


def run_blocks(x: Tensor, stores: Stores, tokens: Tokens, products: PromptProducts) -> Tensor:
    """Take [batch * tokens, width] through every block, in place, and write the stores."""
    for block, store in zip(stores.decoder.blocks, stores.each, strict=True):
        if isinstance(store, DeltaStore):
            x = products.add(_delta_net(x, block.mixer_norm, store, tokens, products), block.mixer.output, x)
        else:
            attended = _attention(x, block.mixer_norm, store, tokens, products)
            # Products that start beside `gqa_decode` slow the whole layer, unless experts break the chain of overlaps.
            with step_ops.ordinary_launches() if isinstance(block.mlp, Mlp) else contextlib.nullcontext():
                x = products.add(attended, block.mixer.output, x)
        if isinstance(block.mlp, Mlp):
            x = products.add(products.swiglu(x, block.mlp_norm, block.mlp), block.mlp.down, x)
        else:
            x = block.mlp.add(normalize(x, block.mlp_norm), x, tokens.is_step)
    stores.count_on_device(tokens.cos.shape[1])
    return x
