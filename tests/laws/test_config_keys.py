"""A config means what it means to transformers, however it is spelled."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import DATA, all_raw, distance, llama, load, logits, merges_to, refused, same, save, save_raw, sw, write

ABSENT = object()
IDS = np.arange(3, 27).reshape(2, 12)
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 3.0}
LONG = {"short_factor": [1, 1.1, 1.2, 1.3], "long_factor": [1, 2, 4, 8]}
TRAINED = "original_max_position_embeddings"
ALTERNATE = ["sliding_attention", "full_attention"]


def edit(folder, changes, inside=None):
    config = json.loads(Path(folder, "config.json").read_text())
    table = config[inside] if inside else config
    for key, value in changes.items():
        table.pop(key, None) if value is ABSENT else table.update({key: value})
    write(Path(folder, "config.json"), json.dumps(config))
    return config


def variant(name, folder, changes):
    shutil.copytree(DATA / name, folder)
    edit(folder, changes)
    return folder


def old_rope(scaling, **more):
    return {"rope_parameters": ABSENT, "rope_scaling": scaling, **more}


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("llama", old_rope(YARN | {TRAINED: 64}, **{TRAINED: 8}), old_rope(YARN | {TRAINED: 8})),
        ("llama", old_rope(LLAMA3 | {TRAINED: 64}, **{TRAINED: 8}), old_rope(LLAMA3 | {TRAINED: 8})),
        ("llama", old_rope(None, partial_rotary_factor=0.5), old_rope(None)),
        ("llama", {"rope_scaling": {}, "rope_parameters": LINEAR}, old_rope(LINEAR)),
        ("glm4_moe", {"norm_topk_prob": None}, {"norm_topk_prob": False}),
    ],
)
def test_two_spellings_of_one_setting_compute_the_same(name, one, other):
    result = logits(variant(name, "one", one), IDS)
    assert same(result, logits(variant(name, "other", other), IDS))
    assert np.abs(result - logits(DATA / name, IDS)).max() > 1e-3


def test_gpt2_can_look_ahead():
    later = np.concatenate([IDS[:, :-1], IDS[:, :1]], axis=1)
    assert same(logits(DATA / "gpt2", IDS)[:, 0], logits(DATA / "gpt2", later)[:, 0])
    variant("gpt2", "model", {"is_causal": False})
    assert np.abs(logits("model", IDS)[:, 0] - logits("model", later)[:, 0]).max() > 1e-3


def test_a_multimodal_gemma_does_not_cap_its_logits():
    inner = edit(variant("gemma3_text", "model", {}), {"final_logit_softcapping": 1.0})
    assert distance("model", "model") > 0.1
    write("model/config.json", json.dumps({"model_type": "gemma3", "text_config": inner}))
    assert distance("model", "model") < 1e-4


@pytest.mark.parametrize("format", ["native", "megatron", "vllm"])
def test_counts_may_be_written_as_reals(format):
    config = edit(variant("llama", "model", {}), {})
    edit("model", {key: float(value) for key, value in config.items() if type(value) is int})
    sw("split", "model", "--tp", 2, "--format", format, "-o", "out", "--no-sync")
    assert merges_to("out")
    assert distance("model", "model") < 1e-4


def test_half_a_row_is_refused():
    llama(vocab_size=64.5)
    refused("plan", "model", says=["vocab_size", "whole number"])


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ({"model_type": "mistral3"}, {"tie_word_embeddings": False}),
        ({"model_type": "internvl"}, {}),
        ({"model_type": "llava", "tie_word_embeddings": True}, {"tie_word_embeddings": False}),
        ({"model_type": "llava", "tie_word_embeddings": False}, {"tie_word_embeddings": True}),
    ],
)
def test_a_multimodal_model_is_tied_by_either_level_of_its_config(outer, inner):
    llama("plain", tied=True)
    config = edit(shutil.copytree("plain", "model"), {"tie_word_embeddings": ABSENT} | inner)
    write(
        "model/config.json", json.dumps(outer | {"architectures": ["AForConditionalGeneration"], "text_config": config})
    )
    save_raw("model/model.safetensors", {"language_model." + name: entry for name, entry in all_raw("plain").items()})
    sw("split", "model", "--tp", 2, "--pp", 2, "-o", "out", "--no-sync")
    assert merges_to("out")
    assert same(logits("model", IDS), logits("plain", IDS))


def test_a_head_that_is_stored_is_used_though_the_config_says_tied():
    assert distance(variant("llama", "model", {"tie_word_embeddings": True}), "model", "--tp", 2, "--pp", 2) < 1e-4


@pytest.mark.parametrize("task", ["LlamaForSequenceClassification", "LlamaForCausalLM"])
def test_a_reward_model_needs_no_head(task):
    def score(tensors):
        tensors["score.weight"] = tensors.pop("lm_head.weight")[:1]

    llama(change=score, architectures=[task])
    sw("split", "model", "--tp", 2, "--pp", 2, "-o", "out", "--no-sync")
    assert merges_to("out")
    llama("base", architectures=["LlamaForCausalLM"])
    Path("model/config.json").unlink()
    sw("split", "model", "--base", "base", "--tp", 2, "-o", "again", "--no-sync")
    assert merges_to("again")


def test_a_language_model_that_has_lost_its_head_is_refused():
    llama(change=lambda tensors: tensors.pop("lm_head.weight"), architectures=["LlamaForCausalLM"])
    refused("split", "model", "--tp", 2, "-o", "out", says=["lm_head.weight", "missing"])


SIZES = {"vocab_size": 67, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DENSE = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1,
                 "eos_token_id": 2}  # fmt: skip
HEADS = DENSE | {"head_dim": 8}
ROUTED = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
GROUPS = ROUTED | {"first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
LATENT = {"kv_lora_rank": 10, "q_lora_rank": 6, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6, "v_head_dim": 8,
          "num_key_value_heads": 4}  # fmt: skip
ROPES = [
    old_rope(None),
    old_rope(None, rope_theta=50.0, rotary_emb_base=70),
    old_rope(None, partial_rotary_factor=0.5),
    {"rope_parameters": {"rope_theta": 30.0, "partial_rotary_factor": 0.5}, "rope_theta": 90.0},
]
SCALED = [
    old_rope(YARN),
    old_rope(YARN | {TRAINED: 64}, **{TRAINED: 8}),
    old_rope(LLAMA3 | {TRAINED: 64}, **{TRAINED: 8}),
    old_rope({"type": "linear", "factor": 3.0}),
    old_rope(YARN | {TRAINED: 256, "truncate": False, "beta_fast": 0, "mscale": 0.5, "mscale_all_dim": 2.0}),
    old_rope(YARN, max_position_embeddings=ABSENT),
    {"rope_scaling": {}, "rope_parameters": LINEAR | {"rope_theta": 40.0}},
    {"rope_scaling": LINEAR, "rope_parameters": {"rope_type": "default", "rope_theta": 40.0}},
]
STRAY = {"attention_bias": True, "mlp_bias": True}
WINDOWS = [
    {"sliding_window": 3},
    {"sliding_window": 3, "layer_types": ALTERNATE, "use_sliding_window": True},
    {"sliding_window": 3, "layer_types": ABSENT, "use_sliding_window": True, "max_window_layers": 1},
]
COMMON = [{"hidden_act": "gelu"}, {"rms_norm_eps": 0.1}, {"rms_norm_eps": ABSENT}, {"tie_word_embeddings": True}]
DECODER = ROPES + SCALED + WINDOWS + COMMON
CAPS = [{"final_logit_softcapping": value} for value in (1.0, None, ABSENT)] + [{"query_pre_attn_scalar": 3}]
ROUTING = [{"norm_topk_prob": value} for value in (True, False, ABSENT)] + [{"routed_scaling_factor": ABSENT}]

# For each class, a small model, and the changes to its config.json to try.
CLASSES = {
    "LlamaForCausalLM": (DENSE, [*DECODER, old_rope(YARN | {"factor": None, TRAINED: 256, "truncate": None}),
                                 old_rope({"rope_type": "longrope", **LONG}, **{TRAINED: 8})]),
    "MistralForCausalLM": (HEADS, [*DECODER, STRAY]),
    "MixtralForCausalLM": (HEADS | {"num_local_experts": 4}, [*DECODER, STRAY, {"num_experts_per_tok": ABSENT}]),
    "Phi3ForCausalLM": (DENSE, ROPES + WINDOWS + COMMON + [STRAY] + [
        old_rope({"type": kind, **LONG, TRAINED: 8}, max_position_embeddings=8192, **{TRAINED: length})
        for kind, length in (("su", 8), ("yarn", 64), ("longrope", ABSENT))]),
    "Qwen2ForCausalLM": (DENSE, [*DECODER, STRAY]),
    "Qwen3ForCausalLM": (HEADS, [*DECODER, {"mlp_bias": True}]),
    "Qwen3MoeForCausalLM": (DENSE | ROUTED | {"num_experts": 4}, DECODER + ROUTING),
    "Gemma2ForCausalLM": (HEADS, DECODER + CAPS + [{"attn_logit_softcapping": v} for v in (0.1, None, ABSENT)]),
    "Gemma3ForCausalLM": (HEADS | {"layer_types": ALTERNATE}, ROPES + SCALED[:6] + WINDOWS + COMMON + CAPS + [
        {"rope_scaling": LINEAR, "rope_parameters": {"full_attention": {"rope_theta": 20.0}}},
        old_rope(None, rope_local_base_freq=20.0)]),
    "Glm4MoeForCausalLM": (HEADS | GROUPS, DECODER + ROUTING + [old_rope(None, partial_rotary_factor=v)
                                                                for v in (None, ABSENT, 0.4)]),
    "DeepseekV3ForCausalLM": (DENSE | GROUPS | LATENT, DECODER + ROUTING + [
        {"norm_topk_prob": None}, {"rope_interleave": None}, {"rope_interleave": ABSENT}]),
    "GptOssForCausalLM": (HEADS | {"num_local_experts": 6, "num_experts_per_tok": 2}, [
        *ROPES[:2], *DECODER[3:], {"num_experts_per_tok": ABSENT, "experts_per_token": 2}, {"swiglu_limit": 0.2}]),
    "GPTNeoXForCausalLM": (SIZES | {"intermediate_size": 24}, ROPES + SCALED + [
        old_rope(None, rotary_pct=0.4), {"use_parallel_residual": False}, {"num_key_value_heads": 2}]),
    "FalconForCausalLM": (SIZES | {"multi_query": False, "parallel_attn": False}, ROPES + SCALED + [
        {"multi_query": None}, {"parallel_attn": None}, {"activation": "relu"}]),
    "GPT2LMHeadModel": (SIZES, [{"is_causal": False}, {"num_attention_heads": 2}, {"scale_attn_weights": False},
                                {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}]),
    "BertModel": (SIZES | {"intermediate_size": 24}, [{"hidden_act": "relu"}, {"layer_norm_eps": 0.1}]),
    "RobertaModel": (SIZES | {"intermediate_size": 24}, [{"pad_token_id": 0}]),
    "T5ForConditionalGeneration": (
        {"vocab_size": 67, "d_model": 32, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 4},
        [{"tie_word_embeddings": False, "scale_decoder_outputs": ABSENT}, {"scale_decoder_outputs": False},
         {"dense_act_fn": "silu"}, {"feed_forward_proj": "gelu", "dense_act_fn": ABSENT},
         {"feed_forward_proj": "gated-gelu", "is_gated_act": False}, {"relative_attention_max_distance": 20}]),
}  # fmt: skip


def difference_from_transformers(architecture, folder):
    import torch
    import transformers

    # AutoConfig decides the class: it takes some Mistrals for Ministrals.
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, "MinistralForCausalLM" if config.model_type == "ministral" else architecture)
    model = kind.from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    file = Path(folder, "expected/reference.safetensors")
    inputs = {name: torch.tensor(values) for name, values in load(file).items() if name.endswith("_ids")}
    sw("forward", folder, "--input", file, "-o", "result.safetensors", "--force", "--no-sync")
    ((name, result),) = load("result.safetensors").items()
    with torch.no_grad():
        return np.abs(model(**inputs, use_cache=False)[name].numpy() - result).max()


@pytest.mark.parametrize("architecture", CLASSES)
def test_each_key_means_what_it_does_to_transformers(peers, architecture):
    import references
    import torch

    options, changes = CLASSES[architecture]
    more = {"decoder_input_ids": torch.arange(18).view(2, 9)} if architecture.startswith("T5") else {}
    references.make("model", architecture, json.loads(json.dumps(options)), **more)
    saved = Path("model/config.json").read_text()
    wrong = []
    for change in [{}, *changes]:
        write("model/config.json", saved)
        edit("model", change)
        if not (difference := difference_from_transformers(architecture, "model")) < 1e-4:
            wrong.append((change, difference))
    assert not wrong

    # Borrowed for another type, the family must know every key that its own class writes.
    write("model/config.json", saved)
    family = json.loads(sw("plan", "model", "--json").stdout)["family"]
    edit("model", {"model_type": "novel"})
    assert distance("model", "model", "--family", family) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "text", "changes"),
    [
        ("Mistral3", {"model_type": "mistral", "sliding_window": 3}, {"layer_types": ALTERNATE}),
        ("Llava", {"model_type": "llama"}, {"model_type": ABSENT}),
        ("InternVL", {"model_type": "qwen2"}, {}),
        ("Gemma3", {}, {"final_logit_softcapping": 1.0}),
    ],
)
def test_multimodal_models_are_read_as_transformers_reads_them(peers, architecture, text, changes):
    import references

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2,
              "image_size": 28, "patch_size": 14}  # fmt: skip
    options = {"text_config": HEADS | text, "vision_config": vision, "tie_word_embeddings": True}
    options |= {"mm_tokens_per_image": 4} if architecture == "Gemma3" else {}
    references.make("model", architecture + "ForConditionalGeneration", options)
    assert not any("lm_head" in name for name in all_raw("model"))
    edit("model", changes, inside="text_config")
    edit("model", {"rms_norm_eps": 0.5, "rope_scaling": LINEAR})
    assert difference_from_transformers(architecture + "ForConditionalGeneration", "model") < 1e-4


def test_t5_uses_each_table_that_is_stored(peers):
    import references
    import torch

    architecture = "T5ForConditionalGeneration"
    references.make("model", architecture, CLASSES[architecture][0], decoder_input_ids=torch.arange(18).view(2, 9))
    tensors = load("model/model.safetensors")
    names = ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"]
    own = {name: np.roll(tensors["shared.weight"], 1 + i, axis=0) for i, name in enumerate(names)}
    save("model/model.safetensors", tensors | own, {"format": "pt"})
    assert difference_from_transformers(architecture, "model") < 1e-4


def test_the_types_that_are_tied_by_default_are_those_of_transformers(peers):
    import tomllib
    from support import ROOT
    from transformers import CONFIG_MAPPING

    listed = tomllib.loads((ROOT / "plugins/huggingface/huggingface.conventions.toml").read_text())["config"]
    classes = {kind.model_type: kind for kind in CONFIG_MAPPING.values()}
    tied = {name for name, kind in classes.items() if getattr(kind, "tie_word_embeddings", None) is True}
    assert tied == set(listed["tied_types"]) & classes.keys()
