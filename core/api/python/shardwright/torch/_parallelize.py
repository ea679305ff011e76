"""Cuts a live module: first all that can be refused, and then the changes."""

import functools
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._job import StrPath
from .._live.wiring import wire
from ._adapters import Adapted, adapted_in, announce_to_peft, plan_adapters
from ._agreement import agree_on_weights, keep_draws_alike
from ._experts import dealt_experts
from ._grid import Grid, sizes_for
from ._layers import CutLayer, encloses
from ._layout import part_of, planned_region
from ._outline import Outline
from ._parallel import ATTRIBUTE, Parallel
from ._running import Running
from ._sequence import blocks_to_cut, cut_sequence, leave_sums_pending
from ._sizes import sizes_of
from ._tensors import distributed
from ._watching import Watch

Model = TypeVar("Model", bound=nn.Module)


def _put_shards(parallel: Parallel) -> None:
    for name, slots in parallel.outline.slots.items():
        whole, planned = slots[0].tensor, parallel.told.tensors[name]
        shard = part_of(whole.detach(), planned_region(planned, parallel.grid, ("ep", "tp")))
        if shard.shape != whole.shape:
            shard = shard.clone(memory_format=torch.contiguous_format)
        if isinstance(whole, nn.Parameter):
            shard = nn.Parameter(distributed(shard, planned, parallel.grid), whole.requires_grad)
        for slot in slots:
            slot.set(shard)


def _apply_tp(parallel: Parallel, adapted: list[Adapted]) -> None:
    parallel.running = Running(parallel.outline.model)
    varying = WeakIdKeyDictionary()
    # A module that nothing describes may be tied to a cut tensor.
    for layer in parallel.layers:
        for name in layer.weights:
            for slot in parallel.outline.slots[name]:
                Running.show(slot, functools.partial(layer.whole, name))
    for layer in parallel.layers:
        layer.apply(parallel.grid.group("tp"), varying)
        keep_draws_alike(layer, parallel.grid.device)
        announce_to_peft(layer)
    for one in adapted:
        one.apply(parallel.grid.group("tp"))


def parallelize(model: Model, job: StrPath | None = None, *, compare_inputs: bool = True, **settings: Any) -> Model:
    """Cuts `model` in place over the default process group, and returns it.

    `job` is a job file, and the keywords win over it: `tp=2`, `fsdp=4`, `sequence_parallel=True`, `rule=[...]`.
    """
    if not dist.is_initialized():
        dist.init_process_group()
    outline = Outline(model)
    told = outline.described(settings | {"config": job})
    sizes = sizes_for(told.mesh, dist.get_world_size())
    plan_adapters(told, outline)
    experts = dealt_experts(told, outline, dist.get_rank() % sizes["tp"])
    wired = wire(told, functools.partial(encloses, told, outline))
    layers = [CutLayer(layer, told, outline, dist.get_rank() % sizes["tp"]) for layer in wired]
    adapted = [one for layer in layers for one in adapted_in(layer)]
    blocks = blocks_to_cut(told, outline)
    leave_sums_pending(blocks, layers)
    attributes = [size for layer in layers for size in sizes_of(layer)]

    parallel = Parallel(outline, told, Grid(sizes, next(model.parameters()).device), layers)
    agree_on_weights([*model.parameters(), *model.buffers()], parallel.grid)
    _put_shards(parallel)
    for size in attributes:
        size.apply()
    if sizes["tp"] > 1:
        _apply_tp(parallel, adapted)
    for dealt in experts:
        dealt.apply(parallel.grid)
    # These two come last: their hooks lie outside all others.
    cut_sequence(blocks, parallel)
    parallel.take_in_changes = Watch(parallel, compare_inputs).take_in_changes
    outline.body.__dict__[ATTRIBUTE] = parallel
    return model
