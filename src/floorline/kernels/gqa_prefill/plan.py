"""Choosing a kernel, a tile of queries and a step of keys. On SM90 the kernel is `attention`'s streaming one."""

from dataclasses import dataclass, replace

from floorline.hardware.device import Device
from floorline.kernels.attention import plan as attention
from floorline.kernels.gqa_decode import plan as decode
from floorline.kernels.runtime.arguments import T


class Args(decode.Args[T]):
    cu_seqlens: T


@dataclass(frozen=True)
class Problem:
    length: int  # new tokens, of all the sequences together
    batch: int  # sequences
    context: int  # the keys that a sequence is expected to see, rounded up to a power of two
    kv_heads: int
    group: int  # query heads per KV head
    head_size: int
    page_size: int  # 0 for a contiguous cache
    cache: str  # "half", "fp8" or "int8"
    aligned: bool  # the addresses and strides of the caches and of INT8 scales are divisible by 16
    regular: bool = True  # TMA can address q, the output and the caches, and the scale is positive


@dataclass(frozen=True)
class Plan:
    implementation: str
    rows: int  # of a tile: tokens times the heads of a group
    keys: int  # in a step; over an INT8 cache at most SCALE_BLOCK
    warps: int
    stages: int
    # As in `attention`'s plans, for the hopper kernel alone.
    programs: int = 0
    splits: int = 1
    pack: int = 1
    dynamic: bool = False


def as_attention(problem: Problem) -> attention.Problem:
    """Return the packed, causal problem in which every sequence has the expected context."""
    sizes = (problem.length, problem.context * problem.batch, problem.batch, problem.kv_heads * problem.group)
    return attention.Problem(*sizes, problem.head_size, "causal", True, True, group=problem.group, plain=False)


def as_streaming(plan: Plan) -> attention.Plan:
    sizes = (plan.rows, plan.keys, plan.stages, plan.programs, plan.splits, plan.pack)
    return attention.Plan("streaming", *sizes, plan.dynamic)


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        return Plan("triton", 128, decode.SCALE_BLOCK if problem.cache == "int8" else 256, 1, 1)
    # Unaligned vectors load an element at a time, each with an address of its own in registers.
    if not problem.aligned or problem.head_size % 16:
        return Plan("triton", 16 if problem.head_size > 128 else 32, 16, 8, 1)
    if problem.cache == "int8":  # which keeps a second accumulator, for V's scales
        return Plan("triton", 16 if problem.head_size > 128 else 64, 32, 8, 2)
    if problem.head_size > 128:
        return Plan("triton", 64, 32, 8, 2)
    return Plan("triton", 128, 64 if problem.cache == "half" else 32, 8, 2)


def _hopper(problem: Problem, device: Device) -> Plan:
    best = attention.streaming(as_attention(problem), device, tall=problem.cache == "half")
    if problem.cache != "half" and problem.head_size > 128:  # a producer thread holds 32 registers of codes
        best = replace(best, keys=64)
    sizes = (best.rows, best.keys, 4 + best.rows // 16, best.stages, best.programs, best.splits, best.pack)
    return Plan("hopper", *sizes, best.dynamic)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    vectors = problem.head_size % 8 == 0 if problem.cache == "half" else problem.head_size % 16 == 0 and problem.aligned
    if device.sm == (9, 0) and problem.regular and problem.batch and vectors and problem.head_size >= 32:
        return [_hopper(problem, device), portable(problem, device)]
    first = portable(problem, device)
    return [first, replace(first, rows=first.rows // 2)]


def default(problem: Problem, device: Device) -> Plan:
    return candidates(problem, device)[0]


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    return (
        attention.workspace_bytes(as_attention(problem), as_streaming(plan)) if plan.implementation == "hopper" else 0
    )


def longest_with_workspace(problem: Problem, device: Device) -> int:
    return attention.longest_with_workspace(as_attention(problem), device)
