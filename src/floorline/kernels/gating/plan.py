"""A program takes a tile of heads: whole ones under a norm, and otherwise up to 2,048 of their channels."""

from dataclasses import dataclass
from typing import ClassVar

from floorline.hardware.device import Device
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

TILE = 2048  # elements; also the largest head under a norm


class Args(Arguments[T]):
    x: T
    gate: T
    weight: T | None
    output: T
    activation: str
    eps: float


@dataclass(frozen=True)
class Problem:
    length: int  # heads of all the tokens
    size: int


@dataclass(frozen=True)
class Plan:
    rows: int
    columns: int
    warps: int
    pdl: bool
    implementation: ClassVar[str] = "triton"


def default(problem: Problem, device: Device) -> Plan:
    """Give each thread 16 bytes of each operand."""
    columns = min(next_power_of_2(problem.size), TILE)
    return Plan(TILE // columns, columns, 8, device.sm >= (9, 0))


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return [default(problem, device)]
