"""One solution, in a process of its own. It is given inputs and gives back outputs and raw times, and never sees the
reference, the peers or the comparison."""

import collections
import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from floorline.bench import judge, loading
from floorline.bench.fences import Fences
from floorline.bench.job import AnySolution, Refused, Uncapturable, Verdict
from floorline.bench.station import Station
from floorline.bench.threads import watch_threads
from floorline.bench.transfer import pack, plain_copy, unpack
from floorline.bench.variation import Recipe, Variation, flat_bytes
from floorline.errors import InputError
from floorline.kernels.case import torch_dtype
from floorline.measure import timing
from floorline.measure.compare import same_bits
from floorline.measure.seal import Seal
from floorline.measure.timeline import Sample
from floorline.measure.timers import Mode, Step
from floorline.trace.models import Definition

KEPT_BYTES = 2**30  # of a round's outputs, among which the ones to be checked are picked afterwards
_HARNESS = ("floorline.measure.", "floorline.bench.")


@dataclass(frozen=True)
class Shown:
    """What one call produced."""

    variant: int | None  # None for the inputs as they were given
    outputs: dict[str, Any]
    faults: tuple[str, ...] = ()


def _tensors(values: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


class _Desk:
    """A shape's tensors at fixed addresses."""

    def __init__(self, form: judge.Form, base: dict[str, Any], fills_outputs: bool) -> None:
        self.fences = Fences(form.device)
        self.inputs = {name: self.fences.allocate(name, tuple(t.shape), t.dtype) for name, t in _tensors(base).items()}
        self.outputs = {
            name: self.fences.allocate(name, form.shapes.get(name, ()), torch_dtype(tensor.dtype))
            for name, tensor in form.definition.outputs.items()
            if fills_outputs
        }

    def poison(self, outputs: dict[str, torch.Tensor]) -> None:
        """An output may be a view of an input, which has to stay as it is."""
        taken = {tensor.untyped_storage().data_ptr() for tensor in self.inputs.values()}
        judge.poison([tensor for tensor in outputs.values() if tensor.untyped_storage().data_ptr() not in taken])


class Guest:
    def __init__(self, station: Station) -> None:
        self._station = station
        if station.on_gpu:
            from floorline.measure import probes  # noqa: F401 (so that the seal covers it)
        self._seal = Seal([module for name, module in sys.modules.items() if name.startswith(_HARNESS)])
        self._desk: _Desk | None = None
        self._graph: timing.Graph | None = None
        self._kept: collections.deque[Shown] = collections.deque()
        self._picked: dict[str, tuple[float, Shown]] = {}
        self._latest: tuple[int, Any] | None = None

    def perform(self, request: str, *arguments: Any) -> Any:
        """The answer, or a Verdict if the solution failed and this process can go on."""
        broken = self._seal.broken  # bound before the solution gets to run
        try:
            answer = getattr(self, request)(*arguments)
        except Refused as refused:
            answer = refused.verdict
        except (Uncapturable, MemoryError, torch.OutOfMemoryError):
            raise
        except (Exception, SystemExit) as error:
            self._station.require_alive(error)
            answer = judge.failure(error)
        if name := broken():
            raise Refused(Verdict("RUNTIME_ERROR", f"it replaced {name}, which the harness relies on"))
        return answer

    def load(self, solution: AnySolution) -> bool | Verdict:
        """Whether it can be timed here. A time in Triton's interpreter says nothing about a kernel."""
        self._threads = watch_threads(loading.folder_of(solution))
        try:
            self._loaded = loading.load(solution)
        except InputError as error:
            return Verdict("COMPILE_ERROR", str(error))
        return self._station.on_gpu or not self._loaded.uses_triton

    def parameters(self) -> inspect.Signature | None:
        """Without defaults and annotations, which are objects of the solution's. None for a compiled function."""
        try:
            found = inspect.signature(self._loaded.function).parameters.values()
        except ValueError:
            return None
        return inspect.Signature(
            [inspect.Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else None) for p in found]
        )

    def take(self, definition: Definition, axes: dict[str, int], inputs: dict[str, Any], recipe: Recipe) -> None:
        """New contents, at the old addresses if there are any."""
        self._form = judge.Form(definition, definition.shapes(axes), self._station.device)
        self._base = unpack(inputs, self._station.device)
        self._variation = Variation(recipe, self._base)
        self._desk = self._desk or _Desk(self._form, self._base, self._loaded.fills_outputs)

    def release(self) -> None:
        self._desk, self._graph, self._latest, self._base, self._picked = None, None, None, {}, {}
        self._kept.clear()
        vars(self).pop("_variation", None)
        if "torch._dynamo" in sys.modules:  # or torch.compile would go dynamic over a sweep, and be slower for it
            torch.compiler.reset()
        torch.cuda.empty_cache()

    def _call_on(self, desk: _Desk) -> Callable[[], Any]:
        given = self._base | desk.inputs
        arguments = [*map(given.get, self._form.definition.inputs), *desk.outputs.values()]
        function, threads, filled = functools.partial(self._loaded.function, *arguments), self._threads, desk.outputs

        def call() -> Any:
            returned = function()
            while threads:
                if threads[-1].is_alive():
                    raise Refused(Verdict("RUNTIME_ERROR", "it returned while a thread of its own was still running"))
                threads.pop()
            return filled or returned

        return call

    def _fill(self, desk: _Desk, values: dict[str, Any]) -> None:
        for name, tensor in desk.inputs.items():
            flat_bytes(tensor).copy_(flat_bytes(values[name]))

    def _settle(self) -> None:
        if self._station.on_gpu:
            torch.cuda.synchronize()

    def check(self, varied: bool = False, moved: bool = False) -> Shown:
        """One synchronised call: the one that is timed, or with `moved` an eager one on tensors at new addresses."""
        desk = _Desk(self._form, self._base, self._loaded.fills_outputs) if moved else self._desk
        assert desk
        variant = self._variation.next() if varied else None
        values = self._base if variant is None else self._variation.inputs(variant)
        graph = None if moved else self._graph
        self._fill(desk, values)
        desk.poison(self._form.outputs(graph.outputs) if graph else desk.outputs)
        self._form.poison_free_memory()
        self._settle()
        returned = (graph or self._call_on(desk))()
        self._settle()
        outputs = self._form.outputs(returned)
        packed = pack(outputs)
        desk.poison(outputs)
        faults = [f"it changed its input {name}" for name, t in desk.inputs.items() if not same_bits(t, values[name])]
        faults += [f"it wrote outside {name}" for name in desk.fences.breached()]
        return Shown(variant, packed, tuple(faults))

    def capture(self) -> bool:
        assert self._desk
        if timing.waits_for_device(call := self._call_on(self._desk)):
            return False
        self._graph = self._station.capture(call)
        return True

    def start_timer(self) -> str:
        return self._station.timer.method

    def _keep_latest(self) -> None:
        if self._latest and self._desk:
            (variant, returned), self._latest = self._latest, None
            outputs = self._form.outputs(returned)
            self._kept.append(Shown(variant, {name: plain_copy(value) for name, value in outputs.items()}))
            self._desk.poison(outputs)

    def _step(self) -> Step:
        """Between calls, and untimed: keep the last call's outputs, poison them, and write new inputs."""
        assert self._desk
        desk, variant, solution = self._desk, 0, self._graph or self._call_on(self._desk)

        def reset() -> None:
            nonlocal variant
            self._keep_latest()
            self._variation.write(variant := self._variation.next(), desk.inputs)

        def call() -> None:
            self._latest = (variant, solution())

        return Step(timing.synchronised(call) if self._station.on_gpu and not self._graph else call, reset)

    def estimate(self, eager: bool) -> float:
        self._graph = None if eager else self._graph
        self._kept = collections.deque(maxlen=max(3, min(64, KEPT_BYTES // max(1, sum(self._form.output_bytes)))))
        return timing.estimate(self._station.timer, self._step())

    def time_round(self, mode: Mode, estimate_us: float) -> list[Sample]:
        if self._station.on_gpu:
            from floorline.measure.probes import forbid_persisting_lines

            forbid_persisting_lines()  # the solution may have made room for them again
        (samples,) = timing.one_round(self._station.timer, [self._step()], [estimate_us], mode, random.Random(0))
        self._keep_latest()
        # Picked after the fact: a call that skipped its work is among the fastest, however rarely it does so.
        for sample, shown in zip(reversed(samples), reversed(self._kept), strict=False):
            for how, rank in (("the fastest", sample.us), ("a random", random.SystemRandom().random())):
                if how not in self._picked or rank < self._picked[how][0]:
                    self._picked[how] = (rank, shown)
        self._kept.clear()
        return samples

    def picked(self) -> dict[str, Shown]:
        return {how: Shown(shown.variant, pack(shown.outputs)) for how, (_, shown) in self._picked.items()}

    def precision(self) -> str | None:
        with contextlib.suppress(RuntimeError):  # torch refuses to say once its old and new settings are mixed
            return torch.get_float32_matmul_precision()
        return None

    def host_cost(self) -> float:
        assert self._desk
        self._fill(self._desk, self._base)
        return timing.host_costs([self._call_on(self._desk)])[0]
