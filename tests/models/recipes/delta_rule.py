"""Hybrids of attention and the delta rule, and models whose attention has a gate."""

import numpy as np
from recipe import ABSENT, Recipe

# One for the embedding, and in each of the four blocks one for the mixer, of either kind, and one for the MLP.
USUAL = {"all_reduce": 9}
# Memories fade slowly, so that the first token still counts at the last.
SLOW = {"*A_log": lambda values: values - 2}


def long_text(config, random):
    """Longer than the runs of tokens that either side's kernel takes at once."""
    return {"input_ids": np.asarray(random.randint(3, 100, (1, 70)))}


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

RECIPES = {
    "qwen3_5_text": Recipe(tensors=SLOW, variants=QWEN3_5, collectives=USUAL),
    "qwen3_5_moe_text": Recipe(tensors=SLOW, variants=QWEN3_5, collectives=USUAL),
    "qwen3_next": Recipe(tensors=SLOW, variants=QWEN3_NEXT, collectives=USUAL),
}
