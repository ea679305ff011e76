"""Runs one cell of a pipeline with the user's own `forward`.

Every cell starts the model from the top. A module of an earlier cell is not run: its effects are replayed, with the
tensors that were sent, and zeros for those that do not matter here. At the first module of a later cell, the forward
pass is left. So the code between modules runs wherever its result is needed, and each result counts once.
"""

import contextlib
import contextvars
import functools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._library import Error
from ..._live.description import Description, refusal
from ..._live.stages import cells_of
from .._calls import Inner, inside_hooks, outside_hooks
from .._outline import Outline, Slot
from .effects import Watch, replay
from .origins import Draw, Origins
from .script import Call, Key, Script, Value


@dataclass(frozen=True)
class Unit:
    """A module that one cell runs whole."""

    path: str
    stages: frozenset[int]
    """Those that hold all its tensors."""
    cell: int | None
    """A block's."""


class _Left(Exception):
    """The cell has done its part."""


def _units(told: Description, outline: Outline) -> dict[nn.Module, Unit]:
    units, everywhere = dict[nn.Module, Unit](), frozenset(range(told.size("pp")))
    for number, cell in enumerate(cells_of(told)):
        units |= {outline.modules[path]: Unit(path, frozenset({cell.stage}), number) for path in cell.blocks}
    in_blocks = {part for block in units for part in block.modules()}
    blocks, holders = set(units), dict[nn.Module, frozenset[int]]()
    for name, slots in outline.slots.items():
        for slot in slots:
            holders[slot.module] = holders.get(slot.module, everywhere).intersection(told.tensors[name].stages)
    for path, module in outline.modules.items():
        if not path or module in in_blocks or module in units or blocks.intersection(module.modules()):
            continue
        held = [holders[part] for part in module.modules() if part in holders]
        # Two stages would drop different elements.
        if (held or isinstance(module, nn.Dropout)) and (stages := everywhere.intersection(*held)):
            units[module] = Unit(path, stages, None)
    return units


def _only_by_step(what: str) -> Error:
    works = "loss = shardwright.torch.step(model, **batch); under torch.no_grad() it only goes forward"
    return refusal(f"cannot call {what} under pp", "each process holds only its own stage", works)


