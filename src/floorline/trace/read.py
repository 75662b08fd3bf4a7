"""Reading a Trace folder. Every fault is listed in one pass, with its file, line and field."""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from floorline import jsonfile
from floorline.errors import InputError, did_you_mean
from floorline.jsonfile import Document
from floorline.trace.models import Definition, Fault, Model, SnapshotInput, Solution, Trace, Workload, leaves_folder

MAX_FAULTS_SHOWN = 50
MAX_FAULTS = 1000  # reading stops here

M = TypeVar("M", bound=Model)


@dataclass
class TraceSet:
    root: Path | None = None  # None for a set made in memory
    definitions: dict[str, Definition] = field(default_factory=dict)
    workloads: dict[str, list[Workload]] = field(default_factory=dict)  # by definition; every definition has a list
    solutions: dict[str, Solution] = field(default_factory=dict)
    origins: dict[tuple[str, str], tuple[Path, int]] = field(default_factory=dict)  # (definition, uuid) -> file, line
    warnings: list[str] = field(default_factory=list)


class Faults:
    """Collects what is wrong, to raise as one error."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        self.messages.append(message)
        if len(self.messages) >= MAX_FAULTS:
            self.raise_any()

    def add_all(self, document: Document, faults: Iterable[Fault], *prefix: str) -> bool:
        before = len(self.messages)
        for path, message in faults:
            self.add(document.problem((*prefix, *path), message))
        return len(self.messages) > before

    def raise_any(self) -> None:
        if count := len(self.messages):
            more = f"\n... and {count - MAX_FAULTS_SHOWN}{'+' * (count >= MAX_FAULTS)} more" * (
                count > MAX_FAULTS_SHOWN
            )
            raise InputError(f"{count} problems:\n" * (count > 1) + "\n".join(self.messages[:MAX_FAULTS_SHOWN]) + more)


def files(folder: Path, suffix: str) -> list[Path]:
    """In sorted order, without the hidden files and folders that editors and macOS leave behind."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() == suffix
        and not path.is_dir()
        and not any(part.startswith(".") or part == "__MACOSX" for part in path.relative_to(folder).parts)
    )


