"""Choosing a kernel and a number of splits.

A CTA takes a tile of one row's heads through that row's lists, a step of keys at a time. Decode batches have fewer
rows than the GPU has SMs, so their heads are cut into narrower tiles and their steps are split among CTAs. The hopper
kernel merges the splits within a cluster, and the portable one with a second kernel.
"""

from dataclasses import dataclass, replace

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

HEAD_DIM = 512
MAX_HEADS = 2**16
MAX_KEYS = 2**30  # in a list; positions are 32-bit
MAX_ROWS = 2**30
MAX_SPLITS = 16
TILE = 64  # keys in a step of the hopper kernels, and the most heads of a CTA
SPLIT_STATS = 4  # floats beside a split's partial: the lse's two terms, and a scale for each half of the channels

MAX_CLUSTER = 8
# The splits that the hopper decode may take, by the heads of a CTA.
SPLITS = {16: (1, 2, 4, 8), 32: (1, 2, 4, 8), 64: (1, 2, 4)}

# Decode's costs on an H100, by the heads of a CTA. A wave's cost is that of its start and its end.
STEP_US = {16: 1.4, 32: 1.7, 64: 2.1}
WAVE_US = {16: 4.8, 32: 5.5, 64: 7.6}
MERGE_US = 0.6
LAUNCH_US = 2.0
# The persistent kernel starts once, and a row's ends overlap its neighbours. Fitted on an H200, at ten steps a row.
PERSISTENT_START_US, PERSISTENT_ROW_US, PERSISTENT_STEP_US = 7.0, 1.5, 1.87


class PrefillArgs(Arguments[T]):
    q: T
    kv: T
    indices: T
    sink: T | None
    length: T | None
    output: T
    lse: T | None
    max_logits: T | None
    sm_scale: float | None
    return_lse: bool
    return_max_logits: bool


class DecodeArgs(Arguments[T]):
    q: T
    cache8: T
    cache4: T
    indices8: T
    indices4: T
    sink: T | None
    length8: T | None
    length4: T | None
    output: T
    lse: T | None
    sm_scale: float | None
    layout: str
    return_lse: bool


Args = PrefillArgs | DecodeArgs


@dataclass(frozen=True)
class Problem:
    length: int  # rows
    heads: int
    keys: int  # that a row can list, each list rounded up to whole tiles
    packed: bool  # decode, over the quantised caches
    aligned: bool  # the addresses and strides of q, out and the keys are divisible by 16 bytes


@dataclass(frozen=True)
class Plan:
    implementation: str
    heads: int  # of a CTA
    keys: int  # in a step
    splits: int
    programs: int = 0  # CTAs of the hopper kernels that run at once
    persistent: bool = False  # decode runs on prefill's consumers, which take 64 heads and no splits


def head_tiles(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.heads, plan.heads)


def row_ctas(problem: Problem, plan: Plan) -> int:
    """Return how many CTAs share the rows, for each tile of heads and each split."""
    if plan.implementation != "hopper":
        return problem.length
    return min(problem.length, max(1, plan.programs // (head_tiles(problem, plan) * plan.splits)))


def _split_counts(problem: Problem) -> list[int]:
    """Return the numbers of splits that shorten the longest split."""
    steps = max(1, problem.keys // TILE) if problem.packed else 1
    return sorted({ceil_div(steps, ceil_div(steps, splits)) for splits in range(1, MAX_SPLITS + 1)})


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan("triton", 64, 128, 1)
    plan = Plan("triton", 16, 32 if problem.aligned else 16, 1)
    room = 2 * device.multiprocessors // max(1, problem.length * head_tiles(problem, plan))
    return replace(plan, splits=max(splits for splits in _split_counts(problem) if splits <= max(room, 1)))


def page_divisor(page_size: int) -> tuple[int, int]:
    """Return the multiplier, as an int32, and the shift that divide any index below 2^31 by `page_size`."""
    shift = (page_size - 1).bit_length()
    return -(-(2 ** (31 + shift)) // page_size) - 2**32, shift


def cluster_size(plan: Plan) -> int:
    """Return how many CTAs of the hopper decode share a row's steps."""
    return min(next_power_of_2(plan.splits), MAX_CLUSTER)


def _wave_rows(problem: Problem, plan: Plan) -> int:
    """Count the rows that the GPU decodes at once. A cluster lies in one GPC, so large ones leave SMs unused."""
    usable = plan.programs if cluster_size(plan) <= 2 else plan.programs * 10 // 11  # 120 of an H100's 132
    return max(1, usable // (cluster_size(plan) * head_tiles(problem, plan)))


def _estimate_us(problem: Problem, plan: Plan, rows: int) -> float:
    steps, merging = ceil_div(problem.keys // TILE, cluster_size(plan)), MERGE_US if plan.splits > 1 else 0.0
    waves = ceil_div(rows, _wave_rows(problem, plan))
    if plan.persistent:
        return PERSISTENT_START_US + waves * (PERSISTENT_ROW_US + PERSISTENT_STEP_US * steps)
    return waves * (WAVE_US[plan.heads] + STEP_US[plan.heads] * steps + merging)


def _decode_plans(programs: int) -> list[Plan]:
    return [Plan("hopper", heads, TILE, splits, programs) for heads in SPLITS for splits in SPLITS[heads]]


def decode_parts(problem: Problem, plan: Plan) -> list[tuple[Plan, range]]:
    """Return the launches of a hopper decode. A last wave that would leave many SMs idle is cut more finely."""
    rest = problem.length % _wave_rows(problem, plan)
    finer = min(_decode_plans(plan.programs), key=lambda each: _estimate_us(problem, each, rest))
    last_wave_us = _estimate_us(problem, plan, rest) - _estimate_us(problem, plan, 0)
    if rest == problem.length or _estimate_us(problem, finer, rest) + LAUNCH_US >= last_wave_us:
        return [(plan, range(problem.length))]
    return [(plan, range(problem.length - rest)), (finer, range(problem.length - rest, problem.length))]


def candidates(problem: Problem, device: Device) -> list[Plan]:
    """Return the plans with the lowest estimated times, the best first."""
    if device.sm != (9, 0) or not problem.aligned:
        return [portable(problem, device)]
    if not problem.packed:
        return [Plan("hopper", TILE, TILE, 1, device.multiprocessors)]

    def total_us(plan: Plan) -> float:
        return sum(LAUNCH_US + _estimate_us(problem, each, len(rows)) for each, rows in decode_parts(problem, plan))

    plans = _decode_plans(device.multiprocessors)
    if problem.heads > TILE // 2:
        plans.append(Plan("hopper", TILE, TILE, 1, device.multiprocessors, persistent=True))
    return sorted(plans, key=total_us)[:3]


def default(problem: Problem, device: Device) -> Plan:
    return candidates(problem, device)[0]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    """Count an fp16 partial and its fp32 stats for each of the portable kernel's splits of each head."""
    if plan.splits == 1 or plan.implementation == "hopper":
        return 0
    return (2 * HEAD_DIM + 4 * SPLIT_STATS) * problem.length * plan.splits * problem.heads


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return 2 * device.multiprocessors


def other_lengths(problem: Problem) -> list[Problem]:
    """Return every small batch, among which decode's plans change from one row to the next."""
    return [replace(problem, length=rows) for rows in range(1, 32)] if problem.packed and problem.length == 1 else []
