# mypy: allow-untyped-defs
"""The streaming kernel's compile-time constants, its shared memory, and its pipelines' barriers."""

from dataclasses import dataclass, is_dataclass, replace
from typing import Any

from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit

# The words of a tile's message. A ring holds more messages than Q has stages, since the epilogue still reads one.
BLOCKS, BATCH, HEAD, TOKEN, Q_END, DIAGONAL, PARTIAL, SPLIT, K_SCALE, V_SCALE = map(gl.constexpr, range(10))
TILE_MESSAGE_BYTES, TILE_MESSAGES = gl.constexpr(64), gl.constexpr(8)
# A block's message is four pairs: a bit for each of 32 keys, clear if it is hidden from the whole tile; its first key.
BLOCK_MESSAGE_BYTES = gl.constexpr(32)
# Byte offsets. The pipelines' barriers come before these, and their buffers after.
NEXT_ITEM, FIRST_BLOCK_MESSAGE, FIRST_TILE_MESSAGE = gl.constexpr(192), gl.constexpr(256), gl.constexpr(512)
BARRIER_BYTES = 1024


def as_constexpr(value: Any) -> Any:
    """Wrap each field of a dataclass, at any depth. Triton takes a bare one for no constant."""
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: gl.constexpr(as_constexpr(field)) for name, field in vars(value).items()})
    return value


@dataclass(frozen=True)
class Pipe:
    """A circular pipeline. Its fields are byte offsets in shared memory, and sizes."""

    buffers: int
    stage_bytes: int
    chunks: int  # of channels, that are loaded
    stages: int
    full: int
    empty: int


@dataclass(frozen=True)
class Config:
    dtype: str  # "bf16" or "f16"
    head_size: int
    v_size: int
    rows: int  # BLOCK_M, 64 for each consumer
    keys: int  # BLOCK_N
    pack: int  # query heads in a tile: row r is its token r // pack and its head r % pack
    row_bytes: int  # of a chunk of channels in shared memory
    box_keys: int  # of one TMA load of K or V; 0 if they are gathered
    warp_keys: int  # that each of the producer's warps gathers
    page_size: int  # 0 unless the keys are paged
    alignment: int  # blocks start at multiples of this key
    cache: str  # "half", "fp8" or "int8"
    scale_block: int  # the tokens of a page that share INT8 scales, or 0 if all pages' do
    has_dropped: bool
    block_causal: bool
    staged: bool  # O leaves through Q's buffer, by TMA
    summed_by_pv: bool  # V has 8 more columns, of ones, so that PV gives the sums of the rounded probs
    partial_width: int  # channels of a split's result in the workspace
    consumer_registers: int
    q: Pipe
    k: Pipe
    v: Pipe
    smem_bytes: int


@jit
def stage_of(count, PIPE: gl.constexpr):
    return (count.to(gl.uint32) % PIPE.stages).to(gl.int32)


@jit
def _phase_of(count, PIPE: gl.constexpr):
    return (count.to(gl.uint32) // PIPE.stages & 1).to(gl.int32)


@jit
def buffer_of(count, PIPE: gl.constexpr):
    return ptx.shared_base() + PIPE.buffers + stage_of(count, PIPE) * PIPE.stage_bytes


@jit
def full_barrier(count, PIPE: gl.constexpr):
    return ptx.shared_base() + PIPE.full + 8 * stage_of(count, PIPE)


@jit
def producer_acquire(count, PIPE: gl.constexpr):
    ptx.mbarrier_wait(ptx.shared_base() + PIPE.empty + 8 * stage_of(count, PIPE), _phase_of(count, PIPE) ^ 1)


@jit
def consumer_wait(count, PIPE: gl.constexpr):
    ptx.mbarrier_wait(full_barrier(count, PIPE), _phase_of(count, PIPE))


@jit
def consumer_release(count, PIPE: gl.constexpr):
    ptx.mbarrier_arrive(ptx.shared_base() + PIPE.empty + 8 * stage_of(count, PIPE))


@jit
def tile_message(q_count, C: gl.constexpr):
    return ptx.shared_base() + FIRST_TILE_MESSAGE + (q_count & TILE_MESSAGES - 1) * TILE_MESSAGE_BYTES


@jit
def read_tile(q_count, WORD: gl.constexpr, C: gl.constexpr):
    return ptx.ld_shared_b32(tile_message(q_count, C) + 4 * WORD)


@jit
def block_message(kv_count, word, C: gl.constexpr):
    return ptx.shared_base() + FIRST_BLOCK_MESSAGE + stage_of(kv_count, C.k) * BLOCK_MESSAGE_BYTES + 8 * word
