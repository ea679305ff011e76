"""Moves one layer's collectives to the boundaries of its modules, where a framework can run them."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from .._library import Error
from .description import Description, is_below, joined
from .experts import for_each_member, widest_around
from .heads import Heads, heads_of, ranges_as_run
from .joints import Cut, Layer, Step, Use, cannot_place, gathering_layer
from .regions import Ranges, Spec, dims_cut, regions_of
from .tables import table_of
from .trace import Call, Trace


def _needed(steps: list[Step]) -> list[Step]:
    """Every rank has all of a lone KV head."""
    return [one for one in steps if not one.cut or any(own != ((0, one.cut.size),) for own in one.cut.ranges)]


class Placer:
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
            self.layer.uses.update(gathering_layer(self.told, path).uses)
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
