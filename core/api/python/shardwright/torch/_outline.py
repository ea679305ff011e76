"""A live module as the host is told of it: its tensors and its modules by name, and its config."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._live.description import Description, refusal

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


@dataclass(frozen=True)
class Slot:
    """Where a module keeps a parameter or a buffer."""

    module: nn.Module
    key: str

    @property
    def table(self) -> dict[str, Any]:
        return self.module._parameters if self.key in self.module._parameters else self.module._buffers

    @property
    def tensor(self) -> torch.Tensor:
        """As it is kept, even while the model runs."""
        return dict.__getitem__(self.table, self.key)

    def set(self, tensor: torch.Tensor) -> None:
        self.table[self.key] = tensor


class Outline:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self.slots: dict[str, list[Slot]] = {}
        """By the first name of each tensor that a state dict has. A tied one has several."""
        self.first_names: dict[str, str] = {}
        """By each name of a tensor, its first."""
        firsts: dict[int, str] = {}
        for path, module in self.modules.items():
            kept = {key: one for key, one in module._buffers.items() if key not in module._non_persistent_buffers_set}
            for key, tensor in (dict(module._parameters.items()) | kept).items():
                if tensor is not None:
                    name = f"{path}.{key}" if path else key
                    first = self.first_names[name] = firsts.setdefault(id(tensor), name)
                    self.slots.setdefault(first, []).append(Slot(module, key))

    @property
    def config(self) -> dict[str, Any] | None:
        config = getattr(self.model, "config", None)
        if not hasattr(config, "to_json_string"):
            return None
        return dict(json.loads(config.to_json_string())) | {"architectures": [type(self.model).__name__]}

    def tensor(self, name: str) -> torch.Tensor:
        return self.slots[name][0].tensor

    def names_below(self, path: str) -> set[str]:
        return {self.first_names[f"{path}.{name}" if path else name] for name in self._below(self.modules[path])}

    @staticmethod
    def _below(module: nn.Module) -> list[str]:
        return [name for name, _ in module.named_parameters(remove_duplicate=False)]

    def described(self, options: dict[str, Any]) -> Description:
        tensors = {}
        for name in self.slots:
            tensor = self.tensor(name)
            if tensor.dtype not in DTYPE_NAMES:
                raise refusal(f"cannot place {name}", f"it holds {tensor.dtype}", "a model of real numbers")
            tensors[name] = DTYPE_NAMES[tensor.dtype], tensor.shape
        return Description(type(self.model).__name__, self.config, tensors, options)
