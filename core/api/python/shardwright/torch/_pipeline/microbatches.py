"""A batch, parted by its rows."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map_with_path

from ..._live.description import refusal

_PLACEHOLDERS = [f"{kind}_token_{word}" for kind in ("image", "video", "audio") for word in ("id", "index")]
"""The config's keys for the tokens that a tower's features replace."""


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> list[tuple[str, Any]]:
        return [(keystr(way), leaf) for way, leaf in tree_leaves_with_path((self.args, self.kwargs))]

    @property
    def main(self) -> torch.Tensor:
        """The tensor whose first dim has the rows."""
        named = [self.kwargs.get(key) for key in ("input_ids", "inputs_embeds")]
        for leaf in tree_leaves((named, self.args, self.kwargs)):
            if isinstance(leaf, torch.Tensor) and leaf.dim() > 0 and len(leaf) > 0:
                return leaf
        raise refusal("cannot take a step", "the batch has no rows", "step(model, input_ids=ids, labels=ids)")

    def form(self) -> tuple[Any, ...]:
        """Batches of one form take the same way through a model, with values of the same shapes."""

        def of(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return None if "num_items" in name else repr(leaf)
            # Such as the sizes of images.
            is_about_shapes = has_floats and 0 < leaf.dim() < 4 and not leaf.is_floating_point()
            is_about_shapes = is_about_shapes and leaf.shape[-2:] != tokens and "labels" not in name
            return leaf.shape, leaf.dtype, leaf.requires_grad, is_about_shapes and hash(tuple(leaf.flatten().tolist()))

        tokens = self.main.shape[:2]
        has_floats = any(isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for _, leaf in self.leaves())
        return tuple((name, of(name, leaf)) for name, leaf in self.leaves())


class Rows:
    """Where each tensor of a batch has its rows."""

    def __init__(self, batch: Batch, body: nn.Module) -> None:
        self.batch, self.count = batch, len(batch.main)
        self.dims: dict[str, int] = {}
        self.obstacle: str | None = None
        """Why the rows cannot be parted."""
        placeholders = self._placeholders(getattr(body, "config", None))
        for name, leaf in batch.leaves():
            if not isinstance(leaf, torch.Tensor) or leaf.dim() == 0:
                continue
            if "position_ids" in name and leaf.dim() == 3:
                self.dims |= {name: 1} if leaf.shape[1] == self.count else {}
            elif any(placeholders) and leaf.shape[:2] != batch.main.shape[:2] and "labels" not in name:
                # A tower's inputs are used up in order, so rows that take equally many features have equal shares.
                self.dims[name] = 0
                if len(set(placeholders)) > 1 or len(leaf) % self.count:
                    self.obstacle = f"nothing says which parts of {_plain(name)} belong to which row"
            elif len(leaf) == self.count:
                self.dims[name] = 0
            elif len(leaf) > 1:
                self.obstacle = f"{_plain(name)} has {len(leaf)} rows, and the batch has {self.count}"

    def _placeholders(self, config: Any) -> list[int]:
        """How many each row has."""
        marks = [mark for key in _PLACEHOLDERS if isinstance(mark := getattr(config, key, None), int)]
        if not marks:
            return []
        ids = self.batch.main
        if ids.is_floating_point():
            # There is no telling, so no two rows are taken to be alike.
            has_more = any(getattr(leaf, "ndim", 0) > 3 or "pixel" in name for name, leaf in self.batch.leaves())
            return list(range(1, self.count + 1)) if has_more else []
        return list(torch.isin(ids, torch.tensor(marks, device=ids.device)).reshape(self.count, -1).sum(1).tolist())

    def parted(self, parts: int) -> list[Batch]:
        if parts == 1:
            return [self.batch]
        ends = [-(-self.count * part // parts) for part in range(parts + 1)]
        return [self._between(begin, end) for begin, end in itertools.pairwise(ends)]

    def _between(self, begin: int, end: int) -> Batch:
        def part(way: Any, leaf: Any) -> Any:
            if (dim := self.dims.get(keystr(way))) is None:
                return leaf
            each = leaf.shape[dim] // self.count
            return leaf.narrow(dim, begin * each, (end - begin) * each).contiguous()

        return Batch(*tree_map_with_path(part, (self.batch.args, self.batch.kwargs)))


def _plain(name: str) -> str:
    """A leaf's name as the caller wrote it."""
    return f"argument {name[3:]}" if name.startswith("[0]") else name[5:].replace("']", "", 1)
