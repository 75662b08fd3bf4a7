"""Attention's peers: cuDNN, FlashAttention-2, 3 and 4, FlashInfer and flex_attention.

A backend turns a `Call` into the settings that are worth trying. Each gives the output and, for packed sequences, the
log-sum-exp as [heads, tokens] in base e. The signatures' peers are built from those.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from floorline.kernels.attention import reference
from floorline.kernels.case_types import Inputs, Peer, Prepared, on_new_inputs
from floorline.kernels.peers import FA3, FA4, FLASHINFER, fastest
from floorline.kernels.spec_types import Axes

FLASHINFER_BACKENDS = ("fa3", "fa2")  # only the first uses wgmma, and only the second splits keys and packs heads
FLASHINFER_WORKSPACE_BYTES = 2**28
SPLIT_BELOW_QUERIES = 1024  # longer calls fill the GPU without splitting their keys


@dataclass(frozen=True)
class Call:
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    causal: bool = False
    window: int | None = None
    sink: Tensor | None = None  # bf16
    bounds: tuple[Tensor, Tensor] | None = None  # int32 offsets of packed queries and keys

    @property
    def longest(self) -> list[int]:
        return [int(each.diff().max()) for each in self.bounds or ()]

    @property
    def packings(self) -> tuple[bool, ...]:
        """The values of `pack_gqa` that differ."""
        return (False, True) if self.q.shape[-2] > self.k.shape[-2] else (False,)

    @property
    def forms(self) -> list["Call"]:
        """This call and, if it is of one packed sequence, the same as a batch, which needs no scheduling kernel."""
        if not self.bounds or len(self.bounds[0]) != 2:
            return [self]
        return [self, replace(self, q=self.q[None], k=self.k[None], v=self.v[None], bounds=None)]


Setting = Callable[[], Prepared]
Backend = Callable[[Call], Sequence[Setting]]


def _setting(function: Callable[..., Any], *arguments: Any, **options: Any) -> Setting:
    return lambda: Prepared(functools.partial(function, *arguments, **options), finish=lambda results: results[:2])


def _sdpa(backend: SDPBackend, call: Call) -> Sequence[Setting]:
    """PyTorch's `is_causal` aligns the first query with the first key, so unequal lengths need a mask."""
    q, k, v = (t.transpose(1, 2) for t in (call.q, call.k, call.v))
    options: dict[str, Any] = {"scale": call.scale, "enable_gqa": q.shape[1] != k.shape[1], "is_causal": call.causal}
    if call.causal and (earlier := k.shape[2] - q.shape[2]):
        options |= {"is_causal": False, "attn_mask": q.new_full((q.shape[2], k.shape[2]), -math.inf).triu(earlier + 1)}

    def attend() -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    return [lambda: Prepared(attend, finish=lambda out: (out,))]


def _cudnn(call: Call) -> Sequence[Setting]:
    if not call.bounds:
        return _sdpa(SDPBackend.CUDNN_ATTENTION, call)
    q, k, v = (t[None].transpose(1, 2) for t in (call.q, call.k, call.v))  # the one sequence that there is
    forward = torch.ops.aten._scaled_dot_product_cudnn_attention
    prepared = Prepared(
        lambda: forward(q, k, v, None, True, is_causal=call.causal, scale=call.scale)[:2],
        finish=lambda results: (results[0].transpose(1, 2), results[1]),
    )
    return [lambda: prepared]


def _fa2(call: Call) -> Sequence[Setting]:
    if not (call.bounds or call.window):
        return _sdpa(SDPBackend.FLASH_ATTENTION, call)
    lengths = (*call.bounds, *call.longest) if call.bounds else (None, None, call.q.shape[1], call.k.shape[1])
    window = {"window_size_left": call.window - 1, "window_size_right": 0} if call.window else {}
    forward, tensors = torch.ops.aten._flash_attention_forward, (call.q, call.k, call.v)
    return [_setting(forward, *tensors, *lengths, 0.0, call.causal, False, scale=call.scale, **window)]


def _fa3(call: Call) -> Sequence[Setting]:
    from sgl_kernel.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

    window = (call.window - 1, 0) if call.window else (-1, -1)
    options = {"softmax_scale": call.scale, "causal": call.causal, "window_size": window, "sinks": call.sink}
    splits = (1, 0, 4, 32) if call.q.shape[-3] < SPLIT_BELOW_QUERIES < call.k.shape[-3] else (1,)
    return [
        _setting(
            flash_attn_varlen_func if form.bounds else flash_attn_with_kvcache,
            *(form.q, form.k, form.v, *(form.bounds or ()), *form.longest),
            **options,
            pack_gqa=pack,
            num_splits=count,
            return_softmax_lse=True,
        )
        for form, pack, count in itertools.product(call.forms, call.packings, splits)
    ]


