# mypy: allow-untyped-defs
"""Decode attention in which every warp streams keys of its own through a cp.async pipeline in shared memory.

It is bound by memory, at 1 FLOP a byte of bf16 cache for each query of a KV head. The only synchronisation is a CTA
barrier after a stage's copies have landed, and another before the stage is refilled.

The MMAs are transposed: keys run down a tile and queries across it, because `mma.sync` needs 16 rows but only 8
columns, and a KV head usually has 4 to 8 queries. The first axis of every tile is the warp.

INT8 and FP8 codes move two at a time, as 16-bit words, which `ldmatrix` can transpose and bytes it cannot. A word's low
and high bytes are the even and the odd channels, and each half of the channels gets its own MMAs.
"""

import math

from floorline.kernels.gqa_decode import addressing, balance
from floorline.kernels.gqa_decode.addressing import (
    KVRange,
    Lengths,
    is_valid,
    page_of,
    page_offset,
    run_page_of,
    tile_coords,
)
from floorline.kernels.gqa_decode.hopper import common
from floorline.kernels.gqa_decode.hopper.common import KVPair, cache_view, pointers_at
from floorline.kernels.parts.convert import e4m3_pairs_to_fp16, int8_pairs_to_bf16
from floorline.kernels.parts.layouts import arange_3d
from floorline.kernels.parts.softmax import HEADROOM, split_range, update_max
from floorline.kernels.runtime.gluon import (
    async_commit,
    async_load,
    async_wait,
    barrier,
    gl,
    jit,
    mma_v2,
)

FP16_GAIN = gl.constexpr(2.0**15)  # on the probs for an FP8 cache, so that those down to 2^-29 stay normal in fp16


@jit
def _load_pages(kv, start, KEYS: gl.constexpr, PAGE: gl.constexpr, LAYOUT: gl.constexpr, no_page=-1):
    """Return the page of each key of the step from `start`. Where runs of 16 keys or more share one, load it once."""
    start, key = start + arange_3d(gl.num_warps(), 0, LAYOUT) * KEYS, arange_3d(KEYS, 1, LAYOUT)
    if PAGE % KEYS == 0:
        return run_page_of(kv, start, PAGE, no_page)
    elif PAGE % 16 == 0:
        gl.static_assert(KEYS == 32)
        return gl.where(key < 16, run_page_of(kv, start, PAGE, no_page), run_page_of(kv, start + 16, PAGE))
    else:
        return page_of(kv, start + key, PAGE, no_page)


@jit
def _is_present(kv, page, position, num_pages, PAGE: gl.constexpr):
    """Return whether each key is in range and on a valid page, given what `_load_pages` found."""
    present = is_valid(page, num_pages)
    if PAGE % 16 == 0:
        present = present & addressing.is_inside(kv, position)
    return present


@jit
def _load_stage(smem, views, stage, page, offset, mask, PAGE: gl.constexpr):
    """Start copying K's and V's vector at each `page` and `offset`. Those outside `mask` become zeros."""
    async_load(smem.k.index(stage), pointers_at(views.k, page, offset, PAGE), mask)
    async_load(smem.v.index(stage), pointers_at(views.v, page, offset, PAGE), mask)


@jit
def _load_keys(smem, views, stage, kv, page, position, num_pages, PAGE: gl.constexpr):
    present = _is_present(kv, page, position, num_pages, PAGE)
    _load_stage(smem, views, stage, page, page_offset(position, PAGE), present, PAGE)


