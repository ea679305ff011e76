"""dp and fsdp: which parameters are gathered together, when, and over which replicas their gradients are averaged."""

import contextlib
import fnmatch
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._live.description import Description, Planned, refusal
from ..._live.regions import dims_cut, shape_of
from .._grid import Grid, mesh_of
from .._layers.deferred import Deferred
from .._outline import Outline
from .._running import Running, View, is_going_back
from .._tensors.layout import planned_region
from .._tensors.placing import placing_of
from .._tensors.sharded import Sharded, has_users_hooks
from .._tensors.shards import local_of
from .fsdp import Held, Policies, Unit, apart, pairs_of

REPLICAS = ("dp", "fsdp", "ep")


class Choices:
    """What `fsdp_options` asks for. Making one changes nothing."""

    def __init__(self, options: Mapping[str, Any], outline: Outline, told: Description, sizes: dict[str, int]) -> None:
        usual = {"mp_policy": MixedPrecisionPolicy(), "offload_policy": OffloadPolicy(), "reshard_after_forward": True}
        self.has_replicas = math.prod(sizes[axis] for axis in REPLICAS) > 1
        for key in options:
            if key not in (*usual, "blocks"):
                raise refusal(f"fsdp_options has `{key}`", "there is no such option", ", ".join((*usual, "blocks")))
            if not self.has_replicas:
                raise refusal(f"fsdp_options has `{key}`", "there is one replica, so FSDP2 does not run", "dp or fsdp")
        self.policies = Policies(**{key: options.get(key, value) for key, value in usual.items()})
        if not isinstance(self.policies.reshard_after_forward, bool):
            raise refusal("cannot reshard to fewer ranks", "that mesh is not the job's", "True or False, or dp × fsdp")
        self.offloads = isinstance(self.policies.offload_policy, CPUOffloadPolicy)
        self.changes_values = self.offloads or self.policies.mp_policy != usual["mp_policy"]
        self.blocks = [path for cell in told.cells for path in cell if path in outline.modules]
        if not told.family and len({_runner(path, outline) for path in self.blocks}) > 1:
            # Nothing says which stacks are towers. These two modules run whenever the model does.
            sure = outline.body, getattr(outline.body, "get_decoder", lambda: None)()
            self.blocks = [path for path in self.blocks if _runner(path, outline) in sure]
        if "blocks" in options:
            self.blocks = [path for pattern in options["blocks"] for path in _matches(pattern, outline)]


def _matches(pattern: str, outline: Outline) -> list[str]:
    alike = (path for path in outline.modules if path and path.count(".") == pattern.count("."))
    if paths := fnmatch.filter(alike, pattern):
        return paths
    raise refusal(f"fsdp_options has the blocks `{pattern}`", "no module has such a path", "one like model.layers.*")


def _replica_axes(planned: Planned) -> tuple[str, ...]:
    """The ranks of ep have other experts, and the same of all else."""
    return REPLICAS[:2] if dims_cut(planned.spec, "ep") else REPLICAS


def _runner(path: str, outline: Outline) -> nn.Module:
    """The nearest module above it that is no mere list."""
    above = outline.modules[path := path.rpartition(".")[0]]
    return _runner(path, outline) if path and type(above).forward is nn.Module.forward else above


def _generate_together(module: nn.Module, grid: Grid) -> None:
    """transformers' generate goes on until all have ended, if it sees FSDP. Its own way asks the default group."""

    def goes_on(has_ended: bool, waits: bool, device: torch.device) -> bool:
        going = torch.tensor(int(not has_ended), device=device)
        if waits:
            dist.all_reduce(going, group=grid.group("fsdp", "ep"))
        return bool(going)

    if hasattr(type(module), "_has_unfinished_sequences"):
        needs_others = grid.size("fsdp") * grid.size("ep") > 1
        vars(module).update(
            _is_fsdp_managed_module=needs_others, _fsdp_use_orig_params=True, _has_unfinished_sequences=goes_on
        )


@dataclass
class _Turn:
    """One call of a module that runs blocks. A replica may skip some of them, as under layer drop."""

    runner: nn.Module
    waiting: list[Unit]
    has_gradients: bool

    def catch_up(self, value: Any, unit: Unit | None = None) -> Any:
        """Stands in for the blocks before `unit`, or else for all the rest."""
        while self.waiting and (first := self.waiting.pop(0)) is not unit:
            value = first.stand_in(value, self.has_gradients)
        return value


