"""`plan --training`. What is expected is counted from each architecture, as Megatron runs it."""

import importlib
import json
import os
from collections import Counter
from pathlib import Path

import pytest
from kept import FOLDER
from support import DATA, SANITIZED, llama, refused, sw, sw_json, write

KEPT = sorted(path.stem for path in FOLDER.glob("*.json"))


@pytest.fixture
def shardwright():
    if SANITIZED:
        pytest.skip("Python is not built with sanitizers")
    return importlib.import_module("shardwright")


def config_of(model_type, **changes):
    config = json.loads((FOLDER / f"{model_type}.json").read_text())["config"]
    Path("model").mkdir(exist_ok=True)
    write("model/config.json", json.dumps(config | changes))
    return "model"


def training(model, *flags):
    return sw_json("plan", model, "--training", "--seq", 16, *flags)


def going_back(plan, inside=""):
    return [(one["kind"], *one["axes"]) for one in plan["backward_collectives"] if inside in one["module"]]


def summed(plan, kind, inside=""):
    """By what follows `inside` in their names."""
    chosen = [one for one in plan["gradient_sums"] if one["kind"] == kind and inside in one["weight"]]
    return {one["weight"][one["weight"].index(inside) + len(inside) :]: one for one in chosen}


def test_a_block_has_two_all_reduces_and_no_sum():
    plan = training(DATA / "llama", "--tp", 2)
    layers = [f"model.layers.{block}.{part}" for block in (3, 2, 1, 0) for part in ("mlp", "self_attn")]
    assert [one["module"] for one in plan["backward_collectives"]] == ["lm_head", *layers]
    assert set(going_back(plan)) == {("all_reduce", "tp")}
    assert {one["bytes"] for one in plan["backward_collectives"]} == {16 * 64 * 2}
    assert plan["gradient_sums"] == []
    assert "backward_collectives" not in sw_json("plan", DATA / "llama", "--tp", 2)


def test_one_rank_sends_nothing():
    plan = training(DATA / "llama")
    assert (plan["backward_collectives"], plan["gradient_sums"], plan["replicas"]) == ([], [], 1)


def test_sequence_parallelism_sums_the_norms_and_the_late_biases():
    plan = training(DATA / "gpt2", "--tp", 2, "--sequence-parallel")
    assert going_back(plan, "h.1.") == [("all_gather", "tp"), ("reduce_scatter", "tp")] * 2
    norms = {f"ln_{number}.{role}" for number in (1, 2) for role in ("weight", "bias")}
    assert summed(plan, "replicated", "h.1.").keys() == norms | {"attn.c_proj.bias", "mlp.c_proj.bias"}
    assert summed(plan, "replicated", "ln_f.").keys() == {"weight", "bias"}
    assert not summed(training(DATA / "gpt2", "--tp", 2), "replicated")


@pytest.mark.parametrize(
    ("tp", "holders"), [(2, None), (3, [[0, 1], [1, 2]]), (6, [[0, 1, 2], [3, 4, 5]])], ids=["tp2", "tp3", "tp6"]
)
def test_only_the_holders_of_a_kv_head_sum_it(tp, holders):
    llama(heads=6, kv_heads=2, head_dim=8, hidden=32)
    sums = summed(training("model", "--tp", tp), "repeated", "layers.0.self_attn.")
    assert {name: one["holders"] for name, one in sums.items()} == (
        dict.fromkeys(["k_proj.weight", "v_proj.weight"], holders) if holders else {}
    )
    # At tp 3 the middle rank has both heads.
    assert all(one["bytes"] == (2 if tp == 3 else 1) * 8 * 32 * 4 for one in sums.values())


def test_a_norm_that_spans_ranks_sums_its_sums_again():
    plan = training(config_of("olmo2"), "--tp", 2)
    modules = [one["module"] for one in plan["backward_collectives"] if "layers.0." in one["module"]]
    parts = ["mlp", "self_attn", "self_attn.k_norm", "self_attn.q_norm"]
    assert sorted(modules) == [f"model.layers.0.{part}" for part in parts]


def test_what_only_chooses_has_no_gradient():
    plan = training(config_of("deepseek_v32"), "--tp", 2, "--dp", 2)
    trained = summed(plan, "data_parallel").keys()
    held = {one["name"] for one in plan["tensors"] if ".experts." not in one["name"]}
    choosing = {name for name in held if ".indexer." in name or name.endswith("e_score_correction_bias")}
    assert len(choosing) > 2
    assert held - trained == choosing


