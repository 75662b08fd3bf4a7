"""Choosing the layer's kernels, and laying out its workspace. A pair is a token and one of its experts."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from floorline.hardware.device import Device
from floorline.kernels.grouped_gemm_fp8_fp4 import plan as grouped
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.arguments import Arguments, T

LINE = 128  # bytes. The workspace's parts start on lines, and are placed by them, which fits in 32 bits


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


@dataclass(frozen=True)
class Plan(grouped.Plan):
    """The tiles of both grouped GEMMs."""


class Workspace(NamedTuple):
    """The line on which each part starts. A row is a pair's place when the pairs are sorted by expert."""

    offsets: int  # int32 [E + 1]: each expert's first row. Line 0 has the GEMMs' tile counters
    row_tokens: int  # int32 [pairs]
    pair_rows: int  # int32 [pairs]
    hidden: int  # bf16 [pairs, I], by row
    results: int  # bf16 [pairs, D], by row
    end: int


def workspace(problem: Problem) -> Workspace:
    per_pair = (4, 4, 2 * problem.inner, 2 * problem.width)
    sizes = (LINE, 4 * (problem.experts + 1), *(problem.pairs * size for size in per_pair))
    return Workspace(*itertools.accumulate(ceil_div(size, LINE) for size in sizes))


def portable(problem: Problem, device: Device) -> Plan:
    return Plan(**vars(grouped.portable(problem.gate_up, device)))


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return [portable(problem, device)]


def default(problem: Problem, device: Device) -> Plan:
    return portable(problem, device)


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return LINE * workspace(problem).end if problem.length else 0
