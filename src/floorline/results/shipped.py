"""The recorded runs, which a source tree may lack."""

from collections.abc import Callable
from typing import Literal

from floorline.errors import InputError
from floorline.hardware.datasheet import Gpu
from floorline.results import store
from floorline.results.record import Record

# On an H100, all of the built-in set and the published Trace files; on an H200, the built-in set's default shapes.
Run = Literal["builtin", "published", "h200"]
RUN_ON: dict[str, Run] = {"H100": "builtin", "H200": "h200"}


def recorded(warn: Callable[[str], None], run: Run = "builtin") -> list[Record]:
    """Empty where there is none."""
    folder = store.RECORDED if run == "builtin" else store.RECORDED.with_name(run)
    return store.read([folder], warn) if folder.is_dir() else []


def recorded_on(gpu: Gpu, warn: Callable[[str], None]) -> list[Record]:
    """Of the built-in set."""
    return recorded(warn, RUN_ON[gpu.name]) if gpu.name in RUN_ON else []


def require_recorded(warn: Callable[[str], None], run: Run = "builtin") -> list[Record]:
    if records := recorded(warn, run):
        return records
    raise InputError(
        f"this copy of floorline holds no recorded run named {run!r}; give a folder that `floorline bench --out` wrote"
    )
