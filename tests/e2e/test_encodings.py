"""Quantised weights are cut without unpacking, and compute what their values do."""

import json
from pathlib import Path

import numpy as np
import pytest
from quantise import quantise, resized
from support import (
    DATA,
    all_raw,
    llama,
    load,
    logits,
    merges_to,
    one_in,
    plant,
    ranks,
    refused,
    same,
    save_raw,
    sw,
    sw_json,
    write,
)

IDS = np.arange(24).reshape(2, 12) * 5 % 61
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
BLOCK = {"quant_method": "fp8", "weight_block_size": [32, 32]}
CHANNEL = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}},
}
DOWN, UP = "model.layers.0.mlp.down_proj.", "model.layers.0.mlp.up_proj."


def is_projection(name):
    return name.endswith("proj.weight")


def packed_llama(quantization, packs=is_projection, **sizes):
    sizes = {"layers": 2, "hidden": 64, "heads": 8, "kv_heads": 4, "head_dim": 16, "width": 160, "bias": True} | sizes
    shapes = {name: tensor.shape for name, tensor in llama("shapes", **sizes).items()}
    quantise(shapes, json.loads(Path("shapes/config.json").read_text()), quantization, packs)


def computes_the_same(*layouts):
    expected, source = logits("plain", IDS), "packed"
    for number, layout in enumerate(layouts):
        sw("reshard", source, *layout, "-o", f"out{number}", "--no-sync")
        source = f"out{number}"
        assert np.abs(logits(source, IDS) - expected).max() < 1e-4, layout
    assert merges_to(source, "packed")
    sw("merge", source, "--dequantise", "-o", "unpacked", "--no-sync")
    assert all_raw("unpacked") == all_raw("plain")
    assert json.loads(Path("unpacked/config.json").read_text()) == json.loads(Path("plain/config.json").read_text())


@pytest.mark.parametrize(
    ("quantization", "most", "sizes"),
    one_in(
        3,
        [
            (GPTQ, 4, {}),
            (GPTQ | {"desc_act": True}, 4, {}),
            (GPTQ | {"group_size": -1}, 8, {}),
            (GPTQ | {"bits": 2, "checkpoint_format": "gptq_v2"}, 4, {}),
            (GPTQ | {"bits": 3}, 2, {}),
            (GPTQ | {"bits": 8, "group_size": 64}, 2, {}),
            (AWQ, 4, {"kv_heads": 1}),
            (BLOCK, 2, {}),
            (BLOCK, 3, {"heads": 5, "kv_heads": 5, "width": 72, "hidden": 40}),
            (BLOCK | {"weight_block_size": [16, 32]}, 4, {}),
            (CHANNEL, 8, {}),
            ({"quant_method": "fbgemm_fp8"}, 8, {}),
            ({"quant_method": "fp8"}, 8, {}),
        ],
    ),
)
def test_every_tp_that_the_groups_allow(quantization, most, sizes):
    packed_llama(quantization, **sizes)
    computes_the_same(["--tp", most], ["--tp", 2, "--fsdp", 2], ["--tp", min(3, most), "--pp", 2])
    refused("split", "packed", "--tp", most + 1, "-o", "more", says=["self_attn", "works: tp = 1"])
    assert not Path("more").exists()


