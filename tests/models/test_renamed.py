"""A model of a known architecture under an unknown type runs by the advice's own lines, and gives the same result."""

import json
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
from kept import restore
from recipe import recipes
from required import sampled
from support import load, refused, save, sw, write

RECIPES = recipes()
# Keys that transformers ignores for these types, with values that would matter if a new type read them.
PASSED_OVER = {"minimax_m3_vl": "rotary_dim"}
FORWARD = ["forward", "model", "--input", "inputs.safetensors", "-o", "result.safetensors", "--no-sync"]


def last_row(kept, *flags):
    sw(*FORWARD, *flags)
    output = load("result.safetensors")[kept["output"]]
    Path("result.safetensors").unlink()
    return output.reshape(-1, output.shape[-1])[-1]


def rename(model_type, without=(), **keys):
    """Returns what was kept of the model."""
    kept = restore(model_type, RECIPES[model_type])
    if "text_config" in kept["config"]:
        # Nothing describes an unknown type's towers. On text alone it must give what it gives under its own type.
        marks = [value for key, value in kept["config"].items() if re.search("token_(id|index)$", key)]
        save("inputs.safetensors", {"input_ids": np.array([[id for id in range(3, 23) if id not in marks]])})
        kept["last_row"] = last_row(kept)
    config = kept["config"] | {"model_type": "novel"} | keys
    language = config.get("text_config", config)
    language["model_type"] = "novel"
    for table in (config, language):
        for key in without:
            table.pop(key, None)
    write("model/config.json", json.dumps(config))
    return kept


def advised():
    """The flags that load the file which the advice shows."""
    advice = refused(*FORWARD, says=['model type "novel"', "the closest is"])
    return ["--plugin", write("novel.toml", textwrap.dedent(re.search(r"(?s) *extends = .*\]", advice)[0]))]


def assert_runs_as(kept, *flags):
    error = np.abs(last_row(kept, *advised(), *flags) - kept["last_row"]).max()
    assert error < 1e-4, Path("novel.toml").read_text()


@pytest.mark.parametrize("model_type", sampled())
def test_the_advice_gives_the_result(model_type):
    kept = rename(model_type)
    flags = []
    if key := PASSED_OVER.get(model_type):
        refused(*FORWARD, *advised(), says=[f"does not read the config's {key}\n"])
        flags = ["--allow-key", key]
    assert_runs_as(kept, *flags)


@pytest.mark.parametrize("model_type", ["opt", "gemma4"])
def test_a_borrowed_family_keeps_its_own_tie(model_type):
    assert_runs_as(rename(model_type, without=["tie_word_embeddings"]))


def test_a_missing_head_that_the_family_would_not_tie_names_the_key():
    rename("granite", without=["tie_word_embeddings"])
    tensors = load("model/model.safetensors")
    tensors.pop("lm_head.weight", None)
    save("model/model.safetensors", tensors)
    refused(*FORWARD, *advised(), says=["lm_head.weight", '"tie_word_embeddings": true'])


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("laguna", {"logits_scaling": 8.0}),
        ("olmo2", {"sliding_window": 4}),
        ("olmo2", {"partial_rotary_factor": 0.5}),
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("exaone4", {"use_sliding_window": False}),
    ],
)
def test_a_key_that_the_family_passes_over_stops_the_run(model_type, keys):
    rename(model_type, **keys)
    # A window that is switched off is named for its size.
    named = [key.removeprefix("use_") for key in keys]
    refused(*FORWARD, "--family", model_type, says=["does not read", *named])
