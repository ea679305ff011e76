"""What a call of a module does for its caller, kept so that another process can do the same without the module.

That is its output, and whatever it changes in its arguments: a table of shared keys, a list of routers' scores.
"""

import io
import pickle
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._layers.deferred import Deferred

Way = tuple[Any, ...]
"""The keys that lead to something from the arguments."""


def _entries(holder: Any) -> Mapping[Any, Any]:
    if isinstance(holder, Mapping):
        return holder
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    if isinstance(holder, torch.Tensor | nn.Module | types.ModuleType) or callable(holder):
        return {}
    return getattr(holder, "__dict__", {})


def _version(tensor: torch.Tensor) -> int:
    return 0 if isinstance(tensor, Deferred) or tensor.is_inference() else int(tensor._version)


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # Equal values then give equal bytes, whether or not they are one object.
        self.fast = True
        self.tensors: dict[int, tuple[int, torch.Tensor]] = {}

    def persistent_id(self, item: Any) -> int | None:
        if not isinstance(item, torch.Tensor):
            return None
        return self.tensors.setdefault(id(item), (len(self.tensors), item))[0]


class _Reader(pickle.Unpickler):
    def __init__(self, outline: bytes, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(outline))
        self.tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self.tensors[number]


class Watch:
    """A call's arguments as they are before it."""

    def __init__(self, arguments: Any) -> None:
        self.holders: dict[int, tuple[Way, Any, dict[Any, Any]]] = {}
        self.tensors: dict[int, tuple[Way, torch.Tensor, int]] = {}
        self._visit((), arguments)

    def _visit(self, way: Way, item: Any) -> None:
        if isinstance(item, torch.Tensor):
            self.tensors.setdefault(id(item), (way, item, _version(item)))
        elif id(item) not in self.holders:
            entries = dict(_entries(item))
            self.holders[id(item)] = way, item, entries
            for key, entry in entries.items():
                self._visit((*way, key), entry)

    def tensors_under(self, *keys: Any) -> list[torch.Tensor]:
        return [tensor for way, tensor, _ in self.tensors.values() if way[0] in keys]

    def effects(self, output: Any) -> tuple[bytes, list[torch.Tensor]]:
        """All but the tensors, and the tensors."""
        written = [(way, tensor) for way, tensor, version in self.tensors.values() if _version(tensor) != version]
        changed = []
        for way, holder, before in self.holders.values():
            after = _entries(holder)
            put = {key: entry for key, entry in after.items() if key not in before or before[key] is not entry}
            if (dropped := [key for key in reversed(before) if key not in after]) or put:
                changed.append((way, dropped, put))
        file = io.BytesIO()
        writer = _Writer(file)
        writer.dump((output, written, changed))
        return file.getvalue(), [tensor for _, tensor in writer.tensors.values()]


def replay(arguments: Any, outline: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    """Changes the arguments as the call did, and returns its output."""

    def at(way: Way) -> Any:
        item = arguments
        for key in way:
            item = _entries(item)[key]
        return item

    output, written, changed = _Reader(outline, tensors).load()
    for way, tensor in written:
        at(way).copy_(tensor)
    for holder, dropped, put in [(at(way), dropped, put) for way, dropped, put in changed]:
        table = holder if isinstance(holder, list) else _entries(holder)
        for key in dropped:
            del table[key]  # type: ignore[union-attr]
        for key, entry in put.items():
            if isinstance(table, list):
                table[key : key + 1] = [entry]
            else:
                table[key] = entry  # type: ignore[index]
    return output
