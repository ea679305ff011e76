"""A rank's heads, and the groups that they share: KV heads, or the keys of a recurrent layer."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from .regions import Ranges, Spec, indices, ranges_from, regions_of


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
    def groups(self) -> list[int]:
        """The group of each run."""
        return [run[0] * self.group_count // self.count for run in self.runs]

    @property
    def has_whole_groups(self) -> bool:
        return self.per_group * self.group_count == self.count


def _cut_over_tp(spec: Spec) -> tuple[int, dict[str, Any]] | None:
    return next(((dim, cut) for dim, cuts in enumerate(spec) for cut in cuts if "tp" in cut["axes"]), None)


@functools.lru_cache(maxsize=64)
def _dealt(count: int, groups: int, bundle: int, tp: int) -> tuple[Heads, ...]:
    spec = [[{"axes": ["tp"], "rounds": 1, "parts": [{"share": 1, "units": count, "leaders": 0, "bundle": bundle}]}]]
    owns = [indices(region[0]) for region in regions_of(spec, [count], {"tp": tp})]
    return tuple(
        Heads(count, groups, own, math.gcd(*Counter(h * groups // count for h in own).values())) for own in owns
    )


def heads_of(specs: list[Spec], tp: int, groups: int | None = None) -> tuple[Heads, ...]:
    """Each rank's, in a layer that computes with tensors of these specs. Empty if it cuts no heads.

    Where the parts of a fused dim take turns, each turn is a group too. `groups` serves where no spec has any.
    """
    cuts = [found[1] for spec in specs if (found := _cut_over_tp(spec))]
    parts = [(part, cut["rounds"]) for cut in cuts for part in cut.get("parts", []) if part["units"]]
    if not parts:
        return ()
    count = next((part["leaders"] for part, _ in parts if part["leaders"]), parts[0][0]["units"])
    alike = [(part, rounds) for part, rounds in parts if count in (part["leaders"], part["units"])]
    fewest = min(rounds if rounds > 1 else part["units"] for part, rounds in alike)
    has_groups = any(rounds > 1 or part["leaders"] for part, rounds in alike)
    return _dealt(count, fewest if has_groups else groups or count, alike[0][0].get("bundle", 1), tp)


def ranges_as_run(spec: Spec, shape: list[int], heads: tuple[Heads, ...], tp: int) -> tuple[Ranges, ...]:
    """For each rank, the stretches of the cut dim in the order that its module has them. Some may come twice."""
    found = _cut_over_tp(spec)
    assert found, "the tensor is cut over tp"
    dim, parts, rounds = found[0], found[1].get("parts", []), found[1].get("rounds", 1)
    held = tuple(region[dim] for region in regions_of(spec, shape, {"tp": tp}))
    has_groups = rounds > 1 or any(part["leaders"] for part in parts)
    if not heads or not has_groups or not all(heads[0].count in (part["leaders"], part["units"]) for part in parts):
        return held
    stretches = [shape[dim] * part["share"] // sum(one["share"] for one in parts) // rounds for part in parts]

    def places(number: int, run: list[int]) -> list[int]:
        per_round = parts[number]["units"] // rounds
        width = stretches[number] // per_round
        units = sorted({head * parts[number]["units"] // heads[0].count for head in run})
        starts = [u // per_round * sum(stretches) + sum(stretches[:number]) + u % per_round * width for u in units]
        return [index for start in starts for index in range(start, start + width)]

    def in_runs(own: Heads) -> Ranges:
        order = [(number, run) for number in range(len(parts)) for run in own.runs]
        if rounds > 1:
            order.sort(key=lambda pair: pair[1])
        return ranges_from(index for number, run in order for index in places(number, run))

    return tuple(
        in_runs(own) if len(set(own.groups)) < len(own.groups) else one for own, one in zip(heads, held, strict=True)
    )
