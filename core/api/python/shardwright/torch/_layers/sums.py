"""A partial sum whose reduction waits, so that it may be scattered, or share a collective with another."""

from typing import Any

import torch
from torch.nn import functional

from .collectives import Group, all_reduce
from .deferred import Deferred


class Sum(Deferred):
    """It goes on waiting through a reshape and a dropout. Anything else reduces it, and two that are added, as one."""

    group: Group
    has_complete_gradient: bool
    dropout: Any = None

    @classmethod
    def of(cls, partial: torch.Tensor, group: Group, has_complete_gradient: bool = False, dropout: Any = None) -> "Sum":
        def whole(own: torch.Tensor) -> torch.Tensor:
            total = all_reduce(own, group, has_complete_gradient)
            return dropout(total) if dropout else total

        made: Sum = cls(partial.shape, partial, whole)
        made.group, made.has_complete_gradient, made.dropout = group, has_complete_gradient, dropout
        return made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def waits(x: object) -> bool:
            return isinstance(x, Sum) and x.is_untouched and not x.dropout

        if args and waits(args[0]):
            first, rest = args[0], args[1:]
            how = first.group, first.has_complete_gradient
            if function in (torch.Tensor.view, torch.Tensor.reshape):
                return cls.of(function(first.own, *rest, **kwargs or {}), *how)
            if function is functional.dropout and not (kwargs or {}).get("inplace"):
                return cls.of(first.own, *how, lambda total: function(total, *rest, **kwargs or {}))
            if function in (torch.Tensor.add, torch.Tensor.__add__, torch.add) and rest and waits(rest[0]):
                total = function(first.own, rest[0].own, **kwargs or {})
                return all_reduce(total, first.group, first.has_complete_gradient and rest[0].has_complete_gradient)
        return super().__torch_function__(function, types, args, kwargs)
