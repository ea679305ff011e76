"""A model as transformers holds it in memory, and as it saves it. These need no torch."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from kept import digest, restore
from recipe import recipes
from support import all_raw, distinct, load, refused, save, save_raw, sw, sw_json, write

RECIPES = recipes()
STACK = "model.layers.0.mlp.experts"
QUICKLY = ("--no-sync", "--force")


def trained(model_type):
    """`model` is a folder with the tensors that are in memory, and `run` a trainer's checkpoint of them."""
    kept = restore(model_type, RECIPES[model_type])
    sw("merge", "model", "--format", "dcp", "-o", "run", *QUICKLY)
    return kept


def merged(model, *flags):
    sw("merge", model, *flags, "-o", "merged", *QUICKLY)
    return all_raw("merged")


def edited(folder, change, **keys):
    tensors = load(f"{folder}/model.safetensors")
    change(tensors)
    save("edited/model.safetensors", {name: np.ascontiguousarray(value) for name, value in tensors.items()})
    write("edited/config.json", json.dumps(json.loads(Path(folder, "config.json").read_text()) | keys))
    return "edited"


@pytest.mark.parametrize(
    "model_type",
    ["mixtral", "qwen3_moe", "nemotron_h", "granitemoe", "deepseek_v4", "kimi_linear", "kimi_k25", "sarvam_moe",
     "llava", "qwen2_vl", "gpt_neox"],
)  # fmt: skip
def test_a_trainers_checkpoint_merges_to_what_transformers_saved(model_type):
    kept = trained(model_type)
    account = sw_json("merge", "run", "-o", "saved", *QUICKLY)["account"]
    assert digest("saved") == kept["saved"]
    assert {entry["name"] for entry in account["changed"]} >= kept["shapes"].keys() - all_raw("saved").keys()
    sw("check", "saved", "--against", "model")
    sw("check", "model", "--against", "saved")
    sw("merge", "saved", "--format", "dcp", "--output-names", "transformers", "-o", "held", *QUICKLY)
    assert merged("held", "--names", "stored").items() >= all_raw("model").items()


def test_a_split_is_saved_alike_and_a_folder_keeps_its_layout():
    kept = trained("mixtral")
    sw("split", "run", "--tp", 2, "--ep", 2, "-o", "ranks", *QUICKLY)
    merged("ranks")
    assert digest("merged") == kept["saved"]
    for ours, theirs in (("ranks", "run"), ("model", "merged")):
        sw("verify", ours, "--against", theirs)
    assert merged("model") == all_raw("model")
    sw("reshard", "run", "--fsdp", 2, "--format", "dcp", "-o", "resumed", *QUICKLY)
    assert merged("resumed", "--names", "stored") == all_raw("model")


def swap_gate_and_up(tensors):
    tensors[f"{STACK}.gate_up_proj"] = np.concatenate(np.split(tensors[f"{STACK}.gate_up_proj"], 2, 1)[::-1], 1)


def permute_experts(tensors):
    tensors[f"{STACK}.down_proj"] = tensors[f"{STACK}.down_proj"][[1, 0, *range(2, 8)]]


def lose_last_expert(tensors):
    for name in ("gate_up_proj", "down_proj"):
        tensors[f"{STACK}.{name}"] = tensors[f"{STACK}.{name}"][:-1]


@pytest.mark.parametrize("fault", [swap_gate_and_up, permute_experts, lose_last_expert])
def test_check_finds_a_fault_across_layouts(fault):
    trained("qwen3_moe")
    merged("run")
    for pair in ((edited("model", fault), "merged"), ("merged", "edited")):
        problems = sw_json("check", pair[0], "--against", pair[1], status=1)["problems"]
        assert problems and all(STACK in problem for problem in problems)


@pytest.mark.parametrize("model_type, block", [("gpt_oss", "mlp"), ("llama4_text", "feed_forward")])
def test_experts_one_by_one_become_transposed_stacks(model_type, block):
    def unstack(tensors):
        for name in [name for name in tensors if f"{block}.experts." in name]:
            experts, _, stack = name.rpartition(".")
            leaf = "bias" if stack.endswith("_bias") else "weight"
            for number, expert in enumerate(tensors.pop(name)):
                parts = {"down_proj": expert.T}
                if stack.startswith("gate_up"):
                    gate, up = (expert.T[::2], expert.T[1::2]) if model_type == "gpt_oss" else np.split(expert.T, 2)
                    parts = {"gate_proj": gate, "up_proj": up}
                tensors |= {f"{experts}.{number}.{role}.{leaf}": part for role, part in parts.items()}

    restore(model_type, RECIPES[model_type])
    sw("merge", edited("model", unstack), "--format", "dcp", "-o", "run", *QUICKLY)
    assert merged("run") == all_raw("model")
    sw("check", "edited", "--against", "model")


