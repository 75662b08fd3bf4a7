"""The recorded runs that ship in the package, and that stand in where a command is given no results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from floorline.errors import InputError
from floorline.hardware.datasheet import Gpu, find_gpu
from floorline.results import store
from floorline.results.record import Record

# On an H100, the built-in set, the model set and the published Trace files. Three shapes of each built-in definition
# on an H200, and on an H100 under NEWEST_TRITON.
Run = Literal["builtin", "models", "published", "h200", "newest-triton"]
NEWEST_TRITON = "3.9.0"
RUN_ON: dict[str, Run] = {"H100": "builtin", "H200": "h200"}
MODELS_ON = "H100"


def recorded(warn: Callable[[str], None], run: Run = "builtin") -> list[Record]:
    """Read a recorded run. The list is empty in a source tree that lacks it."""
    folder = store.RECORDED if run == "builtin" else store.RECORDED.with_name(run)
    return store.read([folder], warn) if folder.is_dir() else []


def recorded_on(gpu: Gpu, warn: Callable[[str], None]) -> list[Record]:
    """Read the run of the built-in set on `gpu`, if there is one."""
    return recorded(warn, RUN_ON[gpu.name]) if gpu.name in RUN_ON else []


def require_recorded(warn: Callable[[str], None], run: Run = "builtin") -> list[Record]:
    if records := recorded(warn, run):
        return records
    raise InputError(
        f"this copy of floorline holds no recorded run named {run!r}; give a folder that `floorline bench --out` wrote"
    )


def run_on(gpu: str, *, models: bool = False) -> Run:
    if (found := find_gpu(gpu)) is None or found.name not in RUN_ON:
        raise InputError(f"--gpu {gpu!r}: runs are recorded on {' and '.join(RUN_ON)} only")
    if models and found.name != MODELS_ON:
        raise InputError(f"--gpu {gpu!r}: the model set is recorded on the {MODELS_ON} only")
    return "models" if models else RUN_ON[found.name]


def load(
    places: list[Path], containing: Sequence[str], warn: Callable[[str], None], run: Run = "builtin"
) -> list[Record]:
    """Read the results of the matching definitions. No places, or the word `recorded`, means a recorded run."""
    if places == [Path("recorded")] and not places[0].exists():
        places = []
    everything = store.read(places, warn) if places else require_recorded(warn, run)
    for text in containing:
        if not any(text in record.definition for record in everything):
            raise InputError(f"no result's definition contains {text!r} in {', '.join(map(str, places)) or 'recorded'}")
    return [record for record in everything if any(text in record.definition for text in containing or [""])]
