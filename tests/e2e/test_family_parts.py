"""Bare parameters, inputs that are no ids, and modules with no path. The references are transformers' and numpy's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import DATA, distance, load, merges_to, ranks, refused, same, save, sw, sw_json, write

FAMILIES = DATA / "families"
PLUGIN = ("--plugin", FAMILIES)
OPT, DINOV2 = FAMILIES / "opt", FAMILIES / "dinov2"


def split(model, *flags):
    done = sw("split", model, *PLUGIN, *flags, "-o", "out", "--no-sync", "--force")
    assert "does not know" not in done.stderr
    return ranks("out")


@pytest.mark.parametrize("model", [OPT, DINOV2], ids=["opt", "dinov2"])
@pytest.mark.parametrize("layout", [("--tp", 3, "--pp", 2), ("--tp", 2, "--fsdp", 2)], ids=["pp", "fsdp"])
def test_the_ranks_compute_what_transformers_does(model, layout):
    split(model, *layout)
    assert distance("out", model, *PLUGIN) < 1e-4
    sw("verify", "out", *PLUGIN, "--against", model, "--seq", 6)
    sw("verify", "out", *PLUGIN, "--expect", model / "expected/reference.safetensors")
    assert merges_to("out", model)


def test_an_mlp_with_no_path_is_cut_as_one_and_keeps_the_checkpoints_names():
    whole = load(OPT / "model.safetensors")
    name = "model.decoder.layers.1.fc{}.weight".format
    for rank, shard in enumerate(split(OPT, "--tp", 2)):
        assert shard.keys() == whole.keys()
        assert same(shard[name(1)], np.split(whole[name(1)], 2, 0)[rank])
        assert same(shard[name(2)], np.split(whole[name(2)], 2, 1)[rank])
    plan = sw_json("plan", OPT, *PLUGIN, "--tp", 2)
    assert plan["ties"] == {"lm_head.weight": "model.decoder.embed_tokens.weight"}
    assert [one["kind"] for one in plan["collectives"] if ".layers.1" in one["module"]] == ["all_reduce"] * 2


@pytest.mark.parametrize(
    "job",
    [
        'patterns.mlp = "hidden"',
        '[[rule]]\nmatch = "**.(mlp)"\nmode = "hidden"',
        '[[rule]]\nmatch = "**.fc1"\nmode = "row"',
    ],
)
def test_a_job_reaches_a_module_with_no_path_and_its_parts(job):
    shards = split(OPT, "--tp", 2, "--config", write("job.toml", job))
    assert shards[0]["model.decoder.layers.0.fc1.weight"].shape == (48, 16)
    assert distance("out", OPT, *PLUGIN) < 1e-4


def test_an_adapter_finds_the_parts_of_a_module_with_no_path():
    adapter = FAMILIES / "opt_lora"
    assert distance(OPT, adapter, *PLUGIN, "--adapter", adapter, "--tp", 2) < 1e-4


def test_bare_parameters_go_with_their_stage_and_a_rule_cuts_them():
    whole = load(DINOV2 / "model.safetensors")
    job = '[[rule]]\nmatch = "**.lambda1"\ndim = "hidden"\n[[rule]]\nmatch = "**.projection"\ndim = 0'
    shards = split(DINOV2, "--tp", 2, "--pp", 2, "--config", write("job.toml", job))
    scale, kernel = "encoder.layer.1.layer_scale2.lambda1", "embeddings.patch_embeddings.projection.weight"
    assert [("embeddings.cls_token" in shard, scale in shard) for shard in shards[::2]] == [
        (True, False),
        (False, True),
    ]
    assert same(shards[3][scale], whole[scale][16:]) and same(shards[1][kernel], whole[kernel][16:])
    assert distance("out", DINOV2, *PLUGIN) < 1e-4


def test_a_config_alone_gives_the_bare_parameters():
    planned = sw_json("plan", DINOV2 / "config.json", *PLUGIN, "--tp", 2)
    stored = {name: list(tensor.shape) for name, tensor in load(DINOV2 / "model.safetensors").items()}
    del stored["embeddings.mask_token"]
    assert {tensor["name"]: tensor["shape"] for tensor in planned["tensors"]} == stored
    assert planned["collectives"][0]["shape"] == [1, 10, 32]


def test_a_bare_parameter_that_is_missing_or_misshapen_is_named():
    tensors = load(DINOV2 / "model.safetensors")
    del tensors["encoder.layer.0.layer_scale1.lambda1"]
    save("model/model.safetensors", tensors | {"embeddings.cls_token": np.zeros((1, 32), np.float32)})
    shutil.copy(DINOV2 / "config.json", "model")
    says = ["missing: encoder.layer.0.layer_scale1.lambda1", "cls_token has the shape [1, 32], not [1, 1, 32]"]
    refused("plan", "model", *PLUGIN, says=says)


@pytest.mark.parametrize(
    "pixels, says",
    [
        (np.zeros((2, 3, 12, 8), np.float32), ["has the shape [2, 3, 12, 8]", "[batch, 3, 12, 12]"]),
        (np.zeros((2, 12), np.float32), ["[batch, 3, 12, 12]"]),
        (np.zeros((2, 3, 12, 12), np.uint8), ["pixel_values holds integers"]),
    ],
)
def test_wrong_pixels_are_refused(pixels, says):
    file = save("in.safetensors", {"pixel_values": pixels})
    refused("forward", DINOV2, *PLUGIN, "--input", file, "-o", "result.safetensors", says=says)


def test_pixels_cannot_be_fed_back():
    file = DINOV2 / "expected/reference.safetensors"
    says = ["cannot generate", "pixel_values is not ids"]
    refused("forward", DINOV2, *PLUGIN, "--input", file, "--generate", 2, "-o", "result.safetensors", says=says)
    refused("verify", DINOV2, *PLUGIN, "--generate", 2, says=says)


SIGNAL = """
[inputs]
frames = { float = true, shape = ["batch", "seq", "bands"], max_length = 9 }
codes = { vocab = 5, shape = ["batch", "seq", 2], default = 1 }
level = { float = true, shape = ["hidden"], default = 0.5 }

