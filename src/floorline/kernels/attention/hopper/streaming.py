# mypy: allow-untyped-defs
"""FlashAttention-3's forward pass: a persistent, warp-specialised kernel that streams K and V past 128 queries.

At head size 128 a KV block is 2048 cycles of tensor-core work and 1024 of exponentials, which hide behind it: a
consumer issues this block's QK^T and the last block's PV together, and runs the softmax while PV is in flight. Each of
two consumer warpgroups owns 64 rows. One producer warp picks the work items, and keeps three pipelines full.

    *_pipe.full    the producer expects a stage's bytes, and TMA completes it; consumers wait
    q_pipe.empty   O leaves through Q's buffer, so each consumer arrives when its store has read it; the producer waits
    k_pipe.empty   each consumer arrives when its QK^T has retired; the producer waits
    v_pipe.empty   each consumer arrives when its PV has retired; the producer waits
    PINGPONG + c   consumer c waits before it issues its two wgmmas; the other arrives when it has issued its own

Ping-pong puts one consumer's softmax under the other's wgmmas. It gains 6% at head size 64; at 128 it costs up to 1%,
and is left out.
"""

import math
from typing import Any, NamedTuple

from floorline.kernels.attention import tile_scheduler
from floorline.kernels.attention.arguments import VARYING
from floorline.kernels.attention.tile_scheduler import NO_MASK, Schedule, kv_limit, locate_block
from floorline.kernels.parts import pipeline, wgmma_softmax
from floorline.kernels.parts.pipeline import as_matrix, consumer_release, consumer_wait, producer_load
from floorline.kernels.parts.split_kv import store_partial
from floorline.kernels.parts.wgmma_softmax import as_operand_a, mma_layout, rescale_acc, softmax_step
from floorline.kernels.runtime import gluon
from floorline.kernels.runtime.gluon import barrier, gl, jit, mbarrier, tma_load, warpgroup_mma, warpgroup_mma_wait

BLOCK_M, BLOCK_N = gl.constexpr(128), gl.constexpr(128)  # queries of a tile, and keys of a block
WG_ROWS = gl.constexpr(64)  # queries of one consumer warpgroup
PINGPONG = gl.constexpr(8)  # the first of two named barriers; Triton numbers its own from 0
# The words of `work_info`. Consumers read each when they need it, which saves registers.
ITEM, BATCH, HEAD, ROW, Q_END, KV_LEN, N_FIRST, N_END, INFO_WORDS = map(gl.constexpr, range(9))


class SharedStorage(NamedTuple):
    q_pipe: Any  # its buffers hold consumer 0's rows; consumer 1's are in `q_lower`, under the same barriers
    k_pipe: Any
    v_pipe: Any
    work_info: Any  # INFO_WORDS for each stage of q_pipe


class Outputs(NamedTuple):
    descriptor: Any
    pointer: Any  # the same tensor, for packed sequences
    o_h: Any
    o_t: Any
    lse: Any
    lse_b: Any
    lse_h: Any
    lse_t: Any
    lse_unit: Any
    partials: Any


class Mask(NamedTuple):
    prefix_len: Any
    kv_len: Any
    min_limit: Any  # the kv_limit of the consumer's first row
    limits: Any  # and that of each row
    key_valid: Any  # None, or this sequence's flags, which are all true outside [pad_start, pad_end)
    pad_start: Any
    pad_end: Any


