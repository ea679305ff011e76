"""The model types that `./dev test --peers` judges in full. `./dev models` judges all."""

from support import one_in

REQUIRED = [
    *("qwen3_next", "qwen3_5", "qwen3_5_moe", "kimi_linear", "laguna", "muse_glimmer"),
    *("mamba2", "nemotron_h", "falcon_h1", "granitemoehybrid", "lfm2"),
    *("deepseek_v32", "glm_moe_dsa", "deepseek_v4", "glm5_next", "qwen4_exp"),
    *("gemma4", "gemma4_text", "llama4", "llama4_text", "mimo_v2_flash"),
    *("qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "mistral3", "kimi_k25", "minimax_m3_vl", "gemma3", "llava"),
    *("minimax_m2", "glm4_moe_lite", "hy_v3", "ernie4_5_moe", "exaone4", "exaone_moe", "olmo2", "olmo3", "olmoe"),
    *("ministral3", "granite", "smollm3", "deepseek_v2", "qwen2_moe", "gemma", "opt", "bloom", "starcoder2"),
]


def sampled():
    return one_in(5, REQUIRED)
