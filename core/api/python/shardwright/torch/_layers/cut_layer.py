"""A cut layer in a live model: its modules' hooks, and the weights that they see."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._library import Error
from ..._live.description import Description, joined, refusal
from ..._live.experts import padding_of
from ..._live.joints import Cut, Joint, Layer, Step, cannot_place
from ..._live.regions import dims_cut, indices, length, regions_of
from .._outline import Outline, Slot, copies_of, core_of
from .._running import Running, around
from .._tensors.shards import local_of
from .collectives import Group, after_step, all_gather, with_complete_gradient
from .deferred import Deferred
from .sums import Sum
from .weights import Weight, scaled_gradient, summing


def mapped(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Tables are left alone: modules use those to hand each other their own heads."""
    if type(value) in (tuple, list):
        return type(value)(mapped(change, item) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def with_first(change: Callable[[torch.Tensor], torch.Tensor], output: Any) -> Any:
    return change(output) if isinstance(output, torch.Tensor) else type(output)((change(output[0]), *output[1:]))


def encloses(told: Description, outline: Outline, path: str) -> bool:
    return path in outline.modules and outline.names_below(path) <= set(told.tensors_of(path))


class CutLayer:
    """Making one changes nothing, and refuses what cannot be placed."""

    def __init__(self, layer: Layer, told: Description, outline: Outline, rank: int) -> None:
        self.layer, self.told, self.outline, self.rank = layer, told, outline, rank
        tp = told.size("tp")
        self.weights: dict[str, Weight] = {}
        for name in layer.tensors:
            planned, cut = told.tensors[name], None
            for dim in dims_cut(planned.spec, "tp"):
                regions = regions_of(planned.spec, planned.shape, {"tp": tp})
                cut = Cut(dim, planned.shape[dim], tuple(region[dim] for region in regions))
            weight = self.weights[name] = Weight(planned.shape, cut, layer.uses[name], name in layer.complete)
            weight.padding = padding_of(told, layer.path, name)
            run = layer.cuts_as_run.get(name)
            if cut and run and not weight.use.takes and run.ranges[rank] != cut.ranges[rank]:
                places = {index: place for place, index in enumerate(indices(cut.ranges[rank]))}
                weight.rows = cut.dim, torch.tensor([places[one] for one in indices(run.ranges[rank])], device="cpu")
        self.slots = {name: self._own_slots(name) for name in layer.tensors}
        self._check()
        self.final_sum: Callable[[torch.Tensor, Group], torch.Tensor] | None = None
        """Replaces the all-reduce after which the layer cuts nothing more."""
        self.depth = 0
        self.joined: set[str] = set()
        """The modules whose collectives have run since the layer began."""
        self.scope: nn.Module | None = None
        self.used: dict[tuple[str, bool], torch.Tensor] = {}
        self.entered: tuple[weakref.ref[torch.Tensor], torch.Tensor] | None = None

    def _check(self) -> None:
        path, modules = self.layer.path, self.outline.modules
        for part in [*self.layer.joints, *self.layer.entries]:
            if part not in modules:
                raise cannot_place(path, f"the model has no module {part} to hold a collective")
        for name, weight in self.weights.items():
            is_parameter = any(slot.key in slot.module._parameters for slot in self.slots[name])
            if (weight.use.gathers or weight.use.takes) and not is_parameter:
                cause = "it would have to be gathered for use, and only parameters are"
                raise refusal(f"cannot cut {name} in a live model", cause, "rules that leave it whole")
        for name in sorted(self.outline.names_below(path)) if path in modules else ():
            if not self.told.tensors[name].is_described:
                raise cannot_place(path, f"nothing describes its parameter {name}")

    def _own_slots(self, name: str) -> list[Slot]:
        """Of a tied tensor's, those in this layer."""
        paths = [
            joined(part, role["path"])
            for part in self.told.parts_of(self.layer.path)
            for role in self.told.modules[part].roles.values()
            if role.get("tensor") == name
        ]
        holders = [self.outline.modules.get(path.rpartition(".")[0]) for path in paths]
        return [slot for slot in self.outline.slots[name] if slot.module in map(core_of, holders)]

    def used_size(self, name: str, dim: int) -> int:
        weight = self.weights[name]
        if weight.use.takes and weight.use.takes.dim == dim:
            return length(weight.use.takes.ranges[self.rank])
        if weight.use.gathers or not weight.cut or weight.cut.dim != dim:
            return weight.shape[dim]
        if weight.padding:
            return weight.padding.size_for(length(weight.cut.ranges[self.rank]))
        return len(weight.rows[1]) if weight.rows else length(weight.cut.ranges[self.rank])

    def apply(self, group: Group, varying: WeakIdKeyDictionary) -> None:
        """`varying` has the storages of the values that differ from rank to rank, and have left their layers."""
        self.group, self.varying = group, varying
        modules = self.outline.modules
        for path, joint in self.layer.joints.items():
            self._join(path, modules[path], joint)
        for path in self.layer.entries:
            modules[path].register_forward_pre_hook(self._enter_with, with_kwargs=True, prepend=True)
        holders = [slot.module for slots in self.slots.values() for slot in slots]
        parts = [
            modules[path] for path in [*self.told.parts_of(self.layer.path), *self.layer.joints] if path in modules
        ]
        for module in dict.fromkeys(parts + holders):
            around(module, self._enter, self._leave)
        if self.layer.path in modules:
            modules[self.layer.path].register_forward_hook(self._mark_outputs, with_kwargs=True)
            modules[self.layer.path].register_forward_hook(self._require_joints, prepend=True)
        for name, slots in self.slots.items():
            for slot in slots:
                Running.show(slot, functools.partial(self.view, name))

    def _enter(self, module: nn.Module) -> None:
        self.scope = self.scope or module
        self.depth += 1

    def _leave(self, module: nn.Module) -> None:
        self.depth = max(self.depth - 1, 0)
        if self.depth == 0:
            self.scope = None
            self.used.clear()
            self.joined.clear()
            if any(module is self.outline.modules.get(path) for path in (self.layer.path, *self.layer.entries[-1:])):
                self.entered = None

    def view(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if self.scope is None:
            return self.whole(name, tensor)
        key = name, torch.is_grad_enabled()
        if key not in self.used:
            shards = {name: local_of(tensor)}
            if self.weights[name].is_summed and shards[name].requires_grad and torch.is_grad_enabled():
                shards = self._summed_together() | shards
                cuts = [self.weights[one].cut for one in shards]
                shards = dict(zip(shards, summing(list(shards.values()), cuts, self.group), strict=True))
            self.used |= {(one, key[1]): self.weights[one].as_used(shard, self.group) for one, shard in shards.items()}
        return self.used[key]

    def _summed_together(self) -> dict[str, torch.Tensor]:
        within = set(self.scope.modules()) if self.scope else set()
        held = {name: slot.tensor for name, slots in self.slots.items() for slot in slots if slot.module in within}
        return {name: local_of(one) for name, one in held.items() if self.weights[name].is_summed and one.requires_grad}

    def whole(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """For code outside the layer, where every rank computes the same."""
        weight, cut = self.weights[name], self.weights[name].cut
        if cut is None:
            return local_of(tensor)

        def gathered(shard: torch.Tensor) -> torch.Tensor:
            if weight.is_summed:
                (shard,) = summing([shard], [cut], self.group)
            else:
                shard = scaled_gradient(shard, 1 / self.group.size())
            return all_gather(shard, cut, self.group, has_complete_gradient=not weight.use.gathers)

        return Deferred(weight.shape, local_of(tensor), gathered)

    def _enter_with(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        if not torch.is_grad_enabled():
            return None

        def entered(x: torch.Tensor) -> torch.Tensor:
            if not x.requires_grad or x.untyped_storage() in self.varying:
                return x
            # Q, K and V share one all-reduce.
            if self.entered is None or self.entered[0]() is not x:
                self.entered = weakref.ref(x), with_complete_gradient(x, self.group)
            return self.entered[1]

        return mapped(entered, args), {key: mapped(entered, value) for key, value in kwargs.items()}

    def _mark_outputs(self, _module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        given = [one.untyped_storage() for one in (*args, *kwargs.values()) if type(one) is torch.Tensor]
        for one in output[1:] if isinstance(output, tuple) else ():
            if isinstance(one, torch.Tensor) and not any(one.untyped_storage() is storage for storage in given):
                self.varying[one.untyped_storage()] = True

    def _require_joints(self, module: nn.Module, _args: Any, _output: Any) -> None:
        """A fused kernel may take a part's weights and never call the part, which would leave out its collective."""
        for path, joint in self.layer.joints.items():
            part = self.outline.modules[path]
            if path in self.joined or part is module or not (joint.before or joint.after):
                continue
            for name in (name for name, _ in self.used if any(s.module is core_of(part) for s in self.slots[name])):
                cause = f"it computed with {name} and never called {path}, where the ranks' shares are joined"
                raise cannot_place(self.layer.path, cause)

    def _join(self, path: str, module: nn.Module, joint: Joint) -> None:
        def fits(x: torch.Tensor, step: Step) -> bool:
            if step.cut is None:
                return True
            size = step.cut.size if step.collective == "slice" else length(step.cut.ranges[self.rank])
            return bool(x.is_floating_point() and x.dim() > 0 and x.shape[-1] == size)

        def run(steps: list[Step], x: torch.Tensor) -> torch.Tensor:
            self.joined.add(path)
            for step in steps:
                if not fits(x, step):
                    raise Error(f"{path} has a value of shape {list(x.shape)}, which is not as its family describes it")
                if self.final_sum and step.cut is None and step.has_complete_gradient:
                    x = self.final_sum(x, self.group)
                elif step.waits:
                    x = Sum.of(x, self.group, step.has_complete_gradient)
                else:
                    x = after_step(x, step, self.group)
            return x

        def before(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            # A norm may take its gate too.
            def one(x: torch.Tensor) -> torch.Tensor:
                return run(joint.before, x) if (args and x is args[0]) or fits(x, joint.before[0]) else x

            return mapped(one, args), {key: mapped(one, value) for key, value in kwargs.items()}

        def after(_module: nn.Module, _args: Any, output: Any) -> Any:
            return with_first(functools.partial(run, joint.after), output)

        if joint.before:
            module.register_forward_pre_hook(before, with_kwargs=True)
        # It goes before the hooks that only watch.
        if joint.after:
            module.register_forward_hook(after, prepend=True)
        if joint.lookup:
            _look_up_own_rows(module, joint.lookup, self.rank, self.outline.modules[joint.rows_go_to or path])


def _look_up_own_rows(table: nn.Module, cut: Cut, rank: int, taker: nn.Module) -> None:
    begin, end = cut.ranges[rank][0]
    for copy in copies_of(table):
        if (padding := getattr(copy, "padding_idx", None)) is not None:
            copy.padding_idx = padding - begin if begin <= padding < end else None
    others: list[torch.Tensor] = []

    def before(_module: nn.Module, args: Any) -> Any:
        ids = args[0]
        # An id that no rank has stays out of range, so that it fails on all.
        others[:] = [((ids >= 0) & (ids < begin)) | ((ids >= end) & (ids < cut.size))]
        return (ids - begin).masked_fill(others[0], 0), *args[1:]

    def after(_module: nn.Module, _args: Any, rows: torch.Tensor) -> torch.Tensor:
        return rows.masked_fill(others.pop()[..., None], 0)

    table.register_forward_pre_hook(before)
    if taker is table:
        table.register_forward_hook(after, prepend=True)
    else:
        taker.register_forward_pre_hook(lambda module, args: after(module, args, args[0]), prepend=True)
