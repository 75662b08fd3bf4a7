from collections.abc import Callable
from dataclasses import dataclass

from support.kernels import DEVICE


@dataclass(frozen=True)
class Example:
    name: str
    op: Callable
    definition: str  # whose tolerances apply
    build: Callable  # (length, seed, device) -> keyword arguments
    mutates: tuple = ()
    length: int = 5
    lenient: tuple = ()  # (argument, cause): ways of spoiling a tensor that leave this call valid

    def arguments(self, length=None, seed=0, device=DEVICE):
        return self.build(self.length if length is None else length, seed, device)
