"""From a set and a user's options to jobs, with a reason for everything that cannot run."""

import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from floorline.bench.messages import (
    SAMPLED_ABOVE_BYTES,
    AnySolution,
    Job,
    Limits,
    Machine,
    UserFunction,
    Warn,
    footprint,
)
from floorline.definitions.builtin import choose_definitions, miniature_of, workload_id
from floorline.definitions.criteria import Criteria, with_criteria
from floorline.definitions.match import KernelMatch, match_kernel
from floorline.definitions.resize import with_sizes
from floorline.errors import InputError, did_you_mean
from floorline.trace import snapshots
from floorline.trace.models import (
    MAX_AXIS,
    AxisRules,
    CustomInput,
    Definition,
    ScalarInput,
    SnapshotInput,
    Solution,
    Workload,
)
from floorline.trace.read import Faults, TraceSet

CPU_EXTRA_BYTES, CPU_FLOPS = 16 * 2**20, 3e9  # by default a CPU gets shapes this little larger than the smallest
INTERPRETER_BYTES, INTERPRETER_FLOPS = 512 * 2**20, 20e9  # the largest shape that the interpreter gets at all

Shape = list[Workload]  # workloads with identical axes


@dataclass(frozen=True)
class Options:
    containing: Sequence[str] = ()
    named: Sequence[str] = ()
    shapes: Sequence[dict[str, int]] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    solutions: Sequence[UserFunction] = ()
    full: bool = False
    check_only: bool = False
    mode: str | None = None
    criteria: Criteria = field(default_factory=Criteria)
    limits: Limits = field(default_factory=Limits)
    only: Sequence[str] | None = None  # the names of the folder's solutions to run; None for all
    again: bool = False  # even what the results folder already holds
    workers: int | None = None  # None: one for each GPU
    ray: str | None = None  # a cluster's address


def parse_shape(text: str) -> dict[str, int]:
    axes = {}
    for part in text.split(","):
        match = re.fullmatch(r"\s*([^=\s]+)\s*=\s*([0-9]{1,19})\s*", part)
        if match is None or int(match[2]) > MAX_AXIS or match[1] in axes:
            raise InputError(f"--shape {text!r}: give each axis once, as AXIS=N with a whole number, such as M=256")
        axes[match[1]] = int(match[2])
    return axes


def workloads_with(definition: Definition, workloads: Sequence[Workload], axes: dict[str, int]) -> list[Workload]:
    """Return the workloads with these axes or, if there are none, a new one with the first workload's scalars."""
    if matching := [each for each in workloads if axes.items() <= (each.axes | definition.constants).items()]:
        return matching
    inputs, axes = workloads[0].inputs if workloads else {}, definition.with_derived_axes(axes)
    made = Workload(
        uuid=workload_id(definition.name, axes),
        axes=axes,
        inputs={name: source for name, source in inputs.items() if isinstance(source, ScalarInput | CustomInput)},
    )
    for path, message in AxisRules(definition).faults(axes):
        raise InputError(f"--shape for {definition.name}: {path[-1]}: {message}")
    return [made]


def _miniature(definition: Definition, workloads: list[Workload]) -> list[Workload]:
    """Return the small workload that stands for a built-in definition's on a CPU, or else its own."""
    axes = miniature_of(definition.name)
    return workloads_with(definition, workloads, dict(axes)) if axes else workloads


def by_shape(definition: Definition, workloads: Sequence[Workload]) -> list[Shape]:
    """Group workloads by shape, smallest first."""
    groups: dict[tuple[int, ...], Shape] = {}
    for workload in workloads:
        groups.setdefault(workload.shape(definition), []).append(workload)
    return [groups[key] for key in sorted(groups, key=lambda key: (definition.tensor_bytes(groups[key][0].axes), key))]


def _why_too_large(definition: Definition, workload: Workload, machine: Machine, sampled: bool = False) -> str | None:
    if (needed := footprint(definition, workload, sampled)) <= machine.memory_bytes:
        return None
    return f"checking it needs about {needed / 2**30:,.0f} GiB, and {machine.memory_bytes / 2**30:,.0f} GiB are free"


def _within(definition: Definition, matched: KernelMatch | None, workload: Workload, nbytes: int, flops: float) -> bool:
    if definition.tensor_bytes(workload.axes) > nbytes:
        return False
    return matched is None or matched.work(workload.axes | definition.constants).flops <= flops


