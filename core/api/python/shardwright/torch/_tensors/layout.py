"""Which elements of a distributed tensor each process holds."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.placement_types import _StridedShard

from ..._live.description import Planned, refusal
from ..._live.regions import Ranges, Region, length, regions_of, shape_of, whole
from .._grid import Grid

Box = tuple[tuple[int, int], ...]
"""One [begin, end) pair for each dim."""


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    regions: Mapping[int, Region]
    """By rank in the default group, for each process of the tensor's mesh. A region may be empty."""

    def __hash__(self) -> int:
        return hash((self.shape, len(self.regions)))


class Ranged(Placement):
    """The placement on an axis whose ranks hold ranges that no placement of torch's gives. They may overlap."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranged) and self.layout == other.layout

    def __hash__(self) -> int:
        return hash(self.layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranged, (self.layout,)

    def __repr__(self) -> str:
        return "Ranged()"


def _between(ranges: Ranges, first: int, last: int) -> Ranges:
    """The indices at these places in a shard."""
    found, at = [], 0
    for begin, end in ranges:
        found.append((begin + max(first - at, 0), min(begin + last - at, end)))
        at += end - begin
    return tuple((begin, end) for begin, end in found if begin < end)


def _chunk(ranges: Ranges, ways: int, which: int) -> Ranges:
    size = -(-length(ranges) // ways)
    return _between(ranges, size * which, size * (which + 1))


def _joined(pieces: Iterable[Ranges]) -> Ranges:
    found: list[tuple[int, int]] = []
    for begin, end in itertools.chain(*pieces):
        found.append((found.pop()[0] if found and found[-1][1] == begin else begin, end))
    return tuple(found)


def _regions(mesh: DeviceMesh, placements: Sequence[Placement], shape: tuple[int, ...], nests: bool) -> list[Region]:
    """In the mesh's order. With `nests`, a strided shard cuts what later axes left, as FSDP2 means it."""
    cuts = []
    for axis, placement in enumerate(placements):
        if isinstance(placement, Ranged):
            return list(placement.layout.regions.values())
        if isinstance(placement, Shard | _StridedShard):
            cuts.append((axis, placement.dim, getattr(placement, "split_factor", 1)))
        elif not placement.is_replicate():
            works = "Shard and Replicate, which its redistribute() gives"
            raise refusal(f"a tensor has the placement {placement!r}", "no rank then holds its elements", works)
    if nests and (order := DTensorSpec._maybe_convert_StridedShard_to_shard_order(placements, mesh)):
        cuts = [(axis, entry.tensor_dim, 1) for entry in order for axis in entry.mesh_dims]
    regions = []
    for place in itertools.product(*map(range, mesh.shape)):
        region = list(whole(shape))
        for axis, dim, rounds in cuts:
            parts = [_chunk(region[dim], rounds, turn) for turn in range(rounds)]
            region[dim] = _joined(_chunk(part, mesh.size(axis), place[axis]) for part in parts)
        regions.append(tuple(region))
    return regions


@functools.lru_cache(maxsize=4096)
def layout_from(mesh: DeviceMesh, placements: tuple[Placement, ...], shape: tuple[int, ...], nests: bool) -> Layout:
    ranks = mesh.mesh.flatten().tolist()
    return Layout(shape, dict(zip(ranks, _regions(mesh, placements, shape, nests), strict=True)))


def region_held(tensor: DTensor) -> Region | None:
    """None outside its mesh. It needs no process group, so the tensor may come from a rank's file."""
    spec, number = tensor._spec, 0
    if (place := spec.mesh.get_coordinate()) is None:
        return None
    for at, size in zip(place, spec.mesh.shape, strict=True):
        number = number * size + at
    return _regions(spec.mesh, spec.placements, tuple(tensor.shape), spec.use_strided_shard_as_shard_order)[number]


def layout_of(tensor: torch.Tensor) -> Layout:
    """It sends nothing. A plain tensor is whole on this process, and a Partial one is refused.

    A tensor's mesh is one stage's, so a table that several stages share has a layout on each.
    """
    shape, rank = tuple(tensor.shape), dist.get_rank()
    if not isinstance(tensor, DTensor):
        return Layout(shape, {rank: whole(shape)})
    spec, held = tensor._spec, tuple(tensor._local_tensor.shape)
    layout = layout_from(spec.mesh, spec.placements, shape, bool(spec.use_strided_shard_as_shard_order))
    expected = shape_of(layout.regions.get(rank, ()))
    if rank in layout.regions and expected != held and not (0 in expected and 0 in held):
        what = f"a DTensor of shape {list(shape)} holds {list(held)} on rank {rank}"
        raise refusal(what, f"its placements {spec.placements} give {list(expected)}", "shards as the placements say")
    return layout


def planned_region(planned: Planned, grid: Grid, axes: tuple[str, ...]) -> Region:
    """What this process holds once only these axes have cut the tensor."""
    rank = 0
    for axis in axes:
        rank = rank * grid.size(axis) + grid.coordinate(axis)
    return regions_of(planned.spec, planned.shape, {axis: grid.size(axis) for axis in axes})[rank]


def part_of(whole: torch.Tensor, region: Region) -> torch.Tensor:
    """It may be a view."""
    for dim, ranges in enumerate(region):
        pieces = [whole.narrow(dim, begin, end - begin) for begin, end in ranges or ((0, 0),)]
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
    return whole


def boxes_of(region: Region) -> list[Box]:
    return list(itertools.product(*region))


def box_in(shard: torch.Tensor, region: Region, box: Box) -> torch.Tensor:
    """A view of the shard that holds `region`."""
    for dim, (ranges, (first, last)) in enumerate(zip(region, box, strict=True)):
        shard = shard.narrow(dim, sum(min(end, first) - begin for begin, end in ranges if begin < first), last - first)
    return shard


def _without(box: Box, other: Box) -> list[Box]:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, other, strict=True))
    if any(begin >= end for begin, end in common):
        return [box]
    sides = [(dim, side) for dim, (a, b) in enumerate(box) for side in ((a, common[dim][0]), (common[dim][1], b))]
    return [(*common[:dim], side, *box[dim + 1 :]) for dim, side in sides if side[0] < side[1]]


def without(boxes: list[Box], others: Iterable[Box]) -> list[Box]:
    for other in others:
        boxes = [rest for box in boxes for rest in _without(box, other)]
    return boxes


@functools.lru_cache(maxsize=4096)
def owned_boxes(layout: Layout, ranks: Sequence[int], rank: int) -> list[Box]:
    """What `rank` holds and no earlier one of `ranks` does. So each element has one owner among them."""
    earlier = dict.fromkeys(layout.regions[one] for one in ranks[: ranks.index(rank)])
    return without(boxes_of(layout.regions[rank]), (box for region in earlier for box in boxes_of(region)))
