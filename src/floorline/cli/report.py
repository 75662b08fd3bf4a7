"""floorline report"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from floorline.cli.options import Containing, Suite, SuiteOption, Verbose
from floorline.cli.output import JsonFlag, console, print_json, warn, write
from floorline.errors import InputError

if TYPE_CHECKING:
    from floorline.results.record import Record


def show(records: list["Record"], *, as_json: bool, verbose: bool) -> None:
    from floorline.report.bench.terminal import print_results
    from floorline.results import summary

    if as_json:
        print_json(summary.as_json(summary.summarise(records)))
    else:
        print_results(console(), summary.summarise(records), verbose=verbose)


def _check_targets(targets: dict[str, Path], results: list[Path], as_json: bool) -> None:
    taken = {os.path.realpath(place): "RESULTS" for place in results} | ({"-": "--json"} if as_json else {})
    for form, path in targets.items():
        real = "-" if str(path) == "-" else os.path.realpath(path)
        if real.lower().endswith(".jsonl"):
            raise InputError(f"--{form} {path}: .jsonl files hold results; give the report's own name")
        if (first := taken.setdefault(real, f"--{form}")) != f"--{form}":
            raise InputError(f"{first} and --{form} both use {'standard output' if real == '-' else path}")


def _write(targets: dict[str, Path], records: list["Record"]) -> None:
    from floorline.report.bench import markdown
    from floorline.report.bench.csv import results_csv
    from floorline.results.summary import summarise

    makers, summaries = {"markdown": markdown.document, "csv": results_csv}, summarise(records)
    if "html" in targets:
        from floorline.report.bench.page import page  # matplotlib takes half a second to load

        makers["html"] = page
    for form, path in targets.items():
        text = makers[form](summaries)
        if str(path) == "-":
            sys.stdout.buffer.write(text.encode())
        else:
            write(path, text)


def command(
    results: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RESULTS...]", help="Folders from `bench --out`, or .jsonl files.", show_default=False),
    ] = None,
    suite: SuiteOption = None,
    containing: Containing = None,
    published: Annotated[
        bool, typer.Option("--published", help="The recorded H100 run of the published Trace files.")
    ] = False,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="The recorded run of the H100 or the H200.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one self-contained page.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write Markdown; - is standard output.")] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a row for each candidate and shape.")] = None,
    verbose: Verbose = False,
    as_json: JsonFlag = False,
) -> None:
    """Show saved results. With no argument, the recorded H100 run of the built-in set."""
    from floorline.results import shipped

    sources = {"RESULTS": results, "--published": published, "--gpu": gpu}
    if suite and (other := "RESULTS" if results else "--published" if published else None):
        raise InputError(f"give {other} or --suite, not both")
    if len(given := [name for name, value in sources.items() if value]) > 1:
        raise InputError(f"give {given[0]} or {given[1]}, not both")
    targets = {form: path for form, path in {"html": html, "markdown": markdown, "csv": csv}.items() if path}
    _check_targets(targets, results or [], as_json)
    records = shipped.load(
        results or [],
        containing or (),
        warn,
        "published" if published else shipped.run_on(gpu or "H100", models=suite is Suite.models),
    )
    if targets:
        _write(targets, records)
    if as_json or not targets:
        show(records, as_json=as_json, verbose=verbose)
