# mypy: allow-untyped-defs
"""Decode that never stores a dequantised value. A CTA takes 16, 32 or 64 heads of one row, 64 keys a step.

Both products are transposed, so that the tokens are wgmma's register operand and the heads its narrow side. QK and PV
each dequantise the codes for themselves. Shared memory then has room for three or four stages, and fewer heads cost
less. A row's steps may be split among a cluster, which merges through distributed shared memory.

As in `parts/ptx.py`, a scalar is a thread's own, and a tile is a tuple of them.

    barrier       arrives                                                            waits
    STARTED       in an eager start, QK's first warp, having set up the mbarriers    feeder
    full[stage]   the copies of the step's tokens                                    QK
    Q_READY       PV, having stored Q                                                QK
    SCORES_FULL   QK, having stored a step's scores and scales                       feeder
    SCORES_EMPTY  feeder, having read them                                           QK
    HANDOVER      feeder with a step's probs, and PV having ended the step before    both
    stats         every split's feeder; its Q may then be overwritten                feeder
    results       every other split's PV; SENT is for this one's                     PV
"""

from floorline.kernels.parts import ptx, ptx_cluster
from floorline.kernels.parts.ptx_gemm import allocate_shared, exit_thread
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit
from floorline.kernels.sparse_mla.epilogue import DIM, load_sink
from floorline.kernels.sparse_mla.hopper.decode.feeder import PerHead, run_feeder
from floorline.kernels.sparse_mla.hopper.decode.gather import Sources, fetch_first_indices, prefetch_lists
from floorline.kernels.sparse_mla.hopper.decode.pv import run_pv
from floorline.kernels.sparse_mla.hopper.decode.qk import run_qk, store_q
from floorline.kernels.sparse_mla.hopper.decode.storage import KEYS, STARTED
from floorline.kernels.sparse_mla.hopper.registers import st_shared
from floorline.kernels.sparse_mla.indices import (
    DECODE_VARYING,
    DIVISOR_VARYING,
    IndexList,
    PagedCache,
    Queries,
    load_lengths,
    step_range,
)

_VARYING = [*DECODE_VARYING, *DIVISOR_VARYING, *PerHead._fields, "first_row", "heads"]


@constexpr_function
def _registers(heads, role):
    """Return the registers of a thread. With the 24 of each idle warpgroup, those of a CTA add up to 512."""
    by_role = {"feeder": {16: 56, 32: 72, 64: 56}, "qk": {16: 88, 32: 120, 64: 104}, "pv": {16: 104, 32: 160, 64: 176}}
    return by_role[role][heads]


@jit
def _set_registers(ROLE: gl.constexpr, C: gl.constexpr):
    COUNT: gl.constexpr = _registers(C.heads, ROLE)
    if 128 // C.scorers < COUNT:
        ptx.setmaxnreg_inc(COUNT)
    else:
        ptx.setmaxnreg_dec(COUNT)