class Stage:
    """This process's part of the model. Making one changes nothing."""

    def __init__(self, told: Description, outline: Outline) -> None:
        self.told, self.outline = told, outline
        self.cells = cells_of(told)
        self.units = _units(told, outline)
        self.absent: dict[str, tuple[list[Slot], torch.Tensor]] = {}
        self.run: Run | None = None

    def apply(self, number: int, device: torch.device, varying: WeakIdKeyDictionary) -> None:
        """`varying` has the storages of the values that differ between the ranks of tp."""
        self.number, self.device, self.varying = number, device, varying
        for name in [name for name in self.outline.slots if self.number not in self.told.tensors[name].stages]:
            slots = self.outline.slots.pop(name)
            zero = torch.zeros((), dtype=slots[0].tensor.dtype, device=device)
            self.absent[name] = slots, zero.expand(self.told.tensors[name].shape)
            for slot in slots:
                # Without the view that tp gave it.
                getattr(slot.table, "views", {}).pop(slot.key, None)
        self._show_absent(False)
        for module, unit in self.units.items():
            outside_hooks(module, functools.partial(self._call, unit))
        outside_hooks(self.outline.model, self._require_run)
        inside_hooks(self.outline.model, self._forward)

    def _show_absent(self, is_shown: bool) -> None:
        """A model's code asks for the dtype of weights that it does not compute with."""
        for slots, stand_in in self.absent.values():
            for slot in slots:
                slot.table[slot.key] = stand_in if is_shown else None

    def _call(self, unit: Unit, inner: Inner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.run and not self.run.inside:
            return self.run.call(unit, inner, args, kwargs)
        if self.number in unit.stages:
            return inner(*args, **kwargs)
        if self.run and self.run.inside:
            raise _cannot_part(f"{self.run.inside.path} calls {unit.path}, which is on another stage")
        raise _only_by_step(unit.path)

    def _require_run(self, inner: Inner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.run is None:
            raise _only_by_step("the model")
        return inner(*args, **kwargs)

    def _forward(self, inner: Inner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.run is None:
            raise _only_by_step("the model")
        self._show_absent(True)
        try:
            return self.run.forward(functools.partial(inner, *args, **kwargs))
        finally:
            self._show_absent(False)

    @contextlib.contextmanager
    def running(self, cell: int, script: Script, received: dict[Key, torch.Tensor] | None) -> Iterator["Run"]:
        """With nothing `received` it is a rehearsal, which adds the cell's part to the script."""
        self.run = Run(self, cell, script, received)
        try:
            yield self.run
        finally:
            # The run and its mode refer to each other, and would keep activations until a collection.
            self.run.values.clear()
            self.run = None


def _cannot_part(cause: str) -> Error:
    return refusal("cannot run the model in these stages", cause, "`layers` that keep the two on one stage, or no pp")


def _strayed(cause: str) -> Error:
    works = "no pp, or a model whose calls and shapes follow from its inputs' shapes (so no LayerDrop)"
    return refusal("this micro-batch takes another way through the model than one of its form did", cause, works)


class Run:
    """One micro-batch in one cell."""

    def __init__(self, stage: Stage, cell: int, script: Script, received: dict[Key, torch.Tensor] | None) -> None:
        self.stage, self.cell, self.script = stage, cell, script
        self.is_rehearsal = received is None
        self.values = received or {}
        """Those that were received, and those to send."""
        self.origins = Origins(self._need)
        for name, (_, stand_in) in stage.absent.items():
            self.origins.mark(stand_in, name)
        self.context = contextvars.copy_context()
        self.reached = self.calls = 0
        self.inside: Unit | None = None

    def forward(self, whole: Callable[[], Any]) -> Any:
        """The model's output in the last cell. In the others what is sent, for the model's hooks to see."""
        output = None
        with self.origins, contextlib.suppress(_Left):
            output = whole()
        if self.calls != sum(call.cell <= self.cell for call in self.script.calls):
            raise _strayed(f"it does not call {self.script.calls[self.calls].path}")
        if self.cell == len(self.stage.cells) - 1:
            return output
        return tuple(one for key, one in self.values.items() if self.script.calls[key[0]].cell == self.cell)

    def _need(self, origin: Key | Draw | str) -> None:
        if isinstance(origin, str):
            raise _cannot_part(f"code that stage {self.stage.number} needs reads {origin}, which is on another stage")
        if isinstance(origin, Draw):
            if self.script.draws.setdefault(origin, self.cell) != self.cell:
                raise _cannot_part(f"the model draws random numbers ({origin.op}) in no module, and two cells use them")
        elif self.is_rehearsal:
            self.script.last_uses[origin] = max(self.script.last_uses.get(origin, 0), self.cell)
        else:
            raise _strayed(f"it needs a result of {self.script.calls[origin[0]].path}, which was not sent")

    def _cell_of(self, unit: Unit) -> int:
        """What is no block runs as early as it can."""
        cells = self.stage.cells
        for cell in range(self.reached, len(cells)):
            if cells[cell].stage in unit.stages and unit.cell in (None, cell):
                return cell
        raise _cannot_part(f"{unit.path} runs after a module of a later stage")

    def call(self, unit: Unit, inner: Inner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.reached = self._cell_of(unit)
        if self.reached > self.cell:
            raise _Left
        number, calls = self.calls, self.script.calls
        self.calls += 1
        is_new = self.is_rehearsal and self.reached == self.cell and number == len(calls)
        if not is_new and (number >= len(calls) or calls[number].path != unit.path):
            raise _strayed(f"it calls {unit.path} out of turn")
        # Hooks collect such things as routers' scores in context variables.
        collected = {
            var.name: one for var, one in contextvars.copy_context().items() if self.context.get(var) is not one
        }
        arguments = {"args": args, "kwargs": kwargs, "collected": collected}
        if self.reached < self.cell:
            given = [self._given((number, index)) for index in range(len(calls[number].values))]
            return replay(arguments, calls[number].outline, given)
        with self.origins.paused():
            watch = Watch(arguments)
            self.origins.use(watch.tensors_under("args", "kwargs"))
            self.inside = unit
            try:
                output = inner(*args, **kwargs)
            finally:
                self.inside = None
            self._record(number, unit, watch, output)
        return output

    def _given(self, key: Key) -> torch.Tensor:
        value, device = self.script.value(key), self.stage.device
        if key in self.values:
            # The model's code may write to it.
            tensor = self.values[key].clone()
        elif value.sample is not None:
            tensor = value.sample.to(device, copy=True)
        else:
            tensor = torch.zeros(value.shape, dtype=value.dtype, device=device)
            self.origins.mark(tensor, key)
            if self.is_rehearsal and value.requires_grad:
                tensor = tensor.requires_grad_().clone()
        if value.varies:
            self.stage.varying[tensor.untyped_storage()] = True
        return tensor

    def _record(self, number: int, unit: Unit, watch: Watch, output: Any) -> None:
        script, last = self.script, len(self.stage.cells) - 1
        try:
            outline, tensors = watch.effects(output) if self.cell < last else (b"", [])
        except (pickle.PicklingError, TypeError, AttributeError, ValueError) as problem:
            raise _cannot_part(f"what {unit.path} gives to later modules cannot be sent: {problem}") from problem
        call = Call(unit.path, self.cell, outline, [self._described(unit, tensor) for tensor in tensors])
        if self.is_rehearsal:
            script.calls.append(call)
            script.last_uses |= {(number, at): last for at, one in enumerate(call.values) if one.sample is not None}
        elif call != script.calls[number]:
            raise _strayed(f"{unit.path} gives results of other shapes")
        for index, tensor in enumerate(tensors):
            if (number, index) in script.last_uses:
                # As it is now, since the next cell repeats what the model's code goes on to do to it.
                self.values[number, index] = tensor.clone(memory_format=torch.contiguous_format)

    def _described(self, unit: Unit, tensor: torch.Tensor) -> Value:
        steers = self.is_rehearsal and unit.cell is None and not (tensor.is_floating_point() or tensor.is_complex())
        varies = type(tensor) is torch.Tensor and tensor.untyped_storage() in self.stage.varying
        sample = tensor.to("cpu", copy=True) if steers else None
        # Asking a deferred tensor would gather it.
        return Value(tuple(tensor.shape), tensor.dtype, getattr(tensor, "own", tensor).requires_grad, varies, sample)
