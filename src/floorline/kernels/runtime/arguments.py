"""The typed arguments of an op call. A family declares its own in `plan.py`, so this module loads without torch."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

if TYPE_CHECKING:
    from floorline.kernels.runtime.tensor_meta import TensorMeta

T = TypeVar("T", default="TensorMeta")

_SCHEMA_TYPES: dict[Any, str] = {
    T: "Tensor",
    T | None: "Tensor?",
    "torch.dtype": "ScalarType",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
    **{kind | None: f"{kind.__name__}?" for kind in (int, float)},
}


class Arguments(Generic[T]):
    """A call's tensors and options, as attributes. A subclass annotates them, and that gives the op's torch schema.

    Checks, plans and launches get `Args`, whose tensors are `TensorMeta`s. The reference gets `Args[Tensor]`. An output
    that the caller did not pass is None during the op's `check` and `output_specs`, and is there from then on.
    """

    workspace: T

    def __init__(self, names: Iterable[str], values: Iterable[Any]) -> None:
        for name, value in zip(names, values, strict=True):  # torch 2.11's Dynamo cannot follow a new `__dict__`
            setattr(self, name, value)

    @classmethod
    def schema_types(cls) -> dict[str, str]:
        """Return the type of each declared field as a torch schema spells it, base classes' fields first."""
        bases = reversed(cls.__mro__[: cls.__mro__.index(Arguments)])
        return {name: _SCHEMA_TYPES[kind] for base in bases for name, kind in base.__annotations__.items()}
