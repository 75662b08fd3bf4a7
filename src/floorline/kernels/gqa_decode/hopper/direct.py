# mypy: allow-untyped-defs
"""Decode attention over a few hundred keys, which go from memory straight into the MMAs' registers.

Such a call is bound by a few trips to memory and the instructions between them, so this kernel has few: no pipeline in
shared memory, no barrier before the warps merge, and no register that holds padding.

`mma.sync` has 8 columns, and a KV head often only 4 queries. Each query therefore gets two columns, and the two let a
thread use its 16 loaded bytes where they are:
- Keys. A thread's four words are two rows' worth of an operand. So the even and the odd words of a key count as two
  rows, a query's two columns hold its even and its odd words, and the score is the sum of the two products that match.
- Values. A word holds two channels of one key where the MMA wants one channel of two keys. So they count as two keys,
  and each has its prob in one of the query's columns and 0 in the other. A value that is not finite thus spoils the
  channel beside its own too.
"""

import math

from floorline.kernels.gqa_decode import addressing
from floorline.kernels.gqa_decode.addressing import KVRange, Lengths, is_valid, page_of, page_offset, tile_coords
from floorline.kernels.gqa_decode.hopper import common
from floorline.kernels.gqa_decode.hopper.common import KVPair, cache_view, pointers_at
from floorline.kernels.parts.layouts import arange_3d
from floorline.kernels.parts.softmax import update_max
from floorline.kernels.runtime import compat
from floorline.kernels.runtime.gluon import gl, jit, mma_v2

_SINKS_LOADS = gl.constexpr(compat.sinks_loads_to_their_loop())  # so Q's would start after the keys'


@jit
def _key_indices(WARPS: gl.constexpr, KEYS: gl.constexpr, LAYOUT: gl.constexpr):
    warp, key = gl.arange(0, WARPS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT))
    return warp[:, None] * KEYS + key[None, :]


@jit
def _load_words(view, page, position, num_pages, PAGE: gl.constexpr):
    return gl.load(pointers_at(view, page, page_offset(position, PAGE), PAGE), is_valid(page, num_pages), 0)


@jit
def _load_kv(views, start, key, page, num_pages, PAGE: gl.constexpr):
    """Load a step's K and V as 32-bit words, since a loop that carries 16-bit values takes every word apart."""
    return (
        _load_words(views.k, page.k[:, :, None], start + key.k[:, :, None], num_pages, PAGE),
        _load_words(views.v, page.v[:, None, :, None], start + key.v[:, None, :, None], num_pages, PAGE),
    )


@jit
def _load_pages(kv, start, key, PAGE: gl.constexpr, no_page=-1):
    return KVPair(page_of(kv, start + key.k, PAGE, no_page), page_of(kv, start + key.v, PAGE))


@jit
def _unpack(words, TYPE: gl.constexpr):
    """Return the two 16-bit values of each word, along a new last axis."""
    halves = gl.inline_asm_elementwise("mov.b32 $0, $1; // $2", "=r,r,r", [gl.join(words, words)], gl.int16, True, 2)
    return halves.to(TYPE, bitcast=True)