def test_a_router_needs_no_sum_if_the_experts_are_summed_before_it_weighs_them():
    """Their bias is added to whole results."""
    assert not summed(training(DATA / "gpt_oss", "--tp", 2), "replicated", "router")
    assert summed(training(DATA / "glm4_moe", "--tp", 2), "replicated", "mlp.gate.")
    # It weighs their inputs.
    assert summed(training(config_of("llama4_text"), "--tp", 2), "replicated", "router")


def test_experts_are_summed_over_fewer_ranks_and_divided_by_as_many():
    plan = training(DATA / "glm4_moe", "--ep", 2, "--dp", 3)
    assert going_back(plan, "layers.3.") == [("all_to_all", "ep")] * 2
    axes = {name: one["axes"] for name, one in summed(plan, "data_parallel", "layers.3.mlp.").items()}
    assert (axes["experts.*.up_proj.weight"], axes["gate.weight"], plan["replicas"]) == (["dp"], ["dp", "ep"], 6)


def test_a_pipeline_sends_back_and_sums_a_tied_table():
    plan = training(DATA / "gpt2", "--pp", 4)
    assert going_back(plan) == [("send", "pp")] * 3
    assert [(one["weight"], one["kind"], one["holders"]) for one in plan["gradient_sums"]] == [
        ("transformer.wte.weight", "tied", [[0, 3]])
    ]


def test_fsdp_and_cp_scatter_what_they_gathered():
    plan = training(DATA / "llama", "--fsdp", 2, "--cp", 2)
    # Seven matrices and two norms; the keys and the values.
    assert Counter(going_back(plan, "layers.2.")) == {("reduce_scatter", "fsdp"): 9, ("reduce_scatter", "cp"): 2}
    assert [one["axes"] for one in plan["gradient_sums"]] == [["cp"]] * len(plan["tensors"])
    assert plan["replicas"] == 2


def test_the_text_and_the_report():
    flags = ("plan", config_of("qwen3", num_hidden_layers=2), "--tp", 2, "--dp", 2, "--training")
    text = " ".join(sw(*flags, "--why", "--report", "plan.html").stdout.split())
    assert "5 collectives" in text.partition("for one forward pass")[2]
    assert "model.layers.{0-1}.self_attn.q_norm.weight tp all" in text
    assert "rms_norm gives each rank a share of the gradient of operand 1" in text
    assert "every gradient is divided by 2" in text
    assert text.count("over dp") == 1
    page = Path("plan.html").read_text()
    assert "Collectives of its backward pass" in page
    assert "q_norm.weight" in page.partition("Gradients that are summed")[2]


def test_a_job_file_and_python_say_the_same(shardwright):
    expected = training(DATA / "llama", "--tp", 2)["backward_collectives"]
    job = write("job.toml", "gradients = true\nseq = 16\n[mesh]\ntp = 2\n[training]\nzero = 1\n")
    assert sw_json("plan", DATA / "llama", "--config", job)["backward_collectives"] == expected
    assert shardwright.plan(DATA / "llama", tp=2, seq=16, training=True)["backward_collectives"] == expected
    assert "backward_collectives" not in shardwright.plan(DATA / "llama", tp=2, training={"zero": 1})


def test_weights_that_are_not_run_are_named():
    (note,) = [one for one in training(config_of("llava"), "--tp", 2)["notes"] if "does not run" in one]
    assert "vision_tower" in note or "multi_modal_projector" in note
    assert not training(DATA / "glm4_moe", "--dp", 2)["notes"]


def test_no_family_is_no_empty_list():
    refused("plan", DATA / "llama", "--family", "none", "--training", says="no family says what the model computes")


@pytest.mark.parametrize("model_type", KEPT if os.environ.get("SHARDWRIGHT_TEST_PEERS") else KEPT[::40])
def test_every_type_has_a_backward_pass(model_type, shardwright):
    model = config_of(model_type)
    for mesh in ({"tp": 2, "dp": 2}, {"tp": 2, "cp": 2, "sequence_parallel": True}, {"pp": 2, "fsdp": 2}):
        plan = shardwright.plan(model, training=True, quiet=True, **mesh)
        back = {axis for one in plan["backward_collectives"] for axis in one["axes"]}
        sums = {axis for one in plan["gradient_sums"] for axis in one["axes"]}
        assert back | sums == mesh.keys() - {"sequence_parallel"}
        assert "dp" not in back
