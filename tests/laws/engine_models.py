"""Configs of small mixtures and hybrids, which transformers builds and saves for the inference engines to judge."""

SMALL = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 4,
         "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16, "pad_token_id": 0,
         "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}  # fmt: skip
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GROUPED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "n_shared_experts": 1,
           "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}  # fmt: skip
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 2,
          "num_key_value_heads": 4}  # fmt: skip
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 4, "linear_num_value_heads": 8,
         "linear_key_head_dim": 2, "linear_value_head_dim": 3, "head_dim": 8}  # fmt: skip
SHARED = {"shared_expert_intermediate_size": 12}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 4, "mamba_n_groups": 2, "mamba_d_state": 3, "mamba_expand": 2}
CONVOLVED = {"layer_types": ["conv", "full_attention"]}

TYPES = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "gemma2": {"tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 8},
    "qwen2_moe": ROUTED | SHARED,
    "qwen3_moe": ROUTED,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 8},
    "deepseek_v2": GROUPED | LATENT | {"q_lora_rank": None},
    "deepseek_v3": GROUPED | LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe": GROUPED | {"attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": GROUPED | LATENT | {"topk_method": "noaux_tc"},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 8},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "granitemoe": {"num_local_experts": 4, "intermediate_size": 8},
    "qwen3_next": ROUTED | SHARED | DELTA,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": ROUTED | SHARED | DELTA,
    "mamba2": {"num_heads": 8, "intermediate_size": 32, "n_groups": 2, "state_size": 3, "expand": 2},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 32, "mamba_rms_norm": True},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "intermediate_size": 8,
                                 "shared_intermediate_size": 12},
    "nemotron_h": GROUPED | {"hybrid_override_pattern": "M*-E", "num_hidden_layers": 4, "mamba_num_heads": 8,
                             "mamba_head_dim": 4, "n_groups": 2, "ssm_state_size": 3,
                             "moe_shared_expert_intermediate_size": 12},
    "lfm2": CONVOLVED | {"block_auto_adjust_ff_dim": False, "conv_dim": 16, "block_dim": 16, "block_ff_dim": 24},
    "lfm2_moe": CONVOLVED | ROUTED | {"num_dense_layers": 1},
}  # fmt: skip
