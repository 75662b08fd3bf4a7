# mypy: allow-untyped-defs
"""Where things lie in the decode kernel's shared memory."""

from dataclasses import dataclass
from itertools import accumulate

from floorline.kernels.formats import mla
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit
from floorline.kernels.sparse_mla import plan

KEYS = gl.constexpr(plan.TILE)
BLOCKS = gl.constexpr(8)  # of 64 channels
SCORE_ROW = gl.constexpr(4 * plan.TILE + 16)  # bytes; padded, so that neighbouring heads lie in different banks
# Named barriers
Q_READY, SCORES_FULL, SCORES_EMPTY, HANDOVER, SENT, STARTED = (gl.constexpr(number) for number in range(1, 7))
SHARED_BYTES = 227 * 1024
MAX_STAGES = 4
EAGER = {(16, 8), (32, 8), (32, 4)}  # the heads and splits of the smallest batches, which gain by an eager start


@constexpr_function
def row_bytes(token_bytes):
    """Return the stride of a stage's tokens: an odd number of 16-byte chunks, so that eight rows share no bank."""
    return (-(-token_bytes // 16) | 1) * 16


@constexpr_function
def code_bytes(token_bytes):
    return mla.CODE_BYTES[token_bytes]


@dataclass(frozen=True)
class Config:
    """The kernel's compile-time settings, and the byte offsets that follow from them."""

    heads: int
    splits: int
    first: int  # the lists' formats, by the bytes of a token
    second: int
    eager: bool  # whether each role starts its loads without waiting for the others
    scorers: int  # warpgroups that share QK's channels
    stages: int
    # In a stage, after its tokens:
    scales: int  # converted by QK for PV
    bias: int  # 0 or -inf for each key
    indices: int  # of the next step that takes this stage, by row
    full: int
    stage_bytes: int
    # From the start, where two buffers of probs lie:
    q: int  # and at the end, the splits' results
    stage: int
    scores: int
    alphas: int  # beside each buffer of probs
    sinks: int
    stats: int  # each split's maximum and sum
    weights: int  # by which each split's result enters the output
    powers: int  # of two, by which each split has scaled each block for fp16
    barriers: int  # for the stats and for the results
    size: int


def configure(heads: int, splits: int, first: int, second: int) -> Config:
    scorers = 2 if heads == 16 else 1  # wider tiles leave no registers for a second
    in_stage = list(accumulate([plan.TILE * row_bytes(first), 64 * plan.TILE, 4 * plan.TILE, 4 * plan.TILE, 16]))
    q, stage = accumulate([2 * 128 * heads, 1024 * heads])
    per_head = [scorers * SCORE_ROW.value, 8, 4, 8 * splits, 4 * splits]
    rest = [*(heads * size for size in per_head), 32 * splits, 16 + 255]  # Gluon keeps the last whole 128 bytes
    stages = min(MAX_STAGES, (SHARED_BYTES - stage - sum(rest)) // in_stage[-1])
    *offsets, size = accumulate(rest, initial=stage + stages * in_stage[-1])
    settings = heads, splits, first, second, (heads, splits) in EAGER, scorers, stages
    return Config(*settings, *[*in_stage, q, stage, *offsets, size // 128 * 128])


@jit
def next_stage(stage, smem, C: gl.constexpr):
    return gl.where(stage + C.stage_bytes == smem + C.scores, smem + C.stage, stage + C.stage_bytes)


@jit
def key_row(key):
    """Return a key's row in its stage. In this order, neither QK's loads nor PV's meet in a bank."""
    reversed_pair = (key << 1 & 4) | (key >> 1 & 2) | (key >> 3 & 1)
    return (key & 48) | (reversed_pair ^ (key & 1) * 9)


@jit
def row_key(row):
    """Invert `key_row`."""
    odd = row >> 3 & 1
    return (row & 48) | ((row ^ odd) & 1) << 3 | (row & 2) << 1 | (row >> 1 & 2) | odd


@jit
def hand_over(rescale):
    """Meet at HANDOVER, and return whether `rescale` was true in any thread."""
    TEXT: gl.constexpr = "bar.red.or.pred $0, $2, 384, $1;"
    return gl.inline_asm_elementwise(TEXT, "=b,b,n", [gl.to_tensor(rescale), HANDOVER], gl.int1, is_pure=False, pack=1)
