"""Megatron-Core's checkpoints. The expected logits are those of its own forward pass."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from archives import as_views, tensor, torch_load, torch_save
from judging import computes, copy_of, judge, kept_and_fresh, merged, native_state, written_by
from support import DATA, all_raw, llama, load, refused, same, shared, sw, write

MODELS = ["llama", "qwen2", "mixtral", "gpt2"]


def rewrite(folder, change, pattern="*"):
    """Changes the states in a legacy checkpoint's rank files."""
    for path in Path(folder).glob(f"iter_*/mp_rank_{pattern}/*.pt"):
        state = torch_load(path)
        del state["args"].params_dtype
        change(state)
        torch_save(path, as_views(state))


@kept_and_fresh
@pytest.mark.parametrize("kind", ["dist", "legacy"])
@pytest.mark.parametrize("model", MODELS)
def test_the_merged_model_computes_what_megatron_does(age, kind, model):
    folder = written_by("megatron", age) / model
    notes = merged(folder / kind)[1]
    assert "iter_0000007, the latest step" in notes and "derived" in notes and "still needs: tokenizer" in notes
    assert json.loads(Path("merged/config.json").read_text())["model_type"] == model
    assert computes("merged", folder / "logits.safetensors")
    assert computes(folder / kind, folder / "logits.safetensors", "--tp", 2)


@pytest.mark.parametrize("model", MODELS)
def test_transformers_agrees_with_the_derived_config(peers, model):
    import torch
    from transformers import AutoModelForCausalLM

    folder = written_by("megatron") / model
    merged(folder / "dist")
    loaded, report = AutoModelForCausalLM.from_pretrained("merged", output_loading_info=True)
    assert not any(report.values())
    reference = load(folder / "logits.safetensors")
    logits = loaded(torch.tensor(reference["input_ids"])).logits.detach().numpy()
    assert np.abs(logits - reference["logits"]).max() < 1e-4


def test_megatron_loads_and_runs_ours_at_another_layout(peers):
    for model in MODELS:
        merged(written_by("megatron") / model / "legacy")
        sw("split", "merged", "--tp", 4, "--pp", 1 + (model == "llama"), "--format", "megatron", "-o", model)
    judge("megatron", "run", '{"tp": 2}', *(f"{model}/release" for model in MODELS))
    for model in MODELS:
        expected = load(written_by("megatron") / model / "logits.safetensors")["logits"]
        assert np.abs(load(f"{model}/logits.out")["logits"] - expected).max() < 1e-4


def test_from_megatron_to_text(gpt2):
    from transformers import pipeline

    sw("split", gpt2, "--tp", 2, "--pp", 2, "--format", "megatron", "--no-sync", "-o", "trained")
    notes = merged("trained/release", "--base", gpt2)[1]
    assert "wte.weight[50257:50432] (padding that the format added)" in notes and "still needs" not in notes
    texts = [pipeline("text-generation", model)("The capital of France", max_new_tokens=8, do_sample=False)
             for model in ("merged", gpt2)]  # fmt: skip
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    "model", ["llama", "mistral", "qwen2", "qwen3", "phi3", "gpt2", "mixtral", "qwen3_moe", "deepseek_v3"]
)
def test_there_and_back(model):
    source = shared(f"zoo/tiny/{model}")
    sw("split", source, "--tp", 4, "--pp", 2, "--format", "megatron", "-o", "out")
    assert merged("out")[0] == all_raw(source)
    # With only the stored arguments to go by.
    assert computes("out/release", source / "expected/reference.safetensors")


def test_the_stored_tensors_are_interleaved_stacked_and_padded():
    tensors = llama(vocab=65)
    sw("split", "model", "--tp", 2, "--format", "megatron", "-o", "out")
    merged("out", "--names", "stored")
    stored = load("merged/model.safetensors")
    for layer in range(2):
        parts = [tensors[f"model.layers.{layer}.self_attn.{part}_proj.weight"].reshape(2, -1, 32) for part in "qkv"]
        assert same(stored["decoder.layers.self_attention.linear_qkv.weight"][layer], np.hstack(parts).reshape(-1, 32))
    assert same(stored["output_layer.weight"], np.pad(tensors["lm_head.weight"], ((0, 256 - 65), (0, 0))))


