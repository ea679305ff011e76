"""The sizes that modules keep as attributes. A family's table `live` says what each is proportional to."""

import re
from collections.abc import Container
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import nn

from ..._live.description import joined, refusal
from ..._live.joints import cannot_place
from ..._live.tables import BY_HEADS, dim_named, paths_in, table_of
from .._outline import copies_of, core_of
from .cut_layer import CutLayer

_NO_COUNT = re.compile("dim|size|width|idx|index|layer|rank|^d_")


class _OwnSizes:
    """One module's view of an object that others share, such as a config. All but its own sizes is the object's."""

    def __init__(self, shared: object) -> None:
        self.__dict__["_shared"] = shared

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_shared"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._shared, name, value)


@dataclass(frozen=True)
class Size:
    module: nn.Module
    way: list[str]
    """The attributes that lead from the module to the size."""
    value: int | list[int] | tuple[int, ...]

    def apply(self) -> None:
        for holder in copies_of(self.module):
            for name in self.way[:-1]:
                inner = getattr(holder, name)
                if not isinstance(inner, nn.Module | _OwnSizes):
                    inner = holder.__dict__[name] = _OwnSizes(inner)
                holder = core_of(inner)
            holder.__dict__[self.way[-1]] = self.value


def _share(layer: CutLayer, path: str, measure: str) -> Fraction | None:
    """How much of a measure the rank runs with. None if the module has no such thing."""
    if measure not in BY_HEADS:
        found = dim_named(layer.told, path, measure)
        return found and Fraction(layer.used_size(*found), layer.told.tensors[found[0]].shape[found[1]])
    if not layer.layer.heads:
        return None
    heads = layer.layer.heads[layer.rank]
    own, groups = Fraction(len(heads.own), heads.count), Fraction(len(heads.runs), heads.group_count)
    return {"heads": own, "groups": groups, "heads_per_group": own / groups}[measure]


def _size(layer: CutLayer, part: str, path: str, key: str, measure: str) -> Size | None:
    module = layer.outline.modules[path]
    whole: Any = module
    for name in key.split("."):
        whole = getattr(core_of(whole), name, None)
    wholes = whole if isinstance(whole, list | tuple) else [whole]
    if not measure or any(type(one) is not int for one in wholes) or (share := _share(layer, part, measure)) is None:
        return None
    # The heads are asked, so that every rank refuses alike.
    heads = layer.layer.heads
    unit = {"heads": heads[0].count, "groups": heads[0].group_count}.get(measure, 1) if heads else 1
    if any(one % unit or (one * share).denominator != 1 for one in wholes):
        raise cannot_place(layer.layer.path, f"{joined(path, key)} is {whole}, which is not like its {measure}")
    own = [int(one * share) for one in wholes]
    return Size(module, key.split("."), own[0] if type(whole) is int else type(whole)(own))


def _require_listed(layer: CutLayer, part: str, path: str, listed: Container[str]) -> None:
    """With `view(..., self.h, -1)`, a module would run on narrower heads, and no shape would show it."""
    module, heads = core_of(layer.outline.modules[path]), layer.layer.heads[0]
    if type(module).__module__.startswith(("torch.nn.", "transformers.", "peft.")):
        return
    for key, value in vars(module).items():
        is_count = type(value) is int and value > 1 and value in (heads.count, heads.group_count)
        if is_count and joined(path, key) not in listed and not _NO_COUNT.search(key):
            kind = layer.told.modules[part].kind
            works = f'in a family or a *.conventions.toml plugin, [live.{kind}] sizes.{key} = "heads", "groups" or ""'
            raise refusal(f"cannot cut {part} in a live model", f"its `{key}` is {value}, and may count heads", works)


def sizes_of(layer: CutLayer) -> list[Size]:
    found: dict[str, tuple[str, str, str, Any]] = {}
    for part in layer.told.parts_of(layer.layer.path):
        paths = [path for path in paths_in(layer.told, part) if path in layer.outline.modules]
        # A name that says which module it means wins over a bare one.
        for key, measure in sorted(table_of(layer.told, part).sizes.items(), key=lambda entry: entry[0].count(".")):
            found |= {joined(path, key): (part, path, key, measure) for path in paths}
        for path in paths if layer.layer.heads else ():
            _require_listed(layer, part, path, found)
    return [size for entry in found.values() if (size := _size(layer, *entry))]
