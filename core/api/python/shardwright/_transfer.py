"""The copies that take tensors from one layout to another, for a transport of the caller's own."""

import json
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_double
from dataclasses import dataclass
from typing import Any

from ._job import Host, StrPath
from ._library import call, call_for_json
from ._shards import Shards

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Side:
    """The tensors at one end of a transfer, and what each rank holds of them. `data` is plain JSON."""

    data: dict[str, Any]

    @staticmethod
    def held(
        tensors: Mapping[str, Mapping[str, Any]],
        *,
        model_config: Mapping[str, Any] | None = None,
        ties: Mapping[str, str] | None = None,
        **options: Any,
    ) -> "Side":
        """Each tensor has a `dtype`, a `shape`, and `regions`: for each rank None, or for each dim its ranges.

        The config says how the names and stacks relate to other arrangements. `ties` maps second names to first ones.

            Side.held({"w": {"dtype": "F32", "shape": [4], "regions": [[[[0, 2]]], [[[2, 4]]]]}})
        """
        told = json.dumps({"tensors": tensors, "config": model_config, "ties": ties}).encode()
        return Side(call_for_json("side_arranged", Host(options).handle, told))

    @staticmethod
    def split(model: "StrPath | Side", **options: Any) -> "Side":
        """What `split` would write of a checkpoint, of a config, or of the model that another side holds.

        For example, `Side.split("models/llama", tp=2, format="vllm")`.
        """
        host = Host(options)
        if isinstance(model, Side):
            return Side(call_for_json("side_of_job", host.handle, host.job(options, "split"), _text(model)))
        return Side(call_for_json("side_of_job", host.handle, host.job(options | {"model": model}, "split"), None))

    def shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        """Of the rank's shards, by name."""
        regions = {name: tensor["regions"][rank : rank + 1] for name, tensor in self.data["tensors"].items()}
        return {
            name: tuple(sum(end - begin for begin, end in ranges) for ranges in own[0])
            for name, own in regions.items()
            if own and own[0] is not None
        }


@dataclass(frozen=True)
class Copy:
    """`source_tensor[source_box]`, with its dims in `order`, has the elements of `tensor[target_box]` in their order.

    The boxes index each rank's own shard. If `values` is not empty, the elements go through `computed` on the way.
    """

    tensor: str
    target_rank: int
    target_box: Box
    source_tensor: str
    source_rank: int
    source_box: Box
    order: tuple[int, ...]
    values: str

    def computed(self, numbers: Iterable[float]) -> list[float]:
        """What the target holds for these values of the source."""
        given = list(numbers)
        array = (c_double * len(given))(*given)
        call("transfer_values", (self.values or "x").encode(), array, len(array))
        return list(array)


@dataclass(frozen=True)
class Zeros:
    tensor: str
    target_rank: int
    target_box: Box


@dataclass(frozen=True)
class TransferPlan:
    """`dropped` are the source's tensors that go nowhere, and `kept` the target's that are not written."""

    copies: list[Copy]
    zeros: list[Zeros]
    dropped: list[str]
    kept: list[str]


def _text(side: Side | Shards) -> bytes:
    return json.dumps(side.data if isinstance(side, Side) else call_for_json("shards_side", side._handle)).encode()


def _box(ranges: list[list[int]]) -> Box:
    return tuple(slice(*one) for one in ranges)


def _copy(data: dict[str, Any]) -> Copy:
    return Copy(
        data["tensor"],
        data["target_rank"],
        _box(data["target_box"]),
        data.get("source_tensor", data["tensor"]),
        data["source_rank"],
        _box(data["source_box"]),
        tuple(data.get("order", range(len(data["source_box"])))),
        data.get("values", ""),
    )


def listed(patterns: str | Sequence[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def plan_transfer(
    source: Side | Shards,
    target: Side | Shards,
    *,
    colocated: Sequence[int] = (),
    drop: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    source_rank: int | None = None,
    target_rank: int | None = None,
) -> TransferPlan:
    """The copies that fill the target from the source. It needs no weights, and moves none.

    `colocated` has for each target rank the source rank in its process, or -1. `drop` names tensors of the source that
    stay behind, and `keep` those of the target that keep their values. `source_rank` and `target_rank` shorten the
    lists to what those ranks send and receive.

        plan = plan_transfer(Shards(path, fsdp=4), Side.split(path, tp=2, format="vllm"))
    """
    options = {"colocated": list(colocated), "drop": listed(drop), "keep": listed(keep)}
    ranks = {"source_rank": source_rank, "target_rank": target_rank}
    told = call_for_json("transfer_plan", _text(source), _text(target), json.dumps(options | ranks).encode())
    zeros = [Zeros(one["tensor"], one["target_rank"], _box(one["target_box"])) for one in told["zeros"]]
    return TransferPlan(list(map(_copy, told["copies"])), zeros, told["dropped"], told["kept"])
