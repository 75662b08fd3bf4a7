"""What every kind of model's benchmark is given, and the timing and judging that they share."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from floorline.bench.model.record import Check, Measurement
from floorline.errors import InputError
from floorline.measure.session import DeviceSession

ALLOWED_ERROR = 1.5  # times the stock code's


@dataclass
class Job:
    """One run. A kind's `run(job)` adds to the three lists."""

    config: dict[str, Any]
    session: DeviceSession
    shapes: list[dict[str, int]]  # from `--shape`; empty for the kind's own
    layers: int | None
    full: bool  # more shapes, and the peers that take minutes to compile
    check_only: bool
    checks: list[Check] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def chosen_shapes(self, defaults: dict[str, int]) -> list[dict[str, int]]:
        """Return each `--shape`, with the axes that it leaves out from `defaults`."""
        for shape in self.shapes:
            if not (shape.keys() <= defaults.keys() and all(shape.values())):
                raise InputError(f"--shape: this model's axes are {', '.join(defaults)}, each at least 1; got {shape}")
        return [defaults | shape for shape in self.shapes]

    def time(self, call: Callable[[], object], repeats: int = 3) -> dict[str, Any]:
        """Return the `ms` and `peak_bytes` of a call, after a first one that is not timed, or why it was `skipped`."""
        times = []
        try:
            for _ in range(repeats + 1):
                if self.session.on_gpu:
                    torch.cuda.reset_peak_memory_stats()
                self.session.synchronize()
                start = time.perf_counter()
                call()
                self.session.synchronize()
                times.append(1e3 * (time.perf_counter() - start))
        except torch.OutOfMemoryError:
            return {"skipped": "out of GPU memory"}
        peak = torch.cuda.max_memory_allocated() if self.session.on_gpu else None
        return {"ms": statistics.median(times[1:]), "peak_bytes": peak}

    def check(
        self, work: str, solution: str, got: Tensor, stock: Tensor, exact: Tensor, allowed: float = ALLOWED_ERROR
    ) -> None:
        """Judge results whose last axis is one vector, such as a token's logits."""
        error, stock_error = (
            ((x.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).mean().item() for x in (got, stock)
        )
        passed, finite = error <= allowed * stock_error, error if math.isfinite(error) else None
        self.checks.append(Check(work=work, solution=solution, error=finite, stock_error=stock_error, passed=passed))


@contextlib.contextmanager
def in_fp32(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Have each of these modules hold its weights in fp32 while it runs, so that a model needs no fp32 copy."""
    kept: list[tuple[Tensor, Tensor]] = []

    def widen(module: nn.Module, inputs: Any) -> None:
        for weight in module.parameters():
            kept.append((weight, weight.data))
            weight.data = weight.data.float()

    def narrow(*arguments: Any) -> None:
        while kept:
            weight, narrow_data = kept.pop()
            weight.data = narrow_data

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(narrow, always_call=True))
        yield
