"""Naming and writing files, and the cache of what floorline measured about this machine."""

import contextlib
import hashlib
import json
import os
import re
import stat
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from floorline.errors import InputError


def cache_dir() -> Path:
    """Return $FLOORLINE_CACHE_DIR, or `floorline` in the user's cache folder. It may not exist."""
    if chosen := os.environ.get("FLOORLINE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "floorline"


def cache_dir_setting() -> str | None:
    """Return the value of the variable that decides `cache_dir()`, in a twentieth of its time."""
    return os.environ.get("FLOORLINE_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.environ.get("HOME")


def safe_name(name: str) -> str:
    """Make `name` one harmless path component. A name that has to change gets a hash, so that it stays distinct."""
    if re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,149}", name):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:100].strip('_-')}_{digest}"


def replace_text(path: Path, text: str) -> None:
    """Write `path` whole or not at all. A link is followed, and a file that was there keeps its mode and owner."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("x", encoding="utf-8", newline="\n") as file:
            with contextlib.suppress(FileNotFoundError):
                _copy_access(path.stat(), partial)  # before the text, which may be private
            file.write(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(original: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):  # not on Windows
        for owner, group in ((-1, original.st_gid), (original.st_uid, -1)):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(path, owner, group)
    path.chmod(stat.S_IMODE(original.st_mode))


def write(path: Path, text: str) -> None:
    """Replace a file that the user named, or that passed `require_ours`. A failure raises an `InputError`."""
    try:
        if path.exists() and not path.is_file():  # replacing would destroy a device or a pipe
            raise InputError(f"{path}: is {'a folder' if path.is_dir() else 'not a regular file'}; give a file's name")
        if blocker := next((each for each in path.parents if each.exists() and not each.is_dir()), None):
            raise InputError(f"{blocker}: is not a folder")
        replace_text(path, text)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


def require_ours(path: Path, is_ours: Callable[[bytes], object]) -> bool:
    """Refuse a file whose name a command chose, unless its content shows that floorline wrote it.

    Return whether the file is there. floorline makes no links, so a link is always refused.
    """
    try:
        if not os.path.lexists(path):
            return False
        if path.is_symlink() or not path.is_file() or not is_ours(path.read_bytes()):
            raise InputError(f"{path}: floorline did not write this, and will not replace it; give another folder")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    return True


def read_cache(kind: str, key: str, version: int) -> Any:
    """Return what `write_cache` stored, or None. Only for values that can be worked out again."""
    try:
        stored = json.loads((cache_dir() / kind / f"{safe_name(key)}.json").read_bytes())
        return stored["value"] if stored["version"] == version else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def write_cache(kind: str, key: str, version: int, value: Any) -> None:
    """Cache a JSON value. A read-only cache folder only means that it is worked out again next time."""
    with contextlib.suppress(OSError):
        replace_text(cache_dir() / kind / f"{safe_name(key)}.json", json.dumps({"version": version, "value": value}))
