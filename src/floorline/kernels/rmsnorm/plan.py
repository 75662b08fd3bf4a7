"""RMSNorm's plans. A program takes whole rows: read once if they fit in its registers, and else again from L2."""

import itertools
import math
from dataclasses import dataclass, field
from typing import ClassVar

from floorline.hardware.device import Device
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

MAX_BLOCK = 16384  # 32 columns for each of 512 threads


class Args(Arguments[T]):
    x: T
    weight: T
    residual: T | None
    output: T
    summed: T | None
    eps: float
    return_residual: bool
    weight_offset: float


@dataclass(frozen=True)
class Problem:
    length: int  # rows
    width: int
    item_bytes: int
    residual: bool


@dataclass(frozen=True)
class Plan:
    rows: int
    block: int  # columns held at once
    warps: int
    early_weight: bool  # fetch the weight together with the row, at the cost of an instruction per element
    pdl: bool = field(default=False, compare=False)  # start while the kernel before ends; the device decides
    implementation: ClassVar[str] = "triton"


def row_layout(args: Args) -> tuple[int | None, list[tuple[int, int]]]:
    """Return the rows in an inner run (None if one run holds all), and each tensor's (outer, inner) row strides.

    Two levels cover the heads of a packed projection, [tokens, heads, width] with a gap after each token.
    """
    metas, shape = (args.x, args.residual, args.output, args.summed), args.x.shape
    axes = [axis for axis in range(len(shape) - 1) if shape[axis] > 1] if all(shape) else []
    breaks: list[int] = []  # the axes after which rows are not evenly spaced
    for meta in filter(None, metas):
        for outer, inner in itertools.pairwise(axes):
            if meta.strides[outer] != meta.strides[inner] * shape[inner] and outer not in breaks:
                breaks.append(outer)
        if len(breaks) > 1:
            raise ValueError(f"{meta.name}: rows must be reachable with two strides in all, got strides {meta.strides}")
    inner_rows = math.prod(shape[breaks[0] + 1 : -1]) if breaks else None
    return inner_rows, [
        (meta.strides[breaks[0]] if breaks else 0, meta.strides[axes[-1]] if axes else shape[-1]) if meta else (0, 0)
        for meta in metas
    ]


def _block(problem: Problem) -> int:
    return next_power_of_2(problem.width) if problem.width <= MAX_BLOCK else MAX_BLOCK // 2


def default(problem: Problem, device: Device) -> Plan:
    block = _block(problem)
    if not device.is_gpu:
        return Plan(min(64, 2**18 // block), block, 1, True)
    rows = max(1, 1024 // block)
    warps, pdl = min(16, rows * block // 512), device.sm >= (9, 0)
    if warps == 16 and problem.length > device.multiprocessors:
        # Registers decide how many rows an SM has in flight: 16 warps with an early weight are 10 to 25% slower.
        if block < MAX_BLOCK:
            return Plan(rows, block, 8, True, pdl)
        return Plan(rows, block, 16, problem.width <= MAX_BLOCK * 3 // 4, pdl)
    if problem.width < block <= 4096 and not problem.residual and problem.length > 8 * rows * device.multiprocessors:
        # Masked threads load nothing, and an SM starts only so many programs, so each thread takes twice the columns.
        return Plan(2 * rows, block, warps, True, pdl) if block <= 1024 else Plan(1, block, warps // 2, True, pdl)
    return Plan(rows, block, warps, True, pdl)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    block = _block(problem)
    return [
        Plan(rows, block, warps, early_weight, device.sm >= (9, 0))
        for rows in (max(1, 1024 // block) * factor for factor in (1, 2))
        for warps in (2, 4, 8, 16, 32)
        if 4 <= rows * block // (32 * warps) <= 32
        for early_weight in (False, True)
    ]
