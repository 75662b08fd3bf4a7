"""Choosing a tile of queries and a step of keys."""

from dataclasses import dataclass, replace

from floorline.hardware.device import Device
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


@dataclass(frozen=True)
class Plan:
    implementation: str
    rows: int  # of a tile: tokens times the heads of a group
    keys: int  # in a step; over an INT8 cache at most SCALE_BLOCK
    warps: int
    stages: int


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


def default(problem: Problem, device: Device) -> Plan:
    return portable(problem, device)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    first = default(problem, device)
    return [first, replace(first, rows=max(16, first.rows // 2))]
