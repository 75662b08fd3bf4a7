"""DeepSeek-V4's router. SGLang computes the logits and then chooses, in two modules, and `moe_router` does both.

So within the two methods that call nothing but one and then the other, the gate hands on a `Deferred` for its logits.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers.moe import topk
from sglang.srt.layers.quantization.mxfp4_flashinfer_cutlass_moe import Mxfp4FlashinferCutlassMoEMethod
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import is_in_tc_piecewise_cuda_graph
from sglang.srt.runtime_context import get_forward
from torch import Tensor

from floorline import ops
from floorline.integrations.sglang.hooks import CALLS, around

MODEL = "sglang.srt.models.deepseek_v2"
_DEFERRING: ContextVar[Any] = ContextVar("floorline_deferring_gate", default=None)


class Deferred(NamedTuple):
    weight: Tensor
    logits: Callable[[], Tensor]  # SGLang's own, for a call that is declined after all


def _why_not(block: Any, use_vision_topk: bool) -> str | None:
    if type(block.topk) is not topk.TopK or use_vision_topk:
        return "routing by token id"
    config = block.topk.topk_config
    formula = config.scoring_func == "sqrtsoftplus" and config.renormalize
    reasons = {
        "another formula": not formula or config.use_grouped_topk or config.custom_routing_function,
        "experts that read the logits": config.output_format != topk.TopKOutputFormat.STANDARD
        or not isinstance(block.experts.quant_method, Mxfp4FlashinferCutlassMoEMethod)
        or get_forward().flashinfer_trtllm_bypass
        or is_in_tc_piecewise_cuda_graph(),
        "shared experts, or simulated routes": not topk.can_postprocess_precomputed_topk(config),
        "forward hooks": block.gate._forward_hooks or block.topk._forward_pre_hooks or block.topk._forward_hooks,
        "batch-invariant mode": is_batch_invariant_mode_enabled(),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _deferring(block: Any, use_vision_topk: bool) -> contextlib.AbstractContextManager[None]:
    if reason := "torch.compile" if torch.compiler.is_compiling() else _why_not(block, use_vision_topk):
        CALLS.decline(f"moe_router: {reason}")
        return contextlib.nullcontext()
    return _deferred(block.gate)


@contextlib.contextmanager
def _deferred(gate: Any) -> Iterator[None]:
    token = _DEFERRING.set(gate)
    try:
        yield
    finally:
        _DEFERRING.reset(token)


@around(f"{MODEL}.DeepseekV2MoE.gate_and_topk")
def gate_and_topk(
    stock: Callable[..., Any],
    self: Any,
    hidden_states: Tensor,
    gemm_output_zero_allocator: Any,
    input_ids_global: Tensor | None,
    use_vision_topk: bool,
) -> Any:
    with _deferring(self, use_vision_topk):
        return stock(self, hidden_states, gemm_output_zero_allocator, input_ids_global, use_vision_topk)


@around(f"{MODEL}.DeepseekV2MoE.forward_normal_dual_stream")
def forward_normal_dual_stream(
    stock: Callable[..., Any],
    self: Any,
    hidden_states: Tensor,
    gemm_output_zero_allocator: Any = None,
    input_ids: Tensor | None = None,
    input_ids_global: Tensor | None = None,
    use_vision_topk: bool = False,
    return_moe_output: bool = False,
    leave_output_sum: bool = False,
) -> Any:
    """This is the block's path in a CUDA graph."""
    inputs = (hidden_states, gemm_output_zero_allocator, input_ids, input_ids_global)
    with _deferring(self, use_vision_topk):
        return stock(self, *inputs, use_vision_topk, return_moe_output, leave_output_sum)


@around(f"{MODEL}.MoEGate.forward")
def gate(
    stock: Callable[..., Tensor],
    self: Any,
    hidden_states: Tensor,
    gemm_output_zero_allocator: Any = None,
    forward_batch: Any = None,
) -> Tensor | Deferred:
    if torch.compiler.is_compiling() or _DEFERRING.get() is not self:
        return stock(self, hidden_states, gemm_output_zero_allocator, forward_batch)
    return Deferred(
        self.weight, functools.partial(stock, self, hidden_states, gemm_output_zero_allocator, forward_batch)
    )


@around("sglang.srt.layers.moe.topk.select_experts")
def select_experts(
    stock: Callable[..., Any],
    hidden_states: Tensor,
    router_logits: Tensor | Deferred,
    topk_config: Any,
    *,
    layer_id: int | None = None,
    num_token_non_padded: Tensor | None = None,
    expert_location_dispatch_info: Any = None,
    dynamic_expert_bias: Tensor | None = None,
    router_logits_partials: Tensor | None = None,
) -> Any:
    """Neither method that defers gives a bias for each token, or partial logits."""
    placement = {
        "num_token_non_padded": num_token_non_padded,
        "expert_location_dispatch_info": expert_location_dispatch_info,
    }
    if isinstance(router_logits, Deferred):
        if routes := _route(hidden_states, router_logits.weight, topk_config, expert_location_dispatch_info):
            ids, weights = routes
            return topk.build_precomputed_topk_output(weights, ids, topk_config, layer_id, **placement)
        router_logits = router_logits.logits()
    others = {"dynamic_expert_bias": dynamic_expert_bias, "router_logits_partials": router_logits_partials}
    return stock(hidden_states, router_logits, topk_config, layer_id=layer_id, **placement, **others)


def _route(x: Tensor, weight: Tensor, config: Any, placement: Any) -> tuple[Tensor, Tensor] | None:
    """Return the ids and the weights, or count the call as declined."""
    if topk._resolve_dp_real_rows() is not None or (placement and placement.ep_dispatch_algorithm == "fake"):
        CALLS.decline("moe_router: padded data-parallel ranks, or fake dispatch")
        return None
    scale = config.routed_scaling_factor if topk.is_routed_scaling_factor_fused_in_topk(config) else None
    try:
        routes = ops.moe_router(x, weight, config.correction_bias, top_k=config.top_k, scale=scale or 1.0)
    except (TypeError, ValueError) as error:
        CALLS.decline(f"moe_router: refused {str(error).partition(':')[0]}")
        return None
    CALLS.serve("moe_router")
    return routes


HOOKS = (gate_and_topk, forward_normal_dual_stream, gate, select_experts)
