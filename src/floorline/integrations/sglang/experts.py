"""DeepSeek-V4's MXFP4 experts, in place of FlashInfer's CUTLASS kernels.

SGLang shuffles the weights for those once they are loaded, and ours read the checkpoint's layout. So a layer is taken
or left when it is built, and one that was taken never goes back to SGLang's code.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.mxfp4_flashinfer_cutlass_moe import Mxfp4FlashinferCutlassMoEMethod
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel

from floorline import ops
from floorline.integrations.sglang.hooks import CALLS, around

METHOD = "sglang.srt.layers.quantization.mxfp4_flashinfer_cutlass_moe.Mxfp4FlashinferCutlassMoEMethod"
WEIGHTS = ("w13_weight", "w13_weight_scale_inv", "w2_weight", "w2_weight_scale_inv")
# Other formats may bring weights that another server has shuffled already.
CHECKPOINT_FORMATS = {"auto", "dummy", "fastsafetensors", "instanttensor", "pt", "runai_streamer", "safetensors"}
MAX_EXPERTS, MAX_TOP_K = 1024, 32  # of the hopper kernels


class Taken(Mxfp4FlashinferCutlassMoEMethod):
    """Marks a layer's method as ours, and has SGLang load the gate rows first."""

    load_up_proj_weight_first = False


def _why_not(method: Any, config: Any) -> str | None:
    swiglu = config.activation == "silu" and config.is_gated
    reasons = {
        "FP8 activations": method._use_mxfp8_act_scaling or method._use_sm90_humming,
        "another activation": not swiglu or config.gemm1_clamp_limit is not None or config.gemm1_alpha is not None,
        "another way to combine": config.no_combine or config.apply_router_weight_on_input,
        "not bf16": config.params_dtype != torch.bfloat16,
        "too many experts": config.num_local_experts > MAX_EXPERTS or config.top_k > MAX_TOP_K,
        "an all-to-all back end": not get_moe_a2a_backend().is_none(),
        "paged experts": get_exec().moe.enable_paged_experts,
        "LoRA": get_lora().enable_lora or get_lora().lora_paths,
        "batch-invariant mode": is_batch_invariant_mode_enabled()
        or get_exec().deterministic.enable_deterministic_inference,
        "not loaded from a checkpoint": get_model().load_format not in CHECKPOINT_FORMATS,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


@around(f"{METHOD}.create_moe_runner")
def create_moe_runner(stock: Callable[..., None], self: Any, layer: Any, moe_runner_config: Any) -> None:
    stock(self, layer, moe_runner_config)
    if reason := _why_not(self, moe_runner_config):
        CALLS.decline(f"moe, for a whole layer: {reason}")
    else:
        self.__class__ = Taken


@around(f"{METHOD}.process_weights_after_loading")
def process_weights_after_loading(stock: Callable[..., None], self: Any, layer: Any) -> None:
    if isinstance(self, Taken):
        self._fp8.process_weights_after_loading(layer)
    else:
        stock(self, layer)


@around(f"{METHOD}.apply")
def apply(stock: Callable[..., Any], self: Any, layer: Any, dispatch_output: Any) -> Any:
    if not isinstance(self, Taken):
        return stock(self, layer, dispatch_output)
    x, routes, config = dispatch_output.hidden_states, dispatch_output.topk_output, self.moe_runner_config
    if not len(x):
        return StandardCombineInput(x)
    if TopKOutputChecker.format_is_bypassed(routes):
        routes = routes.to_standard()
    weights, ids = [getattr(layer, name).view(torch.uint8) for name in WEIGHTS], routes.topk_ids
    if config.moe_ep_rank:  # the ids count all ranks' experts, and `moe` skips those outside its own
        ids = ids - config.moe_ep_rank * len(weights[0])
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        out = x.new_empty(x.shape)
    ops.moe(x, ids, routes.topk_weights, *weights, limit=config.swiglu_limit, out=out)
    CALLS.serve("moe")
    return StandardCombineInput(out)


HOOKS = (create_moe_runner, process_weights_after_loading, apply)
