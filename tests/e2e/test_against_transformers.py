"""The options of each family, against transformers and PEFT themselves."""

import json
from pathlib import Path

import numpy as np
import pytest
from quantise import quantise, resized
from support import DATA, ROOT, all_raw, distance, load, logits, merges_to, same, sw

pytestmark = pytest.mark.usefixtures("peers")

SIZES = {"vocab_size": 67, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {
    "intermediate_size": 40,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
T5 = {"vocab_size": 67, "d_model": 32, "d_kv": 6, "d_ff": 40, "num_layers": 2, "num_heads": 4}
LONG = {"short_factor": [1, 1.1, 1.2], "long_factor": [1, 2, 4], "rope_type": "longrope", "partial_rotary_factor": 0.5}
ROUTED = {"moe_intermediate_size": 12, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 10, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 8, "num_key_value_heads": 4}

FALCON, PHI3, T5_WHOLE = "FalconForCausalLM", "Phi3ForCausalLM", "T5ForConditionalGeneration"
SEQUENTIAL = {"parallel_attn": False, "multi_query": False, "bias": True}
ONE_NORM = {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1}
NEOX = SIZES | {"intermediate_size": 40, "use_parallel_residual": False, "rotary_pct": 0.5}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
STRETCHED = LLAMA | {"rope_parameters": LONG, "max_position_embeddings": 256}
DEEPSEEK = LLAMA | ROUTED | LATENT | {"first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
PLAINER = {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
MIXTURE = LLAMA | ROUTED | {"num_experts": 5}

VARIANTS = {
    "falcon with one KV head": (FALCON, SIZES),
    "falcon with ALiBi": (FALCON, SIZES | SEQUENTIAL | {"alibi": True}),
    "falcon with one norm": (FALCON, SIZES | ONE_NORM),
    "gpt_neox in sequence": ("GPTNeoXForCausalLM", NEOX),
    "qwen2 with windows": ("Qwen2ForCausalLM", LLAMA | WINDOWS),
    "phi3 within its length": (PHI3, STRETCHED | {"original_max_position_embeddings": 128}),
    "phi3 past its length": (PHI3, STRETCHED | {"original_max_position_embeddings": 8}),
    "mistral with a long window": ("MistralForCausalLM", LLAMA | {"sliding_window": 20}),
    "qwen3_moe with a dense layer": ("Qwen3MoeForCausalLM", MIXTURE | {"mlp_only_layers": [0]}),
    "deepseek_v3 without a query latent": ("DeepseekV3ForCausalLM", DEEPSEEK | PLAINER),
    "t5 with a gate": (T5_WHOLE, T5 | {"feed_forward_proj": "gated-silu", "tie_word_embeddings": False}),
    "t5's encoder": ("T5EncoderModel", T5),
    "bert with token types": ("BertModel", SIZES | {"intermediate_size": 40}),
    "olmo2, a user's": ("Olmo2ForCausalLM", LLAMA),
    "qwen2_moe, a user's": ("Qwen2MoeForCausalLM", MIXTURE | {"shared_expert_intermediate_size": 20}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_options_of_families(variant):
    import references
    import torch

    architecture, options = VARIANTS[variant]
    more = {"token_type_ids": torch.arange(140).view(2, 70) % 3 % 2} if "token types" in variant else {}
    more |= {"decoder_input_ids": torch.arange(18).view(2, 9)} if architecture == T5_WHOLE else {}
    # Falcon's eager attention adds the ALiBi bias twice.
    attention = "sdpa" if "ALiBi" in variant else "eager"
    references.make("model", architecture, json.loads(json.dumps(options)), attention, length=70, **more)
    flags = ["--tp", 3, "--pp", 2, "--cp", 2, "--plugin", ROOT / "docs/examples/families"]
    assert distance("model", "model", *flags) < 1e-4


def test_a_multimodal_checkpoint():
    import references

    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
    }
    options = {
        "text_config": LLAMA | {"head_dim": 8},
        "vision_config": vision | {"patch_size": 14},
        "mm_tokens_per_image": 4,
    }
    references.make("model", "Gemma3ForConditionalGeneration", options)
    assert "does not know" in sw("split", "model", "--tp", 2, "--pp", 2, "-o", "out").stderr
    assert distance("out", "model") < 1e-4
    assert merges_to("out")


def test_mxfp4_decodes_as_transformers_does():
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    shapes, config = resized(DATA / "gpt_oss", {12: 64, 24: 128}, intermediate_size=64)
    quantise(shapes, config, {"quant_method": "mxfp4"}, lambda name: name.endswith("_proj"))
    sw("merge", "packed", "--dequantise", "-o", "out")
    name, packed = "model.layers.0.mlp.experts.down_proj", load("packed/model.safetensors")
    parts = [torch.tensor(packed[name + ending]) for ending in ("_blocks", "_scales")]
    assert same(load("out/model.safetensors")[name], convert_moe_packed_tensors(*parts, dtype=torch.float32).numpy())


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head", "norm"]}),
    ],
)
def test_other_adapters_that_peft_writes(base, options):
    import peft
    import references
    import torch
    import transformers

    references.make_adapter("adapter", str(DATA / base), r=3, **options)
    sw("split", "adapter", "--tp", 3, "--pp", 2, "-o", "out")
    assert distance("out", "adapter") < 1e-4
    sw("merge", DATA / base, "--adapter", "out", "--dtype", "f32", "-o", "folded")
    assert distance("folded", "adapter", "--tp", 2) < 1e-4
    assert all_raw("folded").keys() == all_raw(DATA / base).keys()

    sw("merge", "out", "-o", "merged")
    model = transformers.AutoModelForCausalLM.from_pretrained(DATA / base, dtype=torch.float32)
    ids = np.arange(8).reshape(1, 8)
    with torch.no_grad():
        theirs = peft.PeftModel.from_pretrained(model, Path("merged")).eval()(torch.tensor(ids)).logits.numpy()
    assert np.abs(logits("folded", ids) - theirs).max() < 1e-4
