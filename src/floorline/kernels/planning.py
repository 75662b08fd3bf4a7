"""Choosing a launch plan: from the user's tuning table, else from the shipped one, else by arithmetic."""

import dataclasses
import functools
import json
import os
import warnings
from pathlib import Path
from typing import Any, Protocol

from floorline.errors import InputError
from floorline.hardware.device import Device
from floorline.io.files import cache_dir, cache_dir_setting, replace_text, safe_name
from floorline.io.json import read_json

TABLE_VERSION = 1

Table = dict[str, dict[int, Any]]  # problem key -> tuned length -> plan


class Planner(Protocol):
    """A family's `plan.py`, which loads without torch. Beside these members it may define

    portable(problem, device)                the default without Gluon; needed where `default` can give a `hopper` plan
    workspace_bytes(problem, plan)           the scratch memory that a call needs; 0 if absent
    longest_with_workspace(problem, device)  the length past which that need is 0, or only repeats or grows; 0 if absent
    other_lengths(problem)                   the problem at values of a second varying size that get every other plan
    """

    __name__: str
    __file__: str | None

    def __hash__(self) -> int: ...

    @property
    def Problem(self) -> type[Any]:
        """A frozen dataclass, whose `length` is the size that varies between a server's calls."""

    @property
    def Plan(self) -> type[Any]:
        """A frozen dataclass with an `implementation`. Any plan is right for any length."""

    def default(self, problem: Any, device: Device) -> Any:
        """Return the plan that arithmetic gives."""

    def candidates(self, problem: Any, device: Device) -> list[Any]:
        """Return the plans that `floorline tune` tries."""


def workspace_bytes(planner: Planner, problem: Any, plan: Any) -> int:
    return planner.workspace_bytes(problem, plan) if hasattr(planner, "workspace_bytes") else 0


def longest_with_workspace(planner: Planner, problem: Any, device: Device) -> int:
    return planner.longest_with_workspace(problem, device) if hasattr(planner, "longest_with_workspace") else 0


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def describe(value: Any) -> str:
    """Spell a problem or a plan as `name=value ...`."""
    kind: type = type(value)
    return " ".join([f"{name}={getattr(value, name)}" for name in _field_names(kind)])


def problem_key(problem: Any) -> str:
    kind: type = type(problem)
    return " ".join([f"{name}={getattr(problem, name)}" for name in _field_names(kind) if name != "length"])


def shipped_table(planner: Planner, device: Device) -> Path:
    return Path(str(planner.__file__)).with_name(f"tuned-{safe_name(device.short_name)}.json")


def user_table(planner: Planner, device: Device) -> Path:
    return cache_dir() / "tuned" / planner.__name__.split(".")[-2] / shipped_table(planner, device).name


def _ignore(cause: str) -> None:
    warnings.warn(f"{cause}; it is ignored, in favour of another entry or the default plan", stacklevel=1)


def stored_table(path: Path) -> dict[str, Any]:
    """Read a table's JSON, without judging its entries. Raise an `InputError` if the file is not a table."""
    match read_json(path).value if path.exists() else {"version": TABLE_VERSION, "plans": {}}:
        case {"version": version} if version != TABLE_VERSION:
            raise InputError(f"{path}: table version {version!r} is not {TABLE_VERSION}")
        case {"version": _, "plans": dict()} as stored:
            return dict(stored)
    raise InputError(f"{path}: not a tuning table")


def _with_later_fields(key: str, problem: Any) -> str:
    """Complete a key that was stored before its `Problem` gained fields, which come last and have defaults."""
    stored = {pair.partition("=")[0] for pair in key.split()}
    optional = (each for each in dataclasses.fields(problem) if each.default is not dataclasses.MISSING)
    return key + "".join(f" {each.name}={each.default}" for each in optional if each.name not in stored)


