"""One rank's copies, as messages of a bounded size, in an order that cannot deadlock."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from ..._transfer import Box, Copy, TransferPlan, Zeros
from .peers import Peers

_SHARE_TO_GO_ALONE = 16
"""A piece that fills this share of a message is one by itself, and so need not be copied."""


def _indices(at: slice) -> range:
    return range(at.start, at.stop, at.step or 1)


@dataclass(frozen=True)
class Piece:
    copy: Copy
    dtype: torch.dtype
    """On the wire."""
    shape: tuple[int, ...]
    """Of the target's box."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)


@dataclass
class Message:
    peer: int
    is_sent: bool
    pieces: list[tuple[int, Piece]] = field(default_factory=list)
    """Each with its offset."""
    nbytes: int = 0

    def add(self, piece: Piece, limit: int) -> bool:
        """False if there is no room."""
        offset = self.nbytes + -self.nbytes % piece.dtype.itemsize
        if self.pieces and offset + piece.nbytes > limit:
            return False
        self.pieces.append((offset, piece))
        self.nbytes = offset + piece.nbytes
        return True


@dataclass(frozen=True)
class Route:
    messages: list[Message]
    local: list[Piece]
    zeros: list[Zeros]


def _narrowed(box: Box, dim: int, part: slice) -> Box:
    kept = _indices(box[dim])[part]
    return (*box[:dim], slice(kept.start, kept.stop, kept.step), *box[dim + 1 :])


def _pieces(copy: Copy, dtype: torch.dtype, limit: int) -> Iterator[Piece]:
    """Cuts along the first dims, which keeps what is contiguous so."""
    piece = Piece(copy, dtype, tuple(len(_indices(at)) for at in copy.target_box))
    if piece.nbytes <= limit:
        yield piece
        return
    dim = next(dim for dim, size in enumerate(piece.shape) if size > 1)
    source_dim = next(dim for dim in copy.order if len(_indices(copy.source_box[dim])) > 1)
    rows = max(limit * piece.shape[dim] // piece.nbytes, 1)
    for first in range(0, piece.shape[dim], rows):
        part = slice(first, first + rows)
        source_box, target_box = _narrowed(copy.source_box, source_dim, part), _narrowed(copy.target_box, dim, part)
        yield from _pieces(dataclasses.replace(copy, source_box=source_box, target_box=target_box), dtype, limit)


def _messages(pieces: list[Piece], peer: int, is_sent: bool, limit: int) -> list[Message]:
    alone: list[Message] = []
    packed: list[Message] = []
    for piece in pieces:
        is_small = piece.nbytes * _SHARE_TO_GO_ALONE < limit
        if not (is_small and packed and packed[-1].add(piece, limit)):
            (packed if is_small else alone).append(Message(peer, is_sent, [(0, piece)], piece.nbytes))
    return alone + packed


def route_of(plan: TransferPlan, dtype_of: Callable[[Copy], torch.dtype], peers: Peers, limit: int) -> Route:
    """`plan` has what this rank sends and receives."""
    pairs: dict[tuple[int, int], list[Piece]] = {}
    for copy in plan.copies:
        pairs.setdefault((copy.source_rank, copy.target_rank), []).extend(_pieces(copy, dtype_of(copy), limit))
    local = pairs.pop((peers.rank, peers.rank), [])
    # Both ends give a message the same turn, so all ranks follow one order, and the first message that is still open
    # has been posted at both its ends. All pairs advance at the same pace, and each starts with another neighbour.
    turns = {}
    for (sender, receiver), pieces in pairs.items():
        is_sent = sender == peers.rank
        messages = _messages(pieces, receiver if is_sent else sender, is_sent, limit)
        done, total = 0, sum(message.nbytes for message in messages)
        for message in messages:
            turns[done / total, (receiver - sender) % peers.size, sender] = message
            done += message.nbytes
    return Route([turns[turn] for turn in sorted(turns)], local, plan.zeros)
