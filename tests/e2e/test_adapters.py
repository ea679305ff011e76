"""A LoRA adapter that PEFT wrote: cut to match its base, run beside it, and folded in."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import DATA, all_raw, distance, load, merges_to, ranks, refused, same, save, shared, sw, write

BASE, ADAPTER = DATA / "llama", DATA / "llama_lora"
LAYER = "base_model.model.model.layers.0."


def edited(config=None, change=None):
    shutil.copytree(ADAPTER, "adapter")
    settings = json.loads((ADAPTER / "adapter_config.json").read_text()) | {"base_model_name_or_path": str(BASE)}
    write("adapter/adapter_config.json", json.dumps(settings | (config or {})))
    tensors = load(ADAPTER / "adapter_model.safetensors")
    if change:
        change(tensors)
    save("adapter/adapter_model.safetensors", tensors)
    return "adapter"


def test_it_is_cut_to_match_its_base():
    whole = load(ADAPTER / "adapter_model.safetensors")
    sw("split", ADAPTER, "--tp", 4, "-o", "out")
    last = ranks("out")[3]
    assert last.keys() == whole.keys()
    for name, part in {
        "self_attn.q_proj.lora_A": np.s_[:],
        "self_attn.q_proj.lora_B": np.s_[48:],
        "self_attn.k_proj.lora_B": np.s_[8:],
        "self_attn.o_proj.lora_A": np.s_[:, 48:],
        "self_attn.o_proj.lora_B": np.s_[:],
    }.items():
        assert same(last[f"{LAYER}{name}.weight"], whole[f"{LAYER}{name}.weight"][part])
    assert merges_to("out", ADAPTER)
    assert sorted(path.name for path in Path("merged").glob("adapter*")) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]


@pytest.mark.parametrize("tp", range(1, 9))
@pytest.mark.parametrize("where", ["own", "zoo"])
def test_it_runs_beside_its_base(where, tp):
    adapter = ADAPTER if where == "own" else shared("zoo/tiny/llama_lora")
    sw("split", adapter, "--tp", tp, "--pp", 1 + tp % 2, "-o", "out", "--no-sync")
    assert distance("out", adapter, "--base", BASE) < 1e-4
    assert merges_to("out", adapter)


def test_a_split_base_takes_an_adapter_in_any_layout():
    sw("split", BASE, "--tp", 3, "--pp", 2, "-o", "base")
    sw("split", ADAPTER, "--tp", 2, "-o", "two")
    assert distance("base", ADAPTER, "--adapter", "two") < 1e-4
    assert distance(ADAPTER, ADAPTER, "--tp", 2, "--sequence-parallel") < 1e-4
    sw("verify", "base", "--adapter", "two", "--against", BASE)
    sw("verify", "two", "--base", BASE, "--against", ADAPTER)


def test_a_split_adapter_is_resharded_without_its_base():
    sw("split", ADAPTER, "--tp", 2, "-o", "two")
    assert "--base" in sw("reshard", "two", "--tp", 4, "-o", "four").stderr
    sw("split", ADAPTER, "--tp", 4, "-o", "direct")
    assert all(
        a.keys() == b.keys() and all(same(a[k], b[k]) for k in a)
        for a, b in zip(ranks("four"), ranks("direct"), strict=True)
    )
    refused("verify", "four", says=["base model", "--base MODEL"])


@pytest.mark.parametrize("command", [["merge"], ["split", "--tp", 3, "--pp", 2]])
def test_it_is_folded_in_while_writing(command):
    sw(*command, BASE, "--adapter", ADAPTER, "--dtype", "f32", "-o", "exact")
    assert distance("exact", ADAPTER) < 1e-4
    sw(*command, BASE, "--adapter", ADAPTER, "-o", "rounded")
    sw("verify", "rounded", "--against", ADAPTER)
    sw("merge", "exact", "--dtype", "bf16", "-o", "late")
    assert merges_to("rounded", "late")
    assert {name: entry[:2] for name, entry in all_raw("late").items()} == {
        name: entry[:2] for name, entry in all_raw(BASE).items()
    }


def test_neither_source_is_overwritten():
    shutil.copytree(BASE, "base")
    refused("merge", "base", "--adapter", edited(), "-o", "adapter", "--force", says=["the source"])
    refused("split", "adapter", "--base", "base", "-o", "base", "--force", says=["the source"])


def test_later_steps_compare_a_fold_with_the_adapter():
    write("job.toml", f'model = "{BASE}"\nadapter = "{ADAPTER}"\nsteps = ["split", "check", "verify"]\n')
    sw("run", "job.toml", "--tp", 2, "-o", "out")
    write("job.toml", f'model = "{ADAPTER}"\nsteps = ["split", "check", "verify"]\n')
    sw("run", "job.toml", "--tp", 2, "-o", "alone")


@pytest.mark.parametrize(
    ("config", "change", "says"),
    [
        ({"use_dora": True}, None, ["use_dora"]),
        ({"peft_type": "IA3"}, None, ["ia3", "lora"]),
        ({"base_model_name_or_path": None}, None, ["--base MODEL"]),
        (None, lambda t: t.pop(LAYER + "mlp.up_proj.lora_B.weight"), ["up_proj.lora_A", "pair"]),
        (None, lambda t: t.update({LAYER + "mlp.up_proj.lora_B.weight": np.ones((7, 4), "f4")}), ["[7,4]", "[96,4]"]),
        (None, lambda t: t.update({LAYER + "other.weight": np.ones(2, "f4")}), ["other.weight", "no module"]),
    ],
)
def test_what_does_not_fit_is_refused(config, change, says):
    refused("split", edited(config, change), "--tp", 2, "-o", "out", says=says)
