"""Cutting a device's timeline into samples."""

from collections.abc import Iterable
from typing import NamedTuple


class Activity(NamedTuple):
    """A kernel, copy or fill, on any stream."""

    start_ns: int
    end_ns: int
    name: str


class Sample(NamedTuple):
    us: float
    kernels: tuple[str, ...] = ()


def cut(activities: Iterable[Activity], start: str, stop: str) -> list[Sample]:
    """One sample for each `start` marker: from the first activity after it to the latest end before the next `start`.

    What follows the last `stop` marker in between is left out. The last, so that a call cannot end its own sample.
    The span takes in gaps between kernels, which a sum of durations would miss. A sample with no activity has no
    kernels, and it is for the caller to refuse it.
    """
    groups: list[list[Activity]] = []
    for activity in sorted(activities):
        if activity.name == start:
            groups.append([])
        elif groups:
            groups[-1].append(activity)
    return [_sample(group, stop) for group in groups]


def _sample(group: list[Activity], stop: str) -> Sample:
    end = max((i for i, activity in enumerate(group) if activity.name == stop), default=len(group))
    if not (inside := group[:end]):
        return Sample(0.0)
    return Sample((max(a.end_ns for a in inside) - inside[0].start_ns) / 1e3, tuple(a.name for a in inside))
