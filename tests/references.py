"""Small random models, with the outputs that transformers computes. Run it to remake those in tests/data."""

import os
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SIZES = {"vocab_size": 67, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 8}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

SHIPPED = {
    "gemma3_text": (
        "Gemma3ForCausalLM",
        DECODER
        | {
            "sliding_window": 5,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 12,
            "rope_theta": 5000.0,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        DECODER
        | {"intermediate_size": 12, "num_local_experts": 8, "num_experts_per_tok": 3, "sliding_window": 5}
        | {"swiglu_limit": 1.0},
    ),
    "glm4_moe": (
        "Glm4MoeForCausalLM",
        DECODER
        | {"moe_intermediate_size": 12, "n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 2, "topk_group": 1}
        | {"routed_scaling_factor": 2.5, "use_qk_norm": True, "attention_bias": True},
    ),
    "roberta": ("RobertaModel", SIZES | {"max_position_embeddings": 34, "type_vocab_size": 1, "pad_token_id": 1}),
}

# For the families in data/families, which are not shipped.
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
OPT = TINY | {"vocab_size": 67, "ffn_dim": 48, "word_embed_proj_dim": 32, "max_position_embeddings": 32}
DINOV2 = TINY | {"image_size": 12, "patch_size": 4, "mlp_ratio": 2}


def randomise(model):
    """Every value matters: no bias is 0 and no gain is 1. All can be stored as bf16 without rounding."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                values = torch.randn(tensor.shape) * (0.2 if tensor.dim() > 1 else 0.3)
                is_gain = tensor.dim() == 1 and name.endswith("weight") and "gemma" not in type(model).__name__.lower()
                tensor.copy_((values + is_gain).bfloat16())
    return model.eval()


def random_model(architecture, options, attention="eager"):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    config = kind.config_class(**options)
    config._attn_implementation = attention
    config._experts_implementation = "eager"
    return randomise(kind(config))


def save_reference(model, folder, length=12, **more):
    ids = torch.randint(0, 67, (2, length), generator=torch.Generator().manual_seed(1))
    ids[0, 3] = 1  # RoBERTa counts positions around its padding id.
    inputs = more if "pixel_values" in more else {"input_ids": ids, **more}
    with torch.no_grad():
        outputs = model(**inputs)
    name = "logits" if "logits" in outputs else "last_hidden_state"
    (Path(folder) / "expected").mkdir(parents=True, exist_ok=True)
    save_file(inputs | {name: outputs[name].contiguous()}, Path(folder) / "expected/reference.safetensors")


def make(folder, architecture, options, attention="eager", **inputs):
    model = random_model(architecture, options, attention)
    save_reference(model, folder, **inputs)
    model.bfloat16().save_pretrained(folder)
    (Path(folder) / "generation_config.json").unlink(missing_ok=True)
    return Path(folder)


def make_adapter(folder, base, **options):
    """An adapter that PEFT writes. Both matrices are random, where PEFT would start B at 0."""
    import peft

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn(parameter.shape) * 0.1)
    save_reference(model, folder)
    model.save_pretrained(folder)
    (Path(folder) / "README.md").unlink()
    return Path(folder)


def make_for_families():
    make("families/opt", "OPTForCausalLM", OPT)
    pixels = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(1))
    make("families/dinov2", "Dinov2Model", DINOV2, pixel_values=pixels)
    make_adapter("families/opt_lora", "families/opt", r=2, target_modules=["fc1", "fc2"])


if __name__ == "__main__":
    os.chdir(Path(__file__).parent / "data")
    make_for_families()
    for name, (architecture, options) in SHIPPED.items():
        make(name, architecture, options)
    os.chdir("llama")
    make_adapter("../llama_lora", "../llama", r=4, lora_alpha=6, target_modules="all-linear", use_rslora=True,
                 rank_pattern={"k_proj": 2}, alpha_pattern={r"1\.mlp\.(up|down)_proj": 3})  # fmt: skip
