"""A cut model and its training state as a native checkpoint, which each process writes its part of."""

import dataclasses
import json
import math
import operator
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ..._job import StrPath
from ..._live.description import Planned, refusal
from ..._live.regions import whole
from .._grid import AXES, Grid
from .._outline import DTYPE_NAMES, DTYPES
from .._parallel import Parallel, parallel_of
from .._together import distinct, together
from .adapters import active_in, require_as_configured, require_unmerged
from .draws import draws_of_all
from .held import Held, held_by, saved_name, with_extra_state
from .model_files import files_of, name_or_path
from .optimizers import Path, Record, described, dotted, gathered_state, joined_record, path_of, steps_taken
from .record import RECORD, VERSION
from .schedulers import described_scheduler, joined_scheduler
from .values import encoded
from .writing import write

Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | None


def listed(some: Any) -> list[Any]:
    return [] if some is None else list(some) if isinstance(some, list | tuple) else [some]


def without_optimizer(optimizer: Optimizers | StrPath, path: StrPath | None) -> tuple[list[Optimizer], str]:
    """The path may come in the optimizer's place."""
    if path is None and isinstance(optimizer, str | os.PathLike):
        return [], os.fspath(optimizer)
    if path is None or isinstance(optimizer, str | os.PathLike):
        raise TypeError("the arguments are a model, an optimizer or None, and a path")
    return listed(optimizer), os.fspath(path)


def _of_first_replica(buffer: Held, grid: Grid) -> Held:
    """Running statistics differ with the batch, and a checkpoint has one value for each element."""
    axes = [axis for cuts in buffer.planned.spec for cut in cuts for axis in cut["axes"]] + buffer.planned.member[2]
    group = grid.group("fsdp") if "ep" in axes else grid.group("fsdp", "ep")
    if type(buffer.tensor) is not torch.Tensor or group.size() == 1:
        return buffer
    copy = buffer.shard.to(grid.device, memory_format=torch.contiguous_format, copy=True)
    dist.broadcast(copy.reshape(-1).view(torch.uint8), group=group, group_src=0)
    return dataclasses.replace(buffer, tensor=copy)


def _header(held: Held, path: Path | None = None) -> Record:
    if held.tensor.dtype not in DTYPE_NAMES:
        raise refusal(f"cannot save {dotted(path or ())}", f"it holds {held.tensor.dtype}", "state of real numbers")
    planned = {key: getattr(held.planned, key) for key in ("shape", "spec", "stages", "member")}
    return planned | {"dtype": DTYPE_NAMES[held.tensor.dtype]} | ({"path": path} if path else {})


def _alike(parts: list[Record], key: str) -> list[tuple[Record, ...]]:
    """Each one's records from all processes. A stage with nothing to train has none."""
    having = [part[key] for part in parts if part[key]]
    if len(set(map(len, having))) > 1:
        works = "as many on all that have any; one optimizer may have other param groups on each"
        raise refusal(f"the processes have unequally many {key}", "state is kept by their order", works)
    return list(zip(*having, strict=True))


def _joined_record(parts: list[Record]) -> Record:
    for key in ("path", "force", "step"):
        if other := next((part for part in parts if part[key] != parts[0][key]), None):
            cause = f"one has {parts[0][key]}, and another {other[key]}"
            raise refusal(f"the processes were given different values of `{key}`", cause, "the same call on all")
    counts = [count for part in parts for count in part["counts"] if count is not None]
    return {
        "version": VERSION,
        "step": max(counts, default=0) if parts[0]["step"] is None else parts[0]["step"],
        "optimizers": [joined_record(alike) for alike in _alike(parts, "optimizers")],
        "schedulers": [joined_scheduler(alike) for alike in _alike(parts, "schedulers")],
        "active": {path: names for part in parts for path, names in part["active"].items()},
        # As with buffers, the first replica's counts.
        "modules": {path: state for part in reversed(parts) for path, state in part["modules"].items()},
    }


def _as_tensor(record: Record, grid: Grid) -> Held:
    """The ranks of the first stage share it."""
    raw = torch.frombuffer(bytearray(json.dumps(record, separators=(",", ":")).encode()), dtype=torch.uint8)
    axes = [axis for axis in ("fsdp", "ep", "tp") if grid.size(axis) > 1]
    planned = Planned([len(raw)], [[{"axes": axes}] if axes else []], [0], [0, 1, []], False)
    return Held(raw, planned, whole(raw.shape))


