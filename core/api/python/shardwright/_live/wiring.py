"""Moves the collectives of a program under tp to the boundaries of modules, where a framework can run them."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from .._library import Error
from .description import Description, refusal
from .experts import as_modules_run, for_each_member, widest_around
from .regions import Ranges, dims_cut, regions_of
from .trace import Call, Trace


@dataclass(frozen=True)
class Cut:
    """How one dim lies: its ranges on each rank of tp."""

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


@dataclass
class Joint:
    """What happens at one module's boundaries."""

    before: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    lookup: Cut | None = None
    """It takes ids, and each rank holds these rows of its table."""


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


def cannot_place(path: str, cause: str) -> Error:
    works = f'keep it whole: [[rule]] match = "{path}", mode = "replicate"'
    return refusal(f"cannot cut {path} in a live model", cause, works)


class _Wirer:
    def __init__(self, told: Description, trace: Trace, call: Call, encloses: Callable[[str], bool]) -> None:
        self.told, self.trace, self.call, self.encloses = told, trace, call, encloses
        self.layer = Layer(call.path, told.tensors_of(call.path))
        self.run_whole: set[Call] = set()

    def wire(self) -> Layer:
        span = range(self.call.begin, self.call.end)
        collectives = [number for number in span if self.trace.instructions[number]["kind"] == "collective"]
        for number in collectives:
            self.place(number)
        for call in self.call.descent():
            if not call.children:
                self.find_lookup(call)
        self.layer.entries = widest_around(self.told, self.layer.path, self.entries(self.call))
        for number in range(max(collectives, default=self.call.end), self.call.end):
            if self.trace.instructions[number]["kind"] == "load":
                self.layer.complete.add(self.trace.instructions[number]["name"])
        self.repeat_for_members()
        return self.layer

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
        return Cut(-1, shape[-1], tuple(one[-1] for one in regions_of(spec, shape, {"tp": self.told.size("tp")})))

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
        return steps + ([Step("slice", self.cut_of(made, number))] if trace.is_cut(made) else [])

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
        elif trace.is_partial(given):
            self.place_sum(number)
        elif is_in_leaf and value in map(trace.origin, runner.inputs):
            self.layer.joints[runner.path].before += self.steps_for(number)
        else:
            self.place_on_output(number)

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
            ranges = [one[dim] for one in regions_of(value["spec"], value["shape"], {"tp": self.told.size("tp")})]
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
        joint.before = [Step("all_gather", self.cut_of(v, number)) for v in leaf.inputs[:1] if trace.is_cut(v)]
        joint.after = [Step("slice", self.cut_of(v, number)) for v in leaf.outputs[:1] if trace.is_cut(v)]
        for name in self.told.tensors_of(leaf.path):
            self.layer.uses[name] = Use(gathers=bool(dims_cut(self.told.tensors[name].spec, "tp")))

    def sources_of(self, value: int, number: int) -> list[Call]:
        """The modules in which a partial sum arises."""
        maker = self.trace.maker[value]
        partial = [one for one in self.trace.instructions[maker].get("inputs", []) if self.trace.is_partial(one)]
        if partial:
            return list(dict.fromkeys(call for one in partial for call in self.sources_of(one, number)))
        source = self.trace.runner[maker]
        if not self.trace.is_partial(source.outputs[0]) or self.trace.maker[source.outputs[0]] < maker:
            raise self.refuse(number)
        return [source]

    def place_sum(self, number: int) -> None:
        """All that lies between a partial sum and its reduction is linear, so each addend may be reduced at once."""
        (given,) = self.trace.instructions[number]["inputs"]
        sources, steps = self.sources_of(given, number), self.steps_for(number)
        if (
            (len(sources) > 1 or sources[0].is_repeated)
            and given in self.call.outputs
            and self.encloses(self.call.path)
        ):
            sources = [self.call]
        for source in sources:
            after = self.layer.joints[source.path].after
            if not after:
                after += steps
            elif after != steps:
                # Several pieces of one sum are reduced, and not all their gradients are complete.
                after[:] = [Step("all_reduce")]
            if len(steps) > 1 and given not in source.outputs:
                raise self.refuse(number)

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
    sizes = {}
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


def wire(told: Description, encloses: Callable[[str], bool]) -> list[Layer]:
    """`encloses` says whether the framework has a module at a path that holds the layer's parts, and nothing else."""
    cut = {name for name, tensor in told.tensors.items() if dims_cut(tensor.spec, "tp")}
    paths = [path for path in told.layers() if cut.intersection(told.tensors_of(path))]
    if told.size("tp") == 1 or not paths:
        return []
    whole = _trace(told) if told.family else None
    calls = {call.path: call for call in reversed(whole.calls)} if whole else {}
    layers = []
    for path in paths:
        trace = whole if whole and path in calls else _alone(told, path)
        layers.append(_Wirer(told, trace, calls.get(path, trace.calls[0]), encloses).wire())
    return layers
