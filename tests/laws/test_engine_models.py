"""Mixtures, hybrids, stages and quantised weights are held as the engines' own default loaders hold them."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from formats.judging import KEPT, merged
from laws.engine_cases import served_by
from laws.engine_models import KEPT_MODELS, REAL, models_for
from laws.test_engines import rank_files
from support import SHARDWRIGHT, all_raw, header_of, load_raw, refused, save_raw, shared, sw, sw_json, write

FRESH = [(engine, name, "fresh") for engine in KEPT_MODELS for name in models_for(engine)]
ALL = [(engine, name, "kept") for engine, names in KEPT_MODELS.items() for name in names] + FRESH
MIXTURE, GPTQ, HYBRID, STAGED = "qwen3_moe-fp8_static", "qwen3-gptq-small", "nemotron_h-tp4", "deepseek_v3-tp2-pp2"


def case_of(engine, name, age="kept"):
    return KEPT / engine / name if age == "kept" else served_by(engine) / name


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def split(name, *flags, model="model", engine="vllm"):
    return ["split", model, *models_for(engine)[name].flags(engine), "-o", "ours", "--no-sync", *flags]


def copy(name, **config):
    shutil.copytree(case_of("vllm", name) / "model", "model")
    write("model/config.json", json.dumps(config_of("model") | config))
    return load_raw("model/model.safetensors")


def numbers(tensor):
    dtype, _, data = tensor
    if dtype == "BF16":
        return (np.frombuffer(data, "u2").astype("u4") << 16).view("f4")
    return np.frombuffer(data, {"F32": "f4", "F16": "f2"}[dtype]).astype("f4")


def without_decays(files):
    """Mamba's `A` is an exponential, which each library rounds in its own way."""
    return {(file, name): numbers(tensors.pop(name)) for file, tensors in files.items() for name in list(tensors)
            if name.endswith(".A")}  # fmt: skip


def require_same_ranks(ours, theirs):
    ours, theirs = rank_files(ours), rank_files(theirs)
    our_decays, their_decays = without_decays(ours), without_decays(theirs)
    assert ours == theirs
    assert our_decays.keys() == their_decays.keys()
    for key, values in our_decays.items():
        np.testing.assert_array_max_ulp(values, their_decays[key], 1)


@pytest.mark.parametrize(("engine", "name", "age"), ALL)
def test_each_rank_has_what_the_default_loader_gives_it(engine, name, age):
    case = case_of(engine, name, age)
    sw(*split(name, model=case / "model", engine=engine))
    require_same_ranks("ours", case / "theirs")
    sw("check", "ours", "--against", case / "model")
    assert merged("ours")[0] == all_raw(case / "model")
    assert config_of("merged") == config_of(case / "model")


@pytest.mark.parametrize(("engine", "name", "age"), FRESH)
def test_the_engine_loads_our_files(engine, name, age):
    case = case_of(engine, name, age)
    assert [path.read_text() for path in case.glob("*/error.txt")] == []
    assert rank_files(case / "reloaded") == rank_files(case / "ours")


@pytest.mark.parametrize(("engine", "name", "age"), ALL)
def test_the_engines_own_save_is_read(engine, name, age):
    """Its files do not say which floats it has widened."""
    case = case_of(engine, name, age)
    back, model = merged(case / "theirs")[0], all_raw(case / "model")
    assert back.keys() == model.keys()
    for key, tensor in model.items():
        if key.endswith("A_log") and tensor[0] == "F32":
            np.testing.assert_allclose(numbers(back[key]), numbers(tensor), rtol=2**-22, atol=2**-22)
        elif back[key] != tensor:
            assert back[key][:2] == ("F32", tensor[1])
            assert np.array_equal(numbers(back[key]), numbers(tensor))


@pytest.mark.parametrize("name", REAL)
def test_what_real_quantisers_wrote_is_loaded_alike_from_our_files(name):
    """Some have plain tensors in another dtype than their config's, which both of vLLM's loaders cast."""
    shared(f"quantised/{name}")
    case = case_of("vllm", name, "fresh")
    assert rank_files(case / "reloaded") == rank_files(case / "theirs")
    assert merged(case / "ours")[0] == all_raw(case / "model")
    sw("check", case / "ours", "--against", case / "model")


def test_a_save_of_the_engine_comes_with_a_warning_and_ours_without():
    case = case_of("vllm", MIXTURE)
    assert "kernels have reordered" in merged(case / "theirs")[1]
    sw(*split(MIXTURE, model=case / "model"))
    assert "kernels have reordered" not in merged("ours")[1]


