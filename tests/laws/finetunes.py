"""Small fine-tunes as trainers save them, and the folders that they started from."""

import json
from pathlib import Path

import numpy as np
from formats.archives import as_views, torch_save
from support import llama, sw_json, write

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read(path):
    return json.loads(Path(path).read_text())


def dump(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write(path, json.dumps(value))


def edit(path, **keys):
    dump(path, read(path) | keys)


def tokenizer(folder, size, added=(), **settings):
    """A word-level tokenizer with `size` words, then the added tokens."""
    tokens = [{"id": size + i, "content": text} for i, text in enumerate(added)]
    dump(f"{folder}/tokenizer.json", {"added_tokens": tokens, "model": {"vocab": {f"w{i}": i for i in range(size)}}})
    dump(f"{folder}/tokenizer_config.json", {"eos_token": "w1"} | settings)


def base(folder="base", **options):
    tensors = llama(folder, **{"vocab": 48, "eos_token_id": 1} | options)
    tokenizer(folder, 48)
    dump(f"{folder}/generation_config.json", {"eos_token_id": 1, "temperature": 0.6})
    return tensors


def trained(folder="run", *, beside=None, prefix="", **options):
    """Saves {"model": ...} with torch.save, with no config. Returns the model's tensors."""
    tensors = llama("unsaved", **{"vocab": 48} | options)
    model = {prefix + name: values for name, values in tensors.items()}
    torch_save(f"{folder}/state.pt", as_views({"model": model} | (beside or {})))
    return tensors


def account(*arguments):
    """The names that a command lists as changed, and as left out."""
    listed = sw_json(*arguments, "--no-sync")["account"]
    return [{entry["name"]: entry["why"] for entry in listed[kind]} for kind in ("changed", "left_out")]


def as_bf16(values):
    """The bits, rounded to nearest even."""
    bits = values.view(np.uint32).astype(np.uint64)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
