"""Collectives that autograd can go back through.

Each of the n ranks calls backward() on its own copy of the loss, and each collective's backward pass is its exact
transpose. So the gradient of a whole value is the mean of the ranks' gradients, and that of a cut value comes out n
times too large. A gradient that is already complete is its own mean, so it may join the others anywhere, as that of a
residual or of a router's loss does, and still counts once.
"""

import functools
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from ..._live.joints import Cut, Step
from ..._live.regions import Ranges, length, ranges_from

Group: TypeAlias = dist.ProcessGroup


def _summed(own: torch.Tensor, group: Group) -> torch.Tensor:
    """`own` is overwritten."""
    own = own.contiguous()
    dist.all_reduce(own, group=group)
    return own


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, group: Group, has_complete_gradient: bool) -> torch.Tensor:
        context.group, context.is_complete = group, has_complete_gradient
        return _summed(x.clone(), group)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        group = context.group
        return gradient * group.size() if context.is_complete else _summed(gradient.clone(), group), None, None


class _CompleteGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, group: Group) -> torch.Tensor:
        context.group = group
        # A view that a function makes could not be written to.
        return x.detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _summed(gradient / context.group.size(), context.group), None


@functools.lru_cache(maxsize=256)
def _pieces(cut: Cut) -> list[list[tuple[int, int, int]]]:
    """For each rank, the stretches that have not come before: their place in its shard and in the whole, and length."""
    found, seen = [], set[int]()
    for ranges in cut.ranges:
        own, at = [], 0
        for begin, end in ranges:
            new = ranges_from(index for index in range(begin, end) if index not in seen)
            own += [(at + first - begin, first, last - first) for first, last in new]
            at += end - begin
            seen.update(range(begin, end))
        found.append(own)
    return found


def _resized(x: torch.Tensor, dim: int, size: int) -> list[int]:
    shape = list(x.shape)
    shape[dim] = size
    return shape


def _gathered(x: torch.Tensor, cut: Cut, group: Group) -> torch.Tensor:
    most = max(map(length, cut.ranges))
    if x.shape[cut.dim] < most:
        x = torch.cat([x, x.new_zeros(_resized(x, cut.dim, most - x.shape[cut.dim]))], cut.dim)
    shards = x.new_empty([group.size(), *x.shape])
    dist.all_gather(list(shards), x.contiguous(), group=group)
    listed = [(to, rank, at, count) for rank, own in enumerate(_pieces(cut)) for at, to, count in own]
    return torch.cat([shards[rank].narrow(cut.dim, at, count) for _, rank, at, count in sorted(listed)], cut.dim)


def _shard_of(x: torch.Tensor, cut: Cut, rank: int, size: int, factor: int = 1) -> torch.Tensor:
    """The transpose of gathering: zeros stand for what a lower rank holds too, and fill it up to `size`."""
    pieces = _pieces(cut)[rank]
    shard = (x.new_empty if sum(count for *_, count in pieces) == size else x.new_zeros)(_resized(x, cut.dim, size))
    for at, to, count in pieces:
        torch.mul(x.narrow(cut.dim, to, count), factor, out=shard.narrow(cut.dim, at, count))
    return shard


def _scattered(x: torch.Tensor, cut: Cut, group: Group) -> torch.Tensor:
    shards = [_shard_of(x, cut, rank, max(map(length, cut.ranges))) for rank in range(group.size())]
    own = torch.empty_like(shards[0])
    dist.reduce_scatter(own, shards, group=group)
    size = length(cut.ranges[group.rank()])
    return own if size == own.shape[cut.dim] else own.narrow(cut.dim, 0, size).clone()


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, cut: Cut, group: Group, has_complete_gradient: bool) -> torch.Tensor:
        context.cut, context.group, context.is_complete = cut, group, has_complete_gradient
        return _gathered(x, cut, group)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        cut, group, rank = context.cut, context.group, context.group.rank()
        if context.is_complete:
            return _shard_of(gradient, cut, rank, length(cut.ranges[rank]), group.size()), None, None, None
        return _scattered(gradient, cut, group), None, None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, cut: Cut, group: Group) -> torch.Tensor:
        context.cut, context.group = cut, group
        return _scattered(x, cut, group)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _gathered(gradient, context.cut, context.group), None, None


def reduce_scatter(x: torch.Tensor, cut: Cut, group: Group) -> torch.Tensor:
    return _ReduceScatter.apply(x, cut, group)


def all_reduce(x: torch.Tensor, group: Group, has_complete_gradient: bool) -> torch.Tensor:
    return _AllReduce.apply(x, group, has_complete_gradient)


def all_gather(x: torch.Tensor, cut: Cut, group: Group, has_complete_gradient: bool) -> torch.Tensor:
    return _AllGather.apply(x, cut, group, has_complete_gradient)


def with_complete_gradient(x: torch.Tensor, group: Group) -> torch.Tensor:
    """The same whole value. Going back, every rank gets the mean of the ranks' gradients."""
    return _CompleteGradient.apply(x, group)


def sliced(x: torch.Tensor, dim: int, ranges: Ranges) -> torch.Tensor:
    pieces = [x.narrow(dim, begin, end - begin) for begin, end in ranges or ((0, 0),)]
    return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces, dim)


def after_step(x: torch.Tensor, step: Step, group: Group) -> torch.Tensor:
    if step.cut is None:
        return all_reduce(x, group, step.has_complete_gradient)
    if step.collective == "slice":
        return sliced(x, step.cut.dim, step.cut.ranges[group.rank()])
    return all_gather(x, step.cut, group, step.has_complete_gradient)
