"""Models with several residual streams, compressed or shared keys, or an embedding for each block."""

import numpy as np
from recipe import ABSENT, Recipe

LOCAL, GLOBAL = "sliding_attention", "full_attention"


def below(prefix, changes):
    return {f"{prefix}.{key}": value for key, value in changes.items()}


GEMMA = {
    "num_hidden_layers": 5,
    "layer_types": [LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": True,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 3.0,
}
GEMMA_INPUTS = {"hidden_size_per_layer_input": 6}
GEMMA_MIXTURE = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 12}
GEMMA_PUBLISHED = {"per_layer_config": ABSENT, "global_head_dim": 16, "num_global_key_value_heads": 1}
# Gemma does not scale its scores, so with gains near 1 each softmax would magnify rounding.
GEMMA_TENSORS = {"*q_norm.weight": lambda values: values / 2}

LLAMA4 = {"floor_scale": 3, "attn_scale": 0.4, "interleave_moe_layer_step": 2, "moe_layers": None}
LLAMA4_PUBLISHED = {
    "layer_types": ABSENT,
    "moe_layers": ABSENT,
    "no_rope_layers": [],
    "rope_parameters": ABSENT,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 16.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 1.0,
        "original_max_position_embeddings": 16,
    },
}

QWEN4 = {
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
    "hc_count": 3,
    "hc_lowrank": 10,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 28,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
    "output_gate_type": "sigmoid",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
# A head's norm magnifies the rounding of both sides where a query is nearly at right angles to the first keys. Small
# values let its epsilon damp that. The other norms add 1 to their weights.
CALM = {
    "*A_log": lambda values: values - 2,
    "*linear_attn.conv1d.weight": lambda values: values / 8,
    "*_norm.weight": lambda values: values - 0.7,
}
NGRAMS = {
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 24,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 37,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 3,
    "eos_token_id": 12,
}
# transformers fills these only when it initialises a model. No head's stretch is shorter than 37 rows.
NGRAM_TENSORS = CALM | {
    "*layer_multipliers": lambda values: (np.abs(values) * 1e16).astype(np.int64) | 1,
    "*ngram_heads_vocab_sizes": lambda values: 37 - np.arange(len(values)),
    "*ngram_heads_offsets": lambda values: 37 * np.arange(len(values)),
}
QWEN4_VARIANTS = {
    "as published": {
        "layer_types": ABSENT,
        "full_attention_interval": 2,
        "eos_token_id": [15, 12],
        "ple_embed_dim": None,
    },
    "full_attention in layer_types": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "groups of four": {"indexer_budget": 8, "indexer_compress_ratio": 4},
    "groups of one": {"indexer_budget": 5, "indexer_compress_ratio": 1},
    "longer n-grams": {"ngram_size": 4, "split_ngram_parts": 512},
}
TOWER = {
    "vision_config.out_hidden_size": 64,
    "vision_config.num_position_embeddings": 16,
    "vision_config.patch_size": 2,
}

RECIPES = {
    "deepseek_v4": Recipe(
        config={
            "layer_types": [
                LOCAL,
                "compressed_sparse_attention",
                "heavily_compressed_attention",
                "compressed_sparse_attention",
            ],
            "mlp_layer_types": ["hash_moe", "moe", "hash_moe", "moe"],
            "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3},
            "num_key_value_heads": 1,
            "partial_rotary_factor": 0.25,
            "index_n_heads": 12,
            "index_topk": 3,
            "o_groups": 2,
            "o_lora_rank": 10,
            "hc_mult": 3,
            "swiglu_limit": 1.0,
        },
        tensors={"*tid2eid": lambda values: (np.abs(values) * 1000).astype(np.int64) % 8},
        values={"o_groups": [3, 8]},
        variants={
            "as published": dict.fromkeys(
                ["layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor", "rope_parameters"], ABSENT
            )
            | {
                "compress_ratios": [0, 4, 128, 4, 0],
                "num_hash_layers": 1,
                "qk_rope_head_dim": 8,
                "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16, "beta_fast": 32},
            },
        },
        # The embedding, and each block's attention and mixture.
        collectives={"all_reduce": 9},
    ),
    "mimo_v2_flash": Recipe(
        config={"routed_scaling_factor": 1.5},
        variants={
            "as published": dict.fromkeys(["layer_types", "mlp_layer_types", "rope_parameters"], ABSENT)
            | {
                "sliding_window_size": 3,
                "routed_scaling_factor": None,
                "rope_theta": 5e6,
                "partial_rotary_factor": 0.334,
            }
        },
        collectives={"all_reduce": 9},
    ),
    "llama4_text": Recipe(config=LLAMA4, variants={"as published": LLAMA4_PUBLISHED}, collectives={"all_reduce": 9}),
    "llama4": Recipe(
        config=below("text_config", LLAMA4)
        | below(
            "vision_config",
            {
                "image_size": 8,
                "patch_size": 2,
                "vision_output_dim": 16,
                "projector_input_dim": 16,
                "projector_output_dim": 16,
            },
        ),
        collectives={"all_reduce": 9},
    ),
    # Two embeddings and the second one's projection. Each of five blocks has attention, an MLP and a mixture, and a
    # norm follows each of those.
    "gemma4_text": Recipe(
        config=GEMMA | GEMMA_INPUTS | GEMMA_MIXTURE,
        tensors=GEMMA_TENSORS,
        values={"hidden_size_per_layer_input": [0, 5], "num_kv_shared_layers": [0]},
        variants={
            "as published": GEMMA_PUBLISHED,
            "another window": {"sliding_window": 3},
            "no layer_types": GEMMA_PUBLISHED
            | {"layer_types": ABSENT, "num_hidden_layers": 7, "num_kv_shared_layers": 1},
            "a window in the last of layer_types": GEMMA_PUBLISHED
            | {"layer_types": [LOCAL, GLOBAL, LOCAL, GLOBAL, LOCAL]},
            "as the small ones are published": GEMMA_PUBLISHED | {"attention_k_eq_v": False, "enable_moe_block": False},
            "per_layer_config with zeros in front": {
                "per_layer_config": {"01": {"head_dim": 32}, "04": {"head_dim": 32}}
            },
        },
        collectives={"all_reduce": 3 + 5 * 3},
    ),
    "gemma4": Recipe(
        config=below("text_config", GEMMA | GEMMA_INPUTS)
        | {
            "vision_config": {
                "hidden_size": 16,
                "intermediate_size": 8,
                "num_hidden_layers": 1,
                "head_dim": 4,
                "position_embedding_size": 8,
            }
        },
        tensors=GEMMA_TENSORS,
        variants={
            "a placeholder among the ids": {"image_token_id": 40, "video_token_id": 15, "text_config.pad_token_id": 7}
        },
        collectives={"all_reduce": 3 + 5 * 2},
    ),
    "gemma4_unified_text": Recipe(config=GEMMA, tensors=GEMMA_TENSORS, collectives={"all_reduce": 1 + 5 * 2}),
    "gemma4_unified": Recipe(
        config=below("text_config", GEMMA), tensors=GEMMA_TENSORS, collectives={"all_reduce": 1 + 5 * 2}
    ),
    # Two embeddings and a projection, each block's attention and MLP, and the mean and variance of two sparse gates.
    "gemma3n_text": Recipe(
        config=GEMMA_INPUTS
        | {
            "num_hidden_layers": 5,
            "layer_types": GEMMA["layer_types"],
            "num_kv_shared_layers": 2,
            "head_dim": 8,
            "intermediate_size": [40, 32, 40, 48, 40],
            "activation_sparsity_pattern": [0.7, 0.4, 0.0, 0.0, 0.0],
            "vocab_size_per_layer_input": 90,
            "final_logit_softcapping": 3.0,
        },
        # The router's input is divided by the hidden size.
        tensors=GEMMA_TENSORS | {"*modality_router.weight": lambda values: values * 20},
        values={"altup_num_inputs": [2, 3]},
        collectives={"all_reduce": 3 + 5 * 2 + 2 * 2},
    ),
    "qwen4_text": Recipe(config=QWEN4, tensors=CALM, collectives={"all_reduce": 9}),
    "qwen4": Recipe(config=below("text_config", QWEN4) | TOWER, tensors=CALM, collectives={"all_reduce": 9}),
}
TIES = {"*indexer_n_heads: absent": "with 4 heads several keys score 0, and torch.topk breaks ties in no set order"}
for name in ("qwen4_exp", "qwen4_moe"):
    # One more for each of the two tables of n-grams.
    RECIPES[f"{name}_text"] = Recipe(
        config=QWEN4 | NGRAMS,
        tensors=NGRAM_TENSORS,
        variants=QWEN4_VARIANTS,
        collectives={"all_reduce": 11},
        unjudged=TIES,
    )
    RECIPES[name] = Recipe(
        config=below("text_config", QWEN4 | NGRAMS) | TOWER,
        tensors=NGRAM_TENSORS,
        collectives={"all_reduce": 11},
        unjudged=TIES,
    )
