"""Which elements of a tensor a rank holds. The host computes them."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._library import call_for_json

Ranges = tuple[tuple[int, int], ...]
"""The [begin, end) pairs of one dim, ascending. A shard has them end to end."""

Region = tuple[Ranges, ...]

Spec = list[list[dict[str, Any]]]
"""For each dim its cuts, as `plan --json` has them."""


@functools.lru_cache(maxsize=1024)
def _regions(request: str) -> tuple[Region, ...]:
    found = call_for_json("internal_regions", request.encode())
    return tuple(tuple(tuple((begin, end) for begin, end in ranges) for ranges in region) for region in found)


def regions_of(spec: Spec, shape: Sequence[int], mesh: Mapping[str, int]) -> tuple[Region, ...]:
    """One for each rank of the mesh. An axis that it lacks cuts nothing."""
    return _regions(json.dumps({"spec": spec, "shape": list(shape), "mesh": dict(mesh)}))


def whole(shape: Sequence[int]) -> Region:
    return tuple(((0, size),) if size else () for size in shape)


def length(ranges: Ranges) -> int:
    return sum(end - begin for begin, end in ranges)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(map(length, region))


def indices(ranges: Ranges) -> list[int]:
    return [index for begin, end in ranges for index in range(begin, end)]


def ranges_from(ascending: Iterable[int]) -> Ranges:
    found: list[tuple[int, int]] = []
    for index in ascending:
        found.append((found.pop()[0] if found and found[-1][1] == index else index, index + 1))
    return tuple(found)


def dims_cut(spec: Spec, axis: str) -> list[int]:
    return [dim for dim, cuts in enumerate(spec) if any(axis in cut["axes"] for cut in cuts)]
