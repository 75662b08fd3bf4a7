"""Choosing an attention kernel, and which tiles to split.

Long sequences are bound by the tensor cores, and stream their keys past each tile of queries. A few keys stay in
shared memory while the queries stream past them. Where the last wave of tiles would leave many SMs idle, as a few
queries always do, those tiles' keys are split among CTAs and merged.
"""

from dataclasses import dataclass, replace

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

MAX_HEAD_SIZE = 256
MAX_TOKENS = 2**28  # of one sequence or one packed batch, and of tiles in a call; positions are 32-bit
MAX_STRIDE_BYTES = 2**32  # of tokens and pages, in the streaming kernel's gathers
MAX_SPLITS = 32
MAX_PACK = 16  # a warp's 16 rows hold whole tokens
STATIC_WAVES = 4  # up to this many, uneven tiles are dealt out in advance
STATIC_PACKED_WAVES = 2  # the same for several packed sequences, whose longest tiles may come anywhere
SLOPED_KEYS = 1024  # from this many, a tile hides the wait for the counter
STEP_KEYS = 32  # what a step costs beyond its keys, counted in keys
TALL_TILE_COST = 1.35  # of 192 rows, against 128, at head size 64
TILE_BYTES = 225 * 1024  # of shared memory, for the streaming kernel's tiles
TAIL_BLOCKS = 48  # from this many KV blocks, the last tiles of an unknown layout of images are split
MERGE_BLOCKS = 3  # storing partial results and merging them takes as long as streaming this many KV blocks


class Args(Arguments[T]):
    q: T
    k: T
    v: T
    k_prefix: T | None
    v_prefix: T | None
    image_ids: T | None
    key_valid: T | None
    cu_seqlens: T | None
    cu_seqlens_k: T | None
    sink: T | None
    output: T
    lse: T | None
    scale: float | None
    causal: bool
    return_lse: bool
    window: int | None
    softcap: float | None
    lse_base2: bool
    lse_by_token: bool


@dataclass(frozen=True)
class Problem:
    length: int  # queries of a sequence, or of all sequences if they are packed
    keys: int  # likewise, the prefix included
    batch: int  # sequences
    heads: int
    head_size: int
    mask: str  # "none", "causal" or "images" (block-causal)
    packed: bool
    regular: bool  # TMA can address every tensor, and the scale is positive
    value_size: int = 0  # 0 means `head_size`
    group: int = 1  # query heads for each KV head
    window: int = 0  # 0 means none
    plain: bool = True  # no sink, soft cap or padding

    @property
    def v_size(self) -> int:
        return self.value_size or self.head_size


@dataclass(frozen=True)
class Plan:
    kernel: str  # "portable", "streaming", "resident" or "split"
    rows: int  # BLOCK_M
    keys: int  # BLOCK_N
    stages: int
    programs: int  # CTAs that run at once
    splits: int = MAX_SPLITS  # at most
    pack: int = 1  # query heads that share a tile of the streaming kernel
    dynamic: bool = False  # its CTAs take their next item from a counter, which costs a launch

    @property
    def implementation(self) -> str:
        return "triton" if self.kernel == "portable" else "hopper"


@dataclass(slots=True)
class Tiling:
    """The first `whole_tiles` tiles are one work item each, and the others `num_splits` items each."""

    tiles_per_head: int
    tiles: int
    whole_tiles: int
    num_splits: int

    @property
    def num_partials(self) -> int:
        return (self.tiles - self.whole_tiles) * self.num_splits

    @property
    def num_items(self) -> int:
        return self.whole_tiles + self.num_partials


def is_uneven(problem: Problem) -> bool:
    """Return whether tiles differ much in their number of keys. A long prefix or a window evens out a causal mask."""
    if problem.mask == "images" or (problem.packed and problem.batch > 1):
        return True
    return problem.mask == "causal" and problem.keys < 4 * problem.length and not 0 < 8 * problem.window < problem.keys


def is_sloped(problem: Problem) -> bool:
    """Return whether tiles are long and causal. Even after a prefix, a CTA that keeps getting the last ones lags."""
    return problem.mask == "causal" and min(problem.keys, problem.window or problem.keys) >= SLOPED_KEYS


