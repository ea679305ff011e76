"""Families that put a layer together from its parts."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import DATA, distance, load, refused, save, sw, sw_json, write

LLAMA = DATA / "llama"
CONFIG = json.loads((LLAMA / "config.json").read_text())
ATTENTION = 'extends = "llama"\nmodel_types = ["llama"]\n[blocks.decoder.modules.attention]\n'
GATED = """
dims.each = { per = "q.out", width = "self.head_dim" }
modules.gate = { kind = "linear", path = "gate_proj", in = "hidden", out = "each", like = "q" }
steps = ["q, k, v = project(x)", "y = o(attend(rotate(q), rotate(k), v) * (holds('gate') ? 2 * sigmoid(gate(x)) : 7))"]
"""


def family(text):
    return "--plugin", write("own.toml", text)


def with_tensors(added):
    """The small Llama as f32, with more tensors in each block."""
    sw("merge", LLAMA, "--dtype", "f32", "-o", "model", "--no-sync")
    tensors = load("model/model.safetensors")
    for block in range(CONFIG["num_hidden_layers"]):
        query = tensors[f"model.layers.{block}.self_attn.q_proj.weight"]
        tensors |= {f"model.layers.{block}.self_attn.{name}": make(query) for name, make in added.items()}
    save("model/model.safetensors", tensors)


@pytest.mark.parametrize(
    "steps",
    [
        '["y = forward(x)"]',
        '["q, k, v = project(x)", "y = o(attend(rotate(q), rotate(k), v, model.unset))"]',
        '["y = o(attend(rotate(q(x)), keys(rotate(k(x))), values(v(x)), cached = false)) * (x.shape[-1] / hidden)"]',
        '["model.keys = own(rotate(k(x)))", "y = o(attend(rotate(q(x)), model.keys, values(v(x)), cached = false))"]',
    ],
)
def test_steps_that_restate_the_layer_change_nothing(steps):
    own = family(ATTENTION + f'caches = ["own"]\nsteps = {steps}')
    assert distance(LLAMA, LLAMA, "--tp", 3, "--pp", 2, *own) < 1e-4
    sw("verify", LLAMA, "--tp", 2, "--generate", 3, *own)


def test_an_added_part_is_cut_like_the_role_that_it_names():
    with_tensors({"gate_proj.weight": np.zeros_like})  # Twice the sigmoid of 0 is 1.
    own = family(ATTENTION + GATED)
    assert distance("model", LLAMA, "--tp", 3, *own) < 1e-4
    for pinned in ("", '[patterns]\nattention = "hidden"', '[patterns]\nattention = "replicate"'):
        flags = ["--tp", 3, "--config", write("job.toml", pinned)]
        plan = sw_json("plan", "model", *flags, *own)
        specs = {tensor["name"].partition("layers.0.self_attn.")[2]: tensor["spec"] for tensor in plan["tensors"]}
        assert specs["gate_proj.weight"] == specs["q_proj.weight"]
    assert plan["collectives"] == sw_json("plan", "model", *flags)["collectives"]
    assert (
        sw_json("plan", "model", "--tp", 3, *own)["collectives"] == sw_json("plan", "model", "--tp", 3)["collectives"]
    )


def test_a_part_of_the_layer_can_be_widened():
    head = CONFIG["hidden_size"] // CONFIG["num_attention_heads"]

    def doubled(query):
        heads = query.reshape(-1, head, query.shape[1])
        return np.concatenate([heads * 3, heads * -2], axis=1).reshape(-1, query.shape[1])

    with_tensors({"q_proj.weight": doubled})
    own = family(
        ATTENTION
        + """
        dims.both = { per = "q.out", width = "2 * self.head_dim" }
        modules.q.out = "both"
        steps = [
          "a, b = split(q(x), axis = -1, num = 2, rounds = self.heads)",
          "y = o(attend(rotate(a + b), rotate(k(x)), v(x)))",
        ]"""
    )
    assert distance("model", LLAMA, "--tp", 3, *own) < 1e-4
    plain = sw_json("plan", LLAMA, "--tp", 3)["collectives"]
    assert len(sw_json("plan", "model", "--tp", 3, *own)["collectives"]) == len(plain)


def test_traits_count_once_and_in_order():
    Path("own").mkdir()
    write("own/wrong.toml", 'extends = "llama"\nmodel_types = []\nconfig.epsilon = 5\nconfig.act_name = "\'relu\'"')
    write("own/mended.toml", 'extends = "wrong"\nmodel_types = []\nconfig.epsilon = "rms_norm_eps"')
    write("own/silu.toml", "model_types = []\nconfig.act_name = \"'silu'\"")
    write("own/all.toml", 'extends = ["mended", "silu", "wrong"]\nmodel_types = ["llama"]\nconfig.unused = 1')
    assert distance(LLAMA, LLAMA, "--plugin", "own") < 1e-4


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('modules.gate = { kind = "linear", in = 1, out = 1, like = "query" }', ["own.toml:4", "do not place `query`"]),
        ('dims.wide = { per = "q.in" }', ["own.toml:4", "`q.in` is no dim that consists of units"]),
        ('dims.few = { follows = "q.out", units = 7 }', ["cannot be shared equally among 7"]),
        ("modules.q.outt = 4", ["own.toml:4", "outt"]),
        ('caches = ["keys"]', ["own.toml:4", "already a `keys`"]),
        ('steps = ["y = attend(x)"]', ["too few arguments for attend(q, k, v)"]),
        ('steps = ["y = forward(x) * (hidden ? absent_key : 1)"]', ["`absent_key`", "no such key"]),
    ],
)
def test_mistakes_are_named(text, says):
    refused("verify", LLAMA, *family(ATTENTION + text), says=says)
