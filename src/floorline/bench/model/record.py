"""What `bench --model` stores: one JSON file for each run, under `models/`.

Version 1 is the only one. A reader keeps opening every earlier version; fields may be added without a new one.
"""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from floorline.errors import InputError
from floorline.io import files
from floorline.io.json import read_json
from floorline.trace.models import Model

RECORD_VERSION = 1


class Measurement(Model):
    """One way of doing one piece of work. Those with the same `work` and `axes` were timed together."""

    work: str  # such as "prefill"
    axes: dict[str, int]
    solution: str
    role: Literal["ours", "peer", "variant"]
    ms: float | None = None  # the median, by the host's clock
    floor_ms: float | None = None
    peak_bytes: int | None = None  # of GPU memory, the weights included
    cache_bytes: int | None = None
    skipped: str | None = None  # why there is no time


class Check(Model):
    """The mean relative error of a solution's results, and of the stock code's, against the same model in fp32."""

    work: str
    solution: str
    error: float | None  # None for a result that is not finite
    stock_error: float
    passed: bool


class ModelRecord(Model):
    version: int = RECORD_VERSION
    model: str
    layers: int | None = None  # if not as many as the config has
    hardware: str
    libraries: dict[str, str]
    timestamp: str
    checks: list[Check]
    measurements: list[Measurement]
    notes: list[str] = []  # noqa: RUF012  pydantic copies it


def prepare(folder: Path) -> None:
    """Create the folder, so that a run fails before it starts and not after it ends."""
    try:
        (folder / "models").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: results cannot be written here: {error.strerror}") from None


def write(folder: Path, record: ModelRecord) -> Path:
    path = folder / "models" / f"{files.safe_name(record.model)}-{record.timestamp.replace(':', '')}.json"
    files.write(path, record.model_dump_json(indent=1) + "\n")
    return path


def read(path: Path) -> ModelRecord:
    stored = read_json(path).value
    if not isinstance(stored, dict) or stored.get("version") != RECORD_VERSION:
        raise InputError(f"{path}: not a record of `bench --model` of version {RECORD_VERSION}")
    try:
        return ModelRecord.model_validate(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
