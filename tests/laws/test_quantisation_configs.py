"""Every key of a quantisation config, and every tensor of a quantiser, is acted on, harmless, or refused by name."""

import inspect
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from judging import python_for
from quantise import E4M3, PACKERS, quantise, resized, words
from support import (
    DATA,
    all_raw,
    distance,
    load,
    logits,
    merges_to,
    refused,
    same,
    save,
    save_raw,
    shared,
    sw,
    sw_json,
    write,
)

IDS = np.arange(12).reshape(2, 6) * 5 % 61
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 16}
FP8 = {"quant_method": "fp8"}
BLOCK = FP8 | {"weight_block_size": [16, 16]}
WEIGHTS = {"type": "float", "num_bits": 8, "strategy": "channel"}
ATTENTION, UP = "model.layers.0.self_attn.", "model.layers.0.mlp.up_proj."


def compressed(group=None, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS | weights} | (group or {})},
    }


def packed(quantization):
    quantise(*resized(DATA / "llama", {}), quantization, lambda name: name.endswith("proj.weight"))


def describe(quantization):
    config = json.loads(Path("plain/config.json").read_text())
    write("packed/config.json", json.dumps(config | ({"quantization_config": quantization} if quantization else {})))


def put(tensors, folder="packed"):
    """tensors: name -> (dtype, array)"""
    fresh = {name: (dtype, values.shape, values.tobytes()) for name, (dtype, values) in tensors.items()}
    save_raw(f"{folder}/model.safetensors", all_raw(folder) | fresh)


def repack(module, quantization):
    shape = all_raw("plain")[module + "weight"][1]
    pack = PACKERS[quantization["quant_method"]]
    weight, tensors = pack(np.random.default_rng(1), module + "weight", shape, quantization)
    put(tensors)
    put({module + "weight": ("F32", weight.astype("f4"))}, "plain")


def dequantises(*flags):
    sw("merge", "packed", "--dequantise", *flags, "-o", "out", "--force", "--no-sync")
    return all_raw("out") == all_raw("plain")


