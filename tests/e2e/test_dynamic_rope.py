"""A dynamic rope has the base that the length of the sequence calls for."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import DATA, load, refused, save, sw

CONFIG = json.loads((DATA / "llama/config.json").read_text())
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 3.0}


def llama(folder, rope):
    shutil.copytree(DATA / "llama", folder)
    changes = {"rope_parameters": rope, "rope_scaling": None, "max_position_embeddings": 8}
    Path(folder, "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def logits(model, tokens, *flags):
    save("ids.safetensors", {"input_ids": np.arange(tokens)[None]})
    sw("forward", model, *flags, "--input", "ids.safetensors", "-o", "out.safetensors", "--force", "--no-sync")
    return load("out.safetensors")["logits"]


@pytest.mark.parametrize(("tokens", "growth"), [(8, 1), (12, 2.5)])
def test_it_is_a_plain_rope_of_another_base(tokens, growth):
    width = CONFIG["hidden_size"] // CONFIG["num_attention_heads"]
    plain = llama("plain", {"rope_type": "default", "rope_theta": 100 * growth ** (width / (width - 2))})
    found = logits(llama("dynamic", DYNAMIC), tokens, "--tp", 2, "--cp", 2)
    assert np.abs(found - logits(plain, tokens)).max() < 1e-4


def test_decoding_stops_where_the_base_would_change():
    save("ids.safetensors", {"input_ids": np.arange(6)[None]})
    flags = ["--input", "ids.safetensors", "--generate", 6, "-o", "out.safetensors"]
    refused("forward", llama("dynamic", DYNAMIC), *flags, says=["dynamic", "max_position_embeddings"])
