"""`floorline fusion analyze`: verdicts from timing files."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from floorline.cli.fusion.shared import Threshold, warnings_shown, write_plots
from floorline.cli.output import JsonFlag, console, print_json, warn, write
from floorline.errors import InputError


def analyze(
    timings: Annotated[list[Path], Argument(metavar="TIMING.csv...", help="Trials of the three variants.")],
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a row for each GPU, chain and shape.")] = None,
    plots: Annotated[Path | None, Option(metavar="DIR", help="Write the plots that apply, as SVG.")] = None,
    byte_threshold: Threshold = 0.01,
    as_json: JsonFlag = False,
) -> None:
    """Split measured gains into launches, bytes and the rest.

    Needs no GPU. Exits with 1 if the file says that a result was wrong.
    """
    from floorline.fusion import analysis
    from floorline.report.fusion import tables

    if str(csv) == "-":
        raise InputError("--csv needs a file's name; --json prints the same fields")
    if csv and os.path.realpath(csv) in map(os.path.realpath, timings):
        raise InputError(f"--csv {csv}: would replace the timings; give another name")
    with warnings_shown():
        cells = analysis.analyze(timings, byte_threshold)
    if plots:
        from floorline.report.fusion.plots import draw_plots  # matplotlib takes half a second to load

        write_plots(plots, draw_plots(cells, warn))
    if csv:
        write(csv, tables.cells_csv(cells))
    if as_json:
        print_json({"cells": [cell.as_json() for cell in cells]})
    else:
        tables.print_cells(console(), cells)
    if any(cell.wrong for cell in cells):
        raise typer.Exit(1)
