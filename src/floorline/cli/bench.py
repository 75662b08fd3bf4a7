"""`floorline bench`: checking and timing a set."""

import enum
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from floorline.cli.options import (
    Containing,
    SetArgument,
    SkipBadLines,
    SuiteOption,
    Verbose,
    load_set,
    require_whole_set,
)
from floorline.cli.output import JsonFlag, console, error, print_json, warn
from floorline.cli.progress import progress_bar
from floorline.cli.report import show
from floorline.errors import InputError

if TYPE_CHECKING:
    from floorline.bench.messages import UserFunction
    from floorline.definitions.criteria import Criteria
    from floorline.results.record import Record

MAX_TIMEOUT_S = 86400
MAX_MEMORY_GIB = 2**20
MAX_WORKERS = 1024
_MODEL_OPTIONS = ("model", "layers", "shapes", "full", "check_only", "out", "as_json")


class Mode(enum.StrEnum):
    cold = "cold"
    warm = "warm"
    sustained = "sustained"


def _solution(text: str) -> "UserFunction":
    from floorline.bench.messages import UserFunction

    file, _, function = text.replace("::", ":").rpartition(":")
    if not file or not function.isidentifier():
        raise InputError(f"--solution {text!r}: give it as FILE.py:FUNCTION")
    if not Path(file).is_file():
        raise InputError(f"--solution: {file}: no such file")
    return UserFunction(Path(file).absolute(), function)


def _solutions(texts: list[str]) -> list["UserFunction"]:
    """Parse each `--solution`. Results go by name, so files of one name are told apart by their folders."""
    found = {(each.path.resolve(), each.function): each for each in map(_solution, texts)}.values()
    names = Counter(each.name for each in found)
    return [replace(each, shown_as=os.path.relpath(each.path)) if names[each.name] > 1 else each for each in found]


def _unchecked(records: list["Record"], asked_for: list[str]) -> list[str]:
    """Say which solutions were checked on no workload. Our kernel is named only if it was all there was to check."""
    scored = [each for each in records if each.floorline.role == "solution"]
    scored = scored or [each for each in records if each.floorline.role == "ours"]
    checked = {each.solution for each in scored if each.evaluation}
    reasons = dict.fromkeys(asked_for, "its definition has no workloads")
    reasons |= {each.solution: f"all were skipped: {each.floorline.skipped}" for each in scored}
    return [f"{name} was checked on no workload; {reason}" for name, reason in reasons.items() if name not in checked]


def _criteria(tolerance: float | None, must_match: float | None, no_hard_inputs: bool) -> "Criteria":
    from floorline.definitions.criteria import Criteria

    if tolerance is not None and not 0 <= tolerance < 1:  # NaN too
        raise InputError(f"--tolerance is a relative error from 0 to below 1, such as 0.1, got {tolerance:g}")
    if must_match is not None and not 0 < must_match <= 1:
        raise InputError(f"--must-match is a share above 0 and at most 1, such as 0.99, got {must_match:g}")
    given = {"tolerance": tolerance, "must_match": must_match, "hard_inputs": False if no_hard_inputs else None}
    return Criteria.model_validate({name: value for name, value in given.items() if value is not None})


def _renames(texts: list[str]) -> dict[str, str]:
    pairs = [[side.strip() for side in part.split("=")] for text in texts for part in text.split(",")]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise InputError(f"--map {','.join(texts)!r}: give it as THEIRS=OURS, such as gamma=weight")
    return {theirs: ours for theirs, ours in pairs}  # noqa: C416


def _bench_model(
    context: typer.Context, config: Path, shapes: list[str], out: Path | None, as_json: bool, **options: Any
) -> None:
    from floorline.bench.model import record, run
    from floorline.bench.planning import parse_shape
    from floorline.report.model import terminal

    for each in context.command.params:
        if each.name not in _MODEL_OPTIONS and context.params.get(str(each.name)) not in (each.default, None, (), []):
            raise InputError(f"--model cannot go with {each.opts[0] if each.opts[0][0] == '-' else 'a SET'}")
    if out:
        record.prepare(out)
    found = run.run(config, [parse_shape(text) for text in shapes], **options)
    if out:
        record.write(out, found)
    if as_json:
        print_json(found.model_dump())
    else:
        for part in terminal(found):
            console().print(part)
    if not all(check.passed for check in found.checks):
        raise typer.Exit(1)