@jit
def _publish_work(smem, q_count, words):
    """Acquire a stage of q_pipe, write its `work_info`, and return the stage."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    stage = pipeline.producer_acquire(smem.q_pipe, q_count)
    for i in gl.static_range(len(words)):
        smem.work_info.index(stage * INFO_WORDS + i).store(gl.full([1], words[i], gl.int32, LAYOUT))
    barrier()
    return stage


@jit
def _read_work(smem, q_count, WORD: gl.constexpr):
    return smem.work_info.index((q_count & 1) * INFO_WORDS + WORD).load(gl.BlockedLayout([1], [32], [4], [0])).item()


@jit
def _producer(Q, K, V, K_prefix, V_prefix, smem, q_lower, sched, group, MASK: gl.constexpr):
    item, q_count, kv_count = gl.program_id(0), 0, 0
    while item < sched.num_items:
        tile, split, num_splits = tile_scheduler.decode_item(item, sched)
        m_block, batch, head = tile_scheduler.decode_tile(tile, sched.tiles_per_head, sched.heads)
        row, q_end, k_start, kv_len = tile_scheduler.locate_tile(m_block, sched, BLOCK_M)
        if row < q_end:
            max_limit = kv_limit(row + BLOCK_M - 1, q_end, kv_len, sched, MASK)
            n_first, n_end = tile_scheduler.block_range(0, max_limit, sched.prefix_len, split, num_splits, BLOCK_N)
            stage = _publish_work(smem, q_count, (item, batch, head, row, q_end, kv_len, n_first, n_end))
            q_full, both_active = smem.q_pipe.full.index(stage), row + WG_ROWS < q_end
            mbarrier.expect(q_full, 2 * Q.block_type.nbytes, pred=both_active)
            mbarrier.expect(q_full, Q.block_type.nbytes, pred=row + WG_ROWS >= q_end)
            tma_load(Q, [batch, head, row, 0], q_full, smem.q_pipe.buffers.index(stage))
            tma_load(Q, [batch, head, row + WG_ROWS, 0], q_full, q_lower.index(stage), pred=both_active)
            q_count, kv_head = q_count + 1, head // group
            for n_block in range(n_first, n_end):
                start, _, _ = locate_block(n_block, sched.prefix_len, kv_len, BLOCK_N)
                if K_prefix is not None and start < sched.prefix_len:
                    producer_load(smem.k_pipe, kv_count, K_prefix, [batch, kv_head, start, 0])
                    producer_load(smem.v_pipe, kv_count, V_prefix, [batch, kv_head, start, 0])
                else:
                    producer_load(smem.k_pipe, kv_count, K, [batch, kv_head, k_start + start - sched.prefix_len, 0])
                    producer_load(smem.v_pipe, kv_count, V, [batch, kv_head, k_start + start - sched.prefix_len, 0])
                kv_count += 1
        if MASK == NO_MASK and sched.cu_seqlens is None:
            item += gl.num_programs(0)
        else:  # items of uneven length go to whichever CTA is ready first
            item = gl.atomic_add(sched.table, 1, sem="relaxed")
    stage = _publish_work(smem, q_count, (item,))  # an item past the last stops the consumers
    mbarrier.arrive(smem.q_pipe.full.index(stage))


@jit
def _has_padding(start, mask):
    return (start < mask.pad_end) & (start + BLOCK_N > mask.pad_start)


@jit
def _apply_mask(scores, n_block, mask):
    """Set the scores of hidden keys to -inf. Most blocks have none, and take neither branch."""
    start, low, high = locate_block(n_block, mask.prefix_len, mask.kv_len, BLOCK_N)
    if (start < low) | (start + BLOCK_N > gl.minimum(mask.min_limit, high)):
        scores = wgmma_softmax.mask_columns(scores, low - start, gl.minimum(mask.limits, high) - start)
    if mask.key_valid is not None and _has_padding(start, mask):
        column, lane_offset = wgmma_softmax.column_indices(scores)
        valid = gl.load(mask.key_valid + start + lane_offset + column, column < high - start - lane_offset, 0)
        scores = gl.where(valid != 0, scores, -math.inf)
    return scores


@jit
def _wait_v(v_pipe, kv_count, n_block, mask, PACKED: gl.constexpr):
    """Wait for a block of V, and zero its padding and other sequences' rows: a prob of 0 does not hide their NaNs.

    Both consumers write the same bytes, so neither waits for the other.
    """
    v_tile = as_matrix(consumer_wait(v_pipe, kv_count))
    if PACKED or mask.key_valid is not None:
        start, _, high = locate_block(n_block, mask.prefix_len, mask.kv_len, BLOCK_N)
        if start + BLOCK_N > high if PACKED else _has_padding(start, mask):
            # The buffer is rows of 128 bytes, one half of the channels after the other, swizzled only within a row.
            ROWS: gl.constexpr = 16  # at a time: the whole buffer would spill
            CHUNKS: gl.constexpr = v_tile.numel // (ROWS * 64)
            LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
            UNSWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
            chunks = gluon.reinterpret(v_tile, v_tile.dtype, [CHUNKS, ROWS, 64], UNSWIZZLED)
            for i in range(CHUNKS):
                key = start + i * ROWS % BLOCK_N + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
                valid = key < high if PACKED else gl.load(mask.key_valid + key, key < high, 0) != 0
                chunks.index(i).store(gl.where(valid[:, None], chunks.index(i).load(LAYOUT), 0))
            gluon.fence_async_shared()
            barrier()
    return v_tile


@jit
def _named_barrier(INSTRUCTION: gl.constexpr, BARRIER: gl.constexpr, pred):
    """Emit `bar.sync` or `bar.arrive` for the consumers' 256 threads. Unlike parts/ptx.py's, it is predicated."""
    TEXT: gl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p " + INSTRUCTION + " $1, 256; } // $0"
    operands = [gl.to_tensor(BARRIER), pred.to(gl.int32)]
    gl.inline_asm_elementwise(TEXT, "=r,r,r", operands, gl.int32, is_pure=False, pack=1)


@jit
def _issue_qk(q_tile, k_buffer):
    unused = gl.zeros([WG_ROWS, BLOCK_N], gl.float32, mma_layout(BLOCK_N))
    return warpgroup_mma(q_tile, as_matrix(k_buffer).permute((1, 0)), unused, use_acc=False, is_async=True)


@jit
def _mainloop(
    q_tile, smem, q_count, kv_count, n_first, n_end, mask, scale, both_active, PACKED: gl.constexpr, WG: gl.constexpr
):
    """Attend to the KV blocks from `n_first` up to `n_end`. Return the normalised output and its `Lse`."""
    HEAD_DIM: gl.constexpr = q_tile.shape[1]
    qk = _issue_qk(q_tile, consumer_wait(smem.k_pipe, kv_count))
    gluon.tma_store_wait(0)  # the last item's O has left its Q buffer
    consumer_release(smem.q_pipe, q_count - 1, q_count > 0)
    scores = warpgroup_mma_wait(0, deps=[qk])
    consumer_release(smem.k_pipe, kv_count)
    acc, raw_max, row_sum = wgmma_softmax.init_softmax(HEAD_DIM, BLOCK_N)
    probs, raw_max, row_sum, alpha = softmax_step(_apply_mask(scores, n_first, mask), raw_max, row_sum, scale)
    p_tile = as_operand_a(probs, q_tile.dtype, HEAD_DIM)

    for n_block in range(n_first + 1, n_end):  # K runs one block ahead of V
        k_buffer = consumer_wait(smem.k_pipe, kv_count + 1)
        if HEAD_DIM == 64:
            _named_barrier("bar.sync", PINGPONG + WG, both_active)
        qk = _issue_qk(q_tile, k_buffer)
        acc = rescale_acc(acc, alpha)
        pv = warpgroup_mma(p_tile, _wait_v(smem.v_pipe, kv_count, n_block - 1, mask, PACKED), acc, is_async=True)
        if HEAD_DIM == 64:
            _named_barrier("bar.arrive", PINGPONG + 1 - WG, both_active)
        scores = warpgroup_mma_wait(1, deps=[qk])
        consumer_release(smem.k_pipe, kv_count + 1)
        probs, raw_max, row_sum, alpha = softmax_step(_apply_mask(scores, n_block, mask), raw_max, row_sum, scale)
        # This passes at once. Its branch keeps ptxas from moving the wait for PV above the softmax.
        consumer_wait(smem.v_pipe, kv_count)
        acc, _, probs = warpgroup_mma_wait(0, deps=[pv, p_tile, probs])
        consumer_release(smem.v_pipe, kv_count)
        p_tile, kv_count = as_operand_a(probs, q_tile.dtype, HEAD_DIM), kv_count + 1

    acc = rescale_acc(acc, alpha)
    pv = warpgroup_mma(p_tile, _wait_v(smem.v_pipe, kv_count, n_end - 1, mask, PACKED), acc, is_async=True)
    lse, inv_sum = wgmma_softmax.finalize_wgmma(raw_max, row_sum, scale, HEAD_DIM)
    acc, _ = warpgroup_mma_wait(0, deps=[pv, p_tile])
    consumer_release(smem.v_pipe, kv_count)
    return acc * inv_sum[:, None], lse


@jit
def _store_masked(o_tile, output, o_t, row, q_end):
    """Copy O out through registers. A TMA store would write a ragged tile over the next packed sequence."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row += gl.arange(0, WG_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    pointers = output + row.to(gl.int64) * o_t + gl.arange(0, o_tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(pointers, o_tile.load(LAYOUT), row < q_end)
    gluon.fence_async_shared()


