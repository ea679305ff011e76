"""Where the modules of a mixture of experts differ from its program, and which rank holds which expert."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from .description import Description, is_below, joined, refusal
from .regions import dims_cut, indices, regions_of
from .tables import table_of
from .trace import Trace

CHOSEN = ["tokens", "choices", "weights"]
WEIGHTED = ["weighted_tokens"]


@dataclass(frozen=True)
class Deal:
    """A module that holds some of a stack of experts."""

    path: str
    kind: str
    arguments: list[str]
    counts: list[str]
    count: int
    held: list[list[int]]
    """For each rank that this one exchanges tokens with, its experts. If ep does not cut them, there is only this."""


def stacks_in(told: Description) -> Iterator[tuple[str, str, list[str]]]:
    """For each stack of experts: its layer's path, the path of the module that holds it, and its tensors."""
    for path, module in told.modules.items():
        if table_of(told, path).arguments:
            roles = [role for role in module.roles.values() if "tensor" in role]
            holders = {joined(path, role["path"]).rpartition(".")[0] for role in roles}
            yield path, holders.pop() if len(holders) == 1 else path, [role["tensor"] for role in roles]


def members_of(told: Description, path: str) -> list[str]:
    """The paths of the experts, if the module at `path` keeps them one by one."""
    children = told.modules[path].children if path in told.modules else []
    names = told.tensors_of(children[0]) if children and children[0] == joined(path, "0") else []
    return children if names and told.tensors[names[0]].member[2] else []


def _refuse_other_cuts(told: Description) -> None:
    # A copy that PEFT trains has its original's plan.
    stacked = {id(told.tensors[name]) for _, _, names in stacks_in(told) for name in names}
    for name, planned in told.tensors.items():
        _, count, axes = planned.member
        if axes := [axis for axis in axes if told.size(axis) > 1]:
            raise refusal(
                f"cannot deal {name} over {' × '.join(axes)} in a live model",
                f"its {count} experts are modules of their own, so no one call is given all the tokens",
                'tp in the mode "width", fsdp, or one module that keeps the experts stacked',
            )
        if told.size("ep") > 1 and dims_cut(planned.spec, "ep") not in ([], [0] if id(planned) in stacked else []):
            cause = "ranks of ep have batches of their own, and tokens travel only to stacked experts"
            raise refusal(f"cannot cut {name} over ep in a live model", cause, "tp or fsdp")


def deals_of(told: Description, tp_rank: int) -> list[Deal]:
    _refuse_other_cuts(told)
    deals, mesh = [], {axis: told.size(axis) for axis in ("ep", "tp")}
    for path, holder, names in stacks_in(told):
        kind, planned = told.modules[path].kind, told.tensors[names[0]]
        count, arguments, counts = planned.shape[0], table_of(told, path).arguments, table_of(told, path).counts
        dealt = {regions_of(told.tensors[name].spec[:1], [count], mesh) for name in names}
        if len(dealt) > 1:
            cause = "its tensors are not all dealt alike"
            raise refusal(
                f"cannot deal {path} in a live model", cause, "a rule for the module, and none for its tensors"
            )
        held = [indices(region[0]) for region in dealt.pop()[tp_rank :: mesh["tp"]]]
        if len(held[0]) == count:
            continue
        if arguments != WEIGHTED and sorted(arguments) != sorted(CHOSEN):
            works = f"{CHOSEN} in any order, or {WEIGHTED}"
            raise refusal(f"there are no arguments {arguments}", f"the table `live.{kind}` has them", works)
        deals.append(Deal(holder, kind, arguments, counts, count, held if dims_cut(planned.spec, "ep") else held[:1]))
    return deals


def as_modules_run(told: Description, trace: Trace) -> Trace:
    """Changes a trace under tp to say what the modules take and give. The first expert stands for a list of them."""
    holders = {path: holder for path, holder, _ in stacks_in(told)}
    for one in trace.instructions:
        if one["kind"] == "load":
            one["name"] = one["name"].replace(".*.", ".0.")
    for call in trace.calls:
        call.is_repeated = "*" in call.path.split(".")
        is_dealt = call.path in holders and 0 in dims_cut(trace.values[call.outputs[0]]["spec"], "tp")
        call.path = holders.get(call.path, call.path.replace(".*", ".0"))
        if not is_dealt:
            continue
        # The module takes all the tokens, and gives the sum over its own experts.
        result = trace.values[call.outputs[0]]
        result |= {"spec": [[] for _ in result["spec"]], "partial": ["tp"]}
        weights = [value for user in trace.users[call.outputs[0]] for value in trace.instructions[user]["inputs"]]
        for one in trace.instructions[call.begin : call.end] + [trace.making(value) for value in weights]:
            if one.get("collective") == "slice":
                one["kind"] = "op"
    return trace


def for_each_member(told: Description, name: str) -> list[str]:
    """For a path or tensor in the first of a list of experts, that in each. The list never runs, so it is them all."""
    if members := members_of(told, name):
        return members
    path, first, rest = (name + ".").rpartition(".0.")
    members = members_of(told, path) if first else []
    return [joined(member, rest[:-1]) for member in members] or [name]


def widest_around(told: Description, layer: str, paths: list[str]) -> list[str]:
    """A module that holds just the router and the experts stands for both, so that a shared expert has its input."""
    tensors = set(told.tensors_of(layer))
    for path, holder, _ in stacks_in(told):
        parent = holder.rpartition(".")[0]
        if holder in paths and path != holder:
            held = {name for name, planned in told.tensors.items() if planned.is_described and is_below(name, parent)}
            if held <= tensors:
                return list(dict.fromkeys(parent if is_below(one, parent) else one for one in paths))
    return paths


@dataclass(frozen=True)
class Padding:
    """A dim is `runs` like stretches, each of which zeros fill up to a multiple of `step`."""

    dim: int
    runs: int
    step: int

    def size_for(self, size: int) -> int:
        return self.runs * self.step * math.ceil(size / self.runs / self.step)


def padding_of(told: Description, layer: str, name: str) -> Padding | None:
    """Grouped products need aligned rows. So what tp leaves of the experts' width is as aligned as the whole."""
    planned = told.tensors[name]
    dims = dims_cut(planned.spec, "tp")
    if planned.member[2] or dims in ([], [0]):
        return None
    for path in told.parts_of(layer):
        multiple = table_of(told, path).width_multiple
        if multiple and name in told.tensors_of(path):
            cut = next(cut for cut in planned.spec[dims[0]] if "tp" in cut["axes"])
            parts = len(cut.get("parts", [])) or 1
            step = math.gcd(planned.shape[dims[0]] // parts, multiple)
            return Padding(dims[0], 1, parts * step) if cut.get("rounds", 1) > 1 else Padding(dims[0], parts, step)
    return None
