"""Hybrids of attention and the delta rule, and models whose attention has a gate."""

import numpy as np
from recipe import ABSENT, Recipe

# One for the embedding, and in each of the four blocks one for the mixer, of either kind, and one for the MLP.
USUAL = {"all_reduce": 9}
# Memories fade slowly, so that the first token still counts at the last.
SLOW = {"*A_log": lambda values: values - 2}
# Where a query is nearly at right angles to the first keys, a head's norm blows up the rounding of both sides, beyond
# 1e-4. Small values let its epsilon damp that.
DAMPED = {"*conv1d.weight": lambda values: values / 4}
# Qwen's other norms add 1 to their weights.
CALM = SLOW | {
    "*conv1d.weight": lambda values: values / 8,
    "*layernorm.weight": lambda values: values - 0.9,
    "*_norm.weight": lambda values: values - 0.9,
    "model.norm.weight": lambda values: values - 0.9,
}


def short_text(config, random):
    return {"input_ids": random.randint(3, 100, (2, 14))}


def long_text(config, random):
    """Longer than the runs of tokens that either side's kernel takes at once."""
    return {"input_ids": random.randint(3, 100, (1, 70))}


def with_placeholders(config, random):
    """The tokens of an image and a video, though there are no pixels."""
    inputs = short_text(config, random)
    inputs["input_ids"][:, 4:6] = config["image_token_id"], config["video_token_id"]
    return inputs


QWEN = {
    "wide heads": {"linear_key_head_dim": 20, "linear_value_head_dim": 72},
    "three value heads for each key head": {"linear_num_value_heads": 6},
    "one tap": {"linear_conv_kernel_dim": 1},
    "an interval": {"layer_types": ABSENT, "full_attention_interval": 2},
    "older names of the blocks": {"layer_types": ["mamba", "attention", "mamba", "attention"]},
}
QWEN3_5 = QWEN | {
    "as published": {
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "partial_rotary_factor": ABSENT,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [1, 1, 1],
        },
    }
}
QWEN3_NEXT = QWEN | {
    "as published": {
        "layer_types": ABSENT,
        "full_attention_interval": 4,
        "rope_parameters": ABSENT,
        "rope_scaling": None,
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "use_sliding_window": False,
    },
    "no experts": {"num_experts": 0},
}

MIXED = ["linear_attention", "full_attention", "linear_attention", "linear_attention"]
WINDOWS = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]
DENSE_FIRST = ["dense", "sparse", "sparse", "sparse"]
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
PLAIN = {"rope_type": "default", "rope_theta": 50.0}
ROPES = {
    "yarn without a window": {
        "partial_rotary_factor": 0.5,
        "rope_parameters": {
            "full_attention": YARN | {"beta_fast": 64.0, "attention_factor": 1.0, "partial_rotary_factor": 0.5},
            "sliding_attention": PLAIN | {"partial_rotary_factor": 1.0},
            "original_max_position_embeddings": 16,
        },
    },
    "a share at the top, with yarn": {
        "partial_rotary_factor": 0.5,
        "rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN},
    },
    "a share at the top": {
        "partial_rotary_factor": 0.5,
        "rope_parameters": {"full_attention": PLAIN, "sliding_attention": PLAIN},
    },
}

KIMI = {
    "as published": dict.fromkeys(["layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads"], ABSENT)
    | {
        "linear_attn_config": {
            "full_attn_layers": [3, 4],
            "kda_layers": [1, 2],
            "head_dim": 8,
            "num_heads": 6,
            "short_conv_kernel_size": 3,
        },
        "first_k_dense_replace": 2,
        "head_dim": 16,
        "mla_use_nope": True,
        "moe_layer_freq": 1,
        "moe_router_activation_func": "sigmoid",
        "num_nextn_predict_layers": 0,
        "num_expert_group": 1,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "use_grouped_topk": True,
    },
    "wide heads": {"linear_head_dim": 40},
}
BAILING = {
    "as published": dict.fromkeys(
        ["layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads", "linear_conv_kernel_dim"], ABSENT
    )
    | {"head_dim": 20, "layer_group_size": 2, "short_conv_kernel_size": 3, "rope_parameters": ABSENT},
}
# In the one block with attention, the norms of Q and of K span the ranks.
OLMO = {"all_reduce": 11}


