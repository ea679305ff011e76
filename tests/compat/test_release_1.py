"""Checkpoints that the first release stored open whole, and its job files and a plugin's source still work."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import BUILD, DATA, all_raw, contents, llama, load, refused, save, sw, sw_json, write

PLUGIN = BUILD / "tests/every_interface.so"
RELEASE = DATA / "release-1"
NORM = "model.norm.weight"


@pytest.fixture(autouse=True)
def in_a_copy(in_empty_folder):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["llama", "experts", "trained"])
def test_a_stored_checkpoint_opens_whole(name):
    stored = f"native/{name}"
    assert "intact" in sw("check", stored).stdout
    sw("merge", stored, "-o", "whole")
    assert all_raw("whole") == all_raw(name)
    sw("reshard", stored, "--fsdp", 5, "-o", "again")
    sw("check", "again", "--against", stored)


def test_stored_checkpoints_keep_their_cuts_files_and_training_state():
    for name in ("llama", "experts"):
        sw("verify", f"native/{name}", "--against", name, "--seq", 4)
        sw("merge", f"native/{name}", "-o", "whole", "--force")
        assert contents("whole")["config.json"] == contents(name)["config.json"]
    sw("reshard", "native/trained", "--format", "dcp", "-o", "dcp")
    sw("merge", "dcp", "--state", "optimizer.state", "-o", "moments")
    assert load("moments/model.safetensors")["fc.weight.exp_avg"].ravel().tolist() == list(range(100, 124))


def test_a_newer_format_is_refused():
    write("native/llama/shardwright.json", '{"format_version": 2, "all else": "has changed"}')
    refused("merge", "native/llama", "-o", "whole", says=["format version 2", "up to version 1", "newer Shardwright"])


def test_the_jobs_run_with_the_plugin():
    sw("run", "jobs/convert.toml")
    assert {dtype for dtype, _, _ in all_raw("out/whole").values()} == {"BF16"}
    steps = sw_json("run", "jobs/extend.toml", "--plugin", PLUGIN)["steps"]
    whole = load("llama/model.safetensors")
    # Nothing overlaps: four times all the layers, forward and back.
    assert steps[2]["result"]["step_time"] == 4 * 3 * (1 + 6 * 10 + 2)
    assert (load("out/renamed/model.safetensors")["table"] == whole["model.embed_tokens.weight"]).all()
    assert Path("out/raw/weights.raw").stat().st_size == sum(tensor.nbytes for tensor in whole.values())
    assert (load("out/negated/model.safetensors")[NORM] == -whole[NORM]).all()
    assert sw_json("run", "jobs/estimate.toml")["steps"][0]["result"]["memory_gib"] == 40


def test_the_plugins_layer_op_adapter_and_encoding():
    tested = sw("plugins", "--test", "--plugin", PLUGIN).stdout
    assert re.search(r"ok +op `twice`", tested) and re.search(r"ok .*`gain`", tested)

    save("adapter/adapter_model.safetensors", {"base_model.unused": np.zeros(1, np.float32)})
    write("adapter/adapter_config.json", json.dumps({"peft_type": "NEGATION", "match": NORM}))
    sw("merge", "llama", "--adapter", "adapter", "-o", "folded", "--plugin", PLUGIN)
    assert (load("folded/model.safetensors")[NORM] == -load("llama/model.safetensors")[NORM]).all()

    name, halves = "model.layers.0.mlp.up_proj.weight", (np.arange(64 * 32) % 256).astype(np.uint8).reshape(64, 32)

    def pack(tensors):
        del tensors[name]
        tensors[name + "_halves"] = halves

    llama("packed", change=pack, quantization_config={"quant_method": "halves"})
    sw("merge", "packed", "--dequantise", "-o", "plain", "--plugin", PLUGIN)
    assert (load("plain/model.safetensors")[name] == halves / 2).all()
