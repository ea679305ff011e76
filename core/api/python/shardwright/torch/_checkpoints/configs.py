"""The same tensors compute something else under another config, so a checkpoint's must be the live model's."""

import contextlib
import copy
import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..._live.description import refusal
from .._layers.adapters import original_of
from .adapters import require_active, require_as_configured, require_unmerged
from .model_files import adapter_files, as_text
from .record import record_in
from .stored import Stored

Config = dict[str, Any]

_FREE_IN_ADAPTER = re.compile(
    # How it starts and trains; where it came from; and what the tensors' names and shapes show.
    r"dropout|init|^(loftq|eva|corda|astra|lora_ga|runtime)_config$|^bias$|^inference_mode$"
    r"|^(base_model_name_or_path|revision|auto_mapping|peft_version|task_type)$|^tokenizer_|^megatron_"
    r"|^(target|exclude|layers)_|^(modules_to_save|rank_pattern|fan_in_fan_out|ensure_weight_tying)$"
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
_FREE_IN_MODEL = re.compile(
    # How it starts, trains and is run; what it is called; and what the tensors' names and shapes show.
    r"drop|initializer|(^|_)init_|jitter|loss|^problem_type$|^(max_position_embeddings|max_seq_len|n_positions)$"
    r"|^output_(attentions|hidden_states|router_logits)$|cache|^return_dict$|^chunk_size_feed|^pretraining_tp$|dtype$"
    r"|^(pad|bos|eos|sep|unk)_token_id$|^_|version$|^(architectures|auto_map|model_type|type|id2label|label2id)$"
    r"|^(quantization_config|tie_word_embeddings|vocab_size)$"
)


def _is_same(saved: Any, live: Any) -> bool:
    # Some formats keep them in 32 bits.
    return math.isclose(saved, live, rel_tol=1e-6) if type(saved) is type(live) is float else bool(saved == live)


def _listed(differences: Mapping[str, tuple[Any, Any]]) -> str:
    return "; ".join(
        f"`{key}` is {one!r} in it and {other!r} in the model" for key, (one, other) in differences.items()
    )


def _adapter_differences(saved: Config, config: Any, has_base: bool) -> dict[str, tuple[Any, Any]]:
    live = json.loads(as_text(config.to_dict()))
    # An older PEFT wrote fewer keys.
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    found = {}
    for key, value in live.items():
        stated = saved.get(key, None if defaults.get(key) is dataclasses.MISSING else defaults.get(key))
        if key == "init_lora_weights" and not has_base:
            is_free = stated in _STARTS_THAT_KEEP_THE_BASE and value in _STARTS_THAT_KEEP_THE_BASE
        else:
            is_free = bool(_FREE_IN_ADAPTER.search(key))
        if not is_free and not _is_same(stated or None, value or None):
            found[key] = stated, value
    return found


def require_same_adapters(stored: Stored) -> None:
    outline = stored.outline
    require_unmerged(outline, "load into")
    added = (name for name in stored.names if name in outline.added and not original_of(name, outline.added[name]))
    if not any(added) and not any(name.startswith("prompt_encoder.") for name in stored.names):
        return
    require_as_configured(outline, "load into")
    if len(adapter_files(outline)) > 1:
        require_active(outline, record_in(stored)["active"])
    for file, config in adapter_files(outline).items():
        if file not in stored.files:
            continue
        if found := _adapter_differences(json.loads(stored.file(file)), config, has_base=not stored.is_adapter):
            works = f"an adapter that is made from its {file}"
            raise refusal(f"the adapter in {stored.place} is not configured as the model's", _listed(found), works)


def _differences(saved: Config, live: Config, prefix: str = "") -> Iterator[tuple[str, tuple[Any, Any]]]:
    # A config keeps keys that its class does not read. Its plain tables, such as the rotary one, have none.
    is_config = not prefix or "model_type" in live
    for key in sorted(saved.keys() & live.keys() if is_config else saved.keys() | live.keys()):
        one, other = saved.get(key), live.get(key)
        if _FREE_IN_MODEL.search(key):
            continue
        if isinstance(one, dict) and isinstance(other, dict):
            yield from _differences(one, other, f"{prefix}{key}.")
        elif not _is_same(one, other):
            yield prefix + key, (one, other)


def _as_read(kind: Any, config: Config) -> Config:
    """With its class's defaults, and today's names for old keys."""
    # Its class may reject a config in any way. The keys then count as they are written.
    with contextlib.suppress(Exception):
        return dict(json.loads(kind.from_dict(copy.deepcopy(config)).to_json_string(use_diff=False)))
    return config


def require_same_model(stored: Stored, changed: Mapping[str, Any] | None) -> None:
    """`changed` is the job's `set`."""
    live = stored.outline.config
    if live is None or "config.json" not in stored.files:
        return
    saved = json.loads(stored.file("config.json"))
    # The model may be one part of what is stored.
    tables = (one for one in (saved, *saved.values()) if isinstance(one, dict))
    if (own := next((one for one in tables if one.get("model_type") == live.get("model_type")), None)) is not None:
        saved, live = (_as_read(type(stored.outline.body.config), one) for one in (own, live))
    found = {
        key: values
        for key, values in _differences(saved, live)
        if not any(f".{name}." in f".{key}." for name in changed or ())
    }
    if found:
        meant = dict(changed or {}) | {key: value for key, (_, value) in found.items()}
        works = f"a model that is built from its config; or set={meant!r}, if the change is meant"
        raise refusal(f"{stored.place} is not configured as the model", _listed(found), works)
