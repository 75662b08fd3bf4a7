"""One kernel or two, and how many rows of a state a program carries.

A chunk's triangular solve does not depend on the state. Short sequences solve each chunk where it is used, in one
kernel. Longer ones solve all chunks at once in a kernel of their own, which leaves only the state's pass serial.
"""

from dataclasses import dataclass

from floorline.hardware.device import Device
from floorline.kernels.planning import next_power_of_2

MAX_KEY_SIZE = 256
MAX_SIZE = 2**29  # of value heads times tokens, padded to chunks: TMA counts the workspace's rows in 32 bits
CHUNK = 64
HOPPER_SIZE = 128
# In the workspace, for each chunk of each head: two 16-bit matrices, and each token's decay in fp32.
MATRIX_BYTES, DECAY_BYTES = 2 * CHUNK * CHUNK, 4 * CHUNK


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
    stages: int  # chunks in flight in the state's pass; 0 for one kernel that does everything
    longest_first: bool = False


FUSED = Plan("hopper", CHUNK, 64, 0)


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan("triton", CHUNK, max(16, next_power_of_2(problem.value_size)), 0)
    return Plan("triton", 16, 32, 0)


def default(problem: Problem, device: Device) -> Plan:
    if not (device.sm == (9, 0) and problem.aligned and problem.key_size == problem.value_size == HOPPER_SIZE):
        return portable(problem, device)
    if problem.length <= 2 * CHUNK:
        return FUSED
    if 2 * problem.sequences * problem.value_heads <= device.multiprocessors:
        return Plan("hopper", CHUNK, 64, 3)
    return Plan("hopper", CHUNK, 64, 2, longest_first=True)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    if (first := default(problem, device)).implementation == "triton":
        return [first]
    passes = [Plan("hopper", CHUNK, rows, stages, first.longest_first) for rows, stages in ((64, 2), (64, 3), (128, 3))]
    return list(dict.fromkeys([first, FUSED, *passes]))


def chunk_slots(problem: Problem) -> int:
    """Sequence i's chunks start at slot `its first token // CHUNK + i`, which needs no sum over the lengths."""
    return problem.length // CHUNK + problem.sequences


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return chunk_slots(problem) * problem.value_heads * (2 * MATRIX_BYTES + DECAY_BYTES) if plan.stages else 0


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return 0
