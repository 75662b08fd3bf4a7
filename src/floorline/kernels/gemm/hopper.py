# mypy: allow-untyped-defs
"""A persistent, warp-specialised GEMM, for problems of several waves of tiles.

A 128 x 256 x 64 step is 1024 cycles of tensor-core work and takes in 48 KiB, three quarters of what an SM can, so the
kernel is bound by the tensor cores, and then by the power limit. One producer warp keeps the stages full across tile
boundaries, so the next tile's operands arrive during this one's epilogue. Each consumer warpgroup owns 64 rows.

    full[s]    the producer expects a stage's bytes, and TMA completes it; consumers wait
    empty[s]   each consumer arrives when its wgmmas on that stage have retired; the producer waits
"""

from typing import Any, NamedTuple

from floorline.kernels.gemm import portable
from floorline.kernels.gemm.matrices import matrices
from floorline.kernels.gemm.plan import PERSISTENT, Args, Plan, Problem, persistent_rows, tile_count
from floorline.kernels.parts import gemv_mma
from floorline.kernels.parts.addressing import grouped_tile
from floorline.kernels.parts.layouts import split_columns
from floorline.kernels.parts.pipeline import new_barriers
from floorline.kernels.parts.projection import Projection
from floorline.kernels.parts.wgmma_softmax import mma_layout
from floorline.kernels.runtime import gluon
from floorline.kernels.runtime.gluon import barrier, gl, jit, mbarrier, tma_load, warpgroup_mma, warpgroup_mma_wait
from floorline.kernels.runtime.launch import Launch

