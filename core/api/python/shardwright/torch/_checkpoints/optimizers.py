"""An optimizer's groups and state by parameter name, so that they fit any layout.

Its record has `kind`; `parts`, each different `grouping` with its groups' `settings`; `parameters`, by name each one's
`dtype` and `state`; and `shared`, for state that is no parameter's. Each item of state is a `value`, or a `tensor` of
the checkpoint: `cut` as its parameter is, `whole` beside it, or whole on the `cpu`.
"""

import ctypes
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..._live.description import refusal
from ..._live.regions import Region, whole
from .._outline import DTYPE_NAMES, DTYPES
from .groups import grouping_of, sources_of
from .held import Held, local_part, own_region
from .stored import Stored, some_of
from .values import decoded, encoded

Record = dict[str, Any]
Path = tuple[str | int, ...]

_OWN_KEYS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
"""They say how this run computes, and not what."""


def path_of(number: int, count: int) -> Path:
    """With one optimizer, its tensors lie as torch's own `get_state_dict` has them."""
    return ("optimizer", "state") if count == 1 else ("optimizer", number, "state")


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _members(optimizer: Optimizer, held: Mapping[str, Held]) -> dict[str, int]:
    """By name, the number of each parameter's group."""
    names, found = {id(one.tensor): name for name, one in held.items()}, {}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) not in names:
                what = f"the optimizer has a parameter of shape {list(parameter.shape)} that the model does not"
                works = "making the optimizer after parallelize, from the model's parameters"
                raise refusal(what, "state is kept by parameter name", works)
            found[names[id(parameter)]] = number
    return found


def _is_cut_alike(key: str, value: torch.Tensor, parameter: torch.Tensor) -> bool:
    if value.shape != parameter.shape or key == "step" or isinstance(value, DTensor) != isinstance(parameter, DTensor):
        return False
    return not isinstance(value, DTensor) or value.placements == parameter.placements


def gathered_state(optimizer: Optimizer) -> dict[Any, Any]:
    """Its state, with those distributed tensors made whole that do not lie as their parameter does. They are small."""
    state = dict(optimizer.state)
    for parameter in (one for group in optimizer.param_groups for one in group["params"] if one in state):
        state[parameter] = {
            key: one.full_tensor() if isinstance(one, DTensor) and not _is_cut_alike(key, one, parameter) else one
            for key, one in state[parameter].items()
        }
    return state


def _item(key: str, value: torch.Tensor, parameter: Held) -> tuple[Record, Held]:
    if _is_cut_alike(key, value, parameter.tensor):
        return {"tensor": "cut"}, dataclasses.replace(parameter, tensor=value)
    planned = dataclasses.replace(parameter.planned, shape=list(value.shape), spec=[[] for _ in value.shape])
    # Each process has it for its own shard, or all have the same. Only the values tell which.
    raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    digest = hashlib.sha256(ctypes.string_at(raw.data_ptr(), len(raw))).hexdigest()[:16]
    is_count = not value.dim() and value.is_cpu
    return {"tensor": "cpu" if is_count else "whole", "digest": digest}, Held(value, planned, whole(value.shape))


def described(
    optimizer: Optimizer, state: Mapping[Any, Any], held: Mapping[str, Held], path: Path
) -> tuple[Record, dict[Path, Held]]:
    """This process's part of the record, and its tensors. `held` is by saved name."""
    parameters, tensors = {}, {}
    for name in _members(optimizer, held):
        items = {}
        for key, value in state.get(held[name].tensor, {}).items():
            if isinstance(value, torch.Tensor) and not value.is_sparse:
                items[key], tensors[(*path, name, key)] = _item(key, value, held[name])
            else:
                items[key] = {"value": encoded(value, f"the optimizer's {key} of {name}")}
        parameters[name] = {"dtype": DTYPE_NAMES[held[name].tensor.dtype], "state": items}
    part = {"grouping": grouping_of(optimizer.param_groups, held), "settings": _settings(optimizer)}
    shared = {key: value for key, value in state.items() if not isinstance(key, torch.Tensor)}
    record = {"kind": type(optimizer).__name__, "parts": [part], "shared": encoded(shared, "the optimizer's state")}
    return record | {"parameters": parameters}, tensors


def _settings(optimizer: Optimizer) -> list[Record]:
    return [
        {key: encoded(value, f"the optimizer's {key}") for key, value in group.items() if key not in _OWN_KEYS}
        for group in optimizer.param_groups
    ]


def _differing(one: Record, other: Record) -> list[str]:
    return [key for key in one | other if one.get(key) != other.get(key)]


def _joined_parts(records: Sequence[Record]) -> list[Record]:
    parts: dict[str, Record] = {}
    known: dict[str, Record] = {}
    for part in (part for record in records for part in record["parts"]):
        parts.setdefault(str(part["grouping"]), part)
        for names, settings in zip(part["grouping"], part["settings"], strict=True):
            for name in names:
                for key in _differing(known.setdefault(name, settings), settings):
                    cause = f"one has {known[name].get(key)}, and another {settings.get(key)}"
                    works = "the same on all that hold it; a tied one has another name on its later stage"
                    raise refusal(f"the processes' optimizers differ in the `{key}` of {name}", cause, works)
    return list(parts.values())


