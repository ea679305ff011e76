"""Moves the collectives of a program under tp to the boundaries of modules, where a framework can run them."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from .._library import Error
from .description import Described, Description, is_below, joined, refusal
from .experts import as_modules_run, for_each_member, widest_around
from .heads import Heads, heads_of, ranges_as_run
from .regions import Ranges, Spec, dims_cut, regions_of
from .tables import check_tables, table_of
from .trace import Call, Trace


@dataclass(frozen=True)
class Cut:
    """How one dim lies: its ranges on each rank of tp. As a module runs with them, some may come twice."""

    dim: int
    size: int
    ranges: tuple[Ranges, ...]


@dataclass(frozen=True)
class Step:
    """`all_reduce`, `all_gather` from a cut, or `slice` to one."""

    collective: str
    cut: Cut | None = None
    has_complete_gradient: bool = False
    """Every rank gets the same gradient for the result, so the backward pass sends nothing."""
    waits: bool = False
    """Code that is no module of the layer's adds another partial sum to it, and one all-reduce can serve both."""


@dataclass
class Joint:
    """What happens at one module's boundaries."""

    before: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    lookup: Cut | None = None
    """It takes ids, and each rank holds these rows of its table."""
    rows_go_to: str = ""
    """The part to which it hands the rows that it has looked up, if they are not its result."""


@dataclass
class Use:
    """How a module computes with a tensor, if not with the rank's shard as it is."""

    gathers: bool = False
    takes: Cut | None = None
    is_addend: bool = False
    """It is added to a partial sum, so one rank alone adds it."""


@dataclass
class Layer:
    """An outermost layer that tp cuts. It takes and gives whole values."""

    path: str
    tensors: list[str]
    joints: dict[str, Joint] = field(default_factory=lambda: defaultdict(Joint))
    uses: dict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    entries: list[str] = field(default_factory=list)
    """The modules at whose inputs the ranks' shares of a gradient are joined."""
    complete: set[str] = field(default_factory=set)
    """The replicated tensors whose gradients need no sum."""
    heads: tuple[Heads, ...] = ()
    """Each rank's. Empty if the layer's own code has all of them."""
    cuts_as_run: dict[str, Cut] = field(default_factory=dict)
    """Of the tensors that modules compute with a part of."""
    runs_whole: bool = False
    """Its weights are gathered for it, so tp saves it memory and no time."""


def cannot_place(path: str, cause: str) -> Error:
    works = f'keep it whole: [[rule]] match = "{path}", mode = "replicate"'
    return refusal(f"cannot cut {path} in a live model", cause, works)


def _needed(steps: list[Step]) -> list[Step]:
    """Every rank has all of a lone KV head."""
    return [one for one in steps if not one.cut or any(own != ((0, one.cut.size),) for own in one.cut.ranges)]


