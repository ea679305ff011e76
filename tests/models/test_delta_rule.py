"""Layers with the delta rule are cut by value heads, and keep a state of fixed size."""

import json
from pathlib import Path

import numpy as np
import pytest
from kept import restore
from recipe import recipes
from support import load, refused, save, sw, sw_json

RECIPES = recipes()
SIZES = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_value_head_dim": 40, "num_attention_heads": 6}


def resized(model_type, sizes):
    """The tiny model with other sizes, and new weights."""
    config = restore(model_type, RECIPES[model_type], "tiny")["config"] | sizes
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    random = np.random.default_rng(0)
    shapes = {tensor["name"]: tensor["shape"] for tensor in sw_json("inspect", "model")["tensors"]}
    tensors = {name: (random.standard_normal(shape) / 8).astype(np.float32) for name, shape in shapes.items()}
    save("model/model.safetensors", tensors)


@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5_text", "olmo_hybrid"])
@pytest.mark.parametrize("tp", [2, 4, 6])
def test_any_tp_up_to_the_value_heads_needs_only_all_reduces(model_type, tp):
    resized(model_type, SIZES | {"head_dim": 8})
    sw("verify", "model", "--tp", tp, "--seq", 40, "--generate", 2)
    kinds = [entry["kind"] for entry in sw_json("plan", "model", "--tp", tp)["collectives"]]
    assert kinds == ["all_reduce"] * RECIPES[model_type].collectives["all_reduce"]


def test_more_ranks_than_value_heads_are_refused():
    resized("qwen3_5_text", {"num_attention_heads": 8})
    refused("plan", "model", "--tp", 5, says=["4 value heads"])


def test_a_convolution_parted_by_q_k_and_v_is_the_joint_one():
    config = restore("olmo_hybrid", RECIPES["olmo_hybrid"])["config"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    tensors = load("model/model.safetensors")
    for name in [name for name in tensors if name.endswith(".conv1d.weight")]:
        for part, rows in zip("qkv", np.split(tensors.pop(name), [keys, 2 * keys]), strict=True):
            tensors[name.replace("conv1d", f"{part}_conv1d")] = rows
    save("published/model.safetensors", tensors)
    Path("published/config.json").write_text(json.dumps(config))
    sw("forward", "model", "--input", "inputs.safetensors", "-o", "joint.safetensors", "--no-sync")
    save("expected.safetensors", load("inputs.safetensors") | load("joint.safetensors"))
    sw("verify", "published", "--tp", 4, "--expect", "expected.safetensors")


def test_only_attention_has_a_cache_that_grows():
    resized("qwen3_5_text", {"layer_types": ["linear_attention"] * 4})
    short, long = (sw_json("estimate", "model", "--serve", "--gpu", "h100", "--seq", seq) for seq in (10, 60))
    assert short["by_rank"] == long["by_rank"]
    assert short["by_rank"][0]["cache_bytes_per_token"] == 0 < short["by_rank"][0]["state_bytes_per_sequence"]
