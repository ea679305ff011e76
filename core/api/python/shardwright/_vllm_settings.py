"""From vLLM's arguments to a merged model, and back to the config and the tokenizer that vLLM should read."""

import contextlib
import json
import logging
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from vllm import envs

from ._engine_folder import folder_for
from ._library import Error
from ._merged import Merged

# Among the settings once they are complete: the folder that vLLM was given for the model that they describe, and the
# stored heads that were found to equal their table.
FOLDER, COPIES = "engine_folder", "tied_copies"
DEFAULT_LOADERS_KEYS = ("enable_weights_track",)
_PATHS = ("model", "base", "adapter", "like", "config")

_log = logging.getLogger("vllm.shardwright")


def completed(settings: dict[str, Any], named: Any) -> dict[str, Any]:
    """`named` is vLLM's arguments or its model's config. If the weights lie elsewhere, its model is their base."""
    given = named.model
    if named.revision and not os.path.exists(given):
        given = f"{given}@{named.revision}"
    weights = settings.get("model") or named.model_weights or given
    base = named.hf_config_path or given
    settings = {"base": None if base == weights or "like" in settings else base} | settings | {"model": weights}
    # A worker may start in another folder.
    paths = {key: os.fspath(settings[key]) for key in _PATHS if settings.get(key)}
    return settings | {key: os.path.abspath(path) for key, path in paths.items() if os.path.exists(path)}


def open_merged(settings: dict[str, Any]) -> Merged:
    job = {key: value for key, value in settings.items() if key not in (FOLDER, COPIES, *DEFAULT_LOADERS_KEYS)}
    if settings.get(COPIES):
        dropped = job.get("drop") or []
        job["drop"] = [*([dropped] if isinstance(dropped, str) else dropped), *settings[COPIES]]
    merged = Merged(**job)
    if "adapter_config.json" in merged.files and "config.json" not in merged.files:
        raise Error(
            f"{settings['model']} is an adapter\n  works: serve its base, with --model-loader-extra-config "
            f"'{json.dumps({'adapter': settings['model']})}'"
        )
    if "config.json" not in merged.files:
        raise Error(
            f"{settings['model']} has no config.json\n  works: --model-loader-extra-config "
            """'{"base": "MODEL"}', naming the model that it was trained from"""
        )
    return merged


def _tell(merged: Merged) -> None:
    for note in merged.notes:
        _log.info("note: %s", note)
    for kind, entries in merged.account.items():
        names = defaultdict(list)
        for entry in entries:
            names[entry["why"]].append(entry["name"])
        for why, some in names.items():
            more = f" and {len(some) - 3} more" if len(some) > 3 else ""
            _log.info("%s: %s%s: %s", kind.replace("_", " "), ", ".join(some[:3]), more, why)


def _without_copies(merged: Merged, settings: dict[str, Any]) -> tuple[Merged, dict[str, Any]]:
    """A config still says tied only if the stored head equals the table. Each worker would read both to learn that."""
    config = merged.file("config.json")
    heads = [name for name in merged.tensors if name.endswith("lm_head.weight")]
    if heads and json.loads(config).get("tie_word_embeddings"):
        # The job may have made the head itself, or have a use for the stored one.
        with contextlib.suppress(Error):
            fewer = open_merged(settings | {COPIES: heads})
            if fewer.file("config.json") == config and fewer.tensors.keys() == merged.tensors.keys() - heads:
                return fewer, settings | {COPIES: heads}
    return merged, settings


def point_at_files(arguments: Any) -> None:
    """Gives vLLM the config and the tokenizer that go with the weights, as it does for a model in a bucket."""
    settings = dict(arguments.model_loader_extra_config or {})
    if settings.get(FOLDER) == arguments.model:
        return
    settings = completed(settings, arguments)
    merged = open_merged(settings)
    _tell(merged)
    merged, settings = _without_copies(merged, settings)
    folder = str(folder_for(merged, Path(envs.VLLM_CACHE_ROOT) / "shardwright"))
    arguments.served_model_name = arguments.served_model_name or arguments.model
    # Only if `model_weights` is set does vLLM tell a front end in another process that its model has moved.
    arguments.model = arguments.model_weights = folder
    arguments.model_loader_extra_config = settings | {FOLDER: folder}