@jit
def _epilogue(acc, lse, buffer, smem, q_count, out, sched, WG: gl.constexpr):
    """Store a whole tile's output through `buffer`, or a split's partial result to the workspace."""
    item = _read_work(smem, q_count, ITEM)
    batch, head = _read_work(smem, q_count, BATCH), _read_work(smem, q_count, HEAD)
    row, q_end = _read_work(smem, q_count, ROW) + WG * WG_ROWS, _read_work(smem, q_count, Q_END)
    offsets = gl.arange(0, WG_ROWS, lse.row_max.type.layout)
    if item < sched.whole_tiles:
        as_matrix(buffer).store(acc.to(buffer.dtype))
        gluon.fence_async_shared()
        barrier()
        if sched.cu_seqlens is not None:
            _store_masked(as_matrix(buffer), out.pointer + head.to(gl.int64) * out.o_h, out.o_t, row, q_end)
        else:
            gluon.tma_store(out.descriptor, [batch, head, row, 0], buffer)
        if out.lse is not None:
            lse_base = out.lse + batch.to(gl.int64) * out.lse_b + head.to(gl.int64) * out.lse_h
            row_lse = (lse.row_max + lse.log_sum) * out.lse_unit
            gl.store(lse_base + (row + offsets).to(gl.int64) * out.lse_t, row_lse, offsets < q_end - row)
    else:
        dim, valid = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout)), offsets < q_end - row
        index, count = item - sched.whole_tiles, sched.num_items - sched.whole_tiles
        store_partial(out.partials, index, count, acc, lse, WG * WG_ROWS + offsets, dim, valid, BLOCK_M)


