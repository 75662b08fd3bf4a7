"""Scores made from records: for each shape, for each definition, and the time left above the floors."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from floorline.results import fingerprints
from floorline.results.history import Versions, made_at, origin_of
from floorline.results.record import REFERENCE, FloorFacts, Record, Timing

Standing = Literal["won", "tied", "lost"]

_LIBRARY = re.compile(
    r"(?<![\w.])(cuBLAS|cuDNN|DeepGEMM|FlashAttention-\d|FlashInfer|FlashMLA|flex_attention|Humming|NATTEN|quack|SGLang"
    r"|torch\.compile|torch\.topk|triton_kernels)\b"
)
# Eager PyTorch makes a pass over memory for each operator, and a definition's reference is written to be read.
_UNTUNED_PEERS = ("PyTorch", REFERENCE)


def geometric_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def quotient(above: float | None, below: float | None) -> float | None:
    """Divide, or return None unless both are known and a float can hold the result."""
    return above / below if above and below and 0 < above / below < math.inf else None


def is_loss(speedup: float | None) -> bool:
    """Tell whether a speedup shows as less than 1.00."""
    return speedup is not None and round(speedup, 2) < 1


def _most_frequent_first(names: Iterable[str]) -> str | None:
    return " or ".join(name for name, _ in Counter(names).most_common()) or None


def _ranked_us(record: Record | None) -> float | None:
    return None if record is None or record.below_floor else record.us


def like_timings(a: Record, b: Record) -> tuple[Timing, Timing]:
    """Return two timed records' timings, under one kind of launch if they have one in common.

    An eager time holds the host's gaps between launches, so against a graph's it would flatter the graph.
    """
    first, second = a.floorline.timing, b.floorline.timing
    assert first and second
    if first.launch == second.launch:
        return first, second
    return a.floorline.eager_timing or first, b.floorline.eager_timing or second


def like_ratio(above: Record | None, below: Record | None) -> float | None:
    """Divide one record's time by another's, launched alike, or return None unless both have a time."""
    if not (above and below and above.us and below.us):
        return None
    return quotient(*(timing.median_us for timing in like_timings(above, below)))


def _interval(timing: Timing) -> tuple[float, float]:
    return timing.interval_us or (timing.median_us, timing.median_us)


@dataclass(frozen=True)
class ShapeResult:
    axes: dict[str, int]
    subject: Record  # by which the shape is scored: a failure if there is one, else the last one timed
    workloads: list[Record]  # the scored solution's, one for each workload
    others: list[Record]  # the other candidates', from the run that `subject` comes from
    older: frozenset[str] = frozenset()  # the uuids whose results come from an older version of the solution

    @property
    def is_older(self) -> bool:
        return self.subject.workload.uuid in self.older

    @property
    def timed(self) -> bool:
        """Whether any candidate has a time. In the interpreter ours has none, but its peers do."""
        return any(record.us for record in (self.subject, *self.others))

    @property
    def rivals(self) -> list[Record]:
        """The other candidates over which a speedup may be shown. Beating a reference says nothing of our kernels."""
        return [r for r in self.others if r.solution != REFERENCE or self.subject.floorline.role != "ours"]

    @cached_property
    def peer(self) -> Record | None:
        """The fastest correct peer: the one that leaves the least speedup."""
        timed = [r for r in self.rivals if r.floorline.role == "peer" and _ranked_us(r)]
        return min(timed, key=lambda r: (like_ratio(r, self.subject) or math.inf, r.us), default=None)

    @property
    def floor(self) -> FloorFacts | None:
        return self.subject.floorline.floor

    @property
    def speedup(self) -> float | None:
        return like_ratio(self.peer, self.subject) if _ranked_us(self.subject) else None

    @property
    def standing(self) -> Standing | None:
        """The outcome against the peer. Overlapping intervals are a tie, and so is a speedup that shows as 1.00."""
        if self.peer is None or (speedup := self.speedup) is None:
            return None
        lows, highs = zip(*map(_interval, like_timings(self.subject, self.peer)), strict=True)
        if max(lows) <= min(highs) or round(speedup, 2) == 1:
            return "tied"
        return "won" if speedup > 1 else "lost"

    @property
    def floor_fraction(self) -> float | None:
        return quotient(self.floor.us if self.floor else None, _ranked_us(self.subject))


@dataclass(frozen=True)
class Summary:
    """One solution (ours, or a user's) on one definition and device."""

    name: str
    solution: str
    device: str
    shapes: list[ShapeResult]

    @property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(name for shape in self.shapes for name in shape.axes))

    @property
    def op_type(self) -> str:
        return self.shapes[0].subject.floorline.op_type

    @property
    def standings(self) -> Counter[str]:
        return Counter(standing for shape in self.shapes if (standing := shape.standing))

    @property
    def records(self) -> list[Record]:
        return [record for shape in self.shapes for record in shape.workloads]

    @property
    def counts(self) -> Counter[str]:
        return Counter(record.outcome for record in self.records)

    @property
    def peer(self) -> str | None:
        """The peers that were fastest on some shape."""
        return _most_frequent_first(shape.peer.solution for shape in self.shapes if shape.peer)

    @property
    def short_peer(self) -> str | None:
        """The libraries that were fastest on some shape: "Humming" for the peer "Humming FP8 unsplit"."""
        names = (shape.peer.solution for shape in self.shapes if shape.peer)
        return _most_frequent_first(" + ".join(_LIBRARY.findall(name)) or name for name in names)

    @property
    def is_ours(self) -> bool:
        return self.solution == "floorline"

    @property
    def has_tuned_peer(self) -> bool:
        """Whether another library's tuned kernel was timed, be it the fastest peer or not."""
        timed = (r.solution for shape in self.shapes for r in shape.others if r.floorline.role == "peer" and r.us)
        return any(name not in _UNTUNED_PEERS and not name.startswith("floorline") for name in timed)

    @property
    def speedup(self) -> float | None:
        return geometric_mean(shape.speedup for shape in self.shapes)

    @property
    def worst_speedup(self) -> float | None:
        return min((shape.speedup for shape in self.shapes if shape.speedup), default=None)

    @property
    def floor_fraction(self) -> float | None:
        return geometric_mean(shape.floor_fraction for shape in self.shapes)

    @cached_property
    def freshness(self) -> fingerprints.Freshness:
        """Stale if any measured kernel differs from the installed one, and current if all are known to match."""
        found = {fingerprints.freshness(record) for record in self.records if record.evaluation}
        return "stale" if "stale" in found else "current" if found == {"current"} else "not checked"

    @property
    def stale(self) -> bool:
        return self.freshness == "stale"

    @property
    def older(self) -> int:
        """The number of workloads that were last run with an older version of the solution."""
        return sum(len(shape.older) for shape in self.shapes)

    @property
    def unchecked_constraints(self) -> list[str]:
        return sorted({text for record in self.records for text in origin_of(record).unchecked_constraints})

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "solution": self.solution,
            "device": self.device,
            "workloads": len(self.records),
            **{outcome: self.counts[outcome] for outcome in ("passed", "failed", "skipped")},
            "distinct_shapes": len(self.shapes),
            **{f"shapes_{standing}": self.standings[standing] for standing in ("won", "tied", "lost")},
            **{key: getattr(self, key) for key in ("peer", "speedup", "worst_speedup", "floor_fraction", "stale")},
            "freshness": self.freshness,
            "older_version": self.older,
            "unchecked_constraints": self.unchecked_constraints,
            "stand_in_inputs": any(record.floorline.stand_ins for record in self.records),
            "below_floor": sum(shape.subject.below_floor for shape in self.shapes),
            "skip_reasons": sorted({r.floorline.skipped for r in self.records if r.floorline.skipped}),
            "shapes": [
                {
                    "axes": shape.axes,
                    "status": shape.subject.status,
                    "us": shape.subject.us,
                    "peer": shape.peer and shape.peer.solution,
                    "peer_us": shape.peer and shape.peer.us,
                    "floor_us": shape.floor and shape.floor.us,
                    **({"older_version": len(shape.older)} if shape.older else {}),
                }
                for shape in self.shapes
            ],
        }


