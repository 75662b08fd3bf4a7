"""From a worker's raw results to records. Statistics are worked out here, where no candidate's code has run."""

import contextlib
import math
import os
import statistics
import subprocess
import uuid
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import floorline
from floorline.bench.messages import BARE_LAUNCH, CandidateResult, CheckResult, Job, JobResult, Machine
from floorline.definitions.builtin import RECONSTRUCTED
from floorline.hardware.floor import floor
from floorline.measure import stats
from floorline.results.record import RECORD_VERSION, Record

MAX_LOG = 8000  # characters
MAX_KERNELS, MAX_KERNEL_NAME = 16, 100

Fields = dict[str, Any]


def current_commit() -> str | None:
    """Return the commit of the checkout that floorline runs from, if any. `+` marks uncommitted source."""
    root = Path(floorline.__file__).parents[2]
    if given := os.environ.get("FLOORLINE_COMMIT"):  # for a copy of the tree without its history
        return given
    if (root / ".git").exists():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            commit, changes = (
                subprocess.check_output(["git", "-C", root, *command], text=True, stderr=subprocess.DEVNULL).strip()
                for command in (["rev-parse", "--short=12", "HEAD"], ["status", "--porcelain", "src"])
            )
            return f"{commit}+" if changes else commit
    return None


@dataclass(frozen=True)
class RunInfo:
    machine: Machine
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    commit: str | None = field(default_factory=current_commit)


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _present(**fields: Any) -> Fields:
    return {name: value for name, value in fields.items() if value is not None and value is not False and value != ()}


def _timing(candidate: CandidateResult, result: JobResult) -> Fields | None:
    if not candidate.samples:
        return None
    host = result.host_us.get(candidate.name)
    bare = result.host_us.get(BARE_LAUNCH) if candidate.role == "ours" else None
    median, resolution = statistics.median(candidate.samples), result.resolution_us
    if result.mode == "sustained":  # too few blocks to show their own spread
        error = stats.ROUGH_BLOCK_ERROR if candidate.rough else stats.BLOCK_ERROR
        resolution = max(resolution, median * error / math.sqrt(len(candidate.samples)))
    if candidate.role == "solution":
        resolution = max(resolution, median * stats.PLACEMENT_ERROR)
    interval = stats.median_interval(candidate.samples, resolution)
    return _present(
        method="host clock" if candidate.on_host else result.method,
        mode="warm" if candidate.on_host else result.mode,
        launch="eager" if candidate.eager or candidate.on_host else "graph",
        median_us=_rounded(median),
        samples=len(candidate.samples),
        quantiles_us=[*map(_rounded, stats.quantiles(candidate.samples))],
        interval_us=None if candidate.on_host else [*map(_rounded, interval)],
        kernels=tuple(name[:MAX_KERNEL_NAME] for name in candidate.kernels[:MAX_KERNELS]),
        host_us=host and round(host, 2),
        bare_launch_us=bare and round(bare, 2),
    )


def _floor(job: Job, result: JobResult) -> Fields | None:
    if (ceilings := result.ceilings) is None or (work := result.work or job.work) is None:
        return None
    found = floor(work, ceilings)
    return _present(
        us=_rounded(found.us),
        bound=found.bound,
        read_bytes=work.read_bytes,
        write_bytes=work.write_bytes,
        flops=work.flops,
        latency_us=_rounded(ceilings.latency_us),
        bandwidth=_rounded(ceilings.bandwidth),
        peak_flops=_rounded(ceilings.peak(work.operand)),
        traced=job.work is None,
        copy_us=result.copy_us and _rounded(result.copy_us),
    )


def _evaluation(check: CheckResult, timing: Fields | None, environment: Fields) -> Fields | None:
    if check.status is None:
        return None
    evaluation: Fields = {
        "status": check.status,
        "environment": environment,
        "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
        "log": check.log[:MAX_LOG].encode(errors="backslashreplace").decode(),
    }
    if check.status in ("PASSED", "INCORRECT_NUMERICAL"):
        evaluation["correctness"] = {
            "max_absolute_error": _rounded(check.max_absolute),
            "max_relative_error": _rounded(check.max_relative),
        }
    if check.status == "PASSED":  # the format demands the object even where nothing was timed
        evaluation["performance"] = {"latency_ms": _rounded(timing["median_us"] / 1e3)} if timing else {}
    return evaluation


def _refuse_a_false_time(record: Record) -> None:
    """Fail a solution whose time is below the floor. Other readers of the format know no floor, and would rank it."""
    timing, floor, evaluation = record.floorline.timing, record.floorline.floor, record.evaluation
    if record.floorline.role == "solution" and record.below_floor and timing and floor and evaluation:
        log = f"its time of {timing.median_us:g} us is more than 10% below the floor of {floor.us:g} us"
        record.evaluation = evaluation.model_copy(
            update={"status": "RUNTIME_ERROR", "log": log, "correctness": None, "performance": None}
        )


def to_records(run: RunInfo, job: Job, result: JobResult) -> list[Record]:
    """Make a job's records. The scored candidate's come last, so that where they are on disk, all the others are."""
    definition, records, floor_fields = job.definition, [], _floor(job, result)
    environment = {"hardware": run.machine.name, "libs": run.machine.libs | result.libs}
    for candidate in sorted(result.candidates, key=lambda candidate: (candidate.name, candidate.role) == job.scored):
        timing = _timing(candidate, result)
        eager_timing = _timing(replace(candidate, samples=candidate.eager_samples, eager=True), result)
        family = job.match.signature.family if job.match and candidate.role in ("ours", "variant") else None
        for workload in job.workloads:
            check = candidate.checks[workload.uuid]
            details = {"version": RECORD_VERSION, "run": run.id, "role": candidate.role, "op_type": definition.op_type}
            if check.status is None:
                details |= {"skipped": check.log, "hardware": run.machine.name}
                details |= _present(vacuous=workload.uuid in result.vacuous)
            else:
                details |= _present(
                    reference="definition" if definition.has_reference else "floorline",
                    tolerances={name: (each.element, each.row) for name, each in result.tolerances.items()} or None,
                    tolerance=job.criteria.tolerance,
                    must_match=job.criteria.must_match,
                    constants=dict(job.match.constants) or None if job.match else None,
                    sampled=job.sampled,
                    stand_ins=job.stand_ins[workload.uuid],
                    reconstructed=RECONSTRUCTED in (definition.tags or ()),
                    **candidate.details,
                    family=family,
                    commit=run.commit,
                    timing=timing,
                    eager_timing=eager_timing,
                    floor=None if candidate.on_host else floor_fields,
                    clocks=result.clocks,
                    gpu=run.machine.gpu_uuid,
                    vacuous=workload.uuid in result.vacuous,
                    seconds=result.seconds or None if (candidate.name, candidate.role) == job.scored else None,
                )
            axes = {name: workload.axes[name] for name in definition.variables}
            line = {
                "definition": definition.name,
                "solution": candidate.name,
                "workload": workload.model_copy(update={"axes": axes}),
                "evaluation": _evaluation(check, timing, environment),
                "floorline": details,
            }
            records.append(Record.model_validate(line))
            _refuse_a_false_time(records[-1])
    return records