def slopes(values):
    return 0.5 ** np.arange(1, len(values.squeeze(0) if values.ndim == 4 else values) + 1)[:, None, None]


def fading_between(values):
    distance = np.subtract.outer(*[np.arange(values.shape[-1])] * 2)
    return np.tril(np.exp(-slopes(values) * np.abs(distance)))[None]


# MiniMax stores tables that follow from its slopes: how much fades since a block's start, until its end, and within it.
FADING = {
    "*.slope_rate": slopes,
    "*.query_decay": lambda values: np.exp(-slopes(values) * np.arange(1, values.shape[1] + 1)[:, None]),
    "*.key_decay": lambda values: np.exp(-slopes(values) * np.arange(values.shape[1])[::-1, None]),
    "*.diagonal_decay": fading_between,
}

RECIPES = {
    "minimax": Recipe(
        config={
            "block_size": 8,
            "linear_attn_alpha_factor": 1.3,
            "full_attn_beta_factor": 0.7,
            "mlp_alpha_factor": 1.2,
        },
        tensors=FADING,
        # The norm in each of the two blocks with linear attention spans the ranks.
        collectives={"all_reduce": 11},
    ),
    "qwen3_5_text": Recipe(
        tensors=CALM, inputs={"text": short_text, "long": long_text}, variants=QWEN3_5, collectives=USUAL
    ),
    "qwen3_5_moe_text": Recipe(tensors=CALM, variants=QWEN3_5, collectives=USUAL),
    "qwen3_next": Recipe(tensors=CALM, variants=QWEN3_NEXT, collectives=USUAL),
    "kimi_linear": Recipe(
        config={"layer_types": MIXED}, tensors=SLOW, variants=KIMI, values={"q_lora_rank": [12]}, collectives=USUAL
    ),
    "bailing_hybrid": Recipe(
        config={
            "layer_types": MIXED,
            "expert_swiglu_limit_list": [0, 0, 0.3, 0.6],
            "share_expert_swiglu_limit_list": [0, 0.5, 0, 0.2],
        },
        tensors=DAMPED,
        variants=BAILING,
        collectives=USUAL,
    ),
    "olmo_hybrid": Recipe(
        tensors=SLOW,
        variants={
            "no rope": {"rope_parameters": {"rope_theta": None}},
            "no rope, at the top": {"rope_parameters": ABSENT, "rope_theta": None},
            "null rope": {"rope_parameters": None},
        },
        collectives=OLMO,
    ),
    "lara_mini": Recipe(tensors=SLOW, collectives=USUAL),
    "laguna": Recipe(
        config={
            "layer_types": WINDOWS,
            "num_attention_heads_per_layer": [4, 6, 6, 4],
            "moe_routed_scaling_factor": 2.5,
        },
        variants=ROPES,
        values={"gating": ["per-head", "per-element"]},
        collectives=USUAL,
    ),
    "mellum": Recipe(
        config={"layer_types": WINDOWS, "mlp_layer_types": DENSE_FIRST},
        variants={"yarn without a window": {"rope_parameters.full_attention": YARN}},
        collectives=USUAL,
    ),
    "afmoe": Recipe(config={"route_scale": 2.5, "mup_enabled": True}, collectives=USUAL),
    "muse_glimmer": Recipe(
        config={
            "out_hidden_size": 256,
            "projector_hidden_size": 24,
            "vision_config.pos_emb_height": 4,
            "vision_config.pos_emb_width": 4,
            "vision_config.patch_size": 2,
            "text_config.final_logit_softcapping": 2.0,
            "text_config.output_multiplier": 0.7,
        },
        inputs={"text": short_text, "placeholders": with_placeholders},
        collectives=USUAL,
    ),
}
