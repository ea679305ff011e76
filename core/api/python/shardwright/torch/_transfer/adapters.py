"""A model with adapters, as the plain model that computes the same."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from ..._live.description import joined, refusal
from ..._live.regions import Region, indices
from .._adapter_states import adapted, state_of
from .._outline import Outline

_FOLDED = {("peft.tuners.lora.layer", name) for name in ("Linear", "Embedding", "ParamWrapper")}


@dataclass(frozen=True)
class Term:
    """`scale × B A`, which is added to a weight. The factors are given by name."""

    a: str
    b: str
    scale: float
    is_transposed: bool

    def at(self, places: list[torch.Tensor], factors: Mapping[str, torch.Tensor], experts: int) -> torch.Tensor:
        """At these indices of each of the weight's dims."""
        a, b = factors[self.a], factors[self.b]
        if len(places) == 3:
            a, b = a.unflatten(0, (experts, -1))[places[0]], b.unflatten(1, (-1, experts)).permute(2, 0, 1)[places[0]]
        left, right = (a.mT, b.mT) if self.is_transposed else (b, a)
        return left[..., places[-2], :].float().mul_(self.scale) @ right[..., places[-1]].float()


def folded(
    part: torch.Tensor,
    box: tuple[slice, ...],
    held: tuple[tuple[int, ...], Region],
    terms: list[Term],
    factors: Mapping[str, torch.Tensor],
) -> torch.Tensor:
    """`part` is a box of a shard. `held` has the weight's shape, and the shard's region."""
    shape, region = held
    part = part.to(factors[terms[0].a].device)
    places = [torch.tensor(indices(ranges)[at], device=part.device) for ranges, at in zip(region, box, strict=True)]
    with torch.autocast(part.device.type, enabled=False):
        for term in terms:
            part = part + term.at(places, factors, shape[0])
    return part


def class_of(module: object) -> type:
    """FSDP2 gives a module a class of its own making, in place of this one."""
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def states_of(outline: Outline) -> dict[str, str]:
    """By path, all that decides what an adapter's tensors mean."""
    states: dict[str, str] = {}
    for path, layer in adapted(outline):
        state = state_of(layer)
        states[path] = states.get(path, "") + f"[merged {state.merged}, scales {state.scales}]"
    return states


def _terms_of(path: str, layer: Any, names: Mapping[int, str]) -> list[Term]:
    def cannot(cause: str) -> Exception:
        works = "merge_adapter() before the transfer and unmerge_adapter() after it; or a target with the same adapter"
        return refusal(f"cannot fold the adapter of {path} into what is sent", cause, works)

    is_merged = bool(getattr(layer, "merged_adapters", ()))
    if is_merged and layer.disable_adapters:
        raise refusal(f"cannot send {path}", "its adapter is merged, and also disabled", "unmerge_adapter() first")
    if is_merged or layer.disable_adapters:
        return []
    kind = class_of(layer)
    if (kind.__module__, kind.__name__) not in _FOLDED:
        raise cannot(f"it is a {kind.__module__}.{kind.__name__}, and no plain low-rank product")
    terms = []
    for adapter in filter(layer.r.__contains__, layer.active_adapters):
        if adapter in layer.lora_variant or layer.lora_bias[adapter]:
            raise cannot(f"`{adapter}` is a variant such as DoRA, or has a bias")
        if adapter in layer.lora_embedding_A:
            a, b, is_transposed = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter], True
        else:
            a, b, is_transposed = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, layer.fan_in_fan_out
        if getattr(layer, "num_experts", 1) > 1:
            is_transposed = not layer._did_swap_in_out_features
        terms.append(Term(names[id(a)], names[id(b)], float(layer.scaling[adapter]), is_transposed))
    return terms


def without_adapters(outline: Outline) -> tuple[dict[str, torch.Tensor], dict[str, list[Term]]]:
    """The plain model's tensors under all their names, and what must be added to them."""
    tensors = {name: outline.tensor(first) for name, first in outline.first_names.items() if name not in outline.added}
    names = {id(outline.tensor(name)): name for name in outline.slots}
    terms: dict[str, list[Term]] = {}
    for path, layer in adapted(outline):
        if copies := layer._modules.get("modules_to_save"):
            for adapter in [] if layer.disable_adapters else filter(copies.__contains__, layer.active_adapters):
                copy = Outline(copies[adapter])
                tensors |= {joined(path, name): copy.tensor(first) for name, first in copy.first_names.items()}
        elif "token_adapter" not in layer._modules and (own := _terms_of(path, layer, names)):
            terms.setdefault(joined(path, getattr(layer, "parameter_name", "weight")), []).extend(own)
    return tensors, terms
