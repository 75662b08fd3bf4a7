"""floorline shapes"""

from pathlib import Path
from typing import Annotated

import typer

from floorline.cli.options import Containing, SetArgument, SkipBadLines, SuiteOption, load_set, require_whole_set
from floorline.cli.output import JsonFlag, console, print_json, warn, wrote


def command(
    folder: SetArgument = None,
    suite: SuiteOption = None,
    containing: Containing = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write index.html here, and a plot for each definition.")
    ] = None,
    skip_bad_lines: SkipBadLines = False,
    as_json: JsonFlag = False,
) -> None:
    """Which shapes does a set hold, and how often?

    Reads no tensors and needs no GPU.
    """
    from floorline.definitions.builtin import choose_definitions
    from floorline.report.shapes.distribution import distribution, print_shapes
    from floorline.trace.constraints import undecided

    # No snapshot is opened, so where their paths lead is of no concern.
    trace_set = load_set(folder, suite, skip_bad_lines=skip_bad_lines, allow_outside_paths=True)
    found = [distribution(trace_set, each) for each in choose_definitions(trace_set, containing or ())]
    for definition in (each.definition for each in found):
        for workload in trace_set.workloads[definition.name][:1]:
            for text in undecided(definition.constraints, workload.axes | definition.constants, definition.inputs):
                warn(f"{definition.name}: the constraint {text!r} could not be evaluated")
    if out is not None:
        from floorline.report.shapes.gallery import write_folder

        wrote(write_folder(found, out))
    if as_json:
        print_json({"definitions": [each.as_json() for each in found]})
    else:
        print_shapes(console(), found)
    if not (containing or skip_bad_lines):
        require_whole_set(trace_set)
