"""Telling which results a folder already holds. A result stands until something that it depends on changes."""

import contextlib
import errno
import functools
import hashlib
import importlib.metadata
import json
import os
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import floorline
from floorline.bench.messages import AnySolution, Job, JobResult, Limits, Machine, UserFunction, Warn
from floorline.bench.solution.reads import fingerprint
from floorline.bench.solution.version import Version, version_of
from floorline.io import files
from floorline.kernels.peers import LIBRARIES
from floorline.kernels.registry import FAMILIES
from floorline.results import store
from floorline.results.history import WRITTEN, Origin, made_at, origin_of, set_origin
from floorline.results.record import Record
from floorline.trace.models import SnapshotInput, Workload
from floorline.trace.snapshots import snapshot_path

_PACKAGE = Path(floorline.__file__).parent
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)  # a compiler that met one has said nothing about the kernel


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()[:20]


def _source_of(solution: AnySolution | None) -> str | None:
    return str(solution.path.resolve()) if isinstance(solution, UserFunction) else None


def _our_code(family: str | None) -> str:
    """Hash the harness and one family, so that work on one family does not undo the others' results."""
    others = {_PACKAGE / "kernels" / name for name in FAMILIES if name != family}
    folders = ("bench", "definitions", "measure", "hardware", "kernels")
    paths = [path for folder in folders for path in (_PACKAGE / folder).rglob("*")]
    paths = sorted(path for path in paths if path.suffix in (".py", ".json") and others.isdisjoint(path.parents))
    tuned = sorted((files.cache_dir() / "tuned" / family).glob("*.json")) if family else []
    return _digest([fingerprint(path) for path in (*paths, *tuned)])


def _peer_versions() -> dict[str, str]:
    found = {}
    for name in (library.distribution for library in LIBRARIES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _snapshots(job: Job, workload: Workload) -> list[Any]:
    """Identify a workload's snapshots by size and date, since they can be gigabytes."""
    found = []
    for source in workload.inputs.values():
        if isinstance(source, SnapshotInput) and job.root:
            with contextlib.suppress(OSError, ValueError):
                status = snapshot_path(job.root, source).stat()
                found.append((source.path, status.st_size, status.st_mtime_ns))
    return found


class ResumeIndex:
    """What a results folder held when the run began."""

    def __init__(self, folder: Path, machine: Machine, limits: Limits, warn: Warn) -> None:
        self._folder, self._machine, self._limits, self._warn = folder, machine, limits, warn
        self._setting = (machine.name, machine.libs, _peer_versions())
        self._solutions: dict[str, Version] = {}
        self._fingerprint = functools.cache(fingerprint)
        self._our_code = functools.cache(_our_code)
        self._held: dict[str, dict[str, list[Record]]] = {}  # by definition, then by uuid

    def version(self, solution: AnySolution) -> Version:
        """Identify a solution, as it was when first asked about."""
        if solution.name not in self._solutions:
            self._solutions[solution.name] = version_of(solution)
        return self._solutions[solution.name]

    def _files_stand(self, solution: AnySolution, origin: Origin) -> bool:
        """Tell whether the files that a solution read or named are as they were, and whether it would find the same."""
        if origin.files and (origin.source, origin.cwd) != (_source_of(solution), str(Path.cwd())):
            return False
        paths = origin.files.keys() | self.version(solution).named
        return all(origin.files.get(path) in (WRITTEN, self._fingerprint(path)) for path in paths)

    def key(self, job: Job, workload: Workload, *, failed: bool, skipped: str | None) -> str:
        """Hash all that a result depends on. A failure may come from a limit, so its key holds the limits."""
        solution = job.solution and self.version(job.solution).digest
        code = self._our_code(job.match.signature.family if job.match else None)
        asked = (job.definition.model_dump(), workload.model_dump(), _snapshots(job, workload))
        how = (job.match, job.timed, job.mode, job.thorough, self._limits if failed else None, skipped)
        return _digest(self._setting, code, solution, asked, how)

    def _records(self, job: Job, workload: Workload) -> list[Record]:
        if (name := job.definition.name) not in self._held:
            self._held[name] = {}
            path = store.path_of(self._folder, job.definition.op_type, name)
            for record in store.read_for_resuming(path, self._warn):
                if record.hardware == self._machine.name:
                    self._held[name].setdefault(record.workload.uuid, []).append(record)
        return self._held[name].get(workload.uuid, [])

    def finished(self, job: Job, workload: Workload) -> list[Record]:
        """Return the scored record and those that were timed with it, or nothing if the work is still to do.

        Only the latest result counts, because that is the one that a report shows.
        """
        records = self._records(job, workload)
        scored = [each for each in records if (each.solution, each.floorline.role) == job.scored]
        if not scored:
            return []
        latest = max(reversed(scored), key=made_at)
        if job.solution and not self._files_stand(job.solution, origin_of(latest)):
            return []
        if latest.evaluation and any(os.strerror(code) in latest.evaluation.log for code in _FULL_DISK):
            return []
        key = functools.partial(self.key, workload=workload, failed=latest.outcome == "failed", skipped=job.skipped)
        if latest.floorline.key not in (key(job), key(replace(job, thorough=True))):
            return []
        return [each for each in records if each.floorline.run == latest.floorline.run]

    def origin(self, job: Job, result: JobResult) -> Origin:
        """Say what a job's result was made from."""
        if job.solution is None:
            return Origin(version=self._our_code(job.match.signature.family if job.match else None))
        version, source = self.version(job.solution), _source_of(job.solution)
        cache = files.cache_dir().absolute() / "solutions"  # a Trace solution's sources, which are in its version
        opened = {
            path: content
            for path, content in (result.reads or {}).items()
            if path in version.named
            or not (content == WRITTEN or path in version.sources or Path(path).is_relative_to(cache))
        }
        found = version.named | opened
        return Origin(version=version.digest, source=source, files=found, cwd=str(Path.cwd()) if found else None)

    def set_keys(self, job: Job, result: JobResult, records: list[Record]) -> None:
        """Make the scored records resumable. A pass is not, if what its solution read was lost with the process."""
        workloads = {workload.uuid: workload for workload in job.workloads}
        for record in records:
            failed, skipped = record.outcome == "failed", record.floorline.skipped
            if (record.solution, record.floorline.role) == job.scored and (failed or result.reads is not None):
                record.floorline.key = self.key(job, workloads[record.workload.uuid], failed=failed, skipped=skipped)


def stamp(job: Job, result: JobResult, records: list[Record], index: ResumeIndex | None) -> None:
    """Add their origin to a job's scored records and, if they are to be kept, what resuming needs."""
    origin = index.origin(job, result) if index else Origin()
    origin.timestamp, origin.timed = datetime.now(UTC).isoformat(timespec="milliseconds"), job.timed
    origin.unchecked_constraints = tuple(sorted(result.unchecked_constraints))
    for record in records:
        if (record.solution, record.floorline.role) == job.scored:
            set_origin(record, origin)
    if index:
        index.set_keys(job, result, records)
