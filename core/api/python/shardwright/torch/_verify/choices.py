"""Where two scores are nearly equal, rounding decides which is larger. A router then sends a token to another expert,
and two sound models differ by far more than rounding. So where the whole model's scores are the parallel model's, it
makes the parallel model's choice."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._running import is_going_back
from .._tensors.shards import local_of
from .pair import Named
from .state import watching

_CHOOSERS = {getattr(owner, name): name for owner in (torch, torch.Tensor) for name in ("topk", "argmax", "max")}
_WIDEST = 4096

Made = dict[tuple[str, int, int], list[tuple[torch.Tensor, torch.Tensor]]]
"""By module, number of scores and number chosen: rows of scores, and the indices that were chosen in each."""


def _scores(function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """If the call chooses along the last dim."""
    if (name := _CHOOSERS.get(function)) is None or not args or not args[0].is_floating_point():
        return None
    place, default = (2, -1) if name == "topk" else (1, None)
    scores, dim = args[0], args[place] if len(args) > place else kwargs.get("dim", default)
    is_last = isinstance(dim, int) and dim in (-1, scores.dim() - 1)
    return scores if is_last and scores.dim() and scores.numel() and scores.shape[-1] <= _WIDEST else None


class Choices(TorchFunctionMode):
    """Notes a model's choices, or with `reach` repeats them: in rows that are off by at most that share."""

    def __init__(self, made: Made, reach: float | None = None) -> None:
        super().__init__()
        self.made, self.reach = made, reach
        self.running: list[str] = []

    @contextlib.contextmanager
    def within(self, modules: Named) -> Iterator[None]:
        # Modules switch it on, so that it also holds when the backward pass runs them again.
        def enter(name: str, _given: Any) -> None:
            if not self.running:
                self.__enter__()
            self.running.append(name)

        def leave(_name: str, _output: Any) -> None:
            self.running.pop()
            if not self.running:
                self.__exit__(None, None, None)

        with watching(modules, enter, leave):
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if (scores := _scores(function, args, kwargs or {})) is None:
            return result
        chosen = result if isinstance(result, torch.Tensor) else result[1]
        rows = local_of(scores.detach()).float().nan_to_num(0, 0, 0)
        rows = rows.reshape(-1, rows.shape[-1]).cpu()
        indices = local_of(chosen).reshape(len(rows), -1).cpu()
        key = self.running[-1], rows.shape[1], indices.shape[1]
        if self.reach is None and not is_going_back():
            self.made.setdefault(key, []).append((rows.clone(), indices.clone()))
        if self.reach is None or key not in self.made:
            return result
        their_rows, theirs = (torch.cat(column) for column in zip(*self.made[key], strict=True))
        nearest = torch.cat([torch.cdist(some.double(), their_rows.double()).argmin(1) for some in rows.split(1024)])
        is_near = (rows - their_rows[nearest]).norm(dim=1) <= self.reach * rows.norm(dim=1)
        indices = torch.where(is_near[:, None], theirs[nearest], indices).to(chosen.device)
        if result is chosen:
            return indices.view(chosen.shape)
        values = scores.gather(-1, indices.view(*scores.shape[:-1], -1))
        return type(result)((values.view(chosen.shape), indices.view(chosen.shape)))
