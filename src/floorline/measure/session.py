"""A device with its timer, its ceilings and graph capture: the timing harness of both `bench` and `fusion`."""

import contextlib
import functools
import gc
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from floorline.hardware.floor import Ceilings
from floorline.measure import ceilings, timers, timing

KEPT_CACHE_BYTES = 2**31


class Uncapturable(RuntimeError):
    """A call cannot be captured in a CUDA graph. A failed capture can leave torch's allocator in capture mode."""


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return f"CPU ({found[1]})"
    return f"CPU ({platform.machine()})"


class DeviceSession:
    """The CPU or the current GPU. The timer starts at first use, since CUPTI slows every later launch."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.name = torch.cuda.get_device_name(device) if self.on_gpu else _cpu_name()

    @functools.cached_property
    def timer(self) -> timers.Timer:
        return timers.best_timer(self.device)

    @functools.cached_property
    def ceilings(self) -> Ceilings:
        return ceilings.ceilings(self.timer, self.device, self.name)

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def eager(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap `call` for eager timing, so that none of its work starts under the flush or runs on past the sample."""

        def synchronized() -> Any:
            torch.cuda.synchronize()
            returned = call()
            torch.cuda.synchronize()
            return returned

        return synchronized if self.on_gpu else call

    def capture(self, call: Callable[[], Any]) -> timing.Graph:
        """Capture a call that has run before, or raise Uncapturable."""
        _ = self.timer  # CUPTI may not see into a graph that is older than itself
        try:
            graph = timing.capture(call)
        except Exception as error:  # even one that killed the context may be the capture's doing
            raise Uncapturable(str(error.__context__ or error).partition("\n")[0]) from error
        torch.cuda.synchronize()
        return graph

    def warm_and_capture(self, call: Callable[[], Any], reset: Callable[[], None]) -> timing.Graph:
        """Capture a call that may never have run, or raise Uncapturable. `reset` undoes its writes."""
        reset()
        call()  # a first call may wait for the GPU, to compile or tune
        reset()
        if timing.waits_for_device(call):
            raise Uncapturable("it waits for the GPU, as .item(), .cpu() and .nonzero() do")
        reset()
        return self.capture(call)

    def release_memory(self, kept_bytes: int = KEPT_CACHE_BYTES) -> None:
        """Leave cached GPU memory to other processes. A small cache is kept, since refilling it takes time."""
        if self.on_gpu and torch.cuda.memory_reserved() > kept_bytes:
            if torch.cuda.memory_allocated() > KEPT_CACHE_BYTES / 4:
                gc.collect()  # a compiler's frames, or an exception's, may hold on to a job's tensors
            torch.cuda.empty_cache()

    def require_alive(self, cause: BaseException) -> None:
        """Raise `cause` if it has killed the CUDA context, as an illegal access does."""
        try:
            self.synchronize()
        except RuntimeError:
            raise cause from None
