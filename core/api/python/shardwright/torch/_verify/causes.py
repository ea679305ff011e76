"""What would explain the ranks' copies of a tensor. Nothing here communicates."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch

from .ranks import Ranks

FEWEST = 4
"""Fewer numbers than this fit too many causes by chance."""


@dataclass(frozen=True)
class Copy:
    """What one rank has of a tensor. `found` and `expected` are sketches."""

    rank: int
    name: str
    region: Hashable
    error: float
    found: torch.Tensor
    expected: torch.Tensor
    cut_over: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cause:
    kind: str
    text: str
    axis: str | None = None
    factor: float = 1
    others: tuple[str, ...] = field(default=(), compare=False)
    """What fits as well, and is less likely."""

    def __str__(self) -> str:
        return "; or ".join((self.text, *self.others))


def _grouped(copies: Iterable[Copy], key: Callable[[Copy], Hashable]) -> list[list[Copy]]:
    groups: dict[Hashable, list[Copy]] = {}
    for copy in copies:
        groups.setdefault(key(copy), []).append(copy)
    return list(groups.values())


def _total(sketches: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.stack(list(sketches)).sum(0)


def over(axis: str | None) -> str:
    return axis or "the ranks"


def on(ranks: Iterable[int]) -> str:
    listed = sorted(set(ranks))
    return f"on rank{'s' * (len(listed) > 1)} {', '.join(map(str, listed[:8]))}{' and others' * (len(listed) > 8)}"


@dataclass(frozen=True)
class Evidence:
    copies: list[Copy]
    whole: torch.Tensor
    """The sketch of all of the right tensor."""
    allowed: float
    ranks: Ranks

    @functools.cached_property
    def replicas(self) -> list[list[Copy]]:
        return _grouped(self.copies, lambda copy: copy.region)

    @functools.cached_property
    def error(self) -> float:
        """That of the tensor that the worst replica of each shard would make."""
        return math.hypot(*(max(copy.error for copy in group) for group in self.replicas))

    @property
    def wrong(self) -> list[Copy]:
        return [copy for copy in self.copies if copy.error > self.allowed / math.sqrt(len(self.replicas))]

    @property
    def is_wrong(self) -> bool:
        return self.error > self.allowed or bool(self._disagreeing(self.copies))

    def _disagreeing(self, copies: list[Copy]) -> list[tuple[int, int]]:
        # Replicas do the same sums, so they agree far better than either does with the whole model.
        return [
            (a.rank, b.rank)
            for group in _grouped(copies, lambda copy: copy.region)
            if any((copy.found - group[0].found).norm() > self.allowed / 2 for copy in group)
            for a, b in itertools.combinations(group, 2)
            if (a.found - b.found).norm() > self.allowed / 2
        ]

    def fits(self, found: torch.Tensor, expected: torch.Tensor) -> bool:
        """To within rounding, and much better than with no explanation."""
        return bool((found - expected).norm() <= min(1.5 * self.allowed, self.error / 2))

    def assembled(self, kind: Callable[[Copy], Hashable] = lambda _: 0) -> torch.Tensor:
        """The shards side by side, with the mean of replicas, summed over the kinds of copy."""
        counts = Counter((kind(copy), copy.region) for copy in self.copies)
        return _total(copy.found / counts[kind(copy), copy.region] for copy in self.copies)

    def cause(self) -> Cause | None:
        if not math.isfinite(self.error):
            return Cause("infinite", "not finite")
        # A sum that fits over one axis may fit over more, which says nothing new.
        fitting = [*self._tied(), *self._scaled(), *itertools.islice(self._unsummed(), 1)]
        return replace(fitting[0], others=tuple(one.text for one in fitting[1:])) if fitting else None

    def unmistakable_cause(self) -> Cause | None:
        """Rounding may move a gradient as far as a fault would, but not to just twice the right one."""
        cause = replace(self, allowed=self.error / 6).cause() if len(self.whole) >= 2 * FEWEST else None
        return cause if cause and cause.axis else None

    def disagreement(self) -> Cause | None:
        """Weaker than a cause, since it also holds of all that follows a fault."""
        if not (pairs := self._disagreeing(self.copies)):
            return None
        axis = self.ranks.between(pairs)
        return Cause("apart", f"a part of it is not summed over {over(axis)}: its replicas disagree", axis)

    def _tied(self) -> Iterator[Cause]:
        def use(copy: Copy) -> Hashable:
            return copy.name, self.ranks.stage[copy.rank]

        uses = _grouped(self.copies, use)
        is_replicas = len({self.ranks.batch[own[0].rank] for own in uses}) == len(uses)
        if len(uses) < 2 or is_replicas or not self.fits(self.assembled(use), self.whole):
            return
        if len({own[0].rank for own in uses}) == 1:
            names = " and ".join(own[0].name for own in uses)
            yield Cause("tied", f"a tied table, not summed over its uses: {names} are no longer one parameter")
        else:
            axis = self.ranks.among(own[0].rank for own in uses)
            yield Cause("tied", f"a tied table, not summed over {over(axis)}: each stage has only its own share", axis)

    def _scaled(self) -> Iterator[Cause]:
        wrong = self.wrong
        square = sum(float(copy.expected @ copy.expected) for copy in wrong)
        if not square or self._disagreeing(wrong):
            return
        factor = sum(float(copy.found @ copy.expected) for copy in wrong) / square
        if not factor:
            return
        times = round(max(factor, 1 / factor))
        sized = list(dict.fromkeys(name for name, size in self.ranks.axes if size == times))
        sized.sort(key=lambda name: name not in wrong[0].cut_over)
        where = "" if len(wrong) == len(self.copies) else " " + on(copy.rank for copy in wrong)
        text, exact = (f"counted {times} times", times) if factor > 1 else (f"divided by {times}", 1 / max(times, 1))

        def fits(guess: float) -> bool:
            return all(self.fits(copy.found / guess, copy.expected) for copy in wrong)

        if times > 1 and fits(exact):
            yield from (Cause("scaled", f"{text}{where}, which is the size of {axis}", axis, exact) for axis in sized)
            if not sized:
                yield Cause("scaled", f"{text}{where}", None, exact)
        elif len(self.whole) >= FEWEST and fits(factor):
            yield Cause("scaled", f"scaled by {factor:.5g}{where}", None, factor)

    def _unsummed(self) -> Iterator[Cause]:
        for together in self.ranks.groupings():
            groups = _grouped(self.copies, lambda copy: (together(copy.rank), copy.region))  # noqa: B023
            if (count := max(map(len, groups))) < 2:
                continue
            axis = self.ranks.among(copy.rank for copy in max(groups, key=len))
            sums = [(_total(copy.found for copy in group), group) for group in groups]
            if all(self.fits(total, group[0].expected) for total, group in sums):
                yield Cause("unsummed", f"not summed over {over(axis)}: the ranks' own add up to the right one", axis)
            elif all(self.fits(total / len(group), group[0].expected) for total, group in sums):
                is_own = len({self.ranks.batch[copy.rank] for copy in max(groups, key=len)}) > 1
                why = "each replica has only its own batch's" if is_own else "the ranks' own disagree"
                yield Cause("unsummed", f"not summed over {over(axis)}: {why}, and their mean is right", axis, count)