def _request(parallel: Parallel, headers: dict[str, Record], held: dict[str, Held]) -> Record:
    outline, told, grid = parallel.outline, parallel.told, parallel.grid
    mesh, rank = {axis: grid.size(axis) for axis in AXES if axis != "dp"}, 0
    for axis, size in mesh.items():
        rank = rank * size + grid.coordinate(axis)
    elements = Counter[torch.dtype]()
    for header in (header for header in headers.values() if "path" not in header):
        elements[DTYPES[header["dtype"]]] += math.prod(header["shape"])
    aliases = ((name, first) for name, first in outline.first_names.items() if name != first)
    return {
        "name": type(outline.body).__name__,
        "mesh": mesh,
        "rank": rank if grid.coordinate("dp") == 0 else None,
        "family": told.family,
        "cells": told.cells,
        "ties": {saved_name(outline, name): saved_name(outline, first) for name, first in aliases},
        "files": files_of(parallel, elements),
        "origins": [origin for origin in (*parallel.origins, name_or_path(outline.body)) if origin],
        "tensors": [
            header | {"name": name, "ranges": held[name].region if name in held else None}
            for name, header in headers.items()
        ],
    }


def save(
    model: nn.Module,
    optimizer: Optimizers | StrPath = None,
    path: StrPath | None = None,
    *,
    scheduler: Any = None,
    step: int | None = None,
    force: bool = False,
) -> None:
    """Writes a native checkpoint, which `load` resumes on any layout and `shardwright merge` makes a model of.

    All processes call it, and each writes its own shards. It returns once the checkpoint is whole, or raises on all.
    The optimizer and the scheduler may be lists. `step` is by default the optimizer's count. Only with `force` is a
    checkpoint replaced, and then only once the new one is on disk.

    >>> save(model, optimizer, "run/step-100", scheduler=scheduler)
    >>> save(model, "run/weights")
    """
    optimizers, path = without_optimizer(optimizer, path)
    parallel = parallel_of(model)
    grid = parallel.grid
    weights = {saved_name(parallel.outline, name): one for name, one in held_by(parallel).items()}
    held = {name: _of_first_replica(one, grid) for name, one in weights.items()}
    states = [gathered_state(one) for one in optimizers]
    with together(grid):
        require_unmerged(parallel.outline, "save")
        require_as_configured(parallel.outline, "save")
        own: Record = {"path": path, "force": force, "step": None if step is None else operator.index(step)}
        own["headers"], own["optimizers"] = {name: _header(one) for name, one in held.items()}, []
        for number, (one, state) in enumerate(zip(optimizers, states, strict=True)):
            record, tensors = described(one, state, weights, path_of(number, len(optimizers)))
            own["optimizers"].append(record)
            own["headers"] |= {dotted(place): _header(tensor, place) for place, tensor in tensors.items()}
            held |= {dotted(place): tensor for place, tensor in tensors.items()}
        own["schedulers"] = [described_scheduler(one, optimizers, weights) for one in listed(scheduler)]
        own["active"] = active_in(parallel.outline)
        own["modules"] = {
            place: encoded(module.get_extra_state(), f"the extra state of {place}")
            for place, module in with_extra_state(parallel).items()
        }
        own["counts"] = [count for count in map(steps_taken, optimizers) if count is not None] or [
            getattr(one, "last_epoch", None) for one in listed(scheduler)
        ]
    parts = distinct(own, grid)
    record = _joined_record(parts)
    if record["optimizers"]:
        record["draws"] = draws_of_all(grid)
    with together(grid):
        held[dotted(RECORD)] = _as_tensor(record, grid)
        headers = {name: header for part in parts for name, header in part["headers"].items()}
        headers = dict(sorted(headers.items(), key=lambda entry: "path" in entry[1]))
        headers[dotted(RECORD)] = _header(held[dotted(RECORD)], RECORD)
        request, host = _request(parallel, headers, held), parallel.told.host
        shards = [held[name].shard.reshape(-1).view(torch.uint8) if name in held else None for name in headers]
        job = host.job({"output": path, "force": force, "threads": parallel.told.settings.get("threads")}, "split")
        if grid.device.type != "cpu":
            torch.accelerator.synchronize(grid.device)
    write(host, job, request, shards, grid)