def test_the_account_has_what_is_computed_omitted_and_amended():
    account = sw_json(*split(GPTQ, model=case_of("vllm", GPTQ) / "model"))["account"]
    assert any(entry["name"].endswith("g_idx") for entry in account["left_out"])
    assert any("modules_in_block_to_quantize" in entry["name"] for entry in account["changed"])
    account = sw_json(*split(HYBRID, "--force", model=case_of("vllm", HYBRID) / "model"))["account"]
    assert any(entry["name"].endswith("A_log") for entry in account["changed"])


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        (HYBRID, "mixer.A"),
        (STAGED, "qkv_a_proj.weight_scale_inv"),
        (MIXTURE, "w13_input_scale"),
        ("gpt_oss-tp2", "w2_bias"),
    ],
)
def test_check_sees_the_lowest_bit_of_what_is_recast(name, ending):
    copy(name)
    sw(*split(name))
    file = sorted(Path("ours").glob("*.safetensors"))[1]
    header, start = header_of(file)
    data = bytearray(file.read_bytes())
    data[start + next(entry for key, entry in header.items() if key.endswith(ending))["data_offsets"][0]] ^= 1
    file.write_bytes(data)
    done = subprocess.run([SHARDWRIGHT, "check", "ours", "--against", "model"], capture_output=True, text=True)
    assert done.returncode in (1, 2)
    assert ".layers." in done.stdout + done.stderr


def test_an_order_of_inputs_that_vllm_would_ignore_is_refused():
    tensors, name = copy(GPTQ), "model.layers.1.mlp.down_proj.g_idx"
    dtype, shape, data = tensors[name]
    save_raw("model/model.safetensors", tensors | {name: (dtype, shape, np.frombuffer(data, "i4")[::-1].tobytes())})
    refused(*split(GPTQ), says=[name, "--dequantise"])


def test_input_scales_that_vllm_has_one_place_for_must_agree():
    tensors, name = copy(MIXTURE), "model.layers.0.mlp.experts.2.gate_proj.input_scale"
    save_raw("model/model.safetensors", tensors | {name: ("F32", (), np.float32(3).tobytes())})
    refused(*split(MIXTURE), says=[name, "up_proj.input_scale"])


@pytest.mark.parametrize(("lost", "says"), [(".experts.3.", "config counts 4"), ("o_proj.input_scale", "insists")])
def test_what_the_loader_would_miss_is_refused(lost, says):
    tensors = copy(MIXTURE)
    save_raw("model/model.safetensors", {name: tensor for name, tensor in tensors.items() if lost not in name})
    refused(*split(MIXTURE), says=[says])


@pytest.mark.parametrize(
    ("name", "config", "says"),
    [
        (GPTQ, {"desc_act": True}, "order of their activations"),
        (GPTQ, {"sym": False}, "symmetric"),
        (GPTQ, {"quant_method": "modelopt"}, "a quantisation other than"),
        (STAGED, {"weight_block_size": [16, 8]}, "cannot hold"),
    ],
)
def test_a_scheme_that_vllm_would_not_load_so_is_refused(name, config, says):
    copy(name, quantization_config=config_of(case_of("vllm", name) / "model")["quantization_config"] | config)
    refused(*split(name), says=[says])
    assert not Path("ours").exists()


def test_a_tp_that_would_cut_a_block_is_refused_with_those_that_work():
    copy(STAGED)
    refused("split", "model", "--tp", 4, "--format", "vllm", "-o", "ours", says=["weight_scale_inv", "tp = 1, 2\n"])


def test_the_remedy_for_an_ep_axis_works():
    name = "qwen3_moe-w4a16-ep2"
    copy(name)
    refused("split", "model", "--ep", 2, "--format", "vllm", "-o", "ours", says=["--output-names vllm-ep"])
    sw("split", "model", "--tp", 2, "--format", "vllm", "--output-names", "vllm-ep", "-o", "ours")
    require_same_ranks("ours", case_of("vllm", name) / "theirs")


def test_a_prediction_layer_is_left_out_on_request():
    tensors = copy(STAGED, num_nextn_predict_layers=1)
    more = {name.replace("layers.1.", "layers.2."): tensor for name, tensor in tensors.items() if "layers.1." in name}
    save_raw("model/model.safetensors", tensors | more)
    refused(*split(STAGED), says=["model.layers.2", "--drop"])
    sw(*split(STAGED, "--drop", "model.layers.2.*"))
    require_same_ranks("ours", case_of("vllm", STAGED) / "theirs")