def _precedence(result: ShapeResult) -> tuple[bool, ...]:
    subject = result.subject
    return subject.outcome == "failed", subject.us is not None, result.timed, subject.outcome == "skipped"


def _shape_results(latest: Sequence[ShapeResult]) -> list[ShapeResult]:
    """Join the results of single workloads by shape, in numeric order."""
    by_shape = defaultdict(list)
    for each in latest:
        by_shape[frozenset(each.axes.items())].append(each)
    order = dict.fromkeys(axis for each in latest for axis in each.axes)  # other tools' lines need not agree on one
    shapes = []
    for members in by_shape.values():
        scored = max(reversed(members), key=_precedence)
        axes = {axis: scored.axes[axis] for axis in order if axis in scored.axes}
        older = frozenset(uuid for each in members for uuid in each.older)
        shapes.append(ShapeResult(axes, scored.subject, [each.subject for each in members], scored.others, older))
    return sorted(shapes, key=lambda shape: [*shape.axes.values()])


def _one_version(a: ShapeResult, b: ShapeResult) -> bool:
    version = origin_of(a.subject).version
    return version is not None and (version, a.older) == (origin_of(b.subject).version, b.older)


def _standing_result(history: Sequence[ShapeResult]) -> ShapeResult:
    """Choose among one workload's results, oldest first. The last counts, unless it says less than an earlier one.

    A skip clears no failure. `--check-only` hides no time, and clears no failure that may have come while timing.
    """
    last = history[-1]
    if last.subject.outcome == "skipped":
        judged = next((each for each in reversed(history) if each.subject.evaluation), last)
        return judged if judged.subject.outcome == "failed" else last
    if last.subject.outcome == "failed":
        return last
    timed = (each for each in reversed(history) if each.timed or origin_of(each.subject).timed)
    last_timed = next((each for each in timed if each.subject.evaluation), last)
    return last_timed if last_timed.subject.outcome == "passed" or _one_version(last_timed, last) else last


