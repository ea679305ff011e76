"""Small mixtures, hybrids and quantised models, which transformers builds and saves for the engines to judge."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from laws.engine_packings import SCHEMES, pack
from support import ROOT, write

QUANTISED = ROOT.parent / "shared/quantised"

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
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 4, "patch_size": 2,
         "num_position_embeddings": 4}  # fmt: skip
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 0, 0],
                                "mrope_interleaved": True, "partial_rotary_factor": 0.25}}  # fmt: skip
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
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 2,
                   "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 8},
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
    "lfm2": CONVOLVED | {"block_auto_adjust_ff_dim": False, "conv_dim": 16, "block_dim": 16, "block_ff_dim": 24,
                         "tie_word_embeddings": True},
    "lfm2_moe": CONVOLVED | ROUTED | {"num_dense_layers": 1, "tie_word_embeddings": True},
}  # fmt: skip

# Sizes at which each rank's share is whole words, groups and blocks of 8.
WIDE = {"hidden_size": 32, "head_dim": 8, "intermediate_size": 32, "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16}  # fmt: skip
WIDER = {
    "deepseek_v2": {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "deepseek_v3": {"q_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "glm4_moe_lite": {"q_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 8, "head_dim": 4},
    "lfm2": {"conv_dim": 32, "block_dim": 32, "block_ff_dim": 32},
    "mamba2": {"intermediate_size": 64, "state_size": 8},
    "falcon_h1": {"mamba_d_state": 8},
    "nemotron_h": {"ssm_state_size": 8},
    "granitemoehybrid": {"mamba_d_head": 8, "mamba_d_state": 8, "num_local_experts": 0, "shared_intermediate_size": 16},
} | {name: {"linear_key_head_dim": 8, "linear_value_head_dim": 8} for name in TYPES if "layer_types" in TYPES[name]
     and name.startswith("qwen3")}  # fmt: skip
# The smallest that Marlin takes, and so vLLM's GPTQ, and its AWQ experts.
MARLIN = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 64, "moe_intermediate_size": 64,
          "shared_expert_intermediate_size": 64, "num_experts": 2, "num_local_experts": 2, "conv_dim": 128,
          "block_dim": 128, "block_ff_dim": 64, "linear_value_head_dim": 8}  # fmt: skip


FOR_MARLIN = ("gptq", "gptq_8_channel", "awq_32", "w8a16_channel")


@dataclass
class Model:
    type: str
    tp: int = 2
    pp: int = 1
    scheme: str = ""
    config: dict = field(default_factory=dict)
    dtype: str = "bfloat16"
    deals_experts: bool = False
    has_tower: bool = False

    def flags(self, engine):
        names = ["--output-names", f"{engine}-ep"] if self.deals_experts else []
        return ["--tp", self.tp, "--pp", self.pp, "--format", engine, *names]

    def options(self):
        # The CPU's attention has no FP8 cache. The scales for one are loaded all the same.
        cache = {"kv_cache_dtype": self.dtype} if self.scheme == "ct_cache" else {}
        return {"dtype": self.dtype, "enable_expert_parallel": self.deals_experts, **cache}

    def write(self, folder):
        import torch
        import transformers
        from safetensors.torch import load_file, save_file

        sizes = SMALL | TYPES[self.type]
        wider = (WIDE | WIDER.get(self.type, {}) if self.scheme else {}) | (MARLIN if self.scheme in FOR_MARLIN else {})
        sizes |= {key: value for key, value in wider.items() if key in sizes} | self.config
        if self.has_tower:
            tied = sizes["tie_word_embeddings"]
            parts = {
                "text_config": sizes | SECTIONS,
                "vision_config": TOWER | {"out_hidden_size": sizes["hidden_size"]},
            }
            config = transformers.AutoConfig.for_model(
                self.type.removesuffix("_text"), **parts, tie_word_embeddings=tied
            )
        else:
            config = transformers.AutoConfig.for_model(self.type, **sizes)
        maker = transformers.AutoModelForImageTextToText if self.has_tower else transformers.AutoModelForCausalLM
        maker.from_config(config, dtype=self.dtype).save_pretrained(folder)
        torch.manual_seed(0)
        file = Path(folder) / "model.safetensors"
        # The engines' loaders round a wider weight to the model's dtype, whichever files it comes from.
        tensors = {name: torch.randn(tensor.shape).to(tensor.dtype if "e_score" in name else getattr(torch, self.dtype))
                   for name, tensor in sorted(load_file(file).items())}  # fmt: skip
        if self.scheme:
            tensors, scheme = pack(tensors, SCHEMES[self.scheme])
            written = json.loads((Path(folder) / "config.json").read_text())
            write(Path(folder) / "config.json", json.dumps(written | {"quantization_config": scheme}))
        save_file(tensors, file, {"format": "pt"})
        return folder


@dataclass
class Quantised(Model):
    """One that a real quantiser wrote. `type` is its folder."""

    def write(self, folder):
        return shutil.copytree(QUANTISED / self.type, folder, ignore=shutil.ignore_patterns("expected"))


def layers(count, **more):
    return {"num_hidden_layers": count, **more}


DENSE = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2")
TIED = {"tie_word_embeddings": True}
MIXTURES = [name for name, sizes in TYPES.items() if any("experts" in key for key in sizes)]
# vLLM wants experts on every stage.
IN_STAGES = {
    "glm4_moe": layers(3),
    "glm4_moe_lite": layers(3),
    "lfm2_moe": {"num_dense_layers": 0},
    "nemotron_h": {"hybrid_override_pattern": "ME*E"},
}
WITH_MAMBA = ("mamba2", "falcon_h1", "granitemoehybrid", "nemotron_h")
ONE_GROUP = {"n_groups": 1, "mamba_n_groups": 1}
# Each rank's slice of an expert is half a block.
HALF_BLOCKS = {"hidden_size": 128, "head_dim": 128, "num_attention_heads": 2, "moe_intermediate_size": 128,
               "num_experts": 2, **layers(1)}  # fmt: skip
OF_EXPERTS = ("fp8_block", "fp8_tensor", "fp8_static", "ct_channel", "ct_block", "ct_static", "w8a8", "w4a16",
              "w4a16_zeros", "w8a16_channel")  # fmt: skip
LATENT_GROUPS = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "v_head_dim": 16, "head_dim": 8}
IN_GROUPS = {name: {} for name in ("olmoe", "glm4_moe", "minimax_m2", "qwen3_next", "qwen3_5_moe_text", "lfm2_moe")} | {
    "deepseek_v2": LATENT_GROUPS,
    "deepseek_v3": LATENT_GROUPS | {"q_lora_rank": 32},
    "glm4_moe_lite": LATENT_GROUPS | {"q_lora_rank": 32},
}
REAL = ("ct_fp8_block", "ct_fp8_dynamic", "ct_fp8_mixed", "ct_w4a16", "ct_w8a8", "autoround_awq", "autoround_gptq4")

VLLM = {
    **{f"{name}-tp2": Model(name) for name in TYPES if name not in DENSE},
    **{f"{name}-tp4": Model(name, 4, config=ONE_GROUP if name in WITH_MAMBA else {})
       for name in ("olmoe", "minimax_m2", "deepseek_v3", "qwen3_next", "mamba2", "nemotron_h")},
    **{f"{name}-pp2": Model(name, 1, 2, config=IN_STAGES.get(name, {})) for name in TYPES if name != "mamba2"},
    **{f"{name}-tied-pp2": Model(name, 1, 2, config=TIED)
       for name in ("llama", "mixtral", "qwen3_moe", "granitemoe", "qwen3_5_text", "falcon_h1", "granitemoehybrid")},
    **{f"{name}-ep2": Model(name, deals_experts=True) for name in MIXTURES},
    **{f"llama-{count}-layers-pp4": Model("llama", 1, 4, config=layers(count)) for count in (5, 6, 7)},
    "qwen3_5-tied-pp2": Model("qwen3_5_text", 1, 2, config=TIED, has_tower=True),
    "qwen3_5_moe-tp2": Model("qwen3_5_moe_text", has_tower=True),
    "qwen3_5_moe-fp8_block": Model("qwen3_5_moe_text", scheme="fp8_block", has_tower=True),
    "mamba2-tied": Model("mamba2", config=TIED | {"use_bias": True}, dtype="float32"),
    "deepseek_v3-tp2-pp2": Model("deepseek_v3", 2, 2, "fp8_block"),
    **{f"qwen3-{scheme}": Model("qwen3", scheme=scheme) for scheme in SCHEMES if scheme[-3:] not in ("_32", "128")},
    **{f"qwen3-{scheme}-tp4": Model("qwen3", 4, scheme=scheme) for scheme in ("fp8_block", "w4a16_zeros", "awq")},
    **{f"qwen3_moe-{scheme}": Model("qwen3_moe", scheme=scheme) for scheme in OF_EXPERTS},
    **{f"qwen3_moe-{scheme}-ep2": Model("qwen3_moe", scheme=scheme, deals_experts=True)
       for scheme in ("fp8_block", "fp8_static", "w4a16")},
    **{f"{name}-{scheme}": Model(name, scheme=scheme, dtype="float16")
       for name in ("qwen3_moe", "mixtral", "qwen2_moe") for scheme in ("gptq", "awq_32")},
    **{f"{name}-{scheme}": Model(name, scheme=scheme, config=config)
       for name, config in IN_GROUPS.items() for scheme in ("gptq", "awq_32")
       if (name, scheme) != ("minimax_m2", "gptq")},
    "nemotron_h-fp8_block": Model("nemotron_h", scheme="fp8_block", config={"mamba_num_heads": 16}),
    "qwen3-gptq-small": Model("qwen3", scheme="gptq", config={"hidden_size": 32, "head_dim": 16}),
    "qwen3_moe-half-blocks": Model("qwen3_moe", scheme="fp8_128", config=HALF_BLOCKS),
    **{f"{name}-{scheme}": Model(name, scheme=scheme) for name in TYPES if name not in ("gpt_oss", "granitemoe")
       for scheme in ("ct_channel", "ct_static", "fp8_block", "w4a16")
       if scheme != "fp8_block" or name not in WITH_MAMBA},
    **{f"{name}-{scheme}": Model(name, scheme=scheme) for name in (*DENSE, "qwen3_5_text", "lfm2")
       for scheme in ("gptq", "awq")},

}  # fmt: skip
FROM_QUANTISERS = {name: Quantised(name, dtype="auto") for name in REAL if (QUANTISED / name).exists()}
SGLANG_MIXTURES = {"mixtral": {}, "qwen2_moe": {}, "qwen3_moe": {}, "olmoe": {"num_key_value_heads": 4}}
SGLANG = {
    **{f"{name}-tp2": Model(name, config=config) for name, config in SGLANG_MIXTURES.items()},
    **{
        f"{name}-pp2": Model(name, 1, 2, config=layers(3))
        for name in (*DENSE[:-1], "mixtral", "qwen2_moe", "qwen3_moe")
    },
    "qwen3_moe-tp4": Model("qwen3_moe", 4, config={"attention_bias": True}),
}
KEPT_MODELS = {
    "vllm": ["deepseek_v3-tp2-pp2", "qwen3_moe-fp8_static", "qwen3_moe-w4a16-ep2", "qwen3-gptq-small", "gpt_oss-tp2",
             "nemotron_h-tp4", "qwen3_5_text-tied-pp2"],
    "sglang": ["mixtral-pp2"],
}  # fmt: skip


def models_for(engine):
    return VLLM if engine == "vllm" else SGLANG
