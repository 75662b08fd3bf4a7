"""Changes to one model's objects that do not keep it alive, and that a copy or a pickle of it does not share."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from floorline.integrations.handle import Handle


class Mark:
    """Marks a module as enabled. A copy of the module gets None in its place."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (None,)


def _class_method(model: object, name: str) -> Callable[..., Any]:
    return getattr(type(model), name).__get__(model)


def is_replaced(model: object, name: str) -> bool:
    """Return whether anything but floorline has put a method of its own on this object."""
    method = vars(model).get(name)
    if isinstance(method, Method):
        method = method.earlier
    return method is not None and getattr(method, "__func__", None) is not getattr(type(model), name)


class Method:
    """Stands in for a model's method, and calls `function(model, stock_method, *args, **kwargs)`."""

    def __init__(self, handle: Handle, model: object, name: str, function: Callable[..., Any]) -> None:
        self.handle, self.model, self.name, self.function = handle, weakref.ref(model), name, function
        self.earlier = vars(model).get(name)
        self.__signature__ = inspect.signature(getattr(model, name))  # `generate` reads that of `forward`
        self.__name__, self.__doc__ = name, getattr(model, name).__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (model := self.model()) is None:
            raise ReferenceError(f"{self.name}: its model has been deleted; keep the model, not only its method")
        stock = self.earlier or functools.partial(getattr(type(model), self.name), model)  # Dynamo cannot bind one
        return self.function(model, stock, *args, **kwargs) if self.handle.enabled else stock(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.earlier is not None:
            return _same, (self.earlier,)
        return _class_method, (self.model(), self.name)


def _same(value: object) -> object:
    return value


def replace_method(handle: Handle, model: object, name: str, function: Callable[..., Any]) -> None:
    handle.patch(model, name, Method(handle, model, name, function))
