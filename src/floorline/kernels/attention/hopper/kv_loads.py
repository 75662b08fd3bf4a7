# mypy: allow-untyped-defs, disable-error-code="assignment"
"""How the streaming kernel's producer brings a block of K or V into shared memory.

    contiguous, or pages of 16 n keys       by TMA, from a warp for each buffer
    other pages; head sizes of 16 n + 8     by cp.async, from four warps of up to 32 keys each
    FP8 and INT8                            through the registers of four warps (`dequantize.py`)

A prob of 0 does not hide a NaN, so a block of V with hidden rows is always gathered, with zeros in their place.
"""

from typing import Any, NamedTuple

from floorline.kernels.attention.hopper import config, dequantize
from floorline.kernels.attention.hopper.config import buffer_of, full_barrier, producer_acquire
from floorline.kernels.parts import ptx, wgmma
from floorline.kernels.parts.softmax import HEADROOM
from floorline.kernels.runtime.gluon import gl, jit


class Side(NamedTuple):
    """The keys or the values, with their strides. Where there are no pages, a batch row counts as one."""

    tensor_map: Any
    pointer: Any
    page_stride: Any
    head_stride: Any
    token_stride: Any


class Keys(NamedTuple):
    k: Side
    v: Side
    k_prefix: Side
    v_prefix: Side
    key_valid: Any
    valid_b: Any
    page_table: Any
    num_pages: Any
    k_scales: Any  # `dequantize.Scales`
    v_scales: Any
    dropped: Any


class Block(NamedTuple):
    start: Any  # the key in its first row
    low: Any  # earlier keys belong to the block before: a ragged block is moved back over it, for TMA's sake
    first: Any  # keys outside [first, end) must not reach the sums
    end: Any


@jit
def _zero(count):
    """Return 0 in a form that keeps a loop from it rolled. Unrolled, its addresses would spill."""
    return gl.minimum(count, 0)


@jit
def _advance(pointer, count, stride):
    """Return `pointer + count * stride`. The plan has checked that the stride's bytes fit in a uint32."""
    BYTES: gl.constexpr = pointer.dtype.element_ty.primitive_bitwidth // 8
    return ptx.mad_wide(pointer.to(gl.int64), count, BYTES * stride.to(gl.int32)).to(pointer.dtype)


@jit
def _batch_row(tile, sched):
    return tile.sequence.index if sched.cu_seqlens_k is None else 0 * tile.sequence.index


@jit
def locate_block(index, tile, sched, keys, C: gl.constexpr):
    first, end = tile.sequence.first_key, tile.sequence.kv_len
    low = tile.origin + (index - gl.cdiv(sched.prefix_len, C.keys)) * C.keys
    if keys.v_prefix.pointer is not None:
        in_prefix = low < sched.prefix_len
        low = gl.where(in_prefix, index * C.keys, low)
        first, end = gl.where(in_prefix, 0, first), gl.where(in_prefix, sched.prefix_len, end)
    return Block(gl.maximum(gl.minimum(low, end - C.keys), first) if C.alignment == 1 else low, low, first, end)


