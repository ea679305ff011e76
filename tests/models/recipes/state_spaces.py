"""Models with state-space layers or short convolutions."""

from recipe import ABSENT, Recipe

LINEAR, FULL, LOCAL = "linear_attention", "full_attention", "sliding_attention"

# One for the embedding and two for each of the four blocks. At tp 2, a norm by two groups spans no ranks.
USUAL = {"all_reduce": 9}
# Published configs have a bare Infinity, which is no JSON.
UNLIMITED = [0.0, float("inf")]
LIMITS = [UNLIMITED, [0.5, 1.0], [0.6, float("inf")]]
# Eight heads of 16, so that a group lies on two ranks at tp 4 and across two at tp 3.
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 2}
GRANITE = {"embedding_multiplier": 1.5, "attention_multiplier": 0.1, "residual_multiplier": 0.7, "logits_scaling": 1.3}
FALCON = {
    "embedding_multiplier": 1.5, "lm_head_multiplier": 0.8, "key_multiplier": 0.6, "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.7, "ssm_in_multiplier": 0.9, "ssm_out_multiplier": 1.3, "mlp_multipliers": [0.7, 1.4],
    "ssm_multipliers": [0.5, 0.8, 1.1, 1.4, 1.7],
}  # fmt: skip
# These sizes must agree, so each is invalid when it changes alone.
RESIZED = {
    "other heads": {
        "mamba_n_heads": 6,
        "mamba_d_head": "auto",
        "hidden_size": 48,
        "mamba_expand": 3,
        "mamba_n_groups": 3,
    },
    "a group for each head": {"mamba_n_groups": 8},
}
NEMOTRON_PATTERN = {"layers_block_type": ABSENT, "num_hidden_layers": 7, "time_step_limit": UNLIMITED}

