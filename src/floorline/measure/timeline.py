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
    """One sample for each `start` marker: from the first activity after it to the latest end before the next marker.

    The span takes in gaps between kernels, which a sum of durations would miss. A sample with no activity has no
    kernels, and it is for the caller to refuse it.
    """
    groups: list[list[Activity]] = []
    inside = False
    for activity in sorted(activities):
        if activity.name in (start, stop):
            inside = activity.name == start
            groups += [[]] * inside
        elif inside:
            groups[-1].append(activity)
    return [
        Sample((max(a.end_ns for a in group) - group[0].start_ns) / 1e3 if group else 0.0, tuple(a.name for a in group))
        for group in groups
    ]
