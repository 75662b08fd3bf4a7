"""The results page's plots: a device's roofline, and a bar chart of a definition's variants."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from floorline.hardware.datasheet import Gpu, find_gpu
from floorline.report import svg
from floorline.report.text import microseconds, ratio, shape_label, shortened
from floorline.results.ceilings import measured_ceilings
from floorline.results.record import Record
from floorline.results.summary import ShapeResult, Summary, quotient

MAX_LEGEND = 20  # op types
MIN_VARIANTS = 2  # one is read as easily from the table
MAX_BARS = 72  # past this their labels touch
_LEAST, _MOST = 1e-12, 1e30  # a figure outside these is from a damaged record, and would overflow the axes
# Seven colours and five markers, so that 35 op types differ and none relies on colour alone.
_MARKERS = "os^Dv"
_BAR_COLOURS = ("#b9c1cc", "#8b97a8", "#39aee0", "#0b9a6d", "#e08a00", "#b5479b", "#7a5c3a")


class Roofline(NamedTuple):
    svg: str
    shapes: int  # how many it shows


class Point(NamedTuple):
    intensity: float  # FLOPs per byte
    tflops: float
    peak_tflops: float
    tooltip: str


def _point(summary: Summary, shape: ShapeResult) -> Point | None:
    """Place a shape. Bytes are those that the floor counts, so that the roof is the floor, less its latency."""
    floor, us, gpu = shape.floor, shape.subject.us, find_gpu(summary.device)
    if not (floor and us and shape.floor_fraction):
        return None
    moved = floor.read_bytes + (max(0, floor.write_bytes - gpu.l2_bytes) if gpu else 0)
    if not all(_LEAST < figure < _MOST for figure in (moved, floor.flops, floor.peak_flops, us)):
        return None
    where = f"{summary.name} {shape_label(shape.axes)}"
    tooltip = f"{where}: {microseconds(us)} us, {ratio(shape.floor_fraction)} of its {floor.bound} floor"
    return Point(floor.flops / moved, floor.flops / us / 1e6, floor.peak_flops / 1e12, tooltip)


def _peak_label(tflops: float, gpu: Gpu | None) -> str:
    """Name a compute ceiling by the operand types that have this peak, if the datasheet lists it."""
    types = [name for name, peak in gpu.peak_flops.items() if peak / 1e12 == tflops] if gpu else []
    return f"{' and '.join(types) or 'compute'} peak: {tflops:,.4g} TFLOP/s"


def _draw_roofs(axes: Axes, points: Sequence[Point], terabytes: float, gpu: Gpu | None) -> None:
    peaks = sorted({point.peak_tflops for point in points})
    left = min(*(point.intensity for point in points), peaks[0] / terabytes) / 2
    right = max(*(point.intensity for point in points), peaks[-1] / terabytes) * 4
    for peak in peaks:
        axes.plot([left, peak / terabytes, right], [left * terabytes, peak, peak], color=svg.INK, linewidth=1.1)
        axes.text(right, peak * 1.15, _peak_label(peak, gpu), ha="right", va="bottom")
    axes.set(xscale="log", yscale="log", xlim=(left, right))
    axes.set_ylim(min(*(p.tflops for p in points), left * terabytes) / 2, max(*(p.tflops for p in points), *peaks) * 3)
    start, ridge = (left, left * terabytes), (peaks[0] / terabytes, peaks[0])
    across, up = axes.transData.transform(ridge) - axes.transData.transform(start)
    slope = math.atan2(up, across)
    axes.annotate(
        f"memory bandwidth: {terabytes * 1e3:,.0f} GB/s",
        start,
        (20 * math.cos(slope + 0.3), 20 * math.sin(slope + 0.3)),  # a little along the line, and above it
        textcoords="offset points",
        rotation=math.degrees(slope),
        rotation_mode="anchor",
    )
    for axis, label in ((axes.xaxis, "FLOPs per byte"), (axes.yaxis, "TFLOP/s reached")):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(NullLocator())
        axis.set_label_text(label)
        axis.grid(True)


def roofline(summaries: dict[str, Summary]) -> Roofline | None:
    """Draw one device's roofline, if any shape can be placed. A summary's marks get the id `<its key>-marks`."""
    points = {key: [p for s in each.shapes if (p := _point(each, s))] for key, each in summaries.items()}
    points = {key: each for key, each in points.items() if each}
    ceilings = measured_ceilings(record for each in summaries.values() for record in each.records)
    if not points or not ceilings or not _LEAST < ceilings.bandwidth < _MOST:
        return None
    op_types = sorted({summaries[key].op_type for key in points})
    styles: dict[str, dict[str, Any]] = {
        name: {"color": svg.SERIES[i % len(svg.SERIES)], "marker": _MARKERS[i % len(_MARKERS)], "linestyle": ""}
        for i, name in enumerate(op_types)
    }
    with svg.styled():
        figure = Figure((11.5, 4.6))
        axes = figure.add_axes((0.065, 0.11, 0.76, 0.87))
        gpu = find_gpu(next(iter(summaries.values())).device)
        _draw_roofs(axes, [point for each in points.values() for point in each], ceilings.bandwidth / 1e12, gpu)
        for key, each in points.items():
            style = styles[summaries[key].op_type]
            places = [point.intensity for point in each], [point.tflops for point in each]
            axes.plot(*places, **style, markersize=6, mec="white", mew=0.5, alpha=0.85, gid=f"{key}-marks")
        listed = op_types[:MAX_LEGEND]
        proxies = [Line2D([], [], **styles[name]) for name in listed]
        # A leading space, because matplotlib leaves out a label that starts with an underscore.
        labels = [f" {shortened(name, 24)}" for name in listed]
        axes.legend(proxies, labels, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, handletextpad=0)
        tooltips = {f"{key}-marks": [point.tooltip for point in each] for key, each in points.items()}
        return Roofline(svg.to_svg(figure, "Roofline", tooltips), sum(map(len, points.values())))


def _timed(shape: ShapeResult) -> dict[str, Record]:
    return {each.solution: each for each in (*shape.rivals, shape.subject) if each.us and not each.below_floor}


def _baseline(groups: list[dict[str, Record]]) -> str | None:
    """Find the slowest of the candidates that were timed on every shape."""
    everywhere = [name for name in groups[0] if all(name in group for group in groups)]
    return max(everywhere, key=lambda name: sum(group[name].us or 0 for group in groups), default=None)


def variants_chart(summary: Summary, key: str) -> str | None:
    """Draw speedups over the baseline, as SVG whose ids start with `key`, unless the bars are too few or too many."""
    shapes = [shape for shape in summary.shapes if _timed(shape)]
    groups = [_timed(shape) for shape in shapes]
    roles = {name: record.floorline.role for group in groups for name, record in group.items()}
    if [*roles.values()].count("variant") < MIN_VARIANTS or not (baseline := _baseline(groups)):
        return None
    names = sorted(roles.keys() - {baseline}, key=lambda name: (name == summary.solution, [*roles].index(name)))
    if len(names) * len(groups) > MAX_BARS:
        return None
    with svg.styled():
        figure = Figure((11.5, 3.6))
        axes, width, tooltips = figure.add_axes((0.065, 0.14, 0.8, 0.82)), 0.86 / len(names), {}
        for i, name in enumerate(names):
            times = [group[name].us if name in group else None for group in groups]
            speedups = [quotient(group[baseline].us, us) or 0 for group, us in zip(groups, times, strict=True)]
            bars = axes.bar(
                [place + (i - (len(names) - 1) / 2) * width for place in range(len(groups))],
                [min(speedup, 1e12) for speedup in speedups],  # more is a damaged record, and would overflow the axis
                width,
                color=svg.BLUE if name == summary.solution else _BAR_COLOURS[i % len(_BAR_COLOURS)],
                label=f" {shortened(name, 16)}",  # matplotlib leaves out a label that starts with an underscore
            )
            labels = [f"{each:,.{1 if each < 100 else 0}f}" if 0 < each < 1e12 else "-" for each in speedups]
            axes.bar_label(bars, labels, padding=2, rotation=90, fontsize=7.5)
            for place, (bar, shape, us) in enumerate(zip(bars, shapes, times, strict=True)):
                bar.set_gid(gid := f"{key}-bar-{i}-{place}")
                tooltips[gid] = [f"{name} at {shape_label(shape.axes)}: {microseconds(us)} us"]
        axes.set_xticks(range(len(groups)), [" x ".join(map(str, shape.axes.values())) for shape in shapes])
        axes.set(xlabel=shortened(" x ".join(summary.axes), 80), ylabel=f"speedup over {shortened(baseline, 24)}")
        axes.margins(x=0.01, y=0.15)
        axes.yaxis.grid(True)
        axes.legend(loc="upper left", bbox_to_anchor=(1.005, 1), frameon=False, handletextpad=0.3)
        return svg.to_svg(figure, f"Variants of {summary.name}", tooltips)
