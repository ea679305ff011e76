"""What is known of a model that has been cut."""

from dataclasses import dataclass

from torch import nn

from .._live.description import Description, refusal
from ._grid import Grid
from ._layers import CutLayer
from ._outline import Outline

ATTRIBUTE = "_shardwright"


@dataclass
class Parallel:
    outline: Outline
    told: Description
    grid: Grid
    layers: list[CutLayer]


def parallel_of(model: nn.Module) -> Parallel:
    """`model` may be a wrapper around the one that was cut."""
    for module in model.modules():
        if isinstance(found := module.__dict__.get(ATTRIBUTE), Parallel):
            return found
    raise refusal(f"this {type(model).__name__} is not cut", "it has not been through parallelize", "call that first")
