"""`attention` and `block_causal_attention`, which share one registered op, and their argument checks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from floorline.kernels.attention import plan, reference, spec
from floorline.kernels.attention.plan import MAX_STRIDE_BYTES, MAX_TOKENS
from floorline.kernels.runtime.contract import OutputSpec
from floorline.kernels.runtime.op import Op, split_out
from floorline.kernels.runtime.overrides import OVERRIDES, Overrides
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, HALF_DTYPES, INDEX_DTYPES, TensorMeta, require_number


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    key_valid: Tensor | None = None,
    return_lse: bool = False,
    lse_base2: bool = False,
    lse_by_token: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    out: Tensor | tuple[Tensor | None, ...] | None = None,
    workspace: Tensor | None = None,
) -> Any:
    """`softmax(scale * q k^T) v` for each head, with fp32 sums.

    Args:
        q: [batch, queries, heads, size], bf16 or fp16; `size` is at most 256. With `cu_seqlens`, [tokens, heads, size].
        k, v: [batch, keys, kv_heads, size], or packed likewise. Query head h reads KV head h // (heads / kv_heads).
            `v`, and with it the output, may have another head size.
        scale: None means size^-0.5.
        causal: the last query sees every key, and each earlier query one key fewer.
        window: with `causal`, a query sees only this many keys, its own included.
        sink: [heads], a finite score or -inf for each head, which joins the softmax and `lse` and has no value.
        softcap: scaled scores s become `softcap * tanh(s / softcap)`, before the masks and the sink.
        key_valid: bool [batch, keys], or packed [tokens], false at padding. Such keys and values may hold NaN.
        return_lse: also return the natural log-sum-exp of the scaled scores, fp32 [batch, heads, queries], or packed
            [heads, tokens].
        lse_base2: give that in base 2, as FlashInfer does.
        lse_by_token: give it shaped like q without its last dimension, as FlashInfer does.
        cu_seqlens: int32 or int64 [sequences + 1], never falling. Sequence s has the rows from `cu_seqlens[s]` up to
            `cu_seqlens[s + 1]`. Rows in no sequence are padding: they may hold NaN, and see no key.
        cu_seqlens_k: the same for `k` and `v`, where their lengths differ from the queries'.
        out: the output to write into, or (output, lse). They must not overlap an input.
        workspace: uint8 scratch memory, in place of allocating it.

    A query that sees no key gives zeros, and a log-sum-exp of -inf (or its sink). Only the last dimension must be
    contiguous. The fastest kernels need head sizes from 32 up in steps of 8, and addresses and strides divisible by 16
    bytes.
    """
    tensors = [q, k, v, None, None, None, key_valid, cu_seqlens, cu_seqlens_k, sink, *split_out(out, 2), workspace]
    *_, output, lse, _ = _OP(tensors, (scale, causal, return_lse, window, softcap, lse_base2, lse_by_token))
    return (output, lse) if return_lse else output


def block_causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    image_ids: Tensor,
    *,
    k_prefix: Tensor | None = None,
    v_prefix: Tensor | None = None,
    key_valid: Tensor | None = None,
    scale: float | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Attention in which a token sees all before it, and an image's token the whole of its image too.

    Args:
        q, k, v: the new tokens, [batch, new, heads, size], as `attention` takes them; `k` and `v` may have fewer heads.
        image_ids: int32 or int64 [prefix + new], -1 for text. An image is a run of one id of 0 or more.
        k_prefix, v_prefix: [batch, prefix, kv_heads, size], the earlier tokens' keys and values, read in place.
        key_valid: bool [batch, prefix + new], false at padding. Such keys and values may hold NaN.
        scale: None means size^-0.5.
        out: the output to write into. It must not overlap an input.
        workspace: uint8 scratch memory, in place of allocating it.

    A query that sees no key gives zeros.
    """
    if image_ids is None:
        raise TypeError("image_ids: must be a dense torch.Tensor, got NoneType")
    tensors = [q, k, v, k_prefix, v_prefix, image_ids, key_valid, None, None, None, out, None, workspace]
    *_, output, _, _ = _OP(tensors, (scale, False, False, None, None, False, False))
    return output


def _check_heads(args: plan.Args) -> None:
    leading = ["tokens"] if args.cu_seqlens else ["batch", "queries"]
    args.q.require([*leading, "heads", "size"], HALF_DTYPES)
    heads, size = args.q.shape[-2:]
    if not 1 <= size <= plan.MAX_HEAD_SIZE:
        raise ValueError(f"q: head size must be 1 to {plan.MAX_HEAD_SIZE}, got {size}")
    keys = args.q.shape[1] if args.image_ids else "keys"
    args.k.require([*args.q.shape[:-3], keys, "kv_heads", size], [args.q.dtype])
    args.v.require([*args.k.shape[:-1], "value size"], [args.q.dtype])
    if not 1 <= args.v.shape[-1] <= plan.MAX_HEAD_SIZE:
        raise ValueError(f"v: head size must be 1 to {plan.MAX_HEAD_SIZE}, got {args.v.shape[-1]}")
    if not args.k.shape[-2] or not heads or heads % args.k.shape[-2]:
        raise ValueError(f"k: its {args.k.shape[-2]} heads must divide q's {heads}, and neither may be 0")


