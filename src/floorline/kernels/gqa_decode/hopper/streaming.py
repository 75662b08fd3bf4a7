# mypy: allow-untyped-defs
"""Decode attention in which every warp streams keys of its own through a cp.async pipeline in shared memory.

It is bound by memory, at 1 FLOP a byte of bf16 cache for each query of a KV head. The only synchronisation is a CTA
barrier after a stage's copies have landed, and another before the stage is refilled.

The MMAs are transposed: keys run down a tile and queries across it, because `mma.sync` needs 16 rows but only 8
columns, and a KV head usually has 4 to 8 queries. The first axis of every tile is the warp.

INT8 codes move two at a time, as 16-bit words, which `ldmatrix` can transpose and bytes it cannot. A word's low and
high bytes are the even and the odd channels, and each half of the channels gets its own MMAs.
"""

import math

from floorline.kernels.gqa_decode import addressing
from floorline.kernels.gqa_decode.addressing import KVRange, is_valid, page_of, page_offset, tile_coords
from floorline.kernels.gqa_decode.hopper import common
from floorline.kernels.gqa_decode.hopper.common import KVPair, cache_view, pointers_at
from floorline.kernels.parts.convert import int8_pairs_to_bf16
from floorline.kernels.parts.layouts import arange_3d
from floorline.kernels.parts.softmax import update_max
from floorline.kernels.runtime.gluon import (
    async_commit,
    async_load,
    async_wait,
    barrier,
    gl,
    griddep_launch_dependents,
    jit,
    mma_v2,
)


@jit
def _load_stage(smem, views, stage, page, offset, mask, PAGE: gl.constexpr):
    """Start copying K's and V's vector at each `page` and `offset`. Those outside `mask` become zeros."""
    async_load(smem.k.index(stage), pointers_at(views.k, page, offset, PAGE), mask)
    async_load(smem.v.index(stage), pointers_at(views.v, page, offset, PAGE), mask)


@jit
def _load_scales(smem, views, stage, kv, position, num_pages, scale_block, PAGE: gl.constexpr):
    """Start copying the scales of each warp's keys from `position`. Scales for the whole cache need no valid page."""
    page, block = addressing.scale_page_of(kv, position, PAGE), page_offset(position, PAGE) // max(scale_block, 1)
    _load_stage(smem, views, stage, page, block, is_valid(page, num_pages) | (scale_block == 0), PAGE)


@jit
def _unpack_scales(buffer, scale, LAYOUT: gl.constexpr):
    """Read pairs of scales [warps, 1, words] as the even and the odd ones, each [warps, words, 1] of `scale`'s type."""
    pairs = buffer.permute((0, 2, 1)).load(LAYOUT)
    TYPE: gl.constexpr = scale.dtype.element_ty
    HALF: gl.constexpr = gl.int32 if buffer.dtype == gl.int64 else gl.int16
    return pairs.to(HALF).to(TYPE, bitcast=True), (pairs >> HALF.primitive_bitwidth).to(HALF).to(TYPE, bitcast=True)


@jit
def _scale_q(q_tile, scales):
    if q_tile.dtype == gl.bfloat16 and scales.dtype == gl.bfloat16:
        return q_tile * scales
    else:
        return (q_tile.to(gl.float32) * scales.to(gl.float32)).to(gl.bfloat16)


