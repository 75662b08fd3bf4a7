"""What an operator's schema does not say: which arguments it touches only in part, and its matrix FLOPs."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from floorline.kernels.fused_gemv.spec import RMSNORM_GEMV, SWIGLU_GEMV
from floorline.kernels.gemm.spec import GEMM
from floorline.kernels.gqa_decode.spec import CONTIGUOUS

Named = Mapping[str, Any]  # a call's arguments


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# One kernel on a GPU, but many operators on the meta device or a CPU.
WHOLE = _aten("scaled_dot_product_attention rms_norm")
ALLOCATING = _aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_IGNORING_SELF = _aten(
    "copy_ fill_ zero_ normal_ uniform_ random_ bernoulli_ exponential_ "
    "zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full"
)
_GATHERING = _aten("index index_select gather take embedding")
_SCATTERING = _aten("index_put_ index_copy_ scatter_")
_ACCUMULATING = _aten("index_add_ scatter_add_ scatter_reduce_")
_COUNTED_AS = {"aten::_int_mm": "mm", "aten::addmm_": "addmm", "aten::baddbmm_": "baddbmm"}  # torch lists no FLOPs
_PRODUCTS = {f"floorline::{signature.name}": signature for signature in (GEMM, RMSNORM_GEMV, SWIGLU_GEMV)}
_OPERANDS = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int8: "int8",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8",
}


class Part(NamedTuple):
    """How many of an argument's elements a call touches. Which ones depends on values, and those are not looked at."""

    elements: int
    chosen_by: Any  # the index tensors


def _selected(table: Tensor, indices: list[Tensor | None]) -> int:
    """The elements of `table[indices]`. A mask may select all."""
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return table.numel()
    free = [size for i, size in enumerate(table.shape) if i >= len(indices) or indices[i] is None]
    return math.prod(free) * math.prod(torch.broadcast_shapes(*(i.shape for i in indices if i is not None)))


def _pages(a: Named) -> Tensor | None:
    return a["kv_indices"] if a["page_table"] is None else a["page_table"]


def _keys_seen(a: Named) -> int:
    """By all the sequences together, if they fill their pages."""
    pages, batch = _pages(a), len(a["q"])
    keys = (batch if pages is None else pages.numel()) * a["k_cache"].shape[1]
    return keys if a["window"] is None else min(keys, batch * a["window"])


def _share(a: Named, names: list[str], used: int, of: int, chosen_by: Any) -> dict[str, Part]:
    return {name: Part(a[name].numel() * used // max(of, 1), chosen_by) for name in names if a[name] is not None}


def parts(name: str, a: Named, result: Any) -> dict[str, Part]:
    """By argument. The others are touched whole."""
    index = a.get("indices", a.get("index"))
    if name in _GATHERING:
        return {"weight" if name == "aten::embedding" else "self": Part(result.numel(), index)}
    if name == "aten::index_put_":
        return {"self": Part(_selected(a["self"], a["indices"]), index)}
    if name in _SCATTERING | _ACCUMULATING:
        return {"self": Part(a.get("source", index).numel(), index)}
    if name == "floorline::gqa_decode":
        cache = [each for each in ("k_cache", "v_cache", "k_scale", "v_scale") if getattr(a[each], "ndim", 0) == 4]
        return _share(a, cache, _keys_seen(a), math.prod(a["k_cache"].shape[:2]), _pages(a))
    if name == "floorline::qsa_index_topk":
        return _share(
            a, ["k_cache"], min(a["page_table"].numel(), len(a["k_cache"])), len(a["k_cache"]), a["page_table"]
        )
    if name == "floorline::qsa_sparse_gqa_decode":
        slots, listed = math.prod(a["k_cache"].shape[:2]), a["block_indices"]
        return _share(a, ["k_cache", "v_cache"], min(4 * listed.numel(), slots), slots, [listed, a["page_table"]])
    if name in ("floorline::gdn_decode", "floorline::gdn_prefill") and a["state_indices"] is not None:
        pools = ["state", "new_state"] if a["inplace"] else ["state"]
        return _share(a, pools, len(a["state_indices"]), len(a["state"]), a["state_indices"])
    if name == "floorline::kv_cache_append":
        codes = _share(a, ["k_codes", "v_codes", "k_scale", "v_scale"], a["k"].shape[1], a["k_codes"].shape[1], None)
        return codes | dict.fromkeys(("k_staged", "v_staged"), Part(a["k"].numel(), None))
    return {}


def roles(name: str, argument: torch.Argument, a: Named) -> tuple[bool, bool]:
    """Whether the call reads the argument, and whether it writes it."""
    written = bool(argument.alias_info and argument.alias_info.is_write)
    if name.startswith("floorline::"):  # outputs and scratch memory are passed in
        return not written, written and argument.name != "workspace"
    overwrites = name in _SCATTERING and not (a.get("accumulate") or a.get("reduce"))
    ignored = argument.name == "self" and (overwrites or name in _IGNORING_SELF)
    return not (ignored or argument.is_out), written


def _attention_flops(a: Named) -> int:
    (*outer, queries, width), (keys, value_width) = a["query"].shape, a["value"].shape[-2:]
    ramp = min(queries, keys) if a.get("is_causal") else 0
    pairs = ramp * (ramp + 1) // 2 + (queries - ramp) * keys
    return 2 * math.prod(outer) * pairs * (width + value_width)


def flops(operator: Any, a: Named, args: Any, kwargs: Any, result: Any) -> dict[str, int]:
    """By operand type. Other arithmetic is taken to hide behind its memory traffic."""
    name = operator.name().partition(".")[0]
    family = getattr(torch.ops.aten, _COUNTED_AS[name]) if name in _COUNTED_AS else operator.overloadpacket
    if signature := _PRODUCTS.get(name):
        sizes = (zip(t.axes, a[t.name].shape, strict=False) for t in signature.inputs if t.axes)
        count = signature.flops({axis: size for each in sizes for axis, size in each})
    elif name == "floorline::gqa_decode":
        *rows, width = a["q"].shape[1:]
        axes = {"batch_size": 1, "kv_len": _keys_seen(a), "num_qo_heads": math.prod(rows), "head_dim": width}
        count = CONTIGUOUS.flops(axes)
    elif name == "aten::scaled_dot_product_attention":
        count = _attention_flops(a)
    elif formula := flop_registry.get(family):
        count = formula(*args, **{k: v for k, v in kwargs.items() if k != "out"}, out_val=result)
    else:
        return {}
    return {_OPERANDS.get(args[0].dtype, "fp32"): count}
