"""PEFT's adapters on cut modules.

An adapter's tensors are small, so every rank keeps them whole. LoRA's are used as far as the base's cut goes. A module
with any other adapter gathers its weight and runs whole, and so does a linear map or a table that has its own
`forward`.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import nn

from ..._live.description import Description, is_below, joined, refusal
from ..._live.experts import stacks_in
from ..._live.joints import Cut, Use, cannot_place
from .._outline import Outline, core_of, is_pefts
from .collectives import Group, all_gather, sliced
from .cut_layer import CutLayer
from .folding import folders_in
from .weights import Weight, as_addend

_SIDES = {"in": "in", "vocab": "in", "out": "out", "hidden": "out"}
_LORA = {
    "lora_A": ("in", 1),
    "lora_embedding_A": ("in", 1),
    "lora_B": ("out", 0),
    "lora_embedding_B": ("out", 0),
    "lora_magnitude_vector": ("out", 0),
}
"""The side of the base that each part of a LoRA follows, and its own dim for that."""

_ADAPTED_KINDS = ("linear", "embedding", "stacked_experts")


def original_of(name: str, path: str) -> str | None:
    """The tensor that this one is a trained copy of."""
    part, *rest = name.removeprefix(path + ".").split(".")
    return joined(path, ".".join(rest[1:])) if part == "modules_to_save" else None


def has_own_forward(module: nn.Module) -> bool:
    """Nothing says that such code works on each feature alone. The families have been held to transformers' own."""
    core = core_of(module)
    # accelerate's hooks leave the module's own under another name.
    forward = getattr(core, "_old_forward", core.forward)
    is_torchs = getattr(forward, "__func__", None) in (nn.Linear.forward, nn.Embedding.forward)
    return not is_torchs and not (getattr(forward, "__module__", None) or "").startswith("transformers.")


def plan_adapters(told: Description, outline: Outline) -> None:
    """The host knows nothing of these tensors. Each goes where the module that it adapts does."""
    for name, path in outline.added.items():
        if name not in told.tensors:
            continue
        if original := original_of(name, path):
            told.tensors[name] = told.tensors[outline.first_names[original]]
        elif bases := sorted(outline.names_below(path)):
            stages = told.tensors[bases[0]].stages
            # A tied head lies on the last of its table's stages.
            is_later = not bases[0].startswith(path + ".")
            stages = stages[-1:] if is_later else stages[:1] if len(outline.slots[bases[0]]) > 1 else stages
            told.tensors[name] = dataclasses.replace(told.tensors[name], stages=stages)
    for config in getattr(outline.model, "peft_config", {}).values():
        if told.size("tp") > 1 and config.is_prompt_learning and "PREFIX" in str(config.peft_type):
            raise refusal("cannot cut a model with prefix tuning", "it makes keys for all heads", "fsdp in place of tp")