CONSUMERS = gl.constexpr(2)
WG_ROWS = gl.constexpr(PERSISTENT.rows // 2)  # of one consumer warpgroup
BLOCK_N = gl.constexpr(PERSISTENT.columns)
BLOCK_K = gl.constexpr(PERSISTENT.depth)
STAGES = gl.constexpr(PERSISTENT.stages)
GROUP_M = gl.constexpr(22)  # row tiles; 22 x 6 tiles are one wave of an H100
# Four stages leave 32 KiB of shared memory, so the result leaves in quarters, through two buffers a consumer.
EPILOGUE_N = gl.constexpr(PERSISTENT.columns // 4)


class SharedStorage(NamedTuple):
    a_tiles: Any  # one for each stage and consumer
    b_tiles: Any
    full: Any
    empty: Any


@jit
def _advance(stage, phase):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@jit
def _previous(stage):
    return gl.where(stage == 0, STAGES - 1, stage - 1)


@jit
def _tile_counts(M, N: gl.constexpr):
    return gl.cdiv(M, CONSUMERS * WG_ROWS), (N + BLOCK_N - 1) // BLOCK_N


@jit
def _corner(tile, M, N: gl.constexpr):
    row_tiles, column_tiles = _tile_counts(M, N)
    row_tile, column_tile = grouped_tile(tile, row_tiles, column_tiles, GROUP_M)
    return row_tile * CONSUMERS * WG_ROWS, column_tile * BLOCK_N


@jit
def _producer(A, B, smem, M, N: gl.constexpr, K: gl.constexpr):
    row_tiles, column_tiles = _tile_counts(M, N)
    stage, phase = 0, 1  # waiting on the phase before a barrier's first passes at once
    backwards = 0
    for tile in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        upper, column = _corner(tile, M, N)
        lower = gl.where(upper + WG_ROWS < M, upper + WG_ROWS, 0)  # an idle consumer gets real rows, which load faster
        for step in range(0, K, BLOCK_K):
            k = gl.where(backwards == 1, (K - 1) // BLOCK_K * BLOCK_K - step, step)
            mbarrier.wait(smem.empty.index(stage), phase)
            full = smem.full.index(stage)
            mbarrier.expect(full, CONSUMERS * A.block_type.nbytes + B.block_type.nbytes)
            tma_load(B, [column, k], full, smem.b_tiles.index(stage))
            tma_load(A, [upper, k], full, smem.a_tiles.index(stage * CONSUMERS))
            tma_load(A, [lower, k], full, smem.a_tiles.index(stage * CONSUMERS + 1))
            stage, phase = _advance(stage, phase)
        backwards ^= 1  # the next wave starts with the part of A that is freshest in L2


@jit
def _epilogue(C, c_smem, acc, row, column, WG: gl.constexpr):
    halves = split_columns(acc.to(C.dtype))
    for i in gl.static_range(2):
        quarters = split_columns(halves[i])
        for j in gl.static_range(2):
            buffer = c_smem.index(2 * WG + j)
            gluon.tma_store_wait(1)  # the store before last has read this buffer
            barrier()
            buffer.store(quarters[j])
            gluon.fence_async_shared()
            barrier()
            gluon.tma_store(C, [row, column + (2 * i + j) * EPILOGUE_N], buffer)


@jit
def _consumer(C, smem, c_smem, M, N: gl.constexpr, K: gl.constexpr, WG: gl.constexpr):
    row_tiles, column_tiles = _tile_counts(M, N)
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        row, column = _corner(tile, M, N)
        row += WG * WG_ROWS
        if WG > 0 and row >= M:  # only release the stages: at the power limit, energy is time
            for _ in range(0, K, BLOCK_K):
                mbarrier.wait(smem.full.index(stage), phase)
                mbarrier.arrive(smem.empty.index(stage))
                stage, phase = _advance(stage, phase)
        else:
            acc = gl.zeros((WG_ROWS, BLOCK_N), gl.float32, mma_layout(BLOCK_N))
            for step in range(0, K, BLOCK_K):
                mbarrier.wait(smem.full.index(stage), phase)
                a, b = smem.a_tiles.index(stage * CONSUMERS + WG), smem.b_tiles.index(stage).permute((1, 0))
                acc = warpgroup_mma_wait(1, deps=[warpgroup_mma(a, b, acc, is_async=True)])
                mbarrier.arrive(smem.empty.index(_previous(stage)), pred=step > 0)
                stage, phase = _advance(stage, phase)
            acc = warpgroup_mma_wait(0, deps=[acc])
            mbarrier.arrive(smem.empty.index(_previous(stage)))
            _epilogue(C, c_smem, acc, row, column, WG)
    gluon.tma_store_wait(0)


@jit(do_not_specialize=["M"])
def gemm_persistent_kernel(A, B, C, M, N: gl.constexpr, K: gl.constexpr, PDL: gl.constexpr):
    if PDL:
        gluon.griddep_launch_dependents()
    a_tiles = gl.allocate_shared_memory(A.dtype, [STAGES * CONSUMERS, WG_ROWS, BLOCK_K], A.layout)
    b_tiles = gl.allocate_shared_memory(B.dtype, [STAGES, BLOCK_N, BLOCK_K], B.layout)
    c_smem = gl.allocate_shared_memory(C.dtype, [2 * CONSUMERS, WG_ROWS, EPILOGUE_N], C.layout)
    smem = SharedStorage(a_tiles, b_tiles, new_barriers(STAGES, 1), new_barriers(STAGES, CONSUMERS))
    gl.warp_specialize(
        [
            (_consumer, (C, smem, c_smem, M, N, K, gl.constexpr(0))),
            (_consumer, (C, smem, c_smem, M, N, K, gl.constexpr(1))),
            (_producer, (A, B, smem, M, N, K)),
        ],
        [4, 1],  # warps of the second consumer and of the producer
        [232, 40],  # and their registers
    )


def launches(problem: Problem, plan: Plan, call: Args) -> list[Launch]:
    """Launch the persistent kernel for the leading rows, and the TMA kernel for any that remain."""
    args = matrices(call)
    if plan.kernel == "gemv":
        product = Projection(
            args.A, (args.B,), args.C, (args.bias,), residual=args.residual, constant_weights=call.constant_weights
        )
        return [gemv_mma.launch(product, plan.rows, plan.warps)]
    if args.bias or args.residual:
        return portable.launches(problem, Plan("tma", 256, 128, 64, 4, 8), call)
    rows = persistent_rows(problem, plan)
    rest = portable.launches(problem, plan, call, first_row=rows)
    if not rows or not problem.n:
        return rest
    boxes = (args.A, WG_ROWS, BLOCK_K), (args.B, BLOCK_N, BLOCK_K), (args.C, WG_ROWS, EPILOGUE_N)
    descriptors = [gluon.tma_descriptor(meta, height.value, width.value) for meta, height, width in boxes]
    arguments = (*descriptors, rows, problem.n, problem.k, plan.kernel != "persistent")
    programs = min(plan.programs, tile_count(rows, problem, PERSISTENT))
    return [Launch(gemm_persistent_kernel, (programs, 1, 1), arguments, {"num_warps": 4}), *rest]