def _three_shapes(
    definition: Definition, matched: KernelMatch | None, shapes: list[Shape], machine: Machine
) -> list[Shape]:
    """Pick one workload each of the smallest, the median and the largest shape that suit the device."""
    smallest = definition.tensor_bytes(shapes[0][0].axes) if shapes else 0
    suited = [
        shape
        for shape in shapes
        if not _why_too_large(definition, shape[0], machine)
        and (machine.device.is_gpu or _within(definition, matched, shape[0], smallest + CPU_EXTRA_BYTES, CPU_FLOPS))
    ] or shapes[:1]
    return [suited[i][:1] for i in sorted({0, (len(suited) - 1) // 2, len(suited) - 1})] if suited else []


def _probed_shape(definition: Definition, shapes: list[Shape], machine: Machine) -> Shape | None:
    """Pick the shape for our kernel's hard inputs: on a GPU the median, unless it is large, and else the smallest."""
    fit = [shape for shape in shapes if not _why_too_large(definition, shape[0], machine)]
    if not fit:
        return None
    median = fit[len(fit) // 2]
    return (
        median if machine.device.is_gpu and definition.tensor_bytes(median[0].axes) <= SAMPLED_ABOVE_BYTES else fit[0]
    )


def choose_workloads(trace_set: TraceSet, options: Options) -> dict[str, list[Workload]]:
    """Return the workloads to run, by definition. It needs no device, so that bad options are refused at once."""
    definitions = choose_definitions(trace_set, options.containing, options.named)
    tensors = {name for each in definitions for name in each.inputs | each.outputs}
    for name in options.renames.keys() - tensors:
        raise InputError(f"--map: no chosen definition has a tensor named {name!r}")
    for name in options.only or ():
        if name not in trace_set.solutions:
            raise InputError(f"--only: no solution is named {name!r}{did_you_mean(name, trace_set.solutions)}")
        if (owner := trace_set.solutions[name].definition) not in {each.name for each in definitions}:
            raise InputError(f"--only: {name} is a solution of {owner}, which is not among the chosen definitions")
    if options.only:
        wanted = {trace_set.solutions[name].definition for name in options.only}
        definitions = [each for each in definitions if each.name in wanted]
    if not options.shapes:
        return {each.name: list(trace_set.workloads[each.name]) for each in definitions}
    chosen: dict[str, dict[str, Workload]] = {}
    for axes in options.shapes:
        having = [each for each in definitions if axes.keys() <= each.axes.keys()]
        if not having:
            known = "; ".join(f"{each.name} has {', '.join(each.variables)}" for each in definitions)
            raise InputError(f"--shape: no chosen definition has the axes {', '.join(axes)} ({known})")
        for each in with_sizes(trace_set, having, axes):
            for workload in workloads_with(each, trace_set.workloads[each.name], axes):
                chosen.setdefault(each.name, {})[workload.uuid] = workload
    return {name: list(workloads.values()) for name, workloads in sorted(chosen.items())}


def _takes(parameters: inspect.Signature, definition: Definition) -> bool:
    try:
        parameters.bind(*definition.inputs)
    except TypeError:
        return False
    return True


def _unfit_definitions(
    options: Options, solution: UserFunction, parameters: inspect.Signature | None, definitions: Sequence[Definition]
) -> dict[str, str]:
    """Return the definitions that a `--solution` is not meant for, with the reason. If it fits none, it fails on all.

    Without -k or -d, a function of two tensors is not taken for a GEMM and a norm at once: its parameters' names tell.
    """
    fit = [each for each in definitions if parameters is None or _takes(parameters, each)]
    if not (options.containing or options.named) and len({each.op_type for each in fit}) > 1:
        names = [name.lower() for name in parameters.parameters] if parameters else []
        named = [each for each in fit if [name.lower() for name in each.inputs] == names[: len(each.inputs)]]
        if len({each.op_type for each in named}) != 1:
            listed = ", ".join(each.name for each in fit)
            raise InputError(f"{solution.name} could be meant for any of {listed}; choose with -k TEXT or -d NAME")
        fit = named
    return {
        each.name: f"{solution.name} does not take these {len(each.inputs)} inputs: {', '.join(each.inputs)}"
        for each in definitions
        if fit and each not in fit
    }


def _why_absent(trace_set: TraceSet, definition: Definition, workload: Workload, faults: Faults) -> dict[str, str]:
    """Return, by input, why its snapshot cannot be had. One that is there but defies the definition is a fault."""
    absent, shapes = {}, definition.shapes(workload.axes)
    for name, source in workload.inputs.items():
        if isinstance(source, SnapshotInput) and trace_set.root is not None:
            path, shape = snapshots.snapshot_path(trace_set.root, source), shapes.get(name, ())
            if reason := snapshots.why_absent(path):
                absent[name] = reason
            elif fault := snapshots.mismatch(path, source.tensor_key, shape, definition.inputs[name].dtype):
                file, line, _ = trace_set.origins[definition.name][workload.uuid]
                faults.add(f"{file}:{line}: workload.inputs.{name}: {fault}")
    return absent


def _why_solution_cannot(solution: Solution, machine: Machine) -> str | None:
    spec = solution.spec
    if spec.language in ("cpp", "cuda") and spec.binding != "torch":
        # The format's default is tvm-ffi, but sources that define a torch module leave no doubt.
        for_torch = spec.binding is None and any("PYBIND11_MODULE" in source.content for source in solution.sources)
        if not for_torch:
            return 'floorline builds C++ and CUDA with `"binding": "torch"` only, not with tvm-ffi'
    if spec.language not in ("python", "triton", "cpp") and not machine.device.is_gpu:
        return f"a {spec.language} solution needs a GPU"
    if spec.language == "triton" and "triton" not in machine.libs:
        return "Triton is not installed"
    return None


def _why_ours_cannot(definition: Definition, matched: KernelMatch, workload: Workload, machine: Machine) -> str | None:
    if "triton" not in machine.libs:
        return "Triton is not installed"
    if not machine.device.is_gpu and not _within(definition, matched, workload, INTERPRETER_BYTES, INTERPRETER_FLOPS):
        return "too large for Triton's interpreter; it needs a GPU"
    return None


def _why_skipped(job: Job, workload: Workload, machine: Machine) -> str | None:
    definition = job.definition
    if job.ours_skipped and job.solution is None:
        return job.ours_skipped
    if isinstance(job.solution, Solution) and (reason := _why_solution_cannot(job.solution, machine)):
        return reason
    if definition.op_type == "sampling":
        return "sampling has to be judged by its distribution, which floorline does not do"
    if job.match is None and not definition.has_reference:
        return f"the definition has no reference, and {job.ours_skipped}"
    for name, tensor in definition.inputs.items():
        source = workload.inputs.get(name)
        if isinstance(source, SnapshotInput) and name in job.stand_ins[workload.uuid] and job.match is None:
            return f"the snapshot of {name} is absent, and floorline has no stand-in for it"
        if (
            tensor.shape is None
            and job.match is None
            and not isinstance(source, ScalarInput | SnapshotInput | CustomInput)
        ):
            return f"the workload gives no value for the scalar {name}"
    return _why_too_large(definition, workload, machine, job.sampled)


def _scored(trace_set: TraceSet, name: str, options: Options, matched: KernelMatch | None) -> list[AnySolution | None]:
    """List what is scored on a definition. None stands for our kernel."""
    if options.solutions:
        return [*options.solutions]
    own = [each for each in trace_set.solutions.values() if each.definition == name]
    own = [each for each in own if options.only is None or each.name in options.only]
    return [*own] if own and (options.only or not matched) else [None, *own]


def plan(
    trace_set: TraceSet,
    chosen: Mapping[str, list[Workload]],
    options: Options,
    machine: Machine,
    parameters: Mapping[str, inspect.Signature | None],
    warn: Warn,
) -> list[Job]:
    """Make a job of each shape and solution. `parameters` holds the signatures of `options.solutions`, by name."""
    jobs, faults = list[Job](), Faults()
    scaled_down = trace_set.root is None and not (machine.device.is_gpu or options.full or options.shapes)
    # The interpreter would take minutes over three shapes of every built-in definition.
    smallest_only = scaled_down and not (options.containing or options.named or options.solutions)
    definitions = [trace_set.definitions[name] for name in chosen]
    unfit = {
        each.name: _unfit_definitions(options, each, parameters.get(each.name), definitions)
        for each in options.solutions
    }
    for name, workloads in chosen.items():
        definition = with_criteria(trace_set.definitions[name], options.criteria)
        found = match_kernel(definition, options.renames)
        matched, why_unmatched = (None, found) if isinstance(found, str) else (found, None)
        if scaled_down:
            workloads = _miniature(definition, workloads)
        shapes = by_shape(definition, workloads)[: 1 if smallest_only else None]
        if not shapes:
            warn(f"{name} has no workloads; --shape AXIS=N,... runs it on a shape of your choice")
        if not options.full:
            shapes = [s[:1] for s in shapes] if options.shapes else _three_shapes(definition, matched, shapes, machine)
        probed = _probed_shape(definition, shapes, machine)
        absent = {each.uuid: _why_absent(trace_set, definition, each, faults) for shape in shapes for each in shape}
        scored = _scored(trace_set, name, options, matched)
        reasons = [next(iter(inputs.values())) for inputs in absent.values() if inputs]
        if reasons and (matched or any(scored)):
            count = f"{len(reasons)} of {len(absent)}"
            warn(f"{name}: snapshots are absent for {count} chosen workloads, as in {reasons[0]}")

        # A solution's shapes follow one another, so that its process is started once.
        for solution, shape in itertools.product(scored, shapes):
            job = Job(
                definition,
                tuple(shape),
                stand_ins={each.uuid: tuple(absent[each.uuid]) for each in shape},
                root=trace_set.root and trace_set.root.absolute(),
                match=matched,
                solution=solution,
                ours_skipped=_why_ours_cannot(definition, matched, shape[0], machine) if matched else why_unmatched,
                timed=not options.check_only,
                mode=options.mode,
                thorough=options.full or bool(options.shapes),
                probed=shape is probed,
            )
            by_reason: dict[str | None, list[Workload]] = {}
            why_unfit = unfit.get(job.scored[0], {}).get(name)
            for each in shape:
                by_reason.setdefault(why_unfit or _why_skipped(job, each, machine), []).append(each)
            jobs += [replace(job, workloads=tuple(members), skipped=reason) for reason, members in by_reason.items()]
    faults.raise_any()
    return jobs
