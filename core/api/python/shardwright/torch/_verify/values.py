"""Finds the module where a difference begins, from what the modules of both models take and give in a second run.

Inside a cut layer these are slices and partial sums, in layouts that nothing declares. So they never decide whether
the models agree. They only say where to look, once the outputs or the gradients have shown that they do not.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..._live.description import is_below
from .._layers.deferred import Deferred
from .._running import is_going_back
from .._tensors.shards import local_of
from .causes import Copy, Evidence
from .gradients import Gradients, Wrong
from .measures import distance, floats_in, noise, size_of, sketch, unmasked, wide
from .pair import Named, outermost
from .report import Difference
from .runs import Runs
from .state import watching

_SAMPLE = 256


@dataclass(eq=False)
class _Value:
    tensor: torch.Tensor
    node: Any
    gradient: torch.Tensor | None = None


@dataclass(frozen=True)
class _Event:
    """A module's first input or first output, in one of its calls."""

    name: str
    what: str
    call: int
    within: tuple[tuple[str, int], ...]
    """The calls that are under way, outermost first, down to the one that calls this module."""


class _Record:
    def __init__(self) -> None:
        self.events: list[_Event] = []
        self.values: dict[tuple[str, str], list[_Value | None]] = {}

    @contextlib.contextmanager
    def of(self, modules: Named) -> Iterator[None]:
        running: list[tuple[str, int]] = []
        seen = WeakIdKeyDictionary()

        def value_of(x: torch.Tensor) -> _Value:
            if x not in seen or seen[x][0] != x._version:
                value = _Value(_kept(x), x.grad_fn)
                seen[x] = x._version, value
                if x.requires_grad:
                    hook = x.register_hook(lambda g: setattr(value, "gradient", None if g is None else _kept(g)))
                    stack.callback(hook.remove)
            return seen[x][1]  # type: ignore[no-any-return]

        def note(name: str, what: str, given: Any) -> int:
            # A loss comes first in an output, and shows far less than what it is computed from.
            x = min(floats_in(given).values(), key=lambda one: one.dim() == 0, default=None)
            calls = self.values.setdefault((name, what), [])
            self.events.append(_Event(name, what, len(calls), tuple(running)))
            calls.append(None if x is None or isinstance(x, Deferred) or x.is_meta else value_of(x))
            return len(calls) - 1

        def enter(name: str, given: Any) -> None:
            if not is_going_back():
                running.append((name, note(name, "input", given)))

        def leave(name: str, output: Any) -> None:
            if not is_going_back():
                running.pop()
                note(name, "output", output)

        with contextlib.ExitStack() as stack, watching(outermost(modules), enter, leave):
            yield

    def at(self, event: _Event) -> _Value | None:
        return self.values[event.name, event.what][event.call]


def _kept(x: torch.Tensor) -> torch.Tensor:
    return local_of(x.detach()).to("cpu", copy=True)


