"""`sparse_mla_prefill` and `mixed_mla_decode`: their contracts, checks and registration."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floorline.kernels.formats.mla import FP4_BYTES, FP8_BYTES, V4_BYTES, pack_mla_kv, require_layout
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.contract import OutputSpec, Touched, touched_entries
from floorline.kernels.runtime.op import Op, split_out
from floorline.kernels.runtime.tensor_meta import TensorMeta, require_number
from floorline.kernels.sparse_mla import plan, reference, spec
from floorline.kernels.sparse_mla.plan import HEAD_DIM, MAX_HEADS, MAX_KEYS, MAX_ROWS, Args, DecodeArgs, PrefillArgs

MAX_TOKENS = 2**31 - 1  # indices are 32-bit


def sparse_mla_prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    sink: Tensor | None = None,
    length: Tensor | None = None,
    sm_scale: float | None = None,
    return_lse: bool = False,
    return_max_logits: bool = False,
    out: Tensor | tuple[Tensor | None, ...] | None = None,
    workspace: Tensor | None = None,
) -> Any:
    """Attend each row over the tokens that it lists. Returns `out`, or a part of `(out, lse, max_logits)`.

    Args:
        q: [M, H, 512] bf16. `out` has its shape and dtype.
        kv: [N, 512] bf16. A token's vector is its key and its value, for every head. Unlisted ones are never read.
        indices: [M, K] int32, in any order. A repeat counts twice, and an index outside 0 to N - 1 is skipped.
        sink: [H] fp32, a score for each head that joins the softmax and has no value. +inf gives zeros.
        length: [M] int32. A row's entries from this position on are skipped, and take no time.
        sm_scale: multiplies the scores. None means 512^-0.5.
        return_lse: also return the scores' natural log-sum-exp, without the sink: [M, H] fp32.
        return_max_logits: also return the largest scores: [M, H] fp32.
        out: a tensor, or a tuple like the result, to write into. Only their first dimension may be strided.
        workspace: accepted like every op's; this one needs none.

    A row with no valid entry gets zeros, an `lse` of +inf and `max_logits` of -inf. Inputs may have any strides but the
    last.
    """
    wanted = (True, bool(return_lse), bool(return_max_logits))
    given = list(split_out(out, sum(wanted)))
    tensors = [q, kv, indices, sink, length, *[given.pop(0) if each else None for each in wanted], workspace]
    *_, output, lse, max_logits, _ = _PREFILL(tensors, (sm_scale, *wanted[1:]))
    if not (return_lse or return_max_logits):
        return output
    return tuple(result for result in (output, lse, max_logits) if result is not None)


def mixed_mla_decode(
    q: Tensor,
    cache8: Tensor,
    cache4: Tensor,
    indices8: Tensor,
    indices4: Tensor,
    *,
    sink: Tensor | None = None,
    length8: Tensor | None = None,
    length4: Tensor | None = None,
    sm_scale: float | None = None,
    layout: str = "interleaved",
    return_lse: bool = False,
    out: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    workspace: Tensor | None = None,
) -> Any:
    """Attend each row over tokens of two quantised caches, in one softmax. Returns `out`, or `(out, lse)`.

    Args:
        q: [B, H, 512] bf16. `out` has its shape and dtype.
        cache8, cache4: uint8, as `pack_mla_kv` and `store_mla_kv` write them: V4.1's [pages, P, 528] in FP8 and
            [pages, P, 288] in FP4, or both V4's [pages, P, 584]. Each has its own P. A page is contiguous, and pages
            may have any stride. Unlisted slots are never read.
        indices8, indices4: [B, K8] and [B, K4] int32, each `page * P + slot`, in any order. A repeat counts twice, and
            an index outside its cache is skipped.
        sink: [H] fp32, a score for each head that joins the softmax and has no value. +inf gives zeros.
        length8, length4: [B] int32. A row's entries from this position on are skipped, and take no time.
        sm_scale: multiplies the scores. None means 512^-0.5.
        layout: of both caches' pages, "interleaved" or "split". V4's format needs "split".
        return_lse: also return the scores' natural log-sum-exp, without the sink: [B, H] fp32.
        out: `out`, or `(out, lse)`, to write into. Only their first dimension may be strided.
        workspace: uint8 scratch memory, in place of allocating it. The portable kernel's small batches use some.

    A row with no valid entry gets zeros and an `lse` of +inf.
    """
    output, lse = (None, None) if out is None else split_out(out, 2)
    tensors = [q, cache8, cache4, indices8, indices4, sink, length8, length4, output, lse, workspace]
    *_, output, lse, _ = _DECODE(tensors, (sm_scale, layout, bool(return_lse)))
    return (output, lse) if return_lse else output


def _check_queries(args: Args) -> None:
    args.q.require(["rows", "H", HEAD_DIM], [torch.bfloat16])
    rows, heads, _ = args.q.shape
    if not 0 < heads <= MAX_HEADS or rows > MAX_ROWS:
        raise ValueError(f"q: must have 1 to {MAX_HEADS} heads and at most {MAX_ROWS} rows, got {args.q.shape}")
    if args.sink:
        args.sink.require([heads], [torch.float32])
    if args.sm_scale is not None:
        require_number("sm_scale", args.sm_scale)


def _check_list(rows: int, cache: TensorMeta, tokens: int, indices: TensorMeta, length: TensorMeta | None) -> None:
    if tokens > MAX_TOKENS:
        raise ValueError(f"{cache.name}: int32 indices reach {MAX_TOKENS} tokens, got {tokens}")
    indices.require([rows, "K"], [torch.int32])
    if indices.shape[1] > MAX_KEYS:
        raise ValueError(f"{indices.name}: a row may list {MAX_KEYS} entries, got {indices.shape[1]}")
    if length:
        length.require([rows], [torch.int32])


def _check_prefill(args: PrefillArgs) -> None:
    _check_queries(args)
    args.kv.require(["N", HEAD_DIM], [torch.bfloat16])
    _check_list(args.q.shape[0], args.kv, args.kv.shape[0], args.indices, args.length)


def _check_decode(args: DecodeArgs) -> None:
    _check_queries(args)
    sizes = (V4_BYTES, V4_BYTES) if args.cache8.shape[-1:] == (V4_BYTES,) else (FP8_BYTES, FP4_BYTES)
    require_layout(args.layout, sizes[0])
    for cache, token_bytes, indices, length in (
        (args.cache8, sizes[0], args.indices8, args.length8),
        (args.cache4, sizes[1], args.indices4, args.length4),
    ):
        cache.require(["pages", "P", token_bytes], [torch.uint8], packed=2)
        _check_list(args.q.shape[0], cache, cache.shape[0] * cache.shape[1], indices, length)


def _output_specs(args: Args, *per_head: bool) -> list[OutputSpec]:
    return [(args.q.shape, args.q.dtype), *((args.q.shape[:2], torch.float32) if on else None for on in per_head)]


def _problem(args: Args, caches: list[TensorMeta], lists: list[TensorMeta], *stats: TensorMeta | None) -> plan.Problem:
    for meta in filter(None, (args.output, *stats)):
        meta.require(meta.shape, [meta.dtype], packed=len(meta.shape) - 1)
    strided = [(meta, meta.strides[:2]) for meta in (args.q, args.output)] + [(c, c.strides[:1]) for c in caches]
    misaligned = any(meta.misalignment or any(s * meta.dtype.itemsize % 16 for s in each) for meta, each in strided)
    aligned = all(args.q.strides) and not misaligned  # TMA takes no stride of 0
    rows, heads, _ = args.q.shape
    keys = sum(ceil_div(indices.shape[1], plan.TILE) * plan.TILE for indices in lists)
    return plan.Problem(rows, heads, keys, len(lists) > 1, aligned)


def _flops(q: TensorMeta, *lists: TensorMeta) -> int:
    return spec.flops(q.shape[1], sum(math.prod(indices.shape) for indices in lists))


def _gathered(args: Args, cache: str, indices: TensorMeta, axes: int) -> dict[str, Touched]:
    return touched_entries(args, [cache], math.prod(indices.shape), axes, indices)


def _selftest(packed: bool, device: torch.device) -> Callable[[], Tensor]:
    """Build a call with more rows than SMs, ragged heads, lengths from 0 up, and indices out of range both ways."""
    generator = torch.Generator(device).manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    # 660 rows are whole waves of an H100's decode, so that no second kernel is compiled for a rest.
    q, kv = normal(60, 40, HEAD_DIM).repeat(11, 1, 1), normal(4, 64, HEAD_DIM)
    indices = torch.randint(-9, 265, (len(q), 300), generator=generator, device=device, dtype=torch.int32)
    length = torch.arange(len(q), device=device, dtype=torch.int32) // 2
    if not packed:
        return lambda: sparse_mla_prefill(q, kv.flatten(0, 1), indices, length=length)
    caches = pack_mla_kv(kv, "fp8"), pack_mla_kv(kv, "fp4")
    return lambda: mixed_mla_decode(q, *caches, indices[:, -70:], indices, length4=length)


def _copy_results(results: tuple[Tensor, ...], outputs: tuple[Tensor | None, ...]) -> None:
    for result, output in zip(results, outputs, strict=True):
        if output is not None:
            output.copy_(result)


_PREFILL: Op[PrefillArgs] = Op(
    name="sparse_mla_prefill",
    arguments=PrefillArgs,
    outputs=("output", "lse", "max_logits"),
    check=_check_prefill,
    output_specs=lambda args: _output_specs(args, args.return_lse, args.return_max_logits),
    problem=lambda args: _problem(args, [args.kv], [args.indices], args.lse, args.max_logits),
    planner=plan,
    reference=lambda args: _copy_results(
        reference.prefill(args.q, args.kv, args.indices, args.sink, args.length, args.sm_scale),
        (args.output, args.lse, args.max_logits),
    ),
    selftest=functools.partial(_selftest, False),
    matmul_flops=lambda args: _flops(args.q, args.indices),
    touched=lambda args: _gathered(args, "kv", args.indices, 1),
)
_DECODE: Op[DecodeArgs] = Op(
    name="mixed_mla_decode",
    arguments=DecodeArgs,
    outputs=("output", "lse"),
    check=_check_decode,
    output_specs=lambda args: _output_specs(args, args.return_lse),
    problem=lambda args: _problem(args, [args.cache8, args.cache4], [args.indices8, args.indices4], args.lse),
    planner=plan,
    reference=lambda args: _copy_results(
        reference.decode(**{name: getattr(args, name) for name in (*_DECODE.inputs, "sm_scale", "layout")}),
        (args.output, args.lse),
    ),
    selftest=functools.partial(_selftest, True),
    matmul_flops=lambda args: _flops(args.q, args.indices8, args.indices4),
    touched=lambda args: _gathered(args, "cache8", args.indices8, 2) | _gathered(args, "cache4", args.indices4, 2),
)