@jit
def _init_barriers(smem, C: gl.constexpr):
    for i in gl.static_range(gl.constexpr(C.stages)):
        ptx.mbarrier_init(smem + C.stage + i * C.stage_bytes + C.full, 128)
    if C.splits > 1:
        stats, results = smem + C.barriers, smem + C.barriers + 8
        ptx.mbarrier_init(stats, 1)
        ptx.mbarrier_init(results, 1)
        ptx_cluster.mbarrier_expect_tx(stats, 8 * C.splits * C.heads, True)
        ptx_cluster.mbarrier_expect_tx(results, 2 * DIM * C.heads // C.splits * (C.splits - 1) + 32 * C.splits, True)
        ptx_cluster.fence_mbarrier_init()


@jit
def _join_cluster(C: gl.constexpr):
    if C.splits > 1:
        ptx_cluster.cluster_arrive(True)


@jit
def _own_steps(lists, row, C: gl.constexpr):
    """Return the row's lengths, this CTA's first step, and the one after its last."""
    lengths = load_lengths(lists, row)
    first, end = step_range(lists, lengths, ptx_cluster.rank(), C.splits, KEYS)
    return lengths, first, end


@jit
def _start_together(row, lists, caches, divisors, queries, out, out_stride, heads, scale, per_head, C: gl.constexpr):
    """Run the roles, once the first indices have been asked for and the whole CTA has met."""
    smem, thread, warp = ptx.shared_base(), ptx.thread_index(), ptx.warp_index()
    if warp >> 2 == 2:
        prefetch_lists(lists, row, thread & 127)
    if thread == 0:
        _init_barriers(smem, C)
    if C.splits > 1:
        ptx.sync_warp()
    _join_cluster(C)
    lengths, first, end = _own_steps(lists, row, C)
    sources = Sources(row, lists, lengths, caches, divisors)
    if warp >> 2 == 2:
        fetch_first_indices(sources, first, smem, thread & 127, C)
    ptx.sync_cta()
    if C.scorers > 1 and warp >= 20:  # Triton launches a power of two of warps
        ptx.setmaxnreg_dec(24)
    elif warp >= 12:
        _set_registers("qk", C)
        run_qk(smem, thread, (warp >> 2) - 3, lengths, first, end, C)
    elif warp >= 8:
        _set_registers("feeder", C)
        run_feeder(sources, scale, per_head, smem, thread & 127, first, end, C)
    else:
        _set_registers("pv", C)
        head = thread & C.heads - 1
        sink_score = load_sink(per_head, gl.program_id(1) * C.heads + head)
        store_q(queries, row, heads, smem, thread, C)
        st_shared(smem + 4 * head, C.sinks, (sink_score,))
        run_pv(out + row.to(gl.int64) * out_stride, heads, smem, thread, warp, lengths, first, end, C)


@jit
def _start_eagerly(row, lists, caches, divisors, queries, out, out_stride, heads, scale, per_head, C: gl.constexpr):
    """Run the roles, each of which starts its loads before any barrier."""
    smem, thread, warp = ptx.shared_base(), ptx.thread_index(), ptx.warp_index()
    if warp >> 2 == 2:
        prefetch_lists(lists, row, thread & 127)
        lengths, first, end = _own_steps(lists, row, C)
        sources = Sources(row, lists, lengths, caches, divisors)
        fetch_first_indices(sources, first, smem, thread & 127, C)
        _join_cluster(C)
        _set_registers("feeder", C)
        ptx.named_barrier_sync(STARTED, 160)
        run_feeder(sources, scale, per_head, smem, thread & 127, first, end, C)
    elif warp < 8:
        head = thread & C.heads - 1
        sink_score = load_sink(per_head, gl.program_id(1) * C.heads + head)
        _join_cluster(C)
        store_q(queries, row, heads, smem, thread, C)
        st_shared(smem + 4 * head, C.sinks, (sink_score,))
        lengths, first, end = _own_steps(lists, row, C)
        _set_registers("pv", C)
        run_pv(out + row.to(gl.int64) * out_stride, heads, smem, thread, warp, lengths, first, end, C)
    elif C.scorers > 1 and warp >= 20:
        _join_cluster(C)
        ptx.setmaxnreg_dec(24)
    else:
        if warp == 12:
            if thread & 31 == 0:
                _init_barriers(smem, C)
            ptx.sync_warp()
            ptx.named_barrier_arrive(STARTED, 160)
        _join_cluster(C)
        lengths, first, end = _own_steps(lists, row, C)
        _set_registers("qk", C)
        run_qk(smem, thread, (warp >> 2) - 3, lengths, first, end, C)


@jit(do_not_specialize=_VARYING)
def mla_unpack_kernel(
    first_row, indices8, stride8, topk8, tokens8, length8, length_rows8,
    indices4, stride4, topk4, tokens4, length4, length_rows4,
    base8, page_size8, page_stride8, code_stride8, scale_start8, scale_stride8,
    base4, page_size4, page_stride4, code_stride4, scale_start4, scale_stride4,
    multiplier8, shift8, multiplier4, shift4, q, q_stride, q_head_stride, out, out_stride, heads, scale,
    sink, sink_heads, lse, lse_stride, lse_heads, C: gl.constexpr,
):  # fmt: skip
    lists = (
        IndexList(indices8, stride8, topk8, tokens8, length8, length_rows8),
        IndexList(indices4, stride4, topk4, tokens4, length4, length_rows4),
    )
    caches = (
        PagedCache(base8, page_size8, page_stride8, code_stride8, scale_start8, scale_stride8),
        PagedCache(base4, page_size4, page_stride4, code_stride4, scale_start4, scale_stride4),
    )
    per_head = PerHead(sink, sink_heads, lse, lse_stride, lse_heads)
    allocate_shared(C.size)
    row, queries = first_row + gl.program_id(0), Queries(q, q_stride, q_head_stride)
    divisors = ((multiplier8, shift8), (multiplier4, shift4))
    if C.eager:
        _start_eagerly(row, lists, caches, divisors, queries, out, out_stride, heads, scale, per_head, C)
    else:
        _start_together(row, lists, caches, divisors, queries, out, out_stride, heads, scale, per_head, C)
    exit_thread()  # before the barrier with which Triton 3.9 ends a cluster's kernel
