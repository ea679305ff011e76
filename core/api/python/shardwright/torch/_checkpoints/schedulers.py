"""A scheduler's state, whose lists with an item for each param group follow those groups to any layout.

Its record has `kind` and `parts`: for each different `grouping`, the `state` of the first process that has it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from ..._library import Error
from ..._live.description import refusal
from .groups import Grouping, grouping_of, sources_of
from .held import Held
from .optimizers import Record
from .values import decoded, encoded

_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
_NOT_PER_GROUP = ("_schedulers", "_milestones", "_schedule_phases")
"""These two have the lists of torch's schedulers. Those of others are known by their lengths."""


def _grouping(scheduler: Any, optimizers: Sequence[Optimizer], held: Mapping[str, Held]) -> Grouping:
    own = getattr(scheduler, "optimizer", None)
    steered = [own] if hasattr(own, "param_groups") else optimizers
    return grouping_of([group for one in steered for group in getattr(one, "param_groups", ())], held)


def described_scheduler(scheduler: Any, optimizers: Sequence[Optimizer], held: Mapping[str, Held]) -> Record:
    state = encoded(scheduler.state_dict(), "the scheduler's state")
    part = {"grouping": _grouping(scheduler, optimizers, held), "state": state}
    return {"kind": type(scheduler).__name__, "parts": [part]}


def joined_scheduler(records: Sequence[Record]) -> Record:
    if len(kinds := sorted({record["kind"] for record in records})) > 1:
        raise refusal("the processes' schedulers differ", f"they are {' and '.join(kinds)}", "the same kind on all")
    parts: dict[str, Record] = {}
    for part in (part for record in records for part in record["parts"]):
        parts.setdefault(str(part["grouping"]), part)
    return {"kind": kinds[0], "parts": list(parts.values())}


def state_for(scheduler: Any, record: Record, optimizers: Sequence[Optimizer], held: Mapping[str, Held]) -> Any:
    """What its `load_state_dict` is to be given. It changes nothing."""
    if type(scheduler).__name__ != record["kind"]:
        cause = f"it is {type(scheduler).__name__}, and that was {record['kind']}"
        raise refusal("the scheduler is not like the one that was saved", cause, "that kind, or no scheduler")
    live, saved = _grouping(scheduler, optimizers, held), [part["grouping"] for part in record["parts"]]
    states = [decoded(part["state"]) for part in record["parts"]]
    if live in saved:
        return states[saved.index(live)]
    return _Regrouping(live, saved).value("state", states, scheduler.state_dict())


def _are_same(*values: Any) -> bool:
    first, *others = (encoded(value, "the scheduler's state") for value in values)
    return all(one == first for one in others)


def _cannot_follow(key: str, cause: str) -> Error:
    works = "param groups that are made as the saved ones were, on the layout that saved them; or no scheduler"
    return refusal(f"cannot fit the scheduler's `{key}` to these param groups", cause, works)


class _Regrouping:
    def __init__(self, live: Grouping, saved: list[Grouping]) -> None:
        self.sources, self.counts = sources_of(live, saved), [len(grouping) for grouping in saved]

    def value(self, key: str, saved: list[Any], live: Any) -> Any:
        """`saved` has each part's value, and `live` is the new scheduler's."""
        first = saved[0]
        if all(type(one) is dict and one.keys() == first.keys() for one in saved):
            own = live if isinstance(live, dict) else {}
            return {name: self.value(name, [one[name] for one in saved], own.get(name)) for name in first}
        if not all(isinstance(one, list | tuple) for one in saved):
            return first
        live = live if isinstance(live, list | tuple) else ()
        if self._is_per_group(key, saved, live):
            return type(first)(self._item(key, saved, live, number) for number in range(len(self.sources)))
        if all(len(one) == len(live) and all(isinstance(item, dict) for item in one) for one in saved):
            return type(first)(self.value(key, list(items), own) for own, *items in zip(live, *saved, strict=True))
        if not _are_same(*saved):
            raise _cannot_follow(key, "it differs from stage to stage, and has no item for each group")
        return first

    def _is_per_group(self, key: str, saved: list[Any], live: Sequence[Any]) -> bool:
        if key in _NOT_PER_GROUP or [len(one) for one in saved] != self.counts or len(live) != len(self.sources):
            return False
        if key in _PER_GROUP or not _are_same(*saved) or len(live) != self.counts[0]:
            return True
        # It may be as long by chance.
        moved = [self._item(key, saved, live, at) for at in range(len(live))] if not _are_same(saved[0], live) else live
        if not _are_same(list(saved[0]), list(moved)):
            raise _cannot_follow(key, "they are in another order, and nothing shows whether its items are theirs")
        return False

    def _item(self, key: str, saved: list[Any], live: Sequence[Any], number: int) -> Any:
        items = [saved[part][at] for part, at in self.sources[number]] or [live[number]]
        if not _are_same(*items):
            names = " and ".join(sorted(self.sources[number].values()))
            raise _cannot_follow(key, f"{names} are in one group, and had different values")
        return items[0]
