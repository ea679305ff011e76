"""`vllm` and `sglang` hold what each engine's own default loader holds on each rank, or the job is refused."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from formats.judging import kept_and_fresh, merged
from laws.engine_cases import CASES, GEMMA, Case, saved_by, served_by
from support import DATA, all_raw, header_of, load, load_raw, refused, save, save_raw, sw, sw_json, write

ENGINES = ("vllm", "sglang")
PAIRS = [(engine, name) for engine in ENGINES for name in CASES]
HELD = [(engine, name) for engine, name in PAIRS if engine not in CASES[name].refusals]

REFUSED = [pair for pair in PAIRS if pair not in HELD]


def rank_files(folder):
    files = {path.name: load_raw(path) for path in Path(folder).glob("model-*.safetensors")}
    assert files
    return files


def values_in(folder):
    """Without the zeros and ones that the engines pad and scale with."""
    tensors = [tensor for path in Path(folder).glob("*.safetensors") for tensor in load(path).values() if tensor.ndim]
    return {value for tensor in tensors for value in tensor.ravel().tolist()} - {0, 1}


def split(engine, *flags, model="model", tp=2):
    return ["split", model, "--tp", tp, "--format", engine, "-o", "ours", "--no-sync", *flags]


@kept_and_fresh
@pytest.mark.parametrize(("engine", "name"), HELD)
def test_each_rank_has_what_the_default_loader_gives_it(engine, name, age):
    CASES[name].write("model")
    sw(*split(engine, "--pp", CASES[name].pp, tp=CASES[name].tp))
    assert rank_files("ours") == rank_files(saved_by(engine, name, age))
    assert merged("ours")[0] == all_raw("model")


@pytest.mark.parametrize(("engine", "name"), HELD)
def test_the_engine_loads_our_files(engine, name):
    case = served_by(engine) / name
    assert [path.read_text() for path in case.glob("*/error.txt")] == []
    assert rank_files(case / "reloaded") == rank_files(case / "theirs")


@kept_and_fresh
@pytest.mark.parametrize(("engine", "name"), HELD)
def test_the_engines_own_save_is_read(engine, name, age):
    assert merged(saved_by(engine, name, age))[0] == all_raw(CASES[name].write("model"))


@kept_and_fresh
@pytest.mark.parametrize(("engine", "name"), REFUSED)
def test_what_the_engine_cannot_hold_is_refused(engine, name, age):
    CASES[name].write("model")
    refused(*split(engine, tp=CASES[name].tp), says=[CASES[name].refusals[engine]])
    assert not Path("ours").exists()

    # The refusal is needed: the default loader fails, loses values, or has a tensor that sharded_state cannot fill.
    theirs = saved_by(engine, name, age)
    if not (theirs / "error.txt").exists() and values_in("model") <= values_in(theirs):
        assert any(CASES[name].refusals[engine] in key for key in load(theirs / "model-rank-0-part-0.safetensors"))
        assert name in ("llama_absent_bias", "llama_head_bias")


def test_a_bias_that_vllm_gave_the_head_is_read():
    assert merged(saved_by("vllm", "llama_head_bias"))[0] == all_raw(CASES["llama_head_bias"].write("model"))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_save_in_parts_is_told_from_the_other_engines(engine):
    """The first part holds nothing by which to tell."""
    shutil.copytree(saved_by(engine, "phi3"), "parts")
    for name, tensors in rank_files("parts").items():
        first = {key: tensors.pop(key) for key in list(tensors) if "layers" not in key}
        save_raw(f"parts/{name}", first)
        save_raw(f"parts/{name.replace('part-0', 'part-1')}", tensors)
    assert sw_json("inspect", "parts")["format"] == engine
    assert merged("parts")[0] == all_raw(CASES["phi3"].write("model"))


@pytest.mark.parametrize(("source", "target"), [ENGINES, ENGINES[::-1]])
def test_one_engines_save_becomes_the_others(source, target):
    sw(*split(target, model=saved_by(source, "phi3")))
    assert rank_files("ours") == rank_files(saved_by(target, "phi3"))


@pytest.mark.parametrize("stored", ["vllm/phi3", "sglang/phi3", "sglang/llama_mlp_bias", "vllm/llama_relu"])
def test_what_the_first_release_wrote_opens_whole(stored):
    assert merged(DATA / "release-1" / stored)[0] == all_raw(CASES[Path(stored).name].write("model"))


def test_what_the_first_release_wrote_is_repaired_or_refused_when_it_is_written_again():
    sw(*split("vllm", model=DATA / "release-1/vllm/phi3"))
    assert rank_files("ours") == rank_files(saved_by("vllm", "phi3"))
    refused(*split("sglang", "--force", model=DATA / "release-1/sglang/llama_mlp_bias"), says=["down_proj.bias"])


def test_the_cut_of_an_older_vllm_is_read_and_written_by_name():
    """That cut is SGLang's, and its files are vLLM's: they have the scales, and no metadata."""
    CASES["phi3"].write("model")
    sw(*split("vllm", "--output-names", "vllm-legacy"))
    assert merged("ours")[0] == all_raw("model")
    for name, tensors in rank_files("ours").items():
        assert tensors.items() > rank_files(saved_by("sglang", "phi3"))[name].items()
        save_raw(f"ours/{name}", tensors)
    assert "__metadata__" not in header_of(saved_by("vllm", "phi3") / name)[0]
    assert "--names vllm-legacy" in merged("ours")[1]
    assert merged("ours", "--names", "vllm-legacy")[0] == all_raw("model")


@pytest.mark.parametrize(("engine", "lost"), [("sglang", "rank-1"), ("sglang", "rank-3"), ("vllm", "pp-1-tp-1")])
def test_a_save_in_stages_that_lacks_a_rank_is_refused(engine, lost):
    shutil.copytree(saved_by(engine, "llama_stages"), "stages")
    os.remove(f"stages/model-{lost}-part-0.safetensors")
    refused("merge", "stages", "-o", "whole", says=["missing"])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_tied_head_that_is_also_stored_is_written_once(engine):
    tensors = load(CASES["llama_tied"].write(Path("model")) / "model.safetensors")
    save("model/model.safetensors", tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    sw(*split(engine))
    assert rank_files("ours") == rank_files(saved_by(engine, "llama_tied"))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("config", "says"),
    [
        ({"architectures": ["LlamaForCausalLMEagle"]}, "`architectures`"),
        ({"architectures": ["MistralForCausalLM"]}, "`architectures`"),
        ({"model_type": "granite", "architectures": ["GraniteForCausalLM"]}, "model types other than"),
        ({"model_type": None}, "model types other than"),
    ],
)
def test_a_model_that_no_engine_has_judged_is_refused(engine, config, says):
    Case("llama", config=config).write("model")
    refused(*split(engine, "--family", "llama"), says=[says])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_tensor_that_the_engine_needs_is_asked_for_under_no_family_too(engine):
    Case("qwen3", changes={"model.layers.0.self_attn.k_norm.weight": None}).write("model")
    refused(*split(engine, "--family", "none"), says=["k_norm.weight", "insists"])


def test_an_unjudged_save_is_not_cut_again():
    shutil.copytree(saved_by("vllm", "llama"), "save")
    config = json.loads(Path("save/config.json").read_text())
    write("save/config.json", json.dumps(config | {"model_type": "granite"}))
    refused(*split("vllm", model="save"), says=["model types other than"])


def test_the_remedy_for_gemmas_activation_works():
    CASES["gemma2_no_hidden_act"].write("model")
    remedy = ["--set", "hidden_act=gelu_pytorch_tanh"]
    refused(*split("sglang", tp=4), says=[" ".join(remedy)])
    sw(*split("sglang", *remedy, tp=4))
    assert rank_files("ours") == rank_files(saved_by("sglang", "gemma2"))
    assert json.loads(Path("ours/config.json").read_text()).items() >= GEMMA.items()


def test_the_remedy_for_a_tensor_without_a_place_works():
    CASES["llama_value_head"].write("model")
    refused(*split("sglang"), says=["--drop"])
    sw(*split("sglang", "--drop", "v_head.weight"))
    assert rank_files("ours") == rank_files(saved_by("sglang", "llama_value_head"))


def test_the_remedy_for_a_bias_that_only_the_config_has_works():
    Case("mistral", tp=4, config={"attention_bias": True}).write("model")
    refused(*split("vllm", tp=4), says=["o_proj.bias", "--set"])
    sw(*split("vllm", "--set", "attention_bias=false", tp=4))
    assert rank_files("ours") == rank_files(saved_by("vllm", "mistral"))


def test_the_scales_of_a_quantised_cache_are_not_lost():
    shutil.copytree(saved_by("vllm", "llama"), "save")
    file, scale = "save/model-rank-0-part-0.safetensors", "model.layers.0.self_attn.attn._k_scale"
    save(file, load(file) | {scale: np.full((), 0.25, np.float32)})
    refused("merge", "save", "-o", "whole", says=["_k_scale"])
