"""What one process holds of one side of a transfer."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from ..._library import Error
from ..._live.description import refusal
from ..._live.regions import Region, shape_of
from .._outline import DTYPE_NAMES, Outline
from .._parallel import ATTRIBUTE
from .._tensors.layout import Layout, layout_of, planned_region
from .adapters import Term, class_of, without_adapters

Tensors: TypeAlias = nn.Module | Mapping[str, torch.Tensor] | None


def outline_of(given: Tensors, which: str) -> Outline | None:
    if given is None or isinstance(given, Mapping):
        return None
    if not isinstance(given, nn.Module):
        works = "a module, a dict of tensors, or None on a process that has no such side"
        raise refusal(f"cannot take the {which} of the transfer", f"it is a {type(given).__name__}", works)
    for module in given.modules():
        if isinstance(module, FullyShardedDataParallel):
            cause = "FullyShardedDataParallel keeps flat pieces, which do not say what they are"
            raise refusal(f"cannot take the {which} of the transfer", cause, "its sharded state dict of DTensors")
        # After a forward pass it may show gathered copies, which it later drops.
        if isinstance(module, FSDPModule):
            module.reshard()
    return Outline(given.module if isinstance(given, nn.parallel.DistributedDataParallel) else given)


def config_of(outline: Outline | None) -> dict[str, Any] | None:
    config = outline.config if outline else None
    if outline is None or config is None:
        return None
    return config | {"architectures": [class_of(outline.body).__name__]}


def _cut_buffers(outline: Outline) -> dict[int, Layout]:
    """By id. parallelize leaves buffers plain, even where it cuts them."""
    layouts = {}
    for parallel in filter(None, (vars(module).get(ATTRIBUTE) for module in outline.model.modules())):
        for name, slots in parallel.outline.slots.items():
            if not isinstance(tensor := slots[0].tensor, DTensor) and (planned := parallel.told.tensors.get(name)):
                region = planned_region(planned, parallel.grid, ("ep", "tp"))
                if shape_of(region) != tuple(planned.shape):
                    layouts[id(tensor)] = Layout(tuple(planned.shape), {dist.get_rank(): region})
    return layouts


class Holding:
    """Its shards share the memory of the tensors that are given. `terms` are to be added to what is sent of them."""

    def __init__(
        self,
        given: Mapping[str, torch.Tensor],
        outline: Outline | None = None,
        terms: Mapping[str, list[Term]] | None = None,
    ) -> None:
        self.shards: dict[str, torch.Tensor] = {}
        self.layouts: dict[str, tuple[tuple[int, ...], Region]] = {}
        """Each tensor's whole shape, and this process's region."""
        self.ties: dict[str, str] = {}
        self.world_ranks: set[int] = set()
        """All that hold a part of any of its tensors."""
        self.terms = terms or {}
        firsts: dict[object, str] = {}
        buffers = _cut_buffers(outline) if outline else {}
        rank = dist.get_rank()
        for name, tensor in given.items():
            if not isinstance(tensor, torch.Tensor) or tensor.dtype not in DTYPE_NAMES:
                cause = f"it is a {tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__}"
                raise refusal(f"cannot transfer {name}", cause, "tensors of real numbers")
            try:
                layout = buffers.get(id(tensor)) or layout_of(tensor)
            except Error as problem:
                raise Error(f"cannot transfer {name}: {problem}") from None
            self.world_ranks.update(layout.regions)
            if rank not in layout.regions:
                continue
            shard = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()
            if shard.is_meta:
                raise refusal(f"cannot transfer {name}", "it is on the meta device", "memory for it, as by to_empty()")
            # A state dict has another object for each name of a tied tensor.
            address = shard.data_ptr()
            memory = (
                (address, shard.device, shard.dtype, shard.stride(), layout.regions[rank]) if address else id(tensor)
            )
            first = name if name in self.terms else firsts.setdefault(memory, name)
            if first == name:
                self.shards[name], self.layouts[name] = shard, (layout.shape, layout.regions[rank])
            else:
                self.ties[name] = first

    def samples(self) -> dict[str, str]:
        """A few values of each matrix. Vectors are left out, since replicas keep running statistics of their own."""
        matrices = {name: shard for name, shard in self.shards.items() if shard.dim() > 1 and shard.numel()}
        return {name: str(shard[(-1,) * (shard.dim() - 1)][-4:].tolist()) for name, shard in matrices.items()}

    def described(self) -> dict[str, Any]:
        """All that a plan depends on."""
        return {
            "tensors": {name: [DTYPE_NAMES[shard.dtype], *self.layouts[name]] for name, shard in self.shards.items()},
            "ties": self.ties,
            "world_ranks": sorted(self.world_ranks),
            "folded": list(self.terms),
        }


def holding_of(given: Tensors, outline: Outline | None) -> Holding:
    if outline is None:
        return Holding(given or {})
    return Holding({name: outline.tensor(first) for name, first in outline.first_names.items()}, outline)


def folding(outline: Outline) -> tuple[Holding, Holding]:
    """The model without its adapters, and their factors."""
    tensors, terms = without_adapters(outline)
    used = (name for own in terms.values() for term in own for name in (term.a, term.b))
    return Holding(tensors, outline, terms), Holding({name: outline.tensor(name) for name in used})
