"""Plans for the fused GEMVs, which read each weight once and little else: keep enough loads in flight on every SM."""

from dataclasses import dataclass, field, replace

from floorline.hardware.device import Device
from floorline.kernels.parts.gemv_warps import gemv_warps
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

MAX_HOPPER_TOKENS = 2**18  # their tiles lie along the grid's second axis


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
    constant_weights: bool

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
    constant_weights: bool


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
    implementation: str = "triton"
    pdl: bool = field(default=False, compare=False)  # one token's kernel starts while the one before ends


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


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:  # Triton allows tiles of 2^20 elements, and one token's kernel joins two
        features, depth = (min(max(16, next_power_of_2(n)), most) for n, most in ((problem.n, 512), (problem.k, 1024)))
        return Plan(1 if problem.length == 1 else 64, features, depth, 1)
    return replace(_streaming(problem), pdl=device.sm >= (9, 0)) if problem.length == 1 else _tile(problem, device)


def _hopper(problem: Problem, device: Device) -> list[Plan]:
    """Return the plans of the SM90 kernel, the likeliest first."""
    if device.sm != (9, 0) or not problem.aligned or problem.length > MAX_HOPPER_TOKENS:
        return []
    tokens, features = 8 if problem.length <= 8 else 16, 8 if problem.gated else 16
    first = gemv_warps(ceil_div(problem.length, tokens) * ceil_div(problem.n, features), device)
    return [Plan(tokens, features, 128 * warps, warps, 1, "hopper") for warps in dict.fromkeys((first, 8, 4))]


def default(problem: Problem, device: Device) -> Plan:
    plan = portable(problem, device)
    # Programs of one row end more evenly, by up to 5%. Past 16 tokens, SwiGLU's portable tile is the taller.
    if plan.features == 1 or plan.tokens > 16:
        return plan
    return (*_hopper(problem, device), plan)[0]


def candidates(problem: Problem, device: Device) -> list[Plan]:
    return _hopper(problem, device) + _portable_candidates(problem, device)


def _portable_candidates(problem: Problem, device: Device) -> list[Plan]:
    first = portable(problem, device)
    if first.tokens == 1:
        wider = replace(first, features=2 * first.features, warps=8)
        return [*dict.fromkeys([first, replace(first, features=1), wider])]
    return [first, replace(first, stages=first.stages + 1), replace(first, features=32, warps=2)]
