"""A rank's shard as the tensor that a module keeps."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._live.description import Description, Planned, refusal
from ._grid import AXES, Grid
from ._layout import part_of, planned_region
from ._outline import Outline
from ._placing import Company, Placing, placing_for, placing_of
from ._sharded import Sharded, shard_of


def distributed(shard: torch.Tensor, placing: Placing) -> DTensor:
    """Of torch's own class, if that can say all there is to say."""
    if placing.is_regular and not placing.company:
        return DTensor(shard, placing.spec(shard.dtype), requires_grad=False)
    return Sharded.of(shard, placing)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements on this process, as a plain tensor. Gradients pass through."""
    return shard_of(tensor) if isinstance(tensor, DTensor) else tensor


class _Replaced(nn.Parameter):
    """What a whole parameter becomes. torch cannot make it a DTensor in place, and its optimizer would do nothing."""

    @property
    def grad(self) -> None:
        cause = "an optimizer that was made before it would train nothing"
        raise refusal("parallelize has replaced this parameter", cause, "making the optimizer after parallelize")


def successor(old: nn.Parameter, values: torch.Tensor) -> nn.Parameter:
    """The parameter that takes the place of `old`."""
    new = nn.Parameter(values, old.requires_grad)
    vars(new).update(vars(old))
    if old.grad_dtype != old.dtype:
        new.grad_dtype = old.grad_dtype
    if type(old) is nn.Parameter:
        old.__class__ = _Replaced
    return new


class _Companies:
    """Where stages or ranks have different tensors, a norm of all the gradients has to ask them all."""

    def __init__(self, outline: Outline, told: Description, grid: Grid) -> None:
        self.grid = grid
        is_dealt = any(grid.size(axis) > 1 for one in told.tensors.values() for axis in one.member[2])
        self.is_needed = is_dealt or grid.size("pp") > 1
        # torch asks for no norm on a stage that has no gradients.
        trained = [told.tensors[name] for name in outline.slots if outline.tensor(name).requires_grad]
        stages = {stage for one in trained for stage in one.stages}
        ranks = grid.along(*(axis for axis in AXES if axis != "dp"))
        each = len(ranks) // grid.size("pp")
        self.ranks = tuple(rank for at, rank in enumerate(ranks) if grid.size("pp") == 1 or at // each in stages)

    def of(self, planned: Planned) -> Company | None:
        if not self.is_needed:
            return None
        later = {axis for axis in ("fsdp", "ep", "tp") if self.grid.coordinate(axis)}
        is_first = self.grid.coordinate("pp") == min(planned.stages, default=0)
        return Company(self.ranks, counts=is_first and later <= set(planned.member[2]), leads=not later)


def _copied(shard: torch.Tensor, whole: torch.Tensor, device: torch.device) -> torch.Tensor:
    """It keeps no larger tensor alive."""
    is_whole = shard.shape == whole.shape
    return shard.to(shard.device if shard.is_meta else device, copy=not is_whole).contiguous()


def _cut_wholes(module: nn.Module, state: dict[str, Any], prefix: str, *_rest: Any) -> None:
    """Lets load_state_dict take a whole model's tensors too."""
    for key, held in module._parameters.items():
        given = state.get(prefix + key)
        is_plain = isinstance(given, torch.Tensor) and not isinstance(given, DTensor)
        if isinstance(held, DTensor) and is_plain and given.shape == held.shape:
            placing = placing_of(held)
            state[prefix + key] = distributed(part_of(given.detach(), placing.region).contiguous(), placing)


def put_shards(outline: Outline, told: Description, grid: Grid, offloads: bool = False) -> None:
    """Each parameter becomes this process's shard of it, one at a time. fsdp does not cut buffers."""
    companies = _Companies(outline, told, grid)
    for name, slots in outline.slots.items():
        whole, planned = slots[0].tensor, told.tensors[name]
        # Another stage's never comes to the device.
        home = grid.device if grid.size("pp") == 1 or grid.coordinate("pp") in planned.stages else torch.device("meta")
        if not isinstance(whole, nn.Parameter):
            kept = _copied(part_of(whole, planned_region(planned, grid, ("ep", "tp"))), whole, home)
        elif len(grid.ranks) == 1 and (whole.is_meta or whole.device == grid.device):
            continue
        else:
            placing = placing_for(planned, grid, companies.of(planned))
            device = torch.device("cpu") if offloads and whole.dim() and home == grid.device else home
            shard = _copied(part_of(whole.detach(), placing.region), whole, device)
            kept = successor(whole, distributed(shard, placing) if len(grid.ranks) > 1 else shard)
        for slot in slots:
            slot.set(kept)
    for module in outline.model.modules():
        if module._parameters:
            module.register_load_state_dict_pre_hook(_cut_wholes)
        for key, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                module._buffers[key] = buffer.to(grid.device)
