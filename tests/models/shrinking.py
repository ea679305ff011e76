"""A tiny config for any model type: its default one, with sizes replaced by the names of their keys."""

import dataclasses
import re

import transformers

LAYERS = 4

# The first pattern that fits a key serves. Sizes differ from each other, so that taking one for another shows.
SIZES = {
    r".*vocab_size.*": 131,
    r"hidden_size|d_model|n_embd|n_embed|dim|embed_dim|emb_dim|embedding_size|word_embed_proj_dim": 64,
    r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|depth": LAYERS,
    r".*(key_value|kv)_heads|kv_n_heads|linear_num_key_heads": 2,
    r"index(er)?_n(um)?_heads": 8,
    r".*heads?": 4,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"qk_nope_head_dim|linear_key_head_dim": 12,
    r"v_head_dim|linear_value_head_dim": 10,
    r"index(er)?_head_dim": 16,
    r".*head_dim|d_kv|kv_channels": 24,
    r"kv_lora_rank": 20,
    r".*_rank": 28,
    r".*shared.*(intermediate|ffn).*": 20,
    r"(moe|expert).*(intermediate|ffn).*": 12,
    r".*intermediate_size.*|.*ffn_dim|ffn_hidden_size|n_inner|d_ff|dff|hidden_dim": 40,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_group|num_expert_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window.*size|sliding_window|window_size|attention_chunk_size|index_topk": 5,
    r".*chunk_size": 8,
    r".*(state_size|d_state)": 6,
    r"max_position_embeddings|n_positions|max_seq_len|n_ctx": 64,
}
SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def layer_count(config):
    return next((config[key] for key in config if re.fullmatch(r"num_hidden_layers|n_layers?|num_layers", key)), None)


def shortened(items):
    """A value for each of a few layers, with every kind that the long list has."""
    kinds = list(dict.fromkeys(map(repr, items)))[:LAYERS]
    if set(kinds) <= set(map(repr, items[:LAYERS])):
        return items[:LAYERS]
    return [items[list(map(repr, items)).index(kinds[i % len(kinds)])] for i in range(LAYERS)]


def arguments(default):
    """What to hand the class of the config `default` for a tiny one."""
    full, tiny = default.to_dict(), {}
    for field in dataclasses.fields(default):
        key, value = field.name, vars(default).get(default.attribute_map.get(field.name, field.name))
        if isinstance(value, transformers.PreTrainedConfig):
            tiny[key] = arguments(value) | ({"model_type": value.model_type} if value.model_type else {})
        elif re.fullmatch(r".*_(token_(id|index)|index)", key) and (isinstance(value, list) or (value or 0) > 130):
            tiny[key] = SPECIAL_IDS.get(key, 130 - len(tiny) % 20)
        elif isinstance(value, list) and len(value) == layer_count(full):
            tiny[key] = shortened(value)
        elif type(value) is int and value > 0 and (field.default is not None or "heads" in key):
            tiny |= next(({key: size} for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), {})
    heads = [full.get(key) for key in ("num_attention_heads", "num_key_value_heads")]
    if "kv_lora_rank" in full and heads[0] == heads[1] and "num_key_value_heads" in tiny:
        tiny["num_key_value_heads"] = tiny["num_attention_heads"]
    return tiny
