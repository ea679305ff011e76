"""A tensor that is gathered only if something computes with it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_PROPERTIES = ("dtype", "device", "shape", "ndim", "is_cuda", "is_meta", "layout")
_QUESTIONS = {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES} | {
    torch.Tensor.size,
    torch.Tensor.dim,
    torch.Tensor.numel,
    torch.Tensor.is_floating_point,
}


def _made(make: Callable[[], torch.Tensor], with_gradient: bool) -> torch.Tensor:
    with torch.set_grad_enabled(with_gradient):
        return make()


class Deferred(torch.Tensor):
    value: Callable[[], torch.Tensor]

    own: torch.Tensor
    """What this rank has of it."""

    def __new__(cls, shape: Sequence[int], own: torch.Tensor, make: Callable[[], torch.Tensor]) -> "Deferred":
        tensor: Deferred = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=own.dtype, device=own.device)
        tensor.own = own
        # What first needs it may do so without gradients.
        tensor.value = functools.cache(functools.partial(_made, make, torch.is_grad_enabled()))
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(Deferred, lambda tensor: tensor.value(), (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError(f"{function} was given a cut tensor by a way that cannot gather it")
