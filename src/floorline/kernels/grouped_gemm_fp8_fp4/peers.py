"""Humming as the grouped GEMM's peer."""

import functools
import weakref
from typing import Any

import torch

from floorline.kernels.case_types import Inputs, Peer, Prepared, on_new_inputs, with_unsigned_bytes
from floorline.kernels.formats.experts import apply_scales
from floorline.kernels.formats.numbers import decode_ue8m0
from floorline.kernels.peers import HUMMING
from floorline.kernels.quantize_fp8.reference import quantize_activations_fp8

_GROUPED = "grouped_contiguous"
STREAM_K_SLACK = 8  # Humming adds the parts of a split tile in bf16


def _humming_layer(w: torch.Tensor, w_scale: torch.Tensor, fp8: bool) -> Any:
    """Build a layer with the weights repacked, and padded to whole tiles, as SGLang has Humming do once at load."""
    from humming.layer import HummingLayer

    experts, n, k_bytes = w.shape
    activations = {"dtype": "float8e4m3", "group_size": 128} if fp8 else None
    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128 if fp8 or k_bytes > 512 else 64}
    with w.device:
        layer = HummingLayer(n, 2 * k_bytes, {"quant_method": "mxfp4"}, activations, num_experts=experts, **padding)
    layer.load_from_tensors({"weight": w, "weight_scale": w_scale})
    layer.transform()
    return layer


class HummingWeights:
    """A layer of repacked weights, which `refresh` brings up to date."""

    def __init__(self, w: torch.Tensor, w_scale: torch.Tensor, fp8: bool) -> None:
        self.layer = layer = _humming_layer(w, w_scale, fp8)
        self._reset = on_new_inputs(
            {"w": w, "w_scale": w_scale},
            lambda: layer.load_state_dict(_humming_layer(w, w_scale, fp8).state_dict()),
            converted=True,
        )

    def refresh(self) -> None:
        self._reset()


_in_use = weakref.WeakValueDictionary[tuple[object, ...], HummingWeights]()


def humming_weights(w: torch.Tensor, w_scale: torch.Tensor, fp8: bool) -> HummingWeights:
    """Return the one copy that all of Humming's settings share, since a layer's weights take gigabytes."""
    key = (w.data_ptr(), w_scale.data_ptr(), w.shape, fp8)
    weights = _in_use[key] = _in_use.get(key) or HummingWeights(w, w_scale, fp8)
    weights.refresh()
    return weights


def humming_tuning(config: Any, rows: int, gemm_type: str) -> dict[str, Any]:
    """Return Humming's own choice for this M, so that it compiles one kernel and not all of its table."""
    from humming.tune import get_heuristics_config

    return dict(get_heuristics_config(config, rows, gemm_type=gemm_type))


def _operands(inputs: Inputs, fp8: bool) -> dict[str, torch.Tensor]:
    """Convert, untimed, to Humming's fastest forms: bf16, or FP8 in groups of 128, which moves only the exponents."""
    values, operands = apply_scales(inputs["a"].float(), inputs["a_scale"]), {"expert_layout": inputs["offsets"].long()}
    if not fp8:
        return operands | {"inputs": values.bfloat16()}
    a, scales = quantize_activations_fp8(values, 128)
    return operands | {"inputs": a, "input_scale": decode_ue8m0(scales)}


def _humming(inputs: Inputs, fp8: bool, split: bool) -> Prepared:
    inputs = with_unsigned_bytes(inputs)
    weights, operands = humming_weights(inputs["w"], inputs["w_scale"], fp8), _operands(inputs, fp8)

    def convert() -> None:
        weights.refresh()
        for name, value in _operands(inputs, fp8).items():
            operands[name].copy_(value)

    tuning = humming_tuning(weights.layer.humming_config, len(operands["inputs"]), _GROUPED)
    tuning["use_stream_k"] = split
    for name in ("block_shape", "warp_shape") if fp8 else ():  # from 128 rows up, its FP8 tiles are 30 times slower
        tuning[name] = (min(tuning[name][0], 96), *tuning[name][1:])
    settings = {"compute_config": {"gemm_type": _GROUPED}, "tuning_config": [[0, 2**30, tuning]]}
    call = functools.partial(weights.layer, **operands, **settings)
    return Prepared(call, on_new_inputs(inputs, convert, converted=True), slack=STREAM_K_SLACK if split else 1)


def _peer(name: str, fp8: bool, split: bool, **options: Any) -> Peer:
    return HUMMING.peer(name, functools.partial(_humming, fp8=fp8, split=split), **options)


# By default Humming splits its last tiles along K. Unsplit, it is as fast from 2304 rows up. Its bf16 kernel is the
# faster one only for the tallest groups.
PEERS = (
    _peer("Humming FP8", fp8=True, split=True, suits=lambda n: n["K"] % 128 == 0),
    _peer("Humming bf16", fp8=False, split=True),
    _peer("Humming FP8 unsplit", fp8=True, split=False, suits=lambda n: n["K"] % 128 == 0),
    _peer("Humming bf16 unsplit", fp8=False, split=False, suits=lambda n: n["M"] > 64 * n["E"] or n["K"] % 128 != 0),
)
