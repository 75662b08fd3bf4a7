"""The worker's device, with its timer and ceilings."""

import contextlib
import functools
import os
import platform
import re
from pathlib import Path

import torch

from floorline import __version__
from floorline.bench.job import Machine
from floorline.hardware.floor import Ceilings
from floorline.kernels.runtime import compat, interpreter
from floorline.kernels.runtime.choice import facts
from floorline.measure import ceilings, timers
from floorline.measure.clocks import driver_version


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return f"CPU ({found[1]})"
    return f"CPU ({platform.machine()})"


def _free_host_memory() -> int:
    try:
        found = re.search(r"^MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE)
    except OSError:
        found = None
    return 1024 * int(found[1]) if found else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


class Station:
    def __init__(self) -> None:
        self.on_gpu = torch.cuda.is_available() and not torch.version.hip
        self.device = torch.device("cuda", torch.cuda.current_device()) if self.on_gpu else torch.device("cpu")
        self.name = facts(self.device).name if self.on_gpu else _cpu_name()
        if self.on_gpu:
            os.environ.pop("TRITON_INTERPRET", None)
        elif compat.HAVE_TRITON:
            interpreter.enable()

    def machine(self) -> Machine:
        libs = {"floorline": __version__, "torch": str(torch.__version__)}
        if compat.HAVE_TRITON:
            import triton

            libs["triton"] = triton.__version__
        if self.on_gpu:
            libs["cuda"] = str(torch.version.cuda)
            libs["driver"] = driver_version(self.device) or "unknown"
        memory = torch.cuda.mem_get_info()[0] if self.on_gpu else _free_host_memory()
        return Machine(self.name, facts(self.device), memory, libs)

    @functools.cached_property
    def timer(self) -> timers.Timer:
        return timers.best_timer(self.device)

    @functools.cached_property
    def ceilings(self) -> Ceilings:
        return ceilings.ceilings(self.timer, self.device, self.name)

    def require_alive(self, cause: BaseException) -> None:
        """Raise `cause` if it has killed the CUDA context, as an illegal access does."""
        try:
            if self.on_gpu:
                torch.cuda.synchronize()
        except RuntimeError:
            raise cause from None
