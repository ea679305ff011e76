"""What is known of a model that has been cut."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from .._live.description import Description, refusal
from ._grid import Grid
from ._layers.cut_layer import CutLayer
from ._outline import Outline
from ._pipeline.runner import Pipeline
from ._replicas.data_parallel import DataParallel
from ._running import Running

ATTRIBUTE = "_shardwright"


@dataclass
class Parallel:
    outline: Outline
    told: Description
    grid: Grid
    layers: list[CutLayer]
    running: Running | None = None
    replicas: DataParallel | None = None
    pipeline: Pipeline | None = None
    origins: list[str] = field(default_factory=list)
    """The models that its weights came from, the latest first. A save takes the tokenizer from there."""
    take_in_changes: Callable[[], None] | None = None
    """For modules that have been added or replaced since."""


def parallel_of(model: nn.Module) -> Parallel:
    """`model` may be a wrapper around the one that was cut."""
    for module in model.modules():
        if isinstance(found := module.__dict__.get(ATTRIBUTE), Parallel):
            if found.take_in_changes:
                found.take_in_changes()
            return found
    raise refusal(f"this {type(model).__name__} is not cut", "it has not been through parallelize", "call that first")


def replica(model: nn.Module) -> tuple[int, int]:
    """Which share of the data this process is to be given, and how many shares there are.

    >>> number, count = replica(model)
    >>> sampler = DistributedSampler(dataset, num_replicas=count, rank=number)
    """
    grid, number, count = parallel_of(model).grid, 0, 1
    for axis in ("dp", "fsdp", "ep"):
        number, count = number * grid.size(axis) + grid.coordinate(axis), count * grid.size(axis)
    return number, count
