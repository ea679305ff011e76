"""What transformers said of each tiny model, stored small enough to commit. The weights are made again from names."""

import hashlib
import json
from pathlib import Path

import numpy as np
from support import DATA, all_raw, load, save
from weights import random_tensor

FOLDER = DATA / "models"


def digest(folder):
    """Of the names, dtypes, shapes and values of a folder's tensors."""
    total = hashlib.sha256()
    for name, (dtype, shape, raw) in sorted(all_raw(folder).items()):
        total.update(f"{name} {dtype} {shape}".encode() + raw)
    return total.hexdigest()[:16]


def keep(model_type, case):
    expected = load(case / "expected.safetensors")
    (name,) = expected.keys() - {"output_ids"}
    inputs = load(case / "inputs.safetensors")
    entries = {
        "config": json.loads((case / "model/config.json").read_text()),
        "shapes": json.loads((case / "shapes.json").read_text()),
        "saved": digest(case / "model"),
        # Floats are made again by the recipe.
        "inputs": {key: value.tolist() for key, value in inputs.items() if value.dtype.kind == "i"},
        "output": name,
        "last_row": [round(float(value), 6) for value in expected[name].reshape(-1, expected[name].shape[-1])[-1]],
        "output_ids": expected["output_ids"].tolist() if "output_ids" in expected else None,
    }
    lines = [f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in entries.items()]
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{model_type}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def restore(model_type, recipe, folder="model"):
    """Writes the model, as transformers holds it in memory, and inputs.safetensors. Returns what was kept."""
    entries = json.loads((FOLDER / f"{model_type}.json").read_text())
    tensors = {name: random_tensor(name, shape, recipe) for name, shape in entries["shapes"].items()}
    save(Path(folder) / "model.safetensors", tensors)
    (Path(folder) / "config.json").write_text(json.dumps(entries["config"]))
    inputs = next((make(entries["config"], np.random.RandomState(1)) for make in recipe.inputs.values()), {})
    save("inputs.safetensors", inputs | {key: np.array(value) for key, value in entries["inputs"].items()})
    return entries
