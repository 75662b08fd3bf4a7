"""What the command's process and the workers send each other: limits, jobs, stages and results."""

import contextlib
import traceback
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import psutil

from floorline.definitions.criteria import Criteria, criteria_for
from floorline.definitions.match import OURS, KernelMatch
from floorline.hardware.device import Device
from floorline.hardware.floor import Ceilings, Work
from floorline.kernels.spec_types import Tolerance
from floorline.results.record import Role
from floorline.trace.models import Definition, Solution, Status, Workload

HARNESS_S = 300  # grace for steps that are no kernel's time, such as importing torch from a cold disk
TURN_GRACE_S = {"cold": 0, "warm": 0, "sustained": 10}  # a sustained block lasts, however fast its calls
SAMPLED_ABOVE_BYTES = 2**31  # of a shape's tensors
# Checking holds the inputs twice, the reference in fp32, and the candidates' outputs.
FOOTPRINT_FACTOR = 8
# A sampled job holds them once, and a peer may copy them and its output into another order.
SAMPLED_FOOTPRINT_FACTOR = 2.25
BARE_LAUNCH = "kernel[grid]"
TIMING_ALL = "timing"  # the stage in which a crash could be any candidate's


@dataclass(frozen=True)
class Limits:
    timeout_s: float = 300  # for each stage
    memory_bytes: int | None = None  # on the host, for each process; None for a share of what is free


def footprint(definition: Definition, workload: Workload, sampled: bool) -> float:
    """Estimate the bytes of the device's memory that checking a workload takes."""
    return (SAMPLED_FOOTPRINT_FACTOR if sampled else FOOTPRINT_FACTOR) * definition.tensor_bytes(workload.axes)


def free_host_memory() -> int:
    """Return the bytes available, or the container's limit if that is less."""
    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()))
    return free


@dataclass(frozen=True)
class Stage:
    """What a process starts next. The time limit starts again, and a hang or crash is the named candidate's."""

    doing: str
    name: str | None = None  # None for the harness and the reference
    role: Role = "ours"
    grace_s: float = 0.0  # on top of the time limit


Announce = Callable[[Stage], None]
Warn = Callable[[str], None]
Progress = Callable[[int, int, str], None]  # steps done, steps in all, and what is happening


@dataclass(frozen=True)
class UserFunction:
    path: Path
    function: str
    shown_as: str | None = None  # in place of the file's name, where another solution's file has the same

    @property
    def name(self) -> str:
        return f"{self.shown_as or self.path.name}:{self.function}"


AnySolution = UserFunction | Solution


@dataclass(frozen=True)
class Machine:
    """Where a worker runs."""

    name: str
    device: Device
    memory_bytes: int
    libs: dict[str, str]
    gpus: int = 0  # that the worker can see
    gpu_uuid: str | None = None


@dataclass(frozen=True)
class Job:
    """The workloads of one shape. Each is checked; the shape is timed once."""

    definition: Definition
    workloads: tuple[Workload, ...]
    stand_ins: Mapping[str, tuple[str, ...]]  # uuid -> inputs whose snapshots are absent
    _: KW_ONLY
    root: Path | None = None  # None for the built-in set, whose inputs all come from the family's builder
    match: KernelMatch | None = None
    solution: AnySolution | None = None
    reference: Callable[[Any], Any] | None = None  # of inputs by name, for a job that stays in its caller's process
    skipped: str | None = None  # why nothing runs
    ours_skipped: str | None = None  # why our kernel does not run
    timed: bool = True
    mode: str | None = None  # None: cold, or sustained for long kernels
    thorough: bool = True  # False leaves out the extras that would make the default run slow
    probed: bool = False  # the shape of its definition on which even a default run gives our kernel hard inputs
    plans: tuple[Any, ...] = ()  # for `tune`: the only candidates are our kernel under each of these
    uncapturable: frozenset[str] = frozenset()  # candidates whose graph capture failed on this shape
    excluded: frozenset[str] = frozenset()  # candidates that hung or crashed on this shape
    only: frozenset[str] | None = None  # for host costs: the candidates that are known to run
    one_by_one: bool = False  # a crash came while all were timed together; time each alone first, to find whose it is

    @property
    def scored(self) -> tuple[str, Role]:
        """The name and role of the candidate that is scored."""
        return (self.solution.name, "solution") if self.solution else (OURS, "ours")

    @property
    def pending_solution(self) -> AnySolution | None:
        return self.solution if self.solution and self.includes(self.solution.name) else None

    def includes(self, candidate: str) -> bool:
        return candidate not in self.excluded and (self.only is None or candidate in self.only)

    @property
    def criteria(self) -> Criteria:
        return criteria_for(self.definition, self.workloads[0])

    @property
    def hard(self) -> bool:
        """Whether the scored candidate is checked on hard inputs too."""
        wanted = self.probed or ((self.solution is not None or self.thorough) and not self.sampled)
        return wanted and self.criteria.hard_inputs and not self.plans

    @property
    def sizes(self) -> dict[str, int]:
        return self.workloads[0].axes | self.definition.constants

    @property
    def work(self) -> Work | None:
        """The bytes and FLOPs of a call, which only a matching family knows."""
        return self.match.work(self.sizes) if self.match else None

    @property
    def sampled(self) -> bool:
        """Whether outputs are checked at some positions only. Such a shape may fill the GPU, so its inputs are held
        once, and it is timed without graphs, each of which would keep its candidate's memory."""
        ours = self.match and self.match.signature.sampled and not (self.definition.has_reference or self.solution)
        return bool(ours) and self.definition.tensor_bytes(self.workloads[0].axes) > SAMPLED_ABOVE_BYTES

    @property
    def footprint(self) -> float:
        return footprint(self.definition, self.workloads[0], self.sampled)

    def result_for_all(self, name: str, role: Role, check: "CheckResult") -> "CandidateResult":
        """Give a candidate the same result on every workload."""
        return CandidateResult(name, role, {workload.uuid: check for workload in self.workloads})


