"""What a job says of the weights. Each key that would change them is applied as they are read, or refused."""

import fnmatch
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..._job import StrPath
from ..._live.description import Description, refusal
from .._outline import Outline

_WHILE_READING = ("adapter", "adapter_only", "adapter_config", "adapter_alpha", "adapter_name", "mutator", "trim_vocab")
_DTYPES = {
    torch.float32: ("f32", "fp32", "float32", "float"),
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float16: ("f16", "fp16", "float16", "half"),
}


def is_distant(model: StrPath) -> bool:
    """pathlib leaves only one of a scheme's two slashes."""
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(model)) is not None


def place_of(model: Mapping[str, str]) -> str:
    """Of a job's key that names a model. A path is meant from the job file's folder."""
    path = Path(model["base"], Path(model["name"]).expanduser())
    return str(path) if path.exists() else model["name"]


def origin_of(model: StrPath) -> str:
    """It means the same from any folder."""
    return os.path.abspath(model) if os.path.exists(model) else os.fspath(model)


def _refuse_packing(settings: Mapping[str, Any]) -> None:
    for key in (key for key in ("like", "quantise", "quantize") if settings.get(key)):
        works = f"a job without it, and `shardwright merge --{key}` on what is saved"
        raise refusal(f"cannot apply `{key}` to a live model", "its modules compute with plain weights", works)


def reading_options(options: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` has the keys that the options come to, with those of [output] among them."""
    _refuse_packing(settings)
    # A job file's base, which the options do not show, must not be taken for none.
    options = options | ({"base": place_of(base)} if isinstance(base := settings.get("base"), dict) else {})
    computes = any(settings.get(key) for key in ("adapter", "dequantise", "dequantize"))
    # So that they are rounded once, to the model's own dtype.
    return options | {"dtype": "f32"} if computes and not settings.get("dtype") else options


def _values_of(config: Any, key: str) -> Iterator[Any]:
    """A bare key may lie in any table."""
    first, _, rest = key.partition(".")
    if isinstance(config, dict) and first in config:
        yield from _values_of(config[first], rest) if rest else [config[first]]
    elif isinstance(config, dict) and not rest:
        yield from (value for table in config.values() for value in _values_of(table, key))


def _require_as_set(told: Description, outline: Outline) -> None:
    config = getattr(outline.body, "config", None)
    for key, wanted in (told.settings.get("set") or {}).items():
        found = list(_values_of(config.to_dict() if config and outline.config else None, key)) or [None]
        if any(one != wanted for one in found):
            cause = f"the job sets it to {wanted!r}, and the model has been built with {found[0]!r}"
            raise refusal(f"cannot apply `set` to {key}", cause, "building the model from a config with that value")


def _require_dtype(told: Description, outline: Outline) -> None:
    asked = (told.settings.get("output") or {}).get("dtype")
    matrices = (name for name in outline.slots if name not in outline.added and outline.tensor(name).dim() > 1)
    largest = max(matrices, key=lambda name: outline.tensor(name).numel(), default=None)
    if asked and largest and asked.lower() not in (names := _DTYPES.get(outline.tensor(largest).dtype, ())):
        works = "building the model in that dtype" + (f'; or dtype="{names[0]}"' if names else "")
        raise refusal(f"cannot apply `dtype` = {asked}", f"the model is {outline.tensor(largest).dtype}", works)


def require_applicable(told: Description, outline: Outline, is_read: bool) -> None:
    """`is_read` if the weights are still to come from a checkpoint."""
    settings = told.settings
    _refuse_packing(settings | (settings.get("output") or {}))
    _require_as_set(told, outline)
    _require_dtype(told, outline)
    keys = [key for key in _WHILE_READING if settings.get(key)]
    patterns = [pattern + end for pattern in settings.get("drop") or () for end in ("", ".*")]
    if any(fnmatch.filter(outline.slots, pattern) for pattern in patterns):
        keys.append("drop")
    if keys and not is_read:
        works = "building the model on the meta device, so that they are read as the job says; or a job without it"
        raise refusal(f"cannot apply `{keys[0]}`", "the model has its weights already", works)
