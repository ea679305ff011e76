"""Which elements of a distributed tensor each process holds."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from .._live.description import Planned
from .._live.regions import Region, regions_of
from ._grid import Grid


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    regions: Mapping[int, Region]
    """By rank in the default group. A process that holds nothing of the tensor is not listed."""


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
