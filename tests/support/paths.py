"""Where the repository and the outside test files are."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("FLOORLINE_TEST_DATA") or ROOT.parent / "shared")


def shared(relative):
    """An outside test file. They are not ours to ship, so a test that needs one is skipped where it is absent."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"outside test data is absent: {relative} (set FLOORLINE_TEST_DATA to its folder)")
    return path


def example(name):
    """What a script in examples/ defines."""
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))
