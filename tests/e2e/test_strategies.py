"""A strategy chooses the modes that a job leaves open."""

import numpy as np
import pytest
from support import (
    BUILD,
    DATA,
    ROOT,
    SANITIZED,
    contents,
    llama,
    matches_reference,
    merges_to,
    ranks,
    refused,
    same,
    sw,
    sw_json,
    write,
)

BY_SIZE = ("--plugin", BUILD / "tests/by_size.so")
OTHERS = ("--plugin", BUILD / "tests/strategies.so")
# In support's Llama a table has 2,048 elements, attention 3,072 and an MLP 6,144.
LEAST_1500 = '[strategy]\nname = "by_size"\nleast_share = 1500\n'


def job(text):
    return "--config", write("job.toml", text)


def split(*flags):
    sw("split", "model", *flags, "-o", "out", "--no-sync", "--force")
    return ranks("out")


def cut_dims(whole, shards):
    """For each tensor's last but one name, the dim along which the shards join to it; None if each has it all."""
    dims = {}
    for name, tensor in whole.items():
        parts = [shard[name] for shard in shards]
        fits = [None] if all(same(part, tensor) for part in parts) else range(tensor.ndim)
        (dim,) = (d for d in fits if d is None or parts[0].shape[d] < tensor.shape[d])
        assert dim is None or same(np.concatenate(parts, dim), tensor), name
        dims.setdefault(name.split(".")[-2], dim)
    return {name: dim for name, dim in dims.items() if dim is not None}


MLP = {"gate_proj": 0, "up_proj": 0, "down_proj": 1}
ATTENTION = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "o_proj": 1}


@pytest.mark.parametrize("tp, expected", [(2, MLP | ATTENTION), (4, MLP), (8, {})])
def test_the_example_cuts_large_layers_by_the_mesh(tp, expected):
    whole = llama()
    assert cut_dims(whole, split("--tp", tp, *BY_SIZE, *job(LEAST_1500))) == expected
    assert len((ROOT / "docs/examples/strategy/by_size.cpp").read_text().splitlines()) <= 40


def test_patterns_and_rules_pin_choices():
    whole = llama()
    pins = '[patterns]\nembedding = "col"\nattention = "replicate"\n[[rule]]\nmatch = "**.up_proj"\nmode = "row"\n'
    shards = split("--tp", 2, *BY_SIZE, *job(LEAST_1500 + pins))
    assert cut_dims(whole, shards) == MLP | {"embed_tokens": 1, "up_proj": 1}


def test_what_it_split_needs_the_plugin_no_more():
    flags = ("--tp", 2, "--pp", 2, *BY_SIZE, *job('[strategy]\nname = "by_size"\nleast_share = 1000'))
    sw("split", DATA / "gpt2", *flags, "-o", "out", "--no-sync")
    assert ranks("out")[0]["transformer.wpe.weight"].shape[1] == 32, "the default strategy leaves this table whole"
    sw("check", "out", "--against", DATA / "gpt2")
    sw("verify", "out", "--against", DATA / "gpt2", "--seq", 4)
    assert matches_reference("gpt2", "out")
    assert merges_to("out", DATA / "gpt2")


def test_the_default_is_a_strategy_that_load_cannot_take_away():
    llama()
    split("--tp", 2)
    expected = contents("out")
    only = 'plugins.load = ["attention", "embedding", "linear", "mlp", "norm"]'
    split("--tp", 2, "--strategy", "default", *job(only))
    assert contents("out") == expected
    split("--tp", 2, "--strategy", "default", *BY_SIZE, *job(LEAST_1500))
    assert contents("out") == expected, "the flag replaces the file's strategy, and its options go with that"


def test_a_strategy_plans_candidates():
    whole = llama(layers=1, heads=2, kv_heads=2, head_dim=16)
    refused("plan", "model", "--tp", 4, says=["2 query heads"])
    shards = split("--tp", 4, "--strategy", "leanest", *OTHERS)
    assert all(4 * shard[name].size == tensor.size for shard in shards for name, tensor in whole.items())
    assert matches_reference("llama", DATA / "llama", "--tp", 3, "--strategy", "leanest", *OTHERS)


@pytest.mark.parametrize("most_sent, cuts_mlp", [(768, True), (767, False)])
def test_a_strategy_traces_candidates(most_sent, cuts_mlp):
    """The table, attention and the MLP each sum 8 tokens of 32 features."""
    whole = llama(layers=1)
    dims = cut_dims(whole, split("--tp", 2, *OTHERS, *job(f'[strategy]\nname = "quiet"\nmost_sent = {most_sent}')))
    assert ("q_proj" in dims, "down_proj" in dims) == (True, cuts_mlp)


def test_what_a_strategy_leaves_out_is_replicated():
    whole = llama(layers=1)
    told = job('[strategy]\nname = "told"\npath = "model.layers.0.mlp"\nmode = "hidden"\nbatch = 4')
    assert cut_dims(whole, split("--tp", 2, *OTHERS, *told)) == {"gate_proj": 1, "up_proj": 1, "down_proj": 0}


def test_a_split_folder_is_planned_anew_for_a_strategy():
    whole = llama()
    split("--tp", 2)
    plan = sw_json("plan", "out", "--strategy", "by_size", *BY_SIZE)
    assert plan["bytes_per_rank"] == [sum(tensor.nbytes for tensor in whole.values())]


@pytest.mark.parametrize(
    "table, says",
    [
        ('name = "tolld"', ["no loaded plugin has the strategy `tolld`", "job.toml:2", "did you mean `told`?"]),
        ('name = "told"\npaths = "x"', ["unknown key `paths`", "job.toml:3", "did you mean `path`?"]),
        ("least_share = 1", ["unknown key `least_share`"]),
        ('name = "told"', ["strategy `told`, from strategies.so: nobody told it anything"]),
        ('name = "told"\npath = "model.layers"', ["strategy `told`", "`model.layers`, which is no layer"]),
        ('name = "told"\npath = "lm_head"\nmode = "cul"', ["cannot cut lm_head", "`col`", "strategy `told`"]),
        ('name = "told"\npath = "lm_head"\naxes = ["tp", "tp"]', ["cannot cut lm_head", "named twice", "`told`"]),
        ('name = "told"\npath = "lm_head"\nstride = [0, -1]', ["cannot cut lm_head", "share below 1"]),
        ('name = "told"\npath = "lm_head"\nunit = -2', ["cannot cut lm_head", "negative"]),
    ],
)
def test_refusals(table, says):
    llama()
    refused("plan", "model", "--tp", 2, *OTHERS, *job("[strategy]\n" + table), says=says)


@pytest.mark.skipif(SANITIZED, reason="a sanitized library loads only into sanitized programs")
def test_python_takes_the_name_or_the_table():
    import shardwright

    llama()
    table = {"name": "by_size", "least_share": 1500}
    planned = shardwright.plan("model", tp=2, strategy=table, plugin=BY_SIZE[1])
    assert planned["tensors"] == sw_json("plan", "model", "--tp", 2, *BY_SIZE, *job(LEAST_1500))["tensors"]
    assert shardwright.plan("model", tp=2, strategy="default")["tensors"] != planned["tensors"]