RECIPES = {
    "mamba2": Recipe(
        {"num_heads": 8, "head_dim": 16, "n_groups": 2},
        # The embedding, and a mixer in each block.
        collectives={"all_reduce": 5},
        values={"time_step_limit": LIMITS, "conv_kernel": [1]},
        variants={
            "other heads": {"num_heads": 9, "head_dim": 8, "hidden_size": 24, "expand": 3, "n_groups": 3},
            "as published": {"n_groups": 8, "time_step_limit": UNLIMITED, "norm_before_gate": True, "rms_norm": True,
                             "intermediate_size": 128},
        },
    ),
    # A mixer also sums what its channels select.
    "mamba": Recipe(collectives=USUAL, variants={"wider": {"expand": 3, "intermediate_size": ABSENT}}),
    "falcon_mamba": Recipe(collectives=USUAL, variants={"as published": {"expand": 16}}),
    "jamba": Recipe(
        {"attn_layer_period": 3, "attn_layer_offset": 1},
        # Three of the four blocks are recurrent, and sum what their channels select.
        collectives={"all_reduce": 9 + 3},
        values={"num_experts": [1]},
    ),
    "bamba": Recipe(
        MAMBA | {"attn_layer_indices": [1, 3]}, collectives=USUAL, values={"time_step_limit": LIMITS}, variants=RESIZED
    ),
    "nemotron_h": Recipe(
        {"layers_block_type": [LINEAR, "moe", FULL, "mlp", LINEAR], "mamba_num_heads": 8, "mamba_head_dim": 10,
         "n_groups": 2, "moe_latent_size": 20, "routed_scaling_factor": 1.5},
        # The embedding, and one mixer in each of five blocks.
        collectives={"all_reduce": 6},
        values={"time_step_limit": LIMITS, "mamba_dt_limit": LIMITS[1:2], "mamba_conv_bias": [False],
                "moe_latent_size": [None], "moe_shared_expert_intermediate_size": [0], "tie_word_embeddings": [True]},
        variants={
            "dense, as published": NEMOTRON_PATTERN | {"hybrid_override_pattern": "M-M*-M-",
                                                       "attention_head_dim": 24, "rms_norm_eps": 0.1, "n_groups": 8},
            "sparse, as published": NEMOTRON_PATTERN | {"hybrid_override_pattern": "MEM*EME", "n_group": 1,
                                                        "moe_latent_size": ABSENT, "rope_theta": 10000,
                                                        "partial_rotary_factor": 1.0},
            "older kinds": {"layers_block_type": ["mamba", "attention", "moe", "mlp"]},
            "layer_types": {"layers_block_type": ABSENT, "layer_types": [FULL, LINEAR, "mlp"]},
            "biases, no latent": {"mlp_bias": True, "moe_latent_size": None},
        },
    ),
    "falcon_h1": Recipe(
        MAMBA | FALCON | {"mamba_d_ssm": 96, "mamba_d_head": 12, "mamba_n_groups": 1, "mamba_rms_norm": True},
        # Each block has two mixers, an MLP, and a norm over all the heads.
        collectives={"all_reduce": 1 + 4 * 4},
        values={"time_step_limit": LIMITS},
        variants={
            "as published": {"mamba_norm_before_gate": False, "mamba_n_groups": 2, "head_dim": 24, "rope_scaling": None,
                             "rope_parameters": ABSENT, "rope_theta": 100000000000, "attn_layer_indices": None},
            "no mamba_d_ssm": {"mamba_d_ssm": None, "mamba_d_head": "auto"},
            "other heads": {"mamba_n_heads": 6, "mamba_d_head": "auto", "mamba_n_groups": 3},
        },
    ),
    "granitemoehybrid": Recipe(
        MAMBA | GRANITE | {"layer_types": [LINEAR, FULL, LINEAR, FULL], "mamba_n_groups": 1,
                           "position_embedding_type": "rope"},
        # The two recurrent blocks have a norm over all the heads. The shared expert's sum goes with the others'.
        collectives={"all_reduce": 9 + 2},
        values={"time_step_limit": LIMITS, "shared_intermediate_size": [0]},
        variants=RESIZED | {
            "as published": {"layer_types": ["mamba", "mamba", "attention", "mamba"], "position_embedding_type": "nope",
                             "tie_word_embeddings": True, "embedding_multiplier": 2, "logits_scaling": 6},
            "dense, as published": {"layer_types": ["attention"] * 4, "num_local_experts": 0, "num_experts_per_tok": 0},
            "layers_block_type": {"layer_types": ABSENT, "layers_block_type": [FULL, LINEAR] * 2},
        },
    ),
    "recurrent_gemma": Recipe(
        {"hidden_size": 48, "lru_width": 56, "attention_window_size": 5, "logits_soft_cap": 3.0},
        # Slow decays, so that the memory matters.
        tensors={"*.recurrent_param": lambda values: values - 3},
        collectives=USUAL,
        values={"sliding_window": [3]},
    ),
    "lfm2": Recipe(
        {"layer_types": ["conv", FULL] * 2, "block_multiple_of": 8, "block_ffn_dim_multiplier": 1.3},
        collectives=USUAL,
        values={"tie_embedding": [False], "block_ff_dim": [50]},
        variants={
            "as published": {"layer_types": ABSENT, "full_attn_idxs": [2], "block_ff_dim": 70, "rope_theta": 1e6,
                             "tie_word_embeddings": ABSENT, "rope_parameters": ABSENT, "intermediate_size": ABSENT},
            "no attention": {"layer_types": ABSENT, "full_attn_idxs": []},
        },
    ),
    "lfm2_moe": Recipe({"layer_types": ["conv", FULL] * 2, "routed_scaling_factor": 1.5}, collectives=USUAL),
    "lfm3": Recipe(
        {"layer_types": ["conv", FULL, LOCAL, "conv"]},
        collectives=USUAL,
        variants={"usual kinds": {"layer_types": ABSENT, "num_hidden_layers": 7}},
    ),
}  # fmt: skip
