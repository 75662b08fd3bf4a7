"""A program requantises the open block of one head's keys or values, or rotates some query heads."""

from dataclasses import dataclass
from typing import ClassVar

from floorline.hardware.device import Device
from floorline.kernels.kv_cache import plan as kv_cache
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

MAX_HEAD_SIZE = 256


class _Rotation(Arguments[T]):
    q: T
    cos: T
    sin: T
    q_weight: T | None
    k_weight: T | None
    output: T
    eps: float
    weight_offset: float


class Args(kv_cache.Args[T], _Rotation[T]):
    """The rotation's arguments, and then the append's."""


@dataclass(frozen=True)
class Problem:
    length: int  # sequences
    head_size: int


@dataclass(frozen=True)
class Plan:
    heads: int  # of the queries, in a program
    warps: int
    pdl: bool
    implementation: ClassVar[str] = "triton"


def default(problem: Problem, device: Device) -> Plan:
    """Give each thread 32 of a block's values."""
    return Plan(16, max(1, next_power_of_2(problem.head_size) // 16), device.sm >= (9, 0))


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return [default(problem, device)]
