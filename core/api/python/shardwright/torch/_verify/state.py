"""What running a model changes, kept so that each run starts alike and the user's models end as they began."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._agreement import generator_of
from .._tensors.shards import local_of
from .pair import Named, Pair

_Generator = tuple[Callable[[], Any], Callable[[Any], Any], Callable[[int], Any]]


class Randomness:
    """Every global generator that a model may draw from."""

    def __init__(self, devices: set[torch.device]) -> None:
        self.generators: list[_Generator] = [(random.getstate, random.setstate, random.seed)]
        if numpy := sys.modules.get("numpy"):
            self.generators.append((numpy.random.get_state, numpy.random.set_state, numpy.random.seed))
        own = [generator_of(one) for one in devices if one.type not in ("cpu", "meta")]
        self.generators += [(one.get_state, one.set_state, one.manual_seed) for one in (torch.default_generator, *own)]

    def get(self) -> list[Any]:
        return [get() for get, _, _ in self.generators]

    def set(self, states: list[Any]) -> None:
        for (_, put, _), state in zip(self.generators, states, strict=True):
            put(state)

    def seed(self) -> None:
        for _, _, seed in self.generators:
            seed(0)

    def mark(self) -> list[Any]:
        """It changes when anything is drawn."""
        parts = [part for state in self.get() for part in (state if isinstance(state, tuple) else [state])]
        return [part.tolist() if hasattr(part, "tolist") else part for part in parts]


class State:
    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.modules = list(dict.fromkeys(module for _, module in pair.whole_modules + pair.parallel_modules))
        self.parameters = [*pair.parameters.values(), *(one.tensor for one in pair.held_parameters())]
        self.randomness = Randomness({one.device for one in self.parameters})
        self.buffers = [
            (module, key, buffer, local_of(buffer).detach().clone())
            for module in self.modules
            for key, buffer in module._buffers.items()
            if buffer is not None and not buffer.is_meta
        ]

    def reset(self) -> None:
        self.pair.reshard()
        for parameter in self.parameters:
            parameter.grad = None
        with torch.no_grad():
            for module, key, buffer, values in self.buffers:
                module._buffers[key] = buffer
                if not torch.equal(local_of(buffer), values):
                    local_of(buffer).copy_(values)
        self.randomness.seed()
        # A weight that was cast with gradients off would be used again, and get none.
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        modes, drawn = [module.training for module in self.modules], self.randomness.get()
        gradients = [one.grad for one in self.parameters]
        # A gradient that is a view of a bucket is overwritten by the next backward pass.
        views = [local_of(one.detach()) for one in gradients if one is not None and _is_in_bucket(one)]
        values = [one.to("cpu", copy=True) for one in views]
        try:
            yield
        finally:
            self.reset()
            for view, value in zip(views, values, strict=True):
                view.copy_(value)
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient
            for module, mode in zip(self.modules, modes, strict=True):
                module.training = mode
            self.randomness.set(drawn)


def _is_in_bucket(gradient: torch.Tensor) -> bool:
    local = local_of(gradient.detach())
    return not local.is_sparse and bool(local.untyped_storage().nbytes() > local.nbytes)


@contextlib.contextmanager
def watching(
    modules: Named,
    enter: Callable[[str, Any], None] | None = None,
    leave: Callable[[str, Any], Any] | None = None,
) -> Iterator[None]:
    """`enter` sees arguments before any other hook, and `leave` the output after all, or None if the module raises."""

    def hooks(name: str, module: nn.Module) -> Iterator[Any]:
        if enter:
            yield module.register_forward_pre_hook(lambda _, *given: enter(name, given), prepend=True, with_kwargs=True)
        if leave:
            yield module.register_forward_hook(lambda _, _args, output: leave(name, output), always_call=True)

    with contextlib.ExitStack() as stack:
        for name, module in modules:
            for handle in hooks(name, module) if not isinstance(module, torch.jit.ScriptModule) else ():
                stack.enter_context(handle)
        yield


def drawing(modules: Named, randomness: Randomness, run: Callable[[], object]) -> set[str]:
    """The modules that draw random numbers in their own code."""
    found: set[str] = set()
    running: list[str] = []
    last = randomness.mark()

    def look() -> None:
        nonlocal last
        before, last = last, randomness.mark()
        if before != last:
            found.update(running[-1:])

    def enter(name: str, _given: Any) -> None:
        look()
        running.append(name)

    def leave(_name: str, _output: Any) -> None:
        look()
        running.pop()

    with watching(modules, enter, leave):
        run()
    return found
