"""The steps of one transfer. After each, the processes tell each other how it went."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ..._job import StrPath
from ..._live.description import refusal
from ..._transfer import listed
from .._grid import backends_of
from .adapters import states_of
from .holding import Holding, Tensors, config_of, folding, holding_of, outline_of
from .moving import WINDOW, Mover
from .peers import Peers
from .planning import Planned, planned

_PLANS_KEPT = 8
_plans: dict[str, Planned] = {}
"""For `transfer`. A plan holds names and numbers, and no tensor."""


@dataclass(frozen=True)
class Transferred:
    """What one process did. `dropped` and `kept` list the tensors of all."""

    sent_bytes: int
    received_bytes: int
    is_new_plan: bool
    dropped: list[str]
    kept: list[str]


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=12).hexdigest()


def _agreed(everyone: list[Any], peers: Peers) -> dict[str, Any]:
    """An option may be given on only some of the processes."""
    asked: dict[str, Any] = {key: sorted({name for one in everyone for name in one[key]}) for key in ("drop", "keep")}
    for key in ("job", "source_job", "model_config"):
        givers = [rank for rank, one in enumerate(everyone) if one[key]]
        asked[key] = everyone[givers[0]][key] if givers else {}
        if other := next((rank for rank in givers if everyone[rank][key] != asked[key]), None):
            cause = f"{peers.named(givers[0])} gives {asked[key]}, and {peers.named(other)} {everyone[other][key]}"
            raise refusal(f"the processes disagree about the transfer's {key}", cause, "the same on all that give it")
    for which in ("source", "target"):
        if not any(one[which] for one in everyone):
            raise refusal(f"the transfer has no {which}", "it is None on every process", "a module or a dict on some")
    share = min(one["bucket_bytes"] for one in everyone) // WINDOW
    return asked | {"message_bytes": share - share % 8}


def _require_same_adapters(everyone: list[Any]) -> None:
    source, target = ({k: v for one in everyone for k, v in one["adapters"][side].items()} for side in (0, 1))
    for path in source.keys() & target.keys():
        if source[path] != target[path]:
            cause = f"the source's is {source[path]}, and the target's {target[path]}"
            works = "adapters that are configured and merged alike, or a target with none"
            raise refusal(f"the adapters of {path} do not mean the same", cause, works)


class Transfer:
    """A transfer that is made each time that the object is called. It takes what `transfer` does, and keeps its plan.

    sync = Transfer(trainer, None) if is_trainer else Transfer(None, server)
    for step in range(steps):
        ...
        sync()
    """

    def __init__(
        self,
        source: Tensors,
        target: Tensors,
        job: StrPath | None = None,
        *,
        source_job: Mapping[str, Any] | None = None,
        model_config: Any = None,
        drop: str | Sequence[str] = (),
        keep: str | Sequence[str] = (),
        checksum: bool = False,
        bucket_bytes: int = 32 << 20,
        timeout: float | None = None,
        group: dist.ProcessGroup | None = None,
        **settings: Any,
    ) -> None:
        self.source, self.target = source, target
        self._job = settings | ({"config": job} if job else {})
        self._source_job, self._model_config, self._drop, self._keep = source_job, model_config, drop, keep
        self._checksum, self._bucket_bytes, self._timeout, self._group = checksum, bucket_bytes, timeout, group
        self._plans: dict[str, Planned] = {}

    def __call__(self) -> Transferred:
        if not dist.is_initialized():
            dist.init_process_group()
        return _Call(self, Peers(self._group, self._timeout)).run()

    def _options(self) -> dict[str, Any]:
        if self._bucket_bytes < 8 * WINDOW:
            raise refusal(f"bucket_bytes is {self._bucket_bytes}", "no value would fit", "such as 32 << 20")
        config = self._model_config
        jobs = json.dumps({"job": self._job, "source_job": dict(self._source_job or {})}, default=os.fspath)
        return dict(json.loads(jobs)) | {
            "model_config": json.loads(config.to_json_string()) if hasattr(config, "to_json_string") else config,
            "drop": listed(self._drop),
            "keep": listed(self._keep),
            "checksum": bool(self._checksum),
            "bucket_bytes": int(self._bucket_bytes),
        }


class _Call:
    def __init__(self, asked: Transfer, peers: Peers) -> None:
        self.given, self.peers, self.plans = asked, peers, asked._plans

    def run(self) -> Transferred:
        peers = self.peers
        arrived = peers.together(self._arrive)
        asked = _agreed(arrived, peers)
        _require_same_adapters(arrived)
        folds = not any(one["adapters"][1] for one in arrived)
        held = peers.together(lambda: self._hold(folds))
        key = _digest([asked, peers.world_ranks, [one["digest"] for one in held]])
        is_new = not all(key in one["plans"] for one in held)
        everyone = peers.together(self._describe) if is_new else None
        checks = any(one["checksum"] for one in arrived)
        peers.together(lambda: self._prepare(key, everyone, asked, self._wire(held), checks))
        plan = self.plans[key]
        # An engine's tensors may have been made in this mode, and can then be written only in it.
        with torch.inference_mode():
            self.mover.follow(plan.gathering, self.factors, self.whole_factors, {})
            self.mover.follow(plan.route, self.source, self.target.shards, self.whole_factors)
        if checks:
            self.mover.compare_checksums()
        peers.together(self.mover.require_sound)
        messages = plan.gathering.messages + plan.route.messages
        sent, received = (sum(one.nbytes for one in messages if one.is_sent == way) for way in (True, False))
        return Transferred(sent, received, is_new, list(plan.dropped), list(plan.kept))

    def _arrive(self) -> dict[str, Any]:
        source, target = self.given.source, self.given.target
        self.outlines = outline_of(source, "source"), outline_of(target, "target")
        adapters = [states_of(outline) if outline else {} for outline in self.outlines]
        return self.given._options() | {
            "source": source is not None,
            "target": target is not None,
            "adapters": adapters,
        }

    def _hold(self, folds: bool) -> dict[str, Any]:
        source, target = self.outlines
        if folds and source and source.added:
            self.source, self.factors = folding(source)
        else:
            self.source, self.factors = holding_of(self.given.source, source), Holding({})
        self.target = holding_of(self.given.target, target)
        self.told = {
            "source": None if self.given.source is None else self.source.described(),
            "target": None if self.given.target is None else self.target.described(),
            "factors": self.factors.described(),
        }
        devices = [shard.device for holding in (self.source, self.target) for shard in holding.shards.values()]
        self.device = next((one for one in devices if one.type != "cpu"), devices[0] if devices else None)
        return {"digest": _digest(self.told), "plans": list(self.plans), "device": self.device and self.device.type}

    def _describe(self) -> dict[str, Any]:
        configs = dict(zip(("source", "target"), map(config_of, self.outlines), strict=True))
        return self.told | {"configs": configs, "samples": self.source.samples()}

    def _wire(self, held: list[Any]) -> torch.device:
        """The accelerator, if every process has its tensors on one and the group can send from there."""
        kinds = {one["device"] for one in held} - {None}
        can_send = len(kinds) == 1 and backends_of(self.peers.group).get(kinds.pop(), "gloo") != "gloo"
        return self.device if can_send and self.device else torch.device("cpu")

    def _prepare(
        self, key: str, everyone: list[Any] | None, asked: dict[str, Any], wire: torch.device, checks: bool
    ) -> None:
        plan = self.plans.pop(key) if everyone is None else planned(everyone, asked, self.peers)
        self.plans[key] = plan
        if len(self.plans) > _PLANS_KEPT:
            del self.plans[next(iter(self.plans))]
        self.mover = Mover(self.peers, wire, asked["message_bytes"], checks)
        self.whole_factors = {
            name: shard.new_empty(self.factors.layouts[name][0]) for name, shard in self.factors.shards.items()
        }


def transfer(source: Tensors, target: Tensors, job: StrPath | None = None, **options: Any) -> Transferred:
    """Gives `target` the values of `source`, in place. Every process of the group calls it.

    Each side is a module, a dict of tensors, or None on a process that has no such side. A plain tensor is taken to be
    whole, unless a job says how it is cut: `job` and keywords such as `tp=2, format="vllm"` for the target, and the
    dict `source_job` for the source. `model_config` serves where no side is a module with a config.

    `drop` names tensors of the source that stay behind, and `keep` those of the target that keep their values.
    `checksum` verifies each message. `bucket_bytes` bounds a process's buffers, and `timeout` the seconds of each wait,
    which by default are the group's. The plan is kept for later calls with the same layouts.

        transfer(trainer, None) if rank < 2 else transfer(None, server)
    """
    once = Transfer(source, target, job, **options)
    once._plans = _plans
    return once()
