"""A kernel launch described as data, and the ways to carry it out."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from floorline.kernels.runtime import compat
from floorline.kernels.runtime.tensor_meta import TensorMeta

_T = TypeVar("_T")

STREAM_SLOT = 3  # among the arguments of a kernel's `run`, after the grid

# Held to plan, compile and load. Triton has no lock of its own: two threads would each compile a kernel, and the copy
# that its cache drops is unloaded; or one would take a kernel that the other is still loading.
COMPILE_LOCK = threading.RLock()

# Options of every kernel. Triton 3.10 stops fusing a multiply and an add unless asked, which changes bits and speed,
# and 3.9 warns of that. They are no part of `Launch.options`: a fingerprint has their effect in the machine code.
COMMON_OPTIONS: Mapping[str, Any] = {"enable_fp_fusion": True}


def _is_descriptor(argument: Any) -> bool:
    return isinstance(getattr(argument, "base", None), TensorMeta)


_CONSTANTS: set[int] = set()  # the ids of what `constant_argument` has cached


def constant_argument(build: Callable[..., _T]) -> Callable[..., _T]:
    """Cache a function that builds a struct of constexprs for a kernel. Launches then know that struct by its id.

    Building, hashing and comparing one of 40 fields would cost each new length 150 us.
    """
    kept: list[_T] = []  # with threads, the cache may drop one of two results

    @functools.cache
    @functools.wraps(build)
    def cached(*arguments: Any) -> _T:
        kept.append(constant := build(*arguments))
        _CONSTANTS.add(id(constant))
        return constant

    return cached


@functools.cache
def _indices(*kinds: type) -> tuple[list[int], list[int], list[int]]:
    """Return which arguments of these types are pointers, which TMA descriptors, and which structs."""
    pointers = [i for i, kind in enumerate(kinds) if kind is TensorMeta]
    descriptors = [i for i, kind in enumerate(kinds) if kind.__name__ == "TensorDescriptor"]
    structs = [i for i, kind in enumerate(kinds) if kind.__module__ != "builtins" and i not in pointers + descriptors]
    return pointers, descriptors, structs


class Slots(NamedTuple):
    """What each call fills in, as pairs of an index into the arguments of `run` and the position of a tensor."""

    pointers: tuple[tuple[int, int], ...]
    tensor_maps: tuple[tuple[int, int], ...]  # until then, one holds what `compat.tensor_map_encoder` needs
    descriptors: tuple[tuple[int, int], ...]  # for a `run` that makes the tensor maps itself


class _Loaded(NamedTuple):
    """A compiled kernel on one GPU."""

    run: Callable[..., None]
    fixed: tuple[Any, ...]  # the arguments between the stream and the kernel's own
    formats: list[tuple[int, tuple[Any, ...]]]  # each tensor map's, by its descriptor's index among the values of `run`
    slots: Slots
    kept: object  # Triton unloads a kernel that nothing holds, and `variant` has ids


_LOADED: dict[tuple[Any, ...], _Loaded] = {}


@dataclass(slots=True)
class Launch:
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]  # every parameter, in order; tensors as TensorMetas, or TMA descriptors over them
    options: Mapping[str, Any]  # num_warps and the like

    def compile(self) -> Any:
        with COMPILE_LOCK, compat.without_torchs_ptxas():
            return self.compile_unlocked()

    def compile_unlocked(self) -> Any:
        """For a thread that works for the one that holds the lock."""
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
        """Return what decides the compiled kernel, by Triton's own rules but in a quarter of the time of `compile`,
        and which of the call's tensors it gets."""
        plain, others = [*self.arguments], list[Any]()
        pointers, descriptors, structs = _indices(*map(type, plain))
        for i in pointers:
            others.append(plain[i].position)
        for i in descriptors:  # Triton spells a layout out as text, so descriptors are left out and told apart here
            each, plain[i] = plain[i], None
            others += i, each.base.position, each.base.dtype, *each.block_shape, id(getattr(each, "layout", None))
        for i in structs:
            if id(plain[i]) in _CONSTANTS:
                others += i, id(plain[i])
                plain[i] = None
        return id(self.kernel), compat.specialization(self.kernel, plain), *others, *self.options.items()

    def _load(self) -> _Loaded:
        with COMPILE_LOCK:
            compiled = self.compile()
            run, fixed, formats = compat.direct_launcher(compiled)
        pointers, descriptors, slot = [], [], STREAM_SLOT + 1 + len(fixed)
        indices = [slot + i for i, each in enumerate(self.arguments) if formats and _is_descriptor(each)]
        for each in self.arguments:
            if isinstance(each, TensorMeta):
                pointers.append((slot, each.position))
            elif _is_descriptor(each):
                descriptors.append((slot, each.base.position))
                slot += 2 * len(each.shape) if formats else 0
            slot += 1
        slots = Slots((*pointers,), (*descriptors,), ()) if formats else Slots((*pointers,), (), (*descriptors,))
        return _Loaded(run, fixed, [*zip(indices, formats, strict=True)][::-1], slots, (self, compiled))

    def direct(self, like: "Launch | None" = None) -> tuple[Callable[..., None], list[Any], Slots]:
        """Compile and load now. Return `run` and its arguments, with the stream and the slots left to fill in.

        A launch whose arguments are symbols takes the kernel of one `like` it, which is loaded.
        """
        if not (loaded := _LOADED.get(key := (like or self).variant())):
            loaded = _LOADED[key] = self._load()
        values: list[Any] = [*self.grid, None, *loaded.fixed, *self.arguments]
        for i, tma_format in loaded.formats:  # from the last, since each moves those after it
            shape, strides = values[i].shape, values[i].strides
            values[i : i + 1] = (*tma_format, shape, strides, int(values[i].padding == "nan")), *shape, *strides
        return loaded.run, values, loaded.slots
