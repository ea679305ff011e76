"""Compares the weights before anything runs, and fills those of zeros. Each rank reads only its own shards."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..._live.regions import Region, length
from .._tensors.layout import part_of
from .._tensors.shards import local_of
from .causes import on, over
from .measures import checksum, noise, off_by, share, unmasked, wide
from .pair import Held, Pair
from .ranks import Ranks
from .report import Difference

_SLACK = 2**-16
"""Of a tensor's largest element. Two models that have taken the same few steps are this far apart."""
_FILLING = 0.02
"""As large as weights usually begin."""


@dataclass(frozen=True)
class _Shard:
    rank: int
    region: Region
    checksum: int
    error: float
    apart: float
    """As `error`, but of all the elements and not of the worst."""


def _measured(held: Held, whole: torch.Tensor) -> _Shard:
    found, expected = local_of(held.tensor.detach()), part_of(whole.detach(), held.region)
    if not found.numel() or torch.equal(found, expected.to(found.device)):
        return _Shard(dist.get_rank(), held.region, checksum(found), 0, 0)
    coarser = min(found.dtype, expected.dtype, key=lambda dtype: dtype.itemsize)
    off, right = off_by(found.to(coarser), expected.to(coarser)).abs_(), unmasked(wide(expected)).nan_to_num_()
    error, apart = share(float(off.max()), float(right.abs().max())), share(float(off.norm()), float(right.norm()))
    return _Shard(dist.get_rank(), held.region, checksum(found), error, apart)


def _difference(name: str, shards: list[_Shard], ranks: Ranks, allowed: float) -> Difference | None:
    error = max(shard.error for shard in shards)
    by_region = itertools.groupby(sorted(shards, key=lambda shard: shard.region), lambda shard: shard.region)
    replicas = [own for own in (list(group) for _, group in by_region) if len({one.checksum for one in own}) > 1]
    if replicas:
        pairs = (pair for own in replicas for pair in itertools.combinations(own, 2))
        axis = ranks.between((a.rank, b.rank) for a, b in pairs if a.checksum != b.checksum)
        worst = on(shard.rank for shard in shards if shard.error == error)
        return Difference(name, "weight", f"replicas have drifted over {over(axis)}, most {worst}", axis, error, 0)
    if error <= allowed:
        return None
    where = on(shard.rank for shard in shards if shard.error > allowed)
    cause = "other values than the whole model's" if error < torch.inf else "not finite, or not zero"
    return Difference(name, "weight", f"{cause} {where}", None, error, allowed)


def compare_weights(pair: Pair, ranks: Ranks, tolerance: float) -> tuple[list[Difference], float]:
    """Also gives the largest share by which a weight is off, since the results may then be off by as much."""
    told = ranks.from_all(
        {name: [_measured(one, pair.tensors[name]) for one in held] for name, held in pair.held.items()}
    )
    found, apart = [], 0.0
    for name in pair.tensors:
        shards = [shard for one in told for shard in one[name] if all(map(length, shard.region))]
        if shards:
            found.append(_difference(name, shards, ranks, _SLACK + tolerance))
            apart = max(apart, *(shard.apart for shard in shards))
        elif name in pair.parameters and pair.tensors[name].numel():
            found.append(Difference(name, "weight", "no rank holds it", None, 0, 0))
    return [one for one in found if one], apart


@contextlib.contextmanager
def zeros_filled(pair: Pair) -> Iterator[list[str]]:
    """A trainable weight of zeros, as a new adapter or gate has, makes the gradients behind it zero, right or wrong.

    Both models get the same values in each such weight for a while. This gives their names.
    """
    names = [name for name, one in pair.parameters.items() if one.requires_grad and one.numel() and not one.any()]

    def put(name: str, values: torch.Tensor) -> None:
        # Through `data`, so that a graph which the user has yet to go back through stays valid.
        pair.tensors[name].data.copy_(values)
        for held in pair.held[name]:
            if (shard := local_of(held.tensor.detach())).numel():
                shard.data.copy_(part_of(values, held.region))

    try:
        for name in names:
            # Every dtype holds these alike.
            put(name, (_FILLING * noise(pair.tensors[name].shape, zlib.crc32(name.encode()))).bfloat16().half())
        yield names
    finally:
        pair.reshard()
        for name in names:
            put(name, torch.zeros((), device="cpu").expand(pair.tensors[name].shape))
