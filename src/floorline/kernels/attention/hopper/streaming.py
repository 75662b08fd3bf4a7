# mypy: allow-untyped-defs
"""FlashAttention-3's forward pass: a persistent, warp-specialised kernel that streams K and V past a tile of queries.

It serves `attention`, `block_causal_attention` and `gqa_prefill`. One to three consumer warpgroups own 64 rows each
(`consumer.py`). A consumer issues a block's QK^T and the last block's PV together, and starts the softmax while PV is
in flight. A producer warpgroup picks the work items (`scheduler.py`), and keeps three pipelines full (`producer.py`).
The code is written for one thread, on `parts/wgmma.py`, so that tiles need not be powers of two.

    q.full, k.full, v.full   each loading warp arrives, and its copies complete it; consumers wait
    q.empty                  each consumer warp arrives after its last QK^T or, if O leaves through Q's buffer, when its
                             store has read that; the producer waits
    k.empty, v.empty         each consumer warp arrives when its product has retired; the producer waits
    PINGPONG + c             consumer c waits before it issues its wgmmas; the one before arrives after issuing its own
    PRODUCERS                the producer's warps meet twice, to share an item that one drew from the counter
"""

from floorline.kernels.attention.hopper.consumer import Outputs, Scoring, consume
from floorline.kernels.attention.hopper.dequantize import Scales
from floorline.kernels.attention.hopper.kv_loads import Keys, Side
from floorline.kernels.attention.hopper.producer import produce
from floorline.kernels.attention.hopper.scheduler import Divisor, Schedule
from floorline.kernels.parts import ptx, wgmma
from floorline.kernels.runtime import gluon
from floorline.kernels.runtime.gluon import gl, jit

NAME = gl.constexpr("attention_streaming_kernel")
# The kernel gains nothing from knowing that a size is 1 or a multiple of 16, so one binary serves every layout.
UNSPECIALISED = (
    *(f"{tensor}_{axis}" for tensor in ("o", "lse", "k", "v", "kp", "vp", "ks", "vs") for axis in "bht"),
    *(form + name for name in ("num_splits", "section", "m_blocks", "packs", "group") for form in ("", "by_")),
    *("table_words", "partials_word", "lses_word", "whole_tiles", "split_tiles", "q_len", "kv_len"),
    *("prefix_len", "num_seqs", "causal", "dynamic", "window", "valid_b", "table_stride", "num_pages"),
)


