"""What a family's `cases.py` is made of: how to build inputs, and what is timed on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from floorline.kernels import registry
from floorline.kernels.runtime.overrides import override
from floorline.kernels.spec_types import Axes, Builtin, Signature
from floorline.kernels.spec_types import Shapes as Shapes

Inputs = Mapping[str, Any]  # by the signature's names
Outputs = Mapping[str, torch.Tensor]
Harden = Callable[[Inputs, torch.Generator], Mapping[str, torch.Tensor]]  # new values for some of the built inputs


@dataclass(frozen=True)
class Prepared:
    """A candidate, ready to run on one set of input tensors. Only `call` is timed."""

    call: Callable[[], Any]  # returns the outputs in the signature's order
    reset: Callable[[], object] | None = None  # before each call: refreshes private copies of the inputs
    finish: Callable[[Any], Any] | None = None  # brings what `call` returned into the signature's layout and units
    slack: float = 1.0  # multiplies the tolerances, for a peer that computes in a narrower format than the definition's

    def pinned(self, **overrides: Any) -> "Prepared":
        """Return a copy whose call runs under `override(**overrides)`, which fixes an implementation or a plan."""

        def call() -> Any:
            with override(**overrides):
                return self.call()

        return replace(self, call=call)


@dataclass(frozen=True)
class Peer:
    """Something to time on a case's inputs: another library's kernel, or a variant of ours."""

    name: str
    prepare: Callable[[Inputs], Prepared]
    package: str | None = None  # the module that must be installed; `prepare` imports it
    distribution: str | None = None  # pip's name for `package`, where the two differ
    install: str = field(default="", kw_only=True)  # how to get `package`, in the version of the recorded runs
    on_cpu: bool = False
    compiles: bool = False  # anew for each shape and process, which its host cost is not worth
    dtypes: tuple[str, ...] | None = field(default=None, kw_only=True)  # of the first input; None for any
    suits: Callable[[Axes], bool] = lambda axes: True  # the shapes at which it is worth timing

    @property
    def absence(self) -> str:
        """What to tell a user who lacks `package`."""
        return f"{self.package} is not installed" + (f": {self.install}" if self.install else "")


@dataclass(frozen=True)
class Case:
    """All that `bench` and the tests need to run one signature."""

    build: Callable[[Shapes, torch.Generator], dict[str, torch.Tensor]]  # realistic values, before any dtype cast
    reference: Callable[..., Any]  # takes inputs by name; returns unrounded outputs
    ours: Callable[[Inputs], Callable[[], Any]]  # binds the public op, so that host cost is the op's alone
    peers: tuple[Peer, ...]
    variants: tuple[Peer, ...] = ()  # other ways to call our op, shown but not scored
    host_baseline: Callable[..., Any] | None = None  # like `reference`; timed once on the CPU, and only shown
    # (inputs, outputs, the reference's) -> a fault or None, for each output that has several right answers
    check_outputs: Callable[[Inputs, Outputs, Outputs], Mapping[str, str | None]] | None = None
    # Like `reference`, for an op with one output: some indices into it, and the values that belong there
    sample: Callable[..., tuple[tuple[torch.Tensor, ...], torch.Tensor]] | None = None
    hard: Mapping[str, Harden] = field(default_factory=dict)  # by the name that a failure gives; see `hard_inputs.py`


def on_new_inputs(inputs: Inputs, convert: Callable[[], object], *, converted: bool = False) -> Callable[[], None]:
    """Make a `reset` for copies that `call` only reads. It does nothing until the inputs are written to again."""

    def versions() -> list[int]:
        return [value._version for value in inputs.values() if isinstance(value, torch.Tensor)]

    seen = versions() if converted else None

    def reset() -> None:
        nonlocal seen
        if seen != (now := versions()):
            convert()
            seen = now

    return reset


def case_of(signature: Signature) -> Case:
    return registry.module(signature.family, "cases").CASES[signature.name]


def normal(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randn(shape, generator=generator, device=generator.device)


def uniform(shape: tuple[int, ...], low: float, high: float, generator: torch.Generator) -> torch.Tensor:
    return low + (high - low) * torch.rand(shape, generator=generator, device=generator.device)


def with_unsigned_bytes(inputs: Inputs) -> Inputs:
    """View int8 inputs as uint8, which flashinfer-bench lacks: its definitions hold packed bytes as int8."""
    signed = {name for name, value in inputs.items() if getattr(value, "dtype", None) == torch.int8}
    return {name: value.view(torch.uint8) if name in signed else value for name, value in inputs.items()}


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, "float4_e2m1fn_x2" if name == "float4_e2m1" else name)


def build_inputs(builtin: Builtin, axes: Axes, generator: torch.Generator) -> dict[str, Any]:
    """Build a built-in definition's inputs, on the generator's device. `axes` may override its constants too."""
    values = case_of(builtin.signature).build(builtin.signature.shapes({**builtin.constants, **axes}), generator)
    return {name: value.to(torch_dtype(builtin.dtypes[name])) for name, value in values.items()} | dict(builtin.scalars)


def meta_inputs(builtin: Builtin, axes: Axes) -> dict[str, Any]:
    """Make a built-in definition's inputs as meta tensors, for planning and compiling."""
    shapes = builtin.signature.shapes({**builtin.constants, **axes})
    return {
        t.name: torch.empty(shapes[t.name], dtype=torch_dtype(builtin.dtypes[t.name]), device="meta")
        for t in builtin.signature.inputs
        if t.axes is not None
    } | dict(builtin.scalars)


def compiled_peer(function: Callable[..., Any], name: str = "torch.compile", **settings: Any) -> Peer:
    """Make a peer of `function` under torch.compile with these settings, specialised to each shape."""

    def prepare(inputs: Inputs) -> Prepared:
        compiled = torch.compile(function, dynamic=False, fullgraph=True, **settings)
        # One graph per shape and mode; past the default limit of 8, Dynamo would refuse to make more.
        with torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=4096):
            compiled(**inputs)
        return Prepared(lambda: compiled(**inputs))

    return Peer(name, prepare, compiles=True)


def compiled_peers(function: Callable[..., Any]) -> tuple[Peer, ...]:
    """Make two peers of `function` under torch.compile: one by its heuristics, and one autotuned."""
    tuned = compiled_peer(function, "torch.compile autotuned", mode="max-autotune-no-cudagraphs")
    return compiled_peer(function, mode="default"), tuned
