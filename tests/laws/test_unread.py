"""A run stops on the tensors and keys that it would pass over, and a verdict says what was compared."""

import json
import re
import shlex

import numpy as np
import pytest
from support import DATA, all_raw, distance, load, logits, merges_to, refused, save_raw, sw, write

LLAMA = DATA / "llama"
REFERENCE = LLAMA / "expected/reference.safetensors"
FORWARD = ["forward", "--input", REFERENCE, "-o", "result.safetensors", "--no-sync"]
NOVEL = {"model_type": "novel", "depth_multiplier": 0.22, "logits_divisor": 8.0}


def upload(source=LLAMA, extra=(), **config):
    added = dict.fromkeys(extra, ("F32", (64,), np.ones(64, "f4").tobytes()))
    save_raw("model/model.safetensors", all_raw(source) | added)
    write("model/config.json", json.dumps(json.loads((source / "config.json").read_text()) | config))


def remedy_in(message):
    return shlex.split(re.search("--allow-key .*", message)[0])


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.gamma",
        "model.layers.2.mlp.extra_norm.weight",
        "model.layers.4.input_layernorm.weight",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_no_step_reads_stops_a_run_and_not_a_split(name):
    upload(extra=[name])
    refused(*FORWARD, "model", says=[name])
    sw("split", "model", "--tp", 2, "--pp", 2, "-o", "out", "--no-sync")
    assert merges_to("out")
    refused("verify", LLAMA, "--against", "model", says=[name])
    message = refused("verify", "out", says=[name])
    assert distance("out", LLAMA, *remedy_in(message)) < 1e-4


def test_a_module_that_a_family_declares_and_never_calls_stops_a_run():
    write("lazy.toml", 'extends = "llama"\nblocks.decoder.steps = ["x = x + attention(attention_norm(x))"]')
    refused("verify", LLAMA, "--plugin", "lazy.toml", "--family", "lazy", says=["mlp.up_proj.weight"])


def test_one_module_is_verified_whatever_lies_in_others():
    upload(extra=["model.layers.1.mlp.gamma"])
    save_raw("x.safetensors", {"input": ("F32", (1, 2, 64), np.ones(128, "f4").tobytes())})
    sw("verify", "model", "--input", "x.safetensors", "--module", "model.layers.0")
    refused("verify", "model", "--input", "x.safetensors", "--module", "model.layers.1", says=["gamma"])


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "vision.layers.0.weight", "v_head.summary.bias"]),
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
    ],
)
def test_leftovers_and_other_parts_of_a_model_stop_nothing(name, extra):
    upload(DATA / name, extra)
    assert distance("model", DATA / name) < 1e-4


def test_a_family_lists_its_own_leftovers():
    upload(extra=["model.layers.1.gamma"], model_type="mine")
    write("mine.toml", 'extends = "llama"\nleftovers.gamma = true')
    assert distance("model", LLAMA, "--plugin", "mine.toml") < 1e-4


def test_a_borrowed_family_splits_but_does_not_run_past_keys_that_it_does_not_read():
    upload(**NOVEL)
    refused("verify", "model", says=["--family llama", "does not read", "depth_multiplier"])
    sw("split", "model", "--family", "llama", "--tp", 2, "-o", "out", "--no-sync")
    assert merges_to("out")
    says = ["depth_multiplier", "logits_divisor", "novel"]
    refused(*FORWARD, "model", "--family", "llama", says=says)
    refused("verify", "out", "--allow-key", "logits_divisor", says=["depth_multiplier"])
    message = refused("verify", "out", says=says)
    assert distance("out", LLAMA, *remedy_in(message)) < 1e-4
    sw("verify", "out", "--expect", REFERENCE)


def test_a_family_file_must_say_what_differs():
    upload(model_type="novel", logits_scaling=8.0)
    alias = 'extends = "llama"\nmodel_types = ["novel"]\n'
    refused("verify", "model", "--plugin", write("novel.toml", alias), says=["logits_scaling"])
    steps = '["x = norm(layers(embed(input_ids)))", "logits = head(x) / logits_scaling"]'
    reference = load(REFERENCE)
    result = logits("model", reference["input_ids"], "--plugin", write("novel.toml", f"{alias}model.steps = {steps}"))
    assert np.abs(result - reference["logits"] / 8).max() < 1e-4


@pytest.mark.parametrize(
    "keys",
    [
        {"sliding_window": 4},
        {"partial_rotary_factor": 0.5},
        {"layer_types": ["sliding_attention"] * 4},
        {"no_rope_layers": [1, 0, 1, 0]},
        {"use_rope": False},
    ],
)
def test_a_key_that_only_llama_itself_may_pass_over_stops_a_borrowed_run(keys):
    upload(model_type="novel", **keys)
    refused("verify", "model", "--family", "llama", says=[*keys])


def test_bookkeeping_and_settings_that_are_off_stop_nothing():
    upload(model_type="novel", use_cache=True, _name_or_path="a/b", attention_dropout=0.1, sliding_window=9,
           use_sliding_window=False, clip_qkv=None, qkv_bias=False)  # fmt: skip
    assert distance("model", LLAMA, "--family", "llama") < 1e-4


def test_a_borrowed_family_stops_on_a_tensor_beside_its_layers():
    upload(extra=["model.embed_norm.weight"], model_type="novel")
    refused("verify", "model", "--family", "llama", says=["model.embed_norm.weight"])


def test_a_split_folder_alone_is_not_said_to_agree_with_a_whole_model():
    sw("split", LLAMA, "--tp", 2, "-o", "out", "--no-sync")
    verdict = sw("verify", "out").stdout
    assert "agrees" not in verdict
    assert "whole model" not in verdict
    assert "the layout is consistent" in verdict
    assert "agrees with the whole of" in sw("verify", "out", "--against", LLAMA).stdout
