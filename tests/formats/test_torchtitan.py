"""torchtitan's models, against its own CheckpointManager and its adapters to Hugging Face's names."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from judging import judge, merged, written_by
from support import all_raw, load, refused, same, sw, write

KEPT = ["qwen3_moe", "gpt_oss", "deepseek_v3"]
ALL = [*KEPT, "llama", "qwen3", "deepseek_v3_lite", "deepseek_v4", "kimi_k25", "qwen3_5_text", "qwen3_5_moe",
       "muse_glimmer"]  # fmt: skip
TITAN = ("--format", "dcp", "--output-names", "torchtitan", "--no-sync")

each_model = pytest.mark.parametrize("age, name", [("kept", name) for name in KEPT] + [("fresh", name) for name in ALL])


def as_saved(name, adapted):
    """Where the adapter departs from save_pretrained: it leaves Qwen3.5's experts stacked, and writes ids as floats."""
    tensors = {}
    for key, value in load(adapted / "model.safetensors").items():
        experts, _, stack = key.rpartition(".")
        if name == "qwen3_5_moe" and experts.endswith(".experts"):
            roles = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else ["down_proj"]
            for number, expert in enumerate(value):
                parts = zip(roles, np.split(expert, len(roles)), strict=True)
                tensors |= {f"{experts}.{number}.{role}.weight": part for role, part in parts}
        else:
            tensors[key] = value.astype(np.int64) if stack == "tid2eid" else value
    return tensors


@each_model
def test_its_checkpoint_merges_to_what_its_adapter_gives(age, name):
    run = written_by("torchtitan", age) / name
    merged(run / "checkpoint", "--base", run / "adapted")
    found, expected = load("merged/model.safetensors"), as_saved(name, run / "adapted")
    assert found.keys() == expected.keys()
    assert [key for key in expected if not same(found[key], expected[key])] == []
    sw("check", "merged", "--against", run / "checkpoint", "--base", run / "adapted")


@pytest.mark.parametrize("name", KEPT)
def test_we_write_the_tensors_that_it_saved(name):
    run = written_by("torchtitan") / name
    sw("split", run / "adapted", "--tp", 2, "--ep", 2, "--fsdp", 3, *TITAN, "-o", "ours")
    assert merged("ours", "--names", "stored")[0] == merged(run / "checkpoint", "--names", "stored")[0]


def test_it_loads_what_we_write():
    runs = written_by("torchtitan", "fresh")
    for name in ALL:
        experts = ["--ep", 2] * any("experts" in key for key in all_raw(runs / name / "adapted"))
        sw("split", runs / name / "adapted", "--tp", 2, "--fsdp", 3, *experts, *TITAN, "-o", f"ours/{name}")
    judge("torchtitan", "load", "ours")
    assert json.loads(Path("ours/wrong.json").read_text()) == {name: [] for name in ALL}


def test_it_is_given_the_biases_that_deepseek_v4s_release_lacks():
    adapted = written_by("torchtitan", "fresh") / "deepseek_v4/adapted"
    sw("merge", adapted, "--drop", "layers.0.ffn.gate.bias", *TITAN, "-o", "ours")
    stored, _ = merged("ours", "--names", "stored")
    assert stored["layers.0.feed_forward.expert_bias_E"] == ("F32", (4,), bytes(16))


def with_keys(name, **keys):
    shutil.copytree(written_by("torchtitan") / name / "adapted", "model")
    write("model/config.json", json.dumps(json.loads(Path("model/config.json").read_text()) | keys))


def test_a_model_that_it_would_compute_otherwise_is_refused():
    with_keys("deepseek_v3", rope_interleave=False)
    refused("merge", "model", *TITAN, "-o", "out", says=["rope_interleave"])


def test_a_base_of_a_type_that_it_lacks_is_refused():
    with_keys("qwen3_moe", model_type="olmoe")
    run = written_by("torchtitan") / "qwen3_moe/checkpoint"
    refused("merge", run, "--base", "model", "-o", "out", says=["model types other than", "--names stored"])
