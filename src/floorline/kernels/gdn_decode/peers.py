"""Other libraries' Gated DeltaNet decode kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floorline.kernels.case_types import Inputs, Prepared
from floorline.kernels.peers import FLA, FLASHINFER, SGLANG

_SHARED = ("q", "k", "v", "A_log", "a", "dt_bias", "b")  # the inputs that every library names as we do


def _common(inputs: Inputs, norm_keyword: str) -> dict[str, Any]:
    options = {"scale": inputs.get("scale") or None, norm_keyword: bool(inputs.get("qk_l2norm"))}
    return {name: inputs[name] for name in _SHARED} | options


def private_pool(inputs: Inputs) -> tuple[Tensor, Tensor, Callable[[], object]]:
    """Return a pool to update in place, the indices into it, and the function that refills it."""
    batch, _, heads, value_size = inputs["v"].shape
    pool = torch.empty((batch, heads, value_size, inputs["k"].shape[3]), dtype=torch.float32, device=inputs["v"].device)
    indices = torch.arange(batch, dtype=torch.int32, device=pool.device)
    return pool, indices, (lambda: pool.copy_(inputs["state"])) if "state" in inputs else pool.zero_


def fla_arguments(inputs: Inputs) -> dict[str, Any]:
    flags = ("output_final_state", "state_v_first", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
    arguments = _common(inputs, "use_qk_l2norm_in_kernel")
    gates = {"g": arguments.pop("a"), "beta": arguments.pop("b")}
    return arguments | gates | {"initial_state": inputs.get("state")} | dict.fromkeys(flags, True)


def _fla(inputs: Inputs) -> Prepared:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    arguments = fla_arguments(inputs)
    return Prepared(lambda: fused_recurrent_gated_delta_rule(**arguments))


def _sglang_call(inputs: Inputs, pool: Tensor, indices: Tensor, **options: Any) -> Callable[[], Any]:
    from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
        fused_sigmoid_gating_delta_rule_update,
    )

    arguments = _common(inputs, "use_qk_l2norm_in_kernel") | options
    arguments |= {"softplus_beta": 1.0, "softplus_threshold": 20.0}
    arguments |= {"initial_state_source": pool, "initial_state_indices": indices}
    return lambda: (fused_sigmoid_gating_delta_rule_update(**arguments), pool)


def _sglang(inputs: Inputs) -> Prepared:
    pool, indices, reset = private_pool(inputs)
    return Prepared(_sglang_call(inputs, pool, indices), reset)


def _sglang_mtp(inputs: Inputs) -> Prepared:
    indices = inputs["state_indices"]
    options = {"intermediate_states_buffer": inputs.get("step_states"), "intermediate_state_indices": indices}
    options |= {"disable_state_update": True, "cache_steps": inputs["q"].shape[1]}
    return Prepared(_sglang_call(inputs, inputs["state"], indices, **options))


def _flashinfer(inputs: Inputs) -> Prepared:
    """Prepare FlashInfer's kernel, which updates the states in place. Without an `output` it would also zero one."""
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose

    state, _, reset = private_pool(inputs)
    arguments = _common(inputs, "use_qk_l2norm") | {"state": state, "output": torch.empty_like(inputs["v"])}
    return Prepared(lambda: gated_delta_rule_decode_pretranspose(**arguments), reset)


def _flashinfer_mtp(inputs: Inputs) -> Prepared:
    """Prepare FlashInfer's kernel. It keeps each token's state by batch row, so they move to their slots afterwards."""
    from flashinfer.gdn_decode import gated_delta_rule_mtp

    indices, by_slot = inputs["state_indices"], inputs.get("step_states")
    by_row = None if by_slot is None else by_slot.new_empty((len(indices), *by_slot.shape[1:]))
    arguments = _common(inputs, "use_qk_l2norm") | {"output": torch.empty_like(inputs["v"])}
    arguments |= {"initial_state": inputs["state"], "initial_state_indices": indices}
    arguments |= {"intermediate_states_buffer": by_row, "disable_state_update": True}

    def finish(results: Any) -> Any:
        if by_slot is not None:
            by_slot[indices.long()] = by_row
        return results

    return Prepared(lambda: gated_delta_rule_mtp(**arguments), finish=finish)


DECODE = (FLA.peer("fla", _fla), SGLANG.peer("SGLang", _sglang), FLASHINFER.peer("FlashInfer", _flashinfer))
MTP = (SGLANG.peer("SGLang", _sglang_mtp), FLASHINFER.peer("FlashInfer", _flashinfer_mtp))
