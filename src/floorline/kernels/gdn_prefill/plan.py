"""How many rows of a state a program holds, and into how many pieces a long sequence is cut.

Rows are independent, but every program of a head repeats its loads and solves. So a state is divided only as finely as
it takes to fill the GPU. Pieces take about three times the work, and pay where most SMs would be idle. The plan cannot
see the lengths: it provides programs for what may come, and the kernels decide which sequences get them.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from floorline.hardware.device import H100, Device
from floorline.kernels.gdn_decode import plan as decode
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import T

MAX_KEY_SIZE = 256
MAX_TOKENS = 2**29  # positions are 32-bit
MAX_PROGRAMS = 2**31 - 1
HOPPER_SIZE = 128
CHUNK = 16
STEP = 2 * CHUNK  # tokens by which the `hopper` kernels advance a state
LEAST_PIECE = 4 * STEP
MOST_SUMMARIES = 264  # of pieces' heads in the workspace: two for each SM of an H100
SUMMARY_BYTES = 2 * 4 * HOPPER_SIZE**2

# Microseconds on an H100. A step's time is by the rows that a CTA holds.
_STEP_US = {64: 0.77, 128: 1.15}
_SUMMARY_STEP_US = {64: 0.66, 128: 0.88}
_CTA_US = 6.0  # to start a CTA of 128 rows, and to load and store them
_CUTTING_US = {64: 2.5, 128: 7.0}  # for the two more kernels, and for each wave of summaries
_HANDOVER_US = 1.5  # for each cut but the first
_IDLE_US = 2.5  # lost to a plan with pieces if no sequence is long enough to cut
_NARROW_LEAD_US = 1.7  # by which a narrow CTA is ahead of pieces, in what neither estimate counts
_LEAD_PER_HEAD_US = 0.1  # and more for each head, fitted at 8 and 16


class _PackedInputs(decode.Inputs[T]):
    cu_seqlens: T


class Args(decode.SharedArgs[T], _PackedInputs[T]):
    """The arguments, with `cu_seqlens` after `b`."""

    save_at: T | None
    saved_state: T | None


@dataclass(frozen=True)
class Problem:
    length: int  # tokens in all
    sequences: int
    value_heads: int
    value_size: int
    key_size: int
    aligned: bool  # the addresses and strides of q, k, v, the states and the output are divisible by 16
    fp16: bool = False  # q, k and v are, or else bf16


@dataclass(frozen=True)
class Plan:
    implementation: str
    chunk: int
    rows: int  # of a head's state, in one program
    longest_first: bool = False
    pieces: int = 1  # into which a sequence of all the tokens would be cut
    summary_rows: int = HOPPER_SIZE  # as `rows`, in the kernel that summarises the pieces


class Cutting(NamedTuple):
    piece: int  # tokens between cuts
    longest_uncut: int
    cuts: int
    sequences: int  # at most this many are cut


class Halving(NamedTuple):
    spares: int  # this many of the longest sequences get a second program, for half their rows
    longest_unhalved: int


def program_count(problem: Problem, rows: int) -> int:
    return problem.sequences * problem.value_heads * ceil_div(problem.value_size, rows)


def is_narrow(problem: Problem, rows: int) -> bool:
    """Return whether a CTA's warps divide the state's columns, which is quicker than leaving 16 rows to one of them."""
    return rows == 16 and not problem.fp16


def _most_pieces(problem: Problem) -> int:
    return max(min(MOST_SUMMARIES // problem.value_heads, ceil_div(problem.length, LEAST_PIECE)), 1)


def _pieces_us(plan: Plan, steps: float) -> float:
    """Estimate the time of pieces of this many steps. With 128 rows, their summaries take two waves."""
    waves = 2 if plan.rows == HOPPER_SIZE else 1
    summaries = steps * _SUMMARY_STEP_US[plan.summary_rows] + _CUTTING_US[plan.summary_rows]
    return waves * summaries + steps * _STEP_US[max(plan.rows, 64)]


def cutting(problem: Problem, plan: Plan) -> Cutting:
    """Say where sequences are cut. One stays whole if that takes no longer than the pieces do."""
    steps = max(ceil_div(problem.length, min(plan.pieces, _most_pieces(problem)) * STEP), 1)
    longest = math.floor((_pieces_us(plan, steps) + _HANDOVER_US) / _STEP_US[64]) * STEP
    if problem.length <= longest:
        return Cutting(0, 0, 0, 0)
    most = min(problem.sequences, problem.length // (longest + 1))
    return Cutting(steps * STEP, longest, (problem.length - 1) // (steps * STEP), most)


def _mean_load_us(problem: Problem) -> float:
    """Estimate an SM's share of the work, in CTAs of 128 rows."""
    head = problem.length / STEP * _STEP_US[128] + problem.sequences * _CTA_US
    return head * problem.value_heads / H100.multiprocessors