@jit
def _consumer(smem, out, sched, key_valid, valid_b, scale, q_buffers, MASK: gl.constexpr, WG: gl.constexpr):
    PACKED: gl.constexpr = sched.cu_seqlens is not None
    q_count, kv_count = gl.to_tensor(0), 0
    if WG == 1:
        _named_barrier("bar.arrive", PINGPONG, q_count == 0)  # consumer 0 goes first
    consumer_wait(smem.q_pipe, q_count)
    while _read_work(smem, q_count, ITEM) < sched.num_items:
        row, q_end = _read_work(smem, q_count, ROW), _read_work(smem, q_count, Q_END)
        n_first, n_end = _read_work(smem, q_count, N_FIRST), _read_work(smem, q_count, N_END)
        both_active = row + WG_ROWS < q_end
        row += WG * WG_ROWS
        if WG > 0 and row >= q_end:  # no rows: only release the stages
            gluon.tma_store_wait(0)
            consumer_release(smem.q_pipe, q_count - 1, q_count > 0)
            for skipped in range(kv_count, kv_count + n_end - n_first):
                consumer_wait(smem.k_pipe, skipped)
                consumer_release(smem.k_pipe, skipped)
                consumer_wait(smem.v_pipe, skipped)
                consumer_release(smem.v_pipe, skipped)
        else:
            rows = row + gl.arange(0, WG_ROWS, gl.SliceLayout(1, mma_layout(BLOCK_N)))
            kv_len = _read_work(smem, q_count, KV_LEN)
            limits = kv_limit(rows, q_end, kv_len, sched, MASK) + 0 * rows  # with no mask it is a scalar
            min_limit = kv_limit(row, q_end, kv_len, sched, MASK)
            if key_valid is None:
                mask = Mask(sched.prefix_len, kv_len, min_limit, limits, None, 0, 0)
            else:
                batch = _read_work(smem, q_count, BATCH)
                padding, flags = sched.table + 1 + 2 * batch, key_valid + batch.to(gl.int64) * valid_b
                mask = Mask(sched.prefix_len, kv_len, min_limit, limits, flags, gl.load(padding), gl.load(padding + 1))
            buffer = q_buffers.index(pipeline.stage_at(smem.q_pipe, q_count))
            q_tile = as_matrix(buffer)
            acc, lse = _mainloop(q_tile, smem, q_count, kv_count, n_first, n_end, mask, scale, both_active, PACKED, WG)
            _epilogue(acc, lse, buffer, smem, q_count, out, sched, WG)
        q_count, kv_count = q_count + 1, kv_count + n_end - n_first
        consumer_wait(smem.q_pipe, q_count)
    if WG == 0:
        _named_barrier("bar.sync", PINGPONG, q_count >= 0)  # take consumer 1's last arrival
    gluon.tma_store_wait(0)


