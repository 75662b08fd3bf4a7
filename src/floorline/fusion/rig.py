"""All that profiling asks of a GPU."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from floorline.hardware.floor import Ceilings
from floorline.measure import ceilings, timers, timing


class Uncapturable(RuntimeError):
    """The message is the cause."""


class Rig:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.name = torch.cuda.get_device_name(device)
        self.timer = timers.best_timer(device)

    @functools.cached_property
    def ceilings(self) -> Ceilings:
        return ceilings.ceilings(self.timer, self._device, self.name)

    def eager(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Otherwise the host would queue its launches during the flush, and their cost would not show."""
        return timing.synchronised(call)

    def capture(self, call: Callable[[], Any], reset: Callable[[], None]) -> Callable[[], Any]:
        reset()
        call()  # a first call may wait for the GPU, to compile or tune
        reset()
        if timing.waits_for_device(call):
            raise Uncapturable("it waits for the GPU, as .item(), .cpu() and .nonzero() do")
        reset()
        try:
            graph = timing.capture(call)
        except RuntimeError as error:
            raise Uncapturable(str(error.__context__ or error).partition("\n")[0]) from error
        torch.cuda.synchronize()
        return graph


@contextlib.contextmanager
def open_rig(devices: Collection[torch.device]) -> Iterator[Rig]:
    """For a chain whose inputs are on these devices."""
    gpus = {device for device in devices if device.type == "cuda"}
    if not torch.cuda.is_available():
        raise RuntimeError("profile needs an NVIDIA GPU, and torch finds none; trace and predict work without one")
    if len(gpus) != 1:
        found = ", ".join(sorted(map(str, devices))) or "no device"
        raise ValueError(f"profile needs input tensors on one GPU, but they are on {found}")
    with torch.cuda.device(device := gpus.pop()):
        yield Rig(device)
