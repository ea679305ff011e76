"""Finds the layers that tp cuts, and places the collectives of each."""

from collections.abc import Callable

from .._library import Error
from .description import Described, Description, joined, refusal
from .experts import as_modules_run
from .joints import Layer, cannot_place, gathering_layer
from .placer import Placer
from .regions import dims_cut, regions_of
from .tables import check_tables, table_of
from .trace import Call, Trace


def _trace(told: Description, **request: object) -> Trace:
    return as_modules_run(told, Trace(told.traced(mesh={"tp": told.size("tp")}, **request)))


def _alone(told: Description, path: str) -> Trace:
    """A layer that the family's steps do not reach, or that a rule describes, is run on an input of its own."""
    sizes: dict[str, int] = {}
    for part in reversed(told.parts_of(path)):
        for role in told.modules[part].roles.values():
            if "tensor" in role:
                sizes |= dict(zip(role["dims"], told.tensors[role["tensor"]].shape, strict=False))
    own = told.modules[path].attributes or {}
    width = own.get("hidden") or sizes.get("in") or sizes.get("hidden") or sizes.get("channels")
    takes_ids = "vocab" in sizes or "positions" in sizes
    shape, dtype = ([2, 1], "I64") if takes_ids else ([2, 4, width], "F32")
    try:
        return _trace(told, path=path, shape=shape, dtype=dtype)
    except Error as problem:
        raise cannot_place(path, str(problem)) from None


def _describe_loose(told: Description, cut: set[str]) -> None:
    """A tensor that a rule cuts, and that is no layer's, becomes a layer that has no module."""
    # A trained copy shares its original's plan, and its layer.
    held = {id(told.tensors[name]) for path in told.layers() for name in told.tensors_of(path)}
    for name in sorted(name for name in cut if id(told.tensors[name]) not in held):
        holder, _, key = name.rpartition(".")
        told.modules[joined(holder, f"({key})")] = Described("", None, {key: {"path": key, "tensor": name}}, [])


def _leaves_a_rank_out(told: Description, path: str) -> bool:
    """As a tower with fewer heads than ranks does. No module runs with none, though a rank may have no expert."""
    for role in (role for part in told.parts_of(path) for role in told.modules[part].roles.values() if "dims" in role):
        planned = told.tensors[role["tensor"]]
        for dim in dims_cut(planned.spec, "tp"):
            regions = regions_of(planned.spec, planned.shape, {"tp": told.size("tp")})
            if role["dims"][dim] != "experts" and not all(region[dim] for region in regions):
                return True
    return False


def _wired(
    told: Description, trace: Trace | None, call: Call | None, path: str, encloses: Callable[[str], bool]
) -> Layer:
    tables = [table_of(told, part) for part in told.parts_of(path)]
    is_no_module = path.endswith(")") and not told.modules[path].children
    if is_no_module or _leaves_a_rank_out(told, path) or any(table.runs_whole for table in tables):
        return gathering_layer(told, path)
    try:
        if trace is None or call is None:
            trace = _alone(told, path)
            call = trace.calls[0]
        return Placer(told, trace, call, encloses).wire()
    except Error:
        if any(table.may_run_whole for table in tables):
            return gathering_layer(told, path)
        raise


def _refuse_unlike_sharers(told: Description, trace: Trace, layers: list[Layer]) -> None:
    """Cut layers may hand each other their own heads, such as keys. All other code has whole values and gradients."""

    def unlike(cut: str, other: str, thing: str) -> Error:
        return refusal(f"cannot cut {cut} in a live model", f"it shares {thing} with {other}", "one mode for both")

    cut = {layer.path for layer in layers if not layer.runs_whole}
    others = [path for path in told.layers() if path not in cut]
    by_heads = {name: layer.path for layer in layers if layer.heads for name in layer.cuts_as_run}
    for path in others:
        for name in by_heads.keys() & told.tensors_of(path):
            raise unlike(by_heads[name], f"{path}, which is whole", name)
    paths = cut.union(others)
    within = {n: call for call in reversed(trace.calls) if call.path in paths for n in range(call.begin, call.end)}
    for value, maker in trace.maker.items():
        giver = within.get(maker)
        is_private = giver is not None and giver.path not in cut and bool(giver.children) and value not in giver.outputs
        for user in (
            trace.users[value] if value not in trace.static and (is_private or not trace.is_whole(value)) else ()
        ):
            ends = [within[n].path if n in within else trace.instructions[n]["path"] for n in (maker, user)]
            if len(inside := [end for end in ends if end in cut]) == 1:
                raise unlike(inside[0], f"{next(end for end in ends if end not in cut)}, which is whole", "a value")


def wire(told: Description, encloses: Callable[[str], bool]) -> list[Layer]:
    """`encloses` says whether the framework has a module at a path that holds the layer's parts, and nothing else."""
    check_tables(told)
    cut = {name for name, tensor in told.tensors.items() if dims_cut(tensor.spec, "tp")}
    if told.size("tp") == 1 or not cut:
        return []
    _describe_loose(told, cut)
    paths = [path for path in told.layers() if not cut.isdisjoint(told.tensors_of(path))]
    whole = _trace(told) if told.family else None
    calls = {call.path: call for call in reversed(whole.calls)} if whole else {}
    layers = [_wired(told, whole, calls.get(path), path, encloses) for path in paths]
    if whole:
        _refuse_unlike_sharers(told, whole, layers)
    return layers
