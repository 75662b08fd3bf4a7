"""The code of a repeated call, written out with no loop, which saves a third of what a small call costs the host.

Calls of one `Form` share their code, whatever their sizes. `t2` is the tensor at position 2, `a2` its address and `e2`
the address past its end. `print(source(form))` shows a whole function.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from floorline.kernels.runtime.gradients import Recording, failing_aliases
from floorline.kernels.runtime.launch import STREAM_SLOT, Slots

# No view, parameter or inference tensor, and not written before.
_IS_PLAIN = (
    "{0}._base is None and type({0}.grad_fn) is not CopyNode"
    " and not ({0}.is_leaf and ({0}.requires_grad or {0}.is_inference()))"
)


class Form(NamedTuple):
    """What a call's code depends on. Tensors are named by their positions among the op's."""

    op: str
    same_as: tuple[int | None, ...]  # for each position, the first that holds the same tensor, or None if it is empty
    misalignments: tuple[int, ...]  # of the given tensors' addresses, modulo 16
    first_written: int  # given tensors from this position on are checked for overlap, and have their versions raised
    allocated: tuple[int, ...] = ()
    launches: tuple[Slots, ...] | None = None  # None if `run(tensors)` allocates and computes
    recording: Recording | None = None  # if a tensor requires a gradient

    @property
    def distinct(self) -> list[int]:
        return [i for i, first in enumerate(self.same_as) if i == first]

    @property
    def given(self) -> list[int]:
        return [i for i, first in enumerate(self.same_as) if first is not None]

    @property
    def written(self) -> list[int]:
        return [i for i in self.given if i >= self.first_written]


def _names(prefix: str, numbers: Any) -> str:
    return "".join(f"{prefix}{number}, " for number in numbers)


def _guards(form: Form) -> Iterator[str]:
    """Name the tensors and their addresses, and return False if they are not of this form and `same_layout`."""
    yield f"{_names('t', range(len(form.same_as)))}= tensors"
    others = [f"t{i} is {'None' if j is None else f't{j}'} and " for i, j in enumerate(form.same_as) if i != j]
    yield f"if not ({''.join(others)}same_layout({_names('t', form.distinct)})): return False"
    for i in form.given:
        yield f"a{i} = t{i}.data_ptr()" if i in form.distinct else f"a{i} = a{form.same_as[i]}"
    offsets = dict(zip(form.given, form.misalignments, strict=True))
    rounded = (f"a{i} - {offsets[i]}" if offsets[i] else f"a{i}" for i in form.distinct)
    yield f"if ({' | '.join(rounded)}) & 15: return False"


@functools.lru_cache(1024)
def guard(form: Form) -> Callable[[Callable[..., bool], list[Any]], bool]:
    """Return `fits(same_layout, tensors)`, which makes the tests that a call of this form starts with."""
    names: dict[str, Any] = {}
    exec("\n    ".join(["def fits(same_layout, tensors):", *_guards(form), "return True"]), names)
    return names["fits"]


def _writes(form: Form) -> Iterator[str]:
    """Look closer only if a written tensor's span of addresses meets another tensor's."""
    written = [form.same_as[i] for i in form.written]
    if pairs := [(i, j) for i in form.distinct for j in form.distinct if j < i and (i in written or j in written)]:
        yield from (f"e{i} = a{i} + spans[{i}]" for i in form.distinct)
        meet = " or ".join(f"a{i} < e{j} and a{j} < e{i}" for i, j in pairs)
        yield f"if {meet}:"
        yield "    if not check_overlap: return False"
        yield f"    check_overlap({_names('a', form.given)})"
    yield f"increment_versions(({_names('t', form.written)}))"


def _launches(form: Form, launches: tuple[Slots, ...]) -> Iterator[str]:
    for i in form.allocated:
        yield f"tensors[{i}] = t{i} = empty(*layout{i})"
        yield f"a{i} = t{i}.data_ptr()"
    yield "stream = current_stream(index)"
    for n, slots in enumerate(launches):
        yield f"values = [*values{n}]"
        yield f"values[{STREAM_SLOT}] = stream"
        yield from (f"values[{slot}] = a{i}" for slot, i in slots.pointers)
        yield from (f"values[{slot}] = encode(a{i}, *values[{slot}])" for slot, i in slots.tensor_maps)
        yield from (f"values[{slot}] = rebased(values[{slot}], t{i})" for slot, i in slots.descriptors)
        yield f"run{n}(*values)"


def _record(recording: Recording) -> Iterator[str]:
    """Do what `gradients.record` does in half its time, unless a written tensor needs more than a first `copy_`."""
    allocated, written, sources = recording
    yield "if not grad_enabled(): return True"
    yield f"if {' and '.join(_IS_PLAIN.format(f't{i}') for i in written) or True}:"
    yield "    try:"
    yield f"        {_names('r', allocated + written + sources)}= aliases({_names('t', allocated + written + sources)})"
    yield from (f"        tensors[{i}] = r{i}" for i in allocated)
    yield from (f"        t{i}.copy_(r{i})" for i in written)
    yield "        return True"
    yield "    except RuntimeError: pass"
    if not allocated:
        yield "elif is_recorded(recording, tensors): return True"
    yield "record(op, recording, tensors)"


def source(form: Form) -> str:
    """Return a function `bind` that takes a layout's values, and gives the `CachedLaunch` for it."""
    body, parameters = [*_guards(form)], "same_layout, spans, check_overlap, "
    if form.launches is not None:
        parameters += f"index, encode, {_names('layout', form.allocated)}"
        parameters += "".join(f"run{n}, values{n}, " for n in range(len(form.launches)))
        body += [
            "if current_device() != index or not thread.has_context:",
            "    return on_device(index, call, tensors)",
        ]
    else:
        parameters += "run"
    if form.written:
        body += _writes(form)
    if form.launches is None:
        body += ["run(tensors)", *(f"t{i} = tensors[{i}]" for i in form.allocated)]
    else:
        body += _launches(form, form.launches)
    if form.recording:
        body += _record(form.recording)
    lines = "".join(f"        {line}\n" for line in body)
    return f"def bind({parameters}):\n    def call(tensors):\n{lines}        return True\n    return call\n"


def binders(**functions: Any) -> Callable[[Form], Callable[..., Any]]:
    """Return a cache of each form's compiled `bind`, in which the code's global names are these."""

    @functools.lru_cache(1024)
    def binder(form: Form) -> Callable[..., Any]:
        names = {**functions, "op": form.op, "recording": form.recording}
        if form.recording:
            names["aliases"] = failing_aliases(form.op, sum(map(len, form.recording)))
        exec(compile(source(form), f"<call of {form.op}>", "exec"), names)
        return names["bind"]

    return binder
