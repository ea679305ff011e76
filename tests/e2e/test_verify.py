"""verify passes right models, and locates faults that keep every shape and checksum valid."""

import json
import shutil

import numpy as np
import pytest
from support import DATA, flip, load, offset_of, plant, ranks, refused, save, sw, sw_json, write

BLOCK = "transformer.h.2."


def rank_file(rank):
    return f"out/rank-{rank:05}.safetensors"


def split(name, *flags):
    sw("split", DATA / name, *(flags or ("--tp", 2, "--pp", 2)), "-o", "out", "--no-sync")
    return ranks("out")


def located(name):
    """The fault passes `check`, and `verify --against` names a module."""
    sw("check", "out", "--replicas", "first")
    first = sw_json("verify", "out", "--against", DATA / name, status=1)["first_difference"]
    assert first in sw("verify", "out", "--against", DATA / name, status=1).stdout.split("differs from")[1]
    return first


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_right_model_passes_with_an_error_for_each_module(name):
    result = sw_json("verify", DATA / name, "--tp", 3, "--pp", 2)
    errors = {module["path"]: module["error"] for module in result["modules"]}
    assert result["ok"]
    assert len(errors) > 35
    assert 0 < max(errors.values()) < 1e-4
    assert sw_json("verify", DATA / name, "--tp", 5, "--expect", DATA / name / "expected/reference.safetensors")["ok"]


def test_a_split_folder_alone_only_agrees_with_itself():
    shards = split("gpt2")
    name = BLOCK + "mlp.c_fc.weight"
    plant(rank_file(2), {name: -shards[2][name]})
    assert "only agree with itself" in sw("verify", "out").stdout
    assert "only agree with itself" not in sw("verify", "out", "--against", DATA / "gpt2", status=1).stdout


def test_qkv_cut_in_equal_blocks():
    split("gpt2")
    whole = load(DATA / "gpt2/model.safetensors")
    for tp in (0, 1):
        names = (BLOCK + "attn.c_attn.weight", BLOCK + "attn.c_attn.bias")
        plant(rank_file(2 + tp), {name: np.split(whole[name], 2, axis=-1)[tp] for name in names})
    assert located("gpt2") == BLOCK + "attn.c_attn"


def test_gate_and_up_exchanged_on_one_rank():
    shard = split("llama")[1]
    gate, up = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up"))
    plant(rank_file(1), {gate: shard[up], up: shard[gate]})
    assert located("llama") == "model.layers.1.mlp.gate_proj"
    modules = sw_json("verify", "out", "--against", DATA / "llama", status=1)["modules"]
    assert [module["path"] + ".weight" for module in modules if not module["ok"]] == [gate, up]


def test_a_row_bias_counted_tp_times():
    shards, name = split("gpt2"), BLOCK + "mlp.c_proj.bias"
    for rank in (2, 3):
        plant(rank_file(rank), {name: 2 * shards[rank][name]})
    assert located("gpt2") == BLOCK + "mlp.c_proj"


@pytest.mark.parametrize("module", ["model.layers.0.self_attn.k_proj", "model.layers.1.mlp.down_proj"])
def test_two_ranks_shards_exchanged(module):
    shards, name = split("llama"), module + ".weight"
    for rank in (0, 1):
        plant(rank_file(rank), {name: shards[1 - rank][name]})
    assert located("llama") == module


@pytest.mark.parametrize("module", [BLOCK + "attn.c_proj", BLOCK + "ln_2", "transformer.wpe"])
def test_a_nan_even_where_no_input_reaches_it(module):
    rank, name = (1 if "wpe" in module else 3), module + ".weight"
    values = split("gpt2")[rank][name].copy()
    values.flat[-1] = np.nan
    plant(rank_file(rank), {name: values})
    assert sw_json("verify", "out", "--against", DATA / "gpt2", "--seq", 8, status=1)["first_difference"] == module
    sw("verify", "out", status=1)


def test_a_replica_that_has_drifted_by_a_thousandth():
    name = BLOCK + "ln_1.weight"
    values = split("gpt2")[3][name].copy()
    values[7] += 2**-10
    plant(rank_file(3), {name: values})
    assert located("gpt2") == BLOCK + "ln_1"
    text = sw("verify", "out", status=1).stdout
    assert all(word in text for word in (name, "rank 2", "rank 3", "largest difference is 0.00097"))


def test_the_wrong_gelu_does_not_pass_a_reference():
    shutil.copytree(DATA / "gpt2", "model")
    config = json.loads((DATA / "gpt2/config.json").read_text())
    write("model/config.json", json.dumps(config | {"activation_function": "gelu"}))
    assert (
        sw_json("verify", "model", "--expect", "model/expected/reference.safetensors", status=1)["first_difference"]
        == "logits"
    )


def test_a_cast_is_compared_with_weights_rounded_alike():
    split("gpt2", "--tp", 2, "--dtype", "bf16")
    assert "rounded" in sw("verify", "out", "--against", DATA / "gpt2").stderr


def test_one_module_is_held_to_its_own_reference():
    weights = load(DATA / "gpt2/model.safetensors")
    x = np.random.default_rng(0).normal(size=(2, 3, 256)).astype(np.float32)
    y = x @ weights[BLOCK + "mlp.c_proj.weight"] + weights[BLOCK + "mlp.c_proj.bias"]
    command = ("verify", DATA / "gpt2", "--tp", 3, "--pp", 2, "--module", BLOCK + "mlp.c_proj", "--expect")
    sw(*command, save("right.safetensors", {"input": x, "output": y}))
    sw(*command, save("wrong.safetensors", {"input": x, "output": y * np.float32(1.001)}), status=1)
    refused(*command, save("short.safetensors", {"input": x, "output": y[:1]}), says=["[1, 3, 64]", "[2, 3, 64]"])


def test_damage_and_mismatches_are_errors():
    split("gpt2")
    refused("verify", "out", "--against", DATA / "llama", says=["different models"])
    flip(rank_file(1), offset_of(rank_file(1), "transformer.h.0.mlp.c_fc.weight"))
    refused("verify", "out", "--against", DATA / "gpt2", says=["rank-00001.safetensors", "checksum"])
    shutil.move(rank_file(1), "away")
    refused("verify", "out", "--against", DATA / "gpt2", says=["rank-00001.safetensors is missing"])
