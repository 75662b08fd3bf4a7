"""A transformers language model with random weights, and the least work that a pass through it takes."""

import os
from typing import Any

import torch
import transformers

from floorline.errors import InputError
from floorline.hardware.floor import Work
from floorline.integrations.transformers.decoder import FAMILIES, Attention, Decoder, Mlp, has_fast_pass
from floorline.integrations.transformers.experts import PackedExperts, round_to_mxfp4

_INT8_BYTES = 1 + 2 / 64  # of a code, and its share of a scale


def build(stored: dict[str, Any], layers: int | None, device: torch.device) -> Any:
    """Build a config's text model in bf16. Where it says MXFP4, the experts get values that MXFP4 holds."""
    stored = dict(stored)
    method = (stored.pop("quantization_config", None) or {}).get("quant_method")
    if method not in (None, "mxfp4"):
        raise InputError(f"--model: its weights are quantised by {method}, and only bf16 and MXFP4 are served")
    try:
        config = transformers.AutoConfig.for_model(**stored).get_text_config(decoder=True)
        if layers is not None:
            if layers > config.num_hidden_layers:
                raise InputError(f"--layers: the model has {config.num_hidden_layers}, fewer than {layers}")
            config.num_hidden_layers = layers
            if getattr(config, "layer_types", None):
                config.layer_types = config.layer_types[:layers]
        with torch.device("meta"):
            kind = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except InputError:
        raise
    except Exception as error:  # transformers has errors of many types for a bad field
        raise InputError(
            f"--model: transformers cannot build it: {str(error).partition(os.linesep)[0][:300]}"
        ) from None
    if not has_fast_pass(kind):
        raise InputError(f"--model: {type(kind).__name__} has no fast pass; these do: {', '.join(FAMILIES)}")
    torch.manual_seed(0)
    with device:
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config = transformers.GenerationConfig()  # greedy, and no token ends a sequence
    if method:
        round_to_mxfp4(model)
    return model


def _keys_seen(start: int, tokens: int, window: int | None) -> int:
    """Count the pairs of a query and a key, for queries at `tokens` positions from `start`."""
    return sum(min(position + 1, window or position + 1) for position in range(start, start + tokens))


def work(decoder: Decoder, batch: int, start: int, tokens: int, int8: bool = False) -> Work:
    """Count a pass over `tokens` of each sequence, after `start` cached ones, that gives the last one's logits.

    It reads each weight, cached key and state once, and writes the states. Of the experts, it reads those that evenly
    random routing is expected to choose.
    """
    rows, head = batch * tokens, decoder.head.weight
    read, written, flops = float(head.nbytes), 0, 2 * batch * head.numel()
    for _, mixer, _, mlp in decoder.blocks:
        matrices = [layer.weight for layer in (*mixer.inputs, mixer.output, *(mlp if isinstance(mlp, Mlp) else ()))]
        read += sum(weight.nbytes for weight in matrices)
        flops += 2 * rows * sum(weight.numel() for weight in matrices)
        if isinstance(mixer, Attention):
            held = min(start, mixer.window or start)
            read += 2 * batch * held * len(mixer.inputs[1].weight) * (_INT8_BYTES if int8 else 2)
            flops += 4 * batch * _keys_seen(start, tokens, mixer.window) * mixer.output.weight.shape[1]
        else:
            state = mixer.value_heads * mixer.value_size * mixer.key_size
            read, written, flops = (
                read + 4 * batch * state * (start > 0),
                written + 4 * batch * state,
                flops + 6 * rows * state,
            )
        if not isinstance(mlp, Mlp):
            router, experts = mlp
            stored = experts.buffers() if isinstance(experts, PackedExperts) else experts.parameters()
            chosen = 1 - (1 - router.top_k / router.num_experts) ** rows
            read += chosen * sum(each.nbytes for each in stored)
            flops += 3 * rows * router.top_k * router.hidden_dim * experts.gate_up_proj_bias.shape[1]
    return Work(round(read), written, flops)
