"""Rewrites the generated parts of README.md and docs/performance.md from the recorded runs.

From the repository's root: `python -m floorline.report.docs [--check]`.
"""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from floorline.errors import InputError
from floorline.kernels import registry
from floorline.report import files, markdown
from floorline.results import shipped
from floorline.results.summary import Summary, by_device, summarise

# The blocks that each file must have. Any block may stand in either.
REQUIRED = {
    "README.md": ("headline",),
    "docs/performance.md": ("setting", "scoreboard", "definitions", "published"),
}

_OPENING = "<!-- generated:"
_BLOCK = re.compile(rf"{_OPENING} (\S+) -->(?:(?!{_OPENING}).)*?<!-- end -->", re.DOTALL)


def _refuse(message: str) -> None:
    """A damaged record would silently change the published figures."""
    raise InputError(message)


def _gaps(summaries: Sequence[Summary]) -> str:
    """A paragraph on the built-in shapes that the run lacks, so that a scoreboard cannot hide them."""
    recorded = {each.name: [shape.axes.items() for shape in each.shapes] for each in summaries}
    gaps = []
    for builtin in registry.builtins():
        shapes = {frozenset(axes.items()) for axes in builtin.workloads}
        lacking = sum(not any(shape <= axes for axes in recorded.get(builtin.name, ())) for shape in shapes)
        if lacking:
            gaps.append(f"{builtin.name} ({lacking} of {len(shapes)} shapes)")
    return f"\n\nNot recorded: {', '.join(gaps)}." if gaps else ""


def blocks() -> dict[str, str]:
    builtin = summarise(shipped.require_recorded(_refuse))
    published = summarise(shipped.recorded(_refuse, published=True))
    if len(devices := by_device([*builtin, *published])) > 1:
        raise InputError(f"the recorded runs must come from one device, but hold {', '.join(devices)}")
    gaps = _gaps(builtin)
    return {
        "headline": markdown.scoreboard(builtin, compact=True) + gaps,
        "setting": markdown.setting(builtin),
        "scoreboard": markdown.scoreboard(builtin) + gaps,
        "time-left": markdown.time_left(builtin),
        "definitions": markdown.definitions(builtin),
        "published": markdown.scoreboard(published) if published else "No run of the published files is recorded.",
    }


def _filled(path: Path, text: str, made: Mapping[str, str], required: Sequence[str]) -> str:
    names = _BLOCK.findall(text)
    if len(names) != text.count(_OPENING):
        raise InputError(f"{path}: each `{_OPENING} NAME -->` needs its own `<!-- end -->`")
    for name in names:
        if name not in made:
            raise InputError(f"{path}: no block is named {name!r}; there are: {', '.join(made)}")
    for name in required:
        if name not in names:
            raise InputError(f"{path}: lacks `{_OPENING} {name} -->` and its `<!-- end -->`")
    return _BLOCK.sub(lambda found: f"{_OPENING} {found[1]} -->\n\n{made[found[1]]}\n\n<!-- end -->", text)


def outdated(root: Path) -> dict[Path, str]:
    """The files that disagree with the recorded runs, and what they should hold."""
    made, found = blocks(), {}
    for name, required in REQUIRED.items():
        try:
            text = (path := root / name).read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', error)}") from None
        if (filled := _filled(path, text, made, required)) != text:
            found[path] = filled
    return found


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m floorline.report.docs", description=__doc__.splitlines()[0])
    parser.add_argument("root", nargs="?", type=Path, default=Path(), help="the repository; by default this folder")
    parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if a file disagrees")
    options = parser.parse_args(arguments)
    try:
        changed = outdated(options.root)
        for path, text in changed.items():
            if not options.check:
                files.write(path, text)
            print(f"{path}: {'disagrees with the recorded run' if options.check else 'rewritten'}")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(options.check and bool(changed))


if __name__ == "__main__":
    sys.exit(main())
