"""Knowing which threads a solution started. Work that it leaves to one would escape the clock."""

import sys
import threading
from pathlib import Path
from types import FrameType


def _starter(frame: FrameType | None) -> Path | None:
    """The file of the nearest caller outside the standard library."""
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return Path(frame.f_code.co_filename) if frame else None


def watch_threads(folder: Path) -> list[threading.Thread]:
    """A list that gains each thread started by code in `folder`. Compilers keep idle threads, which are no fault."""
    started, start = list[threading.Thread](), threading.Thread.start

    def watched(thread: threading.Thread) -> None:
        file = _starter(sys._getframe(1))
        if file and file.is_relative_to(folder) and "site-packages" not in file.relative_to(folder).parts:
            started.append(thread)
        start(thread)

    threading.Thread.start = watched  # type: ignore[method-assign,assignment]
    return started
