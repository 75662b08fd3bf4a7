# mypy: allow-untyped-defs
"""The shared memory and barriers of the warpgroups.

Each counts the steps of all its CTA's rows in `kv_count`, which gives the stage and the phase. A tile is 64 heads or
keys by 64 channels. Q and each of the two stages of KV are a left (0) and a right (1) half of four tiles.

    barrier       arrives                                                       waits
    FULL[half]    producer; the left one covers the `Step`                      left consumer
    EMPTY[half]   each warp whose PV has ended                                  producer; left consumer, for probs
    Q_FULL[half]  TMA                                                           left consumer
    Q_EMPTY       left consumer, after a row's last QK                          its first warp, which loads Q
    P_READY       left consumer, having stored probs and alpha                  right consumer
    QK_ISSUED     left consumer, so that the right PV overlaps its softmax;     both
                  right consumer, when the last row's O has left
    O_READY       left consumer, having staged its half of O                    right consumer
    P_FREE        right consumer, when the O in the probs' place has left       left consumer
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from floorline.kernels.parts import ptx, wgmma
from floorline.kernels.runtime.gluon import gl, jit
from floorline.kernels.sparse_mla import plan
from floorline.kernels.sparse_mla.hopper.registers import ld_shared, prefetch_bytes

TILE = gl.constexpr(plan.TILE)
TILE_BYTES = gl.constexpr(2 * plan.TILE * plan.TILE)
HALF_BYTES = gl.constexpr(4 * TILE_BYTES.value)
P_READY, QK_ISSUED, O_READY, P_FREE, Q_EMPTY = (gl.constexpr(number) for number in range(8, 13))  # above Triton's own
CONSUMERS = gl.constexpr(256)  # the threads that meet at the first four

# Offsets in shared memory, which starts with Q
KV = gl.constexpr(2 * HALF_BYTES.value)
STAGING = gl.constexpr(6 * HALF_BYTES.value)  # four tiles of O on their way out. The first also holds the probs
ALPHAS, FACTORS, SINKS, STEPS = (gl.constexpr(7 * HALF_BYTES.value + 256 * i) for i in range(4))
FULL, EMPTY, Q_FULL = (gl.constexpr(STEPS.value + 64 * i) for i in (1, 2, 3))
SHARED_BYTES = gl.constexpr(STEPS.value + 256 + 128)


@dataclass(frozen=True)
class Config:
    """What differs between the two kernels."""

    packed: bool  # whether the producer is `expand.py`'s
    first: int = 0  # its lists' formats, by the bytes of a token
    second: int = 0
    descale: float = 1.0  # see `dequant.kv_descale`


class Step(NamedTuple):
    """What the producer tells the consumers of a step. The last four steps are kept."""

    low_keys: Any  # a bit for each valid one of the first 32
    high_keys: Any
    last: Any  # whether it ends its row


@jit
def step_address(kv_count):
    return ptx.shared_base() + STEPS + 16 * (kv_count & 3)


@jit
def load_step(kv_count):
    words = ld_shared(step_address(kv_count), 0, 4)
    return Step(words[0], words[1], ptx.vote_all(words[2] != 0))


@jit
def first_row(params):
    """Return the CTA's first row. Rows go from the last, since in a causal chunk that has the longest list."""
    return params.rows - 1 - gl.program_id(0)


@jit
def next_row(row, odd, params):
    """Return the CTA's next row, or a negative number. Odd waves run backwards, which evens out growing lists."""
    cta = gl.program_id(0)
    return row - gl.where(odd != 0, 2 * cta + 1, 2 * (params.ctas - cta) - 1)


@jit
def kv_half(kv_count, HALF: gl.constexpr):
    return ptx.shared_base() + (kv_count & 1) * (2 * HALF_BYTES) + (KV + HALF * HALF_BYTES)


@jit
def barrier_at(BARRIERS: gl.constexpr, kv_count, HALF: gl.constexpr):
    return ptx.shared_base() + (kv_count & 1) * 32 + (BARRIERS + 8 * HALF)


@jit
def wait_half(BARRIERS: gl.constexpr, kv_count, HALF: gl.constexpr):
    """Wait for a step's barrier. Those of steps before the first pass at once."""
    ptx.mbarrier_wait(barrier_at(BARRIERS, kv_count, HALF), kv_count >> 1 & 1)


@jit
def tensor_map(INDEX: gl.constexpr, C: gl.constexpr):
    """Return the address of Q's TMA descriptor (0), or of O's (1)."""
    KERNEL: gl.constexpr = "mla_expand_kernel" if C.packed else "mla_gather_kernel"
    return wgmma.tensor_map(KERNEL, INDEX)


@jit
def load_q(row, C: gl.constexpr):
    """Start loading a row's Q, with one warp."""
    for half in gl.static_range(2):
        barrier, corner = ptx.shared_base() + Q_FULL + 8 * half, (row, 4 * half, gl.program_id(1) * TILE, 0)
        wgmma.mbarrier_expect(barrier, HALF_BYTES)
        wgmma.tma_load_4d(ptx.shared_base() + half * HALF_BYTES, tensor_map(0, C), corner, barrier)


@jit
def prefetch_q(q, row, thread, params):
    """Fetch a row's Q into L2, with four threads for each head. Shared memory has no room for it yet."""
    head = gl.program_id(1) * TILE + thread // 4
    address = q.base + row.to(gl.int64) * q.row_stride + head.to(gl.int64) * q.head_stride
    prefetch_bytes(address, 1024, (row >= 0) & (head < params.heads) & (thread & 3 == 0))
    ptx.sync_warp()


@jit
def start(params, C: gl.constexpr):
    """Initialise the barriers and start loading the first Q, each job in a warp of its own."""
    warp = ptx.warp_index()
    if warp == 0:
        wgmma.prefetch_tensor_map(tensor_map(0, C))
        for half in gl.static_range(2):
            ptx.mbarrier_init(ptx.shared_base() + Q_FULL + 8 * half, 1)
        ptx.fence_proxy_async()
        ptx.sync_warp()
        load_q(first_row(params), C)
        wgmma.prefetch_tensor_map(tensor_map(1, C))
    elif warp <= 2:  # a test for each warp becomes a jump table, which is one more trip to memory
        half = warp - 1
        for stage in gl.static_range(2):
            # Each warp of `expand` arrives. In `gather` each thread's copies do, and one thread for the `Step`.
            arrivals = 8 if C.packed else 256 + (half == 0).to(gl.int32)
            ptx.mbarrier_init(barrier_at(FULL, stage, 0) + 8 * half, arrivals)
            ptx.mbarrier_init(barrier_at(EMPTY, stage, 0) + 8 * half, 4)
