"""Inference kernels for NVIDIA Hopper, and the instruments around them. The kernels are in `floorline.ops`."""

import importlib
from types import ModuleType

__version__ = "0.1.0"

__all__ = ["fusion", "memory", "ops"]


def __getattr__(name: str) -> ModuleType:
    # Imported on first use: `ops` loads torch, which most commands do not need.
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
