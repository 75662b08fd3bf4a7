# mypy: allow-untyped-defs
"""A CTA's shape, its shared memory, and how a run of tokens is cut into steps of two chunks.

A stage holds one step. A tile is 16 tokens by 64 channels under `wgmma`'s 128-byte swizzle.

    keys       for each 64 channels, the tiles of K and then those of Q
    v          likewise V, which the consumers replace with the output
    inverse    32 x 32 in TF32, as `solve.py` defines it, or as `narrow.store_inverse` leaves it
    scores     32 x 32 in TF32
    factors    vectors with a float for each token, and then the step's decay and its mode
"""

from typing import Any, NamedTuple

from floorline.kernels.gdn_prefill import plan
from floorline.kernels.gdn_prefill.hopper import instructions as op
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit

SIZE, CHUNK, STEP = gl.constexpr(plan.HOPPER_SIZE), gl.constexpr(plan.CHUNK), gl.constexpr(plan.STEP)
WARPS = 16
STAGES = gl.constexpr(6)  # one for each pair of producers, where they are most
TILE = gl.constexpr(plan.CHUNK * 128)  # bytes
TOKENS_TILE = gl.constexpr(plan.STEP * 128)  # both chunks' tiles, or a matrix of 32 x 32 floats
# What multiplies each token's S K', its S Q', its row of the inverse, and then its update on the way to the step's end.
K_FACTORS, Q_FACTORS, BETAS, DECAYS, HEADER = (gl.constexpr(128 * i) for i in range(5))
_SMALL_BYTES = gl.constexpr(544)  # a stage's factors and barriers, which lie after all the stages' tiles
FIRST_PAIR_BARRIER = gl.constexpr(8)  # `ptx.sync_cta` has number 7
CONSUMER_BARRIER = gl.constexpr(6)  # and those from 1 to 5 order the pairs' first loads
_EXCHANGE_BYTES = gl.constexpr(14 * 1024)  # through which `narrow` consumers share their parts

# A step's mode. Where keys are alike the updates cancel, so in bf16 they get a low part too. A step in which a write
# overshoots goes token by token, and its DECAYS are then each token's own.
PLAIN, TWO_PARTS, SERIAL = (gl.constexpr(i) for i in range(3))


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    consumers: int  # warps, 4 or 8, each with 16 rows of the state
    fp16: bool  # q, k and v are, or else bf16
    l2norm: bool
    output: bool  # or only the last state, which needs no Q
    narrow: bool  # the consumers divide the columns of 16 rows instead

    @property
    def columns(self):
        """Of the state, in one consumer warp."""
        return SIZE.value // (self.consumers if self.narrow else 1)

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
        return (2 if self.output else 1) * TOKENS_TILE.value

    @property
    def stage_bytes(self):
        return 3 * self.key_pitch + self.consumers // 4 * TOKENS_TILE.value


@constexpr_function
def kind(shape):
    """Return PTX's name for the type of q, k and v."""
    return "f16" if shape.fp16 else "bf16"


class Buffers(NamedTuple):
    """The shared addresses of a stage's parts."""

    keys: Any
    v: Any
    inverse: Any
    scores: Any
    factors: Any


@jit
def stage_of(step):
    return (step.to(gl.uint32) % STAGES).to(gl.int32)


@jit
def _small(stage, S: gl.constexpr):
    return ptx.shared_base() + STAGES * S.stage_bytes + stage * _SMALL_BYTES


@jit
def buffers(stage, S: gl.constexpr):
    keys = ptx.shared_base() + stage * S.stage_bytes
    v = keys + 2 * S.key_pitch
    inverse = v + S.consumers // 4 * TOKENS_TILE
    return Buffers(keys, v, inverse, inverse + TOKENS_TILE, _small(stage, S))


@jit
def factor_offset(token):
    """Return where a token is in a vector of factors. The eight that a consumer's lane wants lie together."""
    return (token & 6) * 16 + (token & 24) + (token & 1) * 4


@jit
def load_factors(address):
    """Load a vector's factors for the thread's eight tokens."""
    return op.ld_shared_floats(address) + op.ld_shared_floats(address + 16)


@jit
def full_barrier(stage, S: gl.constexpr):
    return _small(stage, S) + HEADER + 8


@jit
def empty_barrier(stage, S: gl.constexpr):
    return full_barrier(stage, S) + 8


@jit
def parity(step):
    return (step.to(gl.uint32) // STAGES & 1).to(gl.int32)


class Header(NamedTuple):
    decay: Any  # of the whole step
    mode: Any


@jit
def await_step(stage, parity, wanted, zero, S: gl.constexpr):
    """Wait until a stage is full, and return its `Header`. If it is not `wanted`, that is anything.

    `zero` is from `hidden_zero`: at a uniform address, ptxas would move the header to uniform registers, which is slow.
    """
    if wanted:
        ptx.mbarrier_wait(full_barrier(stage, S), parity)
    decay, mode = ptx.ld_shared_v2(buffers(stage, S).factors + HEADER + zero)
    return Header(decay.to(gl.float32, bitcast=True), mode)


@jit
def exchange(S: gl.constexpr):
    return ptx.shared_base() + (STAGES * (S.stage_bytes + _SMALL_BYTES) + 127) // 128 * 128


@jit
def mailbox(S: gl.constexpr):
    """Return the address of a word through which one warp tells the others something."""
    return empty_barrier(gl.to_tensor(0), S) + 8


@jit
def allocate(BYTES: gl.constexpr):
    """Allocate a kernel's shared memory, at `ptx.shared_base`. The CTA must meet before it uses that."""
    smem = gl.allocate_shared_memory(gl.int32, [(BYTES + 127) // 128, 1, 32], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    # One store goes through Gluon, which otherwise sees no use of shared memory and declares none.
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    smem.index(0).store(gl.zeros([1, 32], gl.int32, LAYOUT))


@jit
def set_up(warp, S: gl.constexpr):
    """Allocate the stages and start their barriers. The CTA must meet before it uses them."""
    allocate(STAGES * (S.stage_bytes + _SMALL_BYTES) + (_EXCHANGE_BYTES if S.narrow else 0))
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
