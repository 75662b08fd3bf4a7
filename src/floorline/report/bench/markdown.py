"""Results as GitHub-flavoured Markdown. The parts are separate so that the docs can be made of them."""

import re
from collections.abc import Iterable, Mapping, Sequence

from floorline.io.escape import printable
from floorline.report.bench import columns, notes
from floorline.report.text import microseconds, ratio, shape_label
from floorline.results.summary import Summary, by_device, geometric_mean, is_loss, like_ratio, rank_headroom

_MARKUP = re.compile(
    r"""[\\`*\[\]|$~#@]
    | (?<![A-Za-z0-9])_ | _(?![A-Za-z0-9])  # inside a word it is plain, and names are full of it
    | :(?=//) | (?<=www)\.                  # what GitHub would make a link of
    | ^[-+](?=.) | (?<=\d)[.)](?=\s|$)      # what would start a list
    """,
    re.VERBOSE,
)
_LEGEND = f"{notes.SCORES} A loss is in bold; won, tied and lost count shapes."


def escape(text: str) -> str:
    plain = _MARKUP.sub(r"\\\g<0>", printable(text).strip())
    return plain.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> str:
    """Lay out a table. The first `left` columns hold text, and the rest figures. Cells are Markdown already."""
    rule = ["---" if i < left else "---:" for i in range(len(headings))]
    return "\n".join(f"| {' | '.join(row)} |" for row in ([*map(escape, headings)], rule, *rows))


def _bold(text: str, is_bold: object) -> str:
    return f"**{text}**" if is_bold else text


def _speedup(value: float | None) -> str:
    return _bold(ratio(value), is_loss(value))


def _title(summary: Summary) -> str:
    name = escape(summary.name if summary.is_ours else f"{summary.name} ({summary.solution})")
    return name + columns.mark(summary)


def _not_passed(summary: Summary) -> list[str]:
    counts = summary.counts
    return [_bold(f"{counts[word]} {word}", word == "failed") for word in ("failed", "skipped") if counts[word]]


def _checks(summary: Summary) -> str:
    return ", ".join([f"{summary.counts['passed']}/{len(summary.records)}", *_not_passed(summary)])


def _scores(summary: Summary) -> list[str]:
    return [_speedup(summary.speedup), _speedup(summary.worst_speedup), ratio(summary.floor_fraction)]


def _lost(summary: Summary) -> str:
    return _bold(str(lost := summary.standings["lost"]), lost)


def scoreboard(summaries: Sequence[Summary]) -> str:
    rows = []
    for each in summaries:
        tally = *(str(each.standings[word]) for word in ("won", "tied")), _lost(each)
        rows.append([_title(each), escape(each.short_peer or "-"), _checks(each), *_scores(each), *tally])
    return table(["definition", "peer", "passed", "speedup", "worst", "of floor", "won", "tied", "lost"], rows, left=2)


def headline(summaries: Sequence[Summary], models: Mapping[str, str]) -> str:
    """Make the README's scoreboard. `models` says, by a summary's name, which models its shapes come from."""
    rows = []
    for each in summaries:
        most_often_fastest = (each.short_peer or "-").partition(" or ")[0]
        peer = escape(most_often_fastest) + (" (not tuned)" if each.peer and not each.has_tuned_peer else "")
        lost = ", ".join([f"{_lost(each)} of {len(each.shapes)}", *_not_passed(each)])
        rows.append([_title(each), escape(models.get(each.name, "-")), peer, *_scores(each), lost])
    headings = ["Kernel", "Shapes from", "Strongest peer", "Speedup", "Worst", "Of floor", "Shapes lost"]
    return table(headings, rows, left=3)


def time_ratios(summaries: Sequence[Summary], baseline: Sequence[Summary]) -> str:
    """Tabulate each definition's times over the baseline's, on the shapes that both have."""
    before = {(each.name, *shape.axes.items()): shape.subject for each in baseline for shape in each.shapes}
    rows = []
    for each in summaries:
        ratios = [like_ratio(shape.subject, before.get((each.name, *shape.axes.items()))) for shape in each.shapes]
        figures = geometric_mean(ratios), max(filter(None, ratios), default=None)
        rows.append([_title(each), _checks(each), *map(ratio, figures)])
    return table(["definition", "passed", "time", "worst"], rows, left=1)


def _time_left(summaries: Sequence[Summary]) -> str:
    rows = []
    for each in rank_headroom(summaries):
        times = map(microseconds, (each.left_us, each.spent_us, each.behind_peer_us or None))
        rows.append([_title(each.summary), escape(shape_label(each.worst.axes)), *times])
    headings = ["definition", "most left at", "left us", "spent us", "behind peer us"]
    return table(headings, rows, left=2) if rows else "No result has both a time and a floor."


def setting(summaries: Sequence[Summary]) -> str:
    return "\n".join(f"- {name}: {escape(text)}" for name, text in notes.setting(summaries).items())


def _definition(summary: Summary) -> str:
    figures, axes, rows = columns.figures(summary, bare_launch=True), summary.axes, []
    for i, shape in enumerate(summary.shapes):
        check = _bold(columns.check(shape), shape.subject.outcome == "failed")
        row = [_speedup(shape.speedup) if heading == "speedup" else cells[i] for heading, cells in figures]
        rows.append([*(str(shape.axes.get(name, "")) for name in axes), check, *row])
    parts = [
        f"### {_title(summary)}",
        table([*axes, "check", *(column.heading for column in figures)], rows, left=0),
        "\n".join(f"- {escape(note)}" for note in notes.problems(summary)),
        escape(" ".join(notes.method(summary))),
    ]
    return "\n\n".join(filter(None, parts))


def document(summaries: Sequence[Summary]) -> str:
    parts = []
    for device, here in by_device(summaries).items():
        parts += [f"# Results on {escape(device)}", setting(here)]
        parts += ["## Scoreboard", scoreboard(here), _LEGEND]
        parts += ["## Time left on the table", _time_left(here), notes.HEADROOM]
        parts += ["## Definitions", *map(_definition, here)]
    return "\n\n".join(parts) + "\n"
