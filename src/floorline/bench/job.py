"""What the parent and the worker say to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from floorline.bench.serving import Service
from floorline.hardware.device import Device
from floorline.hardware.floor import Ceilings
from floorline.results.record import Role
from floorline.trace.models import Definition, Status, Workload

OURS = "floorline"


@dataclass(frozen=True)
class UserFunction:
    path: Path
    function: str

    @property
    def name(self) -> str:
        return f"{self.path.name}:{self.function}"


@dataclass(frozen=True)
class Machine:
    """Where the worker runs."""

    name: str
    device: Device
    memory_bytes: int
    libs: dict[str, str]


@dataclass(frozen=True)
class Job:
    """The workloads of one shape. Each is checked; the shape is timed once."""

    definition: Definition
    workloads: tuple[Workload, ...]
    root: Path | None  # None for the built-in set, whose inputs all come from the family's builder
    service: Service | None
    stand_ins: Mapping[str, tuple[str, ...]]  # uuid -> inputs whose snapshots are absent
    solution: UserFunction | None
    ours_skipped: str | None  # why our kernel does not run
    timed: bool
    mode: str | None  # None: cold, or sustained for long kernels
    plans: tuple[Any, ...] = ()  # for `tune`: our kernel under each of these, and nobody else
    eager: bool = False  # some contender cannot be captured in a graph
    excluded: frozenset[str] = frozenset()  # contenders that hung or crashed on this shape


@dataclass(frozen=True)
class Verdict:
    status: Status | None  # None: skipped
    log: str = ""
    max_absolute: float = 0.0
    max_relative: float = 0.0


@dataclass
class Entry:
    """One contender's results on one shape."""

    name: str
    role: Role
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by uuid
    facts: dict[str, Any] = field(default_factory=dict)  # implementation, plan, workspace_bytes
    samples: list[float] = field(default_factory=list)
    kernels: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return all(verdict.status == "PASSED" for verdict in self.verdicts.values())


@dataclass
class Outcome:
    entries: list[Entry]
    libs: dict[str, str] = field(default_factory=dict)  # the peers' versions
    method: str = ""
    mode: str = ""
    eager: bool = False
    ceilings: Ceilings | None = None
    copy_us: float | None = None
    clocks: dict[str, Any] | None = None
    host_us: dict[str, float] = field(default_factory=dict)  # by contender, and BARE_LAUNCH


BARE_LAUNCH = "kernel[grid]"


@dataclass(frozen=True)
class Stage:
    """The worker is starting something. The time limit starts again, and a hang or crash is this contender's."""

    doing: str
    name: str | None = None  # None for the harness and the reference
    role: Role = "ours"


class Uncapturable(Exception):
    """A graph capture failed, which can leave torch's allocator in capture mode: the worker must be replaced."""
