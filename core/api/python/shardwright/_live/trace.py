"""A program of the host's, with the means to ask who makes and who uses each value."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

Instruction = dict[str, Any]


@dataclass(eq=False)
class Call:
    """One run of a module. Its instructions from `resting` on lay its outputs out as they lie between modules."""

    path: str
    inputs: list[int]
    outputs: list[int]
    begin: int
    resting: int
    end: int
    parent: "Call | None" = None
    children: list["Call"] = field(default_factory=list)
    is_repeated: bool = False
    """It stands for the same call in each of a list of modules."""

    def descent(self) -> list["Call"]:
        return [self, *(call for child in self.children for call in child.descent())]


class Trace:
    def __init__(self, traced: dict[str, Any]) -> None:
        self.values: list[dict[str, Any]] = traced["program"]["values"]
        self.instructions: list[Instruction] = traced["program"]["instructions"]
        self._gradients = traced["gradients"]
        self.calls: list[Call] = []
        self.runner: dict[int, Call] = {}
        """By instruction, the innermost call that it belongs to."""
        for listed in traced["calls"]:
            call = Call(**listed | {"parent": None if listed["parent"] is None else self.calls[listed["parent"]]})
            if call.parent:
                call.parent.children.append(call)
            self.calls.append(call)
            self.runner.update(dict.fromkeys(range(call.begin, call.end), call))
        self.maker: dict[int, int] = {}
        self.users: dict[int, list[int]] = defaultdict(list)
        self.static: set[int] = set()
        """The values that no input of the model changes."""
        for number, instruction in enumerate(self.instructions):
            inputs, outputs = instruction.get("inputs", []), instruction.get("outputs", [])
            self.maker.update(dict.fromkeys(outputs, number))
            for value in inputs:
                self.users[value].append(number)
            if instruction["kind"] != "input" and self.static.issuperset(inputs):
                self.static.update(outputs)

    def making(self, value: int) -> Instruction:
        return self.instructions[self.maker[value]]

    def origin(self, value: int) -> int:
        """The value before any collective that it has been through."""
        while self.making(value)["kind"] == "collective":
            value = self.making(value)["inputs"][0]
        return value

    def weights_in(self, value: int) -> list[str]:
        """The weights that a static value is made of."""
        maker = self.making(value)
        if maker["kind"] == "load":
            return [maker["name"]]
        return [name for operand in maker.get("inputs", []) for name in self.weights_in(operand)]

    def is_partial(self, value: int) -> bool:
        return "partial" in self.values[value]

    def is_cut(self, value: int) -> bool:
        return any(self.values[value]["spec"])

    def is_whole(self, value: int) -> bool:
        return not self.is_partial(value) and not self.is_cut(value)

    def has_complete_gradient(self, value: int) -> bool:
        """Whether every rank gets the same gradient for a value that is whole."""
        spec = self._gradients["specs"][value]
        return spec is None or not ("partial" in spec or any(spec["spec"]))
