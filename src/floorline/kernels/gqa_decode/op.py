"""`gqa_decode`: its contract, argument checks and self-test."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floorline.kernels.gqa_decode import checks, plan, reference, spec
from floorline.kernels.runtime.op import Op, split_out
from floorline.kernels.runtime.tensor_meta import HALF_DTYPES


def gqa_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor | None = None,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    kv_indices: Tensor | None = None,
    sink: Tensor | None = None,
    dropped: Tensor | None = None,
    sm_scale: float | None = None,
    window: int | None = None,
    return_lse: bool = False,
    lse_base2: bool = False,
    out: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    workspace: Tensor | None = None,
    first_key: Tensor | None = None,
    softcap: float | None = None,
    even_lengths: bool = False,
) -> Any:
    """Attention of each sequence's newest tokens over its cache. Returns `output`, or `(output, lse)`.

    Args:
        q: [B, Hq, D], or [B, T, Hq, D] for the last T <= 8 positions, each of which sees the keys up to its own.
            bf16 or fp16; D is at most 256. `output` has its shape and dtype.
        k_cache, v_cache: [pages, P, Hkv, D], of q's dtype, int8 or float8_e4m3fn, already holding the new tokens. Hq
            is a multiple of Hkv. Without page numbers, page b is sequence b, so the shape is [B, capacity, Hkv, D].
        seq_lens: [B], each sequence's keys, the new ones included. None means all that its pages hold, and a length
            outside that range is clamped to it. Later slots are never read.
        k_scale, v_scale: for an int8 cache, what each channel's codes are multiplied by: [Hkv, D], or
            [pages, blocks, Hkv, D] for blocks of P / blocks tokens, a multiple of 64. The products are formed in bf16.
            For an FP8 cache, what the tensor's or each head's values are multiplied by: [], [1] or [Hkv].
        page_table: [B, most pages], each sequence's page numbers.
        kv_indptr, kv_indices: the same packed: sequence b has the pages `kv_indices[kv_indptr[b]:kv_indptr[b + 1]]`.
            In either form, a page number outside the cache, such as -1, hides that page's keys.
        sink: [Hq], a finite score or -inf for each head, which joins the softmax and `lse` and has no value.
        dropped: [B], for an int8 cache, the tokens that each sequence has lost. One that has lost any gets NaN.
        sm_scale: multiplies the scores. None means D^-0.5.
        window: a query sees only this many keys, its own included.
        return_lse: also return the scores' log-sum-exp, fp32, shaped like q without D.
        lse_base2: give that in base 2, as FlashInfer does.
        out: `output`, or `(output, lse)`, to write into. Only their first dimension may be strided.
        workspace: uint8 scratch memory, in place of allocating it. Calls that split their keys use some, and it
            may hold anything.
        first_key: [B]. A sequence's keys before this one are hidden and never read, as left padding needs.
        softcap: the scaled scores s become `softcap * tanh(s / softcap)`. The sink is not capped.
        even_lengths: a hint that the sequences are about equally long, so that a small batch does not look for long
            ones to cut. If they are not, the call is slower, and still right.

    A query that sees no key gets zeros, and an `lse` of -inf (or its sink). Index tensors are int32 or int64. Inputs
    may have any strides but the last, so a cache stored as [B, Hkv, capacity, D] goes in as `cache.transpose(1, 2)`.
    The lengths are read on the device alone, where the keys are shared among the SMs: one CUDA graph serves any mix.
    """
    output, lse = (None, None) if out is None else split_out(out, 2)
    inputs = (q, k_cache, v_cache, seq_lens, k_scale, v_scale, page_table, kv_indptr, kv_indices, sink, dropped)
    options = (sm_scale, window, softcap, bool(return_lse), bool(lse_base2), bool(even_lengths))
    output, lse, _ = _OP([*inputs, first_key, output, lse, workspace], options)[-3:]
    return (output, lse) if return_lse else output


def _check(args: plan.Args) -> None:
    args.q.require(["B", "T", "Hq", "D"] if len(args.q.shape) == 4 else ["B", "Hq", "D"], HALF_DTYPES)
    if len(args.q.shape) == 4 and not 0 < args.q.shape[1] <= plan.MAX_TOKENS:
        raise ValueError(f"q: a sequence may have 1 to {plan.MAX_TOKENS} query tokens, got {args.q.shape[1]}")
    checks.check_call(args, args.q.shape[0])


def _problem(args: plan.DecodeArgs) -> plan.Problem:
    checks.check_outputs(args)
    batch, (_, _, kv_heads, size), dtype = args.q.shape[0], args.k_cache.shape, args.k_cache.dtype
    sizes = (batch, checks.expected_context(args, batch), kv_heads, math.prod(args.q.shape[1:-1]) // kv_heads, size)
    paged = bool(checks.page_numbers(args))
    lengths = "mean" if args.kv_indptr else "limit" if args.seq_lens or args.first_key else "full"
    if args.even_lengths and lengths != "full":
        lengths = "even"
    return plan.Problem(*sizes, paged, dtype == torch.int8, checks.is_aligned(args), dtype == checks.FP8, lengths)


def _selftest_caches(args: plan.Args) -> tuple[str, ...]:
    """Name the self-test's calls that between them have this call's kind of cache, pages, window and soft cap."""
    dtype, paged = args.k_cache.dtype, bool(checks.page_numbers(args))
    needed = {
        "contiguous": not paged and dtype != torch.int8,
        "int8": dtype == torch.int8,
        "paged": (paged and dtype != checks.FP8) or args.window is not None or bool(args.first_key),
        "fp8": dtype == checks.FP8 or args.softcap is not None,
    }
    return tuple(filter(needed.get, needed))


def _selftest(device: torch.device, *caches: str) -> Callable[[], tuple[Tensor, ...]]:
    """Build a call on each of these kinds of cache, ragged, with more steps than stages."""
    generator = torch.Generator(device).manual_seed(0)
    q, cache, scale = (
        torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
        for shape in ((2, 3, 4, 64), (2, 8192, 2, 64), (2, 128, 2, 64))
    )
    codes, scale = (30 * cache).clamp(-128, 127).to(torch.int8), scale.sigmoid() / 20
    lengths, pages = torch.tensor([77, 8000], device=device), cache.view(-1, 16, 2, 64)
    table = torch.randperm(len(pages), generator=generator, device=device).view(2, -1)
    floats, one = pages.to(checks.FP8), torch.ones(1, device=device)
    decode = functools.partial(gqa_decode, q, seq_lens=lengths)
    calls = {
        "contiguous": lambda: decode(cache, cache.flip(1)),
        "int8": lambda: decode(codes, codes.flip(1), k_scale=scale, v_scale=scale),
        "paged": lambda: decode(pages, pages.flip(1), page_table=table, window=999),
        "fp8": lambda: decode(floats, floats, page_table=table, k_scale=one, v_scale=one, softcap=9.0),
    }
    return lambda: tuple(calls[name]() for name in caches)


def _reference(args: plan.Args[Tensor]) -> None:
    options = {name: getattr(args, name) for name in reference.OPTIONS}
    reference.store(args, *reference.attend(args.q, args.k_cache, args.v_cache, **options))


def _keys_read(args: plan.Args) -> int:
    keys = checks.keys_held(args, args.q.shape[0])
    return keys if args.window is None else min(keys, args.q.shape[0] * args.window)


_OP = Op(
    name="gqa_decode",
    arguments=plan.DecodeArgs,
    outputs=("output", "lse"),
    check=_check,
    output_specs=checks.output_specs,
    problem=_problem,
    planner=plan,
    reference=_reference,
    selftest=_selftest,
    selftest_form=_selftest_caches,
    matmul_flops=lambda args: spec.flops(_keys_read(args), math.prod(args.q.shape[1:-1]), args.q.shape[-1]),
    touched=lambda args: checks.touched_keys(args, _keys_read(args)),
)
