"""A rule with a `dim` cuts tensors that no layer describes, such as a convolution's."""

import json

import numpy as np
import pytest
from support import DATA, distinct, llama, matches_reference, merges_to, ranks, refused, same, save, sw, write

SHAPES = {"net.0.conv.weight": (12, 4, 3), "net.0.conv.bias": (12,), "net.0.decay": (2, 5), "net.0.other": (6,)}


def rule(match, **keys):
    return f'[[rule]]\nmatch = "{match}"\n' + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def split(job, *flags):
    notes = sw("split", "model", *flags, "--config", write("job.toml", job), "-o", "out", "--no-sync", "--force").stderr
    assert merges_to("out")
    return ranks("out"), notes


@pytest.fixture
def whole():
    tensors = distinct(SHAPES)
    save("model/model.safetensors", tensors)
    return tensors


@pytest.mark.parametrize("dim", [0, 1])
def test_a_convolution_by_its_outputs_or_its_inputs(whole, dim):
    shards, notes = split(rule("**.conv", dim=dim), "--tp", 2)
    weight, bias = whole["net.0.conv.weight"], whole["net.0.conv.bias"]
    for rank, shard in enumerate(shards):
        assert same(shard["net.0.conv.weight"], np.split(weight, 2, dim)[rank])
        assert same(shard["net.0.conv.bias"], bias if dim == 1 else np.split(bias, 2)[rank])
        assert same(shard["net.0.other"], whole["net.0.other"])
    assert "no rule describes 2 tensors" in notes


def test_a_bare_tensor_unevenly_over_another_axis_and_again_with_no_rules(whole):
    shards, _ = split(rule("net.*.decay", dim=1, axes=["ep"]), "--ep", 2)
    decay = whole["net.0.decay"]
    assert same(shards[0]["net.0.decay"], decay[:, :3]) and same(shards[1]["net.0.decay"], decay[:, 3:])
    sw("reshard", "out", "--ep", 5, "-o", "five", "--no-sync")
    assert all(same(shard["net.0.decay"], decay[:, [rank]]) for rank, shard in enumerate(ranks("five")))


def test_fused_parts_units_and_fsdp(whole):
    shards, _ = split(rule("**.conv", dim=0, stride=[2, 1], unit=2), "--tp", 2, "--fsdp", 2)
    by_tp = [[0, 1, 2, 3, 8, 9], [4, 5, 6, 7, 10, 11]]
    for rank, shard in enumerate(shards):
        rows = by_tp[rank % 2][3 * (rank // 2) :][:3]
        assert all(same(shard[name], whole[name][rows]) for name in ("net.0.conv.weight", "net.0.conv.bias"))


def test_a_tensor_that_the_family_does_not_know():
    extra = "model.layers.1.mixer.conv1d.weight"
    whole = llama(change=lambda tensors: tensors.update(distinct({extra: (8, 1, 4)})))
    shards, notes = split(rule("**.conv1d", dim=0), "--tp", 2, "--pp", 2)
    assert [extra in shard for shard in shards] == [False, False, True, True]
    assert same(shards[3][extra], whole[extra][4:])
    assert "does not know" not in notes


def test_a_layers_dim_by_name_wins_over_its_mode_and_still_computes():
    job = write("job.toml", rule("**.mlp.c_fc", dim="in") + rule("**.ln_1.weight", dim="hidden"))
    sw("split", DATA / "gpt2", "--tp", 2, "--config", job, "-o", "out", "--no-sync")
    shard = {name.removeprefix("transformer.h.0."): tensor.shape for name, tensor in ranks("out")[0].items()}
    assert shard["mlp.c_fc.weight"] == (32, *shard["mlp.c_fc.bias"])
    assert (shard["ln_1.weight"], shard["ln_1.bias"]) == ((32,), (64,))
    assert matches_reference("gpt2", "out")


@pytest.mark.parametrize(
    "job, says",
    [
        (rule("**.conv", dim=3), ["net.0.conv.weight [12, 4, 3] along the dim `3`", "job.toml:3", "one of 0, 1, 2"]),
        (rule("**.conv", dim="out"), ["along the dim `out`", "one of 0, 1, 2"]),
        (rule("**.conv", dim=-1), ["expected 0 or more"]),
        (rule("net.*.decey", dim=0), ["matches nothing", "did you mean `net.*.decay`?"]),
        (rule("net.*.decay", mode="col"), ["is a tensor, and a rule with no `dim`"]),
        (rule("**.conv", dim=0, mode="col"), ["both `dim` and `mode`"]),
        (rule("**.conv", dim=0, axes=["pp"]), ["cannot cut over pp"]),
        (rule("**.conv", dim=0, unit=12), ["cannot cut net.0.conv.", "dealt out in 1 units"]),
    ],
)
def test_refusals(whole, job, says):
    refused("plan", "model", "--tp", 2, "--config", write("job.toml", job), says=says)


def test_an_expert_is_not_cut_over_the_axis_that_deals_it():
    job = write("job.toml", '[patterns]\nmoe = "whole"\n' + rule("**.experts.*.up_proj", dim=0))
    refused("plan", DATA / "glm4_moe", "--tp", 2, "--config", job, says=["its stack is dealt over that axis"])
