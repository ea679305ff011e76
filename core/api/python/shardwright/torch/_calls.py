"""Control over a module's whole call, hooks and all, with no change to its class or to its parameters' names."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

Inner = Callable[..., Any]
Outer = Callable[[Inner, tuple[Any, ...], dict[str, Any]], Any]
"""It is given what would have been called, and the arguments."""


def _through(outer: Outer, inner: Inner) -> Inner:
    @functools.wraps(inner)
    def call(*args: Any, **kwargs: Any) -> Any:
        return outer(inner, args, kwargs)

    return call


def outside_hooks(module: nn.Module, outer: Outer) -> None:
    module._call_impl = _through(outer, module._call_impl)


def inside_hooks(module: nn.Module, outer: Outer) -> None:
    module.forward = _through(outer, module.forward)


def without_cache(body: nn.Module) -> dict[str, bool]:
    """The keywords that stop a model from keeping its keys and values for a later call."""
    taken = inspect.signature(type(body).forward).parameters
    passes_on = hasattr(body, "generate") and any(one.kind is one.VAR_KEYWORD for one in taken.values())
    return {"use_cache": False} if "use_cache" in taken or passes_on else {}