def command(
    context: typer.Context,
    folder: SetArgument = None,
    suite: SuiteOption = None,
    model: Annotated[
        Path | None, typer.Option(metavar="CONFIG", help="Run a whole model with random weights, from its config.json.")
    ] = None,
    layers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep only the --model's first layers.")
    ] = None,
    containing: Containing = None,
    named: Annotated[
        list[str] | None, typer.Option("-d", "--definition", metavar="NAME", help="Keep exactly this definition.")
    ] = None,
    shapes: Annotated[
        list[str] | None, typer.Option("--shape", metavar="AXIS=N,...", help="Run this shape, in the set or not.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Run every workload, not three shapes a definition.")] = False,
    check_only: Annotated[bool, typer.Option("--check-only", help="Check results and time nothing.")] = False,
    solutions: Annotated[
        list[str] | None,
        typer.Option(
            "--solution",
            metavar="FILE.py:FN",
            help="Score your function: inputs in order, outputs returned. May be repeated.",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep results here, and resume from them.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Run even what --out already holds.")] = False,
    only: Annotated[
        list[str] | None, typer.Option("--only", metavar="NAME", help="Score just this one of the folder's solutions.")
    ] = None,
    no_solutions: Annotated[bool, typer.Option("--no-solutions", help="Run none of the folder's solutions.")] = False,
    mode: Annotated[Mode | None, typer.Option(help="By default cold, and sustained above 1 ms.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(metavar="ERROR", help="The relative error allowed. By default that of the dtype.")
    ] = None,
    must_match: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Of the elements, such as 0.99. By default all.")
    ] = None,
    no_hard_inputs: Annotated[bool, typer.Option("--no-hard-inputs", help="Check on the usual inputs alone.")] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For each step of a kernel, compiling included.")
    ] = 300,
    memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="Host memory for each worker. By default 80% of what is free.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MAX_WORKERS, help="By default one for each GPU.")
    ] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the work over this Ray cluster.")] = None,
    renames: Annotated[
        list[str] | None, typer.Option("--map", metavar="THEIRS=OURS", help="Say which of our tensors a name means.")
    ] = None,
    skip_bad_lines: SkipBadLines = False,
    allow_outside_paths: Annotated[
        bool, typer.Option("--allow-outside-paths", help="Read snapshots outside the set's folder.")
    ] = False,
    verbose: Verbose = False,
    as_json: JsonFlag = False,
) -> None:
    """Check kernels, and time them beside their peers and the floor.

    A folder's references and solutions, and a --solution, are code and run with your rights. There is no sandbox.
    """
    if model:
        return _bench_model(context, model, shapes or [], out, as_json, layers=layers, full=full, check_only=check_only)
    if layers:
        raise InputError("--layers needs --model")
    from floorline.bench.messages import Limits
    from floorline.bench.planning import Options, parse_shape
    from floorline.bench.run import run

    if not 0 < timeout <= MAX_TIMEOUT_S:  # NaN too
        raise InputError(f"--timeout must be above 0 and at most {MAX_TIMEOUT_S} seconds, got {timeout:g}")
    if memory is not None and not 0.01 <= memory <= MAX_MEMORY_GIB:
        raise InputError(f"--memory must be from 0.01 to {MAX_MEMORY_GIB} GiB, got {memory:g}")
    if only and (solutions or no_solutions):
        raise InputError("--only picks among the folder's solutions, so it cannot go with --solution or --no-solutions")
    options = Options(
        containing=containing or (),
        named=named or (),
        shapes=[parse_shape(text) for text in shapes or ()],
        renames=_renames(renames or []),
        solutions=_solutions(solutions or []),
        full=full,
        check_only=check_only,
        mode=mode.value if mode else None,
        criteria=_criteria(tolerance, must_match, no_hard_inputs),
        limits=Limits(timeout, None if memory is None else int(memory * 2**30)),
        only=() if no_solutions else only or None,
        again=again,
        workers=workers,
        ray=ray,
    )
    trace_set = load_set(folder, suite, skip_bad_lines=skip_bad_lines, allow_outside_paths=allow_outside_paths)
    with progress_bar() as progress:
        records = run(trace_set, options, out, progress, warn)
    if not records:
        raise InputError("the chosen definitions have no workloads")
    show(records, as_json=as_json, verbose=verbose)
    for message in (unchecked := _unchecked(records, only or [])):
        error(message)
    if not (containing or named or only or skip_bad_lines):
        require_whole_set(trace_set)
    if unchecked or any(record.outcome == "failed" and record.floorline.role != "peer" for record in records):
        raise typer.Exit(1)
