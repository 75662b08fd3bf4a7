"""Start-up: which parts are asked for, which of them this SGLang and this GPU can take, and the log."""

import atexit
import importlib
import importlib.metadata
import logging
import sys
from typing import NamedTuple

import pynvml
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from floorline.integrations.sglang import VARIABLE
from floorline.integrations.sglang.hooks import CALLS

SGLANG_SERIES = "1.0."  # the hooks read private attributes, which their signatures do not show
HOPPER = (9, 0)


class Part(NamedTuple):
    name: str  # also that of the module that holds its `HOOKS`
    measured: bool  # as no slower than SGLang's own code, in its engine on Hopper; only those are on by default


PARTS = (
    *(Part(name, measured=True) for name in ("linear", "gdn", "qsa")),
    *(Part(name, measured=False) for name in ("mla", "router", "experts")),
)

# Plugins load before SGLang sets up logging, where an INFO line would be lost.
log = logging.getLogger("floorline.sglang")
log.setLevel(logging.INFO)
log.addHandler(logging.StreamHandler(sys.stderr))
log.propagate = False


def _all_gpus_are_hopper() -> bool:
    """Ask NVML, since starting CUDA here would take memory in the processes that run no model."""
    try:
        pynvml.nvmlInit()
        gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return {tuple(pynvml.nvmlDeviceGetCudaComputeCapability(gpu)) for gpu in gpus} == {HOPPER}
    except pynvml.NVMLError:
        return False


def _hook(part: Part) -> str | None:
    """Register all of a part's hooks, or none of them and return why."""
    if not (version := importlib.metadata.version("sglang")).startswith(SGLANG_SERIES):
        return f"needs SGLang {SGLANG_SERIES}x, not {version}"
    try:
        hooks = importlib.import_module(f"{__package__}.{part.name}").HOOKS
        if fault := next(filter(None, (hook.fault() for hook in hooks)), None):
            return fault
    except Exception as error:  # a model's module may need a package that this server does not
        return f"{type(error).__name__}: {error}"
    for hook in hooks:
        HookRegistry.register(hook.target, hook.around, HookType.AROUND)
    return None


def _not_a_default(part: Part) -> str | None:
    if not _all_gpus_are_hopper():
        return "on by default only on Hopper"
    return None if part.measured else "not measured in the engine; name it to try it"


def install(setting: str) -> None:
    """Hook the default parts for a setting of "1", and otherwise those that it lists."""
    named = {name.strip() for name in setting.split(",")} - {""}
    left = {repr(name): "no such part" for name in sorted(named - {"1"} - {part.name for part in PARTS})}
    serving = []
    for part in PARTS:
        unwanted = None if part.name in named else _not_a_default(part) if "1" in named else f"not in {VARIABLE}"
        if why := unwanted or _hook(part):
            left[part.name] = why
        else:
            serving.append(part.name)
    rest = "".join(f"; not {name} ({why})" for name, why in left.items())
    log.info("floorline serves %s%s", ", ".join(serving) or "nothing", rest)
    atexit.register(log_counts)


def log_counts() -> None:
    if CALLS.served or CALLS.declined:
        log.info("%r", CALLS)
