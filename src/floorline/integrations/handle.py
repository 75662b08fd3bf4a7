"""What every `enable` returns: which calls floorline took, which it left to the stock code, and the way back."""

import uuid
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch

__all__ = ["Handle"]

_HANDLES: weakref.WeakValueDictionary[str, "Handle"] = weakref.WeakValueDictionary()


class Handle:
    """The changes that one call of `enable` made. Leaving a `with` block undoes them, as `disable()` does.

    `served` counts the calls that went to floorline, by op. `declined` counts those left to the stock code, by
    reason. Both count decisions made in Python. So under `torch.compile` a call counts each time that it is
    traced, and in a CUDA graph when it is captured; running the compiled code or the graph adds nothing, and costs
    nothing. `print(handle)` shows both as a table.
    """

    def __init__(self) -> None:
        self.served: Counter[str] = Counter()
        self.declined: Counter[str] = Counter()
        self.enabled = True
        self._undo = ExitStack()
        self.key = uuid.uuid4().hex
        _HANDLES[self.key] = self

    def disable(self) -> None:
        """Put the stock code back. The counts stay, and a second call does nothing."""
        self.enabled = False
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        rows = [("served", *entry) for entry in self.served.most_common()]
        rows += [("declined", *entry) for entry in self.declined.most_common()]
        title = f"floorline: {'enabled' if self.enabled else 'disabled'}"
        if not rows:
            return f"{title}, no calls yet"
        width = max(len(f"{calls:,}") for _, _, calls in rows)
        return "\n".join([title, *(f"  {outcome:<8}  {calls:>{width},}  {name}" for outcome, name, calls in rows)])

    # The rest is for adapters.

    def serve(self, op: str) -> None:
        """Count a call that goes to this op."""
        _count(self.key, "served", op)

    def decline(self, reason: str) -> None:
        """Count a call that goes to the stock code. Under `torch.compile` the reason must hold no symbolic size."""
        _count(self.key, "declined", reason)

    def on_disable(self, undo: Callable[..., object], /, *args: Any) -> None:
        """Have `disable()` call `undo(*args)`. The last to be added is the first to be called."""
        self._undo.callback(undo, *args)

    def patch(self, owner: object, name: str, value: object) -> None:
        """Set an attribute until `disable()`, or until someone else sets it. The handle keeps neither object alive."""
        earlier = {name: vars(owner)[name]} if name in vars(owner) else {}
        self.on_disable(_restore, weakref.ref(owner), name, id(value), earlier)
        vars(owner)[name] = value


def _restore(alive: Callable[[], object], name: str, patched: int, earlier: dict[str, object]) -> None:
    attributes = getattr(alive(), "__dict__", {})
    if name in attributes and id(attributes[name]) == patched:
        del attributes[name]
        attributes.update(earlier)


@torch.compiler.assume_constant_result
def _count(key: str, outcome: str, name: str) -> None:
    # Dynamo runs this while it traces, and leaves it out of the graph. Were the addition traced, the count would
    # be guarded on, and every call would compile again. Its arguments must be constants, hence the key.
    if (handle := _HANDLES.get(key)) is not None:
        getattr(handle, outcome)[name] += 1
