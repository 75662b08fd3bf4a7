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
MAX_SPLITS = 32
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

    @property
    def implementation(self) -> str:
        return "triton" if self.kernel == "portable" else "hopper"


@dataclass(frozen=True)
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
    """Return whether tiles differ in their number of keys, so that they are scheduled dynamically."""
    return problem.packed or problem.mask != "none"


def _last_wave_splits(last_wave: int, blocks: int, plan: Plan) -> int:
    if 2 * last_wave <= plan.programs or plan.kernel == "split":
        return min(max(1, plan.programs // last_wave), plan.splits)
    # Two waves of thirds gain 1.5% of a whole call at 48 KV blocks, and lose at 21.
    return min(3, plan.splits) if 3 * last_wave <= 2 * plan.programs and blocks >= 48 else 1


def tiling(problem: Problem, plan: Plan) -> Tiling:
    if problem.packed:  # each sequence may add a ragged tile, and so may the rows before the first and after the last
        per_head = problem.length // plan.rows + problem.batch + 2 if problem.length else 0
        return Tiling(per_head, per_head * problem.heads, per_head * problem.heads, 1)
    per_head, blocks = ceil_div(problem.length, plan.rows), ceil_div(problem.keys, plan.keys)
    tiles = per_head * problem.heads * problem.batch
    last_wave = tiles if plan.kernel == "split" else tiles % plan.programs
    if last_wave and plan.kernel != "resident" and not (is_uneven(problem) and tiles > plan.programs):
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
    small = (
        max(problem.head_size, problem.v_size) <= 128 and problem.regular
    )  # unaligned vectors hold an address for each element
    stages = 3 if device.shared_bytes > 2**17 else 2
    return Plan("portable", 64, 64 if small else 16, stages, 2 * device.multiprocessors)


def _hopper_plans(problem: Problem, device: Device) -> list[Plan]:
    """Return the Gluon plans that suit the problem, best first."""
    sms, streaming = device.multiprocessors, Plan("streaming", 128, 128, 2, device.multiprocessors)
    if is_uneven(problem):
        return [streaming]
    if problem.keys * problem.head_size <= 256 * 64:
        keys = max(64, next_power_of_2(problem.keys))
        resident = Plan("resident", 64, keys, 2, sms * (3 if keys * problem.head_size <= 128 * 64 else 2))
        return [resident, replace(resident, programs=2 * resident.programs)]
    if ceil_div(problem.length, 64) * problem.batch * problem.heads > sms:
        return [streaming, replace(streaming, splits=1)]
    # The split-KV kernel starts 3 us sooner, but reads the keys once for every 64 rows.
    splits = [Plan("split", 64, 8192 // problem.head_size, 2, per_sm * sms) for per_sm in (1, 2)]
    if problem.length > 128 and problem.keys > 4096:
        return [streaming, *splits]
    return [*(splits if problem.length <= 64 and problem.head_size == 64 else splits[::-1]), streaming]


def candidates(problem: Problem, device: Device) -> list[Plan]:
    suits = device.sm == (9, 0) and problem.regular and problem.head_size in (64, 128) and problem.keys
    suits = suits and problem.v_size == problem.head_size and not problem.window
    suits = suits and (problem.plain or problem.mask == "images")
    return [*(_hopper_plans(problem, device) if suits else ()), portable(problem, device)]


def default(problem: Problem, device: Device) -> Plan:
    return candidates(problem, device)[0]


def other_lengths(problem: Problem) -> list[Problem]:
    """Vary the number of keys, which changes between calls too."""
    return [replace(problem, keys=keys) for keys in (64, 128, 256, 2**16)]


def table_words(problem: Problem, plan: Plan) -> int:
    """Return the size of the tile scheduler's table, padded to 16 bytes."""
    if problem.mask == "images":
        return 4 * ceil_div(1 + 2 * problem.batch + problem.length, 4)
    return 4 if is_uneven(problem) and plan.kernel == "streaming" else 0


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    """Count the table, and then an fp32 output and the lse's two terms for each row of each split."""
    work = tiling(problem, plan)
    partial_words = work.num_partials * plan.rows * (padded(problem.v_size) + 2)
    return 4 * (table_words(problem, plan) + partial_words) if work.tiles else 0


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return 128 * device.multiprocessors  # the last wave repeats with at most this period
