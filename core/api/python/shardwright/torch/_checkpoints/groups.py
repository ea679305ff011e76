"""Param groups follow their parameters by name, since each stage of a pipeline may have other groups.

A *grouping* is one process's groups, each as its parameters' names. A save has each different one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from .held import Held

Grouping = list[list[str]]
Source = tuple[int, int]
"""The number of a saved grouping, and of a group in it."""


def grouping_of(groups: Sequence[Mapping[str, Any]], held: Mapping[str, Held]) -> Grouping:
    names = {id(one.tensor): name for name, one in held.items()}
    return [sorted(names[id(one)] for one in group["params"] if id(one) in names) for group in groups]


def sources_of(live: Grouping, saved: Sequence[Grouping]) -> list[dict[Source, str]]:
    """For each live group, the saved ones that its parameters were in, each with one such parameter."""
    if live in saved:
        return [{(saved.index(live), number): "".join(names[:1])} for number, names in enumerate(live)]
    places: dict[str, Source] = {}
    for part, grouping in enumerate(saved):
        for number, names in enumerate(grouping):
            for name in names:
                places.setdefault(name, (part, number))
    found = [{places[name]: name for name in reversed(names) if name in places} for names in live]
    # An empty group trains nothing, but its rate may be the one that is logged.
    is_in_order = all(number == at for at, sources in enumerate(found) for _, number in sources)
    alike = [part for part, grouping in enumerate(saved) if is_in_order and len(grouping) == len(live)]
    return [sources or {(part, at): "" for part in alike[:1]} for at, sources in enumerate(found)]