@jit
def _init_barriers(WARP: gl.constexpr, ARRIVALS: gl.constexpr, PIPE: gl.constexpr, C: gl.constexpr):
    if ptx.thread_index() == 32 * WARP:
        for stage in gl.static_range(PIPE.stages):
            ptx.mbarrier_init(ptx.shared_base() + PIPE.full + 8 * stage, ARRIVALS)
            ptx.mbarrier_init(ptx.shared_base() + PIPE.empty + 8 * stage, C.rows // 16)


@jit
def _write_ones(C: gl.constexpr):
    """Put 8 columns of ones after the channels of each stage of V, where no load writes. PV then sums the probs."""
    ONES: gl.constexpr = 0x3F803F80 if C.dtype == "bf16" else 0x3C003C00
    CHUNK: gl.constexpr = 2 * C.v_size // C.row_bytes
    row, ones = ptx.thread_index(), gl.to_tensor(ONES)
    offset = CHUNK * C.keys * C.row_bytes + wgmma.swizzled(row * C.row_bytes + 2 * C.v_size % C.row_bytes, C.row_bytes)
    for stage in gl.static_range(C.v.stages):
        target = ptx.shared_base() + C.v.buffers + stage * C.v.stage_bytes + offset
        ptx.st_shared_v4(target, (ones, ones, ones, ones), row < C.keys)
    ptx.fence_proxy_async()


@jit
def _producer(sched, keys, C: gl.constexpr):
    produce(wgmma.tensor_map(NAME, 0), sched, keys, C)


@jit
def _consumer(scoring, out, C: gl.constexpr):
    consume(scoring, out, wgmma.tensor_map(NAME, 1), C)


@jit(do_not_specialize=UNSPECIALISED)
def attention_streaming_kernel(
    Q, OUT, K, V, K_prefix, V_prefix,
    output, o_b, o_h, o_t, lse, lse_b, lse_h, lse_t, lse_unit, workspace, table_words,
    num_splits, by_num_splits, section, by_section, m_blocks, by_m_blocks, packs, by_packs, group, by_group,
    partials_word, lses_word, whole_tiles, split_tiles, q_len, kv_len, prefix_len, num_seqs, causal, dynamic,
    scale, sink, window, cap_scale, k, k_b, k_h, k_t, v, v_b, v_h, v_t,
    k_prefix, kp_b, kp_h, kp_t, v_prefix, vp_b, vp_h, vp_t,
    cu_seqlens, cu_seqlens_k, key_valid, valid_b, seq_lens, page_table, kv_indptr, table_stride, num_pages, first_key,
    k_scale, ks_b, ks_t, ks_h, v_scale, vs_b, vs_t, vs_h, dropped,
    C: gl.constexpr,
):  # fmt: skip
    smem = gl.allocate_shared_memory(gl.int32, [C.smem_bytes // 128, 1, 32], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    # One store goes through Gluon, which otherwise sees no use of shared memory and declares none.
    smem.index(C.smem_bytes // 128 - 1).store(
        gl.zeros([1, 32], gl.int32, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    )
    for index in gl.static_range(2 if K is None else 4):
        wgmma.prefetch_tensor_map(wgmma.tensor_map(NAME, index))
    _init_barriers(0, 1, C.q, C)
    _init_barriers(1, 1 if C.box_keys else 4, C.k, C)
    _init_barriers(2, 1 if C.box_keys else 4, C.v, C)
    if C.summed_by_pv:
        _write_ones(C)
    if C.block_causal or dynamic == 0:  # else the kernel before only sets the counter, and no earlier one still runs
        gluon.griddep_wait()
    gluon.griddep_launch_dependents()  # the merge

    table = workspace.to(gl.pointer_type(gl.int32))
    sched = Schedule(
        whole_tiles, split_tiles, Divisor(num_splits, by_num_splits), Divisor(section, by_section),
        Divisor(m_blocks, by_m_blocks), Divisor(packs, by_packs), Divisor(group, by_group), q_len, kv_len,
        0 if v_prefix is None else prefix_len, num_seqs, causal, window, dynamic, table, table + 1, table + table_words,
        cu_seqlens, cu_seqlens_k, seq_lens, kv_indptr, table_stride, first_key,
    )  # fmt: skip
    keys = Keys(
        Side(0 if K is None else wgmma.tensor_map(NAME, 2), k, k_b, k_h, k_t),
        Side(0 if V is None else wgmma.tensor_map(NAME, 3), v, v_b, v_h, v_t),
        Side(0 if K_prefix is None else wgmma.tensor_map(NAME, 4), k_prefix, kp_b, kp_h, kp_t),
        Side(0 if V_prefix is None else wgmma.tensor_map(NAME, 5), v_prefix, vp_b, vp_h, vp_t),
        key_valid, valid_b, page_table, num_pages,
        Scales(k_scale, ks_b, ks_t, ks_h), Scales(v_scale, vs_b, vs_t, vs_h), dropped,
    )  # fmt: skip
    scoring = Scoring(scale, cap_scale, window, sink, table + 1)
    out = Outputs(output, o_b, o_h, o_t, lse, lse_b, lse_h, lse_t, lse_unit, workspace, partials_word, lses_word)
    REGISTERS: gl.constexpr = C.consumer_registers
    if C.rows == 192:  # a partition's warps must be a power of two
        gl.warp_specialize(
            [(_producer, (sched, keys, C)), (_consumer, (scoring, out, C)), (_consumer, (scoring, out, C))],
            [8, 4],
            [REGISTERS, REGISTERS],
        )
    else:
        gl.warp_specialize([(_producer, (sched, keys, C)), (_consumer, (scoring, out, C))], [C.rows // 16], [REGISTERS])
    smem._keep_alive()
