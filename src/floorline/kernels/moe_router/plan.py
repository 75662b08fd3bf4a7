"""Choosing a tile and the splits of the width."""

from dataclasses import dataclass

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2


@dataclass(frozen=True)
class Problem:
    length: int  # M
    experts: int
    width: int
    top_k: int
    aligned: bool  # rows of x and of the weight start at addresses divisible by 16, as TMA needs


@dataclass(frozen=True)
class Plan:
    rows: int  # tokens; with TMA, the sum of one or two powers of two
    columns: int  # experts
    depth: int
    splits: int  # of the width
    stages: int
    warps: int = 4
    tma: bool = False
    overlapped: bool = False  # the selection starts while the product runs, which needs SM90
    rehearse: bool = False
    tokens: int = 1
    select_warps: int = 1

    @property
    def implementation(self) -> str:
        return "triton"


def default(problem: Problem, device: Device) -> Plan:
    return Plan(64, 128, 256, 2, 1)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return [default(problem, device)]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return 4 * plan.splits * problem.length * problem.experts


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return 2**31
