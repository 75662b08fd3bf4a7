"""A program takes whole heads from one row of the grid, so that only the position along X differs among them."""

from dataclasses import dataclass
from typing import ClassVar

from floorline.hardware.device import Device
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

TILE = 2048  # elements; also the largest head


class Args(Arguments[T]):
    x: T
    weight: T | None
    turns: T
    output: T
    y_start: int
    x_start: int
    eps: float
    scale: float


@dataclass(frozen=True)
class Problem:
    length: int  # B x T x Y
    columns: int
    heads: int
    size: int


@dataclass(frozen=True)
class Plan:
    vectors: int
    channels: int
    warps: int
    implementation: ClassVar[str] = "triton"


def default(problem: Problem, device: Device) -> Plan:
    channels = next_power_of_2(problem.size)
    return Plan(TILE // channels, channels, 4)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return [default(problem, device)]
