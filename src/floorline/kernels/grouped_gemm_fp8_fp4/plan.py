"""Choosing a kernel and its tiles. The offsets stay on the GPU, so a plan knows only the mean rows of an expert."""

from dataclasses import dataclass
from typing import NamedTuple

from floorline.hardware.device import Device
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.arguments import Arguments, T

WEIGHT_GROUP = 32
CONSUMER_COLUMNS = 128  # of one warpgroup of the Gluon kernel
MAX_HOPPER_EXPERTS = 1024  # one warp searches them, in two rounds of 32
LINE = 128  # bytes. A workspace's parts start on lines, and are placed by them, which fits in 32 bits
SPAN_DEPTH = 2048  # of K, in the tiles that a CTA claims at once, so that claiming stays ahead of loading
CHUNK = 128  # of K, in which each lane of a quad of the skinny kernel has one group
SKINNY_ROWS, SKINNY_WARPS, SKINNY_DEPTH = 8, 8, 640  # the depth is the most of K that a warp takes, if warps remain
MAX_SKINNY_K = 8192  # whose activations fill the registers
# The skinny kernel starts sooner than the tiled one, but multiplies K padded to its warps' chunks. So it is chosen from
# a K at which it was timed up to that K's padded size, and for at most this many weights in the experts in use.
SKINNY_WINS = {range(288, 385): 2**29, range(2304, 2561): 2**27, range(2880, 3073): 2**29, range(5120, 5121): 6 * 10**8}


class Args(Arguments[T]):
    a: T
    a_scale: T
    w: T
    w_scale: T
    offsets: T
    out: T


@dataclass(frozen=True)
class Problem:
    length: int  # M
    experts: int
    n: int
    k: int
    group: int  # activations that share a scale
    dense: bool  # the weights and their scales are contiguous, and they and the output's rows are aligned
    aligned: bool = True  # and so are the activations' rows


@dataclass(frozen=True)
class Plan:
    rows: int  # of the tallest tile
    columns: int
    depth: int  # of K in a pipeline stage
    stages: int
    programs: int = 0  # persistent CTAs of the Gluon kernel

    @property
    def skinny(self) -> bool:
        """Whether this is the Gluon kernel for a few rows. `columns` and `depth` are then a warp's."""
        return self.rows == SKINNY_ROWS and self.programs > 0

    @property
    def implementation(self) -> str:
        return "hopper" if self.programs else "triton"


class Split(NamedTuple):
    """How the skinny kernel shares out K."""

    warps: int  # that share 16 rows of weights
    chunks: int  # in a warp's part

    @property
    def ctas(self) -> int:
        """Return how many fit in an SM's registers."""
        return 2 if self.chunks <= 3 else 1


def split_k(k: int) -> Split:
    warps = min(next_power_of_2(ceil_div(k, SKINNY_DEPTH)), SKINNY_WARPS)
    return Split(warps, ceil_div(k, warps * CHUNK))


def portable(problem: Problem, device: Device) -> Plan:
    if not device.is_gpu:
        columns, depth = (min(max(WEIGHT_GROUP, next_power_of_2(n)), 512) for n in (problem.n, problem.k))
        return Plan(64, columns, depth, stages=1)
    return Plan(16, 64, 128, stages=3) if problem.length <= 16 * problem.experts else Plan(64, 64, 64, stages=3)


def _suits_gluon(problem: Problem, device: Device) -> bool:
    fits = problem.k > 0 and problem.n > 0 and problem.n % 8 == 0
    return device.sm == (9, 0) and problem.dense and fits and problem.experts <= MAX_HOPPER_EXPERTS


def tiled_candidates(problem: Problem, device: Device) -> list[Plan]:
    """List plans from the shortest tiles to the tallest. Shared memory holds three stages of each."""
    if not _suits_gluon(problem, device):
        return [portable(problem, device)]
    sms = device.multiprocessors
    # Two CTAs an SM cover each other's starts and ends, which gains up to 5% for a few experts.
    return [Plan(32, 128, 256, 3, 2 * sms), Plan(64, 256, 256, 3, sms), Plan(176, 256, 128, 3, sms)]


def tiled_default(problem: Problem, device: Device) -> Plan:
    """Choose a tile with room above the mean group, since a taller group dequantises its weights again."""
    plans = tiled_candidates(problem, device)
    return next((plan for plan in plans if 1.6 * problem.length <= plan.rows * problem.experts), plans[-1])


def _skinny_plan(problem: Problem, device: Device) -> Plan | None:
    """Sixteen rows of scales are aligned for a bulk copy at any K."""
    if not (_suits_gluon(problem, device) and problem.aligned and problem.n % 16 == 0 and problem.k <= MAX_SKINNY_K):
        return None
    ctas = split_k(problem.k).ctas
    return Plan(SKINNY_ROWS, 16, SKINNY_DEPTH, 5 if ctas == 2 else 4, ctas * device.multiprocessors)


def _skinny_is_faster(problem: Problem) -> bool:
    """Its tiles have room for twice the mean group, since a taller group streams its weights again."""
    weights = min(problem.length, problem.experts) * problem.n * problem.k
    few_rows = 2 * problem.length <= SKINNY_ROWS * problem.experts
    return few_rows and any(problem.k in depths and weights <= most for depths, most in SKINNY_WINS.items())


def candidates(problem: Problem, device: Device) -> list[Plan]:
    skinny, tiled = _skinny_plan(problem, device), tiled_candidates(problem, device)
    return [skinny, *tiled] if skinny else tiled


def default(problem: Problem, device: Device) -> Plan:
    skinny = _skinny_plan(problem, device) if _skinny_is_faster(problem) else None
    return skinny or tiled_default(problem, device)


def heights(plan: Plan, compiles_slowly: bool) -> tuple[int, ...]:
    """Return the heights of tile that a Gluon plan has a mainloop for. A tall plan seldom needs the lowest.

    Those under 80 gain it least, since their weights take as long to arrive as to multiply, so a slow compiler is
    spared them.
    """
    if plan.rows <= 64:
        return 8, 16, *range(32, plan.rows + 1, 16)
    return (*range(80 if compiles_slowly else 32, plan.rows + 1, 16),)


def span(problem: Problem, plan: Plan) -> int:
    """Return how many tiles of columns a CTA claims at once: more when K is short, while every CTA has many turns."""
    tiles = ceil_div(problem.n, plan.columns) * min(problem.length, problem.experts)
    return max(1, min(SPAN_DEPTH // problem.k, tiles // (6 * plan.programs)))


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    """Count the activations in bf16, and the tile scheduler's counter."""
    return 2 * problem.length * problem.k + LINE if plan.programs and problem.length and not plan.skinny else 0
