"""A job's mesh, laid over the processes."""

import datetime
import functools
import math
import os
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from .._live.description import refusal

AXES = ("pp", "dp", "fsdp", "ep", "tp")
"""In the order in which the host counts ranks."""

WITHIN_STAGE = ("fsdp", "ep", "tp")
"""The axes whose ranks hold one copy of a stage between them."""


_DISK_TIMEOUT = datetime.timedelta(hours=2)


def ranks_for(asked: Sequence[int] | None) -> list[int]:
    """The ranks of the default group that a model is cut over."""
    world = list(range(dist.get_world_size()))
    ranks = world if asked is None else list(asked)
    what = f"cannot cut a model over the ranks {ranks}"
    if ranks != [rank for rank in world if rank in ranks]:
        raise refusal(what, f"there are {len(world)} processes", f"ranks from 0 to {world[-1]}, ascending, each once")
    if dist.get_rank() not in ranks:
        raise refusal(what, f"this process is rank {dist.get_rank()}", "calling parallelize on those ranks alone")
    return ranks


def sizes_for(mesh: Mapping[str, int], processes: int) -> dict[str, int]:
    """The size of every axis. If the job leaves dp out, it takes up the other processes."""
    for axis in mesh.keys() - AXES:
        raise refusal(
            f"cannot cut a live model over `{axis}`", "no module can do it at its boundaries", ", ".join(AXES)
        )
    sizes = {axis: mesh.get(axis, 1) for axis in AXES}
    ranks = math.prod(sizes.values())
    if "dp" not in mesh and processes % ranks == 0:
        return sizes | {"dp": processes // ranks}
    if ranks != processes:
        layout = " × ".join(f"{axis} {size}" for axis, size in mesh.items())
        works = f"torchrun --nproc-per-node {ranks}, or sizes whose product divides {processes}"
        raise refusal(f"{layout} takes {ranks} processes", f"there are {processes}", works)
    return sizes


def backends_of(group: dist.ProcessGroup | None = None) -> dict[str, str]:
    """By type of device."""
    return dict(one.split(":") for one in dist.get_backend_config(group).split(","))


def device_for(held: torch.device) -> torch.device:
    """Where a model that is now on `held` computes: on this process's accelerator, if the backend is made for that."""
    if held.type not in ("cpu", "meta"):
        return held
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    backends = backends_of()
    if accelerator is None or backends.get(accelerator.type) in (None, backends.get("cpu")):
        return torch.device("cpu")
    if dist.group.WORLD.bound_device_id is not None:
        return dist.group.WORLD.bound_device_id
    # A launcher may show each process only its own device.
    index = torch.accelerator.current_device_index() or int(os.environ.get("LOCAL_RANK", dist.get_rank()))
    return torch.device(accelerator.type, index % torch.accelerator.device_count())


def group_of(ranks: Sequence[int]) -> dist.ProcessGroup:
    """The one group of these ranks, which ascend. They all make it at their first call, and no other process need."""
    return _group(dist.group.WORLD, tuple(ranks))


@functools.cache
def _group(world: dist.ProcessGroup, ranks: tuple[int, ...], backend: str | None = None) -> dist.ProcessGroup:
    if len(ranks) == world.size() and backend is None:
        return world
    options = getattr(world._get_backend(world._device_types[0]), "options", None)
    limit = _DISK_TIMEOUT if backend else getattr(options, "_timeout", None)
    # torch names a group by how many the process has made, which differs once some make groups without the others.
    # And it splits a bound communicator, which takes every process.
    count, bound = distributed_c10d._world.group_count, world.bound_device_id
    distributed_c10d._world.group_count, world.bound_device_id = -2 if backend else -1, None
    try:
        return dist.new_group(list(ranks), limit, backend, use_local_synchronization=True)
    finally:
        distributed_c10d._world.group_count, world.bound_device_id = count, bound


def ranks_along(mesh: DeviceMesh, axes: Sequence[str]) -> list[int]:
    """Those that differ from this process on these axes alone."""
    places = zip(mesh.mesh_dim_names, mesh.get_coordinate(), strict=True)
    return list(mesh.mesh[tuple(slice(None) if axis in axes else at for axis, at in places)].flatten().tolist())


def mesh_of(ranks: Sequence[int], sizes: Mapping[str, int], device: torch.device) -> DeviceMesh:
    """`ranks` lie row by row."""
    table = torch.tensor(ranks, device="cpu").reshape(tuple(sizes.values()))
    own = (table == dist.get_rank()).nonzero()[0].tolist()
    groups = [group_of(table[(*own[:dim], slice(None), *own[dim + 1 :])].tolist()) for dim in range(table.dim())]
    return DeviceMesh.from_group(groups, device.type, table, mesh_dim_names=tuple(sizes))


class Grid:
    def __init__(self, sizes: dict[str, int], held: torch.device, ranks: list[int]) -> None:
        """`held` is where the model is now."""
        self.sizes, self.device = sizes, device_for(held)
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)
        self.ranks = ranks
        """For each of the host's ranks, its rank in the default group."""
        self.rank = self.ranks.index(dist.get_rank())
        self.mesh = mesh_of(self.ranks, sizes, self.device)
        self.submesh = functools.cache(self.mesh.__getitem__)
        self._along = functools.cache(functools.partial(ranks_along, self.mesh))

    def size(self, axis: str) -> int:
        return self.sizes[axis]

    def coordinate(self, axis: str) -> int:
        return int(self.mesh.get_coordinate()[AXES.index(axis)])

    def along(self, *axes: str) -> list[int]:
        """The ranks, in the default group, that differ from this one on these axes alone."""
        return self._along(axes)

    def group(self, *axes: str) -> dist.ProcessGroup:
        """`group(*AXES)` has all the model's processes."""
        return group_of(self.along(*axes))

    def cpu_group(self) -> dist.ProcessGroup:
        """All the model's processes, for small talk and for waiting on a disk. NCCL would take GPU memory for each
        peer, and end a long wait."""
        return self.group(*AXES) if "cpu" in backends_of() else _group(dist.group.WORLD, tuple(self.ranks), "gloo")
