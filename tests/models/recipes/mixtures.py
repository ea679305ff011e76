"""Mixtures of experts with Llama's attention."""

from recipe import ABSENT, Recipe

# One for the embedding and two for each of the four blocks: a shared expert's sum goes with the others'.
USUAL = {"all_reduce": 9}

LOCAL, FULL = "sliding_attention", "full_attention"


def mixture(config=None, collectives=USUAL, **more):
    return Recipe(config or {}, collectives=collectives, **more)


RECIPES = {
    "mixtral": mixture(),
    "gpt_oss": mixture(),
    "qwen3_moe": mixture({"mlp_only_layers": [1]}, values={"num_local_experts": [0]}),
    "qwen2_moe": mixture(
        {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 5, "layer_types": [LOCAL, FULL] * 2},
        variants={"as published": {"use_sliding_window": False, "layer_types": ABSENT, "mlp_only_layers": ABSENT}},
        values={"num_experts": [0], "shared_expert_intermediate_size": [0]},
    ),
    "hy_v3": mixture(
        variants={
            "as published": {"mlp_layer_types": ABSENT, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1,
                             "qk_norm": True, "route_norm": True, "moe_router_use_sigmoid": True},
            "num_local_experts": {"num_experts": ABSENT, "num_local_experts": 6},
        }
    ),
    "ernie4_5_moe": mixture(
        {"moe_layer_end_index": -1},
        variants={
            "every other block": {"moe_layer_interval": 2, "moe_layer_start_index": 2, "moe_layer_end_index": -1},
            "the usual keys": {"moe_k": ABSENT, "moe_num_experts": ABSENT, "num_experts_per_tok": 3, "num_experts": 6},
            "no shared expert, untied": {"moe_num_shared_experts": 0, "tie_word_embeddings": False, "use_bias": True},
        },
        values={"moe_norm_min": [0.6], "moe_layer_end_index": [2]},
    ),
    "exaone_moe": mixture(
        variants={
            "as published": {"sliding_window_pattern": "LLLG", "n_group": 1, "topk_group": 1, "head_dim": 24,
                             "num_nextn_predict_layers": 1, "scoring_func": "sigmoid"},
        }
    ),
    "cohere2_moe": mixture(
        {"logit_scale": 0.7, "num_shared_experts": 1, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
         "layer_types": [FULL, LOCAL, FULL, LOCAL], "rope_theta": 100.0},
        variants={
            "dense blocks first": {"first_k_dense_replace": 2, "mlp_layer_types": ABSENT, "layer_types": ABSENT,
                                   "sliding_window_pattern": 2, "prefix_dense_sliding_window_pattern": 2},
            "plain sigmoids": {"expert_selection_fn": "sigmoid", "norm_topk_prob": False},
        },
    ),
    "hunyuan_v1_moe": mixture(
        {"head_dim": 24},
        variants={"a count for each block": {"moe_topk": [1, 2, 3, 2]}},
    ),
    "dots1": mixture(
        {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1,
         "routed_scaling_factor": 1.5, "max_window_layers": 2, "layer_types": [FULL, FULL, LOCAL, LOCAL]}
    ),
    "solar_open": mixture({"routed_scaling_factor": 1.5}),
    "minicpm5_moe": mixture(),
    "sarvam_moe": mixture(
        variants={
            "as published": {"n_routed_experts": ABSENT, "n_shared_experts": ABSENT, "attention_bias": ABSENT,
                             "num_experts": 6, "num_shared_experts": 2, "use_qkv_bias": True}
        }
    ),
    "param2moe": mixture(),
    "kolibri1": mixture(),
    "flint": mixture({"mlp_only_layers": [0]}),
    "phimoe": mixture(
        {"router_jitter_noise": 0.3, "lm_head_bias": True, "attention_bias": True},
        variants={
            "as published": {
                "rope_parameters": ABSENT, "rope_theta": 1e4, "original_max_position_embeddings": 8,
                "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8,
                                 "short_mscale": 1.2, "long_mscale": 1.2, "original_max_position_embeddings": 8},
            }
        },
    ),
}  # fmt: skip
