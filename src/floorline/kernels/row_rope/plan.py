"""A program takes one token, a tile of whole heads at a time."""

from dataclasses import dataclass
from typing import ClassVar

from floorline.hardware.device import Device
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

TILE = 1024  # elements, which is 16 bytes for each thread; also the largest head


class Args(Arguments[T]):
    q: T
    k: T | None
    q_weight: T
    k_weight: T | None
    cos: T
    sin: T
    q_out: T
    k_out: T | None
    eps: float
    interleaved: bool


@dataclass(frozen=True)
class Problem:
    length: int  # B x T
    size: int


@dataclass(frozen=True)
class Plan:
    heads: int
    pairs: int
    warps: int
    implementation: ClassVar[str] = "triton"


def default(problem: Problem, device: Device) -> Plan:
    channels = next_power_of_2(problem.size)
    return Plan(TILE // channels, channels // 2, 4)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return [default(problem, device)]
