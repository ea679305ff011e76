"""The files that describe a live model, as its library would save them."""

import json
import os
from collections import Counter
from typing import Any

import torch

from .._outline import Outline
from .._parallel import Parallel


def as_text(contents: dict[str, Any]) -> str:
    return json.dumps(contents, indent=2, sort_keys=True, default=sorted) + "\n"


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    inner = {key: one for key, one in config.items() if isinstance(one, dict) and one.get("dtype")}
    return config | {key: _with_dtype(one, dtype) for key, one in inner.items()} | {"dtype": dtype}


def adapter_files(outline: Outline) -> dict[str, Any]:
    """Each adapter's config, by the file that PEFT keeps it in."""
    adapters = getattr(outline.model, "peft_config", {})
    return {
        ("" if name == "default" or len(adapters) == 1 else name + "/") + "adapter_config.json": config
        for name, config in adapters.items()
    }


def files_of(parallel: Parallel, elements: Counter[torch.dtype]) -> dict[str, str]:
    """`elements` counts those of the whole model."""
    outline, files = parallel.outline, {}
    if (config := outline.config) is not None:
        own = next(kind for kind in type(outline.body).__mro__ if not kind.__module__.startswith("torch.distributed"))
        for dtype in [dtype for dtype, _ in elements.most_common() if dtype.is_floating_point][:1]:
            config = _with_dtype(config, str(dtype).removeprefix("torch."))
        files["config.json"] = as_text(config | {"architectures": [own.__name__]})
    generation = getattr(outline.body, "generation_config", None)
    if generation is not None and hasattr(generation, "to_json_string"):
        contents = json.loads(generation.to_json_string())
        files["generation_config.json"] = as_text({key: contents[key] for key in contents if key != "compile_config"})
    for file, adapter in adapter_files(outline).items():
        files[file] = as_text(adapter.to_dict() | {"inference_mode": True})
    return files


def name_or_path(body: torch.nn.Module) -> str:
    """Where its library says that it came from; empty if it was built from nothing."""
    config = getattr(body, "config", None)
    name, commit = getattr(config, "name_or_path", None) or "", getattr(config, "_commit_hash", None)
    return f"{name}@{commit}" if name and commit and not os.path.exists(name) else str(name)
