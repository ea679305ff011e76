"""Parameters that several stages hold, such as a table that is both the embedding and the head."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import nn

from ..._live.description import Description
from .._grid import Grid, group_of
from .._outline import Outline
from .._tensors.shards import local_of


class Ties:
    def __init__(self, told: Description, outline: Outline, grid: Grid) -> None:
        self.outline, self.device = outline, grid.device
        shared = defaultdict(list)
        for name in outline.slots:
            if len(told.tensors[name].stages) > 1 and isinstance(outline.tensor(name), nn.Parameter):
                shared[tuple(told.tensors[name].stages)].append(name)
        ranks, own = grid.along("pp"), grid.coordinate("pp")
        self.groups = [
            (group_of([ranks[at] for at in stages]), names) for stages, names in shared.items() if own in stages
        ]

    def before(self) -> None:
        """What has accumulated so far is the same on each stage, and must go into the sum once."""
        for group, names in self.groups:
            for name in names if group.rank() > 0 else ():
                if self.outline.tensor(name).requires_grad:
                    self.outline.tensor(name).grad = None

    def after(self) -> None:
        for group, names in self.groups:
            parameters = [self.outline.tensor(name) for name in names]
            used = torch.tensor([one.grad is not None for one in parameters], dtype=torch.int32, device=self.device)
            dist.all_reduce(used, group=group)
            for parameter, users in zip(parameters, used.tolist(), strict=True):
                if users and parameter.requires_grad:
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)
                    with torch.no_grad():
                        own = local_of(parameter.grad)
                        total = own.to(self.device).contiguous()
                        dist.all_reduce(total, group=group)
                        own.copy_(total)
