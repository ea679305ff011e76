"""GPT-2, OPT, BLOOM and the other decoders that came before Llama."""

from recipe import ABSENT, Recipe

# One for the embedding, whose vocabulary is cut, and one for each of the two branches of the four blocks. Branches that
# run side by side are reduced apart all the same.
USUAL = {"all_reduce": 9}

OPT = {
    "opt-350m": {"do_layer_norm_before": False, "word_embed_proj_dim": 24},
    "opt-350m, untied": {"do_layer_norm_before": False, "word_embed_proj_dim": 24, "tie_word_embeddings": False},
    "_remove_final_layer_norm": {"_remove_final_layer_norm": True},
    "galactica": {"enable_bias": False, "layer_norm_elementwise_affine": False, "activation_function": "gelu"},
}
BLOOM = {
    "as published": {"hidden_size": ABSENT, "n_embed": 48, "n_head": ABSENT, "num_attention_heads": 6},
    "slow_but_exact in slices": {"slow_but_exact": True, "pretraining_tp": 2},
}
FALCON = {
    "falcon-40b": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-11B": {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    "multi_query = False, in sequence": {
        "multi_query": False,
        "num_kv_heads": ABSENT,
        "parallel_attn": False,
        "bias": True,
    },
}
NEO = {
    "attention_layers: absent": {"attention_layers": ABSENT},
    "attention_types: two runs": {"attention_layers": ABSENT, "attention_types": [[["local"], 1], [["global"], 3]]},
}
MODERN = {
    "as published": {
        "layer_types": ABSENT, "rope_parameters": ABSENT, "sliding_window": ABSENT, "global_attn_every_n_layers": 2,
        "global_rope_theta": 500.0, "local_rope_theta": 20.0,
    }
}  # fmt: skip

PLAIN = "gpt2 gpt-sw3 gpt_neox gpt_bigcode gptj gpt_neox_japanese persimmon openai-gpt ctrl xglm biogpt"

RECIPES = {name: Recipe(collectives=USUAL) for name in PLAIN.split()} | {
    "opt": Recipe(variants=OPT, collectives=USUAL),
    "falcon": Recipe(variants=FALCON, collectives=USUAL),
    "bloom": Recipe(variants=BLOOM, collectives=USUAL),
    # Each quarter of the fused tensor has two heads.
    "codegen": Recipe({"n_head": 8, "rotary_dim": 4}, values={"n_head": [2, 4]}, collectives=USUAL),
    "gpt_neo": Recipe({"attention_types": [[["global", "local"], 2]]}, variants=NEO, collectives=USUAL),
    "phi": Recipe({"qk_layernorm": True}, collectives=USUAL),
    "mpt": Recipe(variants={"six heads": {"d_model": 48, "n_heads": 6}}, collectives=USUAL),
    "modernbert-decoder": Recipe({"local_attention": 10}, variants=MODERN, collectives=USUAL),
}