@pytest.mark.parametrize(
    ("quantization", "changes", "says"),
    [
        (GPTQ, {"rotation": "hadamard"}, ["`rotation`", "rotated"]),
        (GPTQ, {"pack_dtype": "int16"}, ["`pack_dtype`", "int16"]),
        (GPTQ, {"format": "gptq_p"}, ["`format`", "gptq_p"]),
        (GPTQ, {"format": "gptq_v2", "checkpoint_format": "gptq"}, ["`format` and `checkpoint_format` disagree"]),
        (GPTQ, {"dynamic": {"+:.*up_proj": {"format": "gptq_v2"}}}, ["`format`", "dynamic"]),
        (GPTQ, {"shift": 0, "twist": [1]}, ["unknown keys `shift`, `twist`", "--allow-key shift --allow-key twist"]),
        (AWQ, {"backend": "llm-awq"}, ["`backend`", "llm-awq"]),
        (AWQ, {"version": "gemv"}, ["`version`", "gemv"]),
        (BLOCK, {"expert_dtype": "int4"}, ["`expert_dtype`"]),
        (BLOCK, {"weight_scale_semantics": "log"}, ["`weight_scale_semantics`"]),
        (compressed(), {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, ["`transform_config`"]),
        (compressed(), {"sparsity_config": {"format": "sparse-24-bitmask"}}, ["sparse-24-bitmask"]),
        (compressed(), compressed(symmetric=False), ["missing", "weight_zero_point"]),
        (compressed(), compressed(actorder="random"), ["`actorder`"]),
        (compressed(), compressed(num_bits=5), ["no floats of 5 bits"]),
        (compressed(), compressed(strategy="block", block_structure=[8]), ["`block_structure`"]),
        (FP8, {"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, ["`quant_algo`", "NVFP4_SVD"]),
        (GPTQ, {"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, ["`packing_format`", "mlx"]),
        (GPTQ, {"quant_method": "auto-round", "extra_config": {"a": {"data_type": "mx_int"}}}, ["mx_int"]),
        (GPTQ, {"quant_method": "auto-round", "backend": "auto_round:exllamav2"}, ["no `packing_format`"]),
        (compressed(), compressed(twist=2), ["unknown key `twist`", "group_0.weights"]),
        (compressed(), compressed({"format": "marlin-24"}), ["marlin-24"]),
    ],
)
def test_a_key_that_is_not_understood_stops_all_but_a_move_of_whole_tensors(quantization, changes, says):
    packed(quantization)
    describe(quantization | changes)
    refused("merge", "packed", "--dequantise", "-o", "out", says=says)
    refused("split", "packed", "--tp", 2, "-o", "out", says=says)
    refused("verify", "packed", "--tp", 2, says=says)
    sw("split", "packed", "--family", "none", "--pp", 2, "-o", "out", "--no-sync")
    assert merges_to("out", "packed")


def test_an_allowed_key_is_passed_over_at_any_depth_and_stays_in_the_config():
    odd = compressed(twist=2) | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}
    flags = ["--allow-key", "twist", "--allow-key", "transform_config"]
    packed(odd)
    assert dequantises(*flags)
    sw("split", "packed", *flags, "--tp", 2, "-o", "cut", "--no-sync")
    assert json.loads(Path("cut/config.json").read_text())["quantization_config"] == odd


def test_allowing_a_key_that_is_implemented_does_not_switch_it_off():
    packed(GPTQ | {"checkpoint_format": "gptq_v2"})
    assert dequantises("--allow-key", "checkpoint_format")


@pytest.mark.parametrize(
    ("quantization", "notes"),
    [
        (GPTQ, {"unheard_of": None, "unused": False, "blank": "", "none": [], "nothing": {}}),
        (GPTQ, {"model_file_base_name": "model", "model_name_or_path": "a/b", "damp_percent": 0.1, "sym": True}),
        (GPTQ, {"use_exllama": True, "exllama_config": {"version": 1}, "batch_size": 1, "dataset": "c4"}),
        (GPTQ, {"provider": "auto-round", "iters": 200, "lr": 0.005, "minmax_lr": 0.005, "data_type": "int"}),
        (GPTQ, {"method": "gptq", "pack_dtype": "int32", "meta": {"mse": 0.0}, "dynamic": {"-:.*visual.*": {}}}),
        (AWQ, {"version": "GEMM", "backend": "autoawq", "zero_point": False, "modules_to_not_convert": ["gate"]}),
        (BLOCK, {"activation_scheme": "dynamic", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_per_tensor": False}),
        (BLOCK, {"act_bits": 8, "data_type": "fp", "extra_config": {"lm_head": {"bits": 16, "act_bits": 16}}}),
        (compressed(observer="mse"), {"version": "0.20.1", "sparsity_config": {"format": "dense", "targets": ["a"]}}),
    ],
)
def test_the_notes_of_common_writers_need_no_flag(quantization, notes):
    packed(quantization | notes)
    assert dequantises()


def test_either_key_gives_the_format_of_gptq():
    packed(GPTQ | {"checkpoint_format": "gptq_v2"})
    describe(GPTQ | {"format": "gptq_v2"})
    assert dequantises()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_a_zero_point_of_zero_survives_format_1(bits):
    """GPTQModel subtracts the ones from whole words, but from 3-bit fields one by one."""
    config = GPTQ | {"bits": bits}
    quantise(*resized(DATA / "llama", {}), config, lambda name: name == UP + "weight")
    outputs, inputs = all_raw("plain")[UP + "weight"][1]
    random = np.random.default_rng(2)
    values, zeros = random.integers(0, 2**bits, (inputs, outputs)), random.integers(0, 3, (inputs // 16, outputs))
    if bits == 3:
        less = words((zeros - 1) % 8, bits, 1)[1]
    else:
        less = words(zeros, bits, 1)[1] - words(np.ones_like(zeros), bits, 1)[1]
    scales = np.full(zeros.shape, 0.5, "f2")
    put({UP + "qweight": words(values, bits, 0), UP + "qzeros": ("I32", less), UP + "scales": ("F16", scales)})
    put({UP + "weight": ("F32", ((values - zeros.repeat(16, 0)) * 0.5).T.astype("f4"))}, "plain")
    assert dequantises()


@pytest.mark.parametrize(("method", "shape"), [("tensor", ()), ("row", (96,)), ("block", (6, 4))])
def test_the_inverse_scales_of_gptqmodel_divide(method, shape):
    config = FP8 | {"weight_scale_semantics": "inverse", "weight_scale_method": method, "format": "float8_e4m3fn"}
    quantise(*resized(DATA / "llama", {}), FP8, lambda _: False)
    describe(config | {"bits": 8, "group_size": -1} | (BLOCK if method == "block" else {}))
    random = np.random.default_rng(3)
    codes, scales = random.integers(0, 0x7F, (96, 64), np.uint8), np.asarray(random.uniform(500, 900, shape), "f4")
    spread = scales.repeat(16, 0).repeat(16, 1) if method == "block" else scales.reshape(-1, 1)
    put({UP + "weight": ("F8_E4M3", codes), UP + "weight_scale_inv": ("F32", scales)})
    put({UP + "weight": ("F32", E4M3[codes].astype("f4") / spread)}, "plain")
    assert dequantises()


def test_gptq_modules_with_bits_and_groups_of_their_own():
    packed(GPTQ | {"dynamic": {r"+:.*0\.mlp\.up_proj": {"bits": 8, "sym": True}, "+:.*0.*o_proj": {"group_size": 32}}})
    repack(UP, GPTQ | {"bits": 8})
    repack(ATTENTION + "o_proj.", GPTQ | {"group_size": 32})
    assert dequantises()
    assert np.abs(logits("packed", IDS, "--tp", 2) - logits("plain", IDS)).max() < 1e-4


def test_the_name_decides_between_group_sizes_that_the_shapes_cannot_tell_apart():
    config = AWQ | {"group_size": 32}
    packed(config | {"dynamic": {r"+:.*0\.mlp\.up_proj": {"group_size": 48}}})
    repack(UP, AWQ | {"group_size": 48})
    assert dequantises()
    describe(config | {"dynamic": {"-:.*up_proj": {}, "+:.*up_proj": {"group_size": 48}}})
    refused("merge", "packed", "--dequantise", "-o", "other", says=["two of the config's group sizes"])
    describe(config | {"dynamic": {"+:.*(?<=up)_proj": {"group_size": 48}}})
    refused("merge", "packed", "--dequantise", "-o", "other", says=["(?<=up)", "look-behind"])


@pytest.mark.parametrize(
    ("quantization", "plain"),
    [
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 8}, r"-:.*\.up_": {}, "-:down": {}}}, {"up"}),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.gate_proj"]]}, {"down"}),
        (AWQ | {"modules_to_not_convert": ["gate", "down_proj"]}, {"down"}),
        (BLOCK | {"modules_to_not_convert": ["model.language_model.layers.0.mlp.up_proj", "mlp.gate"]}, {"up"}),
        (BLOCK | {"modules_to_not_convert": ["model.layers.*.mlp"]}, {"gate", "up", "down"}),
        (compressed() | {"ignore": ["mlp.up_proj", "re:.*gate$", r"re:language_model\..*down"]}, {"down"}),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*.mlp.up*", "down_proj"]}, {"up"}),
    ],
)
def test_a_config_alone_says_which_modules_are_plain(quantization, plain):
    config = json.loads((DATA / "llama/config.json").read_text()) | {"quantization_config": quantization}
    listed = {
        one["name"]: one["dtype"] for one in sw_json("inspect", write("config.json", json.dumps(config)))["tensors"]
    }
    dtypes = {name: listed.get(f"model.layers.0.mlp.{name}_proj.weight") for name in ("gate", "up", "down")}
    assert {name for name, dtype in dtypes.items() if dtype not in (None, "F8_E4M3")} == plain


def test_packed_integers_in_activation_order():
    """Older versions of compressed-tensors wrote these."""
    quantise(*resized(DATA / "llama", {}), FP8, lambda _: False)
    describe(
        compressed(
            {"format": "pack-quantized"}, type="int", num_bits=4, strategy="group", group_size=16, actorder="group"
        )
    )
    random, down = np.random.default_rng(5), "model.layers.0.mlp.down_proj.weight"
    values, scales = random.integers(0, 16, (64, 96)), random.uniform(0.01, 0.04, (64, 6)).astype("f4")
    order = random.permutation(np.arange(96, dtype="i4") // 16)
    save_raw("packed/model.safetensors", {name: one for name, one in all_raw("packed").items() if name != down})
    put({down + "_packed": words(values, 4, 1), down + "_scale": ("F32", scales), down + "_g_idx": ("I32", order)})
    put({down + "_shape": ("I64", np.array([64, 96]))})
    put({down: ("F32", (values - 8).astype("f4") * scales[:, order])}, "plain")
    assert dequantises()
    sw("split", "packed", "--tp", 4, "-o", "cut", "--no-sync")
    assert np.abs(logits("cut", IDS) - logits("plain", IDS)).max() < 1e-4
    assert merges_to("cut", "packed")
    put({down + "_g_idx": ("I32", order + 1)})
    refused("merge", "packed", "--dequantise", "-o", "other", says=["g_idx names the group 6"])
    for columns in (88, 2**62):
        put({down + "_shape": ("I64", np.array([64, columns]))})
        refused("merge", "packed", "--dequantise", "-o", "other", says=[down + "_packed"])


def test_every_code_of_e4m3_is_read():
    packed(FP8)
    codes = np.resize(np.arange(256, dtype="u1"), (96, 64))
    put({UP + "weight": ("F8_E4M3", codes), UP + "weight_scale": ("F32", np.ones((), "f4"))})
    sw("merge", "packed", "--dequantise", "-o", "out", "--no-sync")
    expected = np.where(codes & 0x7F == 0x7F, np.nan, E4M3[codes])
    assert np.array_equal(load("out/model.safetensors")[UP + "weight"], expected, equal_nan=True)


@pytest.mark.parametrize("name", ["gpt_neox", "falcon"])
def test_the_activation_scales_of_awq_go_into_the_next_weight(name):
    shapes, config = resized(shared("zoo/tiny/" + name), {})
    quantise(shapes, config, AWQ, lambda name: name.endswith(("h_to_4h.weight", "4h_to_h.weight")))
    awq_scales_are_used([name.removesuffix("weight") for name in shapes if name.endswith("4h_to_h.weight")])


def awq_scales_are_used(modules):
    plain, random = load("plain/model.safetensors"), np.random.default_rng(4)
    for module in modules:
        scales = random.uniform(0.5, 2, plain[module + "weight"].shape[1]).astype("f2")
        put({module.rsplit(".", 2)[0] + ".act.scales": ("F16", scales)})
        put({module + "weight": ("F32", plain[module + "weight"] / scales.astype("f4"))}, "plain")
    assert dequantises()
    sw("split", "packed", "--tp", 2, "-o", "cut", "--no-sync")
    assert np.abs(logits("cut", IDS) - logits("plain", IDS)).max() < 1e-4
    assert merges_to("cut", "packed")


def test_an_adapter_cannot_follow_a_scaled_activation():
    packed(AWQ)
    awq_scales_are_used(["model.layers.0.mlp.down_proj."])
    says = ["model.layers.0.mlp.down_proj", "scales that module's input"]
    refused("merge", "packed", "--dequantise", "--adapter", DATA / "llama_lora", "-o", "folded", says=says)
    refused("verify", "packed", "--adapter", DATA / "llama_lora", "--tp", 2, says=says)


def test_scales_of_the_kv_cache_are_carried_until_the_model_is_plain():
    packed(compressed() | {"kv_cache_scheme": WEIGHTS | {"strategy": "tensor"}})
    scales = {ATTENTION + name: ("F32", np.full(1, 0.3, "f4")) for name in ("k_scale", "v_proj.v_scale")}
    put(scales)
    sw("split", "packed", "--tp", 2, "--dtype", "bf16", "-o", "cut", "--no-sync")
    sw("merge", "cut", "-o", "cast", "--no-sync")
    assert all(all_raw("cast")[name] == all_raw("packed")[name] for name in scales)
    assert np.abs(logits("packed", IDS, "--tp", 2) - logits("plain", IDS)).max() < 1e-4
    assert dequantises()


def test_stored_zero_points_of_fp8_are_subtracted():
    packed(compressed())
    tensors = all_raw("packed")
    codes = np.frombuffer(tensors[UP + "weight"][2], "u1").reshape(96, 64)
    scales, zeros = np.frombuffer(tensors[UP + "weight_scale"][2], "f4")[:, None], codes[:, :1].copy()
    put({UP + "weight_zero_point": ("F8_E4M3", zeros), UP + "input_zero_point": ("F8_E4M3", np.zeros(1, "u1"))})
    put({UP + "weight": ("F32", (E4M3[codes] - E4M3[zeros]).astype("f4") * scales)}, "plain")
    assert dequantises()


@pytest.mark.parametrize(
    ("quantization", "name", "tensor"),
    [
        (compressed(), UP + "weight_g_idx", ("I32", np.zeros(64, "i4"))),
        (FP8, UP + "pre_quant_scale", ("F32", np.ones(64, "f4"))),
        (FP8, "lm_head.weight_scale", ("F32", np.ones(1, "f4"))),
        (GPTQ, "model.layers.0.mlp.act.scales", ("F16", np.ones(96, "f2"))),
        (GPTQ, "lm_head.weight", ("I8", np.ones((67, 64), "i1"))),
    ],
)
def test_a_quantisers_tensor_that_nothing_decodes_is_refused(quantization, name, tensor):
    packed(quantization)
    put({name: tensor})
    refused("merge", "packed", "--dequantise", "-o", "out", says=["does not explain", name, "`merge`"])
    assert merges_to("packed", "packed")


@pytest.mark.parametrize(
    ("quantization", "file", "contents"),
    [
        (FP8, "hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}),
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 16, "desc_act": False}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 16, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_a_side_file_describes_the_weights_until_they_are_plain(quantization, file, contents):
    packed(quantization)
    describe(None)
    refused("merge", "packed", "--dequantise", "-o", "out", says=["_proj.", "no config says how"])
    refused("merge", "packed", "--dtype", "bf16", "-o", "out", says=["_proj.", "no config says how"])
    write(f"packed/{file}", json.dumps(contents))
    assert np.abs(logits("packed", IDS, "--tp", 2) - logits("plain", IDS)).max() < 1e-4
    assert dequantises()
    assert not Path("out", file).exists()
    sw("merge", "packed", "-o", "moved", "--no-sync")
    assert json.loads(Path("moved", file).read_text()) == contents


def test_a_key_that_only_the_side_file_has_counts():
    packed(GPTQ)
    write("packed/quantize_config.json", json.dumps(GPTQ | {"rotation": "hadamard"}))
    refused("merge", "packed", "--dequantise", "-o", "out", says=["`rotation`", "quantize_config.json"])


@pytest.mark.parametrize(
    "name",
    [
        "autoround_awq",
        "autoround_gptq4",
        "autoround_gptq_mixed",
        "autoround_native",
        "ct_fp8_block",
        "ct_fp8_dynamic",
        "ct_fp8_mixed",
        "ct_mxfp4",
        "ct_mxfp8",
        "ct_w4a16",
        "ct_w8a8",
        "gptqmodel_2bit_asym",
        "gptqmodel_desc_act",
    ],
)
def test_what_real_quantisers_wrote_gives_their_logits(name):
    model = shared("quantised/" + name)
    assert distance(model, model, "--tp", 2) < 1e-4
    sw("merge", model, "--dequantise", "--dtype", "f32", "-o", "out", "--no-sync")
    assert distance("out", model) < 1e-4
    assert not list(Path("out").glob("*quant*"))


def test_what_modelopt_wrote_is_its_values_times_their_scale():
    model = shared("quantised/modelopt_fp8")
    sw("merge", model, "--dequantise", "--dtype", "f32", "-o", "out", "--no-sync")
    (_, shape, codes), (_, _, scale) = (all_raw(model)[UP + name] for name in ("weight", "weight_scale"))
    expected = E4M3[np.frombuffer(codes, "u1")].astype("f4").reshape(shape) * np.frombuffer(scale, "f4")
    assert same(load("out/model.safetensors")[UP + "weight"], expected)
    assert not [name for name in all_raw("out") if "scale" in name]


def test_nvfp4_gives_the_logits_of_its_weights_as_bf16():
    model = shared("quantised/ct_nvfp4")
    sw("split", model, "--tp", 4, "-o", "cut", "--no-sync")
    sw("merge", "cut", "--dequantise", "-o", "out", "--no-sync")
    assert distance("out", model) < 1e-4


@pytest.mark.parametrize(("name", "cause"), [("ct_fp8_quip", "transform_config"), ("bnb_nf4", "bitsandbytes")])
def test_what_other_quantisers_wrote_is_refused_for_its_true_cause(name, cause):
    model = shared("quantised/" + name)
    refused("merge", model, "--dequantise", "-o", "out", says=[cause])
    assert merges_to(model, model)
    assert (
        sw_json("inspect", model)["parameters"]
        == sw_json("inspect", shared("quantised/ct_w4a16"))["parameters"]
        == 984_320
    )


def fields_of(*classes):
    names = {name for one in classes for name in inspect.signature(one.__init__).parameters}
    return dict.fromkeys(names - {"self", "kwargs", "quant_method"}, "odd")


def unknown_in(quantization):
    """What the refusal says of unknown keys. One is planted, to show that they would be named."""
    save("packed/model.safetensors", {"weight": np.ones(1, "f4")})
    write("packed/config.json", json.dumps({"quantization_config": quantization | {"planted": 1}}))
    headline = refused("merge", "packed", "--dequantise", "-o", "out", says=["unknown key"]).splitlines()[0]
    return headline[headline.index("unknown key") :]


@pytest.mark.parametrize(
    ("method", "classes"),
    [
        ("gptq", ["GPTQConfig"]),
        ("awq", ["AwqConfig", "GPTQConfig"]),
        ("fp8", ["FineGrainedFP8Config"]),
        ("mxfp8", ["FineGrainedFP8Config"]),
        ("auto-round", ["AutoRoundConfig"]),
        ("fbgemm_fp8", ["FbgemmFp8Config"]),
        ("mxfp4", ["Mxfp4Config"]),
        ("compressed-tensors", ["CompressedTensorsConfig"]),
    ],
)
def test_every_field_of_transformers_is_known(peers, method, classes):
    import transformers

    fields = fields_of(*(getattr(transformers, name) for name in classes))
    assert unknown_in(fields | {"quant_method": method}) == "unknown key `planted`"


LIST_FIELDS = """
import json
from compressed_tensors.config import SparsityCompressionConfig
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
classes = QuantizationConfig, QuantizationScheme, QuantizationArgs, SparsityCompressionConfig
print(json.dumps([dict.fromkeys(one.model_fields, "odd") for one in classes]))
"""


LIST_AUTO_ROUND = """
import dataclasses, json
from auto_round.compressors.base import SerializedCompressorConfig
from auto_round.schemes import QuantizationScheme
classes = SerializedCompressorConfig, QuantizationScheme
print(json.dumps([{field.name: "odd" for field in dataclasses.fields(one)} for one in classes]))
"""


def printed_by(name, script):
    listed = subprocess.run([python_for(name), "-c", script], capture_output=True, text=True, check=True).stdout
    return json.loads(listed.splitlines()[-1])


def test_every_field_of_auto_round_is_known():
    top, module = printed_by("auto_round", LIST_AUTO_ROUND)
    assert unknown_in(top | {"extra_config": {"a": module}, "quant_method": "auto-round"}) == "unknown key `planted`"


def test_every_field_of_compressed_tensors_is_known():
    top, group, weights, sparsity = printed_by("compressed_tensors", LIST_FIELDS)
    nested = {"config_groups": {"group_0": group | {"weights": weights}}, "sparsity_config": sparsity}
    assert unknown_in(top | nested | {"quant_method": "compressed-tensors"}) == "unknown key `planted`"
