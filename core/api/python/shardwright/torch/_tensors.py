"""A rank's shard as the tensor that a module keeps."""

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._live.description import Planned
from .._live.regions import dims_cut, regions_of
from ._grid import Grid


def distributed(shard: torch.Tensor, planned: Planned, grid: Grid) -> torch.Tensor:
    """`shard` is what ep and tp leave this process."""
    if grid.size("tp") == 1:
        return shard
    dims, tp = dims_cut(planned.spec, "tp"), {"tp": grid.size("tp")}
    plain = [[{"axes": ["tp"]}] if dim in dims else [] for dim in range(shard.dim())]
    if regions_of(plain, planned.shape, tp) != regions_of(planned.spec, planned.shape, tp):
        return shard
    whole = torch.empty(planned.shape, device="meta")
    placement = Shard(dims[0]) if dims else Replicate()
    return DTensor.from_local(shard, grid.mesh["tp"], [placement], shape=whole.shape, stride=whole.stride())


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements on this process, as a plain tensor. Gradients pass through."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
