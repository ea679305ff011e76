"""The cases of a model type. transformers makes each once, and they are kept in the user's cache."""

import hashlib
import inspect
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import changes
import making
import numpy as np
import shrinking
import transformers
import weights
from recipe import changed
from transformers.models.auto import modeling_auto

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "shardwright/models"
CAUSAL = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAKER = transformers.__version__ + inspect.getsource(making) + inspect.getsource(weights)


@dataclass
class Case:
    name: str
    folder: Path
    # The keys that it changes, one of which a refusal must name.
    keys: tuple = ()
    # Why transformers cannot build or run it, if so.
    invalid: str = ""


def tiny_config(name, recipe):
    """As transformers writes it."""
    model_type = name.partition("+")[0]
    kind = transformers.CONFIG_MAPPING[model_type]
    try:
        arguments = shrinking.arguments(kind())
    except Exception:  # Some have no usable defaults, so their recipes give everything.
        arguments = {}
    config = kind(**json.loads(json.dumps(changed(arguments, recipe.config))))
    architecture = recipe.architecture or modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    if not recipe.architecture and not (architecture and config.sub_configs):
        architecture = CAUSAL[model_type]
    config.architectures = [architecture]
    return json.loads(config.to_json_string()) | {"dtype": "float32", "model_type": model_type}


def share_weights(file):
    """Most changes of a config leave the weights as they are."""
    first = file.parents[2] / hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    try:
        first.hardlink_to(file)
    except FileExistsError:
        file.unlink()
        file.hardlink_to(first)


def made(name, config, recipe, inputs, keys=()):
    given = recipe.inputs.get(inputs, making.text_inputs)
    hooks = [inspect.getsource(hook) for hook in (given, *recipe.tensors.values())]
    identity = json.dumps(
        [MAKER, config, recipe.attention, list(recipe.tensors), hooks, inputs, not keys], sort_keys=True
    )
    folder = CACHE / config["model_type"] / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        (draft / "model").mkdir()
        (draft / "model/config.json").write_text(json.dumps(config, indent=1))
        try:
            making.make(draft, recipe, inputs, is_base=not keys)
            share_weights(draft / "model/model.safetensors")
        except Exception as problem:
            if not keys:
                shutil.rmtree(draft)
                raise
            (draft / "invalid").write_text(f"{type(problem).__name__}: {problem}".strip().splitlines()[0])
        try:
            draft.rename(folder)
        except OSError:  # Another process has made it meanwhile.
            shutil.rmtree(draft)
    return Case(name, folder, tuple(keys), (folder / "invalid").read_text() if (folder / "invalid").exists() else "")


def base_cases(config, recipe):
    """One for each kind of input."""
    return [made(name, config, recipe, name) for name in recipe.inputs or ["text"]]


def all_changes(base, recipe):
    """Name -> what to change in the base case's config.json."""
    written = json.loads((base.folder / "model/config.json").read_text())
    model, read = making.build(base.folder / "model", recipe), set()
    with making.keys_read(read), making.no_init_weights():
        type(model)(model.config)
        inputs = recipe.inputs.get(base.name, making.text_inputs)(written, np.random.RandomState(1))
        making.results(model, inputs, 0)
    found = dict(changes.merged_absences(changes.changes_of(model.config, written, read), model.config, written))
    found |= {f"{key} = {value}": {key: value} for key, values in recipe.values.items() for value in values}
    return found | recipe.variants
