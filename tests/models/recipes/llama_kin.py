"""Llama's dense kin."""

import numpy as np
from recipe import ABSENT, Recipe

# One for the embedding, whose vocabulary is cut, and two for each of the four blocks.
USUAL = {"all_reduce": 9}

LOCAL, FULL = "sliding_attention", "full_attention"
OLD_ROPE = {"rope_parameters": ABSENT, "rope_theta": 1e6}
LLAMA3 = {"rope_type": "llama3", "factor": 16.0, "original_max_position_embeddings": 8, "low_freq_factor": 1.0,
          "high_freq_factor": 4.0}  # fmt: skip
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.4, "factor": 2.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2, "layer_types": [FULL, LOCAL] * 2}


def longrope(pairs):
    return {"type": "longrope", "short_factor": [1 + i / 4 for i in range(pairs)], "long_factor": [3.0] * pairs}


def edge(values):
    """xIELU's is just below 0."""
    return np.full_like(values, -0.1)


def kin(config=None, collectives=USUAL, **more):
    return Recipe(config or {}, collectives=collectives, **more)


RECIPES = {
    "llama": kin(
        variants={
            "proportional": {"rope_parameters": PROPORTIONAL},
            "rope_scaling, as Llama 3.1 has it": OLD_ROPE | {"rope_scaling": LLAMA3},
        }
    ),
    "mistral": kin(),
    "ministral": kin({"head_dim": 24, "layer_types": [LOCAL, FULL] * 2}),
    "ministral3": kin(
        {"rope_parameters": {"type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 4,
                             "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
        variants={"a length at the top": {"original_max_position_embeddings": 6}},
    ),
    "qwen2": kin(WINDOWS),
    "qwen3": kin(WINDOWS),
    "phi3": kin(
        {"original_max_position_embeddings": 32},
        variants={"longrope": OLD_ROPE | {"rope_scaling": longrope(6), "partial_rotary_factor": 0.75}},
    ),
    "gemma": kin(variants={"the first uploads": {"hidden_act": "gelu", "hidden_activation": None}}),
    "gemma2": kin(),
    "gemma3_text": kin(),
    "exaone4": kin(
        variants={
            "no window": OLD_ROPE | {"sliding_window": None, "sliding_window_pattern": None, "layer_types": [FULL] * 4,
                                     "head_dim": 8, "rope_scaling": LLAMA3, "tie_word_embeddings": True},
            "a pattern in letters": {"sliding_window_pattern": "LLLG"},
        }
    ),
    "smollm3": kin(
        variants={
            "windows without a rope": {"use_sliding_window": True, "sliding_window": 5, "layer_types": ABSENT,
                                       "no_rope_layers": [0, 1, 1, 0]},
            "windows by the list": {"sliding_window": 5, "layer_types": [LOCAL, FULL] * 2},
        }
    ),
    "starcoder2": kin({"sliding_window": 5}, values={"sliding_window": [None]}),
    "apertus": kin(tensors={"*.eps": edge}),
    "apertus1p5_text": kin({"output_vocab_size": 110}, tensors={"*.eps": edge}),
    # Each block also has two norms that span ranks.
    "bitnet": kin(collectives={"all_reduce": 17}),
    "cohere": kin({"use_qk_norm": True, "logit_scale": 0.7}),
    "cohere2": kin({"logit_scale": 0.7}),
    "helium": kin({"head_dim": 16}),
    "hunyuan_v1_dense": kin(
        {"head_dim": 24},
        variants={"alpha": OLD_ROPE | {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}}},
    ),
    "hyperclovax": kin(
        {"embedding_multiplier": 3.0, "logits_scaling": 0.7, "residual_multiplier": 0.6, "attention_multiplier": 0.4}
    ),
    "nemotron": kin({"num_key_value_heads": 2}),
    "stablelm": kin({"qk_layernorm": True}),
    "exaone": kin(
        variants={
            "as published": {"num_hidden_layers": ABSENT, "rms_norm_eps": ABSENT, "hidden_act": ABSENT, "num_layers": 3,
                             "layer_norm_epsilon": 0.01, "activation_function": "relu"}
        }
    ),
    "internlm3": kin(
        variants={"as published": {"attention_bias": ABSENT, "mlp_bias": ABSENT, "qkv_bias": True, "bias": True}}
    ),
    "diffllama": kin({"num_attention_heads": 8, "num_key_value_heads": 4}),
}  # fmt: skip
RECIPES |= {
    name: kin()
    for name in (
        "arcee",
        "cwm",
        "ernie4_5",
        "glm",
        "glm4",
        "iquestcoder",
        "jais2",
        "nanochat",
        "seed_oss",
        "vaultgemma",
    )
}