@jit
def _load_scales(smem, views, stage, kv, position, num_pages, scale_block, PAGE: gl.constexpr):
    """Start copying the scales of each warp's keys from `position`. Scales for the whole cache need no valid page."""
    page, block = run_page_of(kv, position, PAGE), page_offset(position, PAGE) // max(scale_block, 1)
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
    batch, cohort, cuts, whole, least,
):  # fmt: skip
    """Attend to a split of a sequence or, given a `batch`, to a piece that `balance` finds, KEYS a warp at a time."""
    WARPS: gl.constexpr = gl.num_warps()
    COPIES: gl.constexpr = 2 if GROUP * TOKENS <= 4 else 1  # columns of a query, so that each thread ends with one
    BYTES: gl.constexpr = k_scale is not None
    INT8: gl.constexpr = k_cache.dtype.element_ty == gl.int8
    FP8: gl.constexpr = BYTES and not INT8
    WORDS: gl.constexpr = SIZE // 2 if BYTES else SIZE
    LANES: gl.constexpr = min(8, WORDS // 8)
    STEP: gl.constexpr = WARPS * KEYS
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    MMA_A: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    MMA_B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    COPY: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 32 // LANES, LANES], [WARPS, 1, 1], [2, 1, 0])
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 8 // LANES, LANES, [2, 1, 0])
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
    EVERY_WARP: gl.constexpr = gl.BlockedLayout([balance.COHORT // 32], [32], [WARPS], [0])

    common.follow_earlier_kernels()
    lengths = Lengths(seq_lens, kv_indptr, first_key, table_stride, capacity, window)
    sequence, kv_head, token, head = tile_coords(arange_3d(ROWS, 2, MMA_B) // COPIES, ROWS, KV_HEADS, GROUP, TOKENS)
    if FP8:
        scale *= gl.load(k_scale + kv_head * ks_h).to(gl.float32)
        v_factor = gl.load(v_scale + kv_head * vs_h).to(gl.float32) * (1 / FP16_GAIN)
    key, no_page = arange_3d(WARPS, 0, COPY) * KEYS + arange_3d(KEYS, 1, COPY), -1
    if kv_indptr is not None and workspace is None:
        entries = common.guess_entries(sequence, table_stride, key if PAGE % 16 else arange_3d(WARPS, 0, COPY))
        no_page = common.prefetch_page_table(page_table, entries, capacity)
    if batch is not None:
        if kv_indptr is not None:
            least += common.prefetch_beside_lengths(page_table, table_stride, capacity, batch, cohort)
        lane = gl.arange(0, balance.COHORT, EVERY_WARP)
        sequence, piece = balance.find_piece(lengths, batch, cohort, cuts, whole, least, lane, TOKENS, PAGE)
        if piece.count == 0:
            return
    table_offset, first, length = addressing.key_range(lengths, sequence, TOKENS, PAGE)
    if batch is None:
        low, high = addressing.even_split(first, length, workspace, KEYS)
    else:
        low, high = first // KEYS * KEYS, length
        if piece.count > 1:
            low, high = split_range(first, length, piece.index, piece.count, KEYS)
    lost_tokens = 0 if dropped is None else gl.load(dropped + sequence)  # early, and not waited for until the end
    kv = KVRange(None if page_table is None else page_table + table_offset, sequence, first, high)
    page = _load_pages(kv, low, KEYS, PAGE, COPY, no_page)  # those of the next copies, looked up a step ahead

    q += sequence * q_b + token.to(gl.int64) * q_t + head.to(gl.int64) * q_h + 0 * arange_3d(WARPS, 0, MMA_B)
    if BYTES:
        q_even = gl.load(q + 2 * arange_3d(WORDS, 1, MMA_B), token < TOKENS, 0)
        q_odd = gl.load(q + 2 * arange_3d(WORDS, 1, MMA_B) + 1, token < TOKENS, 0)
        acc_odd = gl.zeros([WARPS, WORDS, ROWS], gl.float32, MMA)
    else:
        q_tile = gl.load(q + arange_3d(WORDS, 1, MMA_B), token < TOKENS, 0)
    if INT8:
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
    WORD: gl.constexpr = gl.int16 if BYTES else k_cache.dtype.element_ty
    smem = KVPair(
        gl.allocate_shared_memory(WORD, [STAGES, WARPS, KEYS, WORDS], SWIZZLED),
        gl.allocate_shared_memory(WORD, [STAGES, WARPS, KEYS, WORDS], SWIZZLED),
    )
    views = KVPair(
        cache_view(k_cache + kv_head * k_h, k_p, k_t, sequence, arange_3d(WORDS, 2, COPY), WORD, PAGE),
        cache_view(v_cache + kv_head * v_h, v_p, v_t, sequence, arange_3d(WORDS, 2, COPY), WORD, PAGE),
    )
    for i in gl.static_range(STAGES - 1):
        next_page = _load_pages(kv, low + (i + 1) * STEP, KEYS, PAGE, COPY)
        if i:
            barrier()  # or Triton 3.9's ptxas moves the loads of Q behind every stage's copies
        _load_keys(smem, views, i, kv, page, low + i * STEP + key, num_pages, PAGE)
        if INT8:
            _load_scales(scale_smem, scale_views, i, kv, low + i * STEP + warp_key, num_pages, scale_block, PAGE)
        async_commit()
        page = next_page

    if batch is not None:
        balance.tag_counter(workspace, piece, ROWS // COPIES, SIZE)  # while the first keys are on their way

    row_max = gl.full([WARPS, ROWS], -math.inf, gl.float32, gl.SliceLayout(1, MMA))
    row_sum = gl.zeros([WARPS, KEYS, ROWS], gl.float32, MMA)  # summed over the keys after the loop
    acc = gl.zeros([WARPS, WORDS, ROWS], gl.float32, MMA)
    stage = 0
    for start in range(low, high, STEP):
        load_stage = gl.where(stage == 0, STAGES, stage) - 1
        position = start + arange_3d(WARPS, 0, MMA) * KEYS + arange_3d(KEYS, 1, MMA)
        mask_page, ahead = _load_pages(kv, start, KEYS, PAGE, MMA), start + (STAGES - 1) * STEP
        if ahead < high:
            next_page = _load_pages(kv, ahead + STEP, KEYS, PAGE, COPY)  # first, or it would queue behind the copies
            _load_keys(smem, views, load_stage, kv, page, ahead + key, num_pages, PAGE)
            if INT8:
                _load_scales(scale_smem, scale_views, load_stage, kv, ahead + warp_key, num_pages, scale_block, PAGE)
            page = next_page
        async_commit()
        async_wait(STAGES - 1)
        barrier()

        k, scores = smem.k.index(stage).load(MMA_A), gl.zeros_like(row_sum)
        if INT8:
            k_even, k_odd = int8_pairs_to_bf16(k)
            ks_even, ks_odd = _unpack_scales(scale_smem.k.index(stage), k_scale, MMA_B)
            scores = mma_v2(k_even, _scale_q(q_even, ks_even), scores)
            scores = mma_v2(k_odd, _scale_q(q_odd, ks_odd), scores)
        elif FP8:
            k_even, k_odd = e4m3_pairs_to_fp16(k)
            k_even, k_odd = k_even.to(gl.float32), k_odd.to(gl.float32)  # after 3.6, fp16 to bf16 is slow
            scores = mma_v2(k_odd.to(q_odd.dtype), q_odd, mma_v2(k_even.to(q_even.dtype), q_even, scores))
        else:
            scores = mma_v2(k, q_tile, scores)
        mask = _is_present(kv, mask_page, position, num_pages, PAGE)
        if TOKENS > 1:
            _, _, column_token, _ = tile_coords(arange_3d(ROWS, 2, MMA) // COPIES, ROWS, KV_HEADS, GROUP, TOKENS)
            mask = mask & addressing.causal_mask(position, length - TOKENS + column_token, window)
        scores = gl.where(mask, addressing.scaled_scores(scores, scale, softcap), -math.inf)
        row_max, shift, alpha = update_max(row_max, gl.max(scores, 1))
        probs, alpha = gl.exp2(scores - shift[:, None, :]), alpha[:, None, :]
        if INT8:
            probs *= HEADROOM
        row_sum = row_sum * alpha + probs

        v = smem.v.index(stage).permute((0, 2, 1)).load(MMA_A)
        probs = (probs * FP16_GAIN).to(gl.float16) if FP8 else probs.to(gl.bfloat16 if INT8 else WORD)
        probs = gl.convert_layout(probs, MMA_B)
        if INT8:
            v_even, v_odd = int8_pairs_to_bf16(v)
            vs_even, vs_odd = _unpack_scales(scale_smem.v.index(stage), v_scale, MMA)
            acc = acc * alpha + mma_v2(v_even, probs, gl.zeros_like(acc)) * vs_even.to(gl.float32)
            acc_odd = acc_odd * alpha + mma_v2(v_odd, probs, gl.zeros_like(acc_odd)) * vs_odd.to(gl.float32)
        elif FP8:
            v_even, v_odd = e4m3_pairs_to_fp16(v)
            acc, acc_odd = mma_v2(v_even, probs, acc * alpha), mma_v2(v_odd, probs, acc_odd * alpha)
        else:
            acc = mma_v2(v, probs, acc * alpha)
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)
        barrier()

    async_wait(0)  # a split with no keys has copies of zeros under way
    if BYTES:
        acc = gl.join(acc, acc_odd).permute(0, 1, 3, 2).reshape(WARPS, SIZE, ROWS)
    row_sum = gl.sum(row_sum, 1)
    if COPIES == 2:
        acc, row_max, row_sum = _even_columns(acc), _even_columns(row_max), _even_columns(row_sum)
    acc, row_max, row_sum = common.merge_warps(acc.permute(0, 2, 1), row_max, row_sum)
    if INT8:
        acc, row_max, row_sum = addressing.finish_int8(acc, row_max, row_sum, lost_tokens, output.dtype.element_ty)
    elif FP8:
        acc *= v_factor
    channel = gl.arange(0, SIZE, gl.SliceLayout(0, acc.type.layout))
    common.epilogue(
        acc, row_max, row_sum, sequence, None if batch is None else piece, channel, sink, output, o_b, lse, lse_stride,
        workspace, ROWS, KV_HEADS, GROUP, TOKENS, SIZE, LSE_UNIT,
    )  # fmt: skip
