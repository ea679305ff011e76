"""A rank's shard as the tensor that a module keeps."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..._live.description import Description, refusal
from .._grid import WITHIN_STAGE, Grid
from .._outline import Outline
from .layout import part_of, planned_region
from .placing import Company, placing_for, placing_of
from .sharded import Sharded, shard_of


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements on this process, as a plain tensor. Gradients pass through."""
    return shard_of(tensor) if isinstance(tensor, DTensor) else tensor


_replaced = WeakIdKeyDictionary()
"""Whole parameters that something still holds. torch cannot make one a DTensor in place."""


def _check_step(optimizer: torch.optim.Optimizer, *_rest: Any) -> None:
    for parameter in (one for group in optimizer.param_groups for one in group["params"]) if _replaced else ():
        if parameter in _replaced:
            what = f"this optimizer has a parameter of shape {list(parameter.shape)} that has been replaced"
            raise refusal(what, "it would train nothing", "making the optimizer after parallelize")
    # Of torch's optimizers, it alone takes all the parameters as one vector, and reads the loss.
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.LBFGS) else ():
        placings = [one.placing for one in group["params"] if isinstance(one, Sharded)]
        if any(one.company for one in placings):
            raise refusal("LBFGS cannot step under pp", "it would see only this stage's gradients", "tp or fsdp")
        if group["line_search_fn"] and any(one.has_replicas for one in placings):
            raise refusal("LBFGS cannot search a line", "each replica has its own loss", "line_search_fn=None, or tp")


@functools.cache
def _watch_optimizers() -> None:
    """Once a model has been cut. The hook is global, since nothing leads from a parameter to its optimizer."""
    register_optimizer_step_pre_hook(_check_step)


def successor(old: nn.Parameter, values: torch.Tensor) -> nn.Parameter:
    """The parameter that takes the place of `old`."""
    new = nn.Parameter(values, old.requires_grad)
    vars(new).update(vars(old))
    if old.grad_dtype != old.dtype:
        new.grad_dtype = old.grad_dtype
    for hook in (old._backward_hooks or {}).values():
        new.register_hook(hook)
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        new.register_post_accumulate_grad_hook(hook)
    _replaced[old] = True
    _watch_optimizers()
    return new


def _companies(outline: Outline, told: Description, grid: Grid) -> dict[str, Company]:
    if grid.size("pp") == 1:
        return {}
    # torch asks for no norm on a stage that has no gradients.
    trained = [told.tensors[name] for name in outline.slots if outline.tensor(name).requires_grad]
    stages = {stage for one in trained for stage in one.stages}
    every, own = grid.along("pp", *WITHIN_STAGE), grid.along(*WITHIN_STAGE)
    ranks = tuple(rank for at, rank in enumerate(every) if at // len(own) in stages)
    leads, stage = own[0] == dist.get_rank(), grid.coordinate("pp")
    return {name: Company(ranks, leads and stage == min(told.tensors[name].stages), leads) for name in outline.slots}


def _copied(shard: torch.Tensor, whole: torch.Tensor, device: torch.device) -> torch.Tensor:
    """It keeps no larger tensor alive."""
    is_whole = shard.shape == whole.shape
    return shard.to(shard.device if shard.is_meta else device, copy=not is_whole).contiguous()


def _cut_wholes(module: nn.Module, state: dict[str, Any], prefix: str, *_rest: Any) -> None:
    """Lets load_state_dict take a whole model's tensors too."""
    for key, held in module._parameters.items():
        given = state.get(prefix + key)
        if given is None or isinstance(given, DTensor):
            continue
        if isinstance(held, DTensor) and isinstance(given, torch.Tensor) and given.shape == held.shape:
            placing = placing_of(held)
            state[prefix + key] = Sharded.of(part_of(given.detach(), placing.region).contiguous(), placing)


def put_shards(outline: Outline, told: Description, grid: Grid, offloads: bool = False) -> None:
    """Each parameter becomes this process's shard of it, one at a time. fsdp does not cut buffers."""
    companies = _companies(outline, told, grid)
    for name, slots in outline.slots.items():
        whole, planned = slots[0].tensor, told.tensors[name]
        # Another stage's never comes to the device.
        home = grid.device if grid.size("pp") == 1 or grid.coordinate("pp") in planned.stages else torch.device("meta")
        if not isinstance(whole, nn.Parameter):
            kept = _copied(part_of(whole, planned_region(planned, grid, ("ep", "tp"))), whole, home)
        elif len(grid.ranks) == 1 and (whole.is_meta or whole.device == grid.device):
            continue
        else:
            placing = placing_for(planned, grid, companies.get(name))
            device = torch.device("cpu") if offloads and whole.dim() and home == grid.device else home
            shard = _copied(part_of(whole.detach(), placing.region), whole, device)
            kept = successor(whole, Sharded.of(shard, placing) if len(grid.ranks) > 1 else shard)
        for slot in slots:
            slot.set(kept)
    for module in outline.model.modules():
        if module._parameters:
            module.register_load_state_dict_pre_hook(_cut_wholes)
        for key, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                module._buffers[key] = buffer.to(grid.device)
