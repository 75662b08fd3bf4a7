"""Time left on the table: how far each definition's measured workloads are from their floors, largest first."""

from collections.abc import Sequence
from dataclasses import dataclass

from floorline.results.summary import ShapeResult, Summary


@dataclass(frozen=True)
class Headroom:
    """Times are sums over the workloads that have both a ranked time and a floor."""

    summary: Summary
    spent_us: float
    left_us: float
    behind_peer_us: float  # over the shapes that are lost; wins do not offset it
    worst: ShapeResult  # the shape with the most left


def _spent_us(shape: ShapeResult) -> float:
    return (shape.subject.us or 0) * shape.passed


def _excess_us(shape: ShapeResult, fraction: float | None) -> float:
    """Over a rival that takes `fraction` of the time."""
    return _spent_us(shape) * max(0, 1 - fraction) if fraction else 0


def rank(summaries: Sequence[Summary]) -> list[Headroom]:
    found = [
        Headroom(
            summary,
            spent_us=sum(map(_spent_us, shapes)),
            left_us=sum(_excess_us(shape, shape.floor_fraction) for shape in shapes),
            behind_peer_us=sum(_excess_us(shape, shape.speedup) for shape in shapes if shape.standing == "lost"),
            worst=max(shapes, key=lambda shape: _excess_us(shape, shape.floor_fraction)),
        )
        for summary in summaries
        if (shapes := [shape for shape in summary.shapes if shape.floor_fraction])
    ]
    return sorted(found, key=lambda each: -each.left_us)
