"""Models that give a head's result and the states below it. These need no torch."""

import json
from pathlib import Path

import numpy as np
import pytest
from kept import restore
from recipe import recipes
from support import load, refused, save, sw, sw_json

RECIPES = recipes()
RUN = ("--input", "inputs.safetensors", "-o", "result.safetensors", "--force", "--no-sync")


def outputs(*flags):
    sw("forward", "model", *flags, *RUN)
    return load("result.safetensors")


@pytest.mark.parametrize("name", ["vit", "dinov2+classifier", "distilbert", "bart+classifier", "whisper+whole"])
def test_a_reference_needs_only_one_of_the_outputs(name):
    restore(name, RECIPES[name])
    inputs, result = load("inputs.safetensors"), outputs()
    assert sorted(result) == ["last_hidden_state", "logits"]
    for key, value in result.items():
        save("expected.safetensors", inputs | {key: value})
        assert [
            module["path"]
            for module in sw_json("verify", "model", "--tp", 3, "--expect", "expected.safetensors")["modules"]
        ] == [key]
    refused("verify", "model", "--expect", "inputs.safetensors", says=["no tensor `logits`"])


@pytest.mark.parametrize(
    "name", ["vit", "dinov2", "distilbert+classifier", "bart+classifier", "bart+whole", "whisper+whole"]
)
def test_a_config_alone_gives_the_size_of_the_checkpoint(name):
    restore(name, RECIPES[name])
    assert sw_json("inspect", "model/config.json")["parameters"] == sw_json("inspect", "model")["parameters"]


@pytest.mark.parametrize("name", ["bart+classifier", "bart+whole"])
def test_an_encoder_decoder_cannot_generate(name):
    restore(name, RECIPES[name])
    refused("forward", "model", "--generate", 2, *RUN, says=["cannot generate"])


def test_berts_head_for_masked_tokens_is_not_run():
    config = restore("bert", RECIPES["bert"])["config"] | {"is_decoder": False, "architectures": ["BertForMaskedLM"]}
    Path("model/config.json").write_text(json.dumps(config))
    assert list(outputs("--tp", 2)) == ["last_hidden_state"]


def test_whispers_convolutions_may_be_cut():
    restore("whisper+whole", RECIPES["whisper+whole"])
    Path("job.toml").write_text('rule = [{ match = "**.conv1", mode = "col" }, { match = "**.conv2", mode = "row" }]')
    assert np.abs(outputs("--tp", 3, "--config", "job.toml")["logits"] - outputs()["logits"]).max() < 1e-4


def test_a_classifier_of_sounds_gives_its_encoders_states():
    config = restore("whisper+whole", RECIPES["whisper+whole"])["config"]
    tensors = load("model/model.safetensors")
    save(
        "model/model.safetensors",
        {name[6:]: value for name, value in tensors.items() if name.startswith("model.encoder")},
    )
    Path("model/config.json").write_text(json.dumps(config | {"architectures": ["WhisperForAudioClassification"]}))
    assert {key: value.shape for key, value in outputs("--tp", 2).items()} == {"last_hidden_state": (2, 10, 64)}