def _check_images(args: plan.Args, image_ids: TensorMeta) -> None:
    if (args.k_prefix is None) != (args.v_prefix is None):
        raise ValueError(f"{'v_prefix' if args.k_prefix else 'k_prefix'}: k_prefix and v_prefix must be given together")
    if args.k_prefix and args.v_prefix:
        args.k_prefix.require([args.k.shape[0], "prefix", *args.k.shape[2:]], [args.q.dtype])
        args.v_prefix.require([*args.k_prefix.shape[:-1], args.v.shape[-1]], [args.q.dtype])
    image_ids.require([_key_count(args)], INDEX_DTYPES)


def _check_packing(args: plan.Args, cu_seqlens: TensorMeta) -> None:
    cu_seqlens.require(["sequences + 1"], INDEX_DTYPES)
    if not cu_seqlens.shape[0]:
        raise ValueError("cu_seqlens: must hold at least one offset")
    if args.cu_seqlens_k:
        args.cu_seqlens_k.require(cu_seqlens.shape, INDEX_DTYPES)
    elif args.k.shape[0] != args.q.shape[0]:
        raise ValueError(f"cu_seqlens_k: is needed, since k has {args.k.shape[0]} tokens and q {args.q.shape[0]}")


def _check_options(args: plan.Args) -> None:
    if args.key_valid:
        args.key_valid.require([*args.k.shape[:-3], _key_count(args)], [torch.bool])
    if args.sink:
        args.sink.require([args.q.shape[-2]], FLOAT_DTYPES)
    if args.scale is not None:
        require_number("scale", args.scale)
    if args.softcap is not None and not 1e-30 <= require_number("softcap", args.softcap) <= 1e30:
        raise ValueError(f"softcap: must be None or positive, from 1e-30 to 1e30, got {args.softcap}")
    if args.window is not None and (type(args.window) is not int or args.window < 1):
        raise ValueError(f"window: must be None or a whole number of at least 1, got {args.window!r}")
    if args.window is not None and not args.causal:
        raise ValueError("window: needs causal=True")


