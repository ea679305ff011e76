"""Norms of distributed tensors, in which each element counts once."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ..._live.description import refusal
from .._grid import group_of
from .layout import box_in, boxes_of
from .placing import Company, Placing, placing_of

_FOR_PLAIN_TENSORS = {getattr(torch.Tensor, f"__{name}__") for name in ("format", "repr", "deepcopy", "reduce_ex")}


class Norm(torch.Tensor):
    """The norms of whole tensors, the same on all their ranks.

    torch's get_total_norm stacks its tensors' norms, and takes the vector_norm of that. In a pipeline,
    that last step takes in the other stages' too. Any other use gives a plain tensor.
    """

    companies: Sequence[Company | None] = ()
    """One for each element."""

    def full_tensor(self) -> torch.Tensor:
        """For code that expects the norm of DTensors to be one."""
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.stack and args and not kwargs and all(one.dim() == 0 for one in args[0]):
                stacked = function([one.full_tensor() if isinstance(one, DTensor) else one for one in args[0]])
                return _marked(stacked, [next(iter(getattr(one, "companies", ())), None) for one in args[0]])
            if function in _FOR_PLAIN_TENSORS:
                return function(args[0].as_subclass(torch.Tensor), *args[1:], **kwargs)
            result = function(*args, **kwargs)
            own = args[0] if args and isinstance(args[0], Norm) else None
            if own is not None and function is torch.Tensor.to:
                return result if result is own else _marked(result, own.companies)
            if own is not None and function is torch.linalg.vector_norm and own.dim() == 1 and not own.requires_grad:
                order = args[1] if len(args) > 1 else kwargs.get("ord", 2)
                if company := next(filter(None, own.companies), None):
                    counted = [one.counts if one else company.leads for one in own.companies]
                    norms = [norm for norm, counts in zip(own.unbind(), counted, strict=True) if counts]
                    result = total_norm(norms, order, company.ranks, own.device).to(result.dtype).view_as(result)
                return _marked(result, ())
            return result


def _marked(norms: torch.Tensor, companies: Sequence[Company | None]) -> Norm:
    marked: Norm = norms.as_subclass(Norm)
    marked.companies = companies
    return marked


def as_number(result: torch.Tensor) -> Norm:
    """Any other reduction of a whole tensor. It too has full_tensor()."""
    return _marked(result, ())


def _nothing(order: float, device: torch.device) -> torch.Tensor:
    """What adds nothing to a norm."""
    return torch.full((), math.inf if order < 0 else 0, dtype=torch.float32, device=device)


def _combined(parts: torch.Tensor, order: float, ranks: Sequence[int]) -> torch.Tensor:
    """The norm of the ranks' norms. Gathering them serves every order, and keeps a NaN."""
    if len(ranks) == 1:
        return parts
    group = group_of(ranks)
    # Gradients may have been offloaded.
    device = parts.device if parts.device.type in [one.type for one in group._device_types] else group._device_types[0]
    gathered = parts.new_empty(len(ranks), len(parts), dtype=torch.float64, device=device)
    dist.all_gather(list(gathered), parts.to(gathered), group=group)
    return torch.linalg.vector_norm(gathered, order or 1, dim=0).to(parts.device)


def total_norm(norms: list[torch.Tensor], order: float, ranks: Sequence[int], device: torch.device) -> torch.Tensor:
    """Of the norms that all these ranks give."""
    if dist.get_rank() not in ranks:
        cause = "this stage had nothing to train when the model was cut"
        raise refusal("cannot take a norm over all stages", cause, "shardwright.torch.clip_grad_norm_")
    parts = torch.stack([_nothing(order, device), *(norm.detach().to(device) for norm in norms)])
    return _combined(torch.linalg.vector_norm(parts, order)[None], order, ranks)[0]


def _owned(shard: torch.Tensor, placing: Placing) -> torch.Tensor | None:
    if not placing.owned:
        return None
    if placing.owned == boxes_of(placing.region):
        return shard
    return torch.cat([box_in(shard, placing.region, box).flatten() for box in placing.owned])


def norms_of(tensors: Sequence[torch.Tensor], order: float, dtype: torch.dtype | None = None) -> list[torch.Tensor]:
    """Tensors that lie on the same processes share one collective."""
    found: dict[int, torch.Tensor] = {}
    together = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, DTensor) and not any(one.is_partial() for one in tensor.placements):
            together[placing_of(tensor).peers, tensor.device, dtype or tensor.dtype].append(index)
        else:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            found[index] = torch.linalg.vector_norm(whole, order, dtype=dtype)
    for (peers, device, kind), indices in together.items():
        placings = {index: placing_of(tensors[index]) for index in indices}
        owned = {i: one for i in indices if (one := _owned(tensors[i]._local_tensor, placings[i])) is not None}
        wide, nothing = torch.promote_types(kind, torch.float32), _nothing(order, device)
        norms = torch._foreach_norm(list(owned.values()), order, dtype=wide) if owned else []
        own = dict(zip(owned, norms, strict=True))
        totals = _combined(torch.stack([own.get(index, nothing) for index in indices]), order, peers).to(kind)
        found |= {i: _marked(total.clone(), [placings[i].company]) for i, total in zip(indices, totals, strict=True)}
    return [found[index] for index in range(len(tensors))]
