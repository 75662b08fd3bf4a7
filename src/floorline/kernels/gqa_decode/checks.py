"""The checks of a KV cache and its options, and the facts about it, that `gqa_decode` and `gqa_prefill` share."""

import math

import torch

from floorline.kernels.gqa_decode.plan import MAX_HEAD_SIZE, SCALE_BLOCK, Args
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.contract import OutputSpec, Touched, touched_entries
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, INDEX_DTYPES, TensorMeta, require_number

MAX_KEYS = 2**31 - 2**17  # of a sequence; positions are 32-bit, and run some steps of every split past the end
FP8 = torch.float8_e4m3fn


def page_numbers(args: Args) -> TensorMeta | None:
    return args.kv_indices if args.page_table is None else args.page_table


def _check_int8_scales(args: Args, k_scale: TensorMeta, v_scale: TensorMeta) -> None:
    pages, page_size, kv_heads, size = args.k_cache.shape
    if size % 2:
        raise ValueError(f"k_cache: an int8 cache needs an even head size, got {size}")
    whole_cache = len(k_scale.shape) == 2
    k_scale.require([kv_heads, size] if whole_cache else [pages, "blocks", kv_heads, size], FLOAT_DTYPES)
    v_scale.require(k_scale.shape, [k_scale.dtype])
    if whole_cache or ((blocks := k_scale.shape[1]) == 1 and not page_numbers(args)):
        return
    if page_size and (blocks == 0 or page_size % (blocks * SCALE_BLOCK)):
        raise ValueError(
            f"k_scale: each of a page's {blocks} block(s) must cover a multiple of {SCALE_BLOCK} tokens, but a "
            f"page has {page_size}"
        )


def _check_scales(args: Args) -> None:
    dtype, kv_heads = args.k_cache.dtype, args.k_cache.shape[2]
    if args.dropped and dtype != torch.int8:
        raise ValueError("dropped: only an int8 cache takes it")
    if dtype == args.q.dtype:
        for given in filter(None, (args.k_scale, args.v_scale)):
            raise ValueError(f"{given.name}: only an int8 cache or an FP8 one has scales")
    elif not (args.k_scale and args.v_scale):
        raise TypeError(f"k_cache: dtype {'float8_e4m3fn' if dtype == FP8 else 'int8'} needs k_scale and v_scale")
    elif dtype == torch.int8:
        _check_int8_scales(args, args.k_scale, args.v_scale)
    else:
        for scale in (args.k_scale, args.v_scale):
            scale.require(scale.shape if scale.shape in ((), (1,)) else [kv_heads], FLOAT_DTYPES, packed=0)


def _check_indices(args: Args, batch: int) -> None:
    if args.page_table and (args.kv_indptr or args.kv_indices):
        raise ValueError("page_table: give either it, or kv_indptr and kv_indices")
    if bool(args.kv_indptr) != bool(args.kv_indices):
        raise ValueError(f"{'kv_indptr' if args.kv_indptr else 'kv_indices'}: kv_indptr and kv_indices go together")
    for counts in filter(None, (args.seq_lens, args.first_key, args.dropped)):
        counts.require([batch], INDEX_DTYPES)
    if args.page_table:
        args.page_table.require([batch, "most pages"], INDEX_DTYPES)
    if args.kv_indptr and args.kv_indices:
        args.kv_indptr.require([batch + 1], INDEX_DTYPES)
        args.kv_indices.require(["pages in all"], INDEX_DTYPES)


def check_call(args: Args, batch: int) -> None:
    """Check everything but `q`'s leading dimensions and dtype, for a call on `batch` sequences."""
    heads, size = args.q.shape[-2:]
    if not 0 < size <= MAX_HEAD_SIZE:
        raise ValueError(f"q: the head size must be 1 to {MAX_HEAD_SIZE}, got {size}")
    _check_indices(args, batch)
    table = page_numbers(args)
    args.k_cache.require(["pages" if table else batch, "P", "Hkv", size], [args.q.dtype, torch.int8, FP8])
    _, page_size, kv_heads, _ = args.k_cache.shape
    if not (heads and kv_heads) or heads % kv_heads:
        raise ValueError(f"k_cache: q's {heads} heads must be a multiple of its {kv_heads}, and neither may be 0")
    if table and page_size == 0:
        raise ValueError("k_cache: a page must hold at least one token")
    if (pages := table.shape[-1] if table else 1) * page_size > MAX_KEYS:
        raise ValueError(f"k_cache: a sequence may span {MAX_KEYS} keys, not {pages} pages of {page_size}")
    _check_scales(args)
    args.v_cache.require(args.k_cache.shape, [args.k_cache.dtype])
    if args.sink:
        args.sink.require([heads], FLOAT_DTYPES)
    if args.sm_scale is not None:
        require_number("sm_scale", args.sm_scale)
    if args.softcap is not None and not 1e-30 <= require_number("softcap", args.softcap) <= 1e30:
        raise ValueError(f"softcap: must be None or positive, from 1e-30 to 1e30, got {args.softcap!r}")
    if args.window is not None and (type(args.window) is not int or not 0 < args.window <= MAX_KEYS):
        raise ValueError(f"window: must be None or a whole number from 1 to {MAX_KEYS}, got {args.window!r}")


def output_specs(args: Args) -> list[OutputSpec]:
    return [(args.q.shape, args.q.dtype), (args.q.shape[:-1], torch.float32) if args.return_lse else None]


def check_outputs(args: Args) -> None:
    for result in filter(None, (args.output, args.lse)):
        result.require(result.shape, FLOAT_DTYPES, packed=len(result.shape) - 1)


def expected_context(args: Args, batch: int) -> int:
    """Return the keys that a query is expected to see if the sequences fill their pages, as a power of two."""
    table = page_numbers(args)
    keys = ceil_div(table.shape[-1] if table else 1, max(batch, 1) if args.kv_indices else 1) * args.k_cache.shape[1]
    return next_power_of_2(min(keys, args.window or keys))


def is_aligned(args: Args) -> bool:
    """Return whether the addresses and strides of the caches, and of an INT8 cache's scales, are divisible by 16."""
    scales = (args.k_scale, args.v_scale) if args.k_cache.dtype == torch.int8 else ()
    return not any(
        meta.misalignment or any(stride % 16 for stride in meta.strides[:-1])
        for meta in filter(None, (args.k_cache, args.v_cache, *scales))
    )


def keys_held(args: Args, batch: int) -> int:
    """Count the keys of all the sequences together, if they fill their pages."""
    pages = page_numbers(args)
    return (batch if pages is None else math.prod(pages.shape)) * args.k_cache.shape[1]


def touched_keys(args: Args, keys: int) -> dict[str, Touched]:
    scales = ("k_scale", "v_scale") if args.k_scale is not None and len(args.k_scale.shape) == 4 else ()
    return touched_entries(args, ("k_cache", "v_cache", *scales), keys, 2, page_numbers(args))