@jit
def page_of(key, block, tile, sched, keys, C: gl.constexpr):
    """Return the page of a key, or -1 if it is hidden."""
    seq, inside = tile.sequence, (key >= block.first) & (key < block.end)
    row = _batch_row(tile, sched)
    if keys.page_table is not None:
        table = keys.page_table + (row.to(gl.int64) * sched.table_stride if sched.kv_indptr is None else seq.k_start)
        page = gl.load(table + key.to(gl.uint32) // C.page_size, inside, -1)
        return gl.where((page >= 0) & (page < keys.num_pages), page, -1).to(gl.int32)
    else:
        if keys.key_valid is not None:
            inside = gl.load(keys.key_valid + row.to(gl.int64) * keys.valid_b + seq.k_start + key, inside, 0) != 0
        return gl.where(inside, row, -1)


@jit
def _slot_of(key, tile, sched, keys, C: gl.constexpr):
    """Return a key's place in its page."""
    if keys.page_table is not None:
        return (key.to(gl.uint32) % C.page_size).to(gl.int32)
    else:
        return tile.sequence.k_start + gl.where(key < sched.prefix_len, key, key - sched.prefix_len)


@jit
def _side_of(block, new, prefix, sched):
    if prefix.pointer is None:
        return new
    else:
        early = block.low < sched.prefix_len
        return Side(
            gl.where(early, prefix.tensor_map, new.tensor_map),
            gl.where(early, prefix.pointer, new.pointer),
            gl.where(early, prefix.page_stride, new.page_stride),
            gl.where(early, prefix.head_stride, new.head_stride),
            gl.where(early, prefix.token_stride, new.token_stride),
        )


@jit
def _load_boxes(count, side, block, pages, kv_head, tile, sched, keys, PIPE: gl.constexpr, C: gl.constexpr):
    """Load a block by TMA, which fills a box of page -1 with zeros."""
    buffer, full = buffer_of(count, PIPE), full_barrier(count, PIPE)
    wgmma.mbarrier_expect(full, PIPE.chunks * C.keys * C.row_bytes)
    slot = _slot_of(block.start, tile, sched, keys, C)
    for row in range(_zero(count) if C.keys > 2 * C.box_keys else 0, C.keys, C.box_keys):
        if keys.page_table is None:
            page, token = _batch_row(tile, sched), slot + row
        else:
            page, token = ptx.shfl_idx(pages, row // C.box_keys), _slot_of(block.start + row, tile, sched, keys, C)
        for chunk in gl.static_range(PIPE.chunks):
            target = buffer + (chunk * C.keys + row) * C.row_bytes
            wgmma.tma_load_4d(target, side.tensor_map, (page, token, kv_head, chunk * C.row_bytes // 2), full)


@jit
def _gather_rows(
    count, side, block, first_row, page, kv_head, tile, sched, keys, lane,
    SIZE: gl.constexpr, PIPE: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    """Start copies of `C.warp_keys` rows, whose pages are one a lane. A step copies 512 bytes of each chunk."""
    LANES: gl.constexpr = C.row_bytes // 16  # of a row
    READ: gl.constexpr = (SIZE + 15) // 16 * 16 if PIPE.buffers == C.k.buffers else SIZE  # channels, by the wgmmas
    STEPS: gl.constexpr = C.warp_keys * LANES // 32
    UNROLLED: gl.constexpr = 2 if (C.box_keys or PIPE.chunks > 3) and STEPS % 2 == 0 else STEPS  # more would spill
    piece, row = lane & LANES - 1, first_row + lane // LANES
    base = side.pointer + kv_head.to(gl.int64) * side.head_stride + 8 * piece
    if keys.page_table is None:
        base += _batch_row(tile, sched).to(gl.int64) * side.page_stride
        base += _slot_of(block.start + first_row, tile, sched, keys, C).to(gl.int64) * side.token_stride
    targets = [
        buffer_of(count, PIPE) + wgmma.swizzled(row * C.row_bytes + 16 * piece + at, C.row_bytes) for at in (0, 512)
    ]
    for first in range(_zero(count) if UNROLLED < STEPS else 0, STEPS, UNROLLED):
        for i in gl.static_range(UNROLLED):
            later = (first + i) * (32 // LANES)
            own, source = ptx.shfl_idx(page, later + lane // LANES), base
            if keys.page_table is None:
                source = _advance(source, later + lane // LANES, side.token_stride)
            else:
                source = _advance(source, own, side.page_stride)
                if C.page_size > 1:
                    slot = _slot_of(block.start + row + later, tile, sched, keys, C)
                    source = _advance(source, slot, side.token_stride)
            for chunk in gl.static_range(PIPE.chunks):
                target = targets[i % 2] + (first + i - i % 2) * 512 + chunk * C.keys * C.row_bytes
                channel, pred = 8 * (chunk * LANES + piece), (row + later < C.keys) | (C.keys % C.warp_keys == 0)
                hidden = (own < 0) | (channel >= SIZE) if SIZE < READ else own < 0
                ptx.cp_async_16_or_zeros(target, source + chunk * C.row_bytes // 2, hidden, pred & (channel < READ))


@jit
def _int8_scales(scales, first_key, channel, block, kv_head, tile, sched, keys, C: gl.constexpr):
    """Return the address of the scales that the warp's keys share, and whether to read it: hidden keys' may be NaN."""
    pointer = _advance(scales.pointer + channel, kv_head, scales.head_stride)
    if C.scale_block == 0:
        return pointer, channel >= 0
    else:
        key = gl.maximum(first_key, block.first)
        page, slot = page_of(key, block, tile, sched, keys, C), _slot_of(key, tile, sched, keys, C)
        pointer = _advance(_advance(pointer, page, scales.page_stride), slot // C.scale_block, scales.block_stride)
        return pointer, (page >= 0) & (key < first_key + C.keys // 4)


@jit
def _convert_block(count, side, scales, block, kv_head, tile, sched, keys, warp, PIPE: gl.constexpr, C: gl.constexpr):
    """Load the warp's quarter of a block of codes, wait for a stage, and store them there in 16 bits."""
    LANES: gl.constexpr = C.row_bytes // 32  # of a row in a chunk
    STEPS: gl.constexpr = C.keys // 4 * LANES // 32
    GAIN: gl.constexpr = dequantize.KEY_HEADROOM if PIPE.buffers == C.k.buffers else HEADROOM
    lane = ptx.thread_index() & 31  # afresh, so that what follows from it is not kept in registers
    first_row, channel = warp * (C.keys // 4), 16 * (lane & LANES - 1)
    base, codes = _advance(side.pointer + channel, kv_head, side.head_stride), ()
    for step in gl.static_range(STEPS):
        key = block.start + first_row + step * (32 // LANES) + lane // LANES
        page, slot = page_of(key, block, tile, sched, keys, C), _slot_of(key, tile, sched, keys, C)
        source = _advance(_advance(base, page, side.page_stride), slot, side.token_stride)
        for chunk in gl.static_range(PIPE.chunks):
            wanted = (page >= 0) & ((16 * LANES * chunk + channel < C.head_size) | (C.head_size % (16 * LANES) == 0))
            codes += ptx.ld_global_v4(source + 16 * LANES * chunk, wanted, ".nc")
    if C.cache == "int8":
        pointer, scaled = _int8_scales(scales, block.start + first_row, channel, block, kv_head, tile, sched, keys, C)
        factors = dequantize.load_scales(pointer, scaled & (channel < C.head_size))
    else:
        negate = gl.load(scales.pointer + kv_head * scales.head_stride) < 0
    offset = (first_row + lane // LANES) * C.row_bytes + 2 * channel
    targets = [buffer_of(count, PIPE) + wgmma.swizzled(offset + half, C.row_bytes) for half in (0, 16)]
    for chunk in gl.static_range(PIPE.chunks):
        if C.cache == "int8" and chunk > 0:
            inside = 16 * LANES * chunk + channel < C.head_size
            factors = dequantize.load_scales(pointer + 16 * LANES * chunk, scaled & inside)
        # Later waits pass at once. Their branches keep ptxas from converting all chunks together, which spills.
        producer_acquire(count, PIPE)
        for step in gl.static_range(STEPS):  # 1024 bytes each, which is the swizzle's period
            own = codes[4 * (step * PIPE.chunks + chunk) : 4 * (step * PIPE.chunks + chunk) + 4]
            if C.cache == "int8":
                words = dequantize.from_int8(own, factors, GAIN)
            else:
                words = dequantize.from_fp8(own, negate, C.dtype)
            for half in gl.static_range(2):
                target = targets[half] + (chunk * C.keys * C.row_bytes + 1024 * step)
                ptx.st_shared_v4(target, words[4 * half : 4 * half + 4], True)
    ptx.fence_proxy_async()


@jit
def _commit_copies(count, PIPE: gl.constexpr):
    ptx.cp_async_mbarrier_hold(full_barrier(count, PIPE))
    ptx.mbarrier_arrive(full_barrier(count, PIPE))


@jit
def _box_pages(block, tile, sched, keys, lane, C: gl.constexpr):
    """Return in each lane the page of the box of its number. The first box may start with hidden keys."""
    if keys.page_table is None:
        return lane
    else:
        key = gl.maximum(block.start + gl.minimum(lane * C.box_keys, C.keys - 1), block.first)
        return page_of(key, block, tile, sched, keys, C)


@jit
def _present(block, pages, tile, sched, keys, lane, C: gl.constexpr):
    """Return word `lane % 4` of the bits that are set for each key that has a page and is no padding."""
    word = lane & 3
    bits = ptx.bits_from(block.first - block.start - 32 * word) & ~ptx.bits_from(block.end - block.start - 32 * word)
    if keys.key_valid is not None:
        rows = ()
        for row in gl.static_range(0, C.keys, 32):  # their loads are in flight together
            rows += (page_of(block.start + row + lane, block, tile, sched, keys, C),)
        for i in gl.static_range(len(rows)):
            bits &= gl.where(word == i, ptx.vote_ballot(rows[i] >= 0), -1)
    elif keys.page_table is not None:
        absent = ptx.vote_ballot(pages < 0)
        bits &= gl.where(absent >> 32 * word // C.box_keys & 1 != 0, -0x10000, -1)
        bits &= gl.where(absent >> (32 * word + 16) // C.box_keys & 1 != 0, 0xFFFF, -1)
    return bits


@jit
def _write_message(count, block, word, present, C: gl.constexpr):
    visible = present & ptx.bits_from(block.low - block.start - 32 * word) | ptx.bits_from(C.keys - 32 * word)
    ptx.st_shared_v2(config.block_message(count, word, C), (visible, block.start), True)


@jit
def load_k_boxes(count, block, kv_head, tile, sched, keys, lane, C: gl.constexpr):
    pages = _box_pages(block, tile, sched, keys, lane, C)
    present = _present(block, pages, tile, sched, keys, lane, C)
    producer_acquire(count, C.k)
    _write_message(count, block, lane & 3, present, C)
    ptx.sync_warp()
    _load_boxes(count, _side_of(block, keys.k, keys.k_prefix, sched), block, pages, kv_head, tile, sched, keys, C.k, C)


@jit
def load_v_boxes(count, block, kv_head, tile, sched, keys, lane, C: gl.constexpr):
    side, pages = _side_of(block, keys.v, keys.v_prefix, sched), _box_pages(block, tile, sched, keys, lane, C)
    if sched.cu_seqlens is None and keys.key_valid is None:  # TMA zeroes the rows past a tensor's end
        producer_acquire(count, C.v)
        _load_boxes(count, side, block, pages, kv_head, tile, sched, keys, C.v, C)
    else:
        present = _present(block, pages, tile, sched, keys, lane, C) | ptx.bits_from(C.keys - 32 * (lane & 3))
        producer_acquire(count, C.v)
        if ptx.vote_all(present == -1):
            _load_boxes(count, side, block, pages, kv_head, tile, sched, keys, C.v, C)
        else:
            lane = ptx.thread_index() & 31  # afresh, so that this rare path's addresses are not kept in registers
            for row in range(_zero(count), C.keys, 32):
                page = page_of(block.start + row + lane, block, tile, sched, keys, C)
                _gather_rows(count, side, block, row, page, kv_head, tile, sched, keys, lane, C.v_size, C.v, C)
            _commit_copies(count, C.v)


@jit
def gather_k(count, block, page, kv_head, tile, sched, keys, warp, lane, C: gl.constexpr):
    """Load the warp's rows of a block of K, and write its word of the message."""
    of_word = page if C.warp_keys == 32 else page_of(block.start + 32 * warp + lane, block, tile, sched, keys, C)
    side, present = _side_of(block, keys.k, keys.k_prefix, sched), ptx.vote_ballot(of_word >= 0)
    if C.cache == "half":
        producer_acquire(count, C.k)
        if C.warp_keys * warp < C.keys:
            first_row = C.warp_keys * warp
            _gather_rows(count, side, block, first_row, page, kv_head, tile, sched, keys, lane, C.head_size, C.k, C)
    else:
        _convert_block(count, side, keys.k_scales, block, kv_head, tile, sched, keys, warp, C.k, C)
    _write_message(count, block, warp, present, C)
    _commit_copies(count, C.k)


@jit
def gather_v(count, block, page, kv_head, tile, sched, keys, warp, lane, C: gl.constexpr):
    side = _side_of(block, keys.v, keys.v_prefix, sched)
    if C.cache == "half":
        producer_acquire(count, C.v)
        if C.warp_keys * warp < C.keys:
            first_row = C.warp_keys * warp
            _gather_rows(count, side, block, first_row, page, kv_head, tile, sched, keys, lane, C.v_size, C.v, C)
    else:
        _convert_block(count, side, keys.v_scales, block, kv_head, tile, sched, keys, warp, C.v, C)
    _commit_copies(count, C.v)