def _check(args: plan.Args) -> None:
    if args.cu_seqlens_k and not args.cu_seqlens:
        raise ValueError("cu_seqlens_k: needs cu_seqlens too")
    _check_heads(args)
    if args.image_ids:
        _check_images(args, args.image_ids)
    if args.cu_seqlens:
        _check_packing(args, args.cu_seqlens)
    _check_options(args)
    queries, sequences = args.q.shape[-3], args.cu_seqlens.shape[0] if args.cu_seqlens else args.q.shape[0]
    tiles = args.q.shape[-2] * (queries // 64 + sequences if args.cu_seqlens else (queries // 64 + 1) * sequences)
    limited = ("q", "tokens", queries), ("k", "tokens", _key_count(args)), ("q", "64-row tiles", tiles)
    for name, what, count in limited:
        if count > MAX_TOKENS:
            raise ValueError(f"{name}: a call takes at most {MAX_TOKENS} {what}, got {count}")


def _key_count(args: plan.Args) -> int:
    return args.k.shape[-3] + (args.k_prefix.shape[1] if args.k_prefix else 0)


def _output_specs(args: plan.Args) -> list[OutputSpec]:
    lse = args.q.shape[:-1] if args.lse_by_token else (*args.q.shape[:-3], args.q.shape[-2], args.q.shape[-3])
    return [((*args.q.shape[:-1], args.v.shape[-1]), args.q.dtype), (lse, torch.float32) if args.return_lse else None]


def suits_tma(meta: TensorMeta) -> bool:
    for size, stride in zip(meta.shape, meta.strides[:-1]):  # noqa: B905
        if size > 1 and (stride <= 0 or stride * meta.dtype.itemsize % 16):
            return 0 in meta.shape
    return not meta.misalignment or 0 in meta.shape


def _suits_hopper(meta: TensorMeta) -> bool:
    return suits_tma(meta) and (meta.shape[-3] < 2 or 2 * meta.strides[-3] < MAX_STRIDE_BYTES)


def _problem(args: plan.Args) -> plan.Problem:
    tensors = filter(None, (args.q, args.k, args.v, args.k_prefix, args.v_prefix, args.output))
    return plan.Problem(
        length=args.q.shape[-3],
        keys=_key_count(args),
        batch=args.cu_seqlens.shape[0] - 1 if args.cu_seqlens else args.q.shape[0],
        heads=args.q.shape[-2],
        head_size=args.q.shape[-1],
        mask="images" if args.image_ids else "causal" if args.causal else "none",
        packed=args.cu_seqlens is not None,
        regular=all(map(_suits_hopper, tensors)) and (args.scale is None or args.scale >= 1e-30),
        value_size=args.v.shape[-1],
        group=args.q.shape[-2] // args.k.shape[-2],
        window=min(args.window or 0, MAX_TOKENS),
        plain=not (args.sink or args.softcap or args.key_valid),
    )


def _matmul_flops(args: plan.Args) -> int:
    """Count as if packed sequences were of one length, and images were single tokens."""
    sequences = max(args.q.shape[0] if args.cu_seqlens is None else args.cu_seqlens.shape[0] - 1, 1)
    queries, keys = (math.prod(tensor.shape[:-2]) // sequences for tensor in (args.q, args.k))
    keys += 0 if args.k_prefix is None else args.k_prefix.shape[1]
    masked = args.causal or args.image_ids is not None
    pairs = spec.causal_pairs(queries, keys, args.window) if masked else queries * keys
    return spec.matmul_flops(sequences * pairs, args.q.shape[-2], args.q.shape[-1], args.v.shape[-1])


def _reference(args: plan.Args[Tensor]) -> None:
    q, k, v, scale = args.q, args.k, args.v, args.scale
    options = (args.key_valid, args.window, args.sink, args.softcap)
    if args.image_ids is not None:
        output = reference.block_causal(q, k, v, args.image_ids, args.k_prefix, args.v_prefix, args.key_valid, scale)
    elif args.cu_seqlens is None:
        output, lse = reference.batched(q, k, v, scale, args.causal, *options)
    else:
        cu_seqlens_k = args.cu_seqlens if args.cu_seqlens_k is None else args.cu_seqlens_k
        output, lse = reference.packed(q, k, v, args.cu_seqlens, cu_seqlens_k, scale, args.causal, *options)
    args.output.copy_(output)
    if args.lse is not None:  # never with image_ids
        lse = lse / math.log(2) if args.lse_base2 else lse
        args.lse.copy_(lse.transpose(-1, -2) if args.lse_by_token else lse)


def _selftest_form(args: plan.Args) -> tuple[Any, ...]:
    """Return what a kernel is compiled for, of what the self-test can vary. Heads of 64 stand in for all but 128."""
    size = 128 if args.q.shape[-1] == args.v.shape[-1] == 128 else 64
    if not args.image_ids:
        return size, args.q.dtype
    cached = bool(args.k_prefix and args.k_prefix.shape[1])
    pack = math.gcd(args.q.shape[-2] // args.k.shape[-2], plan.MAX_PACK)
    return size, args.q.dtype, args.image_ids.dtype, cached, bool(args.key_valid), pack


def _images_selftest(
    draw: Callable[..., Tensor], index: torch.dtype, cached: bool, holes: bool, pack: int
) -> Callable[[], Any]:
    """Build two ragged block-causal calls: of several tiles a CTA, and of so few that their keys are split."""

    def bind(tokens: int, heads: int, prefix: int) -> Callable[[], Tensor]:
        q, (k, v) = draw(1, tokens, heads), draw(2, 1, tokens, 1)
        position = torch.arange(prefix + tokens, device=q.device)
        ids = torch.where(position % 350 < 50, -1, position // 350).to(index)
        given = dict(zip(("k_prefix", "v_prefix"), draw(2, 1, prefix, 1), strict=True)) if prefix else {}
        valid = position[None] % 97 < 90 if holes else None
        return lambda: block_causal_attention(q, k, v, ids, key_valid=valid, **given)

    calls = bind(700, 96, 77 * cached), bind(130, 16, 2000) if cached else bind(1000, pack, 0)
    return lambda: tuple(call() for call in calls)


def _selftest(
    device: torch.device, size: int = 64, dtype: torch.dtype = torch.bfloat16, *images: Any
) -> Callable[[], Any]:
    """Build a ragged call, of several tiles a CTA. The plan under test sets the number of keys."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn((*shape, size), generator=generator, device=device).to(dtype)

    if images:
        return _images_selftest(draw, *images)

    @functools.cache
    def inputs() -> list[Tensor]:
        tested = (OVERRIDES.get() or Overrides()).plan
        keys = tested.keys - 4 if tested.kernel == "resident" else 700
        return [draw(1, 2100, 32), draw(1, keys, 2), draw(1, keys, 2)]  # a group that every `pack` divides

    return lambda: attention(*inputs())


_OP = Op(
    name="attention",
    arguments=plan.Args,
    outputs=("output", "lse"),
    check=_check,
    output_specs=_output_specs,
    problem=_problem,
    planner=plan,
    reference=_reference,
    selftest=_selftest,
    selftest_form=_selftest_form,
    matmul_flops=_matmul_flops,
)
