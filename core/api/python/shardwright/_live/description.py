"""What the host makes of a live model's names, shapes and config."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._job import Host
from .._library import Error, Handle, call_for_json
from .regions import Spec


def refusal(what: str, cause: str, works: str) -> Error:
    """In the form of the host's own errors."""
    return Error(f"{what}\n  cause: {cause}\n  works: {works}")


def joined(parent: str, name: str) -> str:
    """A layer that has no path of its own, such as `layers.0.(mlp)`, adds nothing to its parts'."""
    return ".".join(filter(None, (re.sub(r"\.?\([^.]*\)$", "", parent), name)))


def is_below(path: str, parent: str) -> bool:
    return not parent or path == parent or path.startswith(parent + ".")


@dataclass(frozen=True)
class Planned:
    """Where one tensor goes."""

    shape: list[int]
    spec: Spec
    stages: list[int]
    member: list[Any]
    """Its index in a stack of like tensors, their count, and the axes that they are dealt over."""
    is_described: bool


@dataclass(frozen=True)
class Described:
    """A module that has a kind. Each role has a `path`, and a parameter's also its `tensor` and its `dims`."""

    kind: str
    attributes: dict[str, Any] | None
    roles: dict[str, dict[str, Any]]
    children: list[str]


class Description:
    """`tensors` has each one's dtype, as safetensors names it, and its shape."""

    def __init__(
        self,
        name: str,
        config: Mapping[str, Any] | None,
        tensors: Mapping[str, tuple[str, Sequence[int]]],
        options: dict[str, Any],
    ) -> None:
        listed = {key: {"dtype": dtype, "shape": list(shape)} for key, (dtype, shape) in tensors.items()}
        held = json.dumps({"name": name, "config": config, "tensors": listed}).encode()
        self.options = options
        self.host = host = Host(options)
        self.handle = Handle("internal_live", host.handle, host.job(options), held)
        told = call_for_json("internal_live_describe", self.handle)
        self.settings: dict[str, Any] = told["settings"] or {}
        self.family: str = told["family"]
        self.mesh: dict[str, int] = told["mesh"]
        self.cells: list[list[str]] = told["cells"]
        self.ties: dict[str, str] = told["ties"]
        self.tensors = {key: Planned(**tensor) for key, tensor in told["tensors"].items()}
        self.modules = {path: Described(**module) for path, module in told["modules"].items()}
        self.live: dict[str, dict[str, Any]] = told["live"] or {}
        self.notes: list[str] = told["notes"]

    def size(self, axis: str) -> int:
        return self.mesh.get(axis, 1)

    def tie(self, first_names: Mapping[str, str]) -> None:
        """Makes one tensor of those that the host was told of under several names."""
        for name, first in first_names.items():
            one, other = self.tensors[first], self.tensors.pop(name)
            if one.is_described and other.is_described and one.spec != other.spec:
                works = "modes that cut the same dim, as `row` for a table and `col` for its head do"
                raise refusal(f"cannot cut {first} and {name} in two ways", "they are one tensor", works)
            stages = sorted({*one.stages, *other.stages})
            self.tensors[first] = replace(one if one.is_described else other, stages=stages)
            self.ties[name] = first
        for role in (role for module in self.modules.values() for role in module.roles.values() if "tensor" in role):
            role["tensor"] = first_names.get(role["tensor"], role["tensor"])

    def keep_only_ties_in(self, paths: Container[str]) -> None:
        """A family gives a model a tied head even where no module holds one."""
        for path in self.layers():
            names = [joined(path, role["path"]) for role in self.modules[path].roles.values()]
            if path in paths or not names or not all(name in self.ties for name in names):
                continue
            del self.modules[path]
            for first in [self.ties.pop(name) for name in names]:
                if first not in self.ties.values():
                    self.tensors[first] = replace(self.tensors[first], stages=self.tensors[first].stages[:1])

    def traced(self, **request: object) -> dict[str, Any]:
        return dict(call_for_json("internal_live_trace", self.handle, json.dumps(request).encode()))

    def parts_of(self, path: str) -> list[str]:
        """The paths of a module and of all the modules that it holds."""
        return [path, *(part for child in self.modules[path].children for part in self.parts_of(child))]

    def tensors_of(self, path: str) -> list[str]:
        """The names of the tensors of a module and of its parts."""
        roles = (role for part in self.parts_of(path) for role in self.modules[part].roles.values())
        return list(dict.fromkeys(role["tensor"] for role in roles if "tensor" in role))

    def layers(self) -> list[str]:
        """The modules that have a kind, and are no other's part."""
        inner = {part for module in self.modules.values() for part in module.children}
        return [path for path in self.modules if path not in inner]
