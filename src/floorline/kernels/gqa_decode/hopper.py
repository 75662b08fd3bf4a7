"""Decode attention in which every warp streams keys of its own, and the warps meet only at the end.

The products are transposed: keys run down a tile and queries across it, because a tensor-core product needs 16 rows but
only 8 columns, and a KV head usually has 4 to 8 queries. The first axis of every tile is the warp.

INT8 codes move two at a time, as 16-bit words, which the hardware can transpose and bytes it cannot. A word's low and
high bytes are the even and the odd channels, and each half of the channels gets its own products.
"""

import math
from typing import Any

from floorline.kernels.gqa_decode.addressing import (
    VARYING,
    arguments,
    exists,
    in_sight,
    keys_of_program,
    page_of,
    place_of_program,
    within_page,
)
from floorline.kernels.gqa_decode.plan import Plan, Problem, split_count, unsplit_programs
from floorline.kernels.gqa_decode.results import MERGE_VARYING, finish, merge_launch, merge_splits
from floorline.kernels.parts.codes import signed_bytes
from floorline.kernels.parts.softmax import advance
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.gluon import (
    async_commit,
    async_load,
    async_wait,
    barrier,
    gl,
    jit,
    mma_v2,
    release_next_kernel,
    wait_for_previous_kernel,
)
from floorline.kernels.runtime.launch import Launch


