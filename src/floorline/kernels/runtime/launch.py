"""A kernel launch described as data, and the ways to carry it out."""

import functools
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from floorline.kernels.runtime import compat
from floorline.kernels.runtime.tensor_meta import TensorMeta

# Called with the stream, the call's tensors and their addresses.
DirectLaunch = Callable[[int, Sequence[Any], list[int]], None]

# Held to plan, compile and load. Triton has no lock of its own: two threads would each compile a kernel, and the copy
# that its cache drops is unloaded; or one would take a kernel that the other is still loading.
COMPILE_LOCK = threading.RLock()

# Options of every kernel. Triton 3.10 stops fusing a multiply and an add unless asked, which changes bits and speed,
# and 3.9 warns of that. They are no part of `Launch.options`: a fingerprint has their effect in the machine code.
COMMON_OPTIONS: Mapping[str, Any] = {"enable_fp_fusion": True}


def _is_descriptor(argument: Any) -> bool:
    return isinstance(getattr(argument, "base", None), TensorMeta)


@functools.cache
def _descriptor_indices(*kinds: type) -> list[int]:
    return [i for i, kind in enumerate(kinds) if kind.__name__ == "TensorDescriptor"]


class _Loaded(NamedTuple):
    """A compiled kernel on one GPU. A slot is an index into the arguments of `run`."""

    run: Callable[..., None]
    fixed: tuple[Any, ...]  # the arguments between the stream and the kernel's own
    pointer_slots: list[int]
    descriptor_slots: list[int]
    kept: object  # Triton unloads a kernel that nothing holds


_LOADED: dict[tuple[Any, ...], _Loaded] = {}


@dataclass(slots=True)
class Launch:
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]  # every parameter, in order; tensors as TensorMetas, or TMA descriptors over them
    options: Mapping[str, Any]  # num_warps and the like

    def compile(self) -> Any:
        with COMPILE_LOCK, compat.without_torchs_ptxas():
            return self.kernel.warmup(*self.arguments, grid=self.grid, **COMMON_OPTIONS, **self.options)

    def through_triton(self, tensors: Sequence[torch.Tensor | None]) -> Callable[[], None]:
        """Return a plain `kernel[grid](...)` call: for the interpreter, and as the baseline of host time."""

        def concrete(argument: Any) -> Any:
            if _is_descriptor(argument):
                return compat.rebased(argument, concrete(argument.base))
            return tensors[argument.position] if isinstance(argument, TensorMeta) else argument

        kernel, grid, arguments = self.kernel, self.grid, [*map(concrete, self.arguments)]
        options = {**COMMON_OPTIONS, **self.options}
        return lambda: kernel[grid](*arguments, **options)

    def variant(self) -> tuple[Any, ...]:
        """Return what decides the compiled kernel, by Triton's own rules but in a quarter of the time of `compile`."""
        # Triton spells a descriptor's layout out as text, so descriptors are left out and told apart here.
        plain, tiles = [*self.arguments], list[Any]()
        for i in _descriptor_indices(*map(type, plain)):
            each, plain[i] = plain[i], None
            tiles += i, each.base.dtype, *each.block_shape, getattr(each, "layout", None)
        return id(self.kernel), compat.specialization(self.kernel, plain), *tiles, *self.options.items()

    def _loaded(self) -> _Loaded:
        if not (loaded := _LOADED.get(key := self.variant())):
            with COMPILE_LOCK:
                compiled = self.compile()
                run, fixed = compat.direct_launcher(compiled)
            slots = [*enumerate(self.arguments, len(self.grid) + 1 + len(fixed))]
            pointers = [i for i, each in slots if isinstance(each, TensorMeta)]
            descriptors = [i for i, each in slots if _is_descriptor(each)]
            loaded = _LOADED[key] = _Loaded(run, fixed, pointers, descriptors, (self.kernel, compiled))
        return loaded

    def direct(self, order: Sequence[int]) -> DirectLaunch:
        """Compile and load now, and leave only the stream and the addresses to fill in.

        `order` gives the positions of the tensors whose addresses each launch will get.
        """
        run, fixed, pointer_slots, descriptor_slots, _ = self._loaded()
        template: list[Any] = [*self.grid, None, *fixed, *self.arguments]
        sources = [*range(len(template))]  # in `template + addresses`
        for i in pointer_slots:
            sources[i] = len(template) + order.index(template[i].position)
        pick = operator.itemgetter(*sources)
        descriptors = [(i, template[i], template[i].base.position) for i in descriptor_slots]
        rebased = compat.rebased

        def launch(stream: int, tensors: Sequence[Any], addresses: list[int]) -> None:
            values = template + addresses
            values[3] = stream
            for i, descriptor, position in descriptors:
                values[i] = rebased(descriptor, tensors[position])
            run(*pick(values))

        return launch