def _fa4(call: Call) -> Sequence[Setting]:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    window = (call.window - 1, 0) if call.window else (None, None)
    options = {"softmax_scale": call.scale, "causal": call.causal, "window_size": window, "learnable_sink": call.sink}
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return [
        _setting(
            flash_attn_varlen_func if form.bounds else flash_attn_func,
            *(form.q, form.k, form.v),
            **dict(zip(names, (*form.bounds, *form.longest), strict=True)) if form.bounds else {},
            **options,
            pack_gqa=pack,
            return_lse=call.bounds is not None,
        )
        for form, pack in itertools.product(call.forms, call.packings)
    ]


def _flashinfer_planned(call: Call, backend: str) -> Prepared:
    """Prepare its ragged wrapper, whose plan is not timed. Sinks are a variant that it compiles on request."""
    from flashinfer import BatchAttentionWithAttentionSinkWrapper, BatchPrefillWithRaggedKVCacheWrapper

    q, k, v = (t.flatten(0, -3) for t in (call.q, call.k, call.v))
    bounds = call.bounds or [
        torch.arange(len(t) + 1, dtype=torch.int32, device=q.device) * t.shape[1] for t in (call.q, call.k)
    ]
    scale, left = q.shape[2] ** -0.5 if call.scale is None else call.scale, (call.window or 0) - 1
    variant, extras, reset = {}, [], None
    if call.sink is not None:
        _, variant["jit_args"], variant["jit_kwargs"] = BatchAttentionWithAttentionSinkWrapper._sink_jit_args(
            q.device, backend, q.dtype, q.dtype, q.shape[2], v.shape[2], left
        )
        floats = call.sink.float()
        extras, reset = [floats, scale], functools.partial(floats.copy_, call.sink)
    workspace = torch.empty(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)
    wrapper = BatchPrefillWithRaggedKVCacheWrapper(workspace, backend=backend, **variant)
    sizes = (q.shape[1], *k.shape[1:], v.shape[2])
    wrapper.plan(*bounds, *sizes, causal=call.causal, sm_scale=scale, window_left=left, q_data_type=q.dtype)
    attend = functools.partial(wrapper.run, q, k, v, *extras, return_lse=call.bounds is not None)
    if call.bounds:
        return Prepared(attend, finish=lambda results: (results[0], results[1].T * math.log(2)))
    return Prepared(attend, reset, lambda out: (out.view(*call.q.shape[:-1], -1),))


def _flashinfer(call: Call) -> Sequence[Setting]:
    return [functools.partial(_flashinfer_planned, call, backend) for backend in FLASHINFER_BACKENDS]


def _best(backend: Backend, call: Call) -> tuple[Prepared, Callable[[Any], Any]]:
    settings = backend(call)
    best = fastest(settings) if len(settings) > 1 else settings[0]()
    assert best.finish
    return best, best.finish


def _batched(causal: bool, backend: Backend, inputs: Inputs) -> Prepared:
    sink = inputs["sink"].bfloat16() if "sink" in inputs else None
    call = Call(inputs["q"], inputs["k"], inputs["v"], inputs.get("scale"), causal, inputs.get("window"), sink)
    best, finish = _best(backend, call)

    def convert() -> None:
        if sink is not None:
            sink.copy_(inputs["sink"])
        if best.reset:
            best.reset()

    reset = None if sink is None else on_new_inputs(inputs, convert, converted=True)
    return Prepared(best.call, reset, lambda results: finish(results)[0])


def _ragged(backend: Backend, inputs: Inputs) -> Prepared:
    """Finding the longest sequence, and converting the lse, are not timed."""
    q, bounds = inputs["q"], (inputs["qo_indptr"].int(), inputs["kv_indptr"].int())
    best, finish = _best(backend, Call(q, inputs["k"], inputs["v"], inputs.get("sm_scale"), True, bounds=bounds))

    def convert(results: Any) -> tuple[Tensor, Tensor]:
        output, lse = finish(results)
        return output.reshape(*q.shape[:2], -1), (lse.reshape(q.shape[1], -1).T / math.log(2)).contiguous()

    return Prepared(best.call, finish=convert)