@jit
def _along(size: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    """0 to `size` along one of a tile's three axes."""
    if AXIS == 0:
        return gl.arange(0, size, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@jit
def _fetch(buffer, source, sequence, page, place, wanted, PAGE: gl.constexpr):
    """Starts copying the vector at each `page` and `place`, as the buffer's type. The unwanted ones become zeros."""
    base, page_stride, place_stride = source
    starts = base + (page.to(gl.int64) if PAGE else sequence) * page_stride + place.to(gl.int64) * place_stride
    WIDTH: gl.constexpr = buffer.shape[2]
    LAYOUT: gl.constexpr = page.type.layout
    async_load(buffer, starts.to(gl.pointer_type(buffer.dtype)) + _along(WIDTH, 2, LAYOUT), wanted)


@jit
def _fetch_scales(buffers, sources, stage, start, span, page_numbers, block, KEYS: gl.constexpr, PAGE: gl.constexpr):
    """For each warp, those of its first key. Scales for the whole cache have strides of 0 and a `block` of 0."""
    sequence, _, high, pages = span
    WARPS: gl.constexpr = buffers[0].shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, min(2, buffers[0].shape[3] // 32)], [1, 1, 32], [WARPS, 1, 1], [2, 1, 0]
    )
    lead = start + _along(WARPS, 0, LAYOUT) * KEYS
    page, place = page_of(lead, 0, high, page_numbers, sequence, PAGE), within_page(lead, PAGE) // max(block, 1)
    for i in gl.static_range(2):
        _fetch(buffers[i].index(stage), sources[i], sequence, page, place, exists(page, pages) | (block == 0), PAGE)


@jit
def _fetch_step(buffers, sources, stage, position, page, span, PAGE: gl.constexpr):
    for i in gl.static_range(2):
        _fetch(
            buffers[i].index(stage), sources[i], span[0], page, within_page(position, PAGE), exists(page, span[3]), PAGE
        )


@jit
def _even_and_odd(buffer, scale, LAYOUT: gl.constexpr):
    """Pairs of scales [warps, 1, words], as two columns [warps, words, 1] of `scale`'s type."""
    pairs = buffer.permute((0, 2, 1)).load(LAYOUT)
    TYPE: gl.constexpr = scale.dtype.element_ty
    HALF: gl.constexpr = gl.int32 if buffer.dtype == gl.int64 else gl.int16
    return pairs.to(HALF).to(TYPE, bitcast=True), (pairs >> HALF.primitive_bitwidth).to(HALF).to(TYPE, bitcast=True)


@jit
def _scaled(queries, scales):
    if queries.dtype == gl.bfloat16 and scales.dtype == gl.bfloat16:
        return queries * scales
    else:
        return (queries.to(gl.float32) * scales.to(gl.float32)).to(gl.bfloat16)


@jit
def _merged_warps(total, top, weight):
    """From [warps, channels, rows] and [warps, rows] to [rows, channels] and [rows], through shared memory."""
    WARPS: gl.constexpr = total.shape[0]
    ROWS: gl.constexpr = total.shape[2]
    WIDE: gl.constexpr = max(1, WARPS // ROWS)
    ACROSS: gl.constexpr = gl.BlockedLayout([WARPS, 1, 2], [1, 1, 32], [1, WARPS // WIDE, WIDE], [2, 1, 0])
    totals = gl.allocate_shared_memory(
        gl.float32, [WARPS, ROWS, total.shape[1]], gl.SwizzledSharedLayout(8, 2, 4, [2, 1, 0]), total.permute(0, 2, 1)
    )
    tops = gl.allocate_shared_memory(gl.float32, top.shape, gl.SwizzledSharedLayout(1, 1, 1, [0, 1]), top)
    weights = gl.allocate_shared_memory(gl.float32, top.shape, gl.SwizzledSharedLayout(1, 1, 1, [0, 1]), weight)
    barrier()
    each_top = tops.load(gl.SliceLayout(2, ACROSS))
    overall = gl.max(each_top, 0)
    _, shift, _ = advance(overall, overall)
    factors = gl.exp2(each_top - shift[None, :])
    merged = gl.sum(totals.load(ACROSS) * factors[:, :, None], 0)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, merged.type.layout)
    merged_weight = gl.sum(weights.load(gl.SliceLayout(2, ACROSS)) * factors, 0)
    return merged, gl.convert_layout(overall, BY_ROW), gl.convert_layout(merged_weight, BY_ROW)


@jit(do_not_specialize=VARYING)
def gqa_stream_kernel(
    q, k_cache, v_cache, k_scale, v_scale, seq_lens, page_numbers, kv_indptr, sink, output, lse, workspace,
    q_b, q_t, q_h, k_p, k_t, k_h, v_p, v_t, v_h, ks_p, ks_t, ks_h, vs_p, vs_t, vs_h, o_b,
    table_stride, lse_stride, capacity, pages, window, block, scale,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr, SIZE: gl.constexpr, PAGE: gl.constexpr,
    LSE_UNIT: gl.constexpr, ROWS: gl.constexpr, KEYS: gl.constexpr, WARPS: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """A step gives each warp KEYS keys."""
    INT8: gl.constexpr = k_scale is not None
    WORDS: gl.constexpr = SIZE // 2 if INT8 else SIZE
    LANES: gl.constexpr = min(8, WORDS // 8)
    STEP: gl.constexpr = WARPS * KEYS
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, PRODUCT, 2)
    COPY: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 32 // LANES, LANES], [WARPS, 1, 1], [2, 1, 0])
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 8 // LANES, LANES, [2, 1, 0])
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])

    if workspace is not None:
        release_next_kernel()
    sequence, kv_head, token, head = place_of_program(_along(ROWS, 2, RIGHT), ROWS, KV_HEADS, GROUP, TOKENS)
    offset, length, first, low, high = keys_of_program(
        sequence, seq_lens, kv_indptr, table_stride, capacity, window, TOKENS, PAGE, KEYS
    )
    if page_numbers is not None:
        page_numbers += offset
    copied = low + _along(WARPS, 0, COPY) * KEYS + _along(KEYS, 1, COPY)
    page, span = page_of(copied, first, high, page_numbers, sequence, PAGE), (sequence, first, high, pages)

    q += sequence * q_b + token.to(gl.int64) * q_t + head.to(gl.int64) * q_h + 0 * _along(WARPS, 0, RIGHT)
    if INT8:
        q_even = gl.load(q + 2 * _along(WORDS, 1, RIGHT), token < TOKENS, 0)
        q_odd = gl.load(q + 2 * _along(WORDS, 1, RIGHT) + 1, token < TOKENS, 0)
        PAIR: gl.constexpr = gl.int64 if k_scale.dtype.element_ty == gl.float32 else gl.int32
        k_scales = gl.allocate_shared_memory(PAIR, [STAGES, WARPS, 1, WORDS], PLAIN)
        v_scales = gl.allocate_shared_memory(PAIR, [STAGES, WARPS, 1, WORDS], PLAIN)
        scales = (k_scales, v_scales)
        scale_sources = ((k_scale + kv_head * ks_h, ks_p, ks_t), (v_scale + kv_head * vs_h, vs_p, vs_t))
        odd = gl.zeros([WARPS, WORDS, ROWS], gl.float32, PRODUCT)
    else:
        queries = gl.load(q + _along(WORDS, 1, RIGHT), token < TOKENS, 0)
    STORED: gl.constexpr = gl.int16 if INT8 else k_cache.dtype.element_ty
    k_tiles = gl.allocate_shared_memory(STORED, [STAGES, WARPS, KEYS, WORDS], SWIZZLED)
    v_tiles = gl.allocate_shared_memory(STORED, [STAGES, WARPS, KEYS, WORDS], SWIZZLED)
    tiles, sources = (k_tiles, v_tiles), ((k_cache + kv_head * k_h, k_p, k_t), (v_cache + kv_head * v_h, v_p, v_t))
    for early in gl.static_range(STAGES - 1):
        next_page = page_of(copied + STEP, first, high, page_numbers, sequence, PAGE)
        _fetch_step(tiles, sources, early, copied, page, span, PAGE)
        if INT8:
            _fetch_scales(scales, scale_sources, early, low + early * STEP, span, page_numbers, block, KEYS, PAGE)
        async_commit()
        page, copied = next_page, copied + STEP

    top = gl.full([WARPS, ROWS], -math.inf, gl.float32, gl.SliceLayout(1, PRODUCT))
    sums = gl.zeros([WARPS, KEYS, ROWS], gl.float32, PRODUCT)
    total = gl.zeros([WARPS, WORDS, ROWS], gl.float32, PRODUCT)
    for step in range((high - low + STEP - 1) // STEP):
        start, oldest, newest = low + step * STEP, step % STAGES, (step + STAGES - 1) % STAGES
        next_page = page_of(copied + STEP, first, high, page_numbers, sequence, PAGE)
        position = start + _along(WARPS, 0, PRODUCT) * KEYS + _along(KEYS, 1, PRODUCT)
        its_page, ahead = page_of(position, first, high, page_numbers, sequence, PAGE), start + (STAGES - 1) * STEP
        if ahead < high:
            _fetch_step(tiles, sources, newest, copied, page, span, PAGE)
            if INT8:
                _fetch_scales(scales, scale_sources, newest, ahead, span, page_numbers, block, KEYS, PAGE)
        async_commit()
        page, copied = next_page, copied + STEP
        async_wait(STAGES - 1)
        barrier()

        keys, scores = k_tiles.index(oldest).load(LEFT), gl.zeros_like(sums)
        if INT8:
            k_even, k_odd = signed_bytes(keys)
            by_even, by_odd = _even_and_odd(k_scales.index(oldest), k_scale, RIGHT)
            scores = mma_v2(k_even, _scaled(q_even, by_even), scores)
            scores = mma_v2(k_odd, _scaled(q_odd, by_odd), scores)
        else:
            scores = mma_v2(keys, queries, scores)
        visible = exists(its_page, pages)
        if TOKENS > 1:
            column_token = place_of_program(_along(ROWS, 2, PRODUCT), ROWS, KV_HEADS, GROUP, TOKENS)[2]
            visible = visible & in_sight(position, column_token, length, window, TOKENS)
        scores = gl.where(visible, scores * scale, -math.inf)
        top, shift, decay = advance(top, gl.max(scores, 1))
        weights, decay = gl.exp2(scores - shift[:, None, :]), decay[:, None, :]
        sums = sums * decay + weights

        values = v_tiles.index(oldest).permute((0, 2, 1)).load(LEFT)
        rounded = gl.convert_layout(weights.to(gl.bfloat16 if INT8 else STORED), RIGHT)
        if INT8:
            v_even, v_odd = signed_bytes(values)
            of_even, of_odd = _even_and_odd(v_scales.index(oldest), v_scale, PRODUCT)
            total = total * decay + mma_v2(v_even, rounded, gl.zeros_like(total)) * of_even.to(gl.float32)
            odd = odd * decay + mma_v2(v_odd, rounded, gl.zeros_like(odd)) * of_odd.to(gl.float32)
        else:
            total = mma_v2(values, rounded, total * decay)
        barrier()

    async_wait(0)  # a split with no keys has copies of zeros under way
    if INT8:
        total = gl.join(total, odd).permute(0, 1, 3, 2).reshape(WARPS, SIZE, ROWS)
    merged, merged_top, weight = _merged_warps(total, top, gl.sum(sums, 1))
    _, _, row_token, row_head = place_of_program(gl.arange(0, ROWS, weight.type.layout), ROWS, KV_HEADS, GROUP, TOKENS)
    channel = gl.arange(0, SIZE, gl.SliceLayout(0, merged.type.layout))
    finish(
        merged, merged_top, weight, sequence, row_token, row_head, channel, sink, output, lse, workspace, o_b,
        lse_stride, ROWS, KV_HEADS, GROUP, TOKENS, SIZE, LSE_UNIT,
    )  # fmt: skip


@jit(do_not_specialize=MERGE_VARYING)
def gqa_overlapped_merge_kernel(
    workspace, output, lse, splits, o_b, lse_stride,
    LSE_UNIT: gl.constexpr, QUERIES: gl.constexpr, SIZE: gl.constexpr, SPLITS: gl.constexpr, CHANNELS: gl.constexpr,
    WARPS: gl.constexpr,
):  # fmt: skip
    """Waits on the SMs while the splits run. A thread holds up to 16 splits, so that most merges need no shuffle."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, CHANNELS // 32], [1, 32], [WARPS, 1], [1, 0])
    split, channel = gl.arange(0, SPLITS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, CHANNELS, gl.SliceLayout(0, LAYOUT))
    wait_for_previous_kernel()
    merge_splits(workspace, output, lse, splits, o_b, lse_stride, split, channel, LSE_UNIT, QUERIES, SIZE, CHANNELS)


def attend(problem: Problem, plan: Plan, t: Any) -> Launch:
    splits = split_count(problem, plan)
    return Launch(
        gqa_stream_kernel,
        (unsplit_programs(problem), splits, 1),
        (*arguments(problem, t, splits > 1), plan.keys, plan.warps, plan.stages),
        {"num_warps": plan.warps},
    )


def merge(problem: Problem, plan: Plan, t: Any) -> Launch:
    (grid, merging), warps = merge_launch(problem, plan, t), max(1, next_power_of_2(split_count(problem, plan)) // 16)
    return Launch(gqa_overlapped_merge_kernel, grid, (*merging, warps), {"num_warps": warps, "launch_pdl": True})
