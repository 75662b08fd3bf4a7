"""Choosing a kernel, a step and a number of splits.

Decode attention reads each key and value once, so a plan's job is to keep enough loads in flight on every SM. A
program takes one KV head of one sequence. In a small batch, every sequence is split among several programs until the
GPU is full. In a larger one whose lengths are on the device, the programs cut the long sequences themselves. A call of
a few hundred keys waits on latency instead, and gets the kernel with the fewest instructions.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

MAX_HEAD_SIZE = 256
MAX_TOKENS = 8
MAX_SPLITS = 128
MAX_COHORT = 64  # sequences whose lengths a program compares
MAX_SPLIT_BATCH = 16  # sequences that are few enough for every one to be split as if it were the longest
SCALE_BLOCK = 64  # scales may change at multiples of this many tokens, so no step over an INT8 cache is longer

# Measured on an H100.
SHARE_BYTES_PER_US = 24_000  # of each SM, when all stream
SM_BYTES_PER_US = 72_000  # of one SM alone
SM_CODE_BYTES_PER_US = 36_000  # unpacking is then the limit
MERGE_US = 1.7
LEAST_PIECE_BYTES = 2**17  # streaming them takes an SM about as long as merging the pieces does
SATURATING_SMS = 70  # that together draw all of the memory's bandwidth; over 8-bit codes, half as many again


class Args(Arguments[T]):
    q: T
    k_cache: T
    v_cache: T
    seq_lens: T | None
    k_scale: T | None
    v_scale: T | None
    page_table: T | None
    kv_indptr: T | None
    kv_indices: T | None
    sink: T | None
    dropped: T | None
    first_key: T | None
    output: T
    lse: T | None
    sm_scale: float | None
    window: int | None
    softcap: float | None
    return_lse: bool
    lse_base2: bool


class DecodeArgs(Args[T]):
    """With what `gqa_prefill` does not share."""

    even_lengths: bool


@dataclass(frozen=True)
class Problem:
    length: int  # sequences
    context: int  # the keys that a sequence is expected to see, rounded up to a power of two
    kv_heads: int
    rows: int  # query heads per KV head, times query tokens
    head_size: int
    paged: bool
    int8: bool
    aligned: bool  # the addresses and strides of the caches and their scales are divisible by 16
    fp8: bool = False
    # "full" if each sequence has `context` keys. Else only the device knows, and that is their "limit" or "mean".
    # "even" is a limit of lengths that the caller says are about equal.
    lengths: str = "full"

    @property
    def coded(self) -> bool:
        """Whether the cache holds 8-bit codes."""
        return self.int8 or self.fp8


@dataclass(frozen=True)
class Plan:
    implementation: str
    keys: int  # in a step: of a program, or in the hopper kernel of each warp
    warps: int
    stages: int  # 1 stands for the direct kernel, where that suits
    programs: int  # keys are split until there are about this many
    channels: int = MAX_HEAD_SIZE  # of the values, that a program of the direct kernel takes
    longest_first: bool = False  # the device cuts long sequences into pieces, which start by size; see balance.py


class Sharing(NamedTuple):
    """How a `longest_first` plan cuts a batch."""

    cohort: int  # sequences that are balanced together
    cuts: int  # their keys, divided by this, make a usual piece
    whole: float  # nothing is cut or sorted unless a sequence has this fraction of their keys, and `least` more
    least: float  # keys of a usual piece


def tile_rows(problem: Problem) -> int:
    return 8 if problem.rows <= 8 or problem.head_size > 128 else 16


def _tiles(problem: Problem) -> int:
    return problem.kv_heads * ceil_div(problem.rows, tile_rows(problem))


def unsplit_programs(problem: Problem) -> int:
    return problem.length * _tiles(problem)


def _key_bytes(problem: Problem) -> int:
    return 2 * problem.head_size * (1 if problem.coded else 2)


def sharing(problem: Problem, plan: Plan) -> Sharing:
    cohort = ceil_div(problem.length, ceil_div(problem.length, MAX_COHORT)) if problem.length else 1
    programs, tiles = max(unsplit_programs(problem), 1), _tiles(problem)
    cuts, means = plan.programs // tiles, 1.25  # in several waves, even slightly uneven lengths gain from being sorted
    if programs < 2 * SATURATING_SMS:  # with an SM to itself, a program can stream more than its share
        means = programs / SATURATING_SMS / (1.5 if problem.coded else 1)
        if 2 * programs <= plan.programs:  # even lengths may be cut too, and must not spill into a second wave
            cuts = min(plan.programs // programs, MAX_SPLITS // cohort) * cohort
        else:
            cuts = max(1, cuts // ceil_div(programs, tiles * cohort))
            means = max(means, 1.25, 1.25 * cohort / cuts)  # a shorter sequence is one piece anyway
    return Sharing(cohort, max(1, min(cuts, MAX_SPLITS)), means / cohort, LEAST_PIECE_BYTES / _key_bytes(problem))


def split_count(problem: Problem, plan: Plan) -> int:
    """Count the splits of every sequence, which a second kernel merges."""
    if plan.longest_first:
        return 1
    step = plan.keys * (plan.warps if plan.implementation == "hopper" else 1)
    return max(1, min(plan.programs // max(1, unsplit_programs(problem)), problem.context // step, MAX_SPLITS))


def grid(problem: Problem, plan: Plan) -> tuple[int, int, int]:
    if not plan.longest_first:
        return unsplit_programs(problem), split_count(problem, plan), 1
    shares = sharing(problem, plan)
    return _tiles(problem), shares.cohort + shares.cuts, ceil_div(problem.length, shares.cohort)


def suits_direct(problem: Problem) -> bool:
    return not problem.coded and problem.rows <= 8 and problem.head_size <= 128


def _splitting_pays(problem: Problem, device: Device) -> bool:
    """Compare the two times. An SM alone streams three times its share, so a third of the SMs is as good as all."""
    program_bytes = problem.context * _key_bytes(problem)
    alone_us = program_bytes / (SM_CODE_BYTES_PER_US if problem.coded else SM_BYTES_PER_US)
    together_us = program_bytes * unsplit_programs(problem) / (SHARE_BYTES_PER_US * device.multiprocessors)
    return together_us + MERGE_US < alone_us


def _balancing_pays(problem: Problem, device: Device) -> bool:
    """Return whether one long sequence could cost much more than looking for it does, which is 0.5 to 2 us."""
    programs, sms = unsplit_programs(problem), device.multiprocessors
    if problem.lengths == "full" or not 1 < problem.length <= MAX_COHORT * (2**16 - 1):  # the grid's limit
        return False
    if problem.length <= MAX_SPLIT_BATCH and programs <= sms // 3:
        return False
    if problem.lengths == "even" and programs <= sms:  # more waves gain from the balanced plans' stages
        return False
    # A mean bounds no sequence. But one wave of short ones is so quick that looking would be felt.
    one_wave = sms // 3 < programs <= sms
    if problem.lengths == "mean" and not one_wave:
        return True
    pieces = 8 if one_wave and problem.paged and not problem.coded else 4
    if pieces == 8 and problem.lengths == "mean" and problem.length <= 8 and 2 * programs <= sms:
        pieces = 32 if 8 * programs <= 3 * sms else 16  # even lengths would be cut too, so `_guarded` serves longer
    return problem.context * _key_bytes(problem) >= pieces * LEAST_PIECE_BYTES


def _split_programs(problem: Problem, device: Device) -> int:
    """Fill the GPU and, if one of a few sequences may hold nearly all the keys, give each enough of it."""
    sms = device.multiprocessors
    if problem.lengths == "full" or problem.length > MAX_SPLIT_BATCH:
        return sms
    each = sms if problem.context * _key_bytes(problem) >= 2**21 else sms // 4
    return min(max(problem.length * each, sms), 6 * sms)


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan("triton", SCALE_BLOCK if problem.int8 else 1024, 1, 1, 1)
    keys = 32 if problem.head_size > 128 else 64
    # Unaligned vectors load an element at a time, each with an address of its own in registers.
    plan = Plan("triton", keys if problem.aligned else max(16, keys // 4), 4, 2, 4 * device.multiprocessors)
    return replace(plan, longest_first=_balancing_pays(problem, device))


def _streaming(problem: Problem, warps: int, stages: int, programs: int) -> Plan:
    """Plan the streaming kernel. Wider heads and more queries leave room for fewer keys and warps."""
    keys = 32 if problem.coded and problem.head_size * tile_rows(problem) <= 1024 else 16
    return Plan("hopper", keys, min(warps, 4) if problem.head_size > 128 else warps, stages, programs)


def _balanced(problem: Problem, device: Device) -> Plan:
    programs, sms = unsplit_programs(problem), device.multiprocessors
    if programs <= sms or problem.head_size > 128:
        deep = problem.paged and not problem.coded and problem.head_size == 128 and problem.rows <= 8
        return replace(_streaming(problem, 8, 3 if deep else 2, sms), longest_first=True)
    # Two stages leave room for three programs on an SM, which suits short ones, or a batch that is then one wave.
    stages = 2 if problem.int8 or problem.context < 512 or 2 * sms < programs <= 3 * sms else 3
    # Finer pieces even out the end of a long call, and cost a shorter one more merges than that is worth.
    long = problem.context * _key_bytes(problem) >= 2**20 and problem.length <= MAX_COHORT and not problem.coded
    plan = replace(_streaming(problem, 4, stages, (3 if long else 2) * sms), longest_first=True)
    return replace(plan, keys=32) if problem.head_size * tile_rows(problem) <= 512 else plan


def _guarded(problem: Problem, plan: Plan, device: Device) -> Plan:
    """Let one wave of whole sequences cut one that holds much of the batch's keys, which a mean does not rule out.

    Its pieces fill only a quarter of the SMs, so that few programs are left over when nothing is cut.
    """
    programs, short = device.multiprocessors // 4, problem.context * _key_bytes(problem) < 8 * LEAST_PIECE_BYTES
    if problem.lengths != "mean" or problem.length < 2 or short or programs < 2 * _tiles(problem):
        return plan
    return replace(plan, programs=programs, longest_first=True)


def _direct(problem: Problem, device: Device) -> Plan | None:
    """Plan the direct kernel, if the call is so short that every program can take its keys in one step."""
    programs, sms = unsplit_programs(problem), device.multiprocessors
    if not suits_direct(problem) or programs > sms:
        return None
    ragged = problem.paged and problem.length > 1  # `context` is then about half of the longest
    longest = problem.context * (2 if ragged else 1)
    if longest > 256:
        return Plan("hopper", 16, 4, 1, sms) if programs * longest <= 64 * sms else None
    plan = Plan("hopper", 16 if longest <= 128 else 32, 4 if longest <= 64 else 8, 1, 1)
    if programs * problem.head_size // 32 <= sms:  # programs that each read all of K and a part of V need no merge
        return replace(plan, channels=32)
    return plan if ragged else None  # with every warp busy, the streaming kernel is up to 13% faster


def default(problem: Problem, device: Device) -> Plan:
    if not (device.sm == (9, 0) and problem.aligned and problem.head_size in (64, 128, 256)):
        return portable(problem, device)
    if direct := _direct(problem, device):
        return direct
    waves = unsplit_programs(problem) / device.multiprocessors
    if _balancing_pays(problem, device):
        return _balanced(problem, device)
    if _splitting_pays(problem, device):
        return _streaming(problem, 4, 2, _split_programs(problem, device))
    if waves > 1:
        return _streaming(problem, 2 if waves > 3 and not problem.paged else 4, 2 if waves > 3 else 3, 1)
    if problem.context > 64 and (waves < 0.75 or problem.paged):  # an SM has more than its share to stream
        return _guarded(problem, _streaming(problem, 8, 3 if problem.paged and not problem.coded else 2, 1), device)
    return _streaming(problem, 4, 3 if problem.coded else 2, 1)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    if (first := default(problem, device)).implementation == "triton":
        return [replace(first, programs=waves * device.multiprocessors) for waves in (4, 2, 8)]
    sms = device.multiprocessors
    others = [(4, 2, sms), (4, 3, sms), (8, 2, sms if first.longest_first else 1), (2, 2, first.programs)]
    plans = (replace(_streaming(problem, *each), longest_first=first.longest_first) for each in others)
    return list(dict.fromkeys([first, *plans]))


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    """Make room for the fp32 result, and the log-sum-exp's two terms, of each split of each query."""
    if plan.longest_first:  # a counter and a tile for each program
        rows = 4 if problem.rows <= 4 and plan.implementation == "hopper" else tile_rows(problem)
        return math.prod(grid(problem, plan)) * (16 + 4 * rows * (max(16, next_power_of_2(problem.head_size)) + 2))
    splits, words = split_count(problem, plan), 2 * ceil_div(problem.head_size, 2) + 2
    return 4 * problem.length * problem.kv_heads * problem.rows * splits * words if splits > 1 else 0


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return 8 * device.multiprocessors


def other_lengths(problem: Problem) -> list[Problem]:
    """Add to a warm-up every small batch, since with many KV heads a plan may hold for only a few sizes."""
    return [replace(problem, length=length) for length in range(2, 32)] if problem.length == 1 else []
