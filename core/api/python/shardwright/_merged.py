"""A model as `merge` would write it, with nothing written."""

import functools
import math
from collections.abc import Iterator, Sequence
from ctypes import addressof, c_size_t, create_string_buffer
from dataclasses import dataclass, field
from typing import Any

from ._job import Host, StrPath
from ._library import Buffer, Error, Handle, Range, call, call_for_json, stoppable
from ._tensor import Tensor, bits_of, borrow

# For each dim, [begin, end) pairs in ascending order.
Region = Sequence[Sequence[Sequence[int]]]


@dataclass(frozen=True)
class Header:
    dtype: str
    shape: list[int]
    is_training_state: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class File:
    """`path` is where it lies, if it is a local file that the job does not change."""

    bytes: int
    path: str | None = None


def _ranges_of(region: Region) -> list[Range]:
    return [Range(dim, *pair) for dim, pairs in enumerate(region) for pair in pairs or [(0, 0)]]


class Merged:
    """The tensors and files that `merge` would write with these keywords (`base=`, `adapter=`, `like=`, ...).

    Any part of any tensor is read when it is asked for. `account` and `notes` are what the command would say.
    """

    def __init__(self, model: StrPath, **options: Any) -> None:
        host = Host(options)
        job = host.job(options | {"model": model}, "merge")
        self._take(stoppable(lambda: Handle("merged", host.handle, job)))

    def _take(self, handle: Handle) -> None:
        self._handle = handle
        told = call_for_json("merged_list", self._handle)
        self.tensors = {name: Header(**header) for name, header in told["tensors"].items()}
        self.files = {name: File(**file) for name, file in told["files"].items()}
        self.account: dict[str, list[dict[str, str]]] = told["account"]
        self.notes: list[str] = told["notes"]
        self._defers = False

    def file(self, name: str) -> bytes:
        """The contents of one of `files`."""
        contents = create_string_buffer(self.files[name].bytes if name in self.files else 0)
        call("merged_file", self._handle, Buffer(name.encode(), addressof(contents), len(contents)))
        return contents.raw

    def read(self, name: str, ranges: Region | None = None) -> Tensor:
        """A tensor, or the part that has these `ranges`: for each dim, [begin, end) pairs, as in a `Shard`."""
        header = self._header(name)
        shape = header.shape if ranges is None else [sum(max(0, end - begin) for begin, end in dim) for dim in ranges]
        if len(shape) != len(header.shape) or any(a > b for a, b in zip(shape, header.shape, strict=True)):
            raise Error(f"that is no region of {name}, whose shape is {header.shape}")
        part = Tensor(header.dtype, shape, math.prod(shape) * bits_of(header.dtype) // 8)
        self._fill(name, ranges or [], borrow(name, part, header.dtype, shape, writable=True).address, part.nbytes)
        return part

    def lazy_tensors(self) -> Iterator[tuple[str, Any]]:
        """Names and torch tensors, for a model's `load_weights`. Slice one, and only the slice is read when it is used.

        Checksums are judged as the iteration ends, so that no byte is read twice. If you leave it early, `verify`.
        """
        from ._lazy import lazy_tensor

        self._defers = True
        try:
            for name, header in self.tensors.items():
                yield name, lazy_tensor(header.dtype, header.shape, functools.partial(self._fill_lazy, name))
        finally:
            self._defers = False
        self.verify()

    def verify(self) -> None:
        """Raises if anything that has been read is damaged, or the checkpoint has changed since it was opened."""
        call("merged_verify", self._handle)

    def _header(self, name: str) -> Header:
        if name not in self.tensors:
            self._fill(name, [], 0, 0)  # Raises, suggesting the nearest.
        return self.tensors[name]

    def _fill_lazy(self, name: str, region: Region, address: int, nbytes: int) -> None:
        self._fill(name, region, address, nbytes, later=self._defers)

    def _fill(self, name: str, region: Region, address: int, nbytes: int, *, later: bool = False) -> None:
        ranges = _ranges_of(region)
        part = Buffer(name.encode(), address, nbytes)
        call("merged_read", self._handle, part, (Range * len(ranges))(*ranges), len(ranges), later)

    def _fill_together(self, parts: Sequence[tuple[str, Region, int, int]]) -> None:
        """Each has the arguments of `_fill`. A distant storage fetches them side by side. `verify` must follow."""
        buffers = (Buffer * len(parts))(*(Buffer(name.encode(), address, size) for name, _, address, size in parts))
        each = [_ranges_of(region) for _, region, _, _ in parts]
        ranges = (Range * sum(map(len, each)))(*(one for own in each for one in own))
        counts = (c_size_t * len(each))(*map(len, each))
        stoppable(lambda: call("internal_merged_read_parts", self._handle, buffers, len(parts), ranges, counts))
