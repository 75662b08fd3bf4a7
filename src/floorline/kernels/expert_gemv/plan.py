"""A program streams a strip of columns of one expert, for one token."""

from dataclasses import dataclass
from typing import ClassVar

from floorline.hardware.device import Device
from floorline.kernels.runtime.arguments import Arguments, T


class Args(Arguments[T]):
    x: T
    ids: T
    weight: T
    bias: T
    output: T
    alpha: float | None
    limit: float


@dataclass(frozen=True)
class Problem:
    length: int  # pairs of a token and an expert
    n: int


@dataclass(frozen=True)
class Plan:
    columns: int
    depth: int
    warps: int
    pdl: bool
    implementation: ClassVar[str] = "triton"


def default(problem: Problem, device: Device) -> Plan:
    """Take 128 bytes of each row, or 64 where that would leave under two programs an SM. A step is 16 KiB."""
    columns = 64 if problem.length * problem.n >= 128 * device.multiprocessors else 32
    return Plan(columns, 8192 // columns, 8, device.sm >= (9, 0))


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return [default(problem, device)]
