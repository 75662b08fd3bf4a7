# mypy: allow-untyped-defs
"""A CTA's shape, its shared memory, and how a run of tokens is cut into steps of two chunks.

A stage holds one step. A tile is 16 tokens by 64 channels under `wgmma`'s 128-byte swizzle.

    keys       for each 64 channels, the tiles of K and Q of one chunk and then the other: one `wgmma` takes them all
    mixed      each chunk's w_state K
    v          each chunk's V, which the consumers replace with the output
    weights    the step's 32 x 32 `w_output`, in half of each of 32 vectors
    link       a 16 x 16 matrix as lanes hold operand B: what the first chunk's residual adds to the second's
    factors    for each chunk, vectors of 16 floats in the order in which four lanes want their four columns
"""

from typing import Any, NamedTuple

from floorline.kernels.gdn_prefill import plan
from floorline.kernels.gdn_prefill.hopper import instructions as op
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit

SIZE, CHUNK, STEP = gl.constexpr(plan.HOPPER_SIZE), gl.constexpr(plan.CHUNK), gl.constexpr(plan.STEP)
WARPS = 16
STAGES = gl.constexpr(6)  # a seventh exceeds shared memory
TILE = gl.constexpr(plan.CHUNK * 128)  # bytes
# The factors of S K' and S Q' from the step's start, both from the chunk's, and the decay from there to the step's end.
K_FACTORS, Q_FACTORS, LINK_FACTORS, DECAY, FACTOR_BYTES = (gl.constexpr(offset) for offset in (0, 64, 128, 256, 320))
_LINK_BYTES = gl.constexpr(512)
_SMALL_BYTES = gl.constexpr(1280)  # a stage's link, factors and barriers, which lie after all the stages' tiles


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    consumers: int  # warps, 4 or 8, each with 16 rows of the state
    fp16: bool  # q, k and v are, or else bf16
    l2norm: bool
    output: bool  # or only the last state, which needs no Q

    @property
    def producers(self):
        return WARPS - self.consumers

    @property
    def consumer_registers(self):
        return 160 if self.consumers == 8 else 176

    @property
    def producer_registers(self):
        """What the consumers leave of 128 a thread."""
        return 96 if self.consumers == 8 else 112

    @property
    def key_pitch(self):
        """The bytes from a key's first 64 channels to its others."""
        return (4 if self.output else 2) * TILE.value

    @property
    def stage_bytes(self):
        return 2 * self.key_pitch + (4 + self.consumers // 2 + 2) * TILE.value


@constexpr_function
def kind(shape):
    """Return PTX's name for the type of q, k and v."""
    return "f16" if shape.fp16 else "bf16"


class Buffers(NamedTuple):
    """The shared addresses of one chunk's part of a stage."""

    keys: Any  # Q is a tile on
    mixed: Any
    v: Any
    w_output: Any
    link: Any
    factors: Any


@jit
def stage_of(step):
    return (step.to(gl.uint32) % STAGES).to(gl.int32)


@jit
def _small(stage, S: gl.constexpr):
    return ptx.shared_base() + STAGES * S.stage_bytes + stage * _SMALL_BYTES


@jit
def buffers(stage, chunk, S: gl.constexpr):
    keys = ptx.shared_base() + stage * S.stage_bytes
    mixed = keys + 2 * S.key_pitch
    v = mixed + 4 * TILE
    return Buffers(
        keys + chunk * (S.key_pitch // 2), mixed + chunk * (2 * TILE), v + chunk * (S.consumers // 4 * TILE),
        v + (S.consumers // 2 + chunk) * TILE, _small(stage, S), _small(stage, S) + _LINK_BYTES + chunk * FACTOR_BYTES,
    )  # fmt: skip


@jit
def full_barrier(stage, S: gl.constexpr):
    return _small(stage, S) + _LINK_BYTES + 2 * FACTOR_BYTES


@jit
def empty_barrier(stage, S: gl.constexpr):
    return full_barrier(stage, S) + 8


@jit
def parity(step):
    return (step.to(gl.uint32) // STAGES & 1).to(gl.int32)


@jit
def mailbox(S: gl.constexpr):
    """Return the address of a word through which one warp tells the others something."""
    return empty_barrier(gl.to_tensor(0), S) + 8


@jit
def allocate(BYTES: gl.constexpr):
    """Allocate a kernel's shared memory, at `ptx.shared_base`. The CTA must meet before it uses that."""
    smem = gl.allocate_shared_memory(gl.int32, [BYTES // 128, 1, 32], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    # One store goes through Gluon, which otherwise sees no use of shared memory and declares none.
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    smem.index(0).store(gl.zeros([1, 32], gl.int32, LAYOUT))


@jit
def set_up(warp, S: gl.constexpr):
    """Allocate the stages and start their barriers. The CTA must meet before it uses them."""
    allocate(STAGES * (S.stage_bytes + _SMALL_BYTES))
    if warp < STAGES:
        op.mbarrier_init_once(full_barrier(warp, S), 2)
        op.mbarrier_init_once(empty_barrier(warp, S), S.consumers)


class Run(NamedTuple):
    """The tokens that a CTA takes a state through. A step starts at `middle`, so that the state there can be saved."""

    first: Any
    middle: Any
    end: Any


@jit
def steps_between(first, end):
    return (gl.maximum(end - first + (STEP - 1), 0).to(gl.uint32) // STEP).to(gl.int32)


@jit
def step_count(run):
    return steps_between(run.first, run.middle) + steps_between(run.middle, run.end)


@jit
def chunk_tokens(run, step, chunk):
    """Return a chunk's first token and how many there are from it on, which may be over CHUNK, or negative."""
    later = step - steps_between(run.first, run.middle)
    start = gl.where(later < 0, run.first + step * STEP, run.middle + later * STEP) + chunk * CHUNK
    return start, gl.where(later < 0, run.middle, run.end) - start
