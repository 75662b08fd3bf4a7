"""`floorline fusion demo`, `profile` and `sweep`: time a chain on a GPU."""

import dataclasses
import enum
import functools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from floorline.cli.fusion import shared
from floorline.cli.fusion.shared import Threshold
from floorline.cli.output import console, warn, write
from floorline.errors import InputError

if TYPE_CHECKING:
    from floorline.fusion import Report, StageTrace

MAX_TRIALS, MAX_BATCHES = 10_000, 64
_INSTEAD = "--dry-run works without one"


class Candidate(enum.StrEnum):
    own = "own"
    compile = "compile"
    none = "none"


Demo = Annotated[str, Argument(metavar="DEMO", help="f1, f2, f4, gqa, paged or int8.")]
Dim = Annotated[int, Option(metavar="N", help="The hidden size: 2048 or 4096.")]
Trials = Annotated[int, Option(metavar="N", min=2, max=MAX_TRIALS, help="Of each variant.")]
Fused = Annotated[Candidate, Option(help="The candidate: the demo's op or the file's function, or torch.compile.")]
DryRun = Annotated[bool, Option("--dry-run", help="Count the bytes and time nothing. Needs no GPU.")]
TrialsCsv = Annotated[Path | None, Option(metavar="FILE", help="Write every trial, or with --dry-run the byte counts.")]


@dataclasses.dataclass(frozen=True)
class _Options:
    trials: int
    fused: Candidate
    byte_threshold: float
    csv: Path | None

    def __post_init__(self) -> None:
        from floorline.fusion.verdict import require_threshold

        require_threshold(self.byte_threshold)
        if str(self.csv) == "-":
            raise InputError("--csv needs a file's name")


def _profile(built: Any, options: _Options, name: str = "function") -> "Report":
    """Profile what a file's function returns: a chain and its inputs, then maybe replicas and a fused candidate."""
    from floorline import fusion
    from floorline.fusion.profiling import Mismatch

    def run(chain: fusion.Sequence, inputs: Any, own: Any, replicas: Any = None) -> "Report":
        fused: Any = {Candidate.own: own, Candidate.compile: "compile", Candidate.none: None}[options.fused]
        try:
            return chain.profile(
                inputs, options.trials, byte_threshold=options.byte_threshold, input_replicas=replicas, fused=fused
            )
        except Mismatch as mismatch:
            shared.fail(str(mismatch))

    match built:
        case (fusion.Sequence() as chain, inputs, *more):
            replicas = next((each for each in more if isinstance(each, list)), None)
            return run(chain, inputs, next(filter(callable, more), None), replicas)
    function, args, kwargs = shared.call_of(built)
    whole, own = fusion.Sequence(name), next(filter(callable, built[2:]), None)
    whole.stage(lambda args, kwargs: function(*args, **kwargs), name=name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "stage .* internally")  # each operator is counted below
        report = run(whole, {"args": args, "kwargs": kwargs}, own and (lambda a: own(*a["args"], **a["kwargs"])))
    return dataclasses.replace(report, traces=shared.traces_of(built), stage_us={}, stage_floor_us={})


def _profile_demo(name: str, dim: int, batch: int, options: _Options) -> "Report":
    import torch

    from floorline.fusion import demos

    try:
        return _profile((*demos.build_demo(name, dim, batch), demos.fused_demo(name)), options)
    except torch.OutOfMemoryError:
        shared.fail(f"{name} with a batch of {batch} does not fit in the GPU's memory")


def _demo_traces(name: str, dim: int, batch: int) -> list["StageTrace"]:
    from floorline.fusion import build_demo

    return shared.traces_of(build_demo(name, dim, batch, device="meta"))


def _show_bytes(chains: dict[str, list["StageTrace"]], options: _Options) -> None:
    from floorline.fusion import predict
    from floorline.report.fusion import tables
    from floorline.report.fusion.prediction import print_prediction

    found = {name: predict(traces, byte_threshold=options.byte_threshold) for name, traces in chains.items()}
    for i, (name, prediction) in enumerate(found.items()):
        if i:
            console().print()
        print_prediction(console(), name, prediction)
    if options.csv:
        write(options.csv, tables.costs_csv(found))


