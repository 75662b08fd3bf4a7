# mypy: allow-untyped-defs
"""The streaming kernel's producer: it picks the work items, tells the consumers of them, and loads Q, K and V."""

import math

from floorline.kernels.attention.hopper import config, kv_loads, scheduler
from floorline.kernels.attention.hopper.config import buffer_of, full_barrier, producer_acquire
from floorline.kernels.parts import ptx, wgmma
from floorline.kernels.runtime import gluon
from floorline.kernels.runtime.gluon import gl, jit

PRODUCERS = gl.constexpr(12)  # a named barrier, past the consumers'
Q_WARP = gl.constexpr(3)


@jit
def _cache_factors(tile, sched, keys, C: gl.constexpr):
    """Return what the consumers multiply a quantised cache's scores and values by. Lost tokens make a result NaN."""
    if C.cache == "fp8":  # the signs go into the codes, since the softmax needs a positive scale
        kv_head = scheduler.quotient(tile.head, sched.group)
        k_scale = gl.load(keys.k_scales.pointer + kv_head * keys.k_scales.head_stride).to(gl.float32)
        v_scale = gl.load(keys.v_scales.pointer + kv_head * keys.v_scales.head_stride).to(gl.float32)
        return gl.abs(k_scale), gl.abs(v_scale)
    else:
        lost = gl.load(keys.dropped + tile.sequence.index, tile.sequence.index >= 0, 0) != 0
        return gl.to_tensor(1.0), gl.where(lost, math.nan, 1.0)


@jit
def _load_q(q_count, q_map, tile, sched, keys, lane, C: gl.constexpr):
    """Write a tile's message, and load the queries of each consumer that has any."""
    TOKENS: gl.constexpr = 64 // C.pack
    producer_acquire(q_count, C.q)
    message, q_end, full = config.tile_message(q_count, C), tile.sequence.q_end, full_barrier(q_count, C.q)
    ptx.st_shared_v4(message, (tile.blocks, tile.batch, tile.head, tile.token), lane == 0)
    ptx.st_shared_v4(message + 16, (q_end, tile.diagonal, tile.partial, tile.split), lane == 0)
    if C.cache == "fp8" or keys.dropped is not None:
        ptx.st_shared_v2(message + 4 * config.K_SCALE, _cache_factors(tile, sched, keys, C), lane == 0)
    ptx.sync_warp()
    consumers = gl.minimum(gl.cdiv(q_end - tile.token, TOKENS), C.rows // 64)
    wgmma.mbarrier_expect(full, consumers * (C.q.stage_bytes // (C.rows // 64)))
    for consumer in gl.static_range(C.rows // 64):
        if consumer < consumers:
            for chunk in gl.static_range(C.q.chunks):
                corner = tile.batch, tile.token + consumer * TOKENS, tile.head, chunk * C.row_bytes // 2
                target = buffer_of(q_count, C.q) + (chunk * C.rows + 64 * consumer) * C.row_bytes
                wgmma.tma_load_4d(target, q_map, corner, full)


@jit
def _draw(sched, warp, lane, C: gl.constexpr):
    """Take an item from the counter, for all four warps."""
    gluon.griddep_wait()  # for the kernel that sets it
    first, slot = (warp == 0) & (lane == 0), ptx.shared_base() + config.NEXT_ITEM
    item = ptx.atom_increment(sched.counter, first)
    ptx.named_barrier_sync(PRODUCERS, 128)
    ptx.st_shared_b32(slot, item, first)
    ptx.named_barrier_sync(PRODUCERS, 128)
    return ptx.opaque(ptx.ld_shared_b32(slot))


@jit
def _load_by_buffer(q_count, kv_count, q_map, tile, sched, keys, warp, lane, C: gl.constexpr):
    """Have warps 0 and 1 load K's even and odd stages by TMA, and warps 2 and 3 V's."""
    kv_head = scheduler.quotient(tile.head, sched.group)
    if warp < 2:
        for i in range((kv_count ^ warp) & 1, tile.blocks, 2):
            block = kv_loads.locate_block(tile.first_block + i, tile, sched, keys, C)
            kv_loads.load_k_boxes(kv_count + i, block, kv_head, tile, sched, keys, lane, C)
    else:
        if warp == Q_WARP:
            _load_q(q_count, q_map, tile, sched, keys, lane, C)
        for i in range((kv_count ^ warp) & 1, tile.blocks, 2):
            block = kv_loads.locate_block(tile.first_block + i, tile, sched, keys, C)
            kv_loads.load_v_boxes(kv_count + i, block, kv_head, tile, sched, keys, lane, C)


@jit
def _load_by_rows(q_count, kv_count, q_map, tile, sched, keys, warp, lane, C: gl.constexpr):
    """Have each warp gather its rows of every block, in the order in which the stages come free: K one ahead of V."""
    kv_head, page = scheduler.quotient(tile.head, sched.group), 0 * lane
    block = kv_loads.locate_block(tile.first_block, tile, sched, keys, C)
    for i in range(tile.blocks + 1):
        v_block, v_page = block, page
        if i < tile.blocks:
            block = kv_loads.locate_block(tile.first_block + i, tile, sched, keys, C)
            page = kv_loads.page_of(block.start + C.warp_keys * warp + lane, block, tile, sched, keys, C)
            kv_loads.gather_k(kv_count + i, block, page, kv_head, tile, sched, keys, warp, lane, C)
        if i > 0:
            kv_loads.gather_v(kv_count + i - 1, v_block, v_page, kv_head, tile, sched, keys, warp, lane, C)
        elif warp == Q_WARP:
            _load_q(q_count, q_map, tile, sched, keys, lane, C)


@jit
def produce(q_map, sched, keys, C: gl.constexpr):
    warp, lane = ptx.redux_min(ptx.thread_index()) >> 5, ptx.thread_index() & 31
    item, q_count, kv_count, more = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(True)
    cursor = scheduler.Cursor(q_count, q_count)
    # Without a counter, waves run forth and back, so a CTA with a long tile of one gets a short one of the next.
    step = 2 * (gl.num_programs(0) - item) - 1
    while more:
        tile, cursor = scheduler.locate(item, cursor, sched, lane, C)
        if (tile.partial >= 0) & (tile.split == 0) & (warp == 1):
            header = gl.to_tensor(tile.batch), tile.head, tile.token, gl.where(tile.exists, tile.sequence.q_end, 0)
            ptx.st_global(sched.headers + 4 * scheduler.quotient(tile.partial, sched.num_splits), header, lane == 0)
        more = tile.exists | (item < sched.whole_tiles + sched.split_tiles * sched.num_splits.value)
        if tile.exists:
            if C.box_keys:
                _load_by_buffer(q_count, kv_count, q_map, tile, sched, keys, warp, lane, C)
            else:
                _load_by_rows(q_count, kv_count, q_map, tile, sched, keys, warp, lane, C)
            q_count, kv_count = q_count + 1, kv_count + tile.blocks
        item, step = item + step, 2 * gl.num_programs(0) - step
        if more & (sched.dynamic != 0):
            item = _draw(sched, warp, lane, C)
    if warp == Q_WARP:  # a tile of no blocks stops the consumers
        producer_acquire(q_count, C.q)
        ptx.st_shared_b32(config.tile_message(q_count, C), 0)
        ptx.mbarrier_arrive(full_barrier(q_count, C.q))
    ptx.cp_async_commit()
    ptx.cp_async_wait()
