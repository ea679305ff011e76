"""A live module as the host is told of it: its tensors and its modules by name, and its config."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._library import Error
from .._live.description import Description, joined, refusal

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

TORCH_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


@dataclass(frozen=True)
class Slot:
    """Where a module keeps a parameter or a buffer."""

    module: nn.Module
    key: str

    @property
    def table(self) -> dict[str, Any]:
        parameters: dict[str, Any] = self.module._parameters
        return parameters if self.key in parameters else self.module._buffers

    @property
    def tensor(self) -> torch.Tensor:
        """As it is kept, even while the model runs."""
        return dict.__getitem__(self.table, self.key)

    def set(self, tensor: torch.Tensor) -> None:
        self.table[self.key] = tensor


def is_pefts(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def wraps(parent: nn.Module, name: str) -> bool:
    """Whether the child of this name is the module that `parent` stands in for."""
    if name in TORCH_WRAPPERS:
        return True
    return name in ("base_layer", "original_module", "token_adapter") and is_pefts(parent)


def core_of(module: Any) -> Any:
    """The module inside all its wrappers."""
    children = module._modules.items() if isinstance(module, nn.Module) else ()
    return next((core_of(child) for name, child in children if child is not None and wraps(module, name)), module)


def copies_of(module: Any) -> list[Any]:
    """The core, and the copies that PEFT trains in its place."""
    copies = module._modules.get("modules_to_save", {}) if isinstance(module, nn.Module) else {}
    return [core_of(module), *copies.values()]


class Outline:
    """Paths and names are those that the model has without its wrappers."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.body: nn.Module = core_of(model)
        """The module that the config describes."""
        if hasattr(self.body, "get_base_model"):
            self.body = self.body.get_base_model()
        self.modules: dict[str, nn.Module] = {}
        """By path. Of a module in wrappers, the outermost."""
        self.slots: dict[str, list[Slot]] = {}
        """By the first name of each tensor that a state dict has. A tied one has several."""
        self.first_names: dict[str, str] = {}
        """By each name of a tensor, its first."""
        self.live_names: dict[str, str] = {}
        """By each name of a tensor, its path in `model` as that is."""
        self.added: dict[str, str] = {}
        """By each name of an adapter's tensor, the path of the module that it adapts."""
        self._firsts: dict[int, str] = {}
        self._held: dict[nn.Module, list[str]] = {}
        self._visit(self.body, "", next(path for path, one in model.named_modules() if one is self.body), None)
        # Such as a prompt that is learnt.
        inside = set(self.body.modules())
        for path, module in model.named_modules():
            if module not in inside:
                self._add_tensors(module, path, path, None)

    def _visit(self, module: nn.Module, path: str, live_path: str, adapted: str | None) -> None:
        self.modules.setdefault(path, module)
        is_adapter = adapted is None and is_pefts(module) and core_of(module) is not module
        for name, child in module._modules.items():
            if child is not None and wraps(module, name):
                self._visit(child, path, joined(live_path, name), adapted)
        self._add_tensors(module, path, live_path, path if is_adapter else adapted)
        for name, child in module._modules.items():
            if child is not None and not wraps(module, name):
                self._visit(child, joined(path, name), joined(live_path, name), path if is_adapter else adapted)

    def _add_tensors(self, module: nn.Module, path: str, live_path: str, adapted: str | None) -> None:
        kept = {key: one for key, one in module._buffers.items() if key not in module._non_persistent_buffers_set}
        for key, tensor in (dict(module._parameters.items()) | kept).items():
            if tensor is None:
                continue
            name = joined(path, key)
            # Adapters on two parameters of one module lie one inside the other, and have the same names.
            while name in self.first_names:
                name = joined(path, "outer" + name.removeprefix(path))
            first = self.first_names[name] = self._firsts.setdefault(id(tensor), name)
            self.live_names[name] = joined(live_path, key)
            self.slots.setdefault(first, []).append(Slot(module, key))
            if adapted is not None:
                self.added[name] = adapted
            elif key not in kept:
                self._held.setdefault(module, []).append(first)

    @property
    def config(self) -> dict[str, Any] | None:
        config = getattr(self.body, "config", None)
        if config is None or not hasattr(config, "to_json_string"):
            return None
        return dict(json.loads(config.to_json_string())) | {"architectures": [type(self.body).__name__]}

    def tensor(self, name: str) -> torch.Tensor:
        return self.slots[name][0].tensor

    def names_below(self, path: str) -> set[str]:
        """The first names of the parameters that a module holds, but for its adapters'."""
        return {name for module in self.modules[path].modules() for name in self._held.get(module, ())}

    def described(self, options: dict[str, Any]) -> Description:
        """A family knows its ties, and is told of each tensor once. Rules may use any name of a tied tensor."""
        if len(self.slots) == len(self.first_names):
            return self._described(self.slots, options)
        with contextlib.suppress(Error):
            if (told := self._described(self.slots, options)).family:
                return told
        told = self._described(self.first_names, options)
        told.tie({name: first for name, first in self.first_names.items() if name != first})
        return told

    def _described(self, names: Iterable[str], options: dict[str, Any]) -> Description:
        tensors = {}
        for name in names:
            tensor = self.tensor(self.first_names[name])
            if tensor.dtype not in DTYPE_NAMES:
                raise refusal(f"cannot place {name}", f"it holds {tensor.dtype}", "a model of real numbers")
            tensors[name] = DTYPE_NAMES[tensor.dtype], tensor.shape
        try:
            told = Description(type(self.body).__name__, self.config, tensors, options)
        except Error as problem:
            inner = [path for path, module in self.modules.items() if hasattr(module, "save_pretrained")]
            if self.config is not None or not inner:
                raise
            raise Error(f"{problem}; or, under tp alone, parallelize(model.{inner[0]}), which has a config") from None
        told.keep_only_ties_in(self.modules)
        return told
