"""Persistent, warp-specialised kernels."""

from typing import Any

from floorline.kernels.runtime.gluon import (
    barrier,
    blocks,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    release_next_kernel,
    wait_for_previous_kernel,
)
from floorline.kernels.sparse_mla.trace import dump, wall
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.sparse_mla.feeds import UNIT, _along, gather, unpack
from floorline.kernels.sparse_mla.lists import (
    CACHE_VARYING,
    LIST_VARYING,
    Cache,
    Entries,
    decode_arguments,
    list_arguments,
    varying,
)
from floorline.kernels.sparse_mla.plan import Plan, Problem, head_tiles, row_programs
from floorline.kernels.sparse_mla.products import TILE, Shared, fetch_queries, follow, lead
from floorline.kernels.sparse_mla.results import (
    HALF,
    RESULT_VARYING,
    Results,
    merge_launch,
    merge_splits,
    partials,
    result_arguments,
    scale_argument,
)


@jit
def _barriers(COUNT: gl.constexpr):
    return gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())


@jit
def _shared_memory(q, rows, LEFT_ARRIVALS: gl.constexpr, RIGHT_ARRIVALS: gl.constexpr):
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    queries = gl.allocate_shared_memory(gl.bfloat16, [2, TILE, HALF], SWIZZLED)
    keys = gl.allocate_shared_memory(gl.bfloat16, [4, TILE, HALF], SWIZZLED)
    passed = gl.allocate_shared_memory(gl.bfloat16, [TILE, TILE], SWIZZLED)
    biases = gl.allocate_shared_memory(gl.float32, [4, TILE], PLAIN)
    factors = gl.allocate_shared_memory(gl.float32, [4, TILE], PLAIN)
    remaining = gl.allocate_shared_memory(gl.int32, [4, 1], PLAIN)
    full, free, ready, q_full, staged = _barriers(4), _barriers(4), _barriers(2), _barriers(1).index(0), _barriers(2)
    mbarrier.init(q_full, count=1)
    for i in gl.static_range(4):
        mbarrier.init(full.index(i), count=RIGHT_ARRIVALS if i % 2 else LEFT_ARRIVALS)
        mbarrier.init(free.index(i), count=1)
    for i in gl.static_range(2):
        mbarrier.init(ready.index(i), count=1)
        mbarrier.init(staged.index(i), count=1)
    fence_async_shared()
    fetch_queries(q, queries, q_full, gl.program_id(0), rows)
    return Shared(queries, keys, passed, biases, factors, full, free, ready, q_full, staged, remaining)


@jit(do_not_specialize=[*LIST_VARYING, *RESULT_VARYING])
def mla_gather_kernel(
    q, out, q_base, q_stride, q_head_stride, kv, kv_stride, indices, stride, width, tokens, length, lengths,
    scale, rows, heads, programs, splits, sink, sink_heads, lse, lse_stride, lse_heads,
    max_logits, max_stride, max_heads, workspace, DELAY: gl.constexpr, TWEAK: gl.constexpr,
):  # fmt: skip
    wall(0, TWEAK)
    shared, lists = _shared_memory(q, rows, 129, 128), (Entries(indices, stride, width, tokens, length, lengths),)
    results = Results(
        rows,
        heads,
        programs,
        splits,
        sink,
        sink_heads,
        lse,
        lse_stride,
        lse_heads,
        max_logits,
        max_stride,
        max_heads,
        workspace,
    )
    gl.warp_specialize(
        [
            (lead, (q, shared, results, scale, gl.constexpr(1.0), gl.constexpr(False), DELAY, gl.constexpr(0), TWEAK)),
            (follow, (out, shared, results, gl.constexpr(False), TWEAK)),
            (gather, (kv, kv_stride * 8, (q_base, q_stride, q_head_stride), shared, lists, results, TWEAK)),
        ],
        [4, 4],
        [184, 80],
    )
    dump(q_base, TWEAK)


