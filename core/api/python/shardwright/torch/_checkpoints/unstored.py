"""The values that a model on the meta device lacks and no checkpoint has: buffers that it computes, and new adapters.

The model's own code gives them. transformers has `_init_weights`, which it too calls for this after loading, and
torch's modules have `reset_parameters`.
"""

import contextlib
import math
from collections.abc import Collection, Iterator

import torch
from torch import nn

from ..._live.description import joined, refusal
from .._outline import Outline, Slot
from .stored import some_of


@contextlib.contextmanager
def _lent(model: nn.Module, tensors: dict[Slot, torch.Tensor]) -> Iterator[None]:
    """The model has these, and only stand-ins for all its other tensors, which so keep their values."""
    before = {
        Slot(module, key): one
        for module in model.modules()
        for key, one in (*module._parameters.items(), *module._buffers.items())
        if one is not None
    }
    try:
        for slot, one in before.items():
            stand_in = tensors[slot] if slot in tensors else torch.empty_like(one, device="meta")
            slot.set(nn.Parameter(stand_in, False) if isinstance(one, nn.Parameter) else stand_in)
        with torch.no_grad(), torch.device("cpu"):
            yield
        tensors.update({slot: slot.tensor.detach() for slot in tensors})
    finally:
        for slot, one in before.items():
            slot.set(one)


def _initialise(module: nn.Module, owner: nn.Module | None, holders: set[nn.Module]) -> bool:
    """Inner modules first. Returns whether any of the holders is in it."""
    owner = module if hasattr(module, "_init_weights") else owner
    is_needed = sum(_initialise(child, owner, holders) for child in module.children()) > 0 or module in holders
    if is_needed and owner is not None:
        owner._init_weights(module)
    elif module in holders and hasattr(module, "reset_parameters"):
        module.reset_parameters()
    return is_needed


def computed_buffers(outline: Outline) -> dict[Slot, torch.Tensor]:
    """It changes nothing."""
    names = {
        Slot(module, key): joined(path, key)
        for path, module in outline.model.named_modules()
        for key in sorted(module._non_persistent_buffers_set)
        if module._buffers.get(key) is not None and module._buffers[key].is_meta
    }
    # What has been computed is the same whatever it held before.
    trials = [{slot: torch.full_like(slot.tensor, fill, device="cpu") for slot in names} for fill in (0, 1)]
    for trial in trials if names else ():
        with _lent(outline.model, trial):
            _initialise(outline.model, None, {slot.module for slot in names})
    unset = [
        name
        for slot, name in names.items()
        if trials[0][slot].is_meta or not torch.equal(trials[0][slot], trials[1][slot])
    ]
    if not hasattr(outline.body, "_init_weights") and any(one.is_meta for one in outline.model.parameters()):
        for path, module in outline.model.named_modules():
            unset += [joined(path, key) for key, one in vars(module).items() if torch.is_tensor(one) and one.is_meta]
    if unset:
        cause = "no checkpoint holds such a tensor, and neither `_init_weights` nor `reset_parameters` computes it"
        works = "giving it its values before parallelize; or accelerate's init_empty_weights, which leaves buffers real"
        raise refusal(f"{some_of(unset)} would stay on the meta device", cause, works)
    return {slot: one.to(slot.tensor.dtype) for slot, one in trials[0].items()}


def new_adapters(outline: Outline, names: Collection[str]) -> dict[Slot, torch.Tensor]:
    """Their first values, as PEFT draws them. It changes nothing."""
    if not names:
        return {}
    made = {name: torch.full_like(outline.tensor(name).detach(), math.nan, device="cpu") for name in names}
    slots = {slot: made[name] for name in names for slot in outline.slots[name]}
    with _lent(outline.model, slots):
        for adapter, config in getattr(outline.model, "peft_config", {}).items():
            start = getattr(config, "init_lora_weights", None)
            if start in (True, "gaussian") and not config.inference_mode:
                for module in (one for one in outline.model.modules() if hasattr(one, "reset_lora_parameters")):
                    module.reset_lora_parameters(adapter, start)
    if unset := [name for name in names if made[name].isnan().any()]:
        cause = "the checkpoint lacks them, and only a new plain LoRA can start without its base's values"
        raise refusal(f"{some_of(unset)} would stay on the meta device", cause, "a base that has its weights")
    return {slot: made[name] for name in names for slot in outline.slots[name]}
