"""One rank's weights in memory, with no files in between."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int64, c_size_t
from dataclasses import dataclass
from typing import Any

from ._job import Host, StrPath
from ._library import Buffer, Error, Handle, Progress, call, call_for_json, stoppable, watched
from ._tensor import Tensor, borrow


@dataclass(frozen=True)
class Shard:
    """What one rank holds of one tensor. `ranges` has, for each dim, its [begin, end) pairs of global indices."""

    dtype: str
    shape: list[int]
    bytes: int
    global_shape: list[int]
    global_bytes: int
    ranges: list[list[list[int]]]


def _is_dtensor(value: Any) -> bool:
    """Whoever has one has imported torch."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _local_of(name: str, tensor: Any, shard: Shard, rank: int) -> Any:
    """What a DTensor holds, which must be the rank's shard."""
    from .torch._tensors.layout import region_held

    region = region_held(tensor)
    held = None if region is None else [[list(pair) for pair in ranges] for ranges in region]
    is_empty = held is not None and not all(held) and not all(shard.ranges)
    if list(tensor.shape) != shard.global_shape or not (held == shard.ranges or is_empty):
        raise Error(
            f"{name} is a DTensor that holds {'nothing' if held is None else held} of {list(tensor.shape)}\n"
            f"  why: rank {rank}'s shard is {shard.ranges} of {shard.global_shape}\n"
            "  works: the rank of this process, and the settings by which the tensor is cut"
        )
    local = tensor.detach().to_local()
    return local.reshape(shard.shape) if is_empty else local


class Shards:
    """A model cut as the keywords say (`tp=`, `pp=`, `dtype=`, ...), or with none, as its checkpoint is.

    Tensors are taken from NumPy, torch, or anything with the buffer protocol or DLPack. A DTensor, on any device,
    stands for the shard that it holds. `account` lists what was changed or left out on the way from the checkpoint,
    and `notes` has what a command would say.
    """

    def __init__(self, model: StrPath, **options: Any) -> None:
        host = Host(options)
        job = host.job(options | {"model": model})
        handle = self._handle = stoppable(lambda: Handle("shards", host.handle, job))
        self._listing = functools.cache(
            lambda rank: {k: Shard(**v) for k, v in call_for_json("shards_list", handle, rank).items()}
        )
        ranks = c_int64()
        call("shards_ranks", handle, byref(ranks))
        self.ranks = ranks.value
        told = call_for_json("shards_account", handle)
        self.account: dict[str, list[dict[str, str]]] = told["account"]
        self.notes: list[str] = told["notes"]

    def of(self, rank: int) -> dict[str, Shard]:
        """The rank's shards, by tensor name."""
        return dict(self._listing(rank))

    def load(self, rank: int, *, progress: Progress | None = None) -> dict[str, Tensor]:
        """Reads a rank from a checkpoint in any layout."""
        tensors = {name: Tensor(shard.dtype, shard.shape, shard.bytes) for name, shard in self.of(rank).items()}
        self.load_into(rank, tensors, progress=progress)
        return tensors

    def load_into(self, rank: int, tensors: Mapping[str, Any], *, progress: Progress | None = None) -> None:
        """Fills tensors that the caller owns. They may be any of the rank's."""
        held = self._locals(rank, tensors)
        filled = {name: local.cpu().contiguous() for name, local in held.items()}
        buffers, _keep = self._buffers(rank, {**tensors, **filled}, writable=True)
        watched(lambda monitor: call("shards_load", self._handle, rank, buffers, len(buffers), monitor), progress, None)
        for name, local in held.items():
            if filled[name] is not local:
                local.copy_(filled[name])

    def save(
        self, rank: int, tensors: Mapping[str, Any], folder: StrPath, *, tag: str, progress: Progress | None = None
    ) -> None:
        """Writes one rank's file. Once every rank has, with the same `tag`, the folder is a native checkpoint.

        The tag tells one save's files from another's, so give each save its own, such as the step number.
        """
        buffers, _keep = self._buffers(rank, tensors, writable=False)
        arguments = (self._handle, rank, buffers, len(buffers), os.fsencode(folder), tag.encode())
        watched(lambda monitor: call("shards_save", *arguments, monitor), progress, None)

    def cut(self, name: str, rank: int, whole: Any) -> Tensor:
        """A rank's shard of a whole tensor."""
        shard = self._shard(name, rank)
        if _is_dtensor(whole):
            raise Error(f"{name} is a DTensor, and cut takes a whole tensor, such as its full_tensor()")
        source = borrow(name, whole, shard.dtype, shard.global_shape, writable=False)
        result = Tensor(shard.dtype, shard.shape, shard.bytes)
        call(
            "shards_cut",
            self._handle,
            rank,
            source.address,
            source.nbytes,
            self._buffers(rank, {name: result}, writable=True)[0],
        )
        return result

    def join(self, name: str, shards: Sequence[Any]) -> Tensor:
        """The whole tensor, from one shard for each rank: None for a rank of another stage."""
        if len(shards) != self.ranks:
            raise Error(f"joining {name} takes a shard for each of {self.ranks} ranks, not {len(shards)}")
        holders = [rank for rank in range(self.ranks) if name in self._listing(rank)] or [0]
        first = self._shard(name, holders[0])
        result = Tensor(first.dtype, first.global_shape, first.global_bytes)
        target = borrow(name, result, first.dtype, first.global_shape, writable=True)
        # Where ranks overlap, the lowest one's values stay.
        for rank in reversed(holders):
            buffers, _keep = self._buffers(rank, {name: shards[rank]}, writable=False)
            call("shards_join", self._handle, rank, buffers, target.address, target.nbytes)
        return result

    def _shard(self, name: str, rank: int) -> Shard:
        if name not in self._listing(rank):
            call("shards_bytes", self._handle, name.encode(), rank, byref(c_size_t()))  # Raises, saying why.
        return self._listing(rank)[name]

    def _locals(self, rank: int, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {k: _local_of(k, one, self._shard(k, rank), rank) for k, one in tensors.items() if _is_dtensor(one)}

    def _buffers(self, rank: int, tensors: Mapping[str, Any], *, writable: bool) -> tuple[Any, object]:
        """The array for the C API, and what keeps its memory alive."""
        shards = {name: self._shard(name, rank) for name in tensors}
        tensors = {**tensors, **{name: one.cpu().contiguous() for name, one in self._locals(rank, tensors).items()}}
        borrowed = {
            k: borrow(k, tensors[k], shard.dtype, shard.shape, writable=writable) for k, shard in shards.items()
        }
        entries = [Buffer(name.encode(), memory.address, memory.nbytes) for name, memory in borrowed.items()]
        return (Buffer * len(entries))(*entries), borrowed
