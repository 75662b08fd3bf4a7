# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The two warpgroups that compute V' P', with a channel in each row, and store the result.

A warp has a block of 64 channels, as four tiles. Lane 4g + t has channels 4g to 4g + 3 of each half of the block, and
heads 2t and 2t + 1 of every eight.
"""

from floorline.kernels.parts import ptx, ptx_cluster
from floorline.kernels.parts.ptx_cluster import mapa
from floorline.kernels.runtime.gluon import gl, jit
from floorline.kernels.sparse_mla.epilogue import DIM
from floorline.kernels.sparse_mla.hopper.decode import storage
from floorline.kernels.sparse_mla.hopper.decode.storage import BLOCKS, KEYS, key_row
from floorline.kernels.sparse_mla.hopper.decode.wgmma import descriptor, wgmma_wait, wgmma_wait_until, wgmma_x4
from floorline.kernels.sparse_mla.hopper.dequant import from_bf16, from_fp4, from_fp8
from floorline.kernels.sparse_mla.hopper.registers import ld_shared, st_async, st_shared
from floorline.kernels.sparse_mla.indices import FP4, V4, V4_SCALED, in_first_list

_ROWS = gl.constexpr((0, 9, 1, 8))  # of keys 2t, 2t + 1, 2t + 8 and 2t + 9, from that of the first


@jit
def _load_codes(stage, block, lane, K_STEP: gl.constexpr, FORMAT: gl.constexpr):
    """Return the codes of 16 keys, by half of the block and then by key."""
    ROW: gl.constexpr = storage.row_bytes(FORMAT)
    if FORMAT == FP4:  # a transposed 16-bit element is four channels, so that a word has them for two keys
        address = stage + key_row(lane & 15) * ROW + 32 * block + (lane & 16)
        codes = ptx.ldmatrix_x4(address, 16 * K_STEP * ROW, True)
    else:
        address, codes = stage + key_row(2 * (lane & 3)) * ROW + 64 * block + (lane & 28), ()
        for half in gl.static_range(2):
            for i in gl.static_range(4):
                codes += ld_shared(address, (16 * K_STEP + _ROWS[i]) * ROW + 32 * half, 1)
    return codes


@jit
def _dequantize(codes, scales, FORMAT: gl.constexpr):
    """Return the pairs for keys 2t and 2t + 1 and then for keys 2t + 8 and 2t + 9, for each half of the block."""
    pairs = ()
    for i in gl.static_range(4):
        if FORMAT == FP4:
            pairs += from_fp4(codes[i], scales[i])
        else:
            pairs += from_fp8(codes[2 * i], codes[2 * i + 1], scales[i])
    return pairs


@jit
def _load_rope(stage, lane, K_STEP: gl.constexpr):
    ROW: gl.constexpr = storage.row_bytes(V4)
    address, pairs = stage + key_row(2 * (lane & 3)) * ROW + 2 * (lane & 28), ()
    for i in gl.static_range(4):
        words = ()
        for e in gl.static_range(2):
            words += ld_shared(address, (16 * K_STEP + _ROWS[i % 2 * 2 + e]) * ROW + V4_SCALED + i // 2 * 64, 2)
        pairs += from_bf16(words)
    return pairs


@jit
def _accumulate(acc, probs, stage, block, lane, FORMAT: gl.constexpr, C: gl.constexpr):
    lane = ptx.fresh(lane)
    table, b = stage + C.scales + 128 * block + (lane >> 4) * 64 + (lane & 3) * 16, descriptor(probs)
    codes, scales = _load_codes(stage, block, lane, 0, FORMAT), ld_shared(table, 0, 4)
    for k in gl.static_range(4):
        if FORMAT == V4 and block == BLOCKS - 1:
            pairs = _load_rope(stage, lane, k)
        else:
            pairs = _dequantize(codes, scales, FORMAT)
        if k < 3:
            codes, scales = _load_codes(stage, block, lane, k + 1, FORMAT), ld_shared(table, 1024 * (k + 1), 4)
        a = ()
        for i in gl.static_range(0, 16, 8):
            for j in gl.static_range(i, i + 4, 2):
                a += (pairs[j], pairs[j + 1], pairs[j + 4], pairs[j + 5])
        acc = wgmma_x4(acc, a, b, 32 * k, C.heads, 4)
        if k < 3:
            wgmma_wait_until(0)  # other warps fill the gap, so one set of A registers is enough
    return wgmma_wait(acc)


@jit
def _scale_heads(acc, factors, HEADS: gl.constexpr):
    """Multiply by each head's factor. `factors` is the address of the thread's first."""
    by_head = ()
    for n in gl.static_range(HEADS // 8):
        by_head += ld_shared(factors, 32 * n, 2, gl.float32)
    scaled = ()
    for i in gl.static_range(len(acc)):
        scaled += (acc[i] * by_head[i % (HEADS // 2) // 4 * 2 + i % 2],)
    return scaled


@jit
def _head_values(acc, INDEX: gl.constexpr):
    """Return the thread's eight channels of its INDEX-th head."""
    TILE: gl.constexpr = len(acc) // 4
    values = ()
    for i in gl.static_range(8):
        values += (acc[i // 2 * TILE + i % 2 * 2 + INDEX // 2 * 4 + INDEX % 2],)
    return values


@jit
def _store_head(values, index, target, heads_left):
    head = (index >> 1) * 8 + (index & 1)
    for half in gl.static_range(2):
        run = values[4 * half : 4 * half + 4]
        words = ptx.cvt_bf16x2(run[0], run[1]), ptx.cvt_bf16x2(run[2], run[3])
        ptx.st_global(target + (head * DIM + 32 * half), words, head < heads_left)


@jit
def _block_exponent(acc):
    """Return the biased exponent of the warp's largest magnitude, kept where both of its powers are normal."""
    even, odd = gl.abs(acc[0]), gl.abs(acc[1])
    for i in gl.static_range(2, len(acc), 2):
        even, odd = gl.maximum(even, gl.abs(acc[i])), gl.maximum(odd, gl.abs(acc[i + 1]))
    bits = gl.maximum(even, odd).to(gl.int32, bitcast=True)
    largest = gl.inline_asm_elementwise("redux.sync.max.s32 $0, $1, -1;", "=r,r", [bits], gl.int32, False, 1)
    return gl.maximum(largest >> 23, 15)


@jit
def _power_of_2(biased):
    return (biased << 23).to(gl.float32, bitcast=True)


@jit
def _sum_splits(acc, smem, block, lane, target, heads_left, C: gl.constexpr):
    """Deal the warps' heads out among the cluster, and sum and store this CTA's share, in a fixed order.

    An SM sends only about 24 bytes a cycle, so values travel as fp16, each block scaled by its own power of two.
    """
    SPLITS: gl.constexpr = C.splits
    OWN: gl.constexpr = C.heads // 4
    inbox, barrier, rank = smem + C.q + 16 * lane, smem + C.barriers + 8, ptx_cluster.rank()
    exponent, packed = _block_exponent(acc), ()
    for i in gl.static_range(OWN):
        values, power = _head_values(acc, i), _power_of_2(268 - exponent)  # brings the largest to 2^14
        for j in gl.static_range(0, 8, 2):
            pair = [values[j] * power, values[j + 1] * power]
            packed += (gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", pair, gl.int32, True, 1),)
    ptx_cluster.cluster_wait()
    storage.hand_over(False)
    inbox += 512 * (block * OWN & -SPLITS)  # has a slot for each split of each head that the warp sums
    first_owner = block * OWN & SPLITS - 1
    for i in gl.static_range(min(SPLITS, OWN)):
        if first_owner + i == rank:
            for j in gl.static_range(i, OWN, SPLITS):
                st_shared(inbox + 512 * rank, 512 * (j - i), packed[4 * j : 4 * j + 4])
        else:
            slot, remote = mapa(inbox + 512 * rank, first_owner + i), mapa(barrier, first_owner + i)
            for j in gl.static_range(i, OWN, SPLITS):
                st_async(slot + 512 * (j - i), packed[4 * j : 4 * j + 4], remote)
    if lane < SPLITS:
        inverse = _power_of_2(exponent - 14)
        st_async(mapa(smem + C.powers + 32 * rank + 4 * block, lane), (inverse,), mapa(barrier, lane))
    ptx.named_barrier_sync(storage.SENT, 256)
    ptx.mbarrier_wait(barrier, 0)
    if SPLITS <= OWN or first_owner == rank & -OWN:
        for first in range(0, OWN, SPLITS):
            index, total = first + (rank & OWN - 1), ptx.zeros(8)
            head = (index >> 1) * 8 + (index & 1) + 2 * (lane & 3)
            for split in gl.static_range(SPLITS):
                words = ld_shared(inbox + 512 * first, 512 * split, 4)
                (weight,) = ld_shared(smem + C.weights + 4 * head, 4 * C.heads * split, 1, gl.float32)
                weight *= ld_shared(smem + C.powers + 4 * block, 32 * split, 1, gl.float32)[0]
                sums = ()
                for j in gl.static_range(8):
                    half = (words[j // 2] >> 16 * (j % 2)).to(gl.int16).to(gl.float16, bitcast=True)
                    sums += (total[j] + half.to(gl.float32) * weight,)
                total = sums
            _store_head(total, index, target, heads_left)


@jit
def run_pv(out, heads, smem, thread, block, lengths, first, end, C: gl.constexpr):
    lane, acc, stage = thread & 31, ptx.zeros(2 * C.heads), smem + C.stage
    for step in range(first, end):
        probs = smem + (step & 1) * (128 * C.heads)
        if storage.hand_over(False):
            acc = _scale_heads(acc, smem + C.alphas + 8 * (lane & 3) + (step & 1) * (4 * C.heads), C.heads)
        ptx.fence_proxy_async()
        if C.first == C.second or in_first_list(lengths, step, KEYS):
            acc = _accumulate(acc, probs, stage, block, lane, C.first, C)
        else:
            acc = _accumulate(acc, probs, stage, block, lane, C.second, C)
        stage = storage.next_stage(stage, smem, C)
    head = gl.program_id(1) * C.heads + 2 * (lane & 3)
    target = out + (head * DIM + 64 * block + (lane & 28))
    if C.splits > 1:
        _sum_splits(acc, smem, block, lane, target, heads - head, C)
    else:
        storage.hand_over(False)
        acc = _scale_heads(acc, smem + C.weights + 8 * (lane & 3), C.heads)
        for i in gl.static_range(len(acc) // 8):
            _store_head(_head_values(acc, i), i, target, heads - head)