@dataclass(frozen=True)
class CheckResult:
    status: Status | None  # None: skipped
    log: str = ""
    max_absolute: float = 0.0
    max_relative: float = 0.0
    near_miss: float | None = None  # the error of a failure that is small enough to be a narrower type's rounding


@dataclass
class CandidateResult:
    """The results on one shape of a candidate: our kernel, a variant of it, a peer or a user's solution."""

    name: str
    role: Role
    checks: dict[str, CheckResult] = field(default_factory=dict)  # by uuid
    details: dict[str, Any] = field(default_factory=dict)  # fields of the record's `Details`
    samples: list[float] = field(default_factory=list)
    kernels: tuple[str, ...] = ()
    eager: bool = False  # `samples` are of eager calls, and not of a graph's replays
    eager_samples: list[float] = field(default_factory=list)  # taken besides, if another candidate has no graph
    rough: bool = False  # a peer far behind another, and so timed less exactly
    on_host: bool = False  # timed by the host's clock, whatever the others were timed by

    @property
    def passing(self) -> bool:
        """Whether it passed some workloads and failed none."""
        return {check.status for check in self.checks.values()} - {None} == {"PASSED"}

    def keep(self, samples: list[float], kernels: tuple[str, ...], *, eager: bool) -> None:
        """Store a series as its own time or, if it is an eager one beside a graph's, as that."""
        if eager == self.eager:
            self.samples, self.kernels = samples, kernels
        else:
            self.eager_samples = samples

    def fail(self, check: CheckResult) -> None:
        """Fail every workload that was not skipped."""
        self.checks = {uuid: check if old.status else old for uuid, old in self.checks.items()}
        self.samples, self.eager_samples = [], []


@dataclass
class JobResult:
    candidates: list[CandidateResult]
    libs: dict[str, str] = field(default_factory=dict)  # the peers' versions
    method: str = ""
    mode: str = ""
    ceilings: Ceilings | None = None
    work: Work | None = None  # the family's count, or else that of the reference's trace
    copy_us: float | None = None
    clocks: dict[str, Any] | None = None
    host_us: dict[str, float] = field(default_factory=dict)  # by candidate, and BARE_LAUNCH
    resolution_us: float = 0.0
    tolerances: dict[str, Tolerance] = field(default_factory=dict)  # by output
    vacuous: set[str] = field(default_factory=set)  # workloads on which a constant would pass
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    reads: dict[str, str] | None = field(default_factory=dict)  # of `watch_reads`; None if its process was lost
    unchecked_constraints: set[str] = field(default_factory=set)


class CandidateFailed(Exception):
    """A candidate has failed, for a reason that needs no traceback."""

    def __init__(self, check: CheckResult) -> None:
        super().__init__(check.log)
        self.check = check


def failure(error: BaseException) -> CheckResult:
    """Describe an error: the cause on the first line, then the traceback without the harness's own frames."""
    if isinstance(error, CandidateFailed):
        return error.check
    compiling = any("Compil" in kind.__name__ or kind.__name__ == "OutOfResources" for kind in type(error).__mro__)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "floorline/bench" not in frame.filename]
    log = f"{type(error).__name__}: {error}\n{''.join(traceback.format_list(frames[-8:]))}"
    return CheckResult("COMPILE_ERROR" if compiling else "RUNTIME_ERROR", log.strip())
