"""vLLM's `--load-format shardwright`. vLLM imports this through the package's entry point, and nothing else does.

The model's own `load_weights` is given lazy tensors, so it decides what each worker reads.
"""

import contextlib
import functools
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.config.utils import replace
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from ._engine_folder import folder_for
from ._lazy import ReadingOnAssignment, read_kept_tensors
from ._library import Error
from ._merged import Merged

LOAD_FORMAT = "shardwright"
# Among the settings once they are complete: the folder that vLLM was given for the model that they describe, and the
# stored heads that were found to equal their table.
_FOLDER, _COPIES = "engine_folder", "tied_copies"
_DEFAULT_LOADERS_KEYS = ("enable_weights_track",)
_PATHS = ("model", "base", "adapter", "like", "config")
_INCIDENTAL_KEYS = ("dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache")

_log = init_logger("vllm.shardwright")


def _completed(settings: dict[str, Any], named: Any) -> dict[str, Any]:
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


def _open(settings: dict[str, Any]) -> Merged:
    job = {key: value for key, value in settings.items() if key not in (_FOLDER, _COPIES, *_DEFAULT_LOADERS_KEYS)}
    if settings.get(_COPIES):
        dropped = job.get("drop") or []
        job["drop"] = [*([dropped] if isinstance(dropped, str) else dropped), *settings[_COPIES]]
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
            fewer = _open(settings | {_COPIES: heads})
            if fewer.file("config.json") == config and fewer.tensors.keys() == merged.tensors.keys() - heads:
                return fewer, settings | {_COPIES: heads}
    return merged, settings


def _point_at_files(arguments: EngineArgs) -> None:
    """Gives vLLM the config and the tokenizer that go with the weights, as it does for a model in a bucket."""
    settings = dict(arguments.model_loader_extra_config or {})
    if settings.get(_FOLDER) == arguments.model:
        return
    settings = _completed(settings, arguments)
    merged = _open(settings)
    _tell(merged)
    merged, settings = _without_copies(merged, settings)
    folder = str(folder_for(merged, Path(envs.VLLM_CACHE_ROOT) / LOAD_FORMAT))
    arguments.served_model_name = arguments.served_model_name or arguments.model
    arguments.model, arguments.model_weights = folder, ""
    arguments.model_loader_extra_config = settings | {_FOLDER: folder}


def _require_same_config(merged: Merged, model_config: Any) -> None:
    """For a model that was built before these weights were known."""
    ours = json.loads(merged.file("config.json"))
    theirs = get_hf_file_to_dict("config.json", model_config.model, model_config.revision) or ours
    for key in sorted((ours.keys() & theirs.keys() | {"quantization_config"}) - set(_INCIDENTAL_KEYS)):
        if ours.get(key) != theirs.get(key):
            raise Error(
                f"the weights' config has another {key} than that of {model_config.model}\n"
                "  works: an engine that is made from EngineArgs, which then takes the weights' config"
            )


class ShardwrightLoader(DefaultModelLoader):
    """The default loader, with its checks, but for where the weights come from."""

    def __init__(self, load_config: Any) -> None:
        self._settings = dict(load_config.model_loader_extra_config or {})
        own = {key: self._settings[key] for key in _DEFAULT_LOADERS_KEYS if key in self._settings}
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config=own))
        self._merged: Merged | None = None

    def download_model(self, model_config: Any) -> None:
        """Nothing is fetched before it is needed."""

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        folder = self._settings.get(_FOLDER)
        if folder == model_config.model:
            self._merged = _open(self._settings)
        elif model_config.runner_type == "draft":
            # The settings are the target model's.
            yield from super().get_all_weights(model_config, model)
            return
        elif folder is None:
            self._merged = _open(_completed(self._settings, model_config))
            if not model_config.hf_config_path:
                _require_same_config(self._merged, model_config)
        else:
            # The weights are being reloaded from another checkpoint, such as the run's next step.
            self._merged = _open(self._settings | {"model": model_config.model, _COPIES: []})
        yield from self._merged.lazy_tensors()
        for source in getattr(model, "secondary_weights", ()):
            yield from self._get_weights_iterator(source)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        self.counter_before_loading_weights = time.perf_counter()
        with ReadingOnAssignment():
            super().load_weights(model, model_config)
        read_kept_tensors(model)
        # A model may stop before the last tensor.
        if self._merged is not None:
            self._merged.verify()
        self._merged = None


def _with_files(create_engine_config: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create_engine_config)
    def create(arguments: EngineArgs, *others: Any, **keywords: Any) -> Any:
        if str(arguments.load_format).lower() == LOAD_FORMAT:
            _point_at_files(arguments)
        return create_engine_config(arguments, *others, **keywords)

    return create


@functools.cache
def register() -> None:
    """Opens nothing, and changes nothing for other load formats."""
    register_model_loader(LOAD_FORMAT)(ShardwrightLoader)
    # vLLM reads the config long before it makes a loader, and has no hook there.
    EngineArgs.create_engine_config = _with_files(EngineArgs.create_engine_config)