@jit(do_not_specialize=[*varying(LIST_VARYING + CACHE_VARYING), *RESULT_VARYING])
def mla_unpack_kernel(
    q, out, q_base, q_stride, q_head_stride,
    indices8, stride8, width8, tokens8, length8, lengths8, indices4, stride4, width4, tokens4, length4, lengths4,
    cache8, page_size8, page_stride8, code_stride8, scale_start8, scale_stride8,
    cache4, page_size4, page_stride4, code_stride4, scale_start4, scale_stride4,
    scale, rows, heads, programs, splits, sink, sink_heads, lse, lse_stride, lse_heads,
    max_logits, max_stride, max_heads, workspace, DELAY: gl.constexpr, TWEAK: gl.constexpr, FENCE: gl.constexpr,
):  # fmt: skip
    release_next_kernel()
    wall(0, TWEAK)
    shared = _shared_memory(q, rows, 1, 1)
    staging = (
        gl.allocate_shared_memory(gl.int32, [TILE, 64], gl.SwizzledSharedLayout(4, 1, 8, [1, 0])),
        gl.allocate_shared_memory(gl.int32, [TILE, 8], gl.SwizzledSharedLayout(4, 4, 2, [1, 0])),
    )
    lists = (
        Entries(indices8, stride8, width8, tokens8, length8, lengths8),
        Entries(indices4, stride4, width4, tokens4, length4, lengths4),
    )
    caches = (
        Cache(cache8, page_size8, page_stride8, code_stride8, scale_start8, scale_stride8),
        Cache(cache4, page_size4, page_stride4, code_stride4, scale_start4, scale_stride4),
    )
    results = Results(
        rows,
        heads,
        programs,
        splits,
        sink,
        sink_heads,
        lse,
        lse_stride,
        lse_heads,
        max_logits,
        max_stride,
        max_heads,
        workspace,
    )
    gl.warp_specialize(
        [
            (lead, (q, shared, results, scale, UNIT, gl.constexpr(True), DELAY, FENCE, TWEAK)),
            (follow, (out, shared, results, gl.constexpr(True), TWEAK)),
            (unpack, (caches, (q_base, q_stride, q_head_stride), staging, shared, lists, results, FENCE, TWEAK)),
        ],
        [4, 4],
        [168, 120],
    )
    dump(q_base, TWEAK)


@jit(do_not_specialize=RESULT_VARYING)
def mla_overlapped_merge_kernel(
    out,
    out_stride,
    rows,
    heads,
    programs,
    splits,
    sink,
    sink_heads,
    lse,
    lse_stride,
    lse_heads,
    max_logits,
    max_stride,
    max_heads,
    workspace,
    SPLITS: gl.constexpr,
    LINES: gl.constexpr,
):
    """Waits on the idle SMs while the splits run. A thread holds all the splits of its channels."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 1, 32], [1, 4, 1], [2, 1, 0])
    split, line = _along(SPLITS, 0, LAYOUT), gl.program_id(1) * LINES + _along(LINES, 1, LAYOUT)
    wait_for_previous_kernel()
    results = Results(
        rows,
        heads,
        programs,
        splits,
        sink,
        sink_heads,
        lse,
        lse_stride,
        lse_heads,
        max_logits,
        max_stride,
        max_heads,
        workspace,
    )
    merge_splits(out, out_stride, results, split, line, _along(HALF, 2, LAYOUT))


def attend(problem: Problem, plan: Plan, t: Any) -> Launch:
    tiles, target = head_tiles(problem, plan), t.output if plan.splits == 1 else partials(problem, plan, t)
    grid = (row_programs(problem, plan), tiles, plan.splits)
    common = (*(blocks(each, 1, TILE.value, HALF.value) for each in (t.q, target)), t.q, *t.q.strides[:2])
    results = (scale_argument(t), *result_arguments(problem, plan, t))
    if problem.packed:
        return Launch(
            mla_unpack_kernel,
            grid,
            (*common, *decode_arguments(t, 16), *results, plan.delay, plan.tweak, plan.fence),
            {"num_warps": 4},
        )
    entries = list_arguments(t.indices, t.length, t.kv.shape[0])
    if plan.ring:
        from floorline.kernels.sparse_mla.ring import mla_ring_kernel

        return Launch(
            mla_ring_kernel,
            grid,
            (
                common[1],
                t.q,
                t.q.strides[0] // 8,
                t.q.strides[1] // 8,
                t.kv,
                t.kv.strides[0] // 8,
                *entries,
                *results,
                plan.delay, plan.tweak, plan.ring,
            ),
            {"num_warps": 4},
        )
    return Launch(
        mla_gather_kernel, grid, (*common, t.kv, t.kv.strides[0] // 8, *entries, *results, plan.delay, plan.tweak), {"num_warps": 4}
    )


def merge(problem: Problem, plan: Plan, t: Any) -> Launch:
    options = {"num_warps": 4, "launch_pdl": True, "maxnreg": 168}
    return Launch(mla_overlapped_merge_kernel, *merge_launch(problem, plan, t), options)
