"""Other libraries' Gated DeltaNet prefill kernels."""

import functools
from typing import Any

import torch

from floorline.kernels.case_types import Inputs, Prepared
from floorline.kernels.gdn_decode.peers import fla_arguments
from floorline.kernels.peers import FLA, FLASHINFER, fastest


def _fla(inputs: Inputs) -> Prepared:
    """Prepare fla's kernel. A first call builds its table of chunks on the host, which is not timed."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    batched = {name: inputs[name][None] for name in ("q", "k", "v", "a", "b")}
    arguments = fla_arguments({**inputs, **batched})
    arguments["cu_seqlens"] = inputs["cu_seqlens"].clone()  # it remembers the table by this tensor's identity
    chunk_gated_delta_rule(**arguments)
    return Prepared(lambda: chunk_gated_delta_rule(**arguments), finish=lambda results: (results[0][0], results[1]))


def _flashinfer_with(inputs: Inputs, use_cp: bool) -> Prepared:
    """Prepare FlashInfer's kernel. It takes finished gates, which one timed kernel makes, as in a server."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    from floorline.kernels.gdn_prefill.peer_gates import finish_gates

    gates = [torch.empty(inputs["a"].shape, dtype=torch.float32, device=inputs["a"].device) for _ in range(2)]
    arguments = {name: inputs[name] for name in ("q", "k", "v", "cu_seqlens")}
    arguments |= {"g": gates[0], "beta": gates[1], "scale": inputs.get("scale") or None, "use_cp": use_cp}
    arguments |= {"initial_state": inputs.get("state"), "output_final_state": True}
    arguments["max_seqlen"] = int(inputs["cu_seqlens"].diff().max())  # a server knows it, and it shrinks the grids

    def call() -> Any:
        finish_gates(*(inputs[name] for name in ("A_log", "a", "dt_bias", "b")), *gates)
        return chunk_gated_delta_rule(**arguments)

    return Prepared(call)


def _flashinfer(inputs: Inputs) -> Prepared:
    return fastest(functools.partial(_flashinfer_with, inputs, use_cp) for use_cp in (False, True))


PEERS = (FLA.peer("fla", _fla), FLASHINFER.peer("FlashInfer", _flashinfer))
