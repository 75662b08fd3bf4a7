"""How many rows of a state a program carries.

Rows are independent, but every program of a head repeats its solves. So a state is cut only as finely as it takes to
give each SM a program.
"""

from dataclasses import dataclass

from floorline.hardware.device import Device
from floorline.kernels.planning import next_power_of_2

MAX_KEY_SIZE = 256
MAX_TOKENS = 2**29  # positions are 32-bit, and so are lengths times 4 when sequences are ranked
MAX_ROWS = 2**31 - 1  # of all the states together; a grid has at most this many programs
CHUNK = 16
HOPPER_SIZE = 128


@dataclass(frozen=True)
class Problem:
    length: int  # tokens in all
    sequences: int
    value_heads: int
    value_size: int
    key_size: int
    aligned: bool  # the addresses and strides of q, k, v, the states and the output are divisible by 16


@dataclass(frozen=True)
class Plan:
    implementation: str
    chunk: int
    rows: int  # of a head's state, in one program
    warps: int  # that carry it
    stages: int
    longest_first: bool = False


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan("triton", 128, max(16, next_power_of_2(problem.value_size)), 1, 1)
    return Plan("triton", CHUNK, 32, 8, 1)


def _hopper(problem: Problem, device: Device, rows: int) -> Plan:
    queued = problem.sequences * problem.value_heads * HOPPER_SIZE > rows * device.multiprocessors
    return Plan("hopper", CHUNK, rows, 8 if rows == HOPPER_SIZE else 4, 4, longest_first=queued)


def default(problem: Problem, device: Device) -> Plan:
    if not (device.sm == (9, 0) and problem.aligned and problem.key_size == problem.value_size == HOPPER_SIZE):
        return portable(problem, device)
    plans = [_hopper(problem, device, rows) for rows in (16, 32, 64, 128)]
    return next((plan for plan in plans if not plan.longest_first), plans[-1])


def candidates(problem: Problem, device: Device) -> list[Plan]:
    if (first := default(problem, device)).implementation == "triton":
        return [first]
    return list(dict.fromkeys([first, *(_hopper(problem, device, rows) for rows in (16, 32, 64, 128))]))


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return 0


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return 0
