"""A rank's heads, and the groups that they share: KV heads, or the keys of a recurrent layer."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from .regions import Spec, indices, regions_of


@dataclass(frozen=True)
class Heads:
    """Modules give every group as many heads. So where a rank's groups differ in that, it runs with smaller ones."""

    count: int
    group_count: int
    own: list[int]
    per_group: int

    @property
    def runs(self) -> list[list[int]]:
        """The heads of each group that the rank runs with."""
        return [self.own[at : at + self.per_group] for at in range(0, len(self.own), self.per_group)]

    @property
    def repeats_groups(self) -> bool:
        return len(self.runs) > len({head * self.group_count // self.count for head in self.own})


def _cut_over_tp(spec: Spec) -> tuple[int, dict[str, Any]] | None:
    return next(((dim, cut) for dim, cuts in enumerate(spec) for cut in cuts if "tp" in cut["axes"]), None)


def heads_of(specs: list[Spec], tp: int, rank: int) -> Heads | None:
    """Those of the layer whose tensors have these specs. None if it has no heads."""
    parts = [part for spec in specs if (found := _cut_over_tp(spec)) for part in found[1].get("parts", [])]
    parts = [part for part in parts if part["leaders"]] or [part for part in parts if part["units"]]
    if not parts:
        return None
    count, groups = parts[0]["leaders"] or parts[0]["units"], parts[0]["units"]
    dealt = [[{"axes": ["tp"], "rounds": 1, "parts": [parts[0] | {"units": count, "leaders": 0}]}]]
    own = indices(regions_of(dealt, [count], {"tp": tp})[rank][0])
    return Heads(count, groups, own, math.gcd(*Counter(head * groups // count for head in own).values()))


def with_groups_repeated(spec: Spec, shape: list[int], heads: Heads) -> tuple[int, list[int]] | None:
    """The dim and the indices of a tensor that the rank runs with, if it holds a group that it runs twice."""
    found = _cut_over_tp(spec)
    if not heads.repeats_groups or not found or not any(part["leaders"] for part in found[1].get("parts", [])):
        return None
    dim, parts, rounds = found[0], found[1]["parts"], found[1]["rounds"]
    stretches = [shape[dim] * part["share"] // sum(one["share"] for one in parts) // rounds for part in parts]

    def places(number: int, run: list[int]) -> list[int]:
        per_round = parts[number]["units"] // rounds
        width = stretches[number] // per_round
        units = sorted({head * parts[number]["units"] // heads.count for head in run})
        starts = [u // per_round * sum(stretches) + sum(stretches[:number]) + u % per_round * width for u in units]
        return [index for start in starts for index in range(start, start + width)]

    order = [(number, run) for number in range(len(parts)) for run in heads.runs]
    if rounds > 1:
        order.sort(key=lambda pair: pair[1])
    return dim, [index for number, run in order for index in places(number, run)]
