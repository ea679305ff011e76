"""A job's mesh, laid over the processes."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from .._live.description import refusal

AXES = ("pp", "dp", "fsdp", "ep", "tp")
"""In the order in which the host counts ranks."""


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


class Grid:
    def __init__(self, sizes: dict[str, int], device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=AXES)
        self.ranks: list[int] = self.mesh.mesh.flatten().tolist()
        """For each of the host's ranks, its rank in the default group."""
        self.rank = self.ranks.index(dist.get_rank())

    def size(self, axis: str) -> int:
        return self.sizes[axis]

    def coordinate(self, axis: str) -> int:
        return int(self.mesh.get_local_rank(axis))

    def group(self, axis: str) -> dist.ProcessGroup:
        return self.mesh.get_group(axis)
