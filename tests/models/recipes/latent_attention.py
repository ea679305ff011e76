"""Latent attention, and sparse attention with an indexer."""

from recipe import ABSENT, Recipe

# One for the embedding, and two for each of the four blocks. An indexer needs none: it is whole on each rank, or each
# of its heads lies with the query heads that it selects for.
USUAL = {"all_reduce": 9}

OLDER_ROPE = {"rope_parameters": ABSENT, "rope_theta": 10000}
YARN = {"factor": 40, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 16}
V2 = OLDER_ROPE | {
    "rope_scaling": YARN | {"type": "yarn", "mscale": 0.707, "mscale_all_dim": 0.707},
    "moe_layer_freq": 1,
    "scoring_func": "softmax",
    "seq_aux": True,
    "head_dim": ABSENT,
}
V3 = OLDER_ROPE | {
    "rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
    "head_dim": ABSENT,
}
# transformers runs latent attention only with as many KV heads as query heads.
SIZES = {"num_attention_heads": 2, "num_key_value_heads": 2, "qk_rope_head_dim": 4, "head_dim": ABSENT}
GROUPED = {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
DERIVED = {"layer_types": ABSENT, "mlp_layer_types": ABSENT}
MLPS = ["dense", "sparse", "sparse", "sparse"]

# A key that no head likes scores exactly 0. With 24 heads no two keys do.
INDEXER = {"index_n_heads": 24}

GLM5 = INDEXER | {
    "layer_types": ["linear_attention", "indexed_attention", "indexed_attention", "linear_attention"],
    "indexer_types": ["full", "full", "shared", "full"],
    "mlp_layer_types": MLPS,
    "index_topk": 6,
    "index_kpool": 3,
    "linear_head_dim": 6,
    "hc_mult": 3,
    "swiglu_limit": 1.5,
}
FLAT_SIZES = {
    "vocab_size": 131,
    "pad_token_id": 0,
    "hidden_size": 64,
    "intermediate_size": 40,
    "moe_intermediate_size": 12,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "n_routed_experts": 12,
    "q_lora_rank": 28,
    "kv_lora_rank": 20,
}
MINIMAX = {
    "layer_types": ["full_attention", "indexed_attention", "indexed_attention", "indexed_attention"],
    "mlp_layer_types": MLPS,
    "index_n_heads": 2,
    "index_block_size": 3,
    "index_topk_blocks": 2,
    "swiglu_limit": 1.5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
}
MINIMAX_PUBLISHED = DERIVED | {
    "rope_parameters": ABSENT,
    "rope_theta": 5000000,
    "partial_rotary_factor": 0.5,
    "hidden_act": "swigluoai",
    "moe_layer_freq": [0, 0, 1, 1],
    "sparse_attention_config": {
        "sparse_attention_freq": [0, 1, 0, 1],
        "sparse_num_index_heads": 2,
        "sparse_index_dim": 12,
        "sparse_block_size": 2,
        "sparse_topk_blocks": 4,
        "sparse_local_block": 2,
    },
}
HY_V4 = INDEXER | {
    "indexer_types": ["full", "full", "shared", "full"],
    "hc_mult": 3,
    "hc_magnitude": 1.5,
    "swiglu_limit": 1.5,
}
DOTS3 = INDEXER | {
    "layer_types": ["indexed_attention", "sliding_attention", "indexed_attention", "sliding_attention"],
    "head_dim": 20,
    "sliding_window": 4,
}
DOTS3_LOCAL = {
    "swa_num_attention_heads": 6,
    "swa_num_key_value_heads": 6,
    "swa_q_lora_rank": 18,
    "swa_kv_lora_rank": 14,
    "swa_head_dim": 16,
    "swa_qk_nope_head_dim": 12,
    "swa_v_head_dim": 6,
}
DOTS3_PUBLISHED = DOTS3_LOCAL | {
    "per_layer_config": ABSENT,
    "rope_parameters": ABSENT,
    "mlp_layer_types": ABSENT,
    "sliding_window": ABSENT,
    "layer_types": ["full_attention", "sliding_attention"] * 2,
    "sliding_window_size": 3,
    "rope_theta": 500.0,
    "swa_rope_theta": 50.0,
    "moe_layer_freq": [1, 1, 0, 1],
    "moe_shared_expert_intermediate_size": 8,
}
MISTRAL4_ROPE = YARN | {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 4,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}


def nested(keys):
    return {f"text_config.{key}": value for key, value in keys.items()}


RECIPES = {
    "deepseek_v2": Recipe(
        config={"num_experts_per_tok": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5},
        variants={
            "V2-Lite": V2 | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
            "V2": V2 | GROUPED | {"routed_scaling_factor": 16.0},
            "other sizes": SIZES,
            "num_experts": {"n_routed_experts": ABSENT, "num_experts": 6},
        },
        collectives=USUAL,
    ),
    "deepseek_v3": Recipe(variants={"published": V3}, collectives=USUAL),
    "glm4_moe": Recipe(
        variants={"published": OLDER_ROPE | {"partial_rotary_factor": 0.5, "head_dim": 24, "use_qk_norm": True}},
        collectives=USUAL,
    ),
    "glm4_moe_lite": Recipe(
        variants={
            "published": OLDER_ROPE
            | {
                "mlp_layer_types": ABSENT,
                "partial_rotary_factor": 1.0,
                "rope_scaling": None,
                "topk_method": "noaux_tc",
            },
            "head_dim": {"head_dim": 4},
        },
        collectives=USUAL,
    ),
    "deepseek_v32": Recipe(
        config=INDEXER,
        variants={
            "published": V3 | DERIVED,
            "other sizes": SIZES,
            "older names": {"layer_types": ["deepseek_sparse_attention"] * 4},
        },
        values={"index_topk": [1, 2048]},
        collectives=USUAL,
    ),
    # With two stages, the third block's selection comes from the first stage.
    "glm_moe_dsa": Recipe(
        config=INDEXER | {"indexer_types": ["full", "full", "shared", "shared"]},
        variants={
            "published": DERIVED | {"indexer_types": ABSENT, "indexer_rope_interleave": True, "rope_interleave": True},
            "index_topk_freq": {"indexer_types": ABSENT, "index_topk_freq": 2},
            "index_skip_topk_offset": {"indexer_types": ABSENT, "index_topk_freq": 2, "index_skip_topk_offset": 1},
            "index_topk_pattern": {"indexer_types": ABSENT, "index_topk_pattern": "FSSF"},
        },
        collectives=USUAL,
    ),
    "glm5_next": Recipe(
        config=nested(GLM5) | {"vision_config.depth": 1, "vision_config.out_hidden_size": 64},
        variants={
            "published": nested(
                {
                    "layer_types": ["linear_attention", "full_attention", "deepseek_sparse_attention", "mamba"],
                    "linear_attn_config": {
                        "num_heads": 2,
                        "head_dim": 8,
                        "short_conv_kernel_size": 3,
                        "gate_lower_bound": -3.0,
                    },
                }
            ),
            "flat": {"text_config": ABSENT} | GLM5 | FLAT_SIZES,
            "safe_gate": nested({"linear_attn_config": {"gate_lower_bound": None}}),
            "no safe_gate": nested({"linear_attn_config": {"gate_lower_bound": None, "safe_gate": False}}),
        },
        values={"text_config.index_kpool": [1, 2], "text_config.index_topk": [3, 2049]},
        collectives=USUAL,
    ),
    "minimax_m3_vl_text": Recipe(
        config=MINIMAX,
        variants={
            "published": MINIMAX_PUBLISHED,
            "no groups": {"index_n_heads": 4, "num_key_value_heads": 4},
            "one group": {"index_n_heads": 1, "num_key_value_heads": 1},
            "older names": {"layer_types": ["minimax_m3_sparse"] * 4},
        },
        collectives=USUAL,
    ),
    "minimax_m3_vl": Recipe(
        config=nested(MINIMAX) | {"vision_config.num_hidden_layers": 1, "projector_hidden_size": 16},
        variants={"published": nested(MINIMAX_PUBLISHED)},
        collectives=USUAL,
    ),
    "youtu": Recipe(collectives=USUAL),
    "minicpm3": Recipe(config={"dim_model_base": 32}, collectives=USUAL),
    "axk1": Recipe(variants={"published": V3 | {"mlp_layer_types": ABSENT}}, collectives=USUAL),
    "sarvam_mla": Recipe(
        variants={
            "published": OLDER_ROPE
            | {
                "rope_scaling": YARN | {"type": "deepseek_yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
                "n_routed_experts": ABSENT,
                "num_experts": 6,
                "num_shared_experts": 2,
                "head_dim": 576,
            }
        },
        collectives=USUAL,
    ),
    # Each of the four blocks has two attentions, two MLPs and a mixture.
    "longcat_flash": Recipe(
        config={"head_dim": 8, "zero_expert_num": 3, "moe_topk": 3, "routed_scaling_factor": 3.0},
        variants={
            "published": OLDER_ROPE | {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "router_bias": False}
        },
        values={"zero_expert_num": [0]},
        collectives={"all_reduce": 21},
    ),
    "axk2": Recipe(config=INDEXER, variants={"groups": {"n_group": 4, "topk_group": 2}}, collectives=USUAL),
    "hy_v4": Recipe(config=HY_V4, collectives=USUAL),
    "beam": Recipe(config={"final_logit_softcapping": 3.0}, collectives=USUAL),
    "dots3_note_text": Recipe(
        config=DOTS3 | DOTS3_LOCAL,
        variants={
            "published": DOTS3_PUBLISHED,
            "derived": DOTS3_PUBLISHED | {"layer_types": ABSENT},
            "use_dsa": DOTS3_PUBLISHED | {"use_dsa": False},
        },
        collectives=USUAL,
    ),
    "dots3_note": Recipe(
        config=nested(DOTS3 | DOTS3_LOCAL)
        | {
            "vision_config.num_hidden_layers": 1,
            "vision_config.mlp_layer_types": ["dense"],
            "vision_config.adapter_in_dim": 64,
            "vision_config.adapter_out_dim": 64,
            "audio_config.num_hidden_layers": 1,
            "audio_config.downsample_hidden_size": 4,
            "audio_config.adapter_input_size": 64,
            "audio_config.adapter_out_dim": 64,
        },
        collectives=USUAL,
    ),
    "mistral4": Recipe(
        config={"rope_parameters": MISTRAL4_ROPE, "first_k_dense_replace": 1},
        architecture="Mistral4ForCausalLM",
        collectives=USUAL,
    ),
}
