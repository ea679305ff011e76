"""Parameters are distributed tensors, and modules compute with plain ones. So one that is read while the model runs is
given as its module needs it."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from .._live.description import refusal
from ._outline import Slot
from ._tensors.shards import local_of

View = Callable[[torch.Tensor], torch.Tensor]


def is_going_back() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def around(
    module: nn.Module, enter: Callable[[nn.Module], None], leave: Callable[[nn.Module], None], innermost: bool = False
) -> None:
    """`leave` follows each `enter`, whatever is raised. They lie outside the hooks so far, unless `innermost`."""

    def before(own: nn.Module, _args: Any) -> None:
        enter(own)

    def after(own: nn.Module, _args: Any, _output: Any) -> None:
        leave(own)

    module.register_forward_pre_hook(before, prepend=not innermost)
    module.register_forward_hook(after, prepend=innermost, always_call=True)


class Running:
    """Whether any module of a model is running. Recomputation runs parts of one without its hooks."""

    def __init__(self, model: nn.Module) -> None:
        self.depth = 0
        self._included: set[nn.Module] = set()
        self.include(model)

    def include(self, model: nn.Module) -> None:
        for module in (one for one in model.modules() if one not in self._included):
            self._included.add(module)
            if module._parameters:
                module.__dict__["_parameters"] = _Parameters(module._parameters, self)
            if next(module.parameters(), None) is not None:
                around(module, self._enter, self._leave)

    def _enter(self, _module: nn.Module) -> None:
        self.depth += 1

    def _leave(self, _module: nn.Module) -> None:
        self.depth = max(self.depth - 1, 0)

    def __bool__(self) -> bool:
        return self.depth > 0 or is_going_back()

    @staticmethod
    def show(slot: Slot, view: View) -> None:
        """Without a view, a parameter is given as its local tensor."""
        if isinstance(slot.table, _Parameters):
            slot.table.views[slot.key] = view

    @staticmethod
    def shown(slot: Slot) -> View:
        return slot.table.views.get(slot.key, local_of) if isinstance(slot.table, _Parameters) else local_of


class _Parameters(dict[str, Any]):
    """A module's own. Only reading one by name is changed, so parameters() and state_dict() give them as they are."""

    def __init__(self, parameters: dict[str, Any], running: Running) -> None:
        super().__init__(parameters)
        self.running = running
        self.views: dict[str, View] = {}

    def __deepcopy__(self, _memo: Any) -> NoReturn:
        works = "copy the model, or give PEFT its modules_to_save, before parallelize"
        raise refusal("cannot copy a module of a cut model", "its hooks belong to that model", works)

    @torch.compiler.disable
    def __getitem__(self, key: str) -> Any:
        tensor = super().__getitem__(key)
        return self.views.get(key, local_of)(tensor) if tensor is not None and self.running else tensor


def _is_ours(hook: Any) -> bool:
    return bool(getattr(getattr(hook, "func", hook), "__module__", "").startswith(f"{__package__}."))


def put_users_hooks_outside(module: nn.Module) -> None:
    """They then see what the module's caller gives and gets."""
    for key in [key for key, hook in module._forward_hooks.items() if not _is_ours(hook)]:
        module._forward_hooks.move_to_end(key)
    for key in [key for key, hook in reversed(module._forward_pre_hooks.items()) if not _is_ours(hook)]:
        module._forward_pre_hooks.move_to_end(key, last=False)


def keep_hooks_uncompiled(model: nn.Module) -> None:
    """Ours keep state in Python and run collectives, so torch.compile takes only what lies between them."""
    for hooks in (own for module in model.modules() for own in (module._forward_pre_hooks, module._forward_hooks)):
        for key, hook in hooks.items():
            if _is_ours(hook):
                hooks[key] = torch.compiler.disable(hook)
