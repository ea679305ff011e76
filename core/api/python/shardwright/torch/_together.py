"""Work that each process does alone, and whose outcome all must share."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from .._library import Error
from ._grid import Grid


def from_all(own: Any, grid: Grid) -> list[Any]:
    """In the order of the grid's ranks."""
    found: list[Any] = [None] * len(grid.ranks)
    dist.all_gather_object(found, own, group=grid.cpu_group())
    return found


def distinct(own: Any, grid: Grid) -> list[Any]:
    """The different values that the processes have, each sent once. They are as JSON has them."""
    text = json.dumps(own)
    digests = from_all(hashlib.sha256(text.encode()).digest(), grid)
    found = []
    for digest in dict.fromkeys(digests):
        sent = [text]
        dist.broadcast_object_list(sent, group=grid.cpu_group(), group_src=digests.index(digest))
        found.append(json.loads(sent[0]))
    return found


@contextlib.contextmanager
def together(grid: Grid) -> Iterator[None]:
    """If the block raises on any process, it does on all. It must send nothing."""
    try:
        yield
    except Exception as problem:
        from_all(str(problem) if isinstance(problem, Error) else repr(problem), grid)
        raise
    for rank, told in zip(grid.ranks, from_all(None, grid), strict=True):
        if told is not None:
            raise Error(f"on rank {rank}: {told}")
