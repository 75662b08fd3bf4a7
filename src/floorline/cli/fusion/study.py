"""`floorline fusion study`: collect and judge DecodeBench's validation study."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from floorline.cli.fusion import shared
from floorline.cli.output import JsonFlag, console, print_json, write
from floorline.errors import InputError


def _collect(folder: Path, compiled: bool) -> None:
    from floorline.fusion.study import collect, files

    for name in (*files.FILES, collect.LOG):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name}: exists; collect into a new folder, so that two runs are never mixed")
    shared.require_cuda("without --collect, stored results are judged")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be made: {error.strerror}") from None
    try:
        for name, text in collect.collect(lambda step: print(step, file=sys.stderr), compiled=compiled):
            write(folder / name, text)
    except collect.Failed as failure:
        shared.fail(str(failure))


def study(
    source: Annotated[Path | None, Argument(metavar="[FOLDER]", help="A study's files, or its timing CSV.")] = None,
    collect: Annotated[bool, Option("--collect", help="First run the study on this GPU, into FOLDER.")] = False,
    compiled: Annotated[
        bool, Option("--compile/--no-compile", help="Whether to collect torch.compile's times.")
    ] = True,
    timing_csv: Annotated[Path | None, Option(metavar="FILE", help="The trials, in place of FOLDER.")] = None,
    ncu_csv: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Counters: a summary, or Nsight's own CSV. May be repeated.")
    ] = None,
    gpu: Annotated[str | None, Option(metavar="NAME", help="Which GPU's trials, if the file has several.")] = None,
    f4_delta_tol: Annotated[float, Option(metavar="SHARE", help="Of the bytes that fused attention saves.")] = 0.5,
    min_timing_samples: Annotated[int, Option(metavar="N", help="Valid trials that each variant needs.")] = 30,
    allow_missing_ncu: Annotated[bool, Option("--allow-missing-ncu", help="Missing counters warn.")] = False,
    output: Annotated[Path | None, Option(metavar="FILE", help="Write the report as Markdown.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Test the byte model and the study's hypotheses against timings and DRAM counters.

    Needs a GPU only to collect. Exits with 1 unless the overall outcome is PASS.
    """
    from floorline.fusion.study import files, gates
    from floorline.report.fusion import study as report

    limits, counters = gates.Limits(f4_delta_tol, min_timing_samples, allow_missing_ncu), ncu_csv or []
    if not (path := source or timing_csv) or (source and timing_csv):
        raise InputError("give either the study's folder or --timing-csv")
    if collect and (timing_csv or counters):
        raise InputError("--collect makes its own files; give it a folder alone")
    own = (path / name for name in files.FILES)
    if output and os.path.realpath(output) in map(os.path.realpath, (path, *own, *counters)):
        raise InputError(f"--output {output}: would replace the measurements; give another name")
    if collect:
        _collect(path, compiled)
    read = files.read_folder if os.path.isdir(path) else files.read  # noqa: PTH112 (is_dir raises for a long name)
    with shared.warnings_shown():
        judged = gates.Gates(read(path, counters, gpu), limits)
    if output:
        write(output, report.markdown(judged) + "\n")
    if as_json:
        print_json(report.as_json(judged))
    else:
        report.print_study(console(), judged)
    if judged.overall != gates.PASS:
        raise typer.Exit(1)
