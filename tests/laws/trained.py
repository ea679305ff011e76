"""Checkpoints that the trainers wrote, with other stored arguments, and bases for them."""

import json
import shutil
from pathlib import Path

from archives import as_views, torch_load, torch_save
from judging import copy_of, written_by
from support import sw_json, write

# The Llama of judges/by_megatron.py.
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 4, "hidden_size": 16,
         "intermediate_size": 12, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 37,
         "max_position_embeddings": 64, "rms_norm_eps": 1e-3, "rope_theta": 500.0, "tie_word_embeddings": False,
         "rope_scaling": {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                          "original_max_position_embeddings": 8192}}  # fmt: skip
LOGITS = written_by("megatron") / "llama/logits.safetensors"


def megatron(kind="legacy", model="llama", **arguments):
    """A copy of what Megatron saved, in `copy`, with these arguments."""
    shutil.rmtree("copy", ignore_errors=True)
    folder = copy_of(written_by("megatron") / model / kind)
    for path in folder.glob("iter_*/**/*.pt"):
        state = torch_load(path)
        del state["args"].params_dtype
        vars(state["args"]).update(arguments)
        torch_save(path, as_views(state))
    return folder


def with_json(source, name, **arguments):
    """A copy of a checkpoint whose arguments lie in the JSON file `name`."""
    shutil.rmtree("copy", ignore_errors=True)
    path = copy_of(source) / name
    write(path, json.dumps(json.loads(path.read_text()) | arguments))
    return Path("copy")


def base(config=LLAMA, folder="base", **changes):
    Path(folder).mkdir(exist_ok=True)
    write(Path(folder) / "config.json", json.dumps(config | changes))
    return folder


def converted(model, *flags):
    """The config that `merge` writes to `merged`, and the names in its account."""
    shutil.rmtree("merged", ignore_errors=True)
    account = sw_json("merge", model, *flags, "-o", "merged", "--no-sync")["account"]
    names = {kind: {entry["name"] for entry in account[kind]} for kind in ("changed", "left_out")}
    return json.loads(Path("merged/config.json").read_text()), names