def test_qwen3_vls_released_stacks_are_transposed():
    restore("qwen3_vl_moe", RECIPES["qwen3_vl_moe"])
    edited("model", lambda all_: all_.update({k: v.swapaxes(1, 2) for k, v in all_.items() if ".experts." in k}))
    sw("check", "edited", "--against", "model")
    sw("check", "model", "--against", "edited")


def test_an_unknown_type_is_compared_across_layouts_and_saved_as_it_is():
    trained("mixtral")
    merged("run")
    shutil.move(edited("merged", len, model_type="novel"), "apart")
    sw("check", edited("model", len, model_type="novel"), "--against", "apart")
    sw("merge", "edited", "--format", "dcp", "-o", "run", *QUICKLY)
    assert merged("run") == all_raw("model")


def test_block_scales_follow_their_experts():
    scales = distinct({"gate_up_proj_scale_inv": (2, 4, 2), "down_proj_scale_inv": (2, 2, 2)})
    codes = {"gate_up_proj": (2, 8, 4), "down_proj": (2, 4, 4)}
    entries = {name: ("F32", value.shape, value.tobytes()) for name, value in scales.items()}
    entries |= {name: ("F8_E4M3", shape, bytes(range(np.prod(shape)))) for name, shape in codes.items()}
    save_raw("model/model.safetensors", {f"{STACK}.{name}": entry for name, entry in entries.items()})
    scheme = {"quant_method": "fp8", "weight_block_size": [2, 2]}
    write("model/config.json", json.dumps({"model_type": "qwen3_omni_moe", "quantization_config": scheme}))
    sw("merge", "model", "--format", "dcp", "-o", "run", *QUICKLY)
    found = merged("run")
    assert found[f"{STACK}.1.up_proj.weight"] == ("F8_E4M3", (4, 4), bytes(range(48, 64)))
    assert found[f"{STACK}.1.up_proj.weight_scale_inv"][2] == scales["gate_up_proj_scale_inv"][1, 2:].tobytes()
    assert len(found) == 12


def test_a_plugin_can_describe_a_type():
    save("model/model.safetensors", distinct({"body.0.mix.weight": (2, 2)}))
    write("model/config.json", '{"model_type": "novel"}')
    sw("merge", "model", "--format", "dcp", "-o", "run", *QUICKLY)
    table = write("novel.conventions.toml", '[arrangements.types.novel]\nrenames = [["^h.*.attn", "^body.*.mix"]]')
    assert list(merged("run", "--plugin", table)) == ["h.0.attn.weight"]
    write(table, '[arrangements.types.novel]\nrenames = [["^h.*.attn", "^body"]]')
    refused("merge", "run", "--plugin", table, "-o", "out", says=["the same holes", "novel.conventions.toml:2"])


def test_training_state_keeps_the_trainers_names_or_follows_its_parameter(peers):
    import torch
    import torch.distributed.checkpoint as dcp
    import transformers
    from torch.distributed.checkpoint.state_dict import get_state_dict

    restore("qwen3_moe", RECIPES["qwen3_moe"])
    config = transformers.AutoConfig.from_pretrained("model")
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.arange(3, 35).view(2, 16)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id="run", no_dist=True)
    model.save_pretrained("saved")

    sw("split", "run", "--base", "saved", "--tp", 2, "--ep", 2, "-o", "ranks", *QUICKLY)
    assert merged("ranks") == all_raw("saved")
    sw("reshard", "ranks", "--format", "dcp", "-o", "resumed", *QUICKLY)
    keys = [dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.keys() for folder in ("run", "resumed")]
    assert keys[0] == keys[1]

    sw("reshard", "ranks", "--format", "dcp", "--output-names", "torchtitan", "-o", "titan", *QUICKLY)
    sw("check", "titan", "--against", "ranks")
    expected = moments["state"][f"{STACK}.gate_up_proj"]["exp_avg"].unflatten(1, (2, -1))
    name = "optimizer.state.layers.0.feed_forward.routed_experts.w13.weight.exp_avg"
    found = {name: torch.empty_like(expected)}
    dcp.load(found, checkpoint_id="titan", no_dist=True)
    assert expected.any() and torch.equal(found[name], expected)
