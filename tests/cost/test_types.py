"""estimate and search on the chief model types, and the size of their states."""

import json
from pathlib import Path

import pytest
from kept import FOLDER
from required import sampled
from support import sw_json, write


def tiny(model_type):
    config = json.loads((FOLDER / f"{model_type}.json").read_text())["config"]
    Path("model").mkdir()
    write("model/config.json", json.dumps(config))
    return config


def served(*flags):
    return sw_json("estimate", "model", "--serve", "--gpu", "H200", *flags)["by_rank"]


@pytest.mark.parametrize("model_type", sampled())
def test_a_type_is_estimated_and_searched(model_type):
    tiny(model_type)
    job = ("model", "--gpu", "H200", "--gpus", 4, "--seq", 32, "--global-batch", 4)
    whole, cut = (sw_json("estimate", *job, "--tp", tp) for tp in (1, 2))
    assert whole["parts_s"]["tp"] == 0 < cut["parts_s"]["tp"]
    weights = [answer["stages"][0]["parts_gib"]["weights"] for answer in (whole, cut)]
    assert weights[0] / 2 <= weights[1] < weights[0] * 0.85
    assert sw_json("search", *job)["layouts"]
    assert served("--tp", 2, "--seq", 32)[0]["weight_bytes"] < served("--seq", 32)[0]["weight_bytes"]


def delta_state(c):
    keys, values = (
        c["linear_num_key_heads"] * c["linear_key_head_dim"],
        c["linear_num_value_heads"] * c["linear_value_head_dim"],
    )
    each = (c["linear_conv_kernel_dim"] - 1) * (2 * keys + values) + values * c["linear_key_head_dim"]
    return each * c["layer_types"].count("linear_attention")


def scan_state(c):
    inner = c["num_heads"] * c["head_dim"]
    each = (c["conv_kernel"] - 1) * (inner + 2 * c["n_groups"] * c["state_size"]) + inner * c["state_size"]
    return each * c["num_hidden_layers"]


def convolution_state(c):
    return (c["conv_L_cache"] - 1) * c["hidden_size"] * c["layer_types"].count("conv")


@pytest.mark.parametrize(
    ("model_type", "elements"), [("qwen3_next", delta_state), ("mamba2", scan_state), ("lfm2", convolution_state)]
)
def test_a_state_has_one_size_at_any_length(model_type, elements):
    expected = 2 * elements(tiny(model_type))
    for length in (100, 800):
        assert served("--seq", length)[0]["state_bytes_per_sequence"] == expected
        assert [rank["state_bytes_per_sequence"] for rank in served("--seq", length, "--tp", 2)] == [expected / 2] * 2
