"""A program takes some of one token's query heads, or of its keys and values."""

from dataclasses import dataclass
from typing import ClassVar

from floorline.hardware.device import Device
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T


class Args(Arguments[T]):
    q: T
    k: T
    v: T | None
    cos: T
    sin: T
    q_weight: T | None
    k_weight: T | None
    seq_lens: T | None
    output: T
    k_cache: T
    v_cache: T | None
    eps: float
    weight_offset: float


@dataclass(frozen=True)
class Problem:
    length: int  # tokens of all the sequences
    head_size: int


@dataclass(frozen=True)
class Plan:
    heads: int
    warps: int
    pdl: bool
    implementation: ClassVar[str] = "triton"


def default(problem: Problem, device: Device) -> Plan:
    """Give each thread 16 bytes of each half of a head. One plan serves a prompt and a step, with one compile."""
    return Plan(max(1, 1024 // next_power_of_2(problem.head_size)), 2, device.sm >= (9, 0))


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return [default(problem, device)]
