"""Each model type, against what transformers said of its tiny model. These need no torch."""

import json
from collections import Counter

import numpy as np
import pytest
import tomllib
from examining import collectives, has_experts
from kept import FOLDER, restore
from recipe import recipes
from support import ROOT, load, one_in, sw

RECIPES = recipes()


@pytest.mark.parametrize("model_type", one_in(3, RECIPES))
def test_outputs_and_collectives(model_type):
    kept = restore(model_type, RECIPES[model_type])
    flags = ["--tp", 3, "--pp", 2] + ["--ep", 2] * has_experts(kept["config"])
    if kept["output_ids"]:
        flags += ["--generate", len(kept["output_ids"][0]) - len(kept["inputs"]["input_ids"][0])]
    sw("forward", "model", *flags, "--input", "inputs.safetensors", "-o", "result.safetensors", "--no-sync")
    result = load("result.safetensors")
    output = result[kept["output"]]
    assert np.abs(output.reshape(-1, output.shape[-1])[-1] - kept["last_row"]).max() < 1e-4
    assert not kept["output_ids"] or result["output_ids"].tolist() == kept["output_ids"]
    assert collectives("model") == RECIPES[model_type].collectives


def test_each_type_has_one_family_and_is_judged():
    claims = Counter()
    for path in (ROOT / "plugins/families").rglob("*.toml"):
        claims.update(tomllib.loads(path.read_text())["model_types"])
    assert [name for name, count in claims.items() if count > 1] == []
    assert {path.stem for path in FOLDER.glob("*.json")} == RECIPES.keys()

    def types_in(config):
        inner = (value for value in config.values() if isinstance(value, dict))
        return {config.get("model_type")}.union(*map(types_in, inner))

    judged = set().union(*(types_in(json.loads(path.read_text())["config"]) for path in FOLDER.glob("*.json")))
    # transformers has no class for Kimi K2, whose own code is DeepSeek-V3's, nor for Falcon's first names.
    assert claims.keys() - judged - RECIPES.keys() <= {"kimi_k2", "RefinedWeb", "RefinedWebModel"}


@pytest.mark.parametrize("length", range(20, 140, 20))
def test_verify_is_not_misled_by_a_gate_or_a_head_near_zero(length):
    restore("qwen3_next", RECIPES["qwen3_next"])
    sw("verify", "model", "--tp", 3, "--seq", length, "--batch", 3, "--generate", 8)
