"""SwissArmyTransformer, Meta and the engines: a file for each tp rank, which does not say where it lies."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from archives import as_views, torch_load, torch_save
from judging import computes, copy_of, judge, kept_and_fresh, merged, written_by
from support import DATA, all_raw, llama, load, load_raw, refused, same, shared, sw, write


def sat_ranks(folder):
    return [torch_load(path)["module"] for path in sorted(Path(folder).glob("*/mp_rank_*"))]


@kept_and_fresh
@pytest.mark.parametrize("model", ["llama", "decoder"])
def test_sat_merges_and_partitions_as_its_own_layers_do(age, model):
    folder = written_by("sat", age)
    assert merged(folder / model, "--names", "stored")[0] == load_raw(folder / f"{model}.safetensors")
    sw("reshard", folder / model, "--format", "sat", "-o", "one")
    sw("reshard", "one", "--tp", 2, "--format", "sat", "-o", "two")
    for ours, theirs in zip(sat_ranks("two"), sat_ranks(folder / model), strict=True):
        assert ours.keys() == theirs.keys()
        assert all(same(ours[name], theirs[name]) for name in ours if "inv_freq" not in name)
        assert all(np.allclose(ours[name], theirs[name], rtol=1e-6) for name in ours if "inv_freq" in name)


def test_sats_llama_becomes_a_hugging_face_model():
    folder = written_by("sat")
    merged(folder / "llama")
    ours, whole = load("merged/model.safetensors"), load(folder / "llama.safetensors")
    biases = [ours[f"model.layers.0.self_attn.{part}_proj.bias"] for part in "qkv"]
    assert same(np.concatenate(biases), whole["transformer.layers.0.attention.query_key_value.bias"])
    assert same(ours["model.layers.0.mlp.gate_proj.weight"], whole["mixins.mlp.gate_proj.0.weight"])
    sw("verify", "merged", "--tp", 2)
    assert "keep the names" in merged(folder / "decoder")[1]


def test_sat_with_another_rotary_base_gets_no_guessed_config():
    for path in copy_of(written_by("sat") / "llama").glob("5/*"):
        state = torch_load(path)
        state["module"]["mixins.rotary.rotary_emb.inv_freq"] = np.float32([1, 0.5])
        torch_save(path, as_views(state))
    refused("merge", "copy", "-o", "out", says=["inv_freq", "--base"])


def test_sat_loads_and_merges_ours(peers):
    tensors = llama(vocab=1002)
    sw("split", "model", "--tp", 2, "--format", "sat", "-o", "llama")
    sw("split", DATA / "gpt2", "--tp", 2, "--format", "sat", "-o", "gpt2")
    judge("sat", "merge", "llama", "gpt2")
    whole = load("llama.safetensors")
    parts = [tensors[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkv"]
    assert same(whole["transformer.layers.1.attention.query_key_value.weight"], np.vstack(parts))
    assert same(whole["transformer.word_embeddings.weight"], tensors["model.embed_tokens.weight"])
    assert same(load("gpt2.safetensors")["transformer.layers.3.attention.query_key_value.weight"],
                load(DATA / "gpt2/model.safetensors")["transformer.h.3.attn.c_attn.weight"].T)  # fmt: skip


@kept_and_fresh
@pytest.mark.parametrize("name", ["meta2", "meta3"])
def test_metas_model_keeps_its_logits(age, name):
    folder = written_by("torch", age)
    merged(folder / name)
    assert computes("merged", folder / "meta_logits.safetensors")
    assert sorted(os.listdir("merged")) == ["config.json", "model.safetensors"]
    first = torch_load(folder / name / "consolidated.00.pth")["layers.0.attention.wk.weight"]
    assert same(load("merged/model.safetensors")["model.layers.0.self_attn.k_proj.weight"][:4], first[[0, 2, 1, 3]])


def test_metas_missing_files():
    folder = copy_of(written_by("torch") / "meta3")
    os.rename(folder / "params.json", "params.json")
    refused("merge", folder, "-o", "out", says=["never guessed", "--base"])
    os.rename("params.json", folder / "params.json")
    (folder / "consolidated.03.pth").unlink()
    refused("merge", folder, "-o", "out", says=["attention.wq.weight", "a last rank's file may be missing"])
    (folder / "consolidated.02.pth").rename(folder / "consolidated.03.pth")
    refused("merge", folder, "-o", "out", says=["consolidated.02.pth is missing"])


def test_sharded_state_refusals():
    llama(heads=12, kv_heads=4, head_dim=2, width=48)
    refused("split", "model", "--tp", 6, "--format", "vllm", "-o", "out", says=["even cuts", "tp = 1, 2, 4\n"])
    refused("split", "model", "--pp", 9, "--format", "vllm", "-o", "out", says=["more stages than layers"])
    sw("split", "model", "--tp", 4, "--format", "vllm", "-o", "out")
    os.remove("out/model-rank-3-part-0.safetensors")
    refused("merge", "out", "-o", "whole", says=["qkv_proj", "a last rank's file may be missing"])
    config = json.loads(Path("model/config.json").read_text())
    write("model/config.json", json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    refused("split", "model", "--format", "sglang", "-o", "fp8", says=["quantised"])


@pytest.mark.parametrize("model", ["mistral", "qwen2", "qwen3", "phi3", "gemma2"])
def test_other_models_there_and_back(model):
    source = shared(f"zoo/tiny/{model}")
    sw("split", source, "--tp", 8, "--format", "vllm", "-o", "out")
    assert merged("out")[0] == all_raw(source)


def test_a_chain_through_every_format():
    source = DATA / "llama"
    for step, (name, tp) in enumerate(
        [("megatron", 4), ("vllm", 8), ("dcp", 3), ("sat", 2), ("dcp-safetensors", 5), ("native", 2)]
    ):
        sw("reshard", source, "--tp", tp, "--format", name, "-o", f"step{step}")
        source = f"step{step}"
        sw("verify", source, "--against", DATA / "llama")
    assert merged(source)[0] == all_raw(DATA / "llama")
    assert sorted(os.listdir("merged")) == ["config.json", "model.safetensors"]


def test_a_users_naming_extends_a_shipped_one():
    tensors = llama(change=lambda tensors: tensors.update({"value_head.weight": np.eye(4, dtype=np.float32)}))
    refused(
        "split", "model", "--tp", 2, "--format", "sglang", "-o", "out", says=["value_head.weight", "--output-names"]
    )
    naming = write(
        "critic.naming.toml",
        'extends = "sglang"\n[[tensor]]\nstored = "v.weight"\nholds = "value_head.weight"\ncut = 1\n',
    )
    sw("split", "model", "--tp", 2, "--format", "sglang", "--plugin", naming, "--output-names", "critic", "-o", "out")
    assert same(load("out/model-rank-1-part-0.safetensors")["v.weight"], tensors["value_head.weight"][:, 2:])
    assert merged("out", "--plugin", naming, "--names", "critic")[0] == all_raw("model")