class DataParallel:
    """Each block is a unit of FSDP2's, and the root has the rest. A tower that some replicas skip is thus no harm.

    A unit is opened by whichever of its modules is called first, as wrappers and `generate` pass the outer ones by.
    """

    def __init__(
        self, outline: Outline, told: Description, grid: Grid, choices: Choices, varying: WeakIdKeyDictionary
    ) -> None:
        self.grid, self.choices, self.varying = grid, choices, varying
        self.is_accumulating = False
        self.openers: dict[Unit, list[nn.Module]] = defaultdict(list)
        self.is_passed_by = False
        """FSDP2 has nothing to do in this pass: nothing is sharded, and there are no gradients."""
        self._mesh = functools.cache(self._new_mesh)
        self.averaged: dict[tuple[str, ...], list[Held]] = defaultdict(list)
        blocks = list(dict.fromkeys(outline.modules[path] for path in choices.blocks))
        holders = Counter(module for block in blocks for module in block.modules())
        homes = {module: block for block in blocks for module in block.modules() if holders[module] == 1}
        kinds = self._kinds(outline, told, homes)
        mesh = self._mesh(REPLICAS, True)
        self.units = {
            module: Unit(module, [(own, held) for (own, _), held in kinds[key].items()], mesh, choices.policies)
            for key, module in (*((block, block) for block in blocks if block in kinds), (None, outline.model))
        }
        self.root = self.units[outline.model]
        self.stacks: dict[nn.Module, list[Unit]] = defaultdict(list)
        """The blocks that a module runs in turn. A pipeline runs some of them at a time."""
        for path, module in outline.modules.items() if grid.size("pp") == 1 else ():
            if module in self.units and module is not outline.model:
                self.stacks[_runner(path, outline)].append(self.units[module])
        self.turns: list[_Turn] = []
        for module in outline.model.modules():
            _generate_together(module, grid)
            if next(module.parameters(), None) is not None:
                units = [self.root, *([self.units[homes[module]]] if homes.get(module) in self.units else [])]
                module.register_forward_pre_hook(functools.partial(self._enter, units), with_kwargs=True, prepend=True)
                module.register_forward_hook(functools.partial(self._leave, units), always_call=True)

    def _new_mesh(self, axes: tuple[str, ...], is_sharded: bool) -> DeviceMesh:
        ranks, shards = self.grid.along(*axes), self.grid.size("fsdp") if is_sharded else 1
        if shards == len(ranks):
            return mesh_of(ranks, {"shard": shards}, self.grid.device)
        if shards > 1:
            table = torch.tensor(ranks, device="cpu").view(self.grid.size("dp"), shards, -1)
            ranks = table.transpose(1, 2).flatten().tolist()
        return mesh_of(ranks, {"replicate": len(ranks) // shards, "shard": shards}, self.grid.device)

    def _kinds(self, outline: Outline, told: Description, homes: dict[nn.Module, nn.Module]) -> dict[Any, Any]:
        """For each block, and for the root under None, the parameters that FSDP2 can move together."""
        kinds: dict[Any, Any] = defaultdict(lambda: defaultdict(list))
        for name, slots in outline.slots.items():
            tensor, planned = slots[0].tensor, told.tensors[name]
            axes = _replica_axes(planned)
            if not isinstance(tensor, nn.Parameter):
                continue
            has_replicas = len(self.grid.along(*axes)) > 1
            held = Held(name, slots, shape_of(planned_region(planned, self.grid, ("ep", "tp"))))
            if has_replicas:
                self.averaged[axes].append(held)
            # FSDP2 takes no scalars.
            if tensor.dim() and (has_replicas or self.choices.changes_values):
                owners = {homes.get(slot.module) for slot in slots}
                mesh = self._mesh(axes, bool(dims_cut(planned.spec, "fsdp")))
                kinds[owners.pop() if len(owners) == 1 else None][mesh, tensor.dtype].append(held)
                for slot in slots:
                    Running.show(slot, functools.partial(self._guarded, held, Running.shown(slot)))
        return kinds

    def _guarded(self, held: Held, view: View, tensor: torch.Tensor) -> torch.Tensor:
        """Outside its unit a parameter is only a shard, and its gradient would not be averaged."""
        if not isinstance(tensor, DTensor) or (self.is_passed_by and not torch.is_grad_enabled()):
            return view(tensor)

        def refuse(_own: torch.Tensor) -> NoReturn:
            works = 'fsdp_options={"blocks": [...]} without that block'
            raise refusal(f"cannot compute with {held.name} here", "it is gathered only while its block runs", works)

        return Deferred(held.shape, tensor, refuse)

    def _enter(self, units: list[Unit], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        for unit in units:
            openers = self.openers[unit]
            openers.append(module)
            if len(openers) > 1:
                continue
            if unit is self.root:
                self._begin()
            if self._is_due(unit):
                if self.turns and unit in self.turns[-1].waiting:
                    args, kwargs = self.turns[-1].catch_up((args, kwargs), unit)
                args, kwargs = self._marked((args, kwargs), unit.open(args, kwargs))
        if module in self.stacks and not self.is_passed_by and not is_going_back():
            self.turns.append(_Turn(module, list(self.stacks[module]), torch.is_grad_enabled()))
        return args, kwargs

    def _leave(self, units: list[Unit], module: nn.Module, _args: Any, output: Any) -> Any:
        if self.turns and self.turns[-1].runner is module:
            turn = self.turns.pop()
            # There is no output if it has raised.
            output = output if output is None else turn.catch_up(output)
            # The root must come first going back, whether or not this is a block's own output.
            output = apart(output) if turn.has_gradients and len(self.openers[self.root]) == 1 else output
        for unit in reversed(units):
            openers = self.openers[unit]
            # An earlier hook may have raised.
            if not openers or openers[-1] is not module:
                continue
            openers.pop()
            if not openers and self._is_due(unit):
                output = self._marked(output, unit.close(output))
                # No backward pass will put the shards back.
                if unit is self.root and not torch.is_grad_enabled() and not is_going_back():
                    for one in self.units.values():
                        one.reshard()
        return output

    def _marked(self, before: Any, after: Any) -> Any:
        """FSDP2 may have cast values that differ between the ranks of tp, and their layers must still know them."""
        for old, new in pairs_of(before, after) if self.varying else ():
            if type(old) is torch.Tensor and old.untyped_storage() in self.varying:
                self.varying[new.untyped_storage()] = True
        return after

    def recover(self) -> None:
        if self.root.awaits_end and not self.is_accumulating and not is_going_back():
            self._forget_pass()

    def _begin(self) -> None:
        self.recover()
        self.is_passed_by = not (torch.is_grad_enabled() or self.grid.size("fsdp") > 1 or self.choices.changes_values)
        if not self.is_passed_by and not is_going_back():
            for held in (one for alike in self.averaged.values() for one in alike if one.shape):
                if has_users_hooks(held.slots[0].tensor) and torch.is_grad_enabled():
                    cause = "FSDP2 computes the gradient of a gathered copy"
                    raise refusal(f"cannot run the hook of {held.name}", cause, "register_post_accumulate_grad_hook")
            for unit in self.units.values():
                unit.follow()
            self.root.lead(self._finish, list(self.units.values()))

    def _forget_pass(self) -> None:
        """After one that failed, as for want of memory. FSDP2 would never finish another."""
        self.root.module.reset_iter_state()
        for held in (one for alike in self.averaged.values() for one in alike):
            held.is_used = held.is_new = False

    def _is_due(self, unit: Unit) -> bool:
        return not self.is_passed_by and not (unit is self.root and is_going_back() and unit.is_going_back)

    @torch.no_grad()
    def _finish(self) -> None:
        """Averages the scalars' gradients, and takes away the zeros of parameters that no replica has used."""
        for axes in sorted(self.averaged):
            trained = [one for one in self.averaged[axes] if one.slots[0].tensor.requires_grad]
            scalars = [one.slots[0].tensor for one in trained if not one.shape]
            unused = [at for at, one in enumerate(trained) if not _has_gradient(one)]
            sums = torch.ones(len(trained) + len(scalars), dtype=torch.float64, device=self.grid.device)
            if unused:
                sums[unused] = 0
            for at, scalar in enumerate(scalars, len(trained)):
                sums[at] = 0 if scalar.grad is None else local_of(scalar.grad)
            group = self.grid.group(*axes)
            dist.all_reduce(sums, group=group)
            for scalar, total in zip(scalars, sums[len(trained) :], strict=True):
                scalar.grad = Sharded.of((total / group.size()).to(scalar.dtype), placing_of(scalar))
            # Only a replica that has passed something by need wait for the answer.
            for at, users in zip(unused, sums[unused].tolist() if unused else (), strict=True):
                if not users and (trained[at].is_new or not trained[at].shape):
                    trained[at].slots[0].tensor.grad = None
            for one in trained:
                one.is_used = one.is_new = False

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """The backward passes inside send no gradients. Their sum is averaged on the way out."""
        root = self.root.module
        self.root.lead(self._finish, list(self.units.values()))
        self.is_accumulating = True
        root.set_manual_backward_finalization(True)
        root.set_requires_gradient_sync(False)
        try:
            yield
            root.set_requires_gradient_sync(True)
            root.finalize_backward()
        except BaseException:
            self._forget_pass()
            raise
        finally:
            self.is_accumulating = False
            root.set_requires_gradient_sync(True)
            root.set_manual_backward_finalization(False)


def _has_gradient(held: Held) -> bool:
    return held.is_used if held.shape else held.slots[0].tensor.grad is not None
