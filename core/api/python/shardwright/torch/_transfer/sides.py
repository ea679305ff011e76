"""From what each process says that it holds, to the two sides that the host plans between."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..._live.description import refusal
from ..._live.regions import shape_of
from ..._transfer import Side
from .peers import Peers

Told = Sequence[dict[str, Any] | None]
"""By rank, its holding as that describes itself. None if the process has no such side."""


def tensors_in(told: Told, peers: Peers, which: str) -> dict[str, dict[str, Any]]:
    """As a Side has them."""
    tensors: dict[str, dict[str, Any]] = {}
    for rank, own in enumerate(told):
        for name, (dtype, shape, region) in own["tensors"].items() if own else ():
            tensor = tensors.setdefault(name, {"dtype": dtype, "shape": shape, "regions": [None] * len(told)})
            if (tensor["dtype"], tensor["shape"]) != (dtype, shape):
                first = next(other for other, held in enumerate(tensor["regions"]) if held is not None)
                cause = f"it is {tensor['dtype']} {tensor['shape']} on {peers.named(first)}"
                raise refusal(
                    f"the ranks of the {which} disagree about {name}",
                    f"{cause}, and {dtype} {shape} on {peers.named(rank)}",
                    "DTensors, or whole tensors; for a rank's plain shards, the job that cut them, such as tp=2",
                )
            tensor["regions"][rank] = region
    return tensors


def ties_in(told: Told) -> dict[str, str]:
    return {name: first for own in told if own for name, first in own["ties"].items()}


def _as_patches(name: str, tensor: Mapping[str, Any]) -> dict[str, Any]:
    """So that it can go under another name."""
    dims = [[0, size, 1, dim, 0] for dim, size in enumerate(tensor["shape"])]
    return {"patches": [{"logical": name, "logical_shape": tensor["shape"], "dims": dims}]} | dict(tensor)


class Dealt:
    """A side that a job describes, dealt to the processes that have it: in their order, and again for each replica."""

    def __init__(self, cut: Side, told: Told, peers: Peers, which: str) -> None:
        self.cut, self.peers, self.which = cut, peers, which
        self.tensors: dict[str, dict[str, Any]] = {}
        self.misfits: dict[str, Exception] = {}
        """They matter only for tensors that take part."""
        holders = {rank: own for rank, own in enumerate(told) if own is not None}
        ranks = cut.data["ranks"]
        if len(holders) % ranks:
            cause = f"it is given on {peers.named(*holders)}"
            raise refusal(
                f"the job cuts the {which} over {ranks} ranks", cause, f"it on {ranks} processes, or a multiple"
            )
        found: dict[str, str] = {}
        lacking = []
        for number, (rank, own) in enumerate(holders.items()):
            shapes = cut.shapes(number % ranks)
            names = self._take(rank, own, number % ranks, shapes)
            found |= names
            lacking += [(rank, name) for name in shapes if name not in names]
        # One that no rank has shows as a tensor of the other side that is left over.
        for rank, name in lacking:
            if name in found and "content" not in cut.data["tensors"][name]:
                what = f"the {which} lacks {name} on {peers.named(rank)}"
                self.misfits[found[name]] = refusal(
                    what, "the job gives that rank a shard", "all of each rank's tensors"
                )
        self.side = Side(cut.data | {"ranks": len(told), "tensors": self.tensors})

    def _take(
        self, rank: int, own: dict[str, Any], place: int, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, str]:
        """Returns, by the job's name of each tensor that it finds, the process's."""
        # An engine reaches some tensors by several paths, and the job knows one of them.
        others: dict[str, list[str]] = {}
        for name, first in [*own["ties"].items(), *self.cut.data["ties"].items()]:
            others.setdefault(first, []).append(name)
            others.setdefault(name, []).append(first)
        found = {}
        for name, (dtype, shape, region) in own["tensors"].items():
            known = next((one for one in [name, *others.get(name, ())] if one in shapes), None)
            tensor = {"dtype": dtype, "shape": shape}
            if known is not None:
                found[known], tensor = name, _as_patches(known, self.cut.data["tensors"][known])
                if shape_of(region) != shapes[known]:
                    self.misfits[name] = refusal(
                        f"the {self.which}'s {name} is {list(shape_of(region))} on {self.peers.named(rank)}",
                        f"the job gives that rank {list(shapes[known])}",
                        "the layout and the format that the tensors have",
                    )
                region = tensor["regions"][place]
            entry = self.tensors.setdefault(name, tensor | {"regions": [None] * self.peers.size})
            if entry["shape"] != tensor["shape"]:
                what = f"the ranks of the {self.which} disagree about the shape of {name}"
                self.misfits[name] = refusal(what, "the job does not say how it is cut", "leaving it out")
            else:
                entry["regions"][rank] = region
        return found
