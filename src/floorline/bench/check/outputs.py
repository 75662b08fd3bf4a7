"""Checking one call: the form of what it returned, its values, and what else it wrote to."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from floorline.bench.check.inputs import Golden, named_outputs, only_tensors, tolerances
from floorline.bench.messages import CandidateFailed, CheckResult, Job
from floorline.kernels.case_types import Inputs, Prepared, case_of, torch_dtype
from floorline.kernels.planning import next_power_of_2
from floorline.kernels.runtime.tensor_meta import contiguous_strides, dtype_name
from floorline.measure.compare import (
    Comparison,
    compare,
    compare_locally,
    flat_bytes,
    is_exact,
    passes_a_constant,
    same_bits,
)
from floorline.trace.models import Definition

RED_ZONE_BYTES = 512
PAGE_BYTES = 2**21  # the allocator aligns to 512 bytes, so a time would depend on what was allocated before
_NAN_BYTE = 255  # NaN in every float type
# Hard inputs look for gross faults. They allow this much at least, since an fp32 tanh made of a sigmoid is off by 1e-4
# near zero, and hold nothing to a scale below this share of the rms, since a saturated gate leaves values of 1e-30.
HARD_TOLERANCE, HARD_NEGLIGIBLE = 1e-3, 1e-2
NEAR_MISS = 0.4  # FP8 intermediates cost up to a relative error of about 0.15
CANNOT_JUDGE = "floorline cannot judge this workload"
VACUOUS = f"{CANNOT_JUDGE}: the check is vacuous, since a constant would pass it"


class RedZones:
    """Tensors aligned alike, with a zone on each side in which a stray read finds NaN and a stray write shows."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._zones = device, dict[str, list[torch.Tensor]]()

    def allocate(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Place a tensor at a multiple of its size or of a page, with a storage of its own like any new tensor."""
        size = math.prod(shape) * dtype.itemsize
        alignment = min(PAGE_BYTES, next_power_of_2(max(size, RED_ZONE_BYTES)))
        buffer = torch.full((size + 2 * RED_ZONE_BYTES + alignment,), _NAN_BYTE, dtype=torch.uint8, device=self._device)
        start = RED_ZONE_BYTES + -(buffer.data_ptr() + RED_ZONE_BYTES) % alignment
        self._zones[name] = [buffer[:start], buffer[start + size :]]
        storage = buffer.untyped_storage()[start : start + size]
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, shape, contiguous_strides(shape))

    def allocate_like(self, values: Inputs) -> dict[str, Any]:
        return {name: self.allocate(name, tuple(t.shape), t.dtype) for name, t in only_tensors(values).items()}

    def overwritten(self) -> list[str]:
        return [name for name, zones in self._zones.items() if int(torch.cat(zones).min()) != _NAN_BYTE]


def tensors_in(returned: Any) -> list[torch.Tensor]:
    if isinstance(returned, dict):
        returned = list(returned.values())
    values = returned if isinstance(returned, tuple | list) else [returned]
    return [value for value in values if type(value) is torch.Tensor and value.layout == torch.strided]


def poison(returned: Any, sparing: dict[str, Any] | None = None) -> None:
    """Overwrite outputs, so that a later call cannot pass by leaving them as they are. Views of `sparing` are left."""
    spared = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(sparing)}
    for tensor in tensors_in(returned):
        with contextlib.suppress(RuntimeError):  # expanded views and packed types cannot be filled
            if tensor.untyped_storage().data_ptr() not in spared:
                tensor.fill_(math.nan if tensor.is_floating_point() else 101)


def _checksum(tensor: torch.Tensor) -> int:
    raw = flat_bytes(tensor)
    whole = len(raw) // 8 * 8
    return int(raw[:whole].view(torch.int64).sum() + raw[whole:].sum())


def _without_shared_nan(actual: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Blank the parts of a written buffer that the reference leaves NaN, such as the unused pages of a cache."""
    if is_exact(wanted) or wanted.itemsize == 1:
        return actual, wanted
    return actual.masked_fill(wanted.isnan(), 0), wanted.masked_fill(wanted.isnan(), 0)


@dataclass(frozen=True)
class OutputSpec:
    """What a call has to return."""

    definition: Definition
    shapes: Mapping[str, tuple[int, ...]]
    device: torch.device

    @property
    def output_bytes(self) -> list[int]:
        outputs = self.definition.outputs
        return [math.prod(self.shapes.get(name, ())) * torch_dtype(t.dtype).itemsize for name, t in outputs.items()]

    def poison_free_memory(self) -> None:
        """Keep an unwritten `torch.empty` from coming up with another candidate's right answer in it."""
        blocks = [torch.full((n,), _NAN_BYTE, dtype=torch.uint8, device=self.device) for n in self.output_bytes * 2]
        del blocks

    def outputs(self, returned: Any, order: list[str] | None = None, any_dtype: bool = False) -> dict[str, Any]:
        """Name what a call returned. Raise CandidateFailed unless it is plain tensors, as declared."""
        declared = self.definition.outputs
        if (named := named_outputs(returned, order or list(declared))) is None:
            log = f"it must return {len(declared)} output(s): {', '.join(declared)}"
            raise CandidateFailed(CheckResult("INCORRECT_SHAPE", log))
        return {name: self._tensor(name, value, any_dtype) for name, value in named.items()}

    def _tensor(self, name: str, value: Any, any_dtype: bool) -> torch.Tensor:
        declared, shape = self.definition.outputs[name], self.shapes.get(name, ())
        if declared.shape is None and type(value) in (int, float, bool):
            exact = torch.tensor(value, dtype=torch.float64 if type(value) is float else None, device=self.device)
            value = exact.to(torch_dtype(declared.dtype)) if declared.dtype.startswith(("float", "bfloat")) else exact
            any_dtype = True  # a Python number has no dtype to get wrong
        if type(value) is not torch.Tensor:  # a subclass could do its work inside the comparison
            fault = CheckResult("INCORRECT_SHAPE", f"{name} must be a plain torch.Tensor, got {type(value).__name__}")
        elif value.layout != torch.strided or value.is_nested:
            fault = CheckResult("INCORRECT_SHAPE", f"{name} must be a dense tensor")
        elif value.shape != shape:
            fault = CheckResult("INCORRECT_SHAPE", f"{name} has shape {list(value.shape)}, not {list(shape)}")
        elif value.dtype != torch_dtype(declared.dtype) and not any_dtype:
            fault = CheckResult("INCORRECT_DTYPE", f"{name} is {dtype_name(value.dtype)}, not {declared.dtype}")
        elif value.device != self.device:
            fault = CheckResult("RUNTIME_ERROR", f"{name} is on {value.device}, not {self.device}")
        elif any(map(callable, vars(value).values())):  # as could a method put on the instance
            fault = CheckResult("INCORRECT_SHAPE", f"{name} must be a plain torch.Tensor, with no methods of its own")
        else:
            return value
        raise CandidateFailed(fault)


class OutputChecker:
    """Holds a workload's golden outputs, and in `live` the inputs that all the worker's own candidates run on."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.spec = OutputSpec(job.definition, job.definition.shapes(job.workloads[0].axes), device)
        self.tolerances, self._match = tolerances(job), job.match
        self._criteria_set = job.criteria.tolerance is not None or job.criteria.must_match < 1
        self._chooses = any(not torch_dtype(each.dtype).is_floating_point for each in job.definition.outputs.values())
        # Our own builders and references give values of one scale, on which one comparison is enough.
        self._uneven = (job.root is not None or job.definition.has_reference) and not job.sampled
        self.live: dict[str, Any] = {}

    def load(self, golden: Golden) -> None:
        """Put new inputs at the old addresses."""
        self.golden, given = golden, golden.inputs
        self.live = self.live or (given if golden.remake_inputs else RedZones(self.spec.device).allocate_like(given))
        self.live = given | {name: self.live[name] for name in only_tensors(given)}
        self._fill(given)
        if golden.remake_inputs:  # checksums take the place of a second copy
            self.golden = replace(golden, inputs=self.live)
            self._checksums = {name: _checksum(tensor) for name, tensor in only_tensors(self.live).items()}

    def _fill(self, values: Inputs) -> None:
        for name, tensor in only_tensors(values).items():
            self.live[name].resize_as_(tensor).copy_(tensor)

    def restore_written(self) -> None:
        """Undo a right call's writes to its inputs."""
        self._fill({name: self.golden.inputs[name] for name in self.golden.written})

    def _changed_checksums(self) -> Iterator[str]:
        for name, tensor in only_tensors(self.live).items():
            if _checksum(tensor) != self._checksums[name]:
                yield f"it changed its input {name}"

    def is_vacuous(self) -> bool:
        """Return whether a function that ignores its inputs and returns constants would pass."""
        if not (self._uneven or self._criteria_set):
            return False
        written = {name: _without_shared_nan(value, value)[1] for name, value in self.golden.written.items()}
        return all(
            passes_a_constant(value, self.tolerances[n]) for n, value in (self.golden.expected | written).items()
        )

    def check(self, prepared: Prepared, call: Callable[[], Any], names: list[str], any_dtype: bool) -> CheckResult:
        """Run and check `call`, which is `prepared.call` or a graph of it, and then restore the inputs."""
        returned = None
        try:
            self.restore_written()
            if prepared.reset:
                prepared.reset()
            self.spec.poison_free_memory()
            returned = call()
            if self.spec.device.type == "cuda":
                torch.cuda.synchronize()
            outputs = self.spec.outputs(prepared.finish(returned) if prepared.finish else returned, names, any_dtype)
            if self.golden.remake_inputs:
                return self.compare(outputs, self.golden, [*self._changed_checksums()], slack=prepared.slack)
            return self.compare(outputs, self.golden, changed=only_tensors(self.live), slack=prepared.slack)
        except CandidateFailed as failed:
            return failed.check
        finally:
            poison(returned)
            if self.golden.remake_inputs is None:
                self._fill(self.golden.inputs)
            elif any(self._changed_checksums()):
                self._fill(self.golden.remake_inputs())

    def _family_comparisons(self, outputs: dict[str, Any], golden: Golden) -> dict[str, Comparison]:
        """Compare the outputs that the family checks itself.

        Where it chooses indices there are several right answers, and only the family can tell them. Its bounds on
        other ops suit its usual inputs, and give way to criteria that have been set.
        """
        if self._match is None or (check := case_of(self._match.signature).check_outputs) is None:
            return {}
        if not self._chooses and (golden.hard or self._criteria_set):
            return {}
        faults = check(self._match.arguments(golden.inputs), *map(self._match.by_our_names, (outputs, golden.expected)))
        judged = {theirs: faults[ours] for theirs, ours in self._match.names.items() if ours in faults}
        return {name: Comparison(fault) for name, fault in judged.items() if not (fault and self._criteria_set)}

    def _compare_one(
        self,
        name: str,
        actual: torch.Tensor,
        wanted: torch.Tensor,
        golden: Golden,
        by_family: Comparison | None,
        slack: float = 1.0,
    ) -> Comparison:
        """Compare on the scale of the whole tensor, on each element's local scale, or both."""
        tolerance = self.tolerances[name]
        tolerance = replace(tolerance, element=slack * tolerance.element, row=slack * tolerance.row)
        if by_family and self._chooses:
            return by_family
        if by_family and by_family.fault:  # with the size of the error
            return replace(compare(actual, wanted, tolerance), fault=by_family.fault)
        if is_exact(actual) or tolerance.element == 0:
            found = compare(actual, wanted, tolerance)
            if found.fault and golden.hard and self._match is None:  # rounding may tip a rank or a code
                spread = golden.spread()
                return replace(found, unstable=spread is None or bool(spread[name].any()))
            return found
        whole, negligible = None, 0.0
        if golden.hard:
            tolerance, negligible = replace(tolerance, element=max(tolerance.element, HARD_TOLERANCE)), HARD_NEGLIGIBLE
        else:
            whole = by_family or compare(actual, wanted, tolerance, uneven=self._uneven)
            if whole.fault or not self._uneven:
                return whole
        local = compare_locally(actual, wanted, tolerance, negligible=negligible)
        if local.fault:  # only now is it worth running the reference again
            if (spread := golden.spread()) is None:
                return Comparison(None, unstable=True)
            local = compare_locally(actual, wanted, tolerance, spread[name], negligible=negligible)
        return local if local.fault or local.unstable else whole or local

    def compare(
        self,
        outputs: dict[str, Any],
        golden: Golden,
        other_faults: Sequence[str] = (),
        changed: Inputs | None = None,
        slack: float = 1.0,
    ) -> CheckResult:
        """Judge a call by its outputs, and by `changed`: the inputs that it may have written to, as it left them."""
        changed = changed or {}
        stray = [name for name in changed if name not in golden.written]
        other_faults = [
            *(f"it changed its input {name}" for name in stray if not same_bits(changed[name], golden.inputs[name])),
            *other_faults,
        ]
        if golden.sampled_at is not None:
            unwritten = [f"{name}: holds NaN" for name, whole in outputs.items() if whole.amax().isnan()]
            outputs = {name: whole[golden.sampled_at] for name, whole in outputs.items()}
            other_faults = [*unwritten, *other_faults]
        by_family = self._family_comparisons(outputs, golden)
        comparisons = {
            name: self._compare_one(name, outputs[name], wanted, golden, by_family.get(name), slack)
            for name, wanted in golden.expected.items()
        }
        for name, wanted in golden.written.items():
            pair = _without_shared_nan(changed.get(name, golden.inputs[name]), wanted)
            comparisons[f"its input {name}, which the reference writes"] = self._compare_one(name, *pair, golden, None)
        if golden.hard:  # nothing is asked where the reference itself is unstable
            comparisons = {
                name: Comparison(None, unstable=True) if c.unstable else c for name, c in comparisons.items()
            }
        faults = [*(f"{name}: {each.fault}" for name, each in comparisons.items() if each.fault), *other_faults]
        if not faults and (unstable := [name for name, each in comparisons.items() if each.unstable]):
            return CheckResult(
                None, f"{CANNOT_JUDGE}: rounding its inputs changes most of the reference's {unstable[0]}"
            )
        absolute = max((each.max_absolute for each in comparisons.values()), default=0.0)
        relative = max((each.max_relative for each in comparisons.values()), default=0.0)
        if not faults:
            return CheckResult("PASSED", "", absolute, relative)
        errors = [max(each.max_relative, each.worst_row) for each in comparisons.values() if each.fault]
        near = max(errors) if not other_faults and all(0 < error < NEAR_MISS for error in errors) else None
        return CheckResult("INCORRECT_NUMERICAL", "; ".join(faults), absolute, relative, near)
