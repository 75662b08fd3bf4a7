"""floorline report"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from floorline.cli.options import Containing, Verbose
from floorline.cli.output import JsonFlag, console, print_json, warn
from floorline.errors import InputError

if TYPE_CHECKING:
    from floorline.results.record import Record


def show(records: list["Record"], *, as_json: bool, verbose: bool) -> None:
    from floorline.report.tables import print_results
    from floorline.results import summary

    if as_json:
        print_json(summary.as_json(summary.summarise(records)))
    else:
        print_results(console(), summary.summarise(records), verbose=verbose)


def command(
    results: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RESULTS...]", help="Folders from `bench --out`, or .jsonl files.", show_default=False),
    ] = None,
    containing: Containing = None,
    published: Annotated[
        bool, typer.Option("--published", help="The recorded H100 run of the published Trace files.")
    ] = False,
    verbose: Verbose = False,
    as_json: JsonFlag = False,
) -> None:
    """Show saved results. With no argument, the recorded H100 run of the built-in set."""
    from floorline.results import store

    if results and published:
        raise InputError("give RESULTS or --published, not both")
    everything = store.read(results or [store.RECORDED_PUBLISHED if published else store.RECORDED], warn)
    records = [record for record in everything if (containing or "") in record.definition]
    if not records:
        raise InputError(f"no result's definition contains {containing!r}")
    show(records, as_json=as_json, verbose=verbose)