def _clears_a_failure(record: Record, history: Sequence[ShapeResult]) -> bool:
    """Tell whether this is a pass after another run's failure. One run's ids differ only after a dot."""
    if not history or (last := history[-1].subject).outcome != "failed":
        return False
    return record.outcome == "passed" and record.floorline.run.split(".")[0] != last.floorline.run.split(".")[0]


def _workload_results(records: Sequence[Record]) -> Iterator[tuple[ShapeResult, bool]]:
    """Yield a result for each record of a solution or of ours, and whether that is ours as a solution's yardstick."""
    timed_together: dict[Any, list[Record]] = defaultdict(list)
    for record in records:
        timed_together[record.floorline.run, record.hardware, record.definition, record.workload.uuid].append(record)
    for group in timed_together.values():
        has_solution = any(record.floorline.role == "solution" for record in group)
        for record in group:
            if (role := record.floorline.role) in ("solution", "ours"):
                others = [each for each in group if each.floorline.role not in (role, "solution")]
                yield ShapeResult(record.workload.axes, record, [record], others), has_solution and role == "ours"


def summarise(records: Sequence[Record]) -> list[Summary]:
    """Score each solution, and our kernel where it ran alone or failed. Timestamps decide which result counts."""
    results = sorted(_workload_results(records), key=lambda pair: made_at(pair[0].subject))
    versions = Versions(result.subject for result, _ in results)
    histories: dict[tuple[str, str, str], dict[str, list[ShapeResult]]] = defaultdict(dict)
    for result, is_yardstick in results:
        record, uuid = result.subject, result.subject.workload.uuid
        by_uuid = histories[record.definition, record.solution, record.hardware]
        if is_yardstick and record.outcome != "failed" and not _clears_a_failure(record, by_uuid.get(uuid, [])):
            continue
        marked = replace(result, older=frozenset([uuid])) if versions.is_older(record) else result
        by_uuid[uuid] = [*by_uuid.pop(uuid, []), marked]  # popped, so that the newest workload comes last
    standing = {key: [*map(_standing_result, by_uuid.values())] for key, by_uuid in histories.items() if by_uuid}
    summaries = (Summary(*key, _shape_results(latest)) for key, latest in standing.items())
    return sorted(summaries, key=lambda each: (each.name, not each.is_ours, each.solution))


def by_device(summaries: Sequence[Summary]) -> dict[str, list[Summary]]:
    groups = defaultdict(list)
    for summary in summaries:
        groups[summary.device].append(summary)
    return dict(groups)


def as_json(summaries: Sequence[Summary]) -> dict[str, Any]:
    return {"device": ", ".join(by_device(summaries)), "definitions": [summary.as_json() for summary in summaries]}


@dataclass(frozen=True)
class Headroom:
    """A definition's time above its floors. Times are sums over the workloads with both a ranked time and a floor."""

    summary: Summary
    spent_us: float
    left_us: float
    behind_peer_us: float  # over the shapes that are lost; wins do not offset it
    worst: ShapeResult  # the shape with the most left


def _spent_us(shape: ShapeResult) -> float:
    return (shape.subject.us or 0) * sum(record.outcome == "passed" for record in shape.workloads)


def _excess_us(shape: ShapeResult, fraction: float | None) -> float:
    """Return the time spent beyond that of a kernel that takes `fraction` of it."""
    return _spent_us(shape) * max(0, 1 - fraction) if fraction else 0


def rank_headroom(summaries: Sequence[Summary]) -> list[Headroom]:
    found = []
    for summary in summaries:
        if shapes := [shape for shape in summary.shapes if shape.floor_fraction]:
            left = [_excess_us(shape, shape.floor_fraction) for shape in shapes]
            behind = sum(_excess_us(shape, shape.speedup) for shape in shapes if shape.standing == "lost")
            worst = shapes[left.index(max(left))]
            found.append(Headroom(summary, sum(map(_spent_us, shapes)), sum(left), behind, worst))
    return sorted(found, key=lambda each: -each.left_us)
