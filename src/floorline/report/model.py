"""A run of `bench --model`, for the terminal."""

from collections.abc import Iterator
from typing import Any

from floorline.bench.model.record import ModelRecord
from floorline.io.escape import printable
from floorline.report.grid import Grid
from floorline.report.text import counted, ratio, shape_label


def _gib(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**30:.2f}"


def _times(record: ModelRecord) -> Grid:
    grid = Grid("shape", "work", "solution", "ms", "of floor", "speedup", "peak GiB", "cache GiB", left=3)
    groups: dict[tuple[str, str], list[Any]] = {}
    for each in record.measurements:
        groups.setdefault((shape_label(each.axes), each.work), []).append(each)
    for names, group in groups.items():
        best_peer = min((each.ms for each in group if each.role == "peer" and each.ms), default=None)
        for each in group:
            share = each.floor_ms / each.ms if each.floor_ms and each.ms else None
            speedup = best_peer / each.ms if best_peer and each.ms and each.role != "peer" else None
            figures = (ratio(share), ratio(speedup), _gib(each.peak_bytes), _gib(each.cache_bytes))
            grid.add_row(*names, each.solution, each.skipped or ratio(each.ms), *figures)
    return grid


def terminal(record: ModelRecord) -> Iterator[Any]:
    """Yield what to print, in order."""
    cut = f", cut to {counted(record.layers, 'layer')}" if record.layers else ""
    yield printable(f"{record.model}{cut}, with random weights, on {record.hardware}")
    checks = Grid("check", "solution", "verdict", "error against fp32", "stock code's", left=3)
    for each in record.checks:
        error = "not finite" if each.error is None else f"{each.error:.2%}"
        checks.add_row(
            each.work, each.solution, "passed" if each.passed else "FAILED", error, f"{each.stock_error:.2%}"
        )
    yield from ("", checks)
    if record.measurements:
        yield from ("", _times(record), "", "A speedup is over the fastest peer.")
    yield from map(printable, record.notes)
