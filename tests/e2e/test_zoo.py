"""Every small model: its ranks give the logits that transformers gave, and merge to the same bytes."""

import json
import os

import pytest
from support import DATA, all_raw, distance, merges_to, shared, sw, sw_json

ZOO = ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "mixtral", "mixtral_stacked", "qwen3_moe", "deepseek_v3",
       "gpt2", "gpt_neox", "falcon", "bert", "t5", "llama_gptq", "llama_awq", "llama_fp8"]  # fmt: skip
OWN = ["gemma3_text", "gpt_oss", "glm4_moe", "roberta"]
WITH_EXPERTS = ["mixtral", "mixtral_stacked", "qwen3_moe", "deepseek_v3", "gpt_oss", "glm4_moe"]


def small(name):
    return DATA / name if (DATA / name).exists() else shared(f"zoo/tiny/{name}")


@pytest.mark.parametrize("name", ZOO + OWN)
def test_every_tp_splits_reshards_merges_and_matches(name):
    model = source = small(name)
    for tp in range(1, 5 if name.startswith("llama_") else 9) if os.environ.get("SHARDWRIGHT_TEST_PEERS") else (2, 3):
        sw("reshard", source, "--tp", tp, "--pp", 1 + tp % 3, "-o", f"tp{tp}", "--no-sync")
        source = f"tp{tp}"
        assert distance(source, model) < 1e-4, tp
    assert merges_to(source, model)
    sw("verify", "tp3", "--against", model, "--expect", model / "expected/reference.safetensors")


@pytest.mark.parametrize("name", ZOO + OWN)
@pytest.mark.usefixtures("slow")
def test_other_axes_match(name):
    model = small(name)
    assert distance(model, model, "--tp", 2, "--cp", 2, "--dp", 2, "--sequence-parallel") < 1e-4
    sw("split", model, "--tp", 2, "--fsdp", 3, "--pp", 2, "--vpp", 2, "-o", "out", "--no-sync")
    assert distance("out", model) < 1e-4
    assert merges_to("out", model)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_every_ep_matches(name):
    model = source = small(name)
    for ep, tp, pp in [(2, 1, 1), (3, 2, 1), (4, 3, 2), (8, 1, 1)]:
        sw("reshard", source, "--ep", ep, "--tp", tp, "--pp", pp, "-o", f"ep{ep}", "--no-sync")
        source = f"ep{ep}"
        assert distance(source, model) < 1e-4, ep
        assert merges_to(source, model)
    sw("verify", "ep3", "--against", model, "--dp", 2)


@pytest.mark.parametrize("name", ZOO)
def test_parameters_are_counted_with_weights_and_without(name):
    model = shared(f"zoo/tiny/{name}")
    expected = json.loads((model / "expected/checks.json").read_text())["parameters"]
    assert sw_json("inspect", model)["parameters"] == expected
    from_config = sw_json("inspect", model / "config.json")
    assert from_config["parameters"] == expected
    if name != "mixtral_stacked":
        stored = {name: list(shape) for name, (_, shape, _) in all_raw(model).items()}
        assert {tensor["name"]: tensor["shape"] for tensor in from_config["tensors"]} == stored


def test_full_size_configs_have_their_published_counts():
    real = shared("zoo/real")
    for name, facts in json.loads((real / "parameters.json").read_text()).items():
        assert sw_json("inspect", real / name)["parameters"] == facts["published_exact"], name


@pytest.mark.parametrize(
    ("name", "even"),
    [("Llama-3.1-8B", [1, 2, 4, 8, 16, 32]), ("Phi-3-medium", [1, 2, 5, 10, 20, 40]), ("Qwen2.5-7B", [1, 2, 4])],
)
def test_plan_says_which_tp_is_even(name, even):
    model = shared(f"zoo/real/{name}")
    assert sw_json("plan", model, "--tp", 3)["even_tp"] == even
    assert f"tp = {', '.join(map(str, even))} cut the blocks evenly" in sw("plan", model).stdout
