"""A program takes a tile of one sequence's tokens and channels."""

from dataclasses import dataclass
from typing import ClassVar

from floorline.hardware.device import Device
from floorline.kernels.runtime.arguments import Arguments, T

MAX_TAPS = 4  # no tile has fewer tokens, so only a sequence's first tile reads the state


class Args(Arguments[T]):
    x: T
    weight: T
    output: T
    state: T


@dataclass(frozen=True)
class Problem:
    length: int  # tokens of each sequence


@dataclass(frozen=True)
class Plan:
    tokens: int
    channels: int
    warps: int
    pdl: bool
    implementation: ClassVar[str] = "triton"


def default(problem: Problem, device: Device) -> Plan:
    """A step waits on latency, so it is spread thin. A prompt's tiles are tall, since each reads 3 tokens again."""
    tokens, channels = (MAX_TAPS, 64) if problem.length <= MAX_TAPS else (16, 256)
    return Plan(tokens, channels, 4, device.sm >= (9, 0))


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return [default(problem, device)]
