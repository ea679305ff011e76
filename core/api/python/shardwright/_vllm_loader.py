"""vLLM's loader. The model's own `load_weights` is given lazy tensors, so it decides what each worker reads."""

import json
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config.utils import replace
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from ._lazy import ReadingOnAssignment, read_kept_tensors
from ._library import Error
from ._merged import Merged
from ._vllm_settings import COPIES, DEFAULT_LOADERS_KEYS, FOLDER, completed, open_merged

_INCIDENTAL_KEYS = ("dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache")


def _require_same_config(merged: Merged, built_from: str, revision: str | None = None) -> None:
    """For a model that was built before these weights were known."""
    ours = json.loads(merged.file("config.json"))
    theirs = get_hf_file_to_dict("config.json", built_from, revision) or ours
    for key in sorted((ours.keys() & theirs.keys() | {"quantization_config"}) - set(_INCIDENTAL_KEYS)):
        if ours.get(key) != theirs.get(key):
            raise Error(
                f"the weights' config has another {key} than that of {built_from}\n"
                "  works: a new engine, made from EngineArgs that name these weights"
            )


class ShardwrightLoader(DefaultModelLoader):
    """The default loader, with its checks, but for where the weights come from."""

    def __init__(self, load_config: Any) -> None:
        self._settings = dict(load_config.model_loader_extra_config or {})
        own = {key: self._settings[key] for key in DEFAULT_LOADERS_KEYS if key in self._settings}
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config=own))
        self._merged: Merged | None = None

    def download_model(self, model_config: Any) -> None:
        """Nothing is fetched before it is needed."""

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        folder = self._settings.get(FOLDER)
        if folder == model_config.model:
            self._merged = open_merged(self._settings)
        elif model_config.runner_type == "draft":
            # The settings are the target model's.
            yield from super().get_all_weights(model_config, model)
            return
        elif folder is None:
            self._merged = open_merged(completed(self._settings, model_config))
            if not model_config.hf_config_path:
                _require_same_config(self._merged, model_config.model, model_config.revision)
        else:
            # The weights are being reloaded from another checkpoint, such as the run's next step.
            self._merged = open_merged(self._settings | {"model": model_config.model, COPIES: []})
            _require_same_config(self._merged, folder)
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
