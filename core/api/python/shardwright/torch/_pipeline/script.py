"""The calls that a micro-batch of one form makes, and the values that therefore cross from cell to cell."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from .origins import Draw

Key = tuple[int, int]
"""The number of a call, and of a tensor among its effects."""

Kind = tuple[torch.dtype, bool]
"""A dtype, and whether a gradient comes back."""


@dataclass(frozen=True)
class Value:
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    varies: bool = field(compare=False)
    """It differs between the ranks of tp."""
    sample: torch.Tensor | None = field(compare=False)
    """Masks and counts from outside the blocks steer the model's code, so zeros could not stand in for them."""


@dataclass(frozen=True)
class Call:
    path: str
    cell: int
    outline: bytes
    values: list[Value]


@dataclass
class Script:
    calls: list[Call] = field(default_factory=list)
    last_uses: dict[Key, int] = field(default_factory=dict)
    """By each value that leaves its cell, the last that needs it."""
    draws: dict[Draw, int] = field(default_factory=dict)
    """The cell that uses each."""
    loss_dtype: torch.dtype = torch.float32

    def value(self, key: Key) -> Value:
        return self.calls[key[0]].values[key[1]]

    def leaving(self, cell: int) -> dict[Kind, list[Key]]:
        found = defaultdict(list)
        for key, last in sorted(self.last_uses.items()):
            if self.calls[key[0]].cell <= cell < last:
                found[self.value(key).dtype, self.value(key).requires_grad].append(key)
        return found

    def sizes(self, keys: list[Key]) -> list[int]:
        return [math.prod(self.value(key).shape) for key in keys]


@dataclass(frozen=True)
class Crossing:
    """What a cell sends: one flat buffer of each kind, since torch's stages want the same of every micro-batch."""

    cell: int
    buffers: tuple[tuple[Kind, int], ...]
    has_one_gradient: bool
    """It comes back for just one value."""

    @staticmethod
    def after(cell: int, scripts: list[Script]) -> "Crossing":
        sizes: dict[Kind, int] = {}
        for script in scripts:
            for kind, keys in script.leaving(cell).items():
                sizes[kind] = max(sizes.get(kind, 1), sum(script.sizes(keys)))
        counts = {sum(len(keys) for kind, keys in script.leaving(cell).items() if kind[1]) for script in scripts}
        return Crossing(cell, tuple(sizes.items()) or (((torch.float32, False), 1),), counts == {1})

    def examples(self) -> tuple[torch.Tensor, ...]:
        return tuple(
            torch.empty(size, dtype=dtype, device="meta", requires_grad=back) for (dtype, back), size in self.buffers
        )

    def pack(self, script: Script, values: dict[Key, torch.Tensor], device: torch.device) -> tuple[torch.Tensor, ...]:
        leaving, packed = script.leaving(self.cell), []
        for (dtype, goes_back), size in self.buffers:
            pieces = [values[key].flatten() for key in leaving[dtype, goes_back]]
            padding = torch.zeros(size - sum(map(len, pieces)), dtype=dtype, device=device)
            buffer = torch.cat([*pieces, padding])
            packed.append(buffer if goes_back else buffer.detach())
        return tuple(packed)

    def unpack(self, script: Script, buffers: tuple[torch.Tensor, ...]) -> dict[Key, torch.Tensor]:
        leaving, values = script.leaving(self.cell), {}
        for (kind, size), buffer in zip(self.buffers, buffers, strict=True):
            sizes = script.sizes(leaving[kind])
            for key, piece in zip(leaving[kind], buffer.split([*sizes, size - sum(sizes)]), strict=False):
                values[key] = piece.view(script.value(key).shape)
        return values
