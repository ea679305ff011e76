"""LoRA that PEFT folds into a parameter while its module runs, as it does for stacked experts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._live.description import joined, refusal
from .._outline import Outline, Slot, core_of, is_pefts
from .._running import Running, around


def folders_in(wrapper: nn.Module) -> list[nn.Module]:
    """The wrappers that fold, one for each parameter. They lie one inside the other."""
    folders = []
    while is_pefts(wrapper) and hasattr(wrapper, "parameter_name"):
        folders.append(wrapper)
        wrapper = wrapper.base_layer
    return folders


class _Loan:
    """PEFT takes the parameter out of its module and puts it back, so it is given a plain one to do that with."""

    def __init__(self, path: str, keys: list[str]) -> None:
        self.path, self.keys = path, keys
        self.kept: tuple[dict[str, Any], dict[str, Any]] | None = None

    def lend(self, wrapper: nn.Module) -> None:
        core = core_of(wrapper)
        self.kept = dict(core._parameters.items()), dict(core._parameters.views)
        for key in self.keys:
            used = getattr(core, key)
            if used.requires_grad:
                raise refusal(f"cannot train {joined(self.path, key)}", "it has an adapter too", "freeze it")
            core._parameters[key] = nn.Parameter(used, requires_grad=False)
            Running.show(Slot(core, key), lambda tensor: tensor)

    def take_back(self, wrapper: nn.Module) -> None:
        parameters = core_of(wrapper)._parameters
        if self.kept:
            parameters.clear()
            parameters.update(self.kept[0])
            parameters.views, self.kept = self.kept[1], None


def lend_parameters(outline: Outline) -> None:
    for path in dict.fromkeys(outline.added.values()):
        if keys := [folder.parameter_name for folder in folders_in(outline.modules[path])]:
            loan = _Loan(path, keys)
            around(outline.modules[path], loan.lend, loan.take_back, innermost=True)


def fold_only(wrapper: nn.Module, own: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Every rank keeps the factors of all experts. `own` takes its share of a stack of them."""

    def narrowed(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made = method(*args, **kwargs)
        return own(made) if isinstance(made, torch.Tensor) else (own(made[0]), own(made[1]), *made[2:])

    for folder in folders_in(wrapper):
        for name in ("get_delta_factors", "get_delta_weight"):
            if hasattr(folder, name):
                setattr(folder, name, functools.partial(narrowed, getattr(folder, name)))
