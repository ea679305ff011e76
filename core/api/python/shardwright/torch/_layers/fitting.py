"""What a family's table `live` has a cut module see while it runs: its share of whole tensors, and other attributes."""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from ..._library import Error
from ..._live.description import joined
from ..._live.joints import Cut, cannot_place
from ..._live.regions import length, ranges_from
from ..._live.tables import dim_named, paths_in, table_of
from .._outline import copies_of, core_of
from .._running import around
from .collectives import Group, all_gather, sliced, with_complete_gradient
from .cut_layer import CutLayer
from .weights import as_addend

_ABSENT = object()


def _names_of(module: nn.Module) -> list[str]:
    return list(inspect.signature(core_of(module).forward).parameters)


def _cut_for(layer: CutLayer, part: str, form: list[str]) -> Cut | None:
    """None if the module runs with all of what the form measures."""
    dim, measure = next(((dim, measure) for dim, measure in enumerate(form) if measure), (0, ""))
    if found := dim_named(layer.told, part, measure):
        cut = layer.layer.cuts_as_run.get(found[0])
        return Cut(dim, cut.size, cut.ranges) if cut and cut.dim == found[1] else None
    heads = layer.layer.heads
    if heads and measure == "heads":
        return Cut(dim, heads[0].count, tuple(ranges_from(one.own) for one in heads))
    if heads and measure == "groups":
        return Cut(dim, heads[0].group_count, tuple(ranges_from(one.groups) for one in heads))
    return None


def _repeated(cut: Cut, times: int) -> Cut:
    """For a dim that has the measure several times over, as one of batch × heads does."""
    turns = range(0, times * cut.size, cut.size)
    ranges = tuple(tuple((turn + begin, turn + end) for turn in turns for begin, end in own) for own in cut.ranges)
    return Cut(cut.dim, times * cut.size, ranges)


class _Callers:
    """The arguments of the modules that are running. A flag may not be handed down to the layer that it concerns."""

    def __init__(self) -> None:
        self.watched: set[nn.Module] = set()
        self.given: dict[nn.Module, dict[str, Any]] = {}

    def watch(self, module: nn.Module) -> None:
        if module not in self.watched:
            self.watched.add(module)
            module.register_forward_pre_hook(functools.partial(self._enter, _names_of(module)), with_kwargs=True)
            module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, names: list[str], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.given[module] = dict(zip(names, args, strict=False)) | kwargs

    def _leave(self, module: nn.Module, _args: Any, _output: Any) -> None:
        self.given.pop(module, None)

    def ask_for(self, flag: str) -> bool:
        """The outermost that says anything decides, by an argument or else by its config."""
        said = [given.get(flag) for given in self.given.values()]
        said += [getattr(getattr(module, "config", None), flag, None) or None for module in self.given]
        return bool(next((one for one in said if one is not None), False))


