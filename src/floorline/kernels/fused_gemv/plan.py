"""Plans for the fused GEMVs, which read each weight once and little else: keep enough loads in flight on every SM."""

from dataclasses import dataclass, replace
from typing import ClassVar

from floorline.hardware.device import Device
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T


class RmsnormArgs(Arguments[T]):
    x: T
    g: T
    W: T
    W1: T | None
    W2: T | None
    W3: T | None
    bias: T | None
    bias1: T | None
    bias2: T | None
    bias3: T | None
    output: T
    eps: float
    weight_offset: float

    def matrices(self) -> list[tuple[T, T | None]]:
        """Return each weight matrix that was given, with its bias."""
        pairs = (self.W, self.bias), (self.W1, self.bias1), (self.W2, self.bias2), (self.W3, self.bias3)
        return [(weights, bias) for weights, bias in pairs if weights is not None]


class SwigluArgs(Arguments[T]):
    xh: T
    Wg: T
    Wu: T
    g: T | None
    output: T
    eps: float
    weight_offset: float


@dataclass(frozen=True)
class Problem:
    length: int  # tokens
    n: int
    k: int
    gated: bool  # SwiGLU of two products, or else one product
    aligned: bool  # K, and the inputs' addresses and strides, are divisible by 16


@dataclass(frozen=True)
class Plan:
    tokens: int  # of a program; one takes no tensor cores
    features: int
    depth: int  # of K in a step
    warps: int
    stages: int = 1
    implementation: ClassVar[str] = "triton"


def _streaming(problem: Problem) -> Plan:
    """Plan one token. One feature a program is best, by up to 6%, if its row is long enough to hide the warps' sum.

    Every program of RMSNorm also squares the token. That binds it where a thread has too few weights, and with one
    feature at K = 8192, which is 12% slower than four.
    """
    if not problem.aligned:  # each element is then a load, with an address of its own
        return Plan(1, 2, 512, 4)
    if problem.k == 2048 or (problem.gated and problem.k == 4096):
        return Plan(1, 1 if problem.gated else 2, 2048, 8)
    alone = problem.k >= 4096 and (problem.gated or problem.k <= 5120)
    return Plan(1, 1 if alone else 4, 1024, 4)


def _tile(problem: Problem, device: Device) -> Plan:
    """Plan several tokens. Every warp applies `g` to all of a tile's, so 32 are slower than two tiles of 16."""
    tokens = min(32 if problem.gated else 16, max(8, next_power_of_2(problem.length)))
    if not problem.aligned:
        return Plan(tokens, 32, 64, 4, 2)
    if problem.gated:
        stage_bytes = 2 * 128 * (tokens + 2 * 64)
        return Plan(tokens, 64, 128, 4, min(3, device.shared_bytes // stage_bytes))
    # The load of `g` is pipelined only if each thread gets four bytes of it, which takes a depth of 64 a warp or more.
    return Plan(8, 16, 256, 1, 3) if tokens == 8 else Plan(16, 64, 128, 2, 3)


def default(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:  # Triton allows tiles of 2^20 elements, and one token's kernel joins two
        features, depth = (min(max(16, next_power_of_2(n)), most) for n, most in ((problem.n, 512), (problem.k, 1024)))
        return Plan(1 if problem.length == 1 else 64, features, depth, 1)
    return _streaming(problem) if problem.length == 1 else _tile(problem, device)


def candidates(problem: Problem, device: Device) -> list[Plan]:
    first = default(problem, device)
    if first.tokens == 1:
        wider = replace(first, features=2 * first.features, warps=8)
        return [*dict.fromkeys([first, replace(first, features=1), wider])]
    return [first, replace(first, stages=first.stages + 1), replace(first, features=32, warps=2)]
