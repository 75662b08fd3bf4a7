# mypy: allow-untyped-defs
"""Which queries and keys a work item of the portable or the split kernel covers, and the table that all kernels read.

A tile is BLOCK_M queries of one head, and a work item is a tile, or one split of a tile's keys. Keys are numbered
within their sequence, the cached prefix first. Every mask is a `kv_limit` that never falls from one query to the next.
The workspace starts with a table of int32, where one is needed:

    1             the next item that no CTA has taken
    q_len         each query's kv_limit (block-causal only)
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from floorline.kernels.parts.addressing import clamp_tile_start

NO_MASK, CAUSAL, BLOCK_CAUSAL = map(tl.constexpr, range(3))
MASKS = {"none": NO_MASK.value, "causal": CAUSAL.value, "images": BLOCK_CAUSAL.value}


class Schedule(NamedTuple):
    tiles_per_head: Any
    whole_tiles: Any  # this many tiles are one item each, and every later one is `num_splits` items
    num_splits: Any
    num_items: Any
    heads: Any
    q_len: Any  # of one sequence, or of all if they are packed
    kv_len: Any  # likewise, the prefix included
    prefix_len: Any
    num_seqs: Any
    table: Any
    cu_seqlens: Any  # None unless the sequences are packed
    cu_seqlens_k: Any


@triton.jit
def decode_item(item, sched):
    """Return the item's tile, its split, and how many splits that tile has."""
    extra = tl.maximum(item - sched.whole_tiles, 0)
    tile = tl.minimum(item, sched.whole_tiles) + extra // sched.num_splits
    return tile, extra % sched.num_splits, tl.where(item < sched.whole_tiles, 1, sched.num_splits)


@triton.jit
def decode_tile(tile, tiles_per_head, heads):
    """Return the tile's index in its head, its batch and its head. Under a mask late rows take longest, so go first."""
    return tiles_per_head - 1 - tile % tiles_per_head, tile // tiles_per_head // heads, tile // tiles_per_head % heads


@triton.jit
def _seq_start(cu_seqlens, seq, num_seqs, tokens):
    """Load an offset, clamped. Sequences -1 and `num_seqs` stand for the padding at the two ends."""
    offset = tl.load(cu_seqlens + tl.minimum(tl.maximum(seq, 0), num_seqs))
    offset = tl.minimum(tl.maximum(offset, 0), tokens).to(tl.int32)
    return tl.where(seq < 0, 0, tl.where(seq > num_seqs, tokens, offset))


@triton.jit
def locate_tile(m_block, sched, BLOCK_M: tl.constexpr):
    """Return the tile's first row, the end of its sequence's rows, and the start and number of that sequence's keys."""
    if sched.cu_seqlens is None:
        return m_block * BLOCK_M, sched.q_len, 0, sched.kv_len
    else:
        # Bisect for the sequence. Sequence s has the tiles from its offset // BLOCK_M + s + 1 on, which are enough.
        cu_q, cu_k, num_seqs = sched.cu_seqlens, sched.cu_seqlens_k, sched.num_seqs
        low, high = -1, num_seqs + 1
        while high - low > 1:
            middle = low + (high - low) // 2
            started = _seq_start(cu_q, middle, num_seqs, sched.q_len) // BLOCK_M + middle + 1 <= m_block
            low, high = tl.where(started, middle, low), tl.where(started, high, middle)
        q_start, q_end = _seq_start(cu_q, low, num_seqs, sched.q_len), _seq_start(cu_q, high, num_seqs, sched.q_len)
        k_start, k_end = _seq_start(cu_k, low, num_seqs, sched.kv_len), _seq_start(cu_k, high, num_seqs, sched.kv_len)
        kv_len = tl.where((low < 0) | (high > num_seqs), 0, tl.maximum(k_end - k_start, 0))
        return q_start + (m_block - q_start // BLOCK_M - high) * BLOCK_M, q_end, k_start, kv_len


@triton.jit
def kv_limit(row, q_end, kv_len, sched, MASK: tl.constexpr):
    """Return how many leading keys the query `row` may see."""
    if MASK == BLOCK_CAUSAL:
        return tl.load(sched.table + 1 + tl.minimum(row, q_end - 1))
    elif MASK == CAUSAL:
        return kv_len - tl.minimum(tl.maximum(q_end - 1 - row, 0), kv_len)
    else:
        return kv_len


@triton.jit
def block_range(first_key, limit, prefix_len, split, num_splits, BLOCK_N: tl.constexpr):
    """Return a split's range of the KV blocks from `first_key` up to `limit`. `first_key` is 0 if there is a prefix.

    An empty split gets one block, which is all masked.
    """
    end = (prefix_len + BLOCK_N - 1) // BLOCK_N + (limit - prefix_len + BLOCK_N - 1) // BLOCK_N
    per_split = (end - first_key // BLOCK_N + num_splits - 1) // num_splits
    first = first_key // BLOCK_N + split * per_split
    return first, tl.maximum(tl.minimum(first + per_split, end), first + 1)


@triton.jit
def locate_block(n_block, prefix_len, kv_len, BLOCK_N: tl.constexpr):
    """Return the key at which a KV block's load starts, and the range [low, high) outside which its keys are masked.

    A block lies wholly in the prefix or wholly in the new keys. A ragged one is moved back, so `start` < `low`.
    """
    prefix_blocks = (prefix_len + BLOCK_N - 1) // BLOCK_N
    in_prefix = n_block < prefix_blocks
    base, high = tl.where(in_prefix, 0, prefix_len), tl.where(in_prefix, prefix_len, kv_len)
    offset = tl.where(in_prefix, n_block, n_block - prefix_blocks) * BLOCK_N
    return base + clamp_tile_start(offset, high - base, BLOCK_N), base + offset, high


@triton.jit
def _run_ends(image_ids, token, kv_len):
    """Return `token + 1` for a text token or an image's last token, and `kv_len` for any other."""
    image = tl.load(image_ids + token, token < kv_len, -1)
    next_image = tl.load(image_ids + token + 1, token + 1 < kv_len, -1)
    return tl.where((image < 0) | (image != next_image), tl.minimum(token + 1, kv_len), kv_len)


@triton.jit
def _min(a, b):
    return tl.minimum(a, b)


@triton.jit
def _store_kv_limits(limits, image_ids, first_row, q_len, kv_len, BLOCK: tl.constexpr):
    """Store the nearest run end at or after each of BLOCK queries. The last run may end far beyond them."""
    row = first_row + tl.arange(0, BLOCK)
    ends = _run_ends(image_ids, kv_len - q_len + row, kv_len)
    start, later_end = kv_len - q_len + first_row + BLOCK, kv_len
    while start < later_end:
        later_end = tl.min(_run_ends(image_ids, start + tl.arange(0, 8 * BLOCK), kv_len))
        start += 8 * BLOCK
    tl.store(limits + row, tl.minimum(tl.associative_scan(ends, 0, _min, reverse=True), later_end), row < q_len)


@triton.jit(do_not_specialize=["q_len", "kv_len", "num_ctas"])
def attention_table_kernel(workspace, image_ids, q_len, kv_len, num_ctas, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """Fill the table. Under a block-causal mask, each program finds BLOCK queries' limits."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    table = workspace.to(tl.pointer_type(tl.int32))
    if tl.program_id(0) == 0:
        tl.store(table, num_ctas)  # each CTA's first item is its own index
    if image_ids is not None:
        _store_kv_limits(table + 1, image_ids, tl.program_id(0) * BLOCK, q_len, kv_len, BLOCK)
