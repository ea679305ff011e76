"""How experts are dealt out, and what the ranks send each other."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import (
    BUILD,
    DATA,
    SANITIZED,
    SHARDWRIGHT,
    distance,
    load,
    merges_to,
    ranks,
    refused,
    same,
    save,
    sw,
    sw_json,
    write,
)

GLM, OSS = DATA / "glm4_moe", DATA / "gpt_oss"
EXPERT = "model.layers.1.mlp.experts.{}.{}_proj.weight"


def experts_in(tensors):
    return sorted({int(found[1]) for name in tensors if (found := re.search(r"layers\.1\.mlp\.experts\.(\d+)", name))})


def collectives(model, *flags):
    found = sw_json("plan", model, *flags)["collectives"]
    return [(one["kind"], *one["axes"]) for one in found if one["module"].startswith("model.layers.1.mlp")]


def test_experts_keep_their_global_numbers():
    """Report 7."""
    whole = load(GLM / "model.safetensors")
    sw("split", GLM, "--ep", 2, "-o", "out")
    first, second = ranks("out")
    assert (experts_in(first), experts_in(second)) == ([0, 1, 2, 3], [4, 5, 6, 7])
    assert all(same(tensor, whole[name]) for held in (first, second) for name, tensor in held.items())
    assert {name for name in whole if ".experts." not in name} <= first.keys() & second.keys()
    assert merges_to("out", GLM)


def test_two_tensors_with_one_name_are_an_error():
    """Report 7: ranks that each numbered their experts from 0."""
    whole = load(GLM / "model.safetensors")
    save("model/a.safetensors", {EXPERT.format(0, "up"): whole[EXPERT.format(0, "up")]})
    save("model/b.safetensors", {EXPERT.format(0, "up"): whole[EXPERT.format(4, "up")]})
    refused("merge", "model", "-o", "out", says=[EXPERT.format(0, "up"), "a.safetensors", "b.safetensors"])


def test_counts_need_not_divide_and_experts_are_cut_inside():
    whole = load(GLM / "model.safetensors")
    assert "uneven" in sw("split", GLM, "--ep", 3, "--tp", 2, "-o", "out").stderr
    held = ranks("out")
    assert [experts_in(one) for one in held] == [[0, 1, 2]] * 2 + [[3, 4, 5]] * 2 + [[6, 7]] * 2
    assert same(held[3][EXPERT.format(4, "up")], whole[EXPERT.format(4, "up")][6:])
    assert same(held[3][EXPERT.format(4, "down")], whole[EXPERT.format(4, "down")][:, 6:])
    planned = sw_json("plan", GLM, "--ep", 3, "--tp", 2)["bytes_per_rank"]
    assert planned == [sum(tensor.nbytes for tensor in one.values()) for one in held]


def test_stacked_experts_are_cut_in_gate_and_up_pairs():
    whole = load(OSS / "model.safetensors")
    sw("split", OSS, "--ep", 2, "--tp", 2, "-o", "out")
    last, stem = ranks("out")[3], "model.layers.0.mlp.experts."
    assert same(last[stem + "gate_up_proj"], whole[stem + "gate_up_proj"][4:, :, 12:])
    assert same(last[stem + "down_proj"], whole[stem + "down_proj"][4:, 6:])
    assert same(last[stem + "down_proj_bias"], whole[stem + "down_proj_bias"][4:])
    assert same(last["model.layers.0.self_attn.sinks"], whole["model.layers.0.self_attn.sinks"][4:])


@pytest.mark.parametrize("model", [GLM, OSS])
@pytest.mark.parametrize("match", ["**.experts", "model.layers.*.mlp"])
def test_a_rule_deals_experts_over_tp(model, match):
    write("job.toml", f'[[rule]]\nmatch = "{match}"\naxes = ["tp"]\n')
    sw("split", model, "--config", "job.toml", "--tp", 3, "-o", "out")
    whole, last = load(model / "model.safetensors"), ranks("out")[2]
    if model == GLM:
        assert experts_in(last) == [6, 7]
        assert same(last[EXPERT.format(7, "down")], whole[EXPERT.format(7, "down")])
    else:
        name = "model.layers.0.mlp.experts.gate_up_proj"
        assert same(last[name], whole[name][6:])
    assert distance("out", model) < 1e-4
    assert distance("out", model, "--sequence-parallel") < 1e-4
    assert merges_to("out", model)


def test_mode_whole_deals_over_ep_and_tp():
    write("job.toml", '[patterns]\nexperts = "whole"\n')
    sw("split", GLM, "--config", "job.toml", "--ep", 2, "--tp", 2, "-o", "out")
    assert [experts_in(one) for one in ranks("out")] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert distance("out", GLM) < 1e-4


def test_tokens_travel_by_all_to_all_only_where_they_are_cut():
    there_and_back = [("all_to_all", "ep")] * 2
    assert collectives(GLM, "--ep", 4) == there_and_back
    assert collectives(GLM, "--ep", 4, "--dp", 2) == there_and_back
    # One reduction serves the routed experts and the shared one.
    assert collectives(GLM, "--ep", 2, "--tp", 2) == [*there_and_back, ("all_reduce", "tp")]
    write("job.toml", '[[rule]]\nmatch = "**.experts"\naxes = ["tp"]\n')
    assert collectives(GLM, "--config", "job.toml", "--tp", 2) == [("all_reduce", "tp")]
    assert ("all_to_all", "tp") in collectives(GLM, "--config", "job.toml", "--tp", 2, "--sequence-parallel")


def test_only_routed_tokens_count_as_sent():
    found = sw_json("plan", GLM, "--ep", 4, "--batch", 4, "--seq", 16)["collectives"]
    top_k, hidden, bf16 = 3, 32, 2
    assert {one["bytes"] for one in found} == {16 * top_k * hidden * bf16}


@pytest.mark.parametrize("model", [GLM, OSS])
def test_more_ranks_than_experts_are_refused(model):
    refused("split", model, "--ep", 9, "-o", "out", says=["experts", "ep = 1, 2, 4, 8 (even)"])


def test_a_missing_expert_is_named():
    tensors = load(GLM / "model.safetensors")
    del tensors[EXPERT.format(5, "up")]
    save("model/model.safetensors", tensors)
    write("model/config.json", (GLM / "config.json").read_text())
    refused("split", "model", "--ep", 2, "-o", "out", says=[EXPERT.format(5, "up")])


def test_a_config_that_claims_too_many_experts_is_refused():
    write("config.json", json.dumps(json.loads((GLM / "config.json").read_text()) | {"n_routed_experts": 10**12}))
    refused("inspect", "config.json", says=["more than"])


@pytest.mark.skipif(SANITIZED, reason="Python cannot load a sanitized library")
def test_one_rank_is_loaded_in_memory():
    import shardwright

    sw("split", GLM, "--ep", 3, "-o", "out")
    assert shardwright.Shards(GLM, ep=3).load(2).keys() == ranks("out")[2].keys()


def test_a_split_keeps_its_experts_without_the_family():
    sw("split", GLM, "--ep", 2, "-o", "two")
    sw("reshard", "two", "--family", "none", "--ep", 4, "-o", "four")
    assert [experts_in(one) for one in ranks("four")] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert merges_to("four", GLM)


@pytest.mark.skipif(SANITIZED, reason="a sanitizer keeps freed memory")
@pytest.mark.parametrize("layout", ["--tp", "--ep"])
@pytest.mark.usefixtures("slow")
def test_verify_holds_one_expert_at_a_time(layout):
    """One projection of all the experts is 128 MiB as f32, and of one 2 MiB."""
    config = {"model_type": "qwen3_moe", "hidden_size": 64, "moe_intermediate_size": 8192, "num_experts": 64}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 8}
    Path("model").mkdir()
    write("model/config.json", json.dumps(config))
    tensors = sw_json("inspect", "model")["tensors"]
    values = (np.random.RandomState(0).standard_normal(8192 * 64) / 16).astype("f2")
    save("model/model.safetensors", {one["name"]: np.resize(values, one["shape"]) for one in tensors})
    command = [BUILD / "tests/measure", SHARDWRIGHT, "verify", "model", layout, "2", "--threads", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert int(done.stderr.split()[-2]) < 80 * 1024
