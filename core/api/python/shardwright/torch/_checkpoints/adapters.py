"""A checkpoint has an adapter's tensors and its config, so a live adapter must compute what those two say."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from ..._live.description import refusal
from .._adapter_states import adapted, state_of
from .._outline import Outline


def _first_scale(layer: Any, adapter: str, config: Any) -> float:
    """What a new layer has, by PEFT's own rule."""
    if config.peft_type == "ADALORA":
        return float(layer.lora_alpha[adapter] or layer.r[adapter])
    twin = copy.copy(layer)
    twin.scaling = dict(layer.scaling)
    if hasattr(twin, "set_scale"):
        twin.set_scale(adapter, 1.0)
    return float(twin.scaling[adapter])


def _is_built_from(layer: Any, adapter: str, config: Any) -> bool:
    """A config that is edited afterwards changes no layer."""
    if config.peft_type != "LORA" or adapter not in getattr(layer, "use_rslora", ()):
        return True
    alphas = (config.lora_alpha, *(config.alpha_pattern or {}).values())
    return layer.lora_alpha[adapter] in alphas and layer.use_rslora[adapter] == config.use_rslora


def require_unmerged(outline: Outline, verb: str) -> None:
    for path, layer in adapted(outline):
        if state_of(layer).merged:
            cause = f"the adapter of {path} is merged into its base, and a checkpoint has the two apart"
            raise refusal(f"cannot {verb} the model", cause, "unmerge_adapter() first; or merge_and_unload()")


def require_as_configured(outline: Outline, verb: str) -> None:
    what, configs = f"cannot {verb} the model", getattr(outline.model, "peft_config", {})
    enabling = "doing so outside disable_adapter(), or after enabling them"
    if any(config.is_prompt_learning for config in configs.values()) and outline.model._adapters_disabled:
        raise refusal(what, "its learnt prompt is disabled, and a checkpoint's is not", enabling)
    for path, layer in adapted(outline):
        state = state_of(layer)
        if state.is_disabled:
            raise refusal(what, f"the adapter of {path} is disabled, and a checkpoint's is not", enabling)
        if len(configs) == 1 and state.active != state.held:
            cause = f"the adapter of {path} is not active, and a checkpoint's only one is"
            raise refusal(what, cause, f"set_adapter({state.held[0]!r}) first")
        for adapter in state.scales.keys() & configs.keys():
            if not _is_built_from(layer, adapter, configs[adapter]):
                cause = f"the `lora_alpha` or `use_rslora` of `{adapter}` has changed since {path} was made"
                raise refusal(what, cause, "the config as it was")
            if not math.isclose(
                scale := state.scales[adapter], first := _first_scale(layer, adapter, configs[adapter])
            ):
                cause = f"`{adapter}` has the scale {scale:g} in {path}, and its config gives {first:g}"
                raise refusal(what, cause, f"set_scale({adapter!r}, 1) on each layer first; or that scale as its alpha")


def active_in(outline: Outline) -> dict[str, list[str]]:
    """By path, if there are several adapters to choose from."""
    configs = getattr(outline.model, "peft_config", {})
    if len(configs) < 2:
        return {}
    is_prompted = any(config.is_prompt_learning for config in configs.values())
    found = {"the prompt": list(outline.model.active_adapters)} if is_prompted else {}
    for path, layer in adapted(outline):
        found[path] = sorted({*found.get(path, ()), *state_of(layer).active})
    return found


def require_active(outline: Outline, saved: Mapping[str, list[str]]) -> None:
    for path, active in active_in(outline).items():
        if saved.get(path, active) != active:
            cause = f"{path} has {active}, and had {saved[path]} when it was saved"
            raise refusal("other adapters are active", cause, "set_adapter with the saved ones first")
