"""Records on disk: `traces/floorline/<op_type>/<definition>.jsonl`, only ever appended to."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from floorline import jsonfile
from floorline.errors import InputError
from floorline.results.record import RECORD_VERSION, Record
from floorline.storage import safe_name
from floorline.trace.read import Faults, files, validate
from floorline.trace.write import to_json

# The H100 run that ships in the package: the built-in set, and the published Trace files.
RECORDED = Path(__file__).with_name("recorded") / "builtin"
RECORDED_PUBLISHED = RECORDED.with_name("published")


def prepare(folder: Path) -> None:
    """Fail before a run, not after its first result."""
    try:
        (folder / "traces" / "floorline").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: results cannot be written here: {error.strerror}") from None


def append(folder: Path, records: Sequence[Record]) -> None:
    """One definition's records, in one write."""
    first = records[0]
    path = folder / "traces" / "floorline" / safe_name(first.floorline.op_type) / f"{safe_name(first.definition)}.jsonl"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab+") as file:
            # After a kill in mid-write, the torn line must not swallow the next one.
            file.seek(max(0, file.tell() - 1))
            fresh_line = "\n" * (file.read(1) not in (b"", b"\n"))
            file.write((fresh_line + "".join(map(to_json, records))).encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}; earlier results are kept") from None


def _foreign_details(trace: dict[str, Any]) -> dict[str, Any]:
    """Another tool's result says only how long a solution took, by a method that it does not state."""
    details: dict[str, Any] = {"version": RECORD_VERSION, "run": "", "role": "solution", "op_type": ""}
    match trace:
        case {"evaluation": {"performance": {"latency_ms": int() | float() as ms}}} if ms > 0:
            details["timing"] = {**dict.fromkeys(("method", "mode", "launch"), "unstated"), "median_us": 1e3 * ms}
    return details


def _is_torn(line: str) -> bool:
    """What a writer killed in mid-line leaves: the start of an object that is never closed."""
    return line.startswith("{") and line.count("{") > line.count("}")


def _read_file(path: Path, faults: Faults, warn: Callable[[str], None]) -> Iterable[Record]:
    for number, line in jsonfile.read_lines(path):
        try:
            document = jsonfile.parse(path, line, number)
        except InputError as error:
            if _is_torn(line):
                warn(f"{path}:{number}: the line is cut short, as an interrupted run leaves it, and is ignored")
            else:
                faults.add(str(error))
            continue
        match document.value:
            case {"floorline": {"version": int(version)}} if version > RECORD_VERSION:
                message = f"is {version}, but this floorline reads up to {RECORD_VERSION}; upgrade it"
                faults.add(document.problem(["floorline", "version"], message))
                continue
            case dict(trace) if "floorline" not in trace:
                document = dataclasses.replace(document, value=trace | {"floorline": _foreign_details(trace)})
        if record := validate(Record, document, faults):
            yield record


def read(places: Iterable[Path], warn: Callable[[str], None]) -> list[Record]:
    """From results folders and .jsonl files, in the order written."""
    faults, records = Faults(), list[Record]()
    for place in places:
        if not place.exists():
            raise InputError(f"{place}: no such file or folder")
        folder = place / "traces" if (place / "traces").is_dir() else place
        paths = [place] if place.is_file() else files(folder, ".jsonl")
        if not paths or (folder / "workloads").is_dir():
            raise InputError(f"{place}: holds no results (traces/**/*.jsonl); `floorline bench --out DIR` writes them")
        for path in paths:
            records += _read_file(path, faults, warn)
    faults.raise_any()
    if not records:
        raise InputError(f"{', '.join(map(str, places))}: holds no results")
    return records
