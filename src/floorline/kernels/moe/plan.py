"""Choosing the layer's kernels, and laying out its workspace. A pair is a token and one of its experts."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from floorline.hardware.device import Device
from floorline.kernels.grouped_gemm_fp8_fp4 import plan as grouped
from floorline.kernels.grouped_gemm_fp8_fp4.plan import LINE
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

DIRECT_ROWS = 8  # of weights, in a job of the direct kernels
CHUNK = 128  # of K, in one load of a quad there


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


DIRECT = Plan(1, DIRECT_ROWS, CHUNK, stages=1, direct=True)


class Jobs(NamedTuple):
    """How a CTA of a direct kernel shares out its rows of weights."""

    chunks: int  # in a job: even, and up to 8
    parts: int  # the jobs of one row
    warps: int
    registers: int = 80
    blocks: int = 1


def jobs(k: int, vectors: int) -> Jobs:
    parts = ceil_div(k, 6 * CHUNK)
    return Jobs(2 * ceil_div(k, 2 * parts * CHUNK), parts, min(next_power_of_2(parts * vectors), 8))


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
    plans = [Plan(**vars(plan)) for plan in grouped.candidates(problem.gate_up, device)]
    return [DIRECT, *plans] if plans[0].programs else plans


def default(problem: Problem, device: Device) -> Plan:
    plan = Plan(**vars(grouped.default(problem.gate_up, device)))
    return DIRECT if plan.programs and problem.length <= 2 else plan


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    if plan.direct:
        return 2 * problem.pairs * problem.inner
    return LINE * workspace(problem).end if problem.length else 0
