"""The fusion study's outcome: for a terminal, as JSON and as Markdown."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.text import Text

from floorline.fusion.study import controls
from floorline.fusion.study.gates import FAIL, PASS, STATUSES, Check, Gates
from floorline.io.escape import printable
from floorline.report.bench.markdown import escape, table
from floorline.report.grid import Grid

_STYLES = {PASS: "green", FAIL: "bold red"}
_TIMES = ("chain", "stream", "graph", "fused", "launch", "B", "S", "graph / fused")
_CHECKS = ("check", "of", "outcome", "found")


def _times(gates: Gates) -> list[list[str]]:
    rows = []
    for (fusion, dim), v in gates.verdicts.items():
        ratio = v.t_graph / (v.t_fused or v.t_graph)
        figures = (v.t_stream, v.t_graph, v.t_fused, v.delta_launch, v.b_bytes_est, v.residual_us, ratio)
        rows.append([f"{fusion}/{dim}", *(f"{figure:.2f}" for figure in figures)])
    return rows


def _counts(gates: Gates) -> dict[str, int]:
    return {status: sum(check.status == status for check in gates.checks) for status in STATUSES}


def _parts(gates: Gates) -> Iterator[tuple[str, list[Check]]]:
    """Yield each table's title and checks. Passes of G0 and G1 are only counted."""
    counts = ", ".join(f"{count} {status}" for status, count in _counts(gates).items() if count)
    shown = [check for check in gates.checks if check.status != PASS or check.section not in ("G0", "G1")]
    yield f"DecodeBench's gates: {gates.overall} ({counts}). Passes of G0 and G1 are not listed.", shown
    if gates.unrecorded:
        yield "Not counted, for lack of counters. The hypotheses are judged by times alone.", gates.unrecorded
    yield "floorline's checks and controls, which do not change that outcome.", controls.checks(gates)


def _heading(gates: Gates) -> str:
    return f"{gates.study.gpu or 'Unnamed GPU'}. {gates.study.setting}".strip() + " Times are medians in us."


def print_study(console: Console, gates: Gates) -> None:
    grid = Grid(*_TIMES)
    for row in _times(gates):
        grid.add_row(*row)
    console.print(Text(printable(_heading(gates)), "bold"), grid)
    for title, checks in _parts(gates):
        grid = Grid(*_CHECKS, left=len(_CHECKS), keys=2)
        for check in checks:
            outcome = Text(check.status, _STYLES.get(check.status, "yellow"))
            grid.add_row(check.section, check.label, outcome, check.detail)
        console.print("", Text(title, "bold"), grid, sep="\n")


def markdown(gates: Gates) -> str:
    parts = [escape(_heading(gates)), table(_TIMES, _times(gates), left=1)]
    for title, checks in _parts(gates):
        rows = [
            [escape(c.section), escape(c.label), f"**{FAIL}**" if c.status == FAIL else c.status, escape(c.detail)]
            for c in checks
        ]
        parts += [title, table(_CHECKS, rows, left=len(_CHECKS))]
    return "\n\n".join(parts)


def as_json(gates: Gates) -> dict[str, Any]:
    not_pass = [{"section": c.section, "label": c.label, "status": c.status} for c in gates.checks if c.status != PASS]
    outcome = {"counts": _counts(gates), "overall": gates.overall, "exit_code": int(gates.overall != PASS)}
    lists = {"checks": gates.checks, "unrecorded": gates.unrecorded, "controls": controls.checks(gates)}
    return {"gpu": gates.study.gpu, "gates": outcome | {"not_pass": not_pass}} | {
        name: [*map(asdict, checks)] for name, checks in lists.items()
    }
