"""Checkpoints as people publish them, and families that users add."""

import json
import re

import numpy as np
import pytest
from support import (
    DATA,
    ROOT,
    all_raw,
    distance,
    load,
    logits,
    merges_to,
    ranks,
    refused,
    same,
    save,
    save_raw,
    sw,
    sw_json,
    write,
)

LLAMA, ROBERTA = DATA / "llama", DATA / "roberta"
ONES = ("F32", (2,), np.ones(2, "f4").tobytes())


def upload(source, rename=lambda name: name, extra=(), config=lambda config: config):
    tensors = {rename(name): entry for name, entry in all_raw(source).items() if rename(name)}
    save_raw("model/model.safetensors", tensors | dict.fromkeys(extra, ONES))
    write("model/config.json", json.dumps(config(json.loads((source / "config.json").read_text()))))


def works(source, noted=()):
    notes = sw("split", "model", "--tp", 2, "--pp", 2, "-o", "out").stderr
    assert all(name in notes for name in noted), notes
    assert distance("out", source) < 1e-4
    assert merges_to("out")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: "language_model." + name,
        lambda name: name.replace("model.", "model.language_model."),
        lambda name: "thinker.llm." + name,
    ],
)
def test_a_language_model_inside_a_multimodal_one(rename):
    vision = "vision_tower.encoder.layers.0.self_attn.q_proj.weight"
    upload(LLAMA, rename, [vision], lambda config: {"model_type": "llava", "text_config": config, "vision_config": {}})
    works(LLAMA, ["vision_tower"])
    assert [vision in held for held in ranks("out")] == [True, True, False, False]


def test_a_nested_config_leaves_out_its_defaults():
    write("config.json", json.dumps({"model_type": "llava", "text_config": {"model_type": "llama"}}))
    assert sw_json("inspect", "config.json")["parameters"] == 6_738_415_616  # Llama 2 7B


def test_an_encoder_with_a_prefix_old_names_a_buffer_and_a_head():
    def old(name):
        return "roberta." + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        )

    upload(
        ROBERTA, lambda name: "pooler" not in name and old(name), ["roberta.embeddings.position_ids", "classifier.bias"]
    )
    works(ROBERTA, ["position_ids", "classifier.bias"])


def test_an_extra_layer_is_kept_and_not_run():
    extra = ["model.layers.4.embed_tokens.weight", "model.layers.4.mlp.experts.0.up_proj.weight"]
    upload(DATA / "glm4_moe", extra=extra)
    works(DATA / "glm4_moe", ["model.layers.4"])
    assert sw_json("inspect", "model")["parameters"] == sw_json("inspect", DATA / "glm4_moe")["parameters"]


@pytest.mark.parametrize(("task", "extra"), [("LlamaForSequenceClassification", ["score.weight"]), ("LlamaModel", [])])
def test_a_model_without_a_head_gives_its_hidden_states(task, extra):
    upload(
        LLAMA, lambda name: name != "lm_head.weight" and name, extra, lambda config: config | {"architectures": [task]}
    )
    reference = LLAMA / "expected/reference.safetensors"
    sw("forward", "model", "--tp", 2, "--pp", 2, "--input", reference, "-o", "result.safetensors")
    head = np.frombuffer(all_raw(LLAMA)["lm_head.weight"][2], "<u2").astype("u4").reshape(131, 64) << 16
    assert (
        np.abs(load("result.safetensors")["last_hidden_state"] @ head.view("f4").T - load(reference)["logits"]).max()
        < 1e-4
    )


def test_a_layer_spread_over_files():
    tensors = all_raw(DATA / "glm4_moe")
    files = {name: f"model-0000{1 + i % 3}-of-00003.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_raw(f"model/{file}", {name: tensors[name] for name in tensors if files[name] == file})
    write("model/model.safetensors.index.json", json.dumps({"metadata": {}, "weight_map": files}))
    write("model/config.json", (DATA / "glm4_moe/config.json").read_text())
    works(DATA / "glm4_moe")


def test_a_vocabulary_padded_past_the_tokenizer_stays_whole():
    upload(LLAMA)
    write("model/tokenizer.json", json.dumps({"model": {"vocab": {str(i): i for i in range(100)}}}))
    works(LLAMA)


def test_token_types_are_read():
    upload(ROBERTA)
    ids = np.full((1, 4), 5)
    save("ids.safetensors", {"input_ids": ids, "token_type_ids": np.ones_like(ids)})
    refused("forward", "model", "--input", "ids.safetensors", "-o", "out", says=["token_type_ids[0, 0] is 1"])


@pytest.mark.parametrize("name", ["glm4_moe", "gemma3_text", "gpt_oss", "gpt2"])
def test_an_unknown_type_gets_the_closest_family(name):
    upload(DATA / name, config=lambda config: config | {"model_type": "novel"})
    says = ['model type "novel"', f"--family {name}", f'extends = "{name}"']
    refused("split", "model", "--tp", 2, "-o", "out", says=says)
    refused("verify", "model", says=says)
    assert says[1] in sw("inspect", "model").stderr
    assert distance("model", DATA / name, "--tp", 2, "--family", name) < 1e-4
    write("novel.toml", f'extends = "{name}"\nmodel_types = ["novel"]\n')
    assert distance("model", DATA / name, "--tp", 2, "--plugin", "novel.toml") < 1e-4


def test_a_family_that_differs_from_llama_in_names():
    names = {
        "self_attn": "attention",
        "o_proj": "wo",
        "input_layernorm": "attention_norm",
        "embed_tokens": "tok_embeddings",
    }
    upload(
        LLAMA,
        lambda name: re.sub("|".join(names), lambda m: names[m[0]], name),
        config=lambda c: c | {"model_type": "mine"},
    )
    write(
        "mine.toml",
        """extends = "llama"
        model.modules.embed.path = "model.tok_embeddings"
        [blocks.decoder.modules]
        attention_norm.path = "attention_norm"
        attention = { path = "attention", names.o = "wo" }""",
    )
    assert distance("model", LLAMA, "--tp", 3, "--plugin", "mine.toml") < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "says"),
    [
        ("llama", {"rope_scaling": {"rope_type": "axial"}}, "axial"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"hidden_act": "xielu"}, "xielu"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"layer_types": ["chunked_attention"] * 4}, "layer_types"),
        ("glm4_moe", {"topk_method": "greedy"}, "topk_method"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("roberta", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("roberta", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_mathematics_that_is_not_implemented_is_refused_by_name(name, changes, says):
    upload(DATA / name, config=lambda config: config | changes)
    refused("verify", "model", "--tp", 2, says=[says])
    refused("forward", "model", "--input", DATA / name / "expected/reference.safetensors", "-o", "x", says=[says])
    sw("split", "model", "--tp", 2, "-o", "out")


@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss", "glm4_moe"])
def test_decoding_with_a_cache_equals_running_again(name):
    ids = np.arange(3, 11).reshape(2, 4)
    logits(DATA / name, ids, "--tp", 3, "--ep", 2, "--generate", 6)
    generated = load("result.safetensors")["output_ids"]
    assert same(logits(DATA / name, generated[:, :-1])[:, 3:].argmax(-1), generated[:, 4:])


def test_the_manual_lists_every_model_type_and_encoding():
    page = (ROOT / "docs/models.md").read_text()
    assert all(f"`{name}`" in page for name in ("gptq", "awq", "fp8", "mxfp4"))
    passing = (ROOT / "docs/model-types.md").read_text().partition("## Types that do not pass")[0]
    assert [path.stem for path in (DATA / "models").glob("*.json") if f"| `{path.stem}` |" not in passing] == []
