"""From a config to its record: which kind of model it describes, and that kind's benchmark."""

import datetime
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import floorline
from floorline.bench.model.job import Job
from floorline.bench.model.record import ModelRecord
from floorline.errors import InputError
from floorline.io.json import read_json
from floorline.measure.session import DeviceSession


class Kind(NamedTuple):
    key: str  # that its configs have
    library: str  # also the name of floorline's extra for it
    module: str  # beside this one, with a `run(job)`


KINDS = (Kind("_class_name", "diffusers", "diffusion"), Kind("model_type", "transformers", "language"))
_LIBRARIES = ("torch", "triton", "fla-core", "causal-conv1d", "natten")  # recorded where they are installed


def _versions(names: Sequence[str]) -> dict[str, str]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in names}
    return {"floorline": floorline.__version__} | {name: each.version for name, each in found.items() if each}


def run(path: Path, shapes: list[dict[str, int]], *, layers: int | None, full: bool, check_only: bool) -> ModelRecord:
    """Check and time the model that a config.json, or the folder of one, describes."""
    path = path / "config.json" if path.is_dir() else path
    config = read_json(path).value
    kind = next((each for each in KINDS if isinstance(config, dict) and each.key in config), None)
    if kind is None:
        raise InputError(f"{path}: not a config of {' or '.join(each.library for each in KINDS)}")
    if importlib.util.find_spec(kind.library) is None:
        raise InputError(f"{path}: this model needs `pip install 'floorline[{kind.library}]'`")
    session = DeviceSession(
        torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    )
    job = Job(config, session, shapes, layers, full, check_only)
    try:
        with torch.no_grad():
            importlib.import_module(f"{__package__}.{kind.module}").run(job)
    except torch.OutOfMemoryError:
        raise InputError(f"{path}: the model does not fit in {session.name}; give fewer --layers") from None
    return ModelRecord(
        model=path.absolute().parent.name if path.name == "config.json" else path.stem,
        layers=layers,
        hardware=session.name,
        libraries=_versions([kind.library, *_LIBRARIES]),
        timestamp=datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        checks=job.checks,
        measurements=job.measurements,
        notes=job.notes,
    )