def test_cuts_fall_on_group_edges():
    """Report 13."""
    packed_llama(GPTQ | {"group_size": 128}, hidden=256, heads=4, kv_heads=2, head_dim=64, width=384, bias=False)
    assert "uneven" in sw("split", "packed", "--tp", 2, "-o", "out").stderr
    whole = load("packed/model.safetensors")
    for held, (a, b) in zip(ranks("out"), [(0, 256), (256, 384)], strict=True):
        assert same(held[DOWN + "qweight"], whole[DOWN + "qweight"][a // 8 : b // 8])
        assert same(held[DOWN + "scales"], whole[DOWN + "scales"][a // 128 : b // 128])
        assert same(held[DOWN + "qzeros"], whole[DOWN + "qzeros"][a // 128 : b // 128])
        assert same(held[DOWN + "g_idx"], whole[DOWN + "g_idx"][a:b])
        assert same(held[UP + "qweight"], whole[UP + "qweight"][:, a:b])
        assert same(held[UP + "qzeros"], whole[UP + "qzeros"][:, a // 8 : b // 8])
        assert same(held[UP + "g_idx"], whole[UP + "g_idx"])
    refused("split", "packed", "--tp", 4, "-o", "four", says=["q_proj.qweight", "2 groups", "tp = 1, 2"])
    assert sw_json("plan", "packed")["even_tp"] == [1]


def test_activation_order_repeats_the_scales():
    packed_llama(GPTQ | {"desc_act": True})
    sw("split", "packed", "--tp", 2, "-o", "out")
    whole, second = load("packed/model.safetensors"), ranks("out")[1]
    assert all(same(second[DOWN + name], whole[DOWN + name]) for name in ("scales", "qzeros"))
    assert same(second[DOWN + "g_idx"], whole[DOWN + "g_idx"][96:])


def test_plain_weights_beside_quantised_ones_share_their_cut():
    packed_llama(GPTQ, packs=lambda name: name.endswith("down_proj.weight"))
    computes_the_same(["--tp", 2])
    assert [held[UP + "weight"].shape[0] for held in ranks("out0")] == [96, 64]


def test_fused_weights():
    shapes = {
        name: tensor.shape for name, tensor in llama("shapes", hidden=64, heads=8, kv_heads=2, head_dim=16).items()
    }
    for name in [name for name in shapes if name.endswith(("q_proj.weight", "gate_proj.weight"))]:
        is_attention = "q_proj" in name
        for part in ("q", "k", "v") if is_attention else ("gate", "up"):
            del shapes[name.rsplit(".", 2)[0] + f".{part}_proj.weight"]
        shapes[name.replace("q_proj", "qkv_proj").replace("gate_", "gate_up_")] = (192 if is_attention else 128, 64)
    config = json.loads(Path("shapes/config.json").read_text()) | {"model_type": "phi3"}
    quantise(shapes, config, AWQ | {"group_size": 16}, is_projection)
    computes_the_same(["--tp", 4], ["--tp", 3])


def test_a_layer_that_stores_its_matrices_transposed():
    shapes, config = resized(DATA / "gpt2", {})
    quantise(
        shapes, config, GPTQ | {"group_size": 16}, lambda name: ".c_" in name and "weight" in name, transposed=True
    )
    computes_the_same(["--tp", 4], ["--tp", 3])
    listed = sw_json("inspect", "packed/config.json")["tensors"]
    assert {one["name"]: tuple(one["shape"]) for one in listed} == {k: v[1] for k, v in all_raw("packed").items()}


@pytest.mark.parametrize("quantization", [GPTQ | {"group_size": 8}, BLOCK | {"weight_block_size": [8, 8]}])
@pytest.mark.usefixtures("slow")
def test_quantised_experts(quantization):
    quantise(*resized(DATA / "glm4_moe", {12: 24}, moe_intermediate_size=24), quantization, is_projection)
    computes_the_same(["--ep", 3, "--tp", 2], ["--tp", 3, "--pp", 2])


def test_mxfp4():
    shapes, config = resized(DATA / "gpt_oss", {12: 96, 24: 192}, intermediate_size=96)
    quantise(shapes, config, {"quant_method": "mxfp4"}, lambda name: name.endswith("_proj"))
    computes_the_same(["--tp", 2], ["--ep", 3, "--tp", 3])
    name, whole = "model.layers.0.mlp.experts.", load("packed/model.safetensors")
    second = ranks("out0")[1]
    assert same(second[name + "down_proj_blocks"], whole[name + "down_proj_blocks"][:, :, 2:])
    assert same(second[name + "gate_up_proj_scales"], whole[name + "gate_up_proj_scales"][:, 128:])
    refused("split", "packed", "--tp", 4, "-o", "four", says=["gate_up_proj_blocks", "tp = 1, 3 (even), or tp = 2"])


@pytest.mark.parametrize("command", [["merge"], ["split", "--tp", 2]])
@pytest.mark.parametrize("quantization", [GPTQ, BLOCK])
def test_a_cast_leaves_packed_data_and_scales_alone(command, quantization):
    packed_llama(quantization)
    assert "--dequantise" in sw(*command, "packed", "--dtype", "bf16", "-o", "out").stderr
    sw("merge", "out", "-o", "whole")
    before, after = all_raw("packed"), all_raw("whole")
    for name in before:
        is_plain = "_proj" not in name or name.endswith("bias")
        assert after[name][0] == "BF16" if is_plain else after[name] == before[name]
    config = json.loads(Path("whole/config.json").read_text())
    assert (config["torch_dtype"], config["quantization_config"]) == ("bfloat16", quantization)


def test_dequantising_rounds_to_the_dtype_asked_for():
    packed_llama(AWQ)
    sw("split", "packed", "--dequantize", "--dtype", "f16", "--tp", 8, "-o", "out")
    sw("verify", "out", "--against", "packed")
    sw("merge", "out", "-o", "whole")
    assert same(
        load("whole/model.safetensors")[UP + "weight"], load("plain/model.safetensors")[UP + "weight"].astype("f2")
    )


def test_an_engine_format_takes_weights_once_they_are_dequantised():
    packed_llama(AWQ, bias=False)
    refused("split", "packed", "--tp", 2, "--format", "sglang", "-o", "out", says=["quantised"])
    sw("split", "packed", "--tp", 2, "--format", "sglang", "--dequantise", "-o", "out")
    sw("check", "out", "--against", "plain")


def test_verify_finds_scales_that_did_not_move_with_their_weights():
    packed_llama(GPTQ)
    sw("split", "packed", "--tp", 2, "-o", "out")
    plant("out/rank-00001.safetensors", {DOWN + "scales": ranks("out")[0][DOWN + "scales"][:2]})
    assert DOWN.rstrip(".") in sw("verify", "out", "--against", "packed", status=1).stdout


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"quant_method": "bitsandbytes"}, ["bitsandbytes", "gptq"]),
        ({"checkpoint_format": "marlin"}, ["checkpoint_format", "marlin"]),
        ({"bits": 5}, ["bits"]),
        ({"group_size": 64}, ["qzeros", "quantization_config"]),
        ({"group_size": 0}, ["group_size"]),
    ],
)
def test_other_packings_are_refused_but_can_be_moved_whole(changes, says):
    packed_llama(GPTQ)
    config = json.loads(Path("packed/config.json").read_text())
    write("packed/config.json", json.dumps(config | {"quantization_config": GPTQ | changes}))
    refused("split", "packed", "--tp", 2, "-o", "out", says=says)
    refused("merge", "packed", "--dtype", "bf16", "-o", "out", says=says)
    sw("split", "packed", "--family", "none", "--pp", 2, "-o", "out")
    assert merges_to("out", "packed")


@pytest.mark.parametrize(("quantization", "lost"), [(AWQ, "scales"), (BLOCK, "weight_scale_inv")])
def test_missing_scales_are_named(quantization, lost):
    packed_llama(quantization)
    tensors = all_raw("packed")
    del tensors[DOWN + lost]
    save_raw("packed/model.safetensors", tensors)
    refused("split", "packed", "--tp", 2, "-o", "out", says=["missing", DOWN + lost])


def test_an_adapter_on_a_quantised_base():
    quantise(*resized(DATA / "llama", {}), GPTQ | {"group_size": 16}, is_projection)
    adapter = DATA / "llama_lora"
    sw("split", adapter, "--base", "packed", "--tp", 3, "-o", "cut")
    assert [held["base_model.model." + UP + "lora_B.weight"].shape[0] for held in ranks("cut")] == [32, 32, 32]
    assert [len(held["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"]) for held in ranks("cut")] == [
        32,
        16,
        16,
    ]
    expected = logits("plain", IDS, "--adapter", adapter)
    assert np.abs(logits("cut", IDS, "--base", "packed") - expected).max() < 1e-4
    refused("merge", "packed", "--adapter", adapter, "-o", "folded", says=["quantised", "--dequantise"])
    sw("merge", "packed", "--adapter", adapter, "--dequantise", "-o", "folded")
    assert np.abs(logits("folded", IDS) - expected).max() < 1e-4
