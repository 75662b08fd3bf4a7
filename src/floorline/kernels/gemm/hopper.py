"""A persistent, warp-specialised kernel for products of several waves.

A 128 x 256 x 64 step is 1024 cycles of tensor-core work and takes in 48 KiB, three quarters of what an SM can, so the
kernel is bound by the tensor cores, and then by the power limit. One producer warp keeps the stages full across tile
boundaries, so the next tile's operands arrive during this one's epilogue. Each consumer warpgroup owns 64 rows.

    full[s]   the producer expects a stage's bytes, and TMA completes it; consumers wait
    free[s]   each consumer arrives when its products on that stage have retired; the producer waits
"""

from typing import Any

import torch

from floorline.kernels.gemm.plan import Plan, Problem
from floorline.kernels.parts.tiles import grouped_tile, slid_start
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.gluon import (
    TensorDescriptor,
    barrier,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.slot import Slot


@jit
def _next(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@jit
def _previous(stage, STAGES: gl.constexpr):
    return gl.where(stage == 0, STAGES - 1, stage - 1)


@jit
def _produce(A, B, ring, M, N: gl.constexpr, K: gl.constexpr, GROUP: gl.constexpr, SKIP: gl.constexpr):
    a_tiles, b_tiles, full, free = ring
    STAGES: gl.constexpr = b_tiles.shape[0]
    COLUMNS: gl.constexpr = b_tiles.shape[1]
    CONSUMERS: gl.constexpr = a_tiles.shape[0] // STAGES
    row_tiles, column_tiles = gl.cdiv(M, 64 * CONSUMERS), (N + COLUMNS - 1) // COLUMNS
    stage, phase = 0, 1  # waiting on the phase before a barrier's first passes at once
    for tile in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        row_tile, column_tile = grouped_tile(tile, row_tiles, column_tiles, GROUP)
        for k in range(0, K, b_tiles.shape[2]):
            mbarrier.wait(free.index(stage), phase)
            arrived = full.index(stage)
            mbarrier.expect(arrived, CONSUMERS * A.block_type.nbytes + B.block_type.nbytes)
            tma_load(B, [column_tile * COLUMNS, k], arrived, b_tiles.index(stage))
            for i in gl.static_range(CONSUMERS):
                row = slid_start(row_tile * CONSUMERS + i, M, 64)
                tma_load(A, [row, k], arrived, a_tiles.index(stage * CONSUMERS + i))
            stage, phase = _next(stage, phase, STAGES)


@jit
def _halves(values):
    return values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()


@jit
def _put(C, buffer, values, row, column, PENDING: gl.constexpr):
    tma_store_wait(PENDING)
    barrier()
    buffer.store(values)
    fence_async_shared()
    barrier()
    tma_store(C, [row, column], buffer)


@jit
def _consume(
    C, ring, staging, M, N: gl.constexpr, K: gl.constexpr, GROUP: gl.constexpr, SKIP: gl.constexpr, WHICH: gl.constexpr
):
    a_tiles, b_tiles, full, free = ring
    STAGES: gl.constexpr = b_tiles.shape[0]
    COLUMNS: gl.constexpr = b_tiles.shape[1]
    CONSUMERS: gl.constexpr = a_tiles.shape[0] // STAGES
    PIECE: gl.constexpr = staging.shape[2]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    row_tiles, column_tiles = gl.cdiv(M, 64 * CONSUMERS), (N + COLUMNS - 1) // COLUMNS
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        row_tile, column_tile = grouped_tile(tile, row_tiles, column_tiles, GROUP)
        row, column = slid_start(row_tile * CONSUMERS + WHICH, M, 64), column_tile * COLUMNS
        if (SKIP and WHICH > 0) and (row_tile * CONSUMERS + WHICH) * 64 >= M:
            for _ in range(0, K, b_tiles.shape[2]):
                mbarrier.wait(full.index(stage), phase)
                mbarrier.arrive(free.index(stage))
                stage, phase = _next(stage, phase, STAGES)
        else:
            total = gl.zeros((64, COLUMNS), gl.float32, layout)
            for k in range(0, K, b_tiles.shape[2]):
                mbarrier.wait(full.index(stage), phase)
                a, b = a_tiles.index(stage * CONSUMERS + WHICH), b_tiles.index(stage).permute((1, 0))
                total = warpgroup_mma_wait(1, deps=[warpgroup_mma(a, b, total, is_async=True)])
                mbarrier.arrive(free.index(_previous(stage, STAGES)), pred=k > 0)
                stage, phase = _next(stage, phase, STAGES)
            total = warpgroup_mma_wait(0, deps=[total])
            mbarrier.arrive(free.index(_previous(stage, STAGES)))
            if PIECE == COLUMNS:
                _put(C, staging.index(WHICH), total.to(C.dtype), row, column, 0)
            else:
                halves = _halves(total.to(C.dtype))
                for i in gl.static_range(2):
                    quarters = _halves(halves[i])
                    for j in gl.static_range(2):
                        _put(C, staging.index(2 * WHICH + j), quarters[j], row, column + (2 * i + j) * PIECE, 1)
    tma_store_wait(0)


@jit(do_not_specialize=["M"])
def gemm_persistent_kernel(
    A, B, C, M, N: gl.constexpr, K: gl.constexpr, STAGES: gl.constexpr, CONSUMERS: gl.constexpr,
    GROUP: gl.constexpr, SKIP: gl.constexpr, BUFFERS: gl.constexpr,
):  # fmt: skip
    a_tiles = gl.allocate_shared_memory(A.dtype, [STAGES * CONSUMERS] + A.block_type.shape, A.layout)
    b_tiles = gl.allocate_shared_memory(B.dtype, [STAGES] + B.block_type.shape, B.layout)
    staging = gl.allocate_shared_memory(C.dtype, [BUFFERS * CONSUMERS] + C.block_type.shape, C.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(free.index(i), count=CONSUMERS)
    ring = (a_tiles, b_tiles, full, free)
    gl.warp_specialize(
        [
            (_consume, (C, ring, staging, M, N, K, GROUP, SKIP, gl.constexpr(0))),
            (_consume, (C, ring, staging, M, N, K, GROUP, SKIP, gl.constexpr(1))),
            (_produce, (A, B, ring, M, N, K, GROUP, SKIP)),
        ],
        [4, 1],
        [232, 40],
    )


def _blocks(slot: Slot, rows: int, columns: int) -> Any:
    layout = gl.NVMMASharedLayout.get_default_for(
        [rows, columns], gl.bfloat16 if slot.dtype == torch.bfloat16 else gl.float16
    )
    return TensorDescriptor(slot, list(slot.shape), list(slot.strides), [rows, columns], layout)


def launches(problem: Problem, plan: Plan, t: Any) -> list[Launch]:
    tiles = ceil_div(problem.length, plan.rows) * ceil_div(problem.n, plan.columns)
    if not tiles:
        return []
    arguments = (
        *(
            _blocks(t.A, 64, plan.depth),
            _blocks(t.B, plan.columns, plan.depth),
            _blocks(t.C, 64, plan.columns // plan.pieces),
        ),
        *(
            problem.length,
            problem.n,
            problem.k,
            plan.stages,
            plan.rows // 64,
            plan.group,
            plan.skip,
            2 if plan.pieces == 4 else 1,
        ),
    )
    programs = ceil_div(tiles, ceil_div(tiles, 132)) if plan.balance else min(tiles, 132)
    return [Launch(gemm_persistent_kernel, (programs, 1, 1), arguments, {"num_warps": 4})]
