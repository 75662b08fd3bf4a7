"""Rows of the state are independent, so a plan says how many one program takes, and with how many warps."""

from dataclasses import dataclass
from typing import ClassVar

from floorline.hardware.device import Device
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

MAX_KEY_SIZE = 1024  # a row of the state stays in one warp's registers
MAX_TOKENS = 8  # of a sequence; the kernel holds them all in registers


class Inputs(Arguments[T]):
    q: T
    k: T
    v: T
    state: T | None
    A_log: T
    a: T
    dt_bias: T
    b: T


class SharedArgs(Inputs[T]):
    """What decode and prefill both take."""

    state_indices: T | None
    output: T
    new_state: T
    scale: float | None
    inplace: bool
    qk_l2norm: bool


class Args(SharedArgs[T]):
    step_states: T | None
    update_state: bool


@dataclass(frozen=True)
class Problem:
    length: int  # the batch size
    value_heads: int
    value_size: int
    key_size: int


@dataclass(frozen=True)
class Plan:
    rows: int
    warps: int
    lanes: int  # threads along a row: 32 gives the most threads, 8 the fewest shuffles
    implementation: ClassVar[str] = "triton"


def _plan(problem: Problem, per_thread: int, warps: int, lanes: int) -> Plan:
    """Give each thread about `per_thread` elements of the state."""
    width = max(next_power_of_2(problem.key_size), 4)
    lanes = min(max(lanes, width // per_thread), width // 4, 32)
    return Plan(warps * max(32 // lanes, 32 * per_thread // width), warps, lanes)


def default(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan(next_power_of_2(problem.value_size), 1, 32)
    state_elements = problem.length * problem.value_heads * problem.value_size * problem.key_size
    # Until the grid is several waves deep, more threads put more loads in flight; after that, fewer instructions win.
    return _plan(problem, 8, 4, 32) if state_elements <= 2**14 * device.multiprocessors else _plan(problem, 16, 4, 16)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    shapes = ((4, 32), (8, 32), (8, 16), (16, 32), (16, 16), (16, 8), (32, 16), (32, 8))
    return list(dict.fromkeys(_plan(problem, n, warps, lanes) for warps in (1, 2, 4, 8) for n, lanes in shapes))
