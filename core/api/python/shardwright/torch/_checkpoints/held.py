"""The tensors that this process holds of a cut model, as a checkpoint knows them."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ..._live.description import Planned, is_below
from ..._live.regions import Region, whole
from .._outline import TORCH_WRAPPERS, Outline, core_of
from .._parallel import Parallel
from .._tensors.layout import layout_of, planned_region


@dataclass(frozen=True)
class Held:
    tensor: torch.Tensor
    planned: Planned
    region: Region

    @property
    def shard(self) -> torch.Tensor:
        """Writing to it changes the tensor."""
        return local_part(self.tensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def own_region(tensor: torch.Tensor) -> Region:
    return layout_of(tensor).regions[dist.get_rank()]


def saved_name(outline: Outline, name: str) -> str:
    """An adapter's wrappers stay in it, since they tell its tensors from the base's."""
    live = ".".join(word for word in outline.live_names[name].split(".") if word not in TORCH_WRAPPERS)
    # An adapter that came after parallelize has its PeftModel outside the outline.
    return "base_model.model." + live if outline.added and core_of(outline.model) is outline.body else live


def with_extra_state(parallel: Parallel) -> dict[str, nn.Module]:
    """By path, the modules that have a `get_extra_state`, but for those whose tensors are another stage's."""
    outline, found = parallel.outline, {}
    for path, module in outline.modules.items():
        if type(core := core_of(module)).get_extra_state is not nn.Module.get_extra_state:
            below = [first for name, first in outline.first_names.items() if is_below(name, path)]
            if not below or any(name in outline.slots for name in below):
                found[path] = core
    return found


def held_by(parallel: Parallel) -> dict[str, Held]:
    """By first name."""
    # After a forward pass that has had no backward pass, some modules have gathered weights.
    for unit in parallel.replicas.units.values() if parallel.replicas else ():
        unit.reshard()
    found = {}
    for name in parallel.outline.slots:
        tensor, planned = parallel.outline.tensor(name), parallel.told.tensors[name]
        if isinstance(tensor, DTensor):
            region = own_region(tensor)
        elif list(tensor.shape) == planned.shape:
            region = whole(planned.shape)
        else:
            region = planned_region(planned, parallel.grid, ("ep", "tp"))
        found[name] = Held(tensor, planned, region)
    return found
