"""A user's family, layer or op wins over a shipped one of its name, and the shipped ones go on using each other."""

import numpy as np
import pytest
from support import BUILD, DATA, load, logits, matches_reference, refused, sw_json, write

LLAMA = DATA / "llama"
REFERENCE = load(LLAMA / "expected/reference.safetensors")
RIVALS = ("--plugin", BUILD / "tests/rivals.so")
STEPS = '[model]\nsteps = ["y = head(norm(layers(embed(input_ids))))", "logits = {}"]\n'


def gives(expected, *flags):
    return np.abs(logits(LLAMA, REFERENCE["input_ids"], "--tp", 2, *flags) - expected).max() < 3e-4


@pytest.mark.parametrize("name", ["llama", "mine"])
def test_a_family_takes_the_name_or_the_model_type(name):
    family = write(f"{name}.toml", 'extends = "llama"\nmodel_types = ["llama"]\n' + STEPS.format("2 * y"))
    assert gives(2 * REFERENCE["logits"], "--plugin", family)
    assert sw_json("inspect", LLAMA, "--plugin", family)["family"] == name


def test_a_shipped_family_still_extends_the_shipped_one():
    family = write("llama.toml", 'extends = "llama"\n[blocks.decoder.modules]\nmlp.path = "elsewhere"')
    assert matches_reference("glm4_moe", DATA / "glm4_moe", "--plugin", family)
    refused("plan", LLAMA, "--plugin", family, says=["elsewhere.gate_proj.weight"])


def test_a_model_type_that_the_users_family_leaves_stays_with_the_shipped_one():
    family = write("llama.toml", 'extends = "llama"\nmodel_types = ["other"]\n' + STEPS.format("2 * y"))
    assert gives(REFERENCE["logits"], "--plugin", family)


def test_two_users_families_for_one_type_are_ambiguous():
    a, b = (write(f"{name}.toml", 'extends = "llama"\nmodel_types = ["llama"]') for name in "ab")
    refused("plan", LLAMA, "--plugin", a, "--plugin", b, says=["the families a, b all claim"])


def test_shipped_layers_and_families_keep_the_shipped_layers_and_ops():
    assert gives(REFERENCE["logits"], *RIVALS)
    assert matches_reference("gpt2", DATA / "gpt2", "--tp", 2, *RIVALS)


def test_a_users_steps_get_the_users_op_and_what_it_inherits_does_not():
    family = write("mine.toml", 'extends = "llama"\nmodel_types = ["llama"]\n' + STEPS.format("add(y, 0 * y)"))
    assert gives(np.maximum(REFERENCE["logits"], 0), *RIVALS, "--plugin", family)


def test_a_users_family_gets_the_users_layer_with_its_modes():
    head = '[model.modules]\nhead = { kind = "linear", path = "lm_head", in = "hidden", out = "vocab_size" }'
    family = write("mine.toml", f'extends = "llama"\nmodel_types = ["llama"]\n{head}')
    assert gives(3 * REFERENCE["logits"], *RIVALS, "--plugin", family)
    tensors = sw_json("plan", LLAMA, "--tp", 2, *RIVALS, "--plugin", family)["tensors"]
    assert [tensor["spec"] for tensor in tensors if tensor["name"] == "lm_head.weight"] == [[[], [{"axes": ["tp"]}]]]


def test_a_split_folder_gets_the_family_that_the_whole_model_would():
    doubling = 'extends = "llama"\nmodel_types = ["llama"]\n' + STEPS.format("2 * y")
    mine, same_name = (("--plugin", write(f"{name}.toml", doubling)) for name in ("mine", "llama"))
    sw_json("split", LLAMA, "--tp", 2, "-o", "plain")
    assert sw_json("inspect", "plain", *mine)["family"] == "mine"
    assert sw_json("verify", "plain", "--against", LLAMA, *mine)["ok"]
    sw_json("split", LLAMA, "--tp", 2, *same_name, "--family", "shipped:llama", "-o", "chosen")
    assert sw_json("verify", "chosen", *same_name, "--expect", LLAMA / "expected/reference.safetensors")["ok"]
    sw_json("split", LLAMA, "--tp", 2, *mine, "-o", "own")
    assert any("`mine`, which is not loaded" in note for note in sw_json("verify", "own")["notes"])
