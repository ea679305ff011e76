"""The processes of a transfer. They wait for each other only so long, and what fails on one is raised on all."""

import datetime
import json
import math
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..._library import Error
from ..._live.description import refusal
from .._grid import backends_of

# Far from the small numbers that other point-to-point traffic on the group is likely to use.
_HEAD, _REST, DATA = 0x5357_0001, 0x5357_0002, 0x5357_0003
_HEAD_BYTES, _LENGTH_BYTES = 512, 8

_twins: WeakKeyDictionary[dist.ProcessGroup, Any] = WeakKeyDictionary()


def _for_the_cpu(group: dist.ProcessGroup, limit: datetime.timedelta) -> Any:
    """An accelerator's backend cannot time out while it connects. So the processes first meet over gloo."""
    if "cpu" in backends_of(group):
        return group
    if group not in _twins:
        store = dist.PrefixStore("shardwright-transfer", group.get_group_store())
        try:
            store.set(f"here/{group.rank()}", "")
            store.wait([f"here/{rank}" for rank in range(group.size())], limit)
            _twins[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), limit)
        except RuntimeError as problem:
            works = "a call on every process of the group, or a longer `timeout`"
            raise refusal("the transfer's processes did not all meet", str(problem), works) from problem
    return _twins[group]


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


class Peers:
    """Ranks are the group's. One that is lost is passed over, so that the others still hear from this one."""

    def __init__(self, group: dist.ProcessGroup | None, seconds: float | None) -> None:
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise refusal(
                "this process is not in the transfer's group", "it has no rank there", "calls by members only"
            )
        if seconds is not None and not 0 < seconds < math.inf:
            raise refusal(f"the transfer's timeout is {seconds}", "each wait must end", "a positive number of seconds")
        self.group = group or dist.group.WORLD
        self.rank, self.size = self.group.rank(), self.group.size()
        self.world_ranks: list[int] = dist.get_process_group_ranks(self.group)
        if seconds is None:
            seconds = self.group._get_backend(self.group._device_types[0]).options._timeout.total_seconds()
        self.seconds: float = seconds
        self.lost: dict[int, Exception] = {}
        self._cpu_group = _for_the_cpu(self.group, datetime.timedelta(seconds=seconds))

    def named(self, *ranks: int) -> str:
        return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(str(self.world_ranks[rank]) for rank in ranks)

    def post(self, tensor: torch.Tensor, peer: int, tag: int, *, is_sent: bool) -> Any:
        group = self._cpu_group if tensor.is_cpu else self.group
        try:
            if peer not in self.lost and is_sent:
                return dist.isend(tensor, group=group, tag=tag, group_dst=peer)
            if peer not in self.lost:
                return dist.irecv(tensor, group=group, tag=tag, group_src=peer)
        except RuntimeError as problem:
            self.lost[peer] = problem
        return None

    def wait(self, work: Any, peer: int, since: float | None = None) -> bool:
        """Whether the message went through."""
        left = self.seconds - (time.monotonic() - since if since else 0)
        try:
            # A limit of 0 would be none.
            if peer not in self.lost and not work.wait(datetime.timedelta(seconds=max(left, 0.01))):
                raise RuntimeError("the wait was given up")
        except RuntimeError as problem:
            self.lost[peer] = problem
        return peer not in self.lost

    def exchange(self, told: Callable[[int], bytes]) -> dict[int, Any]:
        """Sends each rank its JSON, and returns what those that are not lost have sent."""
        others = [peer for peer in range(self.size) if peer != self.rank]
        since, pending = time.monotonic(), []
        frames = {peer: [bytearray(_HEAD_BYTES)] for peer in others}
        heads = {peer: self.post(_as_tensor(frames[peer][0]), peer, _HEAD, is_sent=False) for peer in others}
        for peer in others:
            text = told(peer)
            frame = _as_tensor(bytearray((len(text).to_bytes(_LENGTH_BYTES, "little") + text).ljust(_HEAD_BYTES)))
            parts = {_HEAD: frame[:_HEAD_BYTES], _REST: frame[_HEAD_BYTES:]}
            pending += [(self.post(part, peer, tag, is_sent=True), peer) for tag, part in parts.items() if len(part)]
        for peer in others:
            self.wait(heads[peer], peer, since)
            rest = int.from_bytes(frames[peer][0][:_LENGTH_BYTES], "little") + _LENGTH_BYTES - _HEAD_BYTES
            if rest > 0:
                frames[peer].append(bytearray(rest))
                pending.append((self.post(_as_tensor(frames[peer][1]), peer, _REST, is_sent=False), peer))
        for work, peer in pending:
            self.wait(work, peer, since)
        heard = {peer: json.loads(b"".join(frames[peer])[_LENGTH_BYTES:]) for peer in others if peer not in self.lost}
        return heard | {self.rank: json.loads(told(self.rank))}

    def together(self, work: Callable[[], Any]) -> list[Any]:
        """What `work` returns on each rank, as JSON carries it. If it raises on any, this does on all."""
        failure = None
        try:
            text = json.dumps({"result": work()}).encode()
        except Exception as problem:
            failure = problem
            said = str(problem) if isinstance(problem, Error) else f"{type(problem).__name__}: {problem}"
            text = json.dumps({"failure": said}).encode()
        heard = self.exchange(lambda _peer: text)
        if self.lost:
            first = next(iter(self.lost.values()))
            raise refusal(
                f"the transfer has lost {self.named(*self.lost)}, and the target may be partly written",
                f"it has ended, or was silent for {self.seconds:g} s: {first}",
                "a new process group, in which every process calls; for a slow one, a longer `timeout`",
            ) from first
        for rank in range(self.size):
            if "failure" in heard[rank]:
                alike = [other for other in range(self.size) if heard[other] == heard[rank]]
                where = "" if len(alike) == self.size else f"on {self.named(*alike)}: "
                raise Error(where + heard[rank]["failure"]) from failure
        return [heard[rank]["result"] for rank in range(self.size)]
