# mypy: allow-untyped-defs, disable-error-code="assignment"
"""K Q', with a key in each row. One warpgroup computes it, or two that each take half of the channels.

A thread has keys 2g and 2g + 1 of its warp's 16, and channels 16t to 16t + 15 of each block, where its lane is 4g + t.
Dequantising pairs channel i with i + 4, so `store_q` puts Q in that order.
"""

from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit
from floorline.kernels.sparse_mla.hopper.decode import storage
from floorline.kernels.sparse_mla.hopper.decode.storage import BLOCKS, KEYS, SCORE_ROW
from floorline.kernels.sparse_mla.hopper.decode.wgmma import descriptor, wgmma_wait, wgmma_wait_until, wgmma_x4
from floorline.kernels.sparse_mla.hopper.dequant import convert_scales, from_bf16, from_fp4, from_fp8, spread
from floorline.kernels.sparse_mla.hopper.registers import ld_shared, ld_shared_u8, st_shared
from floorline.kernels.sparse_mla.indices import FP4, FP8, V4, V4_SCALED, in_first_list


@jit
def store_q(q, row, heads, smem, thread, C: gl.constexpr):
    """Copy Q into shared memory with 256 threads, eight of them for a head's block. Absent heads get zeros."""
    SHARES: gl.constexpr = 2 if C.heads == 16 else 1  # of a head's blocks
    chunk, local, share = thread & 7, thread >> 3 & min(C.heads, 32) - 1, (thread >> 7) * (SHARES - 1)
    loaded = ()
    for batch in gl.static_range(0, gl.constexpr(C.heads), 32):
        head = gl.program_id(1) * C.heads + batch + local
        source = q.base + row.to(gl.int64) * q.row_stride + head.to(gl.int64) * q.head_stride
        source += 256 * share + 8 * chunk
        for block in gl.static_range(BLOCKS // SHARES):
            loaded += (ptx.ld_global_v4(source + 64 * block, head < heads, ".L1::no_allocate"),)
    start = smem + C.q + share * (4 * C.heads * 128) + 4 * (chunk >> 1)
    for i in gl.static_range(len(loaded)):
        pairs = from_bf16(loaded[i])
        for j in gl.static_range(4):
            target = start + ptx.swizzle_128b(local, 4 * (chunk & 1) + j)
            st_shared(target, (i % BLOCKS * C.heads + i // BLOCKS * 32) * 128, (pairs[j],))
    ptx.named_barrier_arrive(storage.Q_READY, 256 + 128 * C.scorers)


@jit
def _load_codes(rows, BLOCK: gl.constexpr, FORMAT: gl.constexpr):
    WORDS: gl.constexpr = 2 if FORMAT == FP4 else 4
    return ld_shared(rows[0], 16 * WORDS * BLOCK, WORDS), ld_shared(rows[1], 16 * WORDS * BLOCK, WORDS)


@jit
def _dequantize(codes, scale, FORMAT: gl.constexpr):
    if FORMAT == FP4:
        return from_fp4(codes[0], scale) + from_fp4(codes[1], scale)
    else:
        return from_fp8(codes[0], codes[1], scale) + from_fp8(codes[2], codes[3], scale)


@jit
def _load_rope(row):
    return from_bf16(ld_shared(row, V4_SCALED, 4)) + from_bf16(ld_shared(row, V4_SCALED + 16, 4))


@jit
def _scores(smem, stage, thread, first_block, FORMAT: gl.constexpr, C: gl.constexpr):
    """Return a step's products, and leave its converted scales for PV."""
    OWN: gl.constexpr = BLOCKS // C.scorers
    CODES: gl.constexpr = storage.code_bytes(FORMAT)
    GROUPS: gl.constexpr = 4 if FORMAT == FP4 else 2 if FORMAT == FP8 else 1  # of a block
    thread = ptx.fresh(thread)
    pair, t = thread >> 2 & 31, thread & 3
    even = stage + storage.key_row(2 * pair) * storage.row_bytes(FORMAT)
    odd = stage + storage.key_row(2 * pair + 1) * storage.row_bytes(FORMAT)
    group, byte = GROUPS * first_block + (GROUPS * t >> 2), (4 * first_block + t) * (8 if FORMAT == FP4 else 16)
    # The table is [16 keys, block, odd group, pair % 4, group // 2, pair // 4]: a thread of PV reads 16 bytes.
    table = stage + C.scales + (pair >> 3) * 1024 + 128 * first_block
    table += (t & 1) * 64 + (pair & 3) * 16 + (t >> 1) * 8 + (pair & 4)
    b, acc = descriptor(smem + C.q + first_block * (128 * C.heads)), ()
    codes, scales = _load_codes((even + byte, odd + byte), 0, FORMAT), ()
    for i in gl.static_range(OWN):
        low = ld_shared_u8(even + group, CODES + GROUPS * i)
        scales += (convert_scales(low, ld_shared_u8(odd + group, CODES + GROUPS * i), FORMAT),)
    for i in gl.static_range(OWN):
        scale = spread(scales[i])
        st_shared(table, 128 * i, (scales[i],))
        if FORMAT == V4 and i == OWN - 1 and first_block == BLOCKS - OWN:
            x, y = _load_rope(even + 32 * t), _load_rope(odd + 32 * t)
        else:
            x, y = _dequantize(codes[0], scale[0], FORMAT), _dequantize(codes[1], scale[1], FORMAT)
        if i + 1 < OWN:
            codes = _load_codes((even + byte, odd + byte), i + 1, FORMAT)
        a = ()
        for j in gl.static_range(8):
            a += (x[j], y[j])
        acc = wgmma_x4(acc, a, b, i * C.heads * 128, C.heads, 1)
        if i + 1 < OWN:
            wgmma_wait_until(1)
    return wgmma_wait(acc)


@jit
def run_qk(smem, thread, scorer, lengths, first, end, C: gl.constexpr):
    first_block = scorer * (BLOCKS // C.scorers) if C.scorers > 1 else 0
    target = smem + C.scores + (scorer * C.heads + 2 * (thread & 3)) * SCORE_ROW + 8 * (thread >> 2 & 31)
    ptx.named_barrier_sync(storage.Q_READY, 256 + 128 * C.scorers)
    ptx.fence_proxy_async()
    stage, phase = smem + C.stage, 0
    for step in range(first, end):
        ptx.mbarrier_wait(stage + C.full, phase)
        if C.first == C.second or in_first_list(lengths, step, KEYS):
            acc = _scores(smem, stage, thread, first_block, C.first, C)
        else:
            acc = _scores(smem, stage, thread, first_block, C.second, C)
        if step > first:
            ptx.named_barrier_sync(storage.SCORES_EMPTY, 128 + 128 * C.scorers)
        for n in gl.static_range(gl.constexpr(C.heads // 8)):
            for e in gl.static_range(2):
                st_shared(target, (8 * n + e) * SCORE_ROW, (acc[4 * n + e], acc[4 * n + 2 + e]))
        ptx.named_barrier_arrive(storage.SCORES_FULL, 128 + 128 * C.scorers)
        stage = storage.next_stage(stage, smem, C)
        phase ^= (stage == smem + C.stage).to(gl.int32)