def _model_faults(value: Any, error: ValidationError) -> Iterator[Fault]:
    seen = set()
    for item in error.errors(include_url=False):
        path: list[str | int] = []
        node = value
        for depth, step in enumerate(item["loc"], 1):  # pydantic's path also names union members, which files do not
            if isinstance(node, dict) and step in node or isinstance(node, list) and isinstance(step, int):  # noqa: RUF021
                node = node[step]  # type: ignore[index]
                path.append(step)
            elif item["type"] == "missing" and depth == len(item["loc"]):
                path.append(step)
        message = item["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if item["type"] == "missing":
            message = "is missing"
        elif item["type"] == "union_tag_not_found":
            path, message = [*path, "type"], "is missing"
        elif item["type"] == "union_tag_invalid":
            path, message = (
                [*path, "type"],
                f"{item['ctx']['tag']!r} is not supported; use {item['ctx']['expected_tags']}",
            )
        else:
            if item["type"] in ("model_type", "model_attributes_type", "dict_type"):
                message = "should be a JSON object"
            elif item["type"] == "bool_type" and item["loc"][-1] == "bool":
                message = "should be a number or a boolean"
            message += f", got {repr(item['input'])[:60]}"
        if tuple(path) not in seen:
            seen.add(tuple(path))
            yield tuple(path), message


def validate(kind: type[M], document: Document, faults: Faults) -> M | None:
    try:
        model = kind.model_validate(document.value)
    except ValidationError as error:
        faults.add_all(document, _model_faults(document.value, error))
        return None
    return None if faults.add_all(document, model.faults()) else model


def line_documents(path: Path, faults: Faults) -> Iterator[Document]:
    try:
        text = jsonfile.read_text(path, jsonfile.MAX_LINES_FILE_BYTES)
    except InputError as error:
        faults.add(str(error))
        return
    for number, line in jsonfile.numbered_lines(text):
        try:
            document = jsonfile.parse(path, line, number)
        except InputError as error:
            faults.add(str(error))
        else:
            yield document


def _read_named(kind: type[Any], folder: Path, faults: Faults) -> tuple[dict[str, Any], dict[str, Document]]:
    models: dict[str, Any] = {}
    documents: dict[str, Document] = {}
    for path in files(folder, ".json"):
        try:
            document = jsonfile.read_json(path)
        except InputError as error:
            faults.add(str(error))
            continue
        if (model := validate(kind, document, faults)) is None:
            continue
        if model.name in models:
            faults.add(document.problem(["name"], f"{model.name!r} is already defined in {documents[model.name].path}"))
        else:
            models[model.name], documents[model.name] = model, document
    return models, documents


def _workload_faults(trace: Trace, definition: Definition, allow_outside: bool, sound: set[Any]) -> Iterator[Fault]:
    """`sound` holds the axes already found right; large sets repeat a few shapes many times."""
    for part in ("solution", "evaluation"):
        if getattr(trace, part) is not None:
            yield (part,), "must be null under workloads/; results belong under traces/"
    workload = trace.workload
    faults = list(workload.input_faults(definition))
    if (key := (definition.name, *workload.axes.items())) not in sound:
        faults += workload.axis_faults(definition)
        if not faults:
            sound.add(key)
    if not allow_outside:
        faults += [
            (("inputs", name, "path"), f"{source.path!r} leaves the set's folder; --allow-outside-paths permits that")
            for name, source in workload.inputs.items()
            if isinstance(source, SnapshotInput) and leaves_folder(source.path)
        ]
    yield from ((("workload", *path), message) for path, message in faults)


def _read_workloads(into: TraceSet, folder: Path, faults: Faults, allow_outside: bool, whole: bool) -> None:
    """`whole` says that every definition was read; if one was not, its workloads are no further news."""
    first: dict[tuple[str, str], Workload] = {}
    sound: set[Any] = set()
    for path in files(folder, ".jsonl"):
        for document in line_documents(path, faults):
            if (trace := validate(Trace, document, faults)) is None:
                continue
            name, workload = trace.definition, trace.workload
            if name not in into.definitions:
                if whole:
                    hint = did_you_mean(name, into.definitions)
                    faults.add(document.problem(["definition"], f"no definition is named {name!r}{hint}"))
                continue
            if faults.add_all(document, _workload_faults(trace, into.definitions[name], allow_outside, sound)):
                continue
            if first.setdefault(key := (name, workload.uuid), workload) is workload:
                into.workloads[name].append(workload)
                into.origins[key] = (path, document.first_line)
                continue
            used = f"{workload.uuid!r} is already used at {':'.join(map(str, into.origins[key]))}"
            if first[key] == workload:
                into.warnings.append(document.problem(["workload", "uuid"], f"{used}; this copy is ignored"))
            else:
                faults.add(document.problem(["workload", "uuid"], f"{used}, for a different workload"))


def read_set(root: Path, *, skip_bad_lines: bool = False, allow_outside_paths: bool = False) -> TraceSet:
    """Definitions, workloads and solutions. Results under `traces/` are read by `floorline.results`."""
    if not root.is_dir():
        raise InputError(f"{root}: {'not a folder' if root.exists() else 'no such folder'}; a Trace folder is needed")
    faults = Faults()
    definitions, _ = _read_named(Definition, root / "definitions", faults)
    whole = not faults.messages
    if whole and not definitions:
        raise InputError(
            f"{root}: no definitions/**/*.json here; give the folder that holds definitions/ and workloads/"
        )
    solutions, documents = _read_named(Solution, root / "solutions", faults)
    for name, solution in solutions.items():
        if whole and solution.definition not in definitions:
            faults.add(documents[name].problem(["definition"], f"no definition is named {solution.definition!r}"))

    found = TraceSet(root, definitions, {name: [] for name in definitions}, solutions)
    line_faults = Faults() if skip_bad_lines else faults
    collecting = gc.isenabled()
    gc.disable()  # nothing here is garbage, and looking for it would take half the time on a large set
    try:
        _read_workloads(found, root / "workloads", line_faults, allow_outside_paths, whole)
    finally:
        if collecting:
            gc.enable()
    faults.raise_any()
    found.warnings += [f"{message}; the line is skipped" for message in line_faults.messages]
    return found