def _last_wave_splits(last_wave: int, blocks: int, plan: Plan) -> int:
    if 2 * last_wave <= plan.programs or plan.kernel == "split":
        return min(max(1, plan.programs // last_wave), plan.splits)
    # Two waves of thirds gain 1.5% of a whole call at 48 KV blocks, and lose at 21: they cost about 7 blocks.
    return min(3, plan.splits) if 3 * last_wave <= 2 * plan.programs and blocks >= 32 else 1


def _blocks(problem: Problem, plan: Plan) -> int:
    """Return the KV blocks of the longest tile, or of the mean sequence's if they are packed."""
    keys = ceil_div(problem.keys, max(problem.batch, 1)) if problem.packed else problem.keys
    return ceil_div(min(keys, problem.window + plan.rows // plan.pack) if problem.window else keys, plan.keys)


def _tile_counts(problem: Problem, rows: int, pack: int) -> tuple[int, int]:
    """Return the tiles for each pack of heads, and in all."""
    tokens = rows // pack
    per_head = ceil_div(problem.length + (max(problem.batch - 1, 0) * (tokens - 1) if problem.packed else 0), tokens)
    if problem.packed and problem.batch > 1:
        per_head = min(per_head, problem.length)
    return per_head, per_head * (problem.heads // pack) * (1 if problem.packed else problem.batch)


def tiling(problem: Problem, plan: Plan) -> Tiling:
    """Count the tiles, and split those of the last wave. Packed sequences' tiles are an upper bound."""
    if problem.packed and plan.kernel == "portable":
        # Each sequence may add a ragged tile, and so may the rows before the first and after the last.
        per_head = problem.length // (plan.rows // plan.pack) + problem.batch + 2 if problem.length else 0
        tiles = per_head * (problem.heads // plan.pack)
        return Tiling(per_head, tiles, tiles, 1)
    per_head, tiles = _tile_counts(problem, plan.rows, plan.pack)
    even = not is_uneven(problem)
    if problem.mask == "images" and plan.kernel == "streaming":
        even = problem.keys > problem.length  # after a cached prefix, the queries are taken to be one image
        # Else the waves are unknown. Programs end half a tile apart on average, which half a wave of quarters fills.
        if not even and plan.dynamic and plan.splits >= 4 and _blocks(problem, plan) >= TAIL_BLOCKS:
            return Tiling(per_head, tiles, max(tiles - plan.programs // 2, 0), 4)
    last_wave = tiles if plan.kernel == "split" else tiles % plan.programs
    if last_wave and plan.kernel != "resident" and (even or tiles <= plan.programs):
        blocks = _blocks(problem, plan)
        per_split = ceil_div(blocks, _last_wave_splits(last_wave, blocks, plan))
        if blocks - per_split > MERGE_BLOCKS or plan.kernel == "split":
            return Tiling(per_head, tiles, tiles - last_wave, ceil_div(blocks, per_split))
    return Tiling(per_head, tiles, tiles, 1)


def padded(size: int) -> int:
    """Return the width of a Triton tile that holds a head."""
    return max(16, next_power_of_2(size))


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan("portable", 256, 512, 1, 1)
    # Unaligned vectors hold an address for each element.
    small = max(problem.head_size, problem.v_size) <= 128 and problem.regular
    stages = 3 if device.shared_bytes > 2**17 else 2
    return Plan("portable", 64, 64 if small else 16, stages, 2 * device.multiprocessors)


def stored_width(size: int) -> int:
    """Return the channels that a head takes in the streaming kernel's shared memory."""
    return 32 * ceil_div(size, 32)


def _streaming_with(rows: int, problem: Problem, device: Device) -> Plan:
    """Take the most keys a block that registers and shared memory hold, or fewer if they fit a window better."""
    pack = min(problem.group & -problem.group, MAX_PACK)
    q_row, v_row = 2 * stored_width(problem.head_size), 2 * stored_width(problem.v_size)
    keys = 96 if rows == 192 else 128 if problem.v_size <= 160 else 96 if problem.v_size <= 224 else 80
    keys = min(keys, (TILE_BYTES - rows * q_row) // (2 * (q_row + v_row)) // 16 * 16)
    if span := problem.window and problem.window + rows // pack - 1:
        keys = min(range(keys, 48, -16), key=lambda each: ceil_div(span, each) * (each + STEP_KEYS))
    dealt = (STATIC_PACKED_WAVES if problem.packed and problem.batch > 1 else STATIC_WAVES) * device.multiprocessors
    dynamic = (is_uneven(problem) or is_sloped(problem)) and _tile_counts(problem, rows, pack)[1] > dealt
    return Plan(
        "streaming", rows, keys, 4 if q_row + v_row <= 256 else 2, device.multiprocessors, MAX_SPLITS, pack, dynamic
    )


def streaming(problem: Problem, device: Device, *, tall: bool = True) -> Plan:
    """Give a tile two consumers; one if it would be half empty or SMs would idle; three if softmax outweighs wgmmas."""
    usual, sms = _streaming_with(128, problem, device), device.multiprocessors
    # Of several packed sequences, some are taken to be twice as long as the mean.
    queries = min(problem.length, 2 * problem.length // problem.batch) if problem.packed else problem.length
    _, tiles = _tile_counts(problem, usual.rows, usual.pack)
    few_tiles = tiles <= (sms if is_uneven(problem) else sms // 2) and _blocks(problem, usual) <= 16
    if few_tiles or queries * usual.pack <= 64:
        return _streaming_with(64, problem, device)
    if tall and max(problem.head_size, problem.v_size) <= 72 and tiles > sms:
        taller = _streaming_with(192, problem, device)
        if TALL_TILE_COST * ceil_div(tiling(problem, taller).tiles, sms) < ceil_div(tiles, sms):
            return taller
    return usual


def _hopper_plans(problem: Problem, device: Device) -> list[Plan]:
    """Return the Gluon plans that suit the problem, best first."""
    sms, general = device.multiprocessors, streaming(problem, device)
    dense = problem.mask == "none" and problem.plain and not problem.packed
    if not dense or (problem.head_size, problem.v_size) not in ((64, 64), (128, 128)):
        return [general]
    if problem.keys * problem.head_size <= 256 * 64:
        keys = max(64, next_power_of_2(problem.keys))
        resident = Plan("resident", 64, keys, 2, sms * (3 if keys * problem.head_size <= 128 * 64 else 2))
        return [resident, replace(resident, programs=2 * resident.programs)]
    if ceil_div(problem.length, 64) * problem.batch * problem.heads > sms:
        return [general, replace(general, splits=1)]
    # The split-KV kernel starts 3 us sooner, but reads the keys once for every 64 rows.
    splits = [Plan("split", 64, 8192 // problem.head_size, 2, per_sm * sms) for per_sm in (1, 2)]
    if problem.length > 128 and problem.keys > 4096:
        return [general, *splits]
    return [*(splits if problem.length <= 64 and problem.head_size == 64 else splits[::-1]), general]


def _suits_hopper(problem: Problem, device: Device) -> bool:
    sizes_suit = problem.head_size % 8 == problem.v_size % 8 == 0 and min(problem.head_size, problem.v_size) >= 32
    return device.sm == (9, 0) and problem.regular and problem.keys > 0 and problem.batch > 0 and sizes_suit


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return [*(_hopper_plans(problem, device) if _suits_hopper(problem, device) else ()), portable(problem, device)]


def default(problem: Problem, device: Device) -> Plan:
    return _hopper_plans(problem, device)[0] if _suits_hopper(problem, device) else portable(problem, device)


def other_lengths(problem: Problem) -> list[Problem]:
    """Vary the number of keys, which changes between calls too."""
    return [replace(problem, keys=keys) for keys in (64, 128, 256, 2**16)]


def table_words(problem: Problem, plan: Plan) -> int:
    """Return the size of the tile scheduler's table, padded to 16 bytes."""
    if problem.mask == "images":
        return 4 * ceil_div(1 + problem.length, 4)
    return 4 if plan.dynamic else 0


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    """Count the table, the split tiles' headers, and for each row of each split an fp32 output and an lse."""
    work = tiling(problem, plan)
    partial_words = work.num_partials * plan.rows * (padded(problem.v_size) + 2)
    header_words = 4 * (work.tiles - work.whole_tiles) if plan.kernel == "streaming" else 0
    return 4 * (table_words(problem, plan) + header_words + partial_words) if work.tiles else 0


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return 128 * device.multiprocessors  # the last wave repeats with at most this period
