"""From records to scores: per shape, then per definition."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from floorline.kernels.codehash import code_hash
from floorline.kernels.registry import FAMILIES
from floorline.results.record import FloorFacts, Record


def _geometric_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def _ranked_us(record: Record | None) -> float | None:
    return None if record is None or record.below_floor else record.us


@dataclass(frozen=True)
class ShapeResult:
    axes: dict[str, int]
    workloads: list[Record]  # the scored solution's, one for each workload
    others: list[Record]  # everyone else's, from the run that `subject` comes from

    @cached_property
    def subject(self) -> Record:
        """The record that speaks for the shape: a failure if there is one, else the last one timed."""
        return max(reversed(self.workloads), key=lambda r: (r.outcome == "failed", r.us is not None, r.outcome))

    @cached_property
    def peer(self) -> Record | None:
        """The fastest correct one."""
        timed = [r for r in self.others if r.floorline.role == "peer" and _ranked_us(r)]
        return min(timed, key=lambda r: r.us or math.inf, default=None)

    @property
    def floor(self) -> FloorFacts | None:
        return self.subject.floorline.floor

    @property
    def speedup(self) -> float | None:
        us, peer_us = _ranked_us(self.subject), _ranked_us(self.peer)
        return peer_us / us if us and peer_us else None

    @property
    def floor_fraction(self) -> float | None:
        us = _ranked_us(self.subject)
        return self.floor.us / us if us and self.floor else None


@dataclass(frozen=True)
class Summary:
    """One solution (ours, or a user's) on one definition and device."""

    name: str
    solution: str
    device: str
    shapes: list[ShapeResult]

    @property
    def records(self) -> list[Record]:
        return [record for shape in self.shapes for record in shape.workloads]

    @property
    def counts(self) -> Counter[str]:
        return Counter(record.outcome for record in self.records)

    @property
    def peer(self) -> str | None:
        """Those that were fastest on some shape, the most frequent first."""
        wins = Counter(shape.peer.solution for shape in self.shapes if shape.peer)
        return ", ".join(name for name, _ in wins.most_common()) or None

    @property
    def speedup(self) -> float | None:
        return _geometric_mean(shape.speedup for shape in self.shapes)

    @property
    def worst_speedup(self) -> float | None:
        return min((shape.speedup for shape in self.shapes if shape.speedup), default=None)

    @property
    def floor_fraction(self) -> float | None:
        return _geometric_mean(shape.floor_fraction for shape in self.shapes)

    @property
    def stale(self) -> bool:
        """Whether the installed kernels differ from the ones that were measured."""
        hashes = {(r.floorline.family, r.floorline.code_hash) for r in self.records if r.floorline.code_hash}
        return any(family not in FAMILIES or digest != code_hash(family) for family, digest in hashes)

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "solution": self.solution,
            "device": self.device,
            "workloads": len(self.records),
            **{outcome: self.counts[outcome] for outcome in ("passed", "failed", "skipped")},
            "distinct_shapes": len(self.shapes),
            **{key: getattr(self, key) for key in ("peer", "speedup", "worst_speedup", "floor_fraction", "stale")},
            "stand_in_inputs": any(record.floorline.stand_ins for record in self.records),
            "below_floor": sum(shape.subject.below_floor for shape in self.shapes),
            "skip_reasons": sorted({r.floorline.skipped for r in self.records if r.floorline.skipped}),
            "shapes": [
                {
                    "axes": shape.axes,
                    "status": shape.subject.evaluation.status if shape.subject.evaluation else "SKIPPED",
                    "us": shape.subject.us,
                    "peer": shape.peer and shape.peer.solution,
                    "peer_us": shape.peer and shape.peer.us,
                    "floor_us": shape.floor and shape.floor.us,
                }
                for shape in self.shapes
            ],
        }


def summarise(records: Sequence[Record]) -> list[Summary]:
    """A user's solution is scored where a run had one, and otherwise ours. A later result replaces an earlier one."""
    together: dict[Any, list[Record]] = defaultdict(list)
    for record in records:
        together[record.floorline.run, record.hardware, record.definition, record.workload.uuid].append(record)

    latest: dict[tuple[str, str, str], dict[str, tuple[Record, list[Record]]]] = defaultdict(dict)
    for group in together.values():
        role = "solution" if any(record.floorline.role == "solution" for record in group) else "ours"
        others = [record for record in group if record.floorline.role != role]
        for record in (record for record in group if record.floorline.role == role):
            latest[record.definition, record.solution, record.hardware][record.workload.uuid] = (record, others)

    summaries = []
    for (name, solution, device), by_uuid in latest.items():
        by_shape = defaultdict(list)
        for record, _ in by_uuid.values():
            by_shape[frozenset(record.workload.axes.items())].append(record)
        shapes = []
        for members in by_shape.values():
            subject = ShapeResult({}, members, []).subject
            shapes.append(ShapeResult(subject.workload.axes, members, by_uuid[subject.workload.uuid][1]))
        summaries.append(Summary(name, solution, device, sorted(shapes, key=lambda shape: [*shape.axes.values()])))
    return sorted(summaries, key=lambda summary: summary.name)


def as_json(summaries: Sequence[Summary]) -> dict[str, Any]:
    devices = dict.fromkeys(summary.device for summary in summaries)
    return {"device": ", ".join(devices), "definitions": [summary.as_json() for summary in summaries]}
