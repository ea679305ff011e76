"""The host writes a checkpoint, and this lends it the process's shards and its way to the other processes."""

import ctypes
import json
from collections.abc import Sequence
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch
import torch.distributed as dist

from ..._job import Host
from ..._library import Handle, call
from .._grid import Grid

_EXCHANGE = ctypes.CFUNCTYPE(c_void_p, c_void_p, POINTER(c_int64))
_FETCH = ctypes.CFUNCTYPE(c_int, c_size_t, c_int64, c_void_p, c_size_t)


def _bytes_at(address: int, count: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_uint8 * count).from_address(address), dtype=torch.uint8)


class _Lender:
    """No exception may pass through the host, so they are kept until it has returned."""

    def __init__(self, shards: Sequence[torch.Tensor | None], grid: Grid) -> None:
        self.shards, self.grid = shards, grid
        self.failures: list[BaseException] = []

    def exchange(self, outgoing: int, sizes: Any) -> int | None:
        try:
            group = self.grid.cpu_group()
            sent = sizes[: group.size()]
            counts = torch.empty(len(sent), dtype=torch.int64, device="cpu")
            dist.all_to_all_single(counts, torch.tensor(sent, device="cpu"), group=group)
            received = counts.tolist()
            self.incoming = torch.empty(sum(received), dtype=torch.uint8, device="cpu")
            dist.all_to_all_single(self.incoming, _bytes_at(outgoing, sum(sent)), received, sent, group=group)
            for process, size in enumerate(received):
                sizes[process] = size
            return int(self.incoming.data_ptr())
        except BaseException as failure:
            self.failures.append(failure)
            return None

    def fetch(self, number: int, offset: int, address: int, count: int) -> bool:
        try:
            _bytes_at(address, count).copy_(self.shards[number][offset : offset + count])  # type: ignore[index]
            return True
        except BaseException as failure:
            self.failures.append(failure)
            return False


def write(host: Host, job: Handle, request: dict[str, Any], shards: Sequence[torch.Tensor | None], grid: Grid) -> None:
    """There is one shard, as flat bytes, for each of the request's tensors. live_saving.hpp says what that holds."""
    lender = _Lender(shards, grid)
    callbacks = _EXCHANGE(lender.exchange), _FETCH(lender.fetch)
    try:
        call(
            "internal_live_save", host.handle, job, json.dumps(request).encode(), len(grid.ranks), grid.rank, *callbacks
        )
    finally:
        if lender.failures:
            raise lender.failures[0]
