"""The sizes that modules keep as attributes. A family's table `live` says what each is proportional to."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from .._live.description import joined, refusal
from .._live.wiring import cannot_place
from ._layers import CutLayer
from ._outline import copies_of, core_of


@dataclass(frozen=True)
class Size:
    holder: Any
    attribute: str
    value: int

    def apply(self) -> None:
        for copy in copies_of(self.holder):
            setattr(copy, self.attribute, self.value)


def _share(layer: CutLayer, path: str, measure: str) -> Fraction | None:
    """How much of a measure the rank runs with. None if the module has no such thing."""
    heads, told = layer.heads, layer.told
    if measure in ("heads", "groups", "heads_per_group"):
        if heads is None:
            return None
        own, groups = Fraction(len(heads.own), heads.count), Fraction(len(heads.runs), heads.group_count)
        return {"heads": own, "groups": groups, "heads_per_group": own / groups}[measure]
    role, dot, dim = measure.partition(".")
    if not dot:
        works = "heads, groups, heads_per_group, or a part's dim, such as q.out"
        raise refusal(f"there is no measure `{measure}`", f"the table `live.{told.modules[path].kind}` has it", works)
    part = told.modules[path].roles.get(role)
    if part is None:
        return None
    for one in [part] if "tensor" in part else told.modules[joined(path, part["path"])].roles.values():
        if dim in one.get("dims", ()):
            number = one["dims"].index(dim)
            return Fraction(layer.used_size(one["tensor"], number), told.tensors[one["tensor"]].shape[number])
    return None


def sizes_of(layer: CutLayer) -> list[Size]:
    found = []
    for path in layer.told.parts_of(layer.layer.path):
        for key, measure in layer.told.live.get(layer.told.modules[path].kind, {}).get("sizes", {}).items():
            *way, attribute = key.split(".")
            holder = layer.outline.modules.get(joined(path, ""))
            for name in way:
                holder = getattr(holder, name, None)
            whole = getattr(core_of(holder), attribute, None)
            if not measure or type(whole) is not int or (share := _share(layer, path, measure)) is None:
                continue
            if (whole * share).denominator != 1:
                raise cannot_place(layer.layer.path, f"{joined(path, key)} is {whole}, which is not like its {measure}")
            found.append(Size(holder, attribute, int(whole * share)))
    return found
