"""`gqa_prefill`: its contract and argument checks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from floorline.kernels.attention.op import suits_tma
from floorline.kernels.attention.plan import MAX_STRIDE_BYTES
from floorline.kernels.attention.spec import causal_pairs
from floorline.kernels.gqa_decode import checks
from floorline.kernels.gqa_decode.reference import OPTIONS, store
from floorline.kernels.gqa_prefill import plan, reference
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.op import Op, split_out
from floorline.kernels.runtime.tensor_meta import HALF_DTYPES, INDEX_DTYPES

MAX_QUERIES = 2**30  # tokens times heads; rows and programs are counted in 32 bits
SELFTEST_KEYS = 1024  # that the pages of each of its sequences hold


def gqa_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens: Tensor,
    seq_lens: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    kv_indices: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    window: int | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    sm_scale: float | None = None,
    return_lse: bool = False,
    lse_base2: bool = False,
    first_key: Tensor | None = None,
    dropped: Tensor | None = None,
    out: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    workspace: Tensor | None = None,
) -> Any:
    """Causal attention of packed new tokens over a cache that already holds them. Returns `output`, or `(output, lse)`.

    It serves chunked prefill and a cached prefix, and reads the cache in place.

    Args:
        q: [tokens, Hq, D], in bf16 or fp16; D is at most 256. `output` has its shape and dtype.
        k_cache, v_cache: any cache that `gqa_decode` reads: contiguous or paged, of q's dtype, int8 or float8_e4m3fn.
        cu_seqlens: [B + 1], never falling. Sequence b's newest tokens are `q[cu_seqlens[b]:cu_seqlens[b + 1]]`, and
            each sees the keys up to its own. An offset outside `q` is clamped to it.
        seq_lens: [B], each sequence's keys, the new ones included. None means all that its pages hold.

    Every other argument is as in `gqa_decode`. A query that sees no key gets zeros, and an `lse` of -inf (or its sink):
    so do the first ones of a sequence with more queries than keys, and tokens that no sequence owns.
    """
    output, lse = (None, None) if out is None else split_out(out, 2)
    inputs = (q, k_cache, v_cache, seq_lens, k_scale, v_scale, page_table, kv_indptr, kv_indices, sink, dropped)
    options = (sm_scale, window, softcap, bool(return_lse), bool(lse_base2))
    output, lse, _ = _OP([*inputs, first_key, cu_seqlens, output, lse, workspace], options)[-3:]
    return (output, lse) if return_lse else output


def _batch(args: plan.Args) -> int:
    return args.cu_seqlens.shape[0] - 1


def _check(args: plan.Args) -> None:
    args.q.require(["tokens", "Hq", "D"], HALF_DTYPES)
    args.cu_seqlens.require(["B + 1"], INDEX_DTYPES)
    if _batch(args) < 0:
        raise ValueError("cu_seqlens: must have an entry more than there are sequences, but is empty")
    if (args.q.shape[0] + _batch(args)) * args.q.shape[1] > MAX_QUERIES:
        raise ValueError(f"q: tokens and sequences together, times heads, may be at most {MAX_QUERIES}")
    checks.check_call(args, _batch(args))


def _is_regular(args: plan.Args) -> bool:
    """Return whether the tensors' layouts and types and the scale suit the hopper kernel."""
    if not all(map(suits_tma, (args.q, args.k_cache, args.v_cache, args.output))) or 0 in args.k_cache.shape:
        return False
    if args.k_cache.dtype == torch.int8 and args.q.dtype == torch.float16:  # fp16 lacks the range of codes times scales
        return False
    first_axis = 0 if checks.page_numbers(args) or args.k_scale else 1  # else a batch row is addressed in 64 bits
    for meta in filter(None, (args.k_cache, args.v_cache, args.k_scale, args.v_scale)):
        if any(stride * meta.dtype.itemsize >= MAX_STRIDE_BYTES for stride in meta.strides[first_axis:]):
            return False
    return args.sm_scale is None or args.sm_scale >= 1e-30