class Fitting:
    """For one part of a layer. Making one changes nothing, and refuses what cannot be placed."""

    def __init__(self, layer: CutLayer, part: str, path: str, callers: _Callers) -> None:
        self.callers = callers
        self.layer, self.path, self.module = layer, path, layer.outline.modules[path]
        table, core = table_of(layer.told, part), core_of(self.module)
        for key, value in table.needs.items():
            if getattr(core, key, value) != value:
                raise cannot_place(
                    layer.layer.path, f"{joined(path, key)} is {getattr(core, key)}, and must be {value}"
                )

        def cuts(forms: dict[str, list[str]]) -> dict[str, tuple[int, Cut]]:
            return {key: (len(form), cut) for key, form in forms.items() if (cut := _cut_for(layer, part, form))}

        def is_kept_whole(key: str) -> bool:
            name = layer.outline.first_names.get(joined(path, key))
            return isinstance(getattr(core, key, None), torch.Tensor) and name not in layer.layer.tensors

        kept = {key: form for key, form in table.buffers.items() if is_kept_whole(key)}
        self.buffers = cuts(kept)
        is_summed = (
            not layer.told.modules[part].children
            and path in layer.layer.joints
            and any(not step.cut for step in layer.layer.joints[path].after)
        )
        self.addends = [key for key in kept if key not in self.buffers and is_summed]
        """What has a row for each of the result's features is added to a partial sum, so one rank alone adds it."""
        self.inputs, self.results, self.sets = cuts(table.inputs), cuts(table.results), table.sets
        self.result_index = table.result_index
        self.names = _names_of(core) if self.inputs else []
        self.replaced: list[tuple[nn.Module, str, Any]] = []

    def apply(self, group: Group) -> None:
        self.group = group
        if self.buffers or self.addends or self.sets:
            around(self.module, self._enter, self._leave, innermost=True)
        if self.inputs:
            self.module.register_forward_pre_hook(self._own_inputs, with_kwargs=True)
        if self.results:
            names = self.path.split(".")
            for depth in range(len(names) + 1):
                self.callers.watch(self.layer.outline.modules[".".join(names[:depth])])
            self.module.register_forward_hook(self._whole_result, prepend=True)

    def _own(self, key: str, x: Any, dims: int, cut: Cut) -> Any:
        if not isinstance(x, torch.Tensor) or x.dim() != dims or x.shape[cut.dim] == 1:
            return x
        times, rest = divmod(x.shape[cut.dim], cut.size)
        if rest:
            raise Error(f"{key} of {self.path} has the shape {list(x.shape)}, which is not as its family describes it")
        rows = x.unflatten(cut.dim, (times, cut.size))
        return sliced(rows, cut.dim + 1, cut.ranges[self.layer.rank]).flatten(cut.dim, cut.dim + 1)

    def _enter(self, _module: nn.Module) -> None:
        """An entry of the module's own __dict__ hides a buffer, which stays whole for whatever saves or moves it."""
        for core in copies_of(self.module):
            seen = self.sets | {key: as_addend(getattr(core, key), self.group) for key in self.addends}
            for key, (dims, cut) in self.buffers.items():
                whole = getattr(core, key)
                whole = with_complete_gradient(whole, self.group) if whole.requires_grad else whole
                seen[key] = self._own(key, whole, dims, cut)
            self.replaced += [(core, key, core.__dict__.get(key, _ABSENT)) for key in seen]
            core.__dict__.update(seen)

    def _leave(self, _module: nn.Module) -> None:
        while self.replaced:
            core, key, value = self.replaced.pop()
            del core.__dict__[key]
            if value is not _ABSENT:
                core.__dict__[key] = value

    def _own_inputs(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        def own(key: str, x: Any) -> Any:
            return self._own(key, x, *self.inputs[key]) if key in self.inputs else x

        named = tuple(map(own, self.names, args))
        return named + args[len(named) :], {key: own(key, value) for key, value in kwargs.items()}

    def _whole_result(self, _module: nn.Module, _args: Any, output: Any) -> Any:
        at = self.result_index
        own = output[at] if isinstance(output, tuple | list) and at < len(output) else None
        for flag, (dims, cut) in self.results.items():
            if isinstance(own, torch.Tensor) and own.dim() == dims and self.callers.ask_for(flag):
                times = own.shape[cut.dim] // length(cut.ranges[self.layer.rank])
                whole = all_gather(own, _repeated(cut, times), self.group, has_complete_gradient=True)
                return type(output)((*output[:at], whole, *output[at + 1 :]))
        return output


def fittings_of(layers: list[CutLayer]) -> list[Fitting]:
    found, callers = [], _Callers()
    for layer, part in ((one, part) for one in layers for part in one.told.parts_of(one.layer.path)):
        table = table_of(layer.told, part)
        if table.buffers or table.inputs or table.results or table.sets or table.needs:
            paths = [path for path in paths_in(layer.told, part) if path in layer.outline.modules]
            found += [Fitting(layer, part, path, callers) for path in paths[:1]]
    return found
