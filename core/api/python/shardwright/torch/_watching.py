"""What is checked at each call of a cut model: that it still has the modules that were cut, and one batch for tp."""

import functools
from typing import Any

from torch import nn

from .._library import Error
from .._live.description import Planned, refusal
from ._agreement import agree_on_call, agree_on_weights
from ._calls import Inner, outside_hooks
from ._layers.adapters import adapted_in
from ._outline import Outline, core_of, is_pefts
from ._parallel import Parallel
from ._running import Running, around, is_going_back

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def _too_late(what: str, cause: str) -> Error:
    return refusal(f"{what} after the model was cut", cause, "make that change before parallelize")


def _interrupted() -> Error:
    works = "a handler for the signal that sets a flag, which the loop reads between steps"
    return refusal("this model cannot be used again", "a pass was interrupted halfway", works)


class Watch:
    def __init__(self, parallel: Parallel, compares_calls: bool) -> None:
        self.parallel, self.depth = parallel, 0
        self.compares_calls = compares_calls and parallel.grid.size("tp") > 1
        outline = parallel.outline
        blocks = [block for cell in parallel.told.cells for block in cell]
        holders = [outline.modules[path] for path in outline.modules if any(b.startswith(path + ".") for b in blocks)]
        for module in dict.fromkeys([outline.model, outline.body, *holders]):
            module.register_forward_pre_hook(self._check, with_kwargs=True, prepend=True)
            around(module, functools.partial(self._go, 1), functools.partial(self._go, -1))
        self.is_interrupted = False
        outside_hooks(outline.model, self._noting_interrupts)
        self._remember()

    def _noting_interrupts(self, call: Inner, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch skips the closing hooks after Ctrl-C, and the processes have stopped at different collectives."""
        if self.is_interrupted:
            raise _interrupted()
        try:
            return call(*args, **kwargs)
        except KeyboardInterrupt:
            self.is_interrupted = True
            raise

    def _go(self, step: int, _module: nn.Module) -> None:
        self.depth = max(self.depth + step, 0)

    def _remember(self) -> None:
        modules = self.parallel.outline.model.modules()
        self.seen = [(module, dict(module._modules), len(module._parameters)) for module in modules]

    def _check(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self.depth == 1 and not is_going_back():
            self.take_in_changes()
            if self.compares_calls:
                agree_on_call((args, kwargs), self.parallel.grid)

    def take_in_changes(self) -> None:
        """Under tp alone, PEFT may add LoRA to a model that is already cut, and take it off again."""
        if self.is_interrupted:
            raise _interrupted()
        if self.parallel.replicas:
            self.parallel.replicas.recover()
        if all(one._modules == children and len(one._parameters) == count for one, children, count in self.seen):
            return
        parallel, old = self.parallel, self.parallel.outline
        new = Outline(old.model)
        new = new if new.added else Outline(old.body)
        fresh = [name for name in new.slots if name not in parallel.told.tensors]
        moved = self._moved_modules(old, new)
        if fresh or moved:
            is_plain = parallel.grid.size("tp") == len(parallel.grid.ranks)
            if not is_plain or parallel.told.settings.get("sequence_parallel"):
                what = f"{fresh[0]} was added" if fresh else f"{moved[0]} was replaced"
                raise _too_late(what, "only a model under tp alone can take that in")
            self._adopt(new, fresh, moved)
        self._remember()

    def _moved_modules(self, old: Outline, new: Outline) -> list[str]:
        """The paths in cut layers at which an adapter has come or gone."""
        moved = []
        for path in (path for layer in self.parallel.layers for path in layer.told.parts_of(layer.layer.path)):
            was, now = old.modules.get(path), new.modules.get(path)
            if was is None or was is now:
                continue
            if core_of(was) is not core_of(now):
                raise _too_late(f"{path} was replaced", "it holds a part of a layer, and that layer's collectives")
            moved += [path] if now is not None and (is_pefts(was) or is_pefts(now)) else []
        return moved

    def _adopt(self, new: Outline, fresh: list[str], moved: list[str]) -> None:
        parallel, old, grid = self.parallel, self.parallel.outline, self.parallel.grid
        # Assigning a DTensor to `.data` leaves a plain parameter with no memory.
        for name in (name for name in fresh if new.tensor(name).numel() and not new.tensor(name).data_ptr()):
            raise _too_late(f"{name} was added", "it is made from cut weights, as PiSSA's factors are")
        for layer in parallel.layers:
            if layer.layer.path in new.modules and (unknown := new.names_below(layer.layer.path) & set(fresh)):
                raise _too_late(f"{min(unknown)} was added", "nothing says how it is cut")
            layer.outline = new
            for adapted in adapted_in(layer, fresh):
                if adapted.runs_whole or adapted.folded:
                    raise _too_late(f"{adapted.path} got an adapter", "only LoRA on a whole module can come so late")
        for path in moved:
            was, now = old.modules[path].__dict__, new.modules[path].__dict__
            for hooks in _HOOKS:
                was[hooks], now[hooks] = now[hooks], was[hooks]
        agree_on_weights(map(new.tensor, fresh), grid)
        for name in fresh:
            # It stays a plain tensor, since an optimizer may hold it already.
            shape = list(new.tensor(name).shape)
            parallel.told.tensors[name] = Planned(shape, [[] for _ in shape], [0], [0, 1, []], is_described=False)
        for name in parallel.told.tensors.keys() - new.slots.keys():
            del parallel.told.tensors[name]
        parallel.outline = new
        if parallel.running is not None:
            parallel.running.include(new.model)
        for layer in parallel.layers:
            for name in layer.slots.keys() & set(fresh):
                for slot in layer.slots[name]:
                    Running.show(slot, functools.partial(layer.view, name))
