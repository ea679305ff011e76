"""A cast spares the tensors whose rounding changes the model, and never makes a value infinite."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import DATA, all_raw, llama, load, load_raw, refused, same, save, save_raw, sw, write

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
ROUTER = "model.layers.1.mlp.gate.weight"
EXTRA = "model.layers.4.mlp.gate."
FREQUENCIES = "model.layers.0.self_attn.rotary_emb.inv_freq"


def mixture(**config):
    """An f32 GLM-4 MoE with a prediction layer and an old buffer. Returns its tensors."""
    tensors = {
        name: (values.astype("u4") << 16).view("f4") if values.dtype == np.uint16 else values
        for name, values in load(DATA / "glm4_moe/model.safetensors").items()
    }
    close = 7 + np.arange(8, dtype="f4") / 1000
    tensors |= {BIAS: close, EXTRA + "e_score_correction_bias": close, EXTRA + "weight": tensors[ROUTER] / 3}
    tensors |= {FREQUENCIES: np.array([1, 0.1], "f4"), ROUTER: tensors[ROUTER] / 3}
    save("model/model.safetensors", tensors)
    write("model/config.json", json.dumps(json.loads((DATA / "glm4_moe/config.json").read_text()) | config))
    return tensors


def left_f32(folder):
    return {name for name, (dtype, _, _) in all_raw(folder).items() if dtype == "F32"}


def routers_in(tensors):
    return {name for name in tensors if ".mlp.gate." in name}


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_routers_and_frequencies_keep_their_values(dtype, is_cut):
    tensors = mixture()
    if is_cut:
        sw("split", "model", "--tp", 2, "--ep", 2, "--dtype", dtype, "-o", "ranks", "--no-sync")
    sw("merge", *(["ranks"] if is_cut else ["model", "--dtype", dtype]), "-o", "out", "--no-sync")
    assert left_f32("out") == routers_in(tensors) | {FREQUENCIES}
    assert all(same(load("out/model.safetensors")[name], tensors[name]) for name in left_f32("out"))


def test_a_routing_bias_is_known_by_its_name_under_no_family():
    tensors = mixture(model_type="novel")
    sw("merge", "model", "--dtype", "bf16", "-o", "out", "--no-sync")
    assert left_f32("out") == {name for name in tensors if name.endswith(("correction_bias", "inv_freq"))}


def test_a_layer_spares_its_parameter_under_any_name():
    tensors = {name.replace("e_score_correction_bias", "nudge"): t for name, t in mixture(model_type="mine").items()}
    save("model/model.safetensors", tensors)
    family = 'extends = "glm4_moe"\nblocks.decoder.modules.moe.names.correction = "nudge"\n'
    write("mine.toml", family + 'keep_precision."model.norm.weight" = true')
    sw("merge", "model", "--plugin", "mine.toml", "--dtype", "bf16", "-o", "out", "--no-sync")
    assert {"model.layers.1.mlp.gate.nudge", "model.norm.weight"} <= left_f32("out")


@pytest.mark.parametrize(
    ("match", "rounds"),
    [("**", False), ("model.layers.1", False), ("**.mlp.**", False), ("**.e_score_correction_bias", True)],
)
def test_the_cast_mutator_rounds_a_bias_only_if_its_match_names_it(match, rounds):
    mixture()
    write("job.toml", f'[[mutator]]\nname = "cast"\ndtype = "bf16"\nmatch = "{match}"')
    sw("merge", "model", "--config", "job.toml", "-o", "out", "--no-sync")
    assert (BIAS not in left_f32("out")) == rounds
    assert ("model.layers.1.mlp.shared_experts.up_proj.weight" in left_f32("out")) == rounds


def test_a_small_f32_tensor_among_16_bit_ones_stays():
    halves = {f"layers.{i}.weight": np.ones((64, 64), "f2") for i in range(3)}
    singles = {"gain": np.full(64, 0.1, "f4"), "router": np.ones((4, 64), "f4"), "large": np.ones((64, 64), "f4")}
    save("mixed/model.safetensors", halves | singles)
    sw("merge", "mixed", "--dtype", "bf16", "-o", "out", "--no-sync")
    assert left_f32("out") == {"gain", "router"}
    save("plain/model.safetensors", singles)
    sw("merge", "plain", "--dtype", "bf16", "-o", "all", "--no-sync")
    assert not left_f32("all")


def test_widening_spares_nothing():
    sw("merge", DATA / "glm4_moe", "--dtype", "f32", "-o", "out", "--no-sync")
    assert left_f32("out") == all_raw(DATA / "glm4_moe").keys()


@pytest.mark.parametrize(("dtype", "value", "remedy"), [("f16", -65520, "bf16"), ("bf16", 3.4e38, "f32")])
@pytest.mark.parametrize("command", [["merge"], ["split", "--tp", 2], ["split", "--tp", 2, "--format", "megatron"]])
def test_a_value_that_would_become_infinite_is_an_error(command, dtype, value, remedy):
    name = "model.layers.1.self_attn.k_proj.weight"
    llama(change=lambda tensors: tensors[name].put(37, value))
    refused(*command, "model", "--dtype", dtype, "-o", "out", says=[name, "infinite", f"--dtype {remedy}"])
    assert [path.name for path in Path().iterdir()] == ["model"]
    sw(*command, "model", "--dtype", remedy, "-o", "out", "--no-sync")


def test_a_fold_that_overflows_the_weights_own_dtype_is_an_error():
    sw("merge", DATA / "llama", "--dtype", "f16", "-o", "base", "--no-sync")
    shutil.copytree(DATA / "llama_lora", "adapter")
    entries = load_raw("adapter/adapter_model.safetensors")
    name = next(name for name in entries if name.endswith("0.self_attn.q_proj.lora_B.weight"))
    entries[name] = ("F32", entries[name][1], np.full(entries[name][1], 1e7, "f4").tobytes())
    save_raw("adapter/adapter_model.safetensors", entries)
    fold = ["merge", "base", "--adapter", "adapter", "-o", "out", "--no-sync"]
    refused(*fold, says=["model.layers.0.self_attn.q_proj.weight", "infinite", "--dtype bf16"])
    assert not Path("out").exists()
    sw(*fold, "--dtype", "bf16")
