"""The path from a public op's arguments to its kernels.

The first call with a given layout (shapes, strides, dtypes, devices, alignment, options) checks it, plans and compiles.
Later ones look that work up, allocate, and hand addresses to the driver. A layout that differs from earlier ones only
in its sizes may get that work from a formula. Under torch.compile or a dispatch mode, the call goes through a
registered custom op that writes into its outputs and takes the same path when it runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from floorline.kernels.runtime import compat, gradients
from floorline.kernels.runtime.cached_launch import CachedLaunch, launch_parts
from floorline.kernels.runtime.compat import dispatch_modes, in_forward_ad
from floorline.kernels.runtime.contract import A, OpContract, Tensors
from floorline.kernels.runtime.formulas import Formulas
from floorline.kernels.runtime.launch import COMPILE_LOCK
from floorline.kernels.runtime.overrides import OVERRIDES, Overrides
from floorline.kernels.runtime.planned_call import plan_call

# Cached per op. A layout that was dropped is checked and planned again, but not compiled again.
MAX_SHAPES = 4096
MAX_LAYOUTS_PER_SHAPE = 32

REGISTERED: dict[str, "Op[Any]"] = {}  # by the name that torch's dispatcher shows, such as "floorline::gemm"
_NO_OVERRIDES = Overrides()
_LIBRARY = torch.library.Library("floorline", "FRAGMENT")


def split_out(out: Any, count: int) -> tuple[Any, ...]:
    """Return `out=` as one entry per output: a lone tensor is the first, and None means that it is to be allocated."""
    given = tuple(out) if isinstance(out, tuple | list) else (out,)
    if len(given) > count:
        raise ValueError(f"out: this op has {count} outputs, got {len(given)} tensors")
    return given + (None,) * (count - len(given))


class Op(OpContract[A]):
    """A contract that can be called, and is registered with torch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._cache: dict[tuple[Any, ...], list[CachedLaunch]] = {}
        self._formulas: dict[tuple[Any, ...], Formulas] = {}  # by overrides and options
        parameters = [
            *(f"{kind} {name}" for name, kind in self.inputs.items()),
            *(f"Tensor(a{i}!)? {name}" for i, name in enumerate(self.names[len(self.inputs) :])),
            *(f"{kind} {name}" for name, kind in self.options.items()),
        ]

        qualified = f"floorline::{self.name}"
        _LIBRARY.define(f"{self.name}({', '.join(parameters)}) -> ()")
        _LIBRARY.impl(self.name, self._backend_kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, self._autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(qualified, lambda *arguments: None)
        self._custom_op = getattr(torch.ops.floorline, self.name).default
        REGISTERED[qualified] = self

    def __call__(self, tensors: Tensors, options: tuple[Any, ...], dispatched: bool = False) -> Tensors:
        """Run the op, and return `tensors`, which follows `self.names`, with the outputs filled in."""
        if not dispatched and (is_compiling() or dispatch_modes()):
            return self._trace(tensors, options)
        if in_forward_ad():
            gradients.refuse_tangents(self.name, tensors)
        overrides = OVERRIDES.get()
        key: tuple[Any, ...]
        try:  # with the second size, a cache that grows by a token is not tried against all its earlier lengths
            key = (overrides, options, tensors[0].numel(), tensors[1] is None or tensors[1].numel())
            cached = self._cache.get(key, ())
        except (AttributeError, TypeError):  # not a tensor, or an unhashable option: the checks will name it
            key, cached = (), ()
        for launch in cached:
            if launch(tensors):
                return tensors

        if not dispatched and compat.is_tracing():  # the guards see the tracer, so no cached launch has run
            return self._trace(tensors, options)
        formulas = self._formulas.get(key[:2])
        if (derived := formulas and formulas.derive(tensors)) and derived(tensors):
            self._keep(key, derived, cached)
            return tensors
        overrides = overrides or _NO_OVERRIDES
        with COMPILE_LOCK:
            call = plan_call(self, tensors, options, overrides)
            parts = launch_parts(call, options, dry=overrides.dry)
            launch = parts.bind()
            if key and call.cacheable and parts.form.launches and not (derived or overrides.observer):
                if len(self._formulas) >= MAX_SHAPES:
                    self._formulas.clear()
                self._formulas.setdefault(key[:2], Formulas()).learn(call, parts, options, overrides)
        if overrides.observer:
            overrides.observer(call)
        elif key and call.cacheable:
            self._keep(key, launch, cached)
        if not launch(tensors):
            raise RuntimeError(f"{self.name}: a tensor's layout changed during the call")
        return tensors

    def _keep(self, key: tuple[Any, ...], launch: CachedLaunch, others: Sequence[CachedLaunch]) -> None:
        if len(self._cache) >= MAX_SHAPES:
            self._cache.clear()
        # Newest first: a model's other layers are about to make the same call.
        self._cache[key] = [launch, *others[: MAX_LAYOUTS_PER_SHAPE - 1]]

    def _trace(self, tensors: Tensors, options: tuple[Any, ...]) -> Tensors:
        for position, spec in enumerate(self.output_specs(self.bind(tensors, options)), len(self.inputs)):
            if spec is not None and tensors[position] is None:
                shape, dtype = spec
                tensors[position] = torch.empty(shape, dtype=dtype, device=tensors[0].device)
        self._custom_op(*tensors, *options)
        return tensors

    def _dispatched(self, arguments: tuple[Any, ...]) -> None:
        self([*arguments[: len(self.names)]], arguments[len(self.names) :], True)

    def _backend_kernel(self, *arguments: Any) -> None:
        if not torch.is_grad_enabled():
            return self._dispatched(arguments)
        with torch.no_grad():  # `_autograd_kernel` does the recording
            return self._dispatched(arguments)

    def _autograd_kernel(self, keys: Any, *arguments: Any) -> None:
        """Record the writes here and not in `_trace`, so that an exported graph needs nothing but the op's call."""
        if compat.only_backend_is_left(keys):  # as in compiled code, which is spared a second dispatch
            return self._dispatched(arguments)
        with compat.below_autograd():
            self._custom_op(*arguments)
        if torch.is_grad_enabled():
            gradients.record_traced(self.name, arguments[: len(self.names)], len(self.inputs))
