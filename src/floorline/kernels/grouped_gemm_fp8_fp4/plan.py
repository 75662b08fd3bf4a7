"""Choosing a kernel and its tiles. The offsets stay on the GPU, so a plan knows only the mean rows of an expert."""

from dataclasses import dataclass

from floorline.hardware.device import Device
from floorline.kernels.planning import next_power_of_2

WEIGHT_GROUP = 32
PIECE = 16  # rows of activations in one TMA load
MOST_HOPPER_EXPERTS = 1024  # the producer keeps the offsets in registers


@dataclass(frozen=True)
class Problem:
    length: int  # M
    experts: int
    n: int
    k: int
    group: int  # activations that share a scale
    dense: bool  # the weights and their scales are contiguous, and they and the output's rows are aligned


@dataclass(frozen=True)
class Plan:
    rows: int  # of the largest tile
    columns: int
    depth: int  # of K in a pipeline stage
    stages: int
    warps: int = 4
    programs: int = 0  # of the Gluon kernel, which is persistent
    consumers: int = 0
    widths: tuple = ()
    overlap: int = 0
    registers: int = 0
    prefetch: int = 1
    fake: int = 0
    sync: int = 0

    @property
    def implementation(self) -> str:
        return "hopper" if self.programs else "triton"


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan(64, min(max(16, next_power_of_2(problem.n)), 256), min(max(32, next_power_of_2(problem.k)), 1024), 1)
    return Plan(16 if problem.length <= 16 * problem.experts else 64, 64, 128, 3)


def default(problem: Problem, device: Device) -> Plan:
    return portable(problem, device)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return [default(problem, device)]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    """The activations in bf16, a piece of rows that may be loaded but is never used, and the tile counter."""
    return 2 * (problem.length + 2 * PIECE) * problem.k + 16 if plan.programs and problem.length else 0


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return 2**31