class Adapted:
    """One module of a cut layer, with adapters. Making one changes only the layer's description."""

    def __init__(self, layer: CutLayer, path: str, names: list[str]) -> None:
        self.layer, self.path, self.wrapper = layer, path, layer.outline.modules[path]
        # A stack of experts may have no path of its own.
        stacks = {holder: stack for stack, holder, _ in stacks_in(layer.told)} if folders_in(self.wrapper) else {}
        self.described = layer.told.modules.get(stacks.get(path, path))
        self.runs_whole = False
        self.bases = {
            slot.key: name
            for name, slots in layer.slots.items()
            for slot in slots
            if slot.module is core_of(self.wrapper)
        }
        wrappers = [one for one in self.wrapper.modules() if is_pefts(one) and core_of(one) is not one]
        self.folded = bool(folders_in(self.wrapper))
        """PEFT replaces some of the base's parameters while the module runs."""
        own = [name for name in names if not original_of(name, path)]
        for name in names:
            if original := original_of(name, path):
                self._add(name, dataclasses.replace(layer.weights[layer.outline.first_names[original]]))
        kind = self.described and self.described.kind
        is_custom = kind in ("linear", "embedding") and has_own_forward(self.wrapper)
        if not own and not is_custom:
            return
        is_cut = any(layer.weights[name].cut or layer.weights[name].use.takes for name in self.bases.values())
        if is_cut and (self.described is None or self.described.kind not in _ADAPTED_KINDS):
            raise cannot_place(layer.layer.path, f"{path} has an adapter, and is no plain linear map or table")
        self.runs_whole = is_cut and (is_custom or not all(map(self._is_linear, wrappers)))
        if self.runs_whole:
            self._plan_whole()
        for name in own:
            follows = is_cut and not self.runs_whole
            self._add(name, self._following(name, wrappers) if follows else self._whole(name))

    def _add(self, name: str, weight: Weight) -> None:
        first = self.layer.outline.first_names[name]
        holders = set(self.wrapper.modules())
        self.layer.weights[first] = weight
        self.layer.slots[first] = [slot for slot in self.layer.outline.slots[first] if slot.module in holders]

    def _whole(self, name: str) -> Weight:
        outline = self.layer.outline
        return Weight(list(outline.tensor(outline.first_names[name]).shape), None, Use(), is_complete=False)

    def _cut_side(self, key: str) -> tuple[str, Cut, Weight] | None:
        name = self.bases[key]
        weight = self.layer.weights[name]
        cut = weight.use.takes or (None if weight.use.gathers else weight.cut)
        if cut is None or self.described is None:
            return None
        dims = next(role["dims"] for role in self.described.roles.values() if role.get("tensor") == name)
        # Dealt experts take their own share of the factors.
        if dims[cut.dim] == "experts":
            return None
        if dims[cut.dim] not in _SIDES:
            raise cannot_place(self.layer.layer.path, f"{self.path} has an adapter, and is cut along {dims[cut.dim]}")
        return _SIDES[dims[cut.dim]], cut, weight

    def _is_linear(self, wrapper: nn.Module) -> bool:
        """Whether a rank can compute its share of the result from its shares of the factors."""
        if type(wrapper).__module__ != "peft.tuners.lora.layer":
            return type(wrapper).__name__ == "ModulesToSaveWrapper"
        variants = {type(variant).__name__ for variant in wrapper.lora_variant.values()}
        # DoRA divides by the length of each whole row.
        side = self._cut_side("weight") if variants else None
        return not variants or (variants == {"DoraLinearVariant"} and side is not None and side[0] == "out")

    def _following(self, name: str, wrappers: list[nn.Module]) -> Weight:
        weight, slot = self._whole(name), self.layer.outline.slots[self.layer.outline.first_names[name]][0]
        wrapper, part = next(
            (one, part)
            for one in wrappers
            for part in _LORA
            if slot.module in getattr(one, part, nn.Module()).modules()
        )
        if found := self._cut_side(getattr(wrapper, "parameter_name", "weight")):
            (side, cut, base), (own_side, dim) = found, _LORA[part]
            if side == own_side:
                if weight.shape[dim] != cut.size:
                    cause = "PEFT has sized it for one rank"
                    raise refusal(f"cannot use {name}", cause, "add that adapter before parallelize")
                weight.use.takes = dataclasses.replace(cut, dim=dim)
                weight.rows = base.rows and (dim, base.rows[1])
                weight.padding = base.padding and dataclasses.replace(base.padding, dim=dim)
            weight.use.is_addend = side == "in" and slot.key == "bias"
        return weight

    def _plan_whole(self) -> None:
        if "weight" not in self.bases or not (found := self._cut_side("weight")):
            raise cannot_place(self.layer.layer.path, f"{self.path} has an adapter that is no plain LoRA")
        self.side, self.cut, self.rows = found[0], found[1], found[2].rows
        joint = self.layer.layer.joints[self.path]
        self.takes_ids, joint.lookup = joint.lookup is not None, None
        for name in self.bases.values():
            base = self.layer.weights[name]
            base.use, base.rows, base.is_complete = Use(gathers=base.cut is not None), None, False

    def apply(self, group: Group) -> None:
        if self.runs_whole:
            self.wrapper.register_forward_pre_hook(functools.partial(self._gather, group))
            self.wrapper.register_forward_hook(functools.partial(self._share, group), prepend=True)

    def _gather(self, group: Group, _module: nn.Module, args: Any) -> Any:
        if self.side == "out" or self.takes_ids:
            return None
        return all_gather(args[0], dataclasses.replace(self.cut, dim=-1), group, has_complete_gradient=False), *args[1:]

    def _share(self, group: Group, _module: nn.Module, _args: Any, whole: torch.Tensor) -> torch.Tensor:
        if self.side == "in":
            return as_addend(whole, group)
        own = sliced(whole, -1, self.cut.ranges[group.rank()])
        return own.index_select(-1, self.rows[1].to(own.device)) if self.rows else own


def announce_to_peft(layer: CutLayer) -> None:
    """Tells PEFT that adapters which it adds later are to have the whole sizes, and no hooks of its own."""
    for slot in (slot for slots in layer.slots.values() for slot in slots):
        if isinstance(slot.module, nn.Linear):
            slot.module._hf_tp_plan = "colwise_gather_output"


def adapted_in(layer: CutLayer, only: list[str] | None = None) -> list[Adapted]:
    """For all the adapters' tensors, or `only` these."""
    outline = layer.outline
    cores = {slot.module for slots in layer.slots.values() for slot in slots}
    by_path: dict[str, list[str]] = {}
    stem, parts = joined(layer.layer.path, ""), set(layer.told.parts_of(layer.layer.path))
    for path in sorted(parts) if only is None else ():
        is_leaf = layer.told.modules[path].kind in ("linear", "embedding") and not layer.told.modules[path].children
        if is_leaf and path in outline.modules and has_own_forward(outline.modules[path]):
            by_path[path] = []
    for name, path in outline.added.items():
        is_near = path in parts or is_below(path, stem) or is_below(stem, path)
        if not is_near or (only is not None and name not in only):
            continue
        wrapped = core_of(outline.modules[path])
        if wrapped in cores and not any(child in cores for child in wrapped.children()):
            by_path.setdefault(path, []).append(name)
        elif not cores.isdisjoint(wrapped.modules()):
            raise cannot_place(layer.layer.path, f"PEFT wraps all of {path}, and not its parts one by one")
    return [Adapted(layer, path, names) for path, names in by_path.items()]
