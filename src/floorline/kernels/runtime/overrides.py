"""Settings that hold for the op calls inside a `with` block, in this thread or task alone."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, get_args

from floorline.hardware.device import Device

Implementation = Literal["reference", "triton", "hopper"]


class Overrides(NamedTuple):
    implementation: str | None = None
    plan: Any = None
    observer: Callable[[Any], None] | None = None  # gets each PlannedCall
    dry: bool = False  # check and plan, but launch nothing
    device: Device | None = None  # plan for this device, whichever the tensors are on
    overlap: bool = True  # a call's first kernel may start before the one before it has ended


OVERRIDES: ContextVar[Overrides | None] = ContextVar("floorline_overrides", default=None)


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    token = OVERRIDES.set((OVERRIDES.get() or Overrides())._replace(**changes))
    try:
        yield
    finally:
        OVERRIDES.reset(token)


def ordinary_launches() -> contextlib.AbstractContextManager[None]:
    """Have each op call in a `with` block start only once the kernel before has left every SM."""
    return override(overlap=False)


def use(implementation: Implementation) -> contextlib.AbstractContextManager[None]:
    """Pin one implementation for the op calls in a `with` block. An op that cannot run it raises RuntimeError.

    `reference` is plain torch and runs anywhere; `triton` needs SM80 or newer, or TRITON_INTERPRET=1; `hopper` needs
    SM90. The pin belongs to the calling thread. Enter the block outside any function given to `torch.compile`.
    """
    if implementation not in (known := get_args(Implementation)):
        raise ValueError(f"implementation: must be one of {', '.join(known)}, got {implementation!r}")
    return override(implementation=implementation)