@jit
def _even_columns(tile):
    """Drop each query's second copy. The compiler then drops most of the work on it."""
    return tile.reshape(tile.shape[:-1] + [tile.shape[-1] // 2, 2]).split()[0]  # noqa: RUF005


@jit(do_not_specialize=addressing.VARYING)
def gqa_stream_kernel(
    k_cache, v_cache, k_scale, v_scale, seq_lens, page_table, kv_indptr, first_key, dropped, sink,
    k_p, k_t, k_h, v_p, v_t, v_h, ks_p, ks_t, ks_h, vs_p, vs_t, vs_h,
    table_stride, capacity, num_pages, window, scale_block, scale, softcap,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, SIZE: gl.constexpr, PAGE: gl.constexpr,
    q, output, lse, workspace, q_b, q_t, q_h, o_b, lse_stride,
    TOKENS: gl.constexpr, LSE_UNIT: gl.constexpr, ROWS: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr,
    SORTED: gl.constexpr,
):  # fmt: skip
    """Attend in steps that give each warp KEYS keys. SORTED starts the longest sequences first."""
    WARPS: gl.constexpr = gl.num_warps()
    COPIES: gl.constexpr = 2 if GROUP * TOKENS <= 4 else 1  # columns of a query, so that each thread ends with one
    INT8: gl.constexpr = k_scale is not None
    WORDS: gl.constexpr = SIZE // 2 if INT8 else SIZE
    LANES: gl.constexpr = min(8, WORDS // 8)
    STEP: gl.constexpr = WARPS * KEYS
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    MMA_A: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    MMA_B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    COPY: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 32 // LANES, LANES], [WARPS, 1, 1], [2, 1, 0])
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 8 // LANES, LANES, [2, 1, 0])
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])

    if workspace is not None:
        griddep_launch_dependents()
    sequence, kv_head, token, head = tile_coords(arange_3d(ROWS, 2, MMA_B) // COPIES, ROWS, KV_HEADS, GROUP, TOKENS)
    if SORTED:
        batch = addressing.batch_size(ROWS, KV_HEADS, GROUP, TOKENS)
        sequence = common.longest_first(sequence, batch, seq_lens, kv_indptr)
    table_offset, length, first, low, high = addressing.kv_bounds(
        sequence, seq_lens, kv_indptr, first_key, table_stride, capacity, window, workspace, TOKENS, PAGE, KEYS
    )
    lost_tokens = 0 if dropped is None else gl.load(dropped + sequence)  # early, and not waited for until the end
    key, no_page = arange_3d(WARPS, 0, COPY) * KEYS + arange_3d(KEYS, 1, COPY), -1
    if kv_indptr is not None and workspace is None and not SORTED:
        no_page = common.prefetch_page_table(page_table, common.guess_entries(sequence, table_stride, key), capacity)
    kv = KVRange(None if page_table is None else page_table + table_offset, sequence, first, high)
    load_at = low + key  # the positions to copy next, whose pages are looked up a step ahead
    page = page_of(kv, load_at, PAGE, no_page)

    q += sequence * q_b + token.to(gl.int64) * q_t + head.to(gl.int64) * q_h + 0 * arange_3d(WARPS, 0, MMA_B)
    if INT8:
        q_even = gl.load(q + 2 * arange_3d(WORDS, 1, MMA_B), token < TOKENS, 0)
        q_odd = gl.load(q + 2 * arange_3d(WORDS, 1, MMA_B) + 1, token < TOKENS, 0)
        PAIR: gl.constexpr = gl.int64 if k_scale.dtype.element_ty == gl.float32 else gl.int32
        scale_smem = KVPair(
            gl.allocate_shared_memory(PAIR, [STAGES, WARPS, 1, WORDS], PLAIN),
            gl.allocate_shared_memory(PAIR, [STAGES, WARPS, 1, WORDS], PLAIN),
        )
        SCALES: gl.constexpr = gl.BlockedLayout([1, 1, min(2, WORDS // 32)], [1, 1, 32], [WARPS, 1, 1], [2, 1, 0])
        scale_views = KVPair(
            cache_view(k_scale + kv_head * ks_h, ks_p, ks_t, sequence, arange_3d(WORDS, 2, SCALES), PAIR, PAGE),
            cache_view(v_scale + kv_head * vs_h, vs_p, vs_t, sequence, arange_3d(WORDS, 2, SCALES), PAIR, PAGE),
        )
        warp_key = arange_3d(WARPS, 0, SCALES) * KEYS
        acc_odd = gl.zeros([WARPS, WORDS, ROWS], gl.float32, MMA)
    else:
        q_tile = gl.load(q + arange_3d(WORDS, 1, MMA_B), token < TOKENS, 0)
    WORD: gl.constexpr = gl.int16 if INT8 else k_cache.dtype.element_ty
    smem = KVPair(
        gl.allocate_shared_memory(WORD, [STAGES, WARPS, KEYS, WORDS], SWIZZLED),
        gl.allocate_shared_memory(WORD, [STAGES, WARPS, KEYS, WORDS], SWIZZLED),
    )
    views = KVPair(
        cache_view(k_cache + kv_head * k_h, k_p, k_t, sequence, arange_3d(WORDS, 2, COPY), WORD, PAGE),
        cache_view(v_cache + kv_head * v_h, v_p, v_t, sequence, arange_3d(WORDS, 2, COPY), WORD, PAGE),
    )
    for i in gl.static_range(STAGES - 1):
        next_page = page_of(kv, load_at + STEP, PAGE)
        _load_stage(smem, views, i, page, page_offset(load_at, PAGE), is_valid(page, num_pages), PAGE)
        if INT8:
            _load_scales(scale_smem, scale_views, i, kv, low + i * STEP + warp_key, num_pages, scale_block, PAGE)
        async_commit()
        page, load_at = next_page, load_at + STEP

    row_max = gl.full([WARPS, ROWS], -math.inf, gl.float32, gl.SliceLayout(1, MMA))
    row_sum = gl.zeros([WARPS, KEYS, ROWS], gl.float32, MMA)  # summed over the keys after the loop
    acc = gl.zeros([WARPS, WORDS, ROWS], gl.float32, MMA)
    stage = 0
    for start in range(low, high, STEP):
        load_stage = gl.where(stage == 0, STAGES, stage) - 1
        position = start + arange_3d(WARPS, 0, MMA) * KEYS + arange_3d(KEYS, 1, MMA)
        mask_page, ahead = page_of(kv, position, PAGE), start + (STAGES - 1) * STEP
        if ahead < high:
            _load_stage(smem, views, load_stage, page, page_offset(load_at, PAGE), is_valid(page, num_pages), PAGE)
            if INT8:
                _load_scales(scale_smem, scale_views, load_stage, kv, ahead + warp_key, num_pages, scale_block, PAGE)
            load_at += STEP
            page = page_of(kv, load_at, PAGE)
        async_commit()
        async_wait(STAGES - 1)
        barrier()

        k, scores = smem.k.index(stage).load(MMA_A), gl.zeros_like(row_sum)
        if INT8:
            k_even, k_odd = int8_pairs_to_bf16(k)
            ks_even, ks_odd = _unpack_scales(scale_smem.k.index(stage), k_scale, MMA_B)
            scores = mma_v2(k_even, _scale_q(q_even, ks_even), scores)
            scores = mma_v2(k_odd, _scale_q(q_odd, ks_odd), scores)
        else:
            scores = mma_v2(k, q_tile, scores)
        mask = is_valid(mask_page, num_pages)
        if TOKENS > 1:
            _, _, column_token, _ = tile_coords(arange_3d(ROWS, 2, MMA) // COPIES, ROWS, KV_HEADS, GROUP, TOKENS)
            mask = mask & addressing.causal_mask(position, length - TOKENS + column_token, window)
        scores = gl.where(mask, addressing.scaled_scores(scores, scale, softcap), -math.inf)
        row_max, shift, alpha = update_max(row_max, gl.max(scores, 1))
        probs, alpha = gl.exp2(scores - shift[:, None, :]), alpha[:, None, :]
        if INT8:
            probs *= addressing.HEADROOM
        row_sum = row_sum * alpha + probs

        v = smem.v.index(stage).permute((0, 2, 1)).load(MMA_A)
        probs = gl.convert_layout(probs.to(gl.bfloat16 if INT8 else WORD), MMA_B)
        if INT8:
            v_even, v_odd = int8_pairs_to_bf16(v)
            vs_even, vs_odd = _unpack_scales(scale_smem.v.index(stage), v_scale, MMA)
            acc = acc * alpha + mma_v2(v_even, probs, gl.zeros_like(acc)) * vs_even.to(gl.float32)
            acc_odd = acc_odd * alpha + mma_v2(v_odd, probs, gl.zeros_like(acc_odd)) * vs_odd.to(gl.float32)
        else:
            acc = mma_v2(v, probs, acc * alpha)
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)
        barrier()

    async_wait(0)  # a split with no keys has copies of zeros under way
    if INT8:
        acc = gl.join(acc, acc_odd).permute(0, 1, 3, 2).reshape(WARPS, SIZE, ROWS)
    row_sum = gl.sum(row_sum, 1)
    if COPIES == 2:
        acc, row_max, row_sum = _even_columns(acc), _even_columns(row_max), _even_columns(row_sum)
    acc, row_max, row_sum = common.merge_warps(acc.permute(0, 2, 1), row_max, row_sum)
    if INT8:
        acc, row_max, row_sum = addressing.finish_int8(acc, row_max, row_sum, lost_tokens, output.dtype.element_ty)
    channel = gl.arange(0, SIZE, gl.SliceLayout(0, acc.type.layout))
    common.epilogue(
        acc, row_max, row_sum, sequence, channel, sink, output, o_b, lse, lse_stride, workspace,
        ROWS, KV_HEADS, GROUP, TOKENS, SIZE, LSE_UNIT,
    )  # fmt: skip