@functools.cache
def read_table(planner: Planner, path: Path) -> Table:
    """Read the sound entries of a tuning table, and warn of the rest. It is empty if the file is absent."""
    try:
        stored = stored_table(path)
    except InputError as error:
        _ignore(str(error))
        return {}
    table: Table = {}
    for key, plans in stored["plans"].items():
        for length, plan in plans.items() if isinstance(plans, dict) else [("", plans)]:
            try:
                if not (length.isdecimal() and int(length) > 0):
                    raise ValueError("a positive length must name each plan")
                table.setdefault(_with_later_fields(key, planner.Problem), {})[int(length)] = planner.Plan(**plan)
            except (TypeError, ValueError) as error:
                _ignore(f"{path}: {key}: {length!r} is not an entry for these kernels ({error})")
    return table


def write_table(path: Path, device: Device, table: Table) -> None:
    """Write plans into a table. Its other entries stay as they are, even those that these kernels cannot use."""
    import fcntl  # not on Windows, where tables can still be read

    def entries(plans: Any) -> str:  # one plan a line, so that a new tuning run reads well as a diff
        if not isinstance(plans, dict):
            return json.dumps(plans)
        lengths = sorted(plans, key=lambda length: (len(length), length))
        return "{\n" + ",\n".join(f"    {json.dumps(n)}: {json.dumps(plans[n])}" for n in lengths) + "\n  }"

    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # two runs may tune one family at once
        fields: dict[str, Any] = {"version": TABLE_VERSION, "device": device.name} | stored_table(path)
        stored = fields.pop("plans")
        for key, plans in table.items():
            earlier = stored[key] if isinstance(stored.get(key), dict) else {}
            stored[key] = earlier | {str(length): dataclasses.asdict(plan) for length, plan in plans.items()}
        body = ",\n".join(f"  {json.dumps(key)}: {entries(stored[key])}" for key in sorted(stored))
        replace_text(path, f'{json.dumps(fields)[:-1]}, "plans": {{\n{body}\n}}}}\n')
    finally:
        os.close(folder)
    read_table.cache_clear()
    _tables.cache_clear()


@functools.lru_cache(256)
def _tables(planner: Planner, device: Device, user: bool, cache_folder: str | None) -> list[tuple[Path, Table]]:
    """Return the tables that have entries. This is kept, since their paths take longer to make than a plan."""
    paths = [user_table(planner, device), shipped_table(planner, device)] if user else [shipped_table(planner, device)]
    return [(path, table) for path in paths if device.is_gpu and (table := read_table(planner, path))]


def _tuned(planner: Planner, device: Device, problem: Any, user: bool = True) -> list[tuple[Path, dict[int, Any]]]:
    tables = _tables(planner, device, user, cache_dir_setting())
    return [(path, table.get(problem_key(problem), {})) for path, table in tables] if tables else []


def choose(planner: Planner, problem: Any, device: Device, *, user: bool = True) -> Any:
    """Return the plan tuned for the next length up, if that is within a quarter and has the same default plan.

    A change of default marks a change of regime, across which a measurement says nothing.
    """
    default = planner.default(problem, device)
    for path, plans in _tuned(planner, device, problem, user):
        for length in sorted([n for n in plans if 0.75 * n <= problem.length <= n]):
            if planner.default(tuned := dataclasses.replace(problem, length=length), device) != default:
                break
            known = planner.candidates(tuned, device)
            if plans[length] in known:
                return known[known.index(plans[length])]  # ours, not the file's: 4.0 equals 4 but is no tile size
            _ignore(f"{path}: these kernels have no plan with {describe(plans[length])}")
    return default


def is_user_tuned(planner: Planner, problem: Any, device: Device) -> bool:
    """Return whether the user's tuning table changes this problem's plan."""
    return choose(planner, problem, device) != choose(planner, problem, device, user=False)


def at_every_length(planner: Planner, problem: Any, device: Device) -> list[Any]:
    """Return the problem at lengths that between them get every plan that `choose` can give."""
    lengths = {1, 2, 4, *range(8, 257, 8), *range(272, 2**14, 16), *(2**power for power in range(14, 25))}
    lengths.update(length for _, plans in _tuned(planner, device, problem) for length in plans)
    return [dataclasses.replace(problem, length=length) for length in sorted(lengths)]
