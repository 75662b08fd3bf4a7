"""Choosing the layer's kernels, and laying out its workspace. A pair is a token and one of its experts."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from floorline.hardware.device import Device
from floorline.kernels.grouped_gemm_fp8_fp4 import plan as grouped
from floorline.kernels.grouped_gemm_fp8_fp4.plan import LINE
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

MAX_DIRECT_SIZE = 2**18  # of D and I, which lie along the grid's second axis
# Fitted on an H100: the bytes that each way gets through in a microsecond, and what it costs besides.
DIRECT_RATE, DIRECT_EXTRA_K = 3.8e6, 512  # of every pair's weights. A row takes as long as if it were this much longer
SORTED_RATE, SORTED_EXTRA_US = 2.85e6, 19  # of the weights of the experts in use


class Args(Arguments[T]):
    x: T
    ids: T
    weights: T
    w13: T
    w13_scale: T
    w2: T
    w2_scale: T
    w13_bias: T | None
    w2_bias: T | None
    out: T
    interleaved: bool
    limit: float | None
    alpha: float
    up_offset: float

    @property
    def activation(self) -> tuple[float | None, float, float]:
        """The limit, alpha and offset as kernel arguments, for which an int would be another type."""
        return None if self.limit is None else float(self.limit), float(self.alpha), float(self.up_offset)


@dataclass(frozen=True)
class Problem:
    length: int  # M
    top_k: int
    experts: int
    width: int  # D
    inner: int  # I
    dense: bool  # the weights and their scales are contiguous, and they and the rows of x are aligned

    @property
    def pairs(self) -> int:
        return self.length * self.top_k

    @property
    def gate_up(self) -> grouped.Problem:
        return grouped.Problem(self.pairs, self.experts, 2 * self.inner, self.width, grouped.WEIGHT_GROUP, self.dense)

    @property
    def down(self) -> grouped.Problem:
        return grouped.Problem(self.pairs, self.experts, self.width, self.inner, grouped.WEIGHT_GROUP, self.dense)


@dataclass(frozen=True)
class Plan(grouped.Plan):
    """The tiles of both grouped GEMMs."""

    direct: bool = False  # no GEMMs, but a product of a matrix and a vector for each pair

    @property
    def implementation(self) -> str:
        return "hopper" if self.direct else super().implementation


DIRECT = Plan(1, 8, 128, stages=1, direct=True)


class Jobs(NamedTuple):
    """How a CTA of a direct kernel shares out its rows of weights."""

    chunks: int  # of `DIRECT.depth` in a job: even, and up to 8
    parts: int  # the jobs of one row
    warps: int


def _jobs(k: int, vectors: int, most_chunks: int, most_warps: int) -> Jobs:
    parts = ceil_div(k, most_chunks * DIRECT.depth)
    return Jobs(2 * ceil_div(k, 2 * parts * DIRECT.depth), parts, min(next_power_of_2(parts * vectors), most_warps))


def gate_up_jobs(problem: Problem) -> Jobs:
    """Take long jobs on eight warps or short ones on four, whichever leaves less of the last turn idle."""
    choices = (_jobs(problem.width, 2, 6, 8), _jobs(problem.width, 2, 4, 4))
    return min(choices, key=lambda each: ceil_div(2 * each.parts, each.warps) * each.warps * each.chunks)


def down_jobs(problem: Problem) -> Jobs:
    """This kernel has few CTAs, so four warps would keep too few loads in flight."""
    return _jobs(problem.inner, problem.top_k, 6, 8)


class Workspace(NamedTuple):
    """The line on which each part starts. A row is a pair's place when the pairs are sorted by expert."""

    hidden: int  # bf16 [pairs, I], by row. It is first, since a TMA descriptor starts where its tensor does
    results: int  # bf16 [pairs, D], by row
    counters: int  # a line for each GEMM's tile scheduler
    offsets: int  # int32 [E + 1]: each expert's first row
    row_tokens: int  # int32 [pairs]
    pair_rows: int  # int32 [pairs]
    end: int


def workspace(problem: Problem) -> Workspace:
    pairs, offsets = problem.pairs, 4 * (problem.experts + 1)
    sizes = (0, 2 * pairs * problem.inner, 2 * pairs * problem.width, 2 * LINE, offsets, 4 * pairs, 4 * pairs)
    return Workspace(*itertools.accumulate(ceil_div(size, LINE) for size in sizes))


def portable(problem: Problem, device: Device) -> Plan:
    return Plan(**vars(grouped.portable(problem.gate_up, device)))


def candidates(problem: Problem, device: Device) -> list[Plan]:
    plans = [Plan(**vars(plan)) for plan in grouped.tiled_candidates(problem.gate_up, device)]
    return [DIRECT, *plans] if plans[0].programs and max(problem.width, problem.inner) <= MAX_DIRECT_SIZE else plans


def _direct_is_faster(problem: Problem) -> bool:
    """The direct kernels start sooner, but decode an expert once for each of its tokens. Routing is taken as even."""
    width, inner, weight_bytes = problem.width, problem.inner, 0.5 + 1 / grouped.WEIGHT_GROUP
    used = problem.experts * (1 - (1 - min(problem.top_k / problem.experts, 1)) ** problem.length)
    lengthened = 2 * inner * (width + DIRECT_EXTRA_K) + width * (inner + DIRECT_EXTRA_K)
    sorted_us = SORTED_EXTRA_US + used * 3 * width * inner * weight_bytes / SORTED_RATE
    return problem.length <= 8 and problem.pairs * lengthened * weight_bytes / DIRECT_RATE < sorted_us


def default(problem: Problem, device: Device) -> Plan:
    if DIRECT in candidates(problem, device) and _direct_is_faster(problem):
        return DIRECT
    return Plan(**vars(grouped.tiled_default(problem.gate_up, device)))


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    if plan.direct:
        return 2 * problem.pairs * problem.inner
    return LINE * workspace(problem).end if problem.length else 0
