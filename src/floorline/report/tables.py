"""Results and shapes as terminal tables."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from floorline.inert import printable
from floorline.report import columns, notes
from floorline.report.distribution import Distribution
from floorline.report.text import counted, microseconds, ratio
from floorline.results.record import Record
from floorline.results.summary import Summary, by_device, is_loss

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


def table(*headers: str, left: int = 1) -> Table:
    """The first `left` columns hold text, and the rest figures."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, header in enumerate(headers):
        made.add_column(Text(printable(header)), justify="left" if i < left else "right", overflow="fold")
    return made


def add_row(to: Table, *cells: str | Text) -> None:
    to.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in cells))


def _speedup(value: float | None) -> Text:
    return Text(ratio(value), "red" if is_loss(value) else "")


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
        figures, axes = columns.figures(summary), summary.axes
        made = table(*axes, "check", *(heading for heading, _ in figures), left=0)
        for i, shape in enumerate(summary.shapes):
            cells = [_speedup(shape.speedup) if heading == "speedup" else each[i] for heading, each in figures]
            check = Text(columns.check(shape), _STYLES[shape.subject.outcome])
            add_row(made, *(str(shape.axes.get(name, "")) for name in axes), check, *cells)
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
        add_row(made, each.name + " (stale)" * each.stale, each.solution, each.short_peer or "-", *counts, *scores)
    return made


def print_results(console: Console, summaries: Sequence[Summary], *, verbose: bool = False) -> None:
    for device, here in by_device(summaries).items():
        console.print(Text(printable(device), "bold"), printable(notes.versions(here)), "\n")
        for summary in here:
            _print_definition(console, summary, verbose)
        console.print(_scoreboard(here))
        console.print(Text(notes.SCORES, "dim"))


def print_shapes(console: Console, found: Sequence[Distribution]) -> None:
    made = table("definition", "runtime axes", "workloads", "distinct shapes", left=2)
    for each in found:
        spans = (f"{name}={low}" + f"..{high}" * (high > low) for name, (low, high) in each.ranges.items())
        name = each.definition.name + " (reconstructed)" * each.reconstructed
        add_row(made, name, " ".join(spans) or "-", f"{each.workloads:,}", f"{len(each.counts):,}")
    workloads, shapes = sum(each.workloads for each in found), sum(len(each.counts) for each in found)
    console.print(made, "")
    console.print(f"{counted(len(found), 'definition')}, {counted(workloads, 'workload')}, {counted(shapes, 'shape')}.")
    console.print(Text("Counts are capture counts, not traffic weights.", "dim"))