def joined_record(records: Sequence[Record]) -> Record:
    """From those of processes that hold other parameters, or the same."""
    first, parameters = records[0], dict[str, Record]()
    parts = _joined_parts(records)
    for record in records:
        for key in (key for key in ("kind", "shared") if record[key] != first[key]):
            cause = f"one has {first[key]}, and another {record[key]}"
            raise refusal(f"the processes' optimizers differ in their {key}", cause, "the same on all")
        for name, own in record["parameters"].items():
            if (known := parameters.setdefault(name, own)) != own:
                keys = some_of(_differing(known["state"], own["state"])) or "dtype"
                cause = "it differs from process to process, and is not cut as the parameter is"
                works = "an optimizer whose state has its parameters' shapes, or is computed from whole gradients"
                raise refusal(f"cannot save the optimizer's {keys} of {name}", cause, works)
    return first | {"parts": parts, "parameters": parameters}


def steps_taken(optimizer: Optimizer) -> int | None:
    counts = [state["step"] for state in optimizer.state.values() if isinstance(state, dict) and "step" in state]
    return max(map(int, counts), default=None)


class Restoring:
    """Making one changes nothing. `held` is by saved name, and `elsewhere` has the names that other stages hold."""

    def __init__(self, optimizer: Optimizer, record: Record, held: Mapping[str, Held], elsewhere: set[str]) -> None:
        self.optimizer, self.record, self.held = optimizer, record, held
        self.members = _members(optimizer, held)
        self.state: dict[torch.Tensor, dict[str, Any]] = {}
        saved = record["parameters"].keys() - elsewhere
        problems = []
        if (kind := type(optimizer).__name__) != record["kind"]:
            problems.append(f"it is {kind}, and that was {record['kind']}")
        if missing := self.members.keys() - saved:
            problems.append(f"that did not train {some_of(missing)}")
        if spare := saved - self.members.keys():
            problems.append(f"it does not train {some_of(spare)}")
        self.settings = self._saved_settings(problems)
        if problems:
            works = "an optimizer that is made as that was; or None, to load the weights alone"
            raise refusal("the optimizer is not like the one that was saved", "; ".join(problems[:6]), works)

    def _saved_settings(self, problems: list[str]) -> list[Record]:
        """For each group. Groups may be joined or divided where that changes no parameter's settings."""
        parts, own = self.record["parts"], _settings(self.optimizer)
        live = grouping_of(self.optimizer.param_groups, self.held)
        found, takers = [], dict[tuple[int, int], tuple[int, str]]()
        for number, sources in enumerate(sources_of(live, [part["grouping"] for part in parts])):
            saved = [(name, parts[part]["settings"][at]) for (part, at), name in sources.items()]
            found.append(saved[0][1] if saved else {})
            for name, settings in saved[1:]:
                if keys := some_of(_differing(found[-1], settings)):
                    problems.append(f"that had {name} and {saved[0][0]} in other param groups, unlike in {keys}")
            for source, name in sources.items():
                taker, other = takers.setdefault(source, (number, name))
                if keys := some_of(_differing(own[taker], own[number])):
                    problems.append(f"it has {name} and {other} in other param groups, unlike in {keys}")
        return found

    def read(self, stored: Stored, path: Path) -> None:
        unfilled: dict[str, tuple[torch.Tensor, Region | None]] = {}
        for name, number in self.members.items():
            group, parameter = self.optimizer.param_groups[number], self.held[name]
            items, saved = {}, self.record["parameters"][name]
            for key, item in saved["state"].items():
                if "value" in item:
                    items[key] = decoded(item["value"])
                    continue
                place = item["tensor"]
                if key == "step":
                    place = "whole" if group.get("fused") or group.get("capturable") else "cpu"
                stored_name = dotted((*path, name, key))
                unfilled[stored_name] = _room_for(stored, stored_name, place, parameter, saved["dtype"])
                items[key] = unfilled[stored_name][0]
            if items:
                self.state[parameter.tensor] = items
        parts = stored.parts((name, region) for name, (_, region) in unfilled.items())
        for (made, _), values in zip(unfilled.values(), parts, strict=True):
            local_part(made).copy_(values)

    def apply(self) -> None:
        """Not by `load_state_dict`, which would round master weights to their parameter's dtype."""
        self.optimizer.state.clear()
        self.optimizer.state.update(self.state | decoded(self.record["shared"]))
        for group, settings in zip(self.optimizer.param_groups, self.settings, strict=True):
            for key, value in settings.items():
                if isinstance(group.get(key), torch.Tensor):
                    group[key].copy_(torch.as_tensor(decoded(value), dtype=group[key].dtype))
                else:
                    group[key] = decoded(value)


def _room_for(
    stored: Stored, name: str, place: str, parameter: Held, saved_dtype: str
) -> tuple[torch.Tensor, Region | None]:
    """An unfilled tensor, and what this process holds of it. State that had its parameter's dtype, `saved_dtype`,
    takes the new one. Master weights keep their own."""
    header = stored.header_of(name)
    if place == "cpu" or (place == "whole" and not header.shape):
        device = "cpu" if place == "cpu" else parameter.shard.device
        return torch.empty(header.shape, dtype=DTYPES[header.dtype], device=device), None
    if place == "cut" and header.shape != parameter.planned.shape:
        raise stored.misfit(f"{name} is {header.shape}, and its parameter {parameter.planned.shape}")
    # As an optimizer makes them, so that they are distributed or plain as it expects.
    like = parameter.tensor.detach()
    dtype = like.dtype if header.dtype == saved_dtype else DTYPES[header.dtype]
    made = torch.empty_like(like, dtype=dtype) if place == "cut" else like.new_zeros(header.shape, dtype=dtype)
    return made, parameter.region if place == "cut" else own_region(made)
