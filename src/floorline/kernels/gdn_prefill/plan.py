"""How many rows of a state a program holds, and whether the chunks are solved ahead.

Rows are independent, but every program of a head repeats its loads and solves. So a state is cut only as finely as it
takes to fill the GPU. The plan cannot see the lengths, and goes by their mean.
"""

from dataclasses import dataclass, replace

from floorline.hardware.device import Device
from floorline.kernels.gdn_decode import plan as decode
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import T

MAX_KEY_SIZE = 256
MAX_TOKENS = 2**29  # positions are 32-bit
MAX_PROGRAMS = 2**31 - 1
HOPPER_SIZE = 128
CHUNK = 16
BLOCK = 4 * CHUNK  # tokens in a pipeline stage: a chunk for each producer warp
SOLVED_BYTES = BLOCK * (3 * 2 * CHUNK + 4)  # for each token, a row of three 16-bit matrices and a decay in fp32


class _PackedInputs(decode.Inputs[T]):
    cu_seqlens: T


class Args(decode.SharedArgs[T], _PackedInputs[T]):
    """The arguments, with `cu_seqlens` after `b`."""

    save_at: T | None
    saved_state: T | None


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
    solved_ahead: bool = False
    longest_first: bool = False


def program_count(problem: Problem, rows: int) -> int:
    return problem.sequences * problem.value_heads * ceil_div(problem.value_size, rows)


def workspace_blocks(problem: Problem) -> int:
    """Count the workspace's blocks. Sequence i's start at `cu_seqlens[i] // BLOCK + i`, which needs no prefix sum."""
    return problem.length // BLOCK + problem.sequences


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan("triton", 128, max(16, next_power_of_2(problem.value_size)))
    return Plan("triton", CHUNK, 32)


def _hopper(problem: Problem, device: Device, rows: int, solved_ahead: bool) -> Plan:
    return Plan("hopper", CHUNK, rows, solved_ahead, program_count(problem, rows) > device.multiprocessors)


def default(problem: Problem, device: Device) -> Plan:
    if not (device.sm == (9, 0) and problem.aligned and problem.key_size == problem.value_size == HOPPER_SIZE):
        return portable(problem, device)
    if program_count(problem, 64) > 3.5 * device.multiprocessors:
        return _hopper(problem, device, 128, False)
    rows = 16 if program_count(problem, 16) <= device.multiprocessors else 64
    # The second kernel costs about 2.5 us and saves about 0.6 us a block. Once programs queue, it only moves work.
    long = problem.length > 3 * BLOCK * problem.sequences
    return _hopper(problem, device, rows, long and program_count(problem, rows) <= device.multiprocessors)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    if (first := default(problem, device)).implementation == "triton":
        return [first]
    others = (_hopper(problem, device, rows, ahead) for rows in (16, 32, 64, 128) for ahead in (False, True))
    return list(dict.fromkeys([first, *others]))


def other_lengths(problem: Problem) -> list[Problem]:
    return [replace(problem, sequences=2**power) for power in range(12)]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return workspace_blocks(problem) * problem.value_heads * SOLVED_BYTES if plan.solved_ahead else 0
