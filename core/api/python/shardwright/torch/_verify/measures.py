"""Sizes of tensors and of their differences, and sketches that stand for them between ranks."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..._live.regions import Region, indices

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SKETCH_SIZE = 400
_MASKED = 1e30
"""Models put infinity, or the largest number, in the places that they mask."""


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | tuple | list) or hasattr(value, "__dataclass_fields__"):
        table = value if isinstance(value, Mapping) else None if isinstance(value, tuple | list) else vars(value)
        for key, item in enumerate(value) if table is None else table.items():
            yield from tensors_in(item, f"{path}.{key}".lstrip("."))


def floats_in(value: Any) -> dict[str, torch.Tensor]:
    return {path: one for path, one in tensors_in(value) if one.is_floating_point()}


def gathered(x: torch.Tensor) -> torch.Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


def wide(x: torch.Tensor) -> torch.Tensor:
    x = x.detach().to_dense() if x.is_sparse else x.detach()
    return x if x.dtype == torch.float64 else x.float()


def unmasked(x: torch.Tensor) -> torch.Tensor:
    return x.masked_fill(x.abs() > _MASKED, 0)


def size_of(x: torch.Tensor) -> float:
    size = float(wide(x).norm())
    return size if size < _MASKED else float(unmasked(wide(x)).nan_to_num_(0).norm())


def off_by(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Where only one of them is not finite, or either is no number, it is infinite."""
    found, expected = wide(found), wide(expected).to(found.device)
    is_alike = (found == expected) | ((found < -_MASKED) & (expected < -_MASKED))
    return (found - expected).masked_fill_(is_alike, 0).nan_to_num_(torch.inf, torch.inf, torch.inf)


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    plain = float(torch.dist(wide(found), wide(expected).to(found.device)))
    return plain if plain < _MASKED else float(off_by(found, expected).norm())


def checksum(x: torch.Tensor) -> int:
    """Exact, so that the least drift between replicas shows."""
    return int(x.contiguous().view(_BITS[x.element_size()]).sum())


def share(part: float, size: float) -> float:
    return part / size if size else torch.inf if part else 0.0


def noise(shape: Any, seed: int) -> torch.Tensor:
    """The same on every rank and device, and no global generator moves."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu", dtype=torch.float32)


def sketch(x: torch.Tensor, shape: Any = None, region: Region | None = None) -> torch.Tensor:
    """A few hundred random sums of `x`, which is that region of a tensor of that shape, with zeros elsewhere.

    Sketches add as their tensors do, and have about their sizes. So any rank can try any sum of the ranks' tensors.
    """
    x, shape, room = unmasked(wide(x)), x.shape if shape is None else shape, _SKETCH_SIZE
    by_size = sorted(range(len(shape)), key=lambda dim: shape[dim])
    widths = {}
    for place, dim in enumerate(by_size):
        widths[dim] = min(shape[dim], max(2, round(room ** (1 / (len(shape) - place)))))
        room //= max(widths[dim], 1)
    for dim in reversed(by_size):
        weights = _weights(shape[dim], widths[dim], dim)
        if region is not None:
            weights = weights[indices(region[dim])]
        with torch.autocast(x.device.type, enabled=False):
            x = torch.tensordot(x, weights.to(x), ([dim], [0])).movedim(-1, dim)
    return x.flatten().cpu().double()


@functools.lru_cache(maxsize=16)
def _weights(size: int, width: int, seed: int) -> torch.Tensor:
    if width == size:
        return torch.eye(size, dtype=torch.float32, device="cpu")
    return noise((size, width), seed).sign_() / width**0.5
