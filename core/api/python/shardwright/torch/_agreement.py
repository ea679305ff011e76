"""Ranks that should hold the same are made to: weights at the start, and batches and random numbers as they run."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._live.description import refusal
from ._grid import AXES, Grid
from ._layers.collectives import Group
from ._layers.cut_layer import CutLayer


def _of_all(own: torch.Tensor, group: Group) -> torch.Tensor:
    rows = own.new_empty([group.size(), *own.shape])
    dist.all_gather(list(rows), own, group=group)
    return rows.cpu()


def _take_first(tensor: torch.Tensor, group: Group, device: torch.device) -> None:
    sent = tensor.detach().to(device).contiguous()
    dist.broadcast(sent.reshape(-1).view(torch.uint8), group=group, group_src=0)
    tensor.detach().copy_(sent)


def _fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """Equal tensors have the same one, and unequal ones nearly never."""
    raw = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    words = len(raw) // 8 * 8 if raw.storage_offset() % 8 == 0 else 0
    return raw[:words].view(torch.int64).sum() + raw[words:].sum() if words else raw.sum()


def agree_on_weights(tensors: Iterable[torch.Tensor], grid: Grid) -> None:
    """What was initialised at random may differ from process to process. The first one's values serve, as under DDP."""
    held = [tensor for tensor in tensors if not tensor.is_meta]
    own = torch.tensor([int(_fingerprint(tensor)) for tensor in held], dtype=torch.int64, device=grid.device)
    for group in (grid.group(axis) for axis in AXES if held and grid.size(axis) > 1):
        rows = _of_all(own, group)
        for number in (rows != rows[0]).any(0).nonzero().flatten().tolist():
            _take_first(held[number], group, grid.device)
        own = rows[0].to(grid.device)


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


def generators_of(grid: Grid) -> dict[str, torch.Generator]:
    """A model on an accelerator draws on the CPU too, as for layer drop."""
    return {device.type: generator_of(device) for device in (torch.device("cpu"), grid.device)}


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif type(value) is torch.Tensor and not value.is_meta:
        yield value.detach()


def most_of(grid: Grid, *counts: int) -> list[int]:
    """The largest that any process has of each. Without gradients, the replicas of dp need not keep in step."""
    axes = [axis for axis in AXES if axis != "dp" or torch.is_grad_enabled()]
    if len(grid.along(*axes)) == grid.size("tp"):
        return list(counts)
    most = torch.tensor(counts, device=grid.device)
    dist.all_reduce(most, dist.ReduceOp.MAX, group=grid.group(*axes))
    return list(most.tolist())


def agree_on_call(arguments: Any, grid: Grid, axis: str = "tp") -> None:
    """The ranks of tp or pp compute one result between them from one batch, and those of tp with one dropout mask. It
    takes one small collective."""
    group, drawn = grid.group(axis), {one: one.get_state() for one in generators_of(grid).values()}
    own = torch.zeros(3, dtype=torch.float64, device=grid.device)
    own[0] = sum(int(_fingerprint(state)) for state in drawn.values()) % 2**52
    for tensor in _tensors_in(arguments):
        if tensor.is_floating_point():
            own[2] += tensor.nan_to_num(0, 0, 0).clamp(-1e4, 1e4).abs().sum(dtype=torch.float32).to(grid.device)
        else:
            # A mask may have an element for each pair of tokens.
            flat = (tensor.sum(-1) if tensor.dim() > 2 else tensor).flatten()
            own[1] += ((flat * torch.arange(1, len(flat) + 1, device=flat.device)).sum() % 2**40).to(grid.device)
    states, ids, floats = _of_all(own, group).T
    # Floats may come from kernels that round in no fixed order.
    if (ids != ids[0]).any() or not torch.allclose(floats, floats[0], rtol=1e-5):
        raise refusal(
            f"the ranks of {axis} were given different inputs",
            "they compute one result between them",
            "deal the data by shardwright.torch.replica(model), and not by the process's rank",
        )
    if axis == "tp" and (states != states[0]).any():
        for generator, state in drawn.items():
            _take_first(state, group, grid.device)
            generator.set_state(state)


class SameDraws:
    """Ranks with unequal shares draw unequally many random numbers. Afterwards they go on from one new seed."""

    def __init__(self, device: torch.device) -> None:
        self.generator = generator_of(device)
        self.marked: torch.Tensor | None = None

    def mark(self, module: nn.Module, *_rest: Any) -> None:
        self.marked = self.generator.get_state() if module.training else None

    def rejoin(self, *_rest: Any) -> None:
        if self.marked is not None and not torch.equal(self.marked, self.generator.get_state()):
            self.generator.manual_seed(hash((int(_fingerprint(self.marked)), 1)) % 2**63)
            self.marked = self.generator.get_state()


def keep_draws_alike(layer: CutLayer, device: torch.device) -> None:
    draws, modules = SameDraws(device), layer.outline.modules
    for path in layer.layer.entries:
        modules[path].register_forward_pre_hook(draws.mark)
    for path, joint in layer.layer.joints.items():
        if joint.after:
            modules[path].register_forward_hook(draws.rejoin)
