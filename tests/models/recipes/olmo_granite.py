"""OLMo and other models with a norm over all heads, and the Granites that have only attention."""

from recipe import ABSENT, Recipe

# One for the embedding and two for each of the four blocks.
USUAL = {"all_reduce": 9}
# The norms of the queries and of the keys span the ranks.
NORMED = {"all_reduce": 9 + 2 * 4}
GRANITE = {"embedding_multiplier": 1.5, "attention_multiplier": 0.1, "residual_multiplier": 0.7, "logits_scaling": 1.3}
WINDOWS = GRANITE | {"layer_rope_theta": [0, 100.0, 10000.0, 50]}
# The second KV head lies on both ranks.
REPEATED = {"three KV heads": {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8, "attention_factor": 1.2,
        "beta_fast": 32, "beta_slow": 1}  # fmt: skip

RECIPES = {
    "olmo": Recipe(collectives=USUAL),
    "olmo2": Recipe(collectives=NORMED, variants=REPEATED),
    "olmo3": Recipe(
        collectives=NORMED,
        variants={"as published": {"rope_parameters": ABSENT, "rope_theta": 500000, "rope_scaling": YARN}},
    ),
    "olmoe": Recipe({"clip_qkv": 1.5}, collectives=NORMED, variants=REPEATED),
    "flex_olmo": Recipe(collectives=NORMED),
    "minimax_m2": Recipe(
        collectives=NORMED,
        variants=REPEATED | {
            "as published": {"rope_parameters": ABSENT, "rope_theta": 5000000, "rotary_dim": 12, "use_qk_norm": True,
                             "attn_type_list": [1] * 4, "sliding_window": None, "shared_intermediate_size": 0,
                             "scoring_func": "sigmoid", "use_mtp": True, "num_mtp_modules": 3},
        },
    ),
    "granite": Recipe(
        GRANITE, collectives=USUAL, variants={"whole numbers": {"logits_scaling": 8, "embedding_multiplier": 2}}
    ),
    "granitemoe": Recipe(GRANITE, collectives=USUAL),
    "granitemoeshared": Recipe(GRANITE | {"shared_intermediate_size": 20}, collectives=USUAL),
    "granite_swa": Recipe(
        WINDOWS, collectives=USUAL,
        variants={"one base": {"layer_rope_theta": ABSENT, "rope_parameters.rope_theta": 50.0}}
    ),
    "granitemoe_swa": Recipe(WINDOWS | {"shared_intermediate_size": 20}, collectives=USUAL),
}  # fmt: skip