[model]
inputs = ["frames", "codes", "level"]
outputs = ["y"]
steps = ["y = (project(frames) + reduce_sum(table(codes), axis = [2])) * gain + level"]
parameters.gain = { shape = [] }
modules.project = { kind = "linear", path = "", names.weight = "mix", in = "bands", out = "hidden" }
modules.table = { kind = "embedding", vocab = 5, hidden = "hidden" }
"""


@pytest.fixture
def signal():
    random = np.random.default_rng(0)
    shapes = {"mix": (6, 3), "table.weight": (5, 6), "gain": ()}
    weights = {name: np.asarray(random.normal(size=shape), np.float32) for name, shape in shapes.items()}
    save("model/model.safetensors", weights)
    write("model/config.json", json.dumps({"model_type": "signal", "bands": 3, "hidden": 6}))
    write("signal.toml", SIGNAL)
    inputs = {"frames": random.normal(size=(2, 4, 3)), "codes": random.integers(5, size=(2, 4, 2))}
    return weights, inputs | {"level": random.normal(size=6).astype(np.float16)}


def forward(inputs, **options):
    flags = ("--plugin", "signal.toml", "--tp", 2, "--cp", 2, "--input", save("in.safetensors", inputs))
    return sw("forward", "model", *flags, "-o", "result.safetensors", "--force", "--no-sync", **options)


@pytest.mark.parametrize("given", [("frames", "codes", "level"), ("frames",)])
def test_inputs_of_any_shape_against_numpy(signal, given):
    weights, inputs = signal
    forward({name: inputs[name] for name in given})
    codes, level = (inputs["codes"], inputs["level"]) if "codes" in given else (np.ones((2, 4, 2), int), 0.5)
    expected = (inputs["frames"] @ weights["mix"].T + weights["table.weight"][codes].sum(2)) * weights["gain"] + level
    assert np.abs(load("result.safetensors")["y"] - expected).max() < 1e-5


def test_made_up_inputs_and_the_limits_of_given_ones(signal):
    _, inputs = signal
    assert sw_json("verify", "model", "--plugin", "signal.toml", "--tp", 3)["ok"]
    assert "sequence of 10 tokens" in forward({"frames": np.zeros((1, 10, 3))}, status=2).stderr
    inputs["codes"][1, 2, 0] = 5
    assert "codes[1, 2, 0] is 5" in forward(inputs, status=2).stderr


@pytest.mark.parametrize(
    "old, new, says",
    [
        ("parameters.gain", "parameters.table", ["`table` is both a module and a parameter"]),
        ("shape = [] }", 'shape = [], path = "" }', ["the parameter `gain` needs a path"]),
        ("shape = [] }", "shap = [] }", ["did you mean `shape`?"]),
        ("vocab = 5, shape", "vocab = 5, float = true, shape", ["an input of floats has no `vocab`"]),
    ],
)
def test_mistakes_in_the_family(signal, old, new, says):
    write("signal.toml", Path("signal.toml").read_text().replace(old, new))
    refused("plan", "model", "--plugin", "signal.toml", says=[*says, "signal.toml:"])
