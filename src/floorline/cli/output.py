"""What commands share: results go to standard output; progress, warnings and errors to standard error."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from floorline.io import files
from floorline.io.escape import printable

if TYPE_CHECKING:
    from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]


def console(*, stderr: bool = False) -> "Console":
    """Make a console that treats strings as text, never as markup. Piped output is not squeezed to 80 columns."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 160)


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def wrote(path: Path) -> None:
    print(printable(f"wrote {path}"), file=sys.stderr)


def write(path: Path, text: str) -> None:
    """Write a file whole, and say so."""
    files.write(path, text)
    wrote(path)


def warn(message: str) -> None:
    print(f"warning: {printable(message, multiline=True)}", file=sys.stderr)


def error(message: str) -> None:
    print(f"error: {printable(message, multiline=True)}", file=sys.stderr)
