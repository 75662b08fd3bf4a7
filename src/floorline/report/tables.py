"""Results as terminal tables."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from floorline.report import notes
from floorline.report.text import microseconds, printable, ratio
from floorline.results.record import Record
from floorline.results.summary import ShapeResult, Summary

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


def table(*headers: str, left: int = 1) -> Table:
    """The first `left` columns hold text, and the rest figures."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, header in enumerate(headers):
        made.add_column(Text(printable(header)), justify="left" if i < left else "right", overflow="fold")
    return made


def add_row(to: Table, *cells: str | Text) -> None:
    to.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in cells))


def _check(shape: ShapeResult) -> Text:
    record = shape.subject
    word = record.evaluation.status if record.evaluation and record.outcome == "failed" else record.outcome
    count = sum(each.outcome == record.outcome for each in shape.workloads)
    return Text(word + f" {count}/{len(shape.workloads)}" * (len(shape.workloads) > 1), _STYLES[record.outcome])


def _time(record: Record | None) -> str:
    if record is None or record.outcome != "failed":
        return microseconds(record.us if record else None) + "!" * bool(record and record.below_floor)
    return "failed"


def _speedup(value: float | None) -> Text:
    return Text(ratio(value), "red" if value and round(value, 2) < 1 else "")


def columns(summary: Summary) -> dict[str, list[str]]:
    """A definition's figures as text, by heading. Columns with nothing in them are left out."""
    shapes = summary.shapes
    timings = [shape.subject.floorline.timing for shape in shapes]
    found = {f"{summary.solution} us": [_time(shape.subject) for shape in shapes]}
    for name in dict.fromkeys(record.solution for shape in shapes for record in shape.others):
        found[f"{name} us"] = [_time(next((r for r in shape.others if r.solution == name), None)) for shape in shapes]
    found |= {
        "speedup": [ratio(shape.speedup) for shape in shapes],
        "floor us": [microseconds(shape.floor.us if shape.floor else None) for shape in shapes],
        "of floor": [ratio(shape.floor_fraction) for shape in shapes],
        "copy us": [microseconds(shape.floor.copy_us if shape.floor else None) for shape in shapes],
        "host us": [f"{timing.host_us:.1f}" if timing and timing.host_us else "-" for timing in timings],
    }
    return {heading: cells for heading, cells in found.items() if set(cells) != {"-"}}


def _details(record: Record) -> str:
    details, parts = record.floorline, [str(record.outcome)]
    if details.implementation:
        parts.append(f"{details.implementation} ({details.plan}), workspace {details.workspace_bytes} bytes")
    if timing := details.timing:
        interval = " to ".join(map(microseconds, timing.interval_us or ())) or "unknown"
        parts.append(f"{microseconds(timing.median_us)} us {timing.mode}, 95% interval {interval}, n={timing.samples}")
        parts += [f"host {timing.host_us} us"] * bool(timing.host_us)
        parts += [f"as kernel[grid] {timing.bare_launch_us} us"] * bool(timing.bare_launch_us)
        parts += [f"launches {', '.join(timing.kernels)}"] * bool(timing.kernels)
    if record.evaluation and record.evaluation.correctness:
        parts.append(f"error {record.evaluation.correctness.max_relative_error:.2g}")
    return f"  {record.solution}: {'; '.join(parts)}"


def _print_definition(console: Console, summary: Summary, verbose: bool) -> None:
    console.print(Text(printable(summary.name), "bold"))
    if summary.counts["skipped"] < len(summary.records):
        figures, axes = columns(summary), list(dict.fromkeys(name for shape in summary.shapes for name in shape.axes))
        made = table(*axes, "check", *figures, left=0)
        for i, shape in enumerate(summary.shapes):
            cells = [_speedup(shape.speedup) if heading == "speedup" else each[i] for heading, each in figures.items()]
            add_row(made, *(str(shape.axes.get(name, "")) for name in axes), _check(shape), *cells)
        console.print(made)
    for shape in summary.shapes if verbose else ():
        clocks = shape.subject.floorline.clocks
        state = f" ({', '.join([f'{clocks.sm_mhz} MHz', *clocks.throttled])})" if clocks else ""
        for line in (notes.shape_label(shape.axes) + state, *map(_details, (shape.subject, *shape.others))):
            console.print(printable(line), soft_wrap=True)
    for note in notes.problems(summary, whole_logs=verbose):
        console.print(Text(printable(note, multiline=verbose), "yellow"), soft_wrap=True)
    if method := notes.method(summary):
        console.print(Text(printable(" ".join(method)), "dim"))
    console.print()


def _scoreboard(summaries: Sequence[Summary]) -> Table:
    made = table(
        "definition", "solution", "peer", "passed", "failed", "skipped", "speedup", "worst", "of floor", left=3
    )
    for each in summaries:
        counts = [
            Text(str(each.counts[outcome]), style * bool(each.counts[outcome])) for outcome, style in _STYLES.items()
        ]
        scores = (_speedup(each.speedup), _speedup(each.worst_speedup), ratio(each.floor_fraction))
        add_row(made, each.name + " (stale)" * each.stale, each.solution, each.peer or "-", *counts, *scores)
    return made


def versions(summaries: Sequence[Summary]) -> str:
    environments = [r.evaluation.environment for each in summaries for r in each.records if r.evaluation]
    return ", ".join(dict.fromkeys(f"{name} {version}" for each in environments for name, version in each.libs.items()))


def print_results(console: Console, summaries: Sequence[Summary], *, verbose: bool = False) -> None:
    for device in dict.fromkeys(summary.device for summary in summaries):
        here = [summary for summary in summaries if summary.device == device]
        console.print(Text(printable(device), "bold"), printable(versions(here)), "\n")
        for summary in here:
            _print_definition(console, summary, verbose)
        console.print(_scoreboard(here))
        console.print(
            Text("speedup: fastest correct peer / solution. of floor: floor / solution. Geometric means.", "dim")
        )
