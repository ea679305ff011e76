"""The smallest models that a trainer can train and save, and what PEFT says an adapted one computes."""

import copy
import tempfile
from pathlib import Path

import torch
import transformers
from ranks import save
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

IDS = torch.tensor([[3, 12, 5, 9, 11, 2]])
SIZES = {"vocab_size": 13, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2,
         "num_key_value_heads": 2, "head_dim": 4, "initializer_range": 0.3}  # fmt: skip
CONFIGS = {
    "llama": ("llama", {}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "moe": ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 6}),
}


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(SIZES["vocab_size"])}, unk_token="w0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0")


def write_bases(folder):
    for name, (kind, keys) in CONFIGS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES, **keys, pad_token_id=0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(Path(folder, name))
        tokenizer().save_pretrained(Path(folder, name))


def base(folder, name, task=transformers.AutoModelForCausalLM, **keys):
    torch.manual_seed(1)
    experts = {"experts_implementation": "eager"} if name == "moe" else {}
    model = task.from_pretrained(Path(folder, name), **experts, **keys)
    # No file is to name the folder that it was written in.
    model.name_or_path = model.config.name_or_path = ""
    return model


def nudge(model):
    """Stands for training: B starts as zeros, and a copied module as its original."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def record_fold(model, folder):
    """One file with the folded weights as save_pretrained names them, the logits, and PEFT's file of the adapter."""
    from peft import get_peft_model_state_dict

    facts = {
        f"adapter/{name}": values
        for name, values in get_peft_model_state_dict(model, adapter_name=model.active_adapter).items()
    }
    with torch.no_grad():
        facts |= {"input_ids": IDS, "logits": model.eval()(IDS).logits}
    with tempfile.TemporaryDirectory() as scratch:
        copy.deepcopy(model).merge_and_unload().save_pretrained(scratch)
        facts |= {f"folded/{name}": values for name, values in load_file(f"{scratch}/model.safetensors").items()}
    save(facts, f"{folder}.safetensors")