def test_what_cannot_be_carried_is_listed_with_its_flag():
    notes = sw("split", written_by("megatron") / "llama/dist", "--format", "dcp", "-o", "out").stderr
    for phrase in ("dp_reshardable", "--dist-ckpt-optim-fully-reshardable", "--no-load-rng"):
        assert phrase in notes


def test_reshardable_moments_go_through_their_parameters_views():
    source = written_by("megatron") / "qwen2/dist"
    state = native_state(source)
    for part in "qkv":
        name = f"model.layers.1.self_attn.{part}_proj.weight"
        assert same(state[f"optimizer.state.exp_avg.{name}"], -state[name])
    sw("reshard", source, "--tp", 2, "--format", "megatron", "-o", "out")
    sw("check", "out", "--against", source)
    assert native_state("out").keys() == state.keys()
    assert Path("out/iter_0000007/common.pt").read_bytes() == (source / "iter_0000007/common.pt").read_bytes()


def test_a_head_count_that_the_arguments_lack_comes_from_the_base():
    source = written_by("megatron") / "llama/legacy"
    expected = merged(source)[0]
    shutil.move("merged", "base")
    rewrite(copy_of(source), lambda state: setattr(state["args"], "num_attention_heads", None))
    refused("merge", "copy", "-o", "out", says=["num_attention_heads", "--base"])
    sw("check", "copy")
    assert merged("copy", "--base", "base")[0] == expected


def test_the_base_fixes_the_vocabulary_and_must_be_the_same_model():
    source = written_by("megatron") / "llama/legacy"
    merged(source)
    config = json.loads(Path("merged/config.json").read_text())
    Path("base").mkdir()
    files = {
        "config.json": json.dumps(config),
        "tokenizer.json": "{}",
        "chat_template.jinja": "x",
        "generation_config.json": "{}",
    }
    for name, text in files.items():
        write(f"base/{name}", text)
    rewrite(copy_of(source), lambda state: setattr(state["args"], "vocab_size", None))
    tensors, notes = merged("copy")
    assert tensors["lm_head.weight"][1] == (48, 16) and "the padding stays" in notes
    assert merged("copy", "--base", "base")[0]["lm_head.weight"][1] == (37, 16)
    assert all(Path("merged", name).read_text() == text for name, text in files.items())
    write("base/config.json", json.dumps(config | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 2}))
    refused("merge", "copy", "--base", "base", "-o", "out", says=["another model's", "num_attention_heads = 8"])


def test_damage_to_files_for_each_rank():
    folder = copy_of(written_by("megatron") / "qwen2/legacy")
    norm = "decoder.final_layernorm.weight"
    rewrite(folder, lambda state: state["model"].update({norm: tensor(state["model"][norm] + 1)}), "01_001")
    refused("merge", folder, "-o", "out", says=["model.norm.weight", "mp_rank_00_001", "mp_rank_01_001", "disagree"])
    shutil.rmtree(folder / "iter_0000007/mp_rank_01_001")
    refused("merge", folder, "-o", "out", says=["mp_rank_01_001/model_optim_rng.pt is missing", "is not whole"])


def test_uneven_cuts_are_refused_with_the_sizes_that_work():
    refused(
        "split", DATA / "llama", "--tp", 3, "--format", "megatron", "-o", "out", says=["even cuts", "tp = 1, 2, 4, 8"]
    )
    refused("split", DATA / "llama", "--fsdp", 2, "--format", "megatron", "-o", "out", says=["fsdp"])
    refused(
        "split", DATA / "gemma3_text", "--format", "megatron", "-o", "out", says=["no place for", "pre_feedforward"]
    )


def test_a_stage_may_go_without_layers():
    sw("split", DATA / "llama", "--pp", 5, "--format", "megatron", "-o", "out", "--no-sync")
    sw("check", "out", "--against", DATA / "llama")
