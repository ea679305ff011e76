"""A tensor that is gathered only if something computes with it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_PROPERTIES = ("dtype", "device", "shape", "ndim", "is_cuda", "is_meta", "layout", "requires_grad")
_QUESTIONS = {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES} | {
    torch.Tensor.size,
    torch.Tensor.dim,
    torch.Tensor.numel,
    torch.Tensor.is_floating_point,
}


def _made(make: Callable[[], torch.Tensor], with_gradient: bool) -> torch.Tensor:
    with torch.set_grad_enabled(with_gradient):
        return make()


class _StandIn(torch.autograd.Function):
    """A fused kernel's own autograd function takes the stand-in as it is, so gradients must pass through that too."""

    @staticmethod
    def forward(context: Any, own: torch.Tensor, kind: type, shape: Sequence[int], value: Any) -> torch.Tensor:
        context.own, context.value = own, value
        return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=own.dtype, device=own.device)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return torch.autograd.grad(context.value(), context.own, gradient, retain_graph=True)[0], None, None, None


class Deferred(torch.Tensor):
    value: Any
    """Called, it gives the whole tensor. It is made once."""
    own: torch.Tensor
    """What this rank has of it."""

    def __new__(cls, shape: Sequence[int], own: torch.Tensor, make: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        # What first needs it may do so without gradients.
        value = functools.cache(functools.partial(_made, functools.partial(make, own), torch.is_grad_enabled()))
        tensor = _StandIn.apply(own, cls, shape, value)
        tensor.own, tensor.value = own, value
        return tensor

    @property
    def is_untouched(self) -> bool:
        return not self.value.cache_info().currsize

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(Deferred, lambda tensor: tensor.value(), (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Deferred, lambda tensor: tensor.value().detach(), (args, kwargs or {}))
        return function(*args, **kwargs)
