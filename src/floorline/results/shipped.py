"""The recorded runs, which a source tree may lack."""

from collections.abc import Callable

from floorline.errors import InputError
from floorline.results import store
from floorline.results.record import Record


def recorded(warn: Callable[[str], None], *, published: bool = False) -> list[Record]:
    """Empty where there is none."""
    folder = store.RECORDED_PUBLISHED if published else store.RECORDED
    return store.read([folder], warn) if folder.is_dir() else []


def require_recorded(warn: Callable[[str], None], *, published: bool = False) -> list[Record]:
    if records := recorded(warn, published=published):
        return records
    raise InputError("this copy of floorline holds no recorded run; give a folder that `floorline bench --out` wrote")