def halving(problem: Problem, plan: Plan) -> Halving:
    """Say which sequences get two programs: those that one would still run when the rest is nearly done."""
    if not (plan.longest_first and plan.rows == HOPPER_SIZE):
        return Halving(0, 0)
    # Of even lengths none is halved, since that could add a wave.
    longest = max(0.85 * _mean_load_us(problem) / _STEP_US[128] * STEP, 1.25 * problem.length / problem.sequences)
    longest = min(math.floor(longest), MAX_TOKENS)
    return Halving(min(problem.length // (longest + 1), problem.sequences), longest)


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan("triton", 128, max(16, next_power_of_2(problem.value_size)))
    return Plan("triton", CHUNK, 32)


def _whole(problem: Problem, device: Device, rows: int) -> Plan:
    return Plan("hopper", CHUNK, rows, program_count(problem, HOPPER_SIZE // 2) > device.multiprocessors)


def _in_pieces(problem: Problem, device: Device) -> list[tuple[float, Plan]]:
    """Return the ways to cut a sequence of all the tokens, each with its time, that fill the GPU at most once."""
    found, steps, room = [], problem.length / STEP, device.multiprocessors // problem.value_heads
    # Every piece but the last is summarised, by two CTAs of 128 rows or four of 64, and the first needs half that.
    most_pieces, longest_first = _most_pieces(problem), _whole(problem, device, HOPPER_SIZE).longest_first
    for rows, summary_rows, most in ((64, 64, (room + 6) // 4), (64, 128, room // 2), (128, 128, room)):
        if min(most, most_pieces) <= 2:
            continue
        plan = Plan("hopper", CHUNK, rows, longest_first, 1, summary_rows)
        best = ((_pieces_us(plan, steps) - _pieces_us(plan, 0)) / _HANDOVER_US) ** 0.5
        if (pieces := min(most, most_pieces, math.floor(best))) > 2:
            cut = Plan("hopper", CHUNK, rows, longest_first, pieces, summary_rows)
            found.append((_pieces_us(plan, steps / pieces) + _HANDOVER_US * (pieces - 2), cut))
    return found


def default(problem: Problem, device: Device) -> Plan:
    if not (device.sm == (9, 0) and problem.aligned and problem.key_size == problem.value_size == HOPPER_SIZE):
        return portable(problem, device)
    # A head's programs all read the same keys. Past the first steps, 16 rows each on most of the SMs wait for L2.
    # The narrow kernel asks less of it, since its CTAs share out their prefetch.
    crowded = not is_narrow(problem, 16) and 2 * program_count(problem, 16) > device.multiprocessors
    sizes = (32, 64) if crowded and problem.length > 80 * problem.sequences else (16, 32, 64)
    fitting = (rows for rows in sizes if program_count(problem, rows) <= device.multiprocessors)
    whole = _whole(problem, device, next(fitting, HOPPER_SIZE))
    ways = [way for way in _in_pieces(problem, device) if way[1].rows == HOPPER_SIZE or whole.rows < HOPPER_SIZE]
    if not (ways and problem.sequences):
        return whole
    cut_us, cut = min(ways, key=lambda way: way[0])
    worst_us = problem.length / STEP * _STEP_US[64]
    lead_us = _NARROW_LEAD_US + _LEAD_PER_HEAD_US * problem.value_heads if is_narrow(problem, whole.rows) else 0
    # The longest of N sequences with random bounds has (1 + 1/2 + ... + 1/N) / N of the tokens. A fifth more is
    # provided for, less what it costs to find nothing to cut.
    share = (math.log(problem.sequences) + 0.58 + 0.5 / problem.sequences) / problem.sequences
    likely_us = min(1.2 * share * worst_us - _IDLE_US, worst_us - lead_us)
    # In a large batch the idle kernels cost little, and guard against one sequence with most of the tokens.
    return cut if cut_us < likely_us or (cut_us < 0.7 * worst_us and _mean_load_us(problem) > 75) else whole


def candidates(problem: Problem, device: Device) -> list[Plan]:
    if (first := default(problem, device)).implementation == "triton":
        return [first]
    whole = (_whole(problem, device, rows) for rows in (16, 32, 64, 128))
    return list(dict.fromkeys([first, *whole, *(plan for _, plan in _in_pieces(problem, device))]))


def other_lengths(problem: Problem) -> list[Problem]:
    return [replace(problem, sequences=2**power) for power in range(12)]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    """Return room for as many pieces as any plan has, so that the need never falls as the tokens grow."""
    return (_most_pieces(problem) - 1) * problem.value_heads * SUMMARY_BYTES if plan.pieces > 1 else 0