def _lined_up(found: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """If `found` is cut along one dim, in any way: some of its slices, and those of `expected` most like them."""
    dims = [dim for dim, (own, size) in enumerate(zip(found.shape, expected.shape, strict=False)) if own != size]
    if found.dim() != expected.dim() or len(dims) != 1 or not found.numel() or not expected.numel():
        return None
    found, expected = (unmasked(wide(x)).movedim(dims[0], 0).unsqueeze(-1).flatten(1) for x in (found, expected))
    found, weights = found[:: len(found) // _SAMPLE + 1], noise((found.shape[1], 32), 0).double()
    # By direction alone, so that a slice that is only scaled is still found.
    ours, theirs = (torch.nn.functional.normalize(x.double() @ weights) for x in (found, expected))
    return found, expected[torch.cdist(ours, theirs).argmin(1)]


def _reaching(roots: Iterable[Any], *targets: set[int]) -> list[set[Any]]:
    """For each set of ids of parameters, the nodes of the graph whose gradients go on to any of them."""
    parents: dict[Any, list[Any]] = {root: [] for root in roots}
    waiting = list(parents)
    while waiting:
        node = waiting.pop()
        for child in (child for child, _ in node.next_functions if child is not None):
            if child not in parents:
                waiting.append(child)
            parents.setdefault(child, []).append(node)
    found = []
    for ids in targets:
        waiting = [node for node in parents if id(getattr(node, "variable", None)) in ids]
        found.append(reached := set(waiting))
        while waiting:
            waiting += (new := set(parents[waiting.pop()]) - reached)
            reached |= new
    return found


class Values:
    def __init__(self, runs: Runs, allowed: float) -> None:
        """`allowed` is a share of each value's size."""
        self.runs, self.ranks, self.allowed = runs, runs.ranks, allowed
        self.found, self.right = _Record(), _Record()
        with self.found.of(runs.pair.parallel_modules):
            runs.parallel()
        with self.right.of(runs.pair.whole_modules):
            runs.whole()

    def _copy(self, event: _Event, part: str) -> tuple[Copy, float] | None:
        """None where this rank has no such value, or one that cannot be laid beside the whole model's."""
        key = event.name, event.what
        calls, count = self.found.values.get(key, []), len(self.right.values[key])
        # With micro-batches, each call of the whole model is several.
        pieces: list[Any] = [getattr(one, part, None) for one in calls[event.call :: count]]
        expected = getattr(self.right.at(event), part, None)
        if expected is None or not pieces or len(calls) % count or any(one is None for one in pieces):
            return None
        if len(pieces) > 1 and any(not one.dim() or one.shape[1:] != pieces[0].shape[1:] for one in pieces):
            return None
        is_whole = pieces[0].shape == expected.shape
        found = pieces[0] if is_whole or len(pieces) == 1 else torch.cat(pieces)
        rank, region = self.ranks.own, None
        if found.shape != expected.shape:
            # A value with no batch dim comes again with each micro-batch, and is then lined up like any slice.
            if (lined := _lined_up(found, expected)) is None:
                return None
            (found, expected), region = lined, rank
        copy = Copy(rank, event.name, region, distance(found, expected), sketch(found), sketch(expected))
        return copy, size_of(expected)

    def _judged(self, events: list[_Event], part: str) -> dict[_Event, Wrong | None]:
        """In the order of the forward pass, None for one that is right. One that cannot be judged is left out."""
        told = self.ranks.by_rank({event: one for event in events if (one := self._copy(event, part))})
        places = [place for order in self.ranks.from_all(events) for place in enumerate(order)]
        judged: dict[_Event, Wrong | None] = {}
        for event in dict.fromkeys(event for _, event in sorted(places, key=lambda place: place[0])):
            teams: dict[int, dict[int, list[tuple[Copy, float]]]] = {}
            for rank, own in told.items():
                if event in own:
                    teams.setdefault(self.ranks.batch[rank], {}).setdefault(self.ranks.stage[rank], []).append(
                        own[event]
                    )
            for stages in teams.values():
                # A module that spans stages gives its true output only on the last.
                verdicts = [self._verdict(copies) for copies in stages.values()]
                judged[event] = judged.get(event) or (verdicts[-1] if all(verdicts) else None)
        return judged

    def _verdict(self, sized: list[tuple[Copy, float]]) -> Wrong | None:
        copies, size = [copy for copy, _ in sized], math.hypot(*{copy.region: size for copy, size in sized}.values())
        evidence = Evidence(copies, copies[0].expected, self.allowed * size, self.ranks)
        return Wrong(evidence, size, evidence.cause()) if evidence.error > evidence.allowed else None

    def _named(self, name: str) -> str:
        return name or type(self.runs.pair.whole).__name__

    def forward(self, is_known_to_differ: bool) -> Difference | None:
        """The first value that is wrong, in modules whose own outputs are all wrong too."""
        judged = self._judged(self.right.events, "tensor")
        if not judged or not (is_known_to_differ or judged[next(reversed(judged))]):
            return None
        sound = {(event.name, event.call) for event, wrong in judged.items() if event.what == "output" and not wrong}
        partial: tuple[_Event, Wrong] | None = None
        for event, wrong in judged.items():
            if not sound.isdisjoint([*event.within, (event.name, event.call)]) and (wrong or event.what == "input"):
                continue
            if not wrong:
                partial = None if sound.isdisjoint(event.within) else partial
            elif wrong.cause and wrong.cause.kind == "unsummed":
                # That is a fault only if nothing sums it later.
                partial = partial or (event, wrong)
            elif partial and wrong.evidence.disagreement():
                break
            else:
                return self._blamed(event, wrong)
        return self._blamed(*partial) if partial else None

    def _blamed(self, event: _Event, wrong: Wrong) -> Difference:
        found = wrong.difference(self._named(event.name), event.what, is_first=False)
        if found.cause:
            return found
        cause = "it computes something else, since nothing before it differs"
        if event.what == "input":
            cause = f"{self._named(event.within[-1][0])} computes something else" if event.within else "other inputs"
        return Difference(found.name, found.what, cause, None, found.error, found.allowed)

    def backward(self, gradients: Gradients) -> Difference | None:
        """The module that hands back a wrong gradient, if the first wrong parameter only follows from that.

        A partial sum may be meant, and be summed further on. It is not, if every parameter that it goes on to is wrong.
        """
        parameters, (name, first) = self.runs.pair.parameters, next(iter(gradients.wrong.items()))
        nodes = {event: value.node for event in self.right.events if (value := self.right.at(event)) and value.node}
        to_first, to_right = _reaching(
            nodes.values(), {id(parameters[name])}, {id(parameters[n]) for n in gradients.right}
        )
        between = to_first - to_right
        suspects = [event for event, node in nodes.items() if event.what == "input" and node in between]
        judged = self._judged(suspects, "gradient")
        for event, wrong in reversed(judged.items()):
            if wrong and _is_like(wrong, first):
                # Several modules may read one value. The fault is in the smallest that holds them all.
                takers = [one.name for one in judged if one in nodes and nodes[one] is nodes.get(event)]
                holder = self.ranks.from_all(_holder(takers))[0] or event.name
                return wrong.difference(self._named(holder), "input gradient", is_first=True)
        return None


def _is_like(value: Wrong, parameter: Wrong) -> bool:
    # Plans scale the gradients of their values as they please, and put that right at the parameters.
    if value.cause and value.cause.kind == "scaled":
        return parameter.cause is not None and abs(parameter.cause.factor / value.cause.factor - 1) < 0.01
    return parameter.cause is None or (value.cause is not None and value.cause.kind == parameter.cause.kind)


def _holder(names: list[str]) -> str | None:
    innermost = [name for name in names if not any(other != name and is_below(other, name) for other in names)]
    holders = [name for name in names if all(is_below(one, name) for one in innermost)]
    return max(holders, key=len) if holders else min(names, key=len, default=None)
