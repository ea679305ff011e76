"""The host's plan for what the processes hold, as one rank's route."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..._live.description import refusal
from ..._live.regions import whole
from ..._transfer import Copy, Side, TransferPlan, plan_transfer
from .._outline import DTYPES
from .peers import Peers
from .route import Route, route_of
from .sides import Dealt, Told, tensors_in, ties_in

_CAST = {"F64", "F32", "F16", "BF16"}
_SIDES = ("source", "target")


@dataclass(frozen=True)
class Planned:
    route: Route
    gathering: Route
    """Gives each process of the source all of the factors that it folds."""
    dropped: list[str]
    kept: list[str]


def _wire_dtype(copy: Copy, sources: Told, targets: Told) -> torch.dtype:
    source, target = sources[copy.source_rank] or {}, targets[copy.target_rank] or {}
    given, wanted = source["tensors"][copy.source_tensor][0], target["tensors"][copy.tensor][0]
    is_folded = copy.source_tensor in source["folded"]
    if (given != wanted or is_folded) and not {given, wanted} <= _CAST:
        raise refusal(
            f"cannot transfer {copy.source_tensor} to {copy.tensor}",
            f"one is {given} and the other {wanted}, and only plain floats are cast or take an adapter",
            "one dtype on both sides",
        )
    # Each value is rounded once, and after all that is computed from it.
    if copy.values or (not is_folded and DTYPES[given].itemsize < DTYPES[wanted].itemsize):
        return DTYPES[given]
    return DTYPES[wanted]


def _own_plan(source: Side, target: Side, peers: Peers, **options: Any) -> TransferPlan:
    rank = peers.rank
    return plan_transfer(source, target, colocated=range(peers.size), source_rank=rank, target_rank=rank, **options)


def _gathering(factors: Told, peers: Peers, message_bytes: int) -> Route:
    held = tensors_in(factors, peers, "source")
    wanted = {
        name: tensor | {"regions": [None if one is None else whole(tensor["shape"]) for one in tensor["regions"]]}
        for name, tensor in held.items()
    }
    plan = _own_plan(
        Side({"ranks": peers.size, "tensors": held}), Side({"ranks": peers.size, "tensors": wanted}), peers
    )
    return route_of(plan, lambda copy: _wire_dtype(copy, factors, factors), peers, message_bytes)


def _is_cut_by(job: Mapping[str, Any]) -> bool:
    return not all(key.startswith("plugin") for key in job)


def _require_whole_target(targets: Told, peers: Peers) -> None:
    holders = {rank for own in targets if own for rank in own["world_ranks"]}
    if absent := [rank for rank, own in enumerate(targets) if own is None and peers.world_ranks[rank] in holders]:
        what = f"the target is not given on {peers.named(*absent)}"
        raise refusal(what, "its DTensors have shards there, which would keep their old values", "it on those too")


def _require_untied(sources: Told, targets: Told) -> None:
    held = {name for own in sources if own for name in own["tensors"]}
    folded = {name for own in sources if own for name in own["folded"]}
    for name, first in ties_in(targets).items():
        if {name, first} <= held and {name, first} & folded:
            cause = "the target ties them, and with its adapter folded in the source has a value for each"
            works = f"a target that is untied, or has the same adapter; with ensure_weight_tying, drop=[{name!r}]"
            raise refusal(f"cannot transfer {first} and {name}", cause, works)


def _require_like_replicas(everyone: list[Any], dropped: list[str], peers: Peers) -> None:
    """Plain shards of one shape look like copies of a whole tensor, of which any one would be sent."""
    firsts: dict[tuple[str, str], int] = {}
    for rank, one in enumerate(everyone):
        for name, sample in one["samples"].items():
            first = firsts.setdefault((name, str(one["source"]["tensors"][name])), rank)
            if everyone[first]["samples"][name] != sample and name not in dropped:
                raise refusal(
                    f"the source's {name} differs between {peers.named(first, rank)}",
                    "both seem to hold the same part of it",
                    "for a rank's plain shards, `source_job` with the layout; for replicas, the source on only one",
                )


def _sides(everyone: list[Any], asked: Mapping[str, Any], peers: Peers) -> tuple[list[Side], dict[str, Exception]]:
    told = {which: [one[which] for one in everyone] for which in _SIDES}
    jobs = {"source": asked["source_job"], "target": asked["job"]}
    plugins = {key: value for key, value in (jobs["source"] | jobs["target"]).items() if key.startswith("plugin")}
    own = {which: next(filter(None, (one["configs"][which] for one in everyone)), None) for which in _SIDES}
    sides: dict[str, Side] = {}
    misfits: dict[str, Exception] = {}
    for which, other in (_SIDES, _SIDES[::-1]):
        if not _is_cut_by(jobs[which]):
            config = asked["model_config"] or own[which] or own[other]
            tensors, ties = tensors_in(told[which], peers, which), ties_in(told[which])
            held = Side.held(tensors, model_config=config, ties=ties, config=jobs[other].get("config"), **plugins)
            sides[which] = Side(held.data | {"ranks": peers.size})
    for which, other in (_SIDES, _SIDES[::-1]):
        if which in sides:
            continue
        job = plugins | jobs[which]
        if model := job.pop("model", None) or jobs[other].get("model"):
            cut = Side.split(model, **job)
        elif not _is_cut_by(jobs[other]):
            cut = Side.split(sides[other], **job, drop=asked["drop" if other == "source" else "keep"] or None)
        else:
            cause = "both sides are a job's shards, so neither says what the model is"
            raise refusal("cannot plan the transfer", cause, "`model=`, with its folder or its config.json")
        dealt = Dealt(cut, told[which], peers, which)
        sides[which] = dealt.side
        misfits |= dealt.misfits
    return [sides[which] for which in _SIDES], misfits


def planned(everyone: list[Any], asked: Mapping[str, Any], peers: Peers) -> Planned:
    """`everyone` has each rank's `source`, `target`, `factors`, `configs` and `samples`."""
    sources, targets = ([one[which] for one in everyone] for which in _SIDES)
    _require_whole_target(targets, peers)
    if not asked["drop"]:
        _require_untied(sources, targets)
    (source, target), misfits = _sides(everyone, asked, peers)
    plan = _own_plan(source, target, peers, drop=asked["drop"], keep=asked["keep"])
    for name, misfit in misfits.items():
        if name not in plan.dropped and name not in plan.kept:
            raise misfit
    if not _is_cut_by(asked["source_job"]):
        _require_like_replicas(everyone, plan.dropped, peers)
    route = route_of(plan, lambda copy: _wire_dtype(copy, sources, targets), peers, asked["message_bytes"])
    gathering = _gathering([one["factors"] for one in everyone], peers, asked["message_bytes"])
    return Planned(route, gathering, plan.dropped, plan.kept)
