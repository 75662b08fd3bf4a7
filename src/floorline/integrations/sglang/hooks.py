"""What a part of the plugin is made of: hooks on SGLang's functions, which serve a call or hand it back."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled

from floorline.integrations.handle import Handle

CALLS = Handle()  # this process's counts


class Declined(Exception):
    """Raised with the reason, before anything is written, to leave a call to SGLang."""


class Hook(NamedTuple):
    target: str  # the dotted path of a function or method
    parameters: tuple[str, ...]  # those that the target must have, since one more could be an option that we drop
    around: Callable[..., Any]  # takes the target, and then its arguments

    def fault(self) -> str | None:
        """Return why the installed SGLang cannot take this hook, or None. This imports the target's module."""
        found = _parameters(pkgutil.resolve_name(self.target))
        return None if found == self.parameters else f"{self.target} takes ({', '.join(found)})"


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def around(target: str) -> Callable[[Callable[..., Any]], Hook]:
    """Make a hook of a function that takes the target, and then the target's own parameters."""
    return lambda function: Hook(target, _parameters(function)[1:], function)


def instead_of(target: str, op: str) -> Callable[[Callable[..., Any]], Hook]:
    """Make a hook of a function with the target's parameters, whose calls count as served by `op`.

    The target runs if the function raises `Declined`, or if an op refuses its arguments, which is before it writes.
    """

    def hook(serve: Callable[..., Any]) -> Hook:
        def call(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # the choice by size would make a graph for each
                CALLS.decline(f"{op}: torch.compile")
                return stock(*args, **kwargs)
            try:
                decline_if(is_batch_invariant_mode_enabled(), "batch-invariant mode")  # our plans follow the batch
                result = serve(*args, **kwargs)
            except Declined as reason:
                CALLS.decline(f"{op}: {reason}")
            except (TypeError, ValueError) as error:  # counted by the argument's name, as sizes would never repeat
                CALLS.decline(f"{op}: refused {str(error).partition(':')[0]}")
            else:
                CALLS.serve(op)
                return result
            return stock(*args, **kwargs)

        return Hook(target, _parameters(serve), call)

    return hook


def decline_if(condition: object, reason: str) -> None:
    if condition:
        raise Declined(reason)
