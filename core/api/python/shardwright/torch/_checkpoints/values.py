"""Small Python values as JSON and back, with their types. Reading one runs no code, as reading a pickle would."""

import collections
import numbers
from typing import Any

import torch

from ..._live.description import refusal
from .._outline import DTYPE_NAMES, DTYPES

_MAX_ELEMENTS = 1 << 16
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_TABLES = {kind.__name__: kind for kind in (dict, collections.Counter, collections.OrderedDict)}


def encoded(value: Any, name: str) -> Any:
    """All but lists, texts and numbers become a table whose one key is their type. `name` is for the error."""
    kind = type(value).__name__
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list):
        return [encoded(item, f"{name}[{at}]") for at, item in enumerate(value)]
    if type(value) in _SEQUENCES.values():
        return {kind: encoded(list(value), name)}
    if type(value) in _TABLES.values():
        return {kind: [[encoded(key, name), encoded(item, f"{name}.{key}")] for key, item in value.items()]}
    if isinstance(value, torch.dtype) and value in DTYPE_NAMES:
        return {"dtype": DTYPE_NAMES[value]}
    if type(value) is torch.Tensor and value.dtype in DTYPE_NAMES and value.numel() <= _MAX_ELEMENTS:
        return {"tensor": [DTYPE_NAMES[value.dtype], list(value.shape), value.flatten().tolist()]}
    works = "numbers, texts and small tensors, in lists, tuples, sets and dicts"
    raise refusal(f"cannot save {name}", f"it is a {kind}, and nothing is pickled", works)


def decoded(data: Any) -> Any:
    if isinstance(data, list):
        return [decoded(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, contents),) = data.items()
    if kind == "dtype":
        return DTYPES[contents]
    if kind == "tensor":
        return torch.tensor(contents[2], dtype=DTYPES[contents[0]], device="cpu").reshape(contents[1])
    return _TABLES[kind](dict(decoded(contents))) if kind in _TABLES else _SEQUENCES[kind](decoded(contents))