def _show(report: "Report", options: _Options) -> None:
    from floorline.fusion.profile_result import as_csv

    if report.graph_ok:
        print(report.render())
    if options.csv:
        write(options.csv, as_csv(report, full=True))
    if not report.graph_ok:
        shared.fail(report.graph_skip_reason)


def demo(
    name: Demo,
    dim: Dim = 4096,
    batch: Annotated[int, Option(metavar="N", help="Tokens.")] = 1,
    trials: Trials = 30,
    fused: Fused = Candidate.own,
    byte_threshold: Threshold = 0.01,
    csv: TrialsCsv = None,
    dry_run: DryRun = False,
) -> None:
    """Time a built-in chain eagerly, as a graph and fused."""
    from floorline.fusion.demos import require_demo

    options = _Options(trials, fused, byte_threshold, csv)
    require_demo(name, dim, batch)
    with shared.warnings_shown():
        if dry_run:
            _show_bytes({name: _demo_traces(name, dim, batch)}, options)
        else:
            shared.require_cuda(_INSTEAD)
            _show(_profile_demo(name, dim, batch, options), options)


def profile(
    target: Annotated[str, Argument(metavar="FILE.py:FUNCTION", help="It returns a chain and its inputs.")],
    trials: Trials = 30,
    fused: Fused = Candidate.own,
    byte_threshold: Threshold = 0.01,
    csv: TrialsCsv = None,
    dry_run: DryRun = False,
    meta: Annotated[bool, Option(help="With --dry-run, whether tensors are made on the meta device.")] = True,
) -> None:
    """Time your own chain eagerly, as a graph and fused.

    The file is run as Python. Exits with 1 if the fused result is wrong, or the chain cannot be captured.
    """
    from floorline.fusion.demos import DEMOS

    options = _Options(trials, fused, byte_threshold, csv)
    if target in DEMOS:
        raise InputError(f"{target} is a demo; run `floorline fusion demo {target}`")
    _, name = shared.split_target(target)
    with shared.warnings_shown():
        if dry_run:
            _show_bytes({target: shared.from_file(target, shared.traces_of, meta=meta)}, options)
        else:
            shared.require_cuda(_INSTEAD)
            run = functools.partial(_profile, options=options, name=name)
            _show(shared.from_file(target, run, meta=False), options)


def _batches(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > MAX_BATCHES or not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise InputError(f"--batch {text[:60]!r}: give up to {MAX_BATCHES} positive whole numbers, such as 1,2,4,8")
    return sorted({*map(int, parts)})


def sweep(
    name: Demo,
    batch: Annotated[str, Option(metavar="N,N,...", help="The batch sizes.")] = "1,2,4,8",
    dim: Dim = 4096,
    trials: Trials = 30,
    fused: Fused = Candidate.own,
    byte_threshold: Threshold = 0.01,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a row for each batch size.")] = None,
    plots: Annotated[Path | None, Option(metavar="DIR", help="Write the plots of `analyze`, as SVG.")] = None,
    dry_run: DryRun = False,
) -> None:
    """Time a built-in chain at several batch sizes."""
    from floorline.fusion.analysis import Cell, Key
    from floorline.fusion.demos import require_demo
    from floorline.report.fusion import tables

    options, sizes, cells = _Options(trials, fused, byte_threshold, csv), _batches(batch), []
    for size in sizes:
        require_demo(name, dim, size)
    if plots and (dry_run or fused == Candidate.none):
        raise InputError("--plots needs the times of a fused candidate, so neither --dry-run nor --fused none")
    with shared.warnings_shown():
        if dry_run:
            _show_bytes({f"{name} batch={size}": _demo_traces(name, dim, size) for size in sizes}, options)
            return
        shared.require_cuda(_INSTEAD)
        for size in sizes:
            if (report := _profile_demo(name, dim, size, options)).graph_ok:
                cells.append(Cell(Key(report.device, name, dim, size), report.verdict(), []))
            else:
                warn(f"skipping batch {size}: {report.graph_skip_reason}")
    if not cells:
        raise typer.Exit(1)
    tables.print_cells(console(), cells)
    if csv:
        write(csv, tables.sweep_csv(cells))
    if plots:
        from floorline.report.fusion.plots import draw_plots

        shared.write_plots(plots, draw_plots(cells, warn))
