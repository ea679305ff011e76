"""Follows stand-ins through the model's own code between its modules, to learn which of them matter."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


@dataclass(frozen=True)
class Draw:
    """Random numbers, which each stage that runs the code would draw differently."""

    number: int
    op: str


def _plain(items: Iterable[Any]) -> list[torch.Tensor]:
    return [one for one in items if type(one) is torch.Tensor and one.layout is torch.strided]


class Origins(TorchDispatchMode):
    """Marks are on storages, so they follow views and writes. `need` is told of each origin that has an effect."""

    def __init__(self, need: Callable[[Any], None]) -> None:
        super().__init__()
        self.need = need
        self.marks = WeakIdKeyDictionary()
        self.draws = 0

    def mark(self, tensor: torch.Tensor, *origins: Hashable) -> None:
        self.marks[tensor.untyped_storage()] = self._of([tensor]).union(origins)

    def _of(self, tensors: Iterable[torch.Tensor]) -> frozenset[Hashable]:
        return frozenset().union(*(self.marks.get(one.untyped_storage(), ()) for one in _plain(tensors)))

    def use(self, tensors: Iterable[torch.Tensor]) -> None:
        for origin in self._of(tensors):
            self.need(origin)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = op.overloadpacket.__name__, _plain(tree_leaves((args, kwargs)))
        if name.endswith("_like") or name.startswith("new_"):
            given = []
        deciding = given if torch.Tag.data_dependent_output in op.tags else []
        if torch.Tag.dynamic_output_shape in op.tags:
            deciding = [one for one in given if not one.is_floating_point()] or given
        # A draw that only steers the code shows in the order of the calls.
        for origin in self._of(deciding):
            if not isinstance(origin, Draw):
                self.need(origin)
        origins = self._of(given)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.draws += 1
            origins |= {Draw(self.draws, name)}
        result = op(*args, **kwargs or {})
        for made in _plain(tree_leaves(result)) if origins else ():
            self.mark(made, *origins)
        return result
