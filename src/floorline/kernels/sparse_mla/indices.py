# mypy: allow-untyped-defs
"""From a row's index lists to the addresses of its keys, for Triton and Gluon kernels alike.

`lists` holds one `IndexList` in prefill, and those of `cache8` and `cache4` in decode; `lengths` has an item for each.
Steps of KEYS entries run through the first list and then through the second, so that a step has one format.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from floorline.kernels.formats import mla
from floorline.kernels.runtime.tensor_meta import TensorMeta
from floorline.kernels.sparse_mla.plan import DecodeArgs

# Formats go by the bytes of a token.
FP8, FP4, V4 = tl.constexpr(mla.FP8_BYTES), tl.constexpr(mla.FP4_BYTES), tl.constexpr(mla.V4_BYTES)
V4_SCALED = tl.constexpr(mla.V4_SCALED)


class Queries(NamedTuple):
    base: Any
    row_stride: Any
    head_stride: Any


class IndexList(NamedTuple):
    indices: Any  # [rows, topk]
    stride: Any
    topk: Any
    tokens: Any  # in the cache that it indexes
    length: Any
    length_rows: Any  # 0 if the call has no `length`


class PagedCache(NamedTuple):
    base: Any
    page_size: Any
    page_stride: Any  # this and the rest are in units of ALIGN bytes
    code_stride: Any
    scale_start: Any
    scale_stride: Any


# Kernel parameters that are not specialised on.
PREFILL_VARYING = IndexList._fields
DECODE_VARYING = [f"{name}{bits}" for name in IndexList._fields + PagedCache._fields if name != "base" for bits in "84"]
DIVISOR_VARYING = ["multiplier8", "shift8", "multiplier4", "shift4"]


@triton.jit
def _load_length(entries, row):
    length = tl.load(entries.length + row, row < entries.length_rows, entries.topk)
    return tl.minimum(tl.maximum(length, 0), entries.topk)


@triton.jit
def load_lengths(lists, row):
    """Return how many entries of each list the row uses. In prefill the second count is 0."""
    first = _load_length(lists[0], row)
    return first, _load_length(lists[1], row) if len(lists) > 1 else first * 0


@triton.jit
def step_range(lists, lengths, split, splits, KEYS: tl.constexpr):
    """Return this split's first step and the one after its last. It has at least one, which may hold no entry."""
    first, end = lengths[0] * 0, (lengths[0] + KEYS - 1) // KEYS + (lengths[1] + KEYS - 1) // KEYS
    if len(lists) > 1:
        each = tl.maximum(end // splits, 1)
        shorter = splits - tl.maximum(end - each * splits, 0)  # the first splits, whose format takes longer
        first = split * each + tl.maximum(split - shorter, 0)
        end = first + each + (split >= shorter)
    return first, tl.maximum(end, first + 1)


@triton.jit
def in_first_list(lengths, step, KEYS: tl.constexpr):
    return step * KEYS < lengths[0]


@triton.jit
def index_addresses(lists, row, lengths, step, key, KEYS: tl.constexpr):
    """Return where a step's indices are, and which of them lie within the length. `key` counts from 0 to KEYS."""
    start, length = lists[0].indices + row.to(tl.int64) * lists[0].stride, lengths[0]
    if len(lists) > 1:
        first = in_first_list(lengths, step, KEYS)
        start = tl.where(first, start, lists[1].indices + row.to(tl.int64) * lists[1].stride)
        step, length = tl.where(first, step, step - (length + KEYS - 1) // KEYS), tl.where(first, length, lengths[1])
    position = step * KEYS + key
    return start + position, position < length


@triton.jit
def load_indices(lists, row, lengths, step, key, KEYS: tl.constexpr):
    """Return a step's indices, with -1 for those past the length."""
    addresses, listed = index_addresses(lists, row, lengths, step, key, KEYS)
    return tl.load(addresses, listed, -1)


@triton.jit
def is_valid(index, tokens):
    return index.to(tl.uint32) < tokens.to(tl.uint32)


@triton.jit
def slot_addresses(cache, index, page, ALIGN: tl.constexpr):
    """Return the addresses of tokens' codes and of their scales. `page` is `index` over the page size, unsigned."""
    slot = index.to(tl.uint32) - page * cache.page_size.to(tl.uint32)
    start, slot = page.to(tl.int64) * cache.page_stride, slot.to(tl.int64)
    codes = cache.base + (start + slot * cache.code_stride) * ALIGN
    return codes, cache.base + (start + cache.scale_start + slot * cache.scale_stride) * ALIGN


def index_list(indices: TensorMeta, length: TensorMeta | None, tokens: int) -> IndexList:
    length_rows = length.shape[0] if length else 0
    return IndexList(indices, indices.strides[0], indices.shape[1], tokens, length or indices, length_rows)


def _paged_cache(cache: TensorMeta, layout: str, align: int) -> PagedCache:
    _, page_size, token_bytes = cache.shape
    sizes = (cache.strides[0], *mla.page_geometry(page_size, token_bytes, layout))
    return PagedCache(cache, max(page_size, 1), *(size // align for size in sizes))


def decode_arguments(args: DecodeArgs, align: int) -> tuple[Any, ...]:
    return (
        *index_list(args.indices8, args.length8, args.cache8.shape[0] * args.cache8.shape[1]),
        *index_list(args.indices4, args.length4, args.cache4.shape[0] * args.cache4.shape[1]),
        *_paged_cache(args.cache8, args.layout, align),
        *_paged_cache(args.cache4, args.layout, align),
    )
