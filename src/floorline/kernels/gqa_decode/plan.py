"""Choosing a kernel, a step and a number of splits.

Decode attention reads each key and value once, so a plan's job is to keep enough loads in flight on every SM. A
program takes one KV head of one sequence, and the keys are split among several programs until the GPU is full. A call
of a few hundred keys waits on latency instead, and gets the kernel with the fewest instructions.
"""

from dataclasses import dataclass, replace

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.arguments import Arguments, T

MAX_HEAD_SIZE = 256
MAX_TOKENS = 8
MAX_SPLITS = 128
SCALE_BLOCK = 64  # scales may change at multiples of this many tokens, so no step over an INT8 cache is longer

# Measured on an H100.
SHARE_BYTES_PER_US = 24_000  # of each SM, when all stream
SM_BYTES_PER_US = 72_000  # of one SM alone
SM_INT8_BYTES_PER_US = 36_000  # unpacking is then the limit
MERGE_US = 1.7


class Args(Arguments[T]):
    q: T
    k_cache: T
    v_cache: T
    seq_lens: T | None
    k_scale: T | None
    v_scale: T | None
    page_table: T | None
    kv_indptr: T | None
    kv_indices: T | None
    sink: T | None
    dropped: T | None
    first_key: T | None
    output: T
    lse: T | None
    sm_scale: float | None
    window: int | None
    softcap: float | None
    return_lse: bool
    lse_base2: bool


@dataclass(frozen=True)
class Problem:
    length: int  # sequences
    context: int  # the keys that a sequence is expected to see, rounded up to a power of two
    kv_heads: int
    rows: int  # query heads per KV head, times query tokens
    head_size: int
    paged: bool
    int8: bool
    aligned: bool  # the addresses and strides of the caches and their scales are divisible by 16
    fp8: bool = False


@dataclass(frozen=True)
class Plan:
    implementation: str
    keys: int  # in a step: of a program, or in the hopper kernel of each warp
    warps: int
    stages: int  # 1 stands for the direct kernel, where that suits
    programs: int  # keys are split until there are about this many
    channels: int = MAX_HEAD_SIZE  # of the values, that a program of the direct kernel takes
    longest_first: bool = False  # of the sequences, in the streaming kernel


def tile_rows(problem: Problem) -> int:
    return 8 if problem.rows <= 8 or problem.head_size > 128 else 16


def unsplit_programs(problem: Problem) -> int:
    return problem.length * problem.kv_heads * ceil_div(problem.rows, tile_rows(problem))


def split_count(problem: Problem, plan: Plan) -> int:
    step = plan.keys * (plan.warps if plan.implementation == "hopper" else 1)
    return max(1, min(plan.programs // max(1, unsplit_programs(problem)), problem.context // step, MAX_SPLITS))


def suits_direct(problem: Problem) -> bool:
    return not problem.int8 and problem.rows <= 8 and problem.head_size <= 128


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan("triton", SCALE_BLOCK if problem.int8 else 1024, 1, 1, 1)
    keys = 32 if problem.head_size > 128 else 64
    # Unaligned vectors load an element at a time, each with an address of its own in registers.
    return Plan("triton", keys if problem.aligned else max(16, keys // 4), 4, 2, 4 * device.multiprocessors)


def _splitting_pays(problem: Problem, device: Device) -> bool:
    """Compare the two times. An SM alone streams three times its share, so a third of the SMs is as good as all."""
    program_bytes = 2 * problem.context * problem.head_size * (1 if problem.int8 else 2)
    alone_us = program_bytes / (SM_INT8_BYTES_PER_US if problem.int8 else SM_BYTES_PER_US)
    together_us = program_bytes * unsplit_programs(problem) / (SHARE_BYTES_PER_US * device.multiprocessors)
    return together_us + MERGE_US < alone_us


def _streaming(problem: Problem, warps: int, stages: int, programs: int) -> Plan:
    """Plan the streaming kernel. Wider heads and more queries leave room for fewer keys and warps."""
    keys = 32 if problem.int8 and problem.head_size * tile_rows(problem) <= 1024 else 16
    return Plan("hopper", keys, min(warps, 4) if problem.head_size > 128 else warps, stages, programs)


def _direct(problem: Problem, device: Device) -> Plan | None:
    """Plan the direct kernel, if the call is so short that every program can take its keys in one step."""
    programs, sms = unsplit_programs(problem), device.multiprocessors
    if not suits_direct(problem) or programs > sms:
        return None
    ragged = problem.paged and problem.length > 1  # `context` is then about half of the longest
    longest = problem.context * (2 if ragged else 1)
    if longest > 256:
        return Plan("hopper", 16, 4, 1, sms) if programs * longest <= 64 * sms else None
    plan = Plan("hopper", 16 if longest <= 128 else 32, 4 if longest <= 64 else 8, 1, 1)
    if programs * problem.head_size // 32 <= sms:  # programs that each read all of K and a part of V need no merge
        return replace(plan, channels=32)
    return plan if ragged else None  # with every warp busy, the streaming kernel is up to 13% faster


def default(problem: Problem, device: Device) -> Plan:
    if problem.fp8 or not (device.sm == (9, 0) and problem.aligned and problem.head_size in (64, 128, 256)):
        return portable(problem, device)
    if direct := _direct(problem, device):
        return direct
    waves = unsplit_programs(problem) / device.multiprocessors
    if _splitting_pays(problem, device):
        return _streaming(problem, 4, 2, device.multiprocessors)
    if waves > 2 and problem.paged and problem.context >= 512:
        return replace(_streaming(problem, 4, 2 if problem.int8 and waves > 3 else 3, 1), longest_first=True)
    if waves > 1:
        return _streaming(problem, 2 if waves > 3 and not problem.paged else 4, 2 if waves > 3 else 3, 1)
    if problem.context > 64 and (waves < 0.75 or problem.paged):  # an SM has more than its share to stream
        return _streaming(problem, 8, 3 if problem.paged and not problem.int8 else 2, 1)
    return _streaming(problem, 4, 3 if problem.int8 else 2, 1)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    if (first := default(problem, device)).implementation == "triton":
        return [replace(first, programs=waves * device.multiprocessors) for waves in (4, 2, 8)]
    others = [(4, 2, device.multiprocessors), (4, 3, device.multiprocessors), (8, 2, 1), (2, 2, first.programs)]
    return list(dict.fromkeys([first, *(_streaming(problem, *each) for each in others)]))


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    """Make room for the fp32 result, and the log-sum-exp's two terms, of each split of each query."""
    splits, words = split_count(problem, plan), 2 * ceil_div(problem.head_size, 2) + 2
    return 4 * problem.length * problem.kv_heads * problem.rows * splits * words if splits > 1 else 0


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return 8 * device.multiprocessors