@jit(do_not_specialize=VARYING)
def attention_streaming_kernel(
    Q, K, V, K_prefix, V_prefix, OUT,
    output, o_b, o_h, o_t, lse, lse_b, lse_h, lse_t, lse_unit, workspace, table_words,
    cu_seqlens, cu_seqlens_k, key_valid, valid_b,
    tiles_per_head, whole_tiles, num_splits, num_items, heads, group, q_len, kv_len, prefix_len, num_seqs, scale,
    MASK: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    # A block of K is loaded only after the V before it, whose stage is released later; so V gets one stage more.
    q_pipe = pipeline.new_pipeline(Q, STAGES=2, CONSUMERS=2)
    k_pipe, v_pipe = pipeline.new_pipeline(K, STAGES, CONSUMERS=2), pipeline.new_pipeline(V, STAGES + 1, CONSUMERS=2)
    q_lower = gl.allocate_shared_memory(Q.dtype, q_pipe.buffers.shape, Q.layout)
    work_info = gl.allocate_shared_memory(gl.int32, [2 * INFO_WORDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    smem = SharedStorage(q_pipe, k_pipe, v_pipe, work_info)
    if MASK != NO_MASK or cu_seqlens is not None:
        gluon.griddep_wait()  # for the table
    gluon.griddep_launch_dependents()  # the merge
    sched = Schedule(
        tiles_per_head, whole_tiles, num_splits, num_items, heads, q_len, kv_len, 0 if K_prefix is None else prefix_len,
        num_seqs, workspace.to(gl.pointer_type(gl.int32)), cu_seqlens, cu_seqlens_k,
    )  # fmt: skip
    partials = workspace.to(gl.pointer_type(gl.float32)) + table_words // 4 * 4  # shows the 16-byte alignment
    out = Outputs(OUT, output, o_h, o_t, lse, lse_b, lse_h, lse_t, lse_unit, partials)
    gl.warp_specialize(
        [
            (_consumer, (smem, out, sched, key_valid, valid_b, scale, q_pipe.buffers, MASK, gl.constexpr(0))),
            (_consumer, (smem, out, sched, key_valid, valid_b, scale, q_lower, MASK, gl.constexpr(1))),
            (_producer, (Q, K, V, K_prefix, V_prefix, smem, q_lower, sched, group, MASK)),
        ],
        [4, 1],  # warps of the second consumer and of the producer
        [232, 40],  # and their registers
    )
