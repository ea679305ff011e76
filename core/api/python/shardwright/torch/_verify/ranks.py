"""How the processes stand to each other. Every rank learns all that is measured, and so draws the same conclusions."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..._library import Error
from .._grid import device_for

T = TypeVar("T")
Axis = tuple[str, tuple[int, ...]]
"""A name, and the ranks of one group along it."""


class Processes:
    """Those that the parallel model is cut over. They go by their ranks in the default group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.own = group, dist.get_rank()
        self.all: list[int] = dist.get_process_group_ranks(group)

    def from_all(self, own: T) -> list[T]:
        found: list[Any] = [None] * len(self.all)
        dist.all_gather_object(found, own, self.group)
        return found

    def by_rank(self, own: T) -> dict[int, T]:
        return dict(zip(self.all, self.from_all(own), strict=True))

    def refuse_together(self, refusals: Iterable[Error]) -> None:
        """Raises any rank's first on all."""
        for message in self.from_all(next(map(str, refusals), None)):
            if message:
                raise Error(message)


class Ranks(Processes):
    def __init__(self, group: dist.ProcessGroup, axes: list[Axis], batch: Hashable, stage: Hashable) -> None:
        super().__init__(group)
        self.batch = self._lowest_with(batch)
        """For each rank, the lowest that was given the same inputs."""
        self.stage = self._lowest_with(stage)
        """For each rank, the lowest that holds parameters of the same names."""
        self.has_one_batch = len(set(self.batch.values())) == 1
        self.axes: dict[tuple[str, int], dict[int, tuple[int, ...]]] = {}
        """By name and size, since two meshes may use one name: each rank's group."""
        for rank, own in self.by_rank(axes).items():
            for name, ranks in own:
                self.axes.setdefault((name, len(ranks)), {})[rank] = ranks

    def _lowest_with(self, key: Hashable) -> dict[int, int]:
        lowest: dict[Hashable, int] = {}
        return {rank: lowest.setdefault(own, rank) for rank, own in self.by_rank(key).items()}

    def reduced(self, own: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        total = own.to(device_for(own.device), copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, op, self.group)
        return total

    def mean_over_batches(self, own: torch.Tensor) -> torch.Tensor:
        return own if self.has_one_batch else self.reduced(own).div_(len(self.all))

    def groupings(self) -> list[Callable[[int], Hashable]]:
        """Ways to put ranks together: along each axis, then by batch, then all."""
        return [*(groups.get for groups in self.axes.values()), self.batch.__getitem__, lambda _: 0]

    def between(self, pairs: Iterable[tuple[int, int]]) -> str | None:
        """The axes along which any of these pairs of ranks lie."""
        apart = [(a, b) for a, b in pairs if a != b]
        names = [name for (name, _), groups in self.axes.items() if any(b in groups.get(a, ()) for a, b in apart)]
        if names or not apart:
            return " and ".join(dict.fromkeys(names)) or None
        # No mesh tells of plain tensors.
        if any(self.batch[a] != self.batch[b] for a, b in apart):
            return "dp"
        return "pp" if all(self.stage[a] != self.stage[b] for a, b in apart) else None

    def among(self, ranks: Iterable[int]) -> str | None:
        return self.between(itertools.combinations(ranks, 2))
