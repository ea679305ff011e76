"""The two models, with their modules and tensors matched by name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ..._library import Error
from ..._live.description import refusal
from ..._live.regions import Region
from .._grid import AXES
from .._parallel import Parallel, parallel_of
from .._tensors.layout import layout_of
from .ranks import Axis, Processes

_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod")

Named = list[tuple[str, nn.Module]]


def _walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """A wrapper has the name of what it wraps, and comes before it."""
    yield path, module
    for key, child in module._modules.items():
        if child is not None:
            is_wrapped = key in _WRAPPED or isinstance(module, nn.parallel.DistributedDataParallel)
            yield from _walk(child, path if is_wrapped else f"{path}.{key}".lstrip("."))


def _tensors(modules: Named) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of a state dict. A tied one comes under each of its names."""
    for path, module in modules:
        kept = [(key, one) for key, one in module._buffers.items() if key not in module._non_persistent_buffers_set]
        for key, tensor in [*module._parameters.items(), *kept]:
            if tensor is not None:
                yield f"{path}.{key}".lstrip("."), tensor


def _ours(model: nn.Module) -> Parallel | None:
    try:
        return parallel_of(model)
    except Error:
        return None


@dataclass(frozen=True)
class Held:
    """A tensor of the parallel model on this rank."""

    name: str
    tensor: torch.Tensor
    region: Region

    @property
    def cut_over(self) -> tuple[str, ...]:
        if not isinstance(self.tensor, DTensor):
            return ()
        axes = zip(self.tensor.device_mesh.mesh_dim_names or (), self.tensor.placements, strict=False)
        return tuple(name for name, placement in axes if not placement.is_replicate())


class Pair:
    def __init__(self, parts: Sequence[nn.Module], whole: nn.Module, group: dist.ProcessGroup | None) -> None:
        self.whole = whole
        self.whole_modules: Named = list(_walk(whole))
        self.parallel_modules: Named = [named for part in parts for named in _walk(part)]
        self.ours = _ours(parts[0])
        self.grid = self.ours.grid if self.ours else None
        self.group = group or (self.grid.group(*AXES) if self.grid else dist.group.WORLD)
        self.tensors: dict[str, torch.Tensor] = {}
        """The whole model's, by first name."""
        self.first_names: dict[str, str] = {}
        firsts: dict[int, str] = {}
        for name, tensor in _tensors(self.whole_modules):
            self.first_names[name] = firsts.setdefault(id(tensor), name)
            self.tensors.setdefault(self.first_names[name], tensor)
        self.parameters = {name: one for name, one in self.tensors.items() if isinstance(one, nn.Parameter)}
        self.held: dict[str, list[Held]] = {name: [] for name in self.tensors}
        """A tensor that is tied in the whole model may be several here, or none."""
        self.reshard()
        Processes(self.group).refuse_together([*self._check_whole(), *self._match()])

    def reshard(self) -> None:
        """FSDP2 leaves some parameters gathered after a forward pass."""
        from torch.distributed.fsdp import FSDPModule

        for _, module in self.parallel_modules:
            if isinstance(module, FSDPModule):
                module.reshard()

    def _check_whole(self) -> Iterator[Error]:
        works = "a second model with the same weights: copy.deepcopy(model), before it is cut"
        own = {id(tensor) for _, tensor in _tensors(self.parallel_modules)}
        for name, tensor in self.parameters.items():
            if isinstance(tensor, DTensor):
                yield refusal("the whole model is cut too", f"its {name} is a DTensor", works)
            elif id(tensor) in own:
                yield refusal("the two models are not separate", f"they share {name}", works)
            elif tensor.is_meta:
                yield refusal("the whole model has no weights", f"its {name} is on the meta device", works)

    def _match(self) -> Iterator[Error]:
        for name, tensor in _tensors(self.parallel_modules):
            if tensor.is_meta:
                continue
            first, layout = self.first_names.get(name), layout_of(tensor)
            if first is not None and tuple(layout.shape) == tuple(self.tensors[first].shape):
                region = layout.regions.get(dist.get_rank())
                if region is not None and not any(one.tensor is tensor for one in self.held[first]):
                    self.held[first].append(Held(name, tensor, region))
            elif not isinstance(tensor, nn.Parameter):
                # A buffer that is cut by hand shows in what its module computes.
                continue
            elif first is None:
                works = "models whose parameters have the same names; wrap both alike"
                yield refusal(f"cannot compare {name}", "the whole model has no such parameter", works)
            else:
                why = f"its shape is {list(layout.shape)}, and {list(self.tensors[first].shape)} in the whole model"
                yield refusal(f"cannot compare {name}", why, "a DTensor, which says where its shard lies")

    def held_parameters(self) -> list[Held]:
        return [one for name in self.parameters for one in self.held[name]]

    def axes(self) -> list[Axis]:
        meshes = [one.tensor.device_mesh for one in self.held_parameters() if isinstance(one.tensor, DTensor)]
        groups = [
            (mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else f"mesh dim {dim}", mesh.get_group(dim))
            for mesh in dict.fromkeys([self.grid.mesh] if self.grid else meshes)
            for dim in range(mesh.ndim)
            if mesh.size(dim) > 1
        ]
        return list(dict.fromkeys((name, tuple(dist.get_process_group_ranks(group))) for name, group in groups))


def outermost(modules: Named) -> Named:
    """Each module once, and none that a wrapper stands for."""
    found: dict[int, tuple[str, nn.Module]] = {}
    for index, (name, module) in enumerate(modules):
        if index == 0 or modules[index - 1][0] != name:
            found.setdefault(id(module), (name, module))
    return list(found.values())
