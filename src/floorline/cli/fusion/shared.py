"""What the `fusion` commands share: loading a user's chain, and writing files."""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

import typer

from floorline.cli.output import error, warn, write
from floorline.errors import InputError
from floorline.io import files

if TYPE_CHECKING:
    from floorline.fusion import StageTrace

T = TypeVar("T")
Threshold = Annotated[
    float, typer.Option(metavar="SHARE", help="The share of bytes from which removing them is material.")
]


def fail(message: str) -> NoReturn:
    error(message)
    raise typer.Exit(1)


def require_cuda(instead: str) -> None:
    import torch

    if not torch.cuda.is_available():
        fail(f"measuring needs an NVIDIA GPU, and torch finds none; {instead}")


def write_plots(folder: Path, plots: Mapping[str, str]) -> None:
    """Write SVG by file name, or nothing if one of the names is taken by a file of the user's."""
    from floorline.report.svg import is_ours

    for name in plots:
        files.require_ours(folder / name, is_ours)
    for name, text in plots.items():
        write(folder / name, text)


@contextlib.contextmanager
def warnings_shown() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        yield
    for each in caught:
        warn(str(each.message))


def call_of(built: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Unpack what a user's file returns into a function, and its positional and keyword arguments."""
    match built:
        case (function, inputs, *_) if callable(function) and isinstance(inputs, Mapping):
            return function, (), dict(inputs)
        case (function, inputs, *_) if callable(function):
            return function, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    raise InputError(f"it must return (sequence, inputs) or (function, arguments), got {type(built).__name__}")


def traces_of(built: Any) -> list["StageTrace"]:
    from floorline import fusion

    match built:
        case (fusion.Sequence() as chain, inputs, *_):
            return chain.trace(inputs)
    function, args, kwargs = call_of(built)
    return fusion.trace(function, *args, **kwargs)


def split_target(target: str) -> tuple[str, str]:
    file, _, name = target.replace("::", ":").rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{target!r}: give f1, f2, f4 or FILE.py:FUNCTION (the other demos are gqa, paged and int8)")
    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise InputError(f"{file}: no such file")
    return file, name


def from_file(target: str, use: Callable[[Any], T], *, meta: bool) -> T:
    """Call FILE.py:FUNCTION, and apply `use` to what it returns. An error names the file's line."""
    file, name = split_target(target)
    from floorline.bench.messages import UserFunction
    from floorline.bench.solution.load import load
    from floorline.fusion.tracing.meta import on_meta

    with contextlib.redirect_stdout(sys.stderr), on_meta() if meta else contextlib.nullcontext():
        build = load(UserFunction(Path(file), name)).function
        try:
            return use(build())
        except typer.Exit:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == os.path.realpath(file)]
            cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            notes = [*getattr(error, "__notes__", ())]
            if meta and "meta" in cause.lower():
                notes.append("meta tensors hold no values; try --no-meta")
            where = f"{file}:{lines[-1]}" if lines else target
            raise InputError(f"{where}: {cause}" + "".join(f" ({note})" for note in notes)) from None
