"""Follows a route."""

import contextlib
import ctypes
import json
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..._live.description import refusal
from .adapters import folded
from .holding import Holding
from .peers import DATA, Peers
from .route import Message, Piece, Route

WINDOW = 8
"""How many messages a rank has under way, each with at most one buffer."""


def _checksum(wire: torch.Tensor) -> int:
    held = wire.cpu()
    return zlib.crc32((ctypes.c_char * held.numel()).from_address(held.data_ptr()))


def _in_buffer(buffer: torch.Tensor, offset: int, piece: Piece) -> torch.Tensor:
    return buffer[offset : offset + piece.nbytes].view(piece.dtype).view(piece.shape)


class Mover:
    """What fails here is kept until the end, since the other ranks count on this one's messages."""

    def __init__(self, peers: Peers, device: torch.device, message_bytes: int, checks: bool) -> None:
        self.peers, self.device, self.checks = peers, device, checks
        # Memory that is never written costs nothing on the CPU.
        self._free = list(torch.empty(WINDOW, message_bytes, dtype=torch.uint8, device=device))
        self._sent: dict[int, list[int]] = {}
        self._received: dict[int, list[tuple[int, Message]]] = {}
        self._failure: Exception | None = None

    def follow(
        self, route: Route, source: Holding, target: Mapping[str, torch.Tensor], factors: Mapping[str, torch.Tensor]
    ) -> None:
        self._source, self._target, self._factors = source, target, factors
        under_way: deque[tuple[Message, torch.Tensor, torch.Tensor | None, Any]] = deque()
        for message in route.messages:
            if len(under_way) == WINDOW:
                self._finish(*under_way.popleft())
            if message.peer not in self.peers.lost:
                under_way.append((message, *self._start(message)))
        with self._going_on():
            for piece in route.local:
                self._write(piece, self._read(piece))
            for zeros in route.zeros:
                target[zeros.tensor][zeros.target_box].zero_()
        while under_way:
            self._finish(*under_way.popleft())

    def compare_checksums(self) -> None:
        heard = self.peers.exchange(lambda peer: json.dumps(self._sent.get(peer, [])).encode())
        for peer, sums in heard.items():
            for (found, message), expected in zip(self._received.get(peer, ()), sums, strict=False):
                if found != expected and self._failure is None:
                    names = ", ".join(dict.fromkeys(piece.copy.tensor for _, piece in message.pieces))
                    what = f"what came from {self.peers.named(peer)} is damaged, and the target now holds it"
                    self._failure = refusal(what, f"the checksum differs for {names}", "the same transfer again")

    def require_sound(self) -> None:
        if self._failure is not None:
            raise self._failure

    @contextlib.contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except Exception as problem:
            self._failure = self._failure or problem

    def _read(self, piece: Piece) -> torch.Tensor:
        name, box = piece.copy.source_tensor, piece.copy.source_box
        part = self._source.shards[name][box]
        if terms := self._source.terms.get(name):
            part = folded(part, box, self._source.layouts[name], terms, self._factors)
        return part.permute(piece.copy.order).view(piece.shape)

    def _write(self, piece: Piece, values: torch.Tensor) -> None:
        if piece.copy.values:
            numbers = piece.copy.computed(values.flatten().tolist())
            values = torch.tensor(numbers, dtype=torch.float64, device="cpu").view(piece.shape)
        self._target[piece.copy.tensor][piece.copy.target_box].copy_(values)

    def _in_place(self, message: Message) -> torch.Tensor | None:
        """The message's bytes where they lie in a shard, if they do."""
        piece = message.pieces[0][1]
        copy = piece.copy
        if len(message.pieces) > 1 or copy.values or (message.is_sent and copy.source_tensor in self._source.terms):
            return None
        part = self._read(piece) if message.is_sent else self._target[copy.tensor][copy.target_box]
        is_plain = type(part) is torch.Tensor and part.dtype == piece.dtype and part.device == self.device
        return part.view(-1).view(torch.uint8) if is_plain and part.is_contiguous() and part.numel() > 1 else None

    def _start(self, message: Message) -> tuple[torch.Tensor, torch.Tensor | None, Any]:
        wire = buffer = None
        with self._going_on():
            wire = self._in_place(message)
        if wire is None:
            buffer = self._free.pop()
            wire = buffer[: message.nbytes]
        if message.is_sent:
            with self._going_on():
                for offset, piece in message.pieces if buffer is not None else ():
                    _in_buffer(wire, offset, piece).copy_(self._read(piece))
                if self.checks:
                    self._sent.setdefault(message.peer, []).append(_checksum(wire))
        return wire, buffer, self.peers.post(wire, message.peer, DATA, is_sent=message.is_sent)

    def _finish(self, message: Message, wire: torch.Tensor, buffer: torch.Tensor | None, work: Any) -> None:
        if self.peers.wait(work, message.peer) and not message.is_sent:
            with self._going_on():
                if self.checks:
                    self._received.setdefault(message.peer, []).append((_checksum(wire), message))
                for offset, piece in message.pieces if buffer is not None else ():
                    self._write(piece, _in_buffer(wire, offset, piece))
        if buffer is not None:
            self._free.append(buffer)
