"""Cuts a live module: first all that can be refused, and then the changes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._job import StrPath
from .._live.stages import share_between_stages
from .._live.wiring import wire
from ._agreement import agree_on_weights, keep_draws_alike
from ._checkpoints.meta import Filling, settle_meta
from ._grid import Grid, ranks_for, sizes_for
from ._layers.adapters import Adapted, adapted_in, announce_to_peft, plan_adapters
from ._layers.cut_layer import CutLayer, encloses
from ._layers.experts import dealt_experts
from ._layers.fitting import Fitting, fittings_of
from ._layers.folding import lend_parameters
from ._layers.sequence import blocks_to_cut, cut_sequence, leave_sums_pending
from ._layers.sizes import sizes_of
from ._outline import Outline
from ._parallel import ATTRIBUTE, Parallel
from ._pipeline.recomputation import Recomputation
from ._pipeline.runner import Pipeline
from ._replicas.data_parallel import Choices, DataParallel
from ._running import Running, keep_hooks_uncompiled
from ._suitability import guard_methods, require_cuttable, require_plain_tables, require_whole
from ._tensors.shards import put_shards
from ._watching import Watch

Model = TypeVar("Model", bound=nn.Module)


def _apply_tp(parallel: Parallel, parts: list[Adapted | Fitting], varying: WeakIdKeyDictionary) -> None:
    # A module that nothing describes may be tied to a cut tensor.
    for layer in parallel.layers:
        for name in layer.weights:
            for slot in parallel.outline.slots[name]:
                Running.show(slot, functools.partial(layer.whole, name))
    for layer in parallel.layers:
        layer.apply(parallel.grid.group("tp"), varying)
        keep_draws_alike(layer, parallel.grid.device)
        announce_to_peft(layer)
    for one in parts:
        one.apply(parallel.grid.group("tp"))


def parallelize(
    model: Model,
    job: StrPath | None = None,
    *,
    weights: StrPath | None = None,
    ranks: Sequence[int] | None = None,
    fsdp_options: Mapping[str, Any] | None = None,
    compare_inputs: bool = True,
    **settings: Any,
) -> Model:
    """Cuts `model` in place over the default process group, and returns it.

    `job` is a job file, and the keywords win over it: `tp=2`, `fsdp=4`, `sequence_parallel=True`, `rule=[...]`.
    A model on the meta device reads its shards from `weights`, else the job's `model`, else its `name_or_path`.
    With `ranks=[2, 3]` only those processes take part, and only they call this. `fsdp_options` may have fully_shard's
    `mp_policy`, `offload_policy` and `reshard_after_forward`, and `blocks`: the paths of what is gathered at once.
    """
    if not dist.is_initialized():
        dist.init_process_group()
    require_whole(model)
    settle_meta(model)
    outline = Outline(model)
    told = outline.described(settings | {"config": job})
    ranks = ranks_for(ranks)
    sizes = sizes_for(told.mesh, len(ranks))
    tp_rank = ranks.index(dist.get_rank()) % sizes["tp"]
    choices = Choices(fsdp_options or {}, outline, told, sizes)
    require_cuttable(told, outline)
    if len(ranks) > 1:
        require_plain_tables(told, outline)
    share_between_stages(told, outline.first_names)
    plan_adapters(told, outline)
    experts = dealt_experts(told, outline, tp_rank)
    wired = wire(told, functools.partial(encloses, told, outline))
    layers = [CutLayer(layer, told, outline, tp_rank) for layer in wired]
    adapted = [one for layer in layers for one in adapted_in(layer)]
    blocks = blocks_to_cut(told, outline, layers)
    leave_sums_pending(blocks, layers)
    attributes = [size for layer in layers for size in sizes_of(layer)]
    fittings = fittings_of(layers)
    recomputation = Recomputation(told, outline)
    pipeline = Pipeline(told, outline, compare_inputs) if sizes["pp"] > 1 else None

    parallel = Parallel(outline, told, Grid(sizes, next(model.parameters()).device, ranks), layers)
    filling = Filling(outline, told, parallel.grid, weights)
    filling.put_unstored()
    agree_on_weights([*model.parameters(), *model.buffers()], parallel.grid)
    put_shards(outline, told, parallel.grid, choices.offloads)
    if len(ranks) > 1:
        parallel.running = Running(model)
    for size in attributes:
        size.apply()
    varying = WeakIdKeyDictionary()
    if sizes["tp"] > 1:
        _apply_tp(parallel, [*adapted, *fittings], varying)
    if len(ranks) > 1:
        lend_parameters(outline)
    for dealt in experts:
        dealt.apply(parallel.grid)
    recomputation.apply()
    if pipeline:
        pipeline.apply(parallel.grid, varying)
        parallel.pipeline = pipeline
    filling.read_shards(parallel, choices.offloads)
    if choices.has_replicas:
        parallel.replicas = DataParallel(outline, told, parallel.grid, choices, varying)
    # These two come last: their hooks lie outside all others.
    cut_sequence(blocks, parallel)
    parallel.take_in_changes = Watch(parallel, compare_inputs).take_in_changes
    keep_hooks_uncompiled(model)
    guard_methods(parallel)
    outline.body.__dict__[ATTRIBUTE] = parallel
    return model