class _Wirer:
    def __init__(self, told: Description, trace: Trace, call: Call, encloses: Callable[[str], bool]) -> None:
        self.told, self.trace, self.call, self.encloses = told, trace, call, encloses
        self.layer = Layer(call.path, told.tensors_of(call.path))
        self.run_whole: set[Call] = set()

    def wire(self) -> Layer:
        span = range(self.call.begin, self.call.end)
        collectives = [number for number in span if self.trace.instructions[number]["kind"] == "collective"]
        self.layer.heads = self.find_heads()
        for number in collectives:
            self.place(number)
        for call in self.call.descent():
            if not call.children:
                self.find_lookup(call)
        self.place_reused()
        self.layer.entries = widest_around(self.told, self.layer.path, self.entries(self.call))
        for number in range(max(collectives, default=self.call.end), self.call.end):
            if self.trace.instructions[number]["kind"] == "load":
                self.layer.complete.add(self.trace.instructions[number]["name"])
        self.repeat_for_members()
        for path in self.lodgers():
            self.layer.uses.update(_whole(self.told, path).uses)
        self.find_cuts_as_run()
        self.follow_tables()
        return self.layer

    def find_heads(self) -> tuple[Heads, ...]:
        """What the layer's own code computes with decides, since a rule may have left any of its parts whole."""
        trace, span = self.trace, range(self.call.begin, self.call.resting)
        ops = [
            trace.instructions[n]
            for n in span
            if trace.runner[n] is self.call and trace.instructions[n]["kind"] == "op"
        ]
        specs = [trace.values[value]["spec"] for one in ops for value in one["inputs"]]
        if not heads_of(specs, self.told.size("tp")):
            return ()
        specs += [self.told.tensors[name].spec for name in self.layer.tensors]
        attributes = self.told.modules[self.call.path].attributes or {}
        return heads_of(specs, self.told.size("tp"), attributes.get(table_of(self.told, self.call.path).groups))

    def as_run(self, spec: Spec, shape: list[int]) -> tuple[Ranges, ...]:
        return ranges_as_run(spec, shape, self.layer.heads, self.told.size("tp"))

    def find_cuts_as_run(self) -> None:
        for name in self.layer.tensors:
            planned, use = self.told.tensors[name], self.layer.uses[name]
            if use.takes:
                self.layer.cuts_as_run[name] = use.takes
            elif not use.gathers and (dims := dims_cut(planned.spec, "tp")):
                ranges = self.as_run(planned.spec, planned.shape)
                self.layer.cuts_as_run[name] = Cut(dims[0], planned.shape[dims[0]], ranges)

    def follow_tables(self) -> None:
        layer, joints = self.layer, self.layer.joints
        for path in self.told.parts_of(layer.path):
            table, roles = table_of(self.told, path), self.told.modules[path].roles
            if table.whole_groups and not all(heads.has_whole_groups for heads in layer.heads):
                raise cannot_place(layer.path, f"a rank would have only some heads of a group of {path}")
            for part in (joined(path, roles[role]["path"]) for role in table.reads if role in roles):
                if part in joints:
                    raise cannot_place(layer.path, f"{part} needs a collective, and {path} only reads its weights")
            if table.gives in roles and path in joints and not joints[path].before and not self.encloses(path):
                joints[joined(path, roles[table.gives]["path"]).rpartition(".")[0]] = joints.pop(path)

    def repeat_for_members(self) -> None:
        layer, each = self.layer, functools.partial(for_each_member, self.told)
        layer.joints.update({path: joint for first, joint in layer.joints.items() for path in each(first)})
        layer.uses.update({name: use for first, use in layer.uses.items() for name in each(first)})
        layer.complete = {name for first in layer.complete for name in each(first)}
        layer.entries = [path for first in layer.entries for path in each(first)]

    def refuse(self, number: int) -> Error:
        one = self.trace.instructions[number]
        made = self.trace.making(self.trace.origin(one["inputs"][0])).get("name", "a constant")
        cause = f"{one['path']} needs {one['collective']} on the result of {made}, and that is at no module's boundary"
        return cannot_place(self.layer.path, cause)

    def cut_of(self, value: int, number: int) -> Cut:
        """Modules agree with the program only in their last dim."""
        shape, spec = (self.trace.values[value][key] for key in ("shape", "spec"))
        if dims_cut(spec, "tp") != [len(shape) - 1]:
            raise self.refuse(number)
        return Cut(-1, shape[-1], self.as_run(spec, shape))

    def steps_for(self, number: int) -> list[Step]:
        trace = self.trace
        (given,), (made,) = trace.instructions[number]["inputs"], trace.instructions[number]["outputs"]
        is_complete = trace.is_whole(made) and trace.has_complete_gradient(made)
        steps = []
        if trace.is_partial(given):
            if "reduction" in trace.values[given]:
                raise self.refuse(number)
            steps.append(Step("all_reduce", None, is_complete))
        elif trace.is_cut(given):
            steps.append(Step("all_gather", self.cut_of(given, number), is_complete))
        return _needed(steps + ([Step("slice", self.cut_of(made, number))] if trace.is_cut(made) else []))

    def place(self, number: int) -> None:
        trace, runner = self.trace, self.trace.runner[number]
        (given,) = trace.instructions[number]["inputs"]
        value = trace.origin(given)
        is_in_leaf = not runner.children and number < runner.resting
        if is_in_leaf and runner in self.run_whole:
            return
        if given in trace.static:
            self.place_on_weight(number)
        elif is_in_leaf and trace.maker[value] >= runner.begin:
            self.place_inside(number, runner)
        elif is_in_leaf and trace.is_partial(given) and trace.making(value).get("name") == "embedding":
            self.place_after_lookup(number, runner)
        elif trace.is_partial(given):
            self.place_sum(number)
        elif is_in_leaf and value in map(trace.origin, runner.inputs):
            self.layer.joints[runner.path].before += self.steps_for(number)
        else:
            self.place_on_output(number)

    def place_reused(self) -> None:
        """The program runs a collective once for all who need its result. Each module has to run its own."""
        trace, found = self.trace, {}
        for number in range(self.call.begin, self.call.end):
            runner = trace.runner[number]
            for value in trace.instructions[number].get("inputs", []):
                if trace.making(value)["kind"] == "collective" and trace.maker[value] < runner.begin:
                    found[trace.maker[value], runner] = value
        for (number, runner), value in found.items():
            first, (given,) = trace.runner[number], trace.instructions[number]["inputs"]
            if value in trace.static:
                if number < self.call.begin:
                    self.place_on_weight(number)
            elif not first.children and number < first.resting and given in first.inputs:
                if runner.children or given not in runner.inputs:
                    raise self.refuse(number)
                if runner not in self.run_whole and not trace.is_partial(given):
                    self.layer.joints[runner.path].before += self.steps_for(number)

    def place_on_weight(self, number: int) -> None:
        trace = self.trace
        (given,), (made,) = trace.instructions[number]["inputs"], trace.instructions[number]["outputs"]
        names = set(trace.weights_in(given))
        if not names:
            return
        name, value = names.pop(), trace.values[made]
        shape = self.told.tensors[name].shape
        if names or trace.is_partial(given) or math.prod(shape) != math.prod(value["shape"]):
            raise self.refuse(number)
        use = self.layer.uses[name]
        use.gathers = use.gathers or trace.is_cut(given)
        for dim in dims_cut(value["spec"], "tp"):
            # The program may have reshaped it.
            own = max(d for d in range(len(shape)) if math.prod(shape[:d]) <= math.prod(value["shape"][:dim]))
            step, own_step = math.prod(value["shape"][dim + 1 :]), math.prod(shape[own + 1 :])
            ranges = self.as_run(value["spec"], value["shape"])
            ends = [end * step for one in ranges for pair in one for end in pair]
            if shape[own] * own_step != value["shape"][dim] * step or any(end % own_step for end in ends):
                raise self.refuse(number)
            scaled = tuple(tuple((a * step // own_step, b * step // own_step) for a, b in one) for one in ranges)
            use.takes = Cut(own, shape[own], scaled)

    def place_inside(self, number: int, leaf: Call) -> None:
        """A sum that only a bias follows can wait for the module's end. Anything else has the module run whole."""
        trace, joint = self.trace, self.layer.joints[leaf.path]
        rest = trace.instructions[number + 1 : leaf.resting]
        only_adds = all(one["kind"] == "load" or one.get("name") == "add" for one in rest)
        if only_adds and trace.instructions[number]["collective"] == "all_reduce":
            joint.after += self.steps_for(number)
            for one in trace.instructions[number + 1 : leaf.resting]:
                for name in (name for v in one.get("inputs", []) if v in trace.static for name in trace.weights_in(v)):
                    self.layer.uses[name].is_addend = True
                    self.layer.complete.add(name)
            return
        if trace.is_partial(leaf.inputs[0]) or trace.is_partial(leaf.outputs[0]):
            raise self.refuse(number)
        self.run_whole.add(leaf)
        joint.before = _needed([Step("all_gather", self.cut_of(v, number)) for v in leaf.inputs[:1] if trace.is_cut(v)])
        joint.after = _needed([Step("slice", self.cut_of(v, number)) for v in leaf.outputs[:1] if trace.is_cut(v)])
        for name in self.told.tensors_of(leaf.path):
            self.layer.uses[name] = Use(gathers=bool(dims_cut(self.told.tensors[name].spec, "tp")))

    def place_after_lookup(self, number: int, leaf: Call) -> None:
        """A table may hand its rows to a part of its own, such as a norm."""
        (given,) = self.trace.instructions[number]["inputs"]
        table = self.trace.runner[self.trace.maker[given]]
        if leaf.parent is not table or leaf.inputs != [given] or self.trace.users[given] != [number]:
            return self.place_sum(number)
        self.layer.joints[leaf.path].before += self.steps_for(number)
        self.layer.joints[table.path].rows_go_to = leaf.path
        return self.find_lookup(table)

    def sources_of(self, value: int, number: int) -> list[Call]:
        """The modules in which a partial sum arises."""
        maker = self.trace.maker[value]
        partial = [one for one in self.trace.instructions[maker].get("inputs", []) if self.trace.is_partial(one)]
        if partial:
            return list(dict.fromkeys(call for one in partial for call in self.sources_of(one, number)))
        source = self.trace.runner[maker]
        is_its_result = self.trace.maker[source.outputs[0]] >= maker and number >= source.resting
        if not self.trace.is_partial(source.outputs[0]) or not is_its_result:
            raise self.refuse(number)
        return [source]

    def place_sum(self, number: int) -> None:
        """All that lies between a partial sum and its reduction is linear, so each addend may be reduced at once."""
        (given,) = self.trace.instructions[number]["inputs"]
        sources, steps = self.sources_of(given, number), self.steps_for(number)
        if (len(sources) > 1 or sources[0].is_repeated) and given in self.call.outputs and self.ends_with_its_module():
            sources = [self.call]
        elif len(sources) > 1 and given in self.call.outputs and len(steps) == 1:
            steps = [replace(steps[0], waits=True)]
        for source in sources:
            after = self.layer.joints[source.path].after
            if not after:
                after += steps
            elif after != steps:
                # Several pieces of one sum are reduced, and not all their gradients are complete.
                after[:] = [Step("all_reduce")]
            if len(steps) > 1 and given not in source.outputs:
                raise self.refuse(number)

    def lodgers(self) -> list[str]:
        """A module may also hold what the family runs after the layer, such as a norm."""
        called, own = {call.path for call in self.call.descent()}, self.told.modules[self.call.path]
        roles = [joined(self.call.path, role["path"]) for role in own.roles.values()]
        return [part for part in own.children if part not in called and not any(is_below(part, one) for one in roles)]

    def ends_with_its_module(self) -> bool:
        return self.encloses(self.call.path) and not self.lodgers()

    def place_on_output(self, number: int) -> None:
        trace = self.trace
        (given,) = trace.instructions[number]["inputs"]
        givers = [call for call in self.call.descent() if call.outputs[:1] == [trace.origin(given)]]
        if not givers or any(user != number for user in trace.users[given]):
            raise self.refuse(number)
        self.layer.joints[givers[-1].path].after += self.steps_for(number)

    def find_lookup(self, leaf: Call) -> None:
        for number in range(leaf.begin, leaf.resting):
            one = self.trace.instructions[number]
            if one.get("name") != "embedding" or not self.trace.is_partial(one["outputs"][0]):
                continue
            ids, table = one["inputs"][0], self.trace.values[one["inputs"][1]]
            if ids not in leaf.inputs:
                raise cannot_place(self.layer.path, f"{leaf.path} computes the ids by which it reads its cut table")
            regions = regions_of(table["spec"], table["shape"], {"tp": self.told.size("tp")})
            self.layer.joints[leaf.path].lookup = Cut(0, table["shape"][0], tuple(region[0] for region in regions))

    def entries(self, call: Call) -> list[str]:
        if not call.children or self.encloses(call.path):
            return [call.path] if self.trace.is_whole(call.inputs[0]) else []
        for user in (user for value in call.inputs for user in self.trace.users[value]):
            if self.trace.runner[user] is call and not self.trace.is_whole(self.trace.instructions[user]["outputs"][0]):
                raise cannot_place(self.layer.path, "it computes with its input, and is no module of its own")
        return [path for child in call.children for path in self.entries(child)]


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


def _whole(told: Description, path: str) -> Layer:
    layer = Layer(path, told.tensors_of(path), runs_whole=True)
    for name in layer.tensors:
        layer.uses[name].gathers = bool(dims_cut(told.tensors[name].spec, "tp"))
    return layer


def _describe_loose(told: Description, cut: set[str]) -> None:
    """A tensor that a rule cuts, and that is no layer's, becomes a layer that has no module."""
    # A trained copy shares its original's plan, and its layer.
    held = {id(told.tensors[name]) for path in told.layers() for name in told.tensors_of(path)}
    for name in sorted(name for name in cut if id(told.tensors[name]) not in held):
        holder, _, key = name.rpartition(".")
        told.modules[joined(holder, f"({key})")] = Described("", None, {key: {"path": key, "tensor": name}}, [])


def _wired(
    told: Description, trace: Trace | None, call: Call | None, path: str, encloses: Callable[[str], bool]
) -> Layer:
    tables = [table_of(told, part) for part in told.parts_of(path)]
    is_no_module = path.endswith(")") and not told.modules[path].children
    if is_no_module or any(table.runs_whole for table in tables):
        return _whole(told, path)
    try:
        if trace is None or call is None:
            trace = _alone(told, path)
            call = trace.calls[0]
        return _Wirer(told, trace, call, encloses).wire()
    except Error:
        if any(table.may_run_whole for table in tables):
            return _whole(told, path)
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
