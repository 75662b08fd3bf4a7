# mypy: allow-untyped-defs
"""What the kernel's warps agree on: the stages, the work, and the order of a tile's weights."""

from typing import Any, NamedTuple

from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit


class Work(NamedTuple):
    """Some rows of one expert, and a run of its tiles of columns. No rows means the end."""

    expert: Any
    first_row: Any
    rows: Any
    first_tile: Any
    end_tile: Any


class PipelineState(NamedTuple):
    stage: Any
    phase: Any


@jit
def first_state(PHASE: gl.constexpr):
    """A loader starts in phase 1: waiting on the phase before the first passes at once."""
    return PipelineState(gl.to_tensor(0), gl.to_tensor(PHASE))


@jit
def next_slot(slot, SLOTS: gl.constexpr):
    return gl.where(slot == SLOTS - 1, 0, slot + 1)


@jit
def advance(state, S: gl.constexpr):
    return PipelineState(next_slot(state.stage, S.stages), state.phase ^ (state.stage == S.stages - 1).to(gl.int32))


@jit
def full_barrier(state, S: gl.constexpr):
    return ptx.shared_base() + S.full + 8 * state.stage


@jit
def empty_barrier(state, S: gl.constexpr):
    return ptx.shared_base() + S.empty + 8 * state.stage


@jit
def read_work(count, S: gl.constexpr):
    """Wait for the CTA's `count`-th work. The scheduler replaces it when every warp has called `release_work`."""
    ptx.mbarrier_wait(ptx.shared_base() + S.work_full, count & 1)
    expert, first_row, rows, first_tile = ptx.ld_shared_v4(ptx.shared_base() + S.work)
    end_tile = ptx.ld_shared_b32(ptx.shared_base() + S.work + 16)
    return Work(
        ptx.opaque(expert), ptx.opaque(first_row), ptx.opaque(rows), ptx.opaque(first_tile), ptx.opaque(end_tile)
    )


@jit
def release_work(S: gl.constexpr):
    ptx.mbarrier_arrive(ptx.shared_base() + S.work_empty)


@jit
def source_rows(count, S: gl.constexpr):
    """Return the address of the list of a work's rows of activations. -1 fills it to a multiple of 32."""
    return ptx.shared_base() + S.sources + (count & 1) * (4 * S.listed_rows)


@jit
def tile_row(warp, quad, M: gl.constexpr, S: gl.constexpr):
    """Return which of a tile's rows of weights is the M-th of a quad's four. So that no result changes threads, they
    are four neighbouring columns, or the gate and up rows of two units that are neighbours in `fp4.py`'s order."""
    if S.gated:
        unit = (warp >> 1) * 32 + (quad & 3) * 8 + M // 2 * 4 + (warp & 1) * 2 + (quad >> 2)
        row = unit + M % 2 * S.segment_rows if S.segments == 2 else 2 * unit + M % 2
    else:
        row = 32 * warp + 4 * quad + M
    return row


@jit
def own_first_row(S: gl.constexpr):
    """Return the first of a consumer thread's four rows. The m-th is `tile_row(0, 0, m)` further."""
    thread = ptx.thread_index()
    return tile_row(thread >> 5, thread >> 2 & 7, 0, S)


@jit
def weights_offset(warp, quad, m, S: gl.constexpr):
    """Return where in a stage TMA puts the start of a quad's m-th row. Its k-blocks follow, swizzled by an XOR."""
    place = (warp >> 1) * 64 + 16 * ((m >> 1) + 2 * (m & 1) if S.gated else m) + 8 * (warp & 1) + quad
    return S.stage_weights + 16 * (place * S.k_blocks + (place * S.k_blocks >> 3 & S.k_blocks - 1))