def _joined(timed: bool, backend: Backend, inputs: Inputs) -> Prepared:
    """Attend unmasked to the joined K and V: correct where the queries are one image, as in the cached steps."""
    parts = [(inputs[f"{name}_prefix"], inputs[name]) for name in "kv"]
    k, v = (torch.cat(each, 1) for each in parts)
    best, finish = _best(backend, Call(inputs["q"], k, v, inputs.get("scale")))

    def join() -> None:
        for each, whole in zip(parts, (k, v), strict=True):
            torch.cat(each, 1, out=whole)

    def call() -> Any:
        if timed:
            join()
        return best.call()

    reset = None if timed else on_new_inputs(inputs, join, converted=True)
    return Prepared(call, reset, lambda results: finish(results)[0])


def _by_segment(backend: Backend, inputs: Inputs) -> Prepared:
    """Make one call for each image or run of text. Joining their results is not timed."""
    q, k, v, parts = inputs["q"], inputs["k"], inputs["v"], []
    ids, counts = (each.tolist() for each in inputs["image_ids"].unique_consecutive(return_counts=True))
    for image, (start, end) in zip(ids, itertools.pairwise([0, *itertools.accumulate(counts)]), strict=True):
        parts.append(_best(backend, Call(q[:, start:end], k[:, :end], v[:, :end], inputs.get("scale"), image < 0)))
    return Prepared(
        lambda: [best.call() for best, _ in parts],
        finish=lambda results: torch.cat(
            [finish(each)[0] for (_, finish), each in zip(parts, results, strict=True)], 1
        ),
    )


def _flex(inputs: Inputs) -> Prepared:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    limits = reference.kv_limits(inputs["image_ids"]).int()
    mask = create_block_mask(lambda b, h, i, j: j < limits[i], None, None, len(limits), len(limits), limits.device)
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    views = [inputs[name].transpose(1, 2) for name in "qkv"]
    return Prepared(lambda: compiled(*views, block_mask=mask, scale=inputs.get("scale")).transpose(1, 2))


def _flashinfer_has(n: Axes) -> bool:
    return (n["head_dim"], n.get("vo_dim", n["head_dim"])) in ((64, 64), (128, 128), (256, 256), (192, 128))


def _libraries(prepare: Callable[[Backend, Inputs], Prepared], suffix: str = "") -> tuple[Peer, ...]:
    """Make the peers that are no part of PyTorch."""
    return (
        FA3.peer(f"FlashAttention-3{suffix}", functools.partial(prepare, _fa3)),
        FA4.peer(f"FlashAttention-4{suffix}", functools.partial(prepare, _fa4)),
        FLASHINFER.peer(f"FlashInfer{suffix}", functools.partial(prepare, _flashinfer), suits=_flashinfer_has),
    )


def _one_prompt(n: Axes) -> bool:
    return n["len_indptr"] == 2 and n["total_q"] == n["total_kv"] > 1


_dense, _causal = functools.partial(_batched, False), functools.partial(_batched, True)
DENSE = (
    Peer("cuDNN", functools.partial(_dense, _cudnn)),
    # It can split the keys of a few queries. At head size 128 it has half cuDNN's speed.
    Peer("FlashAttention-2", functools.partial(_dense, _fa2), suits=lambda n: n["head_dim"] < 128 or n["q_len"] < 1024),
    *_libraries(_dense),
)
WITH_SINKS = _libraries(_causal)
WINDOWED = (Peer("FlashAttention-2", functools.partial(_causal, _fa2)), *WITH_SINKS)
CAUSAL = (Peer("cuDNN", functools.partial(_causal, _cudnn)), *WINDOWED)
NARROW_VALUES = (Peer("cuDNN", functools.partial(_ragged, _cudnn), suits=_one_prompt), *_libraries(_ragged))
RAGGED = (Peer("FlashAttention-2", functools.partial(_ragged, _fa2)), *NARROW_VALUES)
FIRST_STEP = (
    Peer("cuDNN by segment", functools.partial(_by_segment, _cudnn)),
    Peer("flex_attention", _flex, compiles=True),
    *_libraries(_by_segment, " by segment"),
)
CACHED = (
    Peer("cuDNN, joined", functools.partial(_joined, False, _cudnn)),
    Peer("cat and cuDNN", functools.partial(_joined, True, _cudnn)),
    *_libraries(functools.partial(_joined, False), ", joined"),
)
