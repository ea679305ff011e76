"""How one tensor lies on the processes, as a parameter, its gradient and its moments all do."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from ..._live.description import Planned
from ..._live.regions import Region, dims_cut, regions_of, shape_of, whole
from .._grid import AXES, Grid, group_of, ranks_along
from .layout import Box, Layout, Ranged, box_in, boxes_of, layout_from, layout_of, owned_boxes


@dataclass(frozen=True)
class Company:
    """The processes of a pipeline, which a norm of all the gradients has to ask."""

    ranks: tuple[int, ...]
    counts: bool
    """This process is the first of them that has the tensor."""
    leads: bool
    """It is the first of its stage."""


@dataclass(frozen=True)
class Placing:
    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    layout: Layout
    company: Company | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Placing, (self.mesh, self.placements, self.layout, self.company)

    def __deepcopy__(self, _memo: Any) -> "Placing":
        return self

    @functools.cached_property
    def region(self) -> Region:
        return self.layout.regions[dist.get_rank()]

    @functools.cached_property
    def is_regular(self) -> bool:
        return not any(isinstance(one, Ranged) for one in self.placements)

    @functools.cached_property
    def is_even(self) -> bool:
        return self.is_regular and len({tuple(shape_of(one)) for one in self.layout.regions.values()}) == 1

    @property
    def has_replicas(self) -> bool:
        """Some of its processes have batches of their own."""
        return any(name != "tp" for name in self.mesh.mesh_dim_names or ())

    @functools.cached_property
    def peers(self) -> tuple[int, ...]:
        """This process and those with which it holds the whole tensor. Replicas over dp need not ask each other."""
        names = self.mesh.mesh_dim_names
        if not names or "dp" not in names or not self.placements[names.index("dp")].is_replicate():
            return tuple(sorted(self.layout.regions))
        return tuple(sorted(ranks_along(self.mesh, [name for name in names if name != "dp"])))

    @functools.cached_property
    def owned(self) -> list[Box]:
        return owned_boxes(self.layout, self.peers, dist.get_rank())

    @functools.cached_property
    def _specs(self) -> dict[torch.dtype, DTensorSpec]:
        return {}

    def spec(self, dtype: torch.dtype) -> DTensorSpec:
        if dtype not in self._specs:
            like = torch.empty(self.layout.shape, device="meta")
            self._specs[dtype] = DTensorSpec(self.mesh, self.placements, TensorMeta(like.shape, like.stride(), dtype))
        return self._specs[dtype]

    def gathered(self, shard: torch.Tensor) -> torch.Tensor:
        """The whole tensor. Shards travel as bytes, which every backend takes."""
        regions, everything = [self.layout.regions[rank] for rank in self.peers], whole(self.layout.shape)
        if all(region == everything for region in regions):
            return shard.detach()
        result = shard.new_empty(self.layout.shape)
        if shard.is_meta:
            return result
        counts = [math.prod(shape_of(region)) for region in regions]
        sent = shard.new_zeros(max(counts), device=self.mesh.device_type)
        sent[: shard.numel()] = shard.detach().flatten()
        received = sent.new_empty(len(regions), len(sent))
        dist.all_gather(list(received.view(torch.uint8)), sent.view(torch.uint8), group=group_of(self.peers))
        # Where ranks overlap, the lowest one's values stay.
        for region, count, row in reversed(list(zip(regions, counts, received, strict=True))):
            for box in boxes_of(region):
                box_in(result, everything, box).copy_(box_in(row[:count].view(shape_of(region)), region, box))
        return result


_shared = functools.lru_cache(maxsize=4096)(Placing)


def placing_of(tensor: DTensor) -> Placing:
    return vars(tensor).get("placing") or _shared(tensor.device_mesh, tensor.placements, layout_of(tensor))


def replicated(mesh: DeviceMesh, shape: tuple[int, ...]) -> Placing:
    placements = (Replicate(),) * mesh.ndim
    return _shared(mesh, placements, layout_from(mesh, placements, shape, False))


def _placements(planned: Planned, axes: tuple[str, ...], grid: Grid) -> tuple[Placement, ...]:
    """torch's nearest to the plan's cuts."""
    dims = {axis: next(iter(dims_cut(planned.spec, axis)), None) if grid.size(axis) > 1 else None for axis in axes}
    found = {axis: Replicate() if dim is None else Shard(dim) for axis, dim in dims.items()}
    earlier = math.prod(grid.size(axis) for axis in axes if axis != "fsdp" and dims[axis] == 0)
    if dims.get("fsdp") == 0 and earlier > 1:
        found["fsdp"] = _StridedShard(0, split_factor=earlier)
    return tuple(found.values())


def placing_for(planned: Planned, grid: Grid, company: Company | None = None) -> Placing:
    """The mesh has the axes of one stage that have several ranks."""
    axes = tuple(axis for axis in AXES[1:] if grid.size(axis) > 1) or ("tp",)
    mesh, shape = grid.submesh(axes), tuple(planned.shape)
    regions = regions_of(planned.spec, shape, {axis: grid.size(axis) for axis in axes})
    layout = Layout(shape, dict(zip(grid.along(*axes), regions, strict=True)))
    placements = _placements(planned, axes, grid)
    # torch reads a strided shard in both ways, which differ for some uneven sizes.
    if any(layout_from(mesh, placements, shape, nests) != layout for nests in (False, True)):
        places = dict(zip(itertools.product(*map(range, mesh.shape)), regions, strict=True))
        placements = tuple(
            Replicate()
            if all(region == places[(*at[:axis], 0, *at[axis + 1 :])] for at, region in places.items())
            else Ranged(layout)
            for axis in range(len(axes))
        )
    return _shared(mesh, placements, layout, company)
