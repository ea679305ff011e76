"""A family's `live` tables: what the modules of each kind of layer do that its steps do not show (docs/families.md)."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from .._library import Error
from .description import Description, joined
from .regions import dims_cut

BY_HEADS = ("heads", "groups", "heads_per_group")


@dataclass(frozen=True)
class Table:
    """A measure is one of BY_HEADS, or a part's dim, such as `q.out`. A form has one for a dim, and "" for others."""

    groups: str = ""
    """The layer's attribute that counts its groups, for a layer that takes them from another."""
    sizes: dict[str, str] = field(default_factory=dict)
    """By attribute, the measure that it is proportional to."""
    buffers: dict[str, list[str]] = field(default_factory=dict)
    """By attribute, the form of a tensor that the module keeps whole."""
    inputs: dict[str, list[str]] = field(default_factory=dict)
    """By argument, the form of a tensor that the module is given whole."""
    results: dict[str, list[str]] = field(default_factory=dict)
    """By the flag that asks for it, the form of a further result."""
    result_index: int = 1
    """Where that is among the module's results."""
    sets: dict[str, Any] = field(default_factory=dict)
    """The values that attributes have while the module runs."""
    needs: dict[str, Any] = field(default_factory=dict)
    """The values that attributes must have for it to be cut."""
    reads: list[str] = field(default_factory=list)
    """The parts whose weights it uses without calling them."""
    gives: str = ""
    """Of a layer that is no module, the parameter whose module gives its result."""
    whole_groups: bool = False
    """It cannot run with some of a group's heads."""
    runs_whole: bool = False
    """It cannot be cut, so its weights are gathered for it."""
    may_run_whole: bool = False
    """The same, but only where it would be refused."""
    arguments: list[str] = field(default_factory=list)
    """Of a stack of experts, what its module is called with."""
    counts: list[str] = field(default_factory=list)
    """Of a stack of experts, the attributes that count them."""
    width_multiple: int = 0
    """Of a stack of experts, what its kernels need the width to be a multiple of."""
    origins: dict[str, str] = field(default_factory=dict)
    """The host adds the file and line of each key."""


def _hint(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), 1)
    return f"`{nearest[0]}`, perhaps" if nearest else ", ".join(known)


def _measure_fault(measure: object) -> str:
    if isinstance(measure, str) and (measure in ("", *BY_HEADS) or all(measure.partition("."))):
        return ""
    return f"there is no measure `{measure}`\n  works: {', '.join(BY_HEADS)}, or a part's dim, such as q.out"


def _form_fault(form: object) -> str:
    if not isinstance(form, list) or sum(map(bool, form)) != bool(form) or "heads_per_group" in form:
        return 'it is no form\n  works: a measure for one dim and "" for each other, such as ["", "heads", ""]'
    return next(filter(None, map(_measure_fault, form)), "")


_FAULTS: dict[str, Callable[[object], str]] = {"sizes": _measure_fault} | dict.fromkeys(
    ("buffers", "inputs", "results"), _form_fault
)


def _wrong(told: Description, kind: str, key: str, fault: str) -> Error:
    return Error(f"cannot read `live.{kind}.{key}`\n  where: {told.live[kind]['origins'][key]}\n  why: {fault}")


def check_tables(told: Description) -> None:
    known = {one.name: type(getattr(Table(), one.name)) for one in fields(Table)}
    for kind, table in told.live.items():
        for key, value in table.items():
            if key not in known:
                raise _wrong(told, kind, key, f"there is no such key\n  works: {_hint(key, list(known)[:-1])}")
            if not isinstance(value, known[key]):
                raise _wrong(told, kind, key, f"it is no {known[key].__name__.replace('dict', 'table')}")
            for name, entry in value.items() if key in _FAULTS else ():
                if fault := _FAULTS[key](entry):
                    raise _wrong(told, kind, f"{key}.{name}", fault)


def table_of(told: Description, path: str) -> Table:
    return Table(**told.live.get(told.modules[path].kind, {}))


def dim_named(told: Description, path: str, measure: str) -> tuple[str, int] | None:
    """The tensor and the dim that a measure such as `q.out` stands for. None if the module has no such part."""
    role, _, dim = measure.partition(".")
    part = told.modules[path].roles.get(role)
    if part is None or not dim:
        return None
    roles = [part] if "tensor" in part else told.modules[joined(path, part["path"])].roles.values()
    for one in roles:
        if dim in one.get("dims", ()):
            return one["tensor"], one["dims"].index(dim)
    dims = dict.fromkeys(name for one in roles for name in one.get("dims", ()))
    kind = told.modules[path].kind
    key = next(
        f"{key}.{name}"
        for key in _FAULTS
        for name, entry in told.live[kind].get(key, {}).items()
        if measure in (entry if isinstance(entry, list) else [entry])
    )
    raise _wrong(told, kind, key, f"its part `{role}` has no dim `{dim}`\n  works: {_hint(dim, dims)}")


def paths_in(told: Description, path: str) -> list[str]:
    """The modules that compute as the one at `path`: those from the parent of each cut part or tensor up to it.

    The parent of most comes first, such as `attention.self` of `attention.self.query`.
    """
    top, parents = joined(path, ""), Counter[str]()
    for role in told.modules[path].roles.values():
        own = joined(path, role["path"])
        names = [role["tensor"]] if "tensor" in role else told.tensors_of(own) if own in told.modules else []
        if any(dims_cut(told.tensors[name].spec, "tp") for name in names):
            parents[own.rpartition(".")[0]] += 1
    found = [parent for parent, _ in parents.most_common()]
    found += [one[:at] for one in parents for at in range(len(top), len(one)) if one[at] == "."]
    return [one for one in dict.fromkeys([*found, path]) if one != top or top == path]
