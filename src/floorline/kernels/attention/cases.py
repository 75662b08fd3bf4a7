"""Attention's benchmark inputs and output check."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from floorline.kernels import hard_inputs
from floorline.kernels.attention import peers, reference
from floorline.kernels.attention.op import attention, block_causal_attention
from floorline.kernels.attention.spec import ragged_lengths, segments
from floorline.kernels.case_types import Case, Inputs, Outputs, Peer, Shapes, normal


def _build(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    built = {name: normal(shape, generator) for name, shape in shapes.items() if name not in ("out", "image_ids")}
    if "sink" in shapes:  # gpt-oss stores its sinks in bf16, and FlashAttention takes no other type
        built["sink"] = built["sink"].bfloat16()
    if "image_ids" in shapes:
        runs = enumerate(segments(shapes["image_ids"][0]))
        ids = [torch.full((count,), i if kind == "image" else -1) for i, (kind, count) in runs]
        built["image_ids"] = torch.cat(ids).to(generator.device)
    return built


def _build_ragged(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    built = {name: normal(shapes[name], generator) for name in "qkv"}
    for name, lengths in zip(("qo_indptr", "kv_indptr"), ragged_lengths(shapes.axes), strict=True):
        built[name] = torch.tensor([0, *itertools.accumulate(lengths)][: shapes[name][0]], device=generator.device)
    return built


def _ours_ragged(inputs: Inputs) -> Callable[[], tuple[Tensor, Tensor]]:
    bounds = {"cu_seqlens": inputs["qo_indptr"], "cu_seqlens_k": inputs["kv_indptr"]}
    lse: dict[str, Any] = dict.fromkeys(("return_lse", "lse_base2", "lse_by_token"), True)
    q, k, v = (inputs[name] for name in "qkv")
    return functools.partial(attention, q, k, v, scale=inputs.get("sm_scale"), causal=True, **bounds, **lse)


def _check_outputs(inputs: Inputs, outputs: Outputs, expected: Outputs) -> Mapping[str, str | None]:
    """Apply the Trace format's default bound beside ours, which is looser only on rows of a few keys."""
    close = torch.isclose(outputs["out"].float(), expected["out"].float(), rtol=0.01, atol=0.01)
    return {} if close.all() else {"out": f"{int((~close).sum())} elements are off by over 0.01 + 0.01 |reference|"}


_HARD = hard_inputs.attention(("k_prefix", "k"), ("v_prefix", "v"), lambda _: (slice(None), slice(1)))
_RAGGED_HARD = hard_inputs.attention(("k",), ("v",), lambda n: n["kv_indptr"][n["kv_indptr"] < len(n["k"])].long()) | {
    "skewed lengths": hard_inputs.together(*map(hard_inputs.skewed_bounds, ("qo_indptr", "kv_indptr")))
}


def _case(op: Callable[..., Tensor], definition: Callable[..., Tensor], rivals: tuple[Peer, ...]) -> Case:
    def ours(inputs: Inputs) -> Callable[[], Tensor]:
        return functools.partial(op, **inputs)

    return Case(_build, definition, ours, rivals, check_outputs=_check_outputs, hard=_HARD)


_causal = functools.partial(attention, causal=True)
_RAGGED = Case(_build_ragged, reference.ragged, _ours_ragged, peers.RAGGED, hard=_RAGGED_HARD)
CASES = {
    "attention": _case(attention, reference.dense, peers.DENSE),
    "causal_attention": _case(_causal, reference.causal_self, peers.CAUSAL),
    "windowed_attention": _case(_causal, reference.windowed, peers.WINDOWED),
    "windowed_attention_with_sinks": _case(_causal, reference.windowed, peers.WITH_SINKS),
    "gqa_ragged_prefill": _RAGGED,
    "mla_ragged_prefill": replace(_RAGGED, peers=peers.NARROW_VALUES),
    "block_causal_attention": _case(block_causal_attention, reference.block_causal, peers.FIRST_STEP),
    "cached_block_causal_attention": _case(block_causal_attention, reference.block_causal, peers.CACHED),
}
