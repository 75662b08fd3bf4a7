"""floorline fusion"""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from floorline.cli.output import JsonFlag, console, print_json, warn
from floorline.errors import InputError
from floorline.report.text import printable

if TYPE_CHECKING:
    from floorline.fusion import StageTrace

app = typer.Typer(help="Is a chain of kernels worth fusing?", no_args_is_help=True, rich_markup_mode=None)

Threshold = Annotated[float, Option(metavar="SHARE", help="The share of bytes from which removing them is material.")]


@app.command()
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
    from floorline.report import files, fusion

    if str(csv) == "-":
        raise InputError("--csv needs a file's name; --json prints the same fields")
    if csv and os.path.realpath(csv) in map(os.path.realpath, timings):
        raise InputError(f"--csv {csv}: would replace the timings; give another name")
    cells = analysis.analyze(timings, byte_threshold)
    texts = {csv: fusion.cells_csv(cells)} if csv else {}
    if plots:
        from floorline.report import fusion_plots  # matplotlib takes half a second to load

        texts |= {plots / name: text for name, text in fusion_plots.plots(cells, warn).items()}
    for path, text in texts.items():
        files.write(Path(os.path.realpath(path)), text)  # through a link, not in place of it
        print(printable(f"wrote {path}"), file=sys.stderr)
    if as_json:
        print_json({"cells": [cell.as_json() for cell in cells]})
    else:
        fusion.print_cells(console(), cells)
    if any(cell.wrong for cell in cells):
        raise typer.Exit(1)


def _traces_of(built: Any) -> list["StageTrace"]:
    from floorline import fusion

    match built:
        case (fusion.Sequence() as chain, inputs, *_):
            return chain.trace(inputs)
        case (function, inputs) if callable(function) and isinstance(inputs, Mapping):
            return fusion.trace(function, **inputs)
        case (function, inputs) if callable(function):
            return fusion.trace(function, *(inputs if isinstance(inputs, tuple | list) else [inputs]))
    raise InputError(f"it must return (sequence, inputs) or (function, arguments), got {type(built).__name__}")


def _trace_file(target: str, meta: bool) -> list["StageTrace"]:
    file, _, name = target.replace("::", ":").rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{target!r}: give f1, f2, f4 or FILE.py:FUNCTION")
    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise InputError(f"{file}: no such file")
    from floorline.bench.job import UserFunction
    from floorline.bench.loading import load
    from floorline.fusion.meta import on_meta

    with contextlib.redirect_stdout(sys.stderr), on_meta() if meta else contextlib.nullcontext():
        build = load(UserFunction(Path(file), name)).function
        try:
            return _traces_of(build())
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == os.path.realpath(file)]
            cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            notes = [*getattr(error, "__notes__", ())]
            notes += ["meta tensors hold no values; try --no-meta"] * (meta and "meta" in cause.lower())
            where = f"{file}:{lines[-1]}" if lines else target
            raise InputError(f"{where}: {cause}" + "".join(f" ({note})" for note in notes)) from None


@app.command()
def predict(
    target: Annotated[
        str, Argument(metavar="CHAIN", help="f1, f2, f4, or a FILE.py:FUNCTION that returns a chain and its inputs.")
    ],
    gpu: Annotated[str, Option(metavar="NAME", help="T4, L4, A100, H100, H200 or B200.")] = "H100",
    dim: Annotated[int | None, Option(metavar="N", help="Of f1, f2 or f4: 2048 or 4096.  [default: 4096]")] = None,
    batch: Annotated[int | None, Option(metavar="N", help="Of f1, f2 or f4.  [default: 1]")] = None,
    meta: Annotated[bool, Option(help="Whether the file's tensors are made on the meta device.")] = True,
    byte_threshold: Threshold = 0.01,
    as_json: JsonFlag = False,
) -> None:
    """Count a chain's bytes, and predict the gain from fusing it.

    Needs no GPU. The file is run as Python.
    """
    from floorline import fusion
    from floorline.fusion.published import CHAINS
    from floorline.fusion.verdict import require_threshold
    from floorline.hardware.datasheet import require_gpu
    from floorline.report.fusion import print_prediction

    require_gpu(gpu)
    require_threshold(byte_threshold)
    shape: dict[str, Any] = {name: size for name, size in {"dim": dim, "batch": batch}.items() if size is not None}
    if shape and target not in CHAINS:
        raise InputError(f"--{next(iter(shape))} is for {', '.join(CHAINS)}; a file's function sets its own shapes")
    with warnings.catch_warnings(record=True) as caught:
        if target in CHAINS:
            traces = _traces_of(fusion.build_demo(target, **shape, device="meta"))
        else:
            traces = _trace_file(target, meta)
        found = fusion.predict(traces, gpu, byte_threshold=byte_threshold)
    for each in caught:
        warn(str(each.message))
    if as_json:
        print_json({"chain": target, **asdict(found)})
    else:
        print_prediction(console(), target, found)