def _problem(args: plan.Args) -> plan.Problem:
    checks.check_outputs(args)
    (tokens, heads, size), (_, page_size, kv_heads, _) = args.q.shape, args.k_cache.shape
    sizes = (tokens, _batch(args), checks.expected_context(args, _batch(args)), kv_heads, heads // kv_heads, size)
    cache = {torch.int8: "int8", checks.FP8: "fp8"}.get(args.k_cache.dtype, "half")
    return plan.Problem(
        *sizes, page_size if checks.page_numbers(args) else 0, cache, checks.is_aligned(args), _is_regular(args)
    )


class _Form(NamedTuple):
    """What the hopper kernel is compiled for, in a call on pages of q's dtype."""

    page_size: int
    head_size: int = 64
    dtype: torch.dtype = torch.bfloat16
    index_dtype: torch.dtype = torch.int64
    packed_pages: bool = False
    return_lse: bool = False


def _selftest_forms(args: plan.Args) -> tuple[_Form, ...]:
    """Test the call's own kernel. For other caches, test pages that TMA loads and pages that are gathered."""
    _, page_size, _, size = args.k_cache.shape
    if args.k_cache.dtype != args.q.dtype or not checks.page_numbers(args) or page_size > SELFTEST_KEYS:
        return _Form(16), _Form(4)
    return (_Form(page_size, size, args.q.dtype, args.cu_seqlens.dtype, bool(args.kv_indices), bool(args.lse)),)


def _ragged_call(device: torch.device, form: _Form) -> Callable[[], tuple[Tensor, ...]]:
    generator, count = torch.Generator(device).manual_seed(0), ceil_div(SELFTEST_KEYS, form.page_size)
    q, pages = (
        torch.randn((*shape, form.head_size), generator=generator, device=device, dtype=form.dtype)
        for shape in ((400, 16), (2 * count, form.page_size, 1))
    )
    cu_seqlens, lengths, indptr, table = (
        torch.tensor(values, device=device, dtype=form.index_dtype)
        for values in ([0, 77, 400], [99, 1000], [0, count, 2 * count], range(2 * count)[::-1])
    )
    numbers: dict[str, Any] = (
        {"kv_indptr": indptr, "kv_indices": table} if form.packed_pages else {"page_table": table.view(2, -1)}
    )
    call = functools.partial(gqa_prefill, q, pages, pages.flip(0), cu_seqlens, lengths, **numbers)
    return lambda: call(return_lse=True) if form.return_lse else (call(),)


def _selftest(device: torch.device, *forms: _Form) -> Callable[[], tuple[Tensor, ...]]:
    calls = [_ragged_call(device, form) for form in forms]
    return lambda: tuple(result for call in calls for result in call())


def _reference(args: plan.Args[Tensor]) -> None:
    options = {name: getattr(args, name) for name in OPTIONS}
    store(args, *reference.prefill(args.q, args.k_cache, args.v_cache, args.cu_seqlens, **options))


def _keys_read(args: plan.Args) -> int:
    keys = checks.keys_held(args, _batch(args))
    return keys if args.window is None else min(keys, args.q.shape[0] + _batch(args) * (args.window - 1))


def _matmul_flops(args: plan.Args) -> int:
    """Count the work of even sequences that fill their pages."""
    (tokens, heads, size), batch = args.q.shape, max(_batch(args), 1)
    pairs = batch * causal_pairs(tokens // batch, checks.keys_held(args, _batch(args)) // batch)
    return 4 * min(pairs, tokens * (args.window or pairs)) * heads * size


_OP = Op(
    name="gqa_prefill",
    arguments=plan.Args,
    outputs=("output", "lse"),
    check=_check,
    output_specs=checks.output_specs,
    problem=_problem,
    planner=plan,
    reference=_reference,
    max_length=lambda problem: MAX_QUERIES // (problem.kv_heads * problem.group) - problem.batch,
    selftest=_selftest,
    selftest_form=_selftest_forms,
    matmul_flops=_matmul_flops,
    touched=lambda args: checks.touched_keys(args, _keys_read(args)),
)
