"""What a running module computes with in place of a distributed parameter, and how its gradient is made complete."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from ..._live.experts import Padding
from ..._live.joints import Cut, Use
from ..._live.regions import indices
from .collectives import Group, all_gather, sliced


@dataclass(eq=False)
class Weight:
    """A tensor of a layer that tp cuts."""

    shape: list[int]
    cut: Cut | None
    use: Use
    is_complete: bool
    """It is replicated, and each rank computes all of its gradient."""
    rows: tuple[int, torch.Tensor] | None = None
    """A dim of the shard, and the indices that the module runs with, where it runs some twice."""
    padding: Padding | None = None

    @property
    def is_summed(self) -> bool:
        return bool(_shared_indices(self.cut)) if self.cut else not self.is_complete

    def as_used(self, shard: torch.Tensor, group: Group) -> torch.Tensor:
        """If it `is_summed`, the shard has been through `summing`."""
        if self.cut and not self.is_summed and shard.requires_grad:
            shard = scaled_gradient(shard, 1 / group.size())
        if self.use.gathers and self.cut:
            shard = all_gather(shard, self.cut, group, has_complete_gradient=False)
        if self.use.takes:
            shard = sliced(shard, self.use.takes.dim, self.use.takes.ranges[group.rank()])
        if self.rows and not self.use.gathers:
            shard = shard.index_select(self.rows[0], self.rows[1].to(shard.device))
        if self.padding:
            shard = _padded(shard, self.padding)
        return as_addend(shard, group) if self.use.is_addend else shard


def _padded(shard: torch.Tensor, padding: Padding) -> torch.Tensor:
    dim, size = padding.dim, shard.shape[padding.dim]
    if (missing := (padding.size_for(size) - size) // padding.runs) == 0:
        return shard
    ends = [0, 0] * (shard.dim() - 1 - dim) + [0, missing]
    return torch.nn.functional.pad(shard.unflatten(dim, (padding.runs, -1)), ends).flatten(dim, dim + 1)


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, factor: float) -> torch.Tensor:
        context.factor = factor
        return x.detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * context.factor, None


def scaled_gradient(x: torch.Tensor, factor: float) -> torch.Tensor:
    return _ScaledGradient.apply(x, factor)


class _Addend(torch.autograd.Function):
    """The first rank alone adds it. Every rank gets the same gradient, so none need be sent."""

    @staticmethod
    def forward(context: Any, bias: torch.Tensor, group: Group) -> torch.Tensor:
        context.ranks = group.size()
        return bias.clone() if group.rank() == 0 else torch.zeros_like(bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient / context.ranks, None


def as_addend(whole: torch.Tensor, group: Group) -> torch.Tensor:
    return _Addend.apply(whole, group)


@functools.lru_cache(maxsize=256)
def _shared_indices(cut: Cut) -> list[int]:
    holders = Counter(index for ranges in cut.ranges for index in indices(ranges))
    return sorted(index for index, count in holders.items() if count > 1)


@functools.lru_cache(maxsize=256)
def _shared_places(cut: Cut, rank: int, device: torch.device) -> torch.Tensor:
    """Two rows: where a rank's shared indices lie in its shard, and where among all that are shared."""
    among = {index: place for place, index in enumerate(_shared_indices(cut))}
    pairs = [(own, among[index]) for own, index in enumerate(indices(cut.ranges[rank])) if index in among]
    return torch.tensor(pairs, dtype=torch.int64, device=device).reshape(-1, 2).T


class _Summing(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, cuts: list[Cut | None], group: Group, *shards: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.cuts, context.group = cuts, group
        context.set_materialize_grads(False)
        return tuple(shard.detach() for shard in shards)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        group = context.group
        scaled = [None if one is None else one / group.size() for one in gradients]
        own = [(gradient, cut) for gradient, cut in zip(scaled, context.cuts, strict=True) if gradient is not None]
        shared = []
        for gradient, cut in own:
            if cut:
                mine, among = _shared_places(cut, group.rank(), gradient.device)
                shape = [len(_shared_indices(cut)) if d == cut.dim else size for d, size in enumerate(gradient.shape)]
                gradient = gradient.new_zeros(shape).index_copy_(cut.dim, among, gradient.index_select(cut.dim, mine))
            shared.append(gradient)
        if shared:
            bucket = torch.cat([one.flatten() for one in shared])
            dist.all_reduce(bucket, group=group)
            for (gradient, cut), sent, total in zip(
                own, shared, bucket.split([s.numel() for s in shared]), strict=True
            ):
                total = total.view(sent.shape).to(gradient.dtype)
                if cut:
                    mine, among = _shared_places(cut, group.rank(), gradient.device)
                    gradient.index_copy_(cut.dim, mine, total.index_select(cut.dim, among))
                else:
                    gradient.copy_(total)
        return None, None, *scaled


def summing(shards: list[torch.Tensor], cuts: list[Cut | None], group: Group) -> tuple[torch.Tensor, ...]:
    """The same shards. Going back, one all-reduce sums the gradients of all elements that several ranks hold."""
    return tuple(_Summing.apply(cuts, group, *shards))
