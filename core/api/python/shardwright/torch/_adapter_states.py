"""What decides the results of a PEFT model, and is in neither its tensors nor its configs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ._outline import Outline, is_pefts, wraps


@dataclass(frozen=True)
class State:
    """Of one wrapper."""

    merged: list[str]
    scales: dict[str, float]
    is_disabled: bool
    held: list[str]
    active: list[str]
    """Of the adapters that it holds."""


def adapted(outline: Outline) -> Iterator[tuple[str, Any]]:
    """Each of PEFT's wrappers, with its path. They may lie one inside another."""
    for path in dict.fromkeys(outline.added.values()):
        layers = [outline.modules[path]]
        while layers:
            if is_pefts(layer := layers.pop()):
                yield path, layer
            layers += [child for name, child in layer._modules.items() if child is not None and wraps(layer, name)]


def state_of(layer: Any) -> State:
    tables = (getattr(layer, name, None) for name in getattr(layer, "adapter_layer_names", ()))
    held = sorted({name for table in tables if isinstance(table, nn.ModuleDict | nn.ParameterDict) for name in table})
    scales = getattr(layer, "scaling", None)
    return State(
        merged=list(getattr(layer, "merged_adapters", ())),
        scales=dict(scales) if isinstance(scales, dict) else {},
        is_disabled=bool(getattr(layer, "disable_adapters", False)),
        held=held,
        active=[name for name in getattr(layer, "active_adapters", ()) if name in held],
    )