@jit
def _load_q(starts, valid, SIZE: gl.constexpr):
    """Load Q as [warps, SIZE / 2, columns], with the channels in the order that `_mma_qk` gives the keys'."""
    LAYOUT: gl.constexpr = starts.type.layout
    depth, odd = arange_3d(SIZE // 2, 1, LAYOUT), arange_3d(starts.shape[2], 2, LAYOUT) % 2
    word = depth // 16 * 16 + depth // 2 % 4 * 4 + depth // 8 % 2 * 2 + odd
    channel = gl.max_contiguous(gl.multiple_of(2 * word + depth % 2, [1, 2, 1]), [1, 2, 1])
    return gl.load(starts + channel, valid, 0)


@jit
def _mma_qk(words, q_tile, LAYOUT: gl.constexpr):
    """Return the scores [warps, keys, rows], from K's `words` [warps, keys, SIZE / 2]."""
    WARPS: gl.constexpr = words.shape[0]
    KEYS: gl.constexpr = words.shape[1]
    ROWS: gl.constexpr = q_tile.shape[2] // 2
    MMA: gl.constexpr = q_tile.type.layout.parent
    # A key is (eight, lane), and a channel (load, lane, pair, word, half).
    k = _unpack(words, q_tile.dtype).reshape(WARPS, KEYS // 8, 8, words.shape[2] // 16, 4, 2, 2, 2)
    k = k.permute(0, 1, 6, 2, 3, 5, 4, 7).reshape(WARPS, 2 * KEYS, words.shape[2])
    k = gl.convert_layout(k, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
    products = mma_v2(k, q_tile, gl.zeros([WARPS, 2 * KEYS, 2 * ROWS], gl.float32, MMA))
    products = products.reshape(WARPS, KEYS // 8, 2, 8, ROWS, 2).permute(0, 1, 3, 4, 2, 5)
    even, odd = products.reshape(WARPS, KEYS, ROWS, 2, 2).split()
    return gl.convert_layout(even.split()[0] + odd.split()[1], LAYOUT, assert_trivial=True)


@jit
def _in_both_columns(tile, LAYOUT: gl.constexpr):
    return gl.convert_layout(gl.join(tile, tile).reshape(tile.shape[0], tile.shape[1], 2 * tile.shape[2]), LAYOUT)


@jit
def _mma_pv(acc, alpha, probs, words):
    """Return `acc` [warps, words, columns] after a step, from V's `words` [warps, loads, keys, words of a load]."""
    WARPS: gl.constexpr = probs.shape[0]
    KEYS: gl.constexpr = probs.shape[1]
    COLUMNS: gl.constexpr = acc.shape[2]
    MMA: gl.constexpr = acc.type.layout
    MMA_B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    # A key is (eight, lane, pair), and the MMA's depth (eight, pair, lane, half).
    both, odd = _in_both_columns(probs, MMA_B), arange_3d(COLUMNS, 2, MMA_B) % 2 == 1
    p = gl.join(gl.where(odd, 0, both), gl.where(odd, both, 0)).reshape(WARPS, KEYS // 8, 4, 2, COLUMNS, 2)
    p = p.permute(0, 1, 3, 2, 5, 4).reshape(WARPS, 2 * KEYS, COLUMNS)
    v = _unpack(words, probs.dtype).reshape(WARPS, words.shape[1] // 8, 8, KEYS // 8, 4, 2, words.shape[3], 2)
    v = v.permute(0, 1, 6, 2, 3, 5, 4, 7).reshape(WARPS, acc.shape[1], 2 * KEYS)
    v = gl.convert_layout(v, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
    return mma_v2(v, gl.convert_layout(p, MMA_B, assert_trivial=True), acc * _in_both_columns(alpha[:, None, :], MMA))


@jit
def _merge_warps(acc, row_max, row_sum):
    """Merge, and return each column's channel too. Four of a thread's 8 lie apart, so that no stores share a bank."""
    CHANNELS: gl.constexpr = 2 * acc.shape[1]
    acc = acc.reshape(acc.shape[0], CHANNELS // 32, 2, 8, row_max.shape[1], 2).permute(0, 4, 1, 3, 2, 5)
    acc, row_max, row_sum = common.merge_warps(acc.reshape(acc.shape[0], acc.shape[1], CHANNELS), row_max, row_sum)
    channel = gl.arange(0, CHANNELS, gl.SliceLayout(0, acc.type.layout))
    if CHANNELS > 32:
        channel = channel // 64 * 64 + channel // 4 % 8 * 8 + channel // 32 % 2 * 4 + channel % 4
    return acc, row_max, row_sum, gl.max_contiguous(gl.multiple_of(channel, 4), 4)


@jit
def _scheduling_fence(count):
    """Emit a branch that is never taken, or ptxas would move earlier work among the loads of keys, or after them."""
    TEXT: gl.constexpr = "{ .reg .pred never; setp.lt.s32 never, $1, 0; @never nanosleep.u32 0; } // $0"
    gl.inline_asm_elementwise(TEXT, "=r,r", [count], gl.int32, is_pure=False, pack=1)


@jit(do_not_specialize=addressing.VARYING)
def gqa_direct_kernel(
    k_cache, v_cache, k_scale, v_scale, seq_lens, page_table, kv_indptr, first_key, dropped, sink,
    k_p, k_t, k_h, v_p, v_t, v_h, ks_p, ks_t, ks_h, vs_p, vs_t, vs_h,
    table_stride, capacity, num_pages, window, scale_block, scale, softcap,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, SIZE: gl.constexpr, PAGE: gl.constexpr,
    q, output, lse, workspace, q_b, q_t, q_h, o_b, lse_stride,
    TOKENS: gl.constexpr, LSE_UNIT: gl.constexpr, ROWS: gl.constexpr, KEYS: gl.constexpr, CHANNELS: gl.constexpr,
):  # fmt: skip
    """Attend in steps that give each warp KEYS keys. A CTA takes CHANNELS channels of the values."""
    WARPS: gl.constexpr = gl.num_warps()
    STEP: gl.constexpr = WARPS * KEYS
    QUERIES: gl.constexpr = 4 if GROUP * TOKENS <= 4 else ROWS
    VECTOR: gl.constexpr = min(4, CHANNELS // 16)  # words in one load of V
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    MMA_B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    SCORES: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    K: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    V: gl.constexpr = gl.BlockedLayout([1, 1, 2, VECTOR], [1, 8, 4, 1], [WARPS, 1, 1, 1], [3, 2, 1, 0])

    common.follow_earlier_kernels()
    sequence, kv_head, token, head = tile_coords(arange_3d(2 * QUERIES, 2, MMA_B) // 2, ROWS, KV_HEADS, GROUP, TOKENS)
    key = KVPair(  # the same indices, in the layout of each load
        _key_indices(WARPS, KEYS, gl.SliceLayout(2, K)),
        _key_indices(WARPS, KEYS, gl.SliceLayout(1, gl.SliceLayout(3, V))),
    )
    lengths = Lengths(seq_lens, kv_indptr, first_key, table_stride, capacity, window)
    table_offset, first, length = addressing.key_range(lengths, sequence, TOKENS, PAGE)
    low, high = addressing.even_split(first, length, None, KEYS)
    split_offset, stride, no_page = 0, STEP, -1
    if workspace is not None:  # splits interleave their steps, so their first keys do not wait for the length
        split_offset, stride = gl.program_id(1) * STEP, gl.num_programs(1) * STEP
    if kv_indptr is not None:
        if workspace is None:
            guess = common.guess_entries(sequence, table_stride, key.k)
        else:
            guess = sequence.to(gl.int32) * table_stride + (split_offset + key.k) // PAGE
        no_page = common.prefetch_page_table(page_table, guess, capacity)
    q += sequence * q_b + token.to(gl.int64) * q_t + head.to(gl.int64) * q_h + 0 * arange_3d(WARPS, 0, MMA_B)
    q_tile = _load_q(q, token < TOKENS, SIZE)
    first_channel = gl.program_id(2) * CHANNELS if CHANNELS < SIZE else 0
    within = gl.arange(0, VECTOR, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, V))))[None, None, None, :]
    v_word = arange_3d(CHANNELS // 2 // VECTOR, 1, gl.SliceLayout(3, V))[:, :, :, None] * VECTOR + within
    views = KVPair(
        cache_view(k_cache + kv_head * k_h, k_p, k_t, sequence, arange_3d(SIZE // 2, 2, K), gl.int32, PAGE),
        cache_view(v_cache + kv_head * v_h + first_channel, v_p, v_t, sequence, v_word, gl.int32, PAGE),
    )
    if page_table is not None or _SINKS_LOADS:
        _scheduling_fence(capacity)
    if page_table is not None:
        page_table += table_offset
    kv = KVRange(page_table, sequence, first, high)
    low += split_offset
    page = _load_pages(kv, low, key, PAGE, no_page)
    k, v = _load_kv(views, low, key, page, num_pages, PAGE)

    row_max = gl.full([WARPS, QUERIES], -math.inf, gl.float32, gl.SliceLayout(1, SCORES))
    row_sum = gl.zeros([WARPS, KEYS, QUERIES], gl.float32, SCORES)  # summed over the keys after the loop
    acc = gl.zeros([WARPS, CHANNELS // 2, 2 * QUERIES], gl.float32, MMA)
    for start in range(low, high, stride):
        mask = gl.convert_layout(is_valid(page.k, num_pages)[:, :, None], SCORES, assert_trivial=True)
        if TOKENS > 1:
            position = start + arange_3d(WARPS, 0, SCORES) * KEYS + arange_3d(KEYS, 1, SCORES)
            _, _, column_token, _ = tile_coords(arange_3d(QUERIES, 2, SCORES), ROWS, KV_HEADS, GROUP, TOKENS)
            mask = mask & addressing.causal_mask(position, length - TOKENS + column_token, window)
        next_start = start + stride
        if next_start < high:
            page = _load_pages(kv, next_start, key, PAGE)
        scores = gl.where(mask, addressing.scaled_scores(_mma_qk(k, q_tile, SCORES), scale, softcap), -math.inf)
        row_max, shift, alpha = update_max(row_max, gl.max(scores, 1))
        probs = gl.exp2(scores - shift[:, None, :])
        row_sum = row_sum * alpha[:, None, :] + probs
        acc = _mma_pv(acc, alpha, probs.to(q_tile.dtype), v)
        if next_start < high:
            k, v = _load_kv(views, next_start, key, page, num_pages, PAGE)

    acc, row_max, row_sum, channel = _merge_warps(acc, row_max, gl.sum(row_sum, 1))
    common.epilogue(
        acc, row_max, row_sum, sequence, None, first_channel + channel, sink, output, o_b, lse, lse_stride, workspace,
        ROWS, KV_HEADS, GROUP, TOKENS, SIZE, LSE_UNIT,
    )  # fmt: skip
